//! Workers that sleep: no lost wakeup, and no spinning.

use gtest::workers::{EXACT, sleep_until, sleeper, worker};
use gtest::{DEADLINE, assert_same, payload};
use ucp::Armed;
use ucp::{Address, Atomic, AtomicMode, MapOptions, Status};
use ucs::sys::wait_readable;

use crate::{LONG, is_slow, status};

fn two_sleepers_never_miss_each_other(settings: &str) {
    let rounds = if is_slow() { 8 } else { 120 };
    let (to_second, from_first) = std::sync::mpsc::channel::<(Address, Vec<u8>)>();
    let (to_first, from_second) = std::sync::mpsc::channel();
    let play = |(tell, hear): (
        std::sync::mpsc::Sender<_>,
        std::sync::mpsc::Receiver<(Address, Vec<u8>)>,
    )| {
        let worker = sleeper(settings);
        let mapping = worker
            .context()
            .map_owned(vec![0; 8], MapOptions::default().atomics(AtomicMode::Cpu))
            .unwrap();
        tell.send((worker.address().clone(), mapping.pack_key())).unwrap();
        let (address, key) = hear.recv_timeout(DEADLINE).unwrap();
        let endpoint = worker.connect(&address).unwrap();
        let key = endpoint.unpack_key(&key).unwrap();
        for round in 0..rounds {
            let add = endpoint.atomic_fetch(&key, key.start(), Atomic::Add(1u64));
            sleep_until(&worker, || add.is_complete());
            assert_eq!(add.wait(), Ok(round));
            // The long ones fill the ring, so that senders sleep for room too.
            let len = [8, 20_000, 8, LONG][round as usize % 4];
            let receive = worker.tag_recv(round, EXACT, Vec::with_capacity(len));
            let send = endpoint.tag_send(round, payload(round, len));
            sleep_until(&worker, || send.is_complete() && receive.is_complete());
            assert_same(&receive.wait().1, &payload(round, len));
        }
        // Neither goes before the other is done.
        tell.send((address, Vec::new())).unwrap();
        hear.recv_timeout(DEADLINE).unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(move || play((to_first, from_first)));
        play((to_second, from_second));
    });
}

fn a_sleeper_wakes_for_its_timers_and_does_not_spin_meanwhile(settings: &str) {
    let (near, far) = (sleeper(&format!("{settings} CLOSE_TIMEOUT=200ms")), worker(settings));
    let endpoint = near.connect(far.address()).unwrap();
    let _send = endpoint.tag_send(1, payload(1, LONG));
    gtest::until("the announcement", || {
        near.progress() + far.progress() == 0 && far.tag_probe(1, EXACT).is_some()
    });
    let close = endpoint.close();
    let turns = sleep_until(&near, || close.is_complete());
    assert!(turns < 200, "{turns} turns");
    assert_eq!(status(close.wait()), Some(Status::TimedOut));
}

fn a_sleeper_wakes_when_its_peer_goes(settings: &str) {
    let (near, far) = (sleeper(settings), worker(settings));
    let endpoint = near.connect(far.address()).unwrap();
    let flush = endpoint.flush();
    gtest::until("the connection", || {
        near.progress() + far.progress() == 0 && flush.is_complete() && near.arm() == Ok(Armed::Yes)
    });
    drop(far);
    assert!(wait_readable(near.event_fd().unwrap(), DEADLINE).unwrap());
    sleep_until(&near, || endpoint.error().is_some());
}

between_workers!("" [
    two_sleepers_never_miss_each_other,
    a_sleeper_wakes_for_its_timers_and_does_not_spin_meanwhile,
    a_sleeper_wakes_when_its_peer_goes,
]);

#[test]
fn a_signal_ends_a_sleep_or_prevents_the_next() {
    let worker = sleeper("TLS=all");
    let (signal, fd) = (worker.signal_handle().unwrap(), worker.event_fd().unwrap());
    signal.raise();
    assert_eq!((worker.arm(), worker.arm()), (Ok(Armed::No), Ok(Armed::Yes)));
    assert!(!wait_readable(fd, std::time::Duration::from_millis(20)).unwrap());
    std::thread::spawn(move || signal.raise());
    assert!(wait_readable(fd, DEADLINE).unwrap());
}

#[test]
fn a_message_to_itself_keeps_a_worker_awake() {
    let worker = sleeper("TLS=self");
    let _send = worker.connect(worker.address()).unwrap().tag_send(1, "");
    assert_eq!(worker.arm(), Ok(Armed::No));
}

#[test]
fn sleeping_must_be_asked_for() {
    let worker = worker("TLS=all");
    assert_eq!(
        [status(worker.arm()), status(worker.signal_handle()), status(worker.event_fd())],
        [Some(Status::Unsupported); 3]
    );
}
