//! Executors other than tokio, and wakers that do what they like.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use gtest::workers::{EXACT, sleeper, worker};
use gtest::{DEADLINE, assert_same, payload};
use ucp::{Address, Status, Worker};
use ucs::sys::wait_readable;

use super::in_tokio;
use crate::{LONG, is_slow, status};

struct Ring(Sender<()>);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// The least of executors. It knows no descriptors, and polls only when it is woken.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let ((ring, rung), mut future, start) = (channel(), pin!(future), Instant::now());
    let waker = Waker::from(Arc::new(Ring(ring)));
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return value;
        }
        rung.recv_timeout(DEADLINE).expect("a wakeup was lost");
        assert!(start.elapsed() < DEADLINE, "it never finished");
        rung.try_iter().for_each(drop);
    }
}

/// Plays one side of an exchange in which messages of every protocol cross.
async fn exchange(worker: &Worker, peer: &Address) {
    let endpoint = worker.connect(peer).unwrap();
    for round in 0..if is_slow() { 8 } else { 100 } {
        let len = [8, 20_000, 8, LONG][round as usize % 4];
        let receive = worker.tag_recv(round, EXACT, Vec::with_capacity(len));
        endpoint.tag_send(round, payload(round, len)).await.0.unwrap();
        assert_same(&receive.await.1, &payload(round, len));
        // Varies whether the other side is spinning, arming or asleep when we next send.
        std::thread::sleep(Duration::from_micros(round * 7 % 120));
    }
}

/// Runs `side` on two threads, each with a worker and the other's address.
fn on_two_threads(make: impl Fn() -> Worker + Sync, side: impl Fn(&Worker, &Address) + Sync) {
    let ((to_first, from_second), (to_second, from_first)) = (channel(), channel());
    let play = |tell: Sender<Address>, hear: std::sync::mpsc::Receiver<Address>| {
        let worker = make();
        tell.send(worker.address().clone()).unwrap();
        side(&worker, &hear.recv_timeout(DEADLINE).unwrap());
        // Neither goes before the other is done.
        tell.send(worker.address().clone()).unwrap();
        hear.recv_timeout(DEADLINE).unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| play(to_first, from_first));
        play(to_second, from_second);
    });
}

fn futures_need_no_driver(settings: &str) {
    on_two_threads(|| worker(settings), |worker, peer| block_on(exchange(worker, peer)));
}

fn a_driver_sleeps_in_any_reactor(settings: &str) {
    let side = |worker: &Worker, peer: &Address| {
        // Nothing else can wake this executor, so it may as well sleep right here.
        let readable = async || {
            assert!(wait_readable(worker.event_fd()?, DEADLINE)?, "a wakeup was lost");
            Ok(())
        };
        let driver = worker.driver(readable).unwrap();
        block_on(async {
            tokio::select! {
                biased;
                () = exchange(worker, peer) => {}
                result = driver => panic!("the driver ended with {result:?}"),
            }
        });
    };
    on_two_threads(|| sleeper(settings), side);
}

fn two_runtimes_never_miss_each_other(settings: &str) {
    let side = |worker: &Worker, peer: &Address| {
        in_tokio(async {
            tokio::task::spawn_local(worker.tokio_driver().unwrap());
            exchange(worker, peer).await;
        });
    };
    on_two_threads(|| sleeper(settings), side);
}

between_workers!("" [
    futures_need_no_driver,
    a_driver_sleeps_in_any_reactor,
    two_runtimes_never_miss_each_other,
]);

