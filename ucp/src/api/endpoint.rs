//! A worker's handle to one peer: its life, and its stream.

use std::cell::{Cell, OnceCell};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::rc::Rc;

use ucs::Error;
use ucs::slab::Key;
use uct::{Posted, Started, Ticket};

use super::request::State;
use super::shared::Shared;
use super::slot::Handle;
use super::{ReadRequest, RecvBuffer, Request, SendBuffer, SendRequest};
use crate::data::Datatype;
use crate::engine::{Active, Engine, Notice, Topic, other_half};
use crate::message::Express;

/// Where operations on one peer go. Its messages are matched there in the order in which they
/// were sent.
///
/// Clones are handles to the same endpoint. Dropping the last lets its requests finish as the
/// worker makes progress, and then closes it. Only a stream needs an endpoint to receive on.
pub struct Endpoint {
    pub(super) worker: Rc<Shared>,
    pub(super) key: Key,
    /// Its main link, once a request has found that it has one.
    pub(super) link: Cell<Option<Key>>,
    express: OnceCell<Rc<Express>>,
    /// What the peer calls its pair.
    pub(super) pair: u64,
}

impl Endpoint {
    /// Takes over a handle that the engine has counted.
    pub(super) fn new(worker: &Rc<Shared>, key: Key) -> Self {
        let engine = worker.engine.borrow();
        let pair = engine.state.endpoints.get(key).map_or(0, |endpoint| other_half(endpoint.pair));
        let (link, express) = Default::default();
        let endpoint = Self { worker: worker.clone(), key, link, express, pair };
        endpoint.find_link(&engine);
        endpoint
    }

    #[inline]
    fn find_link(&self, engine: &Engine) {
        self.link.set(engine.link_of_endpoint(self.key));
        if self.express.get().is_none()
            && let Some(express) = engine.express_of(self.link.get())
        {
            let _ = self.express.set(express);
        }
    }

    /// Sends one of the shortest messages, whose header is one word, and says whether it could.
    #[inline(always)]
    pub(super) fn send_express(&self, id: u8, word: u64, buffer: &impl SendBuffer) -> bool {
        let (Some(bytes), Some(express)) = (buffer.contiguous(), self.express.get()) else {
            return false;
        };
        // A generic datatype's functions run within the engine, and must not send.
        let mut engine = self.worker.engine.borrow_mut();
        // SAFETY: the engine is borrowed.
        #[allow(unsafe_code)]
        let posted = unsafe { express.post(id, word, bytes) };
        if posted == Posted::Unannounced {
            std::hint::cold_path();
            engine.announce_express(self.link.get());
        }
        posted != Posted::No
    }

    /// Gives the engine a request.
    #[inline]
    pub(super) fn submit(&self, start: impl FnOnce(&mut Engine, Key)) {
        self.worker.with_engine(|engine| {
            start(engine, self.key);
            self.find_link(engine);
        });
    }

    /// Sends `buffer` by `inline` if that takes it, and otherwise as a request.
    #[inline(never)]
    pub(super) fn send<B: SendBuffer>(
        &self,
        (tag, buffer): (u64, B),
        inline: impl FnOnce(&mut Engine, Key, &[u8]) -> Option<Started>,
        start: impl FnOnce(&mut Engine, Key, Active),
    ) -> SendRequest<B> {
        let bytes = self.link.get().zip(buffer.contiguous());
        SendRequest(
            match bytes
                .and_then(|(link, bytes)| inline(&mut self.worker.engine.borrow_mut(), link, bytes))
            {
                Some(Started::Done) => State::Done(buffer),
                Some(Started::Pending(ticket)) => self.await_ticket(ticket, buffer),
                None => self.start_send(tag, buffer, start),
            },
        )
    }

    #[inline(never)]
    fn await_ticket<B: SendBuffer>(&self, ticket: Ticket, buffer: B) -> State<B> {
        // The bytes are copied, and no code of the user's may run and make progress before the
        // ticket is waited for.
        let (handle, send) = Handle::start(&self.worker, 0, buffer, |_| Datatype::EMPTY);
        self.worker.with_engine(|engine| engine.await_ticket(self.key, ticket, send));
        State::Started(handle)
    }

    #[inline(never)]
    pub(super) fn start_send<B: SendBuffer>(
        &self,
        tag: u64,
        buffer: B,
        start: impl FnOnce(&mut Engine, Key, Active),
    ) -> State<B> {
        let (handle, send) = Handle::sending(&self.worker, tag, buffer);
        self.submit(|engine, key| start(engine, key, send));
        State::Started(handle)
    }

    /// Appends `buffer` to the stream that the peer receives on its endpoint to us.
    ///
    /// Our n-th endpoint to a worker and its n-th to ours share a stream in each direction, as do
    /// a client and its server. A stream has no message boundaries.
    ///
    /// If the request is dropped, the bytes are still sent.
    pub fn stream_send<B: SendBuffer>(&self, buffer: B) -> SendRequest<B> {
        SendRequest(self.start_send(0, buffer, Engine::stream_send))
    }

