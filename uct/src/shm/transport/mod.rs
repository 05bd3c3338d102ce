//! The `shm` interface: its state, and the round of polling.
#![allow(unsafe_code)]

mod channels;
mod send;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ucs::envelope::Format;
use ucs::slab::{Key, Slab};
use ucs::sys::lobby::Lobby;
use ucs::sys::{Descriptor, Namespace, Poller};
use ucs::time::Every;
use ucs::{Result, Status, error};

use super::budget::Budget;
use super::channel::Channel;
use super::express::{Inlet, Sighting};
use super::prefetch::Foresight;
use super::ring::Fetched;
use super::segment::MappedDoorbell;
use super::socket;
use super::watchlist::Watchlist;
use super::{RingSize, ShmConfig};
use crate::interface::direct_access;
use crate::memory::{Span, Target};
use crate::{Atomic, Endpoint, Event, InterfaceParams, RemoteKey, Route, Started, Transport};

pub(crate) const ADDRESS: Format = Format { name: "shm address", magic: *b"UAs", version: 1 };

/// Records taken from one ring in one round, so that a flood cannot starve the other rings.
pub(crate) const RING_BATCH: usize = 16;
/// How often the sockets are looked at, for new and dead peers. Each look is a system call.
const SERVICE_PERIOD: Duration = Duration::from_micros(200);

ucs::record! {
    pub(crate) struct Address {
        /// Socket names hold within a network namespace.
        namespace: Namespace,
        interface: u128,
    }
}

enum Notice {
    /// With the peer's interface, until a `connect` takes the channel.
    Accepted(Option<u128>),
    Writable,
    Closed,
}

pub(crate) struct Shm {
    channels: Slab<Channel>,
    watched: Watchlist,
    foresight: Foresight,
    /// This round's place in `watched`, and the records it has taken there.
    cursor: usize,
    taken: usize,
    /// Whether this round has answered the doorbell and done its chores.
    chores_done: bool,
    /// Set whenever a round has chores besides the doorbell, so that an idle one tests one flag.
    has_chores: bool,
    /// The channel whose last record is to be handed back once it has been used.
    to_publish: Option<Key>,
    notices: VecDeque<(Key, Notice)>,
    doorbell: MappedDoorbell,
    armed: bool,
    blocked: Vec<Key>,
    ending: Vec<Key>,
    unintroduced: Vec<Key>,
    budget: Budget,
    service: Every,
    lobby: Lobby<()>,
    poller: Poller,
    doorbell_file: Descriptor,
    address: Address,
    ring_size: RingSize,
}

impl Shm {
    pub(super) fn new(config: &ShmConfig, params: &InterfaceParams) -> Result<Self> {
        let address = Address { namespace: Namespace::network(), interface: ucs::sys::random() };
        let (doorbell, doorbell_file) = MappedDoorbell::create(params.wakeup)?;
        let poller = Poller::new()?;
        Ok(Self {
            channels: Slab::default(),
            watched: Watchlist::default(),
            foresight: Foresight::new(),
            cursor: 0,
            taken: 0,
            chores_done: false,
            has_chores: false,
            to_publish: None,
            notices: VecDeque::new(),
            doorbell,
            armed: false,
            blocked: Vec::new(),
            ending: Vec::new(),
            unintroduced: Vec::new(),
            budget: Budget::new(config.ring_budget.0),
            service: Every::default(),
            lobby: Lobby::new(socket::bind(address.interface)?, &poller, socket::turn_away)?,
            poller,
            doorbell_file,
            address,
            ring_size: config.ring_size,
        })
    }

    /// The second half of a round. It may add rings to poll, and notices.
    #[inline(never)]
    fn do_chores(&mut self) {
        self.chores_done = true;
        if std::mem::take(&mut self.armed) {
            self.doorbell.get().disarm();
            self.check_sockets();
        }
        let doorbell = self.doorbell.get();
        if doorbell.is_rung() {
            doorbell.answer(self.channels.slots(), |index| {
                if let Some(key) = self.channels.key_at(index)
                    && let Some(channel) = self.channels.get_mut(key)
                {
                    self.watched.add(key, channel);
                }
            });
        }
        self.check_blocked();
        self.ending.retain(|&key| {
            let Some(channel) = self.channels.get_mut(key) else { return false };
            let drained = channel.rx.is_empty();
            if drained {
                self.notices.push_back((key, Notice::Closed));
            } else {
                self.watched.add(key, channel);
            }
            !drained
        });
    }

    #[inline(never)]
    fn finish_chores(&mut self) {
        if self.watched.needs_pruning {
            self.watched.prune(&mut self.channels);
        }
        self.chores_done = false;
        self.has_chores =
            self.watched.needs_pruning || !self.blocked.is_empty() || !self.ending.is_empty();
    }

