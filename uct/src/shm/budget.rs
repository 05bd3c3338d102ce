//! How much of each outgoing ring is used, so that memory follows traffic and not the square of
//! the number of processes.
//!
//! A ring starts with one page. Its window doubles when the producer reaches the end ahead of the
//! consumer, while the interface's budget lasts. An idle ring is rewound and gives its pages back.

use std::time::{Duration, Instant};

use rustix::param::page_size;
use ucs::slab::{Key, Slab};
use ucs::time::Every;

use super::channel::Channel;
use super::ring::{RingMemory, footprint, gap_after};
use super::segment::CONTROL;

/// How long a ring keeps its pages unused: ordinarily, and while others are short of budget.
const IDLE_PERIOD: Duration = Duration::from_secs(1);
const IDLE_PERIOD_WHEN_SHORT: Duration = Duration::from_millis(20);

/// A consumer that keeps up needs no more than this, nor than so many records. It keeps a
/// ping-pong within the first-level cache and a few pages.
const CACHED_WINDOW: usize = 12 << 10;
const RECORDS_AHEAD: usize = 16;
/// Payloads of this length take the whole ring. Their lines have then left the consumer's own cache
/// when they are written again, which on an EPYC doubles the bandwidth from 16 KiB up.
const LONG: usize = 1 << 10;
/// Rings grow past this only within half the budget, so that a few cannot take it all.
const MODEST_WINDOW: usize = 256 << 10;

/// What is left of a ring's first page.
pub(super) fn smallest_window() -> usize {
    page_size() - CONTROL
}

/// Whether a channel that sends payloads of `len` bytes had better widen its window than wrap.
pub(super) fn is_narrow(Channel { tx, usage, .. }: &Channel, len: usize) -> bool {
    let enough = CACHED_WINDOW.max(RECORDS_AHEAD * (footprint(len) + gap_after(len)));
    tx.window() < tx.memory().capacity()
        && (len >= LONG || tx.window() < enough || usage.ran_out || !tx.has_consumer_caught_up())
}

/// One ring's share of the budget.
#[derive(Default)]
pub(super) struct Usage {
    /// The bytes past its first page that may be resident.
    charged: usize,
    /// A sender has had to wait since the window last grew.
    pub(super) ran_out: bool,
    /// The producer's position at the last trim.
    trimmed_at: u64,
}

pub(super) struct Budget {
    limit: usize,
    charged: usize,
    /// The channels with a charge.
    holders: Vec<Key>,
    short: bool,
    trim: Every,
}

impl Budget {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, charged: 0, holders: Vec::new(), short: false, trim: Every::default() }
    }

    /// Widens the window of `channel` if a payload of `len` bytes would otherwise wrap. Room for
    /// that one payload is granted even past the budget.
    pub(super) fn widen(&mut self, key: Key, channel: &mut Channel, len: usize) {
        if channel.tx.end_of(len) <= channel.tx.window() || !is_narrow(channel, len) {
            return;
        }
        let (tx, usage) = (&mut channel.tx, &mut channel.usage);
        usage.ran_out = false;
        let capacity = tx.memory().capacity();
        let whole_pages = |window: usize| {
            ((CONTROL + window).next_multiple_of(page_size()) - CONTROL).min(capacity)
        };
        let charge_for = |window: usize| (window - smallest_window()).max(usage.charged);

        let mut window = whole_pages(tx.end_of(len).max(2 * tx.window() + CONTROL));
        let limit = if window > MODEST_WINDOW { self.limit / 2 } else { self.limit };
        if self.charged - usage.charged + charge_for(window) > limit {
            self.short = true;
            window = whole_pages(footprint(len)).max(tx.window());
        }
        tx.set_window(window);
        let charge = charge_for(window);
        if usage.charged == 0 && charge > 0 {
            self.holders.push(key);
        }
        self.charged += charge - std::mem::replace(&mut usage.charged, charge);
    }

    /// Takes back the share of a channel that is going away.
    pub(super) fn release(&mut self, key: Key, channel: &Channel) {
        if channel.usage.charged > 0 {
            self.charged -= channel.usage.charged;
            self.holders.retain(|&holder| holder != key);
        }
    }

    /// Rewinds idle rings, and frees the pages of those whose consumers have followed.
    pub(super) fn trim(&mut self, now: Instant, channels: &mut Slab<Channel>) {
        let period = if self.short { IDLE_PERIOD_WHEN_SHORT } else { IDLE_PERIOD };
        if !self.trim.is_due(now, period) {
            return;
        }
        self.short = false;
        self.holders.retain(|&key| {
            let Some(channel) = channels.get_mut(key) else { return false };
            let (tx, usage) = (&mut channel.tx, &mut channel.usage);
            if tx.window() == smallest_window() && tx.is_consumer_on_this_lap() {
                // SAFETY: this lap stays within the window, and the consumer has left the others.
                #[allow(unsafe_code)]
                unsafe {
                    tx.memory().discard_past(tx.window());
                }
                self.charged -= std::mem::take(&mut usage.charged);
                return false;
            }
            let idle = std::mem::replace(&mut usage.trimmed_at, tx.position()) == tx.position();
            // Rewinding behind a consumer that is busy elsewhere would leave no room at all.
            let unused = idle && tx.has_consumer_caught_up() && channel.blocked_on.is_none();
            if unused && tx.window() > smallest_window() {
                tx.wrap();
                tx.set_window(smallest_window());
                channel.announce();
            }
            true
        });
    }
}
