//! Polling for a moment before a sleep. Waking takes tens of microseconds, and two workers that
//! wait for each other's wake-ups stay that slow.

use std::time::{Duration, Instant};

use super::Engine;

/// Long enough for a peer to wake and answer.
const LINGER: Duration = Duration::from_micros(50);
/// A sender to a worker that may sleep waits for each of its stores. So after a burst the ring is
/// left alone for this long, and the sender finds its lines in its own cache.
const PAUSE_AFTER_BURST: Duration = Duration::from_micros(3);
/// Where lingering has not paid, it is tried again before one sleep in half so many.
const MAX_SKIPS: u8 = 64;

/// How lingering has gone lately.
#[derive(Default)]
pub(super) struct Patience {
    skips: u8,
    skips_left: u8,
}

/// One spell of it.
pub(crate) struct Linger {
    polls_from: Instant,
    ends_at: Instant,
}

impl Linger {
    /// Calls `poll` until that finds work or the time is up, and says which.
    pub(crate) fn spin(self, mut poll: impl FnMut() -> bool) -> bool {
        loop {
            let now = Instant::now();
            if now >= self.polls_from && (0..8).any(|_| poll()) {
                return true;
            }
            if now >= self.ends_at {
                return false;
            }
        }
    }
}

impl Engine {
    /// Begins a spell unless the last ones were in vain. [`lingered`](Self::lingered) follows it.
    pub(crate) fn linger(&mut self) -> Option<Linger> {
        let pause = if self.pacer.take_work() > 2 { PAUSE_AFTER_BURST } else { Duration::ZERO };
        if let Some(left) = self.patience.skips_left.checked_sub(1) {
            self.patience.skips_left = left;
            return None;
        }
        let now = Instant::now();
        Some(Linger { polls_from: now + pause, ends_at: now + LINGER })
    }

    pub(crate) fn lingered(&mut self, found_work: bool) {
        let skips = if found_work { 0 } else { (2 * self.patience.skips + 1).min(MAX_SKIPS) };
        self.patience = Patience { skips, skips_left: skips / 2 };
    }
}
