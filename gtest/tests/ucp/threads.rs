//! Many workers of one context, each on its own thread, all connecting at once.

use std::sync::OnceLock;

use gtest::workers::EXACT;
use gtest::{DEADLINE, assert_same, payload, until};
use ucp::{Address, Context};

const RANKS: usize = 12;

fn all_to_all(settings: &str) {
    let context = Context::new(gtest::config(settings)).unwrap();
    let addresses = [const { OnceLock::<Address>::new() }; RANKS];
    let rank = |me: usize| {
        let worker = context.worker().unwrap();
        addresses[me].set(worker.address().clone()).unwrap();
        until("the other ranks", || addresses.iter().all(|address| address.get().is_some()));
        let endpoints =
            addresses.each_ref().map(|address| worker.connect(address.get().unwrap()).unwrap());
        for (len, round) in [8, 3000, 300_000, 40, 70_000, 8].into_iter().zip(0..) {
            let tag = |from: usize, to: usize| ((round * RANKS + from) * RANKS + to) as u64;
            let send = |to: usize| {
                let mut memory = context.allocate(if round == 4 { len } else { 0 }).unwrap();
                let bytes = payload(tag(me, to), len);
                memory.iter_mut().zip(&bytes).for_each(|(place, &byte)| *place = byte);
                let buffer: Box<dyn AsRef<[u8]>> =
                    if round == 4 { Box::new(memory) } else { Box::new(bytes) };
                endpoints[to].tag_send(tag(me, to), Either(buffer))
            };
            let sends: Vec<_> = (0..RANKS).map(send).collect();
            for from in 0..RANKS {
                let receive = worker.tag_recv(tag(from, me), EXACT, Vec::with_capacity(len));
                assert!(receive.wait_for(DEADLINE), "rank {me} waits for rank {from}");
                assert_same(&receive.wait().1, &payload(tag(from, me), len));
            }
            assert!(sends.into_iter().all(|send| send.wait_for(DEADLINE) && send.wait().0.is_ok()));
        }
    };
    std::thread::scope(|scope| (0..RANKS).for_each(|me| drop(scope.spawn(move || rank(me)))));
}

/// Heap bytes, or a library allocation.
struct Either(Box<dyn AsRef<[u8]>>);

impl AsRef<[u8]> for Either {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

gtest::for_each_variant! {
    [shm: "TLS=sm,self", shm_without_budget: "TLS=sm SHM_RING_BUDGET=0", tcp: "TLS=tcp"]
    [all_to_all]
}
