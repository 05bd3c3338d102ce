//! A transport of another crate, added through the public traits alone.
//!
//! It wraps tcp and calls its gets one-sided, so ucp reads through it with operations that
//! complete later, as they do on an RDMA adapter. It can also refuse a share of them.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use gtest::workers::Pair;
use ucp::Context;
use ucs::{Result, Status};
use uct::{
    Access, Allocation, Component, Device, DomainAttributes, Endpoint, Event, Interface,
    InterfaceParams, IoVec, MemoryDomain, Region, RemoteKey, Resource, Route, Scope, Started,
    Transport,
};

#[derive(Clone)]
struct Wrapper {
    tcp: Resource,
    gets: Arc<AtomicUsize>,
    refuse_after: usize,
}

impl Component for Wrapper {
    fn transports(&self) -> &[&'static str] {
        &["wrapped"]
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        Ok(vec![Arc::new(self.clone())])
    }
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
unsafe impl MemoryDomain for Wrapper {
    fn query(&self) -> DomainAttributes {
        let mut attributes = self.tcp.domain.query();
        attributes.emulated = false;
        attributes
    }

    fn devices(&self) -> Vec<Device> {
        vec![Device::new("wrapped", "lo", Scope::Network)]
    }

    fn open_interface(&self, device: &Device, params: &InterfaceParams) -> Result<Interface> {
        let inner = self.tcp.open(params)?;
        let mut capabilities = inner.capabilities().clone();
        (capabilities.one_sided, capabilities.am.zcopy.max) = (true, 0);
        Ok(Interface::new(device.clone(), capabilities, Box::new(Wrapped(inner, self.clone()))))
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        self.tcp.domain.allocate(len, access)
    }

    unsafe fn register(&self, memory: IoVec, params: uct::RegisterParams) -> Result<Region> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.tcp.domain.register(memory, params) }
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.tcp.domain.unpack_key(packed)
    }
}

struct Wrapped(Interface, Wrapper);

// SAFETY: every completion is the inner interface's.
unsafe impl Transport for Wrapped {
    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        self.0.reach(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        self.0.connect(address)
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.0.close(endpoint);
    }

    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        self.0.check(endpoint)
    }

    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        self.0.am_bcopy(endpoint, id, len, pack)
    }

    unsafe fn get_zcopy(
        &mut self,
        endpoint: Endpoint,
        destination: uct::Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        if self.1.gets.fetch_add(1, Ordering::Relaxed) >= self.1.refuse_after {
            return Err(Status::Rejected);
        }
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.get_zcopy(endpoint, destination, key, key.start() + offset) }
    }

    fn flush(&mut self, endpoint: Endpoint) -> Result<Started, Status> {
        self.0.flush(endpoint)
    }

    fn service(&mut self, now: Instant) {
        self.0.service(now);
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.0.poll()
    }
}

/// Runs `test` on a pair over the wrapper, and returns how many gets were tried.
fn over_wrapper(refuse_after: usize, test: impl FnOnce(&Pair)) -> usize {
    let tcp = gtest::config("TLS=tcp").uct;
    let tcp = uct::discover(&tcp, &uct::components(&tcp)).unwrap().resources.remove(0);
    let wrapper = Wrapper { tcp, gets: Arc::default(), refuse_after };
    let config = gtest::config("TLS=wrapped RNDV_SCHEME=get_zcopy RNDV_THRESH=1k");
    let context = Context::with_components(config, &[Box::new(wrapper.clone())]).unwrap();
    test(&Pair::between(context.clone(), Some(context.worker().unwrap())));
    wrapper.gets.load(Ordering::Relaxed)
}

#[test]
fn reads_that_complete_later_deliver_every_size() {
    assert!(over_wrapper(usize::MAX, crate::transfers::check_every_size) > 100);
}

#[test]
fn a_read_that_fails_half_way_is_streamed_instead() {
    let gets = over_wrapper(3, |pair| {
        for tag in 0..2 {
            let send = pair.endpoint.tag_send(tag, gtest::payload(tag, 3 << 20));
            let (_, bytes) =
                pair.received(pair.receiver().tag_recv(0, 0, Vec::with_capacity(3 << 20)));
            gtest::assert_same(&bytes, &pair.sent(send).1);
        }
    });
    assert_eq!(gets, 4, "a way of reading that has failed is not tried again");
}
