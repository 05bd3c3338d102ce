//! The handles of operations that yield a value, or bytes with no tag.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use ucs::Result;
use ucs::slab::Key;

use super::RecvBuffer;
use super::shared::Shared;
use super::slot::Handle;
use crate::data::Datatype;
use crate::engine::{Active, Engine};

/// A flush, a close or an atomic operation, which yields a `T`.
///
/// Dropping it lets the operation carry on as the worker makes progress.
#[must_use = "an operation is not known to have succeeded until it is complete"]
pub struct Request<T: 'static = ()>(pub(super) State<T>);

pub(super) enum State<T: 'static> {
    /// It was done at once, and needed no slot.
    Done(T),
    Started(Handle<T>),
}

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
    pub fn is_complete(&self) -> bool {
        match &self.0 {
            State::Done(_) => true,
            State::Started(handle) => handle.is_finished(),
        }
    }

    /// Makes progress until it is complete or `timeout` has passed, and says which.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        match &self.0 {
            State::Done(_) => true,
            State::Started(handle) => handle.wait_for(timeout),
        }
    }

    /// Makes progress until it is complete.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        match self.0 {
            State::Done(value) => Ok(value),
            State::Started(handle) => {
                let (outcome, value) = handle.wait();
                outcome.result.map(|()| value)
            }
        }
    }
}

/// A get, a stream receive or the receive of an active message, and the buffer that it owns.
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
    pub fn is_complete(&self) -> bool {
        match &self.state {
            State::Done(_) => true,
            State::Started(handle) => handle.is_finished(),
        }
    }

    /// Makes progress until it is complete or `timeout` has passed, and says which.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        match &self.state {
            State::Done(_) => true,
            State::Started(handle) => handle.wait_for(timeout),
        }
    }

    /// Completes a stream receive that has taken nothing as `Canceled`, and says whether it did.
    pub fn cancel(&self) -> bool {
        matches!(&self.state, State::Started(handle) if handle.cancel())
    }

    /// Makes progress until it is complete. Gives the number of bytes, and the buffer.
    #[inline(always)]
    pub fn wait(self) -> (Result<usize>, B) {
        let (result, mut buffer) = match self.state {
            State::Done(buffer) => (Ok(self.len), buffer),
            State::Started(handle) => {
                let (outcome, buffer) = handle.wait();
                (outcome.result.map(|()| outcome.len), buffer)
            }
        };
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
