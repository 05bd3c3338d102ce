//! Starting requests, telling the client how they end, and what it can do with them meanwhile.

use std::ffi::c_int;
use std::mem::transmute;
use std::ptr::{self, NonNull};

use ucs::{Status, error};
use uct::IoVec;

use super::abi::*;
use super::args::{Bytes, Out, StatusPtr, required, status_of};
use super::buffer::Buffer;
use super::slot::{AWAITED, Handle, LENT, RELEASED, SILENCED};
use super::worker::{Entered, Worker};
use crate::engine::{Active, Callback, Engine, Request};

/// The room that `ucp_request_query` needs for its text.
pub(super) const MAX_DESCRIPTION: usize = 256;

/// What a family of operations tells its callbacks, and its callers if it is done at once. The
/// callbacks of `ucp_compat.h` lack the last argument, which a C calling convention allows.
pub(super) trait Report {
    /// # Safety
    /// `function` is a callback of this family, and the request has finished.
    unsafe fn call(function: *const (), handle: Handle, status: i8, user_data: Opaque);

    /// # Safety
    /// `place` is the `recv_info` of an operation of this family, which has finished.
    #[inline(always)]
    unsafe fn store(_place: Bytes, _handle: Handle) {}
}

pub(super) struct OnlyStatus;
pub(super) struct TagAndLength;
pub(super) struct Length;

impl Report for OnlyStatus {
    #[inline(always)]
    unsafe fn call(function: *const (), handle: Handle, status: i8, user_data: Opaque) {
        type Function = extern "C" fn(Handle, i8, Opaque);
        // SAFETY: the caller vouches for its type.
        (unsafe { transmute::<*const (), Function>(function) })(handle, status, user_data);
    }
}

impl Report for TagAndLength {
    #[inline(always)]
    unsafe fn call(function: *const (), handle: Handle, status: i8, user_data: Opaque) {
        type Function = extern "C" fn(Handle, i8, &mut ucp_tag_recv_info_t, Opaque);
        // SAFETY: the caller vouches for its type.
        let function = unsafe { transmute::<*const (), Function>(function) };
        function(handle, status, &mut handle.info_given(status), user_data);
    }

    #[inline(always)]
    unsafe fn store(place: Bytes, handle: Handle) {
        // SAFETY: the caller vouches for its type.
        unsafe { place.write(handle.info()) };
    }
}

impl Report for Length {
    #[inline(always)]
    unsafe fn call(function: *const (), handle: Handle, status: i8, user_data: Opaque) {
        type Function = extern "C" fn(Handle, i8, usize, Opaque);
        // SAFETY: the caller vouches for its type.
        let function = unsafe { transmute::<*const (), Function>(function) };
        function(handle, status, handle.info().length, user_data);
    }

    #[inline(always)]
    unsafe fn store(place: Bytes, handle: Handle) {
        // SAFETY: the caller vouches for its type.
        unsafe { place.write(handle.info().length) };
    }
}

impl Handle {
    /// What a finished receive has received.
    #[inline(always)]
    pub(super) fn info(self) -> ucp_tag_recv_info_t {
        self.info_given(self.request().code())
    }

    #[inline(always)]
    fn info_given(self, status: i8) -> ucp_tag_recv_info_t {
        if status != UCS_OK {
            std::hint::cold_path();
            if status == UCS_INPROGRESS || status == Status::Canceled.code() {
                return ucp_tag_recv_info_t { sender_tag: 0, length: 0 };
            }
        }
        // SAFETY: that status is its own, and says that it has finished.
        let (sender_tag, length) = unsafe { self.request().extent() };
        ucp_tag_recv_info_t { sender_tag, length }
    }

    /// Has `function`, if that is not null, called when the unfinished request has finished.
    #[inline(always)]
    fn await_with<R: Report>(self, function: *const (), user_data: Opaque) {
        self.await_as::<R>(self.flags(), function, user_data);
    }

    #[inline(always)]
    fn await_as<R: Report>(self, flags: u8, function: *const (), user_data: Opaque) {
        self.request().set_callback(Callback { function: complete::<R>, argument: function });
        self.head().user_data.set(user_data);
        self.set_flags(flags | AWAITED);
    }
}

