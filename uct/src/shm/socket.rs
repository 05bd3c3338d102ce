//! The Unix socket of a channel. It carries one greeting each way, with the descriptors of the
//! shared memory, and then only wake-ups. Its end tells of the peer's death.
//!
//! A greeting waits in the kernel with its descriptors, so messages sent to a peer that has not
//! yet accepted are delivered even if their sender has exited by then.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use ucs::codec::Field;
use ucs::sys::Descriptor;
use ucs::{Error, OsContext, Result, Status, error};

use ucs::sys::lobby::SOCKET_FLAGS;

/// Of the greeting, and of the layout of rings and doorbells.
const VERSION: u8 = 1;
/// In place of a greeting: its sender is out of descriptors.
const TURNED_AWAY: &[u8] = &[VERSION, 0];
/// The user id that the kernel shows for every one that our user namespace does not map.
const UNMAPPED_USER: u32 = 65534;
const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);

ucs::record! {
    /// Comes with the sender's doorbell and, from the side that connects, the channel's rings.
    pub(crate) struct Greeting {
        version: u8,
        may_sleep: u8,
        /// The channel's bit in the sender's doorbell.
        channel: u32,
        /// The id in the sender's address.
        interface: u128,
    }
}

impl Greeting {
    pub(crate) fn new(may_sleep: bool, channel: usize, interface: u128) -> Self {
        Self { version: VERSION, may_sleep: may_sleep.into(), channel: channel as u32, interface }
    }
}

pub(super) enum Received {
    Nothing,
    WakeUp,
    Greeting(Greeting, Vec<OwnedFd>),
}

fn name_of(interface: u128) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("ucr-{interface:032x}").as_bytes())
        .doing("naming a socket")
}

pub(super) fn open() -> Result<Descriptor> {
    Descriptor::open(|| {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None)
    })
    .doing("creating a Unix socket")
}

pub(super) fn bind(interface: u128) -> Result<Descriptor> {
    let socket = open()?;
    net::bind(&socket, &name_of(interface)?).doing("binding a Unix socket")?;
    Ok(socket)
}

/// Whether `interface` listens in our network namespace. It disturbs nobody.
pub(super) fn is_bound(interface: u128) -> bool {
    bind(interface).is_err_and(|error| error.status() == Status::Busy)
}

/// Returns false if the peer's backlog is full for now.
pub(super) fn connect(socket: BorrowedFd<'_>, interface: u128) -> Result<bool> {
    match net::connect(socket, &name_of(interface)?) {
        Ok(()) => check_same_user(socket).map(|()| true),
        Err(Errno::AGAIN) => Ok(false),
        Err(Errno::CONNREFUSED) => {
            Err(error!(Unreachable, "the peer has exited or closed its shm interface"))
        }
        Err(errno) => Err(Error::os("connecting a Unix socket", errno)),
    }
}

/// Socket names are open to every user, and only our own is trusted with our memory.
pub(super) fn check_same_user(socket: BorrowedFd<'_>) -> Result<()> {
    // Not rustix's form, which cannot hold the process id 0 that another PID namespace gives.
    let theirs = peer_user(socket).doing("identifying the peer")?;
    if theirs == rustix::process::geteuid().as_raw() {
        Ok(())
    } else {
        Err(error!(Unreachable, "the peer runs as another user ({theirs})"))
    }
}

/// A user who is not mapped looks like every other such user. But only a file's owner may set
/// this flag on it.
fn check_same_owner(file: &OwnedFd) -> Result<()> {
    let is_unmapped = rustix::process::geteuid().as_raw() == UNMAPPED_USER;
    if is_unmapped && fcntl_setfl(file, OFlags::NOATIME) == Err(Errno::PERM) {
        return Err(error!(Unreachable, "the peer runs as another user"));
    }
    Ok(())
}

#[allow(unsafe_code)]
fn peer_user(socket: BorrowedFd<'_>) -> std::io::Result<u32> {
    use std::os::fd::AsRawFd;
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of::<libc::ucred>() as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` and `len` describe `peer`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } {
        0 => Ok(peer.uid),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Returns false if the user has too many descriptors in flight for now, as happens when many
/// ranks connect before any makes progress.
pub(super) fn greet(
    socket: BorrowedFd<'_>,
    greeting: Greeting,
    files: &[BorrowedFd<'_>],
) -> Result<bool> {
    let mut bytes = [0; Greeting::SIZE];
    greeting.put(&mut &mut bytes[..]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    match net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SEND_FLAGS) {
        Ok(_) => Ok(true),
        Err(Errno::TOOMANYREFS | Errno::AGAIN) => Ok(false),
        // The peer may have said why it has closed.
        Err(errno) => Err(receive(socket).err().unwrap_or_else(|| closed_or(errno))),
    }
}

pub(super) fn turn_away(socket: BorrowedFd<'_>) {
    // A courtesy: the peer sees the connection end either way.
    let _ = net::send(socket, TURNED_AWAY, SEND_FLAGS);
}

pub(super) fn wake(socket: BorrowedFd<'_>) {
    // If it is full the peer will wake anyway, and if it is closed we will hear of that.
    let _ = net::send(socket, &[0], SEND_FLAGS);
}

pub(super) fn receive(socket: BorrowedFd<'_>) -> Result<Received> {
    let mut bytes = [0; 64];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let mut read = || net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
    // A reset is reported once, before what the peer had sent.
    let message =
        match read().or_else(|errno| if errno == Errno::CONNRESET { read() } else { Err(errno) }) {
            Ok(message) => message,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Received::Nothing),
            Err(errno) => return Err(closed_or(errno)),
        };
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Error::os("receiving the peer's shared memory", Errno::MFILE));
    }
    let files = control.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => files.collect(),
        _ => Vec::new(),
    });
    match &bytes[..message.bytes.min(bytes.len())] {
        [] => Err(closed_or(Errno::CONNRESET)),
        [_] => Ok(Received::WakeUp),
        TURNED_AWAY => Err(error!(ExceedsLimit, "the peer is out of descriptors; see `ulimit -n`")),
        bytes => match Greeting::from_exact(bytes) {
            Some(greeting @ Greeting { version: VERSION, .. }) => {
                let files: Vec<_> = files.collect();
                files.iter().try_for_each(check_same_owner)?;
                Ok(Received::Greeting(greeting, files))
            }
            _ => Err(error!(Unsupported, "the peer's greeting is not of shm version {VERSION}")),
        },
    }
}

fn closed_or(errno: Errno) -> Error {
    match errno {
        Errno::CONNRESET | Errno::PIPE => {
            Error::new(Status::ConnectionReset, "the peer has exited or closed the connection")
        }
        _ => Error::os("using a Unix socket", errno),
    }
}
