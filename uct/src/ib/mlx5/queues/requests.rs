//! A queue pair's send ring, and the requests that are written into it.
//!
//! A request is a run of 16-byte segments that starts a 64-byte block. It is always written in one
//! piece: the ring is followed by spare blocks, and what lands in those is copied to its start.

use std::sync::Arc;

use mlx5dv_sys::*;
use rdma_core_sys::ibv_sge;
use ucs::Result;

use super::super::devx::Devx;
use super::resources::{BLUEFLAME_LEN, Registers, RingMemory};
use crate::ib::rc::queues::{MAX_RANGES, Verb, Work};
use crate::{Atomic, AtomicOp, Width};

const SEGMENT: usize = 16;
const BLOCK: usize = MLX5_SEND_WQE_BB;

/// The most blocks in one request.
pub(super) const MAX_BLOCKS: usize = BLUEFLAME_LEN / BLOCK;

/// What is left of those after the control and address segments, and a length.
pub(super) const MAX_INLINE: usize = BLUEFLAME_LEN - 2 * SEGMENT - size_of::<u32>();

const _: () = assert!((2 + MAX_RANGES) * SEGMENT <= BLUEFLAME_LEN);

#[inline(always)]
pub(super) fn data_segment(range: &ibv_sge) -> mlx5_wqe_data_seg {
    let (byte_count, lkey) = (range.length.to_be(), range.lkey.to_be());
    mlx5_wqe_data_seg { byte_count, lkey, addr: range.addr.to_be() }
}

/// Appends segments to a request.
struct Writer {
    start: *mut u8,
    len: usize,
}

impl Writer {
    /// # Safety
    /// There is room for `value`, which is aligned where it falls.
    #[inline(always)]
    unsafe fn push<T>(&mut self, value: T) {
        // SAFETY: the caller's promise.
        unsafe { self.start.add(self.len).cast::<T>().write(value) };
        self.len += size_of::<T>();
    }

    /// # Safety
    /// There is room for a segment.
    #[inline(always)]
    unsafe fn address(&mut self, key: u32, address: u64) {
        let segment = mlx5_wqe_raddr_seg { raddr: address.to_be(), rkey: key.to_be(), reserved: 0 };
        // SAFETY: the caller's promise.
        unsafe { self.push(segment) };
    }

    /// Appends the operands of `atomic`, and returns its opcode and that opcode's modifier.
    ///
    /// # Safety
    /// There is room for two segments.
    #[inline(always)]
    unsafe fn atomic(&mut self, Atomic { op, width, operand }: Atomic) -> (u8, u8) {
        const ALL: u64 = u64::MAX;
        // A masked addition takes the addend and the bits at which a carry stops. A masked swap
        // takes the new value, the expected one, the bits to store and the bits to compare.
        let (opcode, operands) = match (op, width) {
            (AtomicOp::Add, Width::U64) => (MLX5_OPCODE_ATOMIC_FA, [operand, 0, 0, 0]),
            (AtomicOp::CompareSwap { expected }, Width::U64) => {
                (MLX5_OPCODE_ATOMIC_CS, [operand, expected, 0, 0])
            }
            (AtomicOp::Add, _) => (MLX5_OPCODE_ATOMIC_MASKED_FA, [operand, 0, 0, 0]),
            (AtomicOp::Xor, _) => (MLX5_OPCODE_ATOMIC_MASKED_FA, [operand, ALL, 0, 0]),
            (AtomicOp::And, _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, [operand, 0, !operand, 0]),
            (AtomicOp::Or, _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, [operand, 0, operand, 0]),
            (AtomicOp::Swap, _) => (MLX5_OPCODE_ATOMIC_MASKED_CS, [operand, 0, ALL, 0]),
            (AtomicOp::CompareSwap { expected }, _) => {
                (MLX5_OPCODE_ATOMIC_MASKED_CS, [operand, expected, ALL, ALL])
            }
        };
        // SAFETY: the caller's promise.
        unsafe {
            match (width, opcode) {
                (Width::U32, _) => self.push(operands.map(|word| (word as u32).to_be())),
                (Width::U64, MLX5_OPCODE_ATOMIC_MASKED_CS) => self.push(operands.map(u64::to_be)),
                (Width::U64, _) => self.push([operands[0].to_be(), operands[1].to_be()]),
            }
        }
        match (opcode, width) {
            (MLX5_OPCODE_ATOMIC_FA | MLX5_OPCODE_ATOMIC_CS, _) => (opcode, 0),
            (_, Width::U32) => (opcode, 8),
            (_, Width::U64) => (opcode, 9),
        }
    }

