//! Copying that is cheap for a few bytes, where calling `memcpy` costs more than the copy.
#![allow(unsafe_code)]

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
        if (8..=16).contains(&len) {
            ends!(8);
        } else if len > INLINE {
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
/// a race gives a mix of old and new bytes, and nothing is assumed about them.
///
/// # Safety
/// Both ranges are valid for `len` bytes.
#[inline]
pub unsafe fn racy(source: *const u8, destination: *mut u8, len: usize) {
    if len > 0 {
        let memmove = std::hint::black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
        // SAFETY: the caller vouches for both ranges.
        unsafe { memmove(destination.cast(), source.cast(), len) };
    }
}
