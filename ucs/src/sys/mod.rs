//! What we ask of Linux: identities, randomness and readiness.

mod fork;
pub mod lobby;
mod poller;

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

pub use fork::fork_generation;
pub use poller::{Interest, Poller, wait_readable};
use rustix::rand::{GetRandomFlags, getrandom};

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

/// Names the running kernel: equal in two processes if they are on one host.
///
/// Without `/proc` it is random, and so equal to that of no other process.
pub fn host_id() -> u128 {
    static HOST: OnceLock<u128> = OnceLock::new();
    *HOST.get_or_init(|| {
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
            .ok()
            .and_then(|id| u128::from_str_radix(&id.trim().replace('-', ""), 16).ok())
            .unwrap_or_else(random)
    })
}

crate::record! {
    /// Names one namespace of one host.
    pub struct Namespace {
        /// The [`host_id`].
        host: u128,
        /// The namespace's inode on that host.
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
        Self { host: host_id(), inode: std::fs::metadata(path).map_or(0, |file| file.ino()) }
    }

    /// Succeeds if `peer` is in this namespace, which errors call a `kind` namespace.
    pub fn check_shared_with(self, peer: Self, kind: &str) -> crate::Result<()> {
        if self.host != peer.host {
            Err(crate::error!(Unreachable, "the peer is on another host"))
        } else if self.inode != peer.inode {
            Err(crate::error!(Unreachable, "the peer is in another {kind} namespace"))
        } else {
            Ok(())
        }
    }
}
