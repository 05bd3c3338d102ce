//! Byte queues that hold memory only while they hold bytes, so an idle connection costs none.

use std::time::{Duration, Instant};

use rustix::mm::{Advice, madvise};
use ucs::time::Every;

/// Holds the longest copied message, with as much again to read or gather ahead.
const SIZE: usize = 132 << 10;
/// So many buffers are kept however long they are unused. The others go after one idle period.
const ALWAYS_KEPT: usize = 4;
const IDLE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct BufferPool {
    spares: Vec<Vec<u8>>,
    /// How many of the first have not been taken since the last trim.
    unused: usize,
    trim: Every,
}

impl BufferPool {
    fn take(&mut self) -> Vec<u8> {
        let spare = self.spares.pop();
        self.unused = self.unused.min(self.spares.len());
        spare.unwrap_or_else(|| vec![0; SIZE])
    }

    /// Gives the buffers of a past burst back to the system.
    pub(super) fn trim(&mut self, now: Instant) {
        if self.spares.len() > ALWAYS_KEPT && self.trim.is_due(now, IDLE_PERIOD) {
            let count = self.unused.min(self.spares.len() - ALWAYS_KEPT);
            self.spares.drain(..count).for_each(discard);
            self.unused = self.spares.len();
        }
    }
}

/// The allocator would keep the pages, as long as anything above them in its heap is in use.
fn discard(mut bytes: Vec<u8>) {
    let page = rustix::param::page_size();
    let before = bytes.as_ptr().addr().wrapping_neg() % page;
    let Some(pages) = bytes.get_mut(before..) else { return };
    // SAFETY: these whole pages lie in our own bytes, and may be zeroed. On failure they stay.
    #[allow(unsafe_code)]
    let _ = unsafe {
        madvise(pages.as_mut_ptr().cast(), pages.len() / page * page, Advice::LinuxDontNeed)
    };
}

#[derive(Default)]
pub(super) struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub(super) fn filled(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    /// Takes `len` bytes off the front. They stay in place until the buffer is next written.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> &[u8] {
        assert!(len <= self.len(), "took more than the buffer holds");
        self.start += len;
        &self.bytes[self.start - len..self.start]
    }

    /// The last `len` bytes that were taken.
    #[inline]
    pub(super) fn taken(&self, len: usize) -> &[u8] {
        &self.bytes[self.start - len..self.start]
    }

    /// The free space at the back: at least `len` bytes.
    #[inline]
    pub(super) fn room(&mut self, len: usize, pool: &mut BufferPool) -> &mut [u8] {
        if self.bytes.len() - self.end < len {
            self.make_room(len, pool);
        }
        &mut self.bytes[self.end..]
    }

    fn make_room(&mut self, len: usize, pool: &mut BufferPool) {
        if self.bytes.is_empty() {
            self.bytes = pool.take();
        }
        self.bytes.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.len());
        if self.bytes.len() < self.end + len {
            self.bytes.resize((self.end + len).next_multiple_of(SIZE), 0);
        }
    }

    /// Adds the first `len` bytes of the room.
    #[inline]
    pub(super) fn commit(&mut self, len: usize) {
        self.end += len;
    }

    /// Gives the memory back if there is nothing in it.
    #[inline]
    pub(super) fn release(&mut self, pool: &mut BufferPool) {
        if self.len() == 0 && !self.bytes.is_empty() {
            pool.spares.push(std::mem::take(self).bytes);
        }
    }
}
