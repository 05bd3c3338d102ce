//! Structures. A field of a masked one is followed by the name and the number of its bit.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;
use std::ptr::NonNull;

use libc::{sockaddr, sockaddr_storage, socklen_t};
use uct::IoVec;

use super::{Field, Masked, UCP_ENTITY_NAME_MAX, expect};
use crate::capi::args::{Bytes, Packed, Text};
use crate::capi::endpoint::Endpoint;
use crate::capi::listener::ConnectionRequest;
use crate::capi::memory::{Memh, Rkey};

/// A word that means something only to the client.
pub(crate) type Opaque = *mut c_void;
pub(crate) type Name = [u8; UCP_ENTITY_NAME_MAX];
/// A completion callback, of whichever signature its operation has.
pub(crate) type Completion = Option<unsafe extern "C" fn()>;
pub(crate) type RequestHook = Option<extern "C" fn(Opaque)>;
pub(crate) type AmCallback =
    extern "C" fn(Opaque, *const u8, usize, *mut u8, usize, &ucp_am_recv_param_t) -> i8;
pub(crate) type OldAmCallback =
    extern "C" fn(Opaque, *mut u8, usize, *const Endpoint, c_uint) -> i8;

fn expect_field<S, T>(probe: &mut String, names: (&str, &str), offset: usize, _: fn(&S) -> &T) {
    let (structure, field) = names;
    expect(probe, &format!("offsetof({structure}, {field})"), offset);
    expect(probe, &format!("sizeof((({structure} *)0)->{field})"), size_of::<T>());
}

macro_rules! structures {
    (
        plain { $($plain:ident { $($member:ident: $member_type:ty,)* })* }
        masked { $($name:ident($mask:ident: $mask_type:ty) {
            $($field:ident: $type:ty = $flag:ident $bit:literal,)*
        })* }
    ) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub(crate) struct $plain { $(pub(crate) $member: $member_type,)* }
        )*
        $(
            #[repr(C)]
            pub(crate) struct $name { pub(crate) $mask: $mask_type, $(pub(crate) $field: $type,)* }

            // Some fields are hints that we have no use for.
            #[allow(dead_code)]
            impl Masked<$name> {
                #[inline(always)]
                pub(crate) fn mask(self) -> $mask_type {
                    // SAFETY: every version of the structure begins with its mask.
                    if self.0.is_null() { 0 } else { unsafe { (*self.0).$mask } }
                }

                $(
                    #[inline(always)]
                    pub(crate) fn $field(self) -> Field<$type> {
                        // SAFETY: the structure has the field, since its mask names it.
                        let place = || unsafe { NonNull::new_unchecked(&raw mut (*self.0).$field) };
                        Field((self.mask() & 1 << $bit != 0).then(place))
                    }
                )*
            }
        )*

        fn probe_structures(probe: &mut String) {
            $(structures!(@probe probe, $plain, $($member)*);)*
            $(
                structures!(@probe probe, $name, $mask $($field)*);
                $(expect(probe, stringify!($flag), 1u64 << $bit);)*
            )*
        }
    };
    (@probe $probe:ident, $name:ident, $($field:ident)*) => {
        expect($probe, concat!("sizeof(", stringify!($name), ")"), size_of::<$name>());
        $(
            let names = (stringify!($name), stringify!($field));
            expect_field($probe, names, offset_of!($name, $field), |whole: &$name| &whole.$field);
        )*
    };
}