    /// # Safety
    /// There is room for a length and all of the bytes, which are readable.
    #[inline(always)]
    unsafe fn inline(&mut self, ranges: &[ibv_sge]) {
        let total: u32 = ranges.iter().map(|range| range.length).sum();
        debug_assert!(total as usize <= MAX_INLINE);
        // SAFETY: the caller's promise.
        unsafe {
            self.push((total | MLX5_INLINE_SEG).to_be());
            for range in ranges {
                let source = std::ptr::with_exposed_provenance(range.addr as usize);
                ucs::copy::raw(source, self.start.add(self.len), range.length as usize);
                self.len += range.length as usize;
            }
        }
    }
}

pub(super) struct SendRing {
    pub(super) memory: RingMemory,
    /// One less than its blocks, which are a power of two.
    mask: u16,
    /// Its queue pair's number, where the control segment has it.
    owner: u32,
    /// The blocks that have been posted, modulo 2^16.
    posted: u16,
}

impl SendRing {
    /// A ring for `requests` of any size at a time.
    pub(super) fn new(devx: &Arc<Devx>, requests: u32) -> Result<Self> {
        let blocks = Self::blocks_for(requests);
        let memory = RingMemory::new(devx, (blocks as usize + MAX_BLOCKS - 1) * BLOCK)?;
        Ok(Self { memory, mask: (blocks - 1) as u16, owner: 0, posted: 0 })
    }

    pub(super) fn blocks(&self) -> usize {
        usize::from(self.mask) + 1
    }

    /// Makes it the ring of the queue pair `number`.
    pub(super) fn assign(&mut self, number: u32) {
        self.owner = number << 8;
    }

    pub(super) fn blocks_for(requests: u32) -> u32 {
        (requests * MAX_BLOCKS as u32).next_power_of_two()
    }

    /// The block at which the next request starts.
    #[inline(always)]
    pub(super) fn next_block(&self) -> usize {
        (self.posted & self.mask).into()
    }

    /// # Safety
    /// As for [`Queues::post`](crate::ib::rc::Queues::post).
    #[inline(always)]
    pub(super) unsafe fn post(&mut self, work: Work<'_>, registers: &mut Registers) {
        let first = self.next_block();
        let start = self.memory.ring::<u8>().wrapping_add(first * BLOCK);
        let (mut request, mut immediate) = (Writer { start, len: SEGMENT }, 0);
        // SAFETY: the limits leave the longest request's worth of blocks free at `start`, and no
        // request within the limits is longer.
        unsafe {
            let (opcode, modifier) = match work.verb {
                Verb::Send { immediate: value } => {
                    immediate = value;
                    (MLX5_OPCODE_SEND_IMM, 0)
                }
                Verb::Write { key, address } => {
                    request.address(key, address);
                    (MLX5_OPCODE_RDMA_WRITE, 0)
                }
                Verb::Read { key, address } => {
                    request.address(key, address);
                    (MLX5_OPCODE_RDMA_READ, 0)
                }
                Verb::Atomic { key, address, atomic } => {
                    request.address(key, address);
                    request.atomic(atomic)
                }
            };
            match work.inline {
                true => request.inline(work.ranges),
                false => work.ranges.iter().for_each(|range| request.push(data_segment(range))),
            }
            let segments = (request.len - 1) / SEGMENT + 1;
            let blocks = if request.len <= BLOCK { 1 } else { request.len.div_ceil(BLOCK) };
            let head = u32::from(modifier) << 24 | u32::from(self.posted) << 8 | u32::from(opcode);
            start.cast::<mlx5_wqe_ctrl_seg>().write(mlx5_wqe_ctrl_seg {
                opmod_idx_opcode: head.to_be(),
                qpn_ds: (self.owner + segments as u32).to_be(),
                unused: [0; 3],
                fm_ce_se: (u8::from(work.signaled) * MLX5_WQE_CTRL_CQ_UPDATE)
                    | (u8::from(work.fenced) * MLX5_WQE_CTRL_FENCE),
                imm: immediate.to_be(),
            });
            if blocks > 1 && first + blocks > self.blocks() {
                self.wrap(first + blocks - self.blocks());
            }
            self.posted = self.posted.wrapping_add(blocks as u16);
            self.memory.publish(MLX5_SND_DBR, self.posted.into());
            registers.ring(start, blocks);
        }
    }

    /// Copies the first `blocks` of the spare ones to the start of the ring.
    ///
    /// # Safety
    /// There are that many, and their places are free.
    #[cold]
    unsafe fn wrap(&mut self, blocks: usize) {
        let ring = self.memory.ring::<[u8; BLOCK]>();
        // SAFETY: the caller's promise.
        unsafe { ring.add(self.blocks()).copy_to_nonoverlapping(ring, blocks) };
    }
}
