//! Memory that the library allocates, and finding out whether a buffer lies in it.
//!
//! The look-up is by address, so any part of an allocation, in any wrapper, takes the fast path.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ucs::interval::IntervalMap;
use ucs::{Result, error, log};
use uct::{Access, Allocation, IoVec, MemoryDomain, Resource};

/// The packed key of each mappable allocation.
type Keys = IntervalMap<Arc<[u8]>>;

pub(crate) struct Allocator {
    /// The first domain whose allocations peers can map.
    mappable: Option<Arc<dyn MemoryDomain>>,
    keys: Mutex<Keys>,
    /// Rises with every change to `keys`.
    version: AtomicU64,
}

impl Allocator {
    pub(crate) fn new(resources: &[Resource]) -> Arc<Self> {
        let mappable = resources.iter().map(|r| &r.domain).find(|d| d.query().mappable).cloned();
        Arc::new(Self { mappable, keys: Mutex::default(), version: AtomicU64::new(0) })
    }

    pub(crate) fn allocates_from(&self, domain: &Arc<dyn MemoryDomain>) -> bool {
        self.mappable.as_ref().is_some_and(|mappable| Arc::ptr_eq(mappable, domain))
    }

    fn keys(&self) -> MutexGuard<'_, Keys> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Keys)) {
        let mut keys = self.keys();
        change(&mut keys);
        // Relaxed: whatever passes a buffer to a worker's thread also passes on this change.
        self.version.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Memory> {
        match self.mappable.as_ref().filter(|_| len > 0).map(|d| d.allocate(len, Access::READ)) {
            Some(Ok(allocation)) => {
                let (memory, key) = (allocation.region().memory(), allocation.region().pack_key());
                let range = memory.base.addr()..memory.base.addr() + len;
                // Live allocations cannot overlap.
                self.change(|keys| drop(keys.insert(range, key.into())));
                let backing = Backing::Mappable { allocation, allocator: self.clone() };
                return Ok(Memory(Box::new(Backed { bytes: memory, _backing: backing })));
            }
            Some(Err(error)) => log!(Diag, "using ordinary memory: {error}"),
            None => {}
        }
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(len)
            .map_err(|_| error!(NoMemory, "cannot allocate {len} bytes"))?;
        bytes.resize(len, 0);
        let memory = IoVec { base: bytes.as_mut_ptr(), len };
        Ok(Memory(Box::new(Backed { bytes: memory, _backing: Backing::Heap { _bytes: bytes } })))
    }
}

/// A worker's copy of the allocator's keys, so that sending takes no lock.
#[derive(Default)]
pub(crate) struct KeyCache {
    keys: Keys,
    version: u64,
}

impl KeyCache {
    /// The packed key of the allocation that holds `memory`.
    pub(crate) fn find(&mut self, allocator: &Allocator, memory: IoVec) -> Option<&[u8]> {
        let version = allocator.version.load(Ordering::Relaxed);
        if version != self.version {
            (self.keys, self.version) = (allocator.keys().clone(), version);
        }
        let start = memory.base.addr();
        self.keys.containing(start..start + memory.len).map(|(_, key)| &**key)
    }
}

enum Backing {
    Mappable { allocation: Allocation, allocator: Arc<Allocator> },
    Heap { _bytes: Vec<u8> },
}

/// Bytes from [`Context::allocate`](crate::Context::allocate).
///
/// A peer on this host maps them once, and then receives each large message from them with one
/// copy and no system call. Each takes a file descriptor, so prefer a few large ones, and send
/// [`Slice`](crate::Slice)s of them. Without shared memory or descriptors they are ordinary bytes.
pub struct Memory(Box<Backed>);

/// Behind a pointer, since each request moves its buffer twice.
struct Backed {
    bytes: IoVec,
    _backing: Backing,
}

#[allow(unsafe_code)]
impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: we own the bytes, and no key gives peers the right to write them.
        unsafe { std::slice::from_raw_parts(self.0.bytes.base, self.0.bytes.len) }
    }
}

#[allow(unsafe_code)]
impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. Peers read through mappings of their own, and use what they
        // read only if the send that owns the bytes was still in progress.
        unsafe { std::slice::from_raw_parts_mut(self.0.bytes.base, self.0.bytes.len) }
    }
}

impl AsRef<[u8]> for Memory {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Memory {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        if let Self::Mappable { allocation, allocator } = self {
            allocator.change(|keys| drop(keys.remove(allocation.region().memory().base.addr())));
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len())
    }
}
