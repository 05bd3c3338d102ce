//! Each kind of future is woken from a sleep, and a sleeping driver misses no call and no timer.

use std::net::Ipv4Addr;
use std::rc::Rc;

use bytes::{Bytes, BytesMut};
use gtest::workers::{EXACT, worker};
use gtest::{assert_same, payload};
use tokio::task::spawn_local;
use ucp::{Atomic, AtomicMode, MapOptions, RecvBuffer, SendBuffer, Status};

use super::{Driven, in_tokio};
use crate::{LONG, status};

fn messages_wake_their_tasks(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        for len in [0, 8, 20_000, LONG] {
            let receive = pair.pending(pair.far.tag_recv(1, EXACT, Vec::with_capacity(len))).await;
            pair.endpoint.tag_send(1, payload(1, len)).await.0.unwrap();
            assert_same(&receive.await.unwrap().1, &payload(1, len));

            let send = pair.pending(pair.endpoint.tag_send_sync(2, payload(2, len))).await;
            let (info, bytes) = pair.far.tag_recv(2, EXACT, Vec::with_capacity(len)).await;
            assert_eq!((info.unwrap().len, send.await.unwrap().0), (len, Ok(())));
            assert_same(&bytes, &payload(2, len));

            let far = pair.far.clone();
            let claim = pair.pending(async move { far.am_claim_async(3).await.unwrap() }).await;
            let send = spawn_local(pair.endpoint.am_send(3, b"head", payload(3, len)));
            let message = claim.await.unwrap();
            assert_eq!(message.header(), b"head");
            assert_same(&message.recv(Vec::with_capacity(len)).await.1, &payload(3, len));
            send.await.unwrap().0.unwrap();
        }
    });
}

fn probes_wake_and_take_nothing(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        for len in [8, 20_000, LONG] {
            let probe = |tag, mask| {
                let far = pair.far.clone();
                pair.pending(async move { far.tag_probe_async(tag, mask).await.unwrap() })
            };
            let (exact, any) = (probe(5, EXACT).await, probe(0, 0).await);
            // A message that a later receive takes is none of a probe's business.
            let receive = pair.far.tag_recv(5, EXACT, [0; 1]);
            pair.endpoint.tag_send(5, "x").await.0.unwrap();
            assert_eq!(&receive.await.1, b"x");
            pair.asleep().await;
            assert!(!exact.is_finished() && !any.is_finished());

            let send = pair.endpoint.tag_send(5, payload(5, len));
            assert_eq!((exact.await.unwrap().len, any.await.unwrap().len), (len, len));
            let message = pair.far.tag_claim_async(5, EXACT).await.unwrap();
            assert_same(&message.recv(Vec::with_capacity(len)).await.1, &payload(5, len));
            send.await.0.unwrap();
        }
    });
}

fn a_multi_receive_wakes_for_each_message_and_its_release(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let lengths = [8, 0, LONG, 100];
        let buffer = Rc::new(pair.far.tag_recv_multi(0, 0, vec![0; 2 * LONG]));
        let next = || {
            let buffer = buffer.clone();
            pair.pending(async move { Some(buffer.next_message_async().await?.1.to_vec()) })
        };
        for len in lengths {
            let message = next().await;
            pair.endpoint.tag_send(1, payload(7, len)).await.0.unwrap();
            assert_same(&message.await.unwrap().unwrap(), &payload(7, len));
        }
        let end = next().await;
        buffer.cancel().unwrap();
        assert_eq!(end.await.unwrap(), None);

        let release = pair.pending(pair.far.tag_recv_multi(0, 0, vec![0; 5000])).await;
        pair.endpoint.tag_send(9, payload(9, 2000)).await.0.unwrap();
        let released = release.await.unwrap();
        assert_eq!((released.canceled, released.unread[0].range.clone()), (false, 0..2000));
        assert_same(&released.buffer[..2000], &payload(9, 2000));
    });
}

fn remote_memory_is_served_by_a_sleeping_target(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let options = MapOptions::default().atomics(AtomicMode::Cpu);
        let mapping = pair.far.context().map_owned(vec![0; LONG + 8], options).unwrap();
        let (endpoint, key) = (&pair.endpoint, pair.endpoint.unpack_key(&mapping.pack_key()));
        let key = key.unwrap();
        let word = key.start() + LONG as u64;
        pair.asleep().await;
        endpoint.put(&key, key.start(), payload(4, LONG)).await.0.unwrap();
        endpoint.atomic(&key, word, Atomic::Add(40u64)).await.unwrap();
        pair.near.flush().await.unwrap();
        pair.asleep().await;
        assert_eq!(endpoint.atomic_fetch(&key, word, Atomic::Add(2u64)).await, Ok(40));
        pair.asleep().await;
        let (read, bytes) = endpoint.get(&key, key.start(), LONG, Vec::with_capacity(LONG)).await;
        assert_eq!(read, Ok(LONG));
        assert_same(&bytes, &payload(4, LONG));
    });
}

