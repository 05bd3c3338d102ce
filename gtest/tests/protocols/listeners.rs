//! Clients and servers that meet at a socket address.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};

use gtest::workers::{EXACT, sleep_until, sleeper, worker};
use gtest::{assert_same, payload};
use ucp::{ConnectionRequest, Listener, Status, Worker};

use crate::{LONG, status};

fn listen(worker: &Worker) -> Listener {
    worker.listen(SocketAddr::from(([127, 0, 0, 1], 0))).unwrap()
}

#[track_caller]
fn until(workers: &[&Worker], mut done: impl FnMut() -> bool) {
    gtest::until("a client or a server", || {
        workers.iter().for_each(|worker| _ = worker.progress());
        done()
    });
}

#[track_caller]
fn next_request(workers: &[&Worker], listener: &Listener) -> ConnectionRequest {
    let mut request = None;
    until(workers, || {
        request = listener.next_request();
        request.is_some()
    });
    request.unwrap()
}

/// Both ends send before they are connected. Returns what the client's endpoint says of itself.
fn converse(client: &Worker, listening: &Worker, server: &Worker) -> String {
    let (workers, listener) = ([client, listening, server], listen(listening));
    let near = client.connect_to_listener(listener.local_addr(), &payload(1, 4096)).unwrap();
    let _sends = (near.tag_send(1, payload(2, LONG)), near.stream_send("ping"));
    let request = next_request(&workers, &listener);
    assert_same(request.data(), &payload(1, 4096));
    assert!(request.peer_addr().ip().is_loopback());
    let far = server.accept(request).unwrap();
    let _send = far.stream_send("pong");
    let receive = server.tag_recv(1, EXACT, Vec::with_capacity(LONG));
    let reads = [&near, &far].map(|end| end.stream_recv_exact([0; 4]));
    until(&workers, || receive.is_complete() && reads.iter().all(|read| read.is_complete()));
    assert_same(&receive.wait().1, &payload(2, LONG));
    assert_eq!(reads.map(|read| read.wait().1), [*b"pong", *b"ping"]);

    let (description, close) = (near.describe(), near.close());
    until(&workers, || close.is_complete() && far.error().is_some());
    assert_eq!((close.wait(), far.error().unwrap().status()), (Ok(()), Status::ConnectionReset));
    description
}

fn any_worker_can_accept_and_a_close_reaches_the_other_end(settings: &str) {
    converse(&worker(settings), &worker("TLS=self"), &worker(settings));
}

between_workers!(""[any_worker_can_accept_and_a_close_reaches_the_other_end]);

#[test]
fn a_client_on_the_same_host_ends_up_on_shared_memory() {
    let (client, server) = (worker("TLS=all"), worker("TLS=all"));
    assert!(converse(&client, &server, &server).contains("eager over shm/memory"));
    assert!(converse(&client, &client, &client).contains("eager over self/memory"));
}

#[test]
fn a_rejected_client_and_its_queued_sends_fail() {
    let (client, server) = (worker("TLS=all"), worker("TLS=all"));
    let listener = listen(&server);
    let endpoint = client.connect_to_listener(listener.local_addr(), b"").unwrap();
    let send = endpoint.tag_send(1, "never");
    next_request(&[&client, &server], &listener).reject();
    until(&[&client], || send.is_complete());
    assert_eq!(status(send.wait().0), Some(Status::Rejected));
    assert_eq!(
        status(client.connect_to_listener(listener.local_addr(), &[0; 4097])),
        Some(Status::ExceedsLimit)
    );
    assert_eq!(status(client.listen(listener.local_addr())), Some(Status::Busy));
}

