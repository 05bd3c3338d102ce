//! Puts, gets and atomics that must fail, and leave the target's memory as it was.
#![allow(unsafe_code)]

use std::collections::HashSet;

use gtest::child::{Channel, Child, nap};
use gtest::forging::{envelopes, reseal};
use gtest::workers::{EXACT, Pair, worker};
use gtest::{DEADLINE, until};
use ucp::{
    Access, Address, Atomic, Context, Endpoint, MapOptions, Mapping, RemoteKey, Status, Worker,
};
use ucs::envelope::OVERHEAD;

/// Long enough for a get to take cma, and for a put to have several parts.
const LEN: usize = 128 << 10;
/// Where a packed key has the key of its window, and then its start, length and rights.
const WINDOW: usize = OVERHEAD + 8;
const HEAD_END: usize = WINDOW + 16 + 17;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Origin {
    Allocated,
    Adopted,
    Borrowed,
}

const ORIGINS: [Origin; 3] = [Origin::Allocated, Origin::Adopted, Origin::Borrowed];

/// A mapping of zeros, and the memory that a stray access would hit.
struct Target {
    mapping: Option<Mapping>,
    /// A borrowed mapping is its middle third.
    around: Vec<u8>,
    /// Whatever is allocated next tends to get the memory that was just freed.
    successors: Vec<Mapping>,
    context: Context,
}

impl Target {
    fn new(context: &Context, origin: Origin, access: Access) -> Self {
        let (mut around, options) = (vec![0; 3 * LEN], MapOptions::new(access));
        let mapping = match origin {
            Origin::Allocated => context.map(LEN, options),
            Origin::Adopted => context.map_owned(vec![0; LEN], options),
            // SAFETY: the mapping is dropped first, and peers are done when `around` is read.
            Origin::Borrowed => unsafe {
                context.map_borrowed(around.as_mut_ptr().add(LEN), LEN, options)
            },
        };
        let (successors, context) = (Vec::new(), context.clone());
        Self { mapping: Some(mapping.unwrap()), around, successors, context }
    }

    fn key(&self) -> Vec<u8> {
        self.mapping.as_ref().unwrap().pack_key()
    }

    /// Unmaps, and at once uses the memory for zeros.
    fn unmap(&mut self) {
        self.mapping = None;
        self.around.fill(0);
        let options = MapOptions::default();
        let next = [self.context.map_owned(vec![0; LEN], options), self.context.map(LEN, options)];
        self.successors.extend(next.map(Result::unwrap));
    }

    fn assert_untouched(&self) {
        let (mut bytes, zeros) = (vec![1; LEN], vec![0; 3 * LEN]);
        for mapping in self.mapping.iter().chain(&self.successors) {
            mapping.read(0, &mut bytes).unwrap();
            assert!(bytes == zeros[..LEN], "a mapping was written");
        }
        assert!(self.around == zeros, "the caller's memory was written");
    }
}

fn idle(worker: &Worker) {
    if worker.progress() == 0 {
        std::thread::yield_now();
    }
}

struct Initiator {
    endpoint: Endpoint,
    worker: Worker,
    address: Address,
}

impl Initiator {
    fn new(settings: &str, target: &mut Child) -> Self {
        let worker = worker(settings);
        let address = target.swap_addresses(&worker);
        Self { endpoint: worker.connect(&address).unwrap(), worker, address }
    }

    /// How a put, a get, an atomic and a fetching atomic end, the flush after each included.
    fn try_all(&mut self, packed: &[u8], offset: u64, len: usize) -> [Option<Status>; 4] {
        macro_rules! outcome {
            ($request:expr) => {{
                let request = $request;
                assert!(request.wait_for(DEADLINE));
                request.wait()
            }};
        }
        let key = self.endpoint.unpack_key(packed).unwrap();
        let address = key.start().wrapping_add(offset);
        // The last word of the range.
        let word = address.wrapping_add(len as u64 - 8);
        std::array::from_fn(|operation| {
            let to = &self.endpoint;
            let result = match operation {
                0 => outcome!(to.put(&key, address, vec![0xff; len])).0,
                1 => outcome!(to.get(&key, address, len, vec![0; len])).0.map(drop),
                2 => outcome!(to.atomic(&key, word, Atomic::Add(1u64))),
                _ => outcome!(to.atomic_fetch(&key, word, Atomic::Swap(1u32))).map(drop),
            };
            let failure = result.and(outcome!(to.flush())).err();
            self.reconnect_to_adapter();
            failure.map(|error| error.status())
        })
    }

    /// An adapter ends the connection on which it has refused an access. Nothing else may.
    fn reconnect_to_adapter(&mut self) {
        if let Some(error) = self.endpoint.error() {
            assert!(format!("{:?}", self.address).contains("rc_"), "{error}");
            self.endpoint = self.worker.connect(&self.address).unwrap();
        }
    }
}

