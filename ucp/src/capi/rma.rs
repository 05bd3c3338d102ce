//! Put, get and atomics, and what orders and completes them.

use ucs::slab::Key;
use ucs::{Result, Status, error};
use uct::{Atomic, AtomicOp, Started, Width};

use super::abi::*;
use super::args::{Bytes, StatusPtr, required};
use super::buffer::{Buffer, Direction, contiguous_type};
use super::context::Context;
use super::endpoint::Endpoint;
use super::memory::Rkey;
use super::worker::Worker;
use crate::engine::{Active, Engine, Rma, Sequel, Step};

/// Only an operation of no bytes does without a key.
fn start(
    engine: &mut Engine,
    endpoint: Key,
    rma: Rma,
    place: (Option<Rkey>, u64),
    request: Active,
) {
    match place {
        (Some(rkey), address) => engine.start_rma(endpoint, rma, (&rkey.key(), address), request),
        _ if request.len == 0 && !matches!(rma, Rma::Atomic(_)) => {
            engine.state.work.finish(request)
        }
        _ => engine.state.work.fail(request, error!(InvalidParam, "the rkey is missing")),
    }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    address: u64,
    rkey: Option<Rkey>,
    param: Param,
) -> StatusPtr {
    if param.is_plain_without(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        && isize::try_from(count).is_ok()
        && !endpoint.worker.context.has_cuda
        && let Some(worker) = endpoint.worker.unlocked()
        && let (Some(link), Some(rkey)) = (endpoint.link.get(), rkey)
        // SAFETY: that is the length of the client's buffer.
        && worker.engine.put_mapped(link, (&rkey.key().0, address), unsafe { buffer.slice(count) })
    {
        return StatusPtr::DONE;
    }
    put_any(endpoint, buffer, count, address, rkey, param)
}

#[inline(never)]
extern "C" fn put_any(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    address: u64,
    rkey: Option<Rkey>,
    param: Param,
) -> StatusPtr {
    if param.remote().is_named() {
        return put_list(endpoint, buffer, count, param).unwrap_or_else(StatusPtr::refuse);
    }
    endpoint.send(
        endpoint.worker.enter(),
        (param, 0, (buffer, count)),
        #[inline(always)]
        |engine, link, bytes| {
            engine.put_direct(link, (&rkey?.key().0, address), bytes).then_some(Started::Done)
        },
        move |engine, key, put| start(engine, key, Rma::Put, (rkey, address), put),
    )
}

/// Puts each of `count` ranges to a place of its own, as one request.
#[cold]
fn put_list(endpoint: &Endpoint, list: Bytes, count: usize, param: Param) -> Result<StatusPtr> {
    let is_list = |datatype: Option<u64>| datatype == Some(UCP_DATATYPE_SGL);
    if !is_list(param.datatype().get())
        || !is_list(param.remote_datatype().get())
        || param.remote_count().get() != Some(count)
    {
        return Err(error!(
            InvalidParam,
            "both sides of a put have to be lists of the same length"
        ));
    }
    // SAFETY: with that datatype, the buffer is such a structure.
    let local = unsafe { std::mem::transmute::<Bytes, Masked<ucp_dt_local_sgl_t>>(list) };
    let remote = required(param.remote().get(), "the remote list")?;
    if local.counts().is_named() || local.strides().is_named() {
        return Err(error!(Unsupported, "the ranges of a list cannot be strided"));
    }
    let (buffers, lengths) =
        required(local.buffers().get().zip(local.lengths().get()), "a local array")?;
    let (addresses, rkeys) =
        required(remote.remote_addrs().get().zip(remote.rkeys().get()), "a remote array")?;
    let piece = |index: usize| {
        // SAFETY: each array has `count` entries.
        let (range, room, memh, place) = unsafe {
            (
                buffers.add(index).read().range(lengths.add(index).read()),
                remote.lengths().get().map(|lengths| lengths.add(index).read()),
                local.memhs().get().and_then(|memhs| memhs.add(index).read()),
                (rkeys.add(index).read(), addresses.add(index).read()),
            )
        };
        if room.is_some_and(|room| room != range.len) {
            return Err(error!(InvalidParam, "range {index} has two lengths"));
        }
        Ok((endpoint.worker.context.place(range, memh, param.memory_type().get())?, place))
    };
    let pieces = (0..count).map(piece).collect::<Result<Vec<_>>>()?;
    if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return Ok(Status::NoResource.into());
    }
    Ok(endpoint.worker.enter().start((param, 0, Buffer::EMPTY), |engine, whole| {
        if pieces.is_empty() {
            return engine.state.work.finish(whole);
        }
        let name = engine.state.waiting.next_key();
        engine.state.wait(None, whole, pieces.len());
        for (buffer, place) in pieces {
            let mut put = engine.state.work.spawn(Step::Receive, buffer.data, Sequel::Piece(name));
            put.hold().mapping = buffer.mapping.cloned();
            start(engine, endpoint.key, Rma::Put, place, put);
        }
    }))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    buffer: Bytes,
    count: usize,
    address: u64,
    rkey: Option<Rkey>,
    param: Param,
) -> StatusPtr {
    let mut worker = endpoint.worker.enter();
    if let Some(((link, room), rkey)) = endpoint.shortcut(param, (buffer, count)).zip(rkey)
        // SAFETY: it is the client's buffer.
        && unsafe { worker.engine.get_direct(link, (&rkey.key().0, address), room) }
    {
        return StatusPtr::DONE;
    }
    endpoint.submit((param, 0, (buffer, count)), Direction::In, move |engine, key, get| {
        start(engine, key, Rma::Get, (rkey, address), get);
    })
}

