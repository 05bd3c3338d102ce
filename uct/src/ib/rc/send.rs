//! Posting work requests, within the credits of a connection and the room in the queues.
#![allow(unsafe_code)]

use std::sync::Arc;

use rdma_core_sys::ibv_sge;
use ucs::slab::Key;
use ucs::{Error, Result, Status};

use super::Rc;
use super::connection::{Connection, Fetch, Held, State};
use super::queues::{Limits, Queues, Verb, Work};
use super::wire::{Immediate, SEGMENT};
use crate::ib::buffers::{Buffer, Pool};
use crate::ib::verbs::ProtectionDomain;
use crate::{Started, Ticket};

/// Requests between two signalled ones, at most.
const SIGNAL_EVERY: u32 = 32;
/// A connection may have one request for this many free places in the completion queue. Stalled
/// peers thus take ever smaller shares, and leave room for the others.
const SHARE: u32 = 8;

/// What all connections share in order to send.
pub(super) struct Sender {
    pub(super) pool: Pool,
    /// Takes the replies that nobody reads.
    pub(super) sink: Buffer,
    /// Places in the completion queue.
    pub(super) free: u32,
    total: u32,
    half: u32,
    depth: u32,
    /// The requests that a connection may surely have while half of the places are free.
    sure_depth: u64,
    signal_every: u64,
    /// The connections that wait to be told `Writable`, or to return credits.
    pub(super) waiting: Vec<Key>,
    /// Whether one of those may have got what it waits for, or a round has other work to do.
    pub(super) has_news: bool,
    /// Whether one lacks what the unsignalled requests of others may be holding.
    pub(super) is_short: bool,
    /// The connections that have come to `State::Ending`.
    pub(super) ending: Vec<Key>,
}

impl Sender {
    pub(super) fn new(pd: &Arc<ProtectionDomain>, limits: &Limits) -> Result<Self> {
        let mut pool = Pool::new(pd, SEGMENT)?;
        Ok(Self {
            sink: pool.take().expect("a new pool has buffers"),
            pool,
            free: limits.all_sends,
            total: limits.all_sends,
            half: limits.all_sends / 2,
            depth: limits.sends,
            sure_depth: (limits.sends - 1).min(limits.all_sends / 2 / SHARE).into(),
            signal_every: SIGNAL_EVERY.min(limits.sends / 2).into(),
            waiting: Vec::new(),
            has_news: false,
            is_short: false,
            ending: Vec::new(),
        })
    }

    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.free < self.total
    }

    /// A buffer, if the user may start an operation. One place stays free for our own requests.
    #[inline]
    pub(super) fn room_for<P>(&mut self, connection: &Connection<P>) -> Option<Buffer> {
        let outstanding = connection.ledger.outstanding();
        if outstanding + 1 >= self.depth {
            return None;
        }
        let buffer = if outstanding * SHARE < self.free { self.pool.next() } else { None };
        self.is_short |= buffer.is_none();
        buffer
    }

    pub(super) fn enlist<P>(&mut self, key: Key, connection: &mut Connection<P>) {
        if !std::mem::replace(&mut connection.is_waiting, true) {
            self.waiting.push(key);
        }
    }

    /// Has the connection end at the next opportunity.
    #[cold]
    pub(super) fn end<P>(&mut self, key: Key, connection: &mut Connection<P>) {
        if std::mem::replace(&mut connection.state, State::Ending) != State::Ending {
            self.ending.push(key);
            self.has_news = true;
        }
    }

    #[cold]
    pub(super) fn fail<P>(&mut self, key: Key, connection: &mut Connection<P>, error: Error) {
        connection.note_failure(error);
        self.end(key, connection);
    }
}

/// A connection that has room for one more request.
pub(super) struct Poster<'a, Q: Queues> {
    pub(super) connection: &'a mut Connection<Q::Pair>,
    pub(super) sender: &'a mut Sender,
    queues: &'a mut Q,
    key: Key,
}

