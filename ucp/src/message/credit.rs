//! The sender's side of [flow control](super::flow).

use std::rc::Rc;

use ucs::slab::Key;

use super::Express;
use super::flow::{MINIMUM, OVERHEAD};
use crate::engine::{State, Task, Violation};
use crate::wire::{Ask, Grant};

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
    bytes: u64,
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
            bytes: eager,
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

    /// Whether a stream may go on, although messages may send only their headers.
    pub(crate) fn allows_bytes(&self) -> bool {
        self.spent() < self.bytes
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

impl State {
    /// Asks for more credit if that is due, for a front that never queues a send on the link.
    #[cfg(feature = "capi")]
    pub(crate) fn renew_credit(&mut self, key: Key) {
        if let Some(Allowance::Ask(ask)) =
            self.links.get_mut(key).map(|link| link.credit.allowance())
        {
            self.say(key, crate::wire::Frame::Ask(ask));
        }
    }

    pub(crate) fn on_grant(&mut self, key: Key, grant: Grant) -> Result<(), Violation> {
        let link = self.link(key)?;
        let credit = &mut link.credit;
        let asked_at = credit.asked_at.take().ok_or(Violation("grants credit unasked"))?;
        let window = grant.eager.saturating_sub(asked_at);
        credit.eager = credit.eager.max(grant.eager);
        credit.bytes = credit.bytes.max(grant.bytes);
        credit.headers = credit.headers.max(grant.headers);
        // While payloads are refused, each message asks again, so that this ends soon.
        (credit.is_tight, credit.ask_from) = (window == 0, asked_at + window / 2 + 1);
        credit.plenty = credit.ask_from.min(credit.eager);
        link.unstall();
        self.work.schedule(Task::Transmit(key));
        Ok(())
    }

    /// What is sent next asks first, and waits for the answer.
    pub(crate) fn on_relief(&mut self, key: Key) -> Result<(), Violation> {
        let link = self.link(key)?;
        let credit = &mut link.credit;
        (credit.is_tight, credit.ask_from, credit.plenty) = (false, 0, 0);
        link.unstall();
        self.work.schedule(Task::Transmit(key));
        Ok(())
    }
}
