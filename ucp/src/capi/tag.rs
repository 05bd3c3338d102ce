//! Tagged messages.

use std::ffi::c_int;

use ucs::slab::Key;
use ucs::{Status, error};

use super::abi::*;
use super::args::{Bytes, Out, StatusPtr};
use super::buffer::Direction;
use super::endpoint::Endpoint;
use super::request::TagAndLength;
use super::slot::Handle;
use super::worker::{Entered, Worker};
use crate::wire::{Eager, Header};

/// A `ucp_tag_message_h` is the key of an arrival. One that was left in matching is this instead.
const UNCLAIMED: u64 = 1;

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    tag: u64,
    param: Param,
) -> StatusPtr {
    if !endpoint.is_shared
        && let Some(done) = endpoint.send_express((Eager::ID, tag), (param, buffer, count))
    {
        return done;
    }
    send_any(endpoint, buffer, count, tag, param)
}

#[inline(never)]
extern "C" fn send_any(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    tag: u64,
    param: Param,
) -> StatusPtr {
    let worker = endpoint.worker.enter();
    if endpoint.is_shared
        && let Some(done) = endpoint.send_express((Eager::ID, tag), (param, buffer, count))
    {
        return done;
    }
    endpoint.send(
        worker,
        (param, tag, (buffer, count)),
        #[inline(always)]
        |engine, link, bytes| engine.tag_send_inline(link, tag, bytes),
        |engine, key, send| engine.tag_send(key, false, send),
    )
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    tag: u64,
    param: Param,
) -> StatusPtr {
    endpoint.submit((param, tag, (buffer, count)), Direction::Out, |engine, key, send| {
        engine.tag_send(key, true, send);
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    buffer: Bytes,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> StatusPtr {
    if let Some(mut entered) = worker.unlocked()
        && let Some(handle) = post(&mut entered, (buffer, count), (tag, mask), param)
    {
        return handle.into();
    }
    std::hint::cold_path();
    receive_any(worker, buffer, count, tag, mask, param)
}

/// Posts a receive into bytes of the host's, if no message has come early.
#[inline(always)]
fn post(
    entered: &mut Entered<'_>,
    (buffer, count): (Bytes, usize),
    (tag, mask): (u64, u64),
    param: Param,
) -> Option<Handle> {
    if !param.is_plain_without(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
        || isize::try_from(count).is_err()
        || entered.0.context.has_cuda
        || entered.engine.has_unexpected()
    {
        return None;
    }
    entered.start_pending::<TagAndLength>(
        (param, tag, buffer.range(count)),
        #[inline(always)]
        |engine, receive| engine.post(mask, receive),
    )
}

#[inline(never)]
extern "C" fn receive_any(
    worker: &Worker,
    buffer: Bytes,
    count: usize,
    tag: u64,
    mask: u64,
    param: Param,
) -> StatusPtr {
    let mut entered = worker.enter();
    if let Some(handle) = post(&mut entered, (buffer, count), (tag, mask), param) {
        return handle.into();
    }
    if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !entered.engine.tag_is_at_hand(tag, mask) {
        return Status::NoResource.into();
    }
    match worker.context.buffer(param, (buffer, count), Direction::In) {
        Ok(buffer) => entered.start_with::<TagAndLength>(
            (param, tag, buffer),
            #[inline(always)]
            |engine, receive| engine.tag_recv(mask, receive),
            drop,
        ),
        Err(error) => StatusPtr::refuse(error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: Out<ucp_tag_recv_info_t>,
) -> u64 {
    let engine = &mut worker.enter().engine;
    let found = if remove == 0 {
        engine.tag_probe(tag, mask).map(|found| (UNCLAIMED, found))
    } else {
        engine.tag_claim(tag, mask).map(|(arrival, found)| (arrival.to_bits(), found))
    };
    found.map_or(0, |(message, found)| {
        info.write(ucp_tag_recv_info_t { sender_tag: found.tag, length: found.len });
        message
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: Bytes,
    count: usize,
    message: u64,
    param: Param,
) -> StatusPtr {
    let mut entered = worker.enter();
    let Some(arrival) = Key::from_bits(message) else {
        return StatusPtr::refuse(error!(InvalidParam, "no probe has removed that message"));
    };
    if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !entered.engine.state.is_at_hand(arrival) {
        return Status::NoResource.into();
    }
    match worker.context.buffer(param, (buffer, count), Direction::In) {
        Ok(buffer) => entered.start_with::<TagAndLength>(
            (param, 0, buffer),
            |engine, receive| engine.deliver(arrival, receive),
            drop,
        ),
        Err(error) => StatusPtr::refuse(error),
    }
}
