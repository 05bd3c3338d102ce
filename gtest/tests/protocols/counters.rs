//! Counters, to the message and the byte.

use std::cell::RefCell;
use std::rc::Rc;

use gtest::payload;
use gtest::workers::{EXACT, Pair};
use ucp::Protocol::{self, *};
use ucp::{Counters, MapOptions};

use crate::LONG;

on_every_transport!("RNDV_THRESH=200k RNDV_SCHEME=am RMA_SCHEME=am ATOMIC_MODE=cpu" [
    each_protocol_of_the_main_lane_is_counted,
    what_is_unexpected_is_counted_until_it_is_received,
]);

fn rows(counters: &Counters) -> Vec<(&str, Protocol, u64, usize)> {
    let rows = counters.traffic.iter();
    rows.map(|row| (&*row.lane, row.protocol, row.messages, row.bytes as usize)).collect()
}

fn transfer(pair: &Pair, len: usize) {
    let receive = pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(len));
    pair.sent(pair.endpoint.tag_send(1, payload(1, len))).0.unwrap();
    pair.received(receive).0.unwrap();
}

/// Two puts of 100 bytes, a get of 50, and atomics of 8 and 4.
fn reach_into(pair: &Pair, allocated: bool) {
    let (mapping, key) = pair.map(allocated, 4096, MapOptions::default());
    let (endpoint, address) = (&pair.endpoint, mapping.start());
    for _ in 0..2 {
        pair.sent(endpoint.put(&key, address, payload(1, 100))).0.unwrap();
    }
    pair.read(endpoint.get(&key, address, 50, Vec::with_capacity(50))).0.unwrap();
    pair.done(endpoint.atomic(&key, address, ucp::Atomic::Add(1u64))).unwrap();
    pair.done(endpoint.atomic_fetch(&key, address, ucp::Atomic::Add(1u32))).unwrap();
    pair.flush().unwrap();
}

fn each_protocol_of_the_main_lane_is_counted(settings: &str) {
    let pair = Pair::new(settings);
    assert_eq!(pair.endpoint.counters(), Counters::default());
    // Enough to ask for credit, first from a queue and then with no request.
    (0..600).for_each(|_| transfer(&pair, 8));
    [0, 100_000, LONG, LONG].into_iter().for_each(|len| transfer(&pair, len));
    pair.receiver().set_am_handler(2, drop);
    for (header, len) in [(&b""[..], 10), (b"abc", 20)] {
        pair.sent(pair.endpoint.am_send(2, header, payload(2, len))).0.unwrap();
    }
    for len in [5, 0, 100_000] {
        pair.sent(pair.endpoint.stream_send(payload(3, len))).0.unwrap();
    }
    reach_into(&pair, false);

    let counters = pair.endpoint.counters();
    let lane = &*counters.traffic[0].lane;
    assert!(pair.endpoint.describe().starts_with(&format!("lanes:\n  {lane}")), "{lane}");
    let expected = [
        (lane, Eager, 604, 4800 + 100_000 + 33),
        (lane, Rendezvous, 2, 2 * LONG),
        (lane, RendezvousSend, 2, 2 * LONG),
        (lane, Stream, 2, 100_005),
        (lane, SoftwarePut, 2, 200),
        (lane, SoftwareGet, 1, 50),
        (lane, SoftwareAtomic, 2, 12),
    ];
    assert_eq!(rows(&counters), expected);
    assert_eq!(rows(&pair.sender.counters()), expected);
}

