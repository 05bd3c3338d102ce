//! The `tcp` interface: its state, and starting operations.
#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::codec::Field;
use ucs::slab::{Key, Slab};
use ucs::sys::Poller;
use ucs::time::Every;
use ucs::{Result, Status, log};

use super::buffer::BufferPool;
use super::connection::{Connection, GATHER_LIMIT};
use super::handshake::{Acquaintance, PartialHello, turn_away};
use super::inbound::Read;
use super::poll::Round;
use super::rma::{Delivery, Responder};
use super::silence::Vigil;
use super::wire::{ADDRESS, Address, AtomicBody, GetBody, Kind, Place};
use super::{NetDevice, Segments, TcpConfig, socket};
use crate::memory::WindowTable;
use crate::{
    Atomic, Endpoint, Event, InterfaceParams, IoVec, RemoteKey, Route, Started, Transport,
};
use ucs::sys::lobby::Lobby;

pub(crate) struct Tcp {
    /// Whether a round has anything to do, so that an idle one tests one flag.
    pub(crate) busy: bool,
    pub(super) connections: Slab<Connection>,
    /// By the token of the peer's interface.
    pub(super) peers: HashMap<u128, Acquaintance>,
    pub(super) round: Round,
    /// Connections that may have an event other than a frame.
    pub(super) news: VecDeque<Key>,
    /// The `Closed` event of a connection whose last completions were just reported.
    pub(super) last_words: Option<(Key, Event<'static>)>,
    pub(super) readable: VecDeque<Key>,
    pub(super) touched: Vec<Key>,
    pub(super) hot: Vec<Key>,
    /// The connection whose header the last poll returned.
    pub(super) announced: Option<Key>,
    pub(super) ask_every_round: bool,
    /// Since the last sweep, a socket that is not hot was busy.
    pub(super) cold_activity: bool,
    pub(super) armed: bool,
    pub(super) recently_armed: bool,
    pub(super) service: Every,
    pub(super) sweep: Every,
    pub(super) vigil: Vigil,
    pub(super) pool: BufferPool,
    pub(super) responder: Responder,
    pub(super) lobby: Lobby<PartialHello>,
    pub(super) poller: Poller,
    pub(super) address: Address,
    pub(super) device: NetDevice,
    pub(super) config: TcpConfig,
}

/// What an operation needs room for.
#[derive(Clone, Copy)]
enum Need {
    Copy,
    Borrow,
    Reply,
}

fn place(key: &RemoteKey, offset: u64) -> Place {
    Place { secret: key.token(), offset }
}

impl Tcp {
    pub(super) fn new(
        device: NetDevice,
        config: &TcpConfig,
        params: &InterfaceParams,
        windows: Arc<WindowTable>,
    ) -> Result<Self> {
        let (listener, bound) = socket::bind(SocketAddr::new(device.ip, 0), config)?;
        let poller = Poller::new()?;
        Ok(Self {
            busy: false,
            connections: Slab::default(),
            peers: HashMap::new(),
            round: Round::default(),
            news: VecDeque::new(),
            last_words: None,
            readable: VecDeque::new(),
            touched: Vec::new(),
            hot: Vec::new(),
            announced: None,
            ask_every_round: false,
            cold_activity: false,
            armed: false,
            recently_armed: false,
            service: Every::default(),
            sweep: Every::default(),
            vigil: Vigil::new(listener.as_fd(), &poller, params.wakeup)?,
            pool: BufferPool::default(),
            responder: Responder::new(windows),
            lobby: Lobby::new(listener, &poller, turn_away)?,
            poller,
            address: Address::new(ucs::sys::random(), bound),
            device,
            config: config.clone(),
        })
    }

    /// Has the connection's queued bytes written by the next start or end of a round.
    #[inline]
    pub(super) fn touch(&mut self, key: Key) {
        if let Some(connection) = self.connections.get_mut(key)
            && !std::mem::replace(&mut connection.touched, true)
        {
            self.touched.push(key);
            self.busy = true;
        }
    }

