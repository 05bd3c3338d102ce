//! One transfer's use of device memory, which it packs and unpacks through staging buffers.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ucs::{Error, Result, Status};
use uct::{DeviceReader, DeviceWriter, IoVec};

use crate::memory::Device;

struct Pipes {
    device: Device,
    memory: IoVec,
    // Made at the first use, so that a receive that is only posted costs the driver nothing.
    reader: Option<DeviceReader>,
    writer: Option<DeviceWriter>,
}

/// It is shared, so that a mapping that is closed can end it from any thread. Once it has failed or
/// ended, no copy of it is under way, and it holds the cause.
pub(crate) struct Staged(Mutex<Result<Pipes>>);

impl Staged {
    /// # Safety
    /// Until it has ended or is dropped, `memory` is on `device`, and valid for the calls made.
    pub(crate) unsafe fn new(device: Device, memory: IoVec) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Ok(Pipes { device, memory, reader: None, writer: None }))))
    }

    fn lock(&self) -> MutexGuard<'_, Result<Pipes>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, step: impl FnOnce(&mut Pipes) -> Result<()>) -> Result<(), Status> {
        let mut state = self.lock();
        let done = step(state.as_mut().map_err(|cause| cause.status())?);
        done.map_err(|cause| {
            *state = Err(cause.clone());
            cause.status()
        })
    }

    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Status> {
        self.run(|Pipes { device, memory, reader, .. }| {
            let reader = match reader {
                Some(reader) => reader,
                // SAFETY: promised to `new`.
                None => reader.insert(unsafe { device.cuda.reader(device.kind, *memory) }?),
            };
            reader.read(offset, out)
        })
    }

    /// The bytes may not land before [`finish`](Self::finish).
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.run(|Pipes { device, memory, writer, .. }| {
            let writer = match writer {
                Some(writer) => writer,
                // SAFETY: promised to `new`.
                None => writer.insert(unsafe { device.cuda.writer(device.kind, *memory) }?),
            };
            writer.write(offset, bytes)
        })
    }

    /// Lands what was written, and ends it.
    pub(crate) fn finish(&self) -> Result<()> {
        // The lock is kept, so that `end` waits for this too.
        let mut state = self.lock();
        let pipes = std::mem::replace(&mut *state, Err(Status::InvalidAddress.into()))?;
        pipes.writer.map_or(Ok(()), |mut writer| writer.finish())
    }

    /// Waits for the copies under way, and begins no more.
    pub(crate) fn end(&self) {
        *self.lock() = Err(Status::InvalidAddress.into());
    }

    /// Why a call has failed.
    pub(crate) fn cause(&self) -> Option<Error> {
        self.lock().as_ref().err().cloned()
    }
}
