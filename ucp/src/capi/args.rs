//! What crosses the boundary besides handles: statuses, bytes, text, streams and socket addresses.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ptr;

use rustix::net::SocketAddrAny;
use ucs::envelope::{Format, OVERHEAD};
use ucs::{Error, Result, Status, error, log};
use uct::IoVec;

use super::abi::{Name, Opaque, UCS_ERR_LAST, UCS_INPROGRESS, UCS_OK, ucs_sock_addr_t};

/// Where a function leaves one of its results.
pub(super) type Out<'a, T> = &'a mut MaybeUninit<T>;

/// Runs the body of the function `name`. C gets only a status, so the cause goes to the log.
pub(super) fn status_of(name: &str, body: impl FnOnce() -> Result<()>) -> i8 {
    body().map_or_else(|error| report(name, &error), |()| UCS_OK)
}

#[cold]
pub(super) fn report(name: &str, error: &Error) -> i8 {
    log!(Error, "{name}: {error}");
    error.status().code()
}

/// The value of a parameter that the caller has to give.
pub(super) fn required<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| error!(InvalidParam, "{name} is missing"))
}

/// A `ucs_status_ptr_t`: null for success, a negative status, or a pointer.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct StatusPtr(pub(super) Opaque);

impl StatusPtr {
    pub(super) const DONE: Self = Self(ptr::null_mut());

    #[inline(always)]
    pub(super) fn status(code: i8) -> Self {
        Self(ptr::without_provenance_mut(code as usize))
    }

    #[cold]
    pub(super) fn refuse(error: Error) -> Self {
        Self::status(report("an operation was refused", &error))
    }

    /// The status that it is, or `UCS_INPROGRESS` for a pointer.
    #[inline(always)]
    pub(super) fn code(self) -> i8 {
        let value = self.0.addr() as isize;
        if (UCS_ERR_LAST.into()..=0).contains(&value) { value as i8 } else { UCS_INPROGRESS }
    }
}

impl From<Status> for StatusPtr {
    fn from(status: Status) -> Self {
        Self::status(status.code())
    }
}

/// The caller's memory. Each use names the length or the type that the caller has said it has.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Bytes(*mut u8);

impl Bytes {
    pub(super) const NONE: Self = Self(ptr::null_mut());

    /// # Safety
    /// `place` lasts as long as the function that is given it needs.
    pub(super) unsafe fn of<T>(place: *mut T) -> Self {
        Self(place.cast())
    }

    #[inline(always)]
    pub(super) fn range(self, len: usize) -> IoVec {
        IoVec { base: self.0, len }
    }

    /// # Safety
    /// It holds `count` values, which outlast the result. It may be null if that is none.
    #[inline(always)]
    pub(super) unsafe fn slice<'a, T>(self, count: usize) -> &'a [T] {
        // SAFETY: the caller vouches for it.
        if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0.cast(), count) } }
    }

    /// # Safety
    /// It holds a `T`.
    #[inline(always)]
    pub(super) unsafe fn read<T>(self) -> T {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.cast::<T>().read_unaligned() }
    }

    /// # Safety
    /// It has room for a `T`, or is null.
    #[inline(always)]
    pub(super) unsafe fn write<T>(self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller vouches for it.
            unsafe { self.0.cast::<T>().write_unaligned(value) };
        }
    }
}

/// A block that we allocate and the caller releases, or the caller's copy of one.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Packed(*mut u8);

