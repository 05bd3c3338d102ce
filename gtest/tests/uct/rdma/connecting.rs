//! The handshake.

use std::time::Duration;

use gtest::interfaces::{Pair, Side};
use gtest::{assert_same, for_a_while, payload, until};
use ucs::Status;
use uct::{Access, InterfaceParams, Started};

use super::{assert_carries_messages, connect_again, messages_on};
use crate::conformance::{contents, expose, fill, put, send};

pub(super) fn an_endpoint_pushes_back_until_it_is_connected(settings: &str) {
    let (mut near, mut far) = (Side::open(settings, false), Side::open(settings, false));
    let endpoints = [0; 3].map(|_| near.interface.connect(&far.interface.address()).unwrap());
    for endpoint in endpoints {
        assert_eq!(send(&mut near.interface, endpoint, 1, &[]), Err(Status::NoResource));
        assert_eq!(near.interface.flush(endpoint), Ok(Started::Done));
    }
    until("Writable", || near.progress() + far.progress() > 0 && near.seen.writable.len() == 3);
    for (endpoint, n) in endpoints.into_iter().zip(0..) {
        assert_eq!(send(&mut near.interface, endpoint, 1, &[n]), Ok(Started::Done));
    }
    // The near side makes no more progress.
    until("the messages", || far.progress() > 0 && far.seen.messages.len() == 3);
    let mut seen: Vec<_> = far.seen.accepted.iter().map(|&end| messages_on(&far, end)).collect();
    seen.sort();
    assert_eq!(seen, [[[0]], [[1]], [[2]]]);
}

/// The far side has room for one datagram, and only a timer can wake the near side to repeat the
/// others.
pub(super) fn lost_datagrams_are_sent_again_by_a_sleeper(settings: &str) {
    const COUNT: usize = 3;
    let mut near = Side::open(settings, true);
    let mut far = Side::open(&format!("{settings} RC_WIREUP_QUEUE_LEN=1"), true);
    let endpoints = [0; COUNT].map(|_| near.interface.connect(&far.interface.address()).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| far.sleep_until(|far| far.seen.messages.len() == COUNT));
        for endpoint in endpoints {
            near.sleep_until(|near| send(&mut near.interface, endpoint, 1, b"once").is_ok());
        }
    });
    endpoints.into_iter().for_each(|endpoint| near.interface.close(endpoint));
    until("Closed", || near.progress() + far.progress() > 0 && far.seen.closed.len() == COUNT);
    assert_eq!((far.seen.accepted.len(), far.seen.messages.len()), (COUNT, COUNT));
    for &endpoint in &far.seen.accepted {
        assert_eq!(messages_on(&far, endpoint), [b"once"]);
        assert_eq!(far.seen.failure(endpoint).unwrap().status(), Status::ConnectionReset);
    }
}

pub(super) fn a_connect_that_is_closed_at_once_is_never_seen(settings: &str) {
    let mut pair = Pair::new(settings);
    let address = pair.far().interface.address();
    let abandoned = pair.near.interface.connect(&address).unwrap();
    pair.near.interface.close(abandoned);
    let far_end;
    (pair.endpoint, far_end) = connect_again(&mut pair);
    assert_carries_messages(&mut pair, far_end);
    assert_eq!((pair.far().seen.accepted.len(), pair.far().seen.closed.len()), (2, 0));
}

pub(super) fn a_peer_that_makes_no_progress_is_not_failed(settings: &str) {
    let settings = format!("{settings} RC_KEEPALIVE_INTERVAL=50ms RC_CONNECT_TIMEOUT=3s");
    let mut pair = Pair::new(&settings);
    let sent = fill(&mut pair.near.interface, pair.endpoint, 8) as usize;
    let address = pair.far().interface.address();
    pair.endpoint = pair.near.interface.connect(&address).unwrap();
    for_a_while(Duration::from_secs(4), || {
        pair.near.progress();
        std::thread::sleep(Duration::from_millis(5));
    });
    pair.run(|i, e| send(i, e, 1, &[])).map(drop).unwrap();
    pair.until("the messages", |pair| pair.far().seen.messages.len() > sent);
    assert_eq!(pair.near.seen.closed, []);
}

pub(super) fn ports_agree_on_the_smaller_packet(settings: &str) {
    let mut pair = Pair::new(settings);
    let (memory, key) = expose(&mut pair, 5000, Access::WRITE);
    let mut small = pair.another(&format!("{settings} IB_PATH_MTU=256"));
    put(&mut small, &key, key.start(), &payload(1, 5000)).unwrap();
    assert_same(&contents(&memory), &payload(1, 5000));
}

pub(super) fn bad_settings_are_named(settings: &str) {
    for bad in ["IB_GID_INDEX=255", "IB_GID_INDEX=256", "IB_PATH_MTU=1500", "RC_RX_QUEUE_LEN=0"] {
        let config = gtest::config(&format!("{settings} {bad}")).uct;
        let opened = uct::discover(&config, &uct::components(&config))
            .and_then(|found| found.resources[0].open(&InterfaceParams::default()));
        let (error, name) = (opened.unwrap_err().to_string(), bad.split_once('=').unwrap().0);
        assert!(error.contains(&format!("UCX_{name}")), "{error}");
    }
}
