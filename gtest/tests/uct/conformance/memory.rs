//! Keys, put, get and atomics.

use std::sync::atomic::Ordering;

use gtest::interfaces::{Pair, Side};
use gtest::{assert_same, payload, until};
use proptest::collection::vec;
use proptest::prelude::*;
use ucs::Status;
use ucs::envelope::{Format, OVERHEAD};
use uct::{Access, Allocation, Atomic, AtomicOp, IoVec, RemoteKey, Segments, Started, Width};

const ADD_ONE: Atomic = Atomic { op: AtomicOp::Add, width: Width::U64, operand: 1 };

pub(crate) fn expose(pair: &mut Pair, len: usize, access: Access) -> (Allocation, RemoteKey) {
    let memory = pair.far().domain.allocate(len, access).unwrap();
    let key = pair.near.domain.unpack_key(&memory.region().pack_key()).unwrap();
    (memory, key)
}

pub(crate) fn contents(memory: &Allocation) -> Vec<u8> {
    let mut bytes = vec![0; memory.region().memory().len];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

pub(crate) fn put(
    pair: &mut Pair,
    key: &RemoteKey,
    address: u64,
    bytes: &[u8],
) -> Result<(), Status> {
    pair.start(|interface, endpoint| interface.put(endpoint, bytes, key, address))
        .and_then(|_| pair.flush())
}

pub(crate) fn get(
    pair: &mut Pair,
    key: &RemoteKey,
    address: u64,
    len: usize,
) -> Result<Vec<u8>, Status> {
    let mut bytes = vec![0xee; len];
    match pair.run(|interface, endpoint| interface.get(endpoint, &mut bytes, key, address))? {
        Started::Done => Ok(bytes),
        Started::Pending(ticket) => {
            Ok(pair.near.seen.fetched.pop().filter(|f| f.0 == ticket).unwrap().1)
        }
    }
}

pub(crate) fn fetch(
    pair: &mut Pair,
    key: &RemoteKey,
    address: u64,
    atomic: Atomic,
) -> Result<u64, Status> {
    let mut previous = 0;
    match pair.run(|interface, endpoint| {
        interface.atomic_fetch(endpoint, atomic, key, address, &mut previous)
    })? {
        Started::Done => Ok(previous),
        Started::Pending(_) => {
            Ok(u64::from_le_bytes(pair.near.seen.fetched.pop().unwrap().1.try_into().unwrap()))
        }
    }
}

/// Whether the transport has atomics. If not, it must say so.
fn has_atomics(pair: &mut Pair, key: &RemoteKey) -> bool {
    let has = !pair.near.interface.capabilities().atomics64.is_empty();
    assert!(has || fetch(pair, key, key.start(), ADD_ONE) == Err(Status::Unsupported));
    has
}

fn thirds(mut whole: IoVec) -> [IoVec; 4] {
    [whole.len / 3, 0, whole.len / 3, usize::MAX].map(|len| whole.split_to(len))
}

pub(super) fn puts_and_gets_agree_with_a_model(settings: &str) {
    const SIZE: usize = 300_001;
    let len = prop_oneof![0..40usize, 0..60_000usize, 0..250_000usize];
    let offset = prop_oneof![Just(0), 0..SIZE, Just(SIZE)];
    proptest!(gtest::cases(Side::open(settings, false).effort(12)), |(steps in vec((any::<bool>(), any::<bool>(), offset, len), 1..30))| {
        let mut pair = Pair::new(settings);
        let ((memory, key), mut model) = (expose(&mut pair, SIZE, Access::all()), vec![0; SIZE]);
        let max_copy = pair.near.interface.capabilities().get.copy.max;
        for (n, (is_put, zcopy, offset, len)) in steps.into_iter().enumerate() {
            let offset = offset.min(SIZE - len);
            let (address, zcopy) = (key.start() + offset as u64, zcopy || len > max_copy);
            let mut bytes = payload(n as u64, len);
            let whole = IoVec::from(&mut bytes[..]);
            // SAFETY: `bytes` outlives the region, and is replaced only if that is empty.
            let (_region, local) = unsafe { pair.near.pin(IoVec { len: if zcopy { len } else { 0 }, ..whole }) };
            let (parts, keys) = (thirds(whole), [local; 4]);
            let parts = Segments::registered(&parts, &keys);
            match (is_put, zcopy) {
                // SAFETY: it runs to its end while `bytes` is left alone.
                (true, true) => pair.run(|i, e| unsafe { i.put_zcopy(e, parts, &key, address) }).map(drop),
                // SAFETY: as above.
                (false, true) => pair.run(|i, e| unsafe { i.get_zcopy(e, parts, &key, address) }).map(drop),
                (true, false) => pair.start(|i, e| i.put(e, &bytes, &key, address)).map(drop),
                (false, false) => get(&mut pair, &key, address, len).map(|got| bytes = got),
            }
            .unwrap();
            if is_put {
                model[offset..offset + len].copy_from_slice(&bytes);
            } else {
                assert_same(&bytes, &model[offset..offset + len]);
            }
        }
        pair.flush().unwrap();
        assert_same(&contents(&memory), &model);
    });
}

pub(super) fn atomics_agree_with_a_model(settings: &str) {
    let operand = || prop_oneof![0..3u64, any::<u64>(), Just(u64::MAX)];
    let steps =
        vec((0..6usize, any::<bool>(), any::<bool>(), 0..4usize, operand(), operand()), 1..80);
    proptest!(gtest::cases(Side::open(settings, false).effort(16)), |(steps in steps)| {
        let mut pair = Pair::new(settings);
        let ((memory, key), mut model) = (expose(&mut pair, 16, Access::ATOMIC), [0u8; 16]);
        if !has_atomics(&mut pair, &key) {
            return Ok(());
        }
        for (op, wide, fetching, slot, operand, expected) in steps {
            let (width, mask) = if wide { (Width::U64, u64::MAX) } else { (Width::U32, u32::MAX.into()) };
            let (len, offset) = (width as usize, slot * width as usize % 16);
            let mut word = [0; 8];
            word[..len].copy_from_slice(&model[offset..offset + len]);
            let old = u64::from_le_bytes(word);
            let (op, new) = [
                (AtomicOp::Add, old.wrapping_add(operand)),
                (AtomicOp::And, old & operand),
                (AtomicOp::Or, old | operand),
                (AtomicOp::Xor, old ^ operand),
                (AtomicOp::Swap, operand),
                (AtomicOp::CompareSwap { expected }, if old == expected & mask { operand } else { old }),
            ][op];
            let (atomic, address) = (Atomic { op, width, operand }, key.start() + offset as u64);
            let offered = pair.near.interface.capabilities();
            if !(if wide { offered.atomics64 } else { offered.atomics32 }).contains(op.into()) {
                prop_assert_eq!(fetch(&mut pair, &key, address, atomic), Err(Status::Unsupported));
                continue;
            }
            model[offset..offset + len].copy_from_slice(&new.to_le_bytes()[..len]);
            if fetching {
                prop_assert_eq!(fetch(&mut pair, &key, address, atomic), Ok(old));
            } else {
                prop_assert!(pair.start(|i, e| i.atomic_post(e, atomic, &key, address)).is_ok());
            }
        }
        pair.flush().unwrap();
        prop_assert_eq!(contents(&memory), model);
        prop_assert_eq!(fetch(&mut pair, &key, key.start() + 4, ADD_ONE), Err(Status::InvalidAddress));
    });
}

pub(super) fn atomics_from_two_threads_lose_nothing(settings: &str) {
    let mut pair = Pair::new(settings);
    let (memory, key) = expose(&mut pair, 8, Access::ATOMIC);
    if !has_atomics(&mut pair, &key) {
        return;
    }
    let (word, count) = (memory.atomic_u64(0).unwrap(), pair.near.effort(100_000));
    let add_all = |pair: &mut Pair| {
        (0..count).for_each(|_| {
            _ = pair.start(|i, e| i.atomic_post(e, ADD_ONE, &key, key.start())).unwrap()
        });
        pair.flush().unwrap();
    };
    // An adapter's atomics hold only against its own.
    let rival = pair.near.interface.capabilities().adapter_atomics.then(|| pair.another(settings));
    std::thread::scope(|scope| {
        scope.spawn(|| match rival {
            Some(mut rival) => add_all(&mut rival),
            None => (0..count).for_each(|_| _ = word.fetch_add(1, Ordering::Relaxed)),
        });
        add_all(&mut pair);
    });
    assert_eq!(word.load(Ordering::Relaxed), 2 * u64::from(count));
}

pub(super) fn registered_memory_is_reachable(settings: &str) {
    let (mut pair, mut bytes) = (Pair::new(settings), payload(1, 5000));
    // SAFETY: `bytes` is left alone until the region has been dropped.
    let region =
        unsafe { pair.far().domain.register((&mut bytes[3..4003]).into(), Access::all().into()) };
    if !pair.far().domain.query().registers {
        return assert_eq!(region.unwrap_err().status(), Status::Unsupported);
    }
    let key = pair.near.domain.unpack_key(&region.as_ref().unwrap().pack_key()).unwrap();
    assert_same(&get(&mut pair, &key, key.start(), 4000).unwrap(), &payload(1, 4003)[3..]);
    put(&mut pair, &key, key.start() + 3996, b"last").unwrap();
    drop(region);
    assert_same(&bytes, &[&payload(1, 3999)[..], b"last", &payload(1, 5000)[4003..]].concat());
}

pub(super) fn a_fence_orders_a_flag_after_its_data(settings: &str) {
    const LEN: usize = 4096;
    let mut pair = Pair::new(settings);
    let ((memory, key), mut far) = (expose(&mut pair, LEN + 8, Access::all()), pair.take_far());
    for round in 1..=pair.near.effort(100) as u8 {
        std::thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                until("the flag", || {
                    far.as_mut().map(Side::progress);
                    memory.atomic_u64(LEN).unwrap().load(Ordering::Acquire).to_ne_bytes()[0]
                        == round
                });
                assert_same(&contents(&memory)[..LEN], &payload(round.into(), LEN));
            });
            let _ = pair
                .start(|i, e| i.put(e, &payload(round.into(), LEN), &key, key.start()))
                .unwrap();
            pair.near.interface.fence(pair.endpoint).unwrap();
            let _ = pair.start(|i, e| i.put(e, &[round], &key, key.start() + LEN as u64)).unwrap();
            pair.until("the watcher", |_| watcher.is_finished());
        });
    }
}

