//! The other side of a test, as the test sees it: meeting it, and noticing that it is gone.

use std::time::{Duration, Instant};

use ucs::time::Spin;
use ucs::{Result, error};

use crate::control::{Control, Note, STALL_TIMEOUT, not_a_peer};

/// How long a wait is idle before it looks at the control connection.
const CHECK_AFTER: Duration = Duration::from_millis(1);
/// Turns of a barrier between two looks at the control connection.
const TURNS_PER_CHECK: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Sends first, and reports.
    Client,
    Server,
    /// Talks to itself.
    Both,
}

pub(crate) struct Peer<'a> {
    pub(crate) control: Option<&'a mut Control>,
    pub(crate) role: Role,
    /// The peer has reached the next barrier.
    ready: bool,
    last_heard: Instant,
}

impl<'a> Peer<'a> {
    pub(crate) fn new(control: Option<&'a mut Control>, role: Role) -> Self {
        Self { control, role, ready: false, last_heard: Instant::now() }
    }

    /// Gives the peer `ours`, and returns what it gave us.
    pub(crate) fn swap(&mut self, ours: Vec<u8>) -> Result<Vec<u8>> {
        let Some(control) = &mut self.control else { return Ok(ours) };
        control.send(&Note::Bytes(ours))?;
        match control.receive(STALL_TIMEOUT)? {
            Note::Bytes(theirs) => Ok(theirs),
            _ => Err(not_a_peer("it sent no address")),
        }
    }

    /// Call on each idle turn of a wait. Fails if the peer has, or if nothing has happened for long.
    #[inline(always)]
    pub(crate) fn idle(&mut self, spin: &mut Spin) -> Result<()> {
        spin.idle().map_or(Ok(()), |time| self.idle_for(time))
    }

    /// Like [`idle`](Self::idle), for a wait that keeps its own time.
    #[inline(always)]
    pub(crate) fn idle_for(&mut self, time: Duration) -> Result<()> {
        if time > CHECK_AFTER { self.check(time) } else { Ok(()) }
    }

    #[cold]
    fn check(&mut self, idle_for: Duration) -> Result<()> {
        if let Some(control) = &mut self.control {
            while let Some(note) = control.try_receive()? {
                self.last_heard = Instant::now();
                match note {
                    Note::Alive => {}
                    Note::Ready if !self.ready => {
                        // What follows it belongs to the next phase.
                        self.ready = true;
                        break;
                    }
                    _ => return Err(not_a_peer("it is out of step")),
                }
            }
        }
        if idle_for.min(self.last_heard.elapsed()) > STALL_TIMEOUT {
            return Err(error!(TimedOut, "the test made no progress for {STALL_TIMEOUT:?}"));
        }
        Ok(())
    }

    /// Tells a peer that cannot see our operations that we are still at work.
    pub(crate) fn reassure(&mut self) -> Result<()> {
        self.control.as_mut().map_or(Ok(()), |control| control.send(&Note::Alive))
    }

    /// Waits for the peer to get here too, making `progress` on its behalf.
    pub(crate) fn barrier(&mut self, mut progress: impl FnMut() -> Result<usize>) -> Result<()> {
        let Some(control) = &mut self.control else { return Ok(()) };
        control.send(&Note::Ready)?;
        let (mut turns, mut spin) = (0u32, Spin::default());
        while !std::mem::take(&mut self.ready) {
            match progress() {
                Ok(0) => self.idle(&mut spin)?,
                Ok(_) => spin = Spin::default(),
                // A peer that has passed the last barrier may close before we have read its note.
                Err(error) => {
                    self.check(Duration::ZERO)?;
                    return if std::mem::take(&mut self.ready) { Ok(()) } else { Err(error) };
                }
            }
            turns = turns.wrapping_add(1);
            if turns.is_multiple_of(TURNS_PER_CHECK) && !self.ready {
                self.check(Duration::ZERO)?;
            }
        }
        Ok(())
    }
}
