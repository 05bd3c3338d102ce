//! Choosing the interface on which to reach a peer.
//!
//! Each side chooses alone where it sends, and receives on every interface that it advertises,
//! so the two never have to agree.

use std::rc::Rc;

use ucs::cost::Cost;
use ucs::slab::Key;
use ucs::{Error, Result, Status, log};
use uct::Scope;

use crate::Address;
use crate::address::Entry;
use crate::engine::Engine;
use crate::protocol::{Protocol, Reader, Table};

/// The message size at which interfaces of equal latency are compared.
const TYPICAL_MESSAGE: usize = 4096;
/// An interface with shorter messages could not carry our headers and keys.
const MIN_MESSAGE: usize = 512;

/// What determines a protocol table.
#[derive(PartialEq)]
pub(crate) struct Configuration {
    interface: usize,
    readers: Vec<Protocol>,
    same_host: bool,
}

pub(crate) fn carries_messages(interface: &uct::Interface) -> bool {
    interface.capabilities().am.copy.max >= MIN_MESSAGE
}

/// Whether a rendezvous that is announced on `main` may have its payload read through `reader`.
///
/// A read that needed the sender's progress would gain nothing over a stream, and would hold up
/// the completions behind it. And a local transport believes what a local address says, so no
/// such address is taken from the network.
pub(crate) fn can_read(main: &uct::Interface, reader: &uct::Interface) -> bool {
    let is_network = |interface: &uct::Interface| interface.device().scope == Scope::Network;
    let lane = reader.capabilities();
    lane.get.zcopy.max > 0 && lane.one_sided && (is_network(reader) || !is_network(main))
}

impl Engine {
    /// Connects on the best interface that will, and returns the link.
    pub(crate) fn connect(&mut self, address: &Address) -> Result<Key> {
        let (host, entries) = address.contents();
        let (mut candidates, mut refusals) = (Vec::new(), Vec::new());
        for (index, interface) in self.interfaces.iter().enumerate() {
            if !carries_messages(interface) {
                continue;
            }
            let (device, lane) = (interface.device(), interface.capabilities());
            let mut peers = entries.iter().filter(|e| e.transport == device.transport).peekable();
            if peers.peek().is_none() {
                refusals.push(format!("{device}: the peer does not use {}", device.transport));
            }
            for entry in peers {
                match interface.reach(entry.address) {
                    Ok(route) => {
                        let cost = lane.am.copy.cost.at(TYPICAL_MESSAGE) as u64;
                        candidates.push(((lane.latency_ns as u64, route, cost), index, entry));
                    }
                    Err(why) => refusals.push(format!("{device} to {}: {why}", entry.device)),
                }
            }
        }
        candidates.sort_by_key(|&(score, ..)| score);

        let mut status = Status::Unreachable;
        for (_, index, entry) in candidates {
            let connected = self.interfaces[index].connect(entry.address);
            let device = self.interfaces[index].device();
            match connected {
                Ok(endpoint) => {
                    log!(Info, "connected over {device} to {}", entry.device);
                    let table = self.table_for(index, &entries, host == ucs::sys::host_id());
                    return Ok(self.hold(index, endpoint, table));
                }
                Err(why) => {
                    log!(Diag, "cannot connect over {device}: {why}");
                    refusals.push(format!("{device} to {}: {why}", entry.device));
                    status = why.status();
                }
            }
        }
        Err(Error::new(status, format!("the peer is unreachable: {}", refusals.join("; "))))
    }

    /// The ways in which a peer, to which we send on interface `main`, might read our memory.
    fn readers(&self, main: usize, entries: &[Entry<'_>]) -> Vec<Reader<'_>> {
        let mut readers = Vec::new();
        for (index, (interface, port)) in self.interfaces.iter().zip(&self.ports).enumerate() {
            let (device, lane) = (interface.device(), interface.capabilities());
            let reaches = |entry: &Entry<'_>| {
                entry.transport == device.transport && interface.reach(entry.address).is_ok()
            };
            if !can_read(&self.interfaces[main], interface)
                || (index != main && !entries.iter().any(reaches))
            {
                continue;
            }
            let (domain, cost) = (port.domain.query(), lane.get.zcopy.cost);
            // A lasting key is not revoked when a send fails. Only the connection that carried
            // the offer can tell the reader that it read in time.
            if index == main && self.context.allocator().allocates_from(&port.domain) {
                readers.push(Reader { protocol: Protocol::GetMapped, device, cost });
            }
            if domain.registers {
                let cost = cost + Cost::fixed(domain.registration_ns);
                readers.push(Reader { protocol: Protocol::GetRegistered(index), device, cost });
            }
        }
        readers
    }

    /// Endpoints of the same configuration share one table.
    fn table_for(&mut self, interface: usize, entries: &[Entry<'_>], same_host: bool) -> Rc<Table> {
        let readers = self.readers(interface, entries);
        let protocols = readers.iter().map(|reader| reader.protocol).collect();
        let configuration = Configuration { interface, readers: protocols, same_host };
        if let Some((_, table)) = self.tables.iter().find(|(known, _)| *known == configuration) {
            return table.clone();
        }
        let lane = (self.interfaces[interface].device(), self.interfaces[interface].capabilities());
        let table = Rc::new(Table::new(lane, &readers, self.context.config(), same_host));
        log!(Debug, "protocols:\n{table}");
        self.tables.push((configuration, table.clone()));
        table
    }
}
