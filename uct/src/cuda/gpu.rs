//! One device: its primary context, and the streams and pinned buffers that we keep in it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ucs::sys::{Origin, inherited};
use ucs::{Result, log};

use super::CudaConfig;
use super::driver::{Driver, Handle, STREAM_NON_BLOCKING, call};
use crate::IoVec;

/// Pinned host memory, with a stream of its own so that it can be waited for alone.
#[derive(Clone, Copy)]
struct Pinned {
    memory: IoVec,
    stream: Handle,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Pinned>,
    /// Those whose last copy could not be waited for, so that the device may still be using them.
    doubtful: Vec<Pinned>,
    /// Those that exist, idle or not.
    count: u32,
}

pub(super) struct Gpu {
    pub(super) driver: &'static Driver,
    device: c_int,
    context: Handle,
    /// For the work that is waited for at once. Unlike the default stream, it does not wait for
    /// the application's kernels, which may be waiting for a message.
    pub(super) stream: Option<Handle>,
    config: CudaConfig,
    pool: Mutex<Pool>,
    /// The driver does not survive `fork`.
    origin: Origin,
}

impl Gpu {
    /// Starts the driver and the device's primary context, unless the application has.
    pub(super) fn open(driver: &'static Driver, ordinal: u16, config: &CudaConfig) -> Result<Self> {
        let (mut device, mut context) = (0, Handle::default());
        // SAFETY: each call writes only to the place that it is given.
        unsafe {
            call!(driver, cuInit(0))?;
            call!(driver, cuDeviceGet(&mut device, ordinal.into()))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let (config, pool) = (config.clone(), Mutex::default());
        let mut gpu =
            Self { driver, device, context, stream: None, config, pool, origin: Origin::here() };
        gpu.stream = Some(gpu.within(|| gpu.new_stream())?);
        Ok(gpu)
    }

    /// Runs `work` with our context current, and then gives the thread its own back.
    pub(super) fn within<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.origin.is_inherited() {
            return Err(inherited("device memory"));
        }
        // SAFETY: we hold a reference to the context.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.context))? };
        let result = work();
        // SAFETY: it writes only to the place that it is given.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut Handle::default()) };
        result
    }

    /// Runs `work`, which queues something on the stream that it is given, and waits for that.
    pub(super) fn run(&self, work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        let stream = self.stream.unwrap_or_default();
        self.within(|| {
            work(stream)?;
            // SAFETY: the stream is ours.
            unsafe { call!(self.driver, cuStreamSynchronize(stream)) }
        })
    }

    /// Returns when the bytes have landed. `cuMemcpy` would not, from pageable memory.
    ///
    /// # Safety
    /// Both ranges are valid for `len` bytes, and they do not overlap.
    pub(super) unsafe fn copy(&self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: the caller vouches for the ranges. The copy ends before we return, unless the
        // wait for it fails, which leaves nothing more to try.
        self.run(|stream| unsafe { call!(self.driver, cuMemcpyAsync(to, from, len, stream)) })
    }

    fn new_stream(&self) -> Result<Handle> {
        let mut stream = Handle::default();
        // SAFETY: it writes only to the place that it is given.
        unsafe { call!(self.driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))? };
        Ok(stream)
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A staging buffer, unless the limit has been reached or there is no memory for one.
    pub(super) fn stage(self: &Arc<Self>) -> Option<Stage> {
        let mut pool = self.pool();
        let recovered = |pool: &mut Pool| pool.doubtful.pop_if(|pinned| self.wait(pinned).is_ok());
        let pinned = match pool.idle.pop().or_else(|| recovered(&mut pool)) {
            Some(pinned) => pinned,
            None if pool.count >= self.config.max_buffers => return None,
            None => {
                let made = self.within(|| self.pin());
                let pinned = made.inspect_err(|why| log!(Diag, "copying unstaged: {why}")).ok()?;
                pool.count += 1;
                pinned
            }
        };
        Some(Stage { gpu: self.clone(), pinned, is_busy: false })
    }