impl<Q: Queues> Rc<Q> {
    /// Admits an operation of the user's, and lends it the pool's next buffer.
    #[inline(always)]
    pub(super) fn admit(
        &mut self,
        key: Key,
        needs_credit: bool,
    ) -> Result<(Poster<'_, Q>, Buffer), Status> {
        let connection = self.connections.get_mut(key).ok_or(Status::NotConnected)?;
        let has_credit = !needs_credit || connection.credits > 0;
        if connection.state == State::Open
            && has_credit
            && let Some(buffer) = self.sender.room_for(connection)
        {
            return Ok((
                Poster { connection, sender: &mut self.sender, queues: &mut self.queues, key },
                buffer,
            ));
        }
        connection.check()?;
        *if has_credit { &mut connection.wants_room } else { &mut connection.wants_credit } = true;
        self.sender.enlist(key, connection);
        Err(Status::NoResource)
    }

    /// Admits an operation that needs no buffer, no signal and no fence.
    #[inline(always)]
    pub(super) fn admit_short(&mut self, key: Key) -> Option<Poster<'_, Q>> {
        let (connection, sender) = (self.connections.get_mut(key)?, &mut self.sender);
        let is_admitted = connection.state == State::Open
            && connection.ledger.posted < connection.ledger.last_short
            && sender.free > sender.half;
        is_admitted.then_some(Poster { connection, sender, queues: &mut self.queues, key })
    }

    /// Admits a request of our own.
    fn admit_own(&mut self, key: Key) -> Option<Poster<'_, Q>> {
        let (connection, sender) = (self.connections.get_mut(key)?, &mut self.sender);
        let can_post = matches!(connection.state, State::Open | State::Lingering)
            && connection.ledger.outstanding() < sender.depth
            && sender.free > 0;
        can_post.then_some(Poster { connection, sender, queues: &mut self.queues, key })
    }

    /// Has the peer's adapter acknowledge all that was posted, or only that it is there. With no
    /// room for that, signalled requests are outstanding anyway.
    pub(super) fn probe(&mut self, key: Key) {
        if let Some(mut poster) = self.admit_own(key) {
            // A failure has been noted on the connection.
            let _ = poster.post_marker();
        }
    }

    /// Makes sure that the completion of everything posted will be reported.
    pub(super) fn signal_tail(&mut self, key: Key) {
        if self.connections.get(key).is_some_and(|c| c.ledger.signaled < c.ledger.posted) {
            self.probe(key);
        }
    }

    /// Sends credits alone. That takes no credit: at most two such sends fit in a window.
    #[cold]
    pub(super) fn return_credits(&mut self, key: Key) {
        if let Some(mut poster) = self.admit_own(key) {
            let credits = std::mem::take(&mut poster.connection.owed);
            let immediate = Immediate { id: None, credits }.to_bits();
            // SAFETY: it names no memory. A failure has been noted on the connection.
            let _ = unsafe { poster.post(Verb::Send { immediate }, &[], false, false) };
        } else if let Some(connection) = self.connections.get_mut(key) {
            self.sender.is_short = true;
            self.sender.enlist(key, connection);
        }
    }
}

