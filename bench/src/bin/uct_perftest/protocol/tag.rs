//! The tag tests.

use std::collections::VecDeque;

use ucp::RecvRequest;
use ucs::{Result, Status};

use super::buffers::{Held, Sink, Source, sinks};
use super::sends::Sends;
use super::session::{DATA_TAG, Session};
use crate::meter::Figures;
use crate::params::Test;
use crate::pattern::{Pattern, check_equal};
use crate::peer::Peer;
use crate::run::{Exchange, Run};

struct Tag<'a, S: Source, R: Sink> {
    sync: bool,
    mask: u64,
    reposts_at_once: bool,
    sends: Sends<S>,
    idle_sinks: Vec<Held<R>>,
    receives: VecDeque<(RecvRequest<R>, R::Owner)>,
    session: Session<'a>,
}

impl<S: Source, R: Sink> Exchange for Tag<'_, S, R> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (source, owner) = self.sends.next(&self.session, peer, number)?;
        let send = if self.sync {
            self.session.endpoint.tag_send_sync(DATA_TAG, source)
        } else {
            self.session.endpoint.tag_send(DATA_TAG, source)
        };
        self.sends.started(send, owner)
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, last: u64) -> Result<()> {
        let session @ Session { params, worker, .. } = &self.session;
        if params.unexpected {
            session.wait(peer, || worker.tag_probe(DATA_TAG, self.mask).is_some())?;
        }
        while self.receives.len() as u64 <= last - number
            && let Some((sink, owner)) = self.idle_sinks.pop()
        {
            self.receives.push_back((worker.tag_recv(DATA_TAG, self.mask, sink), owner));
        }
        let (receive, owner) = self.receives.pop_front().ok_or(Status::NoResource)?;
        session.wait(peer, || receive.is_complete())?;
        let (info, sink) = receive.wait();
        let info = info?;
        if params.verify {
            check_equal("a message's tag", info.tag, DATA_TAG)?;
            check_equal("a message's length", info.len as u64, session.size as u64)?;
            sink.check(&owner, Pattern::new(params.seed, number))?;
        }
        // In a ping-pong the reply comes first.
        if self.reposts_at_once && (self.receives.len() as u64) < last - number {
            self.receives.push_back((worker.tag_recv(DATA_TAG, self.mask, sink), owner));
        } else {
            self.idle_sinks.push((sink, owner));
        }
        Ok(())
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        self.sends.drain(&self.session, peer)?;
        self.session.confirm(peer)
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.session.worker.progress())
    }
}

pub(super) fn run<S: Source, R: Sink>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let (params, idle_sinks) = (run.params, sinks::<R>(&session)?);
    run.measure(&mut Tag::<S, R> {
        sync: matches!(params.test, Test::TagSyncLat | Test::TagSyncBw),
        mask: if params.wildcard { 0 } else { u64::MAX },
        reposts_at_once: !params.test.is_ping_pong() && !params.unexpected,
        sends: Sends::new(&session)?,
        receives: VecDeque::with_capacity(idle_sinks.len()),
        idle_sinks,
        session,
    })
}
