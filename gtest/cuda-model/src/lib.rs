//! A stand-in for the CUDA driver, with two devices, that takes every liberty a real one may.
//!
//! - Device addresses are mapped with no rights, so the CPU faults on them.
//! - Work on a stream happens only when somebody waits for that stream.
//! - Nothing works before `cuInit`, and most things need a current context.
//!
//! Each function takes what its namesake in `<cuda.h>` takes, and is as unsafe.
#![allow(unsafe_code, non_snake_case, missing_docs, clippy::missing_safety_doc)]

mod state;

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};
use std::sync::{Mutex, MutexGuard, PoisonError};

use state::{DEVICES, Kind, State, Work};

const INVALID_VALUE: c_uint = 1;
const OUT_OF_MEMORY: c_uint = 2;
const NOT_INITIALIZED: c_uint = 3;
const INVALID_DEVICE: c_uint = 101;
const INVALID_CONTEXT: c_uint = 201;
const INVALID_HANDLE: c_uint = 400;
const ILLEGAL_ADDRESS: c_uint = 700;

type Outcome<T = ()> = Result<T, c_uint>;
/// Where a function puts its answer.
type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;

/// What the tests can see of the model.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Counters {
    initialized: u64,
    allocations: u64,
    streams: u64,
    context_references: u64,
    queued: u64,
    pinned_copies: u64,
    pageable_copies: u64,
    pointer_queries: u64,
}

/// There is none before `cuInit`.
fn state() -> MutexGuard<'static, Option<State>> {
    static STATE: Mutex<Option<State>> = Mutex::new(None);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

thread_local! {
    /// A stack of contexts, a byte for each. A context is its device's ordinal plus one.
    static CONTEXTS: Cell<u128> = const { Cell::new(0) };
}

fn driver(work: impl FnOnce(&mut State) -> Outcome) -> c_uint {
    state().as_mut().ok_or(NOT_INITIALIZED).and_then(work).err().unwrap_or(0)
}

/// Runs `work` with the device of the current context.
fn in_context(work: impl FnOnce(&mut State, usize) -> Outcome) -> c_uint {
    driver(|state| work(state, device_of(state, usize::from(CONTEXTS.get() as u8))?))
}

fn device_of(state: &State, context: usize) -> Outcome<usize> {
    let is_live = |&device: &usize| state.references.get(device).is_some_and(|&count| count > 0);
    context.checked_sub(1).filter(is_live).ok_or(INVALID_CONTEXT)
}

fn ordinal(device: c_int) -> Outcome<usize> {
    usize::try_from(device).ok().filter(|&device| device < DEVICES).ok_or(INVALID_DEVICE)
}

fn put<T>(out: Out<'_, T>, value: T) -> Outcome {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuda_model_counters() -> Counters {
    state().as_ref().map_or_else(Counters::default, |state| Counters {
        initialized: 1,
        context_references: state.references.iter().copied().map(u64::from).sum(),
        queued: state.queued(),
        ..state.counters
    })
}

