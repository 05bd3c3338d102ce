//! Turning completions into events, and sleeping.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Error, Status, error};

use super::connection::{Fetch, State};
use super::queues::Queues;
use super::wire::Immediate;
use super::{Lent, Notice, Rc};
use crate::ib::verbs::AsyncEvent;
use crate::{Endpoint, Event, Ticket};

/// Reading asynchronous events takes a system call, and none of them is urgent.
const EVENT_PERIOD: Duration = Duration::from_millis(10);
/// While messages keep coming, sends are reaped in one round of this many.
const REAP_EVERY: u32 = 4;

impl<Q: Queues> Rc<Q> {
    /// Takes a batch of send completions, and says whether more may be waiting.
    #[inline]
    pub(super) fn reap_sends(&mut self) -> bool {
        let Self { queues, connections, by_number, sender, notices, .. } = self;
        queues.poll_sends(|number, outcome| {
            let Some(&key) = by_number.get(&number) else { return };
            let Some(connection) = connections.get_mut(key) else { return };
            let ledger = &mut connection.ledger;
            let count = match outcome {
                Ok(sequence) => sequence.wrapping_sub(ledger.completed as u16),
                Err(error) => return sender.fail(key, connection, error),
            };
            ledger.completed += u64::from(count);
            (sender.free, sender.has_news) = (sender.free + u32::from(count), true);
            let completed = ledger.completed;
            while let Some(held) = ledger.held.pop_front_if(|held| held.sequence <= completed) {
                let (ticket, buffer) = (held.sequence, held.buffer);
                match held.result {
                    Some(result) => {
                        notices.push_back((key, Notice::Fetched { ticket, buffer, result }))
                    }
                    None => sender.pool.give_back(buffer),
                }
            }
            let through = completed.min(ledger.ticketed);
            if through > ledger.noticed {
                ledger.noticed = through;
                notices.push_back((key, Notice::Completed { through }));
            }
            if connection.is_over() {
                sender.end(key, connection);
            }
        })
    }

    /// Takes a batch of receive completions, and says whether more may be waiting.
    #[inline]
    pub(super) fn reap_receives(&mut self) -> bool {
        let Self { queues, connections, by_number, sender, notices, spent, .. } = self;
        let has_more = queues.poll_receives(|number, buffer, outcome| {
            let found =
                by_number.get(&number).and_then(|&key| Some((key, connections.get_mut(key)?)));
            let Some((key, connection)) = found else { return spent.push(buffer) };
            let arrival = match outcome {
                Ok(arrival) => arrival,
                Err(error) => {
                    spent.push(buffer);
                    return sender.fail(key, connection, error);
                }
            };
            let Immediate { id, credits } = Immediate::from_bits(arrival.immediate);
            connection.credits = connection.credits.saturating_add(credits.into());
            sender.has_news |= credits > 0;
            connection.received += u64::from(id.is_some());
            if connection.state != State::Open {
                // The peer's word that it is ready has been lost or overtaken.
                connection.announce(key, notices);
                connection.backoff.is_answered = true;
                if connection.is_over() {
                    sender.end(key, connection);
                }
            }
            match id {
                Some(id) => {
                    notices.push_back((key, Notice::Message { buffer, len: arrival.len, id }))
                }
                None => spent.push(buffer),
            }
        });
        // SAFETY: each was reported just now, and is in no notice.
        spent.drain(..).for_each(|buffer| unsafe { queues.release(buffer) });
        has_more
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        self.connections.iter().map(|(key, _)| key).collect()
    }

    /// Gives the connections that wait what they can now have.
    fn serve_waiting(&mut self) {
        let mut waiting = std::mem::take(&mut self.sender.waiting);
        waiting.retain(|&key| {
            if self.connections.get(key).is_some_and(|connection| connection.owes_credits()) {
                self.return_credits(key);
            }
            let Some(connection) = self.connections.get_mut(key) else { return false };
            let has_credit = connection.credits > 0;
            if connection.state == State::Open
                && (connection.wants_room || connection.wants_credit && has_credit)
                && self.sender.room_for(connection).is_some()
            {
                connection.wants_room = false;
                connection.wants_credit &= !has_credit;
                self.notices.push_back((key, Notice::Writable));
            }
            connection.is_waiting =
                connection.wants_room || connection.wants_credit || connection.owes_credits();
            connection.is_waiting
        });
        self.sender.waiting = waiting;
    }

    /// Does what the completions and operations since the last call have made due.
    #[inline]
    fn follow_up(&mut self) {
        while let Some(key) = self.sender.ending.pop() {
            self.finish(key);
        }
        if std::mem::take(&mut self.sender.has_news) && !self.sender.waiting.is_empty() {
            self.serve_waiting();
        }
        if std::mem::take(&mut self.sender.is_short) {
            for slot in 0..self.connections.slots() {
                self.connections.key_at(slot).into_iter().for_each(|key| self.signal_tail(key));
            }
        }
    }

    #[inline]
    pub(super) fn replenish(&mut self) {
        if let Err(error) = self.queues.replenish() {
            self.break_down(error);
        }
    }

