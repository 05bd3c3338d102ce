//! Peers in namespaces of their own, which `contrib/test` runs where the kernel allows them.

use gtest::child::{Channel, Child, nap};
use gtest::workers::worker;
use ucp::Status;

use super::workout::{introduce, meet, run_pair, work_out};

/// Starts a peer under `unshare` with `flags`, after the shell has run `setup` there. With
/// addresses not randomised, it has its memory where the other peer has.
fn contained(flags: &str, setup: &str, role: gtest::child::Role, settings: &str) -> Child {
    let script = format!("{setup} && exec \"$0\"");
    let launcher = ["setarch", "-R", "unshare"].into_iter().chain(flags.split(' '));
    Child::start_under(&launcher.chain(["sh", "-c", &script]).collect::<Vec<_>>(), role, settings)
}

fn over_shared_memory(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    assert_eq!(work_out(&worker, &meet(&worker, channel)), "shm");
}

fn as_first_process(settings: &str, channel: &mut Channel) {
    assert_eq!(std::process::id(), 1);
    over_shared_memory(settings, channel);
}

/// Two such containers share memory with each other, and one does with a process outside.
fn check(flags: &str, setup: &str) {
    let role = if flags.contains("--pid") { as_first_process } else { over_shared_memory };
    for settings in ["", "RNDV_SCHEME=get_zcopy"] {
        let start = || contained(flags, setup, role, settings);
        run_pair(start(), start());
        run_pair(start(), Child::start(over_shared_memory, settings));
    }
}

const OWN_PIDS: &str = "--map-root-user --pid --kill-child";
const SMALL_SHM: &str = "mount -t tmpfs -o size=1m tmpfs /dev/shm";

macro_rules! containers {
    ($($name:ident: $flags:expr, $setup:expr;)*) => {$(
        #[test]
        #[ignore = "needs the right to make namespaces; contrib/test runs it"]
        fn $name() {
            check(&$flags, &$setup);
        }
    )*};
}

containers! {
    dev_shm_is_one_mebibyte: "--map-root-user --mount", SMALL_SHM;
    dev_shm_is_full: "--map-root-user --mount",
        format!("{SMALL_SHM} && head -c 1m /dev/zero > /dev/shm/all");
    own_ipc: "--map-root-user --ipc", "true";
    own_users_with_none_mapped: "--user", "true";
    own_pids_and_proc: format!("{OWN_PIDS} --mount-proc --ipc"), SMALL_SHM;
    own_pids_under_the_proc_of_the_host: OWN_PIDS, "true";
    no_proc: format!("{OWN_PIDS} --mount"), "mount -t tmpfs tmpfs /proc";
    own_boot_id: "--map-root-user --mount", format!(
        "{SMALL_SHM} && cd /proc/sys/kernel/random && cat uuid > /dev/shm/id && \
         mount --bind /dev/shm/id boot_id"
    );
}

#[test]
#[ignore = "needs the right to make namespaces; contrib/test runs it"]
fn tcp_joins_two_first_processes() {
    let flags = format!("{OWN_PIDS} --mount-proc --ipc");
    let start = || contained(&flags, "true", super::workout::plain, "TLS=tcp");
    run_pair(start(), start());
}

#[test]
#[ignore = "needs the right to make namespaces; contrib/test runs it"]
fn networks_that_nothing_joins_are_named() {
    let refused: gtest::child::Role = |settings, channel| {
        let worker = worker(settings);
        let error = worker.connect(&channel.swap_addresses(&worker)).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.to_string().contains("another network namespace"), "{error}");
    };
    let setup = "PATH=$PATH:/usr/sbin:/sbin ip link set lo up";
    let mut pair = [(); 2].map(|()| contained("--map-root-user --net", setup, refused, ""));
    let [one, other] = &mut pair;
    introduce(one, other);
    pair.iter_mut().for_each(|child| child.await_success(nap));
}
