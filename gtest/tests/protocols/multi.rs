//! Multi-receive buffers: placement, release, the minimum, and cancelling them.

use std::ops::Range;
use std::time::Duration;

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, for_a_while, payload};
use proptest::collection::vec;
use proptest::prelude::*;
use ucp::{Context, MultiRecv, Placement, RecvError, Released, Status};

use crate::{LONG, is_slow, status};

type Buffer = MultiRecv<Vec<u8>>;

fn post(pair: &Pair, size: usize, minimum: usize) -> Buffer {
    pair.receiver().set_min_multi_recv(minimum);
    pair.receiver().tag_recv_multi(0, 1 << 63, vec![0xee; size])
}

/// Sends a message of each length, with its index for a tag, and waits until all have arrived.
fn send(pair: &Pair, first_tag: u64, lens: &[usize]) {
    lens.iter()
        .zip(first_tag..)
        .for_each(|(&len, tag)| drop(pair.endpoint.tag_send(tag, payload(tag, len))));
    drop(pair.endpoint.tag_send(1 << 63, ""));
    pair.received(pair.receiver().tag_recv(1 << 63, EXACT, [0; 0])).0.unwrap();
}

fn released(pair: &Pair, buffer: Buffer) -> Released<Vec<u8>> {
    pair.until("the release", || buffer.is_released());
    buffer.wait()
}

/// The tag and range of each message, whose bytes are checked.
fn messages(released: &Released<Vec<u8>>) -> Vec<(u64, Range<usize>)> {
    let check = |Placement { result, range, .. }: &Placement| {
        let info = match result {
            Ok(info) if info.len == range.len() => info,
            Err(RecvError::Truncated(info)) if info.len > range.len() => info,
            other => panic!("{other:?} in {range:?}"),
        };
        assert_same(&released.buffer[range.clone()], &payload(info.tag, info.len)[..range.len()]);
        (info.tag, range.clone())
    };
    let mut messages: Vec<_> = released.unread.iter().map(check).collect();
    messages.sort_by_key(|(tag, _)| *tag);
    let end = messages.last().map_or(0, |(_, range)| range.end);
    assert!(released.buffer[end..].iter().all(|&byte| byte == 0xee));
    messages
}

fn it_retires_when_the_room_left_is_strictly_below_the_minimum(settings: &str) {
    let pair = Pair::new(settings);
    let buffer = post(&pair, 1024, 256);
    send(&pair, 0, &[256; 3]);
    assert!(!buffer.is_released());
    send(&pair, 3, &[256]);
    let released = released(&pair, buffer);
    assert_eq!(messages(&released), [(0, 0..256), (1, 256..512), (2, 512..768), (3, 768..1024)]);
    assert!(!released.canceled);
}

fn an_empty_message_takes_no_room_and_no_room_retires_it_with_minimum_zero(settings: &str) {
    let pair = Pair::new(settings);
    let buffer = post(&pair, 10, 0);
    send(&pair, 0, &[0, 9, 0, 1, 0]);
    assert_eq!(messages(&released(&pair, buffer)), [(0, 0..0), (1, 0..9), (2, 9..9), (3, 9..10)]);
    assert!(pair.receiver().tag_probe(4, EXACT).is_some());
}

fn a_message_that_does_not_fit_goes_whole_to_the_next_receive(settings: &str) {
    let pair = Pair::new(settings);
    let (buffer, next) =
        (post(&pair, 100, 1), pair.receiver().tag_recv(0, 1 << 63, Vec::with_capacity(200)));
    send(&pair, 0, &[60, 150]);
    assert_eq!(messages(&released(&pair, buffer)), [(0, 0..60)]);
    assert_same(&pair.received(next).1, &payload(1, 150));
}

fn only_a_message_longer_than_an_empty_buffer_is_truncated(settings: &str) {
    let pair = Pair::new(settings);
    for len in [101, LONG] {
        let buffers = [(); 2].map(|()| post(&pair, 100, 1));
        send(&pair, 0, &[len, 100]);
        let [first, second] = buffers.map(|buffer| released(&pair, buffer));
        assert!(
            matches!(first.unread[0].result, Err(RecvError::Truncated(info)) if info.len == len)
        );
        assert_eq!([messages(&first), messages(&second)], [[(0, 0..100)], [(1, 0..100)]]);
    }
}

fn placement_is_the_same_whether_the_post_or_the_message_came_first(settings: &str) {
    let pair = Pair::new(settings);
    let len = || prop_oneof![4 => 0..300usize, 1 => 0..40_000usize];
    let size = prop_oneof![0..600usize, 0..90_000usize];
    let cases =
        ProptestConfig { max_shrink_iters: 0, ..gtest::cases(if is_slow() { 4 } else { 24 }) };
    proptest!(cases, |(lens in vec(len(), 0..12), size in size, minimum in len(), early in 0..13usize)| {
        let mut expected = vec![Vec::new()];
        let mut used = 0;
        for (&len, tag) in lens.iter().zip(0..) {
            if used > 0 && len > size - used {
                expected.push(Vec::new());
                used = 0;
            }
            expected.last_mut().unwrap().push((tag, used..size.min(used + len)));
            used = size.min(used + len);
            if size - used < minimum.max(1) {
                expected.push(Vec::new());
                used = 0;
            }
        }
        let (before, after) = lens.split_at(early.min(lens.len()));
        send(&pair, 0, before);
        let buffers: Vec<_> = expected.iter().map(|_| post(&pair, size, minimum)).collect();
        send(&pair, before.len() as u64, after);
        pair.until("the last buffer to be idle", || buffers.last().unwrap().cancel().is_ok());
        let found: Vec<_> = buffers.into_iter().map(|buffer| messages(&released(&pair, buffer))).collect();
        prop_assert_eq!(found, expected);
    });
}

