//! What a client and a listener say on their socket.
//!
//! The client sends a request, and a server that accepts answers with its worker address. The
//! client then connects as any peer would, by the best path, and says on the socket that it has.
//! The server's endpoint takes the link that the client made. Nothing else uses the socket.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};
use ucs::codec::Field;
use ucs::config::Value;
use ucs::envelope::{Format, OVERHEAD};
use ucs::slab::Key;
use ucs::sys::lobby::SOCKET_FLAGS;
use ucs::sys::{Descriptor, Interest};
use ucs::{Error, OsContext, Result, Status, error};

use super::Petition;
use super::greeting::MAX_ADDRESS;
use crate::address::Card;
use crate::engine::{EndpointState, Engine, TIED, Timer, Way, other_half};

pub(crate) const REQUEST: Format =
    Format { name: "connection request", magic: *b"UCq", version: 1 };
/// Its body is the server's worker address, nothing if it rejects, or `TURNED_AWAY`.
pub(crate) const ANSWER: Format =
    Format { name: "answer of a listener", magic: *b"UCa", version: 1 };
/// The server is out of descriptors.
const TURNED_AWAY: &[u8] = &[0];
const MAX_CLIENT_DATA: usize = 4096;
const WRITABLE: Interest = Interest { write: true, ..Interest::NONE };

ucs::record! {
    /// The front of a request. The client's data follows.
    pub(crate) struct Greeting {
        worker: u128,
        pair: u64,
    }
}

pub(super) fn socket_for(address: SocketAddr) -> Result<Descriptor> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket =
        Descriptor::open(|| net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None))
            .doing("creating a socket")?;
    sockopt::set_socket_keepalive(&socket, true).doing("setting socket options")?;
    Ok(socket)
}

/// Has a connected socket fail once the other host has answered nothing for `limit`. Its user
/// may take longer, since the kernel answers the probes.
fn limit_silence(socket: &Descriptor, limit: Duration) -> Result<()> {
    let Ok(milliseconds) = i32::try_from(limit.as_millis()) else { return Ok(()) };
    let pause = Duration::from_secs((limit.as_secs() / 4).clamp(1, 3600));
    sockopt::set_tcp_keepidle(socket, pause)
        .and_then(|()| sockopt::set_tcp_keepintvl(socket, pause))
        .and_then(|()| sockopt::set_tcp_user_timeout(socket, milliseconds.max(1) as u32))
        .doing("setting socket options")
}