/// The key with every right and twice the length, and with checksums to match. With `deeply`, so
/// are the keys of the domains in it, and then only the target's side is left to refuse.
fn widened(packed: &[u8], deeply: bool) -> Vec<u8> {
    let mut forged = packed.to_vec();
    let inner = envelopes(packed).into_iter().skip(1).filter(|_| deeply);
    for end in inner.map(|key| key.end).chain([HEAD_END]) {
        forged[end - 9..end - 1].copy_from_slice(&(2 * LEN as u64).to_le_bytes());
        forged[end - 1] = Access::all().bits();
    }
    reseal(&mut forged);
    forged
}

const RIGHTS: [Access; 3] = [Access::all(), Access::READ, Access::empty()];

fn offer_each_kind_of_mapping(settings: &str, parent: &mut Channel) {
    let worker = worker(settings);
    parent.swap_addresses(&worker);
    for (origin, access) in ORIGINS.into_iter().flat_map(|o| RIGHTS.map(|access| (o, access))) {
        let target = Target::new(worker.context(), origin, access);
        parent.tell(target.key());
        parent.hear_during(|| idle(&worker));
        target.assert_untouched();
    }
}

fn nothing_passes_the_end_or_the_rights_of_a_mapping(settings: &str) {
    let mut target = Child::start(offer_each_kind_of_mapping, settings);
    let mut initiator = Initiator::new(settings, &mut target);
    for (origin, access) in ORIGINS.into_iter().flat_map(|o| RIGHTS.map(|access| (o, access))) {
        let genuine = target.hear();
        let keys = [genuine.clone(), widened(&genuine, false), widened(&genuine, true)];
        for (forgery, key) in keys.iter().enumerate() {
            // The first key that is not forged gives the cause. With all forged, any error will do.
            let mut check = |offset: usize, len, expected: [Option<Status>; 4]| {
                let found = initiator.try_all(key, offset as u64, len);
                let is_same = match forgery {
                    2 => found.iter().zip(expected).all(|(a, b)| a.is_some() || b.is_none()),
                    _ => found == expected,
                };
                assert!(is_same, "{origin:?} {access:?} {forgery} {offset}+{len}: {found:?}");
            };
            let (denied, outside) = (Some(Status::Rejected), [Some(Status::OutOfRange); 4]);
            if access == Access::all() {
                check(LEN, 8, outside);
                check(8, LEN, outside);
                check(8usize.wrapping_neg(), 8, outside);
            } else {
                let get = denied.filter(|_| access.is_empty());
                check(0, 8, [denied, get, denied, denied]);
                check(0, LEN, [denied, get, denied, denied]);
            }
        }
        target.tell("done");
    }
    target.await_success(nap);
}

const ROUNDS: usize = 3;

/// Unmaps on one thread while another serves the puts.
fn unmap_under_fire(settings: &str, parent: &mut Channel) {
    let worker = worker(settings);
    parent.swap_addresses(&worker);
    for origin in ORIGINS.repeat(ROUNDS) {
        let mut target = Target::new(worker.context(), origin, Access::all());
        parent.tell(target.key());
        std::thread::scope(|scope| {
            let unmapping = scope.spawn(|| {
                let mut byte = [0];
                until("the first put", || {
                    std::thread::yield_now();
                    target.mapping.as_ref().unwrap().read(LEN - 1, &mut byte).unwrap();
                    byte != [0]
                });
                target.unmap();
            });
            until("the unmap", || {
                idle(&worker);
                unmapping.is_finished()
            });
        });
        parent.tell("unmapped");
        parent.hear_during(|| idle(&worker));
        target.assert_untouched();
    }
}

fn no_put_lands_after_the_unmap_that_it_races_with(settings: &str) {
    let mut target = Child::start(unmap_under_fire, settings);
    let mut initiator = Initiator::new(settings, &mut target);
    for origin in ORIGINS.repeat(ROUNDS) {
        let packed = target.hear();
        let key = initiator.endpoint.unpack_key(&packed).unwrap();
        let start = |offset| initiator.endpoint.put(&key, key.start() + offset, vec![1; LEN / 2]);
        let mut puts = [0, LEN as u64 / 2].map(|offset| (offset, start(offset)));
        target.hear_during(|| {
            for (offset, put) in puts.iter_mut().filter(|(_, put)| put.is_complete()) {
                *put = start(*offset);
            }
            idle(&initiator.worker);
        });
        assert!(puts.iter().all(|(_, put)| put.wait_for(DEADLINE)));
        assert!(initiator.endpoint.flush().wait_for(DEADLINE));
        initiator.reconnect_to_adapter();

        if let Some(pointer) = key.pointer(key.start()) {
            // SAFETY: the key is alive. This is a store that had passed its check in time.
            unsafe { pointer.write_bytes(1, LEN) };
        }
        // The old key was unpacked before the unmap, and those of `try_all` are after it.
        let put = initiator.endpoint.put(&key, key.start(), [1; 8]);
        let flush = initiator.endpoint.flush();
        assert!(put.wait_for(DEADLINE) && flush.wait_for(DEADLINE));
        assert!(put.wait().0.and(flush.wait()).is_err(), "{origin:?}");
        initiator.reconnect_to_adapter();
        for len in [8, LEN] {
            let found = initiator.try_all(&packed, 0, len);
            assert!(found.iter().all(Option::is_some), "{origin:?} {len}: {found:?}");
        }
        target.tell("done");
    }
    target.await_success(nap);
}

