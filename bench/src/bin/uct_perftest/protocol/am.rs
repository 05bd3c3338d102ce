//! The UCP active message tests.
//!
//! As in `ucx_perftest`, an eager payload is left where the handler finds it unless `-y` is given.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use ucp::{AmMessage, ReadRequest, SendRequest};
use ucs::{Result, error};

use super::buffers::{Held, Sink, Source, sinks};
use super::messages::{Kind, measure};
use super::session::Session;
use crate::meter::Figures;
use crate::pattern::{Pattern, check_equal, heap_buffer};
use crate::peer::Peer;
use crate::run::Run;

const ID: u16 = 1;

/// What the handler shares with the loop.
#[derive(Default)]
struct Inbox {
    /// How many messages need nothing more.
    finished: Cell<u64>,
    /// Those that must be checked or received, with their numbers.
    kept: RefCell<VecDeque<(u64, AmMessage)>>,
}

impl Inbox {
    #[inline]
    fn count(&self) {
        self.finished.set(self.finished.get() + 1);
    }
}

struct Am<R: Sink> {
    header: Vec<u8>,
    inbox: Rc<Inbox>,
    idle_sinks: Vec<Held<R>>,
    receives: VecDeque<(u64, ReadRequest<R>, R::Owner)>,
}

/// The header's bytes differ from the payload's.
fn header_pattern(session: &Session<'_>, number: u64) -> Pattern {
    Pattern::new(!session.params.seed, number)
}

impl<R: Sink> Am<R> {
    fn accept(
        &mut self,
        session: &Session<'_>,
        number: u64,
        message: AmMessage,
        (sink, owner): Held<R>,
    ) -> Result<()> {
        let Session { params, size, .. } = *session;
        if params.verify {
            check_equal("a header's length", message.header().len() as u64, params.header as u64)?;
            check_equal("a payload's length", message.payload_len() as u64, size as u64)?;
            if let Some(payload) = message.payload() {
                Pattern::new(params.seed, number).check(0, payload)?;
            }
            let header = header_pattern(session, number).check(0, message.header());
            header.map_err(|error| error.context("in a header"))?;
        }
        self.receives.push_back((number, message.recv(sink), owner));
        Ok(())
    }

    /// Starts to receive what the handler has kept, and finishes the oldest receive if it can.
    #[inline(never)]
    fn advance(&mut self, session: &Session<'_>) -> Result<()> {
        while let Some(sink) = self.idle_sinks.pop_if(|_| !self.inbox.kept.borrow().is_empty()) {
            let Some((number, message)) = self.inbox.kept.borrow_mut().pop_front() else { break };
            self.accept(session, number, message, sink)?;
        }
        let oldest = self.receives.pop_front_if(|(_, receive, _)| receive.is_complete());
        if let Some((number, receive, owner)) = oldest {
            let (len, sink) = receive.wait();
            len?;
            if session.params.verify {
                sink.check(&owner, Pattern::new(session.params.seed, number))?;
            }
            self.idle_sinks.push((sink, owner));
            self.inbox.count();
        }
        Ok(())
    }

    #[inline(always)]
    fn can_advance(&self) -> bool {
        (!self.inbox.kept.borrow().is_empty() && !self.idle_sinks.is_empty())
            || self.receives.front().is_some_and(|(_, receive, _)| receive.is_complete())
    }
}

impl<R: Sink> Kind for Am<R> {
    #[inline(always)]
    fn send<S: Source>(&mut self, session: &Session<'_>, source: S, number: u64) -> SendRequest<S> {
        if session.params.verify {
            header_pattern(session, number).fill(0, &mut self.header);
        }
        session.endpoint.am_send(ID, &self.header, source)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        number: u64,
        _last: u64,
    ) -> Result<()> {
        loop {
            session.wait(peer, || self.inbox.finished.get() >= number || self.can_advance())?;
            if self.inbox.finished.get() >= number {
                return Ok(());
            }
            self.advance(session)?;
        }
    }
}

pub(super) fn run<S: Source, R: Sink>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let (params, inbox, longest) =
        (run.params, Rc::<Inbox>::default(), session.worker.max_am_header());
    if params.header > longest {
        return Err(error!(InvalidParam, "-H must be at most {longest} on these transports"));
    }
    let (shared, keeps_all, mut number) = (inbox.clone(), params.verify || params.ucp.am_copy, 0);
    session.worker.set_am_handler(ID, move |message| {
        number += 1;
        if keeps_all || message.payload().is_none() {
            shared.kept.borrow_mut().push_back((number, message));
        } else {
            shared.count();
        }
    });
    let am = Am::<R> {
        header: heap_buffer(params.header, params.seed)?,
        inbox,
        idle_sinks: sinks(&session)?,
        receives: VecDeque::new(),
    };
    measure::<S>(run, session, am)
}
