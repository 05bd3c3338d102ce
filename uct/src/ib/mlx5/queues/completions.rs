//! A completion queue, polled in place.

use std::sync::Arc;

use mlx5dv_sys::*;
use rdma_core_sys::*;
use ucs::{Error, Result};

use super::super::command::CreateCompletionQueue;
use super::super::devx::{Devx, Object};
use super::barrier;
use super::resources::{Registers, RingMemory, event_queue};
use crate::ib::verbs::{Context, completion_error};

/// A completion that the adapter has finished writing. It stays as it is until as many more
/// operations have been started as its queue holds.
#[derive(Clone, Copy)]
pub(super) struct Completion<'a>(&'a mlx5_cqe64);

impl<'a> Completion<'a> {
    /// One of `MLX5_CQE_*`.
    #[inline(always)]
    pub(super) fn opcode(self) -> u8 {
        self.0.op_own >> 4
    }

    #[inline(always)]
    pub(super) fn pair(self) -> u32 {
        u32::from_be(self.0.sop_drop_qpn) & 0xff_ffff
    }

    #[inline(always)]
    pub(super) fn user_index(self) -> u32 {
        u32::from_be(self.0.srqn_uidx) & 0xff_ffff
    }

    /// A send's first block, or a receive's entry.
    #[inline(always)]
    pub(super) fn counter(self) -> u16 {
        u16::from_be(self.0.wqe_counter)
    }

    #[inline(always)]
    pub(super) fn byte_count(self) -> u32 {
        u32::from_be(self.0.byte_cnt)
    }

    #[inline(always)]
    pub(super) fn immediate(self) -> u32 {
        u32::from_be(self.0.imm_inval_pkey)
    }

    /// A short message that came in the completion, and not in its buffer.
    #[inline(always)]
    pub(super) fn carried(self) -> Option<&'a [u8; 32]> {
        (self.0.op_own & MLX5_INLINE_SCATTER_32 != 0).then_some(&self.0.unused)
    }

    /// What a completion that is no success means, in the words of rc_verbs.
    #[cold]
    pub(super) fn error(self, context: &Context) -> Error {
        // SAFETY: the two forms have one size, and any bytes are valid for each.
        let failed = unsafe { std::mem::transmute::<mlx5_cqe64, mlx5_err_cqe>(*self.0) };
        let status = match failed.syndrome {
            _ if !matches!(self.opcode(), MLX5_CQE_REQ_ERR | MLX5_CQE_RESP_ERR) => {
                IBV_WC_GENERAL_ERR
            }
            MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR => IBV_WC_LOC_LEN_ERR,
            MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR => IBV_WC_LOC_QP_OP_ERR,
            MLX5_CQE_SYNDROME_LOCAL_PROT_ERR => IBV_WC_LOC_PROT_ERR,
            MLX5_CQE_SYNDROME_WR_FLUSH_ERR => IBV_WC_WR_FLUSH_ERR,
            MLX5_CQE_SYNDROME_BAD_RESP_ERR => IBV_WC_BAD_RESP_ERR,
            MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR => IBV_WC_LOC_ACCESS_ERR,
            MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR => IBV_WC_REM_INV_REQ_ERR,
            MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => IBV_WC_REM_ACCESS_ERR,
            MLX5_CQE_SYNDROME_REMOTE_OP_ERR => IBV_WC_REM_OP_ERR,
            MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => IBV_WC_RETRY_EXC_ERR,
            MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR => IBV_WC_RNR_RETRY_EXC_ERR,
            MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => IBV_WC_REM_ABORT_ERR,
            _ => IBV_WC_GENERAL_ERR,
        };
        let vendor_err = failed.vendor_err_synd.into();
        completion_error(context, &ibv_wc { status, vendor_err, ..Default::default() })
    }
}

pub(super) struct CompletionRing {
    pub(super) object: Object,
    memory: RingMemory,
    next: *const mlx5_cqe64,
    end: *const mlx5_cqe64,
    /// How often the ring has been gone round.
    lap: u32,
    /// The wake-ups that it has sent. The adapter ignores an arming that names another count.
    pub(super) wakeups: u32,
}

impl CompletionRing {
    /// A queue in which no more than `len` completions will ever wait.
    pub(super) fn new(devx: &Arc<Devx>, registers: &Registers, len: u32) -> Result<Self> {
        let slots = len.next_power_of_two();
        let memory = RingMemory::new(devx, slots as usize * size_of::<mlx5_cqe64>())?;
        for slot in 0..slots as usize {
            let unowned = MLX5_CQE_INVALID << 4 | MLX5_CQE_OWNER_MASK;
            // SAFETY: the slot is inside the ring, which the adapter does not have yet.
            unsafe { (*memory.ring::<mlx5_cqe64>().add(slot)).op_own = unowned };
        }
        let object = devx.create(&CreateCompletionQueue {
            memory: memory.describe(slots),
            page: registers.page(),
            event_queue: event_queue(devx)?,
        })?;
        let next = memory.ring::<mlx5_cqe64>().cast_const();
        Ok(Self {
            object,
            memory,
            next,
            end: next.wrapping_add(slots as usize),
            lap: 0,
            wakeups: 0,
        })
    }

    /// The oldest completion that has not been taken.
    #[inline(always)]
    pub(super) fn peek(&self) -> Option<Completion<'_>> {
        // SAFETY: the slot is inside the ring. Once its owner bit is that of this lap, the adapter
        // does not write to it before it has room for a whole lap, which takes `&mut self`.
        unsafe {
            let owner = (&raw const (*self.next).op_own).read_volatile() & MLX5_CQE_OWNER_MASK;
            if owner != self.lap as u8 & MLX5_CQE_OWNER_MASK {
                return None;
            }
            barrier::after_reading();
            Some(Completion(&*self.next))
        }
    }

    /// Moves past the completion that [`peek`](Self::peek) has shown.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.next = self.next.wrapping_add(1);
        if self.next == self.end {
            std::hint::cold_path();
            (self.next, self.lap) = (self.memory.ring(), self.lap.wrapping_add(1));
        }
    }

    /// Asks for one wake-up, when there is a completion that has not been taken.
    pub(super) fn arm(&self, registers: &Registers) {
        let index = |entry: *const mlx5_cqe64| {
            ((entry.addr() - self.memory.ring::<u8>().addr()) / size_of::<mlx5_cqe64>()) as u32
        };
        let taken = (self.lap.wrapping_mul(index(self.end)) | index(self.next)) & 0xff_ffff;
        let request = (self.wakeups & 3) << 28 | MLX5_CQ_DB_REQ_NOT | taken;
        self.memory.publish(0, taken);
        self.memory.publish(1, request);
        registers.arm(request, self.object.number());
    }
}
