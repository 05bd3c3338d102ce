//! Joining two queue pairs through datagrams, and everything else that runs on a timer.
//!
//! The handshake has three steps, since an adapter that sends to a queue pair which is not yet
//! ready soon gives up. Every datagram may be lost, repeated or late.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use ucs::slab::Key;
use ucs::sys::Namespace;
use ucs::{Result, Status, error, log};

use super::connection::{Backoff, Connection, State};
use super::queues::{Link, Queues};
use super::wire::{Address, DATAGRAM, Datagram, Offer, kind};
use super::{Beacon, Notice, Rc};
use crate::ib::Adapter;
use crate::ib::datagram::Datagrams;
use crate::ib::port::Port;

/// Datagrams in one call, so that a flood cannot hold up the caller.
const BATCH: usize = 32;
/// Timers go through every connection, and so run no more often than this.
const TIMER_GRAIN: Duration = Duration::from_millis(5);
/// How long a close is repeated. After that, the peer learns of it from its own probes.
const FAREWELL_PATIENCE: Duration = Duration::from_secs(5);
/// How long one of our requests has to say why the peer's end broke.
const CAUSE_PATIENCE: Duration = Duration::from_secs(2);
/// A little more than the longest pause between repeats.
const CATCH_UP: Duration = Duration::from_millis(1500);
const PACKET_NUMBERS: u32 = (1 << 24) - 1;

pub(super) struct Wireup {
    pub(super) socket: Datagrams,
    pub(super) address: Address,
    pub(super) port: Port,
    /// When the timers must next run.
    pub(super) due: Option<Instant>,
    /// Whether datagrams were left unread.
    pub(super) has_more: bool,
    /// The connections that peers asked for, by their token and their name for it.
    pub(super) accepted: FxHashMap<(u64, u64), Key>,
    /// The closes that have not been acknowledged, by our name for the connection.
    farewells: FxHashMap<u64, (Address, Datagram, Backoff)>,
    /// The interfaces whose beacons have answered since the timers ran, and whether they exist.
    answers: FxHashMap<u64, bool>,
    next_keepalive: Option<Instant>,
    is_catching_up: bool,
    beacon: Arc<Beacon>,
}

impl Wireup {
    pub(super) fn new(adapter: &Adapter, port: Port) -> Result<Self> {
        let socket = Datagrams::new(&adapter.pd, &port, adapter.config.datagrams)?;
        let (beacon, token) = (adapter.beacon(&port)?, ucs::sys::random() as u64);
        beacon.announce(token);
        Ok(Self {
            address: Address {
                token,
                port: port.address,
                wireup: socket.number(),
                beacon: beacon.number,
                namespace: Namespace::pid(),
                pid: std::process::id(),
            },
            socket,
            port,
            due: None,
            has_more: false,
            accepted: FxHashMap::default(),
            farewells: FxHashMap::default(),
            answers: FxHashMap::default(),
            next_keepalive: None,
            is_catching_up: false,
            beacon,
        })
    }

