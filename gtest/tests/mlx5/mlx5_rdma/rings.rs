//! The rings of rc_mlx5, and their counters, as they wrap.

use gtest::interfaces::Pair;
use gtest::payload;
use uct::{Access, Atomic, AtomicOp, Width};

use super::rig::{Arena, Rig, settings};

/// Sends `count` messages with the lengths that `len` gives, and checks each as it arrives.
fn stream(pair: &mut Pair, count: u64, len: impl Fn(u64) -> usize) {
    let mut received = 0;
    let mut check = |pair: &mut Pair| {
        for (_, _, data) in pair.far().seen.messages.drain(..) {
            assert_eq!(data[..8], u64::to_le_bytes(received));
            assert_eq!(data[8..], payload(received, len(received)));
            received += 1;
        }
        received == count
    };
    for number in 0..count {
        let bytes = payload(number, len(number));
        let _ = pair.start(|i, e| i.am_short(e, 1, number, &bytes)).unwrap();
        check(pair);
    }
    pair.until("the messages", check);
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn a_request_of_each_length_wraps_the_ring_at_each_block() {
    // The ring has 16 blocks.
    let mut rig = Rig::new(&settings("TLS=rc_mlx5 RC_TX_QUEUE_LEN=4"));
    let mut arena = Arena::new(0, 4096);
    let region = arena.register(&*rig.domain, Access::all()).unwrap();
    let (key, start) = (rig.unpack(&region.pack_key()), arena.range.start);
    // Lengths of one to four blocks, and too long to be inline, in no short cycle.
    let len = |number: u64| (number * number / 3 % 241) as usize;
    stream(&mut rig.pair, 1000, len);
    for number in 0..300 {
        let (bytes, at) = (payload(number, len(number)), start + number);
        let _ = rig.pair.start(|i, e| i.put(e, &bytes, &key, at)).unwrap();
        arena.expected(at..at + bytes.len() as u64).copy_from_slice(&bytes);
        // A masked swap of 64 bits takes two blocks.
        let swap = Atomic { op: AtomicOp::Swap, width: Width::U64, operand: number };
        let word = arena.expected(start + 4088..start + 4096);
        assert_eq!(rig.fetch(&key, start + 4088, swap).unwrap().to_ne_bytes(), word);
        word.copy_from_slice(&number.to_ne_bytes());
        rig.pair.flush().unwrap();
        arena.assert_as_expected();
    }
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn sixteen_bit_counters_wrap() {
    // Those of requests, blocks and receives. 100 receives do not fill their ring.
    let mut pair = Pair::new(&settings("TLS=rc_mlx5 RC_RX_QUEUE_LEN=100"));
    stream(&mut pair, (1 << 16) + 1000, |number| if number % 7 == 0 { 150 } else { 8 });
    pair.flush().unwrap();
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn a_message_that_a_skim_declines_is_delivered_by_the_poll() {
    let mut pair = Pair::new(&settings("TLS=rc_mlx5"));
    // Only the connection of the last message is skimmed.
    stream(&mut pair, 1, |_| 0);
    let _ = pair.start(|i, e| i.am_short(e, 2, 7, &[])).unwrap();
    let (far, mut is_offered) = (pair.far(), false);
    gtest::until("the offer", || {
        let needs_polling = far.interface.skim(|_, id, data| {
            is_offered = (id, data) == (2, &7u64.to_le_bytes()[..]);
            false
        });
        needs_polling && is_offered
    });
    while let Some(event) = far.interface.poll() {
        far.seen.record(event);
    }
    far.progress();
    assert_eq!(far.seen.messages.len(), 1);
}