/// The comparand of a compare-swap is its operand, and the new value is in the reply buffer.
#[inline(always)]
fn decode(
    opcode: u32,
    width: Width,
    (operand, reply): (Bytes, Option<Bytes>),
    mut read: impl FnMut(Bytes) -> u64,
) -> Option<Atomic> {
    let operand = read(operand);
    let (op, operand) = match (opcode, reply) {
        (UCP_ATOMIC_OP_ADD, _) => (AtomicOp::Add, operand),
        (UCP_ATOMIC_OP_AND, _) => (AtomicOp::And, operand),
        (UCP_ATOMIC_OP_OR, _) => (AtomicOp::Or, operand),
        (UCP_ATOMIC_OP_XOR, _) => (AtomicOp::Xor, operand),
        (UCP_ATOMIC_OP_SWAP, Some(_)) => (AtomicOp::Swap, operand),
        (UCP_ATOMIC_OP_CSWAP, Some(new)) => {
            (AtomicOp::CompareSwap { expected: operand }, read(new))
        }
        _ => return None,
    };
    Some(Atomic { op, width, operand })
}

/// Makes an atomic operation on a word of type `T` with no request, and says whether it could.
#[inline(always)]
fn atomic_directly<T: Into<u64>>(
    endpoint: &Endpoint,
    (opcode, operand): (u32, Bytes),
    (rkey, address): (Option<Rkey>, u64),
    param: Param,
    (width, narrow): (Width, fn(u64) -> T),
) -> Option<()> {
    let (context, reply) = (&endpoint.worker.context, param.reply_buffer().get());
    let are_hosts = || context.is_host(operand) && reply.is_none_or(|reply| context.is_host(reply));
    if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) || context.has_cuda && !are_hosts() {
        return None;
    }
    let mut worker = endpoint.worker.enter();
    // SAFETY: the operand and the reply are words of the datatype's size.
    let atomic =
        decode(opcode, width, (operand, reply), |word| unsafe { word.read::<T>() }.into())?;
    let previous =
        worker.engine.atomic_direct(endpoint.link.get()?, (&rkey?.key().0, address), atomic)?;
    // SAFETY: as above.
    unsafe { reply.unwrap_or(Bytes::NONE).write(narrow(previous)) };
    Some(())
}

fn read_anywhere(context: &Context, word: Bytes, width: Width) -> Result<u64> {
    let (source, mut copy) = (word.range(width as usize), 0u64);
    // SAFETY: the source is a word of that width, and the copy is at least as long and aligned.
    unsafe {
        let word = match context.core.device(context.kind_of(source.base, None)?)? {
            Some(device) => {
                device.cuda.copy(device.kind, (&raw mut copy).cast(), source)?;
                Bytes::of(&raw mut copy)
            }
            None => word,
        };
        Ok(if width == Width::U32 { word.read::<u32>().into() } else { word.read() })
    }
}

#[inline(never)]
fn submit_atomic(
    endpoint: &Endpoint,
    (opcode, width, operand): (u32, Width, Bytes),
    place: (Option<Rkey>, u64),
    param: Param,
) -> StatusPtr {
    let (context, reply, mut fault) = (&endpoint.worker.context, param.reply_buffer().get(), None);
    let read =
        |word| read_anywhere(context, word, width).map_err(|why| fault = Some(why)).unwrap_or(0);
    let Some(atomic) = decode(opcode, width, (operand, reply), read) else {
        return bad_atomic("has no such opcode, or needs a reply buffer");
    };
    let room = || match (fault, reply) {
        (Some(fault), _) => Err(fault),
        (_, Some(reply)) => context.place(reply.range(width as usize), None, None),
        (_, None) => Ok(Buffer::EMPTY),
    };
    endpoint.start((param, 0), room, |engine, key, request| {
        start(engine, key, Rma::Atomic(atomic), place, request);
    })
}

#[cold]
fn bad_atomic(fault: &str) -> StatusPtr {
    StatusPtr::refuse(error!(InvalidParam, "an atomic operation {fault}"))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    opcode: u32,
    operand: Bytes,
    count: usize,
    address: u64,
    rkey: Option<Rkey>,
    param: Param,
) -> StatusPtr {
    const WORD: u64 = contiguous_type(8);
    const HALF_WORD: u64 = contiguous_type(4);
    let (operation, place) = ((opcode, operand), (rkey, address));
    let (done, width) = match (count, param.datatype_or_bytes()) {
        (1, WORD) => {
            (atomic_directly(endpoint, operation, place, param, (Width::U64, |w| w)), Width::U64)
        }
        (1, HALF_WORD) => (
            atomic_directly(endpoint, operation, place, param, (Width::U32, |w| w as u32)),
            Width::U32,
        ),
        _ => return bad_atomic("takes one contiguous element of 4 or 8 bytes"),
    };
    if done.is_some() {
        StatusPtr::DONE
    } else {
        submit_atomic(endpoint, (opcode, width, operand), place, param)
    }
}

#[inline(always)]
fn flush(worker: &Worker, only: Option<Key>, param: Param) -> StatusPtr {
    let mut worker = worker.enter();
    let is_flushed = worker.engine.is_flushed(only);
    if is_flushed && !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        return StatusPtr::DONE;
    }
    worker.start((param, 0, Buffer::EMPTY), |engine, flush| {
        if is_flushed { engine.state.work.finish(flush) } else { engine.flush(only, flush) }
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, param: Param) -> StatusPtr {
    flush(endpoint.worker, Some(endpoint.key), param)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_worker_flush_nbx(worker: &Worker, param: Param) -> StatusPtr {
    flush(worker, None, param)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &Worker) -> i8 {
    let mut worker = worker.enter();
    worker.engine.fence_worker();
    worker.settle();
    UCS_OK
}
