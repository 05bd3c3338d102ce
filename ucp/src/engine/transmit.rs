//! Moving a link's queued requests on, a frame at a time, until the transport pushes back.

use ucs::slab::Key;
use ucs::{Error, Status};
use uct::Ticket;

use super::{Active, Engine, Line, Queue, Sent, State, Step, Task};
use crate::wire::{self, Ack, Flushed, Frame, Goodbye, Refused, status_to_wire};
use crate::{message, rndv, stream};

/// What one link may move before the others get a turn: so many bytes, with each frame counted
/// as at least `FRAME_WEIGHT`.
const TURN_BYTES: usize = 1 << 20;
const FRAME_WEIGHT: usize = 1 << 10;

impl Engine {
    /// Sends what the link has queued, and closes it if it is finished. Says whether anything
    /// had a turn.
    pub(crate) fn transmit(&mut self, key: Key) -> bool {
        let mut budget = TURN_BYTES;
        if let Err(status) = self.send_queued(key, &mut budget) {
            self.end_link(key, Error::from(status).context("the transport refused a message"));
        }
        let Some(link) = self.state.links.get_mut(key) else { return false };
        link.refresh();
        if !link.senders.is_empty() {
            link.credit.express.equip(|| self.interfaces[link.interface].outbox(link.endpoint));
        }
        if budget == 0 && !std::mem::replace(&mut link.in_backlog, true) {
            self.backlog.push(key);
            self.has_chores = true;
        }
        if (link.holders == 0 || !link.closers.is_empty()) && link.is_quiet() {
            self.wind_down(key);
        }
        budget < TURN_BYTES
    }

    fn send_queued(&mut self, key: Key, budget: &mut usize) -> Result<(), Status> {
        while *budget > 0
            && let Some(link) = self.state.links.get_mut(key)
        {
            let (line, mut request) = if !link.blocked
                && let Some(reply) = link.edit(Line::Replies, Queue::pop)
            {
                (Line::Replies, reply)
            } else if let Some(&frame) = link.controls.front().filter(|_| !link.blocked) {
                self.send_control(key, frame)?;
                *budget = budget.saturating_sub(FRAME_WEIGHT);
                continue;
            } else if let Some(turn) = link.take_turn() {
                turn
            } else {
                break;
            };
            if link.has_queued(Line::Parked)
                && line == Line::Sends
                && request.step.follows_streams()
            {
                link.push(Line::Parked, request);
                continue;
            }
            let before = request.offset;
            let stepped = self.step(key, &mut request);
            let refusal = stepped.as_ref().err().copied();
            let sent = stepped.unwrap_or(Sent::Stalled);
            if !matches!(sent, Sent::Stalled | Sent::Parked) {
                let moved = request.offset.saturating_sub(before);
                *budget = budget.saturating_sub(moved.max(FRAME_WEIGHT));
            }
            self.state.place(key, line, request, sent);
            refusal.map_or(Ok(()), is_passing)?;
        }
        Ok(())
    }

    fn send_control(&mut self, key: Key, frame: Frame) -> Result<(), Status> {
        let mut outlet = self.outlet(key);
        if let Err(status) = outlet.send_frame(frame) {
            return is_passing(status);
        }
        outlet.link.controls.pop_front();
        if matches!(frame, Frame::Fetched(_) | Frame::Grant(_) | Frame::Pong(_)) {
            outlet.link.serving -= 1;
        } else if matches!(frame, Frame::Ack(_) | Frame::Refused(_)) {
            self.state.on_answered(key);
        }
        Ok(())
    }

