//! Workers in separate processes, including peers that exit, stall or are killed.

use gtest::process::Peer;
use gtest::workers::{EXACT, worker};
use gtest::{DEADLINE, assert_same, payload};
use ucp::{Context, RecvError, Status, TagInfo, Worker};

const LARGE: usize = 8 << 20;

fn start(settings: &str, role: &str, worker: &Worker) -> Peer {
    Peer::start(env!("CARGO_BIN_EXE_peer"), settings, role, worker)
}

#[track_caller]
fn receive(worker: &Worker, tag: u64, len: usize) -> (Result<TagInfo, RecvError>, Vec<u8>) {
    let receive = worker.tag_recv(tag, EXACT, Vec::with_capacity(len));
    assert!(receive.wait_for(DEADLINE), "message {tag} did not come");
    receive.wait()
}

fn messages_of_every_protocol_come_back_from_an_echo(settings: &str) {
    const SIZES: [usize; 8] = [0, 8, 49, 5000, 40_000, 200_000, 1_000_003, LARGE];
    let context = Context::new(gtest::config(settings)).unwrap();
    let worker = context.worker().unwrap();
    let mut peer = start(settings, &format!("echo {}", 2 * SIZES.len()), &worker);
    let endpoint = worker.connect(&peer.address).unwrap();
    for (len, tag) in SIZES.into_iter().zip((0..).step_by(2)) {
        let mut memory = context.allocate(len).unwrap();
        memory.copy_from_slice(&payload(tag + 1, len));
        let sends =
            (endpoint.tag_send(tag, payload(tag, len)), endpoint.tag_send_sync(tag + 1, memory));
        for tag in [tag, tag + 1] {
            assert_same(&receive(&worker, tag, len).1, &payload(tag, len));
        }
        assert!(sends.0.wait_for(DEADLINE) && sends.1.wait_for(DEADLINE));
        assert_eq!((sends.0.wait().0, sends.1.wait().0), (Ok(()), Ok(())));
    }
    peer.await_success(|| _ = worker.progress());
}

fn what_a_peer_completed_arrives_though_it_exited_before_we_looked(settings: &str) {
    let worker = worker(settings);
    start(settings, "send-and-exit 100 500", &worker).await_success(|| ());
    (0..100).for_each(|tag| assert_same(&receive(&worker, tag, 500).1, &payload(tag, 500)));
}

fn a_completed_receive_releases_its_sender_with_no_more_progress(settings: &str) {
    let worker = worker(settings);
    let mut peer = start(settings, "receive-and-stall 6", &worker);
    let endpoint = worker.connect(&peer.address).unwrap();
    let sends = [8, LARGE, 8, 8, LARGE, 8].map(|len| endpoint.tag_send_sync(1, payload(1, len)));
    peer.await_stall(|| _ = worker.progress());
    assert!(sends.into_iter().all(|send| send.wait_for(DEADLINE) && send.wait().0.is_ok()));
}

fn a_killed_receiver_fails_each_send_and_no_other_peer(settings: &str) {
    let worker = worker(settings);
    let (mut doomed, mut healthy) =
        (start(settings, "receive-and-stall 1", &worker), start(settings, "echo 1", &worker));
    let [to_doomed, to_healthy] =
        [&doomed, &healthy].map(|peer| worker.connect(&peer.address).unwrap());
    assert!(to_doomed.tag_send(0, "first").wait_for(DEADLINE));
    doomed.await_stall(|| _ = worker.progress());

    // Announced, awaiting an acknowledgement, and queued behind a full transport.
    let mut sends =
        vec![to_doomed.tag_send(1, payload(1, LARGE)), to_doomed.tag_send_sync(2, payload(2, 8))];
    sends.extend((0..2000).map(|_| to_doomed.tag_send(3, vec![0; 20_000])));
    sends.retain(|send| !send.is_complete());
    let unrelated = worker.tag_recv(9, EXACT, [0; 5]);
    doomed.kill();

    assert!(sends.iter().all(|send| send.wait_for(DEADLINE)));
    let error = to_doomed.error().expect("the endpoint has failed");
    assert_eq!(error.status(), Status::ConnectionReset, "{error}");
    let results: Vec<_> = sends.into_iter().map(|send| send.wait().0).collect();
    assert!(
        [&results[0], &results[1], results.last().unwrap()]
            .iter()
            .all(|r| **r == Err(error.clone()))
    );
    assert_eq!(to_doomed.tag_send(0, "late").wait().0, Err(error));

    assert!(to_healthy.tag_send(9, "alive").wait_for(DEADLINE) && unrelated.wait_for(DEADLINE));
    assert_eq!(&unrelated.wait().1, b"alive");
    healthy.await_success(|| _ = worker.progress());
}