    /// Receives as much of the stream as has arrived, and at least one byte if there is room.
    ///
    /// After the last byte of a peer that has closed or failed, it fails with the cause.
    ///
    /// If the request is dropped, the bytes that it has taken are lost, and no others.
    pub fn stream_recv<B: RecvBuffer>(&self, buffer: B) -> ReadRequest<B> {
        self.take_bytes(1, buffer)
    }

    /// Like [`stream_recv`](Self::stream_recv), but waits until `buffer` is full. For a `Vec` that
    /// is its capacity, so give one that is reused as a [`Slice`](crate::Slice).
    ///
    /// If the request is dropped once it has taken a byte, it goes on to take and lose them all.
    pub fn stream_recv_exact<B: RecvBuffer>(&self, buffer: B) -> ReadRequest<B> {
        self.take_bytes(usize::MAX, buffer)
    }

    fn take_bytes<B: RecvBuffer>(&self, unit: usize, buffer: B) -> ReadRequest<B> {
        let (handle, receive) = Handle::receiving(&self.worker, 0, buffer);
        self.submit(|engine, key| engine.stream_recv(key, unit, receive));
        ReadRequest::started(handle)
    }

    /// Completes once the endpoint is connected, its earlier puts, gets and atomics have taken
    /// effect, and its earlier messages have left or been announced.
    ///
    /// It fails if the target has refused one of those puts or atomics. If the request is dropped,
    /// the flush carries on, and nothing reports that.
    pub fn flush(&self) -> Request {
        Request::flush(&self.worker, Some(self.key))
    }

    /// Makes the puts, gets and atomics before it take effect before any operation after it.
    pub fn fence(&self) {
        self.worker.with_engine(|engine| engine.fence(self.key));
    }

    /// Closes it, for all its handles, once its requests are complete and flushed. Its stream
    /// receives are canceled.
    ///
    /// It fails if something was lost, or if nothing advanced for `UCX_CLOSE_TIMEOUT`. With nothing
    /// left to flush, it does not wait for the peer. If the request is dropped, the close carries
    /// on.
    pub fn close(self) -> Request {
        Request::start(&self.worker, |engine, close| engine.close(self.key, close))
    }

    /// Closes it at once, for all its handles. Its requests are canceled, sends that were complete
    /// still arrive, and the peer's endpoint to us may fail.
    pub fn abort(self) {
        self.worker.with_engine(|engine| engine.abort(self.key));
    }

    /// Why the endpoint has failed, if progress has found that it has. Its operations then fail
    /// with the same error.
    pub fn error(&self) -> Option<Error> {
        self.worker.engine.borrow().state.endpoints.get(self.key)?.error().cloned()
    }

    /// Waits until the endpoint has failed, or has been closed through another handle, and gives
    /// the [`error`](Self::error). Dropping the future loses nothing.
    pub async fn closed(&self) -> Error {
        let watch = || {
            if let Some(endpoint) = self.worker.engine.borrow().state.endpoints.get_mut(self.key) {
                endpoint.is_watched = true;
            }
        };
        let (Ok(error) | Err(error)) =
            self.worker.until(Topic::Ended(self.key), || self.error(), watch).await;
        error
    }

    /// Has `handler` called once, during progress, when the endpoint has failed. It replaces an
    /// earlier one.
    pub fn on_error(&self, handler: impl FnOnce(Error) + 'static) {
        let _replaced = self.worker.error_handlers.borrow_mut().insert(self.key, Box::new(handler));
        if self.error().is_some() {
            self.worker
                .engine
                .borrow_mut()
                .state
                .notices
                .push_back(Notice::EndpointFailed(self.key));
        }
    }

    /// Its lanes, and the protocol of each operation and size with the reason for that choice, as
    /// text for people. [`flush`](Self::flush) waits until there are any.
    pub fn describe(&self) -> String {
        self.worker.with_engine(|engine| engine.describe_endpoint(self.key))
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        if let Some(endpoint) = self.worker.engine.borrow_mut().state.endpoints.get_mut(self.key) {
            endpoint.handles += 1;
        }
        Self::new(&self.worker, self.key)
    }
}

/// Handles to the same endpoint are equal.
impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.worker, &other.worker) && self.key == other.key
    }
}

impl Eq for Endpoint {}

impl Hash for Endpoint {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (Rc::as_ptr(&self.worker), self.key).hash(hasher);
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let is_last = self.worker.with_engine(|engine| {
            engine.release_endpoint(self.key);
            engine.state.endpoints.get(self.key).is_none_or(|endpoint| endpoint.handles == 0)
        });
        let _handler = is_last.then(|| self.worker.error_handlers.borrow_mut().remove(&self.key));
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("error", &self.error()).finish_non_exhaustive()
    }
}
