//! The writing side of a ring.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use super::{
    FIRST_STAMP, GAP_SHIFT, HEADER, LEN_MASK, LINE, Lap, PLAIN_BYTES, PUBLISH, RingMemory, WORD,
    WRAP, fields, footprint, record_size,
};
use crate::shm::signal::Word;

/// On an EPYC it gains a third of the speed at 1 to 4 KiB (`contrib/compare heap`), and a longer
/// gap gains no more.
const GAP: usize = 16 * LINE;
/// A narrower window needs its room for records.
const MIN_WINDOW_FOR_GAPS: usize = 7 * GAP;

/// The gap that is left after a payload of `len` bytes, where there is room for it.
#[inline(always)]
pub const fn gap_after(len: usize) -> usize {
    if record_size(len) > 2 * LINE { GAP } else { 0 }
}

/// The lines whose first word might be mistaken for a header.
#[derive(Default)]
struct SuspectLines(Vec<u64>);

impl SuspectLines {
    fn cover(&mut self, lines: usize) {
        self.0.resize(self.0.len().max(lines.div_ceil(64)), 0);
    }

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
        const MOST_WORDS: usize = 8;
        let Some((first, later)) = self.0.get(line / 64..).and_then(<[_]>::split_first) else {
            return 0;
        };
        match first >> (line % 64) {
            0 => {
                64 - line % 64
                    + 64 * later.iter().take(MOST_WORDS).take_while(|&&word| word == 0).count()
            }
            ahead => ahead.trailing_zeros() as usize,
        }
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

/// All that writing a plain record needs of the producer, so that its user can keep that at hand.
///
/// One thread at a time uses a producer and its pen, so every ordering here is Relaxed.
pub struct Pen {
    /// Always that of a line inside the ring.
    offset: AtomicUsize,
    /// A record that starts before this offset can be a plain one.
    plain_end: AtomicUsize,
    stamp: AtomicU64,
}

impl Pen {
    #[inline(always)]
    fn offset(&self) -> usize {
        self.offset.load(Ordering::Relaxed)
    }

    /// Has [`write`](Self::write) refuse, until the producer's next [`push`](Producer::push).
    #[inline(always)]
    pub fn lift(&self) {
        self.plain_end.store(0, Ordering::Relaxed);
    }

