//! Floods of messages that nothing receives: bounded, and with nothing lost.

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload};

use crate::am::inbox;

/// With the 128 KiB that each peer may always have, a peer gets about 640 KiB.
const SMALL_BUDGET: &str = "UNEXPECTED_BUDGET=384K UNEXPECTED_HEADERS=256K LOG_LEVEL=error";

/// Waits until all that can arrive has: answers overtake nothing that has been sent, so a few
/// round trips with no news show it.
fn settle(pair: &Pair, mut count: impl FnMut() -> usize) -> usize {
    let (_mapping, key) =
        pair.map(false, 8, ucp::MapOptions::default().atomics(ucp::AtomicMode::Cpu));
    let mut history = Vec::new();
    while history.len() < 4 || history[history.len() - 4] != history[history.len() - 1] {
        pair.done(pair.endpoint.atomic_fetch(&key, key.start(), ucp::Atomic::Add(1u64))).unwrap();
        history.push(count());
    }
    count()
}

fn a_flood_waits_at_its_sender_and_then_arrives_in_order(settings: &str) {
    const COUNT: u64 = 3000;
    let pair = Pair::new(&format!("{settings} {SMALL_BUDGET} RMA_SCHEME=am"));
    let sends: Vec<_> =
        (0..COUNT).map(|tag| pair.endpoint.tag_send(tag, payload(tag, 48))).collect();
    let has_arrived = |tag: &u64| pair.receiver().tag_probe(*tag, EXACT).is_some();
    let arrived = settle(&pair, || (0..COUNT).take_while(has_arrived).count());
    assert!((400..=(640 << 10) / 256).contains(&arrived), "{arrived}");
    assert_eq!(pair.endpoint.error(), None);

    for tag in 0..COUNT {
        let (info, bytes) = pair.received(pair.receiver().tag_recv(0, 0, Vec::with_capacity(48)));
        assert_eq!(info.unwrap().tag, tag);
        assert_same(&bytes, &payload(tag, 48));
    }
    sends.into_iter().for_each(|send| pair.sent(send).0.unwrap());
    // Payloads go eagerly again.
    settle(&pair, || 0);
    pair.sent(pair.endpoint.tag_send(1, "")).0.unwrap();
}

fn past_the_budget_only_headers_travel_so_a_later_message_gets_through(settings: &str) {
    let pair = Pair::new(&format!("{settings} {SMALL_BUDGET} RNDV_THRESH=inf"));
    let sends: Vec<_> =
        (0..200).map(|tag| pair.endpoint.tag_send(tag, payload(tag, 8000))).collect();
    let last = pair.receiver().tag_recv(199, EXACT, Vec::with_capacity(8000));
    assert_same(&pair.received(last).1, &payload(199, 8000));
    let eager = sends.iter().filter(|send| send.is_complete()).count();
    assert!((15..=(384 << 10) / 8000 + 2).contains(&eager), "{eager}");

    // Another peer still has its minimum.
    let other = pair.sender.connect(pair.receiver().address()).unwrap();
    (0..10).for_each(|_| pair.sent(other.tag_send(500, vec![0; 8000])).0.unwrap());
}

fn the_budget_covers_streams_and_kept_active_messages(settings: &str) {
    let pair = Pair::new(&format!("{settings} {SMALL_BUDGET} RMA_SCHEME=am"));
    let (back, bytes) = (pair.back(), payload(1, 1 << 20));
    let sends: Vec<_> =
        bytes.chunks(8192).map(|part| pair.endpoint.stream_send(part.to_vec())).collect();
    let sent = settle(&pair, || sends.iter().filter(|send| send.is_complete()).count());
    assert!((15..=80).contains(&sent), "{sent}");
    assert_same(&pair.read(back.stream_recv_exact(vec![0; 1 << 20])).1, &bytes);

    let inbox = inbox(pair.receiver(), 1);
    (0..128).for_each(|_| {
        drop(pair.endpoint.am_send_with(1, b"", vec![0; 8192], ucp::AmOptions::EAGER))
    });
    let mut seen = settle(&pair, || inbox.borrow().len());
    assert!((15..=80).contains(&seen), "{seen}");
    seen = 0;
    pair.until("the rest", || {
        seen += inbox.take().len();
        seen == 128
    });
}