pub(super) fn a_key_gives_only_its_range_and_rights(settings: &str) {
    let mut pair = Pair::new(settings);
    let (memory, key) = expose(&mut pair, 100, Access::all());
    for (address, len) in [
        (key.start() - 1, 1),
        (key.start() + 100, 1),
        (key.start() + 1, 100),
        (u64::MAX, 2),
        (0, 1),
    ] {
        assert_eq!(put(&mut pair, &key, address, &vec![1; len]), Err(Status::OutOfRange));
        assert_eq!(get(&mut pair, &key, address, len), Err(Status::OutOfRange));
    }
    let (readable, read_key) = expose(&mut pair, 100, Access::READ);
    assert_eq!(put(&mut pair, &read_key, read_key.start(), &[1]), Err(Status::Rejected));
    if has_atomics(&mut pair, &key) {
        assert_eq!(fetch(&mut pair, &read_key, read_key.start(), ADD_ONE), Err(Status::Rejected));
        assert_eq!(fetch(&mut pair, &key, key.start() + 96, ADD_ONE), Err(Status::OutOfRange));
    }
    let (_writable, write_key) = expose(&mut pair, 100, Access::WRITE);
    assert_eq!(get(&mut pair, &write_key, write_key.start(), 1), Err(Status::Rejected));
    assert_eq!((contents(&memory), contents(&readable)), (vec![0; 100], vec![0; 100]));

    let (_empty, empty_key) = expose(&mut pair, 0, Access::all());
    assert_eq!(get(&mut pair, &empty_key, empty_key.start(), 0), Ok(Vec::new()));
}

