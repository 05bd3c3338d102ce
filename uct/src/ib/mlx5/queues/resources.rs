//! What libmlx5 lends to queues: pinned memory, a page of registers and an event channel.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapRaw;
use mlx5dv_sys::*;
use rdma_core_sys::{IBV_ACCESS_LOCAL_WRITE, ibv_ah_attr};
use ucs::{OsContext, Result};

use super::super::command::{AddressPath, QueueMemory};
use super::super::devx::{Devx, Object, release};
use super::barrier;
use crate::ib::verbs::{AddressHandle, failure};
use crate::memory::private_pages;

/// The result of a call that returns null and sets `errno` on failure.
fn created<T>(raw: *mut T, action: &str) -> Result<NonNull<T>> {
    NonNull::new(raw).ok_or_else(|| failure(action, io::Error::last_os_error()))
}

fn succeeded(code: i32, action: &str) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(failure(action, io::Error::from_raw_os_error(code.saturating_abs()))),
    }
}

/// Zeroed, pinned memory for one queue: its ring, and then its doorbell record.
pub(super) struct RingMemory {
    raw: NonNull<mlx5dv_devx_umem>,
    pages: MmapRaw,
    record: *mut u32,
    devx: Arc<Devx>,
}

impl RingMemory {
    pub(super) fn new(devx: &Arc<Devx>, ring_len: usize) -> Result<Self> {
        const LINE: usize = 128;
        let record = ring_len.next_multiple_of(LINE);
        let (pages, memory) = private_pages(record + LINE)?;
        let (register, context) = (devx.library.mlx5dv_devx_umem_reg, devx.context().as_ptr());
        // SAFETY: the context is live, and the pages outlive their registration.
        let raw =
            unsafe { register(context, memory.base.cast(), memory.len, IBV_ACCESS_LOCAL_WRITE) };
        let record = memory.base.wrapping_add(record).cast();
        Ok(Self { raw: created(raw, "pinning a queue")?, pages, record, devx: devx.clone() })
    }

    /// What a command says of it, if the ring has `slots`, a power of two.
    pub(super) fn describe(&self, slots: u32) -> QueueMemory {
        // SAFETY: the registration is live.
        let id = unsafe { self.raw.as_ref().umem_id };
        let record = (self.record.addr() - self.ring::<u8>().addr()) as u64;
        QueueMemory { id, record, log_slots: slots.ilog2() }
    }

    #[inline(always)]
    pub(super) fn ring<T>(&self) -> *mut T {
        self.pages.as_mut_ptr().cast()
    }

    /// Stores word 0 or 1 of the record, after all that was stored to the ring.
    #[inline(always)]
    pub(super) fn publish(&self, word: usize, value: u32) {
        debug_assert!(word < 2);
        barrier::before_publishing();
        // SAFETY: the record is aligned and inside the pages.
        unsafe { self.record.add(word & 1).write_volatile(value.to_be()) };
    }
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        let deregister = self.devx.library.mlx5dv_devx_umem_dereg;
        // SAFETY: the registration is live until a call succeeds, and is not used after that.
        release("a queue's memory", || unsafe { deregister(self.raw.as_ptr()) });
    }
}

/// The widest plain store, of which a whole number fill a block.
#[cfg(target_arch = "x86_64")]
type Burst = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Burst = std::arch::aarch64::uint64x2_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Burst = u64;

/// Each of the two halves of a BlueFlame register, which posts take in turn.
pub(super) const BLUEFLAME_LEN: usize = 256;

/// A page of the adapter's registers.
pub(super) struct Registers {
    raw: NonNull<mlx5dv_devx_uar>,
    /// Where the next post goes.
    doorbell: *mut u8,
    /// The page is write-combined, and takes whole requests, which saves the adapter a read.
    is_blueflame: bool,
    devx: Arc<Devx>,
}

impl Registers {
    pub(super) fn new(devx: &Arc<Devx>) -> Result<Self> {
        let (allocate, context) = (devx.library.mlx5dv_devx_alloc_uar, devx.context().as_ptr());
        // SAFETY: the context is live.
        let page = |kind| created(unsafe { allocate(context, kind) }, "mapping a doorbell page");
        let (raw, is_blueflame) = match page(MLX5DV_UAR_ALLOC_TYPE_BF) {
            Ok(raw) => (raw, true),
            Err(_) => (page(MLX5DV_UAR_ALLOC_TYPE_NC)?, false),
        };
        // SAFETY: the page is live.
        let doorbell = unsafe { raw.as_ref().reg_addr.cast() };
        Ok(Self { raw, doorbell, is_blueflame, devx: devx.clone() })
    }

    pub(super) fn page(&self) -> u32 {
        // SAFETY: the page is live.
        unsafe { self.raw.as_ref().page_id }
    }