    fn wake_at(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    fn try_send(&mut self, to: &Address, datagram: &Datagram) -> Result<()> {
        let number = if datagram.kind == kind::PROBE { to.beacon } else { to.wireup };
        self.socket.send(&to.port, number, &DATAGRAM.pack(datagram))
    }

    /// One that cannot be sent is as one that is lost.
    fn send(&mut self, to: &Address, datagram: &Datagram) {
        if let Err(why) = self.try_send(to, datagram) {
            log!(Debug, "cannot send a datagram: {why}");
        }
    }

    /// Waits until the adapter has sent every datagram.
    pub(super) fn await_sends(&mut self) {
        if let Err(why) = self.socket.await_sends(0) {
            log!(Diag, "peers may not hear of a close: {why}");
        }
    }

    fn reply(&mut self, to: &Datagram, kind: u8) {
        self.send(&to.from, &to.reply(kind, self.address));
    }

    fn about<P>(&self, kind: u8, key: Key, connection: &Connection<P>) -> Datagram {
        let Connection { peer, remote, ours, .. } = *connection;
        Datagram { offer: ours, ..Datagram::new(kind, self.address, &peer, key.to_bits(), remote) }
    }

    /// Tells the peer, unless it knows, that the connection has ended after so many `messages`.
    pub(super) fn say_farewell<P>(
        &mut self,
        kind: u8,
        key: Key,
        connection: &mut Connection<P>,
        messages: u64,
    ) {
        // Without its name, the peer is told when it repeats its acceptance.
        if !std::mem::replace(&mut connection.is_told, true) && connection.remote != 0 {
            let datagram = Datagram { messages, ..self.about(kind, key, connection) };
            let backoff = Backoff::new(Instant::now());
            self.send(&connection.peer, &datagram);
            self.farewells.insert(key.to_bits(), (connection.peer, datagram, backoff));
            self.wake_at(backoff.due);
        }
    }

    fn repeat_farewells(&mut self, now: Instant, is_lingering: impl Fn(u64) -> bool) {
        let mut farewells = std::mem::take(&mut self.farewells);
        farewells.retain(|&name, (peer, datagram, backoff)| {
            if backoff.has_expired(now) {
                self.send(peer, datagram);
            }
            self.wake_at(backoff.due);
            backoff.silence < FAREWELL_PATIENCE || is_lingering(name)
        });
        self.farewells = farewells;
    }

    /// Whether to probe idle connections now. A probe would break one whose peer lingers, so after
    /// a long absence the peers first get time to deliver their messages and repeat their closes.
    fn is_keepalive_due(&mut self, now: Instant) -> bool {
        let Some(due) = self.next_keepalive.take_if(|due| *due <= now) else { return false };
        self.is_catching_up = !self.is_catching_up && now - due > CATCH_UP;
        self.next_keepalive = self.is_catching_up.then(|| now + CATCH_UP);
        !self.is_catching_up
    }
}

impl Drop for Wireup {
    fn drop(&mut self) {
        self.beacon.withdraw(self.address.token);
        self.await_sends();
    }
}

impl<P> Connection<P> {
    /// Shows the user a connection that a peer asked for, once the peer is known to be ready.
    #[cold]
    pub(super) fn announce(&mut self, key: Key, notices: &mut VecDeque<(Key, Notice)>) {
        if std::mem::take(&mut self.is_unannounced) {
            self.is_visible = true;
            notices.push_back((key, Notice::Accepted));
        }
        if self.state == State::Accepting {
            self.state = State::Open;
        }
    }
}

/// The exponent whose timeout is nearest to `timeout`.
fn timeout_code(timeout: Duration) -> u8 {
    match timeout {
        Duration::MAX => 0,
        _ => (timeout.as_secs_f64() / 4.096e-6).log2().round().clamp(1.0, 31.0) as u8,
    }
}

impl<Q: Queues> Rc<Q> {
    fn add_connection(&mut self, peer: Address) -> Result<Key> {
        self.broken.clone().map_or(Ok(()), Err)?;
        self.wireup.port.reach(&peer.port)?;
        let ((pair, number), now) = (self.queues.create()?, Instant::now());
        let ours = Offer {
            queue_pair: number,
            // Random, so that packets for an earlier owner of the number do not fit.
            first_packet: ucs::sys::random() as u32 & PACKET_NUMBERS,
            window: self.window,
            reads: self.queues.limits().reads,
            flush_address: self.flush_word.buffer(0).range(0).addr,
            flush_key: self.flush_word.rkey(),
        };
        let connection = Connection::new(pair, ours, peer, now);
        self.wireup.wake_at(connection.backoff.due);
        let key = self.connections.insert(connection);
        self.by_number.insert(number, key);
        Ok(key)
    }

    /// Forgets a connection that has never been joined.
    fn discard(&mut self, key: Key) {
        if let Some(connection) = self.connections.remove(key) {
            self.by_number.remove(&connection.ours.queue_pair);
        }
    }

    pub(super) fn request(&mut self, peer: Address) -> Result<Key> {
        let key = self.add_connection(peer)?;
        self.watch_process(&peer).inspect_err(|_| self.discard(key))?;
        let connection = self.connections.get_mut(key).expect("it was just added");
        connection.is_visible = true;
        let request = self.wireup.about(kind::REQUEST, key, connection);
        self.wireup.try_send(&peer, &request).map(|()| key).map_err(|error| {
            self.discard(key);
            error.with_status(Status::Unreachable)
        })
    }

