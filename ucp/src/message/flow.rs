//! Flow control: a worker bounds the memory of the messages that nothing has received yet.
//!
//! A sender adds up what its messages would cost if they were all kept, and may go on until that
//! sum reaches a limit. Half way there it asks for more. The receiver counts only what it really
//! keeps, so a message that finds its receive costs it nothing. It grants two limits: past the
//! first only headers are sent, and past the second nothing.

use std::rc::Rc;

use ucs::config::Value;
use ucs::log;
use ucs::slab::Key;

use super::Express;
use crate::Config;
use crate::engine::{State, Task, Violation};
use crate::wire::{Ask, Frame, Grant};

/// What keeping a message takes, beside its bytes.
const OVERHEAD: usize = 256;
/// What each peer may always have kept here, and what it starts with.
const MINIMUM: usize = 128 << 10;
/// The most that one grant gives for payloads, and for headers alone.
const MAX_WINDOW: usize = 4 << 20;
const MAX_HEADER_WINDOW: usize = 256 << 10;
/// A peer gets this fraction of what is free, so that many share it evenly.
const SHARE: usize = 8;
/// Less is not worth a round trip.
const MIN_WINDOW: usize = 16 << 10;

/// The longest eager message, header included, by which a peer can overdraw its credit.
pub(super) const MAX_EAGER: usize = 256 << 20;

/// What a sender may do next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Allowance {
    Payload,
    Header,
    /// Send this first.
    Ask(Ask),
    Wait,
}

/// The sender's side. All but the flags are sums since the link began, most of them of costs.
pub(crate) struct Credit {
    /// It has what has been spent.
    pub(crate) express: Rc<Express>,
    /// Up to here, sending needs no thought.
    plenty: u64,
    eager: u64,
    headers: u64,
    ask_from: u64,
    /// The part of `spent` that was not for eager messages.
    spent_otherwise: u64,
    /// What had been spent at the ask that is still unanswered.
    asked_at: Option<u64>,
    /// The last grant gave nothing for payloads.
    is_tight: bool,
}

impl Default for Credit {
    fn default() -> Self {
        let (eager, half) = (MINIMUM as u64, MINIMUM as u64 / 2);
        let (asked_at, is_tight) = (None, false);
        Self {
            express: Rc::default(),
            spent_otherwise: 0,
            plenty: half,
            eager,
            headers: eager,
            ask_from: half,
            asked_at,
            is_tight,
        }
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        self.express.close();
    }
}

#[inline(always)]
pub(super) fn cost_of(len: usize) -> u64 {
    (OVERHEAD + len) as u64
}

impl Credit {
    #[inline(always)]
    fn spent(&self) -> u64 {
        self.express.spent.get()
    }

    #[inline(always)]
    pub(crate) fn is_plenty(&self) -> bool {
        self.spent() < self.plenty
    }

    /// Counts an eager message that carries `len` bytes.
    #[inline(always)]
    pub(crate) fn spend(&mut self, len: usize) {
        self.express.count(len);
    }

    /// Counts an announcement, or a part of a stream.
    #[inline]
    pub(crate) fn spend_otherwise(&mut self, len: usize) {
        self.express.spent.set(self.spent() + cost_of(len));
        self.spent_otherwise += cost_of(len);
    }

    /// The eager messages so far, and their bytes.
    pub(crate) fn eager_totals(&self) -> (u64, u64) {
        let messages = self.express.eager_messages.get();
        (messages, self.spent() - self.spent_otherwise - messages * cost_of(0))
    }

    /// Says whether short messages may skip the queues, for as long as there is plenty.
    #[inline]
    pub(crate) fn set_open(&self, is_open: bool) {
        self.express.open_until(if is_open { self.plenty } else { 0 });
    }

    #[inline]
    pub(crate) fn allowance(&mut self) -> Allowance {
        if self.asked_at.is_none() && self.spent() >= self.ask_from {
            (self.asked_at, self.plenty) = (Some(self.spent()), self.eager);
            Allowance::Ask(Ask { spent: self.spent() })
        } else if self.spent() < self.eager {
            Allowance::Payload
        } else if self.is_tight && self.spent() < self.headers {
            Allowance::Header
        } else {
            Allowance::Wait
        }
    }
}

/// The receiver's side, for one link.
#[derive(Default)]
pub(crate) struct Account {
    held: usize,
    /// The part of its last grant that counts against the worker's budget.
    promised: usize,
    /// A peer that keeps to its grants never begins a message with more than this held.
    allowed: usize,
    /// What it had spent at the ask that we have not answered.
    starved_at: Option<u64>,
}

