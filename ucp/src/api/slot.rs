//! The memory of a Rust request: the buffer that it owns, then the engine's part.
//!
//! The buffer is in the worker's pool and not in the user's handle, so forgetting the handle
//! only leaks, and moving it moves nothing that the engine points to.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::shared::{SPENT, Shared};
use super::waiters::Seat;
use super::{RecvBuffer, SendBuffer};
use crate::data::Datatype;
use crate::engine::{Active, Callback, Outcome, Request, Then, Topic};
use crate::memory::Mapped;

/// Holds a buffer's handle. A larger one, such as a long array, is boxed.
#[repr(C, align(16))]
struct Storage(MaybeUninit<[u8; 64]>);

#[repr(C)]
pub(super) struct Slot {
    storage: Storage,
    request: Request,
}

const _: () =
    assert!(size_of::<Slot>() <= 448, "a request takes seven cache lines, and most use four");

const fn fits_inline<B>() -> bool {
    size_of::<B>() <= size_of::<Storage>() && align_of::<B>() <= align_of::<Storage>()
}

#[inline(always)]
fn storage_of<T>(slot: NonNull<Slot>) -> *mut T {
    slot.as_ptr().wrapping_byte_add(std::mem::offset_of!(Slot, storage)).cast()
}

#[inline(always)]
fn request_of(slot: NonNull<Slot>) -> NonNull<Request> {
    // SAFETY: the field is within the slot.
    unsafe { slot.byte_add(std::mem::offset_of!(Slot, request)).cast() }
}

/// # Safety
/// The slot holds a `B`, which nothing will use there again.
#[inline(always)]
unsafe fn take_buffer<B>(slot: NonNull<Slot>) -> B {
    // SAFETY: `Handle::start` wrote it this way, and the caller says that it is still there.
    unsafe {
        if fits_inline::<B>() {
            storage_of::<B>(slot).read()
        } else {
            *Box::from_raw(storage_of::<*mut B>(slot).read())
        }
    }
}

/// Takes the buffer out of a slot, and returns the slot to its pool.
///
/// # Safety
/// The slot is `worker`'s and holds a `B`, and neither the engine nor a handle will use it again.
#[inline(always)]
unsafe fn vacate<B>(worker: &Shared, slot: NonNull<Slot>) -> B {
    // SAFETY: the caller makes the same promise.
    let buffer = unsafe { take_buffer(slot) };
    // SAFETY: the slot came from this pool and is now unused.
    unsafe { worker.pool.put_back(slot.cast()) };
    buffer
}

/// The callback of a request whose handle was dropped.
///
/// # Safety
/// It has finished, in a slot of `worker` that holds a `B`.
unsafe fn discard<B>(request: NonNull<Request>, worker: *const ()) {
    // SAFETY: the request has finished and is in a slot that holds a `B`. Only its worker calls
    // this, so that is alive.
    unsafe {
        drop(request.as_ref().take_outcome());
        let slot = request.byte_sub(std::mem::offset_of!(Slot, request)).cast();
        drop(vacate::<B>(&*worker.cast(), slot));
    }
}

/// Frees a slot whose request never started, because the user's code panicked.
struct Unstarted<'a, B>(&'a Shared, NonNull<Slot>, PhantomData<B>);

impl<B> Drop for Unstarted<'_, B> {
    fn drop(&mut self) {
        // SAFETY: the slot holds a `B`, and nothing else knows of it.
        drop(unsafe { vacate::<B>(self.0, self.1) });
    }
}

/// A mapping of another context means nothing to this one's domains, and counts as plain memory.
#[inline(always)]
fn holding(worker: &Shared, mut request: Active, mapping: Option<Arc<Mapped>>) -> Active {
    if let Some(mapping) = mapping.filter(|mapping| mapping.is_of(&worker.context)) {
        request.hold().mapping = Some(mapping);
    }
    request
}

/// The user's side of a request that owns a `B`.
pub(super) struct Handle<B: 'static> {
    slot: NonNull<Slot>,
    pub(super) worker: Rc<Shared>,
    buffer: PhantomData<B>,
}

impl<B> Handle<B> {
    /// Moves `buffer` to where it will stay, and builds a request on the memory that `describe`
    /// finds in it. The caller gives the request to the engine.
    #[inline(always)]
    pub(super) fn start(
        worker: &Rc<Shared>,
        tag: u64,
        buffer: B,
        describe: unsafe fn(&mut B) -> Datatype,
    ) -> (Self, Active) {
        let slot = worker.pool.take().cast::<Slot>();
        // SAFETY: the slot is ours, and its storage has the size and alignment of what it gets.
        let place = unsafe {
            if fits_inline::<B>() {
                storage_of::<B>(slot).write(buffer);
                storage_of::<B>(slot)
            } else {
                let boxed = Box::into_raw(Box::new(buffer));
                storage_of::<*mut B>(slot).write(boxed);
                boxed
            }
        };
        let guard = Unstarted::<B>(worker, slot, PhantomData);
        // SAFETY: the buffer is not touched again until the request has finished.
        let data = unsafe { describe(&mut *place) };
        std::mem::forget(guard);
        // SAFETY: the slot is vacated only after that, and the pool leaks a slot that never is.
        let request = unsafe { Request::start(request_of(slot), tag, data) };
        (Self { slot, worker: worker.clone(), buffer: PhantomData }, request)
    }

    /// Starts a request that sends from `buffer`.
    #[inline(always)]
    pub(super) fn sending(worker: &Rc<Shared>, tag: u64, buffer: B) -> (Self, Active)
    where
        B: SendBuffer,
    {
        let mapping = buffer.mapped().map(|range| range.mapped.clone());
        let (handle, request) = Self::start(worker, tag, buffer, B::source);
        (handle, holding(worker, request, mapping))
    }