    /// Queues an operation's frame with `push`, and writes it now unless it is to be gathered.
    #[inline]
    fn start(
        &mut self,
        Endpoint(key): Endpoint,
        need: Need,
        push: impl FnOnce(&mut Connection, &mut BufferPool),
    ) -> Result<Started, Status> {
        let connection = self.connections.get_mut(key).filter(|c| c.is_usable());
        let connection = connection.ok_or(Status::NotConnected)?;
        let has_room = connection.outbound.copied_len() < GATHER_LIMIT
            && match need {
                Need::Copy => true,
                Need::Borrow => !connection.outbound.has_borrowed(),
                Need::Reply => connection.requests.has_room(),
            };
        if !has_room {
            connection.owed.writable = true;
            return Err(Status::NoResource);
        }
        push(connection, &mut self.pool);

        let ticket = connection.outbound.queued();
        let gather = connection.gathering && connection.has_room();
        let write = !gather && !connection.full;
        if write {
            connection.gathering = self.config.gather;
            connection.write(&mut self.pool);
        }
        let done = !matches!(need, Need::Reply) && connection.outbound.written() >= ticket;
        if !done {
            connection.owed.pending = ticket;
        }
        self.touch(key);
        if write {
            self.settle(key);
        }
        Ok(if done { Started::Done } else { Started::Pending(ticket) })
    }

    /// Sends `body`, to which the peer replies with `len` bytes.
    ///
    /// # Safety
    /// The memory in `delivery` stays writable until the operation completes or is abandoned.
    unsafe fn request(
        &mut self,
        endpoint: Endpoint,
        (kind, body): (Kind, impl Field),
        len: usize,
        delivery: Delivery,
    ) -> Result<Started, Status> {
        self.start(endpoint, Need::Reply, |connection, pool| {
            push_record(connection, kind, &body, &[], pool);
            // SAFETY: the caller makes the same promise.
            unsafe { connection.requests.push(connection.outbound.queued(), len, delivery) };
        })
    }

    /// Ends the user's use of a connection. It lingers until the peer closes too.
    pub(super) fn shut_down(&mut self, key: Key) {
        let Some(connection) = self.connections.get_mut(key).filter(|c| !c.closed) else { return };
        connection.shut_down(&mut self.pool);
        self.cool(|connection| connection.closed);
        self.settle(key);
    }

    pub(super) fn remove(&mut self, key: Key) {
        if let Some(connection) = self.connections.remove(key) {
            if let Entry::Occupied(mut known) = self.peers.entry(connection.peer_token) {
                known.get_mut().connections -= 1;
                if known.get().connections == 0 {
                    known.remove();
                }
            }
            connection.close(&self.poller);
        }
    }
}

/// Queues a frame of `record` followed by `data`.
fn push_record<R: Field>(
    connection: &mut Connection,
    kind: Kind,
    record: &R,
    data: &[u8],
    pool: &mut BufferPool,
) {
    connection.outbound.push_frame((kind, 0), R::SIZE + data.len(), pool, |mut body| {
        record.put(&mut body);
        body.copy_from_slice(data);
        usize::MAX
    });
}

// SAFETY: the user's memory is referred to only by a connection's `outbound`, `inbound` and
// `requests`. Each lets go before it reports completion, and all do in `Connection::shut_down`,
// which precedes every `Closed` event.
unsafe impl Transport for Tcp {
    fn address(&self) -> Vec<u8> {
        ADDRESS.pack(&self.address)
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        self.route_to(address).map(|(_, route)| route)
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let (peer, _) = self.route_to(address)?;
        self.adopt_or_dial(peer).map(Endpoint)
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.last_words.take_if(|(key, _)| *key == endpoint.0);
        self.shut_down(endpoint.0);
    }

    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        let connection = self.connections.get(endpoint.0).filter(|c| c.is_usable());
        connection.map(drop).ok_or(Status::NotConnected)
    }

