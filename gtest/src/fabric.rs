//! Invented machines on invented networks: a transport that lives in memory, refuses and delays at
//! random, and can be broken. It uses only the public traits of `uct`.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use ucp::Context;
use ucs::cost::Cost;
use ucs::slab::{Key, Slab};
use ucs::{Result, Status, error};
use uct::{
    Access, Allocation, Capabilities, Component, Device, DomainAttributes, Endpoint, Event,
    Interface, InterfaceParams, MemoryDomain, Mode, RemoteKey, Route, Scope, Started, Ticket,
    Transport,
};

/// The names of its two transports, the first of which has the lower latency.
pub const TRANSPORTS: [&str; 2] = ["near", "far"];

/// What connecting to a port on another network does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadEnd {
    /// `reach` knows.
    Foreseen,
    /// `connect` fails.
    Refused,
    /// The endpoint closes later.
    TimesOut,
    /// Nothing ever happens.
    Silent,
}

/// One device of a machine.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Port {
    pub transport: &'static str,
    pub name: String,
    pub network: u8,
    pub gigabytes_per_second: f64,
    pub max_message: usize,
    pub dead_end: DeadEnd,
}

enum Item {
    Dial(usize),
    Accepted,
    Message(u8, Vec<u8>),
    Completed(Ticket),
    Writable,
    Closed(Status),
}

struct Node {
    port: Port,
    items: VecDeque<(Key, Item)>,
    sent: usize,
    is_gone: bool,
}

struct End {
    node: usize,
    other: Option<Key>,
    is_broken: bool,
    ticket: u64,
}

struct Wires {
    nodes: Vec<Node>,
    ends: Slab<End>,
    random: u64,
}

impl Wires {
    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random += 1;
        u64::from_le_bytes(crate::payload_word(self.random, 0)) as usize % limit
    }

    fn push(&mut self, end: Key, item: Item) {
        if let Some(End { node, .. }) = self.ends.get(end) {
            self.nodes[*node].items.push_back((end, item));
        }
    }

    fn sever(&mut self, key: Key) {
        if self.ends.get_mut(key).is_some_and(|end| !std::mem::replace(&mut end.is_broken, true)) {
            self.push(key, Item::Closed(Status::ConnectionReset));
        }
    }

    fn close(&mut self, key: Key) {
        if let Some(other) = self.ends.remove(key).and_then(|end| end.other) {
            self.sever(other);
        }
    }
}

/// All the networks of one test.
#[derive(Clone)]
pub struct Fabric(Arc<Mutex<Wires>>);

impl Fabric {
    /// Its refusals and delays follow from `seed`.
    pub fn new(seed: u64) -> Self {
        let wires = Wires { nodes: Vec::new(), ends: Slab::default(), random: seed >> 1 };
        Self(Arc::new(Mutex::new(wires)))
    }

    fn wires(&self) -> MutexGuard<'_, Wires> {
        self.0.lock().unwrap()
    }

    /// A machine with these ports.
    pub fn machine(&self, ports: &[Port], settings: &str) -> Result<Context> {
        let config = crate::config(&format!("NET_DEVICES=all {settings}"));
        Context::with_components(config, &[Box::new(Machine(self.clone(), ports.to_vec()))])
    }

    /// The bytes that have been sent from ports with this name.
    pub fn sent_from(&self, name: &str) -> usize {
        let wires = self.wires();
        wires.nodes.iter().filter(|node| node.port.name == name).map(|node| node.sent).sum()
    }

    /// How many ends of connections are open.
    pub fn open_ends(&self) -> usize {
        self.wires().ends.len()
    }

    /// Breaks the connections of the ports with this name, or else one at random.
    pub fn break_connections(&self, name: Option<&str>) {
        let mut wires = self.wires();
        let named = |end: &End| name.is_none_or(|name| wires.nodes[end.node].port.name == name);
        let ends = wires.ends.iter().filter(|(_, end)| named(end));
        let mut ends: Vec<_> = ends.map(|(key, end)| [Some(key), end.other]).collect();
        if name.is_none() && !ends.is_empty() {
            ends = vec![ends[wires.below(ends.len())]];
        }
        ends.into_iter().flatten().flatten().for_each(|end| wires.sever(end));
    }
}

#[derive(Clone)]
struct Machine(Fabric, Vec<Port>);

impl Component for Machine {
    fn transports(&self) -> &[&'static str] {
        &TRANSPORTS
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        Ok(vec![Arc::new(self.clone())])
    }
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
unsafe impl MemoryDomain for Machine {
    fn query(&self) -> DomainAttributes {
        DomainAttributes::default()
    }

    fn devices(&self) -> Vec<Device> {
        self.1.iter().map(|port| Device::new(port.transport, &port.name, Scope::Network)).collect()
    }

    fn open_interface(&self, device: &Device, _: &InterfaceParams) -> Result<Interface> {
        let port = self.1.iter().find(|port| port.name == device.name).unwrap().clone();
        let mut capabilities = Capabilities::default();
        let cost = Cost::with_bandwidth(100.0, port.gigabytes_per_second);
        capabilities.am.copy = Mode::new(port.max_message, cost);
        capabilities.latency_ns = if port.transport == TRANSPORTS[0] { 1000.0 } else { 9000.0 };
        let mut wires = self.0.wires();
        wires.nodes.push(Node { port, items: VecDeque::new(), sent: 0, is_gone: false });
        let (fabric, node) = (self.0.clone(), wires.nodes.len() - 1);
        let adapter = Adapter { fabric, node, left_in_round: None, message: Vec::new() };
        Ok(Interface::new(device.clone(), capabilities, Box::new(adapter)))
    }

