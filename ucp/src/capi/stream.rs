//! Byte streams.

use std::ffi::c_uint;

use ucs::Status;

use super::abi::*;
use super::args::{Bytes, Out, Packed, StatusPtr};
use super::buffer::{Direction, element_size};
use super::endpoint::Endpoint;
use super::request::Length;
use super::worker::Worker;
use crate::engine::Engine;

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    param: Param,
) -> StatusPtr {
    endpoint.submit((param, 0, (buffer, count)), Direction::Out, Engine::stream_send)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    length: Bytes,
    param: Param,
) -> StatusPtr {
    let (mut worker, key) = (endpoint.worker.enter(), endpoint.key);
    let mut buffer = match endpoint.worker.context.buffer(param, (buffer, count), Direction::In) {
        Ok(buffer) => buffer,
        Err(error) => return StatusPtr::refuse(error),
    };
    let is_generic = param.datatype_or_bytes() & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC;
    let unit = if param.has_flag(UCP_STREAM_RECV_FLAG_WAITALL) || is_generic {
        usize::MAX
    } else {
        element_size(param.datatype_or_bytes()).unwrap_or(1)
    };
    if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        let at_hand = worker.engine.state.endpoints.get(key).map_or(0, |state| state.inbox.len());
        if at_hand < buffer.data.len() && (at_hand == 0 || !at_hand.is_multiple_of(unit)) {
            return buffer
                .data
                .finish()
                .map_or_else(StatusPtr::refuse, |()| Status::NoResource.into());
        }
    }
    worker.start_with::<Length>(
        (param, 0, buffer),
        |engine, receive| engine.stream_recv(key, unit, receive),
        // SAFETY: that is what the argument is for.
        |handle| unsafe { length.write(handle.info().length) },
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, length: Out<usize>) -> StatusPtr {
    let (mut worker, mut result) = (endpoint.worker.enter(), StatusPtr::DONE);
    worker.engine.state.take_chunk(endpoint.key, |bytes| match Packed::copy_of(bytes, 0) {
        Ok(copy) => {
            result = StatusPtr(copy.as_ptr());
            *length.write(bytes.len())
        }
        Err(error) => {
            result = StatusPtr::refuse(error);
            0
        }
    });
    worker.settle();
    result
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(_endpoint: Opaque, data: Packed) {
    data.release();
}

/// An endpoint is listed for as long as it has bytes that nothing has received.
#[unsafe(no_mangle)]
extern "C" fn ucp_stream_worker_poll(
    worker: &Worker,
    list: *mut ucp_stream_poll_ep_t,
    room: usize,
    _flags: c_uint,
) -> isize {
    let worker = worker.enter();
    let ready = worker.engine.state.endpoints.iter().filter(|(_, state)| !state.inbox.is_empty());
    let mut count = 0;
    for endpoint in ready.filter_map(|(key, _)| worker.endpoint(key)).take(room) {
        let (ep, user_data) = (endpoint, endpoint.user_data.get());
        let entry = ucp_stream_poll_ep_t { ep, user_data, flags: 0, reserved: [0; 16] };
        // SAFETY: the list has that room.
        unsafe { list.offset(count).write(entry) };
        count += 1;
    }
    count
}
