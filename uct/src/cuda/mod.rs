//! The CUDA memory domain: tells device memory from host memory, allocates it, and copies it.
//!
//! It carries no messages, and peers cannot reach its memory. The driver is started only for a
//! call that names a device.
#![allow(unsafe_code)]

mod allocation;
mod driver;
mod gpu;
mod staging;

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

pub use allocation::DeviceAllocation;
use driver::{Driver, SUCCESS, call};
use gpu::Gpu;
pub use staging::{DeviceReader, DeviceWriter};
use ucs::config::Size;
use ucs::{Result, error};

use crate::{IoVec, MemoryKind};

ucs::settings! {
    /// The settings of the [`CudaDomain`].
    pub struct CudaConfig {
        /// The size of each pinned buffer through which device memory is staged.
        "CUDA_COPY_BUFFER_SIZE" buffer_size: Size = "256k",
        /// The most staging buffers for one device. A transfer that is under way uses two, and
        /// one that finds none copies without overlap.
        "CUDA_COPY_MAX_BUFFERS" max_buffers: u32 = "128",
    }
}

/// The CUDA driver, and what we keep on each device that has been used. Threads can share it.
///
/// No call needs a current context, or changes the calling thread's. None waits for the
/// application's kernels, so those must have finished with the memory.
pub struct CudaDomain {
    driver: &'static Driver,
    config: CudaConfig,
    gpus: Mutex<BTreeMap<u16, Arc<Gpu>>>,
}

impl CudaDomain {
    /// What `UCX_TLS` calls it.
    pub const NAME: &str = "cuda_copy";

    /// Loads the driver, without starting it, or says why there is none.
    pub fn open(config: &CudaConfig) -> Result<Self> {
        Ok(Self { driver: Driver::get()?, config: config.clone(), gpus: Mutex::default() })
    }

    /// Asks the driver what is at `address`. Nothing is remembered, so the answer is never stale.
    #[inline]
    pub fn kind_of(&self, address: *const u8) -> Result<MemoryKind> {
        use driver::{ATTRIBUTE_DEVICE_ORDINAL, ATTRIBUTE_IS_MANAGED, ATTRIBUTE_MEMORY_TYPE};
        let mut asked = [ATTRIBUTE_MEMORY_TYPE, ATTRIBUTE_IS_MANAGED, ATTRIBUTE_DEVICE_ORDINAL];
        let mut answers: [c_uint; 3] = [0; 3];
        let mut places = answers.each_mut().map(|answer| std::ptr::from_mut(answer).cast());
        // SAFETY: each answer takes at most four bytes, and `address` is not followed. Unlike the
        // call for one attribute, this one needs no context and takes any address.
        let code = unsafe {
            (self.driver.cuPointerGetAttributes)(
                3,
                asked.as_mut_ptr(),
                places.as_mut_ptr(),
                address.addr(),
            )
        };
        let [memory_type, is_managed, device] = answers;
        match code {
            SUCCESS if is_managed != 0 => Ok(MemoryKind::CudaManaged(device as u16)),
            SUCCESS if memory_type == driver::MEMORY_TYPE_DEVICE => {
                Ok(MemoryKind::Cuda(device as u16))
            }
            SUCCESS | driver::NOT_INITIALIZED | driver::INVALID_VALUE => Ok(MemoryKind::Host),
            // A driver that failed to start, or has shut down, has no memory.
            _ if self.count_devices().is_err() => Ok(MemoryKind::Host),
            _ => self.driver.check("cuPointerGetAttributes", code).map(|()| MemoryKind::Host),
        }
    }

    fn count_devices(&self) -> Result<u16> {
        let mut count: c_int = 0;
        // SAFETY: it writes only to the place that it is given.
        unsafe { call!(self.driver, cuDeviceGetCount(&mut count))? };
        Ok(count as u16)
    }

    /// Starts the driver, and returns how many devices it has.
    pub fn device_count(&self) -> Result<u16> {
        // SAFETY: it may be called any number of times.
        unsafe { call!(self.driver, cuInit(0))? };
        self.count_devices()
    }

    /// The device of the calling thread's current context, if it has one.
    pub fn current_device(&self) -> Option<u16> {
        let mut device: c_int = 0;
        // SAFETY: it writes only to the place that it is given.
        (unsafe { (self.driver.cuCtxGetDevice)(&mut device) } == SUCCESS).then_some(device as u16)
    }

    fn gpu(&self, kind: MemoryKind) -> Result<Arc<Gpu>> {
        let (MemoryKind::Cuda(ordinal) | MemoryKind::CudaManaged(ordinal)) = kind else {
            return Err(error!(InvalidParam, "{kind} memory is not CUDA memory"));
        };
        let mut gpus = self.gpus.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = gpus.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Gpu::open(self.driver, ordinal, &self.config);
        let gpu = gpu.map_err(|why| why.context(format_args!("CUDA device {ordinal}")))?;
        Ok(gpus.entry(ordinal).or_insert(Arc::new(gpu)).clone())
    }

    /// Allocates `len` zeroed bytes of this kind.
    pub fn allocate(&self, kind: MemoryKind, len: usize) -> Result<DeviceAllocation> {
        let allocation = self.gpu(kind).and_then(|gpu| DeviceAllocation::new(gpu, kind, len));
        allocation
            .map_err(|why| why.context(format_args!("allocating {len} bytes of {kind} memory")))
    }

    /// Copies `from` to `to`, and returns when it has landed. One of them is of this `kind`, and
    /// the other is of any.
    ///
    /// # Safety
    /// `from` is readable, `to` is writable for as many bytes, and they do not overlap.
    pub unsafe fn copy(&self, kind: MemoryKind, to: *mut u8, from: IoVec) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.gpu(kind)?.copy(to, from.base, from.len) }
    }

    /// A pipelined reader of `memory`, which is of this `kind`.
    ///
    /// # Safety
    /// `memory` is readable until the reader is dropped.
    #[doc(hidden)]
    pub unsafe fn reader(&self, kind: MemoryKind, memory: IoVec) -> Result<DeviceReader> {
        // SAFETY: the caller makes the same promise.
        Ok(unsafe { DeviceReader::new(self.gpu(kind)?, memory) })
    }

    /// A pipelined writer of `memory`, which is of this `kind`.
    ///
    /// # Safety
    /// `memory` is writable until the writer is dropped.
    #[doc(hidden)]
    pub unsafe fn writer(&self, kind: MemoryKind, memory: IoVec) -> Result<DeviceWriter> {
        // SAFETY: the caller makes the same promise.
        Ok(unsafe { DeviceWriter::new(self.gpu(kind)?, memory) })
    }
}

impl fmt::Debug for CudaDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaDomain").field("config", &self.config).finish_non_exhaustive()
    }
}
