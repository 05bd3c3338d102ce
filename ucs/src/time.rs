//! Deciding cheaply, inside a polling loop, when to look at the clock.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// Polls between two readings of the precise clock, at most. A reading costs about 30 ns.
const MAX_STRIDE: u32 = 1024;
/// Idle polls between two readings of the coarse clock, at most.
const COARSE_STRIDE: u32 = 16;
/// The time wanted between two readings.
const TARGET_INTERVAL: Duration = Duration::from_micros(4);
/// A caller that let this pass has stopped spinning.
const RARE_INTERVAL: Duration = Duration::from_millis(1);

/// Supplies the time every few microseconds to a loop that spins, and on every call to one that
/// does not.
///
/// Counting calls alone would starve a caller that turns from spinning to polling rarely. The
/// kernel's coarse clock catches that, but even it would double the time of an idle poll. A spin
/// usually ends because a poll found work, so that clock is read on the call after one did, and
/// otherwise on every sixteenth.
#[derive(Debug)]
pub struct Pacer {
    /// Calls until the next look at any clock, and after that until the precise one is due.
    countdown: u32,
    then: u32,
    stride: u32,
    work: usize,
    coarse: Timespec,
    last: Instant,
}

impl Default for Pacer {
    fn default() -> Self {
        Self {
            countdown: 1,
            then: 0,
            stride: 1,
            work: 0,
            coarse: Timespec::default(),
            last: Instant::now(),
        }
    }
}

impl Pacer {
    /// Call before each poll. Returns the time, if it is worth knowing again.
    #[inline(always)]
    pub fn tick(&mut self) -> Option<Instant> {
        if self.is_due() { self.look() } else { None }
    }

    /// The first half of [`tick`](Self::tick): whether [`look`](Self::look) must follow.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_due(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Call after each poll, with how much it found.
    #[inline(always)]
    pub fn note_work(&mut self, count: usize) {
        if count > 0 {
            self.work = self.work.wrapping_add(count);
            self.then += std::mem::replace(&mut self.countdown, 1) - 1;
        }
    }

    /// Counts a poll and returns true, unless it is one that has to [`tick`](Self::tick).
    #[doc(hidden)]
    #[inline(always)]
    pub fn skip(&mut self) -> bool {
        let may = self.countdown > 1;
        if may {
            self.countdown -= 1;
        }
        may
    }

    /// How much the polls have found since this was last asked.
    #[doc(hidden)]
    pub fn take_work(&mut self) -> usize {
        std::mem::take(&mut self.work)
    }

    /// The second half.
    #[doc(hidden)]
    #[inline(never)]
    pub fn look(&mut self) -> Option<Instant> {
        let coarse = clock_gettime(ClockId::MonotonicCoarse);
        let now = (self.then == 0 || coarse != self.coarse).then(|| self.read_clock(coarse));
        self.countdown = self.then.min(COARSE_STRIDE);
        self.then -= self.countdown;
        now
    }

    fn read_clock(&mut self, coarse: Timespec) -> Instant {
        let now = Instant::now();
        let interval = now - self.last;
        if interval < TARGET_INTERVAL {
            self.stride = (self.stride * 2).min(MAX_STRIDE);
        } else if interval > TARGET_INTERVAL * 4 {
            self.stride = if interval > RARE_INTERVAL { 1 } else { (self.stride / 4).max(1) };
        }
        (self.coarse, self.then, self.last) = (coarse, self.stride, now);
        now
    }
}

/// Idle turns between two readings of the clock. Most waits are shorter, and never read it.
const TURNS_PER_READING: u32 = 256;
const TURNS_PER_YIELD: u32 = 16;
/// A reply that is on its way has come by then.
const SPIN_BEFORE_YIELD: Duration = Duration::from_micros(50);

/// A busy wait that starts to yield the processor once it has gone on, in case the process that
/// it waits for needs the same one.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct Spin {
    turns: u32,
    since: Option<Instant>,
}

impl Spin {
    /// Call on each turn that found nothing. Now and then it returns how long that has been so.
    #[inline(always)]
    pub fn idle(&mut self) -> Option<Duration> {
        self.turns += 1;
        (self.turns >= TURNS_PER_READING).then(|| self.read_clock())
    }

    #[cold]
    fn read_clock(&mut self) -> Duration {
        let idle_for = self.since.get_or_insert_with(Instant::now).elapsed();
        self.turns = 0;
        if idle_for > SPIN_BEFORE_YIELD {
            std::thread::yield_now();
            self.turns = TURNS_PER_READING - TURNS_PER_YIELD;
        }
        idle_for
    }
}

/// Something to do at most once in a given period.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct Every {
    last: Option<Instant>,
}

impl Every {
    /// Whether `period` has passed since this last returned true. The first call does.
    #[inline]
    pub fn is_due(&mut self, now: Instant, period: Duration) -> bool {
        let due = self.last.is_none_or(|last| now.saturating_duration_since(last) >= period);
        if due {
            self.last = Some(now);
        }
        due
    }
}
