//! Rendezvous by reading the sender's memory: one copy, and nothing needed of the sender.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use ucs::slab::Key;
use ucs::{Result, Status, log};
use uct::{Access, IoVec, Region, RemoteKey};

use crate::engine::{Active, Engine, Grant, Lane, Link, Port, Step};
use crate::memory::KeyCache;
use crate::protocol::Protocol;
use crate::wire::Offer;
use crate::wireup::can_read;
use crate::{Context, RndvScheme};

/// The most lasting keys that a link keeps unpacked. Each may be a mapping. One more empties the
/// cache, which is also how the keys of freed allocations go.
const MAX_KEPT_KEYS: usize = 256;
/// The most bytes read in one operation, which for a copy by the processor delays all else.
const MAX_READ: usize = 16 << 20;

/// What a sender needs to make an offer.
pub(crate) struct Offers<'a> {
    /// The interface that the offer goes by.
    pub(crate) main: usize,
    pub(crate) ports: &'a [Port],
    pub(crate) context: &'a Context,
    pub(crate) allocations: &'a mut KeyCache,
    pub(crate) scratch: &'a mut [Vec<u8>; 2],
}

impl<'a> Offers<'a> {
    /// The packed offer of `memory`, and the registration to keep until it has been read.
    pub(super) fn make(
        self,
        protocol: Protocol,
        memory: IoVec,
    ) -> Option<(&'a [u8], Option<Region>)> {
        let [key, packed] = self.scratch;
        let address = memory.base.expose_provenance() as u64;
        let mut offer = Offer { address, lasting: false, key: &[], transport: &[], interface: &[] };
        let mut kept = None;
        match protocol {
            Protocol::Eager | Protocol::Stream => return None,
            Protocol::GetMapped => {
                offer.key = self.allocations.find(self.context.allocator(), memory)?;
                offer.lasting = true;
            }
            Protocol::GetRegistered(interface) => {
                let port = &self.ports[interface];
                // SAFETY: the request keeps the region, and drops it before it hands back the
                // buffer, which until then is only read.
                #[allow(unsafe_code)]
                let region = unsafe { port.domain.register(memory, Access::READ.into()) };
                let region =
                    region.inspect_err(|why| log!(Diag, "streaming instead: {why}")).ok()?;
                key.clear();
                kept.insert(region).pack_key_into(key);
                offer.key = key;
                if interface != self.main {
                    offer.transport =
                        self.context.resources()[interface].device.transport.as_bytes();
                    offer.interface = &port.address;
                }
            }
        }
        packed.clear();
        offer.append_to(packed);
        Some((packed, kept))
    }
}

/// What a link's receiver remembers from one offer to the next.
#[derive(Default)]
pub(crate) struct ReadState {
    keys: FxHashMap<Box<[u8]>, Rc<RemoteKey>>,
    /// Interfaces through which reading has failed, and is not tried again.
    refused: Vec<usize>,
}

impl ReadState {
    #[cold]
    fn refuse(&mut self, interface: usize, device: &uct::Device, why: impl std::fmt::Display) {
        log!(Diag, "cannot read a peer's memory through {device}, so it will stream: {why}");
        self.refused.push(interface);
    }
}

impl Engine {
    /// The interface to read through and the key to read with, unless the offer is of no use.
    pub(super) fn accept_offer(
        &mut self,
        key: Key,
        offer: Offer<'_>,
    ) -> Option<(usize, Rc<RemoteKey>)> {
        if self.context.config().rndv_scheme == RndvScheme::Stream {
            return None;
        }
        let link = self.state.links.get(key)?;
        let interface = if offer.transport.is_empty() {
            link.main.interface
        } else {
            self.interfaces
                .iter()
                .position(|i| i.device().transport.as_bytes() == offer.transport)?
        };
        if !can_read(&self.interfaces[link.main.interface], &self.interfaces[interface])
            || link.reads.refused.contains(&interface)
        {
            return None;
        }
        match self.open_for_reading(key, interface, offer) {
            Ok(key) => Some((interface, key)),
            Err(why) => {
                let reads = &mut self.state.links.get_mut(key)?.reads;
                reads.refuse(interface, self.interfaces[interface].device(), why);
                None
            }
        }
    }

