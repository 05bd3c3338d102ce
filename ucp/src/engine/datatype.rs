//! The memory of a message, contiguous or scattered, addressed by its offset in the message.
#![allow(unsafe_code, unreachable_pub)]

use std::ptr::{self, NonNull};

use smallvec::SmallVec;
use uct::IoVec;

/// As many segments as one transport operation is given.
pub(crate) type Segments = SmallVec<[IoVec; MAX_SEGMENTS]>;
const MAX_SEGMENTS: usize = 32;

/// A request's buffer.
pub struct Datatype {
    len: usize,
    layout: Layout,
}

enum Layout {
    Contiguous(*mut u8),
    Scattered {
        list: NonNull<[IoVec]>,
        /// The segment last used, and its offset, so that walking a message takes linear time.
        index: usize,
        start: usize,
    },
}

impl Datatype {
    pub(crate) const EMPTY: Self = Self { len: 0, layout: Layout::Contiguous(ptr::null_mut()) };

    /// # Safety
    /// Until the request completes, `memory` is readable for a send, or writable and otherwise
    /// unused for a receive.
    #[inline(always)]
    pub(crate) unsafe fn contiguous(memory: IoVec) -> Self {
        Self { len: memory.len, layout: Layout::Contiguous(memory.base) }
    }

    /// # Safety
    /// As for [`contiguous`](Self::contiguous), of each segment. The list stays unchanged too.
    pub(crate) unsafe fn scattered(list: &[IoVec]) -> Self {
        let layout = Layout::Scattered { list: list.into(), index: 0, start: 0 };
        Self { len: IoVec::total_len(list), layout }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn as_contiguous(&self) -> Option<IoVec> {
        match self.layout {
            Layout::Contiguous(base) => Some(IoVec { base, len: self.len }),
            Layout::Scattered { .. } => None,
        }
    }

    /// Shows `visit` the non-empty pieces of `len` bytes at `offset`, until they or the buffer
    /// end or it returns false.
    #[inline(always)]
    fn walk(&mut self, offset: usize, len: usize, mut visit: impl FnMut(IoVec) -> bool) {
        let len = len.min(self.len.saturating_sub(offset));
        match &mut self.layout {
            _ if len == 0 => {}
            Layout::Contiguous(base) => drop(visit(IoVec { base: base.wrapping_add(offset), len })),
            Layout::Scattered { list, index, start } => {
                // SAFETY: promised to `scattered`.
                walk_list(unsafe { list.as_ref() }, (index, start), offset, len, &mut visit);
            }
        }
    }

    /// Fills `out` with a send's bytes from `offset` on.
    #[inline(always)]
    pub(crate) fn pack(&mut self, offset: usize, out: &mut [u8]) {
        let mut next = out.as_mut_ptr();
        self.walk(offset, out.len(), |piece| {
            // SAFETY: the piece was promised readable, and all together fit `out`.
            unsafe { ucs::copy::raw(piece.base, next, piece.len) };
            next = next.wrapping_add(piece.len);
            true
        });
    }

    /// Writes `bytes` to a receive's buffer at `offset`, and drops what does not fit.
    #[inline(always)]
    pub(crate) fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        match self.layout {
            Layout::Contiguous(base) if offset <= self.len && bytes.len() <= self.len - offset => {
                // SAFETY: the range is inside the buffer, which was promised writable.
                unsafe { ucs::copy::raw(bytes.as_ptr(), base.wrapping_add(offset), bytes.len()) };
            }
            _ => self.unpack_piecewise(offset, bytes),
        }
    }

    #[inline(never)]
    fn unpack_piecewise(&mut self, offset: usize, bytes: &[u8]) {
        let mut next = bytes.as_ptr();
        self.walk(offset, bytes.len(), |piece| {
            // SAFETY: the piece was promised writable, and all together are within `bytes`.
            unsafe { ucs::copy::raw(next, piece.base, piece.len) };
            next = next.wrapping_add(piece.len);
            true
        });
    }

    /// As much of `len` bytes at `offset` as `max_segments` segments hold.
    pub(crate) fn segments(&mut self, offset: usize, len: usize, max_segments: usize) -> Segments {
        let mut segments = Segments::new();
        self.walk(offset, len, |piece| {
            segments.push(piece);
            segments.len() < max_segments.min(MAX_SEGMENTS)
        });
        segments
    }
}

/// The range must lie within the list.
#[inline(never)]
fn walk_list(
    list: &[IoVec],
    (index, start): (&mut usize, &mut usize),
    mut offset: usize,
    mut len: usize,
    visit: &mut dyn FnMut(IoVec) -> bool,
) {
    while offset < *start {
        *index -= 1;
        *start -= list[*index].len;
    }
    while len > 0 {
        let mut segment = list[*index];
        if offset - *start >= segment.len {
            (*index, *start) = (*index + 1, *start + segment.len);
            continue;
        }
        segment.split_off(offset - *start);
        let piece = segment.split_off(len);
        (offset, len) = (offset + piece.len, len - piece.len);
        if !visit(piece) {
            break;
        }
    }
}
