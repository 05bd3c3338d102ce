//! Registered buffers of the transports' own.
#![allow(unsafe_code)]

use std::sync::Arc;

use memmap2::MmapRaw;
use rdma_core_sys::{IBV_ACCESS_LOCAL_WRITE, ibv_sge};
use ucs::{Result, log};

use super::verbs::{MemoryRegion, ProtectionDomain};
use crate::IoVec;
use crate::memory::private_pages;

/// One buffer of a [`Block`], which must outlive its use.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    memory: IoVec,
    lkey: u32,
}

impl Buffer {
    /// Its first `len` bytes, as the adapter names them.
    #[inline]
    pub(crate) fn range(self, len: usize) -> ibv_sge {
        debug_assert!(len <= self.memory.len);
        ibv_sge {
            addr: self.memory.base.expose_provenance() as u64,
            length: len as u32,
            lkey: self.lkey,
        }
    }

    /// Its first `len` bytes, or all if it has fewer.
    ///
    /// # Safety
    /// For `'a` its block lives, and neither the adapter nor another slice uses the buffer.
    #[inline]
    pub(crate) unsafe fn bytes<'a>(self, len: usize) -> &'a mut [u8] {
        // SAFETY: the pages were zeroed, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts_mut(self.memory.base, len.min(self.memory.len)) }
    }
}

/// Buffers of one size in one region.
pub(crate) struct Block {
    region: MemoryRegion,
    /// After the region, which must go first.
    pages: MmapRaw,
    lkey: u32,
    size: usize,
    count: u32,
}

impl Block {
    /// Buffers that the adapter may read and write for this side.
    pub(crate) fn new(pd: &Arc<ProtectionDomain>, count: u32, size: usize) -> Result<Self> {
        Self::with_access(pd, count, size, IBV_ACCESS_LOCAL_WRITE)
    }

    pub(crate) fn with_access(
        pd: &Arc<ProtectionDomain>,
        count: u32,
        size: usize,
        flags: u32,
    ) -> Result<Self> {
        let (pages, memory) = private_pages(count as usize * size)?;
        // SAFETY: the pages outlive the region, and only `Buffer::bytes` refers to them.
        let region = unsafe { pd.register(memory, flags, None) }?;
        Ok(Self { lkey: region.lkey(), region, pages, size, count })
    }

    pub(crate) fn rkey(&self) -> u32 {
        self.region.rkey()
    }

    #[inline]
    pub(crate) fn buffer(&self, index: u32) -> Buffer {
        assert!(index < self.count, "the adapter named a buffer that it was never given");
        let base = self.pages.as_mut_ptr().wrapping_add(index as usize * self.size);
        Buffer { memory: IoVec { base, len: self.size }, lkey: self.lkey }
    }

    /// The receive of a whole buffer, with its index as its id.
    #[inline]
    pub(crate) fn receive(&self, index: u32) -> (u64, ibv_sge) {
        (index.into(), self.buffer(index).range(self.size))
    }
}

/// Buffers for sending. There are few at first, and more whenever all are in use.
pub(crate) struct Pool {
    free: Vec<Buffer>,
    blocks: Vec<Block>,
    can_grow: bool,
    pd: Arc<ProtectionDomain>,
}

impl Pool {
    const FIRST: u32 = 16;
    const LARGEST: u32 = 256;

    pub(crate) fn new(pd: &Arc<ProtectionDomain>, size: usize) -> Result<Self> {
        let mut pool =
            Self { free: Vec::new(), blocks: Vec::new(), can_grow: true, pd: pd.clone() };
        pool.add(Block::new(pd, Self::FIRST, size)?);
        Ok(pool)
    }

    fn add(&mut self, block: Block) {
        self.free.extend((0..block.count).rev().map(|index| block.buffer(index)));
        self.blocks.push(block);
    }

    /// The buffer that [`take`](Self::take) would remove.
    #[inline]
    pub(crate) fn next(&mut self) -> Option<Buffer> {
        self.free.last().copied().or_else(|| self.grow())
    }

    #[inline]
    pub(crate) fn take(&mut self) -> Option<Buffer> {
        self.free.pop()
    }

    #[inline]
    pub(crate) fn give_back(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[cold]
    fn grow(&mut self) -> Option<Buffer> {
        let last = self.blocks.last().filter(|_| self.can_grow)?;
        match Block::new(&self.pd, (2 * last.count).min(Self::LARGEST), last.size) {
            Ok(block) => self.add(block),
            Err(why) => {
                log!(Diag, "sends will share the buffers that there are: {why}");
                self.can_grow = false;
            }
        }
        self.free.last().copied()
    }
}
