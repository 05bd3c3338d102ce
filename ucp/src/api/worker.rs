//! One thread's communication state: making it, driving it and letting it sleep.

use std::cell::Cell;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use ucs::{OsContext, Result, error};

use super::shared::Shared;
use super::{Endpoint, Request};
use crate::engine::{Engine, Options};
use crate::{Address, Context, Signal};

/// The same on every transport.
const DEFAULT_MIN_MULTI_RECV: usize = 4096;

/// Describes a [`Worker`]. It comes from [`Context::worker_builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    context: Context,
    options: Options,
    min_multi_recv: usize,
}

impl WorkerBuilder {
    /// Lets the worker [sleep](Worker::wait). Its peers on this host then pay a memory fence for
    /// each message.
    pub fn with_wakeup(mut self, wakeup: bool) -> Self {
        self.options.wakeup = wakeup;
        self
    }

    /// Sets what [`Worker::min_multi_recv`] starts as.
    pub fn with_min_multi_recv(self, bytes: usize) -> Self {
        Self { min_multi_recv: bytes, ..self }
    }

    /// What [`Worker::min_multi_recv`] will start as: 4096 unless it has been set.
    pub fn min_multi_recv(&self) -> usize {
        self.min_multi_recv
    }

    /// Makes a worker for the calling thread, with an interface on every device.
    pub fn build(&self) -> Result<Worker> {
        let engine = Engine::new(&self.context, self.options)?;
        let event_fd = engine.event_fd().ok().map(|fd| fd.try_clone_to_owned());
        Ok(Worker {
            event_fd: event_fd.transpose().doing("copying a worker's descriptor")?,
            address: engine.address.clone(),
            min_multi_recv: Cell::new(self.min_multi_recv),
            shared: Shared::new(self.context.clone(), engine),
        })
    }
}

impl Context {
    /// Makes a worker for the calling thread, with an interface on every device.
    pub fn worker(&self) -> Result<Worker> {
        self.worker_builder().build()
    }

    /// Starts to describe a worker that is not to have the defaults.
    pub fn worker_builder(&self) -> WorkerBuilder {
        let (context, options) = (self.clone(), Options::default());
        WorkerBuilder { context, options, min_multi_recv: DEFAULT_MIN_MULTI_RECV }
    }
}

/// Whether a worker may sleep after [`Worker::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a worker that sleeps unarmed may never wake"]
pub enum Armed {
    /// Its descriptor will tell of whatever happens next.
    Yes,
    /// There is work after all, or its [`Signal`] was raised. Make progress first.
    No,
}

/// Sends, receives and makes progress for one thread.
///
/// Dropping it closes its connections and cancels its requests, whose handles stay valid. Sends
/// that were complete still arrive, for which it may wait up to `UCX_TCP_LINGER` or `UCX_RC_LINGER`
/// on each device.
pub struct Worker {
    pub(super) shared: Rc<Shared>,
    pub(super) min_multi_recv: Cell<usize>,
    address: Address,
    event_fd: Option<OwnedFd>,
}

impl Worker {
    /// What peers need to connect to this worker.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The context that made it.
    pub fn context(&self) -> &Context {
        &self.shared.context
    }

    /// Makes an endpoint to the worker at `address`, which may be this one. It does not wait for
    /// the peer, and the endpoint can be used at once.
    ///
    /// # Errors
    /// `Unreachable`, with the reason for each path, if none can reach the peer. A failure that
    /// takes time to show fails the endpoint instead.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        let key = self.shared.with_engine(|engine| engine.connect(address))?;
        Ok(Endpoint::new(&self.shared, key))
    }

    /// Moves every transfer on as far as it can without waiting, and runs the handlers that are
    /// due. Returns 0 if there was nothing to do.
    #[inline]
    pub fn progress(&self) -> usize {
        self.shared.progress()
    }

    /// [`Endpoint::flush`] on every endpoint. It fails if one of them has lost something.
    ///
    /// If the request is dropped, the flush carries on.
    pub fn flush(&self) -> Request {
        Request::flush(&self.shared, None)
    }

    /// [`Endpoint::fence`] on every endpoint.
    pub fn fence(&self) {
        self.shared.with_engine(Engine::fence_worker);
    }

    /// The descriptor that becomes readable, after [`arm`](Self::arm), when there is reason to
    /// make progress. Like the other calls for sleeping, it needs [`WorkerBuilder::with_wakeup`].
    pub fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        let fd = self.event_fd.as_ref().map(AsFd::as_fd);
        fd.ok_or_else(|| error!(Unsupported, "the worker was not built with wakeup"))
    }

    /// Prepares to sleep on [`event_fd`](Self::event_fd), once [`progress`](Self::progress) has
    /// returned 0. After any other call on the worker or its handles, arm it again.
    ///
    /// # Errors
    /// `Unsupported` without wakeup, and `Busy` while the worker has a [`driver`](Self::driver).
    pub fn arm(&self) -> Result<Armed> {
        self.check_undriven()?;
        Ok(if self.shared.engine.borrow_mut().arm()? { Armed::Yes } else { Armed::No })
    }

    /// Sleeps until there may be reason to make progress, or until `timeout` has passed.
    ///
    /// While that has been paying, it first polls for up to 50 µs. No handler runs meanwhile.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.event_fd()?;
        self.check_undriven()?;
        if (timeout.is_zero() || !self.shared.linger()) && self.arm()? == Armed::Yes {
            ucs::sys::wait_readable(self.event_fd()?, timeout)?;
        }
        Ok(())
    }

    /// A handle with which any thread can wake this worker.
    pub fn signal_handle(&self) -> Result<Signal> {
        self.shared.engine.borrow().signal()
    }
}

/// How many links, waiting requests, arrivals and endpoints a worker holds.
#[cfg(feature = "internals")]
pub fn inventory(worker: &Worker) -> [usize; 4] {
    worker.shared.engine.borrow().state.inventory()
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.with_engine(Engine::shut_down);
        self.shared.waiters.is_over.set(true);
        self.shared.waiters.wake_all();
        // They may hold handles, which would keep the engine alive.
        drop((self.shared.am_handlers.take(), self.shared.error_handlers.take()));
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.address).finish()
    }
}