    /// Joins our queue pair to the one that `datagram` offers, and answers.
    fn join(&mut self, key: Key, datagram: &Datagram, state: State, answer: u8) -> Result<()> {
        let connection = self.connections.get_mut(key).ok_or(Status::NotConnected)?;
        let (port, config, theirs) = (&self.wireup.port, &self.adapter.config, datagram.offer);
        if datagram.source == 0 || theirs.queue_pair >> 24 != 0 {
            return Err(error!(Io, "the peer offered a connection that cannot exist"));
        }
        (connection.remote, connection.theirs) = (datagram.source, theirs);
        let link = Link {
            path: port.path_to(&connection.peer.port),
            mtu: port.mtu_to(&connection.peer.port),
            peer: theirs.queue_pair,
            first_sent: connection.ours.first_packet,
            first_received: theirs.first_packet & PACKET_NUMBERS,
            reads: theirs.reads.clamp(1, connection.ours.reads),
            timeout: timeout_code(config.timeout),
            retries: config.retries as u8,
        };
        self.queues.connect(connection.pair.as_mut().ok_or(Status::NotConnected)?, &link)?;
        (connection.state, connection.credits) = (state, theirs.window.into());
        self.sender.has_news = true;
        let answer = self.wireup.about(answer, key, connection);
        self.wireup.send(&datagram.from, &answer);
        Ok(())
    }

    fn accept(&mut self, request: &Datagram) -> Result<()> {
        let name = (request.from.token, request.source);
        // The timer repeats an acceptance that was lost.
        if self.wireup.accepted.contains_key(&name) {
            return Ok(());
        }
        let key = self.add_connection(request.from)?;
        if self.watch_process(&request.from).is_err() {
            self.discard(key);
            return Ok(());
        }
        self.join(key, request, State::Accepting, kind::ACCEPT)
            .inspect_err(|_| self.discard(key))?;
        self.connections.get_mut(key).expect("it was just joined").is_unannounced = true;
        self.wireup.accepted.insert(name, key);
        Ok(())
    }

    #[inline]
    pub(super) fn read_datagrams(&mut self) {
        for _ in 0..BATCH {
            let read = self.wireup.socket.receive(|bytes| DATAGRAM.unpack::<Datagram>(bytes));
            self.wireup.has_more = read.is_some();
            match read {
                None => return,
                Some(Ok(datagram)) if datagram.to == self.wireup.address.token => {
                    self.handle(&datagram)
                }
                Some(Ok(_)) => log!(Debug, "ignored a datagram for an interface that is gone"),
                Some(Err(why)) => log!(Debug, "ignored a datagram: {why}"),
            }
        }
    }

    #[cold]
    fn handle(&mut self, datagram: &Datagram) {
        let Datagram { from, source, target, messages, .. } = *datagram;
        let named = Key::from_bits(target)
            .and_then(|key| Some((key, self.connections.get_mut(key)?)))
            .filter(|(_, known)| {
                known.peer.token == from.token && [0, source].contains(&known.remote)
            });
        match (datagram.kind, named) {
            (kind::REQUEST, _) if self.is_closing => self.wireup.reply(datagram, kind::CLOSE),
            (kind::REQUEST, _) => {
                if let Err(why) = self.accept(datagram) {
                    log!(Warn, "turned a peer away: {why}");
                    self.wireup.reply(datagram, kind::REFUSE);
                }
            }
            (kind::ACCEPT, Some((key, connection))) if connection.state == State::Connecting => {
                if let Err(error) = self.join(key, datagram, State::Open, kind::READY) {
                    self.fail(key, error);
                }
            }
            (kind::ACCEPT, Some(_)) => self.wireup.reply(datagram, kind::READY),
            (kind::ACCEPT, None) => self.wireup.reply(datagram, kind::CLOSE),
            (kind::READY, Some((key, connection))) if connection.state == State::Accepting => {
                connection.announce(key, &mut self.notices);
            }
            (kind::REFUSE, Some((key, connection))) if connection.state == State::Connecting => {
                self.fail(
                    key,
                    error!(Rejected, "the peer could not make a queue pair; its log says why"),
                );
            }
            (kind::CLOSE | kind::ABORT, named) => {
                if let Some((key, connection)) = named {
                    let broke = datagram.kind == kind::ABORT;
                    connection.is_told = true;
                    connection.failure.take_if(|error| error.status() == Status::EndpointTimeout);
                    connection.note_failure(match broke {
                        true => error!(ConnectionReset, "the connection broke at the peer's end"),
                        false => error!(ConnectionReset, "the peer closed the connection"),
                    });
                    if matches!(connection.state, State::Open | State::Accepting) {
                        connection.state = State::Draining { messages, broke };
                        connection.backoff = Backoff::new(Instant::now());
                        self.wireup.wake_at(connection.backoff.due);
                    }
                    if connection.is_over() || !matches!(connection.state, State::Draining { .. }) {
                        self.sender.end(key, connection);
                    }
                }
                self.wireup.reply(datagram, kind::ACKNOWLEDGE);
            }
            (kind::ACKNOWLEDGE, _) => _ = self.wireup.farewells.remove(&target),
            (kind::ALIVE | kind::GONE, Some(_)) => {
                self.wireup.answers.insert(from.token, datagram.kind == kind::ALIVE);
            }
            _ => {}
        }
    }

