//! The task that makes a worker's progress, and sleeps on its descriptor between bursts.

use std::future::poll_fn;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use ucs::sys::wait_readable;
use ucs::{OsContext, Result, error};

use super::Worker;
use super::shared::Shared;

/// A reply that is on its way has come by then, and sleeping would have cost about as much.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(50);

impl Worker {
    /// A future that makes this worker's progress, and sleeps while there is none to make. Run it
    /// on the worker's thread, under any executor. It ends when the worker is dropped.
    ///
    /// `readable` waits until [`event_fd`](Self::event_fd), or a copy of it, is readable. It may
    /// return early, and may report only edges. Any call on the worker or its handles that needs
    /// progress makes that descriptor readable too.
    ///
    /// Dropping it loses nothing: the worker's futures go back to making progress themselves.
    ///
    /// # Errors
    /// `Unsupported` without [`wakeup`](crate::WorkerBuilder::with_wakeup), and `Busy` if the worker
    /// has a driver. The future fails if `readable` does.
    pub fn driver<F>(&self, readable: F) -> Result<impl Future<Output = Result<()>> + use<F>>
    where
        F: AsyncFnMut() -> io::Result<()>,
    {
        let descriptor = self.copy_event_fd()?;
        self.check_undriven()?;
        self.shared.waiters.is_driven.set(true);
        Ok(Driver { worker: self.shared.clone(), descriptor }.run(readable))
    }

    /// A [`driver`](Self::driver) that sleeps in the present tokio runtime. Give it to
    /// `spawn_local`, or to a branch of `select!`.
    ///
    /// ```
    /// # use ucp::{Config, Context, Settings};
    /// # let config = Config::from_vars([("UCX_NET_DEVICES", "lo")])?;
    /// let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    /// tokio::task::LocalSet::new().block_on(&runtime, async {
    ///     let worker = Context::new(config)?.worker_builder().with_wakeup(true).build()?;
    ///     tokio::task::spawn_local(worker.tokio_driver()?);
    ///
    ///     let peer = worker.connect(worker.address())?;
    ///     peer.am_send(1, b"header", "payload").await.0?;
    ///     assert_eq!(worker.am_claim_async(1).await?.header(), b"header");
    ///     Ok::<(), ucp::Error>(())
    /// })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for `driver`.
    ///
    /// # Panics
    /// Outside a runtime that has I/O enabled.
    #[cfg(feature = "tokio")]
    pub fn tokio_driver(&self) -> Result<impl Future<Output = Result<()>> + use<>> {
        use tokio::io::{Interest, unix::AsyncFd};

        let descriptor = self.copy_event_fd()?;
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as tokio owns it.
        #[allow(unsafe_code)]
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
            .doing("giving tokio a worker's descriptor")?;
        self.driver(async move || descriptor.readable().await.map(|mut ready| ready.clear_ready()))
    }

    /// The future may outlive the worker and its descriptor.
    fn copy_event_fd(&self) -> Result<OwnedFd> {
        self.event_fd()?.try_clone_to_owned().doing("copying a worker's descriptor")
    }

    /// A second sleeper would take the first one's wakeups.
    pub(super) fn check_undriven(&self) -> Result<()> {
        if self.shared.waiters.is_driven.get() {
            return Err(error!(Busy, "the worker has a driver, which alone may sleep for it"));
        }
        Ok(())
    }
}

struct Driver {
    worker: Rc<Shared>,
    descriptor: OwnedFd,
}

impl Driver {
    async fn run(self, mut readable: impl AsyncFnMut() -> io::Result<()>) -> Result<()> {
        let mut last_work = Instant::now();
        while !self.worker.waiters.is_over.get() {
            if self.worker.progress() > 0 {
                last_work = Instant::now();
            } else if last_work.elapsed() >= SPIN_BEFORE_SLEEP && self.may_sleep()? {
                self.worker.engine.set_asleep(true);
                readable().await.doing("waiting for a worker's descriptor")?;
                self.worker.engine.set_asleep(false);
                last_work = Instant::now();
                self.worker.progress();
            }
            let_others_run().await;
        }
        Ok(())
    }

    /// Arming leaves a socket readable that still has bytes, and no new edge would report it.
    fn may_sleep(&self) -> Result<bool> {
        let mut engine = self.worker.engine.borrow_mut();
        // The user's code, at the end of progress, may have left tasks or dropped the worker.
        let is_idle = !engine.is_unsettled() && !self.worker.waiters.is_over.get();
        Ok(is_idle && engine.arm()? && !wait_readable(&self.descriptor, Duration::ZERO)?)
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.worker.engine.set_asleep(false);
        self.worker.waiters.is_driven.set(false);
        self.worker.waiters.wake_all();
    }
}

async fn let_others_run() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
