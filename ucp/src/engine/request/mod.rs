//! Requests as the engine sees them: built in place in memory that a front provides, and linked
//! by pointer, so that starting one allocates nothing.
//!
//! While a request is in progress, one [`Active`] owns it, and sits in exactly one queue or table.
//! Finishing consumes the `Active`, which is why every request has exactly one outcome.
#![allow(unsafe_code)]

mod queue;

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, Ordering};

pub(crate) use queue::Queue;
use smallvec::SmallVec;
use ucs::slab::Key;
use ucs::{Error, Status};
use uct::{Started, Ticket};

use super::{Sequel, Step};
use crate::data::Datatype;
use crate::memory::{Mapped, Pages, Pin, Unpacked, Window};

/// With the failures of [`Status`], the values of `ucs_status_t`.
pub(super) const OK: i8 = 0;
const IN_PROGRESS: i8 = 1;

/// What some requests keep alive until they finish.
#[derive(Default)]
pub(crate) struct Hold {
    /// The key of an operation on a peer's memory, and the part of it that a transport uses.
    pub(crate) key: Option<Arc<Unpacked>>,
    pub(crate) native: Option<Arc<uct::RemoteKey>>,
    /// The mapping that the buffer lies in.
    pub(crate) mapping: Option<Arc<Mapped>>,
    pub(crate) pins: SmallVec<[Pin; 1]>,
    /// Where the answer to a get comes from.
    pub(crate) window: Option<Arc<Window>>,
    pub(crate) pages: Option<Arc<Pages>>,
    /// The header of an active message.
    pub(crate) header: Vec<u8>,
}

/// A request's working state. What a short message touches comes first.
#[repr(C)]
pub(crate) struct Operation {
    pub(crate) tag: u64,
    /// The length of the message, which a receive's buffer may not hold.
    pub(crate) len: usize,
    /// The bytes moved so far.
    pub(crate) offset: usize,
    /// The peer's name for its side of the transfer, or what the step says.
    pub(crate) remote: u64,
    /// The last of its transport operations that was left pending.
    pub(crate) ticket: Ticket,
    /// The endpoint that it was started on.
    pub(crate) endpoint: Option<Key>,
    next: Option<NonNull<Request>>,
    /// What it will fail with, or has.
    pub(super) cause: Option<Error>,
    /// Whether `hold` is initialised.
    holds: bool,
    pub(crate) data: Datatype,
    pub(crate) step: Step,
    hold: MaybeUninit<Hold>,
}

impl Operation {
    /// The bytes of the message that a receive's buffer takes.
    #[inline]
    pub(crate) fn wanted(&self) -> usize {
        self.len.min(self.data.len())
    }

    #[inline]
    pub(crate) fn track(&mut self, started: Started) {
        if let Started::Pending(ticket) = started {
            self.ticket = ticket;
        }
    }

    /// Has it fail when it ends. The first cause stands.
    #[cold]
    pub(crate) fn doom(&mut self, cause: impl Into<Error>) {
        self.cause.get_or_insert_with(|| cause.into());
    }

    #[inline]
    pub(crate) fn is_doomed(&self) -> bool {
        self.cause.is_some()
    }

    /// The status that it is doomed to.
    pub(crate) fn fate(&self) -> Option<Status> {
        self.cause.as_ref().map(Error::status)
    }

    /// Lets it succeed after all, by other means.
    pub(crate) fn reprieve(&mut self) -> Option<Error> {
        self.cause.take()
    }

