//! Tells a peer that is connecting whether an interface still exists.
//!
//! Until two queue pairs are joined, no adapter answers for its process, and a datagram to a dead
//! process is dropped as silently as one to a busy process waits. So one thread for each port
//! answers probes. It sleeps otherwise, and touches nothing of any interface.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use rustc_hash::FxHashSet;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use ucs::sys::without_signals;
use ucs::{OsContext, Result, log};

use super::wire::{Address, DATAGRAM, Datagram, kind};
use crate::ib::datagram::Datagrams;
use crate::ib::port::Port;
use crate::ib::verbs::ProtectionDomain;

const BACKLOG: u32 = 64;

struct Shared {
    tokens: Mutex<FxHashSet<u64>>,
    stop: OwnedFd,
}

pub(crate) struct Beacon {
    pub(super) number: u32,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Shared {
    fn tokens(&self) -> MutexGuard<'_, FxHashSet<u64>> {
        self.tokens.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, mut socket: Datagrams, port: &Port) -> Result<()> {
        loop {
            socket.arm()?;
            while let Some(read) = socket.receive(|bytes| DATAGRAM.unpack::<Datagram>(bytes)) {
                let Some(probe) = read.ok().filter(|read| read.kind == kind::PROBE) else {
                    continue;
                };
                let answer =
                    if self.tokens().contains(&probe.to) { kind::ALIVE } else { kind::GONE };
                // Of this, only the token is looked at.
                let from = Address { token: probe.to, port: port.address, ..probe.from };
                let answer = DATAGRAM.pack(&probe.reply(answer, from));
                if let Err(why) = socket.send(&probe.from.port, probe.from.wireup, &answer) {
                    log!(Debug, "cannot answer a probe: {why}");
                }
            }
            let mut fds =
                [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut fds, None)).doing("waiting for probes")?;
            // Any state but readable is that of an adapter that has been removed.
            if !fds[0].revents().is_empty() || fds[1].revents() != PollFlags::IN {
                return Ok(());
            }
        }
    }
}

impl Beacon {
    pub(crate) fn start(pd: &Arc<ProtectionDomain>, port: &Port) -> Result<Self> {
        let socket = Datagrams::new(pd, port, BACKLOG)?;
        let stop = eventfd(0, EventfdFlags::CLOEXEC).doing("creating an event descriptor")?;
        let shared = Arc::new(Shared { tokens: Mutex::default(), stop });
        let (number, theirs, port) = (socket.number(), shared.clone(), port.clone());
        let serve = move || {
            if let Err(why) = theirs.serve(socket, &port) {
                log!(Warn, "peers that connect may take this process for dead: {why}");
            }
        };
        let thread =
            without_signals(|| std::thread::Builder::new().name("ucr-beacon".into()).spawn(serve));
        let thread = Some(thread.doing("starting a thread")?);
        Ok(Self { number, shared, thread })
    }

    pub(super) fn announce(&self, token: u64) {
        self.shared.tokens().insert(token);
    }

    pub(super) fn withdraw(&self, token: u64) {
        self.shared.tokens().remove(&token);
    }
}

impl Drop for Beacon {
    fn drop(&mut self) {
        if rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes()).is_ok() {
            // A panic there has been printed already.
            let _ = self.thread.take().map(JoinHandle::join);
        }
    }
}
