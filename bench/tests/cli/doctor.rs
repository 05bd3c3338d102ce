//! `uct_info --doctor`, on hosts that the kernel is made to restrict.

use std::process::Command;

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{INFO, Outcome, Running, adapter, assert_fails, start, succeed};

/// The first finding that begins with `start`, with its advice.
#[track_caller]
fn finding(report: &str, start: &str) -> String {
    let joined = report.replace("\n        ", " ");
    let found = joined.lines().find(|line| line.starts_with(start));
    found.unwrap_or_else(|| panic!("no {start:?} in\n{report}")).into()
}

#[track_caller]
fn assert_found(report: &str, start: &str, words: &[&str]) {
    let found = finding(report, start);
    assert!(words.iter().all(|word| found.contains(word)), "{found}");
}

/// Runs the doctor with the `denied` system calls, without privilege, and able to lock 64 KiB.
fn confined(denied: &[i64]) -> Outcome {
    // All but the limit are kept by a thread, and inherited from it.
    let run = || {
        let mut sets = capabilities(None).unwrap();
        (sets.effective, sets.permitted) = (CapabilitySet::empty(), CapabilitySet::empty());
        set_capabilities(None, sets).unwrap();
        let rules = denied.iter().map(|&call| (call, Vec::new())).collect();
        let (refuse, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
        let filter =
            SeccompFilter::new(rules, SeccompAction::Allow, refuse, arch.try_into().unwrap());
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        let mut command = Command::new("/bin/sh");
        command.env_clear().args(["-c", "ulimit -l 64 && exec \"$0\" --doctor", INFO]);
        Running::of(command, "UCX_CONFIG_FILES=n UCX_NET_DEVICES=lo UCX_CMA_ALLOW_PTRACE=y")
            .finish()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

#[test]
fn each_check_is_reported_and_each_lack_has_a_cost_and_a_remedy() {
    let report = succeed(INFO, "--doctor");
    for start in ["CMA:", "userfaultfd:", "shared memory:", "interfaces: tcp/lo", "settings:"] {
        finding(&report, &format!("ok      {start}"));
    }
    assert!(report.contains(" locked memory: ulimit -l is ") && report.contains(" RDMA: "));
    for line in report.replace("\n        ", " ").lines() {
        let has_advice = line.contains(" Cost: ") && line.contains(" To mend: ");
        assert_eq!(has_advice, !line.starts_with("ok "), "{line}");
    }
    if std::fs::read_dir("/sys/class/infiniband").map_or(0, Iterator::count) == 0 {
        assert_found(&report, "note    RDMA: no device", &["by TCP", "nothing, unless"]);
    }
}

#[test]
fn what_a_container_denies_is_found_and_is_no_failure() {
    let Outcome { code, out, err } = confined(&[libc::SYS_userfaultfd, libc::SYS_process_vm_readv]);
    assert_eq!((code, &*err), (Some(0), ""), "{out}");
    assert_found(&out, "warning CMA:", &["not permitted", "copied twice", "seccomp"]);
    // What these two cost depends on whether the host has an adapter.
    let out = out.replace("warning ", "note    ");
    assert_found(&out, "note    userfaultfd:", &["not permitted", "seccomp"]);
    assert_found(&out, "note    locked memory: ulimit -l is 64 ", &["`ulimit -l unlimited`"]);

    let out = confined(&[libc::SYS_memfd_create]).out;
    assert_found(&out, "warning shared memory:", &["not permitted", "latency"]);
}

#[test]
fn settings_under_which_nothing_starts_are_a_failure() {
    let outcome = start(INFO, "--doctor UCX_TLS=tcp UCX_NET_DEVICES=nosuch0").finish();
    assert_found(&outcome.out, "note    interfaces: UCX_NET_DEVICES=nosuch0 leaves out lo", &[]);
    assert_found(&outcome.out, "warning settings:", &["\"nosuch0\", which is not up"]);
    assert_found(&outcome.out, "FAILURE settings:", &["no transport", "no program can start"]);
    assert_fails(outcome, "no worker can be opened");
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn an_rdma_port_is_opened() {
    let (words, port) = adapter();
    let report = succeed(INFO, &format!("--doctor UCX_RCACHE_ENABLE=n {words}"));
    finding(&report, &format!("ok      RDMA: rc_verbs/{port} opens"));
    assert_found(&report, "warning userfaultfd:", &["registers its buffer anew"]);
}
