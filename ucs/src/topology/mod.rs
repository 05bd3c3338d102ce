//! Where CPUs, memory and devices are, and what the way between them costs.
//!
//! The costs are typical of servers, and are not measured. They rank devices.

mod cpus;
#[cfg(feature = "hwloc")]
mod hwloc;
mod sysfs;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use cpus::CpuSet;
use sysfs::{Node, PciPlace};

use crate::Result;
use crate::sys::PerProcess;

/// The firmware's distance from a node to itself, which stands for about 100 ns.
const LOCAL_NUMA_DISTANCE: u32 = 10;
const NS_PER_NUMA_DISTANCE: f64 = 10.0;
const PCI_SWITCH_NS: f64 = 100.0;
const HOST_BRIDGE_NS: f64 = 300.0;
/// Bytes per nanosecond between a device and the memory of another package.
const OTHER_PACKAGE_BANDWIDTH: f64 = 17.0;
/// Bytes per nanosecond between two devices, through the host bridges of one node.
const PEER_BANDWIDTH: f64 = 3.5;
/// Bytes per nanosecond between two devices of different nodes.
const REMOTE_PEER_BANDWIDTH: f64 = 0.25;

/// What the way to a device adds to the device's own costs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Distance {
    /// Nanoseconds added to each access.
    pub latency_ns: f64,
    /// The most bytes per nanosecond that the way carries. It may be infinite.
    pub max_bandwidth: f64,
}

impl Distance {
    /// No distance: that of a virtual device, or of one whose place is unknown.
    pub const NONE: Self = Self { latency_ns: 0.0, max_bandwidth: f64::INFINITY };
}

impl Default for Distance {
    fn default() -> Self {
        Self::NONE
    }
}

/// One machine. A device is named by its directory in sysfs, or by a link to that.
#[derive(Clone, Debug)]
pub struct Topology {
    root: PathBuf,
    nodes: BTreeMap<u32, Node>,
    // Read on first use: a large machine has a file to read for each core.
    packages: OnceLock<Vec<CpuSet>>,
    cores: OnceLock<Vec<CpuSet>>,
    allowed: Option<CpuSet>,
    #[cfg(feature = "hwloc")]
    asks_hwloc: bool,
}

