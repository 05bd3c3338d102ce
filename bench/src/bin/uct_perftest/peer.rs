//! The other side of a test, as the test sees it: meeting it, and noticing that it is gone.

use std::time::Instant;

use ucs::{Result, error};

use crate::control::{Control, Note, STALL_TIMEOUT, not_a_peer};

/// Idle turns of a wait after which it starts to yield the processor, in case the peer needs it.
const SPINS_BEFORE_YIELD: u32 = 8192;
/// Turns between two looks at the control connection, after those.
const SPINS_PER_CHECK: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Sends first, and reports.
    Client,
    Server,
    /// Talks to itself.
    Both,
}

pub(crate) struct Peer<'a> {
    control: Option<&'a mut Control>,
    pub(crate) role: Role,
    /// The peer has reached the next barrier.
    ready: bool,
    stalled_since: Instant,
}

impl<'a> Peer<'a> {
    pub(crate) fn new(control: Option<&'a mut Control>, role: Role) -> Self {
        Self { control, role, ready: false, stalled_since: Instant::now() }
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

    /// Call on each turn of a wait that `spins` counts from 0. Fails if the peer has.
    #[inline(always)]
    pub(crate) fn idle(&mut self, spins: &mut u32) -> Result<()> {
        *spins = spins.wrapping_add(1);
        if *spins < SPINS_BEFORE_YIELD { Ok(()) } else { self.idle_long(*spins) }
    }

    #[cold]
    fn idle_long(&mut self, spins: u32) -> Result<()> {
        if spins == SPINS_BEFORE_YIELD {
            self.stalled_since = Instant::now();
        }
        std::thread::yield_now();
        if spins.is_multiple_of(SPINS_PER_CHECK) { self.check() } else { Ok(()) }
    }

    fn check(&mut self) -> Result<()> {
        if let Some(control) = &mut self.control {
            while let Some(note) = control.try_receive()? {
                self.stalled_since = Instant::now();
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
        if self.stalled_since.elapsed() > STALL_TIMEOUT {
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
        self.stalled_since = Instant::now();
        let (mut turns, mut idle) = (0u32, 0u32);
        while !std::mem::take(&mut self.ready) {
            match progress() {
                Ok(count) => idle = if count == 0 { idle.saturating_add(1) } else { 0 },
                // A peer that has passed the last barrier may close before we have read its note.
                Err(error) => return self.control_explains(error),
            }
            if idle > SPINS_BEFORE_YIELD {
                std::thread::yield_now();
            }
            turns = turns.wrapping_add(1);
            if turns % SPINS_PER_CHECK == 0 {
                self.check()?;
            }
        }
        Ok(())
    }

    fn control_explains(&mut self, error: ucs::Error) -> Result<()> {
        self.check()?;
        if std::mem::take(&mut self.ready) { Ok(()) } else { Err(error) }
    }
}
