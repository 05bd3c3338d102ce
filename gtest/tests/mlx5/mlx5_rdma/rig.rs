//! Memory with a record of what it should hold, and a connection through which to reach it.

use std::ops::Range;
use std::sync::Arc;

use gtest::interfaces::Pair;
use gtest::{assert_same, payload};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use ucs::envelope::Format;
use ucs::{Result, Status};
use uct::{
    Access, Atomic, AtomicOp, IoVec, MemoryDomain, Region, RegisterParams, RemoteKey, Started,
    Width,
};

/// Settings with which every range of two pages is chunked, and `more`.
pub(super) fn settings(more: &str) -> String {
    gtest::rdma_settings(&format!(
        "IB_REG_MT_THRESH=0 IB_REG_MT_CHUNK=16k IB_REG_MT_THREADS=2 IB_PCI_RELAXED_ORDERING=n \
         RC_RX_QUEUE_LEN=16 RC_WIREUP_QUEUE_LEN=16 {more}"
    ))
}

pub(super) fn open_domain(settings: &str) -> Result<Arc<dyn MemoryDomain>> {
    let config = gtest::config(settings).uct;
    Ok(uct::discover(&config, &uct::components(&config))?.resources[0].domain.clone())
}

/// Untouched pages, which are unmapped with this.
pub(super) struct Mapping(IoVec);

impl Mapping {
    pub(super) fn new(len: usize) -> Self {
        let (rights, kind) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::NORESERVE);
        // SAFETY: the kernel chooses the place.
        let base =
            unsafe { mmap_anonymous(std::ptr::null_mut(), len, rights, MapFlags::PRIVATE | kind) };
        Self(IoVec { base: base.unwrap().cast(), len })
    }

    /// Its first address that is a multiple of `alignment`.
    pub(super) fn aligned(&self, alignment: usize) -> u64 {
        self.0.base.expose_provenance().next_multiple_of(alignment) as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and no reference to them exists.
        unsafe { munmap(self.0.base.cast(), self.0.len) }.unwrap();
    }
}

pub(super) fn memory_at(range: &Range<u64>) -> IoVec {
    let base = std::ptr::with_exposed_provenance_mut(range.start as usize);
    IoVec { base, len: (range.end - range.start) as usize }
}

/// A copy of bytes that a [`Mapping`] holds, and that no operation is changing.
pub(super) fn bytes_at(range: Range<u64>) -> Vec<u8> {
    let IoVec { base, len } = memory_at(&range);
    // SAFETY: as documented.
    unsafe { std::slice::from_raw_parts(base, len) }.to_vec()
}

/// A range of memory between two guards, and what all three should hold.
pub(super) struct Arena {
    pub(super) range: Range<u64>,
    expected: Vec<u8>,
    _mapping: Mapping,
}

impl Arena {
    /// A multiple of every chunk size in these tests.
    const ALIGNMENT: u64 = 1 << 20;
    const GUARD: u64 = 4096;

    /// `len` bytes that start `offset` after a multiple of every chunk size.
    pub(super) fn new(offset: u64, len: u64) -> Self {
        let mapping = Mapping::new((3 * Self::ALIGNMENT + offset + len) as usize);
        let start = mapping.aligned(Self::ALIGNMENT as usize) + Self::ALIGNMENT + offset;
        let expected = payload(len, (len + 2 * Self::GUARD) as usize);
        let guarded = memory_at(&(start - Self::GUARD..start + len + Self::GUARD));
        // SAFETY: it lies inside the new mapping.
        unsafe { guarded.base.copy_from(expected.as_ptr(), guarded.len) };
        Self { range: start..start + len, expected, _mapping: mapping }
    }

    /// The region must be dropped before the arena.
    pub(super) fn register(
        &self,
        domain: &dyn MemoryDomain,
        params: impl Into<RegisterParams>,
    ) -> Result<Region> {
        // SAFETY: the arena is only ever copied from, between operations.
        unsafe { domain.register(memory_at(&self.range), params.into()) }
    }

    pub(super) fn expected(&mut self, range: Range<u64>) -> &mut [u8] {
        let first = self.range.start - Self::GUARD;
        &mut self.expected[(range.start - first) as usize..(range.end - first) as usize]
    }

    #[track_caller]
    pub(super) fn assert_as_expected(&self) {
        let guarded = self.range.start - Self::GUARD..self.range.end + Self::GUARD;
        assert_same(&bytes_at(guarded), &self.expected);
    }
}

/// The first byte, both sides of each multiple of `chunk`, and the last eight bytes.
pub(super) fn edges(range: &Range<u64>, chunk: u64) -> Vec<Range<u64>> {
    let Range { start, end } = *range;
    let seams = ((start + 1).next_multiple_of(chunk)..end).step_by(chunk as usize);
    let around = |seam| [seam - 1..seam, seam..seam + 1, start.max(seam - 9)..end.min(seam + 9)];
    let ends = [start..start + 1, start.max(end - 8)..end];
    ends.into_iter().chain(seams.flat_map(around)).collect()
}

/// The aligned 64-bit words inside `range` that are nearest to its [`edges`].
pub(super) fn edge_words(range: &Range<u64>, chunk: u64) -> Vec<u64> {
    let (first, end) = (range.start.next_multiple_of(8), range.end / 8 * 8);
    let nearest = |edge: Range<u64>| ((edge.end - 1) / 8 * 8).clamp(first, end - 8);
    if first < end { edges(range, chunk).into_iter().map(nearest).collect() } else { Vec::new() }
}

