//! Slots of one size that never move, for objects that are linked by pointer.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

const CACHE_LINE: usize = 64;
const SLOTS_PER_CHUNK: usize = 128;

/// Uninitialised, cache-line aligned slots whose size is chosen at run time.
///
/// The pool never reads or writes a slot, so what is left in one survives its reuse. The slot
/// returned last is handed out first, while it is still in the cache.
#[derive(Debug)]
pub struct Pool {
    chunk_layout: Layout,
    chunks: Vec<NonNull<u8>>,
    free: Vec<NonNull<u8>>,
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
        Self { chunk_layout, chunks: Vec::new(), free: Vec::new() }
    }

    /// A slot, valid until it is put back or the pool is dropped.
    #[inline]
    pub fn take(&mut self) -> NonNull<u8> {
        self.free.pop().unwrap_or_else(|| self.grow())
    }

    /// Makes `slot` available again.
    ///
    /// # Safety
    /// `slot` came from [`take`](Self::take) on this pool, and is no longer used.
    #[inline]
    pub unsafe fn put_back(&mut self, slot: NonNull<u8>) {
        self.free.push(slot);
    }

    /// The number of slots taken and not put back.
    pub fn in_use(&self) -> usize {
        self.chunks.len() * SLOTS_PER_CHUNK - self.free.len()
    }

    #[cold]
    fn grow(&mut self) -> NonNull<u8> {
        // SAFETY: the layout's size is not zero.
        let chunk = NonNull::new(unsafe { alloc::alloc(self.chunk_layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(self.chunk_layout));
        self.chunks.push(chunk);
        self.free.reserve(self.chunks.len() * SLOTS_PER_CHUNK);
        let stride = self.chunk_layout.size() / SLOTS_PER_CHUNK;
        // SAFETY: every offset lies inside the chunk.
        self.free.extend((1..SLOTS_PER_CHUNK).rev().map(|i| unsafe { chunk.add(i * stride) }));
        chunk
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A slot still in use may hold a buffer that was promised to stay put, so it leaks.
        if self.in_use() == 0 {
            for chunk in &self.chunks {
                // SAFETY: `grow` allocated the chunk with this layout, and no slot is in use.
                unsafe { alloc::dealloc(chunk.as_ptr(), self.chunk_layout) };
            }
        }
    }
}
