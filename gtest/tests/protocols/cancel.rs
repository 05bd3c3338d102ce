//! Cancelling sends and receives: one outcome each, and a true one.

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload};
use proptest::collection::vec;
use proptest::prelude::*;
use ucp::{RecvError, Status};

use crate::{LONG, is_slow, status};

fn an_unmatched_send_is_withdrawn(settings: &str) {
    let pair = Pair::new(settings);
    for len in [10, LONG] {
        let [first, second] = [1, 2].map(|seed| pair.endpoint.tag_send_sync(1, payload(seed, len)));
        pair.arrived(1);
        first.cancel();
        first.cancel();
        assert_eq!(status(pair.sent(first).0), Some(Status::Canceled));
        assert_same(
            &pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(len))).1,
            &payload(2, len),
        );
        assert_eq!((pair.sent(second).0, pair.receiver().tag_probe(0, 0)), (Ok(()), None));
    }
}

fn a_send_that_is_claimed_or_finished_keeps_its_result(settings: &str) {
    let pair = Pair::new(settings);
    let send = pair.endpoint.tag_send(1, payload(1, LONG));
    pair.arrived(1);
    let message = pair.receiver().tag_claim(1, EXACT).unwrap();
    send.cancel();
    let receive = message.recv(Vec::with_capacity(LONG));
    assert!(!receive.cancel());
    pair.until("both", || send.is_complete() && receive.is_complete());
    send.cancel();
    assert!(!receive.cancel());
    assert_eq!(send.wait().0, Ok(()));
    assert_same(&receive.wait().1, &payload(1, LONG));
}

fn a_canceled_receive_consumes_no_message(settings: &str) {
    let pair = Pair::new(settings);
    let [first, second] = [(); 2].map(|()| pair.receiver().tag_recv(1, EXACT, [0; 2]));
    assert!(first.cancel() && !first.cancel());
    drop(pair.endpoint.tag_send(1, "hi"));
    assert_eq!(
        (first.wait(), &pair.received(second).1),
        ((Err(RecvError::Canceled), [0; 2]), b"hi")
    );
}

fn a_message_is_received_exactly_if_its_send_says_so(settings: &str) {
    let pair = Pair::new(settings);
    let step = (
        prop_oneof![0..100usize, 0..if is_slow() { 40_000 } else { LONG }],
        any::<[bool; 3]>(),
        0..4usize,
    );
    let cases =
        ProptestConfig { max_shrink_iters: 0, ..gtest::cases(if is_slow() { 3 } else { 16 }) };
    proptest!(cases, |(steps in vec(step, 1..20))| {
        let post = |tag, len| pair.receiver().tag_recv(tag, EXACT, Vec::with_capacity(len));
        let start = |(&(len, [sync, cancels, is_expected], turns), tag): (&(usize, [bool; 3], usize), u64)| {
            let early = is_expected.then(|| post(tag, len));
            let bytes = payload(tag, len);
            let send = if sync { pair.endpoint.tag_send_sync(tag, bytes) } else { pair.endpoint.tag_send(tag, bytes) };
            (0..turns).for_each(|_| _ = pair.progress());
            cancels.then(|| send.cancel());
            (tag, len, cancels, send, early)
        };
        let started: Vec<_> = steps.iter().zip(0..).map(start).collect();
        for (tag, len, cancels, send, early) in started {
            let receive = early.unwrap_or_else(|| post(tag, len));
            match pair.sent(send) {
                (Ok(()), bytes) => assert_same(&pair.received(receive).1, &bytes),
                (result, _) => {
                    prop_assert!(cancels && status(result) == Some(Status::Canceled));
                    prop_assert!(receive.cancel());
                }
            }
        }
        prop_assert_eq!(pair.receiver().tag_probe(0, 0), None);
    });
}

fn a_canceled_send_to_a_peer_that_goes_has_the_endpoints_error(settings: &str) {
    let mut pair = Pair::new(settings);
    let send = pair.endpoint.tag_send(1, payload(1, LONG));
    pair.arrived(1);
    send.cancel();
    drop(pair.take_receiver());
    assert_eq!(pair.sent(send).0.err(), Some(pair.endpoint.error().unwrap()));
}

on_every_transport!("" [
    an_unmatched_send_is_withdrawn,
    a_send_that_is_claimed_or_finished_keeps_its_result,
    a_canceled_receive_consumes_no_message,
    a_message_is_received_exactly_if_its_send_says_so,
]);
between_workers!(""[a_canceled_send_to_a_peer_that_goes_has_the_endpoints_error]);

#[test]
fn a_send_that_is_still_queued_is_canceled_with_no_answer() {
    let pair = Pair::new("TLS=sm");
    let sends: Vec<_> = (0..200).map(|tag| pair.endpoint.tag_send(tag, vec![0; 8000])).collect();
    [150, 199].into_iter().for_each(|index| sends[index].cancel());
    assert!(sends[150].is_complete() && sends[199].is_complete() && !sends[198].is_complete());
    drop(pair.endpoint.tag_send(200, ""));
    for tag in (0..=200).filter(|tag| ![150, 199].contains(tag)) {
        assert_eq!(
            pair.received(pair.receiver().tag_recv(0, 0, vec![0; 8000])).0.unwrap().tag,
            tag
        );
    }
}
