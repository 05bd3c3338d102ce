//! Handles to memory that peers have been given access to.
#![allow(unsafe_code)]

use std::fmt;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use ucs::sys::ProcessBound;
use ucs::{OsContext, Result, Status, error};

use super::{Access, IoVec, LocalKey, Span};

/// Where a range lies in a dma-buf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dmabuf {
    /// The dma-buf, which need only stay open until the registration returns.
    pub fd: RawFd,
    /// The offset in it of the range's first byte.
    pub offset: u64,
}

/// What memory is registered for. A domain ignores the hints that mean nothing to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegisterParams {
    /// What peers may do.
    pub access: Access,
    /// The destination of a zero-copy get lies in it. Remote writes and atomics imply this.
    pub local_write: bool,
    /// A hint that peers which register in the same order should get equal keys.
    pub symmetric: bool,
    /// A hint that it will be [exported](Region::export).
    pub exportable: bool,
    /// A hint to leave its pages unpinned until they are used.
    pub on_demand: bool,
    /// The dma-buf that holds it.
    pub dmabuf: Option<Dmabuf>,
}

impl From<Access> for RegisterParams {
    fn from(access: Access) -> Self {
        Self {
            access,
            local_write: false,
            symmetric: false,
            exportable: false,
            on_demand: false,
            dmabuf: None,
        }
    }
}

/// A domain's record of one region. Dropping it revokes all of the region's keys.
pub trait Registration: Send + Sync {
    /// See [`Region::pack_key_into`].
    fn pack_key(&self, out: &mut Vec<u8>);

    /// See [`Region::local_key`].
    fn local_key(&self) -> LocalKey {
        LocalKey::default()
    }

    /// See [`Region::chunks`].
    fn chunks(&self) -> usize {
        1
    }

    /// See [`Region::pack_revocable_key_into`].
    fn pack_revocable_key(&self, out: &mut Vec<u8>) -> Result<()> {
        self.pack_key(out);
        Ok(())
    }

    /// See [`Region::revoke`].
    fn revoke(&self) {}

    /// See [`Region::export`].
    fn export(&self) -> Result<Vec<u8>> {
        Err(error!(Unsupported, "this memory domain cannot export a region"))
    }
}

/// Memory that peers with its key can reach, until the process that made it drops it.
pub struct Region {
    memory: IoVec,
    local_key: LocalKey,
    registration: ProcessBound<Box<dyn Registration>>,
}

impl Region {
    /// For a domain to return.
    pub fn new(memory: IoVec, registration: Box<dyn Registration>) -> Self {
        Self { memory, local_key: registration.local_key(), registration: registration.into() }
    }

    /// Where the memory is.
    #[inline]
    pub fn memory(&self) -> IoVec {
        self.memory
    }

    /// The key, for a peer's [`unpack_key`](crate::MemoryDomain::unpack_key).
    #[must_use]
    pub fn pack_key(&self) -> Vec<u8> {
        let mut packed = Vec::new();
        self.pack_key_into(&mut packed);
        packed
    }

    /// Appends the key to `out`.
    pub fn pack_key_into(&self, out: &mut Vec<u8>) {
        self.registration.pack_key(out);
    }

    /// The key for this side's zero-copy operations on it.
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.local_key
    }

    /// In how many pieces it was registered. Its keys cover them all.
    pub fn chunks(&self) -> usize {
        self.registration.chunks()
    }

    /// A key that, once the region is dropped, is unlikely ever to name another one.
    /// Without [`revocable_keys`](crate::DomainAttributes::revocable_keys) it is the usual key.
    pub fn pack_revocable_key(&self) -> Result<Vec<u8>> {
        let mut packed = Vec::new();
        self.pack_revocable_key_into(&mut packed).map(|()| packed)
    }

    /// Appends that key to `out`.
    pub fn pack_revocable_key_into(&self, out: &mut Vec<u8>) -> Result<()> {
        self.registration.pack_revocable_key(out)
    }

    /// Ends the key of a [`mappable`](crate::DomainAttributes::mappable) allocation ahead of its
    /// drop, and leaves the bytes to its owner. Other keys last until the drop.
    pub fn revoke(&self) {
        if !self.registration.is_inherited() {
            self.registration.revoke();
        }
    }

    /// A handle with which another process on the same adapter can
    /// [`import`](crate::MemoryDomain::import) the region, for as long as it exists here.
    pub fn export(&self) -> Result<Vec<u8>> {
        self.registration.export()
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
    let pages = MmapRaw::from(pages.mapping(format_args!("allocating {len} bytes"))?);
    let memory = IoVec { base: pages.as_mut_ptr(), len };
    Ok((pages, memory))
}