    /// Returns once the device has done with a buffer.
    fn wait(&self, pinned: &Pinned) -> Result<()> {
        // SAFETY: the stream is ours.
        self.within(|| unsafe { call!(self.driver, cuStreamSynchronize(pinned.stream)) })
    }

    fn pin(&self) -> Result<Pinned> {
        let mut memory = IoVec { base: null_mut(), len: self.config.buffer_size.0.max(1) };
        let stream = self.new_stream()?;
        // SAFETY: the stream is ours, and so is the memory, which is cleared so that it can be
        // seen as a slice.
        unsafe {
            call!(self.driver, cuMemHostAlloc(&mut memory.base, memory.len, 0))
                .inspect_err(|_| _ = (self.driver.cuStreamDestroy_v2)(stream))?;
            memory.base.write_bytes(0, memory.len);
        }
        Ok(Pinned { memory, stream })
    }
}

impl Drop for Gpu {
    /// Failures are ignored: at exit the driver may be gone already, and all of this with it.
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            return;
        }
        let (driver, Pool { mut idle, doubtful, .. }) =
            (self.driver, std::mem::take(&mut *self.pool()));
        idle.extend(doubtful.into_iter().filter(|pinned| self.wait(pinned).is_ok()));
        // SAFETY: all of it is ours, and idle, since each stage holds a reference to us.
        unsafe {
            let _ = self.within(|| {
                for Pinned { memory, stream } in idle {
                    (driver.cuMemFreeHost)(memory.base);
                    (driver.cuStreamDestroy_v2)(stream);
                }
                self.stream.into_iter().for_each(|stream| _ = (driver.cuStreamDestroy_v2)(stream));
                Ok(())
            });
            (driver.cuDevicePrimaryCtxRelease_v2)(self.device);
        }
    }
}

/// The use of a staging buffer, with at most one copy under way. Dropping it waits for that.
pub(super) struct Stage {
    gpu: Arc<Gpu>,
    pinned: Pinned,
    is_busy: bool,
}

impl Stage {
    pub(super) fn capacity(&self) -> usize {
        self.pinned.memory.len
    }

    /// Begins to fill the front of the buffer.
    ///
    /// # Safety
    /// `source` fits, and is readable until the next [`bytes`](Self::bytes) or the drop.
    pub(super) unsafe fn fetch(&mut self, source: IoVec) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.start(self.pinned.memory.base, source.base, source.len) }
    }

    /// Begins to copy out the front of the buffer.
    ///
    /// # Safety
    /// `destination` fits, and is writable until the next [`bytes`](Self::bytes) or the drop.
    pub(super) unsafe fn store(&mut self, destination: IoVec) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.start(destination.base, self.pinned.memory.base, destination.len) }
    }

    /// # Safety
    /// One range is in this buffer, and the other is valid until the copy has been waited for.
    unsafe fn start(&mut self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        let (gpu, stream) = (&self.gpu, self.pinned.stream);
        self.is_busy = true;
        // SAFETY: the caller vouches for one range, and the other is hidden while we are busy.
        gpu.within(|| unsafe { call!(gpu.driver, cuMemcpyAsync(to, from, len, stream)) })
    }

    /// The buffer, once its copy has ended.
    pub(super) fn bytes(&mut self) -> Result<&mut [u8]> {
        let memory = self.pinned.memory;
        if self.is_busy {
            self.gpu.wait(&self.pinned)?;
            self.is_busy = false;
        }
        // SAFETY: the memory is initialised and ours, and the device has done with it.
        Ok(unsafe { std::slice::from_raw_parts_mut(memory.base, memory.len) })
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // A child of `fork` may have inherited the pool locked.
        if self.gpu.origin.is_inherited() {
            return;
        }
        let is_idle = self.bytes().is_ok();
        let mut pool = self.gpu.pool();
        if is_idle { &mut pool.idle } else { &mut pool.doubtful }.push(self.pinned);
    }
}
