//! Flush and fence, across every lane of an endpoint.
//!
//! Operations that take one route arrive in order, given the transport's own fence. So a fence
//! costs a round trip only when the operations around it take different routes.

use std::sync::atomic::{Ordering, fence};

use smallvec::SmallVec;
use std::sync::Arc;

use ucs::slab::Key;
use ucs::{Error, Result, Status};
use uct::Started;

use super::{MAX_QUERIES, refusal};
use crate::data::Datatype;
use crate::data::Staged;
use crate::engine::{
    Active, Engine, Line, Operation, Outcome, Sent, Sequel, State, Step, Task, Violation,
};
use crate::wire::{Flush, Flushed, Frame, status_from_wire};

/// The routes that an operation can take, as bits. Loads and stores of our own take none.
pub(super) const SOFTWARE: u8 = 1;
pub(super) const MAIN: u8 = 1 << 1;
pub(super) const SIDE: u8 = 1 << 2;

/// What a link knows of the operations on its peer's memory that may not have taken effect.
#[derive(Default)]
pub(crate) struct Order {
    /// Their routes, and the routes of those that a fence has come after.
    unflushed: u8,
    fenced: u8,
    operations: u64,
    /// The number of the last one that a side link handed back.
    last_redone: u64,
    /// The answers that the target's worker owes us.
    pub(crate) asked: usize,
    /// Its operations wait for a flush, or for a compare-swap that may have to be repeated.
    pub(crate) held: bool,
    fences_queued: u64,
    fences_passed: u64,
    /// A failure for the next flush to report, and one for the peer's next flush.
    pub(crate) fault: Option<Error>,
    pub(super) peers_fault: Option<Status>,
    /// The peer's put to device memory of which some parts have come.
    pub(super) staged_put: Option<Arc<Staged>>,
}

impl Order {
    /// Whether loads and stores may go ahead.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.fenced == 0 && !self.held
    }

    pub(crate) fn has_unflushed(&self) -> bool {
        self.unflushed != 0 || self.fault.is_some()
    }

    pub(crate) fn has_unflushed_aside(&self) -> bool {
        self.unflushed & SIDE != 0
    }

    pub(crate) fn gate(&self, fences: u64) -> Sent {
        if self.fences_passed >= fences { Sent::All } else { Sent::Stalled }
    }
}

impl Engine {
    /// Says whether an operation may take `route` now. If not, its queue is held until it may.
    pub(super) fn admit(&mut self, key: Key, route: u8, needs_flush: bool) -> bool {
        let order = &mut self.outlet(key).link.order;
        if order.fenced != 0 && (order.fenced != route || route == SIDE) {
            self.raise_barrier(key, false);
            return false;
        }
        if needs_flush && route != 0 {
            (order.unflushed, order.operations) = (order.unflushed | route, order.operations + 1);
        }
        true
    }

    /// Has the target's worker carry out an operation that a side link of `key` could not. It has
    /// been admitted once, so it goes where no barrier holds it.
    pub(crate) fn redo(&mut self, key: Key, request: Active) {
        if let Some(order) = self.state.links.get_mut(key).map(|link| &mut link.order) {
            order.operations += 1;
            (order.unflushed, order.last_redone) = (order.unflushed | SOFTWARE, order.operations);
        }
        self.state.queue(key, Line::Reads, request);
    }

    fn raise_barrier(&mut self, link: Key, is_fence: bool) {
        self.outlet(link).link.order.held = true;
        let sequel = Sequel::Barrier { link, is_fence };
        let flush = self.state.work.spawn(Step::Flush { messages: false }, Datatype::EMPTY, sequel);
        self.state.queue(link, Line::Reads, flush);
    }

    /// Makes an endpoint's earlier operations on its peer's memory take effect before its later
    /// operations and messages.
    pub(crate) fn fence(&mut self, endpoint: Key) {
        // Pairs with whatever acquiring load lets the peer see a later operation's effect.
        fence(Ordering::AcqRel);
        if self.state.endpoints.get(endpoint).is_some_and(|endpoint| endpoint.needs_flush()) {
            let fence = self.state.work.spawn(Step::Fence, Datatype::EMPTY, Sequel::Nothing);
            self.route(endpoint, fence);
        }
    }

