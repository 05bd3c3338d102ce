//! The active messages that workers exchange. Their version is that of the worker address, which
//! a peer has read before it sends any. Parsing trusts nothing. An empty message means nothing.
#![allow(unreachable_pub, missing_docs)]

use ucs::Status;
use ucs::codec::{Field, append_string, take_string};
use uct::{Atomic, AtomicOp, Width};

/// The header of one kind of message.
pub trait Header: Field {
    /// Its active-message id.
    const ID: u8;
}

macro_rules! messages {
    ($($(#[$doc:meta])* $id:literal $name:ident { $($field:ident),* })*) => {
        ucs::record! { $($(#[$doc])* pub struct $name { $($field: u64,)* })* }
        $(impl Header for $name { const ID: u8 = $id; })*

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Frame { $($name($name),)* }

        impl Frame {
            /// The header of an active message, and the bytes after it.
            #[inline(always)]
            pub fn parse(id: u8, mut data: &[u8]) -> Option<(Self, &[u8])> {
                let frame = match id {
                    $($id => Self::$name(Field::take(&mut data)?),)*
                    _ => return None,
                };
                Some((frame, data))
            }

            /// Its id and the length of its header.
            pub fn shape(&self) -> (u8, usize) {
                match self {
                    $(Self::$name(_) => ($id, $name::SIZE),)*
                }
            }

            /// Writes its header to the front of `bytes`.
            pub fn put(&self, bytes: &mut &mut [u8]) {
                match self {
                    $(Self::$name(header) => header.put(bytes),)*
                }
            }
        }
    };
}

// `sender` and `receiver` name requests, each to the worker that made the name. `pair` numbers a
// pair of endpoints, and `status` is the negated value of a `ucs_status_t`.
messages! {
    /// A whole tagged message follows.
    1 Eager { tag }
    /// A whole tagged message follows, to be acknowledged once it has been received.
    2 EagerSync { tag, sender }
    /// The first part of a tagged message of `len` bytes follows.
    3 EagerFirst { tag, len }
    /// The part at `offset` follows. No other message begins until all its parts have been sent.
    4 EagerMore { offset }
    /// A tagged message of `len` bytes waits at the sender. Its [`Offer`]s follow.
    5 Announce { tag, sender, len }
    /// Asks for the first `len` bytes of an announced message, over at most so many `rails`.
    6 Pull { sender, receiver, len, rails }
    /// The next of the bytes that were asked for follow.
    7 Data { receiver }
    /// The receiver needs nothing more of this send.
    8 Ack { sender }
    /// The side that made this connection will begin nothing more on it.
    9 Release { reserved }
    /// A part of the sender's worker address follows, and `left` bytes come after it. It sends
    /// from its interface with this index, and as a `rail` only the payloads of another link.
    10 Hello { interface, rail, left }
    /// One of the sender's endpoints sends on this connection.
    11 Open { pair }
    /// That endpoint has closed, after all that it sent.
    12 Goodbye { pair }
    /// The pulled bytes at `offset` follow, on any rail. The whole is to be acknowledged.
    13 Stripe { receiver, offset }
    /// Withdraws a tagged message, unless a receive has matched it.
    14 Cancel { tag, sender }
    /// The request called `name` will get no other answer.
    15 Refused { name, status }
    /// The rest of the message that is coming in parts will not come.
    16 Abandon { status }
    /// The header of an active message of `len` bytes follows, and then its first part. `word`
    /// is an [`AmWord`].
    17 Am { word, pair, len }
    /// The header of an active message that waits at the sender follows, and then its offers.
    18 AmAnnounce { word, pair, sender, len }
    /// The next bytes of a stream follow.
    19 Bytes { pair }
    /// The part at `offset` of `len` bytes for `address` follows. `low` and `high` are the key.
    20 Put { low, high, address, len, offset }
    /// Asks for `len` bytes at `address`.
    21 Get { low, high, address, len, receiver }
    /// An atomic operation. The previous value is wanted unless `receiver` is zero.
    22 Amo { low, high, address, code, operand, expected, receiver }
    /// The previous value.
    23 Fetched { receiver, value }
    /// Asks to be told when the puts, gets and atomics before it are done.
    24 Flush { sender }
    /// They are. `status` is that of the first put or atomic that was refused since the last
    /// flush, or zero.
    25 Flushed { sender, status }
    /// Asks for credit. The sender's messages so far have cost `spent`.
    26 Ask { spent }
    /// Payloads may be sent until all has cost `eager`, streams until `bytes`, and headers until
    /// `headers`.
    27 Grant { eager, bytes, headers }
    /// Asks for a sign of progress.
    28 Ping { reserved }
    /// That sign.
    29 Pong { reserved }
    /// The header and the whole payload of an active message follow. `word` is an [`AmWord`], with
    /// the pair in the bits above it.
    30 AmBrief { word }
    /// There is room for more than the last grant allowed, so it is worth asking again.
    31 Relief { reserved }
}

/// The longest header that a payload follows.
pub const MAX_HEADER: usize = Put::SIZE;

pub fn status_to_wire(status: Status) -> u64 {
    status.code().unsigned_abs().into()
}

pub fn status_from_wire(status: u64) -> Status {
    i8::try_from(status).ok().and_then(|code| Status::from_code(-code)).unwrap_or(Status::Io)
}

/// What an active message is, beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AmWord {
    pub id: u16,
    pub header_len: u16,
    /// Its sender has said that it expects a reply.
    pub reply: bool,
}

impl AmWord {
    #[inline(always)]
    pub fn to_bits(self) -> u64 {
        u64::from(self.id) | u64::from(self.header_len) << 16 | u64::from(self.reply) << 32
    }

    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self { id: bits as u16, header_len: (bits >> 16) as u16, reply: bits >> 32 & 1 != 0 }
    }
}

impl AmBrief {
    const PAIR_SHIFT: u32 = 33;

    /// The header for `word`, unless the number of the pair is too great.
    #[inline(always)]
    pub fn new(word: u64, pair: u64) -> Option<Self> {
        let fits = pair >> (u64::BITS - Self::PAIR_SHIFT) == 0;
        fits.then_some(Self { word: word | pair << Self::PAIR_SHIFT })
    }

    /// Its word, whose unused bits mean nothing, and its pair.
    #[inline(always)]
    pub fn split(self) -> (u64, u64) {
        (self.word, self.word >> Self::PAIR_SHIFT)
    }
}

impl Amo {
    pub fn new((low, high): (u64, u64), address: u64, atomic: Atomic, receiver: u64) -> Self {
        let (op, expected) = match atomic.op {
            AtomicOp::Add => (0, 0),
            AtomicOp::And => (1, 0),
            AtomicOp::Or => (2, 0),
            AtomicOp::Xor => (3, 0),
            AtomicOp::Swap => (4, 0),
            AtomicOp::CompareSwap { expected } => (5, expected),
        };
        let code = op | (atomic.width as u64) << 8;
        Self { low, high, address, code, operand: atomic.operand, expected, receiver }
    }

    pub fn atomic(&self) -> Option<Atomic> {
        use AtomicOp::{Add, And, CompareSwap, Or, Swap, Xor};
        let ops = [Add, And, Or, Xor, Swap, CompareSwap { expected: self.expected }];
        let width = [Width::U32, Width::U64].into_iter().find(|&w| w as u64 == self.code >> 8)?;
        Some(Atomic { op: *ops.get(self.code as u8 as usize)?, width, operand: self.operand })
    }
}

/// An invitation to read an announced message from its sender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer<'a> {
    /// The index, in the sender's address, of the domain that packed the key.
    pub domain: u8,
    /// The key outlives this message, so it is worth keeping unpacked.
    pub lasting: bool,
    /// Where the message is.
    pub address: u64,
    pub key: &'a [u8],
}

impl<'a> Offer<'a> {
    pub fn append_to(&self, out: &mut Vec<u8>) {
        self.domain.append_to(out);
        u8::from(self.lasting).append_to(out);
        self.address.append_to(out);
        append_string(out, self.key);
    }

    /// Takes one off the front of `bytes`.
    pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        Some(Self {
            domain: u8::take(bytes)?,
            lasting: u8::take(bytes)? != 0,
            address: u64::take(bytes)?,
            key: take_string(bytes)?,
        })
    }

    /// Whether `bytes` are a whole number of offers.
    pub fn is_list(mut bytes: &'a [u8]) -> bool {
        while !bytes.is_empty() {
            if Self::take(&mut bytes).is_none() {
                return false;
            }
        }
        true
    }
}
