//! The memory of a request: our part, and then the client's bytes, at which its handle points.
//!
//! It comes from the worker's pool, or from the client, which then gives the end of our part.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::mem::offset_of;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use super::abi::{Opaque, Param, RequestHook, UCS_INPROGRESS};
use super::args::StatusPtr;
use super::worker::{Entered, Worker};
use crate::engine::Request;

/// The engine is to call back. Until it has, the client does not see the request as complete.
pub(super) const AWAITED: u8 = 1;
/// The client has let go of it, and with `SILENCED` wants no callback either.
pub(super) const RELEASED: u8 = 1 << 1;
pub(super) const SILENCED: u8 = 1 << 2;
/// Its memory is the client's.
pub(super) const LENT: u8 = 1 << 3;

#[repr(C)]
struct Slot {
    head: Head,
    request: Request,
}

pub(super) struct Head {
    /// Changed only by a thread that has entered the worker.
    flags: AtomicU8,
    worker: NonNull<Worker>,
    /// For the callback. In a free slot it is the handle of the next.
    pub(super) user_data: Cell<Opaque>,
}

/// The client's bytes are aligned as `malloc`'s are.
pub(super) const CLIENT_OFFSET: usize = size_of::<Slot>().next_multiple_of(16);
const _: () = assert!(align_of::<Slot>() <= 8, "a client aligns its own requests to a word");

/// A request that has been started, and whose memory has not been freed.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Handle(NonNull<u8>);

impl Handle {
    /// # Safety
    /// The client has lent the [`CLIENT_OFFSET`] bytes before `end`.
    #[inline(always)]
    unsafe fn lent(end: NonNull<u8>, worker: &Worker) -> Self {
        let head = Head { flags: LENT.into(), worker: worker.into(), user_data: Cell::default() };
        // SAFETY: the caller vouches for the memory.
        unsafe { Self(end).slot().cast().write(head) };
        Self(end)
    }

    /// # Safety
    /// `request` is what [`place`](Self::place) gave.
    #[inline(always)]
    pub(super) unsafe fn of(request: NonNull<Request>) -> Self {
        // SAFETY: that is the end of its slot.
        Self(unsafe { request.byte_add(CLIENT_OFFSET - offset_of!(Slot, request)) }.cast())
    }

    #[inline(always)]
    fn slot(self) -> NonNull<Slot> {
        // SAFETY: a slot lies before every handle.
        unsafe { self.0.sub(CLIENT_OFFSET) }.cast()
    }

    #[inline(always)]
    pub(super) fn place(self) -> NonNull<Request> {
        // SAFETY: the field is within the slot.
        unsafe { self.slot().byte_add(offset_of!(Slot, request)) }.cast()
    }

    #[inline(always)]
    pub(super) fn head(&self) -> &Head {
        // SAFETY: it was written when the slot was made or lent.
        unsafe { self.slot().cast().as_ref() }
    }

    #[inline(always)]
    pub(super) fn request(&self) -> &Request {
        // SAFETY: it is started before anything looks at it.
        unsafe { self.place().as_ref() }
    }

    #[inline(always)]
    pub(super) fn worker<'a>(self) -> &'a Worker {
        // SAFETY: a request is not used after its worker has been destroyed.
        unsafe { self.head().worker.as_ref() }
    }

    #[inline(always)]
    pub(super) fn flags(self) -> u8 {
        // Pairs with `set_flags`, so that a thread that polls sees what the request has done.
        self.head().flags.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub(super) fn set_flags(self, flags: u8) {
        // Pairs with `flags`.
        self.head().flags.store(flags, Ordering::Release);
    }

    /// Any thread may ask.
    #[inline(always)]
    pub(super) fn status(self) -> i8 {
        if self.flags() & AWAITED != 0 { UCS_INPROGRESS } else { self.request().code() }
    }
}

impl From<Handle> for StatusPtr {
    #[inline(always)]
    fn from(handle: Handle) -> Self {
        Self(handle.0.as_ptr().cast())
    }
}

impl StatusPtr {
    /// The request that an operation has returned, if it has.
    #[inline(always)]
    pub(super) fn request(self) -> Option<Handle> {
        NonNull::new(self.0.cast()).filter(|_| self.code() == UCS_INPROGRESS).map(Handle)
    }
}

/// The client's bytes in each request of a pool. They keep their contents from use to use.
#[derive(Clone, Copy)]
pub(super) struct ClientArea {
    pub(super) size: usize,
    pub(super) init: RequestHook,
    pub(super) cleanup: RequestHook,
}

/// A worker's pool. It grows to the most requests that have been in use at once.
pub(super) struct Slots {
    free: Option<Handle>,
    all: Vec<Handle>,
    client_area: ClientArea,
    layout: Layout,
}

impl Slots {
    pub(super) fn new(client_area: ClientArea) -> Self {
        let layout = Layout::from_size_align(CLIENT_OFFSET + client_area.size, 64);
        Self {
            free: None,
            all: Vec::new(),
            client_area,
            layout: layout.expect("its size is bounded"),
        }
    }

    /// For a slot of this pool that neither the engine nor the client will use again.
    #[inline(always)]
    pub(super) fn put_back(&mut self, handle: Handle) {
        let next = self.free.replace(handle);
        handle.head().user_data.set(next.map_or(StatusPtr::DONE, StatusPtr::from).0);
    }
}

impl Entered<'_> {
    /// The memory that the client lends, or else a free slot, and its flags.
    #[inline(always)]
    pub(super) fn find_slot(&mut self, param: Param) -> Option<(Handle, u8)> {
        if let Some(end) = param.request().get().and_then(|end| NonNull::new(end.cast())) {
            // SAFETY: that is what the field means.
            return Some((unsafe { Handle::lent(end, self.0) }, LENT));
        }
        let handle = self.slots.free?;
        self.slots.free = NonNull::new(handle.head().user_data.get().cast()).map(Handle);
        Some((handle, 0))
    }

    #[cold]
    pub(super) fn make_slot(&mut self) -> Handle {
        let layout = self.slots.layout;
        // SAFETY: the layout's size is not zero.
        let slot = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })
            .unwrap_or_else(|| alloc::handle_alloc_error(layout));
        // SAFETY: it is ours, and at least that long.
        let handle = unsafe { Handle::lent(slot.add(CLIENT_OFFSET), self.0) };
        handle.set_flags(0);
        self.slots.all.push(handle);
        if let Some(init) = self.slots.client_area.init {
            init(StatusPtr::from(handle).0);
        }
        handle
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        for &handle in &self.all {
            if let Some(cleanup) = self.client_area.cleanup {
                cleanup(StatusPtr::from(handle).0);
            }
            // SAFETY: `make_slot` allocated it so. The engine has shut down, and left nothing in it.
            unsafe { alloc::dealloc(handle.slot().as_ptr().cast(), self.layout) };
        }
    }
}