    #[inline(never)]
    fn next_notice(&mut self) -> Option<Event<'static>> {
        while let Some((key, notice)) = self.notices.pop_front() {
            let (endpoint, Some(_)) = (Endpoint(key), self.channels.get(key)) else { continue };
            return Some(match notice {
                Notice::Accepted(_) => Event::Accepted { endpoint },
                Notice::Writable => Event::Writable { endpoint },
                Notice::Closed => {
                    let error = self.remove(key).and_then(|mut channel| channel.ended.take());
                    Event::Closed {
                        endpoint,
                        error: error.unwrap_or(Status::ConnectionReset.into()),
                    }
                }
            });
        }
        None
    }

    #[inline]
    fn publish(&mut self) {
        if let Some(channel) = self.to_publish.take().and_then(|key| self.channels.get_mut(key)) {
            channel.publish();
        }
    }

    /// See [`Interface::look`](crate::Interface::look).
    #[inline(always)]
    pub(crate) fn look(&mut self) -> Sighting<'_> {
        if self.has_chores || self.doorbell.get().is_rung() {
            return Sighting::Unknown;
        }
        for &key in &self.watched.keys {
            if self.channels.get(key).is_some_and(|channel| channel.rx.watch()) {
                self.foresight.next_line.note_arrival();
                let inlet = self.channels.get_mut(key).map(|channel| Inlet::new(channel, key));
                return inlet.map_or(Sighting::Unknown, Sighting::Messages);
            }
        }
        if self.foresight.has_work() { Sighting::Leisure } else { Sighting::Nothing }
    }

    /// See [`Interface::skim_with`](crate::Interface::skim_with).
    #[inline(always)]
    pub(crate) fn skim(&mut self, mut drain: impl FnMut(Inlet<'_>) -> bool) -> bool {
        if self.has_chores || self.doorbell.get().is_rung() {
            return true;
        }
        let mut needs_polling = false;
        for &key in &self.watched.keys {
            if let Some(channel) = self.channels.get_mut(key).filter(|c| !c.rx.is_empty()) {
                self.foresight.next_line.note_arrival();
                needs_polling |= !drain(Inlet::new(channel, key)) && !channel.rx.is_empty();
            }
        }
        needs_polling
    }

    pub(crate) fn use_spare_time(&mut self) {
        self.foresight.warm_up(&mut self.channels);
    }

    #[cold]
    fn corrupt(&mut self, key: Key) -> Event<'static> {
        self.remove(key);
        let error =
            error!(SharedMemory, "the peer wrote a record that runs past the end of its ring");
        Event::Closed { endpoint: Endpoint(key), error }
    }

    #[inline]
    fn with_memory(
        &mut self,
        endpoint: Endpoint,
        key: &RemoteKey,
        access: impl FnOnce(Span<'_>) -> Result<(), Status>,
    ) -> Result<Started, Status> {
        let channel = self.channels.get(endpoint.0).filter(|channel| channel.ended.is_none());
        channel.ok_or(Status::NotConnected)?;
        let Target::Mapped(attachment) = &key.target else { return Err(Status::InvalidAddress) };
        attachment.with(access).map(|()| Started::Done)
    }
}

// SAFETY: every operation completes before it returns, and keeps no pointer.
unsafe impl Transport for Shm {
    fn address(&self) -> Vec<u8> {
        ADDRESS.pack(&self.address)
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        self.reachable(address).map(|_| Route::Direct)
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let peer = self.reachable(address)?;
        if peer.interface != self.address.interface
            && let Some(key) = self.adopt(peer.interface)
        {
            return Ok(Endpoint(key));
        }
        let key = self.add(Channel::dial(peer.interface, self.ring_size)?)?;
        self.introduce(key).inspect_err(|_| drop(self.remove(key)))?;
        Ok(Endpoint(key))
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.remove(endpoint.0);
    }

    #[inline]
    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        match self.channels.get(endpoint.0) {
            Some(channel) if channel.ended.is_none() && !channel.has_peer_closed() => Ok(()),
            _ => Err(Status::NotConnected),
        }
    }

    #[inline(always)]
    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        self.send(endpoint, id, len, |frame, _| pack(frame))
    }

    direct_access!();

    fn service(&mut self, now: Instant) {
        if self.service.is_due(now, SERVICE_PERIOD) {
            self.check_sockets();
            self.watched.sweep(now, &mut self.channels);
            self.budget.trim(now, &mut self.channels);
            self.has_chores |= self.watched.needs_pruning;
        }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        self.publish();
        loop {
            if !self.notices.is_empty()
                && let Some(event) = self.next_notice()
            {
                return Some(event);
            }
            while let Some(&key) = self.watched.keys.get(self.cursor) {
                if self.taken < RING_BATCH
                    && let Some(channel) = self.channels.get_mut(key)
                {
                    match channel.rx.fetch() {
                        Fetched::Empty => {}
                        Fetched::Record { id, data, publish } => {
                            self.taken += 1;
                            if publish {
                                self.to_publish = Some(key);
                            }
                            // SAFETY: the borrow checker keeps a borrow that one branch returns
                            // alive in all. This restates its true lifetime, that of `self`.
                            let data = unsafe { &*std::ptr::from_ref(data) };
                            return Some(Event::Message { endpoint: Endpoint(key), id, data });
                        }
                        Fetched::Wrapped => {
                            self.taken += 1;
                            channel.publish();
                            continue;
                        }
                        Fetched::Corrupt => return Some(self.corrupt(key)),
                    }
                }
                (self.cursor, self.taken) = (self.cursor + 1, 0);
            }
            if self.chores_done {
                self.finish_chores();
            } else if self.has_chores || self.doorbell.get().is_rung() {
                self.do_chores();
                continue;
            }
            self.cursor = 0;
            return None;
        }
    }

    fn arm(&mut self) -> Result<(), Status> {
        if !self.doorbell.get().may_sleep {
            return Err(Status::Unsupported);
        }
        self.publish();
        self.check_sockets();
        for channel in self.blocked.iter().filter_map(|&key| self.channels.get(key)) {
            // Relaxed: the fence in `Doorbell::arm` orders it.
            channel.tx.memory().flags().waiting.store(1, Ordering::Relaxed);
        }
        (self.armed, self.has_chores) = (true, true);
        self.doorbell.get().arm();
        self.check_blocked();

        if !self.unintroduced.is_empty() {
            self.lobby.wake_soon();
        }
        let mut watched = self.watched.keys.iter().filter_map(|&key| self.channels.get(key));
        let busy = self.doorbell.get().is_rung()
            || watched.any(|channel| !channel.rx.is_empty())
            || !(self.notices.is_empty() && self.ending.is_empty());
        if busy { Err(Status::Busy) } else { Ok(()) }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }
}
