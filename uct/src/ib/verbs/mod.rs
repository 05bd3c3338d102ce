//! Owners of libibverbs objects.
//!
//! Each holds a count on every object that it was made from, so none can be destroyed before
//! those that depend on it. Only handing memory to the adapter is `unsafe`.
#![allow(unsafe_code)]

mod completion;
mod context;
mod events;
mod memory;
mod queue_pair;

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;
use std::{fmt, io};

pub(crate) use completion::{CompletionChannel, CompletionQueue, completion_error};
pub(crate) use context::{Context, Gid, Listed, list_adapters};
pub(crate) use events::{AsyncEvent, Inbox};
pub(crate) use memory::{MemoryRegion, ProtectionDomain};
pub(crate) use queue_pair::{AddressHandle, QueuePair, QueuePairSpec, SharedReceiveQueue};
use rustix::process::{Resource, getrlimit};
use ucs::config::Size;
use ucs::{Error, Result, error, log};

/// A live object of the library.
struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs locks its objects, so any thread may use them.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// The result of a call that returns null and sets `errno` on failure.
    fn new(created: *mut T, action: impl fmt::Display) -> Result<Self> {
        NonNull::new(created).map(Self).ok_or_else(|| failure(action, io::Error::last_os_error()))
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// The result of a call that returns an `errno`, its negative, or -1 with `errno` set.
#[inline]
fn check(code: c_int, action: impl fmt::Display) -> Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failure(action, io::Error::last_os_error())),
        _ => Err(failure(action, io::Error::from_raw_os_error(code.saturating_abs()))),
    }
}

/// Regions and queues are pinned, and the kernel's word for passing the limit on that is
/// "out of memory", or "not permitted" if the limit is zero.
#[cold]
pub(crate) fn failure(action: impl fmt::Display, cause: io::Error) -> Error {
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0)) => error!(
            ExceedsLimit,
            "{action}: {cause}; this process may lock only {} bytes: raise `ulimit -l`",
            Size(limit as usize)
        ),
        (Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT), _) => {
            error!(Unsupported, "{action}: {cause}")
        }
        (Some(libc::EFAULT), _) => error!(
            InvalidAddress,
            "{action}: part of the range is not mapped, or does not allow that access"
        ),
        _ => Error::os(action, cause),
    }
}

/// For destructors, which have no caller to tell.
fn report(code: c_int, action: &str) {
    if let Err(error) = check(code, action) {
        log!(Error, "{error}");
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn string_of(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}
