//! Paths: pairs of one of our interfaces and one of a peer's, and how they rank.
//!
//! Every score is an integer, and ties are broken by name, so no choice depends on the order in
//! which either side lists its devices.

use std::cmp::Reverse;

use ucs::topology::{Distance, Topology};
use uct::{Capabilities, Interface, Route, Scope};

use crate::address::{Card, Traits};
use crate::engine::Engine;

pub(crate) const MAX_RAILS: usize = 8;
/// An interface with shorter messages could not carry our headers and keys.
const MIN_MESSAGE: usize = 512;

pub(crate) fn carries_messages(lane: &Capabilities) -> bool {
    lane.am.copy.max >= MIN_MESSAGE
}

/// What we tell peers of an interface, and use ourselves.
pub(crate) fn traits_of(interface: &Interface, domain: usize) -> Traits {
    let (lane, place) = (interface.capabilities(), interface.device().sysfs.as_deref());
    let distance = place.map_or(Distance::NONE, |device| Topology::of_host().distance(device));
    let modes =
        [lane.am.copy, lane.am.zcopy, lane.get.zcopy].into_iter().filter(|mode| mode.max > 0);
    let best = modes.map(|mode| 1.0 / mode.cost.per_byte).fold(0.0, f64::max);
    let bandwidth = (best.min(distance.max_bandwidth) * 1000.0).round() as u32;
    Traits { domain: domain as u8, distance: distance.latency_ns as u32, bandwidth }
}

#[derive(Clone, Copy)]
pub(crate) struct Path {
    /// The indices of our interface and the peer's, and of their domains.
    pub(crate) interface: usize,
    pub(crate) entry: usize,
    pub(crate) domain: usize,
    pub(crate) peer_domain: u8,
    pub(crate) is_network: bool,
    pub(crate) route: Route,
    /// The transport's nanoseconds for a short message, and what distance adds at both ends.
    pub(crate) latency: u32,
    pub(crate) distance: u32,
    /// Megabytes a second at the slower end.
    pub(crate) bandwidth: u32,
}

impl Path {
    pub(crate) fn is(&self, other: &Self) -> bool {
        (self.interface, self.entry) == (other.interface, other.entry)
    }
}

impl Engine {
    pub(super) fn path(&self, interface: usize, peer: &Card, entry: usize, route: Route) -> Path {
        let (ours, theirs) = (self.card.entries[interface].traits, peer.entries[entry].traits);
        Path {
            interface,
            entry,
            domain: ours.domain.into(),
            peer_domain: theirs.domain,
            is_network: self.interfaces[interface].device().scope == Scope::Network,
            route,
            latency: self.interfaces[interface].capabilities().latency_ns as u32,
            distance: ours.distance.saturating_add(theirs.distance),
            bandwidth: ours.bandwidth.min(theirs.bandwidth),
        }
    }

    /// The paths to `peer` from our `wanted` interfaces that nothing rules out, best for a short
    /// message first. `refused` is told of the others.
    pub(super) fn paths(
        &self,
        peer: &Card,
        wanted: impl Fn(usize) -> bool,
        mut refused: impl FnMut(std::fmt::Arguments<'_>),
    ) -> Vec<Path> {
        let mut paths = Vec::new();
        for (index, interface) in self.interfaces.iter().enumerate().filter(|&(i, _)| wanted(i)) {
            let (device, entries) = (interface.device(), peer.entries.iter().enumerate());
            let mut entries =
                entries.filter(|(_, entry)| entry.transport == device.transport).peekable();
            if entries.peek().is_none() {
                refused(format_args!("{device}: the peer does not use {}", device.transport));
            }
            for (place, entry) in entries {
                match interface.reach(&entry.address) {
                    Ok(route) => paths.push(self.path(index, peer, place, route)),
                    Err(why) => refused(format_args!("{device} to {}: {why}", entry.device)),
                }
            }
        }
        paths.sort_by_key(|p| {
            (p.latency, p.route, p.distance, Reverse(p.bandwidth), self.names(p, peer))
        });
        paths
    }

    /// Devices of the same name are likely to be on the same network.
    fn names<'a>(&'a self, path: &Path, peer: &'a Card) -> (bool, &'a str, &'a str, &'a str) {
        let (ours, theirs) = (&self.card.entries[path.interface], &peer.entries[path.entry]);
        (ours.device != theirs.device, &ours.transport, &ours.device, &theirs.device)
    }

    pub(super) fn describe_path(&self, path: &Path, peer: &Card) -> String {
        format!(
            "{} to {}",
            self.interfaces[path.interface].device(),
            peer.entries[path.entry].device
        )
    }

    /// The rails among `paths`, which are in the order of [`paths`](Self::paths): the fastest
    /// that share no device, without those that are far slower than the best.
    pub(super) fn choose_rails(&self, main: &Path, mut paths: Vec<Path>) -> Vec<Path> {
        let config = self.state.context.config();
        paths.sort_by_key(|path| (Reverse(path.bandwidth), !path.is(main)));
        let mut rails: Vec<Path> = Vec::new();
        for path in paths {
            let best = rails.first().map_or(0, |best| best.bandwidth);
            if rails.len() < config.max_rails as usize
                && (rails.is_empty()
                    || f64::from(path.bandwidth) * config.max_rail_ratio >= f64::from(best))
                && rails
                    .iter()
                    .all(|rail| rail.interface != path.interface && rail.entry != path.entry)
            {
                rails.push(path);
            }
        }
        rails
    }
}
