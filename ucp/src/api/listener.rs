//! Clients and servers that find each other by socket address.

use std::fmt;
use std::net::SocketAddr;
use std::rc::Rc;

use ucs::Result;
use ucs::slab::Key;

use super::shared::Shared;
use super::{Endpoint, Worker};
use crate::engine::Topic;
use crate::wireup::Petition;

impl Worker {
    /// Listens for clients at `address`. With port 0 the system chooses one.
    ///
    /// Anyone who can reach the socket can ask, and whoever is accepted learns the address of the
    /// accepting worker.
    ///
    /// # Errors
    /// `Busy` if the address is in use, or the system's reason for refusing it.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        let (key, address) = self.shared.with_engine(|engine| engine.listen(address))?;
        Ok(Listener { worker: self.shared.clone(), key, address })
    }

    /// Makes an endpoint to whichever worker the listener at `address` accepts us with. Its server
    /// is shown `data`, of up to 4096 bytes.
    ///
    /// The endpoint can be used at once, and takes the best path there is: shared memory on one
    /// host. It fails with `Rejected` if the server says so, and with `ConnectionReset` once the
    /// server has closed its own.
    pub fn connect_to_listener(&self, address: SocketAddr, data: &[u8]) -> Result<Endpoint> {
        let key = self.shared.with_engine(|engine| engine.connect_to_listener(address, data))?;
        Ok(Endpoint::new(&self.shared, key))
    }

    /// Accepts a client, from the listener of any worker. The endpoint can be used at once, and
    /// fails with `ConnectionReset` once the client has closed its own.
    ///
    /// # Errors
    /// If the client has already gone, which is no reason for a server to stop.
    pub fn accept(&self, request: ConnectionRequest) -> Result<Endpoint> {
        request.accept(&self.shared)
    }
}

/// A socket on which clients ask to be connected. Dropping it rejects those that still wait.
pub struct Listener {
    worker: Rc<Shared>,
    key: Key,
    address: SocketAddr,
}

impl Listener {
    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The oldest request that the worker's progress has found. Makes no progress.
    #[must_use = "dropping a request rejects it"]
    pub fn next_request(&self) -> Option<ConnectionRequest> {
        self.worker.engine.borrow().next_petition(self.key).map(ConnectionRequest)
    }

    /// Waits until [`next_request`](Self::next_request) gives one. Dropping the future loses
    /// nothing.
    ///
    /// # Errors
    /// `Canceled` once the worker has been dropped.
    pub async fn next_request_async(&self) -> Result<ConnectionRequest> {
        self.worker.until(Topic::Petition, || self.next_request(), || ()).await
    }

    /// Waits for a request, and has the listener's own worker [accept](Worker::accept) it, whoever
    /// it is from. Dropping the future loses nothing.
    ///
    /// # Errors
    /// `Canceled` once the worker has been dropped. Any other error is about that one client.
    pub async fn accept(&self) -> Result<Endpoint> {
        self.next_request_async().await?.accept(&self.worker)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.worker.engine.borrow_mut().stop_listening(self.key);
    }
}

/// A client that waits for [`Worker::accept`], which may be on another thread. Dropping it rejects
/// the client.
#[must_use = "dropping a request rejects it"]
pub struct ConnectionRequest(Petition);

impl ConnectionRequest {
    /// Where it comes from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.0.from
    }

    /// What the client gave to [`Worker::connect_to_listener`].
    pub fn data(&self) -> &[u8] {
        &self.0.data
    }

    /// Has the client's endpoint fail with `Rejected`.
    pub fn reject(self) {}

    fn accept(self, worker: &Rc<Shared>) -> Result<Endpoint> {
        let key = worker.with_engine(|engine| engine.accept(self.0))?;
        Ok(Endpoint::new(worker, key))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl fmt::Debug for ConnectionRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectionRequest").field(&self.0.from).finish()
    }
}