/// The engine's callback, which runs on a thread that has entered the worker.
unsafe fn complete<R: Report>(request: NonNull<Request>, function: *const ()) {
    // SAFETY: only `await_with` names this function.
    let handle = unsafe { Handle::of(request) };
    let (flags, user_data) = (handle.flags(), handle.head().user_data.get());
    let status = handle.request().code();
    handle.set_flags(flags & !AWAITED);
    if flags & RELEASED != 0 {
        complete_released::<R>(handle, flags, function);
    } else if !function.is_null() {
        // SAFETY: the client gave it to an operation of this family. It may free the request.
        unsafe { R::call(function, handle, status, user_data) };
    }
}

#[cold]
#[inline(never)]
fn complete_released<R: Report>(handle: Handle, flags: u8, function: *const ()) {
    if flags & SILENCED == 0 && !function.is_null() {
        // SAFETY: only `complete` calls this, with the client's callback of this family.
        unsafe {
            R::call(function, handle, handle.request().code(), handle.head().user_data.get())
        };
    }
    handle.worker().enter().slots.put_back(handle);
}

impl Param {
    #[inline(always)]
    pub(super) fn has(self, flags: u32) -> bool {
        self.mask() & flags != 0
    }

    #[inline(always)]
    pub(super) fn has_flag(self, flag: u32) -> bool {
        self.flags().get().is_some_and(|flags| flags & flag != 0)
    }

    #[inline(always)]
    fn callback(self) -> Option<(*const (), Opaque)> {
        let function = self.cb().get().flatten()?;
        Some((function as *const (), self.user_data().get().unwrap_or(ptr::null_mut())))
    }
}

impl Entered<'_> {
    #[inline(always)]
    fn prepare(&mut self, param: Param, tag: u64, buffer: Buffer<'_>) -> (Handle, Active) {
        let (handle, flags) = self.find_slot(param).unwrap_or_else(|| (self.make_slot(), 0));
        handle.set_flags(flags);
        // SAFETY: the slot is freed only once the request has finished and is not awaited.
        let mut request = unsafe { Request::start(handle.place(), tag, buffer.data) };
        if let Some(mapping) = buffer.mapping {
            request.hold().mapping = Some(mapping.clone());
        }
        (handle, request)
    }

    /// Starts a request that is sure not to finish before the call returns, unless the pool is empty.
    #[inline(always)]
    pub(super) fn start_pending<R: Report>(
        &mut self,
        (param, tag, memory): (Param, u64, IoVec),
        submit: impl FnOnce(&mut Engine, Active),
    ) -> Option<Handle> {
        let (function, user_data) = param.callback().unwrap_or((ptr::null(), ptr::null_mut()));
        let (handle, flags) = self.find_slot(param)?;
        let data = Buffer::contiguous(memory).data;
        // SAFETY: as in `prepare`.
        submit(&mut self.engine, unsafe { Request::start(handle.place(), tag, data) });
        if function.is_null() {
            handle.set_flags(flags);
        } else {
            handle.await_as::<R>(flags, function, user_data);
        }
        Some(handle)
    }

    /// Makes a request for `submit` to give to the engine, and returns what its caller is to.
    /// `at_once` is shown a request that has finished before that.
    #[inline(always)]
    pub(super) fn start_with<R: Report>(
        &mut self,
        (param, tag, buffer): (Param, u64, Buffer<'_>),
        submit: impl FnOnce(&mut Engine, Active),
        at_once: impl FnOnce(Handle),
    ) -> StatusPtr {
        let (handle, request) = self.prepare(param, tag, buffer);
        submit(&mut self.engine, request);
        self.settle();
        let status = handle.request().code();
        if status == UCS_INPROGRESS {
            if let Some((function, user_data)) = param.callback() {
                handle.await_with::<R>(function, user_data);
            }
            return handle.into();
        }
        at_once(handle);
        if param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            if let Some((function, user_data)) = param.callback() {
                // SAFETY: the client has given it to this operation.
                unsafe { R::call(function, handle, status, user_data) };
            }
            return handle.into();
        }
        if let Some(place) = param.recv_info().get() {
            // SAFETY: as for the callback.
            unsafe { R::store(place, handle) };
        }
        if handle.flags() & LENT == 0 {
            self.slots.put_back(handle);
        }
        StatusPtr::status(status)
    }

    /// Starts an operation that only has a status. Even if it is done, it may leave work for
    /// progress.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        what: (Param, u64, Buffer<'_>),
        submit: impl FnOnce(&mut Engine, Active),
    ) -> StatusPtr {
        let started = self.start_with::<OnlyStatus>(what, submit, drop);
        self.rouse();
        started
    }

    /// Starts a request whose callback comes during later progress, even if it is done at once.
    pub(super) fn start_deferred<R: Report>(
        &mut self,
        (param, buffer): (Param, Buffer<'_>),
        submit: impl FnOnce(&mut Engine, Active),
    ) -> StatusPtr {
        let (handle, request) = self.prepare(param, 0, buffer);
        if let Some((function, user_data)) = param.callback() {
            handle.await_with::<R>(function, user_data);
        }
        submit(&mut self.engine, request);
        self.settle();
        self.rouse();
        handle.into()
    }
}

