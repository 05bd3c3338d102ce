//! Failed work requests, closing, and peers that run out of room.

use gtest::interfaces::{Pair, Side};
use gtest::{payload, until};
use ucs::Status;
use uct::{Access, IoVec, LocalKey, Segments, Started};

use super::{assert_carries_messages, connect_again, messages_on};
use crate::conformance::{contents, expose, fill, send};

pub(super) fn a_failed_request_fails_its_endpoint_alone_and_once(settings: &str) {
    // Queues so short that whatever a failure leaked would soon be missed.
    let mut pair = Pair::new(&format!("{settings} RC_RX_QUEUE_LEN=8 RC_TX_CQ_LEN=64"));
    let healthy = pair.accepted();
    let (_memory, key) = expose(&mut pair, 100, Access::all());
    let (_, revoked) = expose(&mut pair, 100, Access::all());
    for round in 1..=12 {
        let (endpoint, far_end) = connect_again(&mut pair);
        let interface = &mut pair.near.interface;
        assert_eq!(send(interface, endpoint, 1, b"before"), Ok(Started::Done));
        let tickets = [&key, &revoked, &key, &key].map(|key| {
            match interface.get(endpoint, &mut [0; 100], key, key.start()) {
                Ok(Started::Pending(ticket)) => ticket,
                other => panic!("{other:?}"),
            }
        });
        assert_eq!(send(interface, endpoint, 1, b"after"), Ok(Started::Done));
        pair.until("Closed", |pair| {
            pair.near.seen.closed.len() == round && pair.far().seen.closed.len() == round
        });

        let seen = &mut pair.near.seen;
        assert_eq!(seen.failure(endpoint).unwrap().status(), Status::InvalidAddress);
        // The good read's reply can be lost with the connection. No later one may succeed.
        let fetched: Vec<_> = seen.fetched.drain(..).map(|(ticket, _)| ticket).collect();
        let completed = tickets.into_iter().filter(|&ticket| seen.has_completed(endpoint, ticket));
        assert_eq!(fetched, completed.collect::<Vec<_>>());
        assert!(tickets[..1].starts_with(&fetched), "{fetched:?}");
        assert_eq!(send(&mut pair.near.interface, endpoint, 1, &[]), Err(Status::NotConnected));
        assert_eq!(messages_on(pair.far(), far_end), [b"before"]);
    }
    assert_carries_messages(&mut pair, healthy);
}

/// The initiator makes no progress, so only the adapter's asynchronous event can tell.
pub(super) fn a_sleeping_target_hears_that_its_queue_pair_broke(settings: &str) {
    let mut pair = Pair::open(settings, true);
    let (_, revoked) = expose(&mut pair, 100, Access::all());
    let mut far = pair.take_far().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| far.sleep_until(|far| !far.seen.closed.is_empty()));
        let started = pair.near.interface.put(pair.endpoint, &[1], &revoked, revoked.start());
        assert_eq!(started, Ok(Started::Done));
    });
    let cause = far.seen.closed[0].1.to_string();
    assert!(cause == "the adapter ended the connection" || cause.contains(" reports: "), "{cause}");
}

pub(super) fn a_bad_local_key_is_an_error(settings: &str) {
    let mut pair = Pair::new(settings);
    let (memory, key) = expose(&mut pair, 4096, Access::all());
    let mut bytes = payload(1, 4096);
    let whole = [IoVec::from(&mut bytes[..])];
    // SAFETY: `bytes` outlives the region.
    let (_region, too_short) = unsafe { pair.near.pin(IoVec { len: 100, ..whole[0] }) };
    for keys in [&[] as &[LocalKey], &[too_short]] {
        let source = Segments::registered(&whole, keys);
        // SAFETY: it runs to its end while `bytes` is left alone.
        let outcome = pair.run(|i, e| unsafe { i.put_zcopy(e, source, &key, key.start()) });
        // Soft-RoCE fails the queue pair without saying why.
        let is_silent = !keys.is_empty() && gtest::rdma_device().starts_with("rxe");
        let is_expected = |status| {
            status == Status::InvalidParam || is_silent && status == Status::ConnectionReset
        };
        assert!(outcome.is_err_and(is_expected), "{outcome:?}");
        assert_eq!(pair.near.seen.closed.len(), keys.len());
    }
    assert_eq!(contents(&memory), [0; 4096]);
}

pub(super) fn closing_ends_the_peers_access(settings: &str) {
    let mut pair = Pair::new(settings);
    let ((memory, key), far_end) = (expose(&mut pair, 8, Access::all()), pair.accepted());
    pair.far().interface.close(far_end);
    // The near side has not heard yet.
    assert_eq!(
        pair.near.interface.put(pair.endpoint, &[1; 8], &key, key.start()),
        Ok(Started::Done)
    );
    assert_eq!(pair.flush(), Err(Status::ConnectionReset));
    assert_eq!(contents(&memory), [0; 8]);
}

pub(super) fn completed_sends_outlast_a_close_while_the_peer_has_no_room(settings: &str) {
    let mut pair = Pair::new(&format!("{settings} RC_RX_QUEUE_LEN=8"));
    let ends = [0; 4].map(|_| connect_again(&mut pair));
    let counts = ends.map(|(near, _)| fill(&mut pair.near.interface, near, 500));
    assert!(counts.iter().sum::<u64>() > 8);
    ends.iter().for_each(|&(near, _)| pair.near.interface.close(near));
    // The adapter delivers them with no more help from the near side.
    let far = pair.far();
    until("Closed", || far.progress() > 0 && far.seen.closed.len() == ends.len());
    for ((_, far_end), count) in ends.into_iter().zip(counts) {
        assert_eq!(
            messages_on(far, far_end),
            (0..count).map(|n| payload(n, 500)).collect::<Vec<_>>()
        );
        assert_eq!(
            far.seen.failure(far_end).unwrap().to_string(),
            "the peer closed the connection"
        );
    }
}

pub(super) fn stalled_peers_leave_room_for_the_others(settings: &str) {
    let mut pair = Pair::new(&format!("{settings} RC_TX_CQ_LEN=64"));
    let healthy = pair.accepted();
    let mut stalled = Side::open(&format!("{settings} RC_RX_QUEUE_LEN=16"), false);
    let endpoints =
        [0; 12].map(|_| pair.near.interface.connect(&stalled.interface.address()).unwrap());
    until("the connections", || {
        pair.near.progress() + stalled.progress() > 0
            && stalled.seen.accepted.len() == endpoints.len()
    });
    // Their credits come to more than the completion queue holds.
    let sent: u64 = endpoints.iter().map(|&end| fill(&mut pair.near.interface, end, 500)).sum();
    assert!(sent > 32, "{sent}");
    assert_carries_messages(&mut pair, healthy);
    until("the backlog", || stalled.progress() > 0 && stalled.seen.messages.len() as u64 == sent);
}