impl<Q: Queues> Poster<'_, Q> {
    #[inline]
    pub(super) fn fits_inline(&self, len: usize) -> bool {
        len <= self.queues.max_inline()
    }

    /// Spends a credit, and returns those that are owed.
    #[inline]
    pub(super) fn message(&mut self, id: u8) -> Verb {
        let connection = &mut *self.connection;
        (connection.credits, connection.sent) = (connection.credits - 1, connection.sent + 1);
        let credits = std::mem::take(&mut connection.owed);
        Verb::Send { immediate: Immediate { id: Some(id), credits }.to_bits() }
    }

    /// # Safety
    /// As for [`Queues::post`].
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        verb: Verb,
        ranges: &[ibv_sge],
        inline: bool,
        signaled: bool,
    ) -> Result<(), Status> {
        let (connection, sender) = (&mut *self.connection, &mut *self.sender);
        let (ledger, pair) = (&mut connection.ledger, connection.pair.as_mut());
        let sequence = ledger.posted + 1;
        // With half of the places taken, none may be left to a request that reports nothing.
        let signaled = signaled
            || sequence - ledger.signaled >= sender.signal_every
            || sender.free <= sender.half;
        let fenced = std::mem::take(&mut connection.fenced);
        let work = Work { verb, ranges, inline, signaled, fenced, sequence: sequence as u16 };
        // SAFETY: being admitted kept the limits, and the caller vouches for the memory.
        if let Err(error) = unsafe { self.queues.post(pair.ok_or(Status::NotConnected)?, work) } {
            sender.fail(self.key, connection, error);
            return Err(Status::NotConnected);
        }
        (ledger.posted, sender.free) = (sequence, sender.free - 1);
        if signaled {
            ledger.signaled = sequence;
        }
        if matches!(verb, Verb::Read { .. } | Verb::Atomic { .. }) {
            ledger.reading = sequence;
        }
        ledger.last_short =
            (ledger.signaled + sender.signal_every - 1).min(ledger.completed + sender.sure_depth);
        Ok(())
    }

    /// Posts what [`Rc::admit_short`] has admitted, and reports it as done.
    ///
    /// # Safety
    /// The ranges are readable, and fit inline.
    #[inline(always)]
    pub(super) unsafe fn post_short(self, verb: Verb, ranges: &[ibv_sge]) -> bool {
        let Some(pair) = &mut self.connection.pair else { return false };
        let posted = self.connection.ledger.posted + 1;
        let (inline, signaled, fenced, sequence) = (true, false, false, posted as u16);
        let work = Work { verb, ranges, inline, signaled, fenced, sequence };
        // SAFETY: being admitted kept the limits, and the bytes are copied at once.
        if let Err(error) = unsafe { self.queues.post(pair, work) } {
            self.sender.fail(self.key, self.connection, error);
            return false;
        }
        self.sender.free -= 1;
        self.connection.ledger.posted = posted;
        self.promise() == Started::Done
    }

    /// A signalled write of no bytes, which needs no key and nothing of the peer's process.
    pub(super) fn post_marker(&mut self) -> Result<(), Status> {
        // SAFETY: it names no memory.
        unsafe { self.post(Verb::Write { key: 0, address: 0 }, &[], false, true) }
    }

    /// Posts the first `len` bytes of the lent `buffer`, which the request keeps unless they are
    /// sent inline. With a `result`, it is signalled and then shown to the user.
    #[inline(always)]
    pub(super) fn post_buffer(
        &mut self,
        verb: Verb,
        buffer: Buffer,
        len: usize,
        result: Option<Fetch>,
    ) -> Result<(), Status> {
        let inline = result.is_none() && self.fits_inline(len);
        let ranges = &[buffer.range(len)][..usize::from(len > 0)];
        // SAFETY: the pool outlives the pair, and does not lend a held buffer.
        unsafe { self.post(verb, ranges, inline && len > 0, result.is_some()) }?;
        if !inline {
            self.hold(result);
        }
        Ok(())
    }

    /// Keeps the lent buffer until the request that was just posted completes.
    #[inline]
    pub(super) fn hold(&mut self, result: Option<Fetch>) {
        let buffer = self.sender.pool.take().expect("a buffer was lent");
        let ledger = &mut self.connection.ledger;
        ledger.held.push_back(Held { sequence: ledger.posted, buffer, result });
    }

    /// Reports the request that was just posted as done.
    #[inline]
    pub(super) fn promise(self) -> Started {
        let connection = self.connection;
        (connection.ledger.promised, connection.promised) =
            (connection.ledger.posted, connection.sent);
        Started::Done
    }

    /// Reports the last request, which is signalled, as pending.
    #[inline]
    pub(super) fn ticket(self) -> Started {
        let ledger = &mut self.connection.ledger;
        ledger.ticketed = ledger.posted;
        Started::Pending(Ticket(ledger.posted))
    }

    /// The same, for a request that uses the caller's memory.
    #[inline]
    pub(super) fn borrow(self) -> Started {
        self.connection.ledger.borrowing = self.connection.ledger.posted;
        self.ticket()
    }
}
