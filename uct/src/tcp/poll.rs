//! A round of polling, and choosing which sockets it reads.
//!
//! One or two *hot* sockets are read directly and left out of the epoll set, which saves a system
//! call per message and the set's work on each delivery. The set is asked in every round while
//! other sockets are busy, and otherwise only as time passes, so that idle TCP peers do not slow
//! a worker's other transports.

use std::time::{Duration, Instant};

use ucs::Error;
use ucs::slab::Key;

use super::Tcp;
use super::connection::{Connection, Origin};
use super::inbound::{Decoded, Read};
use super::silence::{ALARM, Standing};
use super::wire::{Fault, Kind};
use crate::{Endpoint, Event, Ticket};

const MAX_HOT: usize = 2;
/// Frames and reads of one connection in one round, so that a flood cannot starve the others.
const FRAME_BATCH: u32 = 64;
const READ_BATCH: u32 = 8;
/// How often idle sockets are looked at: with connections, and with only the listener.
const IDLE_PERIOD: Duration = Duration::from_micros(20);
const LISTENING_PERIOD: Duration = Duration::from_micros(200);
/// A socket that is quiet for this long stops costing a system call in every round.
const SWEEP_PERIOD: Duration = Duration::from_millis(5);

/// Where the round is.
#[derive(Default)]
pub(super) struct Round {
    /// How many of the readable connections are still to have their turn. `None` between rounds.
    turns: Option<usize>,
    /// How many more events other than frames it may report.
    news: usize,
    frames: u32,
    reads: u32,
    /// The last read of this turn took all there was.
    drained: bool,
}

/// An event without its borrowed bytes.
enum Found {
    Message { id: u8, len: usize },
    Header { id: u8, len: usize },
    Fetched { ticket: Ticket, len: usize },
    Plain(Event<'static>),
}

impl Connection {
    fn has_completions(&self) -> bool {
        self.owed.reported < self.owed.pending.min(self.completed())
    }

    fn has_become_writable(&self) -> bool {
        self.owed.writable && self.is_usable() && self.has_room() && self.requests.has_room()
    }

    fn next_news(&mut self, endpoint: Endpoint) -> Option<Event<'static>> {
        if self.closed {
            None
        } else if std::mem::take(&mut self.owed.accepted) {
            Some(Event::Accepted { endpoint })
        } else if self.has_completions() {
            self.owed.reported = self.completed();
            Some(Event::Completed { endpoint, through: self.owed.reported })
        } else if self.has_become_writable() {
            self.owed.writable = false;
            Some(Event::Writable { endpoint })
        } else {
            None
        }
    }
}

impl Tcp {
    /// After any change to a connection: updates its watch, and queues what the user is owed.
    #[inline]
    pub(super) fn settle(&mut self, key: Key) {
        let Some(connection) = self.connections.get_mut(key) else { return };
        if let Err(error) = connection.watch(&self.poller, key) {
            connection.break_off(error, &mut self.pool);
        }
        if connection.standing == Standing::Clear {
            self.vigil.list(key, &mut connection.standing);
        }
        let has_news = connection.owed.accepted
            || connection.has_completions()
            || connection.has_become_writable();
        if has_news && !std::mem::replace(&mut connection.owed.queued, true) {
            self.news.push_back(key);
            self.busy = true;
        }
        if connection.full {
            (self.cold_activity, self.ask_every_round, self.busy) = (true, true, true);
        }
        if connection.broken.is_some() {
            self.mark_readable(key);
        }
    }

