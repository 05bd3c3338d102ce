//! Handles to memory that peers have been given access to.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use ucs::{OsContext, Result, Status};

use super::{IoVec, Span};

/// A domain's record of one region. Dropping it revokes the region's key.
pub trait Registration: Send + Sync {
    /// Appends the packed key to `out`.
    fn pack_key(&self, out: &mut Vec<u8>);
}

/// Memory that peers with its key can reach, until it is dropped.
pub struct Region {
    memory: IoVec,
    registration: Box<dyn Registration>,
}

impl Region {
    /// For a domain to return.
    pub fn new(memory: IoVec, registration: Box<dyn Registration>) -> Self {
        Self { memory, registration }
    }

    /// Where the memory is.
    #[inline]
    pub fn memory(&self) -> IoVec {
        self.memory
    }

    /// The key, for a peer's [`unpack_key`](crate::MemoryDomain::unpack_key).
    pub fn pack_key(&self) -> Vec<u8> {
        let mut packed = Vec::new();
        self.pack_key_into(&mut packed);
        packed
    }

    /// Appends the key to `out`.
    pub fn pack_key_into(&self, out: &mut Vec<u8>) {
        self.registration.pack_key(out);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:p}, {} bytes)", self.memory.base, self.memory.len)
    }
}

/// A region that owns its memory.
///
/// Peers may write to it at any time, so it offers copies and atomics but no slice. A copy that
/// races with a write sees a mix of old and new bytes. Atomics on one word are atomic with
/// respect to each other, local or remote, only if they have the same width.
#[derive(Debug)]
pub struct Allocation(Region);

impl Allocation {
    /// For a domain to return.
    ///
    /// # Safety
    /// The region's registration keeps its memory initialised, readable and writable, and no
    /// Rust reference to that memory exists.
    pub unsafe fn new(region: Region) -> Self {
        Self(region)
    }

    /// The region, for its address and key.
    #[inline]
    pub fn region(&self) -> &Region {
        &self.0
    }

    #[inline]
    fn span(&self) -> Span<'_> {
        // SAFETY: promised to `new`.
        unsafe { Span::new(self.0.memory) }
    }

    /// Copies out the bytes at `offset`, or fails with `OutOfRange`.
    #[inline]
    pub fn read(&self, offset: usize, data: &mut [u8]) -> Result<(), Status> {
        self.span().read(offset as u64, data)
    }

    /// Copies `data` in at `offset`, or fails with `OutOfRange`.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<(), Status> {
        self.span().write(offset as u64, data)
    }

    /// The aligned 32-bit word at `offset`.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32, Status> {
        self.span().word32(offset as u64)
    }

    /// The aligned 64-bit word at `offset`.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64, Status> {
        self.span().word64(offset as u64)
    }
}

/// Fresh zeroed pages of this process alone, and their first `len` bytes.
pub(crate) fn private_pages(len: usize) -> Result<(MmapRaw, IoVec)> {
    let pages = MmapOptions::new().len(len.max(1)).map_anon();
    let pages = MmapRaw::from(pages.doing(format_args!("allocating {len} bytes"))?);
    let memory = IoVec { base: pages.as_mut_ptr(), len };
    Ok((pages, memory))
}
