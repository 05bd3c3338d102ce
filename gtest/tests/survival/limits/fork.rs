//! Children of `fork` that drop, use or merely keep what they have inherited.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};

use gtest::child::{Channel, Child};
use gtest::host::{descriptors_of, fork, in_forked_child};
use gtest::workers::{EXACT, Pair, worker};
use gtest::{DEADLINE, assert_same, config, payload};
use ucp::{AmOptions, Context, MapOptions, Status, Worker};

use super::workout::{LONG, drive, finish, meet, plain, run_roles, swap, work_out};

const CHILDREN: usize = 10;

fn use_a_context_of_its_own(settings: &str) {
    let pair = Pair::new(settings);
    let (mapping, key) = pair.map(true, LONG, MapOptions::default());
    let send = pair.endpoint.tag_send(0, payload(1, LONG));
    let receive = pair.receiver().tag_recv(0, EXACT, mapping.range(0..LONG).unwrap());
    assert!(pair.received(receive).0.is_ok() && pair.sent(send).0.is_ok());
    assert_same(
        &pair.read(pair.endpoint.get(&key, key.start(), LONG, vec![0; LONG])).1,
        &payload(1, LONG),
    );
}

/// Keeps taking the locks of a context, and of the process, until it is told to stop.
fn churn(context: &Context, stop: &AtomicBool) {
    while !stop.load(Ordering::Relaxed) {
        let _stderr = std::io::stderr().lock();
        for _ in 0..20 {
            drop((context.map_owned(vec![0; 64], MapOptions::default()), context.allocate(64)));
        }
        gtest::child::nap();
    }
}

/// Has one of everything in the middle of its use, while children drop their copies.
fn fork_in_the_middle(settings: &str, channel: &mut Channel) {
    let context = Context::new(config(settings)).unwrap();
    let worker = context.worker_builder().with_wakeup(true).build().unwrap();
    let peer = meet(&worker, channel);
    let listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
    let mapping = context.map(LONG, MapOptions::default()).unwrap();
    mapping.write(0, &payload(1, LONG)).unwrap();
    let inbox = Rc::new(RefCell::new(Vec::new()));
    let kept = inbox.clone();
    worker.set_am_handler(2, move |message| kept.borrow_mut().push(message));
    swap(&worker, &peer, mapping.pack_key());
    swap(&worker, &peer, listener.local_addr().to_string().into());
    let (mut request, mut claimed) = (None, None);
    drive(&worker, || {
        request = request.take().or_else(|| listener.next_request());
        claimed = claimed.take().or_else(|| worker.tag_claim(2, EXACT));
        request.is_some() && claimed.is_some() && !inbox.borrow().is_empty()
    });
    let (send, receive) = (peer.tag_send(3, payload(3, LONG)), worker.tag_recv(4, EXACT, [0; 4]));
    let held = (request.unwrap(), claimed.unwrap(), inbox.take().remove(0));
    let mut all = Some((held, send, receive, listener, mapping, peer, worker));

    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| churn(&context, &stop));
        let forks = std::panic::AssertUnwindSafe(|| {
            for child in 0..CHILDREN {
                in_forked_child(|| {
                    let (held, send, receive, listener, mapping, peer, worker) =
                        all.take().unwrap();
                    match child % 3 {
                        0 => drop((held, send, receive, listener, mapping, peer, worker)),
                        1 => drop((worker, peer, mapping, listener, receive, send, held)),
                        _ => {
                            assert!(peer.close().wait_for(DEADLINE));
                            drop((held, listener, worker));
                        }
                    }
                    use_a_context_of_its_own(&format!("{settings} LOG_LEVEL=warn"));
                });
            }
        });
        let outcome = std::panic::catch_unwind(forks);
        stop.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });

    let ((request, claimed, message), send, receive, _listener, _mapping, peer, worker) =
        all.unwrap();
    assert_same(&finish!(&worker, claimed.recv(vec![0; LONG])).1, &payload(2, LONG));
    assert_same(&finish!(&worker, message.recv(vec![0; LONG])).1, &payload(2, LONG));
    let client = worker.accept(request).unwrap();
    finish!(&worker, client.tag_send(5, "")).0.unwrap();
    // Only an epoll set that still has its members ends this sleep.
    while !receive.is_complete() {
        if worker.progress() == 0 {
            worker.wait(std::time::Duration::MAX).unwrap();
        }
    }
    finish!(&worker, send).0.unwrap();
    work_out(&worker, &peer);
}