    #[cold]
    pub(super) fn run_timers(&mut self, now: Instant) {
        self.wireup.due = None;
        self.forget_processes();
        let exists =
            |name| Key::from_bits(name).is_some_and(|key| self.connections.get(key).is_some());
        self.wireup.repeat_farewells(now, exists);
        let (answers, mut probed) =
            (std::mem::take(&mut self.wireup.answers), FxHashSet::default());
        let keepalive = self.wireup.is_keepalive_due(now);
        for key in self.keys() {
            let (wireup, config) = (&mut self.wireup, &self.adapter.config);
            let Some(connection) = self.connections.get_mut(key) else { continue };
            let (peer, ledger) = (connection.peer, &connection.ledger);
            match connection.state {
                State::Connecting | State::Accepting => {
                    let answer = answers.get(&peer.token);
                    connection.backoff.is_answered |= answer.is_some();
                    let has_expired = connection.backoff.has_expired(now);
                    wireup.wake_at(connection.backoff.due);
                    if answer == Some(&false) {
                        connection.is_told = true;
                        self.fail(
                            key,
                            error!(ConnectionReset, "the peer has closed its interface"),
                        );
                    } else if connection.backoff.silence > config.connect_timeout {
                        let why =
                            "the peer's process gave no sign of life within UCX_RC_CONNECT_TIMEOUT";
                        self.fail(key, error!(EndpointTimeout, "{why}"));
                    } else if has_expired {
                        let step = if connection.state == State::Connecting {
                            kind::REQUEST
                        } else {
                            kind::ACCEPT
                        };
                        wireup.send(&peer, &wireup.about(step, key, connection));
                        if probed.insert(peer.token) {
                            wireup.send(&peer, &wireup.about(kind::PROBE, key, connection));
                        }
                    }
                }
                State::Draining { messages, broke } => {
                    let patience = if broke { CAUSE_PATIENCE } else { config.linger };
                    if connection.backoff.has_expired(now) && connection.backoff.silence > patience
                    {
                        if let lost @ 1.. = messages.saturating_sub(connection.received) {
                            let why = format!(
                                "the peer closed the connection, and its last {lost} messages never came"
                            );
                            connection.failure = Some(error!(ConnectionReset, "{why}"));
                        }
                        self.sender.end(key, connection);
                    }
                    wireup.wake_at(connection.backoff.due);
                }
                State::Open | State::Lingering if keepalive && !ledger.awaits(ledger.signaled) => {
                    self.probe(key)
                }
                _ => {}
            }
        }
        let (wireup, interval) = (&mut self.wireup, self.adapter.config.keepalive);
        if !self.connections.is_empty() {
            wireup.next_keepalive = wireup.next_keepalive.or(now.checked_add(interval));
            wireup.next_keepalive.into_iter().for_each(|due| wireup.wake_at(due));
        }
        wireup.due = wireup.due.map(|due| due.max(now + TIMER_GRAIN));
    }
}
