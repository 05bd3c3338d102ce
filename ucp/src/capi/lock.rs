//! The lock of a worker that threads share.
//!
//! It is let go by a plain store. A locked instruction there would wait for the message just
//! written to reach the peer's core, which costs more than the rest of a send. So nobody is woken,
//! and a waiter looks again after ever longer pauses.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use lock_api::{GetThreadId, GuardNoSend, RawMutex, RawReentrantMutex};

/// Recursive, because callbacks call back in.
pub(super) type Lock = RawReentrantMutex<Polled, Thread>;

const SPINS: u32 = 64;
const YIELDS: u32 = 64;
const NAP: Duration = Duration::from_micros(50);

pub(super) struct Polled {
    is_held: AtomicBool,
    /// Relaxed: it only makes a thread that spins on progress let the others in.
    waiters: AtomicU32,
}

impl Polled {
    #[cold]
    fn wait(&self) {
        let has_rivals = self.waiters.fetch_add(1, Ordering::Relaxed) > 0;
        let mut turns = if has_rivals { SPINS } else { 0 };
        loop {
            match turns {
                ..SPINS => std::hint::spin_loop(),
                _ if turns < SPINS + YIELDS => std::thread::yield_now(),
                _ => std::thread::sleep(NAP),
            }
            // Relaxed: `try_lock` does the acquiring.
            if !self.is_held.load(Ordering::Relaxed) && self.try_lock() {
                break;
            }
            turns = turns.saturating_add(1);
        }
        self.waiters.fetch_sub(1, Ordering::Relaxed);
    }
}

// SAFETY: only one swap can find it free.
unsafe impl RawMutex for Polled {
    const INIT: Self = Self { is_held: AtomicBool::new(false), waiters: AtomicU32::new(0) };
    type GuardMarker = GuardNoSend;

    #[inline(always)]
    fn lock(&self) {
        if self.waiters.load(Ordering::Relaxed) > 0 || !self.try_lock() {
            self.wait();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        // Pairs with `unlock`.
        !self.is_held.swap(true, Ordering::Acquire)
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        // Pairs with `try_lock`.
        self.is_held.store(false, Ordering::Release);
    }
}

/// Unlike a thread-local's address in a shared library, this takes the loader no work.
pub(super) struct Thread;

// SAFETY: no two live threads have the same.
unsafe impl GetThreadId for Thread {
    const INIT: Self = Self;

    #[inline(always)]
    fn nonzero_thread_id(&self) -> NonZeroUsize {
        // SAFETY: it has no precondition.
        NonZeroUsize::new(unsafe { libc::pthread_self() } as usize).unwrap_or(NonZeroUsize::MIN)
    }
}
