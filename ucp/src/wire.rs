//! The active messages that workers exchange. Their version is that of the worker address, which
//! a peer has read before it sends any. Parsing trusts nothing.
#![allow(unreachable_pub, missing_docs)]

use ucs::codec::{Field, append_string, take_string};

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
        }
    };
}

// `sender` and `receiver` name requests, each to the worker that made the name.
messages! {
    /// A whole message follows.
    1 Eager { tag }
    /// A whole message follows, to be acknowledged once it has been received.
    2 EagerSync { tag, sender }
    /// The first part of a message of `len` bytes follows.
    3 EagerFirst { tag, len }
    /// The part at `offset` follows. No other message begins until all its parts have been sent.
    4 EagerMore { offset }
    /// A message of `len` bytes waits at the sender. An [`Offer`] may follow.
    5 Announce { tag, sender, len }
    /// Asks for the first `len` bytes of an announced message.
    6 Pull { sender, receiver, len }
    /// The next of the pulled bytes follow.
    7 Data { receiver }
    /// The receiver needs nothing more of this send.
    8 Ack { sender }
    /// The sender has dropped its endpoint, and will begin no more messages on this connection.
    9 Release { reserved }
}

/// The longest header.
pub const MAX_HEADER: usize = Announce::SIZE;

/// An invitation to read an announced message from its sender's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer<'a> {
    /// Where the message is.
    pub address: u64,
    /// The key outlives this message, so it is worth keeping unpacked.
    pub lasting: bool,
    pub key: &'a [u8],
    /// The transport and interface to read through. Empty for those that the offer came by.
    pub transport: &'a [u8],
    pub interface: &'a [u8],
}

impl<'a> Offer<'a> {
    pub fn append_to(&self, out: &mut Vec<u8>) {
        self.address.append_to(out);
        u8::from(self.lasting).append_to(out);
        for string in [self.key, self.transport, self.interface] {
            append_string(out, string);
        }
    }

    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let offer = Self {
            address: u64::take(&mut bytes)?,
            lasting: u8::take(&mut bytes)? != 0,
            key: take_string(&mut bytes)?,
            transport: take_string(&mut bytes)?,
            interface: take_string(&mut bytes)?,
        };
        bytes.is_empty().then_some(offer)
    }
}
