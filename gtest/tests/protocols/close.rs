//! Closing, gracefully and by force, and the handler of an endpoint that fails.

use std::cell::RefCell;
use std::rc::Rc;

use gtest::workers::{EXACT, Pair};
use gtest::{DEADLINE, assert_same, payload};
use ucp::{MapOptions, RecvError, Status};

use crate::{LONG, status};

fn a_graceful_close_waits_for_what_was_started(settings: &str) {
    let pair = Pair::new(settings);
    let (mapping, key) = pair.map(false, LONG, MapOptions::default());
    let send = pair.endpoint.tag_send(1, payload(1, LONG));
    drop(pair.endpoint.put(&key, key.start(), payload(2, LONG)));
    let close = pair.endpoint.clone().close();
    pair.arrived(1);
    assert!(!close.is_complete());
    let receive = pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(LONG));
    assert_eq!((pair.done(close), send.is_complete()), (Ok(()), true));
    let mut bytes = vec![0; LONG];
    mapping.read(0, &mut bytes).unwrap();
    assert_same(&bytes, &payload(2, LONG));
    assert_same(&pair.received(receive).1, &payload(1, LONG));
    assert_eq!(status(pair.endpoint.tag_send(1, "late").wait().0), Some(Status::NotConnected));
}

fn a_forced_close_cancels_at_once_and_takes_its_buffers_back(settings: &str) {
    let pair = Pair::new(settings);
    pair.sent(pair.endpoint.tag_send(1, "complete")).0.unwrap();
    let (send, read) =
        (pair.endpoint.tag_send(2, payload(2, LONG)), pair.endpoint.stream_recv([0; 1]));
    pair.arrived(2);
    pair.endpoint.clone().abort();
    assert!(send.is_complete() && read.is_complete());
    let (result, mut bytes) = send.wait();
    bytes.fill(0);
    assert_eq!([status(result), status(read.wait().0)], [Some(Status::Canceled); 2]);
    assert_eq!(&pair.received(pair.receiver().tag_recv(1, EXACT, [0; 8])).1, b"complete");
    let (result, _) = pair.received(pair.receiver().tag_recv(2, EXACT, Vec::with_capacity(LONG)));
    assert!(matches!(result, Err(RecvError::Failed(_))), "{result:?}");
}

fn closing_what_is_flushed_needs_nothing_of_the_peer(settings: &str) {
    let pair = Pair::new(&format!("{settings} CLOSE_TIMEOUT=inf"));
    let (_mapping, key) = pair.map(false, 8, MapOptions::default());
    drop(pair.endpoint.put(&key, key.start(), [1; 8]));
    pair.flush().unwrap();
    pair.read(pair.endpoint.get(&key, key.start(), 8, [0; 8])).0.unwrap();
    let close = pair.endpoint.clone().close();
    assert!(close.wait_for(DEADLINE));
    assert_eq!(close.wait(), Ok(()));
}

fn a_close_gives_up_on_a_peer_that_takes_nothing(settings: &str) {
    let pair = Pair::new(&format!("{settings} CLOSE_TIMEOUT=40ms"));
    pair.flush().unwrap();
    let send = pair.endpoint.tag_send(1, payload(1, LONG));
    let close = pair.endpoint.clone().close();
    assert!(close.wait_for(DEADLINE) && send.is_complete());
    let error = close.wait().unwrap_err();
    assert!(
        error.status() == Status::TimedOut && error.to_string().contains("UCX_CLOSE_TIMEOUT"),
        "{error}"
    );
    assert_eq!(send.wait().0, Err(error));
}

fn a_peer_that_goes_runs_the_handler_once_and_fails_only_what_was_lost(settings: &str) {
    for is_lost in [true, false] {
        let mut pair = Pair::new(settings);
        let errors = Rc::new(RefCell::new(Vec::new()));
        let (seen, endpoint) = (errors.clone(), pair.endpoint.clone());
        pair.endpoint.on_error(move |error| seen.borrow_mut().push((error, endpoint.close())));
        pair.flush().unwrap();
        let send = is_lost.then(|| pair.endpoint.tag_send(1, payload(1, LONG)));
        drop(pair.take_receiver());
        pair.until("the handler", || !errors.borrow().is_empty());
        let [(error, close)] = errors.take().try_into().unwrap();
        assert_eq!(pair.done(close).is_err(), is_lost);
        assert_eq!(pair.done(pair.sender.flush()).is_err(), is_lost);
        assert_eq!(pair.done(pair.sender.flush()), Ok(()));
        assert_eq!(pair.flush(), Err(error.clone()));
        assert!(send.is_none_or(|send| send.wait().0 == Err(error)));
    }
}

fn a_silent_peer_fails_only_with_the_optional_timeout(settings: &str) {
    let pair = Pair::new(&format!("{settings} PEER_TIMEOUT=1s"));
    // It fails during this too, if the machine is slow enough.
    let _ = pair.flush();
    gtest::until("the failure", || pair.sender.progress() == 0 && pair.endpoint.error().is_some());
    let error = pair.endpoint.error().unwrap();
    assert!(
        error.status() == Status::EndpointTimeout && error.to_string().contains("UCX_PEER_TIMEOUT"),
        "{error}"
    );
}