fn a_stream_with_a_receive_passes_a_full_budget(settings: &str) {
    let pair = Pair::new(&format!("{settings} {SMALL_BUDGET} RNDV_THRESH=inf"));
    let _sends: Vec<_> = (0..100).map(|tag| pair.endpoint.tag_send(tag, vec![0; 8000])).collect();
    pair.arrived(99);
    let (back, bytes) = (pair.back(), payload(1, 1 << 20));
    let _send = pair.endpoint.stream_send(bytes.clone());
    assert_same(&pair.read(back.stream_recv_exact(vec![0; 1 << 20])).1, &bytes);
}

fn a_flush_and_a_close_wait_for_a_stream_that_messages_have_passed(settings: &str) {
    let pair = Pair::new(&format!("{settings} {SMALL_BUDGET}"));
    let (back, bytes) = (pair.back(), payload(1, 1 << 20));
    bytes.chunks(8192).for_each(|part| drop(pair.endpoint.stream_send(part.to_vec())));
    let (flush, _later) = (pair.endpoint.flush(), pair.endpoint.tag_send(1, "later"));
    pair.received(pair.receiver().tag_recv(1, EXACT, [0; 5])).0.unwrap();
    assert!(!flush.is_complete());
    let close = pair.endpoint.clone().close();
    assert_same(&pair.read(back.stream_recv_exact(vec![0; 1 << 20])).1, &bytes);
    assert_eq!((pair.done(flush), pair.done(close)), (Ok(()), Ok(())));
}

#[test]
fn credit_that_idle_peers_hold_leaves_half_the_budget() {
    const LEN: usize = 8000;
    let pair = Pair::new("TLS=sm UNEXPECTED_BUDGET=8M UNEXPECTED_HEADERS=1M RNDV_THRESH=inf");
    let ask_and_fall_idle = |_| {
        let endpoint = pair.sender.connect(pair.receiver().address()).unwrap();
        for _ in 0..10 {
            let receive = pair.receiver().tag_recv(0, EXACT, vec![0; LEN]);
            pair.sent(endpoint.tag_send(0, vec![0; LEN])).0.unwrap();
            pair.received(receive).0.unwrap();
        }
        endpoint
    };
    let _idle: Vec<_> = (0..100).map(ask_and_fall_idle).collect();
    for _ in 0..(3 << 20) / LEN {
        pair.sent(pair.endpoint.tag_send(1, vec![0; LEN])).0.unwrap();
    }
}

#[test]
fn a_flood_that_is_received_slowly_soon_gets_room_for_headers_again() {
    const COUNT: u64 = 40_000;
    let pair = Pair::new(
        "TLS=sm UNEXPECTED_BUDGET=384K UNEXPECTED_HEADERS=8M LOG_LEVEL=error RMA_SCHEME=am",
    );
    (0..COUNT).for_each(|tag| drop(pair.endpoint.tag_send(tag, [0; 48])));
    let has_arrived = |tag: &u64| pair.receiver().tag_probe(*tag, EXACT).is_some();
    let next = settle(&pair, || (0..COUNT).take_while(has_arrived).count()) as u64;
    assert!(next < COUNT, "the flood did not reach the cap");
    // These rounds free a sixth of what a payload needs.
    let has_come = (0..30).any(|_| {
        (0..130).for_each(|_| _ = pair.received(pair.receiver().tag_recv(0, 0, [0; 48])));
        std::thread::sleep(std::time::Duration::from_millis(25));
        has_arrived(&next)
    });
    assert!(has_come);
}

between_workers!(""[a_flush_and_a_close_wait_for_a_stream_that_messages_have_passed]);

on_every_transport!("" [
    a_stream_with_a_receive_passes_a_full_budget,
    a_flood_waits_at_its_sender_and_then_arrives_in_order,
    past_the_budget_only_headers_travel_so_a_later_message_gets_through,
    the_budget_covers_streams_and_kept_active_messages,
]);
