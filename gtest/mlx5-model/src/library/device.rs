//! Listing, opening and querying the device.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use super::abi::{self, DeviceAttr, DeviceAttrEx, Gid, GidEntry, PortAttr};
use super::control::Scope;
use super::{Link, Outcome, memory, minus_one, require, set_errno, status, work};
use crate::port::{self, GID_TABLE_LENGTH, GUID, LID, LOG_MAX_MESSAGE};
use crate::protocol::{Id, Kind, Purpose, Request};

pub(super) const MAX_REQUESTS: u32 = 1 << 15;
pub(super) const MAX_COMPLETIONS: u32 = (1 << 22) - 1;
pub(super) const MAX_SEGMENTS: u32 = 30;
pub(super) const MAX_READS: u8 = 16;

#[repr(C)]
pub struct Context {
    pub public: abi::ContextHead,
    pub(super) link: Arc<Link>,
    pub(super) events: (Id, OwnedFd),
}

/// The header's inline functions look for the extension just before the context.
#[repr(C)]
struct Opened {
    extension: abi::Extension,
    context: Context,
}

fn c_string<const N: usize>(text: &str) -> [u8; N] {
    assert!(text.len() < N, "{text} is too long");
    std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

/// Null-terminated. Without an adapter it is empty.
fn device_list() -> &'static [Option<&'static abi::DeviceHead>; 2] {
    static DEVICE: OnceLock<abi::DeviceHead> = OnceLock::new();
    static LIST: OnceLock<[Option<&abi::DeviceHead>; 2]> = OnceLock::new();
    let Some(scope) = Scope::current().ok().filter(|scope| !scope.settings.adapter.is_empty())
    else {
        return &[None, None];
    };
    let device = DEVICE.get_or_init(|| abi::DeviceHead {
        ops: [0; 2],
        node_type: 1,
        transport_type: 0,
        name: c_string("mlx5_0"),
        dev_name: c_string(super::device_node::NAME),
        dev_path: c_string(&scope.settings.adapter),
        ibdev_path: c_string(&format!("{}/{}", scope.settings.adapter, crate::SYSFS_DEVICE)),
    });
    LIST.get_or_init(|| [Some(device), None])
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_list(
    count: Option<&mut c_int>,
) -> &'static Option<&'static abi::DeviceHead> {
    let first = &device_list()[0];
    if let Some(count) = count {
        *count = first.is_some().into();
    }
    first
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_free_device_list(_: *const c_void) {}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_name(device: &abi::DeviceHead) -> *const c_char {
    device.name.as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_guid(_: &abi::DeviceHead) -> u64 {
    u64::from_ne_bytes(GUID)
}

/// The kernel does not know this device, so there is nothing to ask it over netlink.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_device_index(_: &abi::DeviceHead) -> c_int {
    -1
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_fork_init() -> c_int {
    0
}

/// `IBV_FORK_UNNEEDED`.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_is_fork_initialized() -> c_int {
    2
}

pub(super) fn open(device: &'static abi::DeviceHead, devx: bool) -> *mut Context {
    let opened = super::object(|| {
        let link = Link::open(devx)?;
        let events = link.create_channel(Purpose::Asynchronous)?;
        let mut ops = [0; 32];
        ops[11] = work::poll_cq as *const () as usize;
        ops[12] = work::req_notify_cq as *const () as usize;
        ops[20] = work::post_srq_recv as *const () as usize;
        ops[25] = work::post_send as *const () as usize;
        ops[26] = work::post_recv as *const () as usize;
        let sz = size_of::<abi::Extension>() + size_of::<abi::ContextHead>();
        let mut extension = abi::Extension { ops: [0; 39], sz };
        extension.ops[1] = memory::advise_mr as *const () as usize;
        extension.ops[27] = query_device_ex as *const () as usize;
        let public = abi::ContextHead {
            device,
            ops,
            cmd_fd: link.socket.as_raw_fd(),
            async_fd: events.1.as_raw_fd(),
            num_comp_vectors: 1,
            mutex: libc::PTHREAD_MUTEX_INITIALIZER,
            abi_compat: usize::MAX,
        };
        link.scope.count(Kind::Context, 1);
        Ok(Box::new(Opened { extension, context: Context { public, link, events } }))
    });
    opened.map_or(std::ptr::null_mut(), |opened| {
        Box::into_raw(opened).wrapping_byte_add(std::mem::offset_of!(Opened, context)).cast()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_open_device(device: &'static abi::DeviceHead) -> *mut Context {
    open(device, false)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_close_device(context: *mut Context) -> c_int {
    let opened = context.wrapping_byte_sub(std::mem::offset_of!(Opened, context)).cast::<Opened>();
    // SAFETY: `open` made the pointer from this box, and the caller gives it up.
    let link = unsafe { Box::from_raw(opened) }.context.link;
    link.scope.count(Kind::Context, -1);
    // Closing cannot fail: without an adapter, or in a forked child, there is nothing to release.
    link.ask(&Request::Close).ok();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_device(context: &Context, attr: &mut DeviceAttr) -> c_int {
    status(|| {
        context.link.scope.attempt("QUERY_DEVICE")?;
        *attr = DeviceAttr {
            fw_ver: [c_string("model"), [0; 32]],
            node_guid: u64::from_ne_bytes(GUID),
            sys_image_guid: u64::from_ne_bytes(GUID),
            max_mr_size: u64::MAX,
            page_size_cap: !0xfff,
            vendor_id: 0x02c9,
            vendor_part_id: 0x101b,
            max_qp: 1 << 18,
            max_qp_wr: MAX_REQUESTS,
            // IBV_DEVICE_SYS_IMAGE_GUID and IBV_DEVICE_RC_RNR_NAK_GEN
            device_cap_flags: 1 << 11 | 1 << 12,
            max_sge: MAX_SEGMENTS,
            max_sge_rd: MAX_SEGMENTS,
            max_cq: 1 << 22,
            max_cqe: MAX_COMPLETIONS,
            max_mr: 1 << 22,
            max_pd: 1 << 22,
            max_qp_rd_atom: MAX_READS.into(),
            max_res_rd_atom: 1 << 22,
            max_qp_init_rd_atom: MAX_READS.into(),
            // IBV_ATOMIC_HCA. Verbs has no way to report big-endian replies.
            atomic_cap: {
                let settings = &context.link.scope.settings;
                (settings.atomics && settings.host_endian).into()
            },
            max_ah: 1 << 22,
            max_srq: 1 << 22,
            max_srq_wr: MAX_REQUESTS - 1,
            max_srq_sge: MAX_SEGMENTS,
            max_pkeys: 1,
            phys_port_cnt: 1,
            ..DeviceAttr::default()
        };
        Ok(())
    })
}

unsafe extern "C" fn query_device_ex(
    context: &Context,
    _: *const c_void,
    attr: *mut DeviceAttrEx,
    size: usize,
) -> c_int {
    if size < size_of::<DeviceAttrEx>() {
        return libc::EINVAL;
    }
    // SAFETY: the caller vouches for `size` bytes, and zeros are a valid structure.
    let attr = unsafe {
        attr.cast::<u8>().write_bytes(0, size);
        &mut *attr
    };
    if context.link.scope.settings.odp {
        // Explicit and implicit; for RC all but atomics, and for UD sending.
        (attr.odp_general_caps, attr.odp_rc_uc_ud_caps) = (3, [0x2f, 0, 1]);
    }
    ibv_query_device(context, &mut attr.orig_attr)
}

/// Says whether the port's link is RoCE.
fn query(context: &Context, call: &str, port: u32) -> Outcome<bool> {
    context.link.scope.attempt(call)?;
    require(port == 1, libc::EINVAL).map(|()| context.link.scope.settings.roce)
}

/// Active, with an MTU of 4096, at four lanes of 25 Gb/s.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_port(context: &Context, port: u8, attr: &mut PortAttr) -> c_int {
    status(|| {
        let roce = query(context, "QUERY_PORT", port.into())?;
        *attr = PortAttr {
            state: 4,
            max_mtu: 5,
            active_mtu: 5,
            gid_tbl_len: GID_TABLE_LENGTH as u32,
            max_msg_sz: 1 << LOG_MAX_MESSAGE,
            pkey_tbl_len: 1,
            lid: if roce { 0 } else { LID },
            sm_lid: (!roce).into(),
            max_vl_num: 4,
            active_width: 2,
            active_speed: 32,
            phys_state: 5,
            link_layer: if roce { 2 } else { 1 },
            // IBV_QPF_GRH_REQUIRED
            flags: roce.into(),
            ..PortAttr::default()
        };
        Ok(())
    })
}

/// In units of 100 Mb/s.
#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_port_speed(context: &Context, port: u32, speed: &mut u64) -> c_int {
    status(|| query(context, "QUERY_PORT", port).map(|_| *speed = 1000))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_pkey(
    context: &Context,
    port: u8,
    index: c_int,
    pkey: &mut u16,
) -> c_int {
    minus_one(|| {
        query(context, "QUERY_PKEY", port.into())?;
        require(index == 0, libc::EINVAL).map(|()| *pkey = 0xffff)
    })
}

fn gid_entry(roce: bool, index: usize) -> Option<GidEntry> {
    let &(gid, kind) = port::gids(roce).get(index)?;
    // Interface 1 is loopback.
    let (gid_index, ndev_ifindex) = (index as u32, roce.into());
    Some(GidEntry { gid: Gid(gid), gid_index, port_num: 1, gid_type: kind as u32, ndev_ifindex })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_query_gid(context: &Context, port: u8, index: u32, gid: &mut Gid) -> c_int {
    minus_one(|| {
        let roce = query(context, "QUERY_GID", port.into())?;
        require((index as usize) < GID_TABLE_LENGTH, libc::EINVAL)?;
        *gid = gid_entry(roce, index as usize).map_or(Gid::default(), |entry| entry.gid);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn _ibv_query_gid_ex(
    context: &Context,
    port: u32,
    index: u32,
    entry: &mut GidEntry,
    flags: u32,
    size: usize,
) -> c_int {
    status(|| {
        let roce = query(context, "QUERY_GID", port)?;
        let valid = flags == 0 && size == size_of::<GidEntry>();
        require(valid && (index as usize) < GID_TABLE_LENGTH, libc::EINVAL)?;
        *entry = gid_entry(roce, index as usize).ok_or(libc::ENODATA)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn _ibv_query_gid_table(
    context: &Context,
    entries: *mut GidEntry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    let filled = query(context, "QUERY_GID", 1).and_then(|roce| {
        let count = port::gids(roce).len();
        require(flags == 0 && size == size_of::<GidEntry>() && count <= room, libc::EINVAL)?;
        for (index, entry) in (0..count).filter_map(|index| gid_entry(roce, index)).enumerate() {
            // SAFETY: the caller vouches for `room` entries.
            unsafe { entries.add(index).write(entry) };
        }
        Ok(count as isize)
    });
    filled.inspect_err(|&errno| set_errno(errno)).unwrap_or_else(|errno| -errno as isize)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_resolve_eth_l2_from_gid(
    _: &Context,
    _: &abi::AhAttr,
    mac: &mut [u8; 6],
    vlan: Option<&mut u16>,
) -> c_int {
    *mac = port::MAC;
    if let Some(vlan) = vlan {
        *vlan = u16::MAX;
    }
    0
}
