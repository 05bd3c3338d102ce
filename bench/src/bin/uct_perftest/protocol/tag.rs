//! The tag tests.

use ucp::{RecvRequest, SendRequest};
use ucs::Result;

use super::buffers::{Sink, Source};
use super::messages::{Kind, Receives, measure};
use super::session::{DATA_TAG, Session};
use crate::meter::Figures;
use crate::params::Test;
use crate::pattern::{Pattern, check_equal};
use crate::peer::Peer;
use crate::run::Run;

struct Tag<R: Sink> {
    sync: bool,
    mask: u64,
    reposts_at_once: bool,
    receives: Receives<R, RecvRequest<R>>,
}

impl<R: Sink> Kind for Tag<R> {
    #[inline(always)]
    fn send<S: Source>(&mut self, session: &Session<'_>, source: S, _: u64) -> SendRequest<S> {
        if self.sync {
            session.endpoint.tag_send_sync(DATA_TAG, source)
        } else {
            session.endpoint.tag_send(DATA_TAG, source)
        }
    }

    #[inline(always)]
    fn receive(
        &mut self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        number: u64,
        last: u64,
    ) -> Result<()> {
        let Session { params, worker, .. } = session;
        if params.unexpected {
            session.wait(peer, || worker.tag_probe(DATA_TAG, self.mask).is_some())?;
        }
        let (receive, owner) = self.receives.next(
            last - number,
            #[inline(always)]
            |sink| worker.tag_recv(DATA_TAG, self.mask, sink),
        )?;
        session.wait(peer, || receive.is_complete())?;
        let (info, sink) = receive.wait();
        let info = info?;
        if params.verify {
            check_equal("a message's tag", info.tag, DATA_TAG)?;
            check_equal("a message's length", info.len as u64, session.size as u64)?;
            sink.check(&owner, Pattern::new(params.seed, number))?;
        }
        // In a ping-pong the reply comes first.
        if self.reposts_at_once && (self.receives.posted.len() as u64) < last - number {
            self.receives.posted.push_back((worker.tag_recv(DATA_TAG, self.mask, sink), owner));
        } else {
            self.receives.idle.push((sink, owner));
        }
        Ok(())
    }
}

pub(super) fn run<S: Source, R: Sink>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let params = run.params;
    let tag = Tag::<R> {
        sync: matches!(params.test, Test::TagSyncLat | Test::TagSyncBw),
        mask: if params.wildcard { 0 } else { u64::MAX },
        reposts_at_once: !params.test.is_ping_pong() && !params.unexpected,
        receives: Receives::new(&session)?,
    };
    measure::<S>(run, session, tag)
}
