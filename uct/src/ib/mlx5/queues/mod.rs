//! The queues of rc_mlx5. They are made by DevX commands over our own memory, and sending and
//! polling call no library.
#![allow(unsafe_code)]

mod barrier;
mod completions;
mod receives;
mod requests;
mod resources;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};

use completions::CompletionRing;
use mlx5dv_sys::{MLX5_CQE_REQ, MLX5_CQE_RESP_SEND, MLX5_CQE_RESP_SEND_IMM};
use rdma_core_sys::IBV_LINK_LAYER_ETHERNET;
use receives::ReceiveList;
use requests::{MAX_BLOCKS, MAX_INLINE, SendRing};
use resources::{EventChannel, Registers};
use ucs::{Result, error};

use super::Direct;
use super::command::{AdapterCapabilities, CreateQueuePair, ModifyQueuePair, Transition};
use super::devx::{Devx, Object};
use crate::AtomicOps;
use crate::ib::Adapter;
use crate::ib::port::Port;
use crate::ib::rc::queues::{
    Arrival, Limits, Link, NO_BUFFER_DELAY, REPEAT_FOR_EVER, Skimmed, Work,
};
use crate::ib::rc::{Queues, SEGMENT};
use crate::ib::verbs::{AsyncEvent, Inbox};

/// Completions in one poll.
const BATCH: usize = 16;

/// What a subscription stands for. It is the upper half of its cookie, and a queue pair's number
/// is the lower.
mod topic {
    pub(super) const SENDS: u64 = 0;
    pub(super) const RECEIVES: u64 = 1;
    pub(super) const BROKEN: u64 = 2;
    pub(super) const PAIR_FAILED: u64 = 3;
    pub(super) const PAIR_DRAINED: u64 = 4;
}

/// The adapter's numbers for its events.
mod event {
    pub(super) const COMPLETION: u16 = 0x00;
    pub(super) const COMPLETION_QUEUE_ERROR: u16 = 0x04;
    /// A fault of its own, an invalid request from the peer, and a refused access.
    pub(super) const PAIR_ERRORS: [u16; 3] = [0x05, 0x10, 0x11];
    pub(super) const RECEIVE_QUEUE_ERROR: u16 = 0x12;
    pub(super) const LAST_RECEIVE_REACHED: u16 = 0x13;
}

/// A queue pair's row of [`Mlx5Queues::sequences`], which it gives back when it is gone.
struct Row {
    index: u32,
    free: mpsc::Sender<u32>,
}

impl Drop for Row {
    fn drop(&mut self) {
        // Without the queues nobody wants it.
        let _ = self.free.send(self.index);
    }
}

pub(crate) struct Mlx5Pair {
    object: Object,
    ring: SendRing,
    row: Row,
}

// SAFETY: its pointers lead to what it owns, and nothing of it belongs to a thread.
unsafe impl Send for Mlx5Pair {}

impl Mlx5Pair {
    fn change(&self, transition: Transition) -> Result<()> {
        self.object.modify(&ModifyQueuePair { number: self.object.number(), transition })
    }
}

/// The fields are dropped in order: queues, then what they were made with.
pub(crate) struct Mlx5Queues {
    receives: ReceiveList,
    sent: CompletionRing,
    arrived: CompletionRing,
    registers: Registers,
    /// A completion names a request by its first block. For each block of each pair's ring, this
    /// has the sequence of the request that last started there.
    sequences: Vec<u16>,
    row_len: usize,
    free_rows: (mpsc::Sender<u32>, mpsc::Receiver<u32>),
    /// Only arming reads this channel: a wake-up that was taken later would be lost.
    wakeups: EventChannel,
    events: EventChannel,
    /// Tells of the adapter's own failure.
    inbox: Inbox,
    limits: Limits,
    initial: Transition,
    is_roce: bool,
    capabilities: AdapterCapabilities,
    devx: Arc<Devx>,
}

// SAFETY: as for a pair. Each post ends by emptying the write-combining buffers.
unsafe impl Send for Mlx5Queues {}

