//! The far end of an RC connection, as plain queue pairs on the adapter model.
//!
//! It lasts as long as the process, and so frees nothing but its connections.

use std::cell::Cell;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use rdma_core_sys::*;
use ucs::codec::Field;
use ucs::envelope::Format;

const ADDRESS: Format = Format { name: "rc address", magic: *b"UAr", version: 1 };
pub const DATAGRAM: Format = Format { name: "rc datagram", magic: *b"UDr", version: 1 };
const QUEUE_KEY: u32 = 0x0755_4352;
/// The adapter writes a routing header before each datagram.
const ROUTING_HEADER: usize = 40;
/// The longest message. There is one buffer each for sends, datagrams and other receives.
pub const SEGMENT: usize = 8448;
const QUEUE: u32 = 64;
const REQUEST: u8 = 1;
const ACCEPT: u8 = 2;

ucs::record! {
    pub struct Address {
        token: u64,
        gid: [u8; 16],
        lid: u16,
        traits: [u8; 5],
        wireup: u32,
        beacon: u32,
        namespace: [u8; 24],
        pid: u32,
    }

    pub struct Datagram {
        kind: u8,
        to: u64,
        from: Address,
        source: u64,
        target: u64,
        queue_pair: u32,
        first_packet: u32,
        window: u16,
        reads: u8,
        flush: [u8; 12],
        messages: u64,
    }
}

/// Runs `feed`, unless the adapter has had a quarter of the time. Each of its calls is a round
/// trip to another process, so its inputs would leave little for the others.
pub fn within_share(feed: impl FnOnce()) {
    thread_local! {
        static START: Instant = Instant::now();
        static SPENT: Cell<Duration> = const { Cell::new(Duration::ZERO) };
    }
    const FOR_SEEDS: Duration = Duration::from_secs(10);
    let (elapsed, now) = (START.with(Instant::elapsed), Instant::now());
    if SPENT.get() < FOR_SEEDS + elapsed / 4 {
        feed();
        SPENT.set(SPENT.get() + now.elapsed());
    }
}

/// The rc address that is somewhere in `packed`.
pub fn address_in(packed: &[u8]) -> Address {
    ADDRESS.unpack(&packed[crate::find(packed, b"UAr")]).unwrap()
}

pub struct Port {
    verbs: &'static Verbs,
    region: ibv_mr,
    /// Completions of datagrams that arrived, and of all else.
    arrivals: *mut ibv_cq,
    others: *mut ibv_cq,
    socket: *mut ibv_qp,
    path: ibv_ah_attr,
    handle: *mut ibv_ah,
    connection: *mut ibv_qp,
}

impl Port {
    /// Opens the port that `peer` is on.
    pub fn open(peer: &Address) -> Self {
        let verbs = Verbs::get().unwrap();
        let mut path = ibv_ah_attr { dlid: peer.lid, port_num: 1, ..Default::default() };
        let buffers = vec![0u8; 3 * SEGMENT].leak();
        // SAFETY: the model has one adapter, and these calls do not fail on it.
        let mut port = unsafe {
            let context = (verbs.ibv_open_device)(*(verbs.ibv_get_device_list)(null_mut()));
            let (pd, access) = ((verbs.ibv_alloc_pd)(context), IBV_ACCESS_LOCAL_WRITE as _);
            let queue = || (verbs.ibv_create_cq)(context, 1024, null_mut(), null_mut(), 0);
            Self {
                verbs,
                region: (verbs.ibv_reg_mr)(pd, buffers.as_mut_ptr().cast(), buffers.len(), access)
                    .read(),
                arrivals: queue(),
                others: queue(),
                socket: null_mut(),
                handle: (verbs.ibv_create_ah)(pd, &mut path),
                path,
                connection: null_mut(),
            }
        };
        port.socket = port.create(IBV_QPT_UD, port.arrivals, IBV_QP_QKEY);
        port.modify(port.socket, IBV_QPS_RTR, Default::default(), 0);
        port.modify(port.socket, IBV_QPS_RTS, Default::default(), IBV_QP_SQ_PSN);
        port.post_receives(port.socket, 1, 1);
        port
    }

    fn create(&self, qp_type: u32, recv_cq: *mut ibv_cq, mask: u32) -> *mut ibv_qp {
        let cap = ibv_qp_cap {
            max_send_wr: QUEUE,
            max_recv_wr: QUEUE,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut wanted =
            ibv_qp_init_attr { send_cq: self.others, recv_cq, cap, qp_type, ..Default::default() };
        // SAFETY: the domain and the queues are never freed.
        let pair = unsafe { (self.verbs.ibv_create_qp)(self.region.pd, &mut wanted) };
        assert!(!pair.is_null());
        let attributes = ibv_qp_attr { port_num: 1, qkey: QUEUE_KEY, ..Default::default() };
        self.modify(pair, IBV_QPS_INIT, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | mask);
        pair
    }

    fn modify(&self, pair: *mut ibv_qp, qp_state: u32, attributes: ibv_qp_attr, mask: u32) {
        let (mut attributes, mask) = (ibv_qp_attr { qp_state, ..attributes }, mask | IBV_QP_STATE);
        // SAFETY: it is one of our pairs.
        assert_eq!(unsafe { (self.verbs.ibv_modify_qp)(pair, &mut attributes, mask as _) }, 0);
    }

    fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is never closed.
        unsafe { &(*self.region.context).ops }
    }

