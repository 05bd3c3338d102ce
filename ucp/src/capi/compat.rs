//! The older calls of `ucp_compat.h`, each in terms of the one that replaced it.

use std::ffi::c_uint;
use std::ptr::{self, NonNull};

use super::abi::*;
use super::am::ucp_am_send_nbx;
use super::args::{Bytes, Out, Packed, StatusPtr, status_of};
use super::buffer::contiguous_type;
use super::endpoint::{Endpoint, ucp_ep_close_nbx};
use super::memory::{Memh, Rkey, ucp_memh_pack};
use super::request::ucp_request_free;
use super::rma::{
    ucp_atomic_op_nbx, ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx,
};
use super::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use super::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use super::worker::Worker;

/// The parameters that an older call stands for.
struct Old(ucp_request_param_t);

impl Old {
    #[inline(always)]
    fn new(datatype: u64, cb: Completion) -> Self {
        // SAFETY: zeros are valid in each of its fields.
        let empty = unsafe { std::mem::zeroed() };
        let op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK;
        Self(ucp_request_param_t { op_attr_mask, datatype, cb, ..empty })
    }

    #[inline(always)]
    fn bytes(callback: Completion) -> Self {
        Self::new(contiguous_type(1), callback)
    }

    #[inline(always)]
    fn with(mut self, attribute: u32) -> Self {
        self.0.op_attr_mask |= attribute;
        self
    }

    #[inline(always)]
    fn flags(self, flags: u32) -> Self {
        Self(ucp_request_param_t { flags, ..self.0 }).with(UCP_OP_ATTR_FIELD_FLAGS)
    }

    #[inline(always)]
    fn request(self, request: Opaque) -> Self {
        Self(ucp_request_param_t { request, ..self.0 }).with(UCP_OP_ATTR_FIELD_REQUEST)
    }

    #[inline(always)]
    fn reply(self, reply_buffer: Bytes) -> Self {
        Self(ucp_request_param_t { reply_buffer, ..self.0 }).with(UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    #[inline(always)]
    fn call(self, call: impl FnOnce(Param) -> StatusPtr) -> StatusPtr {
        Masked::with(self.0, call)
    }
}

/// For an operation that only a flush is known to complete.
#[inline(always)]
fn detach(started: StatusPtr) -> i8 {
    started.request().inspect(|&request| ucp_request_free(request));
    started.code()
}

/// Declares functions for C to call.
macro_rules! exports {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) $(-> $result)? $body
    )*};
}

