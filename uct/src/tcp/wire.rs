//! What goes over a TCP connection: one [`Hello`] from the side that dials, then frames both
//! ways. Parsing trusts nothing.
#![allow(unreachable_pub, missing_docs)]

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ucs::codec::Field;
use ucs::envelope::Format;
use ucs::sys::Namespace;
use ucs::{Error, Status};

use crate::{Atomic, AtomicOp, Width};

pub const ADDRESS: Format = Format { name: "tcp address", magic: *b"UAt", version: 1 };
pub const KEY: Format = Format { name: "tcp key", magic: *b"UKt", version: 1 };

pub const MAGIC: [u8; 4] = *b"UCRT";
/// Of the hello and the frames.
pub const VERSION: u8 = 1;

/// The longest zero-copy payload. Other frames get a turn between two of these.
pub const MAX_PAYLOAD: usize = 1 << 20;
/// The longest header of a zero-copy message.
pub const MAX_HEADER: usize = 256;
/// The longest body of any frame.
pub const MAX_BODY: usize = MAX_PAYLOAD + MAX_HEADER;
/// The longest get. The target buffers its replies.
pub const MAX_GET: usize = 256 << 10;

ucs::record! {
    pub struct Address {
        /// Names the interface, and is the secret that a peer must present.
        token: u128,
        /// Within which a loopback address holds.
        namespace: Namespace,
        /// IPv4 addresses are mapped.
        ip: [u8; 16],
        port: u16,
    }

    pub struct Hello {
        magic: [u8; 4],
        version: u8,
        /// Nonzero if the other side may use this connection for its own `connect`.
        shared: u8,
        from: u128,
        to: u128,
    }

    pub struct FrameHeader {
        /// The bytes that follow.
        len: u32,
        kind: u8,
        /// The id of a message, or the [`Fault`].
        id: u8,
        /// How much of a [`Kind::Bulk`] body is its header.
        header_len: u16,
    }

    /// Begins the body of a put, get or atomic.
    pub struct Place {
        secret: u128,
        offset: u64,
    }

    pub struct GetBody {
        place: Place,
        len: u32,
    }

    pub struct AtomicBody {
        place: Place,
        op: u8,
        width: u8,
        /// Nonzero if the previous value is wanted.
        fetch: u8,
        operand: u64,
        expected: u64,
    }
}

impl Address {
    pub fn new(token: u128, socket: SocketAddr) -> Self {
        let ip = match socket.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { token, namespace: Namespace::network(), ip: ip.octets(), port: socket.port() }
    }

    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An active message.
    Message = 1,
    /// An active message whose payload the receiver may place.
    Bulk,
    /// Both sides dialled: the receiver is to send on this socket and close its own.
    Invite,
    /// A [`Place`], then data.
    Put,
    /// A [`GetBody`].
    Get,
    /// An [`AtomicBody`].
    Atomic,
    /// Asks for an empty reply.
    Flush,
    /// Answers the oldest unanswered get, fetching atomic or flush.
    Reply,
    /// The sender is closing the connection, for the [`Fault`] in `id`.
    Fault,
}

impl FrameHeader {
    pub fn new(kind: Kind, id: u8, len: usize) -> Self {
        Self { len: len as u32, kind: kind as u8, id, header_len: 0 }
    }

    /// The kind of frame, if the header is possible.
    #[inline]
    pub fn check(&self) -> Result<Kind, Fault> {
        use Kind::*;
        const KINDS: [Kind; 9] = [Message, Bulk, Invite, Put, Get, Atomic, Flush, Reply, Fault];
        let (len, header_len) = (self.len as usize, usize::from(self.header_len));
        let kind = KINDS.get(usize::from(self.kind).wrapping_sub(1));
        match kind {
            None => Err(self::Fault::UnknownKind),
            Some(_) if len > MAX_BODY => Err(self::Fault::TooLong),
            Some(Bulk) if header_len > len.min(MAX_HEADER) || len - header_len > MAX_PAYLOAD => {
                Err(self::Fault::Malformed)
            }
            Some(&kind) => Ok(kind),
        }
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        self.put(&mut &mut bytes[..]);
        bytes
    }
}

impl AtomicBody {
    pub fn new(place: Place, atomic: Atomic, fetch: bool) -> Self {
        let (op, expected) = match atomic.op {
            AtomicOp::Add => (0, 0),
            AtomicOp::And => (1, 0),
            AtomicOp::Or => (2, 0),
            AtomicOp::Xor => (3, 0),
            AtomicOp::Swap => (4, 0),
            AtomicOp::CompareSwap { expected } => (5, expected),
        };
        let (width, operand) = (atomic.width as u8, atomic.operand);
        Self { place, op, width, fetch: fetch.into(), operand, expected }
    }

    pub fn atomic(&self) -> Option<Atomic> {
        use AtomicOp::*;
        let ops = [Add, And, Or, Xor, Swap, CompareSwap { expected: self.expected }];
        let width = [Width::U32, Width::U64].into_iter().find(|&width| width as u8 == self.width);
        Some(Atomic { op: *ops.get(usize::from(self.op))?, width: width?, operand: self.operand })
    }
}

macro_rules! faults {
    ($($name:ident = $code:literal, $status:ident, $text:literal;)*) => {
        /// What one side can find wrong with what the other sent.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault {
            $($name = $code,)*
        }

        impl Fault {
            fn describe(code: u8) -> (Status, &'static str) {
                match code {
                    $($code => (Status::$status, $text),)*
                    _ => (Status::Io, "something that it could not accept"),
                }
            }
        }
    };
}

faults! {
    WrongVersion = 1, Unsupported, "a hello of another wire format version";
    WrongToken = 2, Unreachable, "a hello for an interface that no longer has that port";
    UnknownKind = 3, Io, "a frame of unknown kind";
    TooLong = 4, Io, "a frame longer than the limit";
    Malformed = 5, Io, "a malformed frame";
    Unasked = 6, Io, "a reply that matches no request";
    TooManyRequests = 7, Io, "more requests than it had room to answer";
    BadKey = 8, InvalidAddress, "a revoked or unknown key, or a misaligned word";
    OutOfRange = 9, OutOfRange, "an access outside its key's region";
    Denied = 10, Rejected, "an access that its key does not allow";
    NoDescriptor = 11, ExceedsLimit, "a connection, being out of descriptors; see `ulimit -n`";
}

impl Fault {
    /// The error of the side that found the fault.
    pub fn found(self) -> Error {
        let (status, text) = Self::describe(self as u8);
        Error::new(status, format!("the peer sent {text}"))
    }

    /// The error of the side that is told of the fault with this `code`.
    pub fn reported(code: u8) -> Error {
        let (status, text) = Self::describe(code);
        Error::new(status, format!("the peer refused {text}"))
    }
}

impl From<Status> for Fault {
    fn from(status: Status) -> Self {
        match status {
            Status::OutOfRange => Self::OutOfRange,
            Status::Rejected => Self::Denied,
            _ => Self::BadKey,
        }
    }
}
