//! The side channel on which the two processes agree on a test, swap addresses and report
//! failure: a line of JSON for each message.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::{PTracer, Pid, set_ptracer};
use serde::{Deserialize, Serialize};
use ucs::sys::wait_readable;
use ucs::{Error, OsContext, Result, Status, error};

use crate::params::Params;

const VERSION: u32 = 1;
const MAX_LINE: usize = 1 << 20;
/// How long a client keeps trying, in case its server was started at the same moment.
const SERVER_START_TIME: Duration = Duration::from_secs(1);
/// How long the peer may take to answer a connect, and to say what it wants.
pub(crate) const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the peer may make no visible progress. Filling gigabytes of buffers is slow.
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a side whose connection broke waits to hear the peer's own account of why.
const EXPLANATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Note {
    Run {
        version: u32,
        params: Params,
    },
    Bytes(Vec<u8>),
    /// The sender has reached the end of a phase.
    Ready,
    /// The sender is still in a phase that the receiver cannot see.
    Alive,
    Failed {
        status: i8,
        why: String,
    },
    Quit,
}

impl Note {
    pub(crate) fn failed(error: &Error) -> Self {
        Self::Failed { status: error.status().code(), why: error.to_string() }
    }

    pub(crate) fn run(params: &Params) -> Self {
        Self::Run { version: VERSION, params: params.clone() }
    }
}

pub(crate) struct Control {
    socket: OwnedFd,
    received: Vec<u8>,
    /// A note that was read too early.
    put_back: Option<Note>,
    peer_failure: Option<Error>,
    /// The peer process, if we started it.
    child: Option<Child>,
}

impl Control {
    fn new(socket: OwnedFd, child: Option<Child>) -> Self {
        Self { socket, received: Vec::new(), put_back: None, peer_failure: None, child }
    }

    /// The two ends of a connection within this process.
    pub(crate) fn pair() -> Result<(Self, Self)> {
        let (one, other) = UnixStream::pair().doing("connecting a thread")?;
        Ok((Self::new(one.into(), None), Self::new(other.into(), None)))
    }

