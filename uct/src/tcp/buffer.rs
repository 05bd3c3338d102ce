//! Byte queues that hold memory only while they hold bytes, so an idle connection costs none.

/// Holds the longest copied message, with as much again to read or gather ahead.
const SIZE: usize = 132 << 10;
/// The most buffers kept for reuse.
const MAX_SPARE: usize = 16;

#[derive(Default)]
pub(super) struct BufferPool(Vec<Vec<u8>>);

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
            self.bytes = pool.0.pop().unwrap_or_else(|| vec![0; SIZE]);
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
            let Self { bytes, .. } = std::mem::take(self);
            if pool.0.len() < MAX_SPARE {
                pool.0.push(bytes);
            }
        }
    }
}
