//! Rendezvous by active messages. It works on every transport, and over shared memory it has
//! both processes copying at once. Over a network it stripes.

use std::ops::Range;

use smallvec::SmallVec;
use ucs::Status;
use ucs::slab::Key;

use super::{MIN_STRIPE, shares};
use crate::Protocol;
use crate::data::{Segments, Shape};
use crate::engine::{
    Active, Engine, Landing, Line, Operation, Outlet, Sent, Sequel, State, Step, Task, Violation,
};
use crate::wire::{Data, Frame, Pull, Stripe};
use crate::wireup::MAX_RAILS;

const UNASKED: Violation = Violation("carries data that was not asked for");

pub(crate) fn stream(
    outlet: &mut Outlet<'_>,
    send: &mut Operation,
    len: usize,
) -> Result<Sent, Status> {
    let sent = outlet.send_part(Data { receiver: send.remote }, send, len)?;
    let Some(status) = send.fate() else { return Ok(sent) };
    send.step = Step::Refuse(status);
    Ok(Sent::Part)
}

pub(crate) fn stripe(
    outlet: &mut Outlet<'_>,
    piece: &mut Operation,
    start: usize,
) -> Result<Sent, Status> {
    let header = Stripe { receiver: piece.remote, offset: (start + piece.offset) as u64 };
    outlet.send_part(header, piece, piece.len)
}

impl Engine {
    pub(crate) fn pull(&mut self, key: Key, receive: &mut Operation) -> Result<Sent, Status> {
        let may_stripe = matches!(receive.data.shape(), Shape::Contiguous | Shape::Scattered);
        let rails = if may_stripe { self.state.context.config().max_rails.into() } else { 0 };
        let mut outlet = self.outlet(key);
        let pull = Pull {
            sender: receive.remote,
            receiver: outlet.name,
            len: receive.wanted() as u64,
            rails,
        };
        // It is copied, and the answer is what the request waits for.
        let _ = outlet.send_frame(Frame::Pull(pull))?;
        receive.step = Step::AwaitData { may_stripe };
        Ok(Sent::Question)
    }

    /// Streams `len` bytes of the waiting send called `name`, over the rails that are connected.
    pub(crate) fn stripe(&mut self, name: Key, len: usize, most: usize) {
        let Some(key) = self.state.waiting.get(name).and_then(|waiting| waiting.link) else {
            return;
        };
        let rails =
            self.state.links.get(key).and_then(|link| Some(link.lanes.as_ref()?.rails.clone()));
        let mut usable = SmallVec::<[_; MAX_RAILS]>::new();
        for lane in rails.into_iter().flatten() {
            if let Ok(link) = self.lane_link(key, lane)
                && self.state.links.get(link).is_some_and(|link| link.proven)
                && usable.len() < most.min(len / MIN_STRIPE)
            {
                usable.extend(self.lane(key, lane).map(|lane| (link, lane.path.bandwidth)));
            }
        }
        if usable.iter().all(|&(link, _)| link == key) {
            return self.state.stream_whole(key, name, len);
        }
        let shares = shares(len, usable.iter().map(|&(_, bandwidth)| bandwidth));
        for (&(link, _), (start, len)) in usable.iter().zip(shares).filter(|(_, (_, len))| *len > 0)
        {
            let Some(whole) = self.state.waiting.get_mut(name) else { return };
            // SAFETY: the send waits for its pieces.
            #[allow(unsafe_code)]
            let part = unsafe { whole.request.data.part(start, len) };
            let mut piece =
                self.state.work.spawn(Step::Stripe { start }, part, Sequel::Piece(name));
            (piece.remote, whole.pieces) = (whole.request.remote, whole.pieces + 1);
            self.state.count((key, link), Protocol::RendezvousSend, len);
            self.state.queue(link, Line::Streams, piece);
        }
    }
}

impl State {
    /// Has `receive` pull its payload from the start, whatever it has read so far.
    pub(super) fn fall_back_to_stream(&mut self, key: Key, mut receive: Active) {
        (receive.step, receive.offset) = (Step::Pull, 0);
        self.queue(key, Line::Replies, receive);
    }

    pub(crate) fn on_pull(&mut self, key: Key, pull: Pull) -> Result<(), Violation> {
        let has_rails = self.link(key)?.lanes.as_ref().is_some_and(|lanes| lanes.rails[..] != [0]);
        let (name, waiting) = self.named(key, pull.sender)?;
        let (send, len) = (&mut *waiting.request, pull.len as usize);
        if !matches!(send.step, Step::AwaitReceiver { announced: true, .. }) {
            return Err(Violation("pulls something that was not announced"));
        }
        if len == 0 || len > send.len {
            return Err(Violation("pulls a length that the message does not have"));
        }
        send.remote = pull.receiver;
        if has_rails && pull.rails > 0 && send.data.shape() == Shape::Contiguous {
            send.step = Step::Striped { acknowledged: false };
            self.work.schedule(Task::Stripe { name, len, rails: pull.rails as usize });
        } else {
            self.stream_whole(key, name, len);
        }
        Ok(())
    }

