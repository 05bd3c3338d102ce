//! The core of a worker, under whichever front: its state, and the progress loop.
//!
//! The engine calls no code of the user's but its logger. Callbacks are queued, for the front to
//! call once it has let go of the engine.

mod datatype;
mod lifecycle;
mod link;
mod receive;
mod request;
mod transmit;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

pub(crate) use datatype::{Datatype, Segments};
pub(crate) use link::{Landing, Lane, Link};
pub(crate) use receive::{FollowUp, Violation};
pub(crate) use request::{Active, Callback, Finished, Grant, Operation, Queue, Request, Step};
pub(crate) use transmit::{Outlet, Sent};
use ucs::config::Value;
use ucs::slab::{Key, Slab};
use ucs::time::Pacer;
use ucs::{Result, Status, error};
use uct::{Endpoint, Interface, InterfaceParams, MemoryDomain};

use crate::Context;
use crate::memory::KeyCache;
use crate::protocol::{Table, zcopy_threshold};
use crate::tag::Tags;
use crate::wireup::{Configuration, carries_messages};

/// What we keep beside each interface.
pub(crate) struct Port {
    pub(crate) domain: Arc<dyn MemoryDomain>,
    pub(crate) address: Vec<u8>,
    pub(crate) zcopy_from: usize,
}

/// A request that waits for a message that names it.
pub(crate) struct Waiting {
    /// Only this link's peer may name it.
    pub(crate) link: Key,
    pub(crate) request: Active,
}

/// All that an event handler may change while the event borrows its interface.
#[derive(Default)]
pub(crate) struct State {
    pub(crate) links: Slab<Link>,
    pub(crate) tags: Tags,
    /// Its keys go on the wire. A late or forged one misses.
    pub(crate) waiting: Slab<Waiting>,
    pub(crate) finished: Finished,
    /// The link of each transport endpoint, by interface and by the endpoint's index.
    routes: Vec<Vec<Option<Key>>>,
}

impl State {
    #[inline]
    fn link_of(&self, interface: usize, endpoint: Endpoint) -> Option<Key> {
        *self.routes[interface].get(endpoint.0.index())?
    }

    fn route(&mut self, interface: usize, endpoint: Endpoint, link: Option<Key>) {
        let (routes, index) = (&mut self.routes[interface], endpoint.0.index());
        if routes.len() <= index {
            routes.resize(index + 1, None);
        }
        routes[index] = link;
    }

    /// The link of an endpoint, made now if the endpoint is new.
    fn link_for(&mut self, interface: usize, endpoint: Endpoint) -> Key {
        self.link_of(interface, endpoint).unwrap_or_else(|| {
            let key = self.links.insert(Link::new(interface, endpoint));
            self.route(interface, endpoint, Some(key));
            key
        })
    }

    /// Gives a link another lane, unless the transport has handed us one that a link is using.
    pub(crate) fn add_lane(&mut self, key: Key, lane: Lane) -> Result<()> {
        if self.link_of(lane.interface, lane.endpoint).is_some() {
            return Err(error!(AlreadyExists, "the peer is using that connection for messages"));
        }
        self.route(lane.interface, lane.endpoint, Some(key));
        self.links.get_mut(key).ok_or(Status::NotConnected)?.others.push(lane);
        Ok(())
    }

    /// The request that the peer of `link` calls `name`.
    #[inline]
    pub(crate) fn named(&mut self, link: Key, name: u64) -> Result<(Key, &mut Active), Violation> {
        let found = Key::from_bits(name).and_then(|key| Some((key, self.waiting.get_mut(key)?)));
        match found {
            Some((key, waiting)) if waiting.link == link => Ok((key, &mut waiting.request)),
            _ => Err(Violation("names a request that does not exist")),
        }
    }

    #[inline]
    pub(crate) fn stop_waiting(&mut self, key: Key) -> Option<Active> {
        let Waiting { link, request } = self.waiting.remove(key)?;
        if let Some(link) = self.links.get_mut(link) {
            link.obligations -= 1;
        }
        Some(request)
    }
}

pub(crate) struct Engine {
    pub(crate) state: State,
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) ports: Vec<Port>,
    pacer: Pacer,
    /// Links that stopped sending only to give others a turn.
    backlog: Vec<Key>,
    pub(crate) tables: Vec<(Configuration, Rc<Table>)>,
    pub(crate) allocations: KeyCache,
    /// Room to build a key and an offer in.
    pub(crate) scratch: [Vec<u8>; 2],
    pub(crate) context: Context,
}

impl Engine {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let (resources, params) = (context.resources(), InterfaceParams::default());
        let interfaces = resources.iter().map(|r| r.open(&params)).collect::<Result<Vec<_>>>()?;
        if !interfaces.iter().any(carries_messages) {
            let transports = context.config().uct.transports.to_text();
            return Err(error!(
                NoDevice,
                "UCX_TLS={transports} leaves no transport that carries messages"
            ));
        }
        let ports = resources.iter().zip(&interfaces).map(|(resource, interface)| Port {
            domain: resource.domain.clone(),
            address: interface.address(),
            zcopy_from: zcopy_threshold(interface.capabilities(), context.config()),
        });
        Ok(Self {
            state: State { routes: vec![Vec::new(); interfaces.len()], ..State::default() },
            ports: ports.collect(),
            interfaces,
            pacer: Pacer::default(),
            backlog: Vec::new(),
            tables: Vec::new(),
            allocations: KeyCache::default(),
            scratch: Default::default(),
            context: context.clone(),
        })
    }

    /// Polls each interface for one round. Returns how much there was to do.
    #[inline]
    pub(crate) fn progress(&mut self) -> usize {
        if let Some(now) = self.pacer.tick() {
            self.service(now);
        }
        let mut count = 0;
        if !self.backlog.is_empty() {
            count += self.resume_backlog();
        }
        let mut unfinished = 0u64;
        for (index, interface) in self.interfaces.iter_mut().enumerate() {
            let needs_polling = interface.skim(|_, id, data| {
                let taken = self.state.take_eager(id, data);
                count += usize::from(taken);
                taken
            });
            if needs_polling {
                unfinished |= 1 << (index % 64);
            }
        }
        if unfinished != 0 {
            count += self.poll(unfinished);
        }
        self.pacer.note_work(count);
        count
    }

    /// Polls the interfaces whose index, modulo 64, is a bit of `chosen`.
    #[inline(never)]
    fn poll(&mut self, chosen: u64) -> usize {
        let mut count = 0;
        for index in (0..self.interfaces.len()).filter(|index| chosen >> (index % 64) & 1 != 0) {
            while let Some(event) = self.interfaces[index].poll() {
                count += 1;
                if let Some((link, follow_up)) = self.state.handle(index, event) {
                    self.follow_up(link, follow_up);
                }
            }
        }
        count
    }

    #[inline(never)]
    fn service(&mut self, now: Instant) {
        self.interfaces.iter_mut().for_each(|interface| interface.service(now));
    }
}