/// Each side writes little and once, so the socket's buffer takes it whole.
fn write(socket: impl AsFd, bytes: &[u8]) -> Result<()> {
    let written = net::send(socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    match written.doing("writing to a listener's socket")? {
        len if len == bytes.len() => Ok(()),
        len => Err(error!(Io, "a listener's socket took only {len} of {} bytes", bytes.len())),
    }
}

fn answer(socket: impl AsFd, address: &[u8]) -> Result<()> {
    let mut packed = Vec::new();
    ANSWER.seal(&mut packed, |out| out.extend(address));
    write(socket, &packed)
}

pub(super) fn reject(socket: impl AsFd) {
    // A client that has gone needs no answer.
    let _ = answer(socket, &[]);
}

pub(super) fn turn_away(socket: BorrowedFd<'_>) {
    // As in `reject`.
    let _ = answer(socket, TURNED_AWAY);
}

pub(super) fn report_linked(socket: &Descriptor) {
    // If the server has gone, the link shows it.
    let _ = write(socket, &[1]);
}

/// As much of an envelope as has arrived.
#[derive(Default)]
pub(super) struct Partial(Vec<u8>);

impl Partial {
    /// The body, once all of it is there.
    fn read(
        &mut self,
        socket: BorrowedFd<'_>,
        format: &Format,
        most: usize,
    ) -> Result<Option<&[u8]>> {
        loop {
            let have = self.0.len();
            let len = if have < OVERHEAD { OVERHEAD } else { format.packed_len(&self.0)? };
            if len > OVERHEAD + most {
                return Err(format.malformed(format_args!("it is longer than {most} bytes")));
            }
            if have == len {
                return format.open(&self.0).map(Some);
            }
            self.0.resize(len, 0);
            let read =
                net::recv(socket, &mut self.0[have..], RecvFlags::DONTWAIT).map(|(len, _)| len);
            self.0.truncate(have + read.unwrap_or(0));
            match read {
                Ok(0) => {
                    return Err(error!(ConnectionReset, "it ended before the {}", format.name));
                }
                Ok(_) => {}
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                Err(errno) => {
                    return Err(Error::os(format_args!("reading the {}", format.name), errno));
                }
            }
        }
    }

    pub(super) fn read_request(
        &mut self,
        socket: BorrowedFd<'_>,
    ) -> Result<Option<(Greeting, Vec<u8>)>> {
        let Some(mut body) = self.read(socket, &REQUEST, Greeting::SIZE + MAX_CLIENT_DATA)? else {
            return Ok(None);
        };
        let greeting = Greeting::take(&mut body).filter(|greeting| greeting.pair & TIED != 0);
        Ok(Some((
            greeting.ok_or_else(|| REQUEST.malformed("it does not say who asks"))?,
            body.to_vec(),
        )))
    }
}

enum Stage {
    /// A client is to send this request once the socket has connected.
    Dialing(Vec<u8>),
    AwaitAnswer(Partial),
    /// A server waits for its client's link, and until the client has it, for the client's word.
    AwaitLink,
}

pub(crate) struct Handshake {
    socket: Option<Descriptor>,
    other: SocketAddr,
    stage: Stage,
}

impl Engine {
    fn add_handshake(
        &mut self,
        mut endpoint: EndpointState,
        handshake: Handshake,
        interest: Interest,
    ) -> Result<Key> {
        let token = self.state.endpoints.next_key().to_bits();
        let sockets = self.sockets()?;
        handshake
            .socket
            .iter()
            .try_for_each(|fd| sockets.poller.watch(fd, token, Interest::NONE, interest))?;
        sockets.handshakes += 1;
        (endpoint.way, endpoint.handles) = (Way::Socket(handshake.into()), 1);
        let key = self.state.endpoints.insert(endpoint);
        self.state.endpoints.list_as_busy(key);
        Ok(key)
    }

    /// Makes a client's endpoint, of which the caller has a handle.
    pub(crate) fn connect_to_listener(&mut self, listener: SocketAddr, data: &[u8]) -> Result<Key> {
        self.connect_from(None, listener, data)
    }

    /// Our address and the other end's, for a client or a server that has just been made.
    #[cfg(feature = "capi")]
    pub(crate) fn socket_addresses(&mut self, key: Key) -> Option<(SocketAddr, SocketAddr)> {
        let handshake = self.handshake(key)?;
        let ours = net::getsockname(handshake.socket.as_ref()?).ok()?;
        Some((ours.try_into().ok()?, handshake.other))
    }

    /// Like [`connect_to_listener`](Self::connect_to_listener), with a socket that is bound first.
    pub(crate) fn connect_from(
        &mut self,
        from: Option<SocketAddr>,
        listener: SocketAddr,
        data: &[u8],
    ) -> Result<Key> {
        if data.len() > MAX_CLIENT_DATA {
            return Err(error!(
                ExceedsLimit,
                "a client's data has at most {MAX_CLIENT_DATA} bytes"
            ));
        }
        let socket = socket_for(listener)?;
        if let Some(from) = from {
            net::bind(&socket, &from).doing(format_args!("binding to {from}"))?;
        }
        match net::connect(&socket, &listener) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(Error::os(format_args!("connecting to {listener}"), errno)),
        }
        let (pair, mut request) = (ucs::sys::random() as u64 & !1 | TIED, Vec::new());
        REQUEST.seal(&mut request, |out| {
            Greeting { worker: self.card.identity.worker, pair }.append_to(out);
            out.extend(data);
        });
        let handshake =
            Handshake { socket: Some(socket), other: listener, stage: Stage::Dialing(request) };
        let key = self.add_handshake(EndpointState::new(None, pair), handshake, WRITABLE)?;
        self.timers.set(self.state.context.config().listener_timeout, Timer::Dial(key));
        Ok(key)
    }

    /// Makes a server's endpoint, of which the caller has a handle.
    pub(crate) fn accept(&mut self, mut petition: Petition) -> Result<Key> {
        let (worker, pair) = (petition.greeting.worker, other_half(petition.greeting.pair));
        let socket =
            petition.socket.take_if(|_| !self.state.endpoints.pairs.contains_key(&(worker, pair)));
        let socket =
            socket.ok_or_else(|| error!(AlreadyExists, "that client is connected already"))?;
        limit_silence(&socket, self.state.context.config().listener_timeout)?;
        answer(&socket, self.address.as_bytes())?;
        let handshake =
            Handshake { socket: Some(socket), other: petition.from, stage: Stage::AwaitLink };
        let key =
            self.add_handshake(EndpointState::new(Some(worker), pair), handshake, Interest::READ)?;
        self.state.endpoints.pairs.insert((worker, pair), key);
        Ok(key)
    }

    pub(super) fn close_handshake(&mut self, handshake: Handshake) {
        if let Some(socket) = handshake.socket {
            self.forget_socket(&socket);
        }
    }

    fn forget_socket(&mut self, socket: &Descriptor) {
        if let Some(sockets) = &mut self.sockets {
            sockets.poller.forget(socket);
            sockets.handshakes -= 1;
        }
    }

    fn handshake(&mut self, key: Key) -> Option<&mut Handshake> {
        match &mut self.state.endpoints.get_mut(key)?.way {
            Way::Socket(handshake) => Some(handshake),
            _ => None,
        }
    }

    /// The socket of an endpoint is ready.
    pub(super) fn advance_handshake(&mut self, key: Key) {
        let Some(other) = self.handshake(key).map(|handshake| handshake.other) else { return };
        if let Err(error) = self.try_handshake(key) {
            self.end_endpoint(key, error.context(format_args!("connecting with {other}")));
        }
    }

    fn try_handshake(&mut self, key: Key) -> Result<()> {
        let endpoint = self.state.endpoints.get_mut(key).ok_or(Status::NotConnected)?;
        let (Way::Socket(handshake), Some(sockets)) = (&mut endpoint.way, &self.sockets) else {
            return Ok(());
        };
        let Some(socket) = &handshake.socket else { return Ok(()) };
        let card = match &mut handshake.stage {
            Stage::Dialing(request) => {
                sockopt::socket_error(socket)
                    .and_then(|pending| pending)
                    .doing("reaching the listener")?;
                if net::getpeername(socket).is_err() {
                    // Only the timer has called, and it is still connecting.
                    return Ok(());
                }
                limit_silence(socket, self.state.context.config().listener_timeout)?;
                write(socket, request)?;
                handshake.stage = Stage::AwaitAnswer(Partial::default());
                return sockets.poller.watch(socket, key.to_bits(), WRITABLE, Interest::READ);
            }
            Stage::AwaitAnswer(partial) => {
                match partial.read(socket.as_fd(), &ANSWER, MAX_ADDRESS)? {
                    None => return Ok(()),
                    Some([]) => return Err(error!(Rejected, "the listener rejected the request")),
                    Some(TURNED_AWAY) => {
                        let why = "the listener is out of descriptors; see `ulimit -n`";
                        return Err(Error::new(Status::ExceedsLimit, why));
                    }
                    Some(address) => Some(Card::unpack(address)?),
                }
            }
            Stage::AwaitLink => match net::recv(socket, &mut [0], RecvFlags::DONTWAIT) {
                Ok((1, _)) => None,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(()),
                Err(errno @ Errno::TIMEDOUT) => {
                    return Err(Error::os("awaiting the client", errno));
                }
                _ => {
                    return Err(error!(
                        ConnectionReset,
                        "the client has gone, or has no path to this worker"
                    ));
                }
            },
        };
        let (socket, pair) =
            (handshake.socket.take().expect("it has just been read"), endpoint.pair);
        endpoint.peer = card.as_ref().map(|card| card.identity.worker).or(endpoint.peer);
        self.forget_socket(&socket);
        let Some(card) = card else {
            self.timers.set(self.state.context.config().listener_timeout, Timer::Dial(key));
            return Ok(());
        };
        self.state.endpoints.pairs.insert((card.identity.worker, pair), key);
        self.race_to_server(key, card, socket)
    }

    /// The server's user may take as long as they like. Only the network is timed.
    pub(crate) fn time_dial(&mut self, key: Key) {
        self.advance_handshake(key);
        let timeout = self.state.context.config().listener_timeout.to_text();
        if let Some(
            Handshake { stage: Stage::Dialing(_), other, .. }
            | Handshake { socket: None, other, .. },
        ) = self.handshake(key)
        {
            let error =
                error!(TimedOut, "{other} did not answer within UCX_CM_CONNECT_TIMEOUT={timeout}");
            self.end_endpoint(key, error);
        }
    }
}
