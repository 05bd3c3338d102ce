//! A peer is alive and makes no progress, because it computes or because a signal has stopped it.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use gtest::child::{Channel, Child, nap};
use gtest::workers::{EXACT, sleep_until, sleeper};
use gtest::{DEADLINE, is_full, until};
use rustix::process::{DumpableBehavior, Signal, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucp::{Endpoint, MapOptions, RecvError, SendBuffer, Status, Worker};

use super::side::{LONG, Side, connect_and_stall};

/// More than a transport copies in one turn, and than a socket's buffers hold.
pub(super) const HUGE: usize = 40 << 20;
/// A host that is silent for three seconds is given up.
pub(super) const IMPATIENT: &str = "TCP_KEEPIDLE=1s TCP_KEEPINTVL=1s TCP_KEEPCNT=2";

/// Makes progress for `time`, asleep where it can be.
pub(super) fn doze(worker: &Worker, time: Duration) {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()) {
        if worker.progress() == 0 {
            worker.wait(left).unwrap();
        }
    }
}

/// A child that maps `HUGE` bytes and computes until it is told. It then receives numbers in order.
pub(super) fn compute_then_receive(settings: &str, parent: &mut Channel) {
    let side = Side::meet_fully(settings, parent);
    let mapping = side.worker.context().map_owned(vec![0; HUGE], MapOptions::default()).unwrap();
    parent.tell(mapping.pack_key());
    parent.stall();
    for number in 0..u64::from_le_bytes(parent.hear().try_into().unwrap()) {
        let receive = side.worker.tag_recv(0, 0, [0; 2000]);
        sleep_until(&side.worker, || receive.is_complete());
        assert_eq!(receive.wait().0.unwrap().tag, number);
    }
    parent.hear_during(|| _ = side.worker.progress());
    let mut last = [0];
    mapping.read(HUGE - 1, &mut last).unwrap();
    assert_eq!(last, [1]);
}

/// Sends that child more than the transport can hold.
pub(super) fn fill_buffers(side: &Side, peer: &mut Child, messages: u64) {
    let key = side.endpoint.unpack_key(&peer.hear()).unwrap();
    drop(side.endpoint.put(&key, key.start(), vec![1; HUGE]));
    (0..messages).for_each(|number| drop(side.endpoint.tag_send(number, [0; 2000])));
}

fn a_silent_peer_with_full_buffers_is_waited_for(settings: &str) {
    const COUNT: u64 = 1000;
    let (more, seconds) = if is_full() { ("", 60) } else { (IMPATIENT, 5) };
    let settings = format!("{settings} {more}");
    let mut peer = Child::start(compute_then_receive, &settings);
    let side = Side::meet_fully(&settings, &mut peer);
    fill_buffers(&side, &mut peer, COUNT);
    let flush = side.endpoint.flush();
    doze(&side.worker, Duration::from_secs(seconds));
    assert_eq!((side.endpoint.error(), flush.is_complete()), (None, false));
    peer.tell(COUNT.to_le_bytes());
    sleep_until(&side.worker, || flush.is_complete());
    assert_eq!(flush.wait(), Ok(()));
    peer.tell("flushed");
    peer.await_success(|| _ = side.worker.progress());
}

#[test]
fn a_flush_waits_for_a_get_that_comes_to_need_the_silent_peer() {
    let forbid = |settings: &str, parent: &mut Channel| {
        let side = Side::meet_fully(settings, parent);
        let mapping = side.worker.context().map_owned(vec![1; HUGE], MapOptions::default());
        parent.tell(mapping.as_ref().unwrap().pack_key());
        parent.hear();
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        parent.tell("forbidden");
        parent.hear();
        sleep_until(&side.worker, || false);
    };
    let mut peer = Child::start(forbid, "TLS=sm");
    let side = Side::meet_fully("TLS=sm", &mut peer);
    let key = side.endpoint.unpack_key(&peer.hear()).unwrap();
    // Its first part is read by cross-memory attach, for which this thread then loses the right.
    let get = side.endpoint.get(&key, key.start(), HUGE, Vec::with_capacity(HUGE));
    peer.tell("forbid");
    peer.hear();
    let mut rights = capabilities(None).unwrap();
    rights.effective.remove(CapabilitySet::SYS_PTRACE);
    set_capabilities(None, rights).unwrap();

    let flush = side.endpoint.flush();
    doze(&side.worker, Duration::from_millis(50));
    assert!(!get.is_complete() && !flush.is_complete());
    peer.tell("go on");
    sleep_until(&side.worker, || flush.is_complete());
    assert_eq!((flush.wait(), get.is_complete()), (Ok(()), true));
    assert!(get.wait().1 == vec![1; HUGE]);
}

