//! A link: our side of one connection to a peer, with all that is queued on it.
//!
//! A peer's connect makes a link as ours does, and replies go back on the link that asked. A
//! user's endpoint *holds* a link. It closes when neither side holds it and its work is done.

use std::rc::Rc;

use ucs::Error;
use ucs::slab::Key;
use uct::{Endpoint, Ticket};

use super::Queue;
use crate::protocol::Table;
use crate::rndv::ReadState;
use crate::tag::Assembly;

/// One transport endpoint of a link.
pub(crate) struct Lane {
    pub(crate) interface: usize,
    pub(crate) endpoint: Endpoint,
    /// The transport has refused an operation, and has not yet said to try again.
    pub(crate) blocked: bool,
    /// Receives with more to read from the peer's memory.
    pub(crate) gets: Queue,
    /// Requests that wait only for their transport operations to complete.
    pub(crate) in_flight: Queue,
    pub(crate) completed: Ticket,
}

impl Lane {
    pub(crate) fn new(interface: usize, endpoint: Endpoint) -> Self {
        let (gets, in_flight) = Default::default();
        Self { interface, endpoint, blocked: false, gets, in_flight, completed: Ticket(0) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holding {
    /// No endpoint of ours holds it, or the peer has been told that none does any more.
    No,
    Yes,
    /// Our endpoint was dropped. The peer is told after the messages that are queued.
    Releasing,
}

/// Whom the payload that a transport is placing belongs to.
#[derive(Clone, Copy)]
pub(crate) enum Landing {
    Eager { len: usize },
    Data { receiver: Key, len: usize },
}

pub(crate) struct Link {
    /// Shorter messages may skip the queues. Zero while that could overtake, or cannot work.
    pub(crate) inline_limit: usize,
    /// Carries every active message, so that they stay in order.
    pub(crate) main: Lane,
    /// Only for reading the peer's memory.
    pub(crate) others: Vec<Lane>,
    /// Pulls and acknowledgements, which go first because the peer waits for them.
    pub(crate) replies: Queue,
    /// Sends whose tag or eager payload is still to go.
    pub(crate) sends: Queue,
    /// Rendezvous payloads. They take turns with `sends`, so that neither starves the other.
    pub(crate) streams: Queue,
    pub(crate) streams_turn: bool,
    /// It is in the engine's list of those with more to send.
    pub(crate) in_backlog: bool,
    /// Only a link that was held has one.
    pub(crate) table: Option<Rc<Table>>,
    pub(crate) assembly: Option<Assembly>,
    pub(crate) landing: Option<Landing>,
    pub(crate) reads: ReadState,
    /// Our requests that wait for the peer, and its messages that wait for our answer.
    pub(crate) obligations: usize,
    pub(crate) holding: Holding,
    pub(crate) peer_released: bool,
    /// Why it failed. It then has no transport endpoint and no request, and stays only for its
    /// holder to ask.
    pub(crate) error: Option<Error>,
}

impl Link {
    pub(crate) fn new(interface: usize, endpoint: Endpoint) -> Self {
        Self {
            inline_limit: 0,
            main: Lane::new(interface, endpoint),
            others: Vec::new(),
            replies: Queue::default(),
            sends: Queue::default(),
            streams: Queue::default(),
            streams_turn: false,
            in_backlog: false,
            table: None,
            assembly: None,
            landing: None,
            reads: ReadState::default(),
            obligations: 0,
            holding: Holding::No,
            peer_released: false,
            error: None,
        }
    }

    pub(crate) fn lanes(&mut self) -> impl Iterator<Item = &mut Lane> {
        std::iter::once(&mut self.main).chain(&mut self.others)
    }

    pub(crate) fn lane(&mut self, interface: usize) -> Option<&mut Lane> {
        self.lanes().find(|lane| lane.interface == interface)
    }

    #[inline]
    pub(crate) fn has_nothing_to_send(&self) -> bool {
        self.replies.is_empty() && self.sends.is_empty() && self.streams.is_empty()
    }

    #[inline]
    pub(crate) fn update_inline_limit(&mut self) {
        let open = self.has_nothing_to_send() && !self.main.blocked && self.error.is_none();
        self.inline_limit = self.table.as_ref().filter(|_| open).map_or(0, |t| t.inline_limit);
    }

    #[inline]
    pub(crate) fn is_finished(&mut self) -> bool {
        self.peer_released
            && self.holding != Holding::Yes
            && self.obligations == 0
            && self.has_nothing_to_send()
            && self.lanes().all(|lane| lane.gets.is_empty() && lane.in_flight.is_empty())
    }
}
