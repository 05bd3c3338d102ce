//! Getting ready to answer a message while it is still being handled.
#![allow(unsafe_code)]

/// The address of the line that follows the last short message sent, or 0.
///
/// A message that comes after a send is likely to be answered on the same ring. The peer is
/// polling that line, and taking it back is half of the answer's latency. Asking for it as the
/// message arrives gains 12 to 20% in tag_lat at 8 bytes.
#[derive(Default)]
pub(super) struct ReplyLine(pub(super) usize);

impl ReplyLine {
    #[inline(always)]
    pub(super) fn prepare(&mut self) {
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
