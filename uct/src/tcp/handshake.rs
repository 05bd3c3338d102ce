//! Making connections, and giving a pair of interfaces one connection where they can share it.
//!
//! The side that dials sends its hello and then frames, without waiting for an answer, so a send
//! completes even while the peer makes no progress.
//!
//! A dial is marked as shared only if its side knows of no connection with that peer. Two open
//! shared dials have therefore crossed, and each side merges them on seeing the other's. If a side
//! has closed its dial by then, the peer's merged connection ends, and the peer is told so.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use ucs::codec::Field;
use ucs::slab::Key;
use ucs::{Result, error, log};

use super::Tcp;
use super::connection::{Connection, Origin};
use super::socket::Socket;
use super::wire::{ADDRESS, Address, Fault, FrameHeader, Hello, Kind, MAGIC, VERSION};
use crate::Route;
use ucs::sys::lobby::{BACKLOG_BATCHES, Verdict};

/// Our connections with one peer, closed ones that still linger included.
#[derive(Default)]
pub(super) struct Acquaintance {
    pub(super) connections: usize,
    /// The latest that both sides may use.
    shared: Option<Key>,
}

/// As much of a hello as has arrived.
pub(super) struct PartialHello {
    bytes: [u8; Hello::SIZE],
    len: usize,
}

impl Default for PartialHello {
    fn default() -> Self {
        Self { bytes: [0; Hello::SIZE], len: 0 }
    }
}

impl PartialHello {
    fn read(&mut self, socket: BorrowedFd<'_>, our_token: u128) -> Verdict<Hello> {
        match net::recv(socket, &mut self.bytes[self.len..], RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN | Errno::INTR) => return Verdict::Wait,
            Ok((0, _)) | Err(_) => return Verdict::Refuse,
            Ok((len, _)) => self.len += len,
        }
        let arrived = &self.bytes[..self.len];
        if arrived.iter().zip(MAGIC).any(|(&byte, magic)| byte != magic) {
            log!(Diag, "closed a TCP connection that does not speak our protocol");
            return Verdict::Refuse;
        }
        let fault = match Hello::from_exact(arrived) {
            _ if arrived.get(MAGIC.len()).is_some_and(|&v| v != VERSION) => Fault::WrongVersion,
            None => return Verdict::Wait,
            Some(hello) if hello.to == our_token => return Verdict::Admit(hello),
            Some(_) => Fault::WrongToken,
        };
        log!(Diag, "closed a TCP connection: {}", fault.found());
        report(socket, fault);
        Verdict::Refuse
    }
}

/// A courtesy: the peer sees the connection end either way.
fn report(socket: BorrowedFd<'_>, fault: Fault) {
    let frame = FrameHeader::new(Kind::Fault, fault as u8, 0).to_bytes();
    let _ = net::send(socket, &frame, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

pub(super) fn turn_away(socket: BorrowedFd<'_>) {
    report(socket, Fault::NoDescriptor);
}

impl Tcp {
    pub(super) fn route_to(&self, address: &[u8]) -> Result<(Address, Route)> {
        let peer: Address = ADDRESS.unpack(address)?;
        let (ours, theirs) = (self.device.ip, peer.socket().ip());
        let same_host = self.address.namespace.check_shared_with(peer.namespace, "network");
        if ours.is_ipv4() != theirs.is_ipv4() {
            Err(error!(
                Unreachable,
                "{ours} and {theirs} are of different families (UCX_TCP_AF_PRIO)"
            ))
        } else if ours.is_loopback() != theirs.is_loopback() {
            Err(error!(Unreachable, "only one of {ours} and {theirs} is a loopback address"))
        } else if let (Err(error), true) =
            (same_host, theirs.is_loopback() || self.device.own_ips.contains(&theirs))
        {
            Err(error.context(format_args!("{theirs} is this host's own address")))
        } else if self.device.is_on_link(theirs) {
            Ok((peer, Route::Direct))
        } else {
            Ok((peer, Route::Routed))
        }
    }

    /// The connection that `peer` has made to us and that we can share, or else a new one.
    pub(super) fn adopt_or_dial(&mut self, peer: Address) -> Result<Key> {
        let known = self.peers.get(&peer.token);
        if let Some(key) = known.and_then(|known| known.shared)
            && let Some(connection) = self.connections.get_mut(key)
            && connection.origin == Origin::Peer
            && connection.is_usable()
        {
            connection.origin = Origin::Both;
            return Ok(key);
        }

        let sharing = known.is_none() && peer.token != self.address.token;
        let hello = Hello {
            magic: MAGIC,
            version: VERSION,
            shared: sharing.into(),
            from: self.address.token,
            to: peer.token,
        };
        let device = (peer.namespace != self.address.namespace).then_some(&*self.device.name);
        let socket = Socket::dial(peer.socket(), device, &self.config)?;
        let mut connection = Connection::new(socket, Origin::Us, peer.token, Some(peer.socket()));
        connection.outbound.push_bytes(Hello::SIZE, &mut self.pool, |mut bytes| {
            hello.put(&mut bytes);
            Hello::SIZE
        });
        connection.write(&mut self.pool);
        if let Some(error) = connection.broken {
            return Err(error);
        }
        Ok(self.add(connection, sharing))
    }

    fn add(&mut self, connection: Connection, sharing: bool) -> Key {
        let known = self.peers.entry(connection.peer_token).or_default();
        let key = self.connections.insert(connection);
        known.connections += 1;
        if sharing {
            known.shared = Some(key);
        }
        self.settle(key);
        key
    }

    /// Admits the dials that wait, and says whether one has merged with the connection `key`,
    /// whose own socket has ended. Admitted later, that dial would pass for a new connection.
    pub(super) fn merges_from_backlog(&mut self, key: Key) -> bool {
        for _ in 0..BACKLOG_BATCHES {
            let Some(token) = self.lobby.backlog_token() else { break };
            self.admit(token);
        }
        self.connections.get(key).is_some_and(|connection| connection.origin == Origin::Both)
    }

    /// Handles readiness of the listener, or of a connection that has not said hello yet.
    pub(super) fn admit(&mut self, token: u64) {
        let ours = self.address.token;
        let admitted =
            self.lobby.serve(&self.poller, token, |socket, hello| hello.read(socket, ours));
        for (fd, hello) in admitted {
            let peer =
                net::getpeername(&fd).ok().flatten().and_then(|a| SocketAddr::try_from(a).ok());
            let (socket, sharing) = (Socket::accepted(fd, peer), hello.shared != 0);
            let key = if let Some(key) =
                self.peers.get(&hello.from).and_then(|known| known.shared).filter(|_| sharing)
                && let Some(connection) = self.connections.get_mut(key)
                && connection.origin == Origin::Us
                && connection.is_usable()
            {
                connection.merge(socket, ours < hello.from, &mut self.pool);
                self.write(key);
                key
            } else {
                let mut connection = Connection::new(socket, Origin::Peer, hello.from, peer);
                connection.owed.accepted = true;
                self.add(connection, sharing)
            };
            self.mark_readable(key);
        }
    }
}