/// An unfinished request carries on, and its slot is freed when it ends.
#[inline(always)]
fn let_go(handle: Handle, how: u8) {
    match handle.worker().unlocked() {
        Some(mut worker) if handle.flags() == 0 && handle.request().is_finished() => {
            handle.set_flags(RELEASED);
            worker.slots.put_back(handle);
        }
        _ => let_go_of_any(handle, how),
    }
}

#[inline(never)]
extern "C" fn let_go_of_any(handle: Handle, how: u8) {
    let mut worker = handle.worker().enter();
    let flags = handle.flags();
    if flags == 0 && handle.request().is_finished() {
        handle.set_flags(RELEASED);
        worker.slots.put_back(handle);
    } else if flags & (LENT | RELEASED) == 0 {
        if flags & AWAITED == 0 {
            handle.await_with::<OnlyStatus>(ptr::null(), ptr::null_mut());
        }
        handle.set_flags(AWAITED | how);
    }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_request_free(request: Handle) {
    let_go(request, RELEASED | SILENCED);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Handle) {
    let_go(request, RELEASED);
}

/// Calls back before it returns, and for this request alone.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: &Worker, request: Handle) {
    let mut worker = worker.enter();
    if request.request().is_finished() {
        return;
    }
    let callback = request.request().take_callback();
    // SAFETY: the request is this worker's.
    let is_canceled = unsafe { worker.engine.cancel_receive(request.place()) };
    match callback {
        // SAFETY: it has finished, and the engine no longer knows of its callback.
        Some(callback) if is_canceled => unsafe {
            (callback.function)(request.place(), callback.argument)
        },
        Some(callback) => request.request().set_callback(callback),
        None => {}
    }
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_request_check_status(request: Handle) -> i8 {
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Handle) -> c_int {
    (request.status() != UCS_INPROGRESS).into()
}

#[inline(always)]
fn test<T>(request: Handle, out: Option<Out<T>>, take: fn(ucp_tag_recv_info_t) -> T) -> i8 {
    let status = request.status();
    if let Some(out) = out.filter(|_| status != UCS_INPROGRESS) {
        out.write(take(request.info()));
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Handle, info: Option<Out<ucp_tag_recv_info_t>>) -> i8 {
    test(request, info, |info| info)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(
    request: Handle,
    info: Option<Out<ucp_tag_recv_info_t>>,
) -> i8 {
    test(request, info, |info| info)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Handle, length: Option<Out<usize>>) -> i8 {
    test(request, length, |info| info.length)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Handle, attributes: Masked<ucp_request_attr_t>) -> i8 {
    status_of("ucp_request_query", || {
        let _worker = request.worker().enter();
        let status = request.status();
        attributes.status().set(status);
        attributes.mem_type().set(UCS_MEMORY_TYPE_UNKNOWN);
        let Some(place) = attributes.debug_string().get() else { return Ok(()) };
        let room = required(attributes.debug_string_size().get(), "debug_string_size")?;
        // SAFETY: this thread has entered the worker, and does not run the engine meanwhile.
        let text = match (unsafe { request.request().in_progress() }, Status::from_code(status)) {
            (Some(operation), _) => format!("in progress, with {} bytes", operation.len),
            (None, Some(failure)) => format!("failed: {failure}"),
            (None, None) => format!("complete, with {} bytes", request.info().length),
        };
        let len =
            room.checked_sub(1).ok_or_else(|| error!(InvalidParam, "debug_string_size is 0"))?;
        let (len, place) = (len.min(text.len()), place.range(room).base);
        // SAFETY: the caller has that room.
        unsafe {
            place.copy_from_nonoverlapping(text.as_ptr(), len);
            place.add(len).write(0);
        }
        Ok(())
    })
}
