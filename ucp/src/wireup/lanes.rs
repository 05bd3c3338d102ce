//! The lanes of a main link, chosen for each role: messages, bulk, reading and remote access.

use std::fmt::Write;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use ucs::log;
use ucs::slab::Key;
use uct::Route;

use super::Path;
use crate::RmaScheme;
use crate::address::Card;
use crate::engine::{Engine, Link, Peer, Way};
use crate::protocol::{LaneModel, Table};

pub(crate) struct Lane {
    pub(crate) path: Path,
    /// The side link, while there is one. The first lane is the main link itself.
    pub(crate) link: Option<Key>,
    /// It could not be connected, or has broken.
    pub(crate) is_dead: bool,
    /// A rendezvous may be read through it.
    pub(crate) reads: bool,
    /// The peer's lasting keys, by their packed form.
    pub(crate) keys: FxHashMap<Box<[u8]>, Arc<uct::RemoteKey>>,
}

/// Indices of lanes.
type Role = SmallVec<[usize; 2]>;

pub(crate) struct Lanes {
    pub(crate) table: Rc<Table>,
    pub(crate) all: Vec<Lane>,
    /// Long payloads are striped over these.
    pub(crate) rails: Role,
    /// A rendezvous is read through the first of these that can, if no rail can.
    pub(crate) readers: Role,
    /// A put, get or atomic takes the first of these that its key serves on.
    pub(crate) rma: Role,
    /// The peer's context, if the main link reaches mapped memory with loads and stores.
    pub(crate) direct_owner: Option<u64>,
}

impl Lanes {
    pub(crate) fn side_links(&self) -> impl Iterator<Item = Key> {
        self.all.iter().filter_map(|lane| lane.link)
    }

    pub(crate) fn rma_side_links(&self) -> impl Iterator<Item = Key> {
        self.rma.iter().filter_map(|&lane| self.all[lane].link)
    }

    /// The domains whose keys a message offers if it is to be read through `lane`.
    pub(crate) fn offered_domains(&self, lane: usize) -> SmallVec<[usize; 4]> {
        let rails = self.rails.iter().filter(|_| lane == 0);
        let mut domains: SmallVec<_> =
            rails.chain([&lane]).map(|&lane| self.all[lane].path.domain).collect();
        domains.sort_unstable();
        domains.dedup();
        domains
    }
}

impl Engine {
    pub(crate) fn lane(&self, key: Key, index: usize) -> Option<&Lane> {
        self.state.links.get(key)?.lanes.as_ref()?.all.get(index)
    }

    /// The link, with its lanes chosen, unless it has ended or its peer has not said who it is.
    #[inline]
    pub(crate) fn plan_lanes(&mut self, key: Key) -> Option<&mut Link> {
        if self.state.links.get(key)?.lanes.is_none() {
            self.choose_lanes(key)?;
        }
        self.state.links.get_mut(key)
    }

    /// A read that needed the sender's progress would gain nothing over a stream.
    fn new_lane(&self, path: Path) -> Lane {
        let lane = self.interfaces[path.interface].capabilities();
        let reads = lane.one_sided && lane.get.zcopy.max > 0;
        Lane { path, link: None, is_dead: false, reads, keys: FxHashMap::default() }
    }

    #[cold]
    fn choose_lanes(&mut self, key: Key) -> Option<()> {
        let link = self.state.links.get(key)?;
        let Peer { card, entry } = link.peer.clone()?;
        let main = self.path(link.interface, &card, entry, Route::Direct);
        let (config, domains) = (self.state.context.config(), self.state.context.domains());
        let is_one_sided = |interface: usize| self.interfaces[interface].capabilities().one_sided;

        // A local transport believes what a local address says, so no such address is taken from
        // the network. And one that only maps memory is of no use beside the main link.
        let is_side = |interface: usize| {
            let domain = &domains[self.ports[interface].domain];
            is_one_sided(interface)
                && domain.opens_memory()
                && (domain.is_adapter() || !main.is_network)
        };
        let mut all = vec![self.new_lane(main)];
        for path in self.paths(&card, is_side, |_| {}) {
            // One lane to each of the peer's domains reaches every key.
            if all.iter().all(|lane| lane.path.peer_domain != path.peer_domain) {
                let lane = self.new_lane(path);
                all.push(Lane { reads: lane.reads && !path.is_network, ..lane });
            }
        }
        let mut rma: Role =
            (0..all.len()).filter(|&lane| is_one_sided(all[lane].path.interface)).collect();
        rma.sort_by_key(|&lane| (lane != 0, !all[lane].path.is_network));
        let readers = (0..all.len()).filter(|&lane| all[lane].reads).collect();
        let is_direct =
            !main.is_network && rma.first() == Some(&0) && config.rma_scheme == RmaScheme::Auto;

        // Every idle endpoint keeps it.
        all.shrink_to_fit();
        let (table, is_new) = self.table_for(&all, &card);
        let direct_owner = is_direct.then_some(card.identity.context);
        let lanes =
            Lanes { table, all, rails: [0].into_iter().collect(), readers, rma, direct_owner };
        let link = self.state.links.get_mut(key)?;
        link.lanes = Some(lanes.into());
        link.refresh();
        self.choose_link_rails(key);
        if is_new && self.state.context.config().prints_protocols() {
            log::print(format_args!("{}", self.describe_link(key)));
        }
        Some(())
    }

