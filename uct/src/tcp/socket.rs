//! A non-blocking TCP socket: its options, and reading and writing scattered memory.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketType, sockopt};
use ucs::config::Value;
use ucs::sys::{Descriptor, Interest, Poller};
use ucs::{Error, OsContext, Result, error};

use super::TcpConfig;
use crate::IoVec;
use ucs::sys::lobby::SOCKET_FLAGS;

/// The kernel's limits on keepalive times and counts.
const KEEPALIVE_SECONDS: RangeInclusive<u64> = 1..=32767;
const KEEPALIVE_PROBES: RangeInclusive<u32> = 1..=127;

/// `TCP_RTO_MAX_MS`, and the kernel's limits on it. The upper one is its default.
const LONGEST_PAUSE: libc::c_int = 44;
const PAUSE_MILLISECONDS: RangeInclusive<u128> = 1000..=120_000;

/// How the bytes that were written to a socket are faring, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Delivery {
    Done,
    UnderWay,
    /// The kernel has transmitted since the peer's host was last heard, so long ago.
    Unanswered {
        silence: Duration,
    },
}

pub(super) struct Socket {
    fd: Descriptor,
    watched: Interest,
    /// Both ends are on this host.
    local: bool,
    /// It is still under the connect timeout.
    connecting: bool,
    shut: Cell<bool>,
    /// Its pauses between probes of a full window have been limited.
    hurried: Cell<bool>,
}

fn open(address: SocketAddr, config: &TcpConfig) -> Result<Descriptor> {
    let family =
        if address.is_ipv4() { net::AddressFamily::INET } else { net::AddressFamily::INET6 };
    let fd = Descriptor::open(|| net::socket_with(family, SocketType::STREAM, SOCKET_FLAGS, None))
        .doing("creating a TCP socket")?;
    // Accepted sockets inherit all of these from their listener.
    let configure = || {
        sockopt::set_tcp_nodelay(&fd, true)?;
        if config.keep_idle != Duration::MAX {
            let seconds = |time: Duration| {
                let (least, most) = KEEPALIVE_SECONDS.into_inner();
                Duration::from_secs(time.as_secs().clamp(least, most))
            };
            let (least, most) = KEEPALIVE_PROBES.into_inner();
            sockopt::set_socket_keepalive(&fd, true)?;
            sockopt::set_tcp_keepidle(&fd, seconds(config.keep_idle))?;
            sockopt::set_tcp_keepintvl(&fd, seconds(config.keep_interval))?;
            if let Some(count) = config.keep_count.value() {
                sockopt::set_tcp_keepcnt(&fd, count.clamp(least, most))?;
            }
        }
        if let Some(size) = config.send_buffer.value() {
            sockopt::set_socket_send_buffer_size(&fd, size.0.min(i32::MAX as usize))?;
        }
        if let Some(size) = config.receive_buffer.value() {
            sockopt::set_socket_recv_buffer_size(&fd, size.0.min(i32::MAX as usize))?;
        }
        Ok::<_, Errno>(())
    };
    configure().doing("setting TCP options")?;
    if address.ip().is_loopback() {
        // Nothing is congested on loopback, and a pacing algorithm such as BBR costs 10 to 45% of
        // a bare socket's bandwidth with 1 MiB writes. Reno is built into every kernel.
        let _ = sockopt::set_tcp_congestion(&fd, "reno");
    }
    Ok(fd)
}

/// A socket bound to `address` and a free port of the configured range.
pub(super) fn bind(
    mut address: SocketAddr,
    config: &TcpConfig,
) -> Result<(Descriptor, SocketAddr)> {
    let (first, count) = (usize::from(*config.port_range.start()), config.port_range.len());
    // Ranks that start together begin at different ports.
    let skip = ucs::sys::random() as u16 as usize;
    for step in 0..count {
        address.set_port((first + (skip + step) % count) as u16);
        let fd = open(address, config)?;
        sockopt::set_socket_reuseaddr(&fd, true).doing("setting TCP options")?;
        // With address reuse, a clash may show only on listening.
        match net::bind(&fd, &address).and_then(|()| net::listen(&fd, 0)) {
            Ok(()) => {
                let bound = net::getsockname(&fd).and_then(SocketAddr::try_from);
                return Ok((fd, bound.doing("reading a socket's port")?));
            }
            Err(Errno::ADDRINUSE) => {}
            Err(errno) => return Err(Error::os(format_args!("binding to {address}"), errno)),
        }
    }
    let (range, ip) = (config.port_range.to_text(), address.ip());
    Err(error!(Busy, "every port of UCX_TCP_PORT_RANGE={range} is already in use on {ip}"))
}

