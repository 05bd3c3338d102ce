//! What the library takes from its process: heap allocations and descriptors. These tests count
//! what is global, so they have a program of their own.
#![allow(unsafe_code)]

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gtest::allocations::{Counting, allocations};
use gtest::workers::{EXACT, Pair, worker};
use gtest::{for_a_while, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use ucp::{Iov, Status};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `round` until the queues have reached their size, and then counts.
fn allocations_when_steady(mut round: impl FnMut(u64)) -> u64 {
    let first = allocations();
    (0..300).for_each(&mut round);
    let warm = allocations();
    assert!(warm > first, "the allocator is not counting");
    (300..3000).for_each(round);
    allocations() - warm
}

fn small_messages_allocate_nothing(settings: &str) {
    const WINDOW: usize = 40;
    let (_alone, pair) = (alone(), Pair::new(settings));
    let mut sinks: Vec<_> = (0..WINDOW).map(|_| Vec::with_capacity(1000)).collect();
    let (mut sends, mut receives) = (Vec::with_capacity(WINDOW), Vec::with_capacity(WINDOW));
    let mut scattered = Some((Iov::new(vec![[1; 9]; 3]), Iov::new(vec![[0; 14]; 2])));
    let count = allocations_when_steady(|round| {
        let (expected, sync, reversed) = (round % 2 == 0, round % 3 == 0, round % 5 == 0);
        let bytes: &[u8] = [&[1; 8][..], &[2; 200], &[], &[3; 1000]][round as usize / 30 % 4];
        let tags =
            || (0..WINDOW as u64).map(|tag| if reversed { WINDOW as u64 - 1 - tag } else { tag });
        let mut post = || {
            receives.extend(
                tags()
                    .zip(sinks.drain(..))
                    .map(|(tag, sink)| pair.receiver().tag_recv(tag, EXACT, sink)),
            )
        };
        expected.then(&mut post);
        let send = |tag| {
            if sync {
                pair.endpoint.tag_send_sync(tag, bytes)
            } else {
                pair.endpoint.tag_send(tag, bytes)
            }
        };
        sends.extend((0..WINDOW as u64).map(send));
        if !expected {
            pair.arrived(WINDOW as u64 - 1);
            post();
        }
        sinks.extend(
            receives
                .drain(..)
                .map(|receive| pair.received(receive).1)
                .inspect(|sink| assert_eq!(sink, bytes)),
        );
        sends.drain(..).for_each(|send| pair.sent(send).0.unwrap());

        let (source, sink) = scattered.take().unwrap();
        let (send, receive) =
            (pair.endpoint.tag_send(0, source), pair.receiver().tag_recv(0, 0, sink));
        scattered = Some((pair.sent(send).1, pair.received(receive).1));
    });
    assert_eq!(count, 0);
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn dropped_endpoints_and_workers_give_back_their_descriptors(settings: &str) {
    let (_alone, at_start) = (alone(), descriptors());
    let pair = Pair::new(settings);
    pair.sent(pair.endpoint.tag_send(0, "first")).0.unwrap();
    pair.arrived(0);
    let with_one = descriptors();
    for _ in 0..50 {
        let out = pair.sender.connect(pair.receiver().address()).unwrap();
        let receive = pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(1 << 20));
        drop((out.tag_send(1, vec![0; 1 << 20]), out));
        pair.received(receive).0.unwrap();
    }
    pair.until("the connections to close", || descriptors() == with_one);
    drop(pair);
    assert_eq!(descriptors(), at_start);
}

gtest::for_each_variant! {
    [loopback: "TLS=self", shm: "TLS=sm", tcp: "TLS=tcp", all: "TLS=all"]
    [small_messages_allocate_nothing, dropped_endpoints_and_workers_give_back_their_descriptors]
}

#[test]
fn large_messages_allocate_nothing_between_processes() {
    for settings in ["TLS=sm", "TLS=tcp"] {
        let (_alone, pair) = (alone(), Pair::new(settings));
        let mut buffers = Some((pair.context.allocate(300_000).unwrap(), vec![0; 300_000]));
        let count = allocations_when_steady(|_| {
            let (memory, heap) = buffers.take().unwrap();
            let (send, receive) =
                (pair.endpoint.tag_send(1, memory), pair.receiver().tag_recv(1, EXACT, heap));
            let (heap, memory) = (pair.received(receive).1, pair.sent(send).1);
            let (send, receive) =
                (pair.endpoint.tag_send(1, heap), pair.receiver().tag_recv(1, EXACT, memory));
            buffers = Some((pair.received(receive).1, pair.sent(send).1));
        });
        assert_eq!(count, 0, "{settings}");
    }
}

#[test]
fn running_out_of_descriptors_is_an_error_on_both_sides_and_passes() {
    for settings in ["TLS=sm LOG_LEVEL=error", "TLS=tcp LOG_LEVEL=error"] {
        let (_alone, near, far) = (alone(), worker(settings), worker(settings));
        let turned_away = near.connect(far.address()).unwrap();
        let send = turned_away.tag_send_sync(1, "never matched");

        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..limit }).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        let refused = near.connect(far.address()).map(drop);
        for_a_while(Duration::from_millis(50), || _ = near.progress() + far.progress());
        drop(hoard);
        setrlimit(Resource::Nofile, limit).unwrap();

        let error = refused.unwrap_err();
        assert!(
            error.status() == Status::ExceedsLimit && error.to_string().contains("ulimit -n"),
            "{error}"
        );
        assert!(send.wait_for(gtest::DEADLINE) && send.wait().0.is_err());
        let _send = near.connect(far.address()).unwrap().tag_send(2, "later");
        until("a later message", || {
            near.progress() + far.progress() == 0 && far.tag_probe(2, EXACT).is_some()
        });
    }
}

/// The kernel counts descriptors in unread greetings against the limit of an unprivileged user.
#[test]
fn shm_connects_wait_while_too_many_descriptors_are_in_flight() {
    const ENDPOINTS: u64 = 70;
    let (_alone, near, far) = (alone(), worker("TLS=sm"), worker("TLS=sm"));
    let privileges = capabilities(None).unwrap();
    set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..privileges })
        .unwrap();
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(124), ..limit }).unwrap();
    let start = |tag| near.connect(far.address()).map(|endpoint| endpoint.tag_send(tag, "x"));
    let sends: Result<Vec<_>, _> = (0..ENDPOINTS).map(start).collect();
    setrlimit(Resource::Nofile, limit).unwrap();
    set_capabilities(None, privileges).unwrap();

    let sends = sends.unwrap();
    assert!(sends.iter().any(|send| !send.is_complete()), "the limit was not reached");
    for (send, tag) in sends.into_iter().zip(0..) {
        until("a message", || {
            near.progress() + far.progress() == 0 && far.tag_probe(tag, EXACT).is_some()
        });
        assert_eq!(send.wait().0, Ok(()));
    }
}
