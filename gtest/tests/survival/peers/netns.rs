//! Two hosts that are network namespaces of the test's own, and nftables between them.

use std::process::Command;
use std::time::Duration;

use gtest::child::{Channel, Child, Role, nap};
use gtest::workers::{sleep_until, sleeper};
use gtest::{is_full, until};
use ucp::{Endpoint, Status, Worker};

use super::side::{Side, connect_and_stall};
use super::stopped::{IMPATIENT, compute_then_receive, doze, fill_buffers};

fn shell(script: &str) {
    let script = format!("PATH=$PATH:/usr/sbin:/sbin; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success(), "{script}");
}

/// Runs `test` on a host with no devices. The full tier leaves every timeout at its default.
fn on_a_host(test: Role) {
    let timeouts = format!("{IMPATIENT} TCP_CONNECT_TIMEOUT=3s CM_CONNECT_TIMEOUT=3s");
    let settings = format!("NET_DEVICES=wire {}", if is_full() { "" } else { &timeouts });
    Child::start_under(&["unshare", "--map-root-user", "--net"], test, &settings)
        .await_success(nap);
}

fn bring_up(host: u8, settings: &str) {
    shell(&format!("ip addr add 10.1.0.{host}/24 dev wire; ip link set wire up"));
    let config = gtest::config(&format!("{settings} TLS=tcp LOG_LEVEL=error"));
    until("the wire", || {
        nap();
        ucp::Context::new(config.clone()).is_ok()
    });
}

/// Starts a child on a second host, where it begins with `plug_in`.
fn far_host(role: Role, settings: &str) -> Child {
    // It does not give up first, which we might hear of.
    let patient = format!("{settings} TCP_KEEPIDLE=inf");
    let mut child = Child::start_under(&["unshare", "--net"], role, &patient);
    child.hear();
    shell(&format!("ip link add wire type veth peer name wire netns {}", child.id()));
    child.tell("wired");
    bring_up(1, settings);
    child
}

fn plug_in(settings: &str, parent: &mut Channel) {
    parent.tell("apart");
    parent.hear();
    bring_up(2, settings);
}

fn stalled_far_host(settings: &str) -> (Child, Side) {
    let stall = |settings: &str, parent: &mut Channel| {
        plug_in(settings, parent);
        connect_and_stall(settings, parent);
    };
    let mut peer = far_host(stall, settings);
    let side = Side::meet_fully(settings, &mut peer);
    peer.hear();
    (peer, side)
}

fn computing_far_host(settings: &str) -> (Child, Side) {
    let compute = |settings: &str, parent: &mut Channel| {
        plug_in(settings, parent);
        compute_then_receive(settings, parent);
    };
    let mut peer = far_host(compute, settings);
    let side = Side::meet_fully(settings, &mut peer);
    (peer, side)
}

/// Drops every packet at this host's `input` or `output`.
fn cut(hook: &str) {
    let chain = format!("chain c {{ type filter hook {hook} priority 0; policy drop; }}");
    shell(&format!("nft 'table inet cut {{ {chain}; }}'"));
}

fn assert_partitioned(side: &Side) {
    let (error, delay) = side.await_failure(Status::EndpointTimeout);
    assert!(error.to_string().contains("UCX_TCP_KEEPIDLE"), "{error}");
    assert!(!is_full() || delay < Duration::from_secs(36), "{delay:?}");
}

#[track_caller]
fn assert_fails(worker: &Worker, endpoint: &Endpoint, status: Status, words: &str) {
    let send = endpoint.tag_send_sync(1, "never");
    sleep_until(worker, || send.is_complete());
    let error = send.wait().0.unwrap_err();
    assert!(error.status() == status && error.to_string().contains(words), "{error:?}");
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_partition_fails_an_idle_endpoint() {
    on_a_host(|settings, _| {
        let (_peer, side) = stalled_far_host(settings);
        side.start_the_unanswered();
        doze(&side.worker, Duration::from_millis(300));
        cut("input");
        assert_partitioned(&side);
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_partition_fails_an_endpoint_whose_data_is_not_acknowledged() {
    on_a_host(|settings, _| {
        let (_peer, side) = stalled_far_host(settings);
        cut("input");
        side.start_everything();
        assert_partitioned(&side);
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_partition_fails_an_endpoint_whose_data_cannot_leave() {
    on_a_host(|settings, _| {
        let (_peer, side) = stalled_far_host(settings);
        cut("output");
        side.start_everything();
        assert_partitioned(&side);
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_partition_fails_an_endpoint_whose_peer_had_a_full_window() {
    on_a_host(|settings, _| {
        let (mut peer, side) = computing_far_host(settings);
        fill_buffers(&side, &mut peer, 10);
        side.start_the_unanswered();
        doze(&side.worker, Duration::from_secs(1));
        cut("input");
        assert_partitioned(&side);
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_short_outage_loses_nothing() {
    on_a_host(|_, _| {
        let (mut peer, side) = computing_far_host("NET_DEVICES=wire TCP_KEEPCNT=30");
        cut("input");
        fill_buffers(&side, &mut peer, 100);
        peer.tell(100u64.to_le_bytes());
        let flush = side.endpoint.flush();
        doze(&side.worker, Duration::from_millis(700));
        assert!(!flush.is_complete());
        shell("nft delete table inet cut");
        sleep_until(&side.worker, || flush.is_complete());
        assert_eq!(flush.wait(), Ok(()));
        peer.tell("flushed");
        peer.await_success(|| _ = side.worker.progress());
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_peer_that_is_not_there_differs_from_a_host_that_is_not() {
    on_a_host(|settings, _| {
        let come_and_go = |settings: &str, parent: &mut Channel| {
            plug_in(settings, parent);
            let address = sleeper(settings).address().clone();
            parent.tell(address.as_bytes());
            parent.stall();
        };
        let (mut peer, worker) = (far_host(come_and_go, settings), sleeper(settings));
        let address = ucp::Address::from_bytes(&peer.hear()).unwrap();
        let listener = "10.1.0.2:4000".parse().unwrap();
        assert_eq!(super::restarted::refusal(&worker, &address).status(), Status::Unreachable);
        let client = worker.connect_to_listener(listener, b"").unwrap();
        assert_fails(&worker, &client, Status::Unreachable, "refused");

        cut("input");
        let endpoint = worker.connect(&address).unwrap();
        let client = worker.connect_to_listener(listener, b"").unwrap();
        assert_fails(&worker, &endpoint, Status::TimedOut, "UCX_TCP_CONNECT_TIMEOUT");
        assert_fails(&worker, &client, Status::TimedOut, "UCX_CM_CONNECT_TIMEOUT");
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_partition_fails_a_client_that_waits_for_its_answer() {
    on_a_host(|settings, _| {
        let keep_waiting = |settings: &str, parent: &mut Channel| {
            plug_in(settings, parent);
            let worker = sleeper(settings);
            let listener = worker.listen("10.1.0.2:4000".parse().unwrap()).unwrap();
            parent.tell("listening");
            sleep_until(&worker, || listener.next_request().map(std::mem::forget).is_some());
            parent.tell("asked");
            parent.stall();
        };
        let (mut peer, worker) = (far_host(keep_waiting, settings), sleeper(settings));
        peer.hear();
        let client = worker.connect_to_listener("10.1.0.2:4000".parse().unwrap(), b"").unwrap();
        peer.hear_during(|| _ = worker.progress());
        cut("input");
        assert_fails(&worker, &client, Status::EndpointTimeout, "10.1.0.2:4000");
    });
}

#[test]
#[ignore = "needs namespaces and nftables; contrib/test runs it"]
fn a_peer_that_restarts_on_the_same_port_refuses_its_old_address() {
    on_a_host(|_, _| {
        shell("ip link set lo up");
        super::restarted::restart("TLS=tcp", "TLS=tcp TCP_PORT_RANGE=4000");
    });
}
