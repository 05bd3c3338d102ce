//! The UCP put and get tests.
//!
//! Beside its payload each side maps two flags, through which a verified put says that a message is
//! whole and hears that it has been checked.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};

use ucp::{Mapping, ReadRequest, RemoteKey};
use ucs::{Result, Status};

use super::buffers::{Held, MOST_BUFFERS, Sink, Source, check_mapping, fill_mapping, map};
use super::sends::Sends;
use super::session::Session;
use crate::meter::Figures;
use crate::params::MemoryType;
use crate::pattern::{Pattern, check_equal};
use crate::peer::{Peer, Role};
use crate::run::{Exchange, Run};

/// A mapping of ours, and the key to its like at the peer.
pub(super) struct Window {
    pub(super) ours: Mapping,
    pub(super) theirs: RemoteKey,
}

impl Window {
    pub(super) fn open(
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        len: usize,
        memory: MemoryType,
    ) -> Result<Self> {
        let ours = map(session, len, memory)?;
        Ok(Self { theirs: session.swap_keys(peer, &ours)?, ours })
    }

    /// Waits until our byte at `offset` is the low byte of `number`. A put wakes nobody.
    #[inline(always)]
    fn await_byte(
        &self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        offset: usize,
        number: u64,
    ) -> Result<()> {
        let (mut byte, mut read) = ([0], Ok(()));
        session.poll(peer, || {
            read = self.ours.read(offset, &mut byte);
            read.is_err() || byte[0] == number as u8
        })?;
        // Pairs with the fence that the peer makes before it raises a flag.
        fence(Ordering::Acquire);
        read
    }
}

#[derive(Clone, Copy)]
enum Flag {
    Written = 0,
    Checked = 8,
}

const FLAG_BYTES: usize = 16;

struct Put<'a, S: Source> {
    sends: Sends<S>,
    payload: Window,
    flags: Window,
    session: Session<'a>,
}

impl<S: Source> Put<'_, S> {
    fn raise(&self, peer: &mut Peer<'_>, flag: Flag, number: u64) -> Result<()> {
        let (endpoint, key) = (&self.session.endpoint, &self.flags.theirs);
        endpoint.fence();
        // One byte, since a longer put could be seen half done.
        let put = endpoint.put(key, key.start() + flag as u64, [number as u8]);
        self.session.wait(peer, || put.is_complete())?;
        put.wait().0
    }
}

impl<S: Source> Exchange for Put<'_, S> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (session @ Session { params, .. }, key) = (&self.session, &self.payload.theirs);
        let (mut source, owner) = self.sends.next(session, peer, number)?;
        if !params.verify && params.test.is_ping_pong() {
            source.mark(&owner, number as u8)?;
        }
        self.sends.started(session.endpoint.put(key, key.start(), source), owner)?;
        if params.verify {
            self.raise(peer, Flag::Written, number)?;
            if !session.receives() {
                self.flags.await_byte(session, peer, Flag::Checked as usize, number)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, _last: u64) -> Result<()> {
        let session @ Session { params, .. } = &self.session;
        if !params.verify {
            return self.payload.await_byte(session, peer, session.size - 1, number);
        }
        self.flags.await_byte(session, peer, Flag::Written as usize, number)?;
        check_mapping(&self.payload.ours, Pattern::new(params.seed, number))?;
        if session.sends() { Ok(()) } else { self.raise(peer, Flag::Checked, number) }
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        self.sends.drain(&self.session, peer)?;
        self.session.flush(peer)
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.session.worker.progress())
    }

    fn has_active_receiver(&self) -> bool {
        self.session.params.verify
    }
}

pub(super) fn run_put<S: Source>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let payload = Window::open(&session, &mut run.peer, session.size, run.params.ucp.recv_memory)?;
    let flags = Window::open(&session, &mut run.peer, FLAG_BYTES, MemoryType::Host)?;
    run.measure(&mut Put::<S> { sends: Sends::new(&session)?, payload, flags, session })
}

struct Get<'a, R: Sink> {
    idle_sinks: Vec<Held<R>>,
    gets: VecDeque<(ReadRequest<R>, R::Owner)>,
    payload: Window,
    session: Session<'a>,
}

impl<R: Sink> Get<'_, R> {
    #[inline(always)]
    fn finish_get(
        &mut self,
        peer: &mut Peer<'_>,
        get: ReadRequest<R>,
        owner: R::Owner,
    ) -> Result<()> {
        let session @ Session { params, .. } = &self.session;
        session.wait(peer, || get.is_complete())?;
        let (len, sink) = get.wait();
        let len = len?;
        if params.verify {
            check_equal("the length read", len as u64, session.size as u64)?;
            sink.check(&owner, Pattern::new(params.seed, 0))?;
        }
        self.idle_sinks.push((sink, owner));
        Ok(())
    }
}

impl<R: Sink> Exchange for Get<'_, R> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, _number: u64) -> Result<()> {
        let (session, key) = (&self.session, &self.payload.theirs);
        let (mut sink, owner) = self.idle_sinks.pop().ok_or(Status::NoResource)?;
        if session.params.verify {
            // Anything but what is to come.
            sink.fill(&owner, Pattern::new(session.params.seed, 1))?;
        }
        let get = session.endpoint.get(key, key.start(), session.size, sink);
        if get.is_complete() {
            return self.finish_get(peer, get, owner);
        }
        self.gets.push_back((get, owner));
        match self.gets.pop_front_if(|_| self.idle_sinks.is_empty()) {
            Some((oldest, owner)) => self.finish_get(peer, oldest, owner),
            None => Ok(()),
        }
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        while let Some((get, owner)) = self.gets.pop_front() {
            self.finish_get(peer, get, owner)?;
        }
        Ok(())
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.session.worker.progress())
    }

    fn has_active_receiver(&self) -> bool {
        false
    }
}

/// The gets that are outstanding have a buffer each, which total at most this, or are one.
const GET_BYTES: usize = 64 << 20;

pub(super) fn run_get<R: Sink>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let params = run.params;
    let payload = Window::open(&session, &mut run.peer, session.size, params.ucp.recv_memory)?;
    fill_mapping(&payload.ours, Pattern::new(params.seed, 0))?;
    let count = match session.role {
        Role::Server => 0,
        _ => (GET_BYTES / session.size).clamp(1, params.outstanding.min(MOST_BUFFERS)),
    };
    let sinks = (0..count).map(|_| R::create(&session, params.ucp.send_memory));
    let (idle_sinks, gets) = (sinks.collect::<Result<_>>()?, VecDeque::with_capacity(count));
    run.measure(&mut Get::<R> { idle_sinks, gets, payload, session })
}