    #[inline]
    pub(super) fn write(&mut self, key: Key) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.write(&mut self.pool);
            self.settle(key);
        }
    }

    #[inline]
    pub(super) fn mark_readable(&mut self, key: Key) {
        if let Some(connection) = self.connections.get_mut(key)
            && !std::mem::replace(&mut connection.readable, true)
        {
            self.readable.push_back(key);
            self.busy = true;
        }
    }

    /// Writes what was gathered, and lets each connection's next send go out at once.
    pub(super) fn write_gathered(&mut self) {
        while let Some(key) = self.touched.pop() {
            if let Some(connection) = self.connections.get_mut(key) {
                (connection.touched, connection.gathering) = (false, false);
                if !connection.full && !connection.outbound.is_empty() {
                    self.write(key);
                }
            }
        }
    }

    pub(super) fn check_sockets(&mut self) {
        for (token, ready) in self.poller.ready() {
            if token == ALARM {
                self.look_for_silence(Instant::now());
                continue;
            }
            let Some(key) = Key::from_bits(token) else {
                self.admit(token);
                continue;
            };
            if ready.write {
                self.write(key);
            }
            if ready.read
                && let Some(connection) = self.connections.get_mut(key)
            {
                connection.check_unread_socket(&self.poller, &mut self.pool);
                self.settle(key);
                self.mark_readable(key);
            }
        }
    }

    pub(super) fn service_sockets(&mut self, now: Instant) {
        let period = if self.connections.is_empty() { LISTENING_PERIOD } else { IDLE_PERIOD };
        if !self.ask_every_round && self.service.is_due(now, period) {
            self.check_sockets();
        }
        if self.sweep.is_due(now, SWEEP_PERIOD) {
            self.ask_every_round = std::mem::take(&mut self.cold_activity);
            self.recently_armed = false;
            self.pool.trim(now);
            self.cool(|connection| !std::mem::take(&mut connection.active));
            if self.vigil.is_due(now) {
                self.look_for_silence(now);
            }
        }
    }

    /// Returns the hot sockets that are `chosen` to the epoll set.
    pub(super) fn cool(&mut self, chosen: impl Fn(&mut Connection) -> bool) {
        for place in (0..self.hot.len()).rev() {
            let key = self.hot[place];
            let connection = self.connections.get_mut(key);
            if connection.is_none_or(|c| chosen(c) && std::mem::take(&mut c.hot)) {
                self.hot.swap_remove(place);
                self.settle(key);
            }
        }
    }

    fn start_round(&mut self) {
        self.write_gathered();
        if std::mem::take(&mut self.armed) || self.ask_every_round {
            self.check_sockets();
        }
        for place in 0..self.hot.len() {
            self.mark_readable(self.hot[place]);
        }
        let news = 2 * self.news.len() + FRAME_BATCH as usize;
        self.round = Round { turns: Some(self.readable.len()), news, ..Round::default() };
    }

    /// Ends the turn of the first readable connection. With `more`, it gets one in the next round.
    fn end_turn(&mut self, more: bool) {
        let turns = self.round.turns.map(|turns| turns.saturating_sub(1));
        self.round = Round { turns, news: self.round.news, ..Round::default() };
        let Some(key) = self.readable.pop_front() else { return };
        let Some(connection) = self.connections.get_mut(key) else { return };
        connection.inbound.release(&mut self.pool);
        connection.readable = more;
        if more {
            self.readable.push_back(key);
        }
    }

    /// Takes one step in the turn of the first readable connection, `key`.
    #[inline]
    fn step(&mut self, key: Key) -> Option<Found> {
        let Some(connection) = self.connections.get_mut(key) else {
            self.end_turn(false);
            return None;
        };
        if !connection.closed && std::mem::take(&mut connection.owed.accepted) {
            return Some(Found::Plain(Event::Accepted { endpoint: Endpoint(key) }));
        }
        if self.round.frames == FRAME_BATCH {
            self.end_turn(true);
            return None;
        }
        match connection.inbound.decode() {
            Ok(Decoded::Frame { kind, id, len }) => {
                self.round.frames += 1;
                match kind {
                    Kind::Message | Kind::Bulk => Some(Found::Message { id, len }),
                    _ => self.handle_control(key, kind, id, len),
                }
            }
            Ok(Decoded::Announced { id, len }) => {
                self.announced = Some(key);
                Some(Found::Header { id, len })
            }
            Ok(Decoded::Landed) => Some(Found::Plain(Event::Landed { endpoint: Endpoint(key) })),
            Ok(Decoded::Incomplete) => self.read(key),
            Err(fault) => self.refuse(key, fault),
        }
    }

    #[inline]
    fn read(&mut self, key: Key) -> Option<Found> {
        let connection = self.connections.get_mut(key)?;
        if self.round.drained || self.round.reads == READ_BATCH {
            let more = !self.round.drained || connection.broken.is_some();
            self.end_turn(more);
            return None;
        }
        self.round.reads += 1;
        let may_merge = connection.origin == Origin::Us && connection.is_usable();
        match connection.read(&self.poller, &mut self.pool) {
            Ok(Read::Nothing) => self.end_turn(false),
            Ok(read) => {
                self.round.drained = read == Read::Some;
                connection.active = true;
                if connection.hot {
                    return None;
                }
                // Cooling a socket for each sleep would cost more than heat saves.
                if self.hot.len() < MAX_HOT && !self.recently_armed && !connection.closed {
                    connection.hot = true;
                    self.hot.push(key);
                } else {
                    (self.cold_activity, self.ask_every_round) = (true, true);
                }
                self.settle(key);
            }
            Err(_) if may_merge && self.merges_from_backlog(key) => {}
            Err(error) => {
                let event = self.fail(key, error);
                self.remove(key);
                return event;
            }
        }
        None
    }

    fn handle_control(&mut self, key: Key, kind: Kind, id: u8, len: usize) -> Option<Found> {
        let connection = self.connections.get_mut(key)?;
        let (body, mut found) = (connection.inbound.body(len), None);
        let handled = match kind {
            Kind::Fault => {
                let error = connection.describe(Fault::reported(id));
                return self.fail(key, error);
            }
            Kind::Invite => {
                connection.accept_invitation();
                Ok(())
            }
            Kind::Reply => {
                connection.requests.answer(body, connection.outbound.written()).map(|ticket| {
                    found = ticket.map(|ticket| Found::Fetched { ticket, len });
                })
            }
            _ => self.responder.serve(kind, body, &mut connection.outbound, &mut self.pool),
        };
        if let Err(fault) = handled {
            return self.refuse(key, fault);
        }
        if connection.broken.is_some() {
            connection.outbound.abandon(&mut self.pool);
        } else if kind == Kind::Invite {
            self.write(key);
        } else {
            self.touch(key);
            self.settle(key);
        }
        found
    }

    /// Closes a connection whose peer broke the protocol, and tells the peer why if it can.
    #[cold]
    fn refuse(&mut self, key: Key, fault: Fault) -> Option<Found> {
        let connection = self.connections.get_mut(key)?;
        if connection.broken.is_none() {
            connection.outbound.push_frame((Kind::Fault, fault as u8), 0, &mut self.pool, |_| 0);
            connection.write(&mut self.pool);
        }
        let error = connection.describe(fault.found());
        self.fail(key, error)
    }

    /// Closes a connection, and returns the first of the events that its user is still owed.
    #[cold]
    fn fail(&mut self, key: Key, error: Error) -> Option<Found> {
        let connection = self.connections.get_mut(key).filter(|connection| !connection.closed)?;
        let endpoint = Endpoint(key);
        let closed = Event::Closed { endpoint, error };
        connection.owed.writable = false;
        let event = match connection.next_news(endpoint) {
            Some(completions) => {
                self.last_words = Some((key, closed));
                completions
            }
            None => closed,
        };
        self.shut_down(key);
        Some(Found::Plain(event))
    }

    fn next_news(&mut self) -> Option<Event<'static>> {
        while let Some(&key) = self.news.front() {
            if let Some(connection) = self.connections.get_mut(key) {
                if let Some(event) = connection.next_news(Endpoint(key)) {
                    return Some(event);
                }
                connection.owed.queued = false;
            }
            self.news.pop_front();
        }
        None
    }

    #[inline(never)]
    pub(super) fn next_event(&mut self) -> Option<Event<'_>> {
        self.announced = None;
        if let Some((_, event)) = self.last_words.take() {
            return Some(event);
        }
        if self.round.turns.is_none() {
            self.start_round();
        }
        let (key, found) = loop {
            if self.round.news > 0
                && let Some(event) = self.next_news()
            {
                self.round.news -= 1;
                return Some(event);
            }
            match self.readable.front().filter(|_| self.round.turns > Some(0)) {
                Some(&key) => {
                    if let Some(found) = self.step(key) {
                        break (key, found);
                    }
                }
                None => {
                    self.write_gathered();
                    self.round.turns = None;
                    self.busy = self.ask_every_round
                        || !(self.hot.is_empty()
                            && self.readable.is_empty()
                            && self.news.is_empty());
                    return None;
                }
            }
        };
        let endpoint = Endpoint(key);
        let inbound = || self.connections.get(key).map(|connection| &connection.inbound);
        Some(match found {
            Found::Message { id, len } => {
                Event::Message { endpoint, id, data: inbound()?.body(len) }
            }
            Found::Header { id, len } => {
                Event::Header { endpoint, id, header: inbound()?.header(), len }
            }
            Found::Fetched { ticket, len } => {
                Event::Fetched { endpoint, ticket, data: inbound()?.body(len) }
            }
            Found::Plain(event) => event,
        })
    }
}
