//! Every protocol on every transport: sizes on both sides of each threshold, each kind of buffer,
//! and receives that come early, late or too short.

use std::time::Duration;

use gtest::workers::{EXACT, Pair, worker};
use gtest::{assert_same, for_a_while, payload};
use proptest::collection::vec;
use proptest::prelude::*;
use ucp::{Iov, RecvError, Slice};

/// Sizes around every edge in the endpoint's protocol table, and every frame and ring limit.
pub(crate) fn edge_sizes(pair: &Pair) -> Vec<usize> {
    let table = pair.endpoint.describe();
    let thresholds = table.lines().filter_map(|line| line.split_once("..")?.0.trim().parse().ok());
    let limits =
        [48, 4096 - 384, 32 << 10, (32 << 10) + 44, 64 << 10, (64 << 10) + 52, 256 << 10, 1 << 20];
    let around =
        |edge: usize| [edge.saturating_sub(4), edge.saturating_sub(1), edge, edge + 1, edge + 5];
    let mut sizes: Vec<_> = thresholds.chain(limits).flat_map(around).chain([3_333_333]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

pub(crate) fn check_every_size(pair: &Pair) {
    for (len, tag) in edge_sizes(pair).into_iter().zip(0..) {
        for (sync, expected) in [(false, false), (false, true), (true, false), (true, true)] {
            let post = || pair.receiver().tag_recv(tag, EXACT, Vec::with_capacity(len));
            let early = expected.then(post);
            let bytes = payload(tag, len);
            let send = if sync {
                pair.endpoint.tag_send_sync(tag, bytes)
            } else {
                pair.endpoint.tag_send(tag, bytes)
            };
            let receive = early.unwrap_or_else(|| {
                pair.arrived(tag);
                post()
            });
            let ((info, received), (sent, bytes)) = (pair.received(receive), pair.sent(send));
            assert_eq!((info.map(|info| (info.tag, info.len)), sent), (Ok((tag, len)), Ok(())));
            assert_same(&received, &bytes);
        }
    }
}

fn every_size_arrives_whether_expected_or_not(settings: &str) {
    check_every_size(&Pair::new(settings));
}

fn any_part_of_a_library_allocation_can_be_sent(settings: &str) {
    let pair = Pair::new(settings);
    for round in 0..3 {
        // Each round's allocation is likely to get the last one's address.
        let mut memory = pair.context.allocate(3_400_000).unwrap();
        for (len, tag) in edge_sizes(&pair).into_iter().zip(round * 1000..).step_by(3) {
            let start = tag as usize % 77;
            memory[start..start + len].copy_from_slice(&payload(tag, len));
            let send = pair.endpoint.tag_send(tag, Slice::new(memory, start..start + len).unwrap());
            let receive =
                pair.receiver().tag_recv(tag, EXACT, pair.context.allocate(len + 1).unwrap());
            let ((info, received), (sent, slice)) = (pair.received(receive), pair.sent(send));
            assert_eq!((info.unwrap().len, sent), (len, Ok(())));
            assert_same(&received, &[payload(tag, len), vec![0]].concat());
            memory = slice.into_inner();
        }
    }
}

fn a_short_buffer_truncates_that_message_alone(settings: &str) {
    let pair = Pair::new(settings);
    for (len, room) in
        [(1, 0), (100, 99), (50_000, 1), (200_000, 70_000), (3 << 20, 0), (3 << 20, (2 << 20) + 1)]
    {
        for expected in [false, true] {
            let guarded = Slice::new(vec![0xee; room + 16], 8..8 + room).unwrap();
            let sends = [
                pair.endpoint.tag_send(1, payload(1, len)),
                pair.endpoint.tag_send(1, payload(2, 10)),
            ];
            if !expected {
                pair.arrived(1);
            }
            let (result, guarded) = pair.received(pair.receiver().tag_recv(1, EXACT, guarded));
            assert!(
                matches!(result, Err(RecvError::Truncated(info)) if (info.tag, info.len) == (1, len)),
                "{result:?}"
            );
            let bytes = guarded.into_inner();
            assert_eq!((&bytes[..8], &bytes[8 + room..]), (&[0xee; 8][..], &[0xee; 8][..]));
            assert_eq!(
                pair.received(pair.receiver().tag_recv(1, EXACT, [0; 10])).1[..],
                payload(2, 10)
            );
            sends.into_iter().for_each(|send| pair.sent(send).0.unwrap());
        }
    }
    let send = pair.endpoint.tag_send(1, [1; 100]);
    let (result, kept) = pair.received(pair.receiver().tag_recv(1, EXACT, vec![7; 3]));
    assert_eq!((result.is_err(), kept.len(), pair.sent(send).0), (true, 3, Ok(())));
}

fn the_two_sides_may_scatter_differently(settings: &str) {
    let layout = || {
        prop_oneof![
            vec(0..50usize, 0..200),
            vec(prop_oneof![Just(0), 0..9000usize, 0..400_000usize], 0..8)
        ]
    };
    proptest!(gtest::cases(24), |(sources in layout(), sinks in layout(), contiguous in 0..3u8, expected: bool)| {
        let (pair, len) = (Pair::new(settings), sources.iter().sum::<usize>());
        let bytes = payload(5, len);
        let mut rest = &bytes[..];
        let parts = sources.iter().map(|&len| rest.split_off(..len).unwrap().to_vec()).collect();
        let sinks = if contiguous == 0 { vec![len] } else { [sinks, vec![len]].concat() };
        let (whole, scattered) = match contiguous {
            1 => (Some(pair.endpoint.tag_send(1, bytes.clone())), None),
            _ => (None, Some(pair.endpoint.tag_send(1, Iov::new(parts)))),
        };
        if !expected {
            pair.arrived(1);
        }
        let room = Iov::new(sinks.iter().map(|&len| vec![0xee; len]).collect());
        let (info, room) = pair.received(pair.receiver().tag_recv(1, EXACT, room));
        prop_assert_eq!(info.unwrap().len, len);
        let received = room.into_parts().concat();
        assert_same(&received[..len], &bytes);
        prop_assert!(received[len..].iter().all(|&byte| byte == 0xee));
        prop_assert_eq!(whole.map(|s| pair.sent(s).0).or(scattered.map(|s| pair.sent(s).0)), Some(Ok(())));
    });
}

fn a_synchronous_send_waits_for_its_match(settings: &str) {
    let pair = Pair::new(settings);
    for len in [0, 100, 1 << 20] {
        let send = pair.endpoint.tag_send_sync(1, payload(1, len));
        pair.arrived(1);
        for_a_while(Duration::from_millis(5), || _ = pair.progress());
        assert!(!send.is_complete());
        pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(len))).0.unwrap();
        // The receiver has been told that it is done, so it need make no more progress.
        assert!(send.wait_for(gtest::DEADLINE));
    }
}