    pub(crate) fn fence_worker(&mut self) {
        // As in `fence`.
        fence(Ordering::AcqRel);
        self.state.endpoints.sift_busy();
        for place in 0..self.state.endpoints.busy.len() {
            if let Some(&endpoint) = self.state.endpoints.busy.get(place) {
                self.fence(endpoint);
            }
        }
    }

    pub(crate) fn queue_fence(&mut self, key: Key, fence: Active) {
        let link = self.outlet(key).link;
        link.order.fences_queued += 1;
        link.push(Line::Rma, fence);
        self.transmit(key);
        if let Some(order) = self.state.links.get(key).map(|link| &link.order)
            && order.fences_passed < order.fences_queued
        {
            let step = Step::Gate { fences: order.fences_queued };
            let gate = self.state.work.spawn(step, Datatype::EMPTY, Sequel::Nothing);
            self.state.queue(key, Line::Sends, gate);
            self.transmit(key);
        }
    }

    pub(crate) fn pass_fence(&mut self, key: Key) -> Sent {
        let link = self.state.links.get_mut(key).expect("the link is transmitting");
        // The answer to a get is read from the target's memory only as it is sent.
        if link.order.unflushed & SIDE != 0 || link.order.asked > 0 {
            self.raise_barrier(key, true);
        } else if self.interfaces[link.interface].fence(link.endpoint).is_ok() {
            link.order.fenced |= link.order.unflushed;
            link.order.fences_passed += 1;
            link.unstall();
        } else {
            return Sent::Stalled;
        }
        Sent::All
    }

    /// Finishes `flush` once all that has been started on `endpoint`, or on the worker, has left
    /// this process, and its puts and atomics have taken effect. The caller has just found that
    /// [`is_flushed`](Self::is_flushed) does not hold.
    pub(crate) fn flush(&mut self, only: Option<Key>, flush: Active) {
        let keys = if only.is_some() { only.as_slice() } else { &self.state.endpoints.busy };
        let keys = SmallVec::<[Key; 16]>::from_slice(keys);
        let whole = self.state.waiting.next_key();
        self.state.wait(None, flush, keys.len());
        for endpoint in keys {
            let through =
                self.state.endpoints.get(endpoint).map_or(0, |endpoint| endpoint.submitted);
            let sequel = Sequel::Flushed { whole, endpoint, through };
            let piece =
                self.state.work.spawn(Step::Flush { messages: true }, Datatype::EMPTY, sequel);
            self.route(endpoint, piece);
        }
    }

    /// Whether a flush of `only`, or of the worker, would be done at once.
    #[inline]
    pub(crate) fn is_flushed(&mut self, only: Option<Key>) -> bool {
        // Makes our own stores to mapped memory visible. Pairs with the peer's acquiring loads.
        fence(Ordering::SeqCst);
        match only {
            Some(key) => {
                let endpoint = self.state.endpoints.get(key).filter(|e| !e.needs_flush());
                let link = endpoint.and_then(|endpoint| self.state.links.get(endpoint.link()?));
                // An adapter may still be sending what was complete at once.
                link.is_some_and(|link| {
                    link.direct_owner.is_some()
                        || self.interfaces[link.interface].flush(link.endpoint) == Ok(Started::Done)
                })
            }
            None => {
                self.state.endpoints.sift_busy();
                self.state.endpoints.busy.is_empty()
            }
        }
    }

