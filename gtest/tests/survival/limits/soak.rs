//! One worker, and peers that join and leave it in every way, for a long time.

use std::time::{Duration, Instant};

use gtest::child::{Channel, Child};
use gtest::host::{descriptors_of, mappings_of, resident};
use gtest::workers::worker;
use ucp::{Listener, Worker};

use super::MIB;
use super::workout::{LONG, drive, finish, meet, work_out};

/// Peers that are there at once.
const CROWD: usize = 3;
/// Enough for each transport, way of joining and way of leaving to have met each other.
const CYCLE: usize = 16;

fn guest(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let peer = match String::from_utf8(channel.hear()).unwrap().parse() {
        Ok(listener) => worker.connect_to_listener(listener, b"").unwrap(),
        Err(_) => meet(&worker, channel),
    };
    work_out(&worker, &peer);
    let _unmatched = (peer.tag_send(0, vec![0; LONG]), peer.tag_send(0, "eager"));
    channel.tell("done");
    match &channel.hear()[..] {
        b"exit" => std::process::exit(0),
        b"abort" => peer.abort(),
        _ => {}
    }
}

/// Has the peer with this `number` join, work out, and stay with transfers under way both ways.
fn welcome(worker: &Worker, listener: &Listener, number: usize) -> impl FnOnce(&Worker) + use<> {
    let mut child = Child::start(guest, ["", "TLS=tcp"][number % 2]);
    let peer = if (number / 2).is_multiple_of(2) {
        child.tell("by address");
        meet(worker, &mut child)
    } else {
        child.tell(listener.local_addr().to_string());
        let mut request = None;
        drive(worker, || {
            request = listener.next_request();
            request.is_some()
        });
        worker.accept(request.unwrap()).unwrap()
    };
    work_out(worker, &peer);
    drive(worker, || child.has_news());
    let send = peer.tag_send(1, worker.context().allocate(LONG).unwrap());
    move |worker| {
        match ["kill", "exit", "abort", "drop"][number / 4 % 4] {
            "kill" => child.kill(),
            way => child.tell(way),
        }
        assert!(finish!(worker, send).0.is_err());
        child.await_end(gtest::child::nap);
    }
}

/// Its descriptors and shared mappings.
fn holdings() -> (usize, usize) {
    let shared = mappings_of("self").into_iter().filter(|(_, name)| name.contains("memfd:"));
    (descriptors_of("self").len(), shared.count())
}

/// `plan` is the seconds to go on for, and the milliseconds between one peer and the next.
fn host(plan: &str, _: &mut Channel) {
    let (time, pace) = plan.split_once(' ').unwrap();
    let (time, pace) =
        (Duration::from_secs(time.parse().unwrap()), Duration::from_millis(pace.parse().unwrap()));
    let worker = worker("");
    let listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let (alone, mut peers) = (holdings(), 0);
    let mut cycle = |pace| {
        let mut crowd = std::collections::VecDeque::new();
        for _ in 0..CYCLE {
            crowd.push_back(welcome(&worker, &listener, peers));
            peers += 1;
            if crowd.len() == CROWD {
                crowd.pop_front().unwrap()(&worker);
            }
            std::thread::sleep(pace);
        }
        crowd.into_iter().for_each(|dismiss| dismiss(&worker));
        drive(&worker, || holdings() == alone);
        while worker.tag_claim(0, 0).is_some() {}
    };
    // The first brings pools and tables to their size.
    cycle(Duration::ZERO);
    let measure = || (mappings_of("self").len(), resident());
    let (before, start) = (measure(), Instant::now());
    cycle(pace);
    while start.elapsed() < time {
        cycle(pace);
    }
    let after = measure();
    println!(
        "{peers} peers in {:?}: descriptors and shared mappings {alone:?} to {:?}, all mappings \
         and resident bytes {before:?} to {after:?}",
        start.elapsed(),
        holdings()
    );
    // Which buffers a run of transfers leaves for reuse depends on its timing.
    assert!(after.0 <= before.0 + 2 && after.1 <= before.1 + 2 * MIB, "{before:?} to {after:?}");
}

#[test]
fn peers_come_and_go() {
    Child::run(host, "0 0");
}

#[test]
#[ignore = "takes ten minutes"]
fn peers_come_and_go_for_ten_minutes() {
    let mut host = Child::start(host, "600 250");
    host.stall();
    host.await_success(gtest::child::nap);
}
