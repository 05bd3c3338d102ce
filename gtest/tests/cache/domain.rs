//! A domain that models pinning: a region keeps the bytes that it was registered on. The tests
//! change a buffer's bytes only together with its pages, so old bytes mean old pages.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use gtest::until;
use ucs::config::Settings;
use ucs::{Result, error};
use uct::internals::cache::Monitor;
use uct::{
    Access, Allocation, CacheConfig, Cached, Device, DomainAttributes, Interface, InterfaceParams,
    IoVec, MemoryDomain, Region, RegisterParams, Registration, RegistrationCache, RemoteKey,
};

#[derive(Default)]
pub(crate) struct Books {
    /// The regions that exist.
    pub(crate) live: Vec<(Range<usize>, RegisterParams)>,
    /// The most bytes that they may have together.
    pub(crate) limit: Option<usize>,
    /// Addresses that cannot be registered for writing.
    pub(crate) read_only: Range<usize>,
    /// Runs in the next registration, once that has pinned its pages.
    pub(crate) meanwhile: Option<Box<dyn FnOnce() + Send>>,
}

struct Pinning(Arc<Mutex<Books>>);

struct Pinned {
    bytes: Vec<u8>,
    record: (Range<usize>, RegisterParams),
    books: Arc<Mutex<Books>>,
}

impl Registration for Pinned {
    fn pack_key(&self, out: &mut Vec<u8>) {
        out.extend(&self.bytes);
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let live = &mut self.books.lock().unwrap().live;
        live.swap_remove(live.iter().position(|record| *record == self.record).unwrap());
    }
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
#[allow(unsafe_code)]
unsafe impl MemoryDomain for Pinning {
    fn query(&self) -> DomainAttributes {
        DomainAttributes::default()
    }

    fn devices(&self) -> Vec<Device> {
        Vec::new()
    }

    fn open_interface(&self, _: &Device, _: &InterfaceParams) -> Result<Interface> {
        Err(ucs::Status::Unsupported.into())
    }

    fn allocate(&self, _: usize, _: Access) -> Result<Allocation> {
        Err(ucs::Status::Unsupported.into())
    }

    fn unpack_key(&self, _: &[u8]) -> Result<RemoteKey> {
        Err(ucs::Status::Unsupported.into())
    }

    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        let (mut bytes, range) = (vec![0; memory.len], range_of(memory));
        let (to, from) = (IoVec::from(&mut bytes[..]), &raw const memory);
        // SAFETY: `IoVec` is laid out as `iovec`. The kernel checks the source, which may be gone.
        let copied = unsafe {
            libc::process_vm_readv(libc::getpid(), (&raw const to).cast(), 1, from.cast(), 1, 0)
        };
        let mut books = self.0.lock().unwrap();
        let writes = params.local_write || params.access.intersects(Access::WRITE | Access::ATOMIC);
        let read_only = range.start < books.read_only.end && books.read_only.start < range.end;
        if copied != memory.len as isize || (writes && read_only && !range.is_empty()) {
            return Err(error!(InvalidAddress, "bad address"));
        }
        let pinned: usize = books.live.iter().map(|(range, _)| range.len()).sum();
        if books.limit.is_some_and(|limit| pinned + memory.len > limit) {
            return Err(error!(ExceedsLimit, "see `ulimit -l`"));
        }
        books.live.push((range.clone(), params));
        let meanwhile = books.meanwhile.take();
        drop(books);
        meanwhile.into_iter().for_each(|run| run());
        let pinned = Pinned { bytes, record: (range, params), books: self.0.clone() };
        Ok(Region::new(memory, Box::new(pinned)))
    }
}

pub(crate) fn range_of(memory: IoVec) -> Range<usize> {
    memory.base.addr()..memory.base.addr() + memory.len
}

pub(crate) fn part(memory: IoVec, part: Range<usize>) -> IoVec {
    IoVec { base: memory.base.wrapping_add(part.start), len: part.len() }
}

pub(crate) fn page() -> usize {
    rustix::param::page_size()
}

/// What a device would read at `memory` through this region.
pub(crate) fn bytes_through(cached: &Cached, memory: IoVec) -> Vec<u8> {
    let offset = memory.base.addr() - cached.region().memory().base.addr();
    cached.region().pack_key()[offset..][..memory.len].to_vec()
}

/// A cache, and the books of its domain.
pub(crate) struct Rig {
    pub(crate) cache: RegistrationCache,
    pub(crate) books: Arc<Mutex<Books>>,
}

impl Rig {
    /// With the kernel's monitor. Other tests disturb that, so a hit is never certain.
    pub(crate) fn new(settings: &str) -> Self {
        Self::build(settings, RegistrationCache::new)
    }

    pub(crate) fn with_monitor(settings: &str, monitor: &'static dyn Monitor) -> Self {
        Self::build(settings, |domain, config| {
            RegistrationCache::with_monitor(domain, config, monitor)
        })
    }

    fn build(
        settings: &str,
        make: impl FnOnce(Arc<dyn MemoryDomain>, &CacheConfig) -> RegistrationCache,
    ) -> Self {
        let settings = ["MAX_SIZE=inf"].into_iter().chain(settings.split_whitespace());
        let vars = settings.map(|setting| setting.split_once('=').unwrap());
        let config =
            CacheConfig::from_vars(vars.map(|(name, v)| (format!("UCX_RCACHE_{name}"), v)));
        let books = Arc::<Mutex<Books>>::default();
        Self { cache: make(Arc::new(Pinning(books.clone())), &config.unwrap()), books }
    }

    pub(crate) fn try_get(
        &self,
        memory: IoVec,
        params: impl Into<RegisterParams>,
    ) -> Result<Cached> {
        // SAFETY: the domain touches memory only through the kernel, and only as it registers.
        unsafe { self.cache.get(memory, params.into()) }
    }

    pub(crate) fn get(&self, memory: IoVec) -> Cached {
        self.try_get(memory, Access::READ).unwrap()
    }

    pub(crate) fn read(&self, memory: IoVec) -> Vec<u8> {
        bytes_through(&self.get(memory), memory)
    }

    pub(crate) fn hits(&self, memory: IoVec) -> bool {
        let before = self.cache.counters().hits;
        self.get(memory);
        self.cache.counters().hits > before
    }

    pub(crate) fn warm(&self, memory: IoVec) {
        assert!(self.cache.is_active(), "{:?}", ucs::unmap::UnmapMonitor::of_process().err());
        until("a hit", || self.hits(memory));
    }

    pub(crate) fn live(&self) -> usize {
        self.books.lock().unwrap().live.len()
    }
}
