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
//! - The consumer publishes its position only at records that ask for it: each quarter window,
//!   and each wrap. An empty ring therefore always has its whole window free.
//!
//! The code is generic over its memory so that a model checker can run it.
#![allow(unsafe_code, unreachable_pub)]

use std::sync::atomic::Ordering;

use super::signal::Word;

/// Records are aligned to this.
pub const LINE: usize = 64;
const HEADER: usize = size_of::<u64>();

// A header holds the payload's length, then these fields.
const LEN_MASK: u64 = (1 << ID_SHIFT) - 1;
const ID_SHIFT: u32 = 32;
const WRAP: u64 = 1 << 40;
const PUBLISH: u64 = 1 << 41;
const STAMP_SHIFT: u32 = 48;
/// Zeroed memory has stamp 0, which no lap uses.
const FIRST_STAMP: u16 = 1;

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

/// The window that a payload of `len` bytes needs: its record, and a line for the next header.
#[inline(always)]
pub const fn footprint(len: usize) -> usize {
    record_size(len) + LINE
}

/// Where one side is.
struct Cursor {
    /// Always that of a line inside the ring.
    offset: usize,
    lap_start: u64,
    stamp: u16,
}

impl Cursor {
    const START: Self = Self { offset: 0, lap_start: 0, stamp: FIRST_STAMP };

    fn next_lap(&mut self, capacity: usize) {
        self.offset = 0;
        self.lap_start += capacity as u64;
        self.stamp = self.stamp.checked_add(1).unwrap_or(FIRST_STAMP);
    }

    fn position(&self) -> u64 {
        self.lap_start + self.offset as u64
    }
}

/// The lines whose first word might be mistaken for a header.
struct SuspectLines(Box<[u64]>);

impl SuspectLines {
    #[inline]
    fn add(&mut self, mut first: usize, end: usize) {
        while first < end {
            let count = (end - first).min(64 - first % 64);
            self.0[first / 64] |= (u64::MAX >> (64 - count)) << (first % 64);
            first += count;
        }
    }

    /// How many lines from `line` on are known to be clean, at a glance.
    #[inline(always)]
    fn clean_run(&self, line: usize) -> usize {
        let ahead = self.0.get(line / 64).map_or(1, |word| word >> (line % 64));
        (ahead.trailing_zeros() as usize).min(64 - line % 64)
    }

    #[inline(always)]
    fn take(&mut self, line: usize) -> bool {
        let (word, bit) = (&mut self.0[line / 64], 1 << (line % 64));
        let suspect = *word & bit != 0;
        if suspect {
            *word &= !bit;
        }
        suspect
    }
}

/// The writing side.
pub struct Producer<M> {
    memory: M,
    cursor: Cursor,
    /// A record that starts before this offset can be a plain one.
    plain_end: usize,
    /// Up to this offset the lap is known to be free. Never beyond the window.
    limit: usize,
    window: usize,
    /// The offset past which a record asks the consumer to publish.
    publish_at: usize,
    suspects: SuspectLines,
}

impl<M: RingMemory> Producer<M> {
    /// Starts on a zeroed ring.
    pub fn new(memory: M, window: usize) -> Self {
        let suspects = SuspectLines(vec![0; (memory.capacity() / LINE).div_ceil(64)].into());
        let mut producer = Self {
            memory,
            cursor: Cursor::START,
            plain_end: 0,
            limit: 0,
            window: 0,
            publish_at: 0,
            suspects,
        };
        producer.set_window(window);
        producer
    }

    /// The ring's memory.
    #[inline]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// The bytes of the ring that are used before wrapping.
    pub fn window(&self) -> usize {
        self.window
    }

    /// Changes the window, to no more than the ring.
    pub fn set_window(&mut self, window: usize) {
        self.window = window.min(self.memory.capacity());
        (self.limit, self.plain_end) = (self.limit.min(self.window), 0);
    }

    /// Rises with every record.
    pub fn position(&self) -> u64 {
        self.cursor.position()
    }

