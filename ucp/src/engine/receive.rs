//! Turning transport events into the steps of requests.

use std::sync::Arc;

use ucs::codec::Field;
use ucs::error;
use ucs::slab::Key;
use uct::{Endpoint, Event, Inlet};

use super::{Active, Engine, Link, State, Task};
use crate::data::Segments;
use crate::memory::Pages;
use crate::wire::{AmBrief, Eager, Frame, Header, Pong};

/// Messages taken from one inlet in one round, so that a flood cannot starve the others.
const TURN: usize = 32;

/// The most answers that a peer may have us owe it. It keeps to a quarter of this.
const MAX_SERVING: usize = 4 * crate::rma::MAX_QUERIES;

/// What a peer did that the protocol does not allow. It completes "a message that".
#[derive(Clone, Copy, Debug)]
pub(crate) struct Violation(pub(crate) &'static str);

/// Whom the payload that a transport is placing belongs to.
pub(crate) enum Landing {
    /// The link's assembly.
    Eager {
        len: usize,
    },
    Data {
        receiver: Key,
        len: usize,
    },
    /// The first receive of this endpoint's stream, which is kept here meanwhile.
    Bytes {
        endpoint: Key,
        receive: Active,
        len: usize,
    },
    /// A put, to pages that are kept alive meanwhile.
    Put {
        _pages: Arc<Pages>,
    },
}

impl State {
    /// Takes the messages of one turn, and returns false if it ended at something else.
    #[inline(always)]
    pub(super) fn drain(
        &mut self,
        interface: usize,
        mut inlet: Inlet<'_>,
        count: &mut usize,
    ) -> bool {
        let (end, had_posted) = (*count + TURN, self.tags.has_posted());
        loop {
            *count += match inlet.next_id() {
                Eager::ID if self.tags.has_several_fresh() => {
                    self.take_tagged_burst(&mut inlet, end - *count)
                }
                AmBrief::ID => self.take_active_burst(interface, &mut inlet, end - *count),
                _ => 0,
            };
            // Once the receives have run out, the user is likely to post another before the next
            // call, which spares a copy.
            let is_over =
                |state: &Self, count| count == end || had_posted && !state.tags.has_posted();
            if is_over(self, *count) {
                return true;
            }
            if !self.take_one(interface, inlet.reborrow()) {
                return false;
            }
            *count += 1;
            if is_over(self, *count) {
                return true;
            }
        }
    }

    /// Takes the next message, and says whether it could.
    #[inline(always)]
    pub(crate) fn take_one(&mut self, interface: usize, mut inlet: Inlet<'_>) -> bool {
        if let Some(receive) = self.take_short_tagged(&mut inlet) {
            self.work.with_finisher(|finisher| finisher.finish(receive));
            return true;
        }
        let endpoint = inlet.endpoint();
        inlet.offer(|id, data| self.on_message(interface, endpoint, id, data))
    }

    /// A whole tagged message for a receive that is next in line is the common case, and needs no
    /// link. Every message is taken.
    #[inline(never)]
    pub(super) fn on_message(
        &mut self,
        interface: usize,
        endpoint: Endpoint,
        id: u8,
        data: &[u8],
    ) -> bool {
        let mut payload = data;
        let is_taken = id == Eager::ID
            && Eager::take(&mut payload)
                .is_some_and(|Eager { tag }| self.take_expected(tag, payload));
        if !is_taken {
            self.on_other_message(interface, endpoint, id, data);
        }
        true
    }

    #[inline(never)]
    fn on_other_message(&mut self, interface: usize, endpoint: Endpoint, id: u8, data: &[u8]) {
        let link = self.link_for(interface, endpoint);
        let handled = match Frame::parse(id, data) {
            Some((frame, payload)) => self.on_frame(link, frame, payload),
            None if data.is_empty() => Ok(()),
            None => Err(Violation("is of no known kind, or shorter than its header")),
        };
        if let Err(violation) = handled {
            self.punish(link, violation);
        }
    }

    #[cold]
    pub(crate) fn punish(&mut self, link: Key, Violation(what): Violation) {
        let error = error!(Io, "the peer sent a malformed message: it {what}");
        self.work.schedule(Task::Fail(link, error));
    }

    /// Returns the header of a payload that could be placed directly, and that payload's length.
    #[inline(always)]
    pub(super) fn on_event(
        &mut self,
        interface: usize,
        event: Event<'_>,
    ) -> Option<(Key, (Frame, usize))> {
        match event {
            Event::Message { endpoint, id, data } => {
                self.on_message(interface, endpoint, id, data);
            }
            Event::Header { endpoint, id, header, len } => {
                let (frame, []) = Frame::parse(id, header)? else { return None };
                return Some((self.link_of(interface, endpoint)?, (frame, len)));
            }
            event => drop(self.on_link_event(interface, event)),
        }
        None
    }

    #[inline(never)]
    fn on_link_event(&mut self, interface: usize, event: Event<'_>) -> Option<()> {
        match event {
            Event::Landed { endpoint } => {
                let key = self.link_of(interface, endpoint)?;
                match self.links.get_mut(key)?.landing.take()? {
                    Landing::Eager { len } => self.advance_assembly(key, len),
                    Landing::Data { receiver, len } => self.advance_data(receiver, len),
                    Landing::Bytes { endpoint, receive, len } => {
                        self.on_bytes_landed(endpoint, receive, len);
                    }
                    Landing::Put { .. } => {}
                }
            }
            Event::Fetched { endpoint, ticket, data } => {
                self.on_fetched_natively(self.link_of(interface, endpoint)?, ticket, data);
            }
            Event::Completed { endpoint, through } => {
                self.on_completed(self.link_of(interface, endpoint)?, through);
            }
            Event::Writable { endpoint } => {
                let key = self.link_of(interface, endpoint)?;
                let link = self.links.get_mut(key)?;
                link.blocked = false;
                link.unstall();
                self.work.schedule(Task::Transmit(key));
            }
            Event::Accepted { endpoint } => drop(self.link_for(interface, endpoint)),
            Event::Closed { endpoint, error } => {
                let error = error.context(&self.devices[interface]);
                let link = self.link_of(interface, endpoint)?;
                self.work.schedule(Task::Fail(link, error));
            }
            _ => {}
        }
        Some(())
    }

    #[inline]
    fn on_frame(&mut self, link: Key, frame: Frame, payload: &[u8]) -> Result<(), Violation> {
        match frame {
            Frame::Eager(Eager { tag }) => self.on_eager(link, tag, payload),
            Frame::EagerSync(header) => self.on_eager_sync(link, header, payload),
            Frame::EagerFirst(_) | Frame::EagerMore(_) => self.on_eager_part(link, frame, payload),
            Frame::Abandon(header) => self.on_abandon(link, header),
            Frame::Announce(header) => self.on_announce(link, header, payload),
            Frame::Pull(header) => self.on_pull(link, header),
            Frame::Data(_) | Frame::Stripe(_) => self.on_data(link, frame, payload),
            Frame::Ack(header) => self.on_ack(link, header),
            Frame::Cancel(header) => self.on_cancel(link, header),
            Frame::Refused(header) => self.on_refused(link, header),
            Frame::Am(header) => self.on_am(link, header, payload),
            Frame::AmBrief(header) => self.on_whole_am(link, header.split(), payload),
            Frame::AmAnnounce(header) => self.on_am_announce(link, header, payload),
            Frame::Bytes(header) => self.on_bytes(link, header, payload),
            Frame::Put(header) => self.on_put(link, header, payload),
            Frame::Get(header) => self.on_get(link, header),
            Frame::Amo(header) => self.on_amo(link, header),
            Frame::Fetched(header) => self.on_fetched(link, header),
            Frame::Flush(header) => self.on_flush(link, header),
            Frame::Flushed(header) => self.on_flushed(link, header),
            Frame::Ask(header) => self.on_ask(link, header),
            Frame::Grant(header) => self.on_grant(link, header),
            Frame::Relief(_) => self.on_relief(link),
            Frame::Hello(header) => self.on_hello(link, header, payload),
            Frame::Open(header) => self.on_open(link, header),
            Frame::Goodbye(header) => self.on_goodbye(link, header),
            Frame::Ping(_) => {
                self.owe_answer(link).map(|()| self.say(link, Frame::Pong(Pong { reserved: 0 })))
            }
            Frame::Pong(_) => {
                self.link(link).map(|link| (link.pinged, link.answered) = (false, true))
            }
            Frame::Release(_) => {
                self.link(link)?.peer_released = true;
                self.work.schedule(Task::Transmit(link));
                Ok(())
            }
        }
    }

    /// The link that a frame came on.
    #[inline]
    pub(crate) fn link(&mut self, key: Key) -> Result<&mut Link, Violation> {
        self.links.get_mut(key).ok_or(Violation("came after its connection had ended"))
    }

    /// Counts an answer that the peer has asked for.
    pub(crate) fn owe_answer(&mut self, key: Key) -> Result<(), Violation> {
        let link = self.link(key)?;
        link.serving += 1;
        if link.serving > MAX_SERVING {
            Err(Violation("asks for too many answers at once"))
        } else {
            Ok(())
        }
    }
}

impl Engine {
    /// Has the payload after `frame` placed directly, if its destination allows. Otherwise the
    /// transport delivers the frame whole later.
    #[inline(never)]
    pub(super) fn land(&mut self, key: Key, (frame, len): (Frame, usize)) {
        let Some(&Link { interface, .. }) = self.state.links.get(key) else { return };
        let (state, interface) = (&mut self.state, &mut self.interfaces[interface]);
        let max_segments = interface.capabilities().max_iov;
        // SAFETY: each destination stays valid, and has no reference to it, until `Landed`, or
        // until `end_link`, which closes this endpoint first. The transport refuses a short one.
        #[allow(unsafe_code)]
        let place = |segments: Segments| unsafe { interface.land(&segments) }.is_ok();
        let landing = match frame {
            Frame::EagerFirst(_) | Frame::EagerMore(_) => {
                state.land_part(key, frame, (len, max_segments), place)
            }
            Frame::Data(_) | Frame::Stripe(_) => {
                state.land_data(key, frame, (len, max_segments), place)
            }
            Frame::Bytes(header) => state.land_bytes(key, header, (len, max_segments), place),
            Frame::Put(header) => Ok(state.land_put(header, len, place)),
            _ => Ok(None),
        };
        if let Err(violation) =
            landing.and_then(|landing| state.link(key).map(|link| link.landing = landing))
        {
            state.punish(key, violation);
        }
    }
}
