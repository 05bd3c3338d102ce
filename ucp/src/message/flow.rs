//! Flow control: a worker bounds the memory of the messages that nothing has received yet.
//!
//! A sender adds up what its messages would cost if they were all kept, and may go on until that
//! sum reaches a limit. Half way there it asks for more. The receiver counts only what it really
//! keeps, so a message that finds its receive costs it nothing. It grants three limits: past the
//! first, messages send only their headers, past the second streams wait, and past the third all.

use std::time::Duration;

use ucs::config::Value;
use ucs::log;
use ucs::slab::Key;

use crate::Config;
use crate::am::glance;
use crate::engine::{Engine, State, Task, Timer, Violation};
use crate::wire::{Ask, Frame, Grant, Relief};

/// What keeping a message takes, beside its bytes.
pub(super) const OVERHEAD: usize = 256;
/// What each peer may always have kept here, and what it starts with.
pub(super) const MINIMUM: usize = 128 << 10;
/// The most that one grant gives for payloads, and for headers alone.
const MAX_WINDOW: usize = 4 << 20;
const MAX_HEADER_WINDOW: usize = 256 << 10;
/// A peer gets this fraction of what is free, so that many share it evenly.
const SHARE: usize = 8;
/// Less is not worth a round trip.
const MIN_WINDOW: usize = 16 << 10;
/// A peer of whose messages so many are received in each period waits for room for payloads.
/// Headers would keep the budget full, and so make the rest of its flood a rendezvous each.
const BRISK: usize = 64;
const BRISK_PERIOD: Duration = Duration::from_millis(20);
/// It waits for no more periods than this, since a receive may be posted for a later message.
const MAX_PUT_OFF: u8 = 5;

/// The longest eager message, header included, by which a peer can overdraw its credit.
pub(super) const MAX_EAGER: usize = 256 << 20;

const OVERDRAWN: Violation = Violation("goes beyond its credit");

/// The best that a grant allows.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    Nothing,
    Headers,
    Streams,
    #[default]
    Payloads,
}

/// What a peer may send beyond what it has. Each includes the one before.
struct Windows {
    eager: usize,
    bytes: usize,
    headers: usize,
}

impl Windows {
    fn room(&self) -> Room {
        match self {
            Self { eager: 1.., .. } => Room::Payloads,
            Self { bytes: 1.., .. } => Room::Streams,
            Self { headers: 1.., .. } => Room::Headers,
            _ => Room::Nothing,
        }
    }
}

/// The receiver's side, for one link.
#[derive(Default)]
pub(crate) struct Account {
    held: usize,
    /// The part of that which is unread streams.
    held_streams: usize,
    /// The answers to discarded messages that have yet to leave. Each is held in its message's
    /// place, or a peer that did not read could have any number queued.
    answers: usize,
    /// The part of its last grant that counts against the worker's budget.
    promised: usize,
    /// A peer that keeps to its grants never begins a message with more than this held.
    allowed: usize,
    /// How many of its messages have been received lately.
    taken: usize,
    /// The periods for which its ask has waited.
    put_off: u8,
    /// What it had spent at the ask that we have not answered.
    asked_at: Option<u64>,
    /// What it last heard that there is room for.
    told: Room,
    is_starved: bool,
}

impl Account {
    #[inline]
    fn is_overdrawn(&self) -> bool {
        // A grant knows nothing of the glances that came before its ask, and are counted after.
        const GLANCES: usize = glance::ROOM + glance::MOST * OVERHEAD;
        self.held > self.allowed.max(MINIMUM) + GLANCES
    }
}

/// The receiver's side, for a worker.
pub(crate) struct Budget {
    for_payloads: usize,
    for_all: usize,
    held: usize,
    promised: usize,
    /// The links that wait for a grant, or whose last was for less than payloads.
    starved: Vec<Key>,
    /// What has come free since they were last looked at.
    freed: usize,
    is_timing: bool,
    warned: bool,
}

