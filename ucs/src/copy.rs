//! Copying that is cheap for a few bytes, where calling `memcpy` costs more than the copy.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};

/// The longest copy that is made without a call.
pub const INLINE: usize = 64;

/// Like [`std::ptr::copy_nonoverlapping`].
///
/// # Safety
/// Both ranges are valid for `len` bytes, and they do not overlap.
#[inline(always)]
pub unsafe fn raw(source: *const u8, destination: *mut u8, len: usize) {
    // Two moves of a fixed size, one from each end, cover any length up to twice that size.
    macro_rules! ends {
        ($size:literal) => {{
            source.copy_to_nonoverlapping(destination, $size);
            source.add(len - $size).copy_to_nonoverlapping(destination.add(len - $size), $size);
        }};
    }
    // SAFETY: each arm stays within `len` bytes, for which the caller vouches.
    unsafe {
        if len.wrapping_sub(8) <= 8 {
            return ends!(8);
        }
        // Not rare, but this keeps a word or two on the straight path.
        std::hint::cold_path();
        if len > INLINE {
            source.copy_to_nonoverlapping(destination, len);
        } else if len > 32 {
            ends!(32);
        } else if len > 16 {
            ends!(16);
        } else if len >= 4 {
            ends!(4);
        } else if len >= 2 {
            ends!(2);
        } else if len == 1 {
            source.copy_to_nonoverlapping(destination, 1);
        }
    }
}

/// Like [`slice::copy_from_slice`].
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub fn slice(source: &[u8], destination: &mut [u8]) {
    assert!(source.len() == destination.len(), "copying between slices of different lengths");
    // SAFETY: they are live slices of this length, and one is exclusive.
    unsafe { raw(source.as_ptr(), destination.as_mut_ptr(), source.len()) };
}

/// Copies bytes that another thread or process may be changing.
///
/// Rust has no byte-wise atomic copy. A call that the compiler cannot see into behaves as one:
/// a race gives a mix of old and new bytes, and nothing is assumed.
///
/// # Safety
/// Both ranges are valid for `len` bytes.
#[inline(always)]
pub unsafe fn racy(source: *const u8, destination: *mut u8, len: usize) {
    if len == size_of::<u64>() && (source.addr() | destination.addr()).is_multiple_of(8) {
        // SAFETY: the caller vouches for both words, which are aligned.
        let [from, to] = [source.cast_mut(), destination]
            .map(|word| unsafe { AtomicU64::from_ptr(word.cast()) });
        // Relaxed: a flush or a fence orders it.
        to.store(from.load(Ordering::Relaxed), Ordering::Relaxed);
    } else if len > 0 {
        let memmove = std::hint::black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
        // SAFETY: the caller vouches for both ranges.
        unsafe { memmove(destination.cast(), source.cast(), len) };
    }
}

/// How a copy for another processor to read is best written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    /// Into this processor's cache, as usual.
    #[default]
    Cached,
    /// Past the caches to memory, where the processor can.
    Streaming,
}

impl Stores {
    /// Like [`slice()`]. Either way, a later store with Release publishes the bytes.
    #[inline(always)]
    pub fn copy(self, source: &[u8], destination: &mut [u8]) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Streaming => stream(source, destination),
            _ => slice(source, destination),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(never)]
fn stream(source: &[u8], destination: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    const LINE: usize = 64;

    let head = destination.as_ptr().align_offset(LINE).min(destination.len());
    let ((head_from, from), (head_to, to)) =
        (source.split_at(head), destination.split_at_mut(head));
    let ((lines_from, tail_from), (lines_to, tail_to)) =
        (from.as_chunks::<LINE>(), to.as_chunks_mut::<LINE>());
    assert!(lines_from.len() == lines_to.len(), "copying between slices of different lengths");
    slice(tail_from, tail_to);
    // SAFETY: every x86-64 processor has these. Each access is within a line of its slice, and the
    // stores are aligned. The fence comes before anything else can use them.
    unsafe {
        for (from, to) in lines_from.iter().zip(lines_to) {
            let (from, to) = (from.as_ptr().cast::<__m128i>(), to.as_mut_ptr().cast::<__m128i>());
            let words = [0, 1, 2, 3].map(|part| _mm_loadu_si128(from.add(part)));
            (0..4).for_each(|part| _mm_stream_si128(to.add(part), words[part]));
        }
        _mm_sfence();
    }
    slice(head_from, head_to);
}
