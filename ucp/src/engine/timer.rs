//! Things to look at again later. A timer that no longer matters fires and finds nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, error};

use super::Engine;

pub(crate) enum Timer {
    /// An endpoint is still trying its paths.
    Race(Key),
    /// A listener's host may not have answered this endpoint.
    Dial(Key),
    /// When last looked at, a closing endpoint had made so many advances.
    Close { endpoint: Key, advances: u64, strikes: u8 },
    /// Peers may have stopped making progress.
    RollCall,
    /// A link that nothing holds may never have connected.
    Unused(Key),
    /// A rail has ended that carried stripes of the waiting send with this name.
    Stripes(Key, Error),
    /// No more bytes can be on their way to this failed endpoint.
    StreamEnd(Key),
    /// The receiving of a flood may have stopped, while its senders wait for room.
    Brisk,
}

#[derive(Default)]
pub(crate) struct Timers {
    by_time: BTreeMap<(Instant, u64), Timer>,
    serial: u64,
}

impl Timers {
    pub(crate) fn set(&mut self, delay: Duration, timer: Timer) {
        if let Some(due) = Instant::now().checked_add(delay) {
            self.serial += 1;
            self.by_time.insert((due, self.serial), timer);
        }
    }

    pub(super) fn earliest(&self) -> Option<Instant> {
        self.by_time.first_key_value().map(|(&(due, _), _)| due)
    }
}

impl Engine {
    /// Returns how many requests or endpoints may have been affected.
    pub(super) fn fire_timers(&mut self, now: Instant) -> usize {
        let mut count = 0;
        while self.timers.earliest().is_some_and(|due| due < now)
            && let Some((_, timer)) = self.timers.by_time.pop_first()
        {
            count += 1;
            match timer {
                Timer::Race(endpoint) => self.advance_connect(endpoint, true),
                Timer::Dial(endpoint) => self.time_dial(endpoint),
                Timer::Close { endpoint, advances, strikes } => {
                    self.time_close(endpoint, Some(advances), strikes);
                }
                Timer::RollCall => self.call_roll(),
                Timer::Unused(key) => {
                    if self.state.links.get(key).is_some_and(|l| l.holders == 0 && !l.proven) {
                        self.end_link(key, error!(TimedOut, "it never connected"));
                    }
                }
                Timer::Stripes(name, error) => {
                    if let Some(link) = self.state.waiting.get(name).and_then(|w| w.link) {
                        self.end_link(link, error);
                    }
                }
                Timer::Brisk => self.time_brisk(),
                Timer::StreamEnd(endpoint) => self.state.end_stream_now(endpoint),
            }
        }
        count
    }
}
