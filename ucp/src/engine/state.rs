//! All that an event handler may change while the event borrows its interface.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::SmallVec;
use ucs::slab::{Key, Slab};
use uct::{Device, Endpoint, Interface};

use super::{Active, Endpoints, Line, Link, Task, Violation, Work};
use crate::Context;
use crate::am::Handlers;
use crate::counters::Tally;
use crate::memory::Lookup;
use crate::message::{Arrival, Budget};
use crate::tag::Tags;
use crate::wire::Frame;

/// A request that waits for messages that name it, or for its pieces.
pub(crate) struct Waiting {
    pub(crate) request: Active,
    /// Only this link's peer may name it.
    pub(crate) link: Option<Key>,
    /// The pieces and answers that it still waits for.
    pub(crate) pieces: usize,
    /// The target's worker owes it an answer, of which only so many may be owed.
    pub(crate) is_served: bool,
    /// The parts of its buffer that have come or are coming, and whether as stripes.
    pub(crate) claimed: SmallVec<[Range<usize>; 2]>,
    pub(crate) striped: bool,
}

/// What a front is to tell its user, once it has let go of the engine.
#[derive(Clone, Copy)]
pub(crate) enum Notice {
    /// This arrival is an active message.
    Message(Key),
    EndpointFailed(Key),
    /// A listener has another connection request.
    Petition,
    Wake(Topic),
}

/// What a future can wait for. Wakers are the user's code, so the front keeps them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// The request at this address finishes.
    Finished(usize),
    /// A message passes the probe with this number.
    Probe(u64),
    /// A message finishes in this multi-receive buffer, or it is released.
    Placed(Key),
    /// An active message for this id finds no handler.
    Unhandled(u16),
    /// This endpoint fails or closes.
    Ended(Key),
    /// Any listener has another connection request.
    Petition,
}

pub(crate) struct State {
    pub(crate) links: Slab<Link>,
    pub(crate) tags: Tags,
    pub(crate) work: Work,
    pub(crate) notices: VecDeque<Notice>,
    pub(crate) arrivals: Slab<Arrival>,
    pub(crate) budget: Budget,
    pub(crate) handlers: Handlers,
    /// Its keys go on the wire. A late or forged one misses.
    pub(crate) waiting: Slab<Waiting>,
    pub(crate) endpoints: Endpoints,
    pub(crate) lookup: Lookup,
    pub(crate) ended_links: Tally,
    /// The link of each transport endpoint, by interface and by the endpoint's index.
    routes: Vec<Vec<Option<Key>>>,
    pub(super) devices: Vec<Device>,
    pub(crate) context: Context,
}

impl State {
    pub(super) fn new(context: &Context, interfaces: &[Interface], work: Work) -> Self {
        Self {
            links: Slab::default(),
            tags: Tags::default(),
            work,
            notices: VecDeque::new(),
            arrivals: Slab::default(),
            budget: Budget::new(context.config()),
            handlers: Handlers::default(),
            waiting: Slab::default(),
            endpoints: Endpoints::default(),
            lookup: Lookup::default(),
            ended_links: Tally::default(),
            routes: vec![Vec::new(); interfaces.len()],
            devices: interfaces.iter().map(|interface| interface.device().clone()).collect(),
            context: context.clone(),
        }
    }

    /// Whether a front has something to tell its user.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        !self.notices.is_empty() || !self.handlers.glances.is_empty()
    }

    /// How many links, waiting requests, arrivals and endpoints of the user's it holds.
    #[cfg(feature = "internals")]
    pub(crate) fn inventory(&self) -> [usize; 4] {
        let made = self.endpoints.iter().filter(|(_, e)| !matches!(e.way, super::Way::Unused));
        [self.links.len(), self.waiting.len(), self.arrivals.len(), made.count()]
    }

    #[inline]
    pub(crate) fn link_of(&self, interface: usize, endpoint: Endpoint) -> Option<Key> {
        *self.routes.get(interface)?.get(endpoint.0.index())?
    }

    /// The link of an endpoint, made now if the endpoint is new.
    #[inline]
    pub(crate) fn link_for(&mut self, interface: usize, endpoint: Endpoint) -> Key {
        self.link_of(interface, endpoint).unwrap_or_else(|| self.add_link(interface, endpoint))
    }

    #[cold]
    fn add_link(&mut self, interface: usize, endpoint: Endpoint) -> Key {
        let key = self.links.insert(Link::new(interface, endpoint));
        let (routes, index) = (&mut self.routes[interface], endpoint.0.index());
        if routes.len() <= index {
            routes.resize(index + 1, None);
        }
        routes[index] = Some(key);
        key
    }

    pub(super) fn remove_link(&mut self, key: Key) -> Option<Link> {
        let link = self.links.remove(key)?;
        self.keep_counts(&link);
        self.routes[link.interface][link.endpoint.0.index()] = None;
        Some(link)
    }

    /// Queues `request` on a link, or fails it if that has ended.
    pub(crate) fn queue(&mut self, key: Key, line: Line, request: Active) {
        match self.links.get_mut(key) {
            Some(link) => {
                link.push(line, request);
                self.work.schedule(Task::Transmit(key));
            }
            None => self.work.fail(request, ucs::Status::NotConnected),
        }
    }

    /// Queues a frame that needs no request.
    pub(crate) fn say(&mut self, key: Key, frame: Frame) {
        if let Some(link) = self.links.get_mut(key) {
            link.controls.push_back(frame);
            self.work.schedule(Task::Transmit(key));
        }
    }

    /// Has `request` wait, under the name that `waiting.next_key()` gave.
    pub(crate) fn wait(
        &mut self,
        link: Option<Key>,
        request: Active,
        pieces: usize,
    ) -> &mut Waiting {
        if let Some(link) = link.and_then(|key| self.links.get_mut(key)) {
            link.questions += 1;
        }
        let claimed = SmallVec::new();
        let waiting = Waiting { request, link, pieces, is_served: false, claimed, striped: false };
        let name = self.waiting.insert(waiting);
        self.waiting.get_mut(name).expect("it was just inserted")
    }

    /// The request that the peer of `link` calls `name`.
    #[inline]
    pub(crate) fn named(&mut self, link: Key, name: u64) -> Result<(Key, &mut Waiting), Violation> {
        let found = Key::from_bits(name).and_then(|key| Some((key, self.waiting.get_mut(key)?)));
        let found = found.filter(|(_, waiting)| waiting.link == Some(link));
        found.ok_or(Violation("names a request that does not exist"))
    }

    #[inline]
    pub(crate) fn stop_waiting(&mut self, name: Key) -> Option<Active> {
        let Waiting { link, request, is_served, .. } = self.waiting.remove(name)?;
        if let Some(key) = link
            && let Some(link) = self.links.get_mut(key)
        {
            (link.questions, link.advances) = (link.questions - 1, link.advances + 1);
            if is_served {
                link.order.asked -= 1;
                link.unstall();
            }
            self.work.schedule(Task::Transmit(key));
        }
        Some(request)
    }

    /// Finishes the waiting request called `name`.
    pub(crate) fn finish_waiting(&mut self, name: Key) {
        if let Some(request) = self.stop_waiting(name) {
            self.work.finish(request);
        }
    }
}