    /// Writes received bytes to its buffer. If that fails, the rest is still taken, and dropped.
    #[inline(always)]
    pub(crate) fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        if !self.is_doomed()
            && let Err(status) = self.data.unpack(offset, bytes)
        {
            self.doom_buffer(status);
        }
    }

    #[cold]
    pub(crate) fn doom_buffer(&mut self, status: Status) {
        self.doom(self.data.cause(status).context("the bytes of the buffer could not be copied"));
    }

    #[inline]
    pub(crate) fn hold(&mut self) -> &mut Hold {
        if !std::mem::replace(&mut self.holds, true) {
            self.hold.write(Hold::default());
        }
        // SAFETY: `holds` says that it is initialised.
        unsafe { self.hold.assume_init_mut() }
    }

    #[inline]
    pub(crate) fn held(&self) -> Option<&Hold> {
        // SAFETY: `holds` says that it is initialised.
        self.holds.then(|| unsafe { self.hold.assume_init_ref() })
    }

    /// Its buffer, and what it holds.
    pub(crate) fn split(&mut self) -> (&mut Datatype, &mut Hold) {
        self.hold();
        // SAFETY: that has initialised it.
        (&mut self.data, unsafe { self.hold.assume_init_mut() })
    }

    #[inline]
    pub(super) fn take_hold(&mut self) -> Option<Hold> {
        // SAFETY: it was initialised, and now counts as not.
        std::mem::take(&mut self.holds).then(|| unsafe { self.hold.assume_init_read() })
    }
}

/// Called once its request has finished, when no part of the engine is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Callback {
    pub(crate) function: unsafe fn(NonNull<Request>, *const ()),
    pub(crate) argument: *const (),
}

/// What follows when a request has finished.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Then {
    Nothing,
    Call(Callback),
    /// It is one of the engine's own.
    Continue(Sequel),
    /// A future waits for it. Unlike a callback, that does not keep it from being freed at once.
    Wake,
    /// It will never finish: it only stands in for one whose outcome a future has given.
    Spent,
}

#[repr(C)]
pub(crate) struct Request {
    /// Written last, and read without the worker.
    status: AtomicI8,
    then: Cell<Then>,
    operation: UnsafeCell<Operation>,
}

/// How a request ended.
pub(crate) struct Outcome {
    pub(crate) result: Result<(), Error>,
    pub(crate) tag: u64,
    pub(crate) len: usize,
}

impl Request {
    /// Builds a request at `place`.
    ///
    /// # Safety
    /// `place` is valid for a request, and stays so until that has finished and, if it has a
    /// callback, until the callback is called.
    #[inline(always)]
    pub(crate) unsafe fn start(place: NonNull<Self>, tag: u64, data: Datatype) -> Active {
        let (request, needs_finish) = (place.as_ptr(), data.needs_finish());
        // SAFETY: the caller vouches for `place`. Field by field, so that `hold` is not copied.
        unsafe {
            (&raw mut (*request).status).write(AtomicI8::new(IN_PROGRESS));
            (&raw mut (*request).then).write(Cell::new(Then::Nothing));
            let operation = UnsafeCell::raw_get(&raw const (*request).operation);
            (&raw mut (*operation).tag).write(tag);
            (&raw mut (*operation).len).write(data.len());
            (&raw mut (*operation).offset).write(0);
            (&raw mut (*operation).remote).write(0);
            (&raw mut (*operation).ticket).write(Ticket(0));
            (&raw mut (*operation).endpoint).write(None);
            (&raw mut (*operation).next).write(None);
            (&raw mut (*operation).cause).write(None);
            (&raw mut (*operation).holds).write(false);
            (&raw mut (*operation).data).write(data);
            (&raw mut (*operation).step).write(Step::Receive);
        }
        let mut request = Active(place);
        if needs_finish {
            // Only a request that holds something is finished with care.
            request.hold();
        }
        request
    }

    #[inline(always)]
    pub(crate) fn is_finished(&self) -> bool {
        // Pairs with the store in `Active::publish`.
        self.status.load(Ordering::Acquire) != IN_PROGRESS
    }

    /// Sets the callback of a front's request that has not finished.
    pub(crate) fn set_callback(&self, callback: Callback) {
        self.then.set(Then::Call(callback));
    }

    /// What follows when it has finished. A front may change that until then.
    pub(crate) fn then(&self) -> &Cell<Then> {
        &self.then
    }

    /// Takes back the callback of a front's request that has not finished.
    #[cfg(feature = "capi")]
    pub(crate) fn take_callback(&self) -> Option<Callback> {
        let Then::Call(callback) = self.then.replace(Then::Nothing) else { return None };
        Some(callback)
    }