/// Nothing polls these sends, so only the calls themselves can wake the driver.
fn sends_that_nobody_awaits_still_go(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        for (count, len) in [(1, 8), (3, 8), (100, 8000), (2, LONG)] {
            let far = pair.far.clone();
            let receiver = pair.pending(async move {
                for tag in 0..count {
                    let (_, bytes) = far.tag_recv(tag, EXACT, Vec::with_capacity(len)).await;
                    assert_same(&bytes, &payload(tag, len));
                }
            });
            let receiver = receiver.await;
            (0..count).for_each(|tag| drop(pair.endpoint.tag_send(tag, payload(tag, len))));
            receiver.await.unwrap();
        }
    });
}

fn every_kind_of_buffer_is_given_back(settings: &str) {
    async fn carry<S: SendBuffer, R: RecvBuffer>(pair: &Driven, from: S, to: R) -> R {
        let ((sent, _), (received, to)) =
            tokio::join!(pair.endpoint.tag_send(1, from), pair.far.tag_recv(1, EXACT, to));
        assert_eq!((sent, received.err()), (Ok(()), None));
        to
    }
    in_tokio(async {
        let pair = Driven::new(settings).await;
        for len in [5, LONG] {
            let (bytes, context) = (payload(6, len), pair.far.context());
            let mut room = BytesMut::with_capacity(len + 3);
            room.extend(b"old");
            let first = carry(&pair, bytes.clone(), room).await.freeze();
            let second = carry::<Bytes, Box<[u8]>>(&pair, first, vec![0; len].into()).await;
            let third = carry(&pair, second, context.allocate(len).unwrap()).await;
            let mapping = context.map(len, MapOptions::default()).unwrap();
            let fourth = carry(&pair, third, mapping.range(0..len).unwrap()).await;
            assert_same(&carry(&pair, fourth, Vec::with_capacity(len)).await, &bytes);
        }
    });
}

on_every_transport!("" [
    messages_wake_their_tasks,
    probes_wake_and_take_nothing,
    a_multi_receive_wakes_for_each_message_and_its_release,
    remote_memory_is_served_by_a_sleeping_target,
    sends_that_nobody_awaits_still_go,
    every_kind_of_buffer_is_given_back,
]);

fn accepting_and_closing_wake_their_tasks(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let listener = pair.far.listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = listener.local_addr();
        let accept = pair.pending(async move {
            let request = listener.next_request_async().await.unwrap();
            assert_eq!(request.data(), b"unwanted");
            request.reject();
            listener.accept().await.unwrap()
        });
        let accept = accept.await;
        let unwanted = pair.near.connect_to_listener(address, b"unwanted").unwrap();
        assert_eq!(unwanted.closed().await.status(), Status::Rejected);

        let client = pair.near.connect_to_listener(address, b"").unwrap();
        let server = accept.await.unwrap();
        client.flush().await.unwrap();
        let handle = client.clone();
        let ours = pair.pending(async move { handle.closed().await.status() }).await;
        let theirs = pair.pending(async move { server.closed().await.status() }).await;
        client.close().await.unwrap();
        let ends = (ours.await.unwrap(), theirs.await.unwrap());
        assert_eq!(ends, (Status::NotConnected, Status::ConnectionReset));
    });
}

fn a_timer_that_is_set_during_a_sleep_ends_it(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(&format!("{settings} CLOSE_TIMEOUT=100ms")).await;
        let _unmatched = pair.endpoint.tag_send(1, payload(1, LONG));
        pair.far.tag_probe_async(1, EXACT).await.unwrap();
        pair.asleep().await;
        assert_eq!(status(pair.endpoint.clone().close().await), Some(Status::TimedOut));
    });
}

fn a_peer_that_goes_wakes_what_waited_for_it(settings: &str) {
    in_tokio(async {
        let (pair, other) = (Driven::new(settings).await, worker(settings));
        let endpoint = pair.near.connect(other.address()).unwrap();
        let send = spawn_local(endpoint.tag_send(1, payload(1, LONG)));
        while other.progress() > 0 || other.tag_probe(1, EXACT).is_none() {
            tokio::task::yield_now().await;
        }
        let closed = pair.pending(async move { endpoint.closed().await }).await;
        drop(other);
        assert_eq!(send.await.unwrap().0, Err(closed.await.unwrap()));
    });
}

between_workers!("" [
    accepting_and_closing_wake_their_tasks,
    a_timer_that_is_set_during_a_sleep_ends_it,
    a_peer_that_goes_wakes_what_waited_for_it,
]);