    /// Writes `word` and then `rest` as a plain record, if that needs nothing besides its own
    /// stores. Most short records do. Returns the address of the next line.
    ///
    /// # Safety
    /// `memory` is that of the pen's producer, and nothing else uses either meanwhile.
    #[inline(always)]
    pub unsafe fn write(
        &self,
        memory: &mut impl RingMemory,
        (id, word): (u8, u64),
        rest: &[u8],
    ) -> Option<usize> {
        let (offset, len) = (self.offset(), WORD + rest.len());
        if rest.len() > PLAIN_BYTES || offset >= self.plain_end.load(Ordering::Relaxed) {
            return None;
        }
        self.offset.store(offset + LINE, Ordering::Relaxed);
        let header = self.stamp.load(Ordering::Relaxed) + fields(id, len);
        // SAFETY: this line and the next lie before `limit`, up to which the ring is ours.
        let (front, back) = unsafe { memory.payload_mut(offset + HEADER, len) }.split_at_mut(WORD);
        front.copy_from_slice(&word.to_le_bytes());
        ucs::copy::slice(rest, back);
        // SAFETY: as above.
        let place = unsafe { memory.header(offset) };
        // Pairs with the consumer's loads of headers.
        place.store(header, Ordering::Release);
        Some(std::ptr::from_ref(place).addr() + LINE)
    }
}

/// The writing side.
pub struct Producer<M> {
    memory: M,
    pen: Arc<Pen>,
    lap: Lap,
    /// Up to this offset the lap is known to be free. Never beyond the window.
    limit: usize,
    window: usize,
    /// The offset past which a record asks the consumer to publish.
    publish_at: usize,
    /// The window has room for gaps, and the consumer was last seen close enough to need them.
    leaves_gaps: bool,
    suspects: SuspectLines,
}

impl<M: RingMemory> Producer<M> {
    /// Starts on a zeroed ring.
    pub fn new(memory: M, window: usize) -> Self {
        let mut producer = Self {
            memory,
            pen: Arc::new(Pen { offset: 0.into(), plain_end: 0.into(), stamp: FIRST_STAMP.into() }),
            lap: Lap::FIRST,
            limit: 0,
            window: 0,
            publish_at: 0,
            leaves_gaps: false,
            suspects: SuspectLines::default(),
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
        // A quiet ring is spared all but one word, and a busy one allocates only once.
        let is_quiet = self.window <= 64 * LINE;
        self.suspects.cover(if is_quiet { 64 } else { self.memory.capacity() / LINE });
        self.limit = self.limit.min(self.window);
        self.pen.lift();
    }

    /// Rises with every record.
    pub fn position(&self) -> u64 {
        self.lap.start + self.pen.offset() as u64
    }

    /// The address at which the next record starts.
    #[inline(always)]
    pub fn next_line(&self) -> usize {
        // SAFETY: the pen is on a line of the ring.
        std::ptr::from_ref(unsafe { self.memory.header(self.pen.offset()) }).addr()
    }

    /// The window that a payload of `len` bytes needs to be written without wrapping.
    #[inline(always)]
    pub fn end_of(&self, len: usize) -> usize {
        self.pen.offset() + footprint(len)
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
        self.pen.lift();
        // Pairs with the store in `Consumer::publish`: it has finished reading what it frees.
        let tail = self.memory.tail().load(Ordering::Acquire);
        let free = tail.saturating_add(self.memory.capacity() as u64);
        self.limit = free.saturating_sub(self.lap.start).min(self.window as u64) as usize;
        let unused = if tail < self.lap.start { self.memory.capacity() - self.window } else { 0 };
        let behind = self.position().saturating_sub(tail).saturating_sub(unused as u64);
        self.leaves_gaps =
            self.window >= MIN_WINDOW_FOR_GAPS && behind <= self.window as u64 * 3 / 8;
        self.fits(len)
    }

    /// Ends the lap here, unless it has only just begun.
    pub fn wrap(&mut self) {
        if self.pen.offset() > 0 {
            self.write_header(WRAP);
            self.lap.advance(self.memory.capacity());
            self.pen.offset.store(0, Ordering::Relaxed);
            self.pen.stamp.store(self.lap.stamp, Ordering::Relaxed);
            self.pen.lift();
            (self.limit, self.publish_at) = (0, self.window / 4);
            if self.lap.stamp == FIRST_STAMP {
                // Stamps repeat from here on, so no old header can be trusted to differ.
                self.suspects.0.fill(u64::MAX);
            }
        }
    }

    /// Whether the consumer has left the earlier laps, so that it reads nothing past the offset.
    pub fn is_consumer_on_this_lap(&self) -> bool {
        // Pairs with the store in `Consumer::publish`.
        self.memory.tail().load(Ordering::Acquire) >= self.lap.start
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
        let offset = self.pen.offset();
        // Until it is found again, since `pack` may panic.
        self.pen.lift();
        self.suspects.add(offset / LINE + 1, (offset + record_size(len)) / LINE);
        // SAFETY: the record ends before `limit`, up to which the ring is ours.
        let len = pack(unsafe { self.memory.payload_mut(offset + HEADER, len) }).min(len);

        let has_room = self.leaves_gaps && self.end_of(len) + GAP <= self.limit;
        let gap = if has_room { gap_after(len) } else { 0 };
        let next = offset + record_size(len) + gap;
        if self.suspects.take(next / LINE) {
            // SAFETY: this line lies before `limit`. Relaxed, since the consumer comes to it
            // only after acquiring the header written below.
            unsafe { self.memory.header(next) }.store(0, Ordering::Relaxed);
        }
        let mut header = fields(id, len) | ((gap / LINE) as u64) << GAP_SHIFT;
        if next >= self.publish_at {
            self.publish_at = next + self.window / 4;
            header |= PUBLISH;
        }
        self.write_header(header);
        self.pen.offset.store(next, Ordering::Relaxed);
        if next == offset + LINE {
            self.update_plain_end();
        }
    }

    /// Finds out how far one-line records can go with nothing to clear, flag or wait for.
    #[inline(always)]
    fn update_plain_end(&mut self) {
        let next_line = self.pen.offset() / LINE + 1;
        let clean_end = (next_line + self.suspects.clean_run(next_line)) * LINE;
        let plain_end = clean_end.min(self.limit).min(self.publish_at).saturating_sub(LINE);
        self.pen.plain_end.store(plain_end, Ordering::Relaxed);
    }

    /// Its pen.
    pub fn pen(&self) -> &Arc<Pen> {
        &self.pen
    }

    /// See [`Pen::write`].
    #[inline(always)]
    pub fn push_plain(&mut self, id: u8, word: u64, rest: &[u8]) -> Option<usize> {
        // SAFETY: the memory is ours, and whoever else has the pen leaves it while we are in use.
        unsafe { self.pen.write(&mut self.memory, (id, word), rest) }
    }

    #[inline(always)]
    fn write_header(&mut self, fields: u64) {
        let header = fields | self.lap.stamp;
        // SAFETY: the pen is on a line of the ring. Pairs with the consumer's loads of headers.
        unsafe { self.memory.header(self.pen.offset()) }.store(header, Ordering::Release);
    }
}
