//! Listeners: sockets on which clients that know no worker address ask to be connected.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::net::{self, sockopt};
use ucs::slab::{Key, Slab};
use ucs::sys::lobby::{Lobby, Verdict};
use ucs::sys::{Descriptor, Poller};
use ucs::time::Every;
use ucs::{OsContext, Result, Status, log};

use super::handshake::{self, Greeting, Partial};
use crate::engine::{Engine, Notice};

/// How often a busy worker looks at these sockets, which takes a system call.
const LOOK_PERIOD: Duration = Duration::from_micros(200);
/// The most requests that wait for the user's answer. More are rejected.
const MAX_UNANSWERED: usize = 4096;

/// A client's request, and the socket on which it waits for the answer. Dropping it rejects it.
pub(crate) struct Petition {
    pub(super) socket: Option<Descriptor>,
    pub(crate) from: SocketAddr,
    pub(super) greeting: Greeting,
    pub(crate) data: Vec<u8>,
}

impl Drop for Petition {
    fn drop(&mut self) {
        self.socket.iter().for_each(handshake::reject);
    }
}

struct Listening {
    lobby: Lobby<Partial>,
    petitions: VecDeque<Petition>,
}

/// The sockets of a worker's listeners and handshakes. A handshake's token is its endpoint's key.
pub(crate) struct Sockets {
    pub(super) poller: Poller,
    listeners: Slab<Listening>,
    pub(super) handshakes: usize,
    look: Every,
}

impl Sockets {
    pub(crate) fn look_soon(&mut self) {
        self.look = Every::default();
    }
}

impl Engine {
    pub(super) fn sockets(&mut self) -> Result<&mut Sockets> {
        self.state.context.check_own()?;
        if self.sockets.is_none() {
            let poller = Poller::new()?;
            self.wake_for(poller.as_fd())?;
            self.sockets = Some(Sockets {
                poller,
                listeners: Slab::default(),
                handshakes: 0,
                look: Every::default(),
            });
        }
        Ok(self.sockets.as_mut().expect("they have just been made"))
    }

    /// Returns the listener, and the address that it has.
    pub(crate) fn listen(&mut self, address: SocketAddr) -> Result<(Key, SocketAddr)> {
        let (socket, action) = (handshake::socket_for(address)?, format!("listening on {address}"));
        sockopt::set_socket_reuseaddr(&socket, true).doing(&action)?;
        net::bind(&socket, &address).doing(&action)?;
        let bound = net::getsockname(&socket).and_then(SocketAddr::try_from).doing(&action)?;
        let sockets = self.sockets()?;
        let lobby = Lobby::new(socket, &sockets.poller, handshake::turn_away)
            .map_err(|error| error.context(&action))?;
        Ok((sockets.listeners.insert(Listening { lobby, petitions: VecDeque::new() }), bound))
    }

    /// Rejects the requests that the user has not taken.
    pub(crate) fn stop_listening(&mut self, listener: Key) {
        if let Some(sockets) = &mut self.sockets
            && let Some(listening) = sockets.listeners.remove(listener)
        {
            listening.lobby.close(&sockets.poller);
        }
    }

    pub(crate) fn next_petition(&mut self, listener: Key) -> Option<Petition> {
        self.sockets.as_mut()?.listeners.get_mut(listener)?.petitions.pop_front()
    }

    /// Returns how many sockets had something.
    pub(crate) fn serve_sockets(&mut self, now: Instant) -> usize {
        let Some(sockets) = self.sockets.as_mut().filter(|s| s.handshakes + s.listeners.len() > 0)
        else {
            return 0;
        };
        if !sockets.look.is_due(now, LOOK_PERIOD) {
            return 0;
        }
        let ready = sockets.poller.ready();
        let serve = |(token, _)| match Key::from_bits(token) {
            Some(endpoint) => self.advance_handshake(endpoint),
            None => self.serve_lobby(token),
        };
        ready.map(serve).count()
    }

    fn serve_lobby(&mut self, token: u64) {
        let Some(Sockets { poller, listeners, .. }) = &mut self.sockets else { return };
        let key =
            listeners.iter().find(|(_, listening)| listening.lobby.owns(token)).map(|(key, _)| key);
        let Some(listening) = key.and_then(|key| listeners.get_mut(key)) else {
            return;
        };
        let admitted = listening.lobby.serve(poller, token, |socket, partial| {
            match partial.read_request(socket) {
                Ok(Some(request)) => Verdict::Admit(request),
                Ok(None) => Verdict::Wait,
                Err(why) => {
                    log!(Diag, "a listener closed a connection: {why}");
                    // The version of our answer tells a client of another what is wrong.
                    if why.status() == Status::Unsupported {
                        handshake::reject(socket);
                    }
                    Verdict::Refuse
                }
            }
        });
        for (socket, (greeting, data)) in admitted {
            let from =
                net::getpeername(&socket).ok().flatten().and_then(|from| from.try_into().ok());
            let Some(from) = from else { continue };
            let petition = Petition { socket: Some(socket), from, greeting, data };
            if listening.petitions.len() < MAX_UNANSWERED {
                listening.petitions.push_back(petition);
                self.state.notices.push_back(Notice::Petition);
            }
        }
    }
}
