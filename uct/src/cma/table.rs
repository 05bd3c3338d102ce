//! The regions that a process has opened to cross-memory attach, where its peers can read them.
//!
//! The table is an id followed by entries. An entry is a packed key's body, or zeros, and the
//! low bits of a key's secret are its entry's number.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::readlink;
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use ucs::codec::Field;
use ucs::sys::ChildHook;
use ucs::{OsContext, Result, error};

use super::KEY;
use crate::memory::{Extent, Span, private_pages};
use crate::{Access, Allocation, IoVec, Region, Registration};

const FILE_NAME: &str = "ucr-cma-table";
/// The most regions that a domain has registered at once. Pages of the table that are never
/// used take no memory.
const MAX_REGIONS: usize = 1 << 20;

/// A copy of one entry.
pub(super) struct Entry([u8; Extent::SIZE]);

impl Default for Entry {
    fn default() -> Self {
        Self([0; Extent::SIZE])
    }
}

impl Entry {
    fn offset(number: usize) -> u64 {
        (u128::SIZE + number * size_of::<Self>()) as u64
    }

    /// Where the table at `table` keeps the entry for `extent`.
    pub(super) fn address(table: u64, extent: &Extent) -> u64 {
        table.wrapping_add(Self::offset(extent.secret as usize % MAX_REGIONS))
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }

    pub(super) fn confirms(&self, extent: &Extent) -> bool {
        Extent::from_exact(&self.0) == Some(*extent)
    }
}

/// Which entries are in use, as bits. A send can take one, so there is no lock.
struct Numbers {
    taken: Box<[AtomicU64]>,
    /// Makes each secret differ from the earlier ones of its entry. Relaxed: it only counts.
    serial: AtomicU64,
}

thread_local! {
    /// Where this thread's search starts: it has found no room before that word, nor freed any.
    static LIKELY_FREE: Cell<usize> = const { Cell::new(0) };
}

impl Numbers {
    const WORDS: usize = MAX_REGIONS / 64;

    fn new() -> Self {
        // SAFETY: zero is a value of the type. Pages that are never written take no memory.
        let taken = unsafe { Box::new_zeroed_slice(Self::WORDS).assume_init() };
        Self { taken, serial: AtomicU64::new(0) }
    }

    fn take(&self) -> Option<usize> {
        let first = LIKELY_FREE.get();
        (first..Self::WORDS).chain(0..first).find_map(|word| {
            let set_lowest_clear = |bits: u64| bits.checked_add(1).map(|next| bits | next);
            // Acquire pairs with `free`, after which the entry's last owner no longer writes it.
            let bits = self.taken[word]
                .fetch_update(Ordering::Acquire, Ordering::Relaxed, set_lowest_clear)
                .ok()?;
            LIKELY_FREE.set(word);
            Some(word * 64 + bits.trailing_ones() as usize)
        })
    }

    fn free(&self, number: usize) {
        // Release pairs with `take`.
        self.taken[number / 64].fetch_and(!(1 << (number % 64)), Ordering::Release);
        LIKELY_FREE.set(LIKELY_FREE.get().min(number / 64));
    }
}

pub(super) struct Table {
    id: u128,
    memory: IoVec,
    /// Empties a child's copy, which could come to have our process id and pass for us.
    _hook: ChildHook,
    _pages: MmapRaw,
    numbers: Numbers,
}

struct Listed {
    table: Arc<Table>,
    extent: Extent,
    _pages: Option<RetiringPages>,
}

/// Pages whose addresses are never used again, since a peer's write may still be on its way.
struct RetiringPages(ManuallyDrop<MmapRaw>);

impl Drop for RetiringPages {
    fn drop(&mut self) {
        let flags = MapFlags::FIXED | MapFlags::PRIVATE | MapFlags::NORESERVE;
        let (start, len) = (self.0.as_mut_ptr().cast(), self.0.len());
        // SAFETY: this replaces a mapping that we own and no longer use. If it fails, they leak.
        let _ = unsafe { mmap_anonymous(start, len, ProtFlags::empty(), flags) };
    }
}

