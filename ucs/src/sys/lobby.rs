//! A listening socket, and the connections on it that have not yet said who they are.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{SocketFlags, accept_with, listen};
use rustix::process::{Resource, getrlimit};

use super::{Alarm, Descriptor, Interest, Poller, wait_readable};
use crate::{OsContext, Result, log};

/// Silent connections that are kept. One more closes the oldest. There is no deadline, since a
/// real peer may connect and then compute for hours before its next progress call.
const MAX_WAITING: usize = 1024;
/// As many as are kept when descriptors are scarce.
const MIN_WAITING: usize = 16;
/// Connections accepted in one call, so that a flood cannot hold up the caller.
const ACCEPT_BATCH: usize = 64;
/// So many calls take the kernel's default backlog.
pub const BACKLOG_BATCHES: usize = 4096 / ACCEPT_BATCH;
const RETRY_PERIOD: Duration = Duration::from_millis(20);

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
    /// Tells such a peer why.
    turn_away: fn(BorrowedFd<'_>),
    has_warned: bool,
    alarm: Alarm,
    is_alarm_set: bool,
    waiting: VecDeque<(Descriptor, S)>,
}

fn token_of(socket: &impl AsFd) -> u64 {
    socket.as_fd().as_raw_fd() as u64
}

/// Whether a new socket is in the last eighth of what the process may open. Strangers must leave
/// that to the application, and to peers that come by other ports. The kernel gives the lowest
/// free number, so all below it are in use.
fn is_scarce(socket: &Descriptor) -> bool {
    getrlimit(Resource::Nofile).current.is_some_and(|limit| token_of(socket) >= limit - limit / 8)
}

impl<S: Default> Lobby<S> {
    /// Listens on a bound socket. `turn_away` tells a connection that we are out of descriptors.
    pub fn new(
        listener: Descriptor,
        poller: &Poller,
        turn_away: fn(BorrowedFd<'_>),
    ) -> Result<Self> {
        listen(&listener, i32::MAX).doing("listening")?;
        poller.watch(&listener, token_of(&listener), Interest::NONE, Interest::READ)?;
        let spare = Descriptor::open(|| fcntl_dupfd_cloexec(&listener, 0))
            .doing("reserving a descriptor")?;
        let (spare, alarm, waiting) = (Some(spare), Alarm::new()?, VecDeque::new());
        poller.watch(&alarm, token_of(&alarm), Interest::NONE, Interest::READ)?;
        Ok(Self {
            listener,
            spare,
            turn_away,
            has_warned: false,
            alarm,
            is_alarm_set: false,
            waiting,
        })
    }

    /// Whether `token` is that of one of its sockets.
    pub fn owns(&self, token: u64) -> bool {
        let waiting = self.waiting.iter().map(|(socket, _)| socket);
        waiting.chain([&self.listener]).any(|socket| token_of(socket) == token)
            || token == token_of(&self.alarm)
    }

    /// Closes its sockets, and takes them out of `poller`.
    pub fn close(self, poller: &Poller) {
        self.waiting.iter().for_each(|(socket, _)| poller.forget(socket));
        poller.forget(&self.listener);
        poller.forget(&self.alarm);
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
        if token == token_of(&self.alarm) {
            self.alarm.set(None);
            self.is_alarm_set = false;
            // This fails if it is being watched already.
            let _ = poller.watch(
                &self.listener,
                token_of(&self.listener),
                Interest::NONE,
                Interest::READ,
            );
            return Vec::new();
        }
        let mut admitted = Vec::new();
        // Returns the connection if it has more to say.
        let mut hear = |(socket, mut state): (Descriptor, S)| {
            match greet(socket.as_fd(), &mut state) {
                Verdict::Admit(greeting) => admitted.push((socket, greeting)),
                Verdict::Refuse => {}
                Verdict::Wait => return Some((socket, state)),
            }
            None
        };
        if token != token_of(&self.listener) {
            let place = self.waiting.iter().position(|(socket, _)| token_of(socket) == token);
            let guest = place.and_then(|place| self.remove(poller, place));
            self.seat(poller, guest.and_then(hear));
            return admitted;
        }
        for _ in 0..ACCEPT_BATCH {
            let Some(mut socket) = self.accept(poller) else { break };
            let waiting = self.waiting.len();
            if waiting >= MAX_WAITING || waiting >= MIN_WAITING && is_scarce(&socket) {
                // The oldest may have spoken since it was last heard.
                drop(self.remove(poller, 0).and_then(&mut hear));
                // Taking its number keeps the high ones free.
                socket = Descriptor::open(|| fcntl_dupfd_cloexec(&socket, 0)).unwrap_or(socket);
            }
            self.seat(poller, hear((socket, S::default())));
        }
        admitted
    }

    fn seat(&mut self, poller: &Poller, guest: Option<(Descriptor, S)>) {
        let Some((socket, state)) = guest else { return };
        match poller.watch(&socket, token_of(&socket), Interest::NONE, Interest::READ) {
            Ok(()) => self.waiting.push_back((socket, state)),
            Err(error) => log!(Warn, "turned a peer away: {error}"),
        }
    }

    fn remove(&mut self, poller: &Poller, place: usize) -> Option<(Descriptor, S)> {
        self.waiting.remove(place).inspect(|(socket, _)| poller.forget(socket))
    }

    /// The next connection, unless there is none or no descriptor for it.
    fn accept(&mut self, poller: &Poller) -> Option<Descriptor> {
        let accept = |listener| Descriptor::open(|| accept_with(listener, SOCKET_FLAGS));
        match accept(&self.listener) {
            Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {}
            accepted => return accepted.ok().inspect(|_| self.has_warned = false),
        }
        // The call fails so even with an empty backlog, which the spare lets us tell.
        self.spare = None;
        let socket = match accept(&self.listener) {
            Ok(socket) if self.remove(poller, 0).is_some() => Some(socket),
            Ok(socket) => {
                self.warn("are turned away");
                (self.turn_away)(socket.as_fd());
                None
            }
            Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                self.warn("must wait");
                // Or else it would stay readable, and keep a sleeping process awake.
                poller.forget(&self.listener);
                self.wake_soon();
                None
            }
            Err(_) => None,
        };
        self.spare = Descriptor::open(|| fcntl_dupfd_cloexec(&self.listener, 0)).ok();
        socket
    }

    fn warn(&mut self, fate: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            log!(Warn, "out of descriptors, so new peers {fate}; see `ulimit -n`");
        }
    }

    /// Makes its poller readable in a while, for what no event says can be tried again.
    pub fn wake_soon(&mut self) {
        if !std::mem::replace(&mut self.is_alarm_set, true) {
            self.alarm.set(Some(Instant::now() + RETRY_PERIOD));
        }
    }
}