    /// Gives a request its turn. An error is the transport's refusal of a message.
    #[inline]
    fn step(&mut self, key: Key, request: &mut Active) -> Result<Sent, Status> {
        let remote = request.remote;
        let last_frame = match request.step {
            Step::Send(kind) => return self.begin_message(key, kind, request),
            Step::More => return message::send_more(&mut self.outlet(key), request),
            Step::Pull => return self.pull(key, request),
            Step::Stream { len } => return rndv::stream(&mut self.outlet(key), request, len),
            Step::Stripe { start } => return rndv::stripe(&mut self.outlet(key), request, start),
            Step::SendBytes { is_end: false } => {
                return stream::send_bytes(&mut self.outlet(key), request);
            }
            Step::Rma(rma) => return Ok(self.plan_rma(key, rma, request)),
            Step::Software(rma) => return self.send_software(key, rma, request),
            Step::Native { .. } | Step::Emulate { .. } => return self.issue_native(key, request),
            Step::Flush { messages } => return Ok(self.begin_flush(key, messages, request)),
            Step::FlushTransport => return self.flush_transport(key, request),
            Step::Fence => return Ok(self.pass_fence(key)),
            Step::Gate { fences } => return Ok(self.outlet(key).link.order.gate(fences)),
            Step::Hello { rail } => return self.send_hello(key, rail, request),

            Step::Acknowledge => Frame::Ack(Ack { sender: remote }),
            Step::Abandon(status) => {
                Frame::Abandon(wire::Abandon { status: status_to_wire(status) })
            }
            Step::SendBytes { is_end: true } => Frame::Bytes(wire::Bytes { pair: remote }),
            Step::Goodbye => Frame::Goodbye(Goodbye { pair: remote }),
            Step::Refuse(status) => {
                Frame::Refused(Refused { name: remote, status: status_to_wire(status) })
            }
            Step::Flushed(fault) => {
                Frame::Flushed(Flushed { sender: remote, status: fault.map_or(0, status_to_wire) })
            }

            Step::Posted { .. }
            | Step::Receive
            | Step::Reading
            | Step::AwaitData { .. }
            | Step::AwaitReceiver { .. }
            | Step::Striped { .. }
            | Step::TakeBytes { .. }
            | Step::AwaitValue
            | Step::Flushing { .. }
            | Step::Close => unreachable!("a waiting request was queued to send"),
        };
        self.outlet(key).conclude(last_frame, request)
    }

    /// Has the transport start what it is gathering for a link, and not take the user's next send
    /// for part of a burst.
    pub(crate) fn push_out(&mut self, key: Key) {
        if let Some(link) = self.state.links.get(key) {
            // Requests learn of completion and failure from events.
            let _ = self.interfaces[link.interface].flush(link.endpoint);
        }
    }

    pub(super) fn resume_backlog(&mut self) -> usize {
        let count = self.backlog.len();
        for place in 0..count {
            let key = self.backlog[place];
            if let Some(link) = self.state.links.get_mut(key) {
                link.in_backlog = false;
                self.transmit(key);
            }
        }
        self.backlog.drain(..count);
        count
    }
}

/// Fails unless an event will follow a refusal that says what to do next.
fn is_passing(status: Status) -> Result<(), Status> {
    if matches!(status, Status::NoResource | Status::NotConnected) { Ok(()) } else { Err(status) }
}

impl State {
    /// Puts a request where it belongs after its turn.
    #[inline]
    fn place(&mut self, key: Key, line: Line, request: Active, sent: Sent) {
        let link = self.links.get_mut(key).expect("the link is transmitting");
        link.advances +=
            u64::from(!matches!(sent, Sent::Stalled | Sent::Parked) && line != Line::Replies);
        let (count, is_served) = match sent {
            Sent::Part => return link.edit(line, |queue| queue.push_front(request)),
            Sent::Stalled => {
                link.stall(line);
                return link.edit(line, |queue| queue.push_front(request));
            }
            Sent::Parked => {
                link.stall(Line::Parked);
                return link.edit(Line::Parked, |queue| queue.push_front(request));
            }
            Sent::All if request.ticket > link.completed => return link.in_flight.push(request),
            // A flush does not finish before what it covers.
            Sent::All
                if matches!(request.step, Step::FlushTransport) && !link.in_flight.is_empty() =>
            {
                return link.in_flight.push(request);
            }
            Sent::All => return self.work.finish(request),
            Sent::Aside(side) => return self.queue(side, line, request),
            Sent::Back(owner) => return self.work.schedule(Task::Redo(owner, request)),
            Sent::Question => (1, false),
            Sent::Query => (1, true),
            Sent::Pieces { count, is_served } => (count, is_served),
        };
        link.order.asked += usize::from(is_served);
        self.wait(Some(key), request, count).is_served = is_served;
    }

    /// Finishes the requests whose transport operations have completed.
    pub(crate) fn on_completed(&mut self, key: Key, through: Ticket) {
        let Some(link) = self.links.get_mut(key) else { return };
        link.completed = link.completed.max(through);
        while let Some(request) = link.in_flight.pop_if(|request| request.ticket <= through) {
            link.advances += 1;
            self.work.finish(request);
        }
        if link.holders == 0 || !link.closers.is_empty() {
            self.work.schedule(Task::Transmit(key));
        }
    }
}
