//! The functions of libibverbs and libmlx5. Their manual pages are their documentation, and their
//! contract with the caller. References stand for pointers that must not be null, and a `Box` for
//! an object that the caller holds.
#![allow(unsafe_code, missing_docs, clippy::missing_safety_doc)]

pub mod abi;
pub mod control;
pub mod device;
mod device_node;
pub mod devx;
pub mod events;
mod link;
pub mod memory;
mod names;
mod pin;
pub mod queues;
mod unsupported;
pub mod work;

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::Arc;

use self::link::Link;
use crate::protocol::{Id, Kind, Request};

/// The error is an errno.
type Outcome<T> = Result<T, c_int>;

fn require(condition: bool, errno: c_int) -> Outcome<()> {
    if condition { Ok(()) } else { Err(errno) }
}

fn set_errno(errno: c_int) {
    // SAFETY: libc gives each thread a valid location.
    unsafe { *libc::__errno_location() = errno };
}

/// For functions that return 0 or an errno. Some callers read `errno` even so.
fn status<T>(body: impl FnOnce() -> Outcome<T>) -> c_int {
    body().err().inspect(|&errno| set_errno(errno)).unwrap_or(0)
}

/// For functions that return 0, or -1 with `errno`.
fn minus_one<T>(body: impl FnOnce() -> Outcome<T>) -> c_int {
    -c_int::from(status(body) != 0)
}

/// For functions that return an object, or null with `errno`.
fn object<T>(body: impl FnOnce() -> Outcome<Box<T>>) -> Option<Box<T>> {
    body().inspect_err(|&errno| set_errno(errno)).ok()
}

/// An object: the structure that C sees, then the library's own part.
#[repr(C)]
pub struct Object<C, P = ()> {
    public: C,
    link: Arc<Link>,
    id: Id,
    kind: Kind,
    private: P,
}

impl<C, P> Deref for Object<C, P> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.public
    }
}

impl<C, P> Object<C, P> {
    fn new(link: &Arc<Link>, kind: Kind, id: Id, public: C, private: P) -> Box<Self> {
        link.scope.count(kind, 1);
        Box::new(Self { public, link: link.clone(), id, kind, private })
    }

    /// For an object whose events carry its address: `request` is given that address.
    fn with_events(
        link: &Arc<Link>,
        (kind, call): (Kind, &str),
        (public, private): (C, P),
        request: impl FnOnce(&P, u64) -> Request,
    ) -> Outcome<Box<Self>> {
        let mut this = Box::new(Self { public, link: link.clone(), id: 0, kind, private });
        this.id = link.call(call, request(&this.private, &raw const *this as u64))?.id;
        link.scope.count(kind, 1);
        Ok(this)
    }

    /// After a failure the caller still has the object.
    fn release(self: Box<Self>) -> c_int {
        let outcome = (self.link.scope.attempt_by_name(self.kind.names().1))
            .and_then(|()| self.link.ask(&Request::Destroy { object: self.id }));
        match outcome {
            Ok(reply) => {
                self.link.await_acknowledgements(self.id, reply.value);
                self.link.scope.count(self.kind, -1);
                0
            }
            Err(errno) => {
                std::mem::forget(self);
                set_errno(errno);
                errno
            }
        }
    }
}

/// A C array, which may be null if it is empty.
unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller of the C function vouches for `count` elements.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}

/// Zeroed memory that the adapter reads and writes behind the compiler's back.
struct DeviceMemory {
    address: u64,
    length: usize,
}

impl DeviceMemory {
    fn new(length: usize) -> Outcome<Self> {
        Self::map(length, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    fn map(length: usize, flags: c_int, fd: c_int, offset: u64) -> Outcome<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        match unsafe {
            libc::mmap(std::ptr::null_mut(), length, protection, flags, fd, offset as _)
        } {
            libc::MAP_FAILED => Err(last_errno()),
            address => Ok(Self { address: address as u64, length }),
        }
    }

    fn at<T>(&self, offset: usize) -> *mut T {
        assert!(offset + size_of::<T>() <= self.length);
        (self.address as usize + offset) as *mut T
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the mapping is this object's own.
        unsafe { libc::munmap(self.address as *mut _, self.length) };
    }
}

fn last_errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("a panic in a C function aborts")
}
