//! Packages, cores and binding through hwloc, which honours `HWLOC_XMLFILE` and its like.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use hwloc2::{CpuBindError, CpuBindFlags, ObjectType, Topology, TopologyFlag};

use super::CpuSet;
use crate::{Error, Result};

/// hwloc's view of the host, with the CPUs that our control group excludes, as sysfs has them.
fn host() -> Option<MutexGuard<'static, Topology>> {
    static HOST: LazyLock<Option<Mutex<Topology>>> = LazyLock::new(|| {
        Topology::with_flags(vec![TopologyFlag::IncludeDisallowed]).map(Mutex::new)
    });
    HOST.as_ref().map(|host| host.lock().unwrap_or_else(PoisonError::into_inner))
}

fn groups(kind: ObjectType) -> Option<Vec<CpuSet>> {
    let host = host()?;
    let objects = host.objects_with_type(&kind).ok()?;
    let sets = objects.iter().filter_map(|object| object.cpuset());
    let mut groups: Vec<CpuSet> = sets.map(|set| set.into_iter().collect()).collect();
    groups.sort();
    Some(groups)
}

pub(super) fn packages() -> Option<Vec<CpuSet>> {
    groups(ObjectType::Package)
}

pub(super) fn cores() -> Option<Vec<CpuSet>> {
    groups(ObjectType::Core)
}

/// Binds the calling thread, unless hwloc failed to load.
pub(super) fn bind_thread(cpus: &CpuSet) -> Option<Result<()>> {
    let bound = host()?.set_cpubind(cpus.iter().collect(), CpuBindFlags::CPUBIND_THREAD);
    Some(bound.map_err(|CpuBindError::Generic(code, _)| {
        let error = std::io::Error::from_raw_os_error(code);
        Error::os(format_args!("binding a thread to the CPUs {cpus:?}"), error)
    }))
}
