//! A single-producer, single-consumer ring of variable-length records.
//!
//! A record starts on a cache line with an eight-byte header, which the producer writes last.
//! The consumer polls that word and never writes to a record, so a small message moves one line
//! once, with no locked instruction.
//!
//! - A header carries the stamp of its lap, so a header of an earlier lap is not taken for new.
//! - Old payload could look like a header. The producer remembers which lines held payload, and
//!   clears such a line before the consumer can reach it.
//! - The producer may wrap early. It uses only a *window* at the start of the ring, which it
//!   resizes by itself, so that a quiet pair of processes touches one page.
//! - The producer may leave a *gap* after a record. A processor that reads several lines fetches
//!   the following ones too, and the producer would have to take each back.
//! - The consumer publishes its position only at records that ask for it: each quarter window,
//!   and each wrap. An empty ring therefore always has its whole window free.
//!
//! The code is generic over its memory so that a model checker can run it.
#![allow(unsafe_code, unreachable_pub)]

mod consumer;
mod producer;

pub use consumer::{Consumer, Fetched, Offered, Plain};
pub use producer::{Pen, Producer, gap_after};

use super::signal::Word;

/// Records are aligned to this.
pub const LINE: usize = 64;
const HEADER: usize = size_of::<u64>();
/// A *plain* record is one line with no flag: its header, a word, and at most so many bytes.
pub const PLAIN_BYTES: usize = LINE - HEADER - WORD;
const WORD: usize = size_of::<u64>();

// A header holds the payload's length, then these fields.
const LEN_MASK: u64 = (1 << ID_SHIFT) - 1;
const ID_SHIFT: u32 = 32;
const WRAP: u64 = 1 << 40;
const PUBLISH: u64 = 1 << 41;
/// The unused lines after the record.
const GAP_SHIFT: u32 = 42;
const GAP_MASK: u64 = 63;
const STAMP_SHIFT: u32 = 48;
/// Zeroed memory has stamp 0, which no lap uses.
const FIRST_STAMP: u64 = 1 << STAMP_SHIFT;

/// The memory of one ring, zeroed before its first use.
pub trait RingMemory {
    /// Its atomic words.
    type Word: Word;

    /// Its bytes: a multiple of [`LINE`].
    fn capacity(&self) -> usize;

    /// The consumer's published position: `capacity` for each lap, plus its offset.
    fn tail(&self) -> &Self::Word;

    /// The first word of the line at `offset`.
    ///
    /// # Safety
    /// `offset` is a multiple of [`LINE`] below the capacity.
    unsafe fn header(&self, offset: usize) -> &Self::Word;

    /// Payload to read.
    ///
    /// # Safety
    /// The range is inside the ring, and the producer has handed it over.
    unsafe fn payload(&self, offset: usize, len: usize) -> &[u8];

    /// Payload to write.
    ///
    /// # Safety
    /// The range is inside the ring, and the consumer has handed it back.
    unsafe fn payload_mut(&mut self, offset: usize, len: usize) -> &mut [u8];
}

#[inline(always)]
const fn record_size(len: usize) -> usize {
    (HEADER + len + LINE - 1) & !(LINE - 1)
}

/// How far it is from a header to the next.
#[inline(always)]
const fn stride(header: u64) -> usize {
    record_size((header & LEN_MASK) as usize) + (header >> GAP_SHIFT & GAP_MASK) as usize * LINE
}

/// The window that a payload of `len` bytes needs: its record, and a line for the next header.
#[inline(always)]
pub const fn footprint(len: usize) -> usize {
    record_size(len) + LINE
}

/// Which time round the ring one side is.
struct Lap {
    start: u64,
    /// In its place in a header.
    stamp: u64,
}

impl Lap {
    const FIRST: Self = Self { start: 0, stamp: FIRST_STAMP };

    fn advance(&mut self, capacity: usize) {
        self.start += capacity as u64;
        self.stamp = self.stamp.checked_add(FIRST_STAMP).unwrap_or(FIRST_STAMP);
    }
}

#[inline(always)]
const fn fields(id: u8, len: usize) -> u64 {
    (id as u64) << ID_SHIFT | len as u64
}