    /// Starts a request that receives into `buffer`.
    #[inline(always)]
    pub(super) fn receiving(worker: &Rc<Shared>, tag: u64, buffer: B) -> (Self, Active)
    where
        B: RecvBuffer,
    {
        let mapping = buffer.mapped().map(|range| range.mapped.clone());
        let (handle, request) = Self::start(worker, tag, buffer, B::sink);
        (handle, holding(worker, request, mapping))
    }

    #[inline(always)]
    fn request(&self) -> &Request {
        // SAFETY: the slot has a request for as long as it has a handle.
        unsafe { request_of(self.slot).as_ref() }
    }

    /// Makes progress until the request has finished or `timeout` has passed, and says which.
    pub(super) fn wait_for(&self, timeout: Duration) -> bool {
        self.is_finished()
            || self.worker.progress_until(Instant::now().checked_add(timeout), self.request())
    }

    #[inline(always)]
    pub(super) fn is_finished(&self) -> bool {
        self.request().is_finished()
    }

    /// Cancels the request if it is a receive that has taken nothing, and says whether it was.
    pub(super) fn cancel(&self) -> bool {
        // The engine is busy only if a generic datatype has used the worker, and is unwinding.
        !self.worker.engine.is_borrowed()
            // SAFETY: the request is this worker's, and lives as long as its handle.
            && unsafe { self.worker.engine.borrow_mut().cancel_receive(request_of(self.slot)) }
    }

    pub(super) fn cancel_send(&self) {
        // SAFETY: as for `cancel`.
        self.worker.with_engine(|engine| unsafe { engine.cancel_send(request_of(self.slot)) });
    }

    /// Makes progress until the request has finished, and takes it apart.
    #[inline(always)]
    pub(super) fn wait(self) -> (Outcome, B) {
        if !self.is_finished() {
            self.worker.progress_until(None, self.request());
        }
        let this = ManuallyDrop::new(self);
        // SAFETY: the request has finished and has no callback. `this` is not dropped, so its
        // fields are taken once.
        unsafe {
            let outcome = this.request().take_outcome();
            let worker = std::ptr::read(&this.worker);
            (outcome, vacate(&worker, this.slot))
        }
    }

    /// A request has one owner, and so its topic one seat.
    fn seat(&self) -> Seat {
        Seat { topic: Topic::Finished(request_of(self.slot).addr().get()), number: 0 }
    }

    /// Ready when the request has finished.
    pub(super) fn poll_finished(&self, context: &Context<'_>) -> Poll<()> {
        let then = self.request().then();
        assert!(!matches!(then.get(), Then::Spent), "{SPENT}");
        let find = || self.is_finished().then_some(());
        self.worker.poll((context, self.seat()), find, || then.set(Then::Wake))
    }

    /// Like [`wait`](Self::wait), but it must leave a handle behind. That gets a request that never
    /// finishes, so the paths of finished requests need no check for it.
    pub(super) fn poll(&mut self, context: &Context<'_>) -> Poll<(Outcome, B)> {
        ready!(self.poll_finished(context));
        // SAFETY: the request has finished and has no callback. Being spent, the slot is known to
        // hold no buffer, and the engine never gets its new request.
        unsafe {
            let taken = (self.request().take_outcome(), take_buffer(self.slot));
            let _never_started = Request::start(request_of(self.slot), 0, Datatype::EMPTY);
            self.request().then().set(Then::Spent);
            Poll::Ready(taken)
        }
    }
}

/// The buffer is in the slot, and is never pinned.
impl<B> Unpin for Handle<B> {}

impl<B> Drop for Handle<B> {
    fn drop(&mut self) {
        let worker = Rc::as_ptr(&self.worker).cast();
        // A waker is dropped last, since it may make progress.
        let _waker = match self.request().then().get() {
            _ if self.is_finished() => None,
            // SAFETY: the slot holds nothing, and this was its handle.
            Then::Spent => return unsafe { self.worker.pool.put_back(self.slot.cast()) },
            Then::Wake => self.worker.waiters.leave(self.seat()),
            _ => None,
        };
        if self.is_finished() || self.cancel() {
            // SAFETY: it has finished, has no callback, and this was its handle.
            unsafe { discard::<B>(request_of(self.slot), worker) };
        } else {
            self.request().set_callback(Callback { function: discard::<B>, argument: worker });
        }
    }
}

/// Runs a request on borrowed memory to its end, even if the user's code unwinds meanwhile.
///
/// # Safety
/// `memory` is valid for the request that `submit` starts, until this returns.
pub(super) unsafe fn run_borrowed(
    worker: &Rc<Shared>,
    tag: u64,
    memory: uct::IoVec,
    submit: impl FnOnce(Active),
) -> Outcome {
    struct Drain<'a>(&'a Handle<uct::IoVec>);

    impl Drop for Drain<'_> {
        fn drop(&mut self) {
            // A busy engine has refused the request, with the panic that is unwinding.
            if !self.0.worker.engine.is_borrowed() && !self.0.is_finished() && !self.0.cancel() {
                self.0.worker.progress_until(None, self.0.request());
            }
        }
    }

    // SAFETY: the request finishes before this function is left, by `Drain` if need be.
    let (handle, request) =
        Handle::start(worker, tag, memory, |m| unsafe { Datatype::contiguous(*m) });
    let drain = Drain(&handle);
    submit(request);
    worker.progress_until(None, handle.request());
    drop(drain);
    handle.wait().0
}