fn the_optional_timeout_fails_a_silent_peer_and_all_its_requests(settings: &str) {
    let never_progress = |settings: &str, parent: &mut Channel| {
        let _side = Side::meet(settings, parent);
        parent.stall();
    };
    let mut peer = Child::start(never_progress, settings);
    let side = Side::meet(&format!("{settings} PEER_TIMEOUT=200ms TCP_LINGER=0"), &mut peer);
    side.start_everything();
    let (error, _) = side.await_failure(Status::EndpointTimeout);
    assert!(error.to_string().contains("UCX_PEER_TIMEOUT"), "{error}");
}

#[track_caller]
fn assert_close_gives_up(worker: &Worker, endpoint: &Endpoint) {
    let close = endpoint.clone().close();
    sleep_until(worker, || close.is_complete());
    let error = close.wait().unwrap_err();
    let is_named = error.to_string().contains("UCX_CLOSE_TIMEOUT");
    assert!(error.status() == Status::TimedOut && is_named, "{error}");
}

fn a_close_ends_though_the_peer_is_stopped(settings: &str) {
    let stop = |settings: &str, parent: &mut Channel| {
        let side = Side::meet_fully(settings, parent);
        side.start_everything();
        (0..3).for_each(|_| _ = side.worker.progress());
        stop_self();
        side.await_any_failure();
    };
    let mut peer = Child::start(stop, settings);
    let more = if is_full() { "" } else { "CLOSE_TIMEOUT=200ms TCP_LINGER=0" };
    let side = Side::meet_fully(&format!("{settings} {more}"), &mut peer);
    side.start_everything();
    peer.await_stop(|| _ = side.worker.progress());
    assert_close_gives_up(&side.worker, &side.endpoint);
    side.await_own_requests();
    drop(side);
    peer.signal(Signal::CONT);
    peer.await_success(nap);
}

fn a_close_ends_with_an_error_after_the_peer_has_exited(settings: &str) {
    let mut peer = Child::start(connect_and_stall, settings);
    let side = Side::meet_fully(&format!("{settings} CLOSE_TIMEOUT=inf"), &mut peer);
    peer.hear();
    peer.tell("exit");
    peer.await_success(nap);
    // Nothing has looked since.
    let send = side.endpoint.tag_send(1, vec![0; LONG]);
    let close = side.endpoint.clone().close();
    assert!(close.wait_for(DEADLINE) && send.is_complete());
    assert_eq!(close.wait().unwrap_err().status(), Status::ConnectionReset);
    assert_eq!(send.wait().0.unwrap_err().status(), Status::ConnectionReset);
}

