//! Making, changing and releasing the queues of verbs, and address handles.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use super::abi::{self, AhAttr, QpAttr, QpCap, QpInitAttr};
use super::device::{Context, MAX_COMPLETIONS, MAX_READS, MAX_REQUESTS, MAX_SEGMENTS};
use super::events::CompChannel;
use super::memory::{Pd, address_of};
use super::{DeviceMemory, Object, lock, object, require, status};
use crate::port::MAC;
use crate::protocol::{self, Id, Kind, Path, QpAttributes, QpShape, QpState, Request, slot};

pub type Cq = Object<abi::CqHead, CompletionRing>;
/// Its own part is the longest scatter list.
pub type Srq = Object<abi::SrqHead, u32>;
pub type Qp = Object<abi::QpHead, Queues>;
pub type Ah = Object<abi::AhHead, Destination>;

pub(super) const RC: u32 = 2;
pub(super) const UD: u32 = 4;
const MAX_INLINE: u32 = 828;
const STATES: [(u32, QpState); 5] = [
    (0, QpState::Reset),
    (1, QpState::Init),
    (2, QpState::Rtr),
    (3, QpState::Rts),
    (6, QpState::Error),
];

pub struct CompletionRing {
    /// The slots, then the consumer index.
    pub(super) memory: DeviceMemory,
    pub(super) log_size: u8,
    pub(super) reader: Arc<Mutex<Reader>>,
}

#[derive(Default)]
pub(super) struct Reader {
    pub consumed: u32,
    /// For each live queue pair, the `sequence` of its last send that was polled. Only polling
    /// makes room in a send queue, and a destroyed pair's completions vanish, as with libmlx5.
    pub retired: HashMap<Id, u32>,
}

pub struct Queues {
    pub(super) cap: QpCap,
    pub(super) signals_all: bool,
    /// How many sends have been posted.
    pub(super) posted: Mutex<u32>,
    /// Of the send and the receive completion queue.
    pub(super) readers: [Arc<Mutex<Reader>>; 2],
    /// What only `ibv_query_qp` cares about.
    given: Mutex<QpAttr>,
}