    /// The address at which the next record starts.
    #[inline(always)]
    pub fn next_line(&self) -> usize {
        // SAFETY: the cursor is on a line of the ring.
        std::ptr::from_ref(unsafe { self.memory.header(self.cursor.offset) }).addr()
    }

    /// The window that a payload of `len` bytes needs to be written without wrapping.
    #[inline(always)]
    pub fn end_of(&self, len: usize) -> usize {
        self.cursor.offset + footprint(len)
    }

    /// Whether a payload of `len` bytes is known to fit, without looking at shared memory.
    #[inline(always)]
    pub fn fits(&self, len: usize) -> bool {
        len <= LEN_MASK as usize && self.end_of(len) <= self.limit
    }

    /// Wraps if the payload would pass the window, and sees what the consumer has freed. Says
    /// whether it fits now. A wrap is a record, of which the consumer must be told.
    pub fn make_room(&mut self, len: usize) -> bool {
        if self.end_of(len) > self.window {
            self.wrap();
        }
        self.plain_end = 0;
        // Pairs with the store in `Consumer::publish`: it has finished reading what it frees.
        let tail = self.memory.tail().load(Ordering::Acquire);
        let free = tail.saturating_add(self.memory.capacity() as u64);
        self.limit = free.saturating_sub(self.cursor.lap_start).min(self.window as u64) as usize;
        self.fits(len)
    }

    /// Ends the lap here, unless it has only just begun.
    pub fn wrap(&mut self) {
        if self.cursor.offset > 0 {
            self.write_header(WRAP);
            self.cursor.next_lap(self.memory.capacity());
            (self.limit, self.plain_end, self.publish_at) = (0, 0, self.window / 4);
            if self.cursor.stamp == FIRST_STAMP {
                // Stamps repeat from here on, so no old header can be trusted to differ.
                self.suspects.0.fill(u64::MAX);
            }
        }
    }

    /// Whether the consumer has left the earlier laps, so that it reads nothing past the offset.
    pub fn is_consumer_on_this_lap(&self) -> bool {
        // Pairs with the store in `Consumer::publish`.
        self.memory.tail().load(Ordering::Acquire) >= self.cursor.lap_start
    }

    /// Whether the consumer is as far on as it has been asked to show.
    pub fn has_consumer_caught_up(&self) -> bool {
        // Relaxed: nothing is reused on the strength of it.
        let tail = self.memory.tail().load(Ordering::Relaxed);
        self.position().saturating_sub(tail) <= self.window as u64 / 4
    }

    /// Writes a record of as many of `len` bytes as `pack` says that it filled.
    ///
    /// # Panics
    /// Unless `len` [`fits`](Self::fits).
    #[inline(always)]
    pub fn push(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut [u8]) -> usize) {
        assert!(self.fits(len), "no room was made for the record");
        let offset = self.cursor.offset;
        // Until it is found again, since `pack` may panic.
        self.plain_end = 0;
        self.suspects.add(offset / LINE + 1, (offset + record_size(len)) / LINE);
        // SAFETY: the record ends before `limit`, up to which the ring is ours.
        let len = pack(unsafe { self.memory.payload_mut(offset + HEADER, len) }).min(len);

        let next = offset + record_size(len);
        if self.suspects.take(next / LINE) {
            // SAFETY: the footprint includes this line. Relaxed, since the consumer comes to it
            // only after acquiring the header written below.
            unsafe { self.memory.header(next) }.store(0, Ordering::Relaxed);
        }
        let mut header = len as u64 | u64::from(id) << ID_SHIFT;
        if next >= self.publish_at {
            self.publish_at = next + self.window / 4;
            header |= PUBLISH;
        }
        self.write_header(header);
        self.cursor.offset = next;
        self.update_plain_end();
    }

    /// Finds out how far one-line records can go with nothing to clear, flag or wait for.
    #[inline(always)]
    fn update_plain_end(&mut self) {
        let next_line = self.cursor.offset / LINE + 1;
        let clean_end = (next_line + self.suspects.clean_run(next_line)) * LINE;
        self.plain_end = clean_end.min(self.limit).min(self.publish_at).saturating_sub(LINE);
    }

    /// Writes `word` and then `rest` as a record, if that fits one line and needs nothing besides
    /// its own stores. Most short records do, and this is all the work that they then cost.
    #[inline(always)]
    pub fn push_plain(&mut self, id: u8, word: u64, rest: &[u8]) -> bool {
        let (offset, len) = (self.cursor.offset, size_of::<u64>() + rest.len());
        if HEADER + len > LINE || offset >= self.plain_end {
            return false;
        }
        // SAFETY: this line and the next lie before `limit`, up to which the ring is ours.
        let payload = unsafe { self.memory.payload_mut(offset + HEADER, len) };
        let (front, back) = payload.split_at_mut(size_of::<u64>());
        front.copy_from_slice(&word.to_le_bytes());
        ucs::copy::slice(rest, back);
        self.write_header(len as u64 | u64::from(id) << ID_SHIFT);
        self.cursor.offset = offset + LINE;
        true
    }

    #[inline(always)]
    fn write_header(&mut self, fields: u64) {
        let header = fields | u64::from(self.cursor.stamp) << STAMP_SHIFT;
        // SAFETY: the cursor is on a line of the ring. Pairs with the load in `Consumer::peek`.
        unsafe { self.memory.header(self.cursor.offset) }.store(header, Ordering::Release);
    }
}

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