structures! {
    plain {
        ucs_sock_addr_t {
            addr: *const sockaddr,
            addrlen: socklen_t,
        }
        ucp_tag_recv_info_t {
            sender_tag: u64,
            length: usize,
        }
        ucp_am_recv_param_t {
            recv_attr: u64,
            reply_ep: *const Endpoint,
        }
        ucp_err_handler_t {
            cb: Option<extern "C" fn(Opaque, *const Endpoint, i8)>,
            arg: Opaque,
        }
        ucp_listener_accept_handler_t {
            cb: Option<extern "C" fn(*const Endpoint, Opaque)>,
            arg: Opaque,
        }
        ucp_listener_conn_handler_t {
            cb: Option<extern "C" fn(NonNull<ConnectionRequest>, Opaque)>,
            arg: Opaque,
        }
        ucp_transport_entry_t {
            transport_name: Text,
            device_name: Text,
        }
        ucp_transports_t {
            entries: *mut ucp_transport_entry_t,
            num_entries: c_uint,
            entry_size: usize,
        }
        ucp_stream_poll_ep_t {
            ep: *const Endpoint,
            user_data: Opaque,
            flags: c_uint,
            reserved: [u8; 16],
        }
        ucp_generic_dt_ops_t {
            start_pack: Option<extern "C" fn(Opaque, Bytes, usize) -> Opaque>,
            start_unpack: Option<extern "C" fn(Opaque, Bytes, usize) -> Opaque>,
            packed_size: Option<extern "C" fn(Opaque) -> usize>,
            pack: Option<extern "C" fn(Opaque, usize, *mut u8, usize) -> usize>,
            unpack: Option<extern "C" fn(Opaque, usize, *const u8, usize) -> i8>,
            finish: Option<extern "C" fn(Opaque)>,
        }
    }
    masked {
        ucp_request_param_t(op_attr_mask: u32) {
            flags: u32 = UCP_OP_ATTR_FIELD_FLAGS 4,
            request: Opaque = UCP_OP_ATTR_FIELD_REQUEST 0,
            cb: Completion = UCP_OP_ATTR_FIELD_CALLBACK 1,
            datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE 3,
            user_data: Opaque = UCP_OP_ATTR_FIELD_USER_DATA 2,
            reply_buffer: Bytes = UCP_OP_ATTR_FIELD_REPLY_BUFFER 5,
            memory_type: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE 6,
            recv_info: Bytes = UCP_OP_ATTR_FIELD_RECV_INFO 7,
            memh: Option<&'static Memh> = UCP_OP_ATTR_FIELD_MEMH 8,
            remote_datatype: u64 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE 9,
            remote: Masked<ucp_dt_remote_sgl_t> = UCP_OP_ATTR_FIELD_REMOTE 10,
            remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT 11,
        }
        ucp_request_attr_t(field_mask: u64) {
            debug_string: Bytes = UCP_REQUEST_ATTR_FIELD_INFO_STRING 0,
            debug_string_size: usize = UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE 1,
            status: i8 = UCP_REQUEST_ATTR_FIELD_STATUS 2,
            mem_type: u32 = UCP_REQUEST_ATTR_FIELD_MEM_TYPE 3,
        }
        ucp_lib_attr_t(field_mask: u64) {
            max_thread_level: u32 = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL 0,
        }
        ucp_params_t(field_mask: u64) {
            features: u64 = UCP_PARAM_FIELD_FEATURES 0,
            request_size: usize = UCP_PARAM_FIELD_REQUEST_SIZE 1,
            request_init: RequestHook = UCP_PARAM_FIELD_REQUEST_INIT 2,
            request_cleanup: RequestHook = UCP_PARAM_FIELD_REQUEST_CLEANUP 3,
            tag_sender_mask: u64 = UCP_PARAM_FIELD_TAG_SENDER_MASK 4,
            mt_workers_shared: c_int = UCP_PARAM_FIELD_MT_WORKERS_SHARED 5,
            estimated_num_eps: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_EPS 6,
            estimated_num_ppn: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_PPN 7,
            name: Text = UCP_PARAM_FIELD_NAME 8,
            node_local_id: usize = UCP_PARAM_FIELD_NODE_LOCAL_ID 9,
        }
        ucp_context_attr_t(field_mask: u64) {
            request_size: usize = UCP_ATTR_FIELD_REQUEST_SIZE 0,
            thread_mode: u32 = UCP_ATTR_FIELD_THREAD_MODE 1,
            memory_types: u64 = UCP_ATTR_FIELD_MEMORY_TYPES 2,
            name: Name = UCP_ATTR_FIELD_NAME 3,
            device_counter_size: usize = UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE 4,
        }
        ucp_worker_params_t(field_mask: u64) {
            thread_mode: u32 = UCP_WORKER_PARAM_FIELD_THREAD_MODE 0,
            cpu_mask: [u64; 16] = UCP_WORKER_PARAM_FIELD_CPU_MASK 1,
            events: c_uint = UCP_WORKER_PARAM_FIELD_EVENTS 2,
            user_data: Opaque = UCP_WORKER_PARAM_FIELD_USER_DATA 3,
            event_fd: c_int = UCP_WORKER_PARAM_FIELD_EVENT_FD 4,
            flags: u64 = UCP_WORKER_PARAM_FIELD_FLAGS 5,
            name: Text = UCP_WORKER_PARAM_FIELD_NAME 6,
            am_alignment: usize = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT 7,
            client_id: u64 = UCP_WORKER_PARAM_FIELD_CLIENT_ID 8,
        }
        ucp_worker_attr_t(field_mask: u64) {
            thread_mode: u32 = UCP_WORKER_ATTR_FIELD_THREAD_MODE 0,
            address_flags: u32 = UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS 2,
            address: Packed = UCP_WORKER_ATTR_FIELD_ADDRESS 1,
            address_length: usize = UCP_WORKER_ATTR_FIELD_ADDRESS 1,
            max_am_header: usize = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER 3,
            name: Name = UCP_WORKER_ATTR_FIELD_NAME 4,
            max_debug_string: usize = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING 5,
        }
        ucp_worker_address_attr_t(field_mask: u64) {
            worker_uid: u64 = UCP_WORKER_ADDRESS_ATTR_FIELD_UID 0,
        }
        ucp_ep_params_t(field_mask: u64) {
            address: Packed = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS 0,
            err_mode: u32 = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE 1,
            err_handler: ucp_err_handler_t = UCP_EP_PARAM_FIELD_ERR_HANDLER 2,
            user_data: Opaque = UCP_EP_PARAM_FIELD_USER_DATA 3,
            flags: c_uint = UCP_EP_PARAM_FIELD_FLAGS 5,
            sockaddr: ucs_sock_addr_t = UCP_EP_PARAM_FIELD_SOCK_ADDR 4,
            conn_request: Option<NonNull<ConnectionRequest>> = UCP_EP_PARAM_FIELD_CONN_REQUEST 6,
            name: Text = UCP_EP_PARAM_FIELD_NAME 7,
            local_sockaddr: ucs_sock_addr_t = UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR 8,
        }
        ucp_ep_attr_t(field_mask: u64) {
            name: Name = UCP_EP_ATTR_FIELD_NAME 0,
            local_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR 1,
            remote_sockaddr: sockaddr_storage = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR 2,
            transports: ucp_transports_t = UCP_EP_ATTR_FIELD_TRANSPORTS 3,
            user_data: Opaque = UCP_EP_ATTR_FIELD_USER_DATA 4,
        }
        ucp_ep_evaluate_perf_param_t(field_mask: u64) {
            message_size: usize = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE 0,
        }
        ucp_ep_evaluate_perf_attr_t(field_mask: u64) {
            estimated_time: f64 = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME 0,
        }
        ucp_listener_params_t(field_mask: u64) {
            sockaddr: ucs_sock_addr_t = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR 0,
            accept_handler: ucp_listener_accept_handler_t = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER 1,
            conn_handler: ucp_listener_conn_handler_t = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER 2,
        }
        ucp_listener_attr_t(field_mask: u64) {
            sockaddr: sockaddr_storage = UCP_LISTENER_ATTR_FIELD_SOCKADDR 0,
        }
        ucp_conn_request_attr_t(field_mask: u64) {
            client_address: sockaddr_storage = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR 0,
            client_id: u64 = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID 1,
        }
        ucp_am_handler_param_t(field_mask: u64) {
            id: c_uint = UCP_AM_HANDLER_PARAM_FIELD_ID 0,
            flags: u32 = UCP_AM_HANDLER_PARAM_FIELD_FLAGS 1,
            cb: Option<AmCallback> = UCP_AM_HANDLER_PARAM_FIELD_CB 2,
            arg: Opaque = UCP_AM_HANDLER_PARAM_FIELD_ARG 3,
        }
        ucp_mem_map_params_t(field_mask: u64) {
            address: *mut u8 = UCP_MEM_MAP_PARAM_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_MAP_PARAM_FIELD_LENGTH 1,
            flags: c_uint = UCP_MEM_MAP_PARAM_FIELD_FLAGS 2,
            prot: c_uint = UCP_MEM_MAP_PARAM_FIELD_PROT 3,
            memory_type: u32 = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE 4,
            exported_memh_buffer: Packed = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER 5,
        }
        ucp_mem_attr_t(field_mask: u64) {
            address: *mut u8 = UCP_MEM_ATTR_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_ATTR_FIELD_LENGTH 1,
            mem_type: u32 = UCP_MEM_ATTR_FIELD_MEM_TYPE 2,
        }
        ucp_mem_advise_params_t(field_mask: u64) {
            address: *mut u8 = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_ADVISE_PARAM_FIELD_LENGTH 1,
            advice: u32 = UCP_MEM_ADVISE_PARAM_FIELD_ADVICE 2,
        }
        ucp_memh_pack_params_t(field_mask: u64) {
            flags: u64 = UCP_MEMH_PACK_PARAM_FIELD_FLAGS 0,
        }
        ucp_rkey_compare_params_t(field_mask: u64) {}
        ucp_datatype_attr_t(field_mask: u64) {
            packed_size: usize = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE 0,
            buffer: Bytes = UCP_DATATYPE_ATTR_FIELD_BUFFER 1,
            count: usize = UCP_DATATYPE_ATTR_FIELD_COUNT 2,
        }
        ucp_dt_local_sgl_t(field_mask: u64) {
            buffers: *const Bytes = UCP_DT_LOCAL_SGL_FIELD_BUFFERS 0,
            lengths: *const usize = UCP_DT_LOCAL_SGL_FIELD_LENGTHS 1,
            memhs: *const Option<&'static Memh> = UCP_DT_LOCAL_SGL_FIELD_MEMHS 2,
            counts: *const usize = UCP_DT_LOCAL_SGL_FIELD_COUNTS 3,
            strides: *const usize = UCP_DT_LOCAL_SGL_FIELD_STRIDES 4,
        }
        ucp_dt_remote_sgl_t(field_mask: u64) {
            remote_addrs: *const u64 = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS 0,
            lengths: *const usize = UCP_DT_REMOTE_SGL_FIELD_LENGTHS 1,
            rkeys: *const Option<Rkey> = UCP_DT_REMOTE_SGL_FIELD_RKEYS 2,
        }
    }
}

pub(crate) type Param = Masked<ucp_request_param_t>;

pub(super) fn probe_layouts(probe: &mut String) {
    probe_structures(probe);
    expect(probe, "sizeof(ucp_dt_iov_t)", size_of::<IoVec>());
    expect_field(probe, ("ucp_dt_iov_t", "buffer"), offset_of!(IoVec, base), |v: &IoVec| &v.base);
    expect_field(probe, ("ucp_dt_iov_t", "length"), offset_of!(IoVec, len), |v: &IoVec| &v.len);
}
