//! Choosing how a ring's long records are written, by timing both ways now and then.
//!
//! Between cores that share a cache, ordinary stores are best. Between chiplets each line must be
//! taken back from the reader and then fetched from the writer, and going through memory is four
//! times as fast (EPYC, 8 and 32 KiB). Nothing says reliably where a peer runs, or that it stays.

use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use ucs::copy::Stores;

/// Shorter records would wait longer for memory than they gain.
pub(super) const MIN_LEN: usize = 2 << 10;
/// Of so many long records, one is timed each way.
const PERIOD: u8 = 128;
/// Streaming must be so much faster for the writer, since it also slows a reader that is near.
const MARGIN: f32 = 1.6;
/// The trials in a row that it takes to change a settled choice.
const PATIENCE: i8 = 2;

#[derive(Default)]
pub(super) struct Chooser {
    turn: u8,
    /// Above zero, streaming has been winning.
    lead: i8,
    /// The seconds for each byte of the last trial of ordinary stores.
    cached: f32,
}

impl Chooser {
    pub(super) fn best(&self) -> Stores {
        if self.lead > 0 { Stores::Streaming } else { Stores::Cached }
    }

    /// Has `write` write a record of `len` bytes, with the stores that it is given.
    #[inline(always)]
    pub(super) fn write(&mut self, len: usize, write: impl FnOnce(Stores)) {
        let (stores, start) = if len < MIN_LEN { (Stores::Cached, None) } else { self.next() };
        write(stores);
        if let Some(start) = start {
            self.end_trial(stores, start, len);
        }
    }

    /// With the time, if this one is a trial.
    #[inline]
    fn next(&mut self) -> (Stores, Option<Instant>) {
        self.turn = (self.turn + 1) % PERIOD;
        match PERIOD - self.turn {
            2 => (Stores::Cached, Some(drained())),
            1 => (Stores::Streaming, Some(drained())),
            _ => (self.best(), None),
        }
    }

    #[cold]
    fn end_trial(&mut self, stores: Stores, start: Instant, len: usize) {
        let cost = (drained() - start).as_secs_f32() / len as f32;
        if stores == Stores::Cached {
            self.cached = cost;
        } else {
            let vote = if self.cached > MARGIN * cost { 1 } else { -1 };
            self.lead = (self.lead + vote).clamp(1 - PATIENCE, PATIENCE);
        }
    }
}

/// The time at which every earlier store has been made.
#[cold]
fn drained() -> Instant {
    // It orders nothing for another thread, and is here to be waited for.
    fence(Ordering::SeqCst);
    Instant::now()
}
