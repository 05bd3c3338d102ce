//! Moving a link's queued requests on, a frame at a time, until the transport pushes back.

use ucs::slab::Key;
use ucs::{Error, Status};
use uct::{Interface, IoVec, Started, Ticket};

use super::link::Holding;
use super::{Active, Engine, Lane, Operation, Step, Waiting};
use crate::wire::{Ack, Header, MAX_HEADER, Release};
use crate::{rndv, tag};

/// What one link may read, and may send, before the others get a turn: so many bytes, with each
/// frame counted as at least `FRAME_WEIGHT`.
const TURN_BYTES: usize = 1 << 20;
const FRAME_WEIGHT: usize = 1 << 10;

/// Where a request stands after one of its frames was accepted.
pub(crate) enum Sent {
    /// It has more frames.
    Part,
    /// It is done, once the transport is.
    All,
    /// It waits for the peer, under the name that the frame gave.
    Question,
}

/// A lane, ready to take one request's next frame.
pub(crate) struct Outlet<'a> {
    interface: &'a mut Interface,
    endpoint: uct::Endpoint,
    zcopy_from: usize,
    /// The name that the request gets if it is to wait for the peer.
    pub(crate) name: u64,
}

impl Operation {
    #[inline]
    pub(crate) fn track(&mut self, started: Started) {
        if let Started::Pending(ticket) = started {
            self.ticket = ticket;
        }
    }
}

impl Outlet<'_> {
    /// The most bytes that can be copied after a header `H`.
    #[inline]
    pub(crate) fn copy_limit<H: Header>(&self) -> usize {
        self.interface.capabilities().am.copy.max - H::SIZE
    }

    /// Whether `len` bytes go after a header `H` in one copied frame.
    #[inline]
    pub(crate) fn copies_whole<H: Header>(&self, len: usize) -> bool {
        len <= self.copy_limit::<H>() && len < self.zcopy_from
    }

    /// Sends `header` and a copy of `tail`.
    #[inline]
    pub(crate) fn send<H: Header>(&mut self, header: H, tail: &[u8]) -> Result<Started, Status> {
        self.interface.am_bcopy(self.endpoint, H::ID, H::SIZE + tail.len(), |mut frame| {
            header.put(&mut frame);
            frame.copy_from_slice(tail);
            H::SIZE + tail.len()
        })
    }

    /// Sends `header` and a copy of the request's next `len` bytes.
    #[inline]
    pub(crate) fn send_copy<H: Header>(
        &mut self,
        header: H,
        operation: &mut Operation,
        len: usize,
    ) -> Result<(), Status> {
        let started =
            self.interface.am_bcopy(self.endpoint, H::ID, H::SIZE + len, |mut frame| {
                header.put(&mut frame);
                operation.data.pack(operation.offset, frame);
                H::SIZE + len
            })?;
        operation.track(started);
        operation.offset += len;
        Ok(())
    }

    /// Sends `header` and as many of the request's bytes before `end` as one frame takes.
    pub(crate) fn send_part<H: Header>(
        &mut self,
        header: H,
        operation: &mut Operation,
        end: usize,
    ) -> Result<Sent, Status> {
        let (left, lane) = (end - operation.offset, self.interface.capabilities());
        // Judged frame by frame, since many small segments are better copied together.
        let segments = (left >= self.zcopy_from)
            .then(|| {
                operation.data.segments(operation.offset, left.min(lane.am.zcopy.max), lane.max_iov)
            })
            .filter(|segments| {
                IoVec::total_len(segments) >= self.zcopy_from.min(lane.am.zcopy.max)
            });
        if let Some(segments) = segments {
            let mut bytes = [0; MAX_HEADER];
            header.put(&mut &mut bytes[..]);
            // SAFETY: the request finishes only when its ticket has completed, or in `fail`,
            // which closes the endpoint first.
            #[allow(unsafe_code)]
            let started = unsafe {
                self.interface.am_zcopy(self.endpoint, H::ID, &bytes[..H::SIZE], &segments)
            }?;
            operation.track(started);
            operation.offset += IoVec::total_len(&segments);
        } else {
            // Whole cache lines keep the later parts as aligned as the first.
            self.send_copy(header, operation, left.min(self.copy_limit::<H>() & !63))?;
        }
        Ok(if operation.offset == end { Sent::All } else { Sent::Part })
    }
}

impl Lane {
    /// Notes a refusal. Fails unless an event will follow that says what to do next.
    pub(crate) fn refused(&mut self, status: Status) -> Result<(), Status> {
        if !matches!(status, Status::NoResource | Status::NotConnected) {
            return Err(status);
        }
        self.blocked = true;
        Ok(())
    }
}