fn stop_self() {
    // SAFETY: it only sends a signal.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Has this process stop inside whichever instruction first writes to the page that holds `byte`.
fn stop_at(byte: *mut u8) {
    static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn on_fault(_: libc::c_int) {
        stop_self();
        // SAFETY: it gives the page back the rights that it had.
        unsafe {
            libc::mprotect(PAGE.load(Ordering::SeqCst), 1, libc::PROT_READ | libc::PROT_WRITE)
        };
    }
    let page = byte.map_addr(|address| address & !(rustix::param::page_size() - 1)).cast();
    PAGE.store(page, Ordering::SeqCst);
    // SAFETY: the page lies within the caller's buffer, and the handler makes it writable again.
    unsafe {
        libc::signal(libc::SIGSEGV, on_fault as *const () as libc::sighandler_t);
        assert_eq!(libc::mprotect(page, 1, libc::PROT_READ), 0);
    }
}

/// A child that stops with part of a message copied, and later says whether it got the message.
fn stop_in_mid_copy(settings: &str, parent: &mut Channel) {
    // A socket that tunes itself could come to hold all the rest.
    let worker = sleeper(&format!("{settings} TCP_RCVBUF=1M"));
    parent.swap_addresses(&worker);
    let mut room = vec![0u8; HUGE];
    let first = room.as_mut_ptr();
    room.clear();
    sleep_until(&worker, || worker.tag_probe(1, EXACT).is_some());
    let receive = if settings == "TLS=sm" {
        // The processor copies, from a ring or from the sender's own pages.
        stop_at(first.wrapping_add(HUGE / 2));
        worker.tag_recv(1, EXACT, room)
    } else {
        let receive = worker.tag_recv(1, EXACT, room);
        // An adapter has begun by itself.
        // SAFETY: the receive owns the room, and only this thread's calls write to it.
        sleep_until(&worker, || settings.contains("rc_") || unsafe { first.read_volatile() } != 0);
        assert!(!receive.is_complete());
        stop_self();
        receive
    };
    sleep_until(&worker, || receive.is_complete());
    match receive.wait() {
        (Ok(_), bytes) => assert!(bytes == vec![1; HUGE], "it has the bytes of a reused buffer"),
        (Err(error), _) => {
            assert!(matches!(error, RecvError::Failed(_)), "{error}");
            return parent.tell("lost");
        }
    }
    parent.tell("whole");
    parent.stall();
}

#[derive(Clone, Copy, PartialEq)]
enum Sequel {
    Continued,
    Killed,
    ClosedAndContinued,
}

fn stop_a_receiver<B: SendBuffer + AsMut<[u8]>>(
    (settings, worker): (&str, &Worker),
    sequel: Sequel,
    mut buffer: B,
) -> B {
    let mut peer = Child::start(stop_in_mid_copy, settings);
    let endpoint = worker.connect(&peer.swap_addresses(worker)).unwrap();
    fill(buffer.as_mut(), 1);
    let send = endpoint.tag_send_sync(1, buffer);
    peer.await_stop(|| _ = worker.progress());
    doze(worker, Duration::from_millis(50));
    assert_eq!((send.is_complete(), endpoint.error()), (false, None));
    match sequel {
        Sequel::Continued => peer.signal(Signal::CONT),
        Sequel::Killed => peer.kill(),
        Sequel::ClosedAndContinued => assert_close_gives_up(worker, &endpoint),
    }
    until("the send", || worker.progress() == 0 && send.is_complete());
    let (result, mut buffer) = send.wait();
    assert_eq!(result.is_ok(), sequel == Sequel::Continued, "{result:?}");
    fill(buffer.as_mut(), 2);
    if sequel != Sequel::Killed {
        peer.signal(Signal::CONT);
        let outcome = peer.hear_during(|| _ = worker.progress());
        assert_eq!(outcome, if result.is_ok() { &b"whole"[..] } else { b"lost" });
    }
    buffer
}

/// Quick even without optimisation.
fn fill(bytes: &mut [u8], value: u8) {
    bytes.chunks_mut(1 << 16).for_each(|chunk| chunk.copy_from_slice(&[value; 1 << 16]));
}

fn a_receiver_is_stopped_in_mid_copy(settings: &str) {
    let worker = sleeper(&format!("{settings} CLOSE_TIMEOUT=100ms"));
    let (mut heap, mut allocated) = (vec![0; HUGE], worker.context().allocate(HUGE).unwrap());
    for sequel in [Sequel::Continued, Sequel::Killed, Sequel::ClosedAndContinued] {
        heap = stop_a_receiver((settings, &worker), sequel, heap);
        allocated = stop_a_receiver((settings, &worker), sequel, allocated);
    }
}

on_every_transport!([
    a_silent_peer_with_full_buffers_is_waited_for,
    the_optional_timeout_fails_a_silent_peer_and_all_its_requests,
    a_close_ends_though_the_peer_is_stopped,
    a_close_ends_with_an_error_after_the_peer_has_exited,
    a_receiver_is_stopped_in_mid_copy,
]);
