//! The steps of every protocol: what a request does or waits for next.

use ucs::Status;
use uct::Atomic;

/// What kind of message a send is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Tag,
    /// It completes only once a receive has matched it.
    TagSync,
    /// An active message, whose request's tag is its [`AmWord`](crate::wire::AmWord).
    Am(Urge),
}

/// The protocol that a sender insists on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Urge {
    #[default]
    None,
    Eager,
    Rendezvous,
}

/// An operation on a peer's memory. Its request holds the key, and `remote` is the address.
#[derive(Clone, Copy)]
pub(crate) enum Rma {
    Put,
    Get,
    /// The previous value goes to the request's buffer, unless that is empty.
    Atomic(Atomic),
}

#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// A receive waits for a message to match it.
    Posted { mask: u64 },
    /// A receive waits for the rest of an eager message, or has not started.
    Receive,
    /// A receive waits for its pieces to be read from the sender's memory.
    Reading,
    /// A receive is to ask for its payload.
    Pull,
    /// A receive or a get waits for the bytes that it asked for.
    AwaitData { may_stripe: bool },
    /// A receive has its payload, and is to tell the sender.
    Acknowledge,

    /// Nothing of a message has gone yet. Its protocol is chosen when it does.
    Send(Kind),
    /// The rest of an eager message is to go.
    More,
    /// The receiver is to be told that the rest cannot be had.
    Abandon(Status),
    /// A send waits for an acknowledgement, or for a pull if it was announced.
    AwaitReceiver { announced: bool, cancellable: bool },
    /// A send, or the answer to a get, streams its first `len` bytes.
    Stream { len: usize },
    /// A piece of a send streams the bytes at `start` of its message.
    Stripe { start: usize },
    /// A send waits for its stripes, and for their acknowledgement unless it has that.
    Striped { acknowledged: bool },

    /// Bytes of a stream are to go, or else the mark of its end.
    SendBytes { is_end: bool },
    /// A receive takes bytes of a stream, until it has a multiple of `unit` and no more wait.
    TakeBytes { unit: usize },

    /// Nothing of it has gone yet. Its lane is chosen when it does.
    Rma(Rma),
    /// The target's worker is to carry it out.
    Software(Rma),
    /// The transport is to, with the held native key, at this address of that key.
    Native { rma: Rma, address: u64, zcopy: bool },
    /// An atomic is built from compare-swap. The aligned word is thought to hold `guess`.
    Emulate { atomic: Atomic, address: u64, guess: u64 },
    /// An atomic waits for the target's worker to send the previous value.
    AwaitValue,

    /// Every lane of the link is to be flushed, and queued messages sent if `messages`.
    Flush { messages: bool },
    /// A flush waits for its pieces. It began after so many `operations`.
    Flushing { operations: u64 },
    /// This link's transport is to be flushed.
    FlushTransport,
    /// Operations on the peer's memory before it take effect before those after it.
    Fence,
    /// Holds messages back until so many fences have been passed.
    Gate { fences: u64 },
    /// An endpoint is to close once its work is done.
    Close,

    /// Our address is to go.
    Hello { rail: bool },
    /// The peer is to be told that the endpoint numbered `remote` has closed.
    Goodbye,
    /// The peer's request `remote` is to be refused.
    Refuse(Status),
    /// The peer's flush `remote` is to be answered.
    Flushed(Option<Status>),
}

impl Step {
    /// Whether it must not pass the bytes of a stream.
    pub(crate) fn follows_streams(self) -> bool {
        matches!(self, Self::SendBytes { .. } | Self::FlushTransport | Self::Goodbye)
    }
}
