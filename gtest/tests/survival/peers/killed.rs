//! A peer is killed: at each step, at full speed, in the middle of a write, and while we sleep.

use std::time::Duration;

use gtest::child::{Channel, Child};
use gtest::workers::{EXACT, sleep_until, sleeper, worker};
use gtest::{DEADLINE, assert_same, is_full, until};
use rustix::process::{Signal, getpid, kill_process};
use ucp::{Generic, Pack, RecvError, Status};

use super::side::{BYTES, LONG, Side, connect_and_stall};

fn assert_prompt(delay: Duration) {
    assert!(!is_full() || delay < Duration::from_secs(1), "the handler ran after {delay:?}");
}

fn step_when_told(settings: &str, parent: &mut Channel) {
    let side = Side::meet(settings, parent);
    side.start_everything();
    loop {
        parent.tell([u8::from(side.is_done())]);
        parent.hear();
        side.worker.progress();
    }
}

/// Kills the peer after so many progress calls on each side, and says whether all was done by then.
fn kill_after(settings: &str, steps: usize) -> bool {
    let mut peer = Child::start(step_when_told, settings);
    let (side, bystander) = (Side::meet(settings, &mut peer), worker(settings));
    let to_bystander = side.worker.connect(bystander.address()).unwrap();
    let across = to_bystander.tag_send(0, &BYTES[..]);
    until("the bystander", || {
        side.worker.progress() + bystander.progress() == 0 && bystander.tag_probe(0, 0).is_some()
    });
    side.start_everything();
    let mut is_done = peer.hear() == [1];
    for _ in 0..steps {
        if is_done {
            break;
        }
        peer.tell("step");
        is_done = peer.hear() == [1];
        side.worker.progress();
        is_done &= side.is_done();
    }
    peer.kill();
    assert_prompt(side.await_failure(Status::ConnectionReset).1);
    let close = side.endpoint.clone().close();
    assert!(close.is_complete());
    assert_eq!(close.wait().unwrap_err().status(), Status::ConnectionReset);

    let receive = bystander.tag_recv(0, EXACT, Vec::with_capacity(LONG));
    until("the bystander", || {
        side.worker.progress() + bystander.progress() == 0
            && across.is_complete()
            && receive.is_complete()
    });
    assert_eq!((across.wait().0, to_bystander.error()), (Ok(()), None));
    assert_same(&receive.wait().1, &BYTES);
    is_done
}

fn a_peer_is_killed_at_each_step_of_every_protocol(settings: &str) {
    // Past the first few, the steps of a long transfer are much alike.
    let thinning = if is_full() { 64 } else { 3 };
    let mut steps = 0;
    while !kill_after(settings, steps) {
        steps += 1 + steps / thinning;
        assert!(steps < 10_000_000, "the transfers never end");
    }
    assert!(steps > 2);
}

fn a_peer_is_killed_wherever_it_happens_to_be(settings: &str) {
    let run = |settings: &str, parent: &mut Channel| {
        let side = Side::meet_fully(settings, parent);
        side.start_everything();
        sleep_until(&side.worker, || false);
    };
    for turns in (0..if is_full() { 60 } else { 6 }).map(|n| n * n) {
        let mut peer = Child::start(run, settings);
        let side = Side::meet_fully(settings, &mut peer);
        side.start_everything();
        (0..turns).for_each(|_| _ = side.worker.progress());
        peer.kill();
        assert_prompt(side.await_failure(Status::ConnectionReset).1);
    }
}

/// Bytes whose process dies half way through writing the last of them to the transport.
struct Fatal(usize);

