//! Two hosts that are network namespaces of the test's own, joined by two rails.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::mpsc::channel;

use gtest::workers::{EXACT, worker};
use gtest::{DEADLINE, assert_same, payload, until};
use rustix::thread::gettid;

use crate::wireup::is_ready;

const SETTINGS: &str = "TLS=all NET_DEVICES=all";
const LEN: usize = 16 << 20;

/// Runs `ip` in this thread's namespace, once for each line.
fn ip(lines: &str) {
    for line in lines.lines() {
        assert!(
            Command::new("ip").args(line.split_whitespace()).status().unwrap().success(),
            "ip {line}"
        );
    }
}

/// Moves this thread to a new namespace that has nothing in it.
fn become_a_host() {
    // SAFETY: it changes only which network this thread sees.
    let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
    assert_eq!(result, 0, "contrib/test gives this test the right");
    ip("link set lo up");
}

/// Brings up this host's ends of the rails, and devices that lead nowhere: one with the same
/// address on both hosts, and perhaps one that looks like a third rail and sorts first.
fn configure(host: u8, has_decoy: bool) {
    let mut devices = vec![
        ("rail1", format!("10.1.0.{host}")),
        ("rail2", format!("10.2.0.{host}")),
        ("bridge", "172.17.0.1".into()),
    ];
    devices.extend(has_decoy.then(|| ("decoy", format!("10.9.0.{host}"))));
    for (name, address) in &devices {
        if !name.starts_with("rail") {
            ip(&format!("link add {name}0 type veth peer name {name}1\nlink set {name}1 up"));
        }
        let name = if name.starts_with("rail") { name.to_string() } else { format!("{name}0") };
        ip(&format!("addr add {address}/24 dev {name}\nlink set {name} up"));
    }
    until("the devices to come up", || {
        format!("{:?}", worker(SETTINGS).address()).matches("tcp/").count() == devices.len() + 1
    });
}

fn bytes_sent(device: &str) -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let line = table.lines().find(|line| line.trim_start().starts_with(device)).unwrap();
    line.split_whitespace().nth(9).unwrap().parse().unwrap()
}

fn a_long_message_takes_both_rails(has_decoy: bool) {
    let ((tell_id, far_id), (tell_wired, wired)) = (channel(), channel());
    let ((tell_near, near_address), (tell_far, far_address)) =
        (channel(), channel::<ucp::Address>());
    let far = std::thread::spawn(move || {
        become_a_host();
        tell_id.send(gettid().as_raw_nonzero()).unwrap();
        wired.recv_timeout(DEADLINE).unwrap();
        configure(2, has_decoy);
        let worker = worker(SETTINGS);
        tell_far.send(worker.address().clone()).unwrap();
        let endpoint = worker.connect(&near_address.recv_timeout(DEADLINE).unwrap()).unwrap();
        let first = endpoint.tag_send(1, "queued while connecting");
        let receive = worker.tag_recv(2, EXACT, Vec::with_capacity(LEN));
        assert!(first.wait_for(DEADLINE) && receive.wait_for(DEADLINE));
        assert_same(&receive.wait().1, &payload(2, LEN));
        assert!(worker.tag_recv(3, EXACT, [0]).wait_for(DEADLINE));
    });
    become_a_host();
    let id = far_id.recv_timeout(DEADLINE).unwrap();
    ["rail1", "rail2"]
        .iter()
        .for_each(|rail| ip(&format!("link add {rail} type veth peer name {rail} netns {id}")));
    tell_wired.send(()).unwrap();
    configure(1, has_decoy);
    let worker = worker(SETTINGS);
    tell_near.send(worker.address().clone()).unwrap();
    let endpoint = worker.connect(&far_address.recv_timeout(DEADLINE).unwrap()).unwrap();
    let first = worker.tag_recv(1, EXACT, Vec::with_capacity(30));
    until("the rails", || worker.progress() == 0 && first.is_complete() && is_ready(&endpoint));
    assert_eq!(first.wait().1, b"queued while connecting");

    let send = endpoint.tag_send(2, payload(2, LEN));
    assert!(send.wait_for(DEADLINE) && send.wait().0.is_ok());
    let sent = ["rail1", "rail2"].map(bytes_sent);
    println!("the rails sent {sent:?} bytes for {LEN}");
    assert!(sent.iter().all(|&bytes| bytes >= LEN / 2), "{sent:?}\n{}", endpoint.describe());
    let rows = endpoint.counters().traffic.into_iter();
    let stripes = rows.filter(|row| row.protocol == ucp::Protocol::RendezvousSend);
    let mut stripes: Vec<_> = stripes.map(|row| (row.lane, row.bytes as usize)).collect();
    stripes.sort();
    assert_eq!(stripes, [("tcp/rail1".into(), LEN / 2), ("tcp/rail2".into(), LEN / 2)]);
    assert!(endpoint.tag_send(3, [0]).wait_for(DEADLINE));
    far.join().unwrap();
}

#[test]
#[ignore = "needs the right to make network namespaces; contrib/test gives it"]
fn hosts_whose_dead_ends_share_an_address_use_both_rails() {
    a_long_message_takes_both_rails(false);
}

#[test]
#[ignore = "needs the right to make network namespaces; contrib/test gives it"]
fn a_device_that_only_looks_like_a_rail_is_found_out() {
    a_long_message_takes_both_rails(true);
}
