//! Timeouts and `select!`: what a dropped future loses is what its method says.

use std::net::Ipv4Addr;
use std::rc::Rc;

use gtest::workers::{EXACT, sleeper};
use gtest::{assert_same, payload};
use tokio::task::spawn_local;
use tokio::time::timeout;
use ucp::{RecvError, Status};

use super::{Driven, MOMENT, in_tokio};
use crate::{LONG, status};

fn what_timed_out_takes_no_later_message(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let far = &pair.far;
        assert!(timeout(MOMENT, far.tag_recv(1, EXACT, [0; 8])).await.is_err());
        assert!(timeout(MOMENT, far.tag_claim_async(1, EXACT)).await.is_err());
        assert!(timeout(MOMENT, far.tag_recv_multi(1, EXACT, [0; 8])).await.is_err());
        assert!(timeout(MOMENT, far.am_claim_async(1)).await.is_err());
        pair.endpoint.tag_send(1, "tag").await.0.unwrap();
        pair.endpoint.am_send(1, b"active", "").await.0.unwrap();
        assert_eq!(far.am_claim_async(1).await.unwrap().header(), b"active");
        assert_eq!(far.tag_recv(1, EXACT, Vec::with_capacity(8)).await.1, b"tag");
    });
}

fn a_borrowed_request_outlives_its_timeout(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let mut receive = pair.far.tag_recv(1, EXACT, Vec::with_capacity(8));
        assert!(timeout(MOMENT, &mut receive).await.is_err());
        // It moves to another task, whose waker must replace ours.
        let receive = pair.pending(receive).await;
        pair.endpoint.tag_send(1, "late").await.0.unwrap();
        assert_eq!(receive.await.unwrap().1, b"late");

        let mut receive = pair.far.tag_recv(1, EXACT, vec![7]);
        assert!(timeout(MOMENT, &mut receive).await.is_err());
        assert!(receive.cancel());
        assert_eq!(receive.await, (Err(RecvError::Canceled), vec![7]));

        let mut send = pair.endpoint.tag_send(2, payload(2, LONG));
        assert!(timeout(MOMENT, &mut send).await.is_err());
        send.cancel();
        assert_eq!(status(send.await.0), Some(Status::Canceled));
    });
}

fn a_send_that_timed_out_arrives_and_then_frees_its_buffer(settings: &str) {
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let bytes: Rc<[u8]> = payload(3, LONG).into();
        assert!(timeout(MOMENT, pair.endpoint.tag_send(3, bytes.clone())).await.is_err());
        assert_eq!(Rc::strong_count(&bytes), 2);
        assert_same(&pair.far.tag_recv(3, EXACT, Vec::with_capacity(LONG)).await.1, &bytes);
        while Rc::strong_count(&bytes) > 1 {
            pair.asleep().await;
        }
    });
}

fn a_select_loop_loses_nothing(settings: &str) {
    const EACH: u8 = 60;
    in_tokio(async {
        let pair = Driven::new(settings).await;
        let endpoint = pair.endpoint.clone();
        spawn_local(async move {
            for number in 0..EACH {
                for tag in 1..=3 {
                    endpoint.tag_send(tag, [number]).await.0.unwrap();
                }
                endpoint.am_send(1, &[number], "").await.0.unwrap();
                if number % 8 == 0 {
                    tokio::time::sleep(MOMENT).await;
                }
            }
        });
        let (far, mut seen) = (&pair.far, [const { Vec::new() }; 4]);
        let buffer = far.tag_recv_multi(1, EXACT, vec![0; 8192]);
        let mut kept = far.tag_recv(2, EXACT, [0]);
        while seen.iter().any(|numbers| numbers.len() < EACH.into()) {
            tokio::select! {
                message = far.am_claim_async(1) => seen[0].extend(message.unwrap().header()),
                message = buffer.next_message_async() => seen[1].extend(message.unwrap().1),
                (_, number) = &mut kept => {
                    seen[2].extend(number);
                    kept = far.tag_recv(2, EXACT, [0]);
                }
                message = far.tag_claim_async(3, EXACT) => {
                    seen[3].extend(message.unwrap().recv([0]).await.1);
                }
            }
        }
        assert_eq!(seen, [(); 4].map(|()| (0..EACH).collect::<Vec<_>>()));
    });
}

on_every_transport!("" [
    what_timed_out_takes_no_later_message,
    a_borrowed_request_outlives_its_timeout,
    a_send_that_timed_out_arrives_and_then_frees_its_buffer,
    a_select_loop_loses_nothing,
]);

#[test]
fn dropping_a_worker_ends_its_driver_and_every_future() {
    in_tokio(async {
        let worker = sleeper("TLS=all");
        let driver = spawn_local(worker.tokio_driver().unwrap());
        let listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let endpoint = worker.connect(worker.address()).unwrap();
        let buffer = worker.tag_recv_multi(2, EXACT, [0; 8]);
        let receive = spawn_local(worker.tag_recv(1, EXACT, [0; 8]));
        let accept = spawn_local(async move { status(listener.accept().await) });
        let closed = spawn_local(async move { endpoint.closed().await.status() });
        let next = spawn_local(async move { buffer.next_message_async().await.is_none() });
        tokio::time::sleep(MOMENT).await;
        drop(worker);
        assert_eq!(driver.await.unwrap(), Ok(()));
        assert_eq!(receive.await.unwrap().0, Err(RecvError::Canceled));
        assert_eq!(accept.await.unwrap(), Some(Status::Canceled));
        assert_eq!(closed.await.unwrap(), Status::Canceled);
        assert!(next.await.unwrap());
    });
}

#[test]
fn futures_outlive_their_driver() {
    in_tokio(async {
        let worker = sleeper("TLS=self");
        let driver = spawn_local(worker.tokio_driver().unwrap());
        let refusals = [status(worker.tokio_driver()), status(worker.arm())];
        assert_eq!(refusals, [Some(Status::Busy); 2]);
        let receive = spawn_local(worker.tag_recv(1, EXACT, [0; 2]));
        tokio::time::sleep(MOMENT).await;
        driver.abort();
        assert!(driver.await.is_err());
        drop(worker.connect(worker.address()).unwrap().tag_send(1, "on"));
        assert_eq!(&receive.await.unwrap().1, b"on");
        assert_eq!(status(worker.tokio_driver()), None);
    });
}