exports! {
    fn ucp_worker_get_address(worker: &Worker, address: Out<Packed>, length: Out<usize>) -> i8 {
        status_of("ucp_worker_get_address", || {
            let (packed, len) = worker.pack_address(0)?;
            address.write(packed);
            length.write(len);
            Ok(())
        })
    }

    // UCX's gives none either.
    fn ucp_request_alloc(_worker: &Worker) -> Opaque {
        ptr::null_mut()
    }

    fn ucp_rkey_pack(_context: Opaque, memh: &Memh, buffer: Out<Packed>, size: Out<usize>) -> i8 {
        let params = ucp_memh_pack_params_t { field_mask: 0, flags: 0 };
        Masked::with(params, |params| ucp_memh_pack(memh, params, buffer, size))
    }

    fn ucp_rkey_buffer_release(buffer: Packed) {
        buffer.release();
    }

    fn ucp_ep_close_nb(endpoint: NonNull<Endpoint>, mode: c_uint) -> StatusPtr {
        let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
        Old::bytes(None).flags(flags).call(|param| ucp_ep_close_nbx(endpoint, param))
    }

    fn ucp_disconnect_nb(endpoint: NonNull<Endpoint>) -> StatusPtr {
        Old::bytes(None).call(|param| ucp_ep_close_nbx(endpoint, param))
    }

    fn ucp_ep_destroy(endpoint: NonNull<Endpoint>) {
        // SAFETY: it is the client's handle.
        unsafe { endpoint.as_ref() }.worker.wait_for(ucp_disconnect_nb(endpoint));
    }

    fn ucp_ep_flush_nb(endpoint: &Endpoint, _flags: c_uint, callback: Completion) -> StatusPtr {
        Old::bytes(callback).call(|param| ucp_ep_flush_nbx(endpoint, param))
    }

    fn ucp_ep_flush(endpoint: &Endpoint) -> i8 {
        endpoint.worker.wait_for(ucp_ep_flush_nb(endpoint, 0, None))
    }

    fn ucp_worker_flush_nb(worker: &Worker, _flags: c_uint, callback: Completion) -> StatusPtr {
        Old::bytes(callback).call(|param| ucp_worker_flush_nbx(worker, param))
    }

    fn ucp_worker_flush(worker: &Worker) -> i8 {
        worker.wait_for(ucp_worker_flush_nb(worker, 0, None))
    }

    fn ucp_tag_send_nb(
        ep: &Endpoint, buffer: Bytes, count: usize, datatype: u64, tag: u64, callback: Completion,
    ) -> StatusPtr {
        Old::new(datatype, callback).call(|param| ucp_tag_send_nbx(ep, buffer, count, tag, param))
    }

    fn ucp_tag_send_nbr(
        ep: &Endpoint, buffer: Bytes, count: usize, datatype: u64, tag: u64, request: Opaque,
    ) -> i8 {
        let old = Old::new(datatype, None).request(request);
        old.call(|param| ucp_tag_send_nbx(ep, buffer, count, tag, param)).code()
    }

    fn ucp_tag_send_sync_nb(
        ep: &Endpoint, buffer: Bytes, count: usize, datatype: u64, tag: u64, callback: Completion,
    ) -> StatusPtr {
        let old = Old::new(datatype, callback);
        old.call(|param| ucp_tag_send_sync_nbx(ep, buffer, count, tag, param))
    }

    fn ucp_tag_recv_nb(
        worker: &Worker, buffer: Bytes, count: usize, datatype: u64, tag: u64, mask: u64,
        callback: Completion,
    ) -> StatusPtr {
        let old = Old::new(datatype, callback).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        old.call(|param| ucp_tag_recv_nbx(worker, buffer, count, tag, mask, param))
    }

    fn ucp_tag_recv_nbr(
        worker: &Worker, buffer: Bytes, count: usize, datatype: u64, tag: u64, mask: u64,
        request: Opaque,
    ) -> i8 {
        let old = Old::new(datatype, None).request(request).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        old.call(|param| ucp_tag_recv_nbx(worker, buffer, count, tag, mask, param)).code().min(UCS_OK)
    }

    fn ucp_tag_msg_recv_nb(
        worker: &Worker, buffer: Bytes, count: usize, datatype: u64, message: u64,
        callback: Completion,
    ) -> StatusPtr {
        let old = Old::new(datatype, callback).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        old.call(|param| ucp_tag_msg_recv_nbx(worker, buffer, count, message, param))
    }

    fn ucp_am_send_nb(
        ep: &Endpoint, id: u16, buffer: Bytes, count: usize, datatype: u64, callback: Completion,
        flags: c_uint,
    ) -> StatusPtr {
        let flags = flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
        let old = Old::new(datatype, callback).flags(flags);
        old.call(|param| ucp_am_send_nbx(ep, id.into(), Bytes::NONE, 0, buffer, count, param))
    }

    fn ucp_stream_send_nb(
        ep: &Endpoint, buffer: Bytes, count: usize, datatype: u64, callback: Completion,
        _flags: c_uint,
    ) -> StatusPtr {
        Old::new(datatype, callback).call(|param| ucp_stream_send_nbx(ep, buffer, count, param))
    }

    fn ucp_stream_recv_nb(
        ep: &Endpoint, buffer: Bytes, count: usize, datatype: u64, callback: Completion,
        length: Bytes, flags: c_uint,
    ) -> StatusPtr {
        let old = Old::new(datatype, callback).flags(flags);
        old.call(|param| ucp_stream_recv_nbx(ep, buffer, count, length, param))
    }

    fn ucp_put_nb(
        ep: &Endpoint, buffer: Bytes, len: usize, address: u64, rkey: Option<Rkey>,
        callback: Completion,
    ) -> StatusPtr {
        Old::bytes(callback).call(|param| ucp_put_nbx(ep, buffer, len, address, rkey, param))
    }

    fn ucp_get_nb(
        ep: &Endpoint, buffer: Bytes, len: usize, address: u64, rkey: Option<Rkey>,
        callback: Completion,
    ) -> StatusPtr {
        Old::bytes(callback).call(|param| ucp_get_nbx(ep, buffer, len, address, rkey, param))
    }

    fn ucp_put_nbi(ep: &Endpoint, buffer: Bytes, len: usize, address: u64, rkey: Option<Rkey>) -> i8 {
        detach(ucp_put_nb(ep, buffer, len, address, rkey, None))
    }

    fn ucp_get_nbi(ep: &Endpoint, buffer: Bytes, len: usize, address: u64, rkey: Option<Rkey>) -> i8 {
        detach(ucp_get_nb(ep, buffer, len, address, rkey, None))
    }

    fn ucp_put(ep: &Endpoint, buffer: Bytes, len: usize, address: u64, rkey: Option<Rkey>) -> i8 {
        ep.worker.wait_for(ucp_put_nb(ep, buffer, len, address, rkey, None))
    }

    fn ucp_get(ep: &Endpoint, buffer: Bytes, len: usize, address: u64, rkey: Option<Rkey>) -> i8 {
        ep.worker.wait_for(ucp_get_nb(ep, buffer, len, address, rkey, None))
    }

    fn ucp_atomic_post(
        ep: &Endpoint, opcode: u32, value: u64, size: usize, address: u64, rkey: Option<Rkey>,
    ) -> i8 {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => UCP_ATOMIC_OP_LAST,
        };
        let old = Old::new(contiguous_type(size), None);
        detach(atomic(ep, (opcode, value, size), (rkey, address), old)).min(UCS_OK)
    }

    fn ucp_atomic_fetch_nb(
        ep: &Endpoint, opcode: u32, value: u64, result: Bytes, size: usize, address: u64,
        rkey: Option<Rkey>, callback: Completion,
    ) -> StatusPtr {
        let old = Old::new(contiguous_type(size), callback).reply(result);
        atomic(ep, (opcode, value, size), (rkey, address), old)
    }
}

