//! The memory of a message, however it is laid out, addressed by its offset in the message.
#![allow(unsafe_code, unreachable_pub)]

mod generic;
mod staged;

use std::ptr::{self, NonNull};
use std::sync::Arc;

pub(crate) use generic::{Generic, GenericOps};
use smallvec::SmallVec;
pub(crate) use staged::Staged;
use ucs::copy::Stores;
use ucs::{Error, Status};
use uct::{Access, IoVec};

use crate::memory::Window;

/// As many segments as one transport operation is given.
pub(crate) type Segments = SmallVec<[IoVec; MAX_SEGMENTS]>;
const MAX_SEGMENTS: usize = 32;

/// A request's buffer.
#[allow(missing_debug_implementations, reason = "only sealed traits name it")]
pub struct Datatype {
    len: usize,
    layout: Layout,
}

enum Layout {
    Contiguous(*mut u8),
    /// Contiguous, and others may write it meanwhile.
    Shared(*mut u8),
    /// Contiguous in another process. Only an adapter reaches it.
    Imported(*mut u8),
    Scattered {
        list: NonNull<[IoVec]>,
        /// The segment last used, and its offset, so that walking a message takes linear time.
        index: usize,
        start: usize,
    },
    Generic(Generic),
    /// In the memory of a device.
    Staged(Arc<Staged>),
    /// The bytes at `address` of a mapping that may be closed at any moment.
    Window {
        window: NonNull<Window>,
        address: u64,
    },
}

