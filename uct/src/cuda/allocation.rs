//! Device memory that we own.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use ucs::Result;

use super::driver::{ATTACH_GLOBAL, call};
use super::gpu::Gpu;
use crate::{IoVec, MemoryKind};

/// Device or managed memory, which is freed when this is dropped. It offers copies but no slice.
pub struct DeviceAllocation {
    gpu: Arc<Gpu>,
    memory: IoVec,
    kind: MemoryKind,
}

impl DeviceAllocation {
    pub(super) fn new(gpu: Arc<Gpu>, kind: MemoryKind, len: usize) -> Result<Self> {
        // The driver refuses to allocate nothing.
        let (driver, size, mut base) = (gpu.driver, len.max(1), std::ptr::null_mut());
        // SAFETY: each call writes only to the place that it is given.
        gpu.within(|| unsafe {
            match kind {
                MemoryKind::CudaManaged(_) => {
                    call!(driver, cuMemAllocManaged(&mut base, size, ATTACH_GLOBAL))
                }
                _ => call!(driver, cuMemAlloc_v2(&mut base, size)),
            }
        })?;
        let new = Self { gpu, memory: IoVec { base, len }, kind };
        // SAFETY: the memory is ours.
        new.gpu.run(|stream| unsafe { call!(driver, cuMemsetD8Async(base, 0, size, stream)) })?;
        Ok(new)
    }

    /// Where it is, for kernels and for the driver.
    #[inline]
    pub fn memory(&self) -> IoVec {
        self.memory
    }

    /// Its kind and device.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let source = self.memory.range(offset, data.len())?;
        // SAFETY: one range is ours, and the other is a slice that is as long.
        unsafe { self.gpu.copy(data.as_mut_ptr(), source.base, source.len) }
    }

    /// Copies `data` in at `offset`.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let destination = self.memory.range(offset, data.len())?;
        // SAFETY: one range is ours, and the other is a slice that is as long.
        unsafe { self.gpu.copy(destination.base, data.as_ptr(), destination.len) }
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours. If this fails, the driver is gone, and the memory with it.
        let _ =
            self.gpu.within(|| unsafe { call!(self.gpu.driver, cuMemFree_v2(self.memory.base)) });
    }
}

impl fmt::Debug for DeviceAllocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "DeviceAllocation({}, {:p}, {} bytes)",
            self.kind, self.memory.base, self.memory.len
        )
    }
}
