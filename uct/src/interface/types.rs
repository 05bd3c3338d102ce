//! The vocabulary that interfaces and transports share.

use ucs::Error;
use ucs::cost::Cost;
use ucs::slab::Key;

use super::AtomicOps;

/// One end of a reliable, ordered, two-way connection, as known to the interface that made it.
///
/// It is only a name: once the connection has ended, operations on it fail with
/// [`NotConnected`](ucs::Status::NotConnected).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(pub Key);

/// Names an operation that has not completed. On each endpoint, tickets never fall, and they
/// complete in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// What became of an operation that was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a pending operation needs more progress"]
pub enum Started {
    /// It has completed: its buffers are free, and it needs no more progress from this side.
    Done,
    /// It completes with an [`Event::Completed`] that reaches this ticket, or fails with
    /// [`Event::Closed`].
    Pending(Ticket),
}

/// Something that polling found.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// An active message.
    Message {
        /// Where it came from, and where to reply.
        endpoint: Endpoint,
        /// The sender's choice of handler.
        id: u8,
        /// Its header and payload together.
        data: &'a [u8],
    },
    /// The header of a zero-copy message whose payload is still on its way.
    ///
    /// [`land`](crate::Interface::land) then has the payload written straight to its
    /// destination. Otherwise the whole arrives later as an ordinary [`Message`](Self::Message).
    Header {
        /// Where it comes from.
        endpoint: Endpoint,
        /// The sender's choice of handler.
        id: u8,
        /// The header.
        header: &'a [u8],
        /// The length of the payload.
        len: usize,
    },
    /// The payload given to [`land`](crate::Interface::land) is in place.
    Landed {
        /// Where it came from.
        endpoint: Endpoint,
    },
    /// The result of a pending [`get`](crate::Interface::get), or the eight little-endian bytes
    /// of a pending [`atomic_fetch`](crate::Interface::atomic_fetch).
    Fetched {
        /// The operation's endpoint.
        endpoint: Endpoint,
        /// The operation.
        ticket: Ticket,
        /// What was read.
        data: &'a [u8],
    },
    /// Pending operations have completed.
    Completed {
        /// Their endpoint.
        endpoint: Endpoint,
        /// Every ticket up to and including this one.
        through: Ticket,
    },
    /// An operation that met [`NoResource`](ucs::Status::NoResource) is worth trying again.
    Writable {
        /// Its endpoint.
        endpoint: Endpoint,
    },
    /// A peer has connected. This precedes its messages.
    Accepted {
        /// This side of the connection.
        endpoint: Endpoint,
    },
    /// The connection has ended, and everything that arrived on it has been delivered. Its
    /// pending operations have failed, and their buffers are free.
    Closed {
        /// The endpoint, which is now gone.
        endpoint: Endpoint,
        /// Why.
        error: Error,
    },
}

/// How a peer is reached. The lesser is the better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Route {
    /// It is on the same host or link.
    Direct,
    /// It may be reachable through a router.
    Routed,
}

/// One way of moving the bytes of an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Mode {
    /// The most bytes in one operation, or 0 if the transport lacks this mode.
    pub max: usize,
    /// The time that one operation occupies the slower side.
    pub cost: Cost,
}

impl Mode {
    /// One that moves up to `max` bytes.
    pub const fn new(max: usize, cost: Cost) -> Self {
        Self { max, cost }
    }
}

/// The modes of one operation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Operation {
    /// Through the transport's own buffers: the short and bcopy forms.
    pub copy: Mode,
    /// Straight from or to the caller's memory.
    pub zcopy: Mode,
}

impl Operation {
    /// One with these modes. A mode that the transport lacks is the default.
    pub const fn new(copy: Mode, zcopy: Mode) -> Self {
        Self { copy, zcopy }
    }
}

/// What an interface can do, and how fast.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Active messages. For zero-copy the limit counts the payload alone.
    pub am: Operation,
    /// Writes to a peer's memory.
    pub put: Operation,
    /// Reads from a peer's memory.
    pub get: Operation,
    /// The longest header of a zero-copy active message.
    pub max_header: usize,
    /// The most segments in a zero-copy operation.
    pub max_iov: usize,
    /// The atomic operations on 32-bit words.
    pub atomics32: AtomicOps,
    /// The atomic operations on 64-bit words.
    pub atomics64: AtomicOps,
    /// Whether put, get and atomics complete while the peer makes no progress.
    pub one_sided: bool,
    /// Whether an adapter makes its atomics, which are then not atomic with respect to a CPU's.
    pub adapter_atomics: bool,
    /// Nanoseconds for a short message to reach the peer.
    pub latency_ns: f64,
}

impl Capabilities {
    /// Those of a transport that copies its messages, and whose put, get and atomics are this
    /// thread's own loads and stores.
    pub(crate) fn of_direct_access(messages: Mode, latency_ns: f64) -> Self {
        // Cost: `uct_perftest --pair -x shm -t get_bw`.
        let direct = Mode { max: usize::MAX, cost: Cost::with_bandwidth(20.0, 15.0) };
        let direct = Operation { copy: direct, zcopy: direct };
        Self {
            am: Operation { copy: messages, zcopy: Mode::default() },
            put: direct,
            get: direct,
            max_header: 0,
            max_iov: usize::MAX,
            atomics32: AtomicOps::all(),
            atomics64: AtomicOps::all(),
            one_sided: true,
            adapter_atomics: false,
            latency_ns,
        }
    }
}
