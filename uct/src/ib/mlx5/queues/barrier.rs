//! Barriers between this processor and the adapter. They pair with the adapter's own accesses,
//! which Rust's atomics know nothing of. Each is a barrier to the compiler too.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a barrier changes no register and no memory.
            unsafe { asm!($x86_64, options(nostack, preserves_flags)) };
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above.
            unsafe { asm!($aarch64, options(nostack, preserves_flags)) };
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
    )*};
}

barriers! {
    /// The adapter sees earlier stores to memory before later ones.
    before_publishing: "", "dmb oshst";
    /// Earlier loads are done before later accesses: an owner bit before the rest of its entry,
    /// and a buffer's bytes before the adapter gets it back.
    after_reading: "", "dmb oshld";
    /// Earlier stores are done, and have left the write-combining buffers, before later ones.
    around_registers: "sfence", "dsb st";
}
