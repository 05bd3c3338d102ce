//! The stream tests. A receive waits for as many bytes as one send has.

use ucp::{ReadRequest, SendRequest};
use ucs::Result;

use super::buffers::{Sink, Source};
use super::messages::{Kind, Receives, measure};
use super::session::Session;
use crate::meter::Figures;
use crate::pattern::{Pattern, check_equal};
use crate::peer::Peer;
use crate::run::Run;

struct Stream<R: Sink>(Receives<R, ReadRequest<R>>);

impl<R: Sink> Kind for Stream<R> {
    #[inline(always)]
    fn send<S: Source>(&mut self, session: &Session<'_>, source: S, _: u64) -> SendRequest<S> {
        session.endpoint.stream_send(source)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        number: u64,
        last: u64,
    ) -> Result<()> {
        let Session { params, endpoint, .. } = session;
        let (receive, owner) =
            self.0.next(last - number, |sink| endpoint.stream_recv_exact(sink))?;
        session.wait(peer, || receive.is_complete())?;
        let (len, sink) = receive.wait();
        let len = len?;
        if params.verify {
            check_equal("the length received", len as u64, session.size as u64)?;
            sink.check(&owner, Pattern::new(params.seed, number))?;
        }
        self.0.idle.push((sink, owner));
        Ok(())
    }
}

pub(super) fn run<S: Source, R: Sink>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let stream = Stream::<R>(Receives::new(&session)?);
    measure::<S>(run, session, stream)
}
