//! Tagged messages: sending, receiving and probing.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use ucs::Result;
use ucs::slab::Key;

use super::request::State;
use super::shared::Shared;
use super::slot::{Handle, run_borrowed};
use super::waiters::OnDrop;
use super::{Endpoint, RecvBuffer, RecvError, RecvRequest, SendBuffer, SendRequest, Worker};
use crate::TagInfo;
use crate::engine::Topic;
use crate::wire::{Eager, Header};

impl Endpoint {
    /// Sends `buffer` with `tag`.
    ///
    /// A short message completes without the peer's help, while that has room for it. A long one
    /// completes only after a receive has matched it.
    ///
    /// If the request is dropped, the message is still sent.
    #[inline(always)]
    pub fn tag_send<B: SendBuffer>(&self, tag: u64, buffer: B) -> SendRequest<B> {
        if self.send_express(Eager::ID, tag, &buffer) {
            return SendRequest(State::Done(buffer));
        }
        self.send(
            (tag, buffer),
            #[inline(always)]
            |engine, link, bytes| engine.tag_send_inline(link, tag, bytes),
            |engine, key, send| engine.tag_send(key, false, send),
        )
    }

    /// Like [`tag_send`](Self::tag_send), but completes only after a receive has matched it.
    ///
    /// If the request is dropped, the message is still sent.
    pub fn tag_send_sync<B: SendBuffer>(&self, tag: u64, buffer: B) -> SendRequest<B> {
        SendRequest(
            self.start_send(tag, buffer, |engine, key, send| engine.tag_send(key, true, send)),
        )
    }

    /// Sends borrowed bytes, and makes progress until the send is complete, however long that is.
    pub fn tag_send_blocking(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        let submit = |send| self.submit(|engine, key| engine.tag_send(key, false, send));
        // SAFETY: `bytes` is borrowed for the whole call, and a send only reads.
        #[allow(unsafe_code)]
        unsafe { run_borrowed(&self.worker, tag, bytes.into(), submit) }.result
    }
}

impl Worker {
    /// Receives the earliest message, from any peer, whose tag equals `tag` in the bits that are
    /// set in `mask`.
    ///
    /// If the request is dropped, it is canceled, and a message that has already matched it is lost.
    #[inline(always)]
    pub fn tag_recv<B: RecvBuffer>(&self, tag: u64, mask: u64, buffer: B) -> RecvRequest<B> {
        let (handle, receive) = Handle::receiving(&self.shared, tag, buffer);
        self.shared.with_engine(
            #[inline(always)]
            |engine| engine.tag_recv(mask, receive),
        );
        RecvRequest(handle)
    }

    /// Receives into borrowed bytes, and makes progress until a message has come, however long
    /// that is.
    pub fn tag_recv_blocking(
        &self,
        tag: u64,
        mask: u64,
        bytes: &mut [u8],
    ) -> Result<TagInfo, RecvError> {
        let submit = |receive| self.shared.with_engine(|engine| engine.tag_recv(mask, receive));
        // SAFETY: `bytes` is borrowed mutably for the whole call.
        #[allow(unsafe_code)]
        RecvError::outcome(unsafe { run_borrowed(&self.shared, tag, bytes.into(), submit) })
    }

    /// The message that [`tag_recv`](Self::tag_recv) would match now. Makes no progress.
    #[must_use]
    pub fn tag_probe(&self, tag: u64, mask: u64) -> Option<TagInfo> {
        self.shared.engine.borrow().tag_probe(tag, mask)
    }

    /// Like [`tag_probe`](Self::tag_probe), but takes the message, so that no other receive can
    /// match it.
    #[must_use = "dropping a claimed message discards it"]
    pub fn tag_claim(&self, tag: u64, mask: u64) -> Option<Message> {
        let (arrival, info) = self.shared.engine.borrow().tag_claim(tag, mask)?;
        Some(Message { worker: self.shared.clone(), arrival: Some(arrival), info })
    }

    /// Waits until [`tag_probe`](Self::tag_probe) finds a message. Dropping the future loses
    /// nothing.
    ///
    /// # Errors
    /// `NotConnected` in a child of `fork`.
    pub async fn tag_probe_async(&self, tag: u64, mask: u64) -> Result<TagInfo> {
        self.until_arrival((tag, mask), || self.tag_probe(tag, mask)).await
    }

    /// Waits until [`tag_claim`](Self::tag_claim) takes a message. Dropping the future loses
    /// nothing, so this suits `select!` and messages of unknown length.
    ///
    /// # Errors
    /// `NotConnected` in a child of `fork`.
    pub async fn tag_claim_async(&self, tag: u64, mask: u64) -> Result<Message> {
        self.until_arrival((tag, mask), || self.tag_claim(tag, mask)).await
    }

    async fn until_arrival<T>(
        &self,
        pattern: (u64, u64),
        find: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let (number, was_posted) = (self.shared.waiters.next_number(), Cell::new(false));
        let watch = |is_watched| {
            if was_posted.replace(is_watched) || is_watched {
                self.shared.engine.borrow().watch_tag(pattern, number, is_watched);
            }
        };
        let _unwatch = OnDrop(|| watch(false));
        self.shared.until(Topic::Probe(number), find, || watch(true)).await
    }
}

/// A message that [`Worker::tag_claim`] took. Dropping it discards the message, and lets its
/// send complete.
#[must_use = "dropping a claimed message discards it"]
pub struct Message {
    worker: Rc<Shared>,
    /// `None` once a receive has it.
    arrival: Option<Key>,
    info: TagInfo,
}

impl Message {
    /// Its tag and length.
    pub fn info(&self) -> TagInfo {
        self.info
    }

    /// Receives it. If the request is dropped, the message is lost.
    pub fn recv<B: RecvBuffer>(mut self, buffer: B) -> RecvRequest<B> {
        let (handle, receive) = Handle::receiving(&self.worker, self.info.tag, buffer);
        let arrival = self.arrival.take().expect("a message is received once");
        self.worker.with_engine(|engine| engine.deliver(arrival, receive));
        RecvRequest(handle)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if let Some(arrival) = self.arrival.take() {
            self.worker.with_engine(|engine| engine.discard(arrival));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.info).finish()
    }
}