impl Packed {
    /// A copy of `bytes`, with zeros after it up to `room` bytes.
    pub(super) fn copy_of(bytes: &[u8], room: usize) -> Result<Self> {
        // SAFETY: any size may be asked for.
        let block = unsafe { libc::calloc(room.max(bytes.len()).max(1), 1) }.cast::<u8>();
        if block.is_null() {
            return Err(Status::NoMemory.into());
        }
        // SAFETY: the block is new, and at least that long.
        unsafe { block.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(Self(block))
    }

    pub(super) fn as_ptr(self) -> Opaque {
        self.0.cast()
    }

    /// For a block that the caller gives back.
    pub(super) fn release(self) {
        // SAFETY: it came from `copy_of`, and the caller releases it once.
        unsafe { libc::free(self.0.cast()) };
    }

    /// The bytes of something in `format`, which says its own length.
    pub(super) fn open(&self, format: &Format) -> Result<&[u8]> {
        required((!self.0.is_null()).then_some(()), format.name)?;
        self.front(format.packed_len(self.front(OVERHEAD, format)?)?, format)
    }

    /// Its first `len` bytes. If it was cut short, they may run into a page that is not there.
    fn front(&self, len: usize, format: &Format) -> Result<&[u8]> {
        let (start, page) = (self.0.addr(), rustix::param::page_size());
        let mut pages = (start.next_multiple_of(page)..start.saturating_add(len)).step_by(page);
        if let Some(end) = pages.find(|&at| !is_readable(self.0.with_addr(at).cast())) {
            return Err(format.malformed(format_args!("it is truncated to {} bytes", end - start)));
        }
        // SAFETY: the caller's block begins here, and each later page has been found readable.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

/// Has the kernel read `word`, by a call that no sandbox denies and that changes nothing.
fn is_readable(word: *const u32) -> bool {
    // It compares the word, and then wakes and moves no thread.
    let operation = libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel checks the address.
    let result = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0usize, word, 0) };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// A C string, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Text(*const c_char);

impl Text {
    /// For C to read while `text` lasts.
    pub(super) fn of(text: &CStr) -> Self {
        Self(text.as_ptr())
    }

    pub(super) fn get(&self) -> Option<Cow<'_, str>> {
        // SAFETY: the caller has passed a string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

/// As much of `text` as fits, or else of `kind` and a number that no other has.
pub(super) fn name_from(text: Option<Text>, kind: &str, number: u64) -> Name {
    let given = text.as_ref().and_then(Text::get);
    let text = given.unwrap_or_else(|| format!("{kind}_{number:x}").into());
    let mut name = Name::default();
    let len = text.len().min(name.len() - 1);
    name[..len].copy_from_slice(&text.as_bytes()[..len]);
    name
}

/// An open `FILE *`.
#[repr(transparent)]
pub(super) struct Stream(*mut libc::FILE);

impl Stream {
    pub(super) fn print(&self, text: &str) {
        // SAFETY: the caller has passed a stream.
        unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), self.0) };
    }

    /// Prints `text` as a block of comments, as UCX prints its reports.
    pub(super) fn print_comment(&self, text: &str) {
        let lines: String = text.lines().map(|line| format!("# {line}\n")).collect();
        self.print(&format!("#\n{lines}#\n"));
    }
}

impl ucs_sock_addr_t {
    pub(super) fn parse(self) -> Result<SocketAddr> {
        // The family is read first, since callers give lengths that are too long for it.
        let has_family =
            !self.addr.is_null() && self.addrlen as usize >= size_of::<libc::sockaddr>();
        // SAFETY: it is at least that long.
        let len = match has_family.then(|| unsafe { (*self.addr).sa_family }.into()) {
            Some(libc::AF_INET) => size_of::<libc::sockaddr_in>() as u32,
            Some(libc::AF_INET6) => size_of::<libc::sockaddr_in6>() as u32,
            _ => u32::MAX,
        };
        // SAFETY: it is at least that long, and holds an address of its family.
        let any =
            (len <= self.addrlen).then(|| unsafe { SocketAddrAny::read(self.addr.cast(), len) });
        any.and_then(|any| any.try_into().ok())
            .ok_or_else(|| error!(InvalidParam, "a socket address is neither IPv4 nor IPv6"))
    }
}

pub(super) fn to_storage(address: SocketAddr) -> libc::sockaddr_storage {
    let (any, mut storage) =
        (SocketAddrAny::from(address), MaybeUninit::<libc::sockaddr_storage>::zeroed());
    // SAFETY: the storage takes any address, and any bytes are valid in it.
    unsafe {
        storage.as_mut_ptr().cast::<u8>().copy_from(any.as_ptr().cast(), any.addr_len() as usize);
        storage.assume_init()
    }
}
