//! Byte streams between paired endpoints.

use gtest::workers::Pair;
use gtest::{assert_same, payload};
use ucp::Status;

use crate::{LONG, status};

fn a_stream_has_no_boundaries(settings: &str) {
    let (pair, bytes) = (Pair::new(settings), payload(1, LONG));
    let back = pair.back();
    bytes.chunks(70_001).for_each(|chunk| drop(pair.endpoint.stream_send(chunk.to_vec())));
    let mut received = pair.read(back.stream_recv_exact(vec![0; 3])).1;
    for room in [1, 5000, 100_000].into_iter().cycle() {
        let (len, part) = pair.read(back.stream_recv(Vec::with_capacity(room)));
        assert!((1..=room).contains(&len.unwrap()));
        received.extend(part);
        if received.len() >= LONG {
            break;
        }
    }
    assert_same(&received, &bytes);
}

fn a_canceled_stream_receive_takes_nothing(settings: &str) {
    let pair = Pair::new(settings);
    let back = pair.back();
    let [first, second, third] = [(); 3].map(|()| back.stream_recv_exact([0; 2]));
    assert!(second.cancel());
    drop(pair.endpoint.stream_send("abcd"));
    assert_eq!(status(second.wait().0), Some(Status::Canceled));
    assert_eq!([pair.read(first).1, pair.read(third).1], [*b"ab", *b"cd"]);
}

fn the_nth_endpoints_are_paired_whenever_they_are_made(settings: &str) {
    let pair = Pair::new(settings);
    let second = pair.sender.connect(pair.receiver().address()).unwrap();
    pair.sent(second.stream_send("two")).0.unwrap();
    pair.sent(pair.endpoint.stream_send("one")).0.unwrap();
    let backs = [pair.back(), pair.back()];
    assert_eq!(
        backs.each_ref().map(|back| pair.read(back.stream_recv_exact([0; 3])).1),
        [*b"one", *b"two"]
    );
    drop(backs[1].stream_send("owt"));
    assert_eq!(&pair.read(second.stream_recv_exact([0; 3])).1, b"owt");
}

fn a_stream_ends_after_its_last_byte(settings: &str) {
    for closes in [true, false] {
        let mut pair = Pair::new(settings);
        let back = pair.back();
        pair.sent(pair.endpoint.stream_send("last")).0.unwrap();
        pair.flush().unwrap();
        let receiver = pair.take_receiver();
        let Pair { endpoint, sender, .. } = pair;
        drop(endpoint);
        let sender = closes.then_some(sender);
        let reads = [back.stream_recv_exact([0; 4]), back.stream_recv([0; 4])];
        gtest::until("the end", || {
            sender.iter().chain([&receiver]).for_each(|worker| _ = worker.progress());
            reads[1].is_complete()
        });
        let [last, end] = reads.map(|read| read.wait());
        assert_eq!((last, status(end.0)), ((Ok(4), *b"last"), Some(Status::ConnectionReset)));
    }
}

fn a_stream_that_was_closed_before_we_had_our_half_is_at_its_end(settings: &str) {
    let mut pair = Pair::new(settings);
    pair.flush().unwrap();
    let second = pair.sender.connect(pair.receiver().address()).unwrap();
    drop(std::mem::replace(&mut pair.endpoint, second));
    drop(pair.endpoint.tag_send(1, ""));
    pair.arrived(1);
    assert_eq!(status(pair.read(pair.back().stream_recv([0])).0), Some(Status::ConnectionReset));
}

on_every_transport!("" [a_stream_has_no_boundaries, a_canceled_stream_receive_takes_nothing]);
between_workers!("" [a_stream_that_was_closed_before_we_had_our_half_is_at_its_end, the_nth_endpoints_are_paired_whenever_they_are_made, a_stream_ends_after_its_last_byte]);
