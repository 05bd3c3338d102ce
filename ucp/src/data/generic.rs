//! Buffers that the user's own functions pack and unpack.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use ucs::Status;

const MAX_ELEMENT: usize = 64 << 10;

/// The functions of a generic datatype. The engine is in mid-call when it runs them, so they do
/// not unwind and do not use the worker. Each is given this table, which may head a longer one.
#[repr(C)]
pub(crate) struct GenericOps {
    /// Puts bytes from an offset on into the slice, and returns how many.
    pub(crate) pack: unsafe fn(Generic, usize, &mut [u8]) -> Result<usize, Status>,
    pub(crate) unpack: unsafe fn(Generic, usize, &[u8]) -> Result<(), Status>,
    /// Called once, when the request ends.
    pub(crate) finish: unsafe fn(Generic),
}

/// One buffer of a generic datatype, in the middle of being packed or unpacked.
#[derive(Clone, Copy)]
pub(crate) struct Generic {
    ops: NonNull<GenericOps>,
    state: *mut (),
}

impl Generic {
    /// # Safety
    /// Until `finish` has been called, the table lives and its functions are safe to call on the
    /// result.
    pub(crate) unsafe fn new(ops: NonNull<GenericOps>, state: *mut ()) -> Self {
        Self { ops, state }
    }

    #[cfg(feature = "capi")]
    pub(crate) fn ops(self) -> NonNull<GenericOps> {
        self.ops
    }

    pub(crate) fn state(self) -> *mut () {
        self.state
    }

    /// Fills as much of `out` as the function will, which may keep an element whole.
    /// `left` bytes remain from `offset` on.
    pub(super) fn pack(self, offset: usize, left: usize, out: &mut [u8]) -> Result<usize, Status> {
        let filled = self.fill(offset, out)?;
        if filled > 0 {
            return Ok(filled);
        }
        // A receive that truncates may ask for only the start of an element.
        let mut whole = vec![0; left.min(out.len() + MAX_ELEMENT)];
        let len = self.fill(offset, &mut whole)?.min(out.len());
        out[..len].copy_from_slice(&whole[..len]);
        if len > 0 { Ok(len) } else { Err(Status::InvalidParam) }
    }

    fn fill(self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        let mut filled = 0;
        while filled < out.len() {
            // SAFETY: promised to `new`.
            match unsafe { (self.ops.as_ref().pack)(self, offset + filled, &mut out[filled..]) }? {
                0 => break,
                len if len > out.len() - filled => return Err(Status::InvalidParam),
                len => filled += len,
            }
        }
        Ok(filled)
    }

    pub(super) fn unpack(self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        // SAFETY: promised to `new`.
        unsafe { (self.ops.as_ref().unpack)(self, offset, bytes) }
    }

    /// # Safety
    /// No copy of it is used afterwards.
    pub(super) unsafe fn finish(self) {
        // SAFETY: promised to `new`.
        unsafe { (self.ops.as_ref().finish)(self) }
    }
}
