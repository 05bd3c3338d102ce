//! The structures of `<infiniband/verbs.h>`, as far as callers look into them. Stock UCX, which is
//! compiled against the real headers, is their test.

use std::ffi::{c_int, c_void};

use super::queues::{Cq, Srq};

/// A `pthread_mutex_t` and a `pthread_cond_t`, which only the real library uses.
pub type Unused =
    [u64; (size_of::<libc::pthread_mutex_t>() + size_of::<libc::pthread_cond_t>()) / 8];

#[repr(C)]
pub struct DeviceHead {
    pub ops: [usize; 2],
    pub node_type: c_int,
    pub transport_type: c_int,
    pub name: [u8; 64],
    pub dev_name: [u8; 64],
    pub dev_path: [u8; 256],
    pub ibdev_path: [u8; 256],
}

#[repr(C)]
pub struct ContextHead {
    pub device: &'static DeviceHead,
    pub ops: [usize; 32],
    pub cmd_fd: c_int,
    pub async_fd: c_int,
    pub num_comp_vectors: c_int,
    pub mutex: libc::pthread_mutex_t,
    pub abi_compat: usize,
}

/// What precedes the context in `struct verbs_context`.
#[repr(C)]
pub struct Extension {
    pub ops: [usize; 39],
    pub sz: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct DeviceAttr {
    pub fw_ver: [[u8; 32]; 2],
    pub node_guid: u64,
    pub sys_image_guid: u64,
    pub max_mr_size: u64,
    pub page_size_cap: u64,
    pub vendor_id: u32,
    pub vendor_part_id: u32,
    pub hw_ver: u32,
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub device_cap_flags: u32,
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_pd: u32,
    pub max_qp_rd_atom: u32,
    pub max_ee_rd_atom: u32,
    pub max_res_rd_atom: u32,
    pub max_qp_init_rd_atom: u32,
    pub max_ee_init_rd_atom: u32,
    pub atomic_cap: u32,
    pub max_ee_to_max_total_mcast_qp_attach: [u32; 8],
    pub max_ah: u32,
    pub max_fmr: u32,
    pub max_map_per_fmr: u32,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_srq_sge: u32,
    pub max_pkeys: u16,
    pub local_ca_ack_delay: u8,
    pub phys_port_cnt: u8,
}

/// The start of `struct ibv_device_attr_ex`.
#[repr(C)]
pub struct DeviceAttrEx {
    pub orig_attr: DeviceAttr,
    pub comp_mask: u32,
    pub odp_general_caps: u64,
    pub odp_rc_uc_ud_caps: [u32; 3],
}

/// As far as the exported `ibv_query_port` fills it.
#[repr(C)]
#[derive(Default)]
pub struct PortAttr {
    pub state: u32,
    pub max_mtu: u32,
    pub active_mtu: u32,
    pub gid_tbl_len: u32,
    pub port_cap_flags: u32,
    pub max_msg_sz: u32,
    pub bad_pkey_cntr: u32,
    pub qkey_viol_cntr: u32,
    pub pkey_tbl_len: u16,
    pub lid: u16,
    pub sm_lid: u16,
    pub lmc: u8,
    pub max_vl_num: u8,
    pub sm_sl: u8,
    pub subnet_timeout: u8,
    pub init_type_reply: u8,
    pub active_width: u8,
    pub active_speed: u8,
    pub phys_state: u8,
    pub link_layer: u8,
    pub flags: u8,
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct Gid(pub [u8; 16]);

#[repr(C)]
pub struct GidEntry {
    pub gid: Gid,
    pub gid_index: u32,
    pub port_num: u32,
    pub gid_type: u32,
    pub ndev_ifindex: u32,
}

#[repr(C)]
pub struct PdHead {
    pub context: *const c_void,
    pub handle: u32,
}

#[repr(C)]
pub struct MrHead {
    pub context: *const c_void,
    pub pd: *const c_void,
    pub addr: u64,
    pub length: u64,
    pub handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
pub struct Mw {
    pub context: *const c_void,
    pub pd: *const c_void,
    pub rkey: u32,
}

#[repr(C)]
pub struct CompChannelHead {
    pub context: *const c_void,
    pub fd: c_int,
    pub refcnt: c_int,
}

#[repr(C)]
pub struct CqHead {
    pub context: *const c_void,
    pub channel: *const c_void,
    pub cq_context: *mut c_void,
    pub handle: u32,
    pub cqe: u32,
    pub unused: Unused,
    pub events_completed: [u32; 2],
}

#[repr(C)]
pub struct SrqHead {
    pub context: *const c_void,
    pub srq_context: *mut c_void,
    pub pd: *const c_void,
    pub handle: u32,
    pub unused: Unused,
    pub events_completed: u32,
}

#[repr(C)]
pub struct QpHead {
    pub context: *const c_void,
    pub qp_context: *mut c_void,
    pub pd: *const c_void,
    pub send_cq: *const c_void,
    pub recv_cq: *const c_void,
    pub srq: *const c_void,
    pub handle: u32,
    pub qp_num: u32,
    pub state: std::sync::atomic::AtomicU32,
    pub qp_type: u32,
    pub unused: Unused,
    pub events_completed: u32,
}

#[repr(C)]
pub struct AhHead {
    pub context: *const c_void,
    pub pd: *const c_void,
    pub handle: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GlobalRoute {
    pub dgid: Gid,
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
pub struct SrqInitAttr {
    pub srq_context: *mut c_void,
    pub max_wr: u32,
    pub max_sge: u32,
    pub srq_limit: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: *mut c_void,
    pub send_cq: *const Cq,
    pub recv_cq: *const Cq,
    pub srq: *const Srq,
    pub cap: QpCap,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

/// Up to `rate_limit`, which older callers lack.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: QpCap,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: *const SendWr,
    pub sg_list: *const Sge,
    pub num_sge: u32,
    pub opcode: u32,
    pub send_flags: u32,
    /// Or `invalidate_rkey`.
    pub imm_data: u32,
    /// The union `wr`: address and key; address, two operands and key; or handle, then QP and Q_Key.
    pub wr: [u64; 4],
    pub remote_srqn: u32,
    pub bind_mw: BindMw,
}

#[repr(C)]
pub struct BindMw {
    pub mw: *const Mw,
    pub rkey: u32,
    pub mr: *const MrHead,
    pub addr: u64,
    pub length: u64,
    pub mw_access_flags: u32,
}

#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *const RecvWr,
    pub sg_list: *const Sge,
    pub num_sge: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp_num: u32,
    pub src_qp: u32,
    pub wc_flags: u32,
    pub pkey_index: u16,
    pub slid: u16,
    pub sl: u8,
    pub dlid_path_bits: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct AsyncEvent {
    pub element: u64,
    pub event_type: u32,
}
