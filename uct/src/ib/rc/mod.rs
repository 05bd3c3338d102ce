//! Reliable connections: one RC queue pair for each endpoint, joined through datagrams.
//!
//! Everything here is generic over the [`Queues`] that drive the adapter.
//!
//! - A copied send is done once it is posted, since the adapter needs no help to deliver it.
//!   Closing therefore waits for the acknowledgement of such sends.
//! - All connections share one completion queue. A failed pair reports every request, signalled
//!   or not, so each request holds a place in it.
//! - All events pass through one queue of [`Notice`]s, which is what keeps them in order.

mod beacon;
mod connection;
mod ending;
mod exits;
mod progress;
pub(super) mod queues;
mod send;
mod short;
mod transport;
mod verbs;
pub(crate) mod wire;
mod wireup;

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

pub(super) use beacon::Beacon;
use connection::{Connection, Fetch};
pub(crate) use queues::Queues;
use rdma_core_sys::IBV_ACCESS_REMOTE_READ;
use rustc_hash::FxHashMap;
use send::Sender;
use ucs::cost::Cost;
use ucs::slab::{Key, Slab};
use ucs::sys::{Alarm, Interest, Poller};
use ucs::time::Every;
use ucs::{Error, Result};
pub(crate) use verbs::VerbsQueues;
use wire::MAX_HEADER;
pub(super) use wire::SEGMENT;
use wireup::Wireup;

use super::Adapter;
use super::buffers::{Block, Buffer};
use super::port::Port;
use crate::{Capabilities, Mode, Operation};

/// An event that waits to be delivered.
enum Notice {
    Message { buffer: u32, len: u32, id: u8 },
    Fetched { ticket: u64, buffer: Buffer, result: Fetch },
    Completed { through: u64 },
    Writable,
    Accepted,
    Closed,
}

/// The buffer that the last event showed.
#[derive(Default)]
enum Lent {
    #[default]
    Nothing,
    Received(u32),
    Fetched(Buffer),
}

pub(crate) struct Rc<Q: Queues> {
    /// First, so that queue pairs are destroyed before the queues and buffers that they use.
    connections: Slab<Connection<Q::Pair>>,
    by_number: FxHashMap<u32, Key>,
    /// The connection of the last message, whose next ones can be skimmed.
    recent: Key,
    queues: Q,
    sender: Sender,
    notices: VecDeque<(Key, Notice)>,
    /// The notices that are left of this round, if one has begun.
    round: Option<usize>,
    rounds: u32,
    lent: Lent,
    /// Receive buffers that were filled with nothing for the user.
    spent: Vec<u32>,
    /// The credits that a peer starts with.
    window: u16,
    wireup: Wireup,
    /// The word that peers read in order to flush.
    flush_word: Block,
    event_checks: Every,
    /// Whether the adapter says when a halted queue pair has drained, once that is known.
    reports_draining: Option<bool>,
    /// Why no connection can work any more.
    broken: Option<Error>,
    is_armed: bool,
    is_closing: bool,
    /// When a close last waited in vain.
    let_down_at: Option<Instant>,
    processes: exits::Processes,
    timer: Alarm,
    poller: Poller,
    adapter: Arc<Adapter>,
}

impl<Q: Queues> Rc<Q> {
    pub(crate) fn new(adapter: &Arc<Adapter>, port: Port, queues: Q) -> Result<Self> {
        let timer = Alarm::new()?;
        let (wireup, poller) = (Wireup::new(adapter, port)?, Poller::new()?);
        for fd in queues.fds().into_iter().chain([wireup.socket.as_fd(), timer.as_fd()]) {
            poller.watch(fd, 0, Interest::NONE, Interest::READ)?;
        }
        let limits = queues.limits();
        Ok(Self {
            connections: Slab::default(),
            by_number: FxHashMap::default(),
            recent: Slab::<()>::default().next_key(),
            queues,
            sender: Sender::new(&adapter.pd, &limits)?,
            notices: VecDeque::new(),
            round: None,
            rounds: 0,
            lent: Lent::Nothing,
            spent: Vec::new(),
            window: adapter.config.window.min(limits.receives / 2) as u16,
            wireup,
            flush_word: Block::with_access(
                &adapter.pd,
                1,
                size_of::<u64>(),
                IBV_ACCESS_REMOTE_READ,
            )?,
            event_checks: Every::default(),
            reports_draining: None,
            broken: None,
            is_armed: false,
            is_closing: false,
            let_down_at: None,
            processes: FxHashMap::default(),
            timer,
            poller,
            adapter: adapter.clone(),
        })
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        /// Gigabytes per second of a copy into a registered buffer: an estimate.
        const COPY_SPEED: f64 = 10.0;
        let (limits, port) = (self.queues.limits(), &self.wireup.port);
        let copy = Mode {
            max: SEGMENT,
            cost: Cost::with_bandwidth(limits.overhead_ns, port.bandwidth().min(COPY_SPEED)),
        };
        let zcopy =
            |max| Mode { max, cost: Cost::with_bandwidth(limits.overhead_ns, port.bandwidth()) };
        let transfer = Operation { copy, zcopy: zcopy(port.max_transfer()) };
        // A message needs a range for its header too.
        let max_message = if limits.ranges > 1 { SEGMENT - MAX_HEADER } else { 0 };
        Capabilities {
            am: Operation { copy, zcopy: zcopy(max_message) },
            put: transfer,
            get: transfer,
            max_header: MAX_HEADER,
            max_iov: (limits.ranges - 1).max(1),
            atomics32: limits.atomics32,
            atomics64: limits.atomics64,
            one_sided: true,
            adapter_atomics: true,
            latency_ns: port.latency_ns(),
            ..Default::default()
        }
    }

    /// Whether only servicing can give it anything to report.
    pub(crate) fn is_idle(&self) -> bool {
        self.connections.is_empty() && self.notices.is_empty() && !self.is_armed
    }
}