#[test]
fn each_end_learns_when_the_other_gives_up_or_has_no_path() {
    for case in ["no path", "client goes", "server goes", "listener goes"] {
        let (client, server) =
            (worker("TLS=sm"), worker(if case == "no path" { "TLS=tcp" } else { "TLS=sm" }));
        let (workers, listener) = ([&client, &server], listen(&server));
        let mut ends = vec![client.connect_to_listener(listener.local_addr(), b"").unwrap()];
        if case != "listener goes" {
            ends.push(server.accept(next_request(&workers, &listener)).unwrap());
        }
        drop(listener);
        ["client goes", "server goes"]
            .iter()
            .position(|&gone| gone == case)
            .map(|index| ends.remove(index));
        until(&workers, || ends.iter().all(|end| end.error().is_some()));
        let error = ends[0].error().unwrap().to_string();
        assert!(case != "no path" || error.contains("the peer does not use shm"), "{error}");
    }
}

#[test]
fn foreign_bytes_and_silence_do_not_keep_a_client_from_a_sleeping_server() {
    let server = sleeper("TLS=all");
    let listener = listen(&server);
    let address = listener.local_addr();
    let stranger = |n: usize| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.write_all([&b""[..], b"UCq", b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"][n % 3]).unwrap();
        stream
    };
    let _strangers: Vec<_> = (0..60).map(stranger).collect();
    let client = std::thread::spawn(move || {
        let client = sleeper("TLS=all");
        let endpoint = client.connect_to_listener(address, b"real").unwrap();
        sleep_until(&client, || endpoint.error().is_some());
        endpoint.error().unwrap().status()
    });
    let mut request = None;
    sleep_until(&server, || {
        request = request.take().or_else(|| listener.next_request());
        request.is_some()
    });
    assert_eq!(request.take().unwrap().data(), b"real");
    assert_eq!(client.join().unwrap(), Status::Rejected);
}

#[test]
fn a_client_may_share_the_connection_that_its_server_has_made_to_it() {
    let (client, server) = (worker("TLS=tcp"), worker("TLS=tcp"));
    let earlier = server.connect(client.address()).unwrap();
    let _send = earlier.tag_send(7, "");
    until(&[&client, &server], || client.tag_probe(7, EXACT).is_some());
    converse(&client, &server, &server);
    assert_eq!(earlier.error(), None);
}

/// A client and a server of `settings`, connected.
fn client_and_server(settings: &str) -> ([Worker; 2], [ucp::Endpoint; 2]) {
    let workers = [worker(settings), worker(settings)];
    let listener = listen(&workers[1]);
    let client = workers[0].connect_to_listener(listener.local_addr(), b"").unwrap();
    let mut server = None;
    gtest::until("the connection", || {
        workers.iter().for_each(|worker| _ = worker.progress());
        server =
            server.take().or_else(|| Some(workers[1].accept(listener.next_request()?).unwrap()));
        server.as_ref().is_some_and(|server| server.describe().starts_with("lanes:"))
    });
    (workers, [client, server.unwrap()])
}

#[test]
fn a_client_that_closes_fails_the_requests_that_it_never_answered() {
    for settings in ["TLS=sm", "TLS=tcp"] {
        let (workers, [client, server]) = client_and_server(settings);
        let send = server.tag_send(1, payload(1, LONG));
        let _close = client.close();
        gtest::until("the send", || {
            workers[0].progress() + workers[1].progress() == 0 && send.is_complete()
        });
        assert_eq!(status(send.wait().0), Some(Status::ConnectionReset));
        assert_eq!(server.error().unwrap().status(), Status::ConnectionReset);
    }
}

#[test]
fn a_close_still_gives_up_after_the_client_has_closed() {
    for settings in ["TLS=sm CLOSE_TIMEOUT=200ms", "TLS=tcp CLOSE_TIMEOUT=200ms"] {
        let (workers, [client, server]) = client_and_server(settings);
        let send = server.tag_send(1, payload(1, LONG));
        let (close, _other) = (server.close(), client.close());
        gtest::until("the close", || {
            workers[0].progress() + workers[1].progress() == 0 && close.is_complete()
        });
        assert_eq!([status(close.wait()), status(send.wait().0)], [Some(Status::TimedOut); 2]);
    }
}