    fn range(&self, buffer: usize, len: usize) -> ibv_sge {
        let addr = (self.region.addr.addr() + buffer * SEGMENT) as u64;
        ibv_sge { addr, length: len as u32, lkey: self.region.lkey }
    }

    fn post_receives(&self, pair: *mut ibv_qp, buffer: usize, count: u32) {
        let mut range = self.range(buffer, SEGMENT);
        let mut request = ibv_recv_wr { sg_list: &mut range, num_sge: 1, ..Default::default() };
        for _ in 0..count {
            // SAFETY: it is one of our pairs, and the buffer is never freed.
            unsafe { self.ops().post_recv.unwrap()(pair, &mut request, &mut null_mut()) };
        }
    }

    fn poll(&self, queue: *mut ibv_cq) -> Option<ibv_wc> {
        let mut completion = ibv_wc::default();
        // SAFETY: it is one of our queues, and there is room for one completion.
        (unsafe { self.ops().poll_cq.unwrap()(queue, 1, &mut completion) } == 1)
            .then_some(completion)
    }

    /// The model has done all that it can of a send when the call returns.
    fn post(&self, pair: *mut ibv_qp, request: ibv_send_wr, bytes: &[u8]) {
        let mut range = self.range(0, bytes.len().min(SEGMENT));
        let (num_sge, send_flags) = (i32::from(!bytes.is_empty()), IBV_SEND_SIGNALED);
        let mut request = ibv_send_wr { sg_list: &mut range, num_sge, send_flags, ..request };
        // SAFETY: it is one of our pairs, and the bytes fit the first buffer.
        unsafe {
            self.region.addr.cast::<u8>().copy_from(bytes.as_ptr(), range.length as usize);
            self.ops().post_send.unwrap()(pair, &mut request, &mut null_mut());
        }
        while self.poll(self.others).is_some() {}
    }

    pub fn send_datagram(&self, remote_qpn: u32, bytes: &[u8]) {
        let mut request = ibv_send_wr { opcode: IBV_WR_SEND, ..Default::default() };
        request.wr.ud = ibv_send_ud { ah: self.handle, remote_qpn, remote_qkey: QUEUE_KEY };
        self.post(self.socket, request, &bytes[..bytes.len().min(256)]);
    }

    /// The first datagram that has come since the last call. Later ones were lost.
    pub fn receive_datagram(&self) -> Option<Datagram> {
        let len = self.poll(self.arrivals)?.byte_len as usize;
        // SAFETY: the adapter has finished with the second buffer until it is posted again.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.region.addr.add(SEGMENT).cast(), len) };
        let datagram = DATAGRAM.unpack(bytes.get(ROUTING_HEADER..).unwrap_or_default()).ok();
        self.post_receives(self.socket, 1, 1);
        datagram
    }

    /// Replaces our connection with a new one, and returns the request that offers it to `peer`.
    pub fn request(&mut self, peer: &Address) -> Datagram {
        if !self.connection.is_null() {
            // SAFETY: it is ours, and is replaced at once.
            unsafe { (self.verbs.ibv_destroy_qp)(self.connection) };
        }
        self.connection = self.create(IBV_QPT_RC, self.others, IBV_QP_ACCESS_FLAGS);
        self.receive_datagram();
        // SAFETY: both are live.
        let (wireup, queue_pair) = unsafe { ((*self.socket).qp_num, (*self.connection).qp_num) };
        let from = Address { token: 7, wireup, beacon: wireup, ..*peer };
        let blank = Datagram::from_exact(&[0; Datagram::SIZE]).unwrap();
        Datagram { kind: REQUEST, to: peer.token, from, source: 1, queue_pair, window: 8, ..blank }
    }

    /// Joins our connection to the one that has been offered in answer, if any has.
    pub fn join(&self) -> Option<Datagram> {
        let offer = self.receive_datagram().filter(|datagram| datagram.kind == ACCEPT)?;
        let attributes = ibv_qp_attr {
            ah_attr: self.path,
            path_mtu: offer.from.traits[3].into(),
            dest_qp_num: offer.queue_pair,
            rq_psn: offer.first_packet,
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            rnr_retry: 7,
            ..Default::default()
        };
        let receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let receiving = receiving | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let sending = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT;
        let sending = sending | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(self.connection, IBV_QPS_RTR, attributes, receiving);
        self.modify(self.connection, IBV_QPS_RTS, attributes, sending);
        self.post_receives(self.connection, 2, 8);
        Some(offer)
    }

    pub fn send(&self, immediate: u32, bytes: &[u8]) {
        let (opcode, imm_data) = (IBV_WR_SEND_WITH_IMM, immediate.to_be());
        self.post(self.connection, ibv_send_wr { opcode, imm_data, ..Default::default() }, bytes);
    }
}
