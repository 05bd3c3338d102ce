//! The functions of libmlx5.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};

use super::device::{self, Context};
use super::memory::{self, Pd};
use super::pin::Pin;
use super::queues::{Ah, Qp, ibv_create_qp};
use super::{DeviceMemory, Link, Object, Outcome, abi, array, object, require, set_errno, status};
use crate::protocol::{Id, Kind, Purpose, Request, Route, command_name};

pub type DevxObject = Object<()>;
/// Its public part is `umem_id`.
pub type Umem = Object<u32, Pin>;
pub type Uar = Object<UarHead, UarPage>;
/// Its public part is `fd`.
pub type EventChannel = Object<c_int, (OwnedFd, bool)>;
/// Its public part is `lkey` and `rkey`.
pub type Mkey = Object<[u32; 2]>;

#[repr(C)]
pub struct UarHead {
    pub reg_addr: u64,
    pub base_addr: u64,
    pub page_id: u32,
    pub mmap_off: i64,
    pub comp_mask: u64,
}

/// Plain memory, which the adapter reads only for the log.
pub struct UarPage(#[expect(dead_code)] DeviceMemory);

/// The start of `struct mlx5dv_context`.
#[repr(C)]
pub struct DvContext {
    pub version: u8,
    pub flags: u64,
    pub comp_mask: u64,
}

/// `struct mlx5dv_obj`: for each type, the object and where its description goes.
pub type DvObjects = [(*const c_void, *mut u64); 7];

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_is_supported(_: &abi::DeviceHead) -> bool {
    true
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_open_device(
    device: &'static abi::DeviceHead,
    flags: &u32,
) -> *mut Context {
    const DEVX: u32 = 1;
    device::open(device, flags & DEVX != 0)
}

/// Reports version 1 of the completion entry, and none of the optional groups.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_query_device(_: &Context, attr: &mut DvContext) -> c_int {
    *attr = DvContext { version: 0, flags: 1, comp_mask: 0 };
    0
}

/// The queues of verbs are not in the hardware's format here, so they cannot be described.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_init_obj(objects: &DvObjects, types: u64) -> c_int {
    const AH: usize = 5;
    const PD: usize = 6;
    status(|| {
        require(types & !(1 << AH | 1 << PD) == 0, libc::EOPNOTSUPP)?;
        // SAFETY: the caller has set both pointers of each type that it names.
        unsafe {
            if types >> AH & 1 == 1 {
                let (ah, description) = objects[AH];
                *description = (*ah.cast::<Ah>()).private.vector.as_ptr() as u64;
            }
            if types >> PD & 1 == 1 {
                let (pd, description) = objects[PD];
                *description.cast::<u32>() = (*pd.cast::<Pd>()).id;
            }
        }
        Ok(())
    })
}

/// The output is written on success and on a firmware refusal, and otherwise left alone.
unsafe fn command(
    link: &Link,
    route: Route,
    (input, input_length): (*const u8, usize),
    (output, output_length): (*mut u8, usize),
) -> Outcome<Id> {
    // The kernel's interface has 16 bits for a length.
    require(input_length.max(output_length) <= 0xffff && output_length >= 8, libc::EINVAL)?;
    // SAFETY: the caller vouches for the input.
    let input = unsafe { array(input, input_length) }.to_vec();
    let (errno, id, data) = match link.scope.injected(command_name(&input), false) {
        Some(0) => (libc::EREMOTEIO, 0, vec![0x0f, 0, 0, 0, 0, 0xfa, 0x11, 0xed]),
        Some(errno) => return Err(errno),
        None => {
            let request = Request::Command { route, input, output_length: output_length as u32 };
            link.exchange(&request, None).map(|reply| (reply.errno, reply.id, reply.data))?
        }
    };
    // SAFETY: the caller vouches for the output.
    unsafe { output.copy_from_nonoverlapping(data.as_ptr(), data.len().min(output_length)) };
    require(errno == 0, errno).map(|()| id)
}

macro_rules! commands {
    ($($name:ident($handle:ident: $type:ty) => $route:expr;)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            $handle: &$type,
            input: *const u8,
            input_length: usize,
            output: *mut u8,
            output_length: usize,
        ) -> c_int {
            let (input, output) = ((input, input_length), (output, output_length));
            // SAFETY: the caller vouches for both mailboxes.
            status(|| unsafe { command(&$handle.link, $route, input, output) })
        }
    )*};
}

