//! Random sequences of every operation against a trivial model, at sizes on both sides of every
//! threshold, with each kind of buffer and each protocol forced.
//!
//! Nothing waits for an operation on the peer's memory. Only a fence or a flush follows it, so
//! the model holds only if those order every lane.

use std::cell::RefCell;
use std::rc::Rc;

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload, rdma_settings};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use ucp::{
    AmMessage, AmOptions, Atomic, AtomicMode, Endpoint, Iov, MapOptions, Mapping, RemoteKey, Word,
};

use crate::buffers::elements;
use crate::is_slow;

#[derive(Clone, Copy, Debug)]
enum Layout {
    Heap,
    Allocated,
    Mapped,
    Scattered,
    Generic,
}

#[derive(Clone, Debug)]
enum Action {
    Tag { sync: bool, is_expected: bool },
    Am { header: usize, options: AmOptions },
    Stream,
    Put,
    Get,
    Atomic { op: u8, is_wide: bool, fetches: bool, hits: bool },
}

#[derive(Clone, Debug)]
struct Step {
    action: Action,
    len: usize,
    layouts: (Layout, Layout),
    region: usize,
    place: usize,
    seed: u64,
    flushes: bool,
}

fn steps(sizes: Vec<usize>) -> impl Strategy<Value = Vec<Step>> {
    use Layout::{Allocated, Generic, Heap, Mapped, Scattered};
    let options = select(vec![AmOptions::default(), AmOptions::EAGER, AmOptions::RENDEZVOUS]);
    let action = prop_oneof![
        2 => any::<(bool, bool)>().prop_map(|(sync, is_expected)| Action::Tag { sync, is_expected }),
        2 => (select(vec![0, 1, 24, 8000]), options).prop_map(|(header, options)| Action::Am { header, options }),
        1 => Just(Action::Stream),
        2 => Just(Action::Put),
        2 => Just(Action::Get),
        4 => (0..6u8, any::<[bool; 3]>()).prop_map(|(op, [is_wide, fetches, hits])| Action::Atomic { op, is_wide, fetches, hits }),
    ];
    let layout = || select(vec![Heap, Heap, Allocated, Mapped, Scattered, Generic]);
    // Most operations meet in the first or last bytes of a region.
    let place = prop_oneof![0..24usize, Just(usize::MAX), any::<usize>()];
    let step = (
        action,
        select(sizes),
        (layout(), layout()),
        0..3usize,
        place,
        any::<u64>(),
        prop::bool::weighted(0.2),
    );
    let step = step.prop_map(|(action, len, layouts, region, place, seed, flushes)| Step {
        action,
        len,
        layouts,
        region,
        place,
        seed,
        flushes,
    });
    vec(step, 1..24)
}

/// Waits for a request, and checks what it gave.
type Check<'a> = Box<dyn FnOnce() + 'a>;

/// Runs `$body` with `$buffer` holding `$bytes` in the given layout, and `$bytes_of` a function
/// that gets them back.
macro_rules! with_buffer {
    ($context:expr, $layout:expr, $bytes:expr, |$buffer:ident, $bytes_of:ident| $body:expr) => {{
        let bytes: Vec<u8> = $bytes;
        match $layout {
            Layout::Heap => {
                let ($buffer, $bytes_of) = (bytes.into_boxed_slice(), |b: Box<[u8]>| b.into_vec());
                $body
            }
            Layout::Allocated => {
                let mut $buffer = $context.allocate(bytes.len()).unwrap();
                $buffer.copy_from_slice(&bytes);
                let $bytes_of = |memory: ucp::Memory| memory.to_vec();
                $body
            }
            Layout::Mapped => {
                let len = bytes.len();
                let mapping = $context
                    .map_owned([&[0; 3], &bytes[..]].concat(), MapOptions::default())
                    .unwrap();
                let $buffer = mapping.range(3..3 + len).unwrap();
                let $bytes_of = move |_: ucp::MappedRange| contents(&mapping)[3..].to_vec();
                $body
            }
            Layout::Scattered => {
                let (front, rest) = bytes.split_at(bytes.len() / 3);
                let $buffer = Iov::new(vec![front.to_vec(), Vec::new(), rest.to_vec()]);
                let $bytes_of = |iov: Iov<Vec<u8>>| iov.into_parts().concat();
                $body
            }
            Layout::Generic => {
                let ($buffer, $bytes_of) =
                    (elements(bytes), |g: ucp::Generic<crate::buffers::Elements>| g.0.bytes);
                $body
            }
        }
    }};
}

fn contents(mapping: &Mapping) -> Vec<u8> {
    let mut bytes = vec![0; mapping.size()];
    mapping.read(0, &mut bytes).unwrap();
    bytes
}

struct Region {
    mapping: Mapping,
    key: RemoteKey,
    model: RefCell<Vec<u8>>,
}

struct World {
    pair: Pair,
    back: Endpoint,
    regions: [Region; 3],
    inbox: Rc<RefCell<Vec<AmMessage>>>,
}