impl Mlx5Queues {
    pub(crate) fn new(adapter: &Adapter, direct: &Direct, port: &Port) -> Result<Self> {
        let (Direct { devx, capabilities }, context) = (direct, adapter.context());
        let mut limits = Limits::of(adapter)?;
        limits.sends = limits.sends.min(context.limits().max_qp_wr as u32 / MAX_BLOCKS as u32);
        limits.receives = limits.receives.min(i16::MAX as u32);
        if capabilities.masked_atomics && adapter.has_atomics() {
            (limits.atomics32, limits.atomics64) = (AtomicOps::all(), AtomicOps::all());
        }
        // An estimate. It is below that of rc_verbs, so that this is chosen if both are named.
        limits.overhead_ns = 40.0;

        let registers = Registers::new(devx)?;
        let (wakeups, events) = (EventChannel::new(devx)?, EventChannel::new(devx)?);
        let completions = |len, topic: u64| -> Result<CompletionRing> {
            let ring = CompletionRing::new(devx, &registers, len)?;
            wakeups.subscribe(&ring.object, &[event::COMPLETION], topic << 32)?;
            events.subscribe(
                &ring.object,
                &[event::COMPLETION_QUEUE_ERROR],
                topic::BROKEN << 32,
            )?;
            Ok(ring)
        };
        let sent = completions(limits.all_sends, topic::SENDS)?;
        let arrived = completions(limits.receives, topic::RECEIVES)?;
        let receives = ReceiveList::new(devx, limits.receives as u16, SEGMENT)?;
        events.subscribe(&receives.object, &[event::RECEIVE_QUEUE_ERROR], topic::BROKEN << 32)?;
        let is_roce = context.port(port.number)?.link_layer == IBV_LINK_LAYER_ETHERNET;
        let pkey_index = if is_roce { 0 } else { port.partition_index };
        let inbox = Inbox::new(context)?;
        Ok(Self {
            receives,
            sent,
            arrived,
            registers,
            sequences: Vec::new(),
            row_len: SendRing::blocks_for(limits.sends) as usize,
            free_rows: mpsc::channel(),
            wakeups,
            events,
            inbox,
            limits,
            initial: Transition::Init { port: port.number, pkey_index },
            is_roce,
            capabilities: capabilities.clone(),
            devx: devx.clone(),
        })
    }

    fn take_row(&mut self) -> Row {
        let index = self.free_rows.1.try_recv().unwrap_or_else(|_| {
            let rows = self.sequences.len() / self.row_len;
            self.sequences.resize((rows + 1) * self.row_len, 0);
            rows as u32
        });
        Row { index, free: self.free_rows.0.clone() }
    }
}

// SAFETY: a completion is written after its data, and destroying a queue pair stops its work.
unsafe impl Queues for Mlx5Queues {
    type Pair = Mlx5Pair;

    fn limits(&self) -> Limits {
        self.limits
    }

    #[inline(always)]
    fn max_inline(&self) -> usize {
        MAX_INLINE
    }

    fn create(&mut self) -> Result<(Mlx5Pair, u32)> {
        let (mut ring, row) = (SendRing::new(&self.devx, self.limits.sends)?, self.take_row());
        let object = self.devx.create(&CreateQueuePair {
            domain: self.devx.domain,
            memory: ring.memory.describe(ring.blocks() as u32),
            page: self.registers.page(),
            user_index: row.index,
            send_completions: self.sent.object.number(),
            receive_completions: self.arrived.object.number(),
            receive_queue: self.receives.object.number(),
        })?;
        ring.assign(object.number());
        let (number, pair) = (object.number(), Mlx5Pair { object, ring, row });
        let cookie = |topic: u64| topic << 32 | u64::from(number);
        self.events.subscribe(&pair.object, &event::PAIR_ERRORS, cookie(topic::PAIR_FAILED))?;
        let drained = [event::LAST_RECEIVE_REACHED];
        self.events.subscribe(&pair.object, &drained, cookie(topic::PAIR_DRAINED))?;
        pair.change(self.initial).map(|()| (pair, number))
    }

    fn connect(&mut self, pair: &mut Mlx5Pair, link: &Link) -> Result<()> {
        pair.change(Transition::ReadyToReceive {
            peer: link.peer,
            path: resources::resolve(&self.devx, &link.path, self.is_roce)?,
            mtu: link.mtu as u8,
            first_psn: link.first_received,
            log_max_message: self.capabilities.log_max_message,
            // The peer may have this many under way, so it is rounded up, and ours down.
            log_reads: self.limits.reads.next_power_of_two().ilog2() as u8,
            min_rnr_timer: NO_BUFFER_DELAY,
            masked_atomics: self.capabilities.masked_atomics,
        })?;
        pair.change(Transition::ReadyToSend {
            first_psn: link.first_sent,
            log_reads: link.reads.max(1).ilog2() as u8,
            timeout: link.timeout,
            retries: link.retries,
            rnr_retries: REPEAT_FOR_EVER,
        })
    }

    fn revoke(&mut self, pair: &mut Mlx5Pair) -> Result<()> {
        pair.change(Transition::NoRemoteAccess)
    }

    fn halt(&mut self, pair: &mut Mlx5Pair) -> Result<()> {
        pair.change(Transition::Error)
    }

    #[inline(always)]
    unsafe fn post(&mut self, pair: &mut Mlx5Pair, work: Work<'_>) -> Result<()> {
        if work.signaled {
            let place = pair.row.index as usize * self.row_len + pair.ring.next_block();
            self.sequences[place] = work.sequence;
        }
        // SAFETY: the caller's promise.
        unsafe { pair.ring.post(work, &mut self.registers) };
        Ok(())
    }

