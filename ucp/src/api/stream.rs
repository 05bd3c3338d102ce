//! An endpoint's stream behind the traits of asynchronous input and output.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem};

use super::{Endpoint, ReadRequest, Request, SendRequest};

/// The most bytes in one send or receive.
const CHUNK: usize = 64 << 10;
/// The most sends that are under way before writing waits.
const MAX_SENDS: usize = 8;

/// An endpoint's stream as `AsyncRead`, `AsyncBufRead` and `AsyncWrite`: tokio's with the feature
/// `tokio`, and those of `futures` with `futures-io`.
///
/// The traits lend their buffers, so it copies each byte once on either side, which
/// [`Endpoint::stream_send`] and [`Endpoint::stream_recv`] do not. What is written is sent without
/// a flush, and a flush waits until it has left this process. A shutdown ends this direction alone.
/// Reading gives 0 bytes once the peer has shut down or closed its endpoint, and an error if the
/// stream ended in any other way.
///
/// Dropping the future of one read or write loses nothing. If the stream is dropped, what was
/// written is still sent, and what it had taken but not given is lost.
pub struct Stream {
    endpoint: Endpoint,
    /// What the last receive took, and how much of that has been given.
    received: Vec<u8>,
    given: usize,
    receive: Option<ReadRequest<Vec<u8>>>,
    sends: VecDeque<SendRequest<Vec<u8>>>,
    /// The first failure of a send. Later bytes would follow a gap.
    failure: Option<ucs::Error>,
    is_shut_down: bool,
    end: Option<Request>,
}

impl Stream {
    /// The stream of `endpoint`. One made of a clone may write while this one reads.
    #[must_use]
    pub fn new(endpoint: Endpoint) -> Self {
        let (received, given, receive, sends, failure, is_shut_down, end) = Default::default();
        Self { endpoint, received, given, receive, sends, failure, is_shut_down, end }
    }

    /// Its endpoint.
    #[must_use]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Whether the peer has ended its own direction on purpose.
    fn is_whole(&self) -> bool {
        let engine = self.endpoint.worker.engine.borrow();
        engine.state.endpoints.get(self.endpoint.key).is_some_and(|e| e.inbox.is_whole)
    }

    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        if self.given == self.received.len() {
            let receive = self.receive.get_or_insert_with(|| {
                let mut buffer = mem::take(&mut self.received);
                self.given = 0;
                buffer.clear();
                buffer.reserve(CHUNK);
                self.endpoint.stream_recv(buffer)
            });
            let (result, buffer) = ready!(Pin::new(receive).poll(context));
            (self.receive, self.received) = (None, buffer);
            if let Some(error) = result.err().filter(|_| !self.is_whole()) {
                return Poll::Ready(Err(error.into()));
            }
        }
        Poll::Ready(Ok(&self.received[self.given..]))
    }

    fn advance(&mut self, len: usize) {
        self.given += len.min(self.received.len() - self.given);
    }

    /// Lends `take` up to `room` bytes, and says how many.
    fn poll_take(
        &mut self,
        context: &mut Context<'_>,
        room: usize,
        take: impl FnOnce(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let bytes = if room == 0 { &[] } else { ready!(self.poll_fill(context))? };
        let len = bytes.len().min(room);
        take(&bytes[..len]);
        self.advance(len);
        Poll::Ready(Ok(len))
    }

    /// Ends the oldest send, if there is one, and gives its buffer.
    fn poll_oldest(&mut self, context: &mut Context<'_>) -> Poll<Vec<u8>> {
        let Some(oldest) = self.sends.front_mut() else { return Poll::Ready(Vec::new()) };
        let (result, buffer) = ready!(Pin::new(oldest).poll(context));
        self.sends.pop_front();
        self.failure = self.failure.take().or(result.err());
        Poll::Ready(buffer)
    }

    fn poll_send(
        &mut self,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let reuses = self.sends.len() == MAX_SENDS
            || self.sends.front().is_some_and(SendRequest::is_complete);
        let mut buffer = if reuses { ready!(self.poll_oldest(context)) } else { Vec::new() };
        if let Some(error) = self.failure.clone().or_else(|| self.endpoint.error()) {
            return Poll::Ready(Err(error.into()));
        }
        if self.is_shut_down {
            let error = io::Error::new(io::ErrorKind::BrokenPipe, "the stream was shut down");
            return Poll::Ready(Err(error));
        }
        buffer.clear();
        for part in parts {
            buffer.extend_from_slice(&part[..part.len().min(CHUNK - buffer.len())]);
        }
        let len = buffer.len();
        self.sends.push_back(self.endpoint.stream_send(buffer));
        Poll::Ready(Ok(len))
    }

    fn poll_sent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.sends.is_empty() {
            ready!(self.poll_oldest(context));
        }
        Poll::Ready(self.failure.clone().map_or(Ok(()), |error| Err(error.into())))
    }

    fn poll_end(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // A stream that has lost bytes must not look whole.
        ready!(self.poll_sent(context))?;
        if !mem::replace(&mut self.is_shut_down, true) {
            let Endpoint { worker, key, .. } = &self.endpoint;
            self.end = Some(Request::start(worker, |engine, end| engine.stream_end(*key, end)));
        }
        if let Some(end) = &mut self.end {
            let result = ready!(Pin::new(end).poll(context));
            // A peer that has closed in order need not be told.
            (self.end, self.failure) = (None, result.err().filter(|_| !self.is_whole()));
        }
        self.poll_sent(context)
    }
}

impl From<Endpoint> for Stream {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(endpoint)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.endpoint).finish()
    }
}

/// What the two families of traits have in common. `$more` is the rest of `AsyncWrite`.
macro_rules! buffered_read_and_write {
    ($($family:ident)::+, $shut_down:ident, { $($more:tt)* }) => {
        impl $($family)::+::AsyncBufRead for Stream {
            fn poll_fill_buf(
                self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<&[u8]>> {
                self.get_mut().poll_fill(context)
            }

            fn consume(mut self: Pin<&mut Self>, len: usize) {
                self.advance(len);
            }
        }

        impl $($family)::+::AsyncWrite for Stream {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.poll_send(context, &[IoSlice::new(bytes)])
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                parts: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.poll_send(context, parts)
            }

            fn poll_flush(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                self.poll_sent(context)
            }

            fn $shut_down(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                self.poll_end(context)
            }

            $($more)*
        }
    };
}

#[cfg(feature = "futures-io")]
buffered_read_and_write!(futures_io, poll_close, {});

#[cfg(feature = "futures-io")]
impl futures_io::AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_take(context, out.len(), |bytes| out[..bytes.len()].copy_from_slice(bytes))
    }
}

#[cfg(feature = "tokio")]
buffered_read_and_write!(tokio::io, poll_shutdown, {
    fn is_write_vectored(&self) -> bool {
        true
    }
});

#[cfg(feature = "tokio")]
impl tokio::io::AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut tokio::io::ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_take(context, out.remaining(), |bytes| out.put_slice(bytes)).map_ok(drop)
    }
}
