//! The reading side of a ring.

use std::sync::atomic::Ordering;

use super::{
    HEADER, ID_SHIFT, LEN_MASK, LINE, Lap, PLAIN_BYTES, PUBLISH, RingMemory, STAMP_SHIFT, WORD,
    WRAP, fields, stride,
};
use crate::shm::prefetch;
use crate::shm::signal::Word;

/// What the consumer found.
#[derive(Debug)]
pub enum Fetched<'a> {
    /// Nothing yet.
    Empty,
    /// A record.
    Record {
        /// The id it was pushed with.
        id: u8,
        /// Its payload.
        data: &'a [u8],
        /// Whether to [`publish`](Consumer::publish) once the payload has been used.
        publish: bool,
    },
    /// The end of a lap. [`publish`](Consumer::publish), and fetch again.
    Wrapped,
    /// A record that runs past the end of the ring.
    Corrupt,
}

/// What became of an [`offer`](Consumer::offer).
#[derive(Debug, PartialEq, Eq)]
pub enum Offered {
    /// There was no record.
    Empty,
    /// The record was taken.
    Taken {
        /// Whether to [`publish`](Consumer::publish) now.
        publish: bool,
    },
    /// There is something for [`fetch`](Consumer::fetch).
    Left,
}

/// A plain record.
#[derive(Clone, Copy, Debug)]
pub struct Plain<'a> {
    /// Its first word.
    pub word: u64,
    /// The rest of its line, which is cheaper to copy than a part of it.
    pub room: &'a [u8; PLAIN_BYTES],
    /// How much of that it has filled.
    pub len: usize,
}

impl<'a> Plain<'a> {
    /// The bytes after its word.
    #[inline(always)]
    pub fn bytes(self) -> &'a [u8] {
        &self.room[..self.len]
    }
}

/// The reading side.
pub struct Consumer<M> {
    memory: M,
    /// Always that of a line inside the ring.
    offset: usize,
    lap: Lap,
    /// How far past the next header [`watch`](Self::watch) fetches.
    also_watched: usize,
}

impl<M: RingMemory> Consumer<M> {
    /// Starts where the producer does.
    pub fn new(memory: M) -> Self {
        Self { memory, offset: 0, lap: Lap::FIRST, also_watched: 0 }
    }

    /// The ring's memory.
    #[inline]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Rises with every record.
    pub fn position(&self) -> u64 {
        self.lap.start + self.offset as u64
    }

    #[inline(always)]
    fn peek(&self) -> Option<u64> {
        // SAFETY: it is a line of the ring. Pairs with the producer's stores of headers.
        let header = unsafe { self.memory.header(self.offset) }.load(Ordering::Acquire);
        ((header ^ self.lap.stamp) >> STAMP_SHIFT == 0).then_some(header)
    }

    /// Whether [`fetch`](Self::fetch) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Whether there is something, for a caller that spins on this. After a record of two lines, the
    /// next one's second comes with its first, which gains tag_lat up to a fifth at 64 bytes.
    #[inline(always)]
    pub fn watch(&self) -> bool {
        // SAFETY: it is a line of the ring.
        let header = unsafe { self.memory.header(self.offset) };
        prefetch::for_read(std::ptr::from_ref(header).addr() + self.also_watched);
        !self.is_empty()
    }