/// Lets `count` more copies succeed and fails the rest, or all if it is negative. Once one has
/// failed, so does waiting for a stream, until the next call of this.
#[unsafe(no_mangle)]
pub extern "C" fn cuda_model_fail_after(count: i64) {
    state()
        .iter_mut()
        .for_each(|state| (state.copies_left, state.has_failed) = (count.try_into().ok(), false));
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> c_uint {
    state().get_or_insert_default();
    if flags == 0 { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: c_uint, out: Out<'_, *const c_char>) -> c_uint {
    let name = match code {
        INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        NOT_INITIALIZED => c"CUDA_ERROR_NOT_INITIALIZED",
        INVALID_DEVICE => c"CUDA_ERROR_INVALID_DEVICE",
        INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        INVALID_HANDLE => c"CUDA_ERROR_INVALID_HANDLE",
        ILLEGAL_ADDRESS => c"CUDA_ERROR_ILLEGAL_ADDRESS",
        _ => return INVALID_VALUE,
    };
    put(out, name.as_ptr()).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(out: Out<'_, c_int>) -> c_uint {
    driver(|_| put(out, DEVICES as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(out: Out<'_, c_int>, device: c_int) -> c_uint {
    driver(|_| put(out, ordinal(device)? as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(out: Out<'_, usize>, device: c_int) -> c_uint {
    driver(|state| {
        state.references[ordinal(device)?] += 1;
        put(out, ordinal(device)? + 1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> c_uint {
    driver(|state| {
        let count = &mut state.references[ordinal(device)?];
        *count = count.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: usize) -> c_uint {
    driver(|state| {
        device_of(state, context)?;
        CONTEXTS.set(CONTEXTS.get().checked_mul(256).ok_or(OUT_OF_MEMORY)? | context as u128);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPopCurrent_v2(out: Out<'_, usize>) -> c_uint {
    driver(|_| match CONTEXTS.replace(CONTEXTS.get() >> 8) as u8 {
        0 => Err(INVALID_CONTEXT),
        context => put(out, context.into()).or(Ok(())),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(out: Out<'_, c_int>) -> c_uint {
    in_context(|_, device| put(out, device as c_int))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuPointerGetAttributes(
    count: c_uint,
    attributes: *const c_uint,
    answers: *const *mut c_int,
    address: usize,
) -> c_uint {
    driver(|state| {
        state.counters.pointer_queries += 1;
        let block = state.block(address).map(|(block, _)| block);
        for index in 0..count as usize {
            // SAFETY: the caller gives `count` of each.
            let (attribute, out) = unsafe { (*attributes.add(index), *answers.add(index)) };
            let answer = match (attribute, block.map(|block| block.kind)) {
                // The memory type: none, host or device.
                (2, None) => 0,
                (2, Some(Kind::Pinned)) => 1,
                (2, Some(_)) => 2,
                (8, kind) => c_int::from(kind == Some(Kind::Managed)),
                (9, _) => block.map_or(-2, |block| block.device as c_int),
                _ => return Err(INVALID_VALUE),
            };
            // SAFETY: each of these attributes takes four bytes.
            unsafe { out.write(answer) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(out: Out<'_, usize>, len: usize) -> c_uint {
    in_context(|state, device| put(out, state.allocate(Kind::Device, device, len)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocManaged(out: Out<'_, usize>, len: usize, flags: c_uint) -> c_uint {
    in_context(|state, device| match flags {
        1 | 2 => put(out, state.allocate(Kind::Managed, device, len)?),
        _ => Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(out: Out<'_, usize>, len: usize, _flags: c_uint) -> c_uint {
    in_context(|state, device| put(out, state.allocate(Kind::Pinned, device, len)?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemFree_v2(address: usize) -> c_uint {
    in_context(|state, _| state.free(address, false))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemFreeHost(address: usize) -> c_uint {
    in_context(|state, _| state.free(address, true))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemsetD8Async(to: usize, byte: u8, len: usize, stream: usize) -> c_uint {
    in_context(|state, device| match state.resolve(to, len)? {
        (to, Some(_)) => state.enqueue(stream, device, Work::Fill { to, byte, len }),
        (_, None) => Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyAsync(
    to: usize,
    from: usize,
    len: usize,
    stream: usize,
) -> c_uint {
    in_context(|state, device| {
        let ((to, to_kind), (from, from_kind)) =
            (state.resolve(to, len)?, state.resolve(from, len)?);
        if let Some(left) = &mut state.copies_left {
            state.has_failed |= *left == 0;
            *left = left.checked_sub(1).ok_or(ILLEGAL_ADDRESS)?;
        }
        match to_kind.and(from_kind) {
            Some(_) => state.counters.pinned_copies += 1,
            None => state.counters.pageable_copies += 1,
        }
        let work = match from_kind {
            None => {
                // SAFETY: the caller vouches for its own memory.
                let bytes = unsafe { std::slice::from_raw_parts(from as _, len) };
                Work::Store { to, bytes: bytes.into() }
            }
            Some(_) => Work::Copy { to, from, len },
        };
        state.enqueue(stream, device, work)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(out: Out<'_, usize>, _flags: c_uint) -> c_uint {
    in_context(|state, device| put(out, state.create_stream(device)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> c_uint {
    in_context(|state, device| {
        state.synchronize(stream, device)?;
        if state.has_failed { Err(ILLEGAL_ADDRESS) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> c_uint {
    in_context(|state, device| state.destroy_stream(stream, device))
}
