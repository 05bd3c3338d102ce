//! One connection: its sockets, its two byte streams, and what it owes the user.
//!
//! Acknowledgements ride on data only if both directions use one socket, which is worth a third
//! of the latency. When both sides dial at once they therefore merge, without either waiting:
//!
//! 1. The side with the lower token keeps its socket. It reads from the other's, the *detour*,
//!    and sends [`Kind::Invite`].
//! 2. The other side, once invited and with nothing left to write, ends the detour and writes
//!    to the kept socket from then on.
//! 3. The end of the detour tells the first side to read from its own socket.

use std::net::SocketAddr;

use rustix::io::Errno;
use ucs::slab::Key;
use ucs::sys::{Interest, Poller};
use ucs::{Error, Result, Status, error};

use super::buffer::BufferPool;
use super::inbound::{Inbound, Read};
use super::outbound::Outbound;
use super::rma::Requests;
use super::silence::{Standing, silence_error};
use super::socket::{Socket, connect_error};
use super::wire::Kind;
use crate::Ticket;

/// A burst is written once it reaches this, and senders wait while the kernel refuses as much.
pub(super) const GATHER_LIMIT: usize = 64 << 10;

enum Detour {
    Reading(Socket),
    Writing {
        socket: Socket,
        invited: bool,
    },
    /// All is written, and the peer has yet to read it. If we closed the socket, the kernel would
    /// give up on a peer that computes for some minutes.
    Draining(Socket),
}

/// Who made the connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Us,
    Peer,
    Both,
}

/// What the user is waiting to hear.
#[derive(Default)]
pub(super) struct Owed {
    /// The highest ticket returned as pending, and the highest reported complete.
    pub(super) pending: Ticket,
    pub(super) reported: Ticket,
    /// An operation was refused.
    pub(super) writable: bool,
    /// The connection is in the interface's queue of those with news.
    pub(super) queued: bool,
    pub(super) accepted: bool,
}

pub(super) struct Connection {
    socket: Socket,
    detour: Option<Detour>,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
    pub(super) requests: Requests,
    pub(super) owed: Owed,
    pub(super) origin: Origin,
    pub(super) peer_token: u128,
    peer_address: Option<SocketAddr>,
    /// Writing has failed. What has arrived is still delivered.
    pub(super) broken: Option<Error>,
    /// The user is done with it. It is read until the peer closes too, since closing a socket
    /// with unread bytes resets it, and the kernel then drops what it has not yet sent.
    pub(super) closed: bool,
    /// The kernel took only part of the last write.
    pub(super) full: bool,
    /// It has been written to since the last progress call, so further sends are gathered.
    pub(super) gathering: bool,
    /// It is in the interface's list of those to write at the next progress call.
    pub(super) touched: bool,
    /// It is in the interface's queue of those to read.
    pub(super) readable: bool,
    /// It is read in every round, and not watched for reading.
    pub(super) hot: bool,
    /// It has been read from since the last sweep for idle sockets.
    pub(super) active: bool,
    /// Puts or atomics have been sent since the last flush.
    pub(super) unflushed: bool,
    pub(super) standing: Standing,
}

impl Connection {
    pub(super) fn new(
        socket: Socket,
        origin: Origin,
        peer_token: u128,
        peer_address: Option<SocketAddr>,
    ) -> Self {
        Self {
            socket,
            detour: None,
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            requests: Requests::default(),
            owed: Owed::default(),
            origin,
            peer_token,
            peer_address,
            broken: None,
            closed: false,
            full: false,
            gathering: false,
            touched: false,
            readable: false,
            hot: false,
            active: false,
            unflushed: false,
            standing: Standing::Clear,
        }
    }

    #[inline]
    pub(super) fn is_usable(&self) -> bool {
        !self.closed && self.broken.is_none()
    }

