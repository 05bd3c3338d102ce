//! What the two ends of a reliable connection tell each other.

use ucs::envelope::Format;
use ucs::sys::Namespace;

use crate::ib::port::PortAddress;

pub(crate) const ADDRESS: Format = Format { name: "rc address", magic: *b"UAr", version: 1 };
pub(crate) const DATAGRAM: Format = Format { name: "rc datagram", magic: *b"UDr", version: 1 };

/// The longest header of a zero-copy message.
pub(super) const MAX_HEADER: usize = 256;
/// The size of every receive buffer, and so of the longest message.
pub(crate) const SEGMENT: usize = 8192 + MAX_HEADER;

ucs::record! {
    pub(crate) struct Address {
        /// Random, so that it names this interface alone even after its numbers are reused.
        token: u64,
        port: PortAddress,
        /// The queue pair on which the interface takes datagrams.
        wireup: u32,
        /// The one on which its process answers probes.
        beacon: u32,
        /// That process, for peers that can watch it.
        namespace: Namespace,
        pid: u32,
    }

    /// One end's half of a connection.
    #[derive(Default)]
    pub(crate) struct Offer {
        queue_pair: u32,
        first_packet: u32,
        /// The messages that the other end may send before it hears back.
        window: u16,
        /// The reads and atomics that this end serves at once.
        reads: u8,
        /// A word that is there to be read, which makes earlier writes land.
        flush_address: u64,
        flush_key: u32,
    }

    pub(crate) struct Datagram {
        /// One of [`kind`].
        kind: u8,
        /// The token of the interface that it is for.
        to: u64,
        from: Address,
        /// The sender's name for the connection, and the receiver's or else 0.
        source: u64,
        target: u64,
        offer: Offer,
        /// In a close, how many messages in all the receiver is to wait for.
        messages: u64,
    }
}

impl Datagram {
    pub(super) fn new(kind: u8, from: Address, to: &Address, source: u64, target: u64) -> Self {
        Self { kind, to: to.token, from, source, target, offer: Offer::default(), messages: 0 }
    }

    pub(super) fn reply(&self, kind: u8, from: Address) -> Self {
        Self::new(kind, from, &self.from, self.target, self.source)
    }
}

pub(crate) mod kind {
    /// Opens a connection with an offer. Repeated until accepted.
    pub(crate) const REQUEST: u8 = 1;
    /// Answers with an offer. Repeated until the other end is ready, or has sent a message.
    pub(crate) const ACCEPT: u8 = 2;
    pub(crate) const READY: u8 = 3;
    /// The sender could not make its half.
    pub(crate) const REFUSE: u8 = 4;
    /// The sender has closed the connection, or found it broken. Repeated until acknowledged.
    pub(crate) const CLOSE: u8 = 5;
    pub(crate) const ABORT: u8 = 6;
    pub(crate) const ACKNOWLEDGE: u8 = 7;
    /// Asks a beacon whether an interface exists, and its two answers.
    pub(crate) const PROBE: u8 = 8;
    pub(crate) const ALIVE: u8 = 9;
    pub(crate) const GONE: u8 = 10;
}

/// The immediate data of a send, which leaves its buffer to the payload alone.
#[derive(Clone, Copy)]
pub(crate) struct Immediate {
    /// The message's id. A send with none only returns credits.
    pub(crate) id: Option<u8>,
    /// How many more messages the receiver may send.
    pub(crate) credits: u16,
}

impl Immediate {
    const IS_MESSAGE: u32 = 1 << 8;

    #[inline]
    pub(crate) fn to_bits(self) -> u32 {
        u32::from(self.credits) << 16 | self.id.map_or(0, |id| Self::IS_MESSAGE | u32::from(id))
    }

    #[inline]
    pub(crate) fn from_bits(bits: u32) -> Self {
        Self {
            id: (bits & Self::IS_MESSAGE != 0).then_some(bits as u8),
            credits: (bits >> 16) as u16,
        }
    }
}
