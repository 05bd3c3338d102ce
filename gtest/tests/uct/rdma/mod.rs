//! The mechanisms of rc_verbs and its memory domain, on the adapter that `UCR_TEST_RDMA` names.

mod connecting;
mod failures;
mod model;
mod processes;
mod registration;

use connecting::*;
use failures::*;
use gtest::interfaces::{Pair, Side};
use gtest::payload;
use processes::*;
use registration::*;
use uct::Endpoint;

use crate::conformance::send;

/// Opens one more connection between the two sides, and returns its near and far ends.
fn connect_again(pair: &mut Pair) -> (Endpoint, Endpoint) {
    let (address, before) = (pair.far().interface.address(), pair.far().seen.accepted.len());
    let near = pair.near.interface.connect(&address).unwrap();
    pair.until("the connection", |pair| pair.far().seen.accepted.len() > before);
    (near, pair.far().seen.accepted[before])
}

fn messages_on(side: &Side, endpoint: Endpoint) -> Vec<Vec<u8>> {
    side.seen.messages.iter().filter(|m| m.0 == endpoint).map(|m| m.2.clone()).collect()
}

/// Sends more messages over the pair's endpoint than any queue of the far side holds.
fn assert_carries_messages(pair: &mut Pair, far_end: Endpoint) {
    let sent: Vec<_> = (0..100).map(|n| payload(n, 200)).collect();
    pair.far().seen.messages.clear();
    sent.iter().for_each(|bytes| _ = pair.start(|i, e| send(i, e, 1, bytes)).unwrap());
    pair.until("the messages", |pair| pair.far().seen.messages.len() >= sent.len());
    assert_eq!(messages_on(pair.far(), far_end), sent);
}

gtest::for_each_variant! {
    [
        // With no keepalive to fall back on, unless a test sets one.
        #[ignore = "needs an adapter: run contrib/test-rdma"]
        rc_verbs: &gtest::rdma_settings("RC_KEEPALIVE_INTERVAL=inf"),
    ]
    [
        an_endpoint_pushes_back_until_it_is_connected,
        lost_datagrams_are_sent_again_by_a_sleeper,
        a_connect_that_is_closed_at_once_is_never_seen,
        a_peer_that_makes_no_progress_is_not_failed,
        ports_agree_on_the_smaller_packet,
        bad_settings_are_named,
        a_failed_request_fails_its_endpoint_alone_and_once,
        a_sleeping_target_hears_that_its_queue_pair_broke,
        a_bad_local_key_is_an_error,
        closing_ends_the_peers_access,
        completed_sends_outlast_a_close_while_the_peer_has_no_room,
        stalled_peers_leave_room_for_the_others,
        two_processes_exchange_messages_and_memory,
        a_sleeper_notices_a_killed_peer,
        passing_the_locking_limit_names_ulimit,
        a_registration_takes_only_the_access_asked_for,
        on_demand_memory_is_reachable,
    ]
}
