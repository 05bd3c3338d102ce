//! Telling a peer that there is something to look at, and waking it if it sleeps.
//!
//! An interface polls its busy rings directly. For the others, the producer sets a bit in the
//! interface's doorbell, so that idle peers cost nothing.
//!
//! Sleeping needs a full fence on both sides: the sleeper sets `armed` and then looks at its
//! rings, while the producer writes a ring and then looks at `armed`. That fence is the dearest
//! part of a send, so only the peers of an interface that may sleep pay it.
//!
//! The code is generic over its words so that a model checker can run it.
#![allow(unreachable_pub)]

use std::sync::atomic::{AtomicU64, Ordering, fence};

/// An atomic 64-bit word.
#[allow(missing_docs)]
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline(always)]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline(always)]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline(always)]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline(always)]
    fn fetch_or(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_or(value, order)
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        fence(order);
    }
}

/// The words through which all peers signal one interface.
pub struct Doorbell<'a, W> {
    /// Whether the owner ever arms.
    pub may_sleep: bool,
    /// Set while the owner sleeps or is about to.
    pub armed: &'a W,
    /// Set after any of `bits`, so that an idle poll reads one word.
    pub rung: &'a W,
    /// A bit for each of the owner's channels.
    pub bits: &'a [W],
}

/// The owner's side.
impl<W: Word> Doorbell<'_, W> {
    /// Whether [`answer`](Self::answer) is worth calling.
    #[inline(always)]
    pub fn is_rung(&self) -> bool {
        // Relaxed: `answer` does the acquiring.
        self.rung.load(Ordering::Relaxed) != 0
    }

    /// Clears the bits of the first `channels`, and calls `found` with each that was set.
    pub fn answer(&self, channels: usize, mut found: impl FnMut(usize)) {
        // Both swaps pair with the writes to the same words in `announce`.
        self.rung.swap(0, Ordering::Acquire);
        for (number, word) in self.bits.iter().take(channels.div_ceil(64)).enumerate() {
            if word.load(Ordering::Relaxed) != 0 {
                let mut set = word.swap(0, Ordering::Acquire);
                while set != 0 {
                    found(number * 64 + set.trailing_zeros() as usize);
                    set &= set - 1;
                }
            }
        }
    }

    /// Asks to be woken. Before sleeping, the owner must look once more at the doorbell, the
    /// rings that it polls, and the rings that it waits to write to.
    pub fn arm(&self) {
        self.armed.store(1, Ordering::Relaxed);
        // Pairs with the fences in `announce` and `announce_room`.
        W::fence(Ordering::SeqCst);
    }

    /// Withdraws the request. Relaxed: a late wake-up is harmless.
    pub fn disarm(&self) {
        self.armed.store(0, Ordering::Relaxed);
    }
}

/// The peers' side. Each returns true if the caller must wake the owner.
impl<W: Word> Doorbell<'_, W> {
    /// Call after writing to the ring of the owner's `channel`, whose flag `polled` says whether
    /// the owner looks at it unasked.
    #[inline(always)]
    pub fn announce(&self, polled: &W, channel: usize) -> bool {
        if self.may_sleep {
            // Pairs with the fences in `arm` and `set_polled`.
            W::fence(Ordering::SeqCst);
        }
        if polled.load(Ordering::Relaxed) == 0 {
            self.ring(channel);
        }
        self.may_sleep && self.take_armed()
    }

    /// Call after freeing room in a ring that the owner writes, whose flag `waiting` says
    /// whether the owner needs room.
    #[inline]
    pub fn announce_room(&self, waiting: &W) -> bool {
        self.may_sleep && {
            // Pairs with the fence in `arm`, before which the owner sets `waiting`.
            W::fence(Ordering::SeqCst);
            waiting.load(Ordering::Relaxed) != 0 && self.take_armed()
        }
    }

    #[inline(never)]
    fn ring(&self, channel: usize) {
        if let Some(word) = self.bits.get(channel / 64) {
            // Both pair with the swaps in `answer`. A plain store to `rung` would cut off the
            // release of another peer that rang just before.
            word.fetch_or(1 << (channel % 64), Ordering::Release);
            self.rung.fetch_or(1, Ordering::Release);
        }
        if self.may_sleep {
            // Pairs with the fence in `arm`.
            W::fence(Ordering::SeqCst);
        }
    }

    /// Relaxed: the fences order it, and only one peer can win the swap.
    fn take_armed(&self) -> bool {
        self.armed.load(Ordering::Relaxed) != 0 && self.armed.swap(0, Ordering::Relaxed) != 0
    }
}

/// Tells a ring's producer whether the consumer polls it unasked.
///
/// After turning this off, the consumer must look at the ring again. If it may sleep, that look
/// finds every record that was not announced. If not, producers do not fence, so a record may
/// become visible a moment later and the consumer must keep looking from time to time.
pub fn set_polled<W: Word>(polled: &W, is_polled: bool) {
    polled.store(is_polled.into(), Ordering::Relaxed);
    // Pairs with the first fence in `announce`.
    W::fence(Ordering::SeqCst);
}
