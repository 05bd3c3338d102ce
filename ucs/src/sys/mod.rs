//! What we ask of Linux: identities, randomness and readiness.

mod alarm;
mod descriptor;
mod fork;
pub mod lobby;
mod poller;
mod signals;

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;

pub use alarm::Alarm;
pub use descriptor::Descriptor;
pub use fork::{ChildHook, Origin, PerProcess, ProcessBound};
pub use poller::{Interest, Poller, wait_readable};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};
pub use signals::without_signals;
pub(crate) use signals::write_stderr;

/// The error of using `what` in a child of the process that made it.
#[cold]
pub fn inherited(what: &str) -> crate::Error {
    crate::error!(NotConnected, "{what} was inherited through fork; a child needs its own context")
}

/// A number that nobody can guess.
pub fn random() -> u128 {
    let mut bytes = [0; 16];
    if getrandom(&mut bytes, GetRandomFlags::empty()) == Ok(bytes.len()) {
        return u128::from_le_bytes(bytes);
    }
    // A sandbox may deny the call. The standard library then keys its hashers another way.
    let half = || u128::from(RandomState::new().hash_one(std::process::id()));
    half() << 64 | half()
}

/// Stands in for a name that cannot be read, and is equal to that of no other process.
fn private_id() -> u128 {
    static ID: PerProcess<u128> = PerProcess::new();
    *ID.cell().get_or_init(random)
}

/// Names the running kernel: equal in two processes if they are on one host.
///
/// Without `/proc` it is random, and so equal to that of no other process.
pub fn host_id() -> u128 {
    static HOST: PerProcess<u128> = PerProcess::new();
    if let Some(&known) = HOST.cell().get() {
        return known;
    }
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let errno = text.as_ref().err().and_then(Errno::from_io_error);
    let id = text.ok().and_then(|id| u128::from_str_radix(&id.trim().replace('-', ""), 16).ok());
    match errno {
        // A shortage of descriptors passes, and so must not be remembered.
        Some(Errno::MFILE | Errno::NFILE) => private_id(),
        _ => *HOST.cell().get_or_init(|| id.unwrap_or_else(private_id)),
    }
}

crate::record! {
    /// Names one namespace of one host.
    pub struct Namespace {
        /// The [`host_id`].
        host: u128,
        /// The namespace's inode on that host, or zero if `/proc` does not tell.
        inode: u64,
    }
}

impl Namespace {
    /// The network namespace of this thread, within which loopback and socket names hold.
    pub fn network() -> Self {
        Self::of("/proc/thread-self/ns/net")
    }

    /// The namespace within which this process's id holds.
    pub fn pid() -> Self {
        Self::of("/proc/self/ns/pid")
    }

    fn of(path: &str) -> Self {
        match std::fs::metadata(path) {
            Ok(file) => Self { host: host_id(), inode: file.ino() },
            Err(_) => Self { host: private_id(), inode: 0 },
        }
    }

    /// Succeeds if `peer` is in this namespace, which errors call a `kind` namespace.
    pub fn check_shared_with(self, peer: Self, kind: &str) -> crate::Result<()> {
        if self != peer && (self.inode == 0 || peer.inode == 0) {
            Err(crate::error!(Unreachable, "without /proc, nothing shows that the peer is here"))
        } else if self.host != peer.host {
            Err(crate::error!(Unreachable, "the peer is on another host"))
        } else if self.inode != peer.inode {
            Err(crate::error!(Unreachable, "the peer is in another {kind} namespace"))
        } else {
            Ok(())
        }
    }
}