fn a_killed_sender_fails_the_receives_of_what_it_had_begun(settings: &str) {
    // Eager in parts, and rendezvous. The first is matched before the death, and the second after.
    for (threshold, count) in [("inf", 1), ("auto", 2)] {
        let settings = format!("{settings} RNDV_THRESH={threshold}");
        let worker = worker(&settings);
        let mut peer =
            start(&settings, &format!("start-sends-and-stall {count} {}", 8 * LARGE), &worker);
        peer.await_stall(|| ());
        gtest::until("the announcement", || {
            worker.progress() == 0 && worker.tag_probe(count - 1, EXACT).is_some()
        });
        let first = worker.tag_recv(0, EXACT, Vec::with_capacity(8 * LARGE));
        peer.kill();
        assert!(first.wait_for(DEADLINE));
        let later = (1..count).map(|tag| receive(&worker, tag, 8 * LARGE));
        for (result, bytes) in [first.wait()].into_iter().chain(later) {
            assert!(
                matches!(&result, Err(RecvError::Failed(e)) if e.status() == Status::ConnectionReset),
                "{result:?}"
            );
            assert!(bytes.is_empty());
        }
    }
}

gtest::for_each_variant! {
    [shm: "TLS=sm", cma: "TLS=sm RNDV_SCHEME=get_zcopy", tcp: "TLS=tcp", tcp_ipv6: "TLS=tcp TCP_AF_PRIO=inet6"]
    [
        messages_of_every_protocol_come_back_from_an_echo,
        what_a_peer_completed_arrives_though_it_exited_before_we_looked,
        a_completed_receive_releases_its_sender_with_no_more_progress,
        a_killed_receiver_fails_each_send_and_no_other_peer,
        a_killed_sender_fails_the_receives_of_what_it_had_begun,
    ]
}

#[test]
#[ignore = "needs 11 GiB of memory; contrib/test --full runs it"]
fn one_message_of_five_gibibytes() {
    const LEN: usize = (5 << 30) + 3;
    fn send<B: ucp::SendBuffer>(worker: &Worker, settings: &str, buffer: B) -> B {
        let mut peer = start(settings, &format!("check {LEN}"), worker);
        let endpoint = worker.connect(&peer.address).unwrap();
        let send = endpoint.tag_send(5, buffer);
        assert!(send.wait_for(4 * DEADLINE));
        peer.await_success(|| _ = worker.progress());
        let (result, buffer) = send.wait();
        result.map(|()| buffer).unwrap()
    }

    let mut bytes = payload(5, LEN);
    for settings in ["TLS=sm", "TLS=sm RNDV_SCHEME=get_zcopy", "TLS=tcp"] {
        bytes = send(&worker(settings), settings, bytes);
    }
    let context = Context::new(gtest::config("TLS=sm")).unwrap();
    let mut memory = context.allocate(LEN).unwrap();
    memory.copy_from_slice(&bytes);
    drop(bytes);
    send(&context.worker().unwrap(), "TLS=sm", memory);
}

#[test]
#[ignore = "needs an adapter; contrib/test-rdma runs it"]
fn messages_of_every_protocol_come_back_from_an_rdma_echo() {
    messages_of_every_protocol_come_back_from_an_echo(&gtest::rdma_settings(""));
}

#[test]
#[ignore = "needs an adapter; contrib/test-rdma runs it"]
fn a_completed_rdma_receive_releases_its_sender_with_no_more_progress() {
    a_completed_receive_releases_its_sender_with_no_more_progress(&gtest::rdma_settings(""));
}
