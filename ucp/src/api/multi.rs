//! Multi-receive: one posted buffer takes many tagged messages.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ucs::Result;
use ucs::slab::Key;
use uct::IoVec;

use super::shared::Shared;
use super::slot::Handle;
use super::{RecvError, Worker};
use crate::TagInfo;
use crate::data::Datatype;
use crate::engine::{Outcome, Topic};
use crate::tag::Placed;

impl Worker {
    /// Posts `buffer` for every message that [`tag_recv`](Self::tag_recv) would match, until it
    /// retires. They are packed without padding, in the order in which they match. A `Vec` offers
    /// its length here, and not its capacity.
    ///
    /// It retires when it has less room left than [`min_multi_recv`](Self::min_multi_recv), or
    /// none, or when a message does not fit the room left. That message goes whole to the next
    /// receive. Only a message that is longer than an empty buffer is truncated.
    ///
    /// If the result is dropped, it takes no more messages, and those in it are lost.
    pub fn tag_recv_multi<B: AsMut<[u8]> + 'static>(
        &self,
        tag: u64,
        mask: u64,
        buffer: B,
    ) -> MultiRecv<B> {
        // SAFETY: the buffer is left alone until the request has finished, but for reading the
        // ranges that the engine has finished with.
        let describe = |buffer: &mut B| unsafe { Datatype::contiguous(buffer.as_mut().into()) };
        let (handle, request) = Handle::start(&self.shared, tag, buffer, describe);
        let memory = request.data.range().expect("it is contiguous");
        let min_free = self.min_multi_recv();
        let key = self.shared.with_engine(|engine| engine.tag_recv_multi(mask, min_free, request));
        MultiRecv { posting: Posting { worker: self.shared.clone(), key }, handle, memory }
    }

    /// The least room with which a multi-receive buffer stays posted.
    pub fn min_multi_recv(&self) -> usize {
        self.min_multi_recv.get()
    }

    /// Changes that for the buffers that are posted from now on.
    pub fn set_min_multi_recv(&self, bytes: usize) {
        self.min_multi_recv.set(bytes);
    }
}

/// The completion of one message in a multi-receive buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Its tag and whole length, or why it is not all there.
    pub result: Result<TagInfo, RecvError>,
    /// Where in the buffer it is, or as much of it as fits.
    pub range: Range<usize>,
}

impl Placement {
    #[inline]
    fn new(Placed { info: TagInfo { tag, len }, offset, result }: Placed, size: usize) -> Self {
        Self {
            result: RecvError::outcome(Outcome { result, tag, len }),
            range: offset..offset + len.min(size - offset),
        }
    }
}

/// A multi-receive buffer that has been given back. Nothing writes to it any more.
#[derive(Debug)]
#[non_exhaustive]
pub struct Released<B> {
    /// The buffer.
    pub buffer: B,
    /// Whether it was canceled, or its worker dropped, before it had retired.
    pub canceled: bool,
    /// The completions that [`MultiRecv::next_message`] had not given.
    pub unread: Vec<Placement>,
}

impl<B> Released<B> {
    fn new((outcome, buffer): (Outcome, B), unread: Vec<Placement>) -> Self {
        Self { buffer, canceled: outcome.result.is_err(), unread }
    }
}

/// The engine's record of a buffer.
struct Posting {
    worker: Rc<Shared>,
    key: Key,
}

impl Posting {
    #[inline]
    fn next(&self, size: usize) -> Option<Placement> {
        self.worker.engine.borrow().next_placed(self.key).map(|placed| Placement::new(placed, size))
    }

    fn unread(&self, size: usize) -> Vec<Placement> {
        std::iter::from_fn(|| self.next(size)).collect()
    }
}

impl Drop for Posting {
    fn drop(&mut self) {
        self.worker.with_engine(|engine| engine.forget_multi(self.key));
    }
}

/// A posted multi-receive buffer. Awaiting it is like [`wait`](Self::wait).
///
/// Dropping it takes it out of matching, and loses the messages in it. Its buffer is dropped once
/// nothing is landing there.
#[must_use = "dropping a receive cancels it"]
pub struct MultiRecv<B: 'static> {
    posting: Posting,
    handle: Handle<B>,
    memory: IoVec,
}

impl<B> MultiRecv<B> {
    /// The next message to have finished, and its bytes, which stay readable while later ones land.
    /// Makes no progress.
    ///
    /// They cannot be kept once the buffer is given back:
    ///
    /// ```compile_fail,E0505
    /// fn keep(posted: ucp::MultiRecv<Vec<u8>>) -> u8 {
    ///     let (_, bytes) = posted.next_message().unwrap();
    ///     posted.wait();
    ///     bytes[0]
    /// }
    /// ```
    /// ```compile_fail,E0502
    /// async fn keep(mut posted: ucp::MultiRecv<Vec<u8>>) -> u8 {
    ///     let (_, bytes) = posted.next_message().unwrap();
    ///     (&mut posted).await;
    ///     bytes[0]
    /// }
    /// ```
    #[inline]
    #[must_use = "each message is given only once"]
    pub fn next_message(&self) -> Option<(Placement, &[u8])> {
        let placement = self.posting.next(self.memory.len)?;
        let Range { start, end } = placement.range;
        // SAFETY: the range is within the buffer, which is given back only after the last
        // completion and the end of this borrow, and the engine has finished with it.
        let bytes = unsafe { std::slice::from_raw_parts(self.memory.base.add(start), end - start) };
        Some((placement, bytes))
    }

    /// Waits until [`next_message`](Self::next_message) gives one, or gives `None` once the buffer
    /// is released and all have been given. Dropping the future loses nothing.
    pub async fn next_message_async(&self) -> Option<(Placement, &[u8])> {
        let Posting { worker, key } = &self.posting;
        let find = || self.next_message().map(Some).or_else(|| self.is_released().then_some(None));
        let watch = || worker.engine.borrow().watch_multi(*key);
        worker.until(Topic::Placed(*key), find, watch).await.ok().flatten()
    }

    /// Whether it has retired and all its messages have finished, so that [`wait`](Self::wait)
    /// would return at once. Makes no progress.
    #[inline]
    #[must_use]
    pub fn is_released(&self) -> bool {
        self.handle.is_finished()
    }

    /// Makes progress until it is released or `timeout` has passed, and says which.
    #[must_use = "the time may have run out"]
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.handle.wait_for(timeout)
    }

    /// Releases it as canceled, unless it has been released. While a transfer is landing in it,
    /// this fails with `Busy` and changes nothing: try again after the next message.
    pub fn cancel(&self) -> Result<()> {
        Ok(self.posting.worker.with_engine(|engine| engine.cancel_multi(self.posting.key))?)
    }

    /// Makes progress until it is released, and gives the buffer back.
    pub fn wait(self) -> Released<B> {
        let Self { posting, handle, memory } = self;
        Released::new(handle.wait(), posting.unread(memory.len))
    }
}

impl<B> Future for MultiRecv<B> {
    type Output = Released<B>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Released<B>> {
        ready!(self.handle.poll_finished(context));
        // Every completion goes before the buffer does, so that `next_message` cannot lead to it
        // again, even after a panic.
        let unread = self.posting.unread(self.memory.len);
        self.handle.poll(context).map(|finished| Released::new(finished, unread))
    }
}

impl<B> fmt::Debug for MultiRecv<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MultiRecv").field("released", &self.is_released()).finish()
    }
}