/// The edges of the endpoint's table, and of the transports' frames.
fn sizes(pair: &Pair) -> Vec<usize> {
    let table = pair.endpoint.describe();
    let thresholds = table.lines().filter_map(|line| line.split_once("..")?.0.trim().parse().ok());
    let frames = [
        8,
        48,
        8 << 10,
        8448 - 24,
        8448 - 8,
        32 << 10,
        (32 << 10) + 56,
        64 << 10,
        (64 << 10) + 56,
        256 << 10,
    ];
    let most = if is_slow() { 70_000 } else { 1_100_000 };
    let edges = thresholds.chain(frames).chain([1 << 20]).filter(|&edge: &usize| edge < most);
    let mut sizes: Vec<_> =
        edges.flat_map(|edge| [edge.saturating_sub(1), edge, edge + 1]).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

impl World {
    fn new(settings: &str) -> (Self, Vec<usize>) {
        let pair = Pair::new(settings);
        pair.flush().unwrap();
        let sizes = sizes(&pair);
        // Its last word is half outside any aligned 64 bits.
        let len = sizes.last().unwrap().next_multiple_of(8) + 100;
        let any = MapOptions::default();
        let regions = [(true, any), (false, any), (false, any.atomics(AtomicMode::Cpu))].map(
            |(allocated, options)| {
                let (mapping, key) = pair.map(allocated, len, options);
                Region { mapping, key, model: vec![0; len].into() }
            },
        );
        let inbox = Rc::new(RefCell::new(Vec::new()));
        let kept = inbox.clone();
        pair.receiver().set_am_handler(7, move |message| kept.borrow_mut().push(message));
        (Self { back: pair.back(), pair, regions, inbox }, sizes)
    }

    fn send(&self, step: &Step, tag: u64) -> Check<'_> {
        let (pair, endpoint, region) =
            (&self.pair, &self.pair.endpoint, &self.regions[step.region]);
        let bytes = payload(step.seed, step.len);
        let offset = step.place.min(region.mapping.size() - step.len);
        if let Action::Put = step.action {
            region.model.borrow_mut()[offset..offset + step.len].copy_from_slice(&bytes);
        }
        with_buffer!(pair.context, step.layouts.0, bytes, |buffer, _bytes_of| {
            let send = match step.action {
                Action::Tag { sync: true, .. } => endpoint.tag_send_sync(tag, buffer),
                Action::Tag { .. } => endpoint.tag_send(tag, buffer),
                Action::Am { header, options } => {
                    endpoint.am_send_with(7, &payload(tag, header), buffer, options)
                }
                Action::Stream => endpoint.stream_send(buffer),
                _ => endpoint.put(&region.key, region.key.start() + offset as u64, buffer),
            };
            Box::new(move || pair.sent(send).0.unwrap())
        })
    }

    fn receive(&self, step: &Step, tag: u64) -> Check<'_> {
        let (pair, region, len) = (&self.pair, &self.regions[step.region], step.len);
        let offset = step.place.min(region.mapping.size() - len);
        let (expected, context) = match step.action {
            Action::Get => (region.model.borrow()[offset..offset + len].to_vec(), &pair.context),
            _ => (payload(step.seed, len), pair.receiver().context()),
        };
        with_buffer!(context, step.layouts.1, vec![0xee; len], |buffer, bytes_of| {
            let read = match step.action {
                Action::Tag { .. } => {
                    let receive = pair.receiver().tag_recv(tag, EXACT, buffer);
                    return Box::new(move || {
                        let (info, buffer) = pair.received(receive);
                        assert_eq!(info.unwrap().len, len);
                        assert_same(&bytes_of(buffer), &expected);
                    });
                }
                Action::Am { header, .. } => {
                    pair.until("an active message", || !self.inbox.borrow().is_empty());
                    let message = self.inbox.borrow_mut().remove(0);
                    assert_same(message.header(), &payload(tag, header));
                    message.payload().inspect(|bytes| assert_same(bytes, &expected));
                    message.recv(buffer)
                }
                Action::Stream => self.back.stream_recv_exact(buffer),
                _ => {
                    pair.endpoint.get(&region.key, region.key.start() + offset as u64, len, buffer)
                }
            };
            Box::new(move || {
                let (result, buffer) = pair.read(read);
                assert_eq!(result.unwrap(), len);
                assert_same(&bytes_of(buffer), &expected);
            })
        })
    }

    fn atomic<T: Word + Into<u64>>(&self, step: &Step, word: fn(u64) -> T) -> Check<'_> {
        let Action::Atomic { op, fetches, hits, .. } = step.action else { unreachable!() };
        let (pair, region, width) = (&self.pair, &self.regions[step.region], size_of::<T>());
        let offset = step.place.min(region.mapping.size() - width) / width * width;
        let mut model = region.model.borrow_mut();
        let place = &mut model[offset..offset + width];
        let old = place.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        let (operand, expected) = (step.seed, old ^ u64::from(!hits));
        let (atomic, new) = [
            (Atomic::Add(word(operand)), old.wrapping_add(operand)),
            (Atomic::And(word(operand)), old & operand),
            (Atomic::Or(word(operand)), old | operand),
            (Atomic::Xor(word(operand)), old ^ operand),
            (Atomic::Swap(word(operand)), operand),
            (
                Atomic::CompareSwap { expected: word(expected), new: word(operand) },
                if hits { operand } else { old },
            ),
        ][usize::from(op)];
        place.copy_from_slice(&new.to_le_bytes()[..width]);
        let address = region.key.start() + offset as u64;
        if fetches {
            let request = pair.endpoint.atomic_fetch(&region.key, address, atomic);
            Box::new(move || assert_eq!(pair.done(request).unwrap().into(), old))
        } else {
            let request = pair.endpoint.atomic(&region.key, address, atomic);
            Box::new(move || pair.done(request).unwrap())
        }
    }

    fn run(&self, steps: &[Step]) {
        let (mut checks, mut late) = (Vec::new(), Vec::new());
        for (step, tag) in steps.iter().zip(0..) {
            match step.action {
                Action::Tag { is_expected: true, .. } => {
                    checks.extend([self.receive(step, tag), self.send(step, tag)])
                }
                Action::Tag { .. } | Action::Am { .. } | Action::Stream => {
                    checks.push(self.send(step, tag));
                    late.push((step, tag));
                }
                Action::Put => checks.push(self.send(step, tag)),
                Action::Get => checks.push(self.receive(step, tag)),
                Action::Atomic { is_wide: true, .. } => {
                    checks.push(self.atomic(step, |value| value))
                }
                Action::Atomic { .. } => checks.push(self.atomic(step, |value| value as u32)),
            }
            match (step.flushes, step.seed % 2) {
                (true, 0) => self.pair.flush().unwrap(),
                (true, _) => self.pair.done(self.pair.sender.flush()).unwrap(),
                (false, 0) => self.pair.endpoint.fence(),
                (false, _) => self.pair.sender.fence(),
            }
        }
        checks.extend(late.into_iter().map(|(step, tag)| self.receive(step, tag)));
        checks.into_iter().for_each(|check| check());
        self.pair.flush().unwrap();
        for region in &self.regions {
            assert_same(&contents(&region.mapping), &region.model.borrow());
        }
    }
}

