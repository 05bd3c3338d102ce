//! Active messages: handlers, replies, and messages that are kept or dropped.

use std::cell::RefCell;
use std::rc::Rc;

use gtest::workers::{Pair, worker};
use gtest::{DEADLINE, assert_same, payload, until};
use ucp::{AmMessage, AmOptions, Status, Worker};

use crate::{LONG, status};

/// Has the messages for `id` kept.
pub(crate) fn inbox(worker: &Worker, id: u16) -> Rc<RefCell<Vec<AmMessage>>> {
    let inbox = Rc::new(RefCell::new(Vec::new()));
    let kept = inbox.clone();
    worker.set_am_handler(id, move |message| kept.borrow_mut().push(message));
    inbox
}

fn a_handler_replies_with_no_endpoint_of_its_own(settings: &str) {
    let pair = Pair::new(settings);
    pair.receiver().set_am_handler(1, |message| {
        let reply = message.payload().unwrap().to_vec();
        drop(message.reply_endpoint().am_send(2, message.header(), reply));
    });
    let replies = inbox(&pair.sender, 2);
    (0..50).for_each(|n| {
        drop(pair.endpoint.am_send_with(
            1,
            &[n],
            payload(n.into(), 300 * usize::from(n)),
            AmOptions::EAGER,
        ))
    });
    pair.until("the replies", || replies.borrow().len() == 50);
    for (reply, n) in replies.take().into_iter().zip(0..) {
        assert_eq!(
            (reply.id(), reply.header(), reply.reply_endpoint()),
            (2, &[n][..], pair.endpoint.clone())
        );
        assert_same(
            &pair.read(reply.recv(Vec::with_capacity(20_000))).1,
            &payload(n.into(), 300 * usize::from(n)),
        );
    }
}

fn the_reply_endpoint_is_the_other_half_of_the_pair(settings: &str) {
    let pair = Pair::new(settings);
    let (back, inbox) = (pair.back(), inbox(pair.receiver(), u16::MAX));
    drop(pair.endpoint.am_send(u16::MAX, b"", ""));
    pair.until("the message", || !inbox.borrow().is_empty());
    assert_eq!(inbox.borrow()[0].reply_endpoint(), back);
}

fn messages_wait_in_order_for_their_handler(settings: &str) {
    let pair = Pair::new(settings);
    let markers = inbox(pair.receiver(), 0);
    (0..3).for_each(|n| drop(pair.endpoint.am_send(1, &[n], "early")));
    drop(pair.endpoint.am_send(0, b"", ""));
    pair.until("the marker", || !markers.borrow().is_empty());
    let inbox = inbox(pair.receiver(), 1);
    drop(pair.endpoint.am_send(1, &[3], "late"));
    pair.until("the messages", || inbox.borrow().len() == 4);
    assert_eq!(
        inbox.borrow().iter().map(|message| message.header()[0]).collect::<Vec<_>>(),
        [0, 1, 2, 3]
    );
}

fn a_rendezvous_ends_when_its_message_is_dropped_or_truncated(settings: &str) {
    let pair = Pair::new(settings);
    let inbox = inbox(pair.receiver(), 1);
    let sends = [0, 1].map(|n| pair.endpoint.am_send(1, b"head", payload(n, LONG)));
    pair.until("the messages", || inbox.borrow().len() == 2);
    let [dropped, short]: [AmMessage; 2] = inbox.take().try_into().unwrap();
    assert_eq!((dropped.payload(), dropped.payload_len()), (None, LONG));
    assert!(sends.iter().all(|send| !send.is_complete()));
    drop(dropped);
    assert_eq!(status(pair.read(short.recv([0; 10])).0), Some(Status::Truncated));
    sends.into_iter().for_each(|send| pair.sent(send).0.unwrap());
}

fn a_header_has_a_stated_limit(settings: &str) {
    let pair = Pair::new(settings);
    let (inbox, limit) = (inbox(pair.receiver(), 1), pair.sender.max_am_header());
    assert!(limit > 8000);
    for len in [limit + 1, 1 << 16] {
        let (result, _) = pair.sent(pair.endpoint.am_send(1, &payload(1, len), ""));
        assert!(result.unwrap_err().to_string().contains(&format!("at most {limit} bytes")));
    }
    let _sends =
        [10, LONG].map(|len| pair.endpoint.am_send(1, &payload(1, limit), payload(2, len)));
    pair.until("the messages", || inbox.borrow().len() == 2);
    for (message, len) in inbox.take().into_iter().zip([10, LONG]) {
        assert_same(message.header(), &payload(1, limit));
        assert_same(&pair.read(message.recv(Vec::with_capacity(len))).1, &payload(2, len));
    }
}

#[test]
fn a_handler_may_wait_but_no_other_runs_within_it() {
    let pair = Rc::new(Pair::new("TLS=self"));
    let (log, weak) = (Rc::new(RefCell::new(Vec::new())), Rc::downgrade(&pair));
    let seen = log.clone();
    pair.sender.set_am_handler(1, move |message| {
        let (pair, n) = (weak.upgrade().unwrap(), message.header()[0]);
        seen.borrow_mut().push(n);
        assert_same(&pair.read(message.recv(Vec::with_capacity(LONG))).1, &payload(1, LONG));
        seen.borrow_mut().push(n);
    });
    (0..3).for_each(|n| drop(pair.endpoint.am_send(1, &[n], payload(1, LONG))));
    pair.until("the handlers", || log.borrow().len() == 6);
    assert_eq!(*log.borrow(), [0, 0, 1, 1, 2, 2]);
}

fn short_messages_outlive_their_handler_and_their_sender_in_order(settings: &str) {
    const COUNT: u8 = 30;
    let (near, far) = (worker(settings), Rc::new(worker(settings)));
    let (endpoint, first) = (near.connect(far.address()).unwrap(), inbox(&far, 1));
    let send = |n: u8| endpoint.am_send(1, &[n][..usize::from(n % 2)], payload(n.into(), 40));
    let mut last = send(0);
    until("the first", || near.progress() + far.progress() == 0 && first.borrow().len() == 1);
    (1..COUNT).for_each(|n| last = send(n));
    assert!(last.wait_for(DEADLINE));
    drop((last, endpoint, near));

    // The first to see the rest leaves them for a claim.
    let (kept, own) = (first.clone(), Rc::downgrade(&far));
    far.set_am_handler(1, move |message| {
        kept.borrow_mut().push(message);
        let far = own.upgrade().unwrap();
        gtest::for_a_while(std::time::Duration::from_millis(20), || _ = far.progress());
        far.remove_am_handler(1);
    });
    until("the rest", || {
        far.progress();
        first.borrow_mut().extend(far.am_claim(1));
        first.borrow().len() == COUNT.into()
    });
    assert_eq!(far.counters().unexpected_messages, COUNT.into());
    for (message, n) in first.take().into_iter().zip(0..) {
        assert_eq!(message.header(), &[n][..usize::from(n % 2)]);
        assert_same(message.payload().unwrap(), &payload(n.into(), 40));
        assert_same(&message.recv(Vec::with_capacity(40)).wait().1, &payload(n.into(), 40));
    }
    assert_eq!(far.counters().unexpected_messages, 0);
}

between_workers!(""[short_messages_outlive_their_handler_and_their_sender_in_order]);

on_every_transport!("" [
    a_handler_replies_with_no_endpoint_of_its_own,
    the_reply_endpoint_is_the_other_half_of_the_pair,
    messages_wait_in_order_for_their_handler,
    a_rendezvous_ends_when_its_message_is_dropped_or_truncated,
    a_header_has_a_stated_limit,
]);
