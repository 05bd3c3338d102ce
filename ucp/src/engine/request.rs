//! Requests as the engine sees them: built in place in memory that a front provides, and linked
//! by pointer, so that starting one allocates nothing.
//!
//! While a request is in progress, one [`Active`] owns it, and sits in exactly one queue or table.
//! Finishing consumes the `Active`, which is why every request has exactly one outcome.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicI8, Ordering};

use ucs::{Error, Status};
use uct::{Region, RemoteKey, Ticket};

use super::Datatype;
use crate::protocol::Protocol;

/// With the failures of [`Status`], the values of `ucs_status_t`.
const OK: i8 = 0;
const IN_PROGRESS: i8 = 1;

/// What a request does or waits for next.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    /// A receive waits for a message to match it.
    Posted { mask: u64 },
    /// A receive waits for the rest of an eager message, or has not started.
    Receive,
    /// A receive reads from the sender's memory.
    Get { address: u64 },
    /// A receive is to ask for its payload.
    Pull,
    /// A receive waits for the payload that it asked for.
    AwaitData,
    /// A receive has its payload, and is to tell the sender.
    Acknowledge,
    /// A send is to go eagerly.
    Eager,
    /// A send is to go eagerly and ask for an acknowledgement.
    EagerSync,
    /// A send is to be announced.
    Announce(Protocol),
    /// A send waits for an acknowledgement, or for a pull if it was announced.
    AwaitReceiver { announced: bool },
    /// A send streams its first `len` bytes.
    Stream { len: usize },
}

/// Access to the sender's memory, for the length of a rendezvous.
pub(crate) enum Grant {
    Given { _region: Region },
    Taken(Rc<RemoteKey>),
}

/// A request's working state.
pub(crate) struct Operation {
    pub(crate) tag: u64,
    /// The length of the message, which a receive's buffer may not hold.
    pub(crate) len: usize,
    pub(crate) data: Datatype,
    pub(crate) step: Step,
    /// The bytes moved so far.
    pub(crate) offset: usize,
    /// The peer's name for its side of the transfer.
    pub(crate) remote: u64,
    /// The last of its transport operations that was left pending.
    pub(crate) ticket: Ticket,
    pub(crate) grant: Option<Grant>,
    next: Option<NonNull<Request>>,
    cause: Option<Error>,
}

impl Operation {
    /// The bytes of the message that a receive's buffer takes.
    #[inline]
    pub(crate) fn wanted(&self) -> usize {
        self.len.min(self.data.len())
    }
}

/// Called once its request has finished, when no part of the engine is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Callback {
    pub(crate) function: unsafe fn(NonNull<Request>, *const ()),
    pub(crate) argument: *const (),
}

#[repr(C)]
pub(crate) struct Request {
    /// Written last, and read without the worker.
    status: AtomicI8,
    callback: Cell<Option<Callback>>,
    operation: UnsafeCell<Operation>,
}

impl Request {
    /// Builds a request at `place`.
    ///
    /// # Safety
    /// `place` is valid for a request, and stays so until that has finished and, if it has a
    /// callback, until the callback is called.
    #[inline(always)]
    pub(crate) unsafe fn start(place: NonNull<Self>, tag: u64, data: Datatype) -> Active {
        let operation = Operation {
            tag,
            len: data.len(),
            data,
            step: Step::Receive,
            offset: 0,
            remote: 0,
            ticket: Ticket(0),
            grant: None,
            next: None,
            cause: None,
        };
        let (status, callback) = (AtomicI8::new(IN_PROGRESS), Cell::new(None));
        // SAFETY: the caller vouches for `place`.
        unsafe { place.write(Self { status, callback, operation: UnsafeCell::new(operation) }) };
        Active(place)
    }

    #[inline(always)]
    pub(crate) fn is_finished(&self) -> bool {
        // Pairs with the store in `Finished::publish`.
        self.status.load(Ordering::Acquire) != IN_PROGRESS
    }

    /// Sets the callback of a request that has not finished.
    pub(crate) fn set_callback(&self, callback: Callback) {
        self.callback.set(Some(callback));
    }

    /// The tag and mask of an unmatched receive.
    ///
    /// # Safety
    /// The engine is not in the middle of a call.
    pub(crate) unsafe fn posted_for(&self) -> Option<(u64, u64)> {
        // SAFETY: the request's `Active`, if it has one, is at rest.
        let operation = unsafe { &*self.operation.get() };
        match operation.step {
            Step::Posted { mask } if !self.is_finished() => Some((operation.tag, mask)),
            _ => None,
        }
    }

