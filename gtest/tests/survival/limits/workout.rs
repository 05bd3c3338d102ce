//! One side of a pair of processes, and a round of every kind of operation between the two.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use gtest::child::{Channel, Child, Role, nap};
use gtest::workers::{EXACT, worker};
use gtest::{DEADLINE, assert_same, payload};
use ucp::{AmMessage, AmOptions, Atomic, AtomicMode, Endpoint, MapOptions, Worker};

/// Long enough to be a rendezvous, and for a get to take cma.
pub(super) const LONG: usize = 300_000;
const TAG: u64 = 1 << 40;

/// Makes progress until `done`, and leaves the processor to others meanwhile.
#[track_caller]
pub(super) fn drive(worker: &Worker, mut done: impl FnMut() -> bool) {
    let mut idle_since = None;
    while !done() {
        if worker.progress() > 0 {
            idle_since = None;
            continue;
        }
        let idle = idle_since.get_or_insert_with(Instant::now).elapsed();
        assert!(idle < DEADLINE, "nothing has happened for {idle:?}");
        if idle > Duration::from_micros(100) {
            std::thread::sleep((idle / 4).min(Duration::from_millis(2)));
        }
    }
}

/// Finishes a request of any kind.
macro_rules! finish {
    ($worker:expr, $request:expr) => {{
        let request = $request;
        $crate::limits::workout::drive($worker, || request.is_complete());
        request.wait()
    }};
}
pub(super) use finish;

/// Connects to the process at the other end of `channel`, which does the same.
pub(super) fn meet(worker: &Worker, channel: &mut Channel) -> Endpoint {
    worker.connect(&channel.swap_addresses(worker)).unwrap()
}

/// Gives the peer `bytes`, and returns its own. It is also a barrier.
#[track_caller]
pub(super) fn swap(worker: &Worker, peer: &Endpoint, bytes: Vec<u8>) -> Vec<u8> {
    let send = peer.tag_send(TAG, bytes);
    let (info, theirs) = finish!(worker, worker.tag_recv(TAG, EXACT, Vec::with_capacity(LONG)));
    info.unwrap();
    finish!(worker, send).0.unwrap();
    theirs
}

/// Both sides call this. Each has bytes of its own, so none can come from the wrong process.
/// Returns the transport that carried the messages.
pub(super) fn work_out(worker: &Worker, peer: &Endpoint) -> String {
    let (context, own) = (worker.context(), ucs::sys::random() as u64);
    let theirs = swap(worker, peer, own.to_le_bytes().into());
    let expected = payload(u64::from_le_bytes(theirs.try_into().unwrap()), LONG);
    let (bytes, transport) = (payload(own, LONG), transport_of(peer));
    assert_same(&swap(worker, peer, bytes.clone()), &expected);

    let mut allocated = context.allocate(LONG).unwrap();
    allocated.copy_from_slice(&bytes);
    let send = peer.tag_send(TAG, allocated);
    assert_same(&finish!(worker, worker.tag_recv(TAG, EXACT, vec![0; LONG])).1, &expected);
    finish!(worker, send).0.unwrap();

    let message = Rc::new(RefCell::new(None::<AmMessage>));
    let inbox = message.clone();
    worker.set_am_handler(1, move |arrived| *inbox.borrow_mut() = Some(arrived));
    let sends = [
        peer.am_send_with(1, b"", bytes.clone(), AmOptions::RENDEZVOUS),
        peer.stream_send(bytes.clone()),
    ];
    drive(worker, || message.borrow().is_some());
    worker.remove_am_handler(1);
    assert_same(&finish!(worker, message.take().unwrap().recv(vec![0; LONG])).1, &expected);
    assert_same(&finish!(worker, peer.stream_recv_exact(vec![0; LONG])).1, &expected);
    sends.into_iter().for_each(|send| finish!(worker, send).0.unwrap());

    let options = MapOptions::default().atomics(AtomicMode::Cpu);
    for mapping in [context.map(LONG + 8, options), context.map_owned(vec![0; LONG + 8], options)] {
        let mapping = mapping.unwrap();
        mapping.write(8, &bytes).unwrap();
        let key = peer.unpack_key(&swap(worker, peer, mapping.pack_key())).unwrap();
        assert_same(
            &finish!(worker, peer.get(&key, key.start() + 8, LONG, vec![0; LONG])).1,
            &expected,
        );
        finish!(worker, peer.put(&key, key.start() + 8, bytes.clone())).0.unwrap();
        assert_eq!(finish!(worker, peer.atomic_fetch(&key, key.start(), Atomic::Add(7u64))), Ok(0));
        finish!(worker, peer.flush()).unwrap();
        swap(worker, peer, Vec::new());
        let mut found = vec![0; LONG];
        mapping.read(8, &mut found).unwrap();
        assert_same(&found, &expected);
        assert_eq!(mapping.atomic_u64(0).unwrap().load(Ordering::Relaxed), 7);
    }
    transport
}

/// A peer that has nothing special about it.
pub(super) fn plain(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    work_out(&worker, &meet(&worker, channel));
}

/// Lets two children swap their addresses.
pub(super) fn introduce(one: &mut Child, other: &mut Child) {
    let addresses = (one.hear(), other.hear());
    other.tell(addresses.0);
    one.tell(addresses.1);
}

/// Runs two children that [`meet`] to their successful ends.
#[track_caller]
pub(super) fn run_pair(mut one: Child, mut other: Child) {
    introduce(&mut one, &mut other);
    // Each of their own waits has a deadline, and a flood is many waits.
    let start = Instant::now();
    while !one.has_news() && !other.has_news() && start.elapsed() < 10 * DEADLINE {
        std::thread::sleep(Duration::from_millis(5));
    }
    one.await_success(nap);
    other.await_success(nap);
}

#[track_caller]
pub(super) fn run_roles(one: Role, other: Role, settings: &str) {
    run_pair(Child::start(one, settings), Child::start(other, settings));
}

/// The transport that carries an endpoint's messages.
pub(super) fn transport_of(peer: &Endpoint) -> String {
    let lanes = peer.describe();
    lanes.lines().nth(1).unwrap().trim().split_once('/').unwrap().0.into()
}
