//! Connecting machines with different devices, speeds, settings and orders of devices.

use gtest::fabric::{DeadEnd, Fabric, Port, TRANSPORTS};
use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload, until};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ucp::{Endpoint, Status, Worker};

use crate::{LONG, status};

pub(crate) fn port(name: &str, network: u8, gigabytes_per_second: f64) -> Port {
    let (transport, dead_end) = (TRANSPORTS[0], DeadEnd::Foreseen);
    Port {
        transport,
        name: name.into(),
        network,
        gigabytes_per_second,
        max_message: 8192,
        dead_end,
    }
}

fn machine() -> impl Strategy<Value = (Vec<Port>, String)> {
    let dead_end = select(vec![DeadEnd::Foreseen, DeadEnd::Refused, DeadEnd::TimesOut]);
    let port = (
        select(&TRANSPORTS[..]),
        0..3u8,
        select(vec![1.0, 2.5, 10.0, 10.0]),
        select(vec![512, 8192]),
        dead_end,
    );
    let name =
        |(index, (transport, network, gigabytes_per_second, max_message, dead_end)): (usize, _)| {
            Port {
                transport,
                name: format!("port{index}"),
                network,
                gigabytes_per_second,
                max_message,
                dead_end,
            }
        };
    let ports = vec(port, 1..6)
        .prop_map(move |ports| ports.into_iter().enumerate().map(name).collect::<Vec<_>>());
    let settings = (1..4u32, select(vec!["1", "4", "inf"]), select(vec!["auto", "0", "inf"]));
    let settings = settings.prop_map(|(rails, ratio, threshold)| {
        format!("MAX_RNDV_RAILS={rails} MULTI_LANE_MAX_RATIO={ratio} RNDV_THRESH={threshold}")
    });
    (ports.prop_shuffle(), settings)
}

const LENS: [usize; 5] = [8, 150_000, 0, 3000, 70_001];

/// Connects, and queues a message of each length at once.
fn start(from: &Worker, to: &Worker) -> ucp::Result<(Endpoint, Vec<ucp::SendRequest<Vec<u8>>>)> {
    let endpoint = from.connect(to.address())?;
    let sends =
        LENS.iter().zip(0..).map(|(&len, tag)| endpoint.tag_send(tag, payload(tag, len))).collect();
    Ok((endpoint, sends))
}

proptest! {
    #![proptest_config(gtest::cases(300))]

    #[test]
    fn whenever_a_path_exists_all_arrives_once_and_in_order(
        machines in [machine(), machine()],
        back_after in prop::option::of(0..8usize),
        seed: u64,
    ) {
        let fabric = Fabric::new(seed);
        let workers = machines.each_ref().map(|(ports, settings)| fabric.machine(ports, settings).unwrap().worker().unwrap());
        let progress = || workers[0].progress() + workers[1].progress();
        let mut started = vec![start(&workers[0], &workers[1])];
        if let Some(turns) = back_after {
            (0..turns).for_each(|_| _ = progress());
            started.push(start(&workers[1], &workers[0]));
        }
        let meet = |a: &Port, b: &Port| (a.transport, a.network) == (b.transport, b.network);
        let has_path = machines[0].0.iter().any(|a| machines[1].0.iter().any(|b| meet(a, b)));

        let mut endpoints = Vec::new();
        for (side, started) in started.into_iter().enumerate() {
            let receiver = &workers[1 - side];
            let outcome = started.and_then(|(endpoint, sends)| {
                let receives = LENS.map(|len| receiver.tag_recv(0, 0, Vec::with_capacity(len)));
                until("the sends", || progress() == 0 && sends.iter().all(|send| send.is_complete()));
                sends.into_iter().try_for_each(|send| send.wait().0)?;
                until("the receives", || progress() == 0 && receives.iter().all(|r| r.is_complete()));
                for ((receive, len), tag) in receives.into_iter().zip(LENS).zip(0..) {
                    assert_same(&receive.wait().1, &payload(tag, len));
                }
                endpoints.push(endpoint);
                Ok(())
            });
            prop_assert_eq!(outcome.is_ok(), has_path, "{:?}", outcome);
            prop_assert_eq!(receiver.tag_probe(0, 0), None);
            let Err(error) = outcome else { continue };
            for ours in &machines[side].0 {
                let (device, error) = (format!("{}/{}", ours.transport, ours.name), error.to_string());
                let mut theirs = machines[1 - side].0.iter().filter(|port| port.transport == ours.transport).peekable();
                prop_assert!(theirs.peek().is_some() || error.contains(&format!("{device}: the peer does not use")), "{error}");
                prop_assert!(theirs.all(|port| error.contains(&format!("{device} to {}: ", port.name))), "{error}");
            }
        }
        drop(endpoints);
        until("every connection to close", || progress() == 0 && fabric.open_ends() == 0);
    }
}

