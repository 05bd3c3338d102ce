//! What only shm does: many quiet peers, and memory that follows traffic.

use std::time::Duration;

use gtest::interfaces::{Pair, Side};
use gtest::{for_a_while, payload, until};
use ucs::Status;
use uct::{Event, Started};

use crate::conformance::send;

const SHM: &str = r"TLS=\shm";

#[test]
fn more_peers_than_are_polled_all_get_through_in_order() {
    let mut hub = Side::open(SHM, false);
    let connect = |_| {
        let mut peer = Side::open(SHM, false);
        let endpoint = peer.interface.connect(&hub.interface.address()).unwrap();
        (peer, endpoint)
    };
    let mut peers: Vec<_> = (0..70).map(connect).collect();
    // The pauses let rings go from hot to cold.
    for round in 0..6 {
        for ((peer, endpoint), id) in
            peers.iter_mut().zip(0..).filter(|(_, id)| (id + round) % 3 != 0)
        {
            assert_eq!(
                peer.interface.am_short(*endpoint, id, round.into(), &[]),
                Ok(Started::Done)
            );
        }
        for_a_while(Duration::from_millis(12 * u64::from(round)), || _ = hub.progress());
    }
    until("the messages", || hub.progress() == 0 && hub.seen.messages.len() == 70 * 4);
    for id in 0..70 {
        let rounds: Vec<_> =
            hub.seen.messages.iter().filter(|m| m.1 == id).map(|m| m.2[0]).collect();
        assert_eq!(rounds, (0..6).filter(|round| (id + round) % 3 != 0).collect::<Vec<_>>());
    }
}

/// The resident KiB of the mapping that holds `address`.
fn resident_kib(address: usize) -> usize {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(
            (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
                .contains(&address),
        )
    };
    let mut lines = smaps.lines().skip_while(|line| holds(line) != Some(true));
    lines
        .find_map(|line| line.strip_prefix("Rss:"))
        .unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse()
        .unwrap()
}

#[test]
fn a_ring_grows_with_a_burst_and_gives_its_pages_back_when_idle() {
    let (mut pair, page_kib) = (Pair::new(SHM), rustix::param::page_size() / 1024);
    let (mut ring, mut count) = (0, 0);
    while send(&mut pair.near.interface, pair.endpoint, 1, &payload(count, 4000)).is_ok() {
        count += 1;
    }
    until("the burst", || {
        pair.far().interface.progress(|event| {
            if let Event::Message { data, .. } = event {
                (ring, count) = (data.as_ptr().addr(), count - 1);
            }
        });
        count == 0
    });
    pair.run(|interface, endpoint| send(interface, endpoint, 1, &[1])).map(drop).unwrap();
    assert!(resident_kib(ring) >= 240);
    pair.until("the pages to go", |_| {
        std::thread::sleep(Duration::from_millis(50));
        resident_kib(ring) <= 2 * page_kib
    });
    pair.run(|interface, endpoint| send(interface, endpoint, 2, &payload(7, 30_000)))
        .map(drop)
        .unwrap();
    pair.until("a later message", |pair| pair.far().seen.messages.len() == 2);
    gtest::assert_same(&pair.far().seen.messages[1].2, &payload(7, 30_000));
}

#[test]
fn rings_stay_within_the_budget() {
    let mut sender = Side::open(r"TLS=\shm SHM_RING_BUDGET=512k", false);
    let receiver = Side::open(SHM, false);
    let mut buffered = 0;
    for _ in 0..20 {
        let endpoint = sender.interface.connect(&receiver.interface.address()).unwrap();
        let before = buffered;
        while send(&mut sender.interface, endpoint, 1, &[0; 1000]).is_ok() {
            buffered += 1000;
        }
        assert!(buffered > before, "a peer was left with no room at all");
    }
    assert!(
        (400_000..(512 << 10) + 20 * rustix::param::page_size()).contains(&buffered),
        "{buffered}"
    );
}

#[test]
fn arming_needs_an_interface_that_was_opened_for_it() {
    assert_eq!(Side::open(SHM, false).interface.arm(), Err(Status::Unsupported));
}

#[test]
fn a_connect_takes_the_peers_channel_that_waits_unless_that_is_closed() {
    let [mut first, mut second] = [(); 2].map(|()| Side::open(SHM, false));
    let [closed, open] = [(); 2].map(|()| first.interface.connect(&second.interface.address()));
    first.interface.close(closed.unwrap());
    let back = [(); 2].map(|()| second.interface.connect(&first.interface.address()).unwrap());
    for (endpoint, id) in back.into_iter().zip(1..) {
        assert_eq!(second.interface.am_short(endpoint, id, 0, &[]), Ok(Started::Done));
    }
    until("both messages", || first.progress() == 0 && first.seen.messages.len() == 2);
    first.seen.messages.sort_by_key(|message| message.1);
    assert_eq!(first.seen.messages[0].0, open.unwrap());
    assert_eq!(first.seen.accepted, [first.seen.messages[1].0]);
}
