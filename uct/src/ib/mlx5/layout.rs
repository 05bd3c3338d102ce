//! The geometry of a registration: how it is cut into pieces, and the window and entries of a
//! key over them. These are pure functions, and the only code that knows of chunks.
#![allow(unreachable_pub)]

use std::ops::Range;

use super::command::Entry;

/// The longest stretch of a key's window that one entry can cover.
const MAX_STRIDE: u64 = 1 << 31;

/// The shortest chunk. It exceeds every offset that a window is moved by.
const MIN_CHUNK: u64 = 4096;

/// How a range of addresses is registered: in one piece, or in chunks that end at multiples of
/// their size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    start: u64,
    end: u64,
    chunk: Option<u64>,
}

/// The window of a KSM key and its entries. The adapter takes the address `start + r` to
/// `entries[r / stride].address + r % stride`.
///
/// The window overhangs the memory. The pieces' own bounds are what refuses an access there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The window's first address.
    pub start: u64,
    /// Its length.
    pub len: u64,
    /// The bytes that each entry covers, a power of two.
    pub stride: u64,
    /// Where each stretch leads.
    pub entries: Vec<Entry>,
}

impl Shape {
    /// `range` in one piece. It is not empty, and ends below 2^63.
    pub fn whole(range: Range<u64>) -> Self {
        Self { start: range.start, end: range.end, chunk: None }
    }

    /// `range` in chunks of the power of two `chunk`, or of the least size above it that lets
    /// every key do with `max_entries`. It is one piece if there is no such size, or no seam.
    pub fn chunked(range: Range<u64>, chunk: u64, max_entries: usize) -> Self {
        let whole = Self::whole(range);
        (chunk.clamp(MIN_CHUNK, MAX_STRIDE).ilog2()..=MAX_STRIDE.ilog2())
            .map(|log| Self { chunk: Some(1 << log), ..whole })
            // One entry is kept spare.
            .find(|shape| shape.count() < max_entries)
            .filter(|shape| shape.count() > 1)
            .unwrap_or(whole)
    }

    /// The addresses.
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// The size of a full chunk, unless it is one piece.
    pub fn chunk(&self) -> Option<u64> {
        self.chunk
    }

    /// The number of pieces.
    pub fn count(&self) -> usize {
        self.chunk.map_or(1, |chunk| (self.end.div_ceil(chunk) - self.start / chunk) as usize)
    }

    /// The addresses of one piece. No piece reaches outside the range.
    pub fn piece(&self, index: usize) -> Range<u64> {
        let Some(chunk) = self.chunk else { return self.range() };
        let base = (self.start / chunk + index as u64) * chunk;
        base.max(self.start)..(base + chunk).min(self.end)
    }

    /// A key through which the byte at `address` is reached as `address + offset`. `offset` is
    /// below 4096, and `alignment` is the size of the adapter's largest atomic. There is none if
    /// it would need more than `max_entries`.
    pub fn layout(&self, offset: u64, alignment: u64, max_entries: usize) -> Option<Layout> {
        let stride = self.chunk.unwrap_or(MAX_STRIDE);
        let base = self.start / stride * stride;
        // The firmware counts entries as if they began at multiples of the stride, so a window
        // that is moved can need one more than it uses. Shortening the window instead would cut
        // off the last bytes. Rounding and margins are UCX's, which adapters are known to take.
        let (len, count) = match self.chunk {
            Some(_) => (self.end - base, self.count() + usize::from(offset != 0)),
            None => {
                let len = (self.end - base).next_multiple_of(alignment);
                (len, (len + MIN_CHUNK).div_ceil(stride) as usize)
            }
        };
        let last = self.count() - 1;
        let entry =
            |index: usize| Entry { piece: index.min(last), address: base + index as u64 * stride };
        let entries = (count <= max_entries).then(|| (0..count).map(entry).collect())?;
        Some(Layout { start: base + offset, len, stride, entries })
    }
}

impl Layout {
    /// A key through which the eight bytes at `address` are reached as address 0.
    pub fn at_zero(address: u64) -> Self {
        Self { start: 0, len: 8, stride: MAX_STRIDE, entries: vec![Entry { piece: 0, address }] }
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#x}..{:#x} in ", self.start, self.end)?;
        match self.chunk() {
            Some(chunk) => write!(f, "{} chunks of {chunk} bytes", self.count()),
            None => f.write_str("one piece"),
        }
    }
}