#[repr(C)]
pub struct Destination {
    /// `struct mlx5_wqe_av`.
    pub(super) vector: [u8; 48],
    pub(super) path: Path,
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_cq(
    context: &Context,
    entries: u32,
    cq_context: *mut c_void,
    channel: Option<&CompChannel>,
    vector: c_int,
) -> Option<Box<Cq>> {
    object(|| {
        require((1..=MAX_COMPLETIONS).contains(&entries) && vector == 0, libc::EINVAL)?;
        let size = (entries as usize + 1).next_power_of_two();
        let memory = DeviceMemory::new(64 * size + 64)?;
        for index in 0..size {
            // SAFETY: inside the mapping, which the adapter does not know of yet.
            unsafe { memory.at::<u8>(64 * index + slot::OWNER).write(1) };
        }
        let public = abi::CqHead {
            context: address_of(context),
            channel: channel.map_or(std::ptr::null(), address_of),
            cq_context,
            handle: 0,
            cqe: size as u32 - 1,
            unused: Default::default(),
            events_completed: [0; 2],
        };
        let ring = CompletionRing { memory, log_size: size.ilog2() as u8, reader: Arc::default() };
        Object::with_events(
            &context.link,
            (Kind::Cq, "CREATE_CQ"),
            (public, ring),
            |ring, cookie| Request::CreateCq {
                ring: ring.memory.address,
                log_size: ring.log_size,
                record: ring.memory.address + 64 * size as u64,
                channel: channel.map(|channel| channel.id),
                cookie,
            },
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_cq(cq: Box<Cq>) -> c_int {
    cq.release()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_srq(pd: &Pd, attr: &abi::SrqInitAttr) -> Option<Box<Srq>> {
    object(|| {
        require(
            (1..MAX_REQUESTS).contains(&attr.max_wr) && attr.max_sge <= MAX_SEGMENTS,
            libc::EINVAL,
        )?;
        let id =
            pd.link.call("CREATE_SRQ", Request::CreateSrq { pd: pd.id, capacity: attr.max_wr })?.id;
        let public = abi::SrqHead {
            context: pd.context,
            srq_context: attr.srq_context,
            pd: address_of(pd),
            handle: id,
            unused: Default::default(),
            events_completed: 0,
        };
        Ok(Object::new(&pd.link, Kind::Srq, id, public, attr.max_sge.max(1)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_srq(srq: Box<Srq>) -> c_int {
    srq.release()
}

/// The queues are as long as asked and no longer, so that overfilling them shows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_create_qp(pd: &Pd, attr: &QpInitAttr) -> Option<Box<Qp>> {
    object(|| {
        // SAFETY: the caller passes live queues, or null.
        let queues = unsafe { (attr.send_cq.as_ref(), attr.recv_cq.as_ref(), attr.srq.as_ref()) };
        let (Some(send_cq), Some(recv_cq), srq) = queues else { return Err(libc::EINVAL) };
        let cap = attr.cap;
        require([RC, UD].contains(&attr.qp_type), libc::EOPNOTSUPP)?;
        require(
            cap.max_send_wr.max(cap.max_recv_wr) <= MAX_REQUESTS
                && cap.max_send_sge.max(cap.max_recv_sge) <= MAX_SEGMENTS
                && cap.max_inline_data <= MAX_INLINE,
            libc::EINVAL,
        )?;
        let shape = QpShape {
            datagram: attr.qp_type == UD,
            pd: pd.id,
            send_cq: send_cq.id,
            receive_cq: recv_cq.id,
            shared_queue: srq.map(|srq| srq.id),
            receive_capacity: cap.max_recv_wr,
        };
        let public = abi::QpHead {
            context: pd.context,
            qp_context: attr.qp_context,
            pd: address_of(pd),
            send_cq: attr.send_cq.cast(),
            recv_cq: attr.recv_cq.cast(),
            srq: attr.srq.cast(),
            handle: 0,
            qp_num: 0,
            state: 0.into(),
            qp_type: attr.qp_type,
            unused: Default::default(),
            events_completed: 0,
        };
        let queues = Queues {
            cap,
            signals_all: attr.sq_sig_all != 0,
            posted: Mutex::new(0),
            readers: [send_cq, recv_cq].map(|cq| cq.private.reader.clone()),
            given: Mutex::default(),
        };
        let request = |_: &Queues, cookie| Request::CreateQp { shape, cookie };
        let mut qp =
            Object::with_events(&pd.link, (Kind::Qp, "CREATE_QP"), (public, queues), request)?;
        (qp.public.handle, qp.public.qp_num) = (qp.id, qp.id);
        for reader in &qp.private.readers {
            lock(reader).retired.insert(qp.id, 0);
        }
        Ok(qp)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_qp(qp: Box<Qp>) -> c_int {
    let (id, readers) = (qp.id, qp.private.readers.clone());
    let errno = qp.release();
    for reader in readers.iter().filter(|_| errno == 0) {
        lock(reader).retired.remove(&id);
    }
    errno
}

/// The kernel would look the MAC address up.
fn path(attr: &AhAttr) -> Path {
    Path {
        port: attr.port_num,
        lid: attr.dlid,
        global: attr.is_global != 0,
        source_index: attr.grh.sgid_index,
        gid: attr.grh.dgid.0,
        mac: MAC,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_modify_qp(qp: &Qp, attr: &QpAttr, mask: u32) -> c_int {
    let has = |bit: u32| mask >> bit & 1 == 1;
    status(|| {
        let state = STATES.iter().find(|(number, _)| *number == attr.qp_state || !has(0));
        let too_many = has(13) && attr.max_rd_atomic > MAX_READS
            || has(17) && attr.max_dest_rd_atomic > MAX_READS;
        require(!too_many, libc::EINVAL)?;
        let attributes = QpAttributes {
            state: state.ok_or(libc::EINVAL)?.1,
            access: attr.qp_access_flags,
            port: attr.port_num,
            pkey_index: attr.pkey_index,
            qkey: attr.qkey,
            path: path(&attr.ah_attr),
            mtu: attr.path_mtu as u8,
            peer: attr.dest_qp_num,
            receive_psn: attr.rq_psn & 0xff_ffff,
            send_psn: attr.sq_psn & 0xff_ffff,
            rnr_retry: attr.rnr_retry,
        };
        qp.link.call("MODIFY_QP", Request::ModifyQp { qp: qp.id, mask, attributes })?;
        let mut given = lock(&qp.private.given);
        macro_rules! keep {
            ($($bit:literal $field:ident),*) => { $(if has($bit) { given.$field = attr.$field; })* };
        }
        keep!(7 ah_attr, 9 timeout, 10 retry_cnt, 13 max_rd_atomic, 15 min_rnr_timer, 17 max_dest_rd_atomic);
        if has(0) {
            // Only the caller reads this, as a plain field.
            qp.state.store(attr.qp_state, Relaxed);
        }
        if has(0) && attributes.state == QpState::Reset {
            let posted = lock(&qp.private.posted);
            lock(&qp.private.readers[0]).retired.insert(qp.id, *posted);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_qp(
    qp: &Qp,
    attr: &mut QpAttr,
    _mask: u32,
    init: &mut QpInitAttr,
) -> c_int {
    status(|| {
        let reply = qp.link.ask(&Request::QueryQp { qp: qp.id })?;
        let now = protocol::decode::<QpAttributes>(&reply.data).map_err(|_| libc::EPROTO)?;
        let state = STATES.iter().find(|(_, state)| *state == now.state).ok_or(libc::EPROTO)?.0;
        *attr = QpAttr {
            qp_state: state,
            cur_qp_state: state,
            path_mtu: now.mtu.into(),
            qkey: now.qkey,
            rq_psn: now.receive_psn,
            sq_psn: now.send_psn,
            dest_qp_num: now.peer,
            qp_access_flags: now.access,
            cap: qp.private.cap,
            port_num: now.port,
            rnr_retry: now.rnr_retry,
            ..*lock(&qp.private.given)
        };
        *init = QpInitAttr {
            qp_context: qp.qp_context,
            send_cq: qp.send_cq.cast(),
            recv_cq: qp.recv_cq.cast(),
            srq: qp.srq.cast(),
            cap: qp.private.cap,
            qp_type: qp.qp_type,
            sq_sig_all: qp.private.signals_all.into(),
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_ah(pd: &Pd, attr: &AhAttr) -> Option<Box<Ah>> {
    object(|| {
        let path = path(attr);
        let id = pd.link.call("CREATE_AH", Request::CreateAh { pd: pd.id, path })?.id;
        let mut vector = [0; 48];
        vector[14..16].copy_from_slice(&attr.dlid.to_be_bytes());
        if path.global {
            vector[20..26].copy_from_slice(&path.mac);
            (vector[26], vector[27]) = (attr.grh.traffic_class, attr.grh.hop_limit);
            let route =
                1 << 30 | u32::from(path.source_index) << 20 | attr.grh.flow_label & 0xf_ffff;
            vector[28..32].copy_from_slice(&route.to_be_bytes());
            vector[32..].copy_from_slice(&path.gid);
        }
        let public = abi::AhHead { context: pd.context, pd: address_of(pd), handle: id };
        Ok(Object::new(&pd.link, Kind::Ah, id, public, Destination { vector, path }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_ah(ah: Box<Ah>) -> c_int {
    ah.release()
}
