//! Sleeping: one descriptor for all of a worker's interfaces, sockets, timers and signals.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use ucs::sys::{Alarm, Descriptor, Interest, Poller};
use ucs::time::Pacer;
use ucs::{OsContext, Result, Status, error};
use uct::Interface;

use super::Engine;

/// Wakes a sleeping [`Worker`](crate::Worker), from any thread.
#[derive(Clone, Debug)]
#[must_use = "it wakes the worker only when it is raised"]
pub struct Signal(Arc<Descriptor>);

impl Signal {
    /// Ends the worker's present sleep, or else keeps its next one from starting.
    pub fn raise(&self) {
        // Fails only if it has been raised 2^64 times with no sleep between.
        let _ = rustix::io::write(&*self.0, &1u64.to_ne_bytes());
    }

    fn lower(&self) -> bool {
        rustix::io::read(&*self.0, &mut [0; 8]).is_ok()
    }
}

pub(super) struct Wakeup {
    poller: Poller,
    signal: Signal,
    timer: Alarm,
}

impl Wakeup {
    pub(super) fn new(interfaces: &[Interface]) -> Result<Self> {
        let signal =
            Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK));
        let wakeup = Self {
            poller: Poller::new()?,
            signal: Signal(signal.doing("creating a worker's signal")?.into()),
            timer: Alarm::new()?,
        };
        let own = [wakeup.signal.0.as_fd(), wakeup.timer.as_fd()];
        interfaces
            .iter()
            .filter_map(Interface::event_fd)
            .chain(own)
            .try_for_each(|fd| wakeup.add(fd))?;
        Ok(wakeup)
    }

    fn add(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.poller.watch(fd, 0, Interest::NONE, Interest::READ)
    }
}

impl Engine {
    fn wakeup(&self) -> Result<&Wakeup> {
        self.wakeup
            .as_ref()
            .ok_or_else(|| error!(Unsupported, "the worker was not built with wakeup"))
    }

    pub(crate) fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.wakeup()?.poller.as_fd())
    }

    pub(crate) fn signal(&self) -> Result<Signal> {
        Ok(self.wakeup()?.signal.clone())
    }

    /// Has a sleep end when `fd` is readable.
    pub(crate) fn wake_for(&self, fd: BorrowedFd<'_>) -> Result<()> {
        self.wakeup.as_ref().map_or(Ok(()), |wakeup| wakeup.add(fd))
    }

    /// Prepares to sleep, and says whether that is right. It is not if there is work, or if the
    /// signal was raised since the last call.
    pub(crate) fn arm(&mut self) -> Result<bool> {
        self.state.context.check_own()?;
        // Whatever ends the sleep, the next progress call looks at everything.
        self.pacer = Pacer::default();
        if let Some(sockets) = &mut self.sockets {
            sockets.look_soon();
        }
        if self.wakeup()?.signal.lower()
            || self.is_unsettled() && self.state.work.has_callbacks()
            || !self.backlog.is_empty()
            || self.state.has_news()
        {
            return Ok(false);
        }
        for interface in &mut self.interfaces {
            match interface.arm() {
                Ok(()) => {}
                Err(Status::Busy) => return Ok(false),
                Err(status) => return Err(ucs::Error::from(status).context(interface.device())),
            }
        }
        let due = self.timers.earliest();
        self.wakeup.iter_mut().for_each(|wakeup| wakeup.timer.set(due));
        Ok(true)
    }
}
