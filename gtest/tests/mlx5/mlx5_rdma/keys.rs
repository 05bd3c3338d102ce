//! What each kind of key reaches, and what it does not.

use std::ops::Range;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use ucs::Status;
use uct::{Access, Atomic, AtomicOp, RegisterParams, Width};

use super::control;
use super::rig::{Arena, Rig, names, open_domain, settings};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Direct,
    Revocable,
    Symmetric,
    Imported,
}

#[derive(Clone, Debug)]
struct Case {
    chunk: u64,
    offset: u64,
    len: u64,
    is_long: bool,
    access: Access,
    kind: Kind,
    is_relaxed: bool,
    has_atomic_keys: bool,
    /// How the model differs from its defaults.
    adapter: Vec<&'static str>,
}

/// A distance from a multiple of `chunk` that favours the places where a window can go wrong.
fn within(chunk: u64) -> impl Strategy<Value = u64> {
    prop_oneof![2 => Just(0), 1 => 0..40u64, 2 => chunk - 40..chunk, 1 => 0..chunk]
}

fn cases() -> impl Strategy<Value = Case> {
    const ADAPTERS: &[&str] = &[
        "ksm=n",
        "indirect_atomics=n",
        "atomics=n",
        "atomic_size=0",
        "symmetric=n",
        "export=n",
        "log_max_entries=2",
        "link=roce",
    ];
    let geometry = (12..=16u32).prop_map(|log| 1u64 << log).prop_flat_map(|chunk| {
        let ends = (within(chunk), prop_oneof![1 => 0..2u64, 4 => 2..6u64], within(chunk));
        ends.prop_map(move |(start, chunks, end)| {
            (chunk, start, (chunks * chunk + end).abs_diff(start).max(1))
        })
    });
    let access = prop_oneof![Just(Access::all()), (0..8u8).prop_map(Access::from_bits_truncate)];
    let kind = select(&[Kind::Direct, Kind::Revocable, Kind::Symmetric, Kind::Imported][..]);
    let most = if control::is_on_model() { 2 } else { 0 };
    let mostly = || prop::bool::weighted(0.8);
    (geometry, mostly(), access, kind, any::<bool>(), mostly(), subsequence(ADAPTERS, 0..=most))
        .prop_map(|(geometry, is_long, access, kind, is_relaxed, has_atomic_keys, adapter)| {
            let (chunk, offset, len) = geometry;
            Case { chunk, offset, len, is_long, access, kind, is_relaxed, has_atomic_keys, adapter }
        })
}

impl Case {
    fn has(&self, setting: &str) -> bool {
        self.adapter.contains(&setting)
    }

    fn settings(&self) -> String {
        settings(&format!(
            "IB_REG_MT_CHUNK={} IB_REG_MT_THRESH={} IB_PCI_RELAXED_ORDERING={} \
             IB_INDIRECT_ATOMIC={}",
            self.chunk,
            self.len + u64::from(!self.is_long),
            u8::from(self.is_relaxed),
            u8::from(self.has_atomic_keys),
        ))
    }

    fn lacks_indirect_atomics(&self) -> bool {
        self.has("indirect_atomics=n") && !self.has("atomics=n")
    }

    /// The pieces that it must be registered in, on a domain that has symmetric keys or not.
    fn chunks(&self, has_symmetric_keys: bool) -> u64 {
        let is_whole = !self.is_long
            || self.has("ksm=n")
            || self.kind == Kind::Symmetric && has_symmetric_keys
            || self.access.contains(Access::ATOMIC) && self.lacks_indirect_atomics();
        let count = |chunk: u64| (self.offset + self.len).div_ceil(chunk) - self.offset / chunk;
        let limit = if self.has("log_max_entries=2") { 4 } else { u64::MAX };
        let fitting = (0..).map(|log| count(self.chunk << log)).find(|&count| count < limit);
        if is_whole { 1 } else { fitting.unwrap() }
    }

    /// The rights that its key must give, but for atomics on an adapter that has none.
    fn rights(&self) -> Access {
        let is_indirect = self.kind == Kind::Revocable && !self.has("ksm=n");
        match self.kind == Kind::Imported || is_indirect && self.lacks_indirect_atomics() {
            true => self.access - Access::ATOMIC,
            false => self.access,
        }
    }
}