#[inline(always)]
fn atomic(
    endpoint: &Endpoint,
    (opcode, mut value, size): (u32, u64, usize),
    (rkey, address): (Option<Rkey>, u64),
    old: Old,
) -> StatusPtr {
    let mut half = value as u32;
    // SAFETY: an operand is read before the call returns.
    let operand =
        unsafe { if size == 4 { Bytes::of(&raw mut half) } else { Bytes::of(&raw mut value) } };
    old.call(|param| ucp_atomic_op_nbx(endpoint, opcode, operand, 1, address, rkey, param))
}

/// The blocking atomics of one width.
macro_rules! blocking_atomics {
    ($word:ty: $add:ident, $fetch_add:ident, $swap:ident, $compare_swap:ident) => {
        exports! {
            fn $add(ep: &Endpoint, value: $word, address: u64, rkey: Option<Rkey>) -> i8 {
                let size = size_of::<$word>();
                ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, value.into(), size, address, rkey)
            }

            fn $fetch_add(
                ep: &Endpoint, value: $word, address: u64, rkey: Option<Rkey>, result: Bytes,
            ) -> i8 {
                fetch(ep, (UCP_ATOMIC_OP_ADD, value), (rkey, address), result)
            }

            fn $swap(
                ep: &Endpoint, value: $word, address: u64, rkey: Option<Rkey>, result: Bytes,
            ) -> i8 {
                fetch(ep, (UCP_ATOMIC_OP_SWAP, value), (rkey, address), result)
            }

            fn $compare_swap(
                ep: &Endpoint, expected: $word, new: $word, address: u64, rkey: Option<Rkey>,
                result: Bytes,
            ) -> i8 {
                // SAFETY: the result is a word of this width.
                unsafe { result.write(new) };
                fetch(ep, (UCP_ATOMIC_OP_CSWAP, expected), (rkey, address), result)
            }
        }
    };
}

fn fetch<T: Into<u64>>(
    endpoint: &Endpoint,
    (opcode, value): (u32, T),
    (rkey, address): (Option<Rkey>, u64),
    result: Bytes,
) -> i8 {
    let (value, size) = (value.into(), size_of::<T>());
    let started = ucp_atomic_fetch_nb(endpoint, opcode, value, result, size, address, rkey, None);
    endpoint.worker.wait_for(started)
}

blocking_atomics!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
blocking_atomics!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
