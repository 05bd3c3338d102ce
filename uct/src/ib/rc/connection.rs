//! One connection: its state, and the account of its work requests and credits.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::{Error, Status};

use super::wire::{Address, Offer};
use crate::ib::buffers::Buffer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// We have asked, and wait for the peer's offer.
    Connecting,
    /// We can receive, but must not send before the peer can too.
    Accepting,
    Open,
    /// The peer has ended it. Its last `messages` may still be on their way. If it `broke`, one of
    /// our own requests may be about to say why.
    Draining {
        messages: u64,
        broke: bool,
    },
    /// The user has closed it, but sends that were reported done still wait for the peer.
    Lingering,
    /// Its queue pair is to be destroyed, or has been.
    Ending,
}

/// The pauses between repeats of a datagram.
#[derive(Clone, Copy)]
pub(super) struct Backoff {
    pub(super) due: Instant,
    pause: Duration,
    /// The pauses since the peer's last sign of life. Unlike the time since, this does not grow
    /// while it is we who make no progress.
    pub(super) silence: Duration,
    /// Whether the present pause has brought one.
    pub(super) is_answered: bool,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(20);
    const LONGEST: Duration = Duration::from_secs(1);

    pub(super) fn new(now: Instant) -> Self {
        Self {
            due: now + Self::FIRST,
            pause: Self::FIRST,
            silence: Duration::ZERO,
            is_answered: false,
        }
    }

    /// Whether a pause has ended. If so, the next one begins.
    pub(super) fn has_expired(&mut self, now: Instant) -> bool {
        let has_expired = self.due <= now;
        if has_expired {
            let was_answered = std::mem::take(&mut self.is_answered);
            self.silence = if was_answered { Duration::ZERO } else { self.silence + self.pause };
            self.pause = (2 * self.pause).min(Self::LONGEST);
            self.due = now + self.pause;
        }
        has_expired
    }
}

/// A buffer that a work request is using.
pub(super) struct Held {
    pub(super) sequence: u64,
    pub(super) buffer: Buffer,
    pub(super) result: Option<Fetch>,
}

/// What the user is to be shown in a buffer.
#[derive(Clone, Copy)]
pub(super) enum Fetch {
    Bytes(u32),
    Word,
    HalfWord,
}

/// Work requests are numbered from 1, and a ticket is such a number. Each field but `held` is the
/// number of the last request of some kind.
#[derive(Default)]
pub(super) struct Ledger {
    pub(super) posted: u64,
    pub(super) signaled: u64,
    pub(super) completed: u64,
    /// Given a ticket; covered by a queued `Completed`; covered by a delivered one.
    pub(super) ticketed: u64,
    pub(super) noticed: u64,
    pub(super) delivered: u64,
    /// Reported done when it was posted.
    pub(super) promised: u64,
    /// Uses the caller's memory.
    pub(super) borrowing: u64,
    /// A read or an atomic, which later requests can overtake.
    pub(super) reading: u64,
    /// A read that makes puts land.
    pub(super) flushing: u64,
    /// May take the short cut, as last worked out: it will have room, and need no signal.
    pub(super) last_short: u64,
    pub(super) held: VecDeque<Held>,
}

impl Ledger {
    #[inline]
    pub(super) fn outstanding(&self) -> u32 {
        (self.posted - self.completed) as u32
    }

    #[inline]
    pub(super) fn awaits(&self, sequence: u64) -> bool {
        sequence > self.completed
    }
}

pub(super) struct Connection<Pair> {
    pub(super) state: State,
    /// Until it is destroyed.
    pub(super) pair: Option<Pair>,
    pub(super) ledger: Ledger,
    /// Messages that we may send, and that the peer has yet to hear it may.
    pub(super) credits: u32,
    pub(super) owed: u16,
    /// Messages sent, those of them up to the last promised one, and messages received.
    pub(super) sent: u64,
    pub(super) promised: u64,
    pub(super) received: u64,
    /// If there were puts since the last flush, the flush key of the last one, if that had any.
    pub(super) unflushed: Option<Option<u32>>,
    /// A fence holds back the next request, or keeps puts from overtaking earlier ones.
    pub(super) fenced: bool,
    pub(super) strict: bool,
    /// What a refused operation lacked.
    pub(super) wants_room: bool,
    pub(super) wants_credit: bool,
    pub(super) is_waiting: bool,
    /// Whether the user knows of it and has not closed it.
    pub(super) is_visible: bool,
    /// Whether a peer asked for it, and the user has yet to be told.
    pub(super) is_unannounced: bool,
    /// Whether the adapter has said that its queue pair takes no more receives.
    pub(super) is_drained: bool,
    /// Whether the peer needs no telling that it has ended.
    pub(super) is_told: bool,
    pub(super) failure: Option<Error>,
    pub(super) peer: Address,
    /// The peer's name for it, or 0 while that is unknown.
    pub(super) remote: u64,
    pub(super) ours: Offer,
    pub(super) theirs: Offer,
    pub(super) backoff: Backoff,
}

impl<Pair> Connection<Pair> {
    pub(super) fn new(pair: Pair, ours: Offer, peer: Address, now: Instant) -> Self {
        Self {
            state: State::Connecting,
            pair: Some(pair),
            ledger: Ledger::default(),
            credits: 0,
            owed: 0,
            sent: 0,
            promised: 0,
            received: 0,
            unflushed: None,
            fenced: false,
            strict: false,
            wants_room: false,
            wants_credit: false,
            is_waiting: false,
            is_visible: false,
            is_unannounced: false,
            is_drained: false,
            is_told: false,
            failure: None,
            peer,
            remote: 0,
            ours,
            theirs: Offer::default(),
            backoff: Backoff::new(now),
        }
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), Status> {
        match self.state {
            State::Open | State::Connecting if self.is_visible => Ok(()),
            _ => Err(Status::NotConnected),
        }
    }

    /// Whether the peer should be given credits without waiting for a message to carry them.
    #[inline]
    pub(super) fn owes_credits(&self) -> bool {
        self.owed >= self.ours.window / 2 && self.state == State::Open
    }

    /// Whether puts may still be on their way from the peer's adapter to its memory.
    #[inline]
    pub(super) fn has_unlanded_puts(&self) -> bool {
        self.unflushed.is_some() || self.ledger.awaits(self.ledger.flushing)
    }

    /// Whether destroying its queue pair now could lose a send that was reported done.
    pub(super) fn has_promises(&self) -> bool {
        matches!(self.state, State::Open | State::Lingering)
            && self.ledger.awaits(self.ledger.promised)
    }

    /// Whether it was waiting for something before it could end, and no longer is.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        match self.state {
            State::Draining { messages, broke } => {
                self.received >= messages && !(broke && self.ledger.awaits(self.ledger.signaled))
            }
            State::Lingering => !self.has_promises(),
            _ => false,
        }
    }

    /// Keeps the first cause, unless a later one is the reason behind it: `ConnectionReset` says
    /// only that the connection ended, and a peer that has ended it does not answer.
    #[cold]
    pub(super) fn note_failure(&mut self, error: Error) {
        let is_vague = |error: &Error| error.status() == Status::ConnectionReset;
        let explains =
            !is_vague(&error) && (error.status() != Status::EndpointTimeout || !self.is_told);
        if self.failure.as_ref().is_none_or(|first| is_vague(first) && explains) {
            self.failure = Some(error);
        }
    }
}