    /// Starts the pieces of a flush whose turn has come.
    pub(crate) fn begin_flush(&mut self, key: Key, messages: bool, flush: &mut Operation) -> Sent {
        let (name, state) = (self.state.waiting.next_key(), &mut self.state);
        let link = state.links.get_mut(key).expect("the link is transmitting");
        let is_served = link.order.unflushed & SOFTWARE != 0 || link.order.asked > 0;
        if link.order.asked >= MAX_QUERIES {
            return Sent::Stalled;
        }
        if is_served {
            link.controls.push_back(Frame::Flush(Flush { sender: name.to_bits() }));
        }
        flush.step = Step::Flushing { operations: link.order.operations };
        let sides = link.lanes.iter().filter(|_| link.order.unflushed & SIDE != 0);
        let sides = sides.flat_map(|lanes| lanes.rma_side_links()).map(|side| (side, Line::Rma));
        let main = (key, if messages { Line::Sends } else { Line::Reads });
        let places: SmallVec<[_; 4]> = sides.chain([main]).collect();
        for &(link, line) in &places {
            let piece =
                state.work.spawn(Step::FlushTransport, Datatype::EMPTY, Sequel::Piece(name));
            state.queue(link, line, piece);
        }
        Sent::Pieces { count: places.len() + usize::from(is_served), is_served }
    }

    pub(crate) fn flush_transport(
        &mut self,
        key: Key,
        piece: &mut Operation,
    ) -> Result<Sent, Status> {
        let link = self.state.links.get(key).expect("the link is transmitting");
        piece.track(self.interfaces[link.interface].flush(link.endpoint)?);
        Ok(Sent::All)
    }
}

impl State {
    pub(crate) fn finish_flush(&mut self, key: Key, operations: u64, mut flush: Active) {
        if let Some(link) = self.links.get_mut(key) {
            if link.order.last_redone > operations {
                // An operation has left the lane on which this waited for it.
                flush.step = Step::Flush { messages: false };
                return self.queue(key, Line::Reads, flush);
            }
            if link.order.operations == operations {
                (link.order.unflushed, link.order.fenced) = (0, 0);
            }
            if let Some(fault) = link.order.fault.take() {
                flush.doom(fault);
            }
        }
        self.work.finish(flush);
    }

    /// The flush of a close has ended.
    pub(crate) fn on_settled(&mut self, key: Key, result: Result<()>) {
        self.keep_fault(key, result);
        if let Some(link) = self.links.get_mut(key) {
            link.questions -= 1;
            self.work.schedule(Task::Transmit(key));
        }
    }

    /// Keeps the failure of one of our own flushes for the user's next flush or close.
    fn keep_fault(&mut self, key: Key, result: Result<()>) {
        if let (Some(link), Err(fault)) = (self.links.get_mut(key), result) {
            link.order.fault.get_or_insert(fault);
        }
    }

    pub(crate) fn on_barrier(&mut self, key: Key, is_fence: bool, result: Result<()>) {
        self.keep_fault(key, result);
        if let Some(link) = self.links.get_mut(key) {
            link.order.held = false;
            link.order.fences_passed += u64::from(is_fence);
            link.unstall();
            self.work.schedule(Task::Transmit(key));
        }
    }

    /// The answer queues behind those to the peer's gets.
    pub(crate) fn on_flush(&mut self, key: Key, Flush { sender }: Flush) -> Result<(), Violation> {
        self.owe_answer(key)?;
        let step = Step::Flushed(self.link(key)?.order.peers_fault.take());
        let answer = self.work.spawn_note(step, sender, Sequel::Served(key));
        self.queue(key, Line::Streams, answer);
        Ok(())
    }

    pub(crate) fn on_flushed(
        &mut self,
        key: Key,
        Flushed { sender, status }: Flushed,
    ) -> Result<(), Violation> {
        let (name, waiting) = self.named(key, sender)?;
        if !matches!(waiting.request.step, Step::Flushing { .. })
            || !std::mem::take(&mut waiting.is_served)
        {
            return Err(Violation("answers a flush that was not asked for"));
        }
        let link = self.link(key)?;
        link.order.asked -= 1;
        link.unstall();
        let result = if status == 0 { Ok(()) } else { Err(refusal(status_from_wire(status))) };
        self.work.schedule(Task::Continue(Sequel::Piece(name), Outcome { result, tag: 0, len: 0 }));
        self.work.schedule(Task::Transmit(key));
        Ok(())
    }
}