/// The share of a long message that goes on the second of two rails, in each direction.
fn second_rails_share(speeds: [[f64; 2]; 2], settings: [&str; 2]) -> [f64; 2] {
    [0, 1].map(|from| {
        let fabric = Fabric::new(1);
        let context = |side: usize| {
            let mut ports = vec![port("one", 1, speeds[side][0]), port("two", 2, speeds[side][1])];
            ports.rotate_left(side);
            fabric.machine(&ports, settings[side]).unwrap()
        };
        let pair = Pair::between(context(from), Some(context(1 - from).worker().unwrap()));
        pair.until("the rails", || is_ready(&pair.endpoint));
        let send = pair.endpoint.tag_send(1, payload(1, 1 << 20));
        assert_same(
            &pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(1 << 20))).1,
            &pair.sent(send).1,
        );
        (100.0 * fabric.sent_from("two") as f64 / f64::from(1 << 20)).round() / 100.0
    })
}

/// Whether an endpoint and all its lanes are connected.
pub(crate) fn is_ready(endpoint: &Endpoint) -> bool {
    let text = endpoint.describe();
    text.starts_with("lanes:") && !text.contains("not connected yet")
}

#[test]
fn rails_share_by_the_bandwidth_of_their_slower_end() {
    assert_eq!(second_rails_share([[10.0, 10.0]; 2], [""; 2]), [0.5; 2]);
    assert_eq!(second_rails_share([[10.0, 10.0], [10.0, 2.5]], [""; 2]), [0.2; 2]);
    assert_eq!(second_rails_share([[2.5, 10.0], [10.0, 10.0]], [""; 2]), [0.8; 2]);
}

#[test]
fn both_peers_drop_a_rail_that_is_far_slower_at_either_end() {
    assert_eq!(second_rails_share([[10.0, 10.0], [10.0, 1.0]], [""; 2]), [0.0; 2]);
    assert_eq!(
        second_rails_share([[10.0, 10.0], [10.0, 1.0]], ["MULTI_LANE_MAX_RATIO=10", ""]),
        [0.09, 0.0]
    );
}

#[test]
fn a_receiver_accepts_no_more_rails_than_its_own_setting() {
    assert_eq!(second_rails_share([[10.0, 10.0]; 2], ["MAX_RNDV_RAILS=1", ""]), [0.0; 2]);
    assert_eq!(
        status(Fabric::new(1).machine(&[port("one", 1, 1.0)], "MAX_RNDV_RAILS=0")),
        Some(Status::InvalidParam)
    );
}

fn pair_with(fabric: &Fabric, ports: [Vec<Port>; 2]) -> Pair {
    let [near, far] = ports.map(|ports| fabric.machine(&ports, "").unwrap());
    Pair::between(near, Some(far.worker().unwrap()))
}

#[test]
fn a_better_path_that_never_answers_is_passed_over() {
    for transport in TRANSPORTS {
        let ports = |network| {
            vec![
                Port { dead_end: DeadEnd::Silent, ..port("a", network, 10.0) },
                Port { transport, ..port("b", 9, 1.0) },
            ]
        };
        let pair = pair_with(&Fabric::new(1), [ports(1), ports(2)]);
        let send = pair.endpoint.tag_send(1, payload(1, LONG));
        assert_same(
            &pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(LONG))).1,
            &pair.sent(send).1,
        );
    }
}

#[test]
fn a_rail_that_breaks_while_idle_is_done_without() {
    let (fabric, ports) = (Fabric::new(1), vec![port("one", 1, 10.0), port("two", 2, 10.0)]);
    let pair = pair_with(&fabric, [ports.clone(), ports]);
    pair.until("the rails", || is_ready(&pair.endpoint));
    fabric.break_connections(Some("two"));
    pair.until("the loss", || pair.endpoint.describe().contains("dropped"));
    let send = pair.endpoint.tag_send(1, payload(1, LONG));
    assert_same(
        &pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(LONG))).1,
        &pair.sent(send).1,
    );
}
