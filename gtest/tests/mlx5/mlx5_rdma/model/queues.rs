//! rc_mlx5 on adapters of each kind, and on one that has stopped.

use gtest::interfaces::Pair;
use gtest::payload;
use ucs::Status;
use uct::{Access, AtomicOps};

use super::super::control;
use super::super::rig::{Arena, Rig, open_domain, settings};
use super::CHUNK;

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn rc_mlx5_is_offered_only_when_it_is_named() {
    let offered = |names: &str| {
        let config = gtest::config(&settings(&format!("TLS={names}"))).uct;
        let found = uct::discover(&config, &uct::components(&config)).unwrap().resources;
        ["rc_verbs", "rc_mlx5"].map(|name| found.iter().any(|r| r.device.transport == name))
    };
    for names in ["all", "rc", "ib", "^tcp", "rc_v,self"] {
        assert_eq!(offered(names), [true, false], "{names}");
    }
    for names in ["rc_mlx5", "rc_x", r"\rc_mlx5,self", "RC_X"] {
        assert_eq!(offered(names), [false, true], "{names}");
    }
    assert_eq!(offered("rc,rc_x"), [true, true]);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn rc_mlx5_says_what_an_adapter_lacks() {
    for adapter in ["devx=n", "rmp=n"] {
        control::begin(adapter);
        let error = open_domain(&settings("TLS=rc_mlx5")).err().unwrap().to_string();
        assert!(error.contains("rc_mlx5") && error.contains("DevX"), "{error}");
        assert_eq!(control::live(None), 0);
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn rc_mlx5_works_on_each_kind_of_adapter() {
    let kinds = ["link=roce", "blueflame=n", "scatter=n", "host_endian=n", "masked_atomics=n"];
    for adapter in kinds {
        control::begin(adapter);
        let (mut rig, mut arena) = (Rig::new(&settings("TLS=rc_mlx5")), Arena::new(8, 2 * CHUNK));
        let narrow = rig.pair.near.interface.capabilities().atomics32;
        // The kernel offers no atomics where their results would need swapping.
        let is_lacking = matches!(adapter, "host_endian=n" | "masked_atomics=n");
        assert_eq!(narrow == AtomicOps::all(), !is_lacking, "{adapter}");
        let region = arena.register(&*rig.domain, Access::all()).unwrap();
        let key = rig.unpack(&region.pack_key());
        rig.assert_reaches(&key, &mut arena, CHUNK);
        let _ = rig.pair.start(|i, e| i.am_short(e, 1, 0, b"short")).unwrap();
        rig.pair.until("the message", |pair| !pair.far().seen.messages.is_empty());
        assert_eq!(rig.pair.far().seen.messages[0].2[8..], *b"short");
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_full_ring_pushes_back_and_loses_nothing() {
    control::begin("");
    let mut pair = Pair::new(&settings("TLS=rc_mlx5 RC_TX_QUEUE_LEN=8 RC_RX_QUEUE_LEN=128"));
    let mut sent = Vec::new();
    for round in 0..5 {
        pair.flush().unwrap();
        control::hold(true);
        let (before, endpoint) = (sent.len(), pair.endpoint);
        let refusal = loop {
            // The first of each round takes one block, and the others the most there can be.
            let bytes = payload(sent.len() as u64, if sent.len() == before { round } else { 212 });
            match pair.near.interface.am_short(endpoint, 1, 0, &bytes) {
                Ok(_) => sent.push(bytes),
                Err(status) => break status,
            }
        };
        assert_eq!((refusal, sent.len() - before), (Status::NoResource, 7));
        pair.near.seen.writable.clear();
        control::hold(false);
        pair.until("room", |pair| !pair.near.seen.writable.is_empty());
        pair.until("the messages", |pair| pair.far().seen.messages.len() == sent.len());
    }
    assert!(pair.far().seen.messages.iter().map(|message| &message.2[8..]).eq(&sent));
}
