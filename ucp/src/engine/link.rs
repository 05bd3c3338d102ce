//! A link: our side of one transport connection to a peer, with all that is queued on it.
//!
//! A peer's connect makes a link as ours does, and replies go back on the link that asked. An
//! endpoint *holds* its main link, which carries all its messages in order and itself holds side
//! links for payloads. A link closes when neither side holds it and its work is done.

use std::collections::VecDeque;
use std::rc::Rc;

use smallvec::SmallVec;
use ucs::slab::Key;
use uct::{Endpoint, Ticket};

use super::{Active, Landing, Queue};
use crate::address::Card;
use crate::counters::Tally;
use crate::message::{Account, Assembly, Credit};
use crate::rma::Order;
use crate::wire::Frame;
use crate::wireup::Lanes;

/// A link's queues. Each keeps its order, and they take turns so that none starves another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Line {
    /// What the peer waits for. It goes before all the others.
    Replies,
    /// Messages whose header or eager payload is still to go.
    Sends,
    /// Payloads that the peer has asked for.
    Streams,
    /// Puts, gets, atomics, fences and flushes.
    Rma,
    /// Reads of announced messages.
    Reads,
    /// Streams for which the peer has no room, so that messages can pass them, and what must not.
    Parked,
}

const LINES: [Line; 6] =
    [Line::Replies, Line::Sends, Line::Streams, Line::Rma, Line::Reads, Line::Parked];

impl Line {
    #[inline(always)]
    const fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// The side that made a connection tells the other when it has finished with it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Release {
    NotOurs,
    Owed,
    Sent,
}

/// What we know of the worker at the other end.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) card: Rc<Card>,
    /// The index of its interface at that end.
    pub(crate) entry: usize,
}

pub(crate) struct Link {
    /// Shorter messages may skip the queues. Zero while that could overtake, or cannot work.
    pub(crate) inline_limit: usize,
    pub(crate) credit: Credit,
    pub(crate) interface: usize,
    pub(crate) endpoint: Endpoint,
    /// While operations on mapped memory may skip the queues: the peer's context.
    pub(crate) direct_owner: Option<u64>,

    queues: [Queue; LINES.len()],
    /// By [`Line::bit`], those that have requests, and those whose first must wait for an event.
    filled: u8,
    stalled: u8,
    last_turn: u8,
    /// Frames that need no request. They follow the replies.
    pub(crate) controls: VecDeque<Frame>,
    /// The transport has refused a message, and has not yet said to try again.
    pub(crate) blocked: bool,
    /// Requests that wait only for their transport operations to complete.
    pub(crate) in_flight: Queue,
    pub(crate) completed: Ticket,
    /// It is in the engine's list of those with more to send.
    pub(crate) in_backlog: bool,
    pub(crate) order: Order,
    pub(crate) tally: Tally,

    pub(crate) assembly: Option<Assembly>,
    pub(crate) landing: Option<Landing>,
    pub(crate) account: Account,
    /// Our requests that wait for the peer, and its messages that wait for our answer.
    pub(crate) questions: usize,
    pub(crate) debts: usize,
    /// The answers to its gets, atomics, flushes, asks and pings that have yet to leave.
    pub(crate) serving: usize,
    /// Rises whenever one of our requests advances.
    pub(crate) advances: u64,

    pub(crate) peer: Option<Peer>,
    /// As much of the peer's address as has come.
    pub(crate) greeting: Vec<u8>,
    /// An endpoint or a link of ours has used it, and so the peer knows who we are.
    pub(crate) greeted: bool,
    /// It is known to be connected.
    pub(crate) proven: bool,
    /// We have sent a ping that the peer has not answered, and it has answered one before.
    pub(crate) pinged: bool,
    pub(crate) answered: bool,
    /// The roll calls since that ping.
    pub(super) missed_calls: u8,
    /// The peer uses it for the payloads of another link.
    pub(crate) is_peers_rail: bool,
    pub(crate) lanes: Option<Box<Lanes>>,
    /// The link that it is a side link of, or the endpoint that is trying it.
    pub(crate) owner: Option<Key>,
    pub(crate) racer: Option<Key>,
    /// The endpoints that send on it, and those whose peers send on it.
    pub(crate) senders: SmallVec<[Key; 2]>,
    pub(crate) inlet_of: SmallVec<[Key; 2]>,
    /// An endpoint that sent on it has ended, and its handles must not find the fast paths open.
    pub(crate) has_lost_sender: bool,
    /// The endpoint for replies, where the user has none of their own.
    pub(crate) reply: Option<Key>,
    /// The closes that wait for its work to be done.
    pub(crate) closers: Queue,
    pub(crate) holders: usize,
    pub(crate) release: Release,
    pub(crate) peer_released: bool,
}

