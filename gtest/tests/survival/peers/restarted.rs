//! A peer is killed and started again.

use gtest::child::{Channel, Child, nap};
use gtest::workers::{EXACT, sleep_until};
use gtest::{DEADLINE, assert_same};
use ucp::{Address, Atomic, Error, Status, Worker};

use super::side::{BYTES, LONG, Side, connect_and_stall};

/// Why nothing can be sent to `address`.
pub(super) fn refusal(worker: &Worker, address: &Address) -> Error {
    let send = worker.connect(address).map(|stale| stale.tag_send_sync(1, "stale"));
    let outcome = send.and_then(|send| {
        sleep_until(worker, || send.is_complete());
        send.wait().0
    });
    outcome.unwrap_err()
}

/// A child that maps what its earlier self did, and sees that only the new address reaches it.
fn live_again(settings: &str, parent: &mut Channel) {
    let side = Side::meet(settings, parent);
    parent.hear();
    parent.tell(side.mappings[1].pack_key());
    let receive = side.worker.tag_recv(1, EXACT, [0; 5]);
    sleep_until(&side.worker, || receive.is_complete());
    assert_eq!(&receive.wait().1, b"fresh");
    for mapping in &side.mappings {
        let mut bytes = vec![1; LONG + 8];
        mapping.read(0, &mut bytes).unwrap();
        assert_same(&bytes, &[&BYTES[..], &[0; 8]].concat());
    }
}

pub(super) fn restart(settings: &str, peers_settings: &str) {
    let mut peer = Child::start(connect_and_stall, peers_settings);
    let old = Side::meet_fully(settings, &mut peer);
    peer.hear();
    peer.kill();
    old.await_failure(Status::ConnectionReset);
    let worker = &old.worker;
    assert_eq!(refusal(worker, &old.peer).status(), Status::Unreachable);

    let mut peer = Child::start(live_again, peers_settings);
    let endpoint = worker.connect(&peer.swap_addresses(worker)).unwrap();
    for mapping in &old.mappings {
        peer.tell(mapping.pack_key());
        peer.hear();
    }
    peer.tell("go on");
    let fresh = endpoint.unpack_key(&peer.hear()).unwrap();
    let error = refusal(worker, &old.peer);
    let is_refused = [Status::Unreachable, Status::Rejected].contains(&error.status());
    assert!(is_refused, "{error:?}");

    for key in &old.keys {
        let (start, word) = (key.start(), key.start() + LONG as u64);
        let get = endpoint.get(key, start, LONG, Vec::with_capacity(LONG));
        let fetch = endpoint.atomic_fetch(key, word, Atomic::Add(1u64));
        drop(endpoint.put(key, start, vec![1; LONG]));
        let flush = endpoint.flush();
        sleep_until(worker, || get.is_complete() && fetch.is_complete() && flush.is_complete());
        for result in [get.wait().0.map(drop), fetch.wait().map(drop), flush.wait()] {
            assert_eq!(result.unwrap_err().status(), Status::InvalidAddress);
        }
    }
    let get = endpoint.get(&fresh, fresh.start(), LONG, Vec::with_capacity(LONG));
    assert!(get.wait_for(DEADLINE));
    assert_same(&get.wait().1, &BYTES);
    drop(endpoint.tag_send(1, "fresh"));
    peer.await_success(|| {
        worker.progress();
        nap();
    });
}

fn a_restarted_peer_refuses_its_old_address_and_keys(settings: &str) {
    restart(settings, settings);
}

on_every_transport!([a_restarted_peer_refuses_its_old_address_and_keys]);
