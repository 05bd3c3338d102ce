//! A descriptor that becomes readable at a set time.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::{OsContext, Result};

/// It stays readable from its time until it is given another.
#[derive(Debug)]
pub struct Alarm {
    fd: OwnedFd,
    due: Option<Instant>,
}

impl Alarm {
    /// One that is off.
    pub fn new() -> Result<Self> {
        let fd = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        Ok(Self { fd: fd.doing("creating a timer")?, due: None })
    }

    /// Has it go off just after `due`, or never. Only a change costs a system call.
    pub fn set(&mut self, due: Option<Instant>) {
        if std::mem::replace(&mut self.due, due) == due {
            return;
        }
        // Zero would turn it off.
        let left =
            |due: Instant| due.saturating_duration_since(Instant::now()) + Duration::from_micros(1);
        let it_value = due.and_then(|due| Timespec::try_from(left(due)).ok()).unwrap_or_default();
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        // With a timer of our own and a valid time, the call cannot fail.
        let _ = timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &time);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
