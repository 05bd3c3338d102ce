//! Deciding cheaply, inside a polling loop, when to look at the clock.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, Timespec, clock_gettime};

/// Polls between two readings of the precise clock, at most. A reading costs about 30 ns.
const MAX_STRIDE: u32 = 128;
/// The time wanted between two readings.
const TARGET_INTERVAL: Duration = Duration::from_micros(4);

/// Supplies the time every few microseconds to a loop that spins, and on every call to one that
/// does not.
///
/// Counting calls alone would starve a caller that turns from spinning to polling rarely, so
/// each call also reads the kernel's coarse clock, which costs a fifth of the precise one.
#[derive(Debug)]
pub struct Pacer {
    coarse: Timespec,
    countdown: u32,
    stride: u32,
    last: Instant,
}

impl Default for Pacer {
    fn default() -> Self {
        Self { coarse: Timespec::default(), countdown: 1, stride: 1, last: Instant::now() }
    }
}

impl Pacer {
    /// The time, if it is worth knowing again.
    #[inline]
    pub fn tick(&mut self) -> Option<Instant> {
        let coarse = clock_gettime(ClockId::MonotonicCoarse);
        self.countdown -= 1;
        (self.countdown == 0 || coarse != self.coarse).then(|| self.read_clock(coarse))
    }

    #[inline(never)]
    fn read_clock(&mut self, coarse: Timespec) -> Instant {
        let now = Instant::now();
        let interval = now - self.last;
        if interval < TARGET_INTERVAL {
            self.stride = (self.stride * 2).min(MAX_STRIDE);
        } else if interval > TARGET_INTERVAL * 4 {
            self.stride = (self.stride / 4).max(1);
        }
        (self.coarse, self.countdown, self.last) = (coarse, self.stride, now);
        now
    }
}

/// Something to do at most once in a given period.
#[derive(Debug, Default)]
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