    /// Its status as a `ucs_status_t`.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) fn code(&self) -> i8 {
        // Pairs with the store in `Active::publish`.
        self.status.load(Ordering::Acquire)
    }

    /// The tag and the length of its message.
    ///
    /// # Safety
    /// It has finished.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) unsafe fn extent(&self) -> (u64, usize) {
        let operation = self.operation.get();
        // SAFETY: nothing writes these any more.
        unsafe { ((*operation).tag, (*operation).len) }
    }

    /// The state of a request that has not finished.
    ///
    /// # Safety
    /// The engine does not run while the result is in use.
    pub(crate) unsafe fn in_progress(&self) -> Option<&Operation> {
        // SAFETY: the request's `Active` is at rest.
        (!self.is_finished()).then(|| unsafe { &*self.operation.get() })
    }

    /// The request then holds nothing to drop.
    ///
    /// # Safety
    /// It has finished, and no callback is still to be called.
    #[inline(always)]
    pub(crate) unsafe fn take_outcome(&self) -> Outcome {
        // SAFETY: its `Active` is gone, so nothing else refers to the operation.
        let operation = unsafe { &mut *self.operation.get() };
        // Relaxed: `is_finished` has acquired it.
        let result = match self.status.load(Ordering::Relaxed) {
            OK => Ok(()),
            code => Err(operation.cause.take().unwrap_or_else(|| status_of(code).into())),
        };
        Outcome { result, tag: operation.tag, len: operation.len }
    }
}

fn status_of(code: i8) -> Status {
    Status::from_code(code).unwrap_or(Status::Io)
}

/// The one handle to a request in progress. Dropping it would leave the request waiting for ever.
#[must_use]
pub(crate) struct Active(NonNull<Request>);

impl Active {
    #[inline]
    pub(crate) fn is(&self, request: NonNull<Request>) -> bool {
        self.0 == request
    }

    pub(super) fn address(&self) -> usize {
        self.0.addr().get()
    }

    #[inline(always)]
    pub(super) fn then(&self) -> &Cell<Then> {
        // SAFETY: `start` was promised that the request outlives its `Active`.
        unsafe { &self.0.as_ref().then }
    }

    /// Whether it has not failed, and holds nothing to let go of.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        !self.holds && self.cause.is_none()
    }

    /// Whether a finisher can finish it, if it has not failed.
    #[inline(always)]
    pub(crate) fn ends_simply(&self) -> bool {
        !self.holds && matches!(self.then().get(), Then::Nothing | Then::Call(_))
    }

    #[inline(always)]
    pub(super) fn into_place(self) -> NonNull<Request> {
        self.0
    }

    /// Finishes one that [ends simply](Self::ends_simply) and has not failed, ahead of any whose
    /// callback is queued. Its own callback is to be called once the engine is no longer borrowed.
    #[cfg(feature = "capi")]
    #[inline(always)]
    pub(crate) fn finish_now(self) -> impl FnOnce() {
        let (then, place) = (self.then().get(), self.0);
        self.publish(OK, None);
        move || {
            if let Then::Call(Callback { function, argument }) = then {
                // SAFETY: the request has finished, and this is its callback's only call.
                unsafe { function(place, argument) };
            }
        }
    }

    /// Finishes it. One whose callback is to wait is given `callbacks`, which keep it until then.
    #[inline(always)]
    pub(super) fn publish(self, status: i8, callbacks: Option<&mut Queue>) {
        let place = self.0;
        if let Some(callbacks) = callbacks {
            callbacks.push(self);
        }
        // SAFETY: the request lives until this store at least. Pairs with `is_finished`, after
        // which the owner of a request with no callback may free it.
        unsafe { (*place.as_ptr()).status.store(status, Ordering::Release) };
    }
}

impl Deref for Active {
    type Target = Operation;

    #[inline(always)]
    fn deref(&self) -> &Operation {
        // SAFETY: the request outlives its `Active`, which alone reaches the operation while the
        // engine runs.
        unsafe { &*self.0.as_ref().operation.get() }
    }
}

impl DerefMut for Active {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Operation {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.as_ref().operation.get() }
    }
}