impl Topology {
    /// This machine. Without sysfs, every device is at no distance.
    ///
    /// With the feature `hwloc`, hwloc finds its packages and cores, and binds its threads.
    pub fn of_host() -> &'static Self {
        static HOST: PerProcess<Topology> = PerProcess::new();
        HOST.cell().get_or_init(|| Self {
            #[cfg(feature = "hwloc")]
            asks_hwloc: true,
            ..Self::from_sysfs("/sys")
        })
    }

    /// The machine that the tree at `root` describes, in the way that `/sys` does.
    pub fn from_sysfs(root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        Self {
            nodes: sysfs::nodes(&root),
            root,
            packages: OnceLock::new(),
            cores: OnceLock::new(),
            allowed: None,
            #[cfg(feature = "hwloc")]
            asks_hwloc: false,
        }
    }

    /// The same machine, as a process that runs on `cpus` sees it.
    #[must_use]
    pub fn seen_from(self, cpus: CpuSet) -> Self {
        Self { allowed: Some(cpus), ..self }
    }

    /// The CPUs on which this process may run now.
    pub fn allowed_cpus(&self) -> CpuSet {
        let all = || self.packages().iter().flat_map(CpuSet::iter).collect();
        self.allowed.clone().or_else(|| CpuSet::of_process().ok()).unwrap_or_else(all)
    }

    /// The CPUs of each package, ordered by their lowest.
    pub fn packages(&self) -> &[CpuSet] {
        self.packages.get_or_init(|| {
            #[cfg(feature = "hwloc")]
            if let Some(packages) = self.asks_hwloc.then(hwloc::packages).flatten() {
                return packages;
            }
            sysfs::cpu_groups(&self.root, ["package_cpus_list", "core_siblings_list"])
        })
    }

    /// The CPUs (hardware threads) of each core, ordered by their lowest.
    pub fn cores(&self) -> &[CpuSet] {
        self.cores.get_or_init(|| {
            #[cfg(feature = "hwloc")]
            if let Some(cores) = self.asks_hwloc.then(hwloc::cores).flatten() {
                return cores;
            }
            sysfs::cpu_groups(&self.root, ["core_cpus_list", "thread_siblings_list"])
        })
    }

    /// Lets the calling thread run on `cpus` alone. Fails if it may use none of them.
    pub fn bind_thread(&self, cpus: &CpuSet) -> Result<()> {
        #[cfg(feature = "hwloc")]
        if let Some(bound) = self.asks_hwloc.then(|| hwloc::bind_thread(cpus)).flatten() {
            return bound;
        }
        cpus.set_affinity()
    }

    /// The way from the [allowed CPUs](Self::allowed_cpus) to `device`.
    ///
    /// The latency is their mean, and counts NUMA distance and PCI switches. The bandwidth is that
    /// of the device's PCI link, or less if none of them is in the device's package.
    pub fn distance(&self, device: &Path) -> Distance {
        let Some(place) = PciPlace::of(device) else { return Distance::NONE };
        let mut distance = Distance {
            latency_ns: place.switches() as f64 * PCI_SWITCH_NS,
            max_bandwidth: place.link_bandwidth().unwrap_or(f64::INFINITY),
        };
        let Some(home) = place.node().filter(|_| self.nodes.len() > 1) else { return distance };
        let allowed = self.allowed_cpus();
        let total_ns: f64 = (self.nodes.iter())
            .map(|(&id, node)| {
                node.cpus.intersection(&allowed).len() as f64 * self.numa_ns(id, home)
            })
            .sum();
        distance.latency_ns += total_ns / allowed.len().max(1) as f64;

        let local = self.cpus_nearest(home, |_| true);
        let meets = |a: &CpuSet, b: &CpuSet| !a.intersection(b).is_empty();
        let shares_package =
            || self.packages().iter().any(|p| meets(p, &local) && meets(p, &allowed));
        if !local.is_empty() && !meets(&local, &allowed) && !shares_package() {
            distance.max_bandwidth = distance.max_bandwidth.min(OTHER_PACKAGE_BANDWIDTH);
        }
        distance
    }

    /// The way that one PCI device takes to the memory of another.
    pub fn distance_between(&self, one: &Path, other: &Path) -> Distance {
        let (Some(one), Some(other)) = (PciPlace::of(one), PciPlace::of(other)) else {
            return Distance::NONE;
        };
        let shared = one.chain.iter().zip(&other.chain).take_while(|(a, b)| a == b).count();
        let switches = one.switches() + other.switches();
        // The first shared place is a host bridge. Below a shared root port, the host has no part.
        if shared > 1 {
            let bridges = (one.chain.len() + other.chain.len()).saturating_sub(2 * shared + 2);
            // The switch where the way turns shows two downstream bridges, so it too counts once.
            return Distance { latency_ns: (bridges / 2) as f64 * PCI_SWITCH_NS, ..Distance::NONE };
        }
        let latency_ns = switches as f64 * PCI_SWITCH_NS + (2 - shared) as f64 * HOST_BRIDGE_NS;
        match (one.node(), other.node()) {
            (Some(from), Some(to)) if from != to => Distance {
                latency_ns: latency_ns + self.numa_ns(from, to),
                max_bandwidth: REMOTE_PEER_BANDWIDTH,
            },
            _ => Distance { latency_ns, max_bandwidth: PEER_BANDWIDTH },
        }
    }

    /// The allowed CPUs that are nearest to `device`: all of them, if its place is unknown.
    pub fn cpus_near_device(&self, device: &Path) -> CpuSet {
        self.allowed_cpus_near(PciPlace::of(device).and_then(|place| place.node()))
    }

    /// The allowed CPUs that are nearest to the page at `address`: all of them, if there is no
    /// such page yet. The page is not touched.
    pub fn cpus_near_memory(&self, address: usize) -> CpuSet {
        self.allowed_cpus_near(node_of_page(address))
    }

    fn allowed_cpus_near(&self, node: Option<u32>) -> CpuSet {
        let allowed = self.allowed_cpus();
        let near = node.map(|node| self.cpus_nearest(node, |cpu| allowed.contains(cpu)));
        near.filter(|near| !near.is_empty()).unwrap_or(allowed)
    }

    /// Of the CPUs that are `eligible`, those with the least distance to `home`.
    fn cpus_nearest(&self, home: u32, eligible: impl Fn(u32) -> bool) -> CpuSet {
        let cpus = self.nodes.iter().flat_map(|(&id, node)| {
            node.cpus.iter().map(move |cpu| (cpu, self.numa_distance(id, home)))
        });
        let cpus: Vec<_> = cpus.filter(|&(cpu, _)| eligible(cpu)).collect();
        let least = cpus.iter().map(|&(_, distance)| distance).min();
        cpus.iter().filter(|&&(_, distance)| Some(distance) == least).map(|&(cpu, _)| cpu).collect()
    }

    /// Where the firmware is silent, Linux's own guess: another node is twice as far.
    fn numa_distance(&self, from: u32, to: u32) -> u32 {
        let stated = self.nodes.get(&from).and_then(|node| node.distances.get(&to));
        stated.copied().unwrap_or(LOCAL_NUMA_DISTANCE * if from == to { 1 } else { 2 })
    }

    fn numa_ns(&self, from: u32, to: u32) -> f64 {
        let beyond_local = self.numa_distance(from, to).saturating_sub(LOCAL_NUMA_DISTANCE);
        f64::from(beyond_local) * NS_PER_NUMA_DISTANCE
    }
}

fn node_of_page(address: usize) -> Option<u32> {
    let (page, no_targets) = (address & !(rustix::param::page_size() - 1), 0usize);
    let mut node: libc::c_int = -1;
    #[allow(unsafe_code)]
    // SAFETY: with no target nodes the call moves nothing. It reads one address from `page` and
    // writes one status to `node`.
    let failed = unsafe {
        libc::syscall(
            libc::SYS_move_pages,
            0,
            1usize,
            &raw const page,
            no_targets,
            &raw mut node,
            0,
        )
    };
    u32::try_from(node).ok().filter(|_| failed == 0)
}
