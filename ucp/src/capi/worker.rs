//! Workers: their life, their lock and their addresses.

use std::cell::{Cell, UnsafeCell};
use std::fmt::Write;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use rustc_hash::FxHashMap;
use ucs::slab::Key;
use ucs::sys::{ChildHook, Origin};
use ucs::{Result, error};
use uct::Scope;

use super::abi::*;
use super::am::Inbound;
use super::args::{Out, Packed, Stream, name_from, status_of};
use super::context::Context;
use super::endpoint::Endpoint;
use super::listener::Listener;
use super::lock::Lock;
use super::progress::Sleep;
use super::request::MAX_DESCRIPTION;
use super::slot::Slots;
use crate::address::{Card, FORMAT};
use crate::engine::{Engine, Options};

/// MPICH copies this many bytes of an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

/// A `ucp_worker_h`.
pub(super) struct Worker {
    /// Threads may call at the same time, and so it has to be locked. A child of `fork` finds it
    /// set, which brings the child's first call to [`acquire`](Self::acquire).
    pub(super) is_shared: Cell<bool>,
    fork_hook: Option<ChildHook>,
    origin: Origin,
    inner: UnsafeCell<Inner>,
    lock: Lock,
    pub(super) context: Context,
    pub(super) sleep: Option<Sleep>,
    pub(super) max_am_header: usize,
    pub(super) client_id: u64,
    thread_mode: u32,
    name: Name,
}

/// What only the thread that has entered a worker may touch.
pub(super) struct Inner {
    pub(super) engine: Engine,
    pub(super) slots: Slots,
    pub(super) inbound: Inbound,
    /// Each is a box that the client has a pointer to.
    pub(super) endpoints: FxHashMap<Key, NonNull<Endpoint>>,
    pub(super) listeners: Vec<NonNull<Listener>>,
    /// Another thread may be asleep on its descriptor.
    pub(super) is_armed: bool,
    pub(super) is_in_handler: bool,
}

impl Inner {
    fn new(engine: Engine, context: &Context, am_alignment: usize) -> Result<Self> {
        Ok(Self {
            inbound: Inbound::new(am_alignment)?,
            engine,
            slots: Slots::new(context.client_area),
            endpoints: FxHashMap::default(),
            listeners: Vec::new(),
            is_armed: false,
            is_in_handler: false,
        })
    }
}

/// This thread's turn at a worker. The client's callbacks enter it again, so no reference that
/// came from this is kept across a call to one.
pub(super) struct Entered<'a>(pub(super) &'a Worker);

impl Worker {
    #[inline(always)]
    pub(super) fn enter(&self) -> Entered<'_> {
        if self.is_shared.get() {
            self.acquire();
        }
        Entered(self)
    }

    /// Enters a worker that needs no lock, and so has nothing to do on leaving either.
    ///
    /// Each common call then tries a few instructions of its own, and leaves the rest to an
    /// `extern "C"` function that it can jump to with its arguments in place.
    #[inline(always)]
    pub(super) fn unlocked(&self) -> Option<ManuallyDrop<Entered<'_>>> {
        (!self.is_shared.get()).then(|| ManuallyDrop::new(Entered(self)))
    }

    #[cold]
    #[inline(never)]
    extern "C" fn acquire(&self) {
        if self.origin.is_inherited() { self.start_afresh() } else { self.lock.lock() }
    }

    /// Another thread of the parent may have been in the middle of any call. So a child leaks all
    /// that is inside, and its calls find a worker with no endpoint and no transport.
    fn start_afresh(&self) {
        let options = Options { wakeup: false, terse: true };
        let engine = Engine::assemble(&self.context.core, options, Default::default());
        let inner = engine.and_then(|engine| Inner::new(engine, &self.context, 1));
        // SAFETY: of those who had entered, only this thread is left, and it is in a callback.
        unsafe { self.inner.get().write(inner.expect("nothing is opened for it")) };
        self.is_shared.set(false);
    }

    /// # Safety
    /// This thread has acquired it once more than it has released it.
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn release(&self) {
        if !self.origin.is_inherited() {
            // SAFETY: the caller vouches for it.
            unsafe { self.lock.unlock() };
        }
    }

    pub(super) fn pack_address(&self, flags: u32) -> Result<(Packed, usize)> {
        let engine = &self.enter().engine;
        let address = if flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY == 0 {
            engine.address.clone()
        } else {
            engine.card.pack_only(|index| engine.interfaces[index].device().scope == Scope::Network)
        };
        Ok((Packed::copy_of(address.as_bytes(), ADDRESS_ROOM)?, address.as_bytes().len()))
    }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.is_shared.get() {
            // SAFETY: `enter` acquired it.
            unsafe { self.0.release() };
        }
    }
}

