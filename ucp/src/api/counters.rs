//! Reading the [`Counters`] of a worker or an endpoint.

use super::{Endpoint, Worker};
use crate::Counters;

impl Worker {
    /// What all of its endpoints have moved, those that have ended included, and what it holds.
    /// The time that this takes grows with its peers and unexpected messages.
    pub fn counters(&self) -> Counters {
        self.shared.with_engine(|engine| engine.worker_counters())
    }
}

impl Endpoint {
    /// What has been moved on its connection, and what is held from its peer. Endpoints that share
    /// a connection, as one for replies does, share these. The traffic outlasts a failure.
    pub fn counters(&self) -> Counters {
        self.worker.with_engine(|engine| engine.endpoint_counters(self.key))
    }
}
