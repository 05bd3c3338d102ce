//! Streams of bytes out of and into device memory, through two pinned buffers: the device works on
//! one while the CPU works on the other. With no buffer to spare, each piece is copied directly.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ucs::Result;

use super::gpu::{Gpu, Stage};
use crate::IoVec;

/// A staging buffer, and the offsets of the bytes that it holds or is being filled with.
struct Window {
    stage: Stage,
    range: Range<usize>,
}

impl Window {
    fn of(gpu: &Arc<Gpu>) -> Option<Self> {
        gpu.stage().map(|stage| Self { stage, range: 0..0 })
    }
}

/// Reads device memory in pieces. Any order is right, and front to back is fast.
pub struct DeviceReader {
    gpu: Arc<Gpu>,
    memory: IoVec,
    current: Option<Window>,
    ahead: Option<Window>,
}

impl DeviceReader {
    /// # Safety
    /// `memory` is readable until this is dropped.
    pub(super) unsafe fn new(gpu: Arc<Gpu>, memory: IoVec) -> Self {
        Self { gpu, memory, current: None, ahead: None }
    }

    /// Copies out the bytes at `offset`, and begins to fetch those that follow.
    pub fn read(&mut self, mut offset: usize, mut out: &mut [u8]) -> Result<()> {
        let source = self.memory.range(offset, out.len())?;
        // Taken only now, so that a transfer that waits its turn holds none.
        if self.current.is_none() && !out.is_empty() {
            self.current = Window::of(&self.gpu);
        }
        while !out.is_empty() {
            let Some(current) = &mut self.current else {
                // SAFETY: promised to `new`, and `out` is as long.
                return unsafe { self.gpu.copy(out.as_mut_ptr(), source.base, source.len) };
            };
            if !current.range.contains(&offset) {
                match &mut self.ahead {
                    Some(ahead) if ahead.range.contains(&offset) => std::mem::swap(current, ahead),
                    _ => Self::fetch(current, self.memory, offset)?,
                }
                if current.range.end < self.memory.len {
                    self.ahead = self.ahead.take().or_else(|| Window::of(&self.gpu));
                    let (memory, next) = (self.memory, current.range.end);
                    self.ahead.iter_mut().try_for_each(|ahead| Self::fetch(ahead, memory, next))?;
                }
            }
            let Range { start, end } = current.range;
            let (piece, rest) = out.split_at_mut(out.len().min(end - offset));
            piece.copy_from_slice(&current.stage.bytes()?[offset - start..][..piece.len()]);
            (offset, out) = (offset + piece.len(), rest);
        }
        // The request may now wait long for an answer, and others can use the buffers meanwhile.
        if offset == self.memory.len {
            (self.current, self.ahead) = (None, None);
        }
        Ok(())
    }

    fn fetch(window: &mut Window, memory: IoVec, offset: usize) -> Result<()> {
        let source = memory.range(offset, window.stage.capacity().min(memory.len - offset))?;
        window.range = 0..0;
        // SAFETY: it fits, and `new` was promised that it outlasts the stage.
        unsafe { window.stage.fetch(source)? };
        window.range = offset..offset + source.len;
        Ok(())
    }
}

/// Writes device memory in pieces. Any order is right, and front to back is fast. Only
/// [`finish`](Self::finish) makes sure of the bytes; dropping it waits for the copies under way.
pub struct DeviceWriter {
    gpu: Arc<Gpu>,
    memory: IoVec,
    filling: Option<Window>,
    landing: Option<Window>,
}

impl DeviceWriter {
    /// # Safety
    /// `memory` is writable until this is dropped.
    pub(super) unsafe fn new(gpu: Arc<Gpu>, memory: IoVec) -> Self {
        Self { gpu, memory, filling: None, landing: None }
    }

    /// Takes the bytes for `offset`.
    pub fn write(&mut self, mut offset: usize, mut data: &[u8]) -> Result<()> {
        self.memory.range(offset, data.len())?;
        while !data.is_empty() {
            if self.filling.as_ref().is_some_and(|filling| filling.range.end != offset) {
                self.send_off()?;
            }
            if self.filling.is_none() {
                self.filling = Window::of(&self.gpu).or_else(|| self.landing.take());
                self.filling.iter_mut().for_each(|filling| filling.range = offset..offset);
            }
            let Some(Window { stage, range }) = &mut self.filling else {
                let to = self.memory.range(offset, data.len())?;
                // SAFETY: promised to `new`, and `data` is as long.
                return unsafe { self.gpu.copy(to.base, data.as_ptr(), to.len) };
            };
            let room = &mut stage.bytes()?[range.len()..];
            let (piece, rest) = data.split_at(data.len().min(room.len()));
            room[..piece.len()].copy_from_slice(piece);
            range.end += piece.len();
            (offset, data) = (range.end, rest);
            if range.len() == stage.capacity() {
                self.send_off()?;
            }
        }
        Ok(())
    }

    /// Begins to copy out what has been gathered. The copy before it ends first, so that of two
    /// writes to one byte the later wins.
    fn send_off(&mut self) -> Result<()> {
        let Some(mut window) = self.filling.take() else { return Ok(()) };
        self.await_landing()?;
        let destination = self.memory.range(window.range.start, window.range.len())?;
        // SAFETY: it fits, and `new` was promised that it outlasts the stage.
        unsafe { window.stage.store(destination)? };
        self.landing = Some(window);
        Ok(())
    }

    fn await_landing(&mut self) -> Result<()> {
        self.landing.take().map_or(Ok(()), |mut window| window.stage.bytes().map(drop))
    }

    /// Returns when all that was written is on the device. It may be written to again.
    pub fn finish(&mut self) -> Result<()> {
        self.send_off()?;
        self.await_landing()
    }
}

impl fmt::Debug for DeviceReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceReader").field(&self.memory).finish()
    }
}

impl fmt::Debug for DeviceWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceWriter").field(&self.memory).finish()
    }
}
