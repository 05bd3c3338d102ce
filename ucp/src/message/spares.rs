//! Buffers of delivered messages, kept for later ones to reuse.

/// The most memory that is kept.
const MAX_BYTES: usize = 4 << 20;
/// The smallest buffer, which also bounds how many are kept.
const MIN_BUFFER: usize = 64;
const CLASSES: usize = class_of(MAX_BYTES) + 1;

/// They are kept by size, so that a short message never holds on to a long buffer.
pub(crate) struct Spares {
    classes: [Vec<Vec<u8>>; CLASSES],
    bytes: usize,
}

impl Default for Spares {
    fn default() -> Self {
        Self { classes: [const { Vec::new() }; CLASSES], bytes: 0 }
    }
}

/// Four to each doubling, since the budget counts a message's length and not its buffer's.
#[inline]
const fn class_of(len: usize) -> usize {
    let units = len.saturating_sub(1) / MIN_BUFFER;
    if units < 8 {
        return units;
    }
    let shift = units.ilog2() as usize - 2;
    4 * shift + (units >> shift)
}

impl Spares {
    /// An empty buffer with room for `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        let mut buffer = self.classes.get_mut(class_of(len)).and_then(Vec::pop).unwrap_or_default();
        self.bytes -= buffer.capacity();
        buffer.reserve_exact(len.max(MIN_BUFFER));
        buffer
    }

    #[inline]
    pub(crate) fn copy_of(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut buffer = self.take(bytes.len());
        buffer.extend_from_slice(bytes);
        buffer
    }

    #[inline]
    pub(crate) fn give(&mut self, mut buffer: Vec<u8>) {
        let size = buffer.capacity();
        if size >= MIN_BUFFER && self.bytes + size <= MAX_BYTES {
            buffer.clear();
            self.bytes += size;
            self.classes[class_of(size)].push(buffer);
        }
    }
}
