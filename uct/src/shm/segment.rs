//! The layouts of the shared files that hold rings and doorbells.
//!
//! Files are sparse, so only pages in use take memory, and sealed against resizing, so no peer
//! can cause SIGBUS.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use rustix::fs::{self, SealFlags};
use rustix::param::page_size;
use ucs::sys::Descriptor;
use ucs::{OsContext, Result, error};

use super::ring::{LINE, RingMemory};
use super::signal::Doorbell;
use crate::memory::create_file;

/// The most endpoints of one interface.
pub(super) const MAX_CHANNELS: usize = 1 << 16;

/// Maps all of a file that [`create_file`] made, here or in a peer.
pub(super) fn map(file: BorrowedFd<'_>, writable: bool) -> Result<MmapRaw> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(error!(SharedMemory, "the peer's shared memory is not sealed"));
    }
    let (options, file) = (MmapOptions::new(), file.as_raw_fd());
    if writable { options.map_raw(file) } else { options.map_raw_read_only(file) }
        .mapping("mapping shared memory")
}

/// Keeps its content off its neighbours' cache lines, which processors fetch in pairs.
#[repr(C, align(128))]
struct Apart<T>(T);

#[repr(C)]
struct DoorbellLayout {
    armed: Apart<AtomicU64>,
    rung: Apart<AtomicU64>,
    bits: [AtomicU64; MAX_CHANNELS / 64],
}
const _: () = assert!(size_of::<DoorbellLayout>() == 256 + 8192);

/// An interface's doorbell, mapped by it or by a peer.
pub(super) struct MappedDoorbell {
    pages: MmapRaw,
    may_sleep: bool,
}

impl MappedDoorbell {
    pub(super) fn create(may_sleep: bool) -> Result<(Self, Descriptor)> {
        let file = create_file("ucr-doorbell", size_of::<DoorbellLayout>())?;
        Ok((Self::map(file.as_fd(), may_sleep)?, file))
    }

    pub(super) fn map(file: BorrowedFd<'_>, may_sleep: bool) -> Result<Self> {
        let pages = map(file, true)?;
        if pages.len() != size_of::<DoorbellLayout>() {
            return Err(error!(SharedMemory, "the peer's doorbell has the wrong size"));
        }
        Ok(Self { pages, may_sleep })
    }

    #[inline(always)]
    pub(super) fn get(&self) -> Doorbell<'_, AtomicU64> {
        // SAFETY: the mapping has this size and is page-aligned, and the layout is all atomics.
        let layout = unsafe { &*self.pages.as_ptr().cast::<DoorbellLayout>() };
        let (armed, rung) = (&layout.armed.0, &layout.rung.0);
        Doorbell { may_sleep: self.may_sleep, armed, rung, bits: &layout.bits }
    }
}

/// A ring's flags. They rarely change, so both sides keep the line cached.
#[repr(C)]
pub(super) struct Flags {
    /// The consumer polls this ring without being rung.
    pub(super) polled: AtomicU64,
    /// The producer needs waking when there is room.
    pub(super) waiting: AtomicU64,
    /// The producer has closed the channel.
    pub(super) closed: AtomicU64,
}

/// Precedes a ring's records, in the same page.
#[repr(C)]
struct Control {
    tail: Apart<AtomicU64>,
    flags: Apart<Flags>,
}
pub(super) const CONTROL: usize = size_of::<Control>();
const _: () = assert!(CONTROL == 256);

/// One half of a channel's file: a [`Control`], then records.
#[derive(Clone)]
pub(super) struct MappedRing {
    records: *mut u8,
    capacity: usize,
    pages: Arc<MmapRaw>,
}

// SAFETY: the pointer is into `pages`, which any thread may use.
unsafe impl Send for MappedRing {}

impl MappedRing {
    /// The two rings of a channel's file, each of at least `min_size` bytes. The side that made
    /// the file writes the first.
    pub(super) fn pair(file: BorrowedFd<'_>, min_size: usize) -> Result<[Self; 2]> {
        let pages = Arc::new(map(file, true)?);
        let size = pages.len() / 2;
        if size < min_size.max(CONTROL + LINE) || size % page_size() != 0 {
            return Err(error!(SharedMemory, "the peer's rings have the impossible size {size}"));
        }
        Ok([0, size].map(|start| Self {
            records: pages.as_mut_ptr().wrapping_add(start + CONTROL),
            capacity: size - CONTROL,
            pages: pages.clone(),
        }))
    }

    #[inline(always)]
    fn control(&self) -> &Control {
        // SAFETY: the control words are mapped just before the records, and are all atomics.
        unsafe { &*self.records.sub(CONTROL).cast() }
    }

    #[inline(always)]
    pub(super) fn flags(&self) -> &Flags {
        &self.control().flags.0
    }

    /// Whether the consumer looks at it unasked.
    #[inline(always)]
    pub(super) fn is_polled(&self) -> bool {
        // Relaxed: as in `Doorbell::announce`, which this spares a ring of a wakeful peer.
        self.flags().polled.load(Ordering::Relaxed) != 0
    }

    /// Returns the pages past `window` to the system. They read as zeros afterwards.
    ///
    /// # Safety
    /// They hold no record that is yet to be handed back.
    pub(super) unsafe fn discard_past(&self, window: usize) {
        let records = self.records.addr() - self.pages.as_ptr().addr();
        let (start, end) =
            ((records + window).next_multiple_of(page_size()), records + self.capacity);
        if start < end {
            // SAFETY: the caller says that the range is unused. On failure it only stays resident.
            let _ = unsafe {
                self.pages.unchecked_advise_range(UncheckedAdvice::Remove, start, end - start)
            };
        }
    }
}

impl RingMemory for MappedRing {
    type Word = AtomicU64;

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.capacity
    }

    #[inline(always)]
    fn tail(&self) -> &AtomicU64 {
        &self.control().tail.0
    }

    #[inline(always)]
    unsafe fn header(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the caller keeps `offset` aligned and inside the ring.
        unsafe { AtomicU64::from_ptr(self.records.add(offset).cast()) }
    }

    #[inline(always)]
    unsafe fn payload(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the range is inside the ring, and the peer, whom we trust, leaves it alone.
        unsafe { std::slice::from_raw_parts(self.records.add(offset), len) }
    }

    #[inline(always)]
    unsafe fn payload_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as for `payload`.
        unsafe { std::slice::from_raw_parts_mut(self.records.add(offset), len) }
    }
}