/// The receiver's side, for a worker.
pub(crate) struct Budget {
    for_payloads: usize,
    for_all: usize,
    held: usize,
    promised: usize,
    starved: Vec<Key>,
    /// What has come free since the starved were last looked at.
    freed: usize,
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
            warned: false,
        }
    }

    /// The windows, for payloads and for all, that `account` can have now.
    fn windows(&self, account: &Account) -> (usize, usize) {
        let taken = self.held.saturating_add(self.promised - account.promised);
        let share = |limit: usize, most: usize| {
            Some((limit.saturating_sub(taken) / SHARE).min(most)).filter(|&w| w >= MIN_WINDOW)
        };
        let least = MINIMUM.saturating_sub(account.held);
        let eager = share(self.for_payloads, MAX_WINDOW).unwrap_or(0).max(least);
        (eager, share(self.for_all, MAX_HEADER_WINDOW).unwrap_or(0).max(eager))
    }
}

impl State {
    /// Asks for more credit if that is due, for a front that never queues a send on the link.
    #[cfg(feature = "capi")]
    pub(crate) fn renew_credit(&mut self, key: Key) {
        if let Some(Allowance::Ask(ask)) =
            self.links.get_mut(key).map(|link| link.credit.allowance())
        {
            self.say(key, Frame::Ask(ask));
        }
    }

    /// Counts a message of `len` bytes that is being kept, and returns its cost.
    #[inline]
    pub(crate) fn charge(&mut self, link: Key, len: usize) -> Result<usize, Violation> {
        let (account, cost) = (&mut self.link(link)?.account, len.saturating_add(OVERHEAD));
        if account.held > account.allowed.max(MINIMUM) || len > MAX_EAGER {
            return Err(Violation("goes beyond its credit"));
        }
        account.held += cost;
        self.budget.held += cost;
        Ok(cost)
    }

    /// A message that [`charge`](Self::charge) counted is gone.
    #[inline]
    pub(crate) fn refund(&mut self, link: Key, cost: usize) {
        self.budget.held -= cost;
        if let Some(link) = self.links.get_mut(link) {
            link.account.held -= cost;
        }
        self.note_freed(cost);
    }

    /// A link has ended, and will not use what it was promised.
    pub(crate) fn close_account(&mut self, account: &Account) {
        self.budget.promised -= account.promised;
        self.note_freed(account.promised);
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
        if self.link(key)?.account.starved_at.replace(spent).is_some() {
            return Err(Violation("asks for credit twice"));
        }
        if !self.grant(key) {
            self.budget.starved.push(key);
            if !std::mem::replace(&mut self.budget.warned, true) {
                let limit = self.context.config().unexpected_headers.to_text();
                log!(
                    Warn,
                    "messages that nothing receives have filled UCX_UNEXPECTED_HEADERS={limit}, \
                     so later ones wait at their senders"
                );
            }
        }
        Ok(())
    }

    /// Answers a link's ask, unless there is nothing to give.
    fn grant(&mut self, key: Key) -> bool {
        let Some(link) = self.links.get_mut(key) else { return true };
        let (account, budget) = (&mut link.account, &mut self.budget);
        let (eager, headers) = budget.windows(account);
        let Some(spent) = account.starved_at.take_if(|_| headers > 0) else { return false };
        let promised = headers.saturating_sub(MINIMUM);
        budget.promised =
            budget.promised - std::mem::replace(&mut account.promised, promised) + promised;
        account.allowed = account.allowed.max(account.held + headers);
        let [eager, headers] = [eager, headers].map(|window| spent.saturating_add(window as u64));
        self.say(key, Frame::Grant(Grant { eager, headers }));
        true
    }

    pub(crate) fn regrant(&mut self) {
        let mut starved = std::mem::take(&mut self.budget.starved);
        starved.retain(|&key| !self.grant(key));
        self.budget.starved = starved;
    }

    pub(crate) fn on_grant(&mut self, key: Key, grant: Grant) -> Result<(), Violation> {
        let link = self.link(key)?;
        let credit = &mut link.credit;
        let asked_at = credit.asked_at.take().ok_or(Violation("grants credit unasked"))?;
        let window = grant.eager.saturating_sub(asked_at);
        credit.eager = credit.eager.max(grant.eager);
        credit.headers = credit.headers.max(grant.headers);
        // While payloads are refused, each message asks again, so that this ends soon.
        (credit.is_tight, credit.ask_from) = (window == 0, asked_at + window / 2 + 1);
        credit.plenty = credit.ask_from.min(credit.eager);
        link.unstall();
        self.work.schedule(Task::Transmit(key));
        Ok(())
    }
}