/// The adapter's name for the key in `packed`, and for its atomic key.
pub(super) fn names(domain: &dyn MemoryDomain, packed: &[u8]) -> [u32; 2] {
    let token = domain.unpack_key(packed).unwrap().token();
    [(token >> 96) as u32, (token >> 64) as u32]
}

/// The near side reaches into memory that the far side has registered.
pub(super) struct Rig {
    pub(super) pair: Pair,
    pub(super) domain: Arc<dyn MemoryDomain>,
    steps: u64,
}

impl Rig {
    pub(super) fn new(settings: &str) -> Self {
        let mut pair = Pair::new(settings);
        Self { domain: pair.far().domain.clone(), pair, steps: 0 }
    }

    pub(super) fn unpack(&self, packed: &[u8]) -> RemoteKey {
        self.pair.near.domain.unpack_key(packed).unwrap()
    }

    /// The same key, claiming every address and right, so that only the adapter can refuse it.
    pub(super) fn unpack_boundless(&self, packed: &[u8]) -> RemoteKey {
        let format = Format { name: "key", magic: *b"UKi", version: 1 };
        let (names, mut forged) = (&format.open(packed).unwrap()[..16], Vec::new());
        let extent = [&[0; 8][..], &[0xff; 8], &[Access::all().bits()]].concat();
        format.seal(&mut forged, |out| out.extend([names, &extent].concat()));
        self.unpack(&forged)
    }

    pub(super) fn has_atomics(&self) -> bool {
        !self.pair.near.interface.capabilities().atomics64.is_empty()
    }

    pub(super) fn reconnect(&mut self) {
        let far = self.pair.far();
        let (address, before) = (far.interface.address(), far.seen.accepted.len());
        self.pair.endpoint = self.pair.near.interface.connect(&address).unwrap();
        self.pair.until("the connection", |pair| pair.far().seen.accepted.len() > before);
    }

    /// Writes fresh bytes to `range`, and returns them. The second put takes the strict key.
    pub(super) fn put(&mut self, key: &RemoteKey, range: Range<u64>) -> Result<Vec<u8>, Status> {
        self.steps += 1;
        let data = payload(self.steps, (range.end - range.start) as usize);
        let (front, back) = data.split_at(data.len().div_ceil(2));
        let _ = self.pair.run(|i, e| i.put(e, front, key, range.start))?;
        let _ = self.pair.run(|i, e| {
            i.fence(e).and_then(|()| i.put(e, back, key, range.start + front.len() as u64))
        })?;
        self.pair.flush().map(|()| data)
    }

    fn fetched(&mut self, started: Started) -> Vec<u8> {
        let (ticket, data) = self.pair.near.seen.fetched.pop().unwrap();
        assert_eq!(started, Started::Pending(ticket));
        data
    }

    pub(super) fn get(&mut self, key: &RemoteKey, range: Range<u64>) -> Result<Vec<u8>, Status> {
        let room = &mut vec![0; (range.end - range.start) as usize];
        let started = self.pair.run(|i, e| i.get(e, room, key, range.start))?;
        Ok(self.fetched(started))
    }

    pub(super) fn fetch(
        &mut self,
        key: &RemoteKey,
        at: u64,
        atomic: Atomic,
    ) -> Result<u64, Status> {
        let started = self.pair.run(|i, e| i.atomic_fetch(e, atomic, key, at, &mut 0))?;
        Ok(u64::from_le_bytes(self.fetched(started).try_into().unwrap()))
    }

    pub(super) fn add(&mut self, key: &RemoteKey, at: u64, operand: u64) -> Result<u64, Status> {
        self.fetch(key, at, Atomic { op: AtomicOp::Add, width: Width::U64, operand })
    }

    /// Uses each right of `key` at each edge of the arena.
    #[track_caller]
    pub(super) fn assert_reaches(&mut self, key: &RemoteKey, arena: &mut Arena, chunk: u64) {
        for edge in edges(&arena.range, chunk) {
            if key.access().contains(Access::WRITE) {
                let written = self.put(key, edge.clone()).expect("a put inside the range");
                arena.expected(edge.clone()).copy_from_slice(&written);
            }
            if key.access().contains(Access::READ) {
                let read = self.get(key, edge.clone()).expect("a get inside the range");
                assert_eq!(read, arena.expected(edge));
            }
        }
        if key.access().contains(Access::ATOMIC) && self.has_atomics() {
            for at in edge_words(&arena.range, chunk) {
                let found = self.add(key, at, at).expect("an atomic inside the range");
                let word = arena.expected(at..at + 8);
                assert_eq!(found.to_ne_bytes(), word);
                word.copy_from_slice(&found.wrapping_add(at).to_ne_bytes());
            }
        }
        arena.assert_as_expected();
    }

    /// Checks that the adapter refuses `right` at `at`: on one byte, or on one word.
    #[track_caller]
    pub(super) fn assert_refuses(&mut self, boundless: &RemoteKey, right: Access, at: u64) {
        let outcome = match right {
            Access::WRITE => self.put(boundless, at..at + 1).map(drop),
            Access::READ => self.get(boundless, at..at + 1).map(drop),
            _ if self.has_atomics() => self.add(boundless, at / 8 * 8, 1).map(drop),
            _ => return,
        };
        assert_eq!(outcome, Err(Status::InvalidAddress), "{right:?} at {at:#x}");
        self.reconnect();
    }
}
