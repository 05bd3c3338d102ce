//! What the RC transport asks of an adapter's queues, however they are driven.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use rdma_core_sys::{ibv_ah_attr, ibv_sge};
use ucs::{Result, error};

use crate::ib::Adapter;
use crate::ib::verbs::AsyncEvent;
use crate::{Atomic, AtomicOps};

/// The most ranges in one work request: a header, and the segments of a zero-copy operation.
pub(crate) const MAX_RANGES: usize = 5;

/// The code for 0.64 ms, after which a send that found no receive buffer is repeated.
pub(crate) const NO_BUFFER_DELAY: u8 = 12;
pub(crate) const REPEAT_FOR_EVER: u8 = 7;

/// How much the queues hold, and what they can do.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// Work requests that have not been seen to complete: of one pair, and of all.
    pub(crate) sends: u32,
    pub(crate) all_sends: u32,
    /// Receive buffers, of [`SEGMENT`](super::wire::SEGMENT) bytes each.
    pub(crate) receives: u32,
    pub(crate) ranges: usize,
    /// Reads and atomics that a pair can have under way, in each direction.
    pub(crate) reads: u8,
    pub(crate) atomics32: AtomicOps,
    pub(crate) atomics64: AtomicOps,
    /// Nanoseconds to post one work request and see it complete.
    pub(crate) overhead_ns: f64,
}

impl Limits {
    /// What the settings ask and the adapter allows, through verbs.
    pub(crate) fn of(adapter: &Adapter) -> Result<Self> {
        let (device, config) = (adapter.context().limits(), &adapter.config);
        if device.max_srq <= 0 || device.max_srq_wr < 8 {
            return Err(error!(Unsupported, "the adapter has no shared receive queues"));
        }
        let atomics64 = match adapter.has_atomics() {
            true => AtomicOps::ADD | AtomicOps::COMPARE_SWAP,
            false => AtomicOps::empty(),
        };
        let gathered = if device.max_sge_rd > 0 {
            device.max_sge.min(device.max_sge_rd)
        } else {
            device.max_sge
        };
        Ok(Self {
            sends: config.sends.min(device.max_qp_wr as u32),
            all_sends: config.all_sends.min(device.max_cqe as u32),
            receives: config.receives.min(device.max_srq_wr.min(device.max_cqe) as u32),
            ranges: (gathered.max(1) as usize).min(MAX_RANGES),
            reads: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(1, 16) as u8,
            atomics32: AtomicOps::empty(),
            atomics64,
            // An estimate for a hardware adapter.
            overhead_ns: 100.0,
        })
    }
}

/// What joins a pair to its peer.
pub(crate) struct Link {
    pub(crate) path: ibv_ah_attr,
    /// One of `IBV_MTU_*`.
    pub(crate) mtu: u32,
    pub(crate) peer: u32,
    pub(crate) first_sent: u32,
    pub(crate) first_received: u32,
    pub(crate) reads: u8,
    /// The adapter waits 4.096 µs times two to this power for an acknowledgement. 0 is for ever.
    pub(crate) timeout: u8,
    pub(crate) retries: u8,
}

#[derive(Clone, Copy)]
pub(crate) enum Verb {
    Send {
        immediate: u32,
    },
    Write {
        key: u32,
        address: u64,
    },
    Read {
        key: u32,
        address: u64,
    },
    /// The word's previous value goes to the one range: see [`Queues::to_host_order`].
    Atomic {
        key: u32,
        address: u64,
        atomic: Atomic,
    },
}

/// One work request.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub(crate) verb: Verb,
    /// None is empty, but for the last of an inline message.
    pub(crate) ranges: &'a [ibv_sge],
    /// The bytes are copied into the request, and their key is ignored.
    pub(crate) inline: bool,
    /// Its completion is reported, and stands for those of all earlier requests too.
    pub(crate) signaled: bool,
    /// It waits for earlier reads and atomics.
    pub(crate) fenced: bool,
    /// Counts the pair's requests from 1.
    pub(crate) sequence: u16,
}

/// A send that has filled a receive buffer.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) len: u32,
    pub(crate) immediate: u32,
}

/// What became of the next receive.
pub(crate) enum Skimmed {
    /// There is none.
    Nothing,
    /// It was taken, and its buffer is the adapter's again.
    Taken,
    /// It is left for [`Queues::poll_receives`], if there is one.
    Left,
}

/// The completion queues and the shared receive queue of one interface, and its queue pairs.
///
/// # Safety
/// Memory is not touched for a request that was reported complete or whose pair was dropped,
/// nor for a receive between its report and its release.
pub(crate) unsafe trait Queues: Send {
    /// A queue pair. It is dropped before the queues.
    type Pair: Send;

    fn limits(&self) -> Limits;

    /// The most bytes in an inline request, on any pair that has been created.
    fn max_inline(&self) -> usize;

    /// A new pair, and its number.
    fn create(&mut self) -> Result<(Self::Pair, u32)>;

    /// Makes the pair ready to receive and send. It repeats a send for as long as the peer has no
    /// receive buffer.
    fn connect(&mut self, pair: &mut Self::Pair, link: &Link) -> Result<()>;

    /// Refuses the peer's further reads, writes and atomics.
    fn revoke(&mut self, pair: &mut Self::Pair) -> Result<()>;

    /// Fails all of the pair's work. [`AsyncEvent::Drained`] follows.
    fn halt(&mut self, pair: &mut Self::Pair) -> Result<()>;

    /// # Safety
    /// The [`Limits`] are kept, and unless it is inline the request's memory stays valid for it
    /// until it completes or the pair is dropped.
    unsafe fn post(&mut self, pair: &mut Self::Pair, work: Work<'_>) -> Result<()>;

    /// Reports a batch of completions, each with its pair's number and its sequence, and says
    /// whether more may be waiting. Requests that only followed a failed one report
    /// `ConnectionReset`.
    fn poll_sends(&mut self, each: impl FnMut(u32, Result<u16>)) -> bool;

    /// The same for receives, each with its pair's number and a buffer that must be released.
    fn poll_receives(&mut self, each: impl FnMut(u32, u32, Result<Arrival>)) -> bool;

    /// Shows `take` the next receive, if it succeeded and can be seen without removing it: its
    /// pair's number, its immediate and its bytes.
    #[inline]
    fn skim_receive(&mut self, _take: impl FnOnce(u32, u32, &[u8]) -> bool) -> Skimmed {
        Skimmed::Left
    }

    /// Whether [`poll_sends`](Self::poll_sends) could report anything.
    #[inline]
    fn may_have_sent(&self) -> bool {
        true
    }

    /// # Safety
    /// The buffer has been reported, and is not released while the bytes are in use.
    unsafe fn received(&self, buffer: u32, len: u32) -> &[u8];

    /// # Safety
    /// The buffer has been reported once more than it has been released.
    unsafe fn release(&mut self, buffer: u32);

    /// Gives the adapter the released buffers, if there are enough to be worth it.
    fn replenish(&mut self) -> Result<()>;

    /// Puts the word that an atomic has fetched in this host's byte order.
    #[inline]
    fn to_host_order(&self, _word: &mut [u8]) {}

    fn take_events(&mut self) -> Vec<AsyncEvent>;

    /// Has the next completion make one of the descriptors readable, as events do.
    fn arm(&mut self) -> Result<()>;

    fn fds(&self) -> Vec<BorrowedFd<'_>>;
}
