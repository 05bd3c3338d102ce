//! Taking the cache line of a coming send early. The peer has it, since it polls the ring.
#![allow(unsafe_code)]

use super::ring::LINE;

/// How far ahead of a stream of sends lines are taken. It keeps a consumer that is right behind
/// from stalling each send, which in some runs of tag_bw at 8 bytes costs a third of the rate.
const STREAM_AHEAD: usize = 8 * LINE;

/// The address of the line that follows the last short message sent, or 0 once one has come.
///
/// A message that comes after a send is likely to be answered on the same ring, and taking that
/// line is half of the answer's latency. Asking for it as the message arrives gains 12 to 20% in
/// tag_lat at 8 bytes.
#[derive(Default)]
pub(super) struct NextLine(usize);

impl NextLine {
    #[inline(always)]
    pub(super) fn note_send(&mut self, next_line: usize) {
        if std::mem::replace(&mut self.0, next_line) != 0 {
            prefetch_for_write(next_line + STREAM_AHEAD);
        }
    }

    #[inline(always)]
    pub(super) fn note_arrival(&mut self) {
        if self.0 != 0 {
            prefetch_for_write(std::mem::take(&mut self.0));
        }
    }
}

#[inline(always)]
#[allow(unused_variables, unused_unsafe)]
fn prefetch_for_write(line: usize) {
    // SAFETY: a prefetch has no effect that a program can see, whatever the address.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nomem, nostack));
    }
}