/// Every key ends with its secret (16 bytes), start (8), length (8) and rights (1). Forging sets
/// one byte, counted from the end, and mends the checksums.
pub(super) fn a_forged_key_gives_nothing(settings: &str) {
    for (from_end, byte, access, offset) in
        [(1, 7, Access::READ, 0), (8, 0x7f, Access::all(), 4096), (20, 0x5a, Access::all(), 0)]
    {
        let mut pair = Pair::new(settings);
        let memory = pair.far().domain.allocate(100, access).unwrap();
        let packed = memory.region().pack_key();
        let mut body = packed[OVERHEAD..].to_vec();
        let place = body.len() - from_end;
        body[place] = if body[place] == byte { !byte } else { byte };
        let mut forged = Vec::new();
        Format { name: "key", magic: packed[..3].try_into().unwrap(), version: packed[3] }
            .seal(&mut forged, |out| out.extend(&body));

        let outcome = pair.near.domain.unpack_key(&forged).map_err(|error| error.status());
        let outcome = outcome.and_then(|key| put(&mut pair, &key, key.start() + offset, &[1]));
        assert!(
            matches!(outcome, Err(Status::InvalidAddress | Status::Rejected | Status::OutOfRange)),
            "{outcome:?}"
        );
        assert_eq!(contents(&memory), [0; 100]);
    }
    let (mut pair, victim) = (Pair::new(settings), [0u8; 8]);
    let invented = RemoteKey::new(victim.as_ptr() as u64, 8, Access::all(), 1);
    assert_eq!(put(&mut pair, &invented, invented.start(), &[1]), Err(Status::InvalidAddress));
    assert_eq!(std::hint::black_box(victim), [0; 8]);
}

pub(super) fn a_freed_region_is_unreachable(settings: &str) {
    for is_put in [false, true] {
        let mut pair = Pair::new(settings);
        let (memory, key) = expose(&mut pair, 100, Access::all());
        put(&mut pair, &key, key.start(), &[1]).unwrap();
        drop(memory);
        // It is likely to get the same address, descriptor and table entry.
        let (successor, _) = expose(&mut pair, 100, Access::all());
        let outcome = if is_put {
            put(&mut pair, &key, key.start(), &[1])
        } else {
            get(&mut pair, &key, key.start(), 1).map(drop)
        };
        assert_eq!(outcome, Err(Status::InvalidAddress));
        assert_eq!(contents(&successor), [0; 100]);
    }
}

pub(super) fn a_damaged_key_is_refused(settings: &str) {
    let side = Side::open(settings, false);
    let memory = side.domain.allocate(100, Access::all()).unwrap();
    let good = memory.region().pack_key();
    for at in 0..good.len() {
        let mut flipped = good.clone();
        flipped[at] ^= 1 << (at % 8);
        for bad in [&good[..at], &flipped, &side.interface.address()] {
            let error = side.domain.unpack_key(bad).unwrap_err().to_string();
            assert!(error.starts_with("malformed") && error.contains("key"), "{error}");
        }
    }
    assert_eq!(
        side.domain.allocate(1 << 60, Access::all()).unwrap_err().status(),
        Status::NoMemory
    );
}