#[test]
fn waiting_futures_let_a_driver_in_their_own_task_sleep() {
    let worker = sleeper("TLS=all");
    let listener = worker.listen((std::net::Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let buffer = worker.tag_recv_multi(2, EXACT, [0; 8]);
    let endpoint = worker.connect(worker.address()).unwrap();
    let (receive, sleeps) = (worker.tag_recv(3, EXACT, [0; 8]), Cell::new(false));
    // The driver sleeps until it is polled again.
    let readable = async || {
        poll_fn(|_| if sleeps.replace(!sleeps.get()) { Poll::Ready(Ok(())) } else { Poll::Pending })
            .await
    };
    let is_woken = || wait_readable(worker.event_fd().unwrap(), Duration::ZERO).unwrap();
    let driver = worker.driver(readable).unwrap();
    block_on(async {
        tokio::select! {
            biased;
            _ = driver => unreachable!(),
            _ = listener.accept() => unreachable!(),
            _ = worker.tag_claim_async(1, EXACT) => unreachable!(),
            _ = worker.am_claim_async(1) => unreachable!(),
            _ = buffer.next_message_async() => unreachable!(),
            _ = endpoint.closed() => unreachable!(),
            _ = receive => unreachable!(),
            // All the others have just been polled. A timer may end one sleep, but not each.
            () = poll_fn(|context| {
                context.waker().wake_by_ref();
                if sleeps.get() && !is_woken() {
                    drop(endpoint.tag_send(4, ""));
                    assert!(is_woken(), "a send left the driver asleep");
                    return Poll::Ready(());
                }
                Poll::Pending
            }) => {}
        }
    });
}

thread_local! {
    static ON_WAKE: RefCell<Option<Box<dyn FnOnce()>>> = const { RefCell::new(None) };
}

/// Runs what its thread has left in [`ON_WAKE`].
struct Meddler;

impl Wake for Meddler {
    fn wake(self: Arc<Self>) {
        ON_WAKE.take().into_iter().for_each(|action| action());
    }
}

fn poll_once<F: Future + Unpin>(future: &mut F, waker: &Arc<Meddler>) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(&waker.clone().into()))
}

#[test]
fn a_waker_may_use_the_worker_and_is_not_kept() {
    let (worker, waker) = (std::rc::Rc::new(sleeper("TLS=self")), Arc::new(Meddler));
    // It is never polled, so only our own progress wakes anything.
    let _driver = worker.driver(async || Ok(())).unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let [mut first, mut second, mut third] = [1, 2, 3].map(|tag| worker.tag_recv(tag, EXACT, [0]));
    for receive in [&mut first, &mut second, &mut third] {
        assert!(poll_once(receive, &waker).is_pending());
    }
    let mut claim = Box::pin(worker.tag_claim_async(4, EXACT));
    assert!(poll_once(&mut claim, &waker).is_pending());
    assert_eq!(Arc::strong_count(&waker), 5);
    drop((third, claim));
    assert_eq!(Arc::strong_count(&waker), 3);

    drop((endpoint.tag_send(1, "a"), endpoint.tag_send(2, "b")));
    let inner = worker.clone();
    ON_WAKE.set(Some(Box::new(move || {
        // The second has finished too, and its own wakeup is still queued.
        assert_eq!((first.wait().1, second.wait().1), (*b"a", *b"b"));
        drop(endpoint.tag_send(5, "c"));
        inner.progress();
    })));
    gtest::until("the waker's message", || {
        worker.progress() == 0 && worker.tag_probe(5, EXACT).is_some()
    });
    assert_eq!(Arc::strong_count(&waker), 1);
}

#[test]
fn a_request_has_one_outcome() {
    let worker = worker("TLS=self");
    let endpoint = worker.connect(worker.address()).unwrap();
    let mut receive = worker.tag_recv(1, EXACT, vec![0; 200].into_boxed_slice());
    let mut send = endpoint.tag_send(1, vec![1; 200]);
    assert_eq!(block_on(&mut receive).1, block_on(&mut send).1.into());
    assert!(!receive.is_complete() && !receive.cancel() && !send.is_complete());
    let is_refused = |call: Box<dyn FnOnce() + '_>| catch_unwind(AssertUnwindSafe(call)).is_err();
    assert!(is_refused(Box::new(|| drop(block_on(&mut receive)))));
    assert!(is_refused(Box::new(|| drop(receive.wait()))));
    assert!(is_refused(Box::new(|| drop(block_on(send)))));
    assert_eq!(status(worker.driver(async || Ok(()))), Some(Status::Unsupported));
}
