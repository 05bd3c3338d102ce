//! Moving cache lines between the cores before they are needed. None of it affects what is read.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ucs::slab::{Key, Slab};

use super::channel::Channel;
use super::ring::LINE;

/// How far ahead of a stream of sends lines are taken. It keeps a consumer that is right behind
/// from stalling each send, which in some runs of tag_bw at 8 bytes costs a third of the rate.
const STREAM_AHEAD: usize = 8 * LINE;
/// What is asked for at once: no more lines than a core can have on their way.
const BURST: usize = 8 * LINE;
/// How often the lines of the next record are gone over. The consumer's own prefetcher takes some
/// back as it reads the record before them.
const PASSES: u8 = 4;

/// The address of the line after an interface's last message, or 0 once one has come since.
///
/// Like the interface it has one user at a time, so every ordering here is Relaxed.
#[derive(Clone, Default)]
pub(super) struct NextLine(Arc<AtomicUsize>);

impl NextLine {
    #[inline(always)]
    pub(super) fn note_send(&self, next_line: usize) {
        self.0.store(next_line, Ordering::Relaxed);
        for_write(next_line + STREAM_AHEAD);
    }

    /// A message that comes after a send is likely to be answered on the same ring, and taking that
    /// line is half of the answer's latency. Asking for it as the message arrives gains 15% in
    /// tag_lat at 8 bytes.
    #[inline(always)]
    pub(super) fn note_arrival(&self) {
        let line = self.0.load(Ordering::Relaxed);
        if line != 0 {
            for_write(line);
            self.0.store(0, Ordering::Relaxed);
        }
    }
}

/// What this interface has sent lately, from which it guesses what it will send next.
#[derive(Default)]
pub(super) struct Foresight {
    pub(super) next_line: NextLine,
    /// How many more passes [`warm_up`](Self::warm_up) has to make.
    passes: u8,
    /// The channel and the length of the last long message, until room is made for its like.
    long: Option<(Key, usize)>,
    lines: Range<usize>,
    warmed: usize,
}

impl Foresight {
    #[inline(always)]
    pub(super) fn note_long_send(&mut self, channel: Key, len: usize) {
        self.next_line.0.store(0, Ordering::Relaxed);
        (self.passes, self.long) = (PASSES, Some((channel, len)));
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.passes != 0
    }

    /// Spends a round that found nothing on taking some lines for a message as long as the last.
    /// Its first line is left to the consumer, which polls it. This gains tag_lat 20% at 256 bytes
    /// and 10% at 8 KiB.
    #[inline(never)]
    pub(super) fn warm_up(&mut self, channels: &mut Slab<Channel>) {
        if let Some((key, len)) = self.long.take() {
            let Some(channel) = channels.get_mut(key) else { return self.passes = 0 };
            if !channel.prepare_for(len) {
                return self.passes = 0;
            }
            let first = channel.tx.next_line();
            (self.lines, self.warmed) = (first + LINE..first + len + 2 * LINE, first + LINE);
        }
        let end = self.lines.end.min(self.warmed + BURST);
        (self.warmed..end).step_by(LINE).for_each(for_write);
        self.warmed = end;
        if end == self.lines.end {
            (self.warmed, self.passes) = (self.lines.start, self.passes.saturating_sub(1));
        }
    }
}

/// Asks for the lines after the first of a record, which then come while it is being matched.
#[inline(always)]
pub(super) fn payload(data: &[u8]) {
    let first = data.as_ptr().addr() & !(LINE - 1);
    (first + LINE..data.as_ptr().addr() + data.len().min(BURST)).step_by(LINE).for_each(for_read);
}

macro_rules! prefetch {
    ($name:ident, $x86:literal, $arm:literal) => {
        #[inline(always)]
        #[allow(unused_variables, unused_unsafe)]
        pub(super) fn $name(line: usize) {
            // SAFETY: a prefetch has no effect that a program can see, whatever the address.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86, in(reg) line, options(nomem, nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($arm, in(reg) line, options(nomem, nostack, preserves_flags));
            }
        }
    };
}
prefetch!(for_read, "prefetcht0 [{}]", "prfm pldl1keep, [{}]");
prefetch!(for_write, "prefetchw [{}]", "prfm pstl1keep, [{}]");
