//! What takes a transport's place in a child of `fork`.
#![allow(unsafe_code)]

use ucs::{Result, Status};

use super::{AnyTransport, Atomic, Endpoint, Interface, Route, Started, Transport, direct_access};
use crate::{RemoteKey, Span};

/// Has no endpoint, and can make none.
struct Orphan;

impl Orphan {
    fn with_memory(
        &mut self,
        _: Endpoint,
        _: &RemoteKey,
        _: impl FnOnce(Span<'_>) -> Result<(), Status>,
    ) -> Result<Started, Status> {
        Err(Status::NotConnected)
    }
}

// SAFETY: it starts no operation.
unsafe impl Transport for Orphan {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: &[u8]) -> Result<Route> {
        Err(ucs::sys::inherited("the interface"))
    }

    fn connect(&mut self, _: &[u8]) -> Result<Endpoint> {
        Err(ucs::sys::inherited("the interface"))
    }

    fn close(&mut self, _: Endpoint) {}

    fn check(&mut self, _: Endpoint) -> Result<(), Status> {
        Err(Status::NotConnected)
    }

    fn am_bcopy(
        &mut self,
        _: Endpoint,
        _: u8,
        _: usize,
        _: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        Err(Status::NotConnected)
    }

    direct_access!();

    fn arm(&mut self) -> Result<(), Status> {
        Err(Status::Busy)
    }
}

impl Interface {
    /// In a child of `fork`, leaks the transport, which is the parent's, so that nothing done with
    /// the interface reaches a peer or a device. Closing an endpoint and dropping the interface do
    /// this first. It does not allocate, and in the parent it does nothing.
    #[doc(hidden)]
    pub fn disown_if_inherited(&mut self) {
        if self.origin.is_inherited() {
            let orphan = AnyTransport::Other(Box::new(Orphan));
            std::mem::forget(std::mem::replace(&mut self.transport, orphan));
        }
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        self.disown_if_inherited();
    }
}