impl Socket {
    pub(super) fn accepted(fd: Descriptor, peer: Option<SocketAddr>) -> Self {
        let local = peer.is_some_and(|peer| peer.ip().is_loopback());
        let (shut, hurried) = Default::default();
        Self { fd, watched: Interest::NONE, local, connecting: false, shut, hurried }
    }

    /// Starts to connect. The outcome shows on the first write that does not find it busy.
    ///
    /// With a `device`, the connection uses that one or fails, so that rails stay apart.
    pub(super) fn dial(peer: SocketAddr, device: Option<&str>, config: &TcpConfig) -> Result<Self> {
        let fd = open(peer, config)?;
        if let Some(name) = device {
            let (level, option, len) = (libc::SOL_SOCKET, libc::SO_BINDTODEVICE, name.len() as _);
            // SAFETY: it reads `len` bytes of the name. Before Linux 5.7 it needs privileges,
            // and without them the routing table alone chooses the device.
            unsafe { libc::setsockopt(fd.as_raw_fd(), level, option, name.as_ptr().cast(), len) };
        }
        // The kernel keeps this deadline, so it also wakes a sleeping process. 0 means none.
        let timeout = i32::try_from(config.connect_timeout.as_millis()).map_or(0, |ms| ms.max(1));
        sockopt::set_tcp_user_timeout(&fd, timeout as u32).doing("setting TCP options")?;
        match net::connect(&fd, &peer) {
            Ok(()) | Err(Errno::INPROGRESS) => {
                Ok(Self { connecting: true, ..Self::accepted(fd, Some(peer)) })
            }
            Err(errno) => Err(connect_error(peer, errno)),
        }
    }

    pub(super) fn is_connecting(&self) -> bool {
        self.connecting
    }

    pub(super) fn watch(&mut self, poller: &Poller, token: u64, interest: Interest) -> Result<()> {
        if interest != self.watched {
            poller.watch(&self.fd, token, self.watched, interest)?;
            self.watched = interest;
        }
        Ok(())
    }

    /// Closes it, and takes it out of `poller`.
    pub(super) fn close(self, poller: &Poller) {
        if self.watched != Interest::NONE {
            poller.forget(&self.fd);
        }
    }

    pub(super) fn shut_down_writing(&self) {
        self.shut.set(true);
        // Fails only if the connection is already over.
        let _ = net::shutdown(&self.fd, Shutdown::Write);
        // The kernel drops the bytes of a closed socket once its pauses have reached their limit.
        if self.hurried.take() {
            self.limit_pauses(Duration::MAX);
        }
    }

    /// Makes reads end after what has arrived.
    pub(super) fn sever(&self) {
        // Fails only if the connection is already over.
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }

    /// Before Linux 6.15 it does nothing, and the pauses double until they last two minutes.
    fn limit_pauses(&self, longest: Duration) {
        let (least, most) = PAUSE_MILLISECONDS.into_inner();
        let time = longest.as_millis().clamp(least, most) as libc::c_int;
        let (fd, value, len) = (self.fd.as_raw_fd(), (&raw const time).cast(), size_of_val(&time));
        // SAFETY: it reads the `len` bytes of `time`.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, LONGEST_PAUSE, value, len as _) };
    }

    /// The answer to an `ioctl` that counts bytes of the send queue.
    fn count(&self, request: libc::Ioctl) -> libc::c_int {
        let mut bytes: libc::c_int = 0;
        // SAFETY: these requests write one int, or nothing if they fail.
        unsafe { libc::ioctl(self.fd.as_raw_fd(), request, &mut bytes) };
        bytes
    }

