//! Moving cache lines between the cores before they are needed. None of it affects what is read.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ucs::copy::Stores;
use ucs::slab::{Key, Slab};

use super::channel::Channel;
use super::ring::LINE;
use super::stores;

/// How far ahead of a stream of sends lines are taken. It keeps a consumer that is right behind
/// from stalling each send, which in some runs of tag_bw at 8 bytes costs a third of the rate.
const STREAM_AHEAD: usize = 8 * LINE;
/// What is asked for at once: no more lines than a core can have on their way.
const BURST: usize = 8 * LINE;
/// How much of a record its consumer asks for at once.
const PAYLOAD_AHEAD: usize = 4 << 10;

/// Whether it pays to take the lines of a long record before writing them. At 256 bytes to 8 KiB
/// it gains tag_lat 10 to 20% on a Xeon, and loses it 10% on an EPYC.
fn gains_by_early_writes() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Genu");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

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
pub(super) struct Foresight {
    pub(super) next_line: NextLine,
    pub(super) writes_early: bool,
    /// The channel and the length of the last long message, until room is made for its like.
    long: Option<(Key, usize)>,
    /// Those of that room that have yet to be taken.
    lines: Range<usize>,
    has_work: bool,
}

impl Foresight {
    pub(super) fn new() -> Self {
        let (next_line, writes_early) = (NextLine::default(), gains_by_early_writes());
        Self { next_line, writes_early, long: None, lines: 0..0, has_work: false }
    }

    #[inline(always)]
    pub(super) fn note_long_send(&mut self, channel: Key, len: usize) {
        self.next_line.0.store(0, Ordering::Relaxed);
        (self.has_work, self.long) = (true, Some((channel, len)));
    }

    #[inline(always)]
    pub(super) fn has_work(&self) -> bool {
        self.has_work
    }

    /// Spends a round that found nothing on making room for a message as long as the last, and on
    /// taking some of its lines. The first is left to the consumer, which polls it.
    #[inline(never)]
    pub(super) fn warm_up(&mut self, channels: &mut Slab<Channel>) {
        if let Some((key, len)) = self.long.take() {
            self.lines = 0..0;
            if let Some(channel) = channels.get_mut(key)
                && channel.prepare_for(len)
                && self.writes_early
                && (len < stores::MIN_LEN || channel.stores.best() == Stores::Cached)
            {
                let first = channel.tx.next_line();
                self.lines = first + LINE..first + len + LINE;
            }
        }
        let end = self.lines.end.min(self.lines.start + BURST);
        (std::mem::replace(&mut self.lines.start, end)..end).step_by(LINE).for_each(for_write);
        self.has_work = !self.lines.is_empty();
    }
}

/// Asks for the lines after the first of a record, which then come while it is being matched.
#[inline(always)]
pub(super) fn payload(data: &[u8]) {
    let first = data.as_ptr().addr() & !(LINE - 1);
    (first + LINE..data.as_ptr().addr() + data.len().min(PAYLOAD_AHEAD))
        .step_by(LINE)
        .for_each(for_read);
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