    /// Tells the adapter of a request that its doorbell record already counts.
    ///
    /// # Safety
    /// `request` is aligned and readable for `blocks` blocks, from 1 to `BLUEFLAME_LEN` bytes.
    #[inline(always)]
    pub(super) unsafe fn ring(&mut self, request: *const u8, blocks: usize) {
        const BURSTS: usize = MLX5_SEND_WQE_BB / size_of::<Burst>();
        barrier::around_registers();
        // SAFETY: the register has room for that much, and the caller vouches for the request.
        unsafe {
            if self.is_blueflame {
                let (mut from, mut to) = (request.cast::<Burst>(), self.doorbell.cast::<Burst>());
                let end = from.add(blocks * BURSTS);
                loop {
                    (0..BURSTS).for_each(|n| to.add(n).write_volatile(from.add(n).read()));
                    (from, to) = (from.add(BURSTS), to.add(BURSTS));
                    if from == end {
                        break;
                    }
                }
                // Also lets the interface move to another processor.
                barrier::around_registers();
                self.doorbell = self.doorbell.map_addr(|address| address ^ BLUEFLAME_LEN);
            } else {
                // Other interfaces may share this register, so it takes one indivisible store.
                self.doorbell.cast::<u64>().write_volatile(request.cast::<u64>().read());
            }
        }
    }

    /// Passes on the `request` that the record of the completion queue `number` already holds.
    pub(super) fn arm(&self, request: u32, number: u32) {
        barrier::around_registers();
        let value = (u64::from(request) << 32 | u64::from(number)).to_be();
        // SAFETY: the page is live, and has this register.
        unsafe {
            let register = self.raw.as_ref().base_addr.byte_add(MLX5_CQ_DOORBELL);
            register.cast::<u64>().write_volatile(value);
        }
        barrier::around_registers();
    }
}

impl Drop for Registers {
    fn drop(&mut self) {
        // SAFETY: the page is live, and is not used again.
        unsafe { (self.devx.library.mlx5dv_devx_free_uar)(self.raw.as_ptr()) };
    }
}

/// Tells of events by the cookies with which they were subscribed to.
pub(super) struct EventChannel {
    raw: NonNull<mlx5dv_devx_event_channel>,
    devx: Arc<Devx>,
}

impl EventChannel {
    pub(super) fn new(devx: &Arc<Devx>) -> Result<Self> {
        let create = devx.library.mlx5dv_devx_create_event_channel;
        // Events without data are merged, so the channel cannot overflow.
        let flags = MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA;
        // SAFETY: the context is live.
        let raw = unsafe { create(devx.context().as_ptr(), flags) };
        let channel = Self { raw: created(raw, "creating an event channel")?, devx: devx.clone() };
        rustix::io::ioctl_fionbio(&channel, true).doing("preparing an event channel")?;
        Ok(channel)
    }

    pub(super) fn subscribe(&self, object: &Object, events: &[u16], cookie: u64) -> Result<()> {
        let subscribe = self.devx.library.mlx5dv_devx_subscribe_devx_event;
        let (len, events) = (size_of_val(events) as u16, events.as_ptr().cast_mut());
        // SAFETY: both are live, and the list is only read, for that many bytes.
        let code = unsafe { subscribe(self.raw.as_ptr(), object.as_ptr(), len, events, cookie) };
        succeeded(code, "subscribing to a queue's events")
    }

    /// The cookie of the next event, if there is one.
    pub(super) fn next(&self) -> Option<u64> {
        let (get, mut event) = (self.devx.library.mlx5dv_devx_get_event, Default::default());
        // SAFETY: the channel is live and does not block, and `event` has that much room.
        let len = unsafe { get(self.raw.as_ptr(), &mut event, size_of_val(&event)) };
        (len > 0).then_some(event.cookie)
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: the channel is live, and is not used again.
        unsafe { (self.devx.library.mlx5dv_devx_destroy_event_channel)(self.raw.as_ptr()) };
    }
}

/// The kernel's event queue to which completion queues report.
pub(super) fn event_queue(devx: &Devx) -> Result<u32> {
    let (query, mut number) = (devx.library.mlx5dv_devx_query_eqn, 0);
    // SAFETY: the context is live, and `number` is writable.
    let code = unsafe { query(devx.context().as_ptr(), 0, &mut number) };
    succeeded(code, "finding an event queue").map(|()| number)
}

/// `path` as the firmware takes it. On RoCE the kernel must find the next hop's MAC address.
pub(super) fn resolve(devx: &Devx, path: &ibv_ah_attr, is_roce: bool) -> Result<AddressPath> {
    let mut resolved = AddressPath { port: path.port_num, ..Default::default() };
    if path.is_global != 0 {
        let header = &path.grh;
        (resolved.gid, resolved.hop_limit) = (header.dgid.raw, header.hop_limit);
        (resolved.source_gid_index, resolved.traffic_class) =
            (header.sgid_index, header.traffic_class);
    }
    if !is_roce {
        let (lid, service_level, global) = (path.dlid, path.sl, path.is_global != 0);
        return Ok(AddressPath { lid, service_level, global, ..resolved });
    }
    let (handle, mut found) = (AddressHandle::new(&devx.pd, *path)?, mlx5dv_ah::default());
    let mut query = mlx5dv_obj { ah_in: handle.as_ptr(), ah_out: &mut found, ..Default::default() };
    // SAFETY: the handle is live, and keeps the vector that a successful call points to.
    let vector = unsafe {
        succeeded((devx.library.mlx5dv_init_obj)(&mut query, MLX5DV_OBJ_AH), "reading a path")?;
        found.av.read_unaligned()
    };
    // Only version 2 has UDP and IP headers, and the library then leaves the port in this field.
    let udp_source_port = u16::from_be(vector.rlid);
    let dscp = if udp_source_port == 0 { 0 } else { resolved.traffic_class >> 2 };
    Ok(AddressPath { mac: vector.rmac, priority: path.sl & 7, udp_source_port, dscp, ..resolved })
}
