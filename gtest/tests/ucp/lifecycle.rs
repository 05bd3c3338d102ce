//! Dropping and forgetting things in every order, and user code that runs at awkward moments.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

use gtest::workers::{EXACT, Pair, worker};
use gtest::{DEADLINE, assert_same, for_a_while, payload, until};
use ucp::{RecvError, Slice, Status};

const LARGE: usize = 3 << 20;

/// Bytes that run a closure when they are dropped, and are overwritten first.
struct Watched<F: FnMut()>(Vec<u8>, F);

impl<F: FnMut()> AsRef<[u8]> for Watched<F> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl<F: FnMut()> AsMut<[u8]> for Watched<F> {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl<F: FnMut()> Drop for Watched<F> {
    fn drop(&mut self) {
        self.0.fill(0);
        std::hint::black_box(&self.0);
        (self.1)();
    }
}

fn counted(bytes: Vec<u8>, drops: &Rc<Cell<usize>>) -> Watched<impl FnMut() + use<>> {
    let drops = drops.clone();
    Watched(bytes, move || drops.set(drops.get() + 1))
}

fn expect(pair: &Pair, tag: u64, len: usize) {
    assert_same(
        &pair.received(pair.receiver().tag_recv(tag, EXACT, Vec::with_capacity(len))).1,
        &payload(tag, len),
    );
}

fn a_dropped_send_still_arrives_and_then_frees_its_buffer(settings: &str) {
    let (pair, drops) = (Pair::new(settings), Rc::default());
    drop(pair.endpoint.tag_send(1, counted(payload(1, LARGE), &drops)));
    pair.arrived(1);
    assert_eq!(drops.get(), 0);
    expect(&pair, 1, LARGE);
    pair.until("the buffer to be dropped", || drops.get() == 1);
}

fn forgotten_requests_only_leak(settings: &str) {
    let (pair, drops) = (Pair::new(settings), Rc::default());
    std::mem::forget(pair.receiver().tag_recv(
        1,
        EXACT,
        Slice::new(counted(vec![0; LARGE], &drops), 0..LARGE).ok().unwrap(),
    ));
    std::mem::forget(pair.receiver().tag_recv(2, EXACT, [0; 100]));
    std::mem::forget(pair.endpoint.tag_send(3, counted(payload(3, LARGE), &drops)));
    pair.sent(pair.endpoint.tag_send_sync(1, payload(1, LARGE))).0.unwrap();
    pair.sent(pair.endpoint.tag_send_sync(2, [1; 100])).0.unwrap();
    expect(&pair, 3, LARGE);
    drop(pair);
    assert_eq!(drops.get(), 0);
}

fn a_dropped_receive_is_canceled_unless_it_has_matched(settings: &str) {
    let (pair, drops) = (Pair::new(settings), Rc::default());
    let room = || Slice::new(counted(vec![0; LARGE], &drops), 0..LARGE).ok().unwrap();
    drop(pair.receiver().tag_recv(1, EXACT, room()));
    assert_eq!(drops.get(), 1);
    let send = pair.endpoint.tag_send(1, payload(1, LARGE));
    pair.arrived(1);
    drop(pair.receiver().tag_recv(1, EXACT, room()));
    pair.sent(send).0.unwrap();
    pair.until("the buffer to be dropped", || drops.get() == 2);
    assert_eq!(pair.receiver().tag_probe(0, 0), None);
}

fn buffers_that_hold_their_bytes_inline_may_be_moved(settings: &str) {
    let pair = Pair::new(settings);
    let (short, long): ([u8; 40], [u8; 5000]) =
        (payload(1, 40).try_into().unwrap(), payload(2, 5000).try_into().unwrap());
    let receives = Box::new((
        pair.receiver().tag_recv(1, EXACT, [0; 40]),
        pair.receiver().tag_recv(2, EXACT, [0; 5000]),
    ));
    let sends =
        Box::new((pair.endpoint.tag_send_sync(1, short), pair.endpoint.tag_send_sync(2, long)));
    assert_eq!((pair.received(receives.0).1, pair.received(receives.1).1), (short, long));
    assert_eq!((pair.sent(sends.0).1, pair.sent(sends.1).1), (short, long));
}

fn a_dropped_claim_releases_its_sender(settings: &str) {
    let pair = Pair::new(settings);
    for len in [10, 200_000, LARGE] {
        let send = pair.endpoint.tag_send_sync(1, payload(1, len));
        pair.arrived(1);
        drop(pair.receiver().tag_claim(1, EXACT).unwrap());
        pair.sent(send).0.unwrap();
    }
}

fn a_dropped_endpoint_finishes_its_sends_and_spares_the_peers(settings: &str) {
    let pair = Pair::new(settings);
    let back = pair.receiver().connect(pair.sender.address()).unwrap();
    let second = pair.sender.connect(pair.receiver().address()).unwrap();
    let sends = [1, 2].map(|tag| second.tag_send(tag, payload(tag, LARGE)));
    drop(second);
    for_a_while(Duration::from_millis(5), || _ = pair.progress());
    [1, 2].into_iter().for_each(|tag| expect(&pair, tag, LARGE));
    sends.into_iter().for_each(|send| pair.sent(send).0.unwrap());

    // Over TCP, `back` shares the connection of the endpoint that this replaces.
    let mut pair = pair;
    pair.endpoint = pair.sender.connect(pair.receiver().address()).unwrap();
    for_a_while(Duration::from_millis(5), || _ = pair.progress());
    let (send, receive) = (
        back.tag_send(3, payload(3, LARGE)),
        pair.sender.tag_recv(3, EXACT, Vec::with_capacity(LARGE)),
    );
    assert_same(&pair.received(receive).1, &payload(3, LARGE));
    assert_eq!((pair.sent(send).0, back.error()), (Ok(()), None));
}

fn handles_outlive_their_worker(settings: &str) {
    let pair = Pair::new(settings);
    let sends =
        [(1, 10), (2, LARGE)].map(|(tag, len)| pair.endpoint.tag_send(tag, payload(tag, len)));
    pair.arrived(2);
    let [whole, announced] = [1, 2].map(|tag| pair.receiver().tag_claim(tag, EXACT).unwrap());
    let posted = pair.receiver().tag_recv(9, EXACT, [0; 8]);
    let endpoint = { pair }.endpoint;

    assert_eq!(
        sends.map(|send| send.wait().0.map_err(|error| error.status())),
        [Ok(()), Err(Status::Canceled)]
    );
    assert_eq!(posted.wait().0, Err(RecvError::Canceled));
    assert_eq!(whole.recv(Vec::with_capacity(10)).wait().1, payload(1, 10));
    assert!(announced.recv(Vec::with_capacity(LARGE)).wait().0.is_err());
    assert!(
        endpoint
            .tag_send(1, "late")
            .wait()
            .0
            .unwrap_err()
            .to_string()
            .contains("worker was dropped")
    );
}

fn a_buffers_destructor_may_use_the_worker(settings: &str) {
    const COUNT: usize = 50_000;
    let (pair, drops) = (Rc::new(Pair::new(settings)), Rc::new(Cell::new(0)));
    let extra = Rc::new(pair.sender.connect(pair.receiver().address()).unwrap());
    for _ in 0..COUNT {
        let (weak, extra_too, drops) = (Rc::downgrade(&pair), extra.clone(), drops.clone());
        let on_drop = move || {
            weak.upgrade().map(|pair| pair.sender.progress());
            drop(extra_too.tag_send(2, [0]));
            drops.set(drops.get() + 1);
        };
        drop(extra.tag_send_sync(1, Watched(vec![1], on_drop)));
    }
    pair.received(pair.receiver().tag_recv(1, EXACT, [0])).0.unwrap();
    pair.received(pair.receiver().tag_recv(2, EXACT, [0])).0.unwrap();
    // The rest all finish at once, and their destructors must not nest.
    drop(pair);
    assert_eq!(drops.get(), COUNT);
}

fn a_blocking_receive_is_withdrawn_when_a_destructor_unwinds_through_it(settings: &str) {
    let worker = worker(settings);
    let endpoint = worker.connect(worker.address()).unwrap();
    let explode = || std::panic::resume_unwind(Box::new(()));
    drop(endpoint.tag_send_sync(1, Watched(vec![1], explode)));
    let first = worker.tag_recv(1, EXACT, [0]);
    let mut borrowed = [0; 4];
    assert!(
        catch_unwind(AssertUnwindSafe(|| worker.tag_recv_blocking(2, EXACT, &mut borrowed)))
            .is_err()
    );
    assert!(first.wait_for(DEADLINE));

    endpoint.tag_send_blocking(2, b"next").unwrap();
    let mut next = [0; 4];
    assert_eq!(worker.tag_recv_blocking(2, EXACT, &mut next).unwrap().len, 4);
    assert_eq!((borrowed, &next), ([0; 4], b"next"));
}

gtest::for_each_variant! {
    [loopback: "TLS=self", shm: "TLS=sm", cma: "TLS=sm RNDV_SCHEME=get_zcopy", tcp: "TLS=tcp"]
    [
        a_dropped_send_still_arrives_and_then_frees_its_buffer,
        forgotten_requests_only_leak,
        a_dropped_receive_is_canceled_unless_it_has_matched,
        buffers_that_hold_their_bytes_inline_may_be_moved,
        a_dropped_claim_releases_its_sender,
        a_dropped_endpoint_finishes_its_sends_and_spares_the_peers,
        handles_outlive_their_worker,
        a_buffers_destructor_may_use_the_worker,
        a_blocking_receive_is_withdrawn_when_a_destructor_unwinds_through_it,
    ]
}

/// The receiver could still read the bytes, and must not pass them off as the message.
#[test]
fn a_buffer_that_its_sender_has_taken_back_is_not_delivered() {
    let mut pair = Pair::new("TLS=sm RNDV_SCHEME=get_zcopy");
    let sends = (
        pair.endpoint.tag_send(1, pair.context.allocate(LARGE).unwrap()),
        pair.endpoint.tag_send(2, payload(2, LARGE)),
    );
    pair.arrived(2);
    let receiver = pair.take_receiver();
    let context = { pair }.context;
    let _buffers = (sends.0.wait().1, sends.1.wait().1, context);
    for receive in [1, 2].map(|tag| receiver.tag_recv(tag, EXACT, Vec::with_capacity(LARGE))) {
        until("the failure", || receiver.progress() == 0 && receive.is_complete());
        assert!(matches!(receive.wait(), (Err(RecvError::Failed(_)), bytes) if bytes.is_empty()));
    }
}
