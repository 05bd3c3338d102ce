//! Regions that this process's own code accesses on a peer's behalf, found by an unguessable key.
#![allow(unsafe_code)]

use std::sync::{Arc, PoisonError, RwLock};

use memmap2::MmapRaw;
use rustc_hash::FxHashMap;
use ucs::codec::Field;
use ucs::envelope::Format;
use ucs::{Result, Status};

use super::{Access, Allocation, Extent, IoVec, Region, Registration, Span, private_pages};

pub(crate) struct Window {
    pub(crate) extent: Extent,
    /// `None` once revoked. Each access holds the read lock, so revoking waits for it to end.
    memory: RwLock<Option<IoVec>>,
}

impl Window {
    /// Runs `access`, unless the region is revoked or does not give `right`.
    #[inline]
    pub(crate) fn with<T>(
        &self,
        right: Access,
        access: impl FnOnce(Span<'_>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        if !Access::from_bits_truncate(self.extent.access).contains(right) {
            return Err(Status::Rejected);
        }
        let memory = self.memory.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the registration keeps the memory valid until it has taken the write lock.
        access(unsafe { Span::new(memory.ok_or(Status::InvalidAddress)?) })
    }
}

pub(crate) struct WindowTable {
    key_format: Format,
    windows: RwLock<FxHashMap<u128, Arc<Window>>>,
}

struct OpenWindow {
    table: Arc<WindowTable>,
    window: Arc<Window>,
    _pages: Option<MmapRaw>,
}

impl WindowTable {
    pub(crate) fn new(key_format: Format) -> Arc<Self> {
        Arc::new(Self { key_format, windows: RwLock::default() })
    }

    pub(crate) fn find(&self, secret: u128) -> Option<Arc<Window>> {
        self.windows.read().unwrap_or_else(PoisonError::into_inner).get(&secret).cloned()
    }

    pub(crate) fn allocate(self: &Arc<Self>, len: usize, access: Access) -> Result<Allocation> {
        let (pages, memory) = private_pages(len)?;
        // SAFETY: the registration owns the pages, which nothing else refers to.
        Ok(unsafe { Allocation::new(self.open(memory, access, Some(pages))) })
    }

    /// # Safety
    /// As for [`MemoryDomain::register`](crate::MemoryDomain::register).
    pub(crate) unsafe fn register(self: &Arc<Self>, memory: IoVec, access: Access) -> Region {
        self.open(memory, access, None)
    }

    fn open(self: &Arc<Self>, memory: IoVec, access: Access, pages: Option<MmapRaw>) -> Region {
        let extent = Extent::new(ucs::sys::random(), memory, access);
        let window = Arc::new(Window { extent, memory: RwLock::new(Some(memory)) });
        let mut windows = self.windows.write().unwrap_or_else(PoisonError::into_inner);
        windows.insert(extent.secret, window.clone());
        Region::new(memory, Box::new(OpenWindow { table: self.clone(), window, _pages: pages }))
    }
}

impl Registration for OpenWindow {
    fn pack_key(&self, out: &mut Vec<u8>) {
        self.table.key_format.seal(out, |out| self.window.extent.append_to(out));
    }
}

impl Drop for OpenWindow {
    fn drop(&mut self) {
        *self.window.memory.write().unwrap_or_else(PoisonError::into_inner) = None;
        let mut windows = self.table.windows.write().unwrap_or_else(PoisonError::into_inner);
        windows.remove(&self.window.extent.secret);
    }
}