fn check(case: &Case) {
    if control::is_on_model() {
        control::begin(&case.adapter.join(","));
    }
    let (mut rig, mut arena) = (Rig::new(&case.settings()), Arena::new(case.offset, case.len));
    let owner = match case.kind {
        Kind::Imported => open_domain(&case.settings()).unwrap(),
        _ => rig.domain.clone(),
    };
    let mut params = RegisterParams::from(case.access);
    params.symmetric = case.kind == Kind::Symmetric;
    let region = arena.register(&*owner, params).unwrap();
    assert_eq!(region.chunks() as u64, case.chunks(owner.query().symmetric_keys));

    let mut imported = None;
    let packed = match case.kind {
        Kind::Direct | Kind::Symmetric => region.pack_key(),
        Kind::Revocable => region.pack_revocable_key().unwrap(),
        Kind::Imported if !owner.query().exports => {
            assert!(case.has("ksm=n") || case.has("export=n") || !control::is_on_model());
            return assert_eq!(region.export().unwrap_err().status(), Status::Unsupported);
        }
        Kind::Imported => {
            imported.insert(rig.domain.import(&region.export().unwrap()).unwrap()).pack_key()
        }
    };
    let (key, boundless) = (rig.unpack(&packed), rig.unpack_boundless(&packed));
    let unused = if rig.has_atomics() { Access::empty() } else { Access::ATOMIC };
    assert_eq!(key.access() - unused, case.rights() - unused);
    // Atomics would work without their key, so its absence has to be looked for.
    let can_have_it = owner.query().revocable_keys && case.has_atomic_keys && rig.has_atomics();
    if can_have_it && key.access().contains(Access::ATOMIC) && !case.lacks_indirect_atomics() {
        assert_ne!(names(&*owner, &packed)[1], u32::MAX, "there is no atomic key");
    }
    rig.assert_reaches(&key, &mut arena, case.chunk);

    let Range { start, end } = arena.range;
    for right in Access::all() {
        if key.access().contains(right) {
            rig.assert_refuses(&boundless, right, start - 1);
            rig.assert_refuses(&boundless, right, end);
        } else {
            rig.assert_refuses(&boundless, right, start + 7.min(case.len - 1));
        }
    }
    // An import outlives its export, and must then reach nothing.
    drop(region);
    for right in key.access() {
        rig.assert_refuses(&boundless, right, start + 7.min(case.len - 1));
    }
    arena.assert_as_expected();
}

/// What `atomic` makes of `word`, which has its width.
fn apply(atomic: Atomic, word: &mut [u8]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..word.len()].copy_from_slice(word);
    let (old, operand) = (u64::from_le_bytes(bytes), atomic.operand);
    let new = match atomic.op {
        AtomicOp::Add => old.wrapping_add(operand),
        AtomicOp::And => old & operand,
        AtomicOp::Or => old | operand,
        AtomicOp::Xor => old ^ operand,
        AtomicOp::CompareSwap { expected } if expected != old => old,
        AtomicOp::Swap | AtomicOp::CompareSwap { .. } => operand,
    };
    word.copy_from_slice(&new.to_le_bytes()[..word.len()]);
    old
}

/// Runs 1000 random operations, through two keys, on the `last` bytes of five chunks.
fn mix(last: u64) {
    const CHUNK: u64 = 16 << 10;
    let mut rig = Rig::new(&settings("IB_PCI_RELAXED_ORDERING=y"));
    let mut arena = Arena::new(1000, 5 * CHUNK - 1000);
    let region = arena.register(&*rig.domain, Access::all()).unwrap();
    assert_eq!(region.chunks(), 5);
    let keys =
        [region.pack_key(), region.pack_revocable_key().unwrap()].map(|key| rig.unpack(&key));
    let (end, first) = (arena.range.end, arena.range.start.max(arena.range.end - last));
    let offered = rig.pair.near.interface.capabilities().clone();

    let step = (0..4, 0..2usize, first..end, 1..5000u64, 0..6usize, any::<(u64, bool)>());
    let steps = prop::collection::vec(step, 1000).new_tree(&mut TestRunner::new(gtest::cases(1)));
    for (action, key, at, len, op, (operand, is_wide)) in steps.unwrap().current() {
        let (key, range) = (&keys[key], at..end.min(at + len));
        if action == 0 {
            let written = rig.put(key, range.clone()).unwrap();
            arena.expected(range).copy_from_slice(&written);
        } else if action == 1 {
            assert_eq!(rig.get(key, range.clone()).unwrap(), arena.expected(range));
        } else {
            let (width, ops) = match is_wide || offered.atomics32.is_empty() {
                true => (Width::U64, offered.atomics64),
                false => (Width::U32, offered.atomics32),
            };
            let at = at / width as u64 * width as u64;
            let word = arena.expected(at..at + width as u64);
            let now = apply(Atomic { op: AtomicOp::Add, width, operand: 0 }, word);
            let swap = AtomicOp::CompareSwap { expected: now ^ (operand & 1) };
            let all =
                [swap, AtomicOp::Add, AtomicOp::And, AtomicOp::Or, AtomicOp::Xor, AtomicOp::Swap];
            let op = all.into_iter().filter(|&op| ops.contains(op.into())).cycle().nth(op).unwrap();
            let atomic = Atomic { op, width, operand };
            assert_eq!(rig.fetch(key, at, atomic), Ok(apply(atomic, word)), "{atomic:?}");
        }
    }
    arena.assert_as_expected();
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn each_key_reaches_its_edges_and_nothing_else() {
    proptest!(gtest::cases(100), |(case in cases())| check(&case));
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn a_random_mix_over_chunks_agrees_with_a_model() {
    mix(1 << 20);
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn a_random_mix_on_the_last_eight_bytes_agrees_with_a_model() {
    mix(8);
}
