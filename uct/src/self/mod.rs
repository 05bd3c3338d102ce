//! The `self` transport: an interface's connections to itself.
//!
//! Messages are queued until the next poll, so that a handler that sends never recurses.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::cost::Cost;
use ucs::envelope::Format;
use ucs::slab::{Key, Slab};
use ucs::sys::PerProcess;
use ucs::{Result, Status, error};

use crate::interface::{AnyTransport, direct_access};
use crate::memory::{Extent, Span, Target, WindowTable};
use crate::{
    Access, Allocation, Atomic, Capabilities, Component, Device, DomainAttributes, Endpoint, Event,
    Interface, InterfaceParams, IoVec, MemoryDomain, Mode, Region, RegisterParams, RemoteKey,
    Route, Scope, Started, Transport,
};

const NAME: &str = "self";
pub(crate) const ADDRESS: Format = Format { name: "self address", magic: *b"UAl", version: 1 };
pub(crate) const KEY: Format = Format { name: "self key", magic: *b"UKl", version: 1 };

const MAX_MESSAGE: usize = (32 << 10) + 64;
/// The most bytes, and the most messages, that wait for one round of polling.
const QUEUE_BYTES: usize = 256 << 10;
const QUEUE_MESSAGES: usize = 4096;

/// One table for the process, so that any of its domains unpacks the keys of any other.
fn windows() -> &'static Arc<WindowTable> {
    static TABLE: PerProcess<Arc<WindowTable>> = PerProcess::new();
    TABLE.cell().get_or_init(|| WindowTable::new(KEY))
}

pub(crate) struct SelfComponent;

impl Component for SelfComponent {
    fn transports(&self) -> &[&'static str] {
        &[NAME]
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        Ok(vec![Arc::new(Self)])
    }
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
unsafe impl MemoryDomain for SelfComponent {
    fn query(&self) -> DomainAttributes {
        DomainAttributes {
            name: NAME.into(),
            allocates: true,
            registers: true,
            mappable: false,
            registration_ns: 600.0,
            ..DomainAttributes::default()
        }
    }

    fn devices(&self) -> Vec<Device> {
        vec![Device::new(NAME, "memory", Scope::Process)]
    }

    fn open_interface(&self, device: &Device, _: &InterfaceParams) -> Result<Interface> {
        // Costs: `uct_perftest -l -x self -t am_bw`.
        let messages = Mode { max: MAX_MESSAGE, cost: Cost::with_bandwidth(15.0, 7.5) };
        let capabilities = Capabilities::of_direct_access(messages, 20.0);
        let transport = Loopback { id: ucs::sys::random(), ..Loopback::default() };
        Ok(Interface::of(device, capabilities, AnyTransport::Loopback(transport)))
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        windows().allocate(len, access)
    }

    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        // SAFETY: the caller makes the same promise.
        Ok(unsafe { windows().register(memory, params.access) })
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        let extent: Extent = KEY.unpack(packed)?;
        match windows().find(extent.secret).filter(|window| window.extent == extent) {
            Some(window) => Ok(RemoteKey { extent, target: Target::Window(window) }),
            None => Err(error!(InvalidAddress, "the key names no live region of this process")),
        }
    }
}

enum Item {
    Message { id: u8, start: usize, len: usize },
    Accepted,
    Writable,
    Closed,
}

#[derive(Default)]
struct Batch {
    items: VecDeque<(Key, Item)>,
    bytes: Vec<u8>,
    used: usize,
}

struct End {
    other: Key,
    blocked: bool,
}

#[derive(Default)]
pub(crate) struct Loopback {
    id: u128,
    ends: Slab<End>,
    /// What the next round delivers. Sends go here.
    filling: Batch,
    /// What this round delivers.
    draining: Batch,
    in_round: bool,
}

impl Loopback {
    #[inline]
    fn with_memory(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        access: impl FnOnce(Span<'_>) -> Result<(), Status>,
    ) -> Result<Started, Status> {
        self.check(endpoint)?;
        let Target::Window(window) = &key.target else { return Err(Status::InvalidAddress) };
        // The key's rights are the window's, and the interface has checked them.
        window.with(Access::empty(), access).map(|()| Started::Done)
    }

    #[inline(always)]
    pub(crate) fn has_events(&self) -> bool {
        self.in_round || !self.filling.items.is_empty()
    }

    fn next_event(&mut self) -> Option<Event<'_>> {
        if !std::mem::replace(&mut self.in_round, true) {
            std::mem::swap(&mut self.filling, &mut self.draining);
            self.filling.used = 0;
        }
        while let Some((key, item)) = self.draining.items.pop_front() {
            let (endpoint, Some(end)) = (Endpoint(key), self.ends.get_mut(key)) else { continue };
            return Some(match item {
                Item::Message { id, start, len } => {
                    Event::Message { endpoint, id, data: &self.draining.bytes[start..start + len] }
                }
                Item::Accepted => Event::Accepted { endpoint },
                Item::Writable => {
                    end.blocked = false;
                    Event::Writable { endpoint }
                }
                Item::Closed => {
                    self.ends.remove(key);
                    Event::Closed { endpoint, error: Status::ConnectionReset.into() }
                }
            });
        }
        self.in_round = false;
        None
    }
}

// SAFETY: every operation completes before it returns, and keeps no pointer.
unsafe impl Transport for Loopback {
    fn address(&self) -> Vec<u8> {
        ADDRESS.pack(&self.id)
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        if ADDRESS.unpack::<u128>(address)? == self.id {
            Ok(Route::Direct)
        } else {
            Err(error!(Unreachable, "it reaches only its own interface"))
        }
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        self.reach(address)?;
        let near = self.ends.insert(End { other: self.ends.next_key(), blocked: false });
        let far = self.ends.insert(End { other: near, blocked: false });
        if let Some(end) = self.ends.get_mut(near) {
            end.other = far;
        }
        self.filling.items.push_back((far, Item::Accepted));
        Ok(Endpoint(near))
    }

    fn close(&mut self, endpoint: Endpoint) {
        if let Some(end) = self.ends.remove(endpoint.0) {
            self.filling.items.push_back((end.other, Item::Closed));
        }
    }

    #[inline]
    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        let other = self.ends.get(endpoint.0).and_then(|end| self.ends.get(end.other));
        other.map(drop).ok_or(Status::NotConnected)
    }

    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        self.check(endpoint)?;
        let end = self.ends.get_mut(endpoint.0).ok_or(Status::NotConnected)?;
        let batch = &mut self.filling;
        let start = batch.used;
        if start + len > QUEUE_BYTES || batch.items.len() >= QUEUE_MESSAGES {
            if !std::mem::replace(&mut end.blocked, true) {
                batch.items.push_back((endpoint.0, Item::Writable));
            }
            return Err(Status::NoResource);
        }
        if batch.bytes.is_empty() {
            batch.bytes = vec![0; QUEUE_BYTES];
        }
        let len = pack(&mut batch.bytes[start..start + len]).min(len);
        batch.used += len;
        batch.items.push_back((end.other, Item::Message { id, start, len }));
        Ok(Started::Done)
    }

    direct_access!();

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.has_events() { self.next_event() } else { None }
    }

    fn arm(&mut self) -> Result<(), Status> {
        if self.has_events() { Err(Status::Busy) } else { Ok(()) }
    }
}
