//! Raw ranges of memory, and checked access to those that others may change at any moment.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ucs::{Error, Status, error};

use crate::{Atomic, AtomicOp, Width};

/// A range of this process's memory, laid out as `struct iovec`. It borrows nothing: the unsafe
/// function that takes it says how long the memory must last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IoVec {
    /// The first byte.
    pub base: *mut u8,
    /// The number of bytes.
    pub len: usize,
}

// SAFETY: it is only two numbers until unsafe code uses it.
unsafe impl Send for IoVec {}
// SAFETY: as above.
unsafe impl Sync for IoVec {}

impl IoVec {
    /// The bytes in all of `segments`, or `usize::MAX` if they are more.
    #[inline]
    pub fn total_len(segments: &[Self]) -> usize {
        segments.iter().fold(0, |sum, segment| sum.saturating_add(segment.len))
    }

    /// Takes up to `len` bytes off the front.
    #[inline]
    pub fn split_to(&mut self, len: usize) -> Self {
        let front = Self { base: self.base, len: len.min(self.len) };
        *self = Self { base: self.base.wrapping_add(front.len), len: self.len - front.len };
        front
    }

    /// The `len` bytes at `offset`.
    #[doc(hidden)]
    pub fn range(self, offset: usize, len: usize) -> Result<Self, Error> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(Self { base: self.base.wrapping_add(offset), len }),
            _ => {
                Err(error!(OutOfRange, "{len} bytes at {offset} are not within {} bytes", self.len))
            }
        }
    }
}

impl From<&[u8]> for IoVec {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self { base: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }
}

impl From<&mut [u8]> for IoVec {
    #[inline]
    fn from(bytes: &mut [u8]) -> Self {
        Self { base: bytes.as_mut_ptr(), len: bytes.len() }
    }
}

/// Memory that peers may read and write concurrently, so that it never yields a slice.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    memory: IoVec,
    owner: PhantomData<&'a ()>,
}

macro_rules! apply {
    ($word:expr, $atomic:expr, $int:ty) => {{
        // SeqCst pairs with every other atomic access to the word, local or remote.
        let (word, operand, order) = ($word, $atomic.operand as $int, Ordering::SeqCst);
        match $atomic.op {
            AtomicOp::Add => word.fetch_add(operand, order),
            AtomicOp::And => word.fetch_and(operand, order),
            AtomicOp::Or => word.fetch_or(operand, order),
            AtomicOp::Xor => word.fetch_xor(operand, order),
            AtomicOp::Swap => word.swap(operand, order),
            AtomicOp::CompareSwap { expected } => word
                .compare_exchange(expected as $int, operand, order, order)
                .unwrap_or_else(|found| found),
        }
    }};
}

impl<'a> Span<'a> {
    /// Checked access to `memory`.
    ///
    /// # Safety
    /// For `'a`, `memory` is valid for the accesses that will be made, and no Rust reference
    /// conflicts with them.
    #[inline]
    pub unsafe fn new(memory: IoVec) -> Self {
        Self { memory, owner: PhantomData }
    }

    /// The address of `len` bytes at `offset`, if they are inside.
    #[inline]
    fn locate(self, offset: u64, len: usize) -> Result<*mut u8, Status> {
        match self.memory.len.checked_sub(len) {
            Some(last) if offset <= last as u64 => {
                Ok(self.memory.base.wrapping_add(offset as usize))
            }
            _ => Err(Status::OutOfRange),
        }
    }

    /// Fails unless `len` bytes at `offset` are inside.
    pub(crate) fn check(self, offset: u64, len: usize) -> Result<(), Status> {
        self.locate(offset, len).map(drop)
    }

    /// Copies out the bytes at `offset`, or fails with `OutOfRange`.
    #[inline]
    pub fn read(self, offset: u64, data: &mut [u8]) -> Result<(), Status> {
        // SAFETY: `data` is a live mutable slice.
        unsafe { self.read_into(offset, &[data.into()]) }
    }

    /// Copies `data` in at `offset`, or fails with `OutOfRange`.
    #[inline]
    pub fn write(self, offset: u64, data: &[u8]) -> Result<(), Status> {
        // SAFETY: `data` is a live slice.
        unsafe { self.write_from(offset, &[data.into()]) }
    }

    /// # Safety
    /// `destination` is writable.
    #[inline]
    pub(crate) unsafe fn read_into(self, offset: u64, destination: &[IoVec]) -> Result<(), Status> {
        let mut source = self.locate(offset, IoVec::total_len(destination))?;
        for segment in destination {
            // SAFETY: `locate` checked our side, and the caller vouches for the other.
            unsafe { ucs::copy::racy(source, segment.base, segment.len) };
            source = source.wrapping_add(segment.len);
        }
        Ok(())
    }

    /// # Safety
    /// `source` is readable.
    #[inline]
    pub(crate) unsafe fn write_from(self, offset: u64, source: &[IoVec]) -> Result<(), Status> {
        let mut destination = self.locate(offset, IoVec::total_len(source))?;
        for segment in source {
            // SAFETY: `locate` checked our side, and the caller vouches for the other.
            unsafe { ucs::copy::racy(segment.base, destination, segment.len) };
            destination = destination.wrapping_add(segment.len);
        }
        Ok(())
    }

    #[inline]
    fn locate_word<T>(self, offset: u64) -> Result<*mut T, Status> {
        let word = self.locate(offset, size_of::<T>())?;
        if word.addr() % size_of::<T>() == 0 {
            Ok(word.cast())
        } else {
            Err(Status::InvalidAddress)
        }
    }

    /// The aligned 32-bit word at `offset`.
    #[inline]
    pub fn word32(self, offset: u64) -> Result<&'a AtomicU32, Status> {
        // SAFETY: the word is inside the span and aligned.
        self.locate_word(offset).map(|word| unsafe { AtomicU32::from_ptr(word) })
    }

    /// The aligned 64-bit word at `offset`.
    #[inline]
    pub fn word64(self, offset: u64) -> Result<&'a AtomicU64, Status> {
        // SAFETY: the word is inside the span and aligned.
        self.locate_word(offset).map(|word| unsafe { AtomicU64::from_ptr(word) })
    }

    /// Applies `atomic` and returns what the word held.
    #[inline(always)]
    pub fn apply(self, offset: u64, atomic: Atomic) -> Result<u64, Status> {
        Ok(match atomic.width {
            Width::U32 => apply!(self.word32(offset)?, atomic, u32).into(),
            Width::U64 => apply!(self.word64(offset)?, atomic, u64),
        })
    }
}
