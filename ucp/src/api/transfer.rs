//! The handles of sends and tagged receives.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use ucs::{Error, Result, Status};

use super::request::State;
use super::slot::Handle;
use super::{RecvBuffer, SendBuffer};
use crate::TagInfo;
use crate::engine::Outcome;

/// A send or a put, and the buffer that it owns. Await it, or [`wait`](Self::wait) for it.
///
/// Dropping it lets the send carry on as the worker makes progress, and drops the buffer after
/// that. Forgetting it does the same but leaks.
#[must_use = "a send is not known to have left this process until it is complete"]
pub struct SendRequest<B: SendBuffer>(pub(super) State<B>);

impl<B: SendBuffer> SendRequest<B> {
    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    #[must_use]
    pub fn is_complete(&self) -> bool {
        self.0.is_complete()
    }

    /// Makes progress until the send is complete or `timeout` has passed, and says which.
    #[must_use = "the time may have run out"]
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.0.wait_for(timeout)
    }

    /// Asks that a tagged message that no receive has matched be withdrawn, or an active message
    /// of which nothing has gone. Anything else is left as it is.
    ///
    /// The send still has one outcome, which may need the peer's answer: `Canceled` if the message
    /// will never be received, success if it has been or can be, or the endpoint's error.
    pub fn cancel(&self) {
        if let Some(handle) = self.0.handle() {
            handle.cancel_send();
        }
    }

    /// Makes progress until the send is complete, and gives back the buffer.
    ///
    /// Success means that the message needs nothing more of this process. Only for a synchronous
    /// send does it mean that the peer has received it.
    #[inline(always)]
    pub fn wait(self) -> (Result<()>, B) {
        let (result, buffer) = self.0.wait(0);
        (result.map(drop), buffer)
    }
}

impl<B: SendBuffer> Future for SendRequest<B> {
    type Output = (Result<()>, B);

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_take(context).map(|state| Self(state).wait())
    }
}

/// A receive, and the buffer that it owns. Await it, or [`wait`](Self::wait) for it.
///
/// Dropping it cancels it if no message has matched it. If one has, that message is lost. Where
/// that matters, give a timeout or `select!` only `&mut` of it, and afterwards
/// [`cancel`](Self::cancel) it and take its outcome. Forgetting it leaks the buffer, and the
/// receive stays posted.
#[must_use = "dropping a receive cancels it"]
pub struct RecvRequest<B: RecvBuffer>(pub(super) Handle<B>);

impl<B: RecvBuffer> RecvRequest<B> {
    /// Whether [`wait`](Self::wait) would return at once. Makes no progress.
    #[inline]
    #[must_use]
    pub fn is_complete(&self) -> bool {
        self.0.is_finished()
    }

    /// Makes progress until the receive is complete or `timeout` has passed, and says which.
    #[must_use = "the time may have run out"]
    pub fn wait_for(&self, timeout: Duration) -> bool {
        self.0.wait_for(timeout)
    }

    /// Completes the receive as [`Canceled`](RecvError::Canceled) if no message has matched it,
    /// and says whether it did.
    pub fn cancel(&self) -> bool {
        self.0.cancel()
    }

    /// Makes progress until the receive is complete, and gives back the buffer.
    ///
    /// An unmatched receive belongs to no peer, so no peer's death ends this wait.
    #[inline(always)]
    pub fn wait(self) -> (Result<TagInfo, RecvError>, B) {
        Self::conclude(self.0.wait())
    }

    #[inline(always)]
    fn conclude((outcome, mut buffer): (Outcome, B)) -> (Result<TagInfo, RecvError>, B) {
        let result = RecvError::outcome(outcome);
        if let Ok(info) = result {
            // SAFETY: a receive succeeds only when the whole message is in its buffer.
            #[allow(unsafe_code)]
            unsafe {
                buffer.filled(info.len);
            }
        }
        (result, buffer)
    }
}

impl<B: RecvBuffer> Future for RecvRequest<B> {
    type Output = (Result<TagInfo, RecvError>, B);

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(context).map(Self::conclude)
    }
}

/// Why a receive did not deliver a message.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecvError {
    /// The message was longer than the buffer, and is gone. Its send succeeds all the same.
    Truncated(TagInfo),
    /// It was canceled, or its worker was dropped.
    Canceled,
    /// It matched a message whose sender failed before all of it had come.
    Failed(Error),
}

impl RecvError {
    #[inline(always)]
    pub(super) fn outcome(Outcome { result, tag, len }: Outcome) -> Result<TagInfo, Self> {
        let info = TagInfo { tag, len };
        result.map(|()| info).map_err(|error| match error.status() {
            Status::Truncated => Self::Truncated(info),
            Status::Canceled => Self::Canceled,
            _ => Self::Failed(error),
        })
    }
}

impl fmt::Display for RecvError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Truncated(TagInfo { tag, len }) => {
                write!(
                    f,
                    "the message with tag {tag:#x} has {len} bytes, more than the buffer holds"
                )
            }
            Self::Canceled => f.write_str("the receive was canceled"),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for RecvError {}

impl From<RecvError> for Error {
    fn from(error: RecvError) -> Self {
        match error {
            RecvError::Truncated(_) => Self::new(Status::Truncated, error.to_string()),
            RecvError::Canceled => Self::new(Status::Canceled, error.to_string()),
            RecvError::Failed(error) => error,
        }
    }
}

impl From<RecvError> for std::io::Error {
    fn from(error: RecvError) -> Self {
        Error::from(error).into()
    }
}

impl<B: SendBuffer> fmt::Debug for SendRequest<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendRequest").field("complete", &self.is_complete()).finish()
    }
}

impl<B: RecvBuffer> fmt::Debug for RecvRequest<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvRequest").field("complete", &self.is_complete()).finish()
    }
}
