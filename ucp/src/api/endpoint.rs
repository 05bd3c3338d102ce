//! A worker's handle to one peer.

use std::fmt;
use std::rc::Rc;

use ucs::slab::Key;
use ucs::{Error, Result};
use uct::{Started, Ticket};

use super::request::SendState;
use super::slot::{Handle, run_borrowed};
use super::worker::Shared;
use super::{SendBuffer, SendRequest};
use crate::engine::Datatype;

/// Where sends to one peer go. They are matched there in the order in which they were made.
///
/// Dropping it lets its sends finish as the worker makes progress. Receiving needs no endpoint.
pub struct Endpoint {
    pub(super) worker: Rc<Shared>,
    pub(super) link: Key,
}

impl Endpoint {
    /// Sends `buffer` with `tag`.
    ///
    /// A short message completes without the peer's help. A long one completes only after a
    /// receive has matched it.
    #[inline(always)]
    pub fn tag_send<B: SendBuffer>(&self, tag: u64, buffer: B) -> SendRequest<B> {
        let inline =
            buffer.contiguous().and_then(|bytes| self.worker.send_inline(self.link, tag, bytes));
        SendRequest(match inline {
            Some(Started::Done) => SendState::Sent(buffer),
            Some(Started::Pending(ticket)) => self.await_ticket(ticket, buffer),
            None => self.start_send(tag, false, buffer),
        })
    }

    /// Like [`tag_send`](Self::tag_send), but completes only after a receive has matched it.
    pub fn tag_send_sync<B: SendBuffer>(&self, tag: u64, buffer: B) -> SendRequest<B> {
        SendRequest(self.start_send(tag, true, buffer))
    }

    /// Sends borrowed bytes, and makes progress until the send is complete, however long that is.
    pub fn tag_send_blocking(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        let submit =
            |send| self.worker.with_engine(|engine| engine.tag_send(self.link, false, send));
        // SAFETY: `bytes` is borrowed for the whole call, and a send only reads.
        #[allow(unsafe_code)]
        unsafe { run_borrowed(&self.worker, tag, bytes.into(), submit) }.0
    }

    #[inline(never)]
    fn await_ticket<B: SendBuffer>(&self, ticket: Ticket, buffer: B) -> SendState<B> {
        // The bytes are copied, and no code of the user's may run and make progress before the
        // ticket is waited for.
        let (handle, send) = Handle::start(&self.worker, 0, buffer, |_| Datatype::EMPTY);
        self.worker.with_engine(|engine| engine.await_ticket(self.link, ticket, send));
        SendState::Started(handle)
    }

    #[inline(never)]
    fn start_send<B: SendBuffer>(&self, tag: u64, sync: bool, buffer: B) -> SendState<B> {
        let (handle, send) = Handle::start(&self.worker, tag, buffer, B::source);
        self.worker.with_engine(|engine| engine.tag_send(self.link, sync, send));
        SendState::Started(handle)
    }

    /// Why the endpoint has failed, if progress has found that it has. Its sends then fail with
    /// the same error.
    pub fn error(&self) -> Option<Error> {
        self.worker.engine.borrow().state.links.get(self.link)?.error.clone()
    }

    /// The protocol and transport of each size of message, as text for people.
    pub fn describe(&self) -> String {
        let engine = self.worker.engine.borrow();
        let table = engine.state.links.get(self.link).and_then(|link| link.table.as_ref());
        table.map(ToString::to_string).unwrap_or_default()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.worker.with_engine(|engine| engine.release(self.link));
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("error", &self.error()).finish_non_exhaustive()
    }
}
