//! Staying out of the way of the application's signals.
#![allow(unsafe_code)]

use std::mem::zeroed;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::io::{Errno, retry_on_intr};

/// Runs `work` with the signals that `choose` adds to a set blocked, and shows it that set.
fn blocking<T>(
    choose: impl FnOnce(&mut libc::sigset_t),
    work: impl FnOnce(&libc::sigset_t) -> T,
) -> T {
    // SAFETY: all zeroes is the empty signal set, and each call is given whole ones.
    unsafe {
        let (mut chosen, mut before) = (zeroed(), zeroed());
        choose(&mut chosen);
        libc::pthread_sigmask(libc::SIG_BLOCK, &chosen, &mut before);
        let result = work(&chosen);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        result
    }
}

/// A thread that `spawn` starts takes none of the application's signals.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: it is given a whole set.
    blocking(|set| _ = unsafe { libc::sigfillset(set) }, |_| spawn())
}

/// Writes what it can to standard error. It raises no SIGPIPE, and does without the standard
/// library's lock, which a child of `fork` may have inherited held.
pub(crate) fn write_stderr(mut bytes: &[u8]) {
    let stderr = std::io::stderr();
    blocking(
        // SAFETY: each call is given whole sets, and no place for details.
        |set| _ = unsafe { libc::sigaddset(set, libc::SIGPIPE) },
        |pipe| {
            // SAFETY: as above.
            let was_pending = unsafe {
                let mut pending = zeroed();
                libc::sigpending(&mut pending);
                libc::sigismember(&pending, libc::SIGPIPE) == 1
            };
            while !bytes.is_empty() {
                match retry_on_intr(|| rustix::io::write(stderr.as_fd(), bytes)) {
                    Ok(len @ 1..) => bytes = &bytes[len..],
                    Err(Errno::PIPE) if !was_pending => {
                        // SAFETY: as above. It takes the signal that the write has raised.
                        unsafe { libc::sigtimedwait(pipe, null_mut(), &zeroed()) };
                        return;
                    }
                    _ => return,
                }
            }
        },
    );
}
