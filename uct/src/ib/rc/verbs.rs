//! The queues of rc_verbs, driven through libibverbs.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rdma_core_sys::*;
use ucs::{Result, Status, error};

use super::queues::{Arrival, Limits, Link, NO_BUFFER_DELAY, Queues, REPEAT_FOR_EVER, Verb, Work};
use super::wire::SEGMENT;
use crate::AtomicOp;
use crate::ib::Adapter;
use crate::ib::buffers::Block;
use crate::ib::port::Port;
use crate::ib::verbs::{
    AsyncEvent, CompletionChannel, CompletionQueue, Inbox, QueuePair, QueuePairSpec,
    SharedReceiveQueue, completion_error,
};

/// Completions in one poll, and buffers in one repost.
const BATCH: usize = 16;
const WANTED_INLINE: u32 = 64;

pub(crate) struct VerbsQueues {
    spec: QueuePairSpec,
    shared: Arc<SharedReceiveQueue>,
    /// After the queue that holds them.
    buffers: Block,
    released: Vec<u32>,
    repost_at: usize,
    completions: Box<[ibv_wc; BATCH]>,
    /// The attributes that bind a new pair to the port.
    initial: ibv_qp_attr,
    max_inline: Option<u32>,
    limits: Limits,
    channel: Arc<CompletionChannel>,
    inbox: Inbox,
}

impl VerbsQueues {
    pub(crate) fn new(adapter: &Adapter, port: &Port) -> Result<Self> {
        let (context, pd, limits) = (adapter.context(), &adapter.pd, Limits::of(adapter)?);
        let atomic_access = if adapter.has_atomics() { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let buffers = Block::new(pd, limits.receives, SEGMENT)?;
        let (inbox, channel) = (Inbox::new(context)?, CompletionChannel::new(context)?);
        let shared = SharedReceiveQueue::new(pd, limits.receives, &inbox)?;
        let spec = QueuePairSpec {
            kind: IBV_QPT_RC,
            sizes: ibv_qp_cap {
                max_send_wr: limits.sends,
                max_send_sge: limits.ranges as u32,
                max_inline_data: WANTED_INLINE,
                ..Default::default()
            },
            sends: CompletionQueue::new(&channel, limits.all_sends, Some(&inbox))?,
            receives: CompletionQueue::new(&channel, limits.receives, Some(&inbox))?,
            shared: Some(shared.clone()),
            domain: pd.clone(),
        };
        let initial = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index: port.partition_index,
            port_num: port.number,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomic_access,
            ..Default::default()
        };
        let mut queues = Self {
            spec,
            shared,
            buffers,
            released: (0..limits.receives).collect(),
            repost_at: BATCH.min(limits.receives as usize / 4),
            completions: Box::default(),
            initial,
            max_inline: None,
            limits,
            channel,
            inbox,
        };
        queues.replenish().map(|()| queues)
    }
}

// SAFETY: these are the guarantees of libibverbs.
unsafe impl Queues for VerbsQueues {
    type Pair = QueuePair;

    fn limits(&self) -> Limits {
        self.limits
    }

    #[inline]
    fn max_inline(&self) -> usize {
        self.max_inline.unwrap_or(0) as usize
    }

    fn create(&mut self) -> Result<(QueuePair, u32)> {
        let pair = match QueuePair::new(&self.spec, Some(&self.inbox)) {
            // Only trying tells whether an adapter sends inline.
            Err(error) if self.max_inline.is_none() && error.status() != Status::ExceedsLimit => {
                self.spec.sizes.max_inline_data = 0;
                QueuePair::new(&self.spec, Some(&self.inbox))?
            }
            created => created?,
        };
        let granted = pair.sizes().max_inline_data;
        self.max_inline = Some(self.max_inline.map_or(granted, |known| known.min(granted)));
        let mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
        pair.modify(self.initial, mask, "binding a queue pair to its port")?;
        let number = pair.number();
        Ok((pair, number))
    }

