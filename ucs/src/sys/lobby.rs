//! A listening socket, and the connections on it that have not yet said who they are.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{SocketFlags, accept_with, listen};

use super::{Descriptor, Interest, Poller, wait_readable};
use crate::{OsContext, Result, log};

/// Silent connections that are kept. One more closes the oldest. There is no deadline, since a
/// real peer may connect and then compute for hours before its next progress call.
const MAX_WAITING: usize = 1024;
/// Connections accepted in one call, so that a flood cannot hold up the caller.
const ACCEPT_BATCH: usize = 64;

/// How every socket of the library is opened.
pub const SOCKET_FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

/// What reading from a waiting connection showed.
pub enum Verdict<G> {
    /// It has more to say.
    Wait,
    /// It is to be closed.
    Refuse,
    /// It has said this.
    Admit(G),
}

/// Each waiting connection has a state `S`. Poller tokens below 2<sup>32</sup> are the lobby's.
pub struct Lobby<S> {
    listener: Descriptor,
    /// Given up to turn a peer away when descriptors run out. Left in the backlog, the peer
    /// would wait for ever and keep the listener readable.
    spare: Option<Descriptor>,
    waiting: VecDeque<(Descriptor, S)>,
}

fn token_of(socket: &Descriptor) -> u64 {
    socket.as_raw_fd() as u64
}

impl<S: Default> Lobby<S> {
    /// Listens on a bound socket.
    pub fn new(listener: Descriptor, poller: &Poller) -> Result<Self> {
        listen(&listener, i32::MAX).doing("listening")?;
        poller.watch(&listener, token_of(&listener), Interest::NONE, Interest::READ)?;
        let spare = Descriptor::open(|| fcntl_dupfd_cloexec(&listener, 0))
            .doing("reserving a descriptor")?;
        Ok(Self { listener, spare: Some(spare), waiting: VecDeque::new() })
    }

    /// Whether `token` is that of one of its sockets.
    pub fn owns(&self, token: u64) -> bool {
        let waiting = self.waiting.iter().map(|(socket, _)| socket);
        waiting.chain([&self.listener]).any(|socket| token_of(socket) == token)
    }

    /// Closes its sockets, and takes them out of `poller`.
    pub fn close(self, poller: &Poller) {
        self.waiting.iter().for_each(|(socket, _)| poller.forget(socket));
        poller.forget(&self.listener);
    }

    /// The token to [`serve`](Self::serve) if connections wait to be accepted.
    pub fn backlog_token(&self) -> Option<u64> {
        (wait_readable(&self.listener, Duration::ZERO) == Ok(true))
            .then(|| token_of(&self.listener))
    }

    /// Handles readiness of `token`, and returns the connections that `greet` admitted, which
    /// are no longer in `poller`.
    pub fn serve<G>(
        &mut self,
        poller: &Poller,
        token: u64,
        mut greet: impl FnMut(BorrowedFd<'_>, &mut S) -> Verdict<G>,
    ) -> Vec<(Descriptor, G)> {
        let arrivals: Vec<_> = if token == token_of(&self.listener) {
            let accepted = std::iter::from_fn(|| self.accept(poller)).take(ACCEPT_BATCH);
            accepted.map(|socket| (socket, S::default())).collect()
        } else {
            let place = self.waiting.iter().position(|(socket, _)| token_of(socket) == token);
            place.and_then(|place| self.remove(poller, place)).into_iter().collect()
        };
        let mut admitted = Vec::new();
        for (socket, mut state) in arrivals {
            match greet(socket.as_fd(), &mut state) {
                Verdict::Admit(greeting) => admitted.push((socket, greeting)),
                Verdict::Refuse => {}
                Verdict::Wait => {
                    if self.waiting.len() == MAX_WAITING {
                        self.remove(poller, 0);
                    }
                    match poller.watch(&socket, token_of(&socket), Interest::NONE, Interest::READ) {
                        Ok(()) => self.waiting.push_back((socket, state)),
                        Err(error) => log!(Warn, "turned a peer away: {error}"),
                    }
                }
            }
        }
        admitted
    }

    fn remove(&mut self, poller: &Poller, place: usize) -> Option<(Descriptor, S)> {
        self.waiting.remove(place).inspect(|(socket, _)| poller.forget(socket))
    }

    fn accept(&mut self, poller: &Poller) -> Option<Descriptor> {
        let accepted = Descriptor::open(|| accept_with(&self.listener, SOCKET_FLAGS));
        if matches!(accepted, Err(Errno::MFILE | Errno::NFILE)) {
            // The call fails so even with an empty backlog, which the spare lets us tell.
            self.spare = None;
            let socket = Descriptor::open(|| accept_with(&self.listener, SOCKET_FLAGS)).ok();
            let socket = socket.filter(|_| {
                let made_room = self.remove(poller, 0).is_some();
                if !made_room {
                    log!(Warn, "turned a peer away: out of descriptors; see `ulimit -n`");
                }
                made_room
            });
            self.spare = Descriptor::open(|| fcntl_dupfd_cloexec(&self.listener, 0)).ok();
            return socket;
        }
        accepted.ok()
    }
}