impl Budget {
    pub(crate) fn new(config: &Config) -> Self {
        let for_payloads = config.unexpected_budget.0;
        let for_all = for_payloads.saturating_add(config.unexpected_headers.0);
        Self {
            for_payloads,
            for_all,
            held: 0,
            promised: 0,
            starved: Vec::new(),
            freed: 0,
            is_timing: false,
            warned: false,
        }
    }

    fn windows(&self, account: &Account) -> Windows {
        let promised = self.promised - account.promised;
        let taken = self.held.saturating_add(promised);
        // A peer that falls idle keeps its promise, so all of them get only half the budget.
        let affordable = MINIMUM + (self.for_payloads / 2).saturating_sub(promised) / (SHARE / 2);
        let share = |limit: usize, most: usize| {
            let window = (limit.saturating_sub(taken) / SHARE).min(most).min(affordable);
            if window >= MIN_WINDOW { window } else { 0 }
        };
        let eager = share(self.for_payloads, MAX_WINDOW).max(MINIMUM.saturating_sub(account.held));
        let headers = share(self.for_all, MAX_HEADER_WINDOW).max(eager);
        let bytes = MINIMUM.saturating_sub(account.held_streams).clamp(eager, headers);
        Windows { eager, bytes, headers }
    }
}

impl State {
    /// Counts a message of `len` bytes that is being kept, and returns its cost.
    #[inline]
    pub(crate) fn charge(&mut self, link: Key, len: usize) -> Result<usize, Violation> {
        if self.link(link)?.account.is_overdrawn() || len > MAX_EAGER {
            return Err(OVERDRAWN);
        }
        Ok(self.add_held(link, len))
    }

    /// Like [`charge`](Self::charge), for a message that was taken in as a glance. It is kept
    /// whatever has become of its link.
    pub(super) fn charge_late(&mut self, link: Key, len: usize) -> usize {
        if self.links.get(link).is_some_and(|link| link.account.is_overdrawn()) {
            self.punish(link, OVERDRAWN);
        }
        self.add_held(link, len)
    }

    #[inline]
    fn add_held(&mut self, link: Key, len: usize) -> usize {
        let cost = len + OVERHEAD;
        if let Some(link) = self.links.get_mut(link) {
            link.account.held += cost;
        }
        self.budget.held += cost;
        cost
    }

    /// A message that [`charge`](Self::charge) counted is gone.
    #[inline]
    pub(crate) fn refund(&mut self, link: Key, cost: usize) {
        self.budget.held -= cost;
        if let Some(link) = self.links.get_mut(link) {
            link.account.held -= cost;
            link.account.taken += 1;
        }
        self.note_freed(cost);
    }

    /// Like [`charge`](Self::charge), for the bytes of a stream.
    pub(crate) fn charge_stream(&mut self, link: Key, len: usize) -> Result<usize, Violation> {
        let cost = self.charge(link, len)?;
        self.link(link)?.account.held_streams += cost;
        Ok(cost)
    }

    pub(crate) fn refund_stream(&mut self, link: Key, cost: usize) {
        if let Some(link) = self.links.get_mut(link) {
            link.account.held_streams -= cost;
        }
        self.refund(link, cost);
    }

    /// Tells the sender of a message that has just been discarded, with an `Ack` or a `Refused`.
    pub(crate) fn answer_discarded(&mut self, key: Key, answer: Frame) {
        let Some(account) = self.links.get_mut(key).map(|link| &mut link.account) else { return };
        (account.answers, account.held) = (account.answers + 1, account.held + OVERHEAD);
        self.budget.held += OVERHEAD;
        self.say(key, answer);
    }

    /// Such an answer has left.
    pub(crate) fn on_answered(&mut self, key: Key) {
        if let Some(link) = self.links.get_mut(key).filter(|link| link.account.answers > 0) {
            link.account.answers -= 1;
            self.refund(key, OVERHEAD);
        }
    }

    /// A link has ended, and will not use what it was promised.
    pub(crate) fn close_account(&mut self, account: &Account) {
        self.budget.promised -= account.promised;
        self.budget.held -= account.answers * OVERHEAD;
        self.note_freed(account.promised + account.answers * OVERHEAD);
        if account.is_starved {
            self.work.schedule(Task::Regrant);
        }
    }

