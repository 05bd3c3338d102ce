//! Memory that only a driver can copy. What kind a buffer is belongs to its mapping, or is asked
//! of the driver. It is never looked up in a cache.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::{Result, Status, error};
use uct::{Atomic, CudaDomain, IoVec, MemoryKind, Span};

use crate::Context;

/// A kind of memory other than the host's, and the domain that copies it.
#[derive(Clone)]
pub(crate) struct Device {
    pub(crate) cuda: Arc<CudaDomain>,
    pub(crate) kind: MemoryKind,
}

impl Context {
    /// Asks the CUDA driver what is at `address`. Without a driver, or if `UCX_TLS` leaves cuda
    /// out, everything counts as host memory.
    #[inline]
    pub fn memory_kind(&self, address: *const u8) -> Result<MemoryKind> {
        self.cuda().map_or(Ok(MemoryKind::Host), |cuda| cuda.kind_of(address))
    }

    /// The device that memory of this `kind` is on, if any. Fails if we cannot copy it.
    pub(crate) fn device(&self, kind: MemoryKind) -> Result<Option<Device>> {
        if kind == MemoryKind::Host {
            return Ok(None);
        }
        match self.cuda() {
            Ok(cuda) => Ok(Some(Device { cuda: cuda.clone(), kind })),
            Err(why) => Err(error!(Unsupported, "{kind} memory cannot be used: {why}")),
        }
    }
}

impl Device {
    /// # Safety
    /// `memory` is on the device, and readable.
    pub(super) unsafe fn read(&self, memory: IoVec, offset: usize, out: &mut [u8]) -> Result<()> {
        let source = memory.range(offset, out.len())?;
        // SAFETY: the caller vouches for one range, and the other is a slice that is as long.
        unsafe { self.cuda.copy(self.kind, out.as_mut_ptr(), source) }
    }

    /// # Safety
    /// `memory` is on the device, and writable.
    pub(super) unsafe fn write(&self, memory: IoVec, offset: usize, bytes: &[u8]) -> Result<()> {
        let destination = memory.range(offset, bytes.len())?;
        // SAFETY: the caller vouches for one range, and the other is a slice that is as long.
        unsafe { self.cuda.copy(self.kind, destination.base, bytes.into()) }
    }

    /// Applies `atomic` to a copy of `word`, writes that back, and returns what it held. The
    /// caller keeps other atomics away meanwhile.
    ///
    /// # Safety
    /// `word` is on the device, readable and writable.
    pub(super) unsafe fn apply(&self, word: IoVec, atomic: Atomic) -> Result<u64> {
        #[repr(align(8))]
        struct Aligned([u8; 8]);

        if !word.base.addr().is_multiple_of(word.len) {
            return Err(Status::InvalidAddress.into());
        }
        let copy = &mut Aligned([0; 8]).0[..word.len];
        // SAFETY: the caller vouches for the word, and the span is our only use of the copy.
        unsafe {
            self.read(word, 0, copy)?;
            let previous = Span::new((&mut *copy).into()).apply(0, atomic)?;
            self.write(word, 0, copy).map(|()| previous)
        }
    }
}