    /// Takes the next record.
    #[inline(always)]
    pub fn fetch(&mut self) -> Fetched<'_> {
        let Some(header) = self.peek() else { return Fetched::Empty };
        if header & WRAP != 0 {
            self.lap.advance(self.memory.capacity());
            self.offset = 0;
            return Fetched::Wrapped;
        }
        let (offset, len) = (self.offset, (header & LEN_MASK) as usize);
        if offset + stride(header) >= self.memory.capacity() {
            return Fetched::Corrupt;
        }
        self.offset += stride(header);
        // SAFETY: the range was just checked, and stays ours until we publish a later position,
        // which needs this borrow to have ended.
        let data = unsafe { self.memory.payload(offset + HEADER, len) };
        Fetched::Record { id: (header >> ID_SHIFT) as u8, data, publish: header & PUBLISH != 0 }
    }

    /// Offers the next record to `take`, and passes it only if that returns true.
    #[inline(always)]
    pub fn offer(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> Offered {
        let offset = self.offset;
        let Some(header) = self.peek() else { return Offered::Empty };
        let len = (header & LEN_MASK) as usize;
        if header & WRAP != 0 || offset + stride(header) >= self.memory.capacity() {
            return Offered::Left;
        }
        // SAFETY: the range was just checked, and is ours until we publish a later position.
        let data = unsafe { self.memory.payload(offset + HEADER, len) };
        prefetch::payload(data);
        if !take((header >> ID_SHIFT) as u8, data) {
            return Offered::Left;
        }
        self.offset = offset + stride(header);
        self.also_watched = if (LINE..2 * LINE).contains(&(HEADER + len - 1)) { LINE } else { 0 };
        Offered::Taken { publish: header & PUBLISH != 0 }
    }

    /// The id of the next record, if there is one.
    #[inline(always)]
    pub fn next_id(&self) -> u8 {
        // SAFETY: it is a line of the ring. Relaxed: taking the record does the acquiring.
        (unsafe { self.memory.header(self.offset) }.load(Ordering::Relaxed) >> ID_SHIFT) as u8
    }

    /// Offers `take` up to `most` plain records with this `id`, until it returns false. Returns how
    /// many it took.
    ///
    /// The place of each header does not depend on the one before, so their cache misses overlap.
    #[inline(always)]
    pub fn offer_plain(
        &mut self,
        id: u8,
        most: usize,
        mut take: impl FnMut(Plain<'_>) -> bool,
    ) -> usize {
        let (first, least) = (self.offset, self.lap.stamp | fields(id, WORD));
        let end = (first + most * LINE).min(self.memory.capacity() - LINE);
        let mut offset = first;
        while offset < end && self.plain_at(offset, least).is_some_and(&mut take) {
            offset += LINE;
        }
        self.offset = offset;
        (offset - first) / LINE
    }

    /// Like [`offer_plain`](Self::offer_plain) for one record. Returns what `take` does.
    #[inline(always)]
    pub fn take_plain<T>(
        &mut self,
        id: u8,
        take: impl FnOnce(Plain<'_>) -> Option<T>,
    ) -> Option<T> {
        let offset = self.offset;
        if offset + LINE >= self.memory.capacity() {
            return None;
        }
        let taken = take(self.plain_at(offset, self.lap.stamp | fields(id, WORD))?)?;
        self.offset = offset + LINE;
        Some(taken)
    }

    /// The record at `offset`, which is a line of the ring, if its header is `least` but for up to
    /// [`PLAIN_BYTES`] more of length.
    #[inline(always)]
    fn plain_at(&self, offset: usize, least: u64) -> Option<Plain<'_>> {
        // SAFETY: both callers check that. Pairs with the producer's stores of headers.
        let header = unsafe { self.memory.header(offset) }.load(Ordering::Acquire);
        let len = header.wrapping_sub(least);
        if len > PLAIN_BYTES as u64 {
            return None;
        }
        // SAFETY: the whole line is ours until we publish a later position.
        let (&word, room) =
            unsafe { self.memory.payload(offset + HEADER, LINE - HEADER) }.split_first_chunk()?;
        Some(Plain { word: u64::from_le_bytes(word), room: room.first_chunk()?, len: len as usize })
    }

    /// Hands everything fetched so far back to the producer.
    #[inline]
    pub fn publish(&mut self) {
        // Pairs with the loads in `Producer::make_room` and `is_consumer_on_this_lap`.
        self.memory.tail().store(self.position(), Ordering::Release);
    }
}