impl Link {
    pub(crate) fn new(interface: usize, endpoint: Endpoint) -> Self {
        Self {
            inline_limit: 0,
            credit: Credit::default(),
            interface,
            endpoint,
            direct_owner: None,
            queues: Default::default(),
            filled: 0,
            stalled: 0,
            last_turn: 0,
            controls: VecDeque::new(),
            blocked: false,
            in_flight: Queue::default(),
            completed: Ticket(0),
            in_backlog: false,
            order: Order::default(),
            tally: Tally::default(),
            assembly: None,
            landing: None,
            account: Account::default(),
            questions: 0,
            debts: 0,
            serving: 0,
            advances: 0,
            peer: None,
            greeting: Vec::new(),
            greeted: false,
            proven: false,
            pinged: false,
            answered: false,
            missed_calls: 0,
            is_peers_rail: false,
            lanes: None,
            owner: None,
            racer: None,
            senders: SmallVec::new(),
            inlet_of: SmallVec::new(),
            has_lost_sender: false,
            reply: None,
            closers: Queue::default(),
            holders: 0,
            release: Release::NotOurs,
            peer_released: false,
        }
    }

    pub(crate) fn peer_worker(&self) -> Option<u128> {
        self.peer.as_ref().map(|peer| peer.card.identity.worker)
    }

    /// Changes a queue. The caller then has the link transmit.
    #[inline]
    pub(crate) fn edit<T>(&mut self, line: Line, change: impl FnOnce(&mut Queue) -> T) -> T {
        let queue = &mut self.queues[line as usize];
        let result = change(queue);
        self.filled = self.filled & !line.bit() | u8::from(!queue.is_empty()) << line as u8;
        result
    }

    #[inline]
    pub(crate) fn push(&mut self, line: Line, request: Active) {
        self.edit(line, |queue| queue.push(request));
    }

    #[inline]
    pub(crate) fn has_queued(&self, line: Line) -> bool {
        self.filled & line.bit() != 0
    }

    #[inline]
    pub(crate) fn stall(&mut self, line: Line) {
        self.stalled |= line.bit();
    }

    /// Something has happened that a queue may have been waiting for.
    #[inline]
    pub(crate) fn unstall(&mut self) {
        self.stalled = 0;
    }

    /// Takes the request whose turn it is, of those that are not replies.
    #[inline]
    pub(super) fn take_turn(&mut self) -> Option<(Line, Active)> {
        let held = if self.order.held { Line::Rma.bit() } else { 0 };
        let ready = self.filled & !(self.stalled | held | Line::Replies.bit());
        let later = ready >> self.last_turn >> 1 << 1 << self.last_turn;
        let line = *LINES.get(if later != 0 { later } else { ready }.trailing_zeros() as usize)?;
        self.last_turn = line as u8;
        Some((line, self.edit(line, Queue::pop)?))
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Active> + use<> {
        self.filled = 0;
        let queued = std::mem::take(&mut self.queues).into_iter().flatten();
        std::mem::take(&mut self.in_flight).chain(queued)
    }

    /// Recomputes what the fast paths look at.
    #[inline]
    pub(crate) fn refresh(&mut self) {
        let lanes = self.lanes.as_deref().filter(|_| !self.has_lost_sender);
        let messages = Line::Replies.bit() | Line::Sends.bit() | Line::Streams.bit();
        let open = self.filled & messages == 0 && self.controls.is_empty() && !self.blocked;
        self.inline_limit = lanes.filter(|_| open).map_or(0, |lanes| lanes.table.inline_limit);
        self.credit.set_open(self.inline_limit > uct::Outbox::MAX_PAYLOAD);
        let in_order = !self.has_queued(Line::Rma) && self.order.is_open();
        self.direct_owner = lanes.filter(|_| in_order).and_then(|lanes| lanes.direct_owner);
    }

    /// Whether none of our requests is on it.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.filled == 0 && self.in_flight.is_empty() && self.questions == 0
    }
}
