//! Endpoints: the user's handles to peers, and where their requests enter the engine.
//!
//! Our n-th endpoint to a worker is paired with its n-th to us. They share a stream, and each is
//! where replies to the other's active messages go. A client and its server share a random number.

use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};

use ucs::slab::{Key, Slab};
use ucs::{Error, Status, error, log};
use uct::Ticket;

use super::{Active, Engine, Line, Notice, Queue, State, Step, Task};
use crate::counters::Tally;
use crate::stream::Inbox;
use crate::wireup::{Handshake, Race};

/// The most pairs that are remembered after the peer has closed its half and before we have ours.
const MAX_FORSAKEN: usize = 1024;

/// Set in the number of a pair that a listener made. When one of them closes, the other fails.
pub(crate) const TIED: u64 = 1 << 63;

/// What the other half of a pair calls it. A client's number is even and its server's odd, since
/// they may be on one worker.
#[inline]
pub(crate) fn other_half(pair: u64) -> u64 {
    pair ^ u64::from(pair & TIED != 0)
}

/// How an endpoint's requests reach its peer.
pub(crate) enum Way {
    /// Only the peer has made its half of the pair.
    Unused,
    /// It waits for the other end of a listener's socket.
    Socket(Box<Handshake>),
    /// It is trying the paths to its peer.
    Racing(Box<Race>),
    Linked(Key),
    Ended(Error),
}

pub(crate) struct EndpointState {
    pub(crate) way: Way,
    /// The peer's worker, once that is known, and the number of the pair.
    pub(crate) peer: Option<u128>,
    pub(crate) pair: u64,
    /// Requests that were started before it was linked.
    pub(crate) early: Queue,
    /// How many requests have been started on it, and how many of those have been flushed.
    pub(crate) submitted: u64,
    pub(crate) flushed: u64,
    /// It is in the list of those that a worker's flush looks at.
    listed: bool,
    pub(crate) inbox: Inbox,
    /// The link on which the peer's half sends.
    pub(crate) inlet: Option<Key>,
    pub(crate) handles: usize,
    /// The counts of its link, as they were when it lost that.
    pub(crate) last_tally: Tally,
    /// It only borrows the link that a message came on.
    pub(crate) is_reply: bool,
    /// The user has begun to close it.
    pub(crate) closing: bool,
    /// A future waits for it to end.
    pub(crate) is_watched: bool,
}

impl EndpointState {
    pub(crate) fn new(peer: Option<u128>, pair: u64) -> Self {
        Self {
            way: Way::Unused,
            peer,
            pair,
            early: Queue::default(),
            submitted: 0,
            flushed: 0,
            listed: false,
            inbox: Inbox::default(),
            inlet: None,
            handles: 0,
            last_tally: Tally::default(),
            is_reply: false,
            closing: false,
            is_watched: false,
        }
    }

    #[inline]
    pub(crate) fn link(&self) -> Option<Key> {
        if let Way::Linked(link) = self.way { Some(link) } else { None }
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        if let Way::Ended(error) = &self.way { Some(error) } else { None }
    }

    pub(crate) fn is_connecting(&self) -> bool {
        matches!(self.way, Way::Socket(_) | Way::Racing(_))
    }

    #[inline]
    pub(crate) fn needs_flush(&self) -> bool {
        self.submitted > self.flushed || self.is_connecting()
    }
}

#[derive(Default)]
pub(crate) struct Endpoints {
    all: Slab<EndpointState>,
    pub(crate) pairs: HashMap<(u128, u64), Key>,
    /// How many endpoints we have made to each worker.
    pub(crate) made: HashMap<u128, u64>,
    /// Those that may have something to flush.
    pub(crate) busy: Vec<Key>,
    /// Unused halves whose peer has closed its own, oldest first.
    forsaken: VecDeque<Key>,
}

impl Deref for Endpoints {
    type Target = Slab<EndpointState>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl DerefMut for Endpoints {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.all
    }
}

impl Endpoints {
    /// Our half of a pair, made now if there is none.
    pub(crate) fn paired(&mut self, peer: u128, pair: u64) -> Key {
        let make = || self.all.insert(EndpointState::new(Some(peer), pair));
        *self.pairs.entry((peer, pair)).or_insert_with(make)
    }

    #[inline]
    pub(crate) fn list_as_busy(&mut self, key: Key) {
        if let Some(endpoint) = self.all.get_mut(key)
            && !std::mem::replace(&mut endpoint.listed, true)
        {
            // Endpoints that are gone would otherwise pile up in a worker that never flushes.
            if self.busy.len() > 2 * self.all.len() {
                self.sift_busy();
            }
            self.busy.push(key);
        }
    }

    /// Leaves in `busy` only those that have something to flush.
    pub(crate) fn sift_busy(&mut self) {
        self.busy.retain(|&key| {
            self.all.get_mut(key).is_some_and(|endpoint| {
                endpoint.listed = endpoint.needs_flush();
                endpoint.listed
            })
        });
    }
}

impl State {
    /// Forgets an endpoint if nothing can refer to it any more.
    pub(crate) fn tidy_endpoint(&mut self, key: Key) {
        self.tidy(key, false);
    }