    fn allocate(&self, _: usize, _: Access) -> Result<Allocation> {
        Err(Status::Unsupported.into())
    }

    fn unpack_key(&self, _: &[u8]) -> Result<RemoteKey> {
        Err(Status::InvalidAddress.into())
    }
}

struct Adapter {
    fabric: Fabric,
    node: usize,
    left_in_round: Option<usize>,
    message: Vec<u8>,
}

impl Adapter {
    /// The node at `address`, unless it is on another network and that shows `when` we are asking.
    fn target(&self, address: &[u8], when: DeadEnd) -> Result<usize> {
        let (wires, target) =
            (self.fabric.wires(), usize::from_le_bytes(address.try_into().unwrap()));
        let (ours, theirs) = (&wires.nodes[self.node].port, &wires.nodes[target].port);
        if ours.network != theirs.network && ours.dead_end == when {
            return Err(error!(Unreachable, "it is on another network"));
        }
        Ok(target)
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let Ok(mut wires) = self.fabric.0.lock() else { return };
        let ends = wires.ends.iter().filter(|(_, end)| end.node == self.node);
        ends.map(|(key, _)| key).collect::<Vec<_>>().into_iter().for_each(|end| wires.close(end));
        let node = &mut wires.nodes[self.node];
        (node.items, node.is_gone) = (VecDeque::new(), true);
    }
}

// SAFETY: it keeps no pointer to anything of the caller's.
unsafe impl Transport for Adapter {
    fn address(&self) -> Vec<u8> {
        self.node.to_le_bytes().into()
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        self.target(address, DeadEnd::Foreseen).map(|_| Route::Direct)
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let target = self.target(address, DeadEnd::Refused)?;
        let mut wires = self.fabric.wires();
        let key =
            wires.ends.insert(End { node: self.node, other: None, is_broken: false, ticket: 0 });
        wires.push(key, Item::Dial(target));
        Ok(Endpoint(key))
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.fabric.wires().close(endpoint.0);
    }

    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        let is_open = self.fabric.wires().ends.get(endpoint.0).is_some_and(|end| !end.is_broken);
        if is_open { Ok(()) } else { Err(Status::NotConnected) }
    }

    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        self.check(endpoint)?;
        let (mut wires, key) = (self.fabric.wires(), endpoint.0);
        let other = wires.ends.get(key).and_then(|end| end.other).ok_or(Status::NoResource)?;
        if wires.one_in(9) {
            wires.push(key, Item::Writable);
            return Err(Status::NoResource);
        }
        let mut bytes = vec![0; len];
        let len = pack(&mut bytes);
        bytes.truncate(len);
        wires.nodes[self.node].sent += len;
        wires.push(other, Item::Message(id, bytes));
        if !wires.one_in(4) {
            return Ok(Started::Done);
        }
        let end = wires.ends.get_mut(key).unwrap();
        end.ticket += 1;
        let ticket = Ticket(end.ticket);
        wires.push(key, Item::Completed(ticket));
        Ok(Started::Pending(ticket))
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        let mut wires = self.fabric.wires();
        let waiting = wires.nodes[self.node].items.len();
        let left = self.left_in_round.get_or_insert_with(|| waiting.min(1 + wires.below(24)));
        while let Some(rest) = left.checked_sub(1) {
            *left = rest;
            let (key, item) = wires.nodes[self.node].items.pop_front().unwrap();
            let (endpoint, Some(end)) = (Endpoint(key), wires.ends.get(key)) else { continue };
            return Some(match item {
                Item::Dial(_) if end.is_broken => continue,
                Item::Dial(node) if wires.nodes[node].is_gone => {
                    wires.push(key, Item::Closed(Status::Unreachable));
                    continue;
                }
                Item::Dial(node) => {
                    let (ours, theirs) = (&wires.nodes[self.node].port, &wires.nodes[node].port);
                    if ours.network != theirs.network {
                        if ours.dead_end == DeadEnd::TimesOut {
                            wires.push(key, Item::Closed(Status::TimedOut));
                        }
                        continue;
                    }
                    let other = wires.ends.insert(End {
                        node,
                        other: Some(key),
                        is_broken: false,
                        ticket: 0,
                    });
                    wires.ends.get_mut(key).unwrap().other = Some(other);
                    wires.push(other, Item::Accepted);
                    Event::Writable { endpoint }
                }
                Item::Accepted => Event::Accepted { endpoint },
                Item::Message(id, bytes) => {
                    self.message = bytes;
                    Event::Message { endpoint, id, data: &self.message }
                }
                Item::Completed(through) => Event::Completed { endpoint, through },
                Item::Writable => Event::Writable { endpoint },
                Item::Closed(status) => {
                    wires.close(key);
                    Event::Closed { endpoint, error: status.into() }
                }
            });
        }
        self.left_in_round = None;
        None
    }
}