    /// Whether any operation would be accepted now.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.outbound.copied_len() < GATHER_LIMIT && !self.outbound.has_borrowed()
    }

    /// Every operation up to this ticket is complete.
    #[inline]
    pub(super) fn completed(&self) -> Ticket {
        let unanswered = self.requests.oldest().map(|ticket| Ticket(ticket.0 - 1));
        unanswered.map_or(self.outbound.written(), |ticket| ticket.min(self.outbound.written()))
    }

    /// Joins the connection that the peer dialled to the one that we did.
    pub(super) fn merge(&mut self, theirs: Socket, keep_ours: bool, pool: &mut BufferPool) {
        self.origin = Origin::Both;
        self.detour = Some(if keep_ours {
            self.outbound.push_frame((Kind::Invite, 0), 0, pool, |_| 0);
            Detour::Reading(theirs)
        } else {
            Detour::Writing { socket: std::mem::replace(&mut self.socket, theirs), invited: false }
        });
    }

    pub(super) fn accept_invitation(&mut self) {
        if let Some(Detour::Writing { invited, .. }) = &mut self.detour {
            *invited = true;
        } else {
            // The peer has merged this with a dial of ours that had ended. So this must end too,
            // but only after we have read what it carries.
            self.origin = Origin::Both;
            self.socket.shut_down_writing();
        }
    }

    /// Writes what is queued, as far as the kernel takes it.
    #[inline]
    pub(super) fn write(&mut self, pool: &mut BufferPool) {
        if !self.outbound.is_empty() {
            let socket = match &mut self.detour {
                Some(Detour::Writing { socket, .. }) => socket,
                _ => &mut self.socket,
            };
            if let Err(errno) = self.outbound.write(socket, pool) {
                let connecting = socket.is_connecting();
                self.break_off(self.error_of(errno, connecting), pool);
            }
        }
        self.full = !self.outbound.is_empty();
        if !self.full && matches!(self.detour, Some(Detour::Writing { invited: true, .. })) {
            self.leave_detour();
        }
    }

    /// Gives up writing.
    #[cold]
    pub(super) fn break_off(&mut self, error: Error, pool: &mut BufferPool) {
        self.broken.get_or_insert(error);
        self.outbound.abandon(pool);
        self.full = false;
        self.ask_peer_to_end_detour();
    }

    /// Gives up on the peer. Reading yields what has arrived, and then ends with `error`.
    #[cold]
    pub(super) fn sever(&mut self, error: Error, pool: &mut BufferPool) {
        self.break_off(self.describe(error), pool);
        self.sockets().for_each(Socket::sever);
    }

    pub(super) fn sockets(&self) -> impl Iterator<Item = &Socket> {
        let detour = self.detour.as_ref().map(|detour| match detour {
            Detour::Reading(socket) | Detour::Writing { socket, .. } | Detour::Draining(socket) => {
                socket
            }
        });
        detour.into_iter().chain([&self.socket])
    }

    /// We read a detour to its end. A peer that never got our hello has no reason to end it.
    fn ask_peer_to_end_detour(&self) {
        if let Some(Detour::Reading(socket)) = &self.detour {
            socket.shut_down_writing();
        }
    }

    fn leave_detour(&mut self) {
        self.detour = match self.detour.take() {
            Some(Detour::Writing { socket, .. }) => {
                socket.shut_down_writing();
                Some(Detour::Draining(socket))
            }
            other => other,
        };
    }

    /// Looks at the socket that is not being read: gives up writing if it has failed, and closes
    /// a detour that both sides have left.
    pub(super) fn check_unread_socket(&mut self, poller: &Poller, pool: &mut BufferPool) {
        let socket = match &self.detour {
            Some(Detour::Draining(socket)) if socket.has_ended() => return self.end_detour(poller),
            Some(Detour::Writing { socket, .. }) => socket,
            Some(Detour::Reading(_)) => &self.socket,
            Some(Detour::Draining(_)) | None => return,
        };
        if let Some(errno) = socket.take_error() {
            self.break_off(self.error_of(errno, socket.is_connecting()), pool);
        }
    }

    fn end_detour(&mut self, poller: &Poller) {
        if let Some(
            Detour::Reading(socket) | Detour::Writing { socket, .. } | Detour::Draining(socket),
        ) = self.detour.take()
        {
            socket.shut_down_writing();
            socket.close(poller);
        }
    }

    /// Reads once. An error means that the connection is over.
    #[inline]
    pub(super) fn read(&mut self, poller: &Poller, pool: &mut BufferPool) -> Result<Read> {
        let (socket, on_detour) = match &self.detour {
            Some(Detour::Reading(socket)) => (socket, true),
            _ => (&self.socket, false),
        };
        let error = match self.inbound.read(socket, pool) {
            Ok(Read::End) if on_detour && (self.closed || self.inbound.is_between_frames()) => {
                self.end_detour(poller);
                return Ok(Read::Full);
            }
            Ok(Read::End) if self.inbound.is_between_frames() => self
                .describe(error!(ConnectionReset, "the peer has exited or closed the connection")),
            Ok(Read::End) => self
                .describe(error!(ConnectionReset, "the connection ended in the middle of a frame")),
            Ok(Read::Nothing) if self.broken.is_some() && !on_detour => {
                Status::ConnectionReset.into()
            }
            Ok(read) => return Ok(read),
            Err(errno) => self.error_of(errno, socket.is_connecting()),
        };
        Err(self.broken.take().unwrap_or(error))
    }

    #[cold]
    fn error_of(&self, errno: Errno, connecting: bool) -> Error {
        match self.peer_address {
            Some(peer) if connecting => connect_error(peer, errno),
            // A router's complaint ends no connection, but is given as the reason for a timeout.
            _ if matches!(errno, Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH) => {
                self.describe(silence_error())
            }
            _ => self.describe(Error::os("the connection was lost", errno)),
        }
    }

    /// Adds whom `error` is about.
    #[cold]
    pub(super) fn describe(&self, error: Error) -> Error {
        match self.peer_address {
            Some(peer) => error.context(peer),
            None => error,
        }
    }

    /// Makes `poller` watch for what the connection's state now calls for.
    #[inline]
    pub(super) fn watch(&mut self, poller: &Poller, key: Key) -> Result<()> {
        let (read, write, token) = (!self.hot, self.full, key.to_bits());
        let reading = Interest { read, ..Interest::NONE };
        // Nothing else would tell us that a socket which we only write to has been reset.
        let writing = Interest { read: false, write, errors: self.is_usable() };
        let both = Interest { write, ..reading };
        match &mut self.detour {
            None => self.socket.watch(poller, token, both),
            Some(Detour::Reading(socket)) => {
                socket.watch(poller, token, reading)?;
                self.socket.watch(poller, token, writing)
            }
            Some(Detour::Draining(socket)) => {
                socket.watch(poller, token, Interest::READ)?;
                self.socket.watch(poller, token, both)
            }
            Some(Detour::Writing { socket, .. }) => {
                socket.watch(poller, token, writing)?;
                self.socket.watch(poller, token, reading)
            }
        }
    }

    /// Lets go of the user's memory, and tells the peer that nothing more is coming.
    pub(super) fn shut_down(&mut self, pool: &mut BufferPool) {
        (self.closed, self.full) = (true, false);
        self.outbound.abandon(pool);
        self.inbound.abandon();
        self.requests = Requests::default();
        self.socket.shut_down_writing();
        self.leave_detour();
        if self.socket.is_connecting() {
            self.ask_peer_to_end_detour();
        }
    }

    /// Whether closing now could lose bytes that were reported as sent.
    pub(super) fn has_undelivered(&self) -> bool {
        let on_detour = match &self.detour {
            Some(Detour::Writing { socket, .. } | Detour::Draining(socket)) => {
                socket.has_undelivered()
            }
            _ => false,
        };
        on_detour || self.socket.has_undelivered()
    }

    pub(super) fn close(mut self, poller: &Poller) {
        self.end_detour(poller);
        self.socket.close(poller);
    }
}