fn be_the_peer_of_one_that_forks(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let peer = meet(&worker, channel);
    let key = peer.unpack_key(&swap(&worker, &peer, Vec::new())).unwrap();
    let socket = String::from_utf8(swap(&worker, &peer, Vec::new())).unwrap().parse().unwrap();
    let server = worker.connect_to_listener(socket, b"").unwrap();
    let sends = [
        peer.tag_send(2, payload(2, LONG)),
        peer.am_send_with(2, b"", payload(2, LONG), AmOptions::RENDEZVOUS),
    ];
    finish!(&worker, worker.tag_recv(5, EXACT, [0; 0])).0.unwrap();
    assert_eq!((server.error(), peer.error()), (None, None));
    sends.into_iter().for_each(|send| finish!(&worker, send).0.unwrap());
    assert_same(
        &finish!(&worker, peer.get(&key, key.start(), LONG, vec![0; LONG])).1,
        &payload(1, LONG),
    );
    assert_same(&finish!(&worker, worker.tag_recv(3, EXACT, vec![0; LONG])).1, &payload(3, LONG));
    finish!(&worker, peer.tag_send(4, "wake")).0.unwrap();
    work_out(&worker, &peer);
}

fn children_drop_what_they_inherit_and_start_afresh(settings: &str) {
    run_roles(fork_in_the_middle, be_the_peer_of_one_that_forks, settings);
}

fn let_a_child_use_it(settings: &str, channel: &mut Channel) {
    let sockets = || descriptors_of("self").iter().filter(|d| d.starts_with("socket:")).count();
    let (at_start, worker): (_, Worker) = (sockets(), worker(settings));
    let peer = meet(&worker, channel);
    // Enough to open the shortest path.
    (0..3).for_each(|_| drop(swap(&worker, &peer, Vec::new())));
    let receive = worker.tag_recv(9, EXACT, [0; 4]);
    let pair = Pair::new(settings);
    let (mapping, key) = pair.map(true, 8, MapOptions::default());
    let put = |byte| pair.endpoint.put(&key, key.start(), [byte; 8]);
    for _ in 0..3 {
        assert_eq!((pair.sent(put(1)).0, pair.flush()), (Ok(()), Ok(())));
    }
    in_forked_child(|| {
        assert!(sockets() == at_start || settings.contains("rc_"), "a socket is still open");
        let errors = [
            peer.tag_send(1 << 40, "from the child").wait().0.unwrap_err(),
            put(2).wait().0.unwrap_err(),
            worker.context().worker().unwrap_err(),
            worker.context().map(8, MapOptions::default()).unwrap_err(),
            worker.listen(([127, 0, 0, 1], 0).into()).unwrap_err(),
        ];
        for error in errors {
            assert!(error.status() == Status::NotConnected && error.to_string().contains("fork"));
        }
        assert!(worker.connect(worker.address()).unwrap_err().to_string().contains("fork"));
        assert!(receive.wait_for(DEADLINE));
    });
    let mut bytes = [0; 8];
    assert_eq!((mapping.read(0, &mut bytes), bytes), (Ok(()), [1; 8]));
    work_out(&worker, &peer);
}

fn a_child_that_uses_what_it_inherits_gets_errors(settings: &str) {
    let other: gtest::child::Role = |settings, channel| {
        let worker = worker(settings);
        let peer = meet(&worker, channel);
        (0..3).for_each(|_| drop(swap(&worker, &peer, Vec::new())));
        work_out(&worker, &peer);
    };
    run_roles(let_a_child_use_it, other, settings);
    run_roles(|settings, channel| in_forked_child(|| plain(settings, channel)), plain, settings);
}

fn leave_a_child_behind(settings: &str, channel: &mut Channel) {
    let worker = worker(settings);
    let peer = meet(&worker, channel);
    work_out(&worker, &peer);
    fork(|| {
        channel.tell("forked");
        channel.hear();
        channel.tell("still here");
    });
    loop {
        std::thread::park();
    }
}

fn a_lingering_child_does_not_hide_its_parents_death(settings: &str) {
    let (mut parent, worker) = (Child::start(leave_a_child_behind, settings), worker(settings));
    let address = parent.swap_addresses(&worker);
    let peer = worker.connect(&address).unwrap();
    work_out(&worker, &peer);
    parent.hear_during(|| _ = worker.progress());
    let send = peer.tag_send_sync(0, "never matched");
    parent.kill();
    assert!(finish!(&worker, send).0.is_err());
    let again = worker.connect(&address).and_then(|e| finish!(&worker, e.tag_send_sync(0, "")).0);
    assert!(again.is_err());
    parent.tell("are you there?");
    assert_eq!(parent.hear(), b"still here");
}

between_processes!([
    children_drop_what_they_inherit_and_start_afresh,
    a_child_that_uses_what_it_inherits_gets_errors,
    a_lingering_child_does_not_hide_its_parents_death,
]);