    /// The result, and the message's tag and length. The request then holds nothing to drop.
    ///
    /// # Safety
    /// It has finished, and no callback is still to be called.
    #[inline(always)]
    pub(crate) unsafe fn take_outcome(&self) -> (Result<(), Error>, u64, usize) {
        // SAFETY: its `Active` is gone, so nothing else refers to the operation.
        let operation = unsafe { &mut *self.operation.get() };
        // Relaxed: `is_finished` has acquired it.
        let result = match self.status.load(Ordering::Relaxed) {
            OK => Ok(()),
            _ => Err(operation.cause.take().unwrap_or(Status::Io.into())),
        };
        (result, operation.tag, operation.len)
    }
}

/// The one handle to a request in progress. Dropping it would leave the request waiting for ever.
#[must_use]
pub(crate) struct Active(NonNull<Request>);

impl Active {
    pub(crate) fn is(&self, request: NonNull<Request>) -> bool {
        self.0 == request
    }

    #[inline(always)]
    fn request(&self) -> &Request {
        // SAFETY: `start` was promised that the request outlives its `Active`.
        unsafe { self.0.as_ref() }
    }
}

impl Deref for Active {
    type Target = Operation;

    #[inline(always)]
    fn deref(&self) -> &Operation {
        // SAFETY: only the one `Active` reaches the operation while the engine runs.
        unsafe { &*self.request().operation.get() }
    }
}

impl DerefMut for Active {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Operation {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.request().operation.get() }
    }
}

/// Requests, oldest first.
#[derive(Default)]
pub(crate) struct Queue(Option<(NonNull<Request>, NonNull<Request>)>);

impl Queue {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn push(&mut self, mut request: Active) {
        request.next = None;
        match &mut self.0 {
            None => self.0 = Some((request.0, request.0)),
            // The queue owns its requests, so it may stand in for their `Active`s.
            Some((_, last)) => Active(std::mem::replace(last, request.0)).next = Some(request.0),
        }
    }

    #[inline]
    pub(crate) fn push_front(&mut self, mut request: Active) {
        request.next = self.0.map(|(first, _)| first);
        self.0 = Some((request.0, self.0.map_or(request.0, |(_, last)| last)));
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Active> {
        self.pop_if(|_| true)
    }

    #[inline]
    pub(crate) fn pop_if(&mut self, wanted: impl FnOnce(&Operation) -> bool) -> Option<Active> {
        let (first, last) = self.0?;
        let first = Some(Active(first)).filter(|first| wanted(first))?;
        self.0 = first.next.map(|next| (next, last));
        Some(first)
    }
}

/// Finishes requests, and holds those whose callbacks have yet to be called.
#[derive(Default)]
pub(crate) struct Finished(Queue);

impl Finished {
    #[inline(never)]
    pub(crate) fn add(&mut self, mut request: Active, result: Result<(), Error>) {
        // Revokes the peer's access before the buffer is handed back.
        request.grant = None;
        let status = match result {
            Ok(()) => OK,
            Err(error) => request.cause.insert(error).status().code(),
        };
        let place = request.0;
        if request.request().callback.get().is_some() {
            self.0.push(request);
        }
        Self::publish(Active(place), status);
    }

    /// Finishes a request that has done its work: a receive is truncated if its buffer was short.
    #[inline(always)]
    pub(crate) fn succeed(&mut self, request: Active) {
        let fitted = request.len <= request.data.len();
        if fitted && request.grant.is_none() && request.request().callback.get().is_none() {
            Self::publish(request, OK);
        } else {
            self.add(request, if fitted { Ok(()) } else { Err(Status::Truncated.into()) });
        }
    }

    #[inline(always)]
    fn publish(Active(place): Active, status: i8) {
        // SAFETY: the request lives until this store at least. Pairs with `is_finished`, after
        // which the owner of a request with no callback may free it.
        unsafe { (*place.as_ptr()).status.store(status, Ordering::Release) };
    }

    #[inline(always)]
    pub(crate) fn has_callbacks(&self) -> bool {
        !self.0.is_empty()
    }

    /// The next callback, to be called once the engine is no longer borrowed.
    pub(crate) fn next_callback(&mut self) -> Option<impl FnOnce() + use<>> {
        let request = self.0.pop()?;
        let Callback { function, argument } = request.request().callback.take()?;
        // SAFETY: the request has finished, and this is its callback's only call.
        Some(move || unsafe { function(request.0, argument) })
    }
}