    /// Chooses a link's rails from the paths that are not known to be dead.
    pub(super) fn choose_link_rails(&mut self, key: Key) -> Option<()> {
        let link = self.state.links.get_mut(key)?;
        let main = Some(link.lanes.as_ref()?.all[0].path).filter(|main| main.is_network)?;
        let (card, mut lanes) = (link.peer.clone()?.card, link.lanes.take()?);
        let transport = |interface: usize| self.interfaces[interface].device().transport;
        let is_rail =
            |i: usize| transport(i) == transport(main.interface) && self.ports[i].carries_messages;
        let mut paths = self.paths(&card, is_rail, |_| {});
        paths.retain(|path| {
            !path.is(&main) && !lanes.all.iter().any(|l| l.is_dead && l.path.is(path))
        });
        paths.push(main);
        lanes.rails.clear();
        for path in self.choose_rails(&main, paths) {
            let index =
                lanes.all.iter().position(|lane| lane.path.is(&path)).unwrap_or(lanes.all.len());
            let lane = self.new_lane(path);
            match lanes.all.get_mut(index) {
                Some(known) => known.reads = lane.reads,
                None => lanes.all.push(lane),
            }
            lanes.rails.push(index);
        }
        self.state.links.get_mut(key)?.lanes = Some(lanes);
        Some(())
    }

    /// The table of these lanes, and whether it is the first of its configuration.
    fn table_for(&mut self, lanes: &[Lane], peer: &Card) -> (Rc<Table>, bool) {
        let same_host = peer.identity.host == self.card.identity.host;
        let configuration =
            (lanes.iter().map(|lane| (lane.path.interface, lane.reads)).collect(), same_host);
        if let Some((_, table)) = self.tables.iter().find(|(known, _)| *known == configuration) {
            return (table.clone(), false);
        }
        let model = |lane: &Lane| {
            let (interface, domain) = (
                &self.interfaces[lane.path.interface],
                &self.state.context.domains()[lane.path.domain],
            );
            LaneModel {
                name: interface.device().to_string(),
                capabilities: interface.capabilities().clone(),
                domain: domain.attributes.clone(),
                pin_ns: domain.pin_ns(),
                is_network: lane.path.is_network,
                reads: lane.reads,
            }
        };
        let table = Rc::new(Table::new(
            lanes.iter().map(model).collect(),
            self.state.context.config(),
            same_host,
        ));
        self.tables.push((configuration, table.clone()));
        (table, true)
    }

    /// An endpoint's lanes and protocols, as text for people.
    pub(crate) fn describe_endpoint(&mut self, endpoint: Key) -> String {
        match self.state.endpoints.get(endpoint).map(|endpoint| &endpoint.way) {
            Some(&Way::Linked(link)) => {
                self.plan_lanes(link);
                self.describe_link(link)
            }
            Some(Way::Ended(error)) => format!("not connected: {error}\n"),
            _ => "still connecting\n".into(),
        }
    }

    fn describe_link(&self, key: Key) -> String {
        let link = self.state.links.get(key);
        let Some((lanes, peer)) = link.and_then(|link| link.lanes.as_ref().zip(link.peer.as_ref()))
        else {
            return String::new();
        };
        let mut text = String::from("lanes:\n");
        for (index, lane) in lanes.all.iter().enumerate() {
            let is_connected = index == 0
                || lane.link.and_then(|l| self.state.links.get(l)).is_some_and(|l| l.proven);
            let roles = [
                (index == 0, "messages (the lowest latency that connected)"),
                (lanes.rails.contains(&index), "bulk (among the fastest)"),
                (lane.reads, "rendezvous reads"),
                (lanes.rma.contains(&index), "put, get and atomics that it has a key for"),
                (lane.is_dead, "dropped, as it failed"),
                (!lane.is_dead && !is_connected, "not connected yet"),
            ];
            let roles: Vec<_> =
                roles.into_iter().filter_map(|(has, role)| has.then_some(role)).collect();
            let (path, Path { latency, distance, bandwidth, .. }) =
                (self.describe_path(&lane.path, &peer.card), lane.path);
            let latency = latency.saturating_add(distance);
            // Writing to a string cannot fail.
            let _ =
                writeln!(text, "  {path}, {latency} ns, {bandwidth} MB/s: {}", roles.join("; "));
        }
        text + &lanes.table.to_string()
    }
}