    #[inline]
    fn begin_round(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.look_around(Instant::now(), true);
        }
        self.reap_receives();
        self.rounds = self.rounds.wrapping_add(1);
        if self.sender.is_busy()
            && (self.notices.is_empty() || self.rounds.is_multiple_of(REAP_EVERY))
        {
            self.reap_sends();
        }
        self.follow_up();
    }

    #[inline]
    pub(super) fn take_back(&mut self) {
        match std::mem::take(&mut self.lent) {
            Lent::Nothing => {}
            // SAFETY: the event that showed it borrowed `self`, and so is gone.
            Lent::Received(buffer) => unsafe { self.queues.release(buffer) },
            Lent::Fetched(buffer) => {
                self.sender.pool.give_back(buffer);
                self.sender.has_news = true;
            }
        }
    }

    /// The next notice, whose buffer is lent until [`take_back`](Self::take_back).
    #[inline]
    pub(super) fn pop_notice(&mut self) -> Option<(Key, Notice)> {
        self.notices.pop_front().inspect(|(_, notice)| match *notice {
            Notice::Message { buffer, .. } => self.lent = Lent::Received(buffer),
            Notice::Fetched { buffer, .. } => self.lent = Lent::Fetched(buffer),
            _ => {}
        })
    }

    #[inline]
    pub(super) fn next_event(&mut self) -> Option<Event<'_>> {
        loop {
            self.take_back();
            let left = self.round.unwrap_or_else(|| {
                self.begin_round();
                self.notices.len()
            });
            self.round = left.checked_sub(1);
            let Some((key, notice)) = self.round.and_then(|_| self.pop_notice()) else {
                self.round = None;
                self.replenish();
                return None;
            };
            let endpoint = Endpoint(key);
            let Some(connection) = self.connections.get_mut(key).filter(|c| c.is_visible) else {
                continue;
            };
            return Some(match notice {
                Notice::Message { buffer, len, id } => {
                    (self.recent, connection.owed) = (key, connection.owed.saturating_add(1));
                    if connection.owes_credits() {
                        self.return_credits(key);
                    }
                    // SAFETY: the buffer stays lent until the next call, which ends this borrow.
                    let data = unsafe { self.queues.received(buffer, len) };
                    Event::Message { endpoint, id, data }
                }
                Notice::Fetched { ticket, buffer, result } => {
                    let len = if let Fetch::Bytes(len) = result { len as usize } else { 8 };
                    // SAFETY: its request has completed, and it stays lent as above.
                    let data = unsafe { buffer.bytes(len) };
                    match result {
                        Fetch::Bytes(_) => {}
                        Fetch::Word => self.queues.to_host_order(data),
                        Fetch::HalfWord => self.queues.to_host_order(&mut data[..4]),
                    }
                    to_little_endian(data, result);
                    Event::Fetched { endpoint, ticket: Ticket(ticket), data }
                }
                Notice::Completed { through } => {
                    connection.ledger.delivered = through;
                    Event::Completed { endpoint, through: Ticket(through) }
                }
                Notice::Writable => Event::Writable { endpoint },
                Notice::Accepted => Event::Accepted { endpoint },
                Notice::Closed => {
                    let error = self.connections.remove(key).and_then(|ended| ended.failure);
                    Event::Closed {
                        endpoint,
                        error: error.unwrap_or(Status::ConnectionReset.into()),
                    }
                }
            });
        }
    }

    #[cold]
    fn break_down(&mut self, error: Error) {
        for key in self.keys() {
            self.fail(key, error.clone());
        }
        self.broken = Some(error);
    }

    pub(super) fn fail(&mut self, key: Key, error: Error) {
        if let Some(connection) = self.connections.get_mut(key) {
            self.sender.fail(key, connection, error);
        }
    }

    pub(super) fn read_events(&mut self) {
        for event in self.queues.take_events() {
            let (number, error) = match event {
                AsyncEvent::Failed(number, error) => (number, Some(error)),
                AsyncEvent::Drained(number) => (number, None),
                AsyncEvent::Fatal(error) => {
                    self.break_down(error);
                    continue;
                }
            };
            let Some(&key) = self.by_number.get(&number) else { continue };
            let Some(connection) = self.connections.get_mut(key) else { continue };
            if error.is_none() {
                (connection.is_drained, self.reports_draining) = (true, Some(true));
            }
            let ended = || error!(ConnectionReset, "the adapter ended the connection");
            self.sender.fail(key, connection, error.unwrap_or_else(ended));
        }
    }

    /// Looks at all that is not a completion of a connection.
    pub(super) fn look_around(&mut self, now: Instant, thoroughly: bool) {
        self.read_datagrams();
        if self.event_checks.is_due(now, EVENT_PERIOD) || thoroughly {
            self.read_events();
            self.notice_exits();
        }
        if self.wireup.due.is_some_and(|due| due <= now) {
            self.run_timers(now);
        }
    }

    pub(super) fn prepare_to_sleep(&mut self) -> Result<(), Status> {
        self.take_back();
        self.replenish();
        // Armed before they are looked at, so that whatever comes is either seen or wakes us.
        if let Err(error) = self.queues.arm().and_then(|()| self.wireup.socket.arm()) {
            self.break_down(error);
        }
        self.look_around(Instant::now(), true);
        let has_more = self.reap_receives() | self.reap_sends() | self.wireup.has_more;
        self.follow_up();
        self.replenish();
        if has_more || !self.notices.is_empty() || !self.sender.ending.is_empty() {
            return Err(Status::Busy);
        }
        self.timer.set(self.wireup.due);
        (self.is_armed, self.sender.has_news) = (true, true);
        Ok(())
    }
}

/// Widens an atomic's reply to the eight little-endian bytes that the user is promised.
#[inline]
fn to_little_endian(data: &mut [u8], result: Fetch) {
    let Some(word) = data.first_chunk_mut::<8>() else { return };
    let [a, b, c, d, ..] = *word;
    match result {
        Fetch::Bytes(_) => {}
        Fetch::Word => *word = u64::from_ne_bytes(*word).to_le_bytes(),
        Fetch::HalfWord => *word = u64::from(u32::from_ne_bytes([a, b, c, d])).to_le_bytes(),
    }
}