    fn stream_whole(&mut self, key: Key, name: Key, len: usize) {
        if let Some(mut send) = self.stop_waiting(name) {
            send.step = Step::Stream { len };
            self.count((key, key), Protocol::RendezvousSend, len);
            self.queue(key, Line::Streams, send);
        }
    }

    /// The receive that the `len` bytes after `frame` are for, and where in it they go.
    fn target(
        &mut self,
        link: Key,
        frame: Frame,
        len: usize,
    ) -> Result<(Key, Range<usize>), Violation> {
        let (name, start) = match frame {
            Frame::Stripe(Stripe { receiver, offset }) => {
                let name = Key::from_bits(receiver).ok_or(UNASKED)?;
                let main = self.waiting.get(name).and_then(|waiting| self.links.get(waiting.link?));
                let owner = main.and_then(|main| main.peer_worker()).ok_or(UNASKED)?;
                if self.link(link)?.peer_worker() != Some(owner) {
                    return Err(UNASKED);
                }
                (name, Some(offset as usize))
            }
            Frame::Data(Data { receiver }) => (self.named(link, receiver)?.0, None),
            _ => return Err(UNASKED),
        };
        let waiting = self.waiting.get_mut(name).ok_or(UNASKED)?;
        let Step::AwaitData { may_stripe } = waiting.request.step else { return Err(UNASKED) };
        let is_stripe = start.is_some();
        let start = start.unwrap_or_else(|| waiting.claimed.first().map_or(0, |range| range.end));
        let end =
            start.checked_add(len).filter(|&end| end <= waiting.request.wanted()).ok_or(UNASKED)?;
        let is_continued = waiting.claimed.iter().any(|range| range.end == start);
        if is_stripe && !may_stripe
            || waiting.claimed.iter().any(|range| range.start < end && start < range.end)
            || !is_continued && waiting.claimed.len() == MAX_RAILS
        {
            return Err(UNASKED);
        }
        waiting.striped |= is_stripe;
        Ok((name, start..end))
    }

    /// Notes that `range` is spoken for, so that a receive completes only when all has come.
    fn claim(&mut self, name: Key, range: Range<usize>) {
        let Some(waiting) = self.waiting.get_mut(name) else { return };
        match waiting.claimed.iter_mut().find(|claimed| claimed.end == range.start) {
            Some(claimed) => claimed.end = range.end,
            None => waiting.claimed.push(range),
        }
    }

    pub(crate) fn on_data(
        &mut self,
        link: Key,
        frame: Frame,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (name, range) = self.target(link, frame, bytes.len())?;
        if let Some(waiting) = self.waiting.get_mut(name) {
            waiting.request.unpack(range.start, bytes);
        }
        self.claim(name, range);
        self.advance_data(name, bytes.len());
        Ok(())
    }

    /// Offers `place` the destination of the `len` bytes after `frame`.
    pub(crate) fn land_data(
        &mut self,
        link: Key,
        frame: Frame,
        (len, max_segments): (usize, usize),
        place: impl FnOnce(Segments) -> bool,
    ) -> Result<Option<Landing>, Violation> {
        let (name, range) = self.target(link, frame, len)?;
        let receive = &mut self.waiting.get_mut(name).ok_or(UNASKED)?.request;
        if !place(receive.data.segments(range.start, len, max_segments)) {
            return Ok(None);
        }
        self.claim(name, range);
        Ok(Some(Landing::Data { receiver: name, len }))
    }

    /// Another `len` bytes of the receive called `name` are in place.
    pub(crate) fn advance_data(&mut self, name: Key, len: usize) {
        let Some(waiting) = self.waiting.get_mut(name) else { return };
        let (receive, key) = (&mut waiting.request, waiting.link);
        receive.offset += len;
        if receive.offset < receive.wanted() {
            if let Some(link) = key.and_then(|key| self.links.get_mut(key)) {
                link.advances += 1;
            }
        } else if let (true, Some(key)) = (waiting.striped, key) {
            // Its sender may otherwise exit, and we see the main link end before a rail's data.
            if let Some(receive) = self.stop_waiting(name) {
                self.acknowledge(key, receive);
            }
        } else {
            self.finish_waiting(name);
        }
    }
}
