//! What workers and endpoints have moved, and what they hold.
//!
//! The side that starts a transfer counts it, once, when it has chosen the lane. Receiving a
//! message and touching mapped memory count nothing, since each takes only a few instructions.

mod tally;

pub(crate) use tally::Tally;
use uct::CacheCounters;

/// A way of moving data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// Tagged and active messages that were sent whole. The bytes include active messages' headers.
    Eager,
    /// Those that were announced, with their whole length. Their payloads are counted again as
    /// they move, by one of the next two.
    Rendezvous,
    /// Payloads that this side streamed. A striped one counts on each rail, with its share.
    RendezvousSend,
    /// Payloads that this side, their receiver, read from the sender's memory. Stripes likewise.
    RendezvousRead,
    /// Sends to a stream that were not empty.
    Stream,
    /// Puts that the transport carries out. Stores to mapped memory are not counted, and neither
    /// are the loads and atomics there.
    Put,
    /// Gets, likewise.
    Get,
    /// Atomics, likewise, with the width of their words.
    Atomic,
    /// Puts that the target's worker carries out.
    SoftwarePut,
    /// Gets, likewise.
    SoftwareGet,
    /// Atomics, likewise.
    SoftwareAtomic,
}

/// What has been started with one protocol on one lane, whether or not it has succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Our transport and device, such as `tcp/eth0`.
    pub lane: String,
    /// The protocol.
    pub protocol: Protocol,
    /// How many messages or operations.
    pub messages: u64,
    /// Their bytes, without the library's own headers.
    pub bytes: u64,
}

/// A snapshot from [`Worker::counters`](crate::Worker::counters) or
/// [`Endpoint::counters`](crate::Endpoint::counters).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Each lane and protocol that has been used, in that order.
    pub traffic: Vec<Traffic>,
    /// The tagged and active messages that have come, or been announced, and not been received.
    pub unexpected_messages: usize,
    /// The payloads of those that were sent eagerly, and the bytes of streams that wait.
    pub unexpected_bytes: usize,
    /// The registration caches of the context, added up. All of its workers share them.
    pub cache: CacheCounters,
}
