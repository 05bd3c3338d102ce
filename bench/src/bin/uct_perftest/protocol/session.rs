//! What the UCP tests share: a worker connected to the peer's, and the ways to wait on it.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ucp::{Address, Context, Endpoint, Mapping, RemoteKey, Worker};
use ucs::time::Spin;
use ucs::{Error, Result};

use crate::params::{Params, WaitMode};
use crate::peer::{Peer, Role};
use crate::run::Run;

pub(super) const DATA_TAG: u64 = 0x1337_a880;
const FINISHED_TAG: u64 = DATA_TAG + 1;
/// How long a worker sleeps before the control connection is looked at.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

pub(super) struct Session<'a> {
    pub(super) params: &'a Params,
    pub(super) size: usize,
    pub(super) role: Role,
    /// What the error handler of `-e` was given.
    reported: Rc<Cell<Option<Error>>>,
    pub(super) endpoint: Endpoint,
    pub(super) worker: Worker,
}

impl<'a> Session<'a> {
    pub(super) fn connect(run: &mut Run<'a>, context: &Context) -> Result<Self> {
        let params = run.params;
        let wakeup = params.ucp.wakeup || params.ucp.wait == WaitMode::Sleep;
        let worker = context.worker_builder().with_wakeup(wakeup).build()?;
        let address = run.peer.swap(worker.address().as_bytes().to_vec())?;
        let endpoint = worker.connect(&Address::from_bytes(&address)?)?;
        let reported = Rc::new(Cell::new(None));
        if params.ucp.error_handler {
            let reported = reported.clone();
            endpoint.on_error(move |error| reported.set(Some(error)));
        }
        Ok(Self { params, size: params.size(), role: run.peer.role, reported, endpoint, worker })
    }

    pub(super) fn sends(&self) -> bool {
        self.role != Role::Server || self.params.test.is_ping_pong()
    }

    pub(super) fn receives(&self) -> bool {
        self.role != Role::Client || self.params.test.is_ping_pong()
    }

    /// The key to the mapping that the peer gives here.
    pub(super) fn swap_keys(&self, peer: &mut Peer<'_>, ours: &Mapping) -> Result<RemoteKey> {
        self.endpoint.unpack_key(&peer.swap(ours.pack_key())?)
    }

    fn check_endpoint(&self) -> Result<()> {
        let handled = self.params.ucp.error_handler;
        if handled { self.reported.take() } else { self.endpoint.error() }.map_or(Ok(()), Err)
    }

    /// Makes progress until `done`, in the way that `-E` asks for.
    #[inline(always)]
    pub(super) fn wait(&self, peer: &mut Peer<'_>, mut done: impl FnMut() -> bool) -> Result<()> {
        match self.params.ucp.wait {
            WaitMode::Poll => self.poll(peer, done),
            WaitMode::Sleep => self.sleep(peer, &mut done),
        }
    }

    /// Makes progress until `done`, which need not be anything that would wake a worker.
    #[inline(always)]
    pub(super) fn poll(&self, peer: &mut Peer<'_>, mut done: impl FnMut() -> bool) -> Result<()> {
        let mut spin = Spin::default();
        while !done() {
            if self.worker.progress() > 0 {
                spin = Spin::default();
                if done() {
                    break;
                }
                self.check_endpoint()?;
            }
            peer.idle(&mut spin)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn sleep(&self, peer: &mut Peer<'_>, done: &mut dyn FnMut() -> bool) -> Result<()> {
        let mut idle_since = None;
        while !done() {
            if self.worker.progress() > 0 {
                idle_since = None;
            } else if !done() {
                self.check_endpoint()?;
                peer.idle_for(idle_since.get_or_insert_with(Instant::now).elapsed())?;
                self.worker.wait(LONGEST_SLEEP)?;
            }
        }
        Ok(())
    }

    pub(super) fn flush(&self, peer: &mut Peer<'_>) -> Result<()> {
        let flush = self.endpoint.flush();
        self.wait(peer, || flush.is_complete())?;
        flush.wait()
    }

    /// Ends a one-way test: the receiver says that it has everything, and the sender waits for that.
    pub(super) fn confirm(&self, peer: &mut Peer<'_>) -> Result<()> {
        match self.role {
            _ if self.params.test.is_ping_pong() => Ok(()),
            Role::Both => Ok(()),
            Role::Server => {
                let send = self.endpoint.tag_send(FINISHED_TAG, [0]);
                self.wait(peer, || send.is_complete())?;
                send.wait().0
            }
            Role::Client => {
                let receive = self.worker.tag_recv(FINISHED_TAG, u64::MAX, [0]);
                self.wait(peer, || receive.is_complete())?;
                Ok(receive.wait().0.map(drop)?)
            }
        }
    }
}
