//! The stream tests. A receive waits for as many bytes as one send has.

use std::collections::VecDeque;

use ucp::ReadRequest;
use ucs::{Result, Status};

use super::buffers::{Held, Sink, Source, sinks};
use super::sends::Sends;
use super::session::Session;
use crate::meter::Figures;
use crate::pattern::{Pattern, check_equal};
use crate::peer::Peer;
use crate::run::{Exchange, Run};

struct Stream<'a, S: Source, R: Sink> {
    sends: Sends<S>,
    idle_sinks: Vec<Held<R>>,
    receives: VecDeque<(ReadRequest<R>, R::Owner)>,
    session: Session<'a>,
}

impl<S: Source, R: Sink> Exchange for Stream<'_, S, R> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (source, owner) = self.sends.next(&self.session, peer, number)?;
        self.sends.started(self.session.endpoint.stream_send(source), owner)
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, last: u64) -> Result<()> {
        let session @ Session { params, endpoint, .. } = &self.session;
        while self.receives.len() as u64 <= last - number
            && let Some((sink, owner)) = self.idle_sinks.pop()
        {
            self.receives.push_back((endpoint.stream_recv_exact(sink), owner));
        }
        let (receive, owner) = self.receives.pop_front().ok_or(Status::NoResource)?;
        session.wait(peer, || receive.is_complete())?;
        let (len, sink) = receive.wait();
        let len = len?;
        if params.verify {
            check_equal("the length received", len as u64, session.size as u64)?;
            sink.check(&owner, Pattern::new(params.seed, number))?;
        }
        self.idle_sinks.push((sink, owner));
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
    let (sends, idle_sinks) = (Sends::new(&session)?, sinks(&session)?);
    let receives = VecDeque::with_capacity(idle_sinks.len());
    run.measure(&mut Stream::<S, R> { sends, idle_sinks, receives, session })
}