commands! {
    mlx5dv_devx_general_cmd(context: Context) => Route::General;
    mlx5dv_devx_obj_modify(object: DevxObject) => Route::Modify(object.id);
    mlx5dv_devx_obj_query(object: DevxObject) => Route::Query(object.id);
    mlx5dv_devx_qp_modify(qp: Qp) => Route::Modify(qp.id);
    mlx5dv_devx_qp_query(qp: Qp) => Route::Query(qp.id);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_devx_obj_create(
    context: &Context,
    input: *const u8,
    input_length: usize,
    output: *mut u8,
    output_length: usize,
) -> Option<Box<DevxObject>> {
    object(|| {
        // SAFETY: the caller vouches for both mailboxes, which may be one.
        let (name, id) = unsafe {
            let name = command_name(array(input, input_length));
            (
                name,
                command(
                    &context.link,
                    Route::Create,
                    (input, input_length),
                    (output, output_length),
                )?,
            )
        };
        let kind = match name {
            "CREATE_MKEY" => Kind::Mkey,
            "CREATE_CQ" => Kind::Cq,
            "CREATE_QP" => Kind::Qp,
            "CREATE_RMP" => Kind::Rmp,
            _ => Kind::Alias,
        };
        Ok(Object::new(&context.link, kind, id, (), ()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_obj_destroy(object: Box<DevxObject>) -> c_int {
    object.release()
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_umem_reg(
    context: &Context,
    address: u64,
    length: u64,
    rights: u32,
) -> Option<Box<Umem>> {
    object(|| {
        context.link.scope.attempt("REG_UMEM")?;
        let (pages, pin) = memory::pin(&context.link, address, length, rights)?;
        let id = context.link.ask(&Request::RegisterUmem { pages })?.id;
        Ok(Object::new(&context.link, Kind::Umem, id, id, pin))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_umem_dereg(umem: Box<Umem>) -> c_int {
    umem.release()
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_alloc_uar(context: &Context, flags: u32) -> Option<Box<Uar>> {
    const BLUEFLAME: u32 = 0;
    object(|| {
        require(flags != BLUEFLAME || context.link.scope.settings.blueflame, libc::EOPNOTSUPP)?;
        require([BLUEFLAME, 1, 1 << 31].contains(&flags), libc::EOPNOTSUPP)?;
        let page = DeviceMemory::new(4096)?;
        let id = context.link.call("ALLOC_UAR", Request::AllocUar { page: page.address })?.id;
        let (reg_addr, base_addr) = (page.address + 0x800, page.address);
        let public = UarHead { reg_addr, base_addr, page_id: id, mmap_off: 0, comp_mask: 0 };
        Ok(Object::new(&context.link, Kind::Uar, id, public, UarPage(page)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_free_uar(uar: Box<Uar>) {
    uar.release();
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_query_eqn(_: &Context, vector: u32, eqn: &mut u32) -> c_int {
    status(|| require(vector == 0, libc::EINVAL).map(|()| *eqn = crate::adapter::EVENT_QUEUE))
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_create_event_channel(
    context: &Context,
    flags: u32,
) -> Option<Box<EventChannel>> {
    const OMIT_DATA: u32 = 1;
    object(|| {
        context.link.scope.attempt("CREATE_CHANNEL")?;
        let with_data = flags & OMIT_DATA == 0;
        let purpose = if with_data { Purpose::Devx } else { Purpose::DevxWithoutData };
        let (id, signal) = context.link.create_channel(purpose)?;
        Ok(Object::new(&context.link, Kind::Channel, id, signal.as_raw_fd(), (signal, with_data)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_devx_destroy_event_channel(channel: Box<EventChannel>) {
    channel.release();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_devx_subscribe_devx_event(
    channel: &EventChannel,
    object: Option<&DevxObject>,
    bytes: u16,
    events: *const u16,
    cookie: u64,
) -> c_int {
    status(|| {
        // SAFETY: the caller vouches for the list.
        let events = unsafe { array(events, usize::from(bytes) / 2) }.to_vec();
        let object = object.ok_or(libc::EOPNOTSUPP)?.id;
        channel
            .link
            .call("SUBSCRIBE", Request::Subscribe { channel: channel.id, object, events, cookie })
    })
}

/// The cookie, then unless the channel omits it an event queue entry: its type and its object.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_devx_get_event(
    channel: &EventChannel,
    output: *mut u8,
    room: usize,
) -> isize {
    let (signal, with_data) = &channel.private;
    let length = if *with_data { 72 } else { 8 };
    let event = require(room >= length, libc::EINVAL)
        .and_then(|()| channel.link.next_event(channel.id, signal));
    let Ok(event) = event.inspect_err(|&errno| set_errno(errno)) else { return -1 };
    // DevX has no acknowledgements.
    channel.link.acknowledge(event.id, 1);
    let mut bytes = [0; 72];
    bytes[..8].copy_from_slice(&event.value.to_ne_bytes());
    bytes[9] = event.data[0];
    bytes[64..68].copy_from_slice(&event.id.to_be_bytes());
    // SAFETY: the caller vouches for `room` bytes.
    unsafe { output.copy_from_nonoverlapping(bytes.as_ptr(), length) };
    length as isize
}

/// The start of `struct mlx5dv_mkey_init_attr` is the protection domain.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_create_mkey(&pd: &&Pd) -> Option<Box<Mkey>> {
    object(|| {
        let reply = pd.link.call("CREATE_MKEY", Request::CreateUmrKey { pd: pd.id })?;
        Ok(Object::new(&pd.link, Kind::Mkey, reply.id, [reply.value as u32; 2], ()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mlx5dv_destroy_mkey(key: Box<Mkey>) -> c_int {
    key.release()
}

/// The start of `struct ibv_qp_init_attr_ex`.
#[repr(C)]
pub struct QpInitAttrEx {
    head: [u32; 15],
    comp_mask: u32,
    pd: *const Pd,
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5dv_create_qp(
    _: &Context,
    attr: &QpInitAttrEx,
    _: *const c_void,
) -> Option<Box<Qp>> {
    // SAFETY: the extended structure begins as the plain one, and the caller vouches for it.
    unsafe { ibv_create_qp(&*attr.pd, &*std::ptr::from_ref(attr).cast()) }
}
