//! Slots of one size that never move, for objects that are linked by pointer.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

const CACHE_LINE: usize = 64;
const SLOTS_PER_CHUNK: usize = 128;

type Next = Option<NonNull<u8>>;

/// Uninitialised, cache-line aligned slots whose size is chosen at run time.
///
/// A free slot's first word links it to the next. What is left in the rest survives its reuse.
/// The slot returned last is handed out first, while it is still in the cache.
#[derive(Debug)]
pub struct Pool {
    free: Cell<Next>,
    chunks: RefCell<Vec<NonNull<u8>>>,
    chunk_layout: Layout,
}

impl Pool {
    /// A pool of slots of at least `size` bytes.
    ///
    /// # Panics
    /// If a chunk of such slots would not fit the address space.
    pub fn new(size: usize) -> Self {
        let chunk_layout = (size.max(1).checked_next_multiple_of(CACHE_LINE))
            .and_then(|stride| stride.checked_mul(SLOTS_PER_CHUNK))
            .and_then(|bytes| Layout::from_size_align(bytes, CACHE_LINE).ok())
            .expect("the slot size is absurd");
        Self { free: Cell::new(None), chunks: RefCell::default(), chunk_layout }
    }

    /// A slot, valid until it is put back.
    #[inline(always)]
    pub fn take(&self) -> NonNull<u8> {
        let slot = self.free.get().unwrap_or_else(|| self.grow());
        // SAFETY: `put_back` wrote the link of every free slot.
        self.free.set(unsafe { slot.cast::<Next>().read() });
        slot
    }

    /// Makes `slot` available again.
    ///
    /// # Safety
    /// `slot` came from [`take`](Self::take) on this pool, and is no longer used.
    #[inline(always)]
    pub unsafe fn put_back(&self, slot: NonNull<u8>) {
        // SAFETY: the slot is ours again, aligned, and larger than a pointer.
        unsafe { slot.cast::<Next>().write(self.free.replace(Some(slot))) };
    }

    #[cold]
    fn grow(&self) -> NonNull<u8> {
        // SAFETY: the layout's size is not zero.
        let chunk = NonNull::new(unsafe { alloc::alloc(self.chunk_layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(self.chunk_layout));
        self.chunks.borrow_mut().push(chunk);
        let stride = self.chunk_layout.size() / SLOTS_PER_CHUNK;
        for index in (0..SLOTS_PER_CHUNK).rev() {
            // SAFETY: each is an unused slot inside the chunk.
            unsafe { self.put_back(chunk.add(index * stride)) };
        }
        chunk
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: as in `take`.
        let next = |slot: &NonNull<u8>| unsafe { slot.cast::<Next>().read() };
        let (free, chunks) = (std::iter::successors(self.free.get(), next), self.chunks.get_mut());
        // A slot still in use may hold a buffer that was promised to stay put, so it leaks.
        if free.count() == chunks.len() * SLOTS_PER_CHUNK {
            for chunk in chunks {
                // SAFETY: `grow` allocated the chunk with this layout, and no slot is in use.
                unsafe { alloc::dealloc(chunk.as_ptr(), self.chunk_layout) };
            }
        }
    }
}