    #[inline(always)]
    fn poll_sends(&mut self, mut each: impl FnMut(u32, Result<u16>)) -> bool {
        for _ in 0..BATCH {
            let Some(completion) = self.sent.peek() else { return false };
            let block = usize::from(completion.counter()) & (self.row_len - 1);
            let place = completion.user_index() as usize * self.row_len + block;
            let outcome = match self.sequences.get(place) {
                Some(&sequence) if completion.opcode() == MLX5_CQE_REQ => Ok(sequence),
                _ => Err(completion.error(self.devx.context())),
            };
            let pair = completion.pair();
            self.sent.advance();
            each(pair, outcome);
        }
        true
    }

    #[inline(always)]
    fn poll_receives(&mut self, mut each: impl FnMut(u32, u32, Result<Arrival>)) -> bool {
        for _ in 0..BATCH {
            let Some(completion) = self.arrived.peek() else { return false };
            let index = u32::from(completion.counter());
            let buffer = self.receives.buffer(index);
            let outcome = match completion.opcode() {
                MLX5_CQE_RESP_SEND_IMM => {
                    if let Some(bytes) = completion.carried() {
                        // SAFETY: the adapter has handed the buffer back, and nobody has it yet.
                        unsafe { buffer.bytes(bytes.len()) }.copy_from_slice(bytes);
                    }
                    Ok(Arrival { len: completion.byte_count(), immediate: completion.immediate() })
                }
                MLX5_CQE_RESP_SEND => Err(error!(Io, "the peer sent a message with no header")),
                _ => Err(completion.error(self.devx.context())),
            };
            let pair = completion.pair();
            self.arrived.advance();
            each(pair, index, outcome);
        }
        true
    }

    #[inline(always)]
    fn skim_receive(&mut self, take: impl FnOnce(u32, u32, &[u8]) -> bool) -> Skimmed {
        let Some(completion) = self.arrived.peek() else { return Skimmed::Nothing };
        let (index, len) = (completion.counter(), completion.byte_count() as usize);
        let data = match completion.carried() {
            _ if completion.opcode() != MLX5_CQE_RESP_SEND_IMM => return Skimmed::Left,
            Some(bytes) => &bytes[..len.min(bytes.len())],
            // SAFETY: the adapter has handed the buffer back, and it is released only below.
            None => unsafe { self.receives.buffer(index.into()).bytes(len) },
        };
        if !take(completion.pair(), completion.immediate(), data) {
            return Skimmed::Left;
        }
        self.arrived.advance();
        // SAFETY: this was its one completion.
        unsafe { self.receives.release(index) };
        Skimmed::Taken
    }

    #[inline(always)]
    fn may_have_sent(&self) -> bool {
        self.sent.peek().is_some()
    }

    #[inline(always)]
    unsafe fn received(&self, buffer: u32, len: u32) -> &[u8] {
        // SAFETY: the adapter has handed the buffer back, and `self` keeps it.
        unsafe { self.receives.buffer(buffer).bytes(len as usize) }
    }

    #[inline(always)]
    unsafe fn release(&mut self, buffer: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.receives.release(buffer as u16) };
    }

    #[inline(always)]
    fn replenish(&mut self) -> Result<()> {
        Ok(())
    }

    /// Only 64-bit words come in host order. Where they would not, the kernel offers no atomics.
    #[inline(always)]
    fn to_host_order(&self, word: &mut [u8]) {
        if let Ok(word) = <&mut [u8; 4]>::try_from(word) {
            *word = u32::from_be_bytes(*word).to_ne_bytes();
        }
    }

    fn take_events(&mut self) -> Vec<AsyncEvent> {
        let name = self.devx.context().name();
        let event = |cookie: u64| match cookie >> 32 {
            topic::PAIR_DRAINED => AsyncEvent::Drained(cookie as u32),
            topic::PAIR_FAILED => AsyncEvent::Failed(
                cookie as u32,
                error!(Io, "{name} reports: a queue pair broke, or refused its peer's request"),
            ),
            _ => AsyncEvent::Fatal(error!(
                Io,
                "{name} reports: a completion queue or the shared receive queue broke"
            )),
        };
        std::iter::from_fn(|| self.events.next()).map(event).chain(self.inbox.take()).collect()
    }

    fn arm(&mut self) -> Result<()> {
        while let Some(cookie) = self.wakeups.next() {
            let ring =
                if cookie >> 32 == topic::SENDS { &mut self.sent } else { &mut self.arrived };
            ring.wakeups = ring.wakeups.wrapping_add(1);
        }
        self.sent.arm(&self.registers);
        self.arrived.arm(&self.registers);
        Ok(())
    }

    fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.inbox.fds().into_iter().chain([self.wakeups.as_fd(), self.events.as_fd()]).collect()
    }
}