fn every_operation_agrees_with_the_model(settings: &str) {
    let (world, sizes) = World::new(settings);
    // The world lasts from case to case, so a failure cannot be shrunk.
    let cases =
        ProptestConfig { max_shrink_iters: 0, ..gtest::cases(if is_slow() { 4 } else { 16 }) };
    proptest!(cases, |(steps in steps(sizes))| world.run(&steps));
}

/// Messages go through shared memory, and the adapter serves registered memory and its atomics.
fn beside_shm() -> String {
    rdma_settings("").replacen("TLS=", "TLS=sm,", 1)
}

gtest::for_each_variant! {
    [
        loopback: "TLS=self",
        loopback_software: "TLS=self RMA_SCHEME=am RNDV_THRESH=0 RNDV_SCHEME=am",
        shm: "TLS=sm",
        shm_eager_copied: "TLS=sm RNDV_THRESH=inf ZCOPY_THRESH=inf",
        shm_read: "TLS=sm RNDV_THRESH=0 RNDV_SCHEME=get_zcopy ZCOPY_THRESH=0",
        shm_software: "TLS=sm RMA_SCHEME=am RNDV_THRESH=0 RNDV_SCHEME=am KEY_ADDRESSING=offset",
        tcp: "TLS=tcp",
        tcp_eager_zcopy: "TLS=tcp RNDV_THRESH=inf ZCOPY_THRESH=0",
        tcp_streamed_copied: "TLS=tcp RNDV_THRESH=0 ZCOPY_THRESH=inf",
        all_by_offset: "TLS=all KEY_ADDRESSING=offset",
        #[ignore = "needs an adapter; contrib/test-rdma runs it"]
        rdma: &super::rdma_settings(""),
        #[ignore = "needs an adapter; contrib/test-rdma runs it"]
        rdma_read_zcopy: &super::rdma_settings("RNDV_THRESH=0 RNDV_SCHEME=get_zcopy ZCOPY_THRESH=0 IB_REG_MT_THRESH=64K IB_REG_MT_CHUNK=32K"),
        #[ignore = "needs an adapter; contrib/test-rdma runs it"]
        rdma_eager_copied: &super::rdma_settings("RNDV_THRESH=inf ZCOPY_THRESH=inf KEY_ADDRESSING=offset"),
        #[ignore = "needs an adapter; contrib/test-rdma runs it"]
        rdma_software: &super::rdma_settings("RMA_SCHEME=am RNDV_THRESH=0 RNDV_SCHEME=am"),
        #[ignore = "needs an adapter; contrib/test-rdma runs it"]
        rdma_beside_shm_uncached: &format!("{} RCACHE_ENABLE=n", super::beside_shm()),
    ]
    [every_operation_agrees_with_the_model]
}
