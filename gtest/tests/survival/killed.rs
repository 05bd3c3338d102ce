//! Peers that are killed.

use gtest::DEADLINE;
use gtest::child::{Channel, Child};
use gtest::workers::{EXACT, worker};
use ucp::Status;

fn receive_one_and_stall(settings: &str, parent: &mut Channel) {
    let worker = worker(settings);
    parent.swap_addresses(&worker);
    assert!(worker.tag_recv(0, EXACT, [0]).wait_for(DEADLINE));
    parent.tell("stalled");
    parent.stall();
}

fn an_unmatched_send_fails(settings: &str) {
    let worker = worker(settings);
    let mut peer = Child::start(receive_one_and_stall, settings);
    let endpoint = worker.connect(&peer.swap_addresses(&worker)).unwrap();
    drop(endpoint.tag_send(0, [0]));
    peer.hear_during(|| _ = worker.progress());
    let send = endpoint.tag_send(1, vec![0; 1 << 20]);
    peer.kill();
    assert!(send.wait_for(DEADLINE));
    assert_eq!(send.wait().0.unwrap_err().status(), Status::ConnectionReset);
}

gtest::for_each_variant! {
    [shm: "TLS=sm", tcp: "TLS=tcp"]
    [an_unmatched_send_fails]
}
