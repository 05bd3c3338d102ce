//! hwloc's answers against those of sysfs. They are here so that the feature rebuilds ucs alone.

use std::process::Command;

use ucs::topology::{CpuSet, Topology};

#[test]
fn hwloc_and_sysfs_find_the_same_packages_and_cores() {
    let (hwloc, sysfs) = (Topology::of_host(), Topology::from_sysfs("/sys"));
    assert!(!sysfs.cores().is_empty());
    assert_eq!(hwloc.packages(), sysfs.packages());
    assert_eq!(hwloc.cores(), sysfs.cores());
}

#[test]
fn hwloc_binds_the_calling_thread_alone() {
    let before = CpuSet::of_process().unwrap();
    let one: CpuSet = before.iter().take(1).collect();
    let bind = || {
        Topology::of_host().bind_thread(&one).unwrap();
        assert!(Topology::of_host().bind_thread(&CpuSet::default()).is_err());
        CpuSet::of_thread().unwrap()
    };
    assert_eq!(std::thread::scope(|scope| scope.spawn(bind).join().unwrap()), one);
    assert_eq!(CpuSet::of_process().unwrap(), before);
}

/// Shows that the answers above are hwloc's: only it reads this variable.
#[test]
fn a_synthetic_machine_is_honoured() {
    if std::env::var_os("HWLOC_SYNTHETIC").is_some() {
        let host = Topology::of_host();
        assert_eq!(host.packages(), ["0-9", "10-19", "20-29"].map(|l| CpuSet::parse(l).unwrap()));
        assert_eq!(host.cores().len(), 15);
        return;
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.arg("a_synthetic_machine_is_honoured").env("HWLOC_SYNTHETIC", "package:3 core:5 pu:2");
    let output = String::from_utf8(again.output().unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
}