    #[inline(never)]
    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        self.start(endpoint, Need::Copy, |connection, pool| {
            connection.outbound.push_frame((Kind::Message, id), len, pool, pack);
        })
    }

    unsafe fn am_zcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: crate::Segments<'_>,
    ) -> Result<Started, Status> {
        self.start(endpoint, Need::Borrow, |connection, pool| {
            // SAFETY: the caller vouches for `payload`, and `start` found none borrowed.
            unsafe { connection.outbound.push_borrowing((Kind::Bulk, id), header, &payload, pool) };
        })
    }

    unsafe fn land(&mut self, destination: &[IoVec]) -> Result<(), Status> {
        let connection = self.announced.and_then(|key| self.connections.get_mut(key));
        // SAFETY: the caller vouches for `destination`.
        unsafe { connection.ok_or(Status::NoMessage)?.inbound.land(destination) }
    }

    fn put(
        &mut self,
        endpoint: Endpoint,
        data: &[u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        self.start(endpoint, Need::Copy, |connection, pool| {
            connection.unflushed = true;
            push_record(connection, Kind::Put, &place(key, offset), data, pool);
        })
    }

    unsafe fn put_zcopy(
        &mut self,
        endpoint: Endpoint,
        source: crate::Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let mut prefix = [0; Place::SIZE];
        place(key, offset).put(&mut &mut prefix[..]);
        self.start(endpoint, Need::Borrow, |connection, pool| {
            connection.unflushed = true;
            // SAFETY: the caller vouches for `source`, and `start` found none borrowed.
            unsafe { connection.outbound.push_borrowing((Kind::Put, 0), &prefix, &source, pool) };
        })
    }

    fn get(
        &mut self,
        endpoint: Endpoint,
        data: &mut [u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let body = GetBody { place: place(key, offset), len: data.len() as u32 };
        // SAFETY: the delivery names no memory.
        unsafe { self.request(endpoint, (Kind::Get, body), data.len(), Delivery::Event) }
    }

    unsafe fn get_zcopy(
        &mut self,
        endpoint: Endpoint,
        destination: crate::Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let len = IoVec::total_len(&destination);
        let body = GetBody { place: place(key, offset), len: len as u32 };
        // SAFETY: the caller vouches for `destination`.
        unsafe {
            self.request(endpoint, (Kind::Get, body), len, Delivery::Into(destination[..].into()))
        }
    }

    fn atomic(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        previous: Option<&mut u64>,
    ) -> Result<Started, Status> {
        let body = AtomicBody::new(place(key, offset), atomic, previous.is_some());
        if previous.is_some() {
            // SAFETY: the delivery names no memory.
            return unsafe {
                self.request(endpoint, (Kind::Atomic, body), u64::SIZE, Delivery::Event)
            };
        }
        self.start(endpoint, Need::Copy, |connection, pool| {
            connection.unflushed = true;
            push_record(connection, Kind::Atomic, &body, &[], pool);
        })
    }

    fn flush(&mut self, endpoint: Endpoint) -> Result<Started, Status> {
        self.check(endpoint)?;
        if self.connections.get(endpoint.0).is_some_and(|connection| connection.unflushed) {
            let nowhere = Delivery::Into(Segments::new());
            // SAFETY: the delivery names no memory. Its ticket is returned below.
            let _ = unsafe { self.request(endpoint, (Kind::Flush, [0; 0]), 0, nowhere) }?;
        }
        let connection = self.connections.get_mut(endpoint.0).ok_or(Status::NotConnected)?;
        (connection.unflushed, connection.gathering) = (false, false);
        connection.write(&mut self.pool);
        let ticket = connection.outbound.queued();
        let done = connection.completed() >= ticket;
        if !done {
            connection.owed.pending = ticket;
        }
        self.settle(endpoint.0);
        Ok(if done { Started::Done } else { Started::Pending(ticket) })
    }

    fn service(&mut self, now: Instant) {
        self.service_sockets(now);
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.busy { self.next_event() } else { None }
    }

    fn arm(&mut self) -> Result<(), Status> {
        (self.armed, self.recently_armed, self.busy) = (true, true, true);
        self.cool(|_| true);
        self.write_gathered();
        let idle = self.news.is_empty() && self.readable.is_empty() && self.last_words.is_none();
        if idle { Ok(()) } else { Err(Status::Busy) }
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }
}

impl Drop for Tcp {
    /// Waits until completed sends are safe. Once our sockets are closed, any byte from a peer
    /// resets the connection, and the kernel then drops what it has not yet delivered.
    fn drop(&mut self) {
        let start = Instant::now();
        while self.connections.iter().any(|(_, connection)| connection.has_undelivered()) {
            if start.elapsed() >= self.config.linger {
                log!(Warn, "a peer has not read all that was sent to it within UCX_TCP_LINGER");
                return;
            }
            // Reading and discarding lets a peer that is lingering too make room for our bytes.
            let keys: Vec<_> = self.connections.iter().map(|(key, _)| key).collect();
            for key in keys {
                if let Some(connection) = self.connections.get_mut(key) {
                    connection.shut_down(&mut self.pool);
                    while let Ok(Read::Full) = connection.read(&self.poller, &mut self.pool)
                        && start.elapsed() < self.config.linger
                    {}
                }
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
