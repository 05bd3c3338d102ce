//! Descriptors that a child of `fork` does not inherit.
//!
//! A child's copy of a socket would hide its parent's death from the peer, and whatever the child
//! did to a socket or an epoll set would be done to the parent's.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};

use rustix::io::{Errno, fcntl_dupfd_cloexec};

use super::ChildHook;

/// Above any that the kernel gives out, so every call on it fails.
const CLOSED: RawFd = RawFd::MAX;
/// The one after standard error.
const LOWEST: RawFd = 3;

/// An owned descriptor that is closed in a child of `fork`, where every call on it fails.
#[derive(Debug)]
pub struct Descriptor {
    raw: RawFd,
    hook: ChildHook,
}

impl Descriptor {
    /// Owns what `open` returns. No thread can fork meanwhile, so it must not block.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd, Errno>) -> Result<Self, Errno> {
        let (raw, hook) = ChildHook::with(|| {
            let mut fd = open()?;
            // A program that has closed its standard streams may still print to them.
            if fd.as_raw_fd() < LOWEST {
                fd = fcntl_dupfd_cloexec(&fd, LOWEST)?;
            }
            let raw = fd.into_raw_fd();
            // SAFETY: in the child nothing uses the number again.
            Ok((raw, move || unsafe { rustix::io::close(raw) }))
        })?;
        Ok(Self { raw, hook })
    }
}

impl AsRawFd for Descriptor {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        if self.hook.has_run() { CLOSED } else { self.raw }
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open until we are dropped, or else can never name anything.
        unsafe { BorrowedFd::borrow_raw(self.as_raw_fd()) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is ours, and this is its last use.
        self.hook.end_with(|| unsafe { rustix::io::close(self.raw) });
    }
}
