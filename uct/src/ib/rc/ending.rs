//! The end of a connection, whether it is closed or fails, and the end of the interface.

use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{Status, log};

use super::connection::{Connection, State};
use super::queues::Queues;
use super::wire::kind;
use super::{Notice, Rc};

/// How long a close waits for an acknowledgement before it leaves that to later progress calls.
/// One takes microseconds, unless the peer is dead or out of receive buffers.
const GRACE: Duration = Duration::from_millis(50);
/// The same within `SULK` of a wait that was in vain, so that a dead host's many connections do
/// not each hold up the caller.
const SHORT_GRACE: Duration = Duration::from_millis(1);
const SULK: Duration = Duration::from_secs(1);
/// How long it waits if it cannot leave that to later, and would lose completed sends.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// How long the adapter has to say that a halted queue pair has drained.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

impl<Q: Queues> Rc<Q> {
    fn reap_all(&mut self) {
        while self.reap_sends() {}
        while self.reap_receives() {}
    }

    /// Stops the queue pair, and collects every receive buffer that it has taken: destroying it
    /// may discard completions, and their buffers would be lost to all connections.
    fn drain(&mut self, key: Key) {
        let Some(connection) = self.connections.get_mut(key).filter(|c| c.remote != 0) else {
            return;
        };
        let halted = connection.pair.as_mut().map(|pair| self.queues.halt(pair));
        let start = Instant::now();
        while halted == Some(Ok(())) && self.reports_draining != Some(false) {
            self.read_events();
            if self.connections.get(key).is_none_or(|connection| connection.is_drained) {
                break;
            }
            if start.elapsed() > DRAIN_TIMEOUT {
                self.reports_draining.get_or_insert(false);
                break;
            }
            std::thread::yield_now();
        }
        self.reap_all();
    }

    /// Destroys the queue pair of a connection that is ending, and tells the user and the peer.
    #[cold]
    pub(super) fn finish(&mut self, key: Key) {
        let Some(connection) = self.connections.get_mut(key).filter(|c| c.pair.is_some()) else {
            return;
        };
        connection.state = State::Ending;
        let has_failed = connection.failure.is_some();
        if has_failed {
            // A peer that has stopped answering may have said why.
            self.read_datagrams();
            self.notice_exits();
        }
        self.drain(key);
        let Some(connection) = self.connections.get_mut(key) else { return };
        connection.pair = None;
        // Nothing of it may be left in a queue once another pair can have its number.
        self.reap_all();
        self.read_events();

        let Some(connection) = self.connections.get_mut(key) else { return };
        self.by_number.remove(&connection.ours.queue_pair);
        self.wireup.accepted.remove(&(connection.peer.token, connection.remote));
        self.sender.free += connection.ledger.outstanding();
        connection.ledger.held.drain(..).for_each(|held| self.sender.pool.give_back(held.buffer));
        self.sender.has_news = true;
        let kind = if has_failed { kind::ABORT } else { kind::CLOSE };
        self.wireup.say_farewell(kind, key, connection, 0);
        if connection.is_visible {
            return self.notices.push_back((key, Notice::Closed));
        }
        let failure = self.connections.remove(key).and_then(|ended| ended.failure);
        if let Some(why) = failure.filter(|why| why.status() != Status::ConnectionReset) {
            log!(Diag, "a connection failed while it was being opened or closed: {why}");
        }
    }

    /// Waits for the peers' adapters to acknowledge what `keys` have posted, for as long as
    /// `must_wait` holds for one of them and at most for `limit`.
    fn await_acknowledgements(
        &mut self,
        keys: &[Key],
        limit: Duration,
        must_wait: impl Fn(&Connection<Q::Pair>) -> bool,
    ) {
        let (start, mut keys) = (Instant::now(), keys.to_vec());
        loop {
            self.reap_all();
            // A peer that has closed too will acknowledge nothing more.
            self.read_datagrams();
            keys.retain(|&key| self.connections.get(key).is_some_and(&must_wait));
            keys.iter().for_each(|&key| self.signal_tail(key));
            if keys.is_empty() {
                return;
            }
            if start.elapsed() > limit {
                self.let_down_at = Some(Instant::now());
                return;
            }
            self.notice_exits();
            if self.is_closing {
                // Peers may be waiting, as we are, for room for their last messages.
                while self.pop_notice().is_some() {
                    self.take_back();
                }
                self.replenish();
            }
            match start.elapsed() < GRACE {
                true => std::thread::yield_now(),
                false => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    /// Leaves the queue pair to deliver its promised sends, unless it would still use the
    /// caller's memory or let the peer use any.
    fn linger(&mut self, key: Key) -> bool {
        let Some(connection) = self.connections.get_mut(key) else { return false };
        let can_linger = connection.has_promises()
            && !connection.ledger.awaits(connection.ledger.borrowing)
            && connection.pair.as_mut().is_some_and(|pair| self.queues.revoke(pair).is_ok());
        if can_linger {
            connection.state = State::Lingering;
            self.wireup.say_farewell(kind::CLOSE, key, connection, connection.promised);
        }
        can_linger
    }

    pub(super) fn close_connection(&mut self, key: Key) {
        let Some(connection) = self.connections.get_mut(key).filter(|c| c.is_visible) else {
            return;
        };
        connection.is_visible = false;
        if connection.pair.is_none() {
            return drop(self.connections.remove(key));
        }
        let limit = self.adapter.config.linger;
        let is_sulking = self.let_down_at.is_some_and(|time| time.elapsed() < SULK);
        let grace = if is_sulking { SHORT_GRACE } else { GRACE };
        self.await_acknowledgements(&[key], grace.min(limit), Connection::has_promises);
        let is_borrowing =
            |c: &Connection<_>| c.has_promises() && c.ledger.awaits(c.ledger.borrowing);
        self.await_acknowledgements(&[key], LAST_CHANCE.min(limit), is_borrowing);
        if !self.linger(key) {
            if let Some(connection) = self.connections.get_mut(key).filter(|c| c.has_promises()) {
                warn_of_loss(connection);
                // The peer then says how many it has missed.
                self.wireup.say_farewell(kind::CLOSE, key, connection, connection.promised);
            }
            self.finish(key);
        }
        // The caller may make no more progress, or exit.
        self.wireup.await_sends();
    }
}

fn warn_of_loss<P>(connection: &Connection<P>) {
    if connection.has_promises() {
        log!(Warn, "closed a connection whose peer did not take its last sends: see UCX_RC_LINGER");
    }
}

impl<Q: Queues> Drop for Rc<Q> {
    fn drop(&mut self) {
        self.is_closing = true;
        self.take_back();
        self.await_acknowledgements(
            &self.keys(),
            self.adapter.config.linger,
            Connection::has_promises,
        );
        for key in self.keys() {
            let Some(mut connection) = self.connections.remove(key) else { continue };
            warn_of_loss(&connection);
            connection.pair = None;
            self.wireup.say_farewell(kind::CLOSE, key, &mut connection, 0);
        }
    }
}
