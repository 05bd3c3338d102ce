//! Which transport and protocol an endpoint ends up with.

use gtest::workers::{EXACT, Pair, worker};
use gtest::{DEADLINE, assert_same, payload};
use ucp::Status;

/// The protocols of ordinary memory and of library allocations, by rising size.
fn protocols(settings: &str) -> [Vec<String>; 2] {
    let table = Pair::new(settings).endpoint.describe();
    let words = |line: &str| {
        let choice = line.split(" (").next().unwrap();
        choice.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")
    };
    ["ordinary memory", "library allocations"].map(|memory| {
        let is_title = |line: &&str| line.starts_with("tag or active") && line.contains(memory);
        let section = table.lines().skip_while(|line| !is_title(line)).skip(1);
        section.take_while(|line| line.starts_with(' ')).map(words).collect()
    })
}

#[test]
fn the_cost_model_picks_eager_and_then_the_cheapest_rendezvous() {
    let (eager, stream) = ("eager over shm/memory", "rendezvous, streamed over shm/memory");
    assert_eq!(
        protocols("TLS=all"),
        [[eager, stream], [eager, "rendezvous, read through shm/memory"]]
    );
    assert_eq!(protocols("TLS=^shm")[0], ["eager over tcp/lo", "rendezvous, streamed over tcp/lo"]);
    assert_eq!(protocols("TLS=self")[0].last().unwrap(), "rendezvous, read through self/memory");
}

#[test]
fn settings_override_the_model() {
    assert_eq!(protocols("TLS=sm RNDV_THRESH=inf")[1], ["eager over shm/memory"]);
    assert_eq!(
        protocols("TLS=sm RNDV_THRESH=0 RNDV_SCHEME=get_zcopy")[0],
        ["rendezvous, read through cma/memory"]
    );
    assert_eq!(
        protocols("TLS=sm RNDV_THRESH=0 RNDV_SCHEME=am")[1],
        ["rendezvous, streamed over shm/memory"]
    );
    assert_eq!(
        protocols("TLS=tcp,cma RNDV_THRESH=0 RNDV_SCHEME=get_zcopy")[0],
        ["rendezvous, streamed over tcp/lo"]
    );
}

#[test]
fn the_threshold_is_the_first_size_that_waits_for_a_receive() {
    for transport in ["self", "sm", "tcp"] {
        let pair = Pair::new(&format!("TLS={transport} RNDV_THRESH=intra:1000,inter:1"));
        pair.sent(pair.endpoint.tag_send(1, payload(1, 999))).0.unwrap();
        let send = pair.endpoint.tag_send(2, payload(1, 1000));
        pair.arrived(2);
        assert!(!send.wait_for(std::time::Duration::from_millis(5)));
    }
}

#[test]
fn a_read_needs_nothing_more_of_the_sender() {
    let pair = Pair::new("TLS=sm RNDV_SCHEME=get_zcopy");
    let mut memory = pair.context.allocate(1 << 20).unwrap();
    memory.copy_from_slice(&payload(1, 1 << 20));
    let _sends =
        (pair.endpoint.tag_send(1, memory), pair.endpoint.tag_send(1, payload(1, 1 << 20)));
    for _ in 0..2 {
        let receive = pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(1 << 20));
        assert!(receive.wait_for(DEADLINE));
        assert_same(&receive.wait().1, &payload(1, 1 << 20));
    }
}

#[test]
fn a_finished_read_is_not_held_up_by_those_behind_it() {
    const LEN: usize = 20 << 20;
    let pair = Pair::new("TLS=sm RNDV_SCHEME=get_zcopy");
    let _sends: Vec<_> = (0..4).map(|tag| pair.endpoint.tag_send(tag, vec![1; LEN])).collect();
    pair.arrived(3);
    let receives: Vec<_> =
        (0..4).map(|tag| pair.receiver().tag_recv(tag, EXACT, Vec::with_capacity(LEN))).collect();
    pair.until("the first receive", || receives[0].is_complete());
    assert!(!receives[3].is_complete());
}

#[test]
fn a_receiver_that_cannot_take_an_offer_has_the_message_streamed() {
    let sender = worker("TLS=sm RNDV_THRESH=0 RNDV_SCHEME=get_zcopy");
    for settings in [r"TLS=\shm", "TLS=sm RNDV_SCHEME=am"] {
        let receiver = worker(settings);
        let endpoint = sender.connect(receiver.address()).unwrap();
        let send = endpoint.tag_send(1, payload(1, 500_000));
        let receive = receiver.tag_recv(1, EXACT, Vec::with_capacity(500_000));
        gtest::until("both", || {
            sender.progress() + receiver.progress() == 0
                && send.is_complete()
                && receive.is_complete()
        });
        assert_same(&receive.wait().1, &payload(1, 500_000));
    }
}

#[test]
fn peers_with_different_transports_meet_on_what_they_share() {
    let (everything, only_tcp, only_shm) =
        (worker("TLS=all"), worker("TLS=tcp"), worker("TLS=sm,self"));
    assert!(everything.connect(only_tcp.address()).unwrap().describe().contains("tcp/lo"));
    assert!(
        everything.connect(everything.address()).unwrap().describe().contains("eager over self")
    );
    let error = only_shm.connect(only_tcp.address()).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains("shm/memory: the peer does not use shm"), "{error}");
    let error = worker("TLS=tcp TCP_AF_PRIO=inet6").connect(only_tcp.address()).unwrap_err();
    assert!(error.to_string().contains("UCX_TCP_AF_PRIO"), "{error}");
}