    #[inline]
    fn note_freed(&mut self, bytes: usize) {
        if !self.budget.starved.is_empty() {
            self.budget.freed += bytes;
            if self.budget.freed >= MINIMUM / 2 {
                self.budget.freed = 0;
                self.work.schedule(Task::Regrant);
            }
        }
    }

    pub(crate) fn on_ask(&mut self, key: Key, Ask { spent }: Ask) -> Result<(), Violation> {
        self.owe_answer(key)?;
        if self.link(key)?.account.asked_at.replace(spent).is_some() {
            return Err(Violation("asks for credit twice"));
        }
        if self.serve_account(key) {
            return Ok(());
        }
        let account = &mut self.link(key)?.account;
        let is_put_off = account.asked_at.is_some() && account.taken >= BRISK;
        if !std::mem::replace(&mut account.is_starved, true) {
            self.budget.starved.push(key);
        }
        if is_put_off && !self.budget.is_timing {
            self.work.schedule(Task::Regrant);
        }
        Ok(())
    }

    /// Answers a link's ask if it can, or tells it of new room. Says whether it lacks nothing.
    fn serve_account(&mut self, key: Key) -> bool {
        let Some(link) = self.links.get_mut(key) else { return true };
        let (account, budget) = (&mut link.account, &mut self.budget);
        let windows = budget.windows(account);
        let room = windows.room();
        let Some(spent) = account.asked_at else {
            let told = account.told;
            if room > told {
                account.told = room;
                self.say(key, Frame::Relief(Relief { reserved: 0 }));
            }
            return room.max(told) == Room::Payloads;
        };
        if room == Room::Nothing && !std::mem::replace(&mut budget.warned, true) {
            let limit = self.context.config().unexpected_headers.to_text();
            log!(
                Warn,
                "messages that nothing receives have filled UCX_UNEXPECTED_HEADERS={limit}, so \
                 later ones wait at their senders"
            );
        }
        if room == Room::Nothing || room < Room::Payloads && account.taken >= BRISK {
            return false;
        }
        let promised = windows.headers.saturating_sub(MINIMUM);
        budget.promised = budget.promised - account.promised + promised;
        (account.promised, account.asked_at, account.told) = (promised, None, room);
        account.put_off = 0;
        account.allowed = account.allowed.max(account.held + windows.headers);
        let [eager, bytes, headers] = [windows.eager, windows.bytes, windows.headers]
            .map(|window| spent.saturating_add(window as u64));
        self.say(key, Frame::Grant(Grant { eager, bytes, headers }));
        room == Room::Payloads
    }
}

impl Engine {
    /// Gives the starved what has come free.
    pub(crate) fn regrant(&mut self) {
        let (state, mut is_any_put_off) = (&mut self.state, false);
        let mut starved = std::mem::take(&mut state.budget.starved);
        starved.retain(|&key| {
            let is_starved = !state.serve_account(key);
            if let Some(account) = state.links.get_mut(key).map(|link| &mut link.account) {
                account.is_starved = is_starved;
                is_any_put_off |= account.asked_at.is_some() && account.taken >= BRISK;
            }
            is_starved
        });
        state.budget.starved = starved;
        if is_any_put_off && !std::mem::replace(&mut state.budget.is_timing, true) {
            self.timers.set(BRISK_PERIOD, Timer::Brisk);
        }
    }

    /// A period has ended. The starved whose messages were not received briskly get headers.
    pub(crate) fn time_brisk(&mut self) {
        let State { budget, links, .. } = &mut self.state;
        budget.is_timing = false;
        for &key in &budget.starved {
            if let Some(account) = links.get_mut(key).map(|link| &mut link.account) {
                account.put_off = account.put_off.saturating_add(1);
                let is_brisk = account.taken >= 2 * BRISK && account.put_off < MAX_PUT_OFF;
                account.taken = if is_brisk { BRISK } else { 0 };
            }
        }
        self.regrant();
    }
}
