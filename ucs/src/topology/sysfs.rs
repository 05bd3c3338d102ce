//! What sysfs says of CPUs, NUMA nodes and PCI devices. Whatever it lacks is taken as unknown.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::CpuSet;

fn read(file: PathBuf) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().to_owned())
}

fn read_cpus(file: PathBuf) -> Option<CpuSet> {
    CpuSet::parse(&read(file)?)
}

/// The directories `prefix0`, `prefix1` and so on in `parent`, by number.
fn numbered(parent: PathBuf, prefix: &str) -> BTreeMap<u32, PathBuf> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok();
    let paths = std::fs::read_dir(parent).into_iter().flatten().flatten().map(|e| e.path());
    paths.filter_map(|path| Some((number(&path)?, path))).collect()
}

/// The distinct sets that the online CPUs list in the first of `files` that the kernel has.
pub(super) fn cpu_groups(root: &Path, files: [&str; 2]) -> Vec<CpuSet> {
    let (mut groups, mut seen) = (Vec::new(), BTreeSet::new());
    for (cpu, directory) in numbered(root.join("devices/system/cpu"), "cpu") {
        let listed = || files.iter().find_map(|f| read_cpus(directory.join("topology").join(f)));
        if !seen.contains(&cpu)
            && let Some(group) = listed()
        {
            seen.extend(group.iter());
            groups.push(group);
        }
    }
    groups
}

/// A NUMA node.
#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) cpus: CpuSet,
    /// The firmware's distance to each node. A node is 10 from itself.
    pub(super) distances: BTreeMap<u32, u32>,
}

pub(super) fn nodes(root: &Path) -> BTreeMap<u32, Node> {
    let directories = numbered(root.join("devices/system/node"), "node");
    let node = |directory: &Path| {
        // The row has a figure for each node that exists, and their numbers may have gaps.
        let row = read(directory.join("distance")).unwrap_or_default();
        let figures = row.split_whitespace().map_while(|figure| figure.parse().ok());
        Node {
            cpus: read_cpus(directory.join("cpulist")).unwrap_or_default(),
            distances: directories.keys().copied().zip(figures).collect(),
        }
    };
    directories.iter().map(|(&id, directory)| (id, node(directory))).collect()
}

/// Where a device sits on the PCI tree.
#[derive(Debug)]
pub(super) struct PciPlace {
    /// The directory of the host bridge, then of each bridge below it, then of the function.
    pub(super) chain: Vec<PathBuf>,
}

/// Whether `name` has the form `domain:bus:slot.function`.
fn is_function(name: &str) -> bool {
    name.contains('.')
        && name.split([':', '.']).count() == 4
        && name.split([':', '.']).all(|part| u32::from_str_radix(part, 16).is_ok())
}

impl PciPlace {
    /// The place of the PCI function that the directory `device` is, or is below.
    pub(super) fn of(device: &Path) -> Option<Self> {
        let device = device.canonicalize().ok()?;
        let named =
            |path: &Path| path.file_name().and_then(|n| n.to_str()).is_some_and(is_function);
        let mut chain: Vec<_> =
            device.ancestors().filter(|p| named(p)).map(Path::to_owned).collect();
        chain.push(chain.last()?.parent()?.to_owned());
        chain.reverse();
        Some(Self { chain })
    }

    /// A device on no node says -1. A bridge above it may know better.
    pub(super) fn node(&self) -> Option<u32> {
        self.chain.iter().rev().find_map(|place| read(place.join("numa_node"))?.parse().ok())
    }

    /// The switches below the root port. Each shows as an upstream and a downstream bridge.
    pub(super) fn switches(&self) -> usize {
        self.chain.len().saturating_sub(3) / 2
    }

    /// The bytes per nanosecond of the function's link, as it was negotiated.
    pub(super) fn link_bandwidth(&self) -> Option<f64> {
        let function = self.chain.last()?;
        // A virtual function has no link of its own.
        let function = function.join("physfn").canonicalize().unwrap_or_else(|_| function.clone());
        let speed = read(function.join("current_link_speed"))?;
        let transfers: f64 = speed.split_whitespace().next()?.parse().ok()?;
        let lanes: u32 = read(function.join("current_link_width"))?.parse().ok()?;
        let coding = if transfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
        let raw = transfers * f64::from(lanes);
        // Emulated devices claim one lane of the first generation, whatever they can carry.
        (raw > 2.5).then_some(raw * coding / 8.0)
    }
}
