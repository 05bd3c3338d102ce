//! What the tests of messages share: the loop's side of each, and a window of posted receives.

use std::collections::VecDeque;

use ucp::SendRequest;
use ucs::{Result, Status};

use super::buffers::{Held, Sink, Source, sinks};
use super::sends::Sends;
use super::session::Session;
use crate::meter::Figures;
use crate::peer::Peer;
use crate::run::{Exchange, Run};

/// How one test sends and receives. The numbers are those of [`Exchange`].
pub(super) trait Kind {
    fn send<S: Source>(&mut self, session: &Session<'_>, source: S, number: u64) -> SendRequest<S>;

    fn receive(
        &mut self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        number: u64,
        last: u64,
    ) -> Result<()>;
}

struct Messages<'a, S: Source, K> {
    sends: Sends<S>,
    kind: K,
    session: Session<'a>,
}

impl<S: Source, K: Kind> Exchange for Messages<'_, S, K> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (source, owner) = self.sends.next(&self.session, peer, number)?;
        self.sends.started(self.kind.send(&self.session, source, number), owner)
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, last: u64) -> Result<()> {
        self.kind.receive(&self.session, peer, number, last)
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        self.sends.drain(&self.session, peer)?;
        self.session.confirm(peer)
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.session.worker.progress())
    }
}

pub(super) fn measure<S: Source>(
    run: &mut Run<'_>,
    session: Session<'_>,
    kind: impl Kind,
) -> Result<Figures> {
    run.measure(&mut Messages { sends: Sends::<S>::new(&session)?, kind, session })
}

/// The receive buffers, and the requests `Q` that have some of them.
pub(super) struct Receives<R: Sink, Q> {
    pub(super) idle: Vec<Held<R>>,
    pub(super) posted: VecDeque<(Q, R::Owner)>,
}

impl<R: Sink, Q> Receives<R, Q> {
    pub(super) fn new(session: &Session<'_>) -> Result<Self> {
        let idle = sinks(session)?;
        Ok(Self { posted: VecDeque::with_capacity(idle.len()), idle })
    }

    /// Posts idle buffers for the next message and the `later` ones, and takes the oldest receive.
    #[inline(always)]
    pub(super) fn next(&mut self, later: u64, post: impl Fn(R) -> Q) -> Result<(Q, R::Owner)> {
        while self.posted.len() as u64 <= later
            && let Some((sink, owner)) = self.idle.pop()
        {
            self.posted.push_back((post(sink), owner));
        }
        Ok(self.posted.pop_front().ok_or(Status::NoResource)?)
    }
}