    fn connect(&mut self, pair: &mut QueuePair, link: &Link) -> Result<()> {
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr: link.path,
            path_mtu: link.mtu,
            dest_qp_num: link.peer,
            rq_psn: link.first_received,
            max_dest_rd_atomic: self.limits.reads,
            min_rnr_timer: NO_BUFFER_DELAY,
            sq_psn: link.first_sent,
            max_rd_atomic: link.reads,
            timeout: link.timeout,
            retry_cnt: link.retries,
            rnr_retry: REPEAT_FOR_EVER,
            ..Default::default()
        };
        let receiving = IBV_QP_AV
            | IBV_QP_PATH_MTU
            | IBV_QP_DEST_QPN
            | IBV_QP_RQ_PSN
            | IBV_QP_MAX_DEST_RD_ATOMIC
            | IBV_QP_MIN_RNR_TIMER;
        pair.modify(attributes, receiving, "connecting a queue pair")?;
        let sending = IBV_QP_SQ_PSN
            | IBV_QP_MAX_QP_RD_ATOMIC
            | IBV_QP_TIMEOUT
            | IBV_QP_RETRY_CNT
            | IBV_QP_RNR_RETRY;
        pair.modify(
            ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes },
            sending,
            "starting a queue pair",
        )
    }

    fn revoke(&mut self, pair: &mut QueuePair) -> Result<()> {
        let no_access = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..Default::default() };
        pair.modify(no_access, IBV_QP_ACCESS_FLAGS, "ending a peer's access")
    }

    fn halt(&mut self, pair: &mut QueuePair) -> Result<()> {
        let failed = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        pair.modify(failed, 0, "halting a queue pair")
    }

    #[inline(always)]
    unsafe fn post(&mut self, pair: &mut QueuePair, work: Work<'_>) -> Result<()> {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let mut request = ibv_send_wr {
            wr_id: work.sequence.into(),
            sg_list: work.ranges.as_ptr().cast_mut(),
            num_sge: work.ranges.len() as i32,
            send_flags: flag(work.inline, IBV_SEND_INLINE)
                | flag(work.signaled, IBV_SEND_SIGNALED)
                | flag(work.fenced, IBV_SEND_FENCE),
            ..Default::default()
        };
        match work.verb {
            Verb::Send { immediate } => {
                (request.opcode, request.imm_data) = (IBV_WR_SEND_WITH_IMM, immediate.to_be());
            }
            Verb::Write { key, address } => {
                request.opcode = IBV_WR_RDMA_WRITE;
                request.wr.rdma = ibv_send_rdma { remote_addr: address, rkey: key };
            }
            Verb::Read { key, address } => {
                request.opcode = IBV_WR_RDMA_READ;
                request.wr.rdma = ibv_send_rdma { remote_addr: address, rkey: key };
            }
            Verb::Atomic { key, address, atomic } => {
                let (opcode, compare_add, swap) = match atomic.op {
                    AtomicOp::CompareSwap { expected } => {
                        (IBV_WR_ATOMIC_CMP_AND_SWP, expected, atomic.operand)
                    }
                    // The limits offer no other.
                    _ => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic.operand, 0),
                };
                request.opcode = opcode;
                request.wr.atomic =
                    ibv_send_atomic { remote_addr: address, compare_add, swap, rkey: key };
            }
        }
        // SAFETY: the request is well formed, and the caller vouches for its memory.
        unsafe { pair.post_send(&mut request) }
    }

    #[inline]
    fn poll_sends(&mut self, mut each: impl FnMut(u32, Result<u16>)) -> bool {
        let completions = self.spec.sends.poll(&mut *self.completions);
        for completion in completions {
            let outcome = match completion.status {
                IBV_WC_SUCCESS => Ok(completion.wr_id as u16),
                _ => Err(completion_error(self.spec.domain.context(), completion)),
            };
            each(completion.qp_num, outcome);
        }
        completions.len() == BATCH
    }

    #[inline]
    fn poll_receives(&mut self, mut each: impl FnMut(u32, u32, Result<Arrival>)) -> bool {
        let completions = self.spec.receives.poll(&mut *self.completions);
        for completion in completions {
            let outcome = match completion.status {
                IBV_WC_SUCCESS if completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM => {
                    Err(error!(Io, "the peer sent a write in place of a message"))
                }
                IBV_WC_SUCCESS if completion.wc_flags & IBV_WC_WITH_IMM != 0 => Ok(Arrival {
                    len: completion.byte_len,
                    immediate: u32::from_be(completion.imm_data),
                }),
                IBV_WC_SUCCESS => Err(error!(Io, "the peer sent a message with no header")),
                _ => Err(completion_error(self.spec.domain.context(), completion)),
            };
            each(completion.qp_num, completion.wr_id as u32, outcome);
        }
        completions.len() == BATCH
    }

    #[inline]
    unsafe fn received(&self, buffer: u32, len: u32) -> &[u8] {
        // SAFETY: the adapter has handed the buffer back, and `self` keeps its block.
        unsafe { self.buffers.buffer(buffer).bytes(len as usize) }
    }

    #[inline]
    unsafe fn release(&mut self, buffer: u32) {
        self.released.push(buffer);
    }

    #[inline]
    fn replenish(&mut self) -> Result<()> {
        if self.released.len() < self.repost_at {
            return Ok(());
        }
        // SAFETY: the buffers outlive the queue, and nothing refers to released ones.
        unsafe {
            self.shared.post(self.released.drain(..).map(|index| self.buffers.receive(index)))
        }
    }

    fn take_events(&mut self) -> Vec<AsyncEvent> {
        self.inbox.take()
    }

    fn arm(&mut self) -> Result<()> {
        self.channel.clear();
        self.spec.sends.arm().and_then(|()| self.spec.receives.arm())
    }

    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.inbox.fds().into_iter().chain([self.channel.as_fd()]).collect()
    }
}
