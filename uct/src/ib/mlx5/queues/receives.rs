//! The shared receive queue: a linked list of entries, each with a buffer of its own.
//!
//! The adapter reads an entry's link when it takes that entry, so the list's last entry, whose
//! link is not yet known, is never offered. Releasing one buffer offers the one before it.

use std::sync::Arc;

use mlx5dv_sys::*;
use ucs::Result;

use super::super::command::CreateReceiveQueue;
use super::super::devx::{Devx, Object};
use super::barrier;
use super::resources::RingMemory;
use crate::ib::buffers::{Block, Buffer};

#[repr(C)]
struct Entry {
    link: mlx5_wqe_srq_next_seg,
    data: mlx5_wqe_data_seg,
}

pub(super) struct ReceiveList {
    pub(super) object: Object,
    memory: RingMemory,
    buffers: Block,
    last: *mut Entry,
    /// Entries that have been ready for the adapter, modulo 2^16.
    ready: u16,
}

impl ReceiveList {
    /// A queue that offers `count` buffers of `size` bytes. `count` is below 2^15.
    pub(super) fn new(devx: &Arc<Devx>, count: u16, size: usize) -> Result<Self> {
        let entries = u32::from(count) + 1;
        let (buffers, slots) = (Block::new(&devx.pd, entries, size)?, entries.next_power_of_two());
        let memory = RingMemory::new(devx, slots as usize * size_of::<Entry>())?;
        for index in 0..=count {
            let next_wqe_index = ((index + 1) % (count + 1)).to_be();
            let link = mlx5_wqe_srq_next_seg { next_wqe_index, ..Default::default() };
            let data = super::requests::data_segment(&buffers.buffer(index.into()).range(size));
            // SAFETY: the entry is inside the ring, which the adapter does not have yet.
            unsafe { memory.ring::<Entry>().add(index.into()).write(Entry { link, data }) };
        }
        let object = devx.create(&CreateReceiveQueue {
            domain: devx.domain,
            memory: memory.describe(slots),
            log_stride: size_of::<Entry>().ilog2(),
        })?;
        let last = memory.ring::<Entry>().wrapping_add(count.into());
        let list = Self { object, memory, buffers, last, ready: count };
        list.offer();
        Ok(list)
    }

    /// # Panics
    /// If there is no such entry.
    #[inline(always)]
    pub(super) fn buffer(&self, index: u32) -> Buffer {
        self.buffers.buffer(index)
    }

    /// # Safety
    /// The adapter has completed this entry, and it has not been released since.
    #[inline(always)]
    pub(super) unsafe fn release(&mut self, index: u16) {
        // SAFETY: the last entry is inside the ring, and the adapter does not have it.
        unsafe { (*self.last).link.next_wqe_index = index.to_be() };
        self.last = self.memory.ring::<Entry>().wrapping_add(index.into());
        self.ready = self.ready.wrapping_add(1);
        self.offer();
    }

    /// Tells the adapter of the entries that are ready. That is one store, so it need not wait
    /// for a batch.
    #[inline(always)]
    fn offer(&self) {
        barrier::after_reading();
        self.memory.publish(MLX5_RCV_DBR, self.ready.into());
    }
}