gtest::for_each_variant! {
    [shm: "TLS=sm", software: "TLS=sm RMA_SCHEME=am", tcp: "TLS=tcp"]
    [nothing_passes_the_end_or_the_rights_of_a_mapping, no_put_lands_after_the_unmap_that_it_races_with]
}

mod model {
    #[allow(clippy::wildcard_imports)]
    use super::*;

    gtest::for_each_variant! {
        [
            #[ignore = "needs the adapter model; contrib/test-mlx5 runs it"]
            rdma: &gtest::rdma_settings(""),
        ]
        [nothing_passes_the_end_or_the_rights_of_a_mapping, no_put_lands_after_the_unmap_that_it_races_with]
    }
}

/// Without ucp, cma does write, and a put that has passed its check may come at any time.
#[test]
fn the_addresses_of_a_cma_allocation_are_never_used_again() {
    let side = gtest::interfaces::Side::open("TLS=cma", false);
    let place = |_| side.domain.allocate(LEN, Access::all()).unwrap().region().memory().base.addr();
    let mut places: Vec<_> = (0..16).map(place).collect();
    places.sort_unstable();
    assert!(places.windows(2).all(|pair| pair[0] + LEN <= pair[1]));
}

#[test]
fn a_refused_put_also_fails_a_flush_of_the_worker_or_a_close() {
    for (settings, closes) in [("TLS=sm", false), ("TLS=sm", true), ("TLS=tcp", false)] {
        let pair = Pair::new(settings);
        let (_, key) = pair.map(false, LEN, MapOptions::default());
        pair.sent(pair.endpoint.put(&key, key.start(), [1; 8])).0.unwrap();
        let last = if closes { pair.endpoint.clone().close() } else { pair.sender.flush() };
        assert_eq!(pair.done(last).unwrap_err().status(), Status::InvalidAddress);
    }
}

#[test]
fn a_key_dies_though_a_slow_get_keeps_its_pages() {
    // More than the sockets hold.
    const HUGE: usize = 8 << 20;
    let (near, slow) = (Pair::new("TLS=sm,tcp TCP_SNDBUF=64k"), worker("TLS=tcp TCP_RCVBUF=64k"));
    let (mapping, key) = near.map(true, HUGE, MapOptions::default());
    let far = slow.connect(near.receiver().address()).unwrap();
    let get =
        far.get(&far.unpack_key(&mapping.pack_key()).unwrap(), key.start(), HUGE, vec![0; HUGE]);
    let behind = far.tag_send(1, "");
    assert!(behind.wait_for(DEADLINE));
    near.arrived(1);
    assert!(!get.is_complete() && near.receiver().tag_probe(1, EXACT).is_some());

    drop(mapping);
    let put = near.sent(near.endpoint.put(&key, key.start(), [1; 8])).0;
    assert_eq!(put.and(near.flush()).unwrap_err().status(), Status::InvalidAddress);
}

fn window_keys() -> Vec<u128> {
    let context = Context::new(gtest::config("TLS=tcp")).unwrap();
    let key = |_| context.map_owned(vec![0], MapOptions::default()).unwrap().pack_key();
    (0..64).map(key).map(|key| u128::from_le_bytes(*key[WINDOW..].first_chunk().unwrap())).collect()
}

#[test]
fn keys_follow_neither_from_each_other_nor_from_another_process() {
    let role = |_: &str, parent: &mut Channel| parent.tell(window_keys()[0].to_le_bytes());
    let theirs = [(); 2].map(|()| Child::start(role, "").hear());
    assert_ne!(theirs[0], theirs[1]);
    let ours = window_keys();
    let changed = ours.iter().fold(0, |changed, key| changed | key ^ ours[0]);
    assert_eq!(changed.count_ones(), 127);
    let steps: HashSet<_> = ours.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
    assert_eq!(steps.len(), ours.len() - 1);
}

#[test]
fn every_bit_of_a_key_is_checked() {
    let pair = Pair::new("TLS=tcp");
    let (mapping, key) = pair.map(false, 8, MapOptions::default());
    let get = |key: &RemoteKey| pair.read(pair.endpoint.get(key, key.start(), 8, [0; 8])).0;
    for bit in 0..128 {
        let mut guess = mapping.pack_key();
        guess[WINDOW + bit / 8] ^= 1 << (bit % 8);
        reseal(&mut guess);
        assert_eq!(get(&key), Ok(8));
        let error = get(&pair.endpoint.unpack_key(&guess).unwrap()).unwrap_err();
        assert_eq!(error.status(), Status::InvalidAddress);
    }
}
