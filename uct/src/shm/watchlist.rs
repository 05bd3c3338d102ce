//! Which incoming rings a round of polling looks at: a few busy ones, and those that were rung.

use std::time::{Duration, Instant};

use ucs::slab::{Key, Slab};
use ucs::time::Every;

use super::channel::{Channel, Watch};
use super::signal::set_polled;

/// Each costs a round one look, and saves its producer two locked instructions.
const MAX_HOT: usize = 8;
/// So many stay hot however long they are idle.
const MIN_HOT: usize = 2;
const SWEEP_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Watchlist {
    /// The channels that are not [`Watch::Cold`]. Closed ones stay until it is next pruned, so
    /// that closing does not disturb a round.
    pub(super) keys: Vec<Key>,
    hot: usize,
    pub(super) needs_pruning: bool,
    sweep: Every,
    next_cold: usize,
}

impl Watchlist {
    /// Has `channel` polled: from now on if there is a place, or else until it is empty.
    pub(super) fn add(&mut self, key: Key, channel: &mut Channel) {
        if channel.watch == Watch::Cold {
            channel.watch = Watch::Rung;
            self.keys.push(key);
        }
        if channel.watch != Watch::Hot && self.hot < MAX_HOT {
            self.hot += 1;
            channel.watch = Watch::Hot;
            set_polled(&channel.rx.memory().flags().polled, true);
        }
        self.needs_pruning |= channel.watch == Watch::Rung;
    }

    /// Like [`add`](Self::add), if the ring holds something.
    pub(super) fn add_unless_empty(&mut self, key: Key, channel: &mut Channel) {
        if !channel.rx.is_empty() {
            self.add(key, channel);
        }
    }

    pub(super) fn forget(&mut self, channel: &Channel) {
        self.hot -= usize::from(channel.watch == Watch::Hot);
        self.needs_pruning |= channel.watch != Watch::Cold;
    }

    /// Between rounds, drops closed channels and rung ones that are now empty.
    pub(super) fn prune(&mut self, channels: &mut Slab<Channel>) {
        self.needs_pruning = false;
        self.keys.retain(|&key| {
            let Some(channel) = channels.get_mut(key) else { return false };
            if channel.watch == Watch::Rung && channel.rx.is_empty() {
                channel.watch = Watch::Cold;
            }
            self.needs_pruning |= channel.watch == Watch::Rung;
            channel.watch != Watch::Cold
        });
    }

    /// Cools idle rings, and looks at one cold ring in case its producer missed that change.
    pub(super) fn sweep(&mut self, now: Instant, channels: &mut Slab<Channel>) {
        self.next_cold = (self.next_cold + 1) % channels.slots().max(1);
        if let Some(key) = channels.key_at(self.next_cold)
            && let Some(channel) = channels.get_mut(key)
        {
            self.add_unless_empty(key, channel);
        }
        if !self.sweep.is_due(now, SWEEP_PERIOD) {
            return;
        }
        for &key in &self.keys {
            let Some(channel) = channels.get_mut(key) else { continue };
            let position = channel.rx.position();
            let idle = std::mem::replace(&mut channel.swept_at, position) == position;
            if channel.watch == Watch::Cooling {
                channel.watch = Watch::Rung;
                self.needs_pruning = true;
            } else if channel.watch == Watch::Hot && idle && self.hot > MIN_HOT {
                self.hot -= 1;
                channel.watch = Watch::Cooling;
                set_polled(&channel.rx.memory().flags().polled, false);
            }
        }
    }
}