/// What protocols can do with a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    /// One range of host memory.
    Contiguous,
    Imported,
    Scattered,
    /// It can only be packed and unpacked, in order.
    Packed,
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
    /// Until the request completes, `memory` is valid and no reference to it exists.
    pub(crate) unsafe fn shared(memory: IoVec) -> Self {
        Self { len: memory.len, layout: Layout::Shared(memory.base) }
    }

    /// A range of the imported mapping that the request holds.
    pub(crate) fn imported(memory: IoVec) -> Self {
        Self { len: memory.len, layout: Layout::Imported(memory.base) }
    }

    /// # Safety
    /// As for [`contiguous`](Self::contiguous), of each segment. The list stays unchanged too.
    pub(crate) unsafe fn scattered(list: &[IoVec]) -> Self {
        let layout = Layout::Scattered { list: list.into(), index: 0, start: 0 };
        Self { len: IoVec::total_len(list), layout }
    }

    /// `len` bytes that `generic` packs or unpacks.
    pub(crate) fn generic(generic: Generic, len: usize) -> Self {
        Self { len, layout: Layout::Generic(generic) }
    }

    /// The `len` bytes of device memory that `staged` was made for.
    pub(crate) fn staged(staged: Arc<Staged>, len: usize) -> Self {
        Self { len, layout: Layout::Staged(staged) }
    }

    /// # Safety
    /// `window` outlives the request.
    pub(crate) unsafe fn window(window: &Window, address: u64, len: usize) -> Self {
        Self { len, layout: Layout::Window { window: window.into(), address } }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn shape(&self) -> Shape {
        match self.layout {
            Layout::Contiguous(_) | Layout::Shared(_) => Shape::Contiguous,
            Layout::Imported(_) => Shape::Imported,
            Layout::Scattered { .. } => Shape::Scattered,
            Layout::Generic(_) | Layout::Staged(_) | Layout::Window { .. } => Shape::Packed,
        }
    }

    /// Whether its request must call [`finish`](Self::finish).
    #[inline(always)]
    pub(crate) fn needs_finish(&self) -> bool {
        matches!(self.layout, Layout::Generic(_) | Layout::Staged(_))
    }

    /// The one range that it is, for a transport to read or write.
    #[inline(always)]
    pub(crate) fn range(&self) -> Option<IoVec> {
        match self.layout {
            Layout::Contiguous(base) | Layout::Shared(base) | Layout::Imported(base) => {
                Some(IoVec { base, len: self.len })
            }
            _ => None,
        }
    }

    /// Up to `len` bytes at `offset` of a buffer that is one [`range`](Self::range).
    ///
    /// # Safety
    /// The request that gets the part completes before the one that has the whole, and no two
    /// parts that are received into overlap.
    pub(crate) unsafe fn part(&self, offset: usize, len: usize) -> Self {
        let len = len.min(self.len.saturating_sub(offset));
        let layout = match self.layout {
            Layout::Contiguous(base) => Layout::Contiguous(base.wrapping_add(offset)),
            Layout::Shared(base) => Layout::Shared(base.wrapping_add(offset)),
            Layout::Imported(base) => Layout::Imported(base.wrapping_add(offset)),
            _ => return Self::EMPTY,
        };
        Self { len, layout }
    }

    /// Ends the use of a generic buffer, or lands the last bytes of a device's. Any other needs
    /// nothing.
    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        if !self.needs_finish() {
            return Ok(());
        }
        match std::mem::replace(&mut self.layout, Layout::Imported(ptr::null_mut())) {
            // SAFETY: the layout was its only copy in use, and is gone.
            Layout::Generic(generic) => unsafe { generic.finish() },
            Layout::Staged(staged) => staged.finish()?,
            _ => {}
        }
        Ok(())
    }

    /// Why packing or unpacking has failed with `status`.
    pub(crate) fn cause(&self, status: Status) -> Error {
        match &self.layout {
            Layout::Staged(staged) => staged.cause(),
            _ => None,
        }
        .unwrap_or(status.into())
    }

    /// Shows `visit` the non-empty pieces of `len` bytes at `offset` that this processor can
    /// reach, until they or the buffer end or it returns false.
    #[inline(always)]
    fn walk(&mut self, offset: usize, len: usize, mut visit: impl FnMut(IoVec) -> bool) {
        let len = len.min(self.len.saturating_sub(offset));
        match &mut self.layout {
            _ if len == 0 => {}
            Layout::Contiguous(base) | Layout::Shared(base) => {
                visit(IoVec { base: base.wrapping_add(offset), len });
            }
            Layout::Scattered { list, index, start } => {
                // SAFETY: promised to `scattered`.
                walk_list(unsafe { list.as_ref() }, (index, start), offset, len, &mut visit);
            }
            Layout::Imported(_)
            | Layout::Generic(_)
            | Layout::Staged(_)
            | Layout::Window { .. } => {}
        }
    }

    /// Puts a send's bytes from `offset` on into `out`, and returns how many. Only a generic
    /// buffer may stop short, and never at none.
    #[inline(always)]
    pub(crate) fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        match self.layout {
            Layout::Contiguous(base) if offset <= self.len && out.len() <= self.len - offset => {
                // SAFETY: the range is inside the buffer, which was promised readable.
                unsafe { ucs::copy::raw(base.wrapping_add(offset), out.as_mut_ptr(), out.len()) };
                Ok(out.len())
            }
            _ => self.pack_piecewise(offset, out),
        }
    }

    /// Like [`pack`](Self::pack), with these `stores` if the bytes are in one piece.
    #[inline(always)]
    pub(crate) fn pack_with(
        &mut self,
        stores: Stores,
        offset: usize,
        out: &mut [u8],
    ) -> Result<usize, Status> {
        match self.layout {
            Layout::Contiguous(base)
                if stores == Stores::Streaming
                    && offset <= self.len
                    && out.len() <= self.len - offset =>
            {
                // SAFETY: the range is inside the buffer, which was promised readable and unchanged.
                stores
                    .copy(unsafe { std::slice::from_raw_parts(base.add(offset), out.len()) }, out);
                Ok(out.len())
            }
            _ => self.pack(offset, out),
        }
    }

    #[inline(never)]
    fn pack_piecewise(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        match self.layout {
            _ if out.is_empty() => {}
            Layout::Imported(_) => return Err(Status::Unsupported),
            Layout::Generic(generic) => return generic.pack(offset, self.len - offset, out),
            Layout::Staged(ref staged) => staged.read(offset, out)?,
            Layout::Window { window, address } => {
                let (address, len) = (address + offset as u64, out.len());
                // SAFETY: promised to `window`.
                let window = unsafe { window.as_ref() };
                window.with(Access::READ, address, len as u64, |span| span.read(0, out))?;
            }
            Layout::Contiguous(_) | Layout::Shared(_) | Layout::Scattered { .. } => {
                let (copy, mut next) = (self.copier(), out.as_mut_ptr());
                self.walk(offset, out.len(), |piece| {
                    // SAFETY: the piece was promised readable, and all together fit `out`.
                    unsafe { copy(piece.base, next, piece.len) };
                    next = next.wrapping_add(piece.len);
                    true
                });
            }
        }
        Ok(out.len())
    }

    /// Writes `bytes` to a receive's buffer at `offset`, and drops what does not fit.
    #[inline(always)]
    pub(crate) fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        match self.layout {
            Layout::Contiguous(base) if offset <= self.len && bytes.len() <= self.len - offset => {
                // SAFETY: the range is inside the buffer, which was promised writable.
                unsafe { ucs::copy::raw(bytes.as_ptr(), base.wrapping_add(offset), bytes.len()) };
                Ok(())
            }
            _ => self.unpack_piecewise(offset, bytes),
        }
    }

    /// Writes a whole message to a receive's buffer if that takes only a copy, and says whether it
    /// did.
    #[inline(always)]
    pub(crate) fn unpack_simply(&self, bytes: &[u8]) -> bool {
        let Layout::Contiguous(base) = self.layout else { return false };
        let fits = bytes.len() <= self.len;
        if fits {
            // SAFETY: the range is inside the buffer, which was promised writable.
            unsafe { ucs::copy::raw(bytes.as_ptr(), base, bytes.len()) };
        }
        fits
    }

    #[inline(never)]
    fn unpack_piecewise(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        let bytes = &bytes[..bytes.len().min(self.len.saturating_sub(offset))];
        match self.layout {
            _ if bytes.is_empty() => Ok(()),
            Layout::Imported(_) | Layout::Window { .. } => Err(Status::Unsupported),
            Layout::Generic(generic) => generic.unpack(offset, bytes),
            Layout::Staged(ref staged) => staged.write(offset, bytes),
            Layout::Contiguous(_) | Layout::Shared(_) | Layout::Scattered { .. } => {
                let (copy, mut next) = (self.copier(), bytes.as_ptr());
                self.walk(offset, bytes.len(), |piece| {
                    // SAFETY: the piece was promised writable, and all are within `bytes`.
                    unsafe { copy(next, piece.base, piece.len) };
                    next = next.wrapping_add(piece.len);
                    true
                });
                Ok(())
            }
        }
    }

    fn copier(&self) -> unsafe fn(*const u8, *mut u8, usize) {
        if matches!(self.layout, Layout::Shared(_)) { ucs::copy::racy } else { ucs::copy::raw }
    }

    /// As much of `len` bytes at `offset` as `max_segments` segments of host memory hold.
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
        segment.split_to(offset - *start);
        let piece = segment.split_to(len);
        (offset, len) = (offset + piece.len, len - piece.len);
        if !visit(piece) {
            break;
        }
    }
}