    /// Asks the kernel. If the peer's window is full, that is probed at least every `pause`.
    pub(super) fn delivery(&self, pause: Duration) -> Delivery {
        let queued = self.count(libc::TIOCOUTQ);
        if queued == 0 || self.connecting {
            return Delivery::Done;
        }
        // SAFETY: it is all integers, and the kernel writes at most `len` bytes of it.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (out, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(self.fd.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len);
            info
        };
        if info.tcpi_backoff > 0 && !self.shut.get() && !self.hurried.replace(true) {
            self.limit_pauses(pause);
        }
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        // The end of the stream counts as a byte, but not as data.
        let has_sent_since = info.tcpi_last_data_sent < silence || queued == 1 && self.shut.get();
        // One probe may be lost by chance, with minutes until the next.
        if info.tcpi_probes > 1 || info.tcpi_unacked > 0 && has_sent_since {
            Delivery::Unanswered { silence: Duration::from_millis(silence.into()) }
        } else {
            Delivery::UnderWay
        }
    }

    /// Why the connection has failed, if it has and no call has said so yet.
    pub(super) fn take_error(&self) -> Option<Errno> {
        sockopt::socket_error(&self.fd).and_then(|pending| pending).err()
    }

    /// Whether a socket on which nothing is expected has been closed by its peer.
    pub(super) fn has_ended(&self) -> bool {
        !matches!(
            net::recv(&self.fd, &mut [0; 1], RecvFlags::DONTWAIT),
            Err(Errno::AGAIN | Errno::INTR)
        )
    }

    /// Whether resetting the connection now could lose bytes that were written.
    pub(super) fn has_undelivered(&self) -> bool {
        // On one host, sent is delivered, and the acknowledgement may be held back for 40 ms.
        let request = if self.local { libc::SIOCOUTQNSD as _ } else { libc::TIOCOUTQ };
        // The end of the stream counts as a byte. After a reset, nothing more will be delivered.
        self.count(request) > self.shut.get().into() && net::getpeername(&self.fd).is_ok()
    }

    /// Writes what the kernel will take now, which may be nothing.
    ///
    /// # Safety
    /// `parts` are readable.
    #[inline]
    pub(super) unsafe fn write(&mut self, parts: &[IoVec]) -> Result<usize, Errno> {
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        let written = if let [only] = parts {
            // SAFETY: the caller vouches for it.
            net::send(&self.fd, unsafe { std::slice::from_raw_parts(only.base, only.len) }, flags)
        } else {
            // SAFETY: `IoSlice` is guaranteed to be an `iovec`, and only the kernel follows them.
            let parts = unsafe { &*(std::ptr::from_ref(parts) as *const [IoSlice<'_>]) };
            net::sendmsg(&self.fd, parts, &mut Default::default(), flags)
        };
        match written {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            Ok(len) if std::mem::take(&mut self.connecting) => {
                // Left on, it would also end a connection to a live peer that is not reading.
                sockopt::set_tcp_user_timeout(&self.fd, 0).map(|()| len)
            }
            written => written,
        }
    }

    /// Reads what has arrived: `None` if nothing, and `Some(0)` at the end of the stream.
    ///
    /// # Safety
    /// `parts` are writable, and the last is initialised.
    #[inline]
    pub(super) unsafe fn read(&self, parts: &mut [IoVec]) -> Result<Option<usize>, Errno> {
        let read = if let [only] = parts {
            // SAFETY: the caller vouches for it.
            let bytes = unsafe { std::slice::from_raw_parts_mut(only.base, only.len) };
            net::recv(&self.fd, bytes, RecvFlags::DONTWAIT).map(|(len, _)| len)
        } else {
            // SAFETY: `IoSliceMut` is guaranteed to be an `iovec`, and only the kernel follows them.
            let parts = unsafe { &mut *(std::ptr::from_mut(parts) as *mut [IoSliceMut<'_>]) };
            net::recvmsg(&self.fd, parts, &mut Default::default(), RecvFlags::DONTWAIT)
                .map(|message| message.bytes)
        };
        match read {
            Err(Errno::AGAIN | Errno::INTR) => Ok(None),
            read => read.map(Some),
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub(super) fn connect_error(peer: SocketAddr, errno: Errno) -> Error {
    let error = match errno {
        Errno::TIMEDOUT => error!(TimedOut, "no answer within UCX_TCP_CONNECT_TIMEOUT"),
        errno => error!(Unreachable, "{}", std::io::Error::from(errno)),
    };
    error.context(format_args!("connecting to {peer}"))
}