    fn tidy(&mut self, key: Key, is_overdue: bool) {
        let Some(endpoint) = self.endpoints.get(key) else { return };
        let is_idle = match endpoint.way {
            Way::Unused if endpoint.inbox.has_ended() && !is_overdue => {
                // The user may yet make this half, and is then to find its stream at an end.
                self.endpoints.forsaken.push_back(key);
                let is_full = self.endpoints.forsaken.len() > MAX_FORSAKEN;
                if let Some(oldest) = is_full.then(|| self.endpoints.forsaken.pop_front()).flatten()
                {
                    self.tidy(oldest, true);
                }
                return;
            }
            Way::Unused if is_overdue && !endpoint.inbox.is_empty() => {
                let (len, most) = (endpoint.inbox.len(), MAX_FORSAKEN);
                log!(Warn, "dropped {len} unread bytes of a stream: {most} more have ended since");
                true
            }
            Way::Unused => endpoint.inbox.is_empty(),
            Way::Ended(_) => true,
            _ => false,
        };
        if is_idle && endpoint.handles == 0 && endpoint.inlet.is_none() {
            self.discard_stream(key);
            if let Some(EndpointState { peer: Some(peer), pair, is_reply: false, .. }) =
                self.endpoints.remove(key)
            {
                self.endpoints.pairs.remove(&(peer, pair));
            }
        }
    }

    /// The endpoint for a reply to a message of `pair` that came on `link`. It is a new handle.
    pub(crate) fn reply_endpoint(&mut self, link_key: Key, pair: u64) -> Key {
        let peer = self.links.get(link_key).and_then(|link| link.peer_worker());
        let own = peer.and_then(|peer| self.endpoints.pairs.get(&(peer, pair))).copied();
        let is_open =
            |key: &Key| self.endpoints.get(*key).is_some_and(|e| e.handles > 0 && !e.closing);
        let known = own.filter(is_open).or_else(|| self.links.get(link_key)?.reply);
        let key = known.unwrap_or_else(|| {
            let mut endpoint = EndpointState::new(peer, pair);
            endpoint.is_reply = true;
            endpoint.way = match self.links.get_mut(link_key).filter(|_| peer.is_some()) {
                Some(link) => {
                    link.senders.push(*link.reply.insert(self.endpoints.next_key()));
                    Way::Linked(link_key)
                }
                None => Way::Ended(error!(ConnectionReset, "the sender's connection has ended")),
            };
            self.endpoints.insert(endpoint)
        });
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            endpoint.handles += 1;
        }
        key
    }

    /// Tells the user that an endpoint has failed, unless they are closing it.
    pub(crate) fn report_failure(&mut self, key: Key) {
        if self.endpoints.get(key).is_some_and(|e| e.handles > 0 && !e.closing) {
            self.notices.push_back(Notice::EndpointFailed(key));
        }
    }
}

impl Engine {
    /// The main link of an endpoint, which never changes, for a front to remember.
    #[inline]
    pub(crate) fn link_of_endpoint(&self, endpoint: Key) -> Option<Key> {
        self.state.endpoints.get(endpoint)?.link()
    }

    /// Starts a request of the user's, whose step says what it is.
    #[inline]
    pub(crate) fn submit(&mut self, key: Key, mut request: Active) {
        if let Some(endpoint) = self.state.endpoints.get_mut(key).filter(|e| e.error().is_none()) {
            endpoint.submitted += 1;
            self.state.endpoints.list_as_busy(key);
        }
        request.endpoint = Some(key);
        self.route(key, request);
    }

    /// Queues a request where the endpoint's way leads.
    pub(crate) fn route(&mut self, key: Key, mut request: Active) {
        let Some(endpoint) = self.state.endpoints.get_mut(key) else {
            return self.state.work.fail(request, Status::NotConnected);
        };
        let link_key = match &endpoint.way {
            Way::Linked(link) => *link,
            Way::Ended(error) => return self.state.work.fail(request, error.clone()),
            _ => return endpoint.early.push(request),
        };
        let line = match request.step {
            Step::Send(_) | Step::SendBytes { .. } => {
                request.remote = other_half(endpoint.pair);
                Line::Sends
            }
            Step::Close => return self.close_when_done(key, link_key, request),
            _ => Line::Rma,
        };
        let Some(link) = self.plan_lanes(link_key) else {
            return self.state.work.fail(request, Status::NotConnected);
        };
        if matches!(request.step, Step::Fence) {
            return self.queue_fence(link_key, request);
        }
        link.push(line, request);
        self.transmit(link_key);
    }

    /// Has `request` finish when `ticket` completes, which a short send on `key` returned.
    #[inline]
    pub(crate) fn await_ticket(&mut self, key: Key, ticket: Ticket, mut request: Active) {
        let state = &mut self.state;
        let endpoint = state.endpoints.get_mut(key);
        let Some((link, endpoint)) =
            endpoint.and_then(|e| Some((state.links.get_mut(e.link()?)?, e)))
        else {
            return state.work.fail(request, Status::NotConnected);
        };
        request.endpoint = Some(key);
        (request.ticket, endpoint.submitted) = (ticket, endpoint.submitted + 1);
        link.in_flight.push(request);
        state.endpoints.list_as_busy(key);
    }

    /// Gives an endpoint the link that it holds from now on, and starts its early requests.
    pub(crate) fn link_endpoint(&mut self, key: Key, link_key: Key) {
        let state = &mut self.state;
        let (Some(endpoint), Some(link)) =
            (state.endpoints.get_mut(key), state.links.get_mut(link_key))
        else {
            return;
        };
        let old_way = std::mem::replace(&mut endpoint.way, Way::Linked(link_key));
        let (early, pair) = (std::mem::take(&mut endpoint.early), endpoint.pair);
        (link.holders, link.proven, link.greeted) = (link.holders + 1, true, true);
        link.senders.push(key);
        self.open_pair(link_key, other_half(pair));
        if pair & TIED != 0 {
            // A server watches its client by their socket, and then by the link that says this.
            self.transmit(link_key);
            self.push_out(link_key);
        }
        self.leave_way(old_way, None);
        self.plan_lanes(link_key);
        self.open_rails(link_key);
        self.state.work.schedule(Task::Transmit(link_key));
        early.for_each(|request| self.route(key, request));
    }
}