fn a_backlog_keeps_its_order(settings: &str) {
    let pair = Pair::new(settings);
    let len_of = |n: u64| [3, 40, 900, 20_000, 8, 70_000, 8][n as usize % 7];
    let sends: Vec<_> =
        (0..1500).map(|n| pair.endpoint.tag_send(n, payload(n, len_of(n)))).collect();
    for n in 0..1500 {
        let (info, bytes) =
            pair.received(pair.receiver().tag_recv(0, 0, Vec::with_capacity(70_000)));
        assert_eq!(info.unwrap().tag, n);
        assert_same(&bytes, &payload(n, len_of(n)));
    }
    sends.into_iter().for_each(|send| pair.sent(send).0.unwrap());
}

fn a_worker_reaches_itself(settings: &str) {
    let worker = worker(settings);
    let endpoint = worker.connect(worker.address()).unwrap();
    for len in [8, 2 << 20] {
        let receive = worker.tag_recv(1, EXACT, Vec::with_capacity(len));
        assert!(
            endpoint.tag_send(1, payload(1, len)).wait_for(gtest::DEADLINE)
                && receive.wait_for(gtest::DEADLINE)
        );
        assert_same(&receive.wait().1, &payload(1, len));
    }
}

gtest::for_each_variant! {
    [
        loopback: "TLS=self",
        loopback_stream: "TLS=self RNDV_THRESH=0 RNDV_SCHEME=am",
        shm: "TLS=sm",
        shm_eager: "TLS=sm RNDV_THRESH=inf",
        shm_stream: "TLS=sm RNDV_THRESH=0 RNDV_SCHEME=am SHM_RING_BUDGET=0",
        cma_get: "TLS=sm RNDV_THRESH=0 RNDV_SCHEME=get_zcopy",
        tcp: "TLS=tcp",
        tcp_ipv6: "TLS=tcp TCP_AF_PRIO=inet6",
        tcp_eager_zcopy: "TLS=tcp RNDV_THRESH=inf ZCOPY_THRESH=0",
        tcp_stream_copied: "TLS=tcp RNDV_THRESH=0 ZCOPY_THRESH=inf TCP_GATHER=n",
        all: "TLS=all",
        #[ignore = "needs an adapter; contrib/test-rdma runs it"]
        rdma: &gtest::rdma_settings(""),
    ]
    [
        every_size_arrives_whether_expected_or_not,
        any_part_of_a_library_allocation_can_be_sent,
        a_short_buffer_truncates_that_message_alone,
        the_two_sides_may_scatter_differently,
        a_synchronous_send_waits_for_its_match,
        a_backlog_keeps_its_order,
        a_worker_reaches_itself,
    ]
}
