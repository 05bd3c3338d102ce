//! Level-triggered readiness of many descriptors behind one.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::Descriptor;
use crate::{OsContext, Result};

/// Readiness reports taken in one call. The rest wait for the next.
const BATCH: usize = 64;

/// What a descriptor is watched for. Errors and hang-ups count as both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    /// Bytes to read, or a connection to accept.
    pub read: bool,
    /// Room to write.
    pub write: bool,
    /// Errors and hang-ups, even without the other two.
    pub errors: bool,
}

impl Interest {
    /// Not watched at all.
    pub const NONE: Self = Self { read: false, write: false, errors: false };
    /// Watched for reading alone.
    pub const READ: Self = Self { read: true, ..Self::NONE };
}

/// An epoll set. Its own descriptor is readable while any member is ready.
#[derive(Debug)]
pub struct Poller(Descriptor);

impl Poller {
    /// An empty set.
    pub fn new() -> Result<Self> {
        Descriptor::open(|| epoll::create(CreateFlags::CLOEXEC))
            .map(Self)
            .doing("creating an epoll set")
    }

    /// Changes what `fd` is watched for from `old` to `new`, and has it reported as `token`.
    pub fn watch(&self, fd: impl AsFd, token: u64, old: Interest, new: Interest) -> Result<()> {
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN, new.read);
        flags.set(EventFlags::OUT, new.write);
        let data = EventData::new_u64(token);
        match (old, new) {
            (Interest::NONE, Interest::NONE) => Ok(()),
            (Interest::NONE, _) => epoll::add(&self.0, fd, data, flags),
            (_, Interest::NONE) => epoll::delete(&self.0, fd),
            _ => epoll::modify(&self.0, fd, data, flags),
        }
        .doing("changing an epoll set")
    }

    /// Stops watching `fd`. Closing it is not enough while a child that is about to `exec` holds
    /// a copy.
    pub fn forget(&self, fd: impl AsFd) {
        // Fails only if it was not being watched.
        let _ = epoll::delete(&self.0, fd);
    }

    /// The token and readiness of members that are ready now.
    pub fn ready(&self) -> impl Iterator<Item = (u64, Interest)> + use<> {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let mut ready = [(0, Interest::NONE); BATCH];
        let mut count = 0;
        // With a valid set and no wait, the call cannot fail.
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) {
            count = events.len();
            for (ready, &mut epoll::Event { flags, data, .. }) in ready.iter_mut().zip(events) {
                let has = |flag| flags.intersects(flag | EventFlags::ERR | EventFlags::HUP);
                let readiness = Interest {
                    read: has(EventFlags::IN),
                    write: has(EventFlags::OUT),
                    errors: has(EventFlags::empty()),
                };
                *ready = (data.u64(), readiness);
            }
        }
        ready.into_iter().take(count)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until `fd` is readable, a signal arrives or `timeout` passes, and says whether it is
/// readable.
pub fn wait_readable(fd: impl AsFd, timeout: Duration) -> Result<bool> {
    let timeout = Timespec::try_from(timeout).ok();
    match rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref()) {
        Err(Errno::INTR) => Ok(false),
        result => result.map(|ready| ready > 0).doing("waiting for a descriptor"),
    }
}