impl Pack for Fatal {
    fn packed_len(&self) -> usize {
        self.0
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> ucp::Result<usize> {
        let is_last = offset + out.len() == self.0;
        let len = if is_last { out.len() / 2 } else { out.len() };
        out[..len].copy_from_slice(&BYTES[offset..][..len]);
        if is_last {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        Ok(len)
    }
}

fn a_peer_dies_in_the_middle_of_a_write(settings: &str) {
    let die = |settings: &str, parent: &mut Channel| {
        let side = Side::meet_fully(settings, parent);
        let len = usize::from_le_bytes(parent.hear().try_into().unwrap());
        side.endpoint.tag_send_sync(1, "whole").wait().0.unwrap();
        side.endpoint.tag_send(1, Generic(Fatal(len))).wait().0.unwrap();
    };
    for len in [200, LONG] {
        let mut peer = Child::start(die, settings);
        let side = Side::meet_fully(settings, &mut peer);
        let buffer = side.worker.tag_recv_multi(1, EXACT, vec![0; 2 * LONG]);
        side.start_the_unanswered();
        peer.tell(len.to_le_bytes());
        assert!(!peer.await_end(|| _ = side.worker.progress()).success());
        side.await_any_failure();

        assert_eq!(buffer.next_message().unwrap().1, b"whole");
        // Only a message of several frames is seen at all.
        let mut torn = None;
        sleep_until(&side.worker, || {
            torn = buffer.next_message().map(|(placement, _)| placement.result);
            torn.is_some() || len < LONG
        });
        assert_eq!(torn.is_some(), len == LONG);
        assert!(torn.is_none_or(|result| matches!(result, Err(RecvError::Failed(_)))));
    }
}

fn a_worker_that_is_asleep_wakes_for_a_death(settings: &str) {
    let mut peer = Child::start(connect_and_stall, settings);
    let side = Side::meet_fully(settings, &mut peer);
    peer.hear();
    until("sleep", || side.worker.progress() == 0 && side.worker.arm() == Ok(ucp::Armed::Yes));
    peer.kill();
    assert!(ucs::sys::wait_readable(side.worker.event_fd().unwrap(), DEADLINE).unwrap());
    assert_prompt(side.await_failure(Status::ConnectionReset).1);
}

fn a_client_is_killed_at_each_step_of_connecting(settings: &str) {
    let client = |settings: &str, parent: &mut Channel| {
        let (worker, listener) = (worker(settings), String::from_utf8(parent.hear()).unwrap());
        let _server = worker.connect_to_listener(listener.parse().unwrap(), b"").unwrap();
        loop {
            parent.hear();
            worker.progress();
            parent.tell("stepped");
        }
    };
    for steps in 0..8 {
        let (server, mut peer) = (sleeper(settings), Child::start(client, settings));
        let listener = server.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        peer.tell(listener.local_addr().to_string());
        let mut step = || {
            peer.tell("step");
            peer.hear();
            // Sockets are looked at only as time passes.
            gtest::child::nap();
            server.progress();
        };
        let mut request = None;
        until("the request", || {
            step();
            request = listener.next_request();
            request.is_some()
        });
        let endpoint = server.accept(request.unwrap()).unwrap();
        let send = endpoint.tag_send(1, &BYTES[..]);
        (0..steps).for_each(|_| step());
        peer.kill();
        sleep_until(&server, || send.is_complete());
        assert_eq!(send.wait().0.unwrap_err().status(), Status::ConnectionReset);
    }
}

on_every_transport!([
    a_peer_is_killed_at_each_step_of_every_protocol,
    a_peer_is_killed_wherever_it_happens_to_be,
    a_peer_dies_in_the_middle_of_a_write,
    a_worker_that_is_asleep_wakes_for_a_death,
    a_client_is_killed_at_each_step_of_connecting,
]);

mod far {
    mod model {
        use super::super::{Child, Side, Status, assert_prompt, connect_and_stall, sleep_until};

        /// In another PID namespace it cannot be watched, as on another host.
        #[test]
        #[ignore = "needs the adapter model; contrib/test-mlx5 runs it"]
        fn rdma_probes_find_that_a_peer_has_gone() {
            let settings = gtest::rdma_settings("RC_CONNECT_TIMEOUT=5s");
            let apart = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"];
            let mut peer = Child::start_under(&apart, connect_and_stall, &settings);
            let side = Side::meet_fully(&settings, &mut peer);
            peer.hear();
            peer.kill();
            assert_prompt(side.await_failure(Status::EndpointTimeout).1);

            let too_late = side.worker.connect(&side.peer).unwrap();
            sleep_until(&side.worker, || too_late.error().is_some());
            let error = too_late.error().unwrap().to_string();
            assert!(error.contains("UCX_RC_CONNECT_TIMEOUT"), "{error}");
        }
    }
}
