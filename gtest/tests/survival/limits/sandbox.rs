//! System calls that a container's profile denies.

use gtest::child::Channel;
use gtest::host::deny;
use gtest::workers::worker;
use gtest::{assert_same, payload};
use ucp::MapOptions;

use super::MIB;
use super::workout::{finish, meet, plain, run_roles, swap, work_out};

fn deny_cma(errno: libc::c_int) {
    deny(libc::SYS_process_vm_readv, errno);
    deny(libc::SYS_process_vm_writev, errno);
}

/// The default, and with every long message read by its receiver.
const SCHEMES: [&str; 2] = ["", "RNDV_SCHEME=get_zcopy"];

fn denied_from_the_start(settings: &str, channel: &mut Channel) {
    deny_cma(libc::ENOSYS);
    let worker = worker(settings);
    assert_eq!(work_out(&worker, &meet(&worker, channel)), "shm");
}

fn denied_before_connecting(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    deny_cma(libc::EPERM);
    work_out(&worker, &meet(&worker, channel));
}

#[test]
fn cma_is_denied_before_wireup() {
    for settings in SCHEMES {
        run_roles(denied_from_the_start, plain, settings);
        run_roles(denied_from_the_start, denied_from_the_start, settings);
        run_roles(denied_before_connecting, plain, settings);
    }
}

fn denied_once_it_has_worked(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let (peer, bytes) = (meet(&worker, channel), payload(1, 4 * MIB));
    let mapping = worker.context().map_owned(bytes.clone(), MapOptions::default()).unwrap();
    let key = peer.unpack_key(&swap(&worker, &peer, mapping.pack_key())).unwrap();
    let get = || peer.get(&key, key.start(), bytes.len(), vec![0; bytes.len()]);
    let cma_lane = || peer.describe().lines().find(|l| l.contains("cma/")).unwrap().to_string();
    assert_same(&finish!(&worker, get()).1, &bytes);
    assert!(!cma_lane().contains("not connected"), "{}", cma_lane());

    deny_cma(libc::EPERM);
    if !settings.is_empty() {
        // So that a message, and not a get, is the first to find out.
        work_out(&worker, &peer);
    }
    let gets = [get(), get(), get()];
    finish!(&worker, peer.flush()).unwrap();
    assert!(gets.iter().all(|get| get.is_complete()));
    gets.into_iter().for_each(|get| assert_same(&get.wait().1, &bytes));
    assert!(cma_lane().contains("dropped"), "{}", cma_lane());
    work_out(&worker, &peer);
}

#[test]
fn cma_is_denied_after_wireup() {
    for settings in SCHEMES {
        run_roles(denied_once_it_has_worked, denied_once_it_has_worked, settings);
    }
}

fn without_userfaultfd(settings: &str, channel: &mut Channel) {
    deny(libc::SYS_userfaultfd, libc::EPERM);
    plain(settings, channel);
}

fn userfaultfd_is_denied(settings: &str) {
    run_roles(without_userfaultfd, without_userfaultfd, settings);
}

between_processes!([userfaultfd_is_denied]);

#[test]
fn memfd_is_denied() {
    let denied: gtest::child::Role = |settings, channel| {
        deny(libc::SYS_memfd_create, libc::EPERM);
        let worker = worker(settings);
        assert_eq!(work_out(&worker, &meet(&worker, channel)), "tcp");
    };
    run_roles(denied, plain, "");
}