    /// Makes sure that the link has a lane on `interface`, and unpacks the offer's key.
    fn open_for_reading(
        &mut self,
        key: Key,
        interface: usize,
        offer: Offer<'_>,
    ) -> Result<Rc<RemoteKey>> {
        if self.state.links.get_mut(key).is_some_and(|link| link.lane(interface).is_none()) {
            let endpoint = self.interfaces[interface].connect(offer.interface)?;
            self.state.add_lane(key, Lane::new(interface, endpoint))?;
        }
        let keys = &mut self.state.links.get_mut(key).ok_or(Status::NotConnected)?.reads.keys;
        if offer.lasting
            && let Some(known) = keys.get(offer.key)
        {
            return Ok(known.clone());
        }
        let unpacked = Rc::new(self.ports[interface].domain.unpack_key(offer.key)?);
        if offer.lasting {
            if keys.len() == MAX_KEPT_KEYS {
                keys.clear();
            }
            keys.insert(offer.key.into(), unpacked.clone());
        }
        Ok(unpacked)
    }

    /// Starts the reads that the link's lanes have queued, as far as `budget` goes.
    #[inline]
    pub(crate) fn issue_gets(&mut self, key: Key, budget: &mut usize) {
        let next = |link: &mut Link| {
            let mut open = link.lanes().filter(|lane| !lane.blocked);
            open.find_map(|lane| Some((lane.interface, lane.gets.pop()?)))
        };
        while *budget > 0
            && let Some((interface, receive)) = self.state.links.get_mut(key).and_then(next)
        {
            *budget = budget.saturating_sub(self.issue_get(key, interface, receive));
        }
    }

    /// Starts one read, and returns its length.
    fn issue_get(&mut self, key: Key, index: usize, mut receive: Active) -> usize {
        let (interface, operation) = (&mut self.interfaces[index], &mut *receive);
        let link = self.state.links.get_mut(key).expect("the caller found the link");
        let lane = link.lane(index).expect("the caller found the lane");
        let (Step::Get { address }, Some(Grant::Taken(remote_key))) =
            (operation.step, &operation.grant)
        else {
            unreachable!("only reads are queued as such")
        };
        let max = interface.capabilities().get.zcopy.max.clamp(1, MAX_READ);
        let (offset, len) = (operation.offset, (operation.wanted() - operation.offset).min(max));
        let destination = operation.data.segments(offset, len, 1);
        let address = address.wrapping_add(offset as u64);
        // SAFETY: the request leaves this lane only when its ticket has completed, or when the
        // lane has closed.
        #[allow(unsafe_code)]
        match unsafe { interface.get_zcopy(lane.endpoint, &destination, remote_key, address) } {
            Ok(started) => {
                operation.track(started);
                operation.offset += len;
            }
            Err(status) if lane.refused(status).is_ok() => {
                lane.gets.push_front(receive);
                return 0;
            }
            Err(status) => {
                // Marks the read as failed, and lets those before it drain like any others.
                operation.offset = usize::MAX;
                link.reads.refuse(index, interface.device(), status);
            }
        }
        let lane = link.lane(index).expect("the lane is still there");
        if receive.offset < receive.wanted() {
            lane.gets.push_front(receive);
        } else if receive.ticket > lane.completed {
            lane.in_flight.push(receive);
        } else {
            self.finish_get(key, receive);
        }
        len
    }

    /// Queues the next step of a receive that has no read in flight and none to start.
    pub(crate) fn finish_get(&mut self, key: Key, receive: Active) {
        let Some(link) = self.state.links.get_mut(key) else {
            return self.state.finished.add(receive, Err(Status::NotConnected.into()));
        };
        // A sender that has closed has taken its buffer back, so what we read may be anything.
        // The pull then fails with the link.
        let in_time = self.interfaces[link.main.interface].check(link.main.endpoint).is_ok();
        if in_time && receive.offset == receive.wanted() {
            self.state.acknowledge(key, receive);
        } else {
            link.fall_back_to_stream(receive);
        }
    }
}
