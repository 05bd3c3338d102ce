//! The handles of operations that yield a value, or bytes with no tag.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use ucs::Result;
use ucs::slab::Key;

use super::RecvBuffer;
use super::shared::{SPENT, Shared};
use super::slot::Handle;
use crate::data::Datatype;
use crate::engine::{Active, Engine};

/// An operation that owns a `T`, and may have needed no request.
pub(super) enum State<T: 'static> {
    /// It was done at once, and needed no slot.
    Done(T),
    Started(Handle<T>),
    /// Its future has given its outcome.
    Spent,
}

impl<T> State<T> {
    #[inline]
    pub(super) fn is_complete(&self) -> bool {
        matches!(self, Self::Done(_)) || self.handle().is_some_and(Handle::is_finished)
    }

    #[inline]
    pub(super) fn handle(&self) -> Option<&Handle<T>> {
        if let Self::Started(handle) = self { Some(handle) } else { None }
    }

    pub(super) fn wait_for(&self, timeout: Duration) -> bool {
        matches!(self, Self::Done(_)) || self.handle().expect(SPENT).wait_for(timeout)
    }

    /// Gives the bytes that it moved, which are `done_len` if that was at once, and the `T`.
    #[inline(always)]
    pub(super) fn wait(self, done_len: usize) -> (Result<usize>, T) {
        match self {
            Self::Done(value) => (Ok(done_len), value),
            Self::Started(handle) => {
                let (outcome, value) = handle.wait();
                (outcome.result.map(|()| outcome.len), value)
            }
            Self::Spent => spent(),
        }
    }

    /// Takes it once it is complete, so that waiting for it returns at once.
    #[inline]
    pub(super) fn poll_take(&mut self, context: &Context<'_>) -> Poll<Self> {
        if let Some(handle) = self.handle() {
            ready!(handle.poll_finished(context));
        }
        Poll::Ready(std::mem::replace(self, Self::Spent))
    }
}

#[cold]
fn spent() -> ! {
    panic!("{SPENT}")
}

/// Nothing points to a `T` that is here, and it is never pinned.
impl<T> Unpin for State<T> {}

/// A flush, a close or an atomic operation, which yields a `T`. Await it, or
/// [`wait`](Self::wait) for it.
///
/// Dropping it lets the operation carry on as the worker makes progress.
#[must_use = "an operation is not known to have succeeded until it is complete"]
pub struct Request<T: 'static = ()>(pub(super) State<T>);

impl Request {
    pub(super) fn start(worker: &Rc<Shared>, start: impl FnOnce(&mut Engine, Active)) -> Self {
        let (handle, request) = Handle::start(worker, 0, (), |()| Datatype::EMPTY);
        worker.with_engine(|engine| start(engine, request));
        Self(State::Started(handle))
    }

    #[inline]
    pub(super) fn flush(worker: &Rc<Shared>, only: Option<Key>) -> Self {
        if worker.engine.borrow_mut().is_flushed(only) {
            return Self(State::Done(()));
        }
        Self::start(worker, |engine, flush| engine.flush(only, flush))
    }
}

impl<T> Request<T> {
    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    #[must_use]
    pub fn is_complete(&self) -> bool {
        self.0.is_complete()
    }

    /// Makes progress until it is complete or `timeout` has passed, and says which.
    #[must_use = "the time may have run out"]
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.0.wait_for(timeout)
    }

    /// Makes progress until it is complete.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        let (result, value) = self.0.wait(0);
        result.map(|_| value)
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_take(context).map(|state| Self(state).wait())
    }
}

/// A get, a stream receive or the receive of an active message, and the buffer that it owns. Await
/// it, or [`wait`](Self::wait) for it.
///
/// Dropping it cancels a stream receive that has taken nothing. Anything else carries on, and its
/// bytes are lost.
#[must_use = "its bytes are lost unless it is waited for"]
pub struct ReadRequest<B: RecvBuffer> {
    pub(super) state: State<B>,
    /// The bytes that were read, if that was done at once.
    pub(super) len: usize,
}

impl<B: RecvBuffer> ReadRequest<B> {
    pub(super) fn started(handle: Handle<B>) -> Self {
        Self { state: State::Started(handle), len: 0 }
    }

    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    #[must_use]
    pub fn is_complete(&self) -> bool {
        self.state.is_complete()
    }

    /// Makes progress until it is complete or `timeout` has passed, and says which.
    #[must_use = "the time may have run out"]
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.state.wait_for(timeout)
    }

    /// Completes a stream receive that has taken nothing as `Canceled`, and says whether it did.
    pub fn cancel(&self) -> bool {
        self.state.handle().is_some_and(Handle::cancel)
    }

    /// Makes progress until it is complete. Gives the number of bytes, and the buffer.
    #[inline(always)]
    pub fn wait(self) -> (Result<usize>, B) {
        let (result, mut buffer) = self.state.wait(self.len);
        if let Ok(len) = result {
            // SAFETY: it succeeds only when that many bytes are in its buffer.
            #[allow(unsafe_code)]
            unsafe {
                buffer.filled(len);
            }
        }
        (result, buffer)
    }
}

impl<B: RecvBuffer> Future for ReadRequest<B> {
    type Output = (Result<usize>, B);

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.state.poll_take(context).map(|state| Self { state, len: self.len }.wait())
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("complete", &self.is_complete()).finish()
    }
}

impl<B: RecvBuffer> fmt::Debug for ReadRequest<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadRequest").field("complete", &self.is_complete()).finish()
    }
}
