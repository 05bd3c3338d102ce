//! Turning transport events into the steps of requests.
//!
//! An event borrows its interface, so a handler cannot send. It returns a [`FollowUp`] instead,
//! which is carried out before the next event.

use ucs::codec::Field;
use ucs::slab::Key;
use ucs::{Error, error};
use uct::{Event, Ticket};

use super::{Active, Engine, Landing, State};
use crate::wire::{Eager, Frame, Header};

/// What a peer did that the protocol does not allow. It completes "a message that".
#[derive(Clone, Copy, Debug)]
pub(crate) struct Violation(pub(crate) &'static str);

impl From<Violation> for FollowUp {
    #[cold]
    fn from(Violation(what): Violation) -> Self {
        Self::Fail(error!(Io, "the peer sent a malformed message: it {what}"))
    }
}

/// What is left to do on a link after an event.
pub(crate) enum FollowUp {
    Nothing,
    /// It may have something to send, or be finished.
    Transmit,
    /// Give this arrival to this receive.
    Deliver(Key, Active),
    /// Have the announced payload placed directly, if its destination allows.
    Land(Landing),
    /// This lane's operations have completed up to a ticket.
    Complete(usize, Ticket),
    /// The lane on this interface has closed.
    LaneClosed(usize, Error),
    Fail(Error),
}

impl State {
    /// Handles the message if it is a whole eager one: the common case, which needs no link.
    #[inline(always)]
    pub(super) fn take_eager(&mut self, id: u8, mut data: &[u8]) -> bool {
        let header = if id == Eager::ID { Eager::take(&mut data) } else { None };
        header.map(|Eager { tag }| self.on_eager(tag, data)).is_some()
    }

    #[inline(always)]
    pub(super) fn handle(&mut self, interface: usize, event: Event<'_>) -> Option<(Key, FollowUp)> {
        match event {
            Event::Message { id, data, .. } if self.take_eager(id, data) => None,
            event => self.handle_on_link(interface, event),
        }
    }

    #[inline(never)]
    fn handle_on_link(&mut self, interface: usize, event: Event<'_>) -> Option<(Key, FollowUp)> {
        let (key, handled) = match event {
            Event::Message { endpoint, id, data } => {
                let key = self.link_of(interface, endpoint)?;
                (key, self.on_message(key, id, data))
            }
            Event::Header { endpoint, id, header, len } => {
                let key = self.link_of(interface, endpoint)?;
                (key, self.on_header(key, id, header, len))
            }
            Event::Landed { endpoint } => {
                let key = self.link_of(interface, endpoint)?;
                let follow_up = match self.links.get_mut(key)?.landing.take()? {
                    Landing::Eager { len } => self.advance_assembly(key, len),
                    Landing::Data { receiver, len } => self.advance_stream(receiver, len),
                };
                (key, Ok(follow_up))
            }
            Event::Completed { endpoint, through } => {
                (self.link_of(interface, endpoint)?, Ok(FollowUp::Complete(interface, through)))
            }
            Event::Writable { endpoint } => {
                let key = self.link_of(interface, endpoint)?;
                self.links.get_mut(key)?.lane(interface)?.blocked = false;
                (key, Ok(FollowUp::Transmit))
            }
            Event::Accepted { endpoint } => {
                (self.link_for(interface, endpoint), Ok(FollowUp::Nothing))
            }
            Event::Closed { endpoint, error } => {
                (self.link_of(interface, endpoint)?, Ok(FollowUp::LaneClosed(interface, error)))
            }
            _ => return None,
        };
        Some((key, handled.unwrap_or_else(FollowUp::from)))
    }

    fn on_message(&mut self, link: Key, id: u8, data: &[u8]) -> Result<FollowUp, Violation> {
        let (frame, payload) = parse(id, data)?;
        match frame {
            Frame::Eager(Eager { tag }) => {
                self.on_eager(tag, payload);
                Ok(FollowUp::Nothing)
            }
            Frame::EagerSync(header) => Ok(self.on_eager_sync(link, header, payload)),
            Frame::EagerFirst(_) | Frame::EagerMore(_) => self.on_eager_part(link, frame, payload),
            Frame::Announce(header) => self.on_announce(link, header, payload),
            Frame::Pull(header) => self.on_pull(link, header),
            Frame::Data(header) => self.on_data(link, header, payload),
            Frame::Ack(header) => self.on_ack(link, header),
            Frame::Release(_) => {
                if let Some(link) = self.links.get_mut(link) {
                    link.peer_released = true;
                }
                Ok(FollowUp::Transmit)
            }
        }
    }

    fn on_header(
        &mut self,
        link: Key,
        id: u8,
        header: &[u8],
        len: usize,
    ) -> Result<FollowUp, Violation> {
        Ok(match parse(id, header)? {
            (frame @ (Frame::EagerFirst(_) | Frame::EagerMore(_)), []) => {
                self.begin_eager_part(link, frame, len)?;
                FollowUp::Land(Landing::Eager { len })
            }
            (Frame::Data(header), []) => {
                let (receiver, _) = self.stream_target(link, header, len)?;
                FollowUp::Land(Landing::Data { receiver, len })
            }
            _ => FollowUp::Nothing,
        })
    }
}

fn parse(id: u8, data: &[u8]) -> Result<(Frame, &[u8]), Violation> {
    Frame::parse(id, data).ok_or(Violation("is of no known kind, or shorter than its header"))
}

impl Engine {
    #[inline(never)]
    pub(super) fn follow_up(&mut self, link: Key, follow_up: FollowUp) {
        match follow_up {
            FollowUp::Nothing => {}
            FollowUp::Transmit => self.transmit(link),
            FollowUp::Deliver(arrival, receive) => drop(self.deliver(arrival, receive)),
            FollowUp::Land(landing) => self.land(link, landing),
            FollowUp::Complete(interface, through) => self.complete(link, interface, through),
            FollowUp::LaneClosed(interface, error) => self.lane_closed(link, interface, error),
            FollowUp::Fail(error) => self.fail(link, error),
        }
    }

    /// If this declines, the transport delivers the frame whole later.
    fn land(&mut self, key: Key, landing: Landing) {
        let Some(link) = self.state.links.get_mut(key) else { return };
        let interface = &mut self.interfaces[link.main.interface];
        let max_segments = interface.capabilities().max_iov;
        let destination = match landing {
            Landing::Eager { len } => link
                .assembly
                .as_mut()
                .and_then(|a| a.segments(&mut self.state.tags, len, max_segments)),
            Landing::Data { receiver, len } => {
                self.state.waiting.get_mut(receiver).map(|waiting| {
                    let operation = &mut *waiting.request;
                    operation.data.segments(operation.offset, len, max_segments)
                })
            }
        };
        // SAFETY: nothing touches the destination before the link's next frame, which comes
        // after `Landed`, or before `fail`, which closes the endpoint first. The transport
        // refuses a destination that is too short.
        #[allow(unsafe_code)]
        if destination.is_some_and(|segments| unsafe { interface.land(&segments) }.is_ok()) {
            link.landing = Some(landing);
        }
    }
}