    fn over_tcp(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true).doing("setting up the connection")?;
        stream.set_write_timeout(Some(GREETING_TIMEOUT)).doing("setting up the connection")?;
        Ok(Self::new(stream.into(), None))
    }

    /// Waits for one client, for as long as that takes.
    pub(crate) fn accept(port: u16, ipv6: bool, out: &mut impl Write) -> Result<Self> {
        let any = if ipv6 {
            IpAddr::V6(Ipv6Addr::UNSPECIFIED)
        } else {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED)
        };
        let listener = TcpListener::bind(SocketAddr::new(any, port))
            .doing(format_args!("listening on port {port} (see -p)"))?;
        writeln!(out, "Waiting for connection...").doing("printing")?;
        let (stream, peer) = listener.accept().doing("accepting the client")?;
        writeln!(out, "Accepted connection from {peer}").doing("printing")?;
        Self::over_tcp(stream)
    }

    pub(crate) fn connect(host: &str, port: u16, ipv6: bool) -> Result<Self> {
        let found = (host, port).to_socket_addrs().doing(format_args!("looking up {host:?}"))?;
        let mut addresses: Vec<_> = found.collect();
        addresses.sort_by_key(|address| address.is_ipv6() != ipv6);
        let (start, mut failures) = (Instant::now(), Vec::new());
        while failures.is_empty() || start.elapsed() < SERVER_START_TIME {
            for address in &addresses {
                match TcpStream::connect_timeout(address, GREETING_TIMEOUT) {
                    Ok(stream) => return Self::over_tcp(stream),
                    Err(error) => failures.push(Error::os(
                        format_args!("connecting to the server at {address}"),
                        error,
                    )),
                }
            }
            if addresses.is_empty() {
                return Err(error!(Unreachable, "{host:?} has no address"));
            }
            std::thread::sleep(SERVER_START_TIME / 20);
        }
        Err(failures.swap_remove(0))
    }

    /// Starts this program again as a server, on processor `cpu`.
    pub(crate) fn spawn_peer(cpu: Option<usize>) -> Result<Self> {
        let action = "starting the peer process";
        let (ours, theirs) = UnixStream::pair().doing(action)?;
        ours.set_write_timeout(Some(GREETING_TIMEOUT)).doing(action)?;
        let mut command = Command::new(std::env::current_exe().doing(action)?);
        command.arg("--serve-parent").args(cpu.map(|cpu| format!("-c{cpu}")));
        command.env("UCX_WARN_UNUSED_ENV_VARS", "n");
        let child =
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn().doing(action)?;
        // Yama would keep the child from using cma on us. Without Yama this fails, harmlessly.
        let _ = set_ptracer(PTracer::ProcessID(Pid::from_child(&child)));
        Ok(Self::new(ours.into(), Some(child)))
    }

    pub(crate) fn to_parent() -> Result<Self> {
        let socket = std::io::stdin().as_fd().try_clone_to_owned().doing("using standard input")?;
        Ok(Self::new(socket, None))
    }

    pub(crate) fn send(&mut self, note: &Note) -> Result<()> {
        let mut line = serde_json::to_vec(note).doing("encoding a note")?;
        line.push(b'\n');
        let mut rest = &line[..];
        while !rest.is_empty() {
            let sent = rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL);
            rest = match sent {
                Err(Errno::PIPE | Errno::CONNRESET) => return Err(peer_has_exited()),
                sent => &rest[sent.doing("writing to the peer")?..],
            };
        }
        Ok(())
    }

    /// Reads what has come, and says whether that makes a whole note.
    fn fill(&mut self) -> Result<bool> {
        let mut bytes = [0; 4096];
        while !self.received.contains(&b'\n') {
            match rustix::net::recv(&self.socket, &mut bytes, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                Ok((0, _)) | Err(Errno::CONNRESET) => {
                    return Err(peer_has_exited());
                }
                Ok(_) if self.received.len() > MAX_LINE => {
                    return Err(not_a_peer("its line has no end"));
                }
                Ok((len, _)) => self.received.extend_from_slice(&bytes[..len]),
                Err(errno) => return Err(Error::os("reading from the peer", errno)),
            }
            if !matches!(self.received[0], b'{' | b'"') {
                return Err(not_a_peer("it does not speak JSON"));
            }
        }
        Ok(true)
    }

    /// The next note, if it has come. The peer's failure is an error.
    pub(crate) fn try_receive(&mut self) -> Result<Option<Note>> {
        if self.put_back.is_some() || !self.fill()? {
            return Ok(self.put_back.take());
        }
        let end = self.received.iter().position(|&byte| byte == b'\n').unwrap_or_default();
        let line: Vec<_> = self.received.drain(..=end).collect();
        match serde_json::from_slice(&line).map_err(not_a_peer)? {
            Note::Failed { status, why } => {
                let why = format!("the peer failed: {}", why.replace(char::is_control, " "));
                Err(self
                    .peer_failure
                    .insert(Error::new(Status::from_code(status).unwrap_or(Status::Io), why))
                    .clone())
            }
            Note::Run { version, .. } if version != VERSION => {
                Err(not_a_peer("its version differs"))
            }
            note => Ok(Some(note)),
        }
    }

    /// Makes `note` the next to be received.
    pub(crate) fn put_back(&mut self, note: Note) {
        self.put_back = Some(note);
    }

    /// Tells the peer of our failure. If ours is only that the peer has gone, returns the peer's.
    pub(crate) fn share_failure(&mut self, error: Error) -> Error {
        // The peer may be past hearing.
        let _ = self.send(&Note::failed(&error));
        if !matches!(
            error.status(),
            Status::ConnectionReset | Status::Unreachable | Status::InvalidAddress
        ) {
            return error;
        }
        while self.peer_failure.is_none() {
            match self.receive(EXPLANATION_TIMEOUT) {
                Ok(_) => {}
                Err(gone) if gone.status() == Status::ConnectionReset => return gone,
                Err(_) => break,
            }
        }
        self.peer_failure.take().unwrap_or(error)
    }

    pub(crate) fn receive(&mut self, timeout: Duration) -> Result<Note> {
        let start = Instant::now();
        loop {
            match (self.try_receive()?, timeout.checked_sub(start.elapsed())) {
                (Some(Note::Alive), _) => {}
                (Some(note), _) => return Ok(note),
                (None, Some(left)) => drop(wait_readable(&self.socket, left)?),
                (None, None) => {
                    return Err(error!(TimedOut, "the peer said nothing for {timeout:?}"));
                }
            }
        }
    }
}

fn peer_has_exited() -> Error {
    error!(ConnectionReset, "the peer process has exited")
}

pub(crate) fn not_a_peer(why: impl std::fmt::Display) -> Error {
    error!(InvalidParam, "the peer is not a matching uct_perftest: {why}")
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            // It has nothing to save, and either call fails only if it is gone.
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