impl Engine {
    /// Sends what the link has queued, and closes it if it is finished.
    pub(crate) fn transmit(&mut self, key: Key) {
        let (mut read_budget, mut send_budget) = (TURN_BYTES, TURN_BYTES);
        self.issue_gets(key, &mut read_budget);
        if let Err(status) = self.send_queued(key, &mut send_budget) {
            return self.fail(key, Error::from(status).context("the transport refused a message"));
        }
        let Some(link) = self.state.links.get_mut(key) else { return };
        link.update_inline_limit();
        if read_budget.min(send_budget) == 0 && !std::mem::replace(&mut link.in_backlog, true) {
            self.backlog.push(key);
        }
        if link.is_finished() {
            self.fail(key, Status::NotConnected.into());
        }
    }

    fn send_queued(&mut self, key: Key, budget: &mut usize) -> Result<(), Status> {
        let state = &mut self.state;
        let Some(link) = state.links.get_mut(key).filter(|link| link.error.is_none()) else {
            return Ok(());
        };
        while !link.main.blocked && *budget > 0 {
            let mut outlet = Outlet {
                interface: &mut self.interfaces[link.main.interface],
                endpoint: link.main.endpoint,
                zcopy_from: self.ports[link.main.interface].zcopy_from,
                name: state.waiting.next_key().to_bits(),
            };
            link.streams_turn =
                link.sends.is_empty() || !(link.streams_turn || link.streams.is_empty());
            let queue = if !link.replies.is_empty() {
                &mut link.replies
            } else if link.holding == Holding::Releasing && link.sends.is_empty() {
                match outlet.send(Release { reserved: 0 }, &[]) {
                    Ok(_) => link.holding = Holding::No,
                    Err(status) => link.main.refused(status)?,
                }
                continue;
            } else if link.streams_turn {
                &mut link.streams
            } else {
                &mut link.sends
            };
            let Some(mut request) = queue.pop() else { break };

            let before = request.offset;
            let sent = match request.step {
                Step::Eager => tag::send_eager(&mut outlet, &mut request),
                Step::EagerSync => tag::send_eager_sync(&mut outlet, &mut request),
                Step::Announce(protocol) => {
                    let offers = rndv::Offers {
                        main: link.main.interface,
                        ports: &self.ports,
                        context: &self.context,
                        allocations: &mut self.allocations,
                        scratch: &mut self.scratch,
                    };
                    rndv::announce(&mut outlet, &mut request, protocol, offers)
                }
                Step::Pull => rndv::pull(&mut outlet, &mut request),
                Step::Stream { len } => rndv::stream(&mut outlet, &mut request, len),
                Step::Acknowledge => {
                    outlet.send(Ack { sender: request.remote }, &[]).map(|started| {
                        request.track(started);
                        Sent::All
                    })
                }
                Step::Posted { .. }
                | Step::Receive
                | Step::Get { .. }
                | Step::AwaitData
                | Step::AwaitReceiver { .. } => {
                    unreachable!("a waiting request was queued to send")
                }
            };
            *budget = budget.saturating_sub((request.offset - before).max(FRAME_WEIGHT));
            match sent {
                Ok(Sent::Part) => queue.push_front(request),
                Ok(Sent::All) if request.ticket > link.main.completed => {
                    link.main.in_flight.push(request)
                }
                Ok(Sent::All) => state.finished.succeed(request),
                Ok(Sent::Question) => {
                    link.obligations += 1;
                    state.waiting.insert(Waiting { link: key, request });
                }
                Err(status) => {
                    queue.push_front(request);
                    link.main.refused(status)?;
                }
            }
        }
        Ok(())
    }

    /// Sends a reply that a user's call caused. It must not be gathered, since the user may not
    /// make progress soon, nor make the user's next send look like part of a burst.
    pub(crate) fn flush_replies(&mut self, key: Key) {
        if let Some(link) = self.state.links.get(key).filter(|link| link.error.is_none()) {
            // Requests learn of completion and failure from events.
            let _ = self.interfaces[link.main.interface].flush(link.main.endpoint);
        }
    }

    /// Has `request` finish when `ticket` completes on the link's main lane.
    #[inline]
    pub(crate) fn await_ticket(&mut self, key: Key, ticket: Ticket, mut request: Active) {
        request.ticket = ticket;
        match self.state.links.get_mut(key) {
            Some(link) => link.main.in_flight.push(request),
            None => self.state.finished.add(request, Err(Status::NotConnected.into())),
        }
    }

    pub(super) fn complete(&mut self, key: Key, interface: usize, through: Ticket) {
        while let Some(lane) = self.state.links.get_mut(key).and_then(|link| link.lane(interface)) {
            lane.completed = through;
            match lane.in_flight.pop_if(|operation| operation.ticket <= through) {
                Some(request) if matches!(request.step, Step::Get { .. }) => {
                    self.finish_get(key, request)
                }
                Some(request) => self.state.finished.succeed(request),
                None => break,
            }
        }
        self.transmit(key);
    }

    #[inline(never)]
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