impl Deref for Entered<'_> {
    type Target = Inner;

    #[inline(always)]
    fn deref(&self) -> &Inner {
        // SAFETY: the lock or the thread mode keeps other threads out, and whoever entered before
        // on this thread is in a callback, and keeps no reference.
        unsafe { &*self.0.inner.get() }
    }
}

impl DerefMut for Entered<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Inner {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.0.inner.get() }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: &Context,
    params: Masked<ucp_worker_params_t>,
    worker: Out<*mut Worker>,
) -> i8 {
    status_of("ucp_worker_create", || {
        let thread_mode = params.thread_mode().get().unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(error!(InvalidParam, "there is no thread mode {thread_mode}"));
        }
        let wakeup = context.features & UCP_FEATURE_WAKEUP != 0;
        let engine = Engine::new(&context.core, Options { wakeup, terse: true })?;
        let made = Box::into_raw(Box::new(Worker {
            is_shared: Cell::new(thread_mode == UCS_THREAD_MODE_MULTI),
            fork_hook: None,
            origin: Origin::here(),
            lock: Lock::INIT,
            context: context.clone(),
            sleep: wakeup.then(|| Sleep::new(&engine, params)).transpose()?,
            max_am_header: engine.max_am_header(),
            client_id: params.client_id().get().unwrap_or(0),
            thread_mode,
            name: name_from(params.name().get(), "ucp_worker", engine.card.identity.worker as u64),
            inner: UnsafeCell::new(Inner::new(
                engine,
                context,
                params.am_alignment().get().unwrap_or(1),
            )?),
        }));
        let address = made.expose_provenance();
        // SAFETY: the worker is new, and it owns the hook.
        unsafe {
            let place = move || std::ptr::with_exposed_provenance::<Worker>(address);
            (*made).fork_hook = Some(ChildHook::new(move || (*place()).is_shared.set(true)));
        }
        worker.write(made);
        Ok(())
    })
}

/// The callbacks of unfinished requests are not called: what they refer to may be gone.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Option<Box<Worker>>) {
    let Some(mut worker) = worker else { return };
    if worker.origin.is_inherited() {
        return std::mem::forget(worker);
    }
    worker.fork_hook = None;
    let inner = worker.inner.get_mut();
    inner.engine.shut_down();
    // SAFETY: these lists own their boxes, whose handles end with the worker's.
    unsafe {
        inner.endpoints.drain().for_each(|(_, endpoint)| drop(Box::from_raw(endpoint.as_ptr())));
        inner.listeners.drain(..).for_each(|listener| drop(Box::from_raw(listener.as_ptr())));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &Worker, attributes: Masked<ucp_worker_attr_t>) -> i8 {
    status_of("ucp_worker_query", || {
        attributes.thread_mode().set(worker.thread_mode);
        attributes.max_am_header().set(worker.max_am_header);
        attributes.name().set(worker.name);
        attributes.max_debug_string().set(MAX_DESCRIPTION);
        if attributes.address().is_named() {
            let (address, len) =
                worker.pack_address(attributes.address_flags().get().unwrap_or(0))?;
            attributes.address().set(address);
            attributes.address_length().set(len);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_worker: Opaque, address: Packed) {
    address.release();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_address_query(
    address: Packed,
    attributes: Masked<ucp_worker_address_attr_t>,
) -> i8 {
    status_of("ucp_worker_address_query", || {
        attributes.worker_uid().set(Card::unpack(address.open(&FORMAT)?)?.identity.worker as u64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &Worker, stream: Stream) {
    let (name, engine) = (String::from_utf8_lossy(&worker.name), &worker.enter().engine);
    let mut text = format!("UCP worker '{}'\n\n", name.trim_end_matches('\0'));
    let _ = writeln!(text, "  address: {} bytes", engine.address.as_bytes().len());
    for interface in &engine.interfaces {
        let _ = writeln!(text, "interface: {}", interface.device());
    }
    stream.print_comment(&text);
}
