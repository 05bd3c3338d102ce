//! The latest changes, which any number of readers follow, each from a position of its own.
//!
//! A thread that frees memory may wait for the writer. So nothing allocates or frees while it
//! holds the lock.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

/// A reader that falls further behind is told that everything has changed.
const CAPACITY: u64 = 4096;
/// How many changes a reader copies out at a time.
const BATCH: usize = 32;

pub(super) struct Journal {
    ring: Mutex<Box<[(usize, usize)]>>,
    // SeqCst throughout. `write` raises `writing`, moves `end` and lowers `writing`; `read` looks
    // at `writing` and then at `end`, so it sees either the flag or the new end.
    writing: AtomicBool,
    end: AtomicU64,
}

impl Journal {
    pub(super) fn new() -> Self {
        let ring = Mutex::new(vec![(0, 0); CAPACITY as usize].into());
        Self { ring, writing: AtomicBool::new(false), end: AtomicU64::new(0) }
    }

    /// Appends what `source` gives. A reader that starts after `source` does waits for it: the
    /// thread that made a change runs on as soon as `source` has taken the event.
    pub(super) fn write<T>(&self, source: impl FnOnce(&mut dyn FnMut(Range<usize>)) -> T) -> T {
        let mut ring = self.ring.lock().unwrap_or_else(PoisonError::into_inner);
        self.writing.store(true, Ordering::SeqCst);
        let result = source(&mut |range| {
            let position = self.end.fetch_add(1, Ordering::SeqCst);
            ring[(position % CAPACITY) as usize] = (range.start, range.end);
        });
        self.writing.store(false, Ordering::SeqCst);
        result
    }

    /// Gives the changes from `position` on, and returns the position after them.
    #[inline]
    pub(super) fn read(&self, position: u64, changed: &mut dyn FnMut(Range<usize>)) -> u64 {
        if !self.writing.load(Ordering::SeqCst) && self.end.load(Ordering::SeqCst) == position {
            return position;
        }
        self.catch_up(position, changed)
    }

    #[cold]
    fn catch_up(&self, mut position: u64, changed: &mut dyn FnMut(Range<usize>)) -> u64 {
        // The goal stays put, so that a busy writer cannot keep us here.
        let mut first_end = None;
        loop {
            let ring = self.ring.lock().unwrap_or_else(PoisonError::into_inner);
            let end = self.end.load(Ordering::SeqCst);
            let batch: [_; BATCH] =
                std::array::from_fn(|index| ring[((position + index as u64) % CAPACITY) as usize]);
            drop(ring);
            if end - position > CAPACITY {
                changed(0..usize::MAX);
                return end;
            }
            let goal = *first_end.get_or_insert(end);
            for (start, end) in batch.into_iter().take((goal - position) as usize) {
                changed(start..end);
                position += 1;
            }
            if position == goal {
                return goal;
            }
        }
    }
}