impl Table {
    pub(super) fn new() -> Result<Arc<Self>> {
        let action = "making the table of cma regions";
        let file = crate::memory::create_file(FILE_NAME, Self::mapped_len())?;
        // SAFETY: nothing else holds the file, which serves only to give the mapping a name.
        let pages = MmapRaw::from(
            unsafe { MmapOptions::new().map_copy(file.as_raw_fd()) }.mapping(action)?,
        );
        let memory = IoVec { base: pages.as_mut_ptr(), len: pages.len() };
        let id = ucs::sys::random();
        let (start, len) = (memory.base.expose_provenance(), memory.len);
        // SAFETY: the pages outlast the hook, and go back to being the zeros of their file.
        let _hook = ChildHook::new(move || unsafe {
            _ = madvise(std::ptr::with_exposed_provenance_mut(start), len, Advice::LinuxDontNeed);
        });
        let table = Self { id, memory, _hook, _pages: pages, numbers: Numbers::new() };
        table.span().write(0, &id.to_le_bytes())?;
        Ok(Arc::new(table))
    }

    fn mapped_len() -> usize {
        (Entry::offset(MAX_REGIONS) as usize).next_multiple_of(rustix::param::page_size())
    }

    /// Whether process `pid` has a table at `address`, and not just bytes that look like one.
    pub(super) fn exists_in(pid: u32, address: u64) -> Result<bool, Errno> {
        let end = address.saturating_add(Self::mapped_len() as u64);
        match readlink(format!("/proc/{pid}/map_files/{address:x}-{end:x}"), Vec::new()) {
            Err(Errno::NOENT) => Ok(false),
            name => Ok(name?.to_bytes().starts_with(format!("/memfd:{FILE_NAME}").as_bytes())),
        }
    }

    pub(super) fn id(&self) -> u128 {
        self.id
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.base.expose_provenance() as u64
    }

    fn span(&self) -> Span<'_> {
        // SAFETY: the table owns the pages, and makes no reference to them.
        unsafe { Span::new(self.memory) }
    }

    pub(super) fn allocate(self: &Arc<Self>, len: usize, access: Access) -> Result<Allocation> {
        let (pages, memory) = private_pages(len)?;
        let region = self.list(memory, access, Some(RetiringPages(ManuallyDrop::new(pages))))?;
        // SAFETY: the registration owns the pages, which nothing else refers to.
        Ok(unsafe { Allocation::new(region) })
    }

    /// # Safety
    /// As for [`MemoryDomain::register`](crate::MemoryDomain::register).
    pub(super) unsafe fn register(
        self: &Arc<Self>,
        memory: IoVec,
        access: Access,
    ) -> Result<Region> {
        self.list(memory, access, None)
    }

    fn list(
        self: &Arc<Self>,
        memory: IoVec,
        access: Access,
        pages: Option<RetiringPages>,
    ) -> Result<Region> {
        let full = || error!(ExceedsLimit, "a cma domain holds at most {MAX_REGIONS} regions");
        let number = self.numbers.take().ok_or_else(full)?;
        let serial = self.numbers.serial.fetch_add(1, Ordering::Relaxed) + 1;
        let unique = self.id.wrapping_add(serial.into());
        let extent =
            Extent::new(unique.wrapping_mul(MAX_REGIONS as u128) | number as u128, memory, access);
        let mut entry = Entry::default();
        extent.put(&mut entry.bytes());
        self.span().write(Entry::offset(number), entry.bytes())?;
        Ok(Region::new(memory, Box::new(Listed { table: self.clone(), extent, _pages: pages })))
    }
}

impl Registration for Listed {
    fn pack_key(&self, out: &mut Vec<u8>) {
        KEY.seal(out, |out| self.extent.append_to(out));
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let number = self.extent.secret as usize % MAX_REGIONS;
        // Cannot fail: the entry was written at this offset.
        let _ = self.table.span().write(Entry::offset(number), Entry::default().bytes());
        // Pairs with a getter's second reading of the entry: if it saw bytes that the owner
        // wrote after this, it also sees the entry gone.
        fence(Ordering::SeqCst);
        self.table.numbers.free(number);
    }
}
