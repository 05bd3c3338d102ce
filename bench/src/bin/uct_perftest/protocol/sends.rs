//! The sending side of a test: its buffers, and the window of sends that have them.

use std::collections::VecDeque;

use ucp::SendRequest;
use ucs::{Result, Status};

use super::buffers::{Held, MOST_BUFFERS, Source};
use super::session::Session;
use crate::params::Test;
use crate::pattern::Pattern;
use crate::peer::Peer;

/// Sends share one buffer, unless they are verified. Those total at most this, or are one.
const VERIFIED_BYTES: usize = 64 << 20;

pub(super) struct Sends<S: Source> {
    idle: Vec<Held<S>>,
    pending: VecDeque<(SendRequest<S>, S::Owner)>,
}

impl<S: Source> Sends<S> {
    pub(super) fn new(session: &Session<'_>) -> Result<Self> {
        let params = session.params;
        let count = match session.sends() {
            false => 0,
            // Its last byte is rewritten, so it cannot be shared.
            true if params.test == Test::UcpPutLat => 1,
            true if params.verify => (VERIFIED_BYTES / session.size.max(1))
                .clamp(1, params.outstanding.min(MOST_BUFFERS)),
            true => params.outstanding,
        };
        let mut idle = Vec::<Held<S>>::with_capacity(count);
        for _ in 0..count {
            idle.push(match idle.first() {
                Some((source, owner)) if !params.verify => (source.share(), owner.clone()),
                _ => S::create(session, params.ucp.send_memory)?,
            });
        }
        Ok(Self { idle, pending: VecDeque::with_capacity(count) })
    }

    /// A buffer for message `number`, once the window has room for it.
    #[inline(always)]
    pub(super) fn next(
        &mut self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        number: u64,
    ) -> Result<Held<S>> {
        if self.idle.is_empty() {
            self.finish_oldest(session, peer)?;
        }
        let (mut source, owner) = self.idle.pop().ok_or(Status::NoResource)?;
        if session.params.verify {
            source.fill(&owner, Pattern::new(session.params.seed, number))?;
        }
        Ok((source, owner))
    }

    #[inline(always)]
    pub(super) fn started(&mut self, send: SendRequest<S>, owner: S::Owner) -> Result<()> {
        if send.is_complete() {
            return self.finish(send, owner);
        }
        self.pending.push_back((send, owner));
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self, send: SendRequest<S>, owner: S::Owner) -> Result<()> {
        let (result, source) = send.wait();
        self.idle.push((source, owner));
        result
    }

    #[inline(never)]
    fn finish_oldest(&mut self, session: &Session<'_>, peer: &mut Peer<'_>) -> Result<()> {
        let Some((send, owner)) = self.pending.pop_front() else { return Ok(()) };
        session.wait(peer, || send.is_complete())?;
        self.finish(send, owner)
    }

    pub(super) fn drain(&mut self, session: &Session<'_>, peer: &mut Peer<'_>) -> Result<()> {
        while !self.pending.is_empty() {
            self.finish_oldest(session, peer)?;
        }
        Ok(())
    }
}