fn what_is_unexpected_is_counted_until_it_is_received(settings: &str) {
    let pair = Pair::new(settings);
    let (back, kept) = (pair.back(), Rc::new(RefCell::new(None)));
    let held = |counters: Counters| (counters.unexpected_messages, counters.unexpected_bytes);
    let assert_held = |expected| {
        assert_eq!((held(pair.receiver().counters()), held(back.counters())), (expected, expected));
    };
    let keeper = kept.clone();
    pair.receiver().set_am_handler(2, move |message| drop(keeper.replace(Some(message))));
    let _sends = (
        pair.endpoint.stream_send(payload(0, 30)),
        pair.endpoint.am_send(2, b"abc", payload(0, 4)),
        [(1, 100), (2, 5000), (3, LONG)]
            .map(|(tag, len)| pair.endpoint.tag_send(tag, vec![0; len])),
    );
    pair.arrived(3);
    assert_held((4, 5134));
    drop(kept.take().unwrap());
    pair.read(back.stream_recv(Vec::with_capacity(10))).0.unwrap();
    assert_held((3, 5120));
    for (tag, left) in [(2, (2, 120)), (3, (1, 120)), (1, (0, 20))] {
        pair.received(pair.receiver().tag_recv(tag, EXACT, Vec::with_capacity(LONG))).0.unwrap();
        assert_held(left);
    }
}

#[test]
fn a_read_is_counted_by_its_receiver_and_mapped_memory_by_nobody() {
    let pair = Pair::new("TLS=sm RNDV_THRESH=200k RNDV_SCHEME=get_zcopy");
    transfer(&pair, LONG);
    reach_into(&pair, true);
    assert_eq!(rows(&pair.sender.counters()), [("shm/memory", Rendezvous, 1, LONG)]);
    assert_eq!(rows(&pair.receiver().counters()), [("cma/memory", RendezvousRead, 1, LONG)]);

    // Long enough for one copy by the kernel to beat two by the workers.
    let len = 16 << 20;
    let (mapping, key) = pair.map(false, len, MapOptions::default());
    pair.read(pair.endpoint.get(&key, mapping.start(), len, Vec::with_capacity(len))).0.unwrap();
    assert_eq!(rows(&pair.endpoint.counters())[1..], [("cma/memory", Get, 1, len)]);
}

#[test]
fn endpoints_are_counted_apart_and_their_traffic_outlasts_them() {
    let mut pair = Pair::new("TLS=tcp");
    let other = gtest::workers::worker("TLS=tcp");
    let second = pair.sender.connect(other.address()).unwrap();
    transfer(&pair, 10);
    let send = second.tag_send(1, "abc");
    pair.until("a send", || other.progress() == 0 && send.is_complete());
    assert_eq!(rows(&second.counters()), [("tcp/lo", Eager, 1, 3)]);
    second.abort();

    drop(pair.take_receiver());
    pair.until("the failure", || pair.endpoint.error().is_some());
    assert_eq!(rows(&pair.endpoint.counters()), [("tcp/lo", Eager, 1, 10)]);
    assert_eq!(rows(&pair.sender.counters()), [("tcp/lo", Eager, 2, 13)]);
}

#[test]
#[ignore = "needs an adapter; contrib/test-rdma runs it"]
fn rdma_operations_and_the_cache_are_counted() {
    let pair = Pair::new(&gtest::rdma_settings("ZCOPY_THRESH=8k RCACHE_MAX_REGIONS=1"));
    reach_into(&pair, false);
    let counters = pair.endpoint.counters();
    let lane = &*counters.traffic[0].lane;
    assert!(lane.ends_with(&gtest::rdma_device()), "{lane}");
    let expected = [(lane, Put, 2, 200), (lane, Get, 1, 50), (lane, Atomic, 2, 12)];
    assert_eq!(rows(&counters), expected);

    let (mapping, key) = pair.map(false, LONG, MapOptions::default());
    // Apart, so that their regions do not merge.
    let (first, second) = (&*payload(1, 4 * LONG).leak(), &*payload(2, 4 * LONG).leak());
    for buffer in [first, first, first, second] {
        pair.sent(pair.endpoint.put(&key, mapping.start(), &buffer[..LONG])).0.unwrap();
    }
    let (before, after) = (counters.cache, pair.sender.counters().cache);
    assert_eq!((before.misses, after.hits, after.misses, after.evictions), (0, 2, 2, 1));
}
