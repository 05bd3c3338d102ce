//! UCX lists a device only if its node in /dev/infiniband is a character device that it may use,
//! and making one takes root. So the stand-in replaces the functions that UCX asks with, and turns
//! that one path into /dev/null. `exports.ld` gives them libc's names.

use std::ffi::{CStr, c_char, c_int};

pub(super) const NAME: &str = "uverbs-model";

unsafe fn redirect(path: *const c_char) -> *const c_char {
    // SAFETY: the caller passes a C string, or null.
    let bytes = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    let name = bytes.and_then(|bytes| bytes.strip_prefix(b"/dev/infiniband/"));
    if name == Some(NAME.as_bytes()) { c"/dev/null".as_ptr() } else { path }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the contract is that of `access`.
    unsafe { libc::faccessat(libc::AT_FDCWD, redirect(path), mode, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the contract is that of `stat`.
    unsafe { libc::fstatat(libc::AT_FDCWD, redirect(path), status, 0) }
}

/// `stat`, in programs built for glibc before 2.33.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_xstat(
    _: c_int,
    path: *const c_char,
    status: *mut libc::stat,
) -> c_int {
    // SAFETY: the contract is that of `stat`.
    unsafe { stand_in_stat(path, status) }
}
