//! Keeping the counts. A main link has those of all its lanes, and hands them on when it ends.

use ucs::slab::Key;

use super::{Counters, Protocol, Traffic};
use crate::engine::{Engine, Link, Rma, State};
use crate::message::Pending;

#[derive(Clone)]
struct Row {
    interface: usize,
    protocol: Protocol,
    messages: u64,
    bytes: u64,
}

/// Only what has been used has a row, so an idle link pays for none.
#[derive(Clone, Default)]
pub(crate) struct Tally(Vec<Row>);

impl Tally {
    fn add(&mut self, more: Row) {
        let key = |row: &Row| (row.interface, row.protocol);
        match self.0.binary_search_by_key(&key(&more), key) {
            Ok(index) => {
                let row = &mut self.0[index];
                // A peer gives some of the lengths.
                (row.messages, row.bytes) =
                    (row.messages + more.messages, row.bytes.wrapping_add(more.bytes));
            }
            Err(index) => self.0.insert(index, more),
        }
    }

    fn add_link(&mut self, link: &Link) {
        let (messages, bytes) = link.credit.eager_totals();
        if messages > 0 {
            self.add(Row { interface: link.interface, protocol: Protocol::Eager, messages, bytes });
        }
        link.tally.0.iter().for_each(|row| self.add(row.clone()));
    }

    pub(crate) fn of_link(link: &Link) -> Self {
        let mut tally = Self::default();
        tally.add_link(link);
        tally
    }
}

impl Link {
    /// Counts `len` bytes on the link's own lane.
    pub(crate) fn count(&mut self, protocol: Protocol, len: usize) {
        self.tally.add(Row { interface: self.interface, protocol, messages: 1, bytes: len as u64 });
    }
}

impl State {
    /// Keeps the counts of a link that has ended.
    pub(crate) fn keep_counts(&mut self, link: &Link) {
        self.ended_links.add_link(link);
        for &sender in &link.senders {
            if let Some(endpoint) = self.endpoints.get_mut(sender) {
                endpoint.last_tally = Tally::of_link(link);
            }
        }
    }

    /// Counts `len` bytes that the link `main` moves through the link `lane`.
    pub(crate) fn count(&mut self, (main, lane): (Key, Key), protocol: Protocol, len: usize) {
        if let Some(&Link { interface, .. }) = self.links.get(lane)
            && let Some(main) = self.links.get_mut(main)
        {
            main.tally.add(Row { interface, protocol, messages: 1, bytes: len as u64 });
        }
    }

    /// Counts an operation on a peer's memory. Without a `lane`, the target's worker carries it out.
    pub(crate) fn count_rma(&mut self, main: Key, lane: Option<Key>, rma: Rma, len: usize) {
        let (native, software, len) = match rma {
            Rma::Put => (Protocol::Put, Protocol::SoftwarePut, len),
            Rma::Get => (Protocol::Get, Protocol::SoftwareGet, len),
            Rma::Atomic(atomic) => {
                (Protocol::Atomic, Protocol::SoftwareAtomic, atomic.width as usize)
            }
        };
        self.count((main, lane.unwrap_or(main)), lane.map_or(software, |_| native), len);
    }
}

impl Engine {
    fn counters(&self, tally: &Tally, is_wanted: impl Fn(Key) -> bool) -> Counters {
        let traffic = tally.0.iter().map(|&Row { interface, protocol, messages, bytes }| {
            let lane = self.interfaces[interface].device().to_string();
            Traffic { lane, protocol, messages, bytes }
        });
        let (traffic, cache) = (traffic.collect(), self.state.context.cache_counters());
        let mut counters = Counters { traffic, cache, ..Counters::default() };
        for (_, arrival) in self.state.arrivals.iter().filter(|(_, it)| is_wanted(it.link)) {
            let is_elsewhere =
                matches!(arrival.pending, Pending::Rendezvous { .. } | Pending::Lost(_));
            counters.unexpected_messages += 1;
            counters.unexpected_bytes += if is_elsewhere { 0 } else { arrival.info.len };
        }
        counters
    }

    pub(crate) fn worker_counters(&self) -> Counters {
        let mut tally = self.state.ended_links.clone();
        self.state.links.iter().for_each(|(_, link)| tally.add_link(link));
        let mut counters = self.counters(&tally, |_| true);
        let streams = self.state.endpoints.iter().map(|(_, endpoint)| endpoint.inbox.len());
        counters.unexpected_bytes += streams.sum::<usize>();
        counters
    }

    pub(crate) fn endpoint_counters(&self, key: Key) -> Counters {
        let links = &self.state.links;
        let Some(endpoint) = self.state.endpoints.get(key) else { return Counters::default() };
        let live = endpoint.link().and_then(|link| links.get(link)).map(Tally::of_link);
        let is_from_peer = |link| {
            links.get(link).and_then(Link::peer_worker).is_some_and(|it| Some(it) == endpoint.peer)
        };
        let mut counters =
            self.counters(live.as_ref().unwrap_or(&endpoint.last_tally), is_from_peer);
        counters.unexpected_bytes += endpoint.inbox.len();
        counters
    }
}
