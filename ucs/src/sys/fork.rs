//! Tells a child of `fork` from its parent without a system call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

// Relaxed: it changes only while the process has one thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);

extern "C" fn enter_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A number that is constant in one process, and greater in each child that it forks later.
#[inline]
pub fn fork_generation() -> u64 {
    // Not a `Once`, which a child could inherit locked. A handler that runs twice does no harm.
    static COUNTING: AtomicBool = AtomicBool::new(false);
    // Acquire pairs with the Release below, so the handler is in place before any fork of ours.
    if !COUNTING.load(Ordering::Acquire) {
        #[allow(unsafe_code)]
        // SAFETY: the handler is safe to run in the child of a process with threads.
        let failed = unsafe { libc::pthread_atfork(None, None, Some(enter_child)) };
        COUNTING.store(failed == 0, Ordering::Release);
    }
    GENERATION.load(Ordering::Relaxed)
}