/// The reading side.
pub struct Consumer<M> {
    memory: M,
    cursor: Cursor,
}

impl<M: RingMemory> Consumer<M> {
    /// Starts where the producer does.
    pub fn new(memory: M) -> Self {
        Self { memory, cursor: Cursor::START }
    }

    /// The ring's memory.
    #[inline]
    pub fn memory(&self) -> &M {
        &self.memory
    }

    /// Rises with every record.
    pub fn position(&self) -> u64 {
        self.cursor.position()
    }

    #[inline(always)]
    fn peek(&self) -> Option<u64> {
        // SAFETY: the cursor is on a line of the ring. Pairs with `Producer::write_header`.
        let header = unsafe { self.memory.header(self.cursor.offset) }.load(Ordering::Acquire);
        ((header >> STAMP_SHIFT) as u16 == self.cursor.stamp).then_some(header)
    }

    /// Whether [`fetch`](Self::fetch) would find nothing.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.peek().is_none()
    }

    /// Takes the next record.
    #[inline(always)]
    pub fn fetch(&mut self) -> Fetched<'_> {
        let Some(header) = self.peek() else { return Fetched::Empty };
        if header & WRAP != 0 {
            self.cursor.next_lap(self.memory.capacity());
            return Fetched::Wrapped;
        }
        let (offset, len) = (self.cursor.offset, (header & LEN_MASK) as usize);
        if offset + footprint(len) > self.memory.capacity() {
            return Fetched::Corrupt;
        }
        self.cursor.offset += record_size(len);
        // SAFETY: the range was just checked, and stays ours until we publish a later position,
        // which needs this borrow to have ended.
        let data = unsafe { self.memory.payload(offset + HEADER, len) };
        Fetched::Record { id: (header >> ID_SHIFT) as u8, data, publish: header & PUBLISH != 0 }
    }

    /// Offers the next record to `take`, and passes it only if that returns true.
    #[inline(always)]
    pub fn offer(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> Offered {
        let offset = self.cursor.offset;
        let Some(header) = self.peek() else { return Offered::Empty };
        let len = (header & LEN_MASK) as usize;
        if header & WRAP != 0 || offset + footprint(len) > self.memory.capacity() {
            return Offered::Left;
        }
        // SAFETY: the range was just checked, and is ours until we publish a later position.
        if !take((header >> ID_SHIFT) as u8, unsafe { self.memory.payload(offset + HEADER, len) }) {
            return Offered::Left;
        }
        self.cursor.offset = offset + record_size(len);
        Offered::Taken { publish: header & PUBLISH != 0 }
    }

    /// Hands everything fetched so far back to the producer.
    #[inline]
    pub fn publish(&mut self) {
        // Pairs with the loads in `Producer::make_room` and `is_consumer_on_this_lap`.
        self.memory.tail().store(self.cursor.position(), Ordering::Release);
    }
}