fn a_close_reports_a_refused_put_and_a_clean_one_leaves_nothing_to_flush(settings: &str) {
    let pair = Pair::new(&format!("{settings} RMA_SCHEME=am"));
    let (_back, (mapping, key)) = (pair.back(), pair.map(false, 8, MapOptions::default()));
    pair.sent(pair.endpoint.stream_send("bytes")).0.unwrap();
    assert_eq!(
        (pair.done(pair.endpoint.clone().close()), pair.done(pair.sender.flush())),
        (Ok(()), Ok(()))
    );

    let second = pair.sender.connect(pair.receiver().address()).unwrap();
    drop(mapping);
    drop(second.put(&key, key.start(), [1; 8]));
    assert_eq!(status(pair.done(second.close())), Some(Status::InvalidAddress));
}

#[test]
fn a_stream_ends_though_its_peer_closed_before_it_had_connected() {
    for is_made_first in [true, false] {
        // On this fabric, connecting takes progress.
        let fabric = gtest::fabric::Fabric::new(1);
        let machine = |()| fabric.machine(&[crate::wireup::port("one", 1, 1.0)], "").unwrap();
        let [near, far] = [(); 2].map(machine).map(|context| context.worker().unwrap());
        let early = is_made_first.then(|| near.connect(far.address()).unwrap());
        drop(far.connect(near.address()).unwrap());
        (0..100).for_each(|_| _ = near.progress() + far.progress());
        let endpoint = early.unwrap_or_else(|| near.connect(far.address()).unwrap());
        let read = endpoint.stream_recv([0]);
        gtest::until("the end", || near.progress() + far.progress() == 0 && read.is_complete());
        assert_eq!(status(read.wait().0), Some(Status::ConnectionReset));
    }
}

fn the_optional_timeout_ends_a_receive_from_a_peer_to_which_we_have_no_endpoint(settings: &str) {
    let receiver = gtest::workers::worker(&format!("{settings} PEER_TIMEOUT=200ms RNDV_SCHEME=am"));
    let pair = Pair::between(ucp::Context::new(gtest::config(settings)).unwrap(), Some(receiver));
    let _send = pair.endpoint.tag_send(1, payload(1, LONG));
    pair.arrived(1);
    let receive = pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(LONG));
    assert!(receive.wait_for(DEADLINE));
    assert_eq!(status(receive.wait().0.map_err(Into::into)), Some(Status::EndpointTimeout));
}

#[test]
fn a_close_ends_a_stream_receive_that_is_half_written() {
    const LEN: usize = 64 << 20;
    for (timeout, is_peer_stalled) in [("40ms", true), ("inf", false)] {
        for turns in 1..12 {
            let pair = Pair::new(&format!("TLS=tcp CLOSE_TIMEOUT={timeout}"));
            let back = pair.back();
            pair.flush().unwrap();
            let read = pair.endpoint.stream_recv_exact(Vec::with_capacity(LEN));
            let _send = back.stream_send(vec![0; LEN]);
            (0..turns).for_each(|_| _ = pair.progress());
            (0..100).for_each(|_| _ = pair.sender.progress());
            let close = pair.endpoint.clone().close();
            if is_peer_stalled {
                assert!(close.wait_for(DEADLINE));
            } else {
                assert_eq!(pair.done(close), Ok(()));
            }
            assert!(read.is_complete());
        }
    }
}

#[test]
fn only_so_many_streams_that_nobody_reads_are_kept() {
    let pair = Pair::new("TLS=sm LOG_LEVEL=error");
    for _ in 0..1100 {
        let endpoint = pair.sender.connect(pair.receiver().address()).unwrap();
        pair.sent(endpoint.stream_send("x")).0.unwrap();
        pair.done(endpoint.close()).unwrap();
    }
    pair.until("the ends", || {
        pair.progress() == 0 && ucp::internals::inventory(pair.receiver())[0] == 1
    });
    assert_eq!(pair.receiver().counters().unexpected_bytes, 1024);
}

on_every_transport!("CLOSE_TIMEOUT=inf" [a_close_reports_a_refused_put_and_a_clean_one_leaves_nothing_to_flush, a_graceful_close_waits_for_what_was_started, a_forced_close_cancels_at_once_and_takes_its_buffers_back]);
between_workers!("" [
    closing_what_is_flushed_needs_nothing_of_the_peer,
    a_close_gives_up_on_a_peer_that_takes_nothing,
    a_peer_that_goes_runs_the_handler_once_and_fails_only_what_was_lost,
    a_silent_peer_fails_only_with_the_optional_timeout,
    the_optional_timeout_ends_a_receive_from_a_peer_to_which_we_have_no_endpoint,
]);