fn each_buffer_keeps_the_minimum_that_it_was_posted_with(settings: &str) {
    let context = Context::new(gtest::config(settings)).unwrap();
    assert_eq!(context.worker_builder().min_multi_recv(), 4096);
    assert_eq!(context.worker().unwrap().min_multi_recv(), 4096);
    let builder = context.worker_builder().with_min_multi_recv(70);
    assert_eq!(builder.min_multi_recv(), 70);
    let worker = builder.build().unwrap();
    let pair = match settings.contains("TLS=self") {
        true => Pair::of_one(worker),
        false => Pair::between(context, Some(worker)),
    };
    let post = || pair.receiver().tag_recv_multi(0, 1 << 63, vec![0xee; 100]);
    let first = post();
    pair.receiver().set_min_multi_recv(30);
    assert_eq!(pair.receiver().min_multi_recv(), 30);
    let second = post();
    send(&pair, 0, &[20; 6]);
    assert_eq!([first, second].map(|buffer| messages(&released(&pair, buffer)).len()), [2, 4]);
}

fn an_idle_buffer_is_released_as_canceled_and_takes_nothing_more(settings: &str) {
    let pair = Pair::new(settings);
    for lens in [&[][..], &[10, 20]] {
        let buffer = post(&pair, 100, 1);
        send(&pair, 0, lens);
        assert_eq!(
            (buffer.cancel(), buffer.is_released(), buffer.cancel()),
            (Ok(()), true, Ok(()))
        );
        send(&pair, 7, &[5]);
        let released = buffer.wait();
        assert_eq!((released.canceled, messages(&released).len()), (true, lens.len()));
        assert_same(&pair.received(pair.receiver().tag_recv(7, EXACT, [0; 5])).1, &payload(7, 5));
    }
    let retired = post(&pair, 5, 1);
    send(&pair, 0, &[5]);
    assert_eq!((retired.cancel(), retired.wait().canceled), (Ok(()), false));
}

/// The stream of the long message needs its sender's progress, so it is landing for as long as we
/// like.
fn while_a_message_lands_others_can_be_read_but_cancel_and_release_wait(settings: &str) {
    let pair = Pair::new(settings);
    let receiver = pair.receiver();
    for (size, is_retired) in [(LONG + 5, true), (2 * LONG, false)] {
        send(&pair, 0, &[LONG, 5]);
        let buffer = post(&pair, size, 1);
        for_a_while(Duration::from_millis(5), || _ = receiver.progress());
        let (short, bytes) = buffer.next_message().unwrap();
        assert_eq!((short.range, buffer.next_message()), (LONG..LONG + 5, None));
        assert_eq!((status(buffer.cancel()), buffer.is_released()), (Some(Status::Busy), false));

        pair.until("the long message", || buffer.cancel().is_ok());
        assert_same(bytes, &payload(1, 5));
        assert_same(buffer.next_message().unwrap().1, &payload(0, LONG));
        let released = buffer.wait();
        assert_eq!((released.canceled, released.unread.len()), (!is_retired, 0));
    }
}

fn a_sender_that_fails_fails_its_own_message_and_the_buffer_carries_on(settings: &str) {
    let mut pair = Pair::new(settings);
    send(&pair, 0, &[LONG]);
    let buffer = post(&pair, LONG + 5, 1);
    let second = pair.sender.connect(pair.receiver().address()).unwrap();
    std::mem::replace(&mut pair.endpoint, second).abort();
    send(&pair, 1, &[5]);
    let mut unread = released(&pair, buffer).unread;
    unread.sort_by_key(|placement| placement.range.start);
    assert!(
        matches!((&unread[0].result, &unread[1].result), (Err(RecvError::Failed(_)), Ok(_))),
        "{unread:?}"
    );
}

on_every_transport!("" [
    it_retires_when_the_room_left_is_strictly_below_the_minimum,
    an_empty_message_takes_no_room_and_no_room_retires_it_with_minimum_zero,
    a_message_that_does_not_fit_goes_whole_to_the_next_receive,
    only_a_message_longer_than_an_empty_buffer_is_truncated,
    placement_is_the_same_whether_the_post_or_the_message_came_first,
    each_buffer_keeps_the_minimum_that_it_was_posted_with,
    an_idle_buffer_is_released_as_canceled_and_takes_nothing_more,
]);
between_workers!("RNDV_SCHEME=am" [
    while_a_message_lands_others_can_be_read_but_cancel_and_release_wait,
    a_sender_that_fails_fails_its_own_message_and_the_buffer_carries_on,
]);

#[test]
fn placement_is_the_same_with_every_message_a_rendezvous() {
    for settings in ["TLS=sm RNDV_SCHEME=get_zcopy", "TLS=tcp"] {
        placement_is_the_same_whether_the_post_or_the_message_came_first(&format!(
            "{settings} RNDV_THRESH=0"
        ));
    }
}
