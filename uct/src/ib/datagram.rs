//! A UD queue pair as a socket for short datagrams, any of which may be lost.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_core_sys::*;
use rustc_hash::FxHashMap;
use ucs::{Result, error, log};

use super::buffers::Block;
use super::port::{Port, PortAddress};
use super::verbs::{
    AddressHandle, CompletionChannel, CompletionQueue, ProtectionDomain, QueuePair, QueuePairSpec,
    completion_error,
};

/// The adapter writes a routing header before each datagram.
const HEADER: usize = 40;
const BUFFER: usize = 256;
const SENDS: u32 = 64;
const QUEUE_KEY: u32 = 0x0755_4352;
/// Paths that are kept for reuse.
const MAX_PATHS: usize = 4096;
/// Datagrams leave without waiting for a peer, so only a stuck adapter takes this long.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Datagrams {
    /// First, so that it is destroyed before what it uses.
    queue_pair: QueuePair,
    sent: Arc<CompletionQueue>,
    received: Arc<CompletionQueue>,
    channel: Arc<CompletionChannel>,
    /// Those for sending come first.
    buffers: Block,
    /// The path of each send that has not completed, oldest first.
    in_flight: VecDeque<Arc<AddressHandle>>,
    next_send: u32,
    paths: FxHashMap<PortAddress, Arc<AddressHandle>>,
    port: Port,
    pd: Arc<ProtectionDomain>,
}

impl Datagrams {
    /// A socket that keeps up to `backlog` datagrams.
    pub(crate) fn new(pd: &Arc<ProtectionDomain>, port: &Port, backlog: u32) -> Result<Self> {
        let backlog = backlog.min(pd.context().limits().max_qp_wr as u32);
        let buffers = Block::new(pd, SENDS + backlog, BUFFER)?;
        let channel = CompletionChannel::new(pd.context())?;
        let spec = QueuePairSpec {
            kind: IBV_QPT_UD,
            sizes: ibv_qp_cap {
                max_send_wr: SENDS,
                max_recv_wr: backlog,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            sends: CompletionQueue::new(&channel, SENDS, None)?,
            receives: CompletionQueue::new(&channel, backlog, None)?,
            shared: None,
            domain: pd.clone(),
        };
        let queue_pair = QueuePair::new(&spec, None)?;
        let attributes = ibv_qp_attr {
            pkey_index: port.partition_index,
            port_num: port.number,
            qkey: QUEUE_KEY,
            ..Default::default()
        };
        for (qp_state, mask) in [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ] {
            queue_pair.modify(
                ibv_qp_attr { qp_state, ..attributes },
                mask,
                "starting a datagram queue pair",
            )?;
        }
        // SAFETY: the buffers outlive the queue pair, and are read only after their completion.
        unsafe { queue_pair.post_receives((SENDS..SENDS + backlog).map(|i| buffers.receive(i))) }?;
        Ok(Self {
            queue_pair,
            sent: spec.sends,
            received: spec.receives,
            channel,
            buffers,
            in_flight: VecDeque::new(),
            next_send: 0,
            paths: FxHashMap::default(),
            port: port.clone(),
            pd: pd.clone(),
        })
    }

    pub(crate) fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    fn path_to(&mut self, port: &PortAddress) -> Result<Arc<AddressHandle>> {
        if let Some(known) = self.paths.get(port) {
            return Ok(known.clone());
        }
        if self.paths.len() == MAX_PATHS {
            self.paths.clear();
        }
        let path = Arc::new(AddressHandle::new(&self.pd, self.port.path_to(port))?);
        self.paths.insert(*port, path.clone());
        Ok(path)
    }

    /// Sends `bytes` to the queue pair `number` on `port`.
    pub(crate) fn send(&mut self, port: &PortAddress, number: u32, bytes: &[u8]) -> Result<()> {
        assert!(HEADER + bytes.len() <= BUFFER, "a datagram fits a buffer");
        let path = self.path_to(port)?;
        self.await_sends(SENDS as usize - 1)?;
        let buffer = self.buffers.buffer(self.next_send);
        // SAFETY: sends complete in order, so this buffer's last one has.
        unsafe { buffer.bytes(bytes.len()) }.copy_from_slice(bytes);
        let mut range = buffer.range(bytes.len());
        let mut request = ibv_send_wr {
            sg_list: &mut range,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        request.wr.ud =
            ibv_send_ud { ah: path.as_ptr(), remote_qpn: number, remote_qkey: QUEUE_KEY };
        // SAFETY: the buffer and the path are kept until the send completes.
        unsafe { self.queue_pair.post_send(&mut request) }?;
        self.in_flight.push_back(path);
        self.next_send = (self.next_send + 1) % SENDS;
        Ok(())
    }

    /// Waits until at most `limit` datagrams have not left.
    pub(crate) fn await_sends(&mut self, limit: usize) -> Result<()> {
        let start = Instant::now();
        loop {
            while let [completion] = self.sent.poll(&mut [ibv_wc::default()]) {
                self.in_flight.pop_front();
                if ![IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR].contains(&completion.status) {
                    log!(
                        Diag,
                        "lost a datagram: {}",
                        completion_error(self.pd.context(), completion)
                    );
                    let ready = ibv_qp_attr { qp_state: IBV_QPS_RTS, ..Default::default() };
                    self.queue_pair.modify(ready, 0, "restarting a datagram queue pair")?;
                }
            }
            if self.in_flight.len() <= limit {
                return Ok(());
            }
            if start.elapsed() > SEND_TIMEOUT {
                return Err(error!(TimedOut, "the adapter does not send datagrams"));
            }
            std::thread::yield_now();
        }
    }

    /// What `read` makes of the next datagram, if one has come.
    #[inline]
    pub(crate) fn receive<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let completion = *self.received.poll(&mut [ibv_wc::default()]).first()?;
        if completion.status != IBV_WC_SUCCESS {
            log!(Debug, "lost a datagram: {}", completion_error(self.pd.context(), &completion));
            // A queue pair that has failed would return the buffer at once, for ever.
            if completion.status == IBV_WC_WR_FLUSH_ERR {
                return None;
            }
        }
        let index = completion.wr_id as u32;
        let len =
            if completion.status == IBV_WC_SUCCESS { completion.byte_len as usize } else { 0 };
        // SAFETY: the completion has handed the buffer back, until it is posted again.
        let result = read(
            unsafe { self.buffers.buffer(index).bytes(len) }.get(HEADER..).unwrap_or_default(),
        );
        let again = [self.buffers.receive(index)].into_iter();
        // SAFETY: as in `new`.
        if let Err(why) = unsafe { self.queue_pair.post_receives(again) } {
            log!(Diag, "lost a buffer for datagrams: {why}");
        }
        Some(result)
    }

    /// Has the next datagram make the descriptor readable.
    pub(crate) fn arm(&self) -> Result<()> {
        self.channel.clear();
        self.received.arm()
    }
}

impl AsFd for Datagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
