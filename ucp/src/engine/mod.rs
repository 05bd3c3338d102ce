//! The core of a worker, under whichever front: its state, and the progress loop.
//!
//! The engine calls no code of the user's but its logger and the functions of generic datatypes.
//! Callbacks and notices are queued, for the front to act on once it has let go of the engine.

mod close;
mod endpoint;
mod fork;
mod lifecycle;
mod linger;
mod link;
mod outlet;
mod receive;
mod request;
mod round;
mod silence;
mod state;
mod step;
mod timer;
mod transmit;
mod wakeup;
mod work;

use std::rc::Rc;
use std::time::Instant;

pub(crate) use endpoint::{EndpointState, Endpoints, TIED, Way, other_half};
pub(crate) use link::{Line, Link, Peer, Release};
pub(crate) use outlet::{Outlet, Sent};
pub(crate) use receive::{Landing, Violation};
pub(crate) use request::{Active, Callback, Operation, Outcome, Queue, Request, Then};
#[cfg(feature = "capi")]
pub(crate) use round::Sighted;
pub(crate) use state::{Notice, State, Topic};
pub(crate) use step::{Kind, Rma, Step, Urge};
pub(crate) use timer::{Timer, Timers};
use ucs::config::Value;
use ucs::slab::Key;
use ucs::sys::ChildHook;
use ucs::time::Pacer;
use ucs::{Result, error, log};
use uct::{Interface, InterfaceParams};
pub use wakeup::Signal;
use wakeup::Wakeup;
pub(crate) use work::{Sequel, Task, Work};

use crate::address::{Card, Entry, Identity};
use crate::protocol::{Tables, zcopy_threshold};
use crate::wireup::{Sockets, carries_messages, traits_of};
use crate::{Address, Context};

/// What a worker is made with.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub(crate) wakeup: bool,
    /// Requests report only a status, and hold nothing once they have finished.
    pub(crate) terse: bool,
}

/// What we keep beside each interface.
pub(crate) struct Port {
    /// The index of its domain.
    pub(crate) domain: usize,
    pub(crate) carries_messages: bool,
    pub(crate) zcopy_from: usize,
}

pub(crate) struct Engine {
    pub(crate) state: State,
    /// It points into `interfaces`, and so goes before them.
    fork_hook: Option<ChildHook>,
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) ports: Vec<Port>,
    pacer: Pacer,
    patience: linger::Patience,
    /// Set whenever one of the next three gives a round more to do than skimming.
    has_chores: bool,
    /// By index, modulo 64, the interfaces that this round has to poll.
    unskimmed: u64,
    serviced_at: Option<Instant>,
    /// Links that stopped sending only to give others a turn.
    backlog: Vec<Key>,
    pub(crate) timers: Timers,
    pub(crate) sockets: Option<Sockets>,
    wakeup: Option<Wakeup>,
    pub(crate) tables: Tables,
    /// Room to build a key and the offers in.
    pub(crate) scratch: [Vec<u8>; 2],
    pub(crate) card: Rc<Card>,
    pub(crate) address: Address,
}

impl Engine {
    pub(crate) fn new(context: &Context, options: Options) -> Result<Self> {
        context.check_own()?;
        let mut params = InterfaceParams::default();
        params.wakeup = options.wakeup;
        let (mut interfaces, mut ports, mut entries) = (Vec::new(), Vec::new(), Vec::new());
        let mut skipped = Vec::new();
        for (resource, domain) in context.resources() {
            let attributes = &context.domains()[*domain].attributes;
            let interface = match resource.open(&params) {
                Ok(interface) => interface,
                // An adapter's queues are the first thing to outgrow `ulimit -l`.
                Err(why) if attributes.local_keys => {
                    skipped.push(why);
                    continue;
                }
                Err(why) => return Err(why),
            };
            let (device, lane) = (interface.device(), interface.capabilities());
            ports.push(Port {
                domain: *domain,
                carries_messages: carries_messages(lane),
                zcopy_from: zcopy_threshold(lane, attributes, context.config()),
            });
            entries.push(Entry {
                transport: device.transport.into(),
                device: device.name.clone(),
                traits: traits_of(&interface, *domain),
                address: interface.address(),
            });
            interfaces.push(interface);
        }
        if !ports.iter().any(|port| port.carries_messages) {
            if let Some(why) = skipped.pop() {
                return Err(why);
            }
            let transports = context.config().uct.transports.to_text();
            return Err(error!(
                NoDevice,
                "UCX_TLS={transports} leaves no transport that carries messages"
            ));
        }
        skipped.iter().for_each(|why| log!(Warn, "a worker does without a device: {why}"));
        Self::assemble(context, options, (interfaces, ports, entries))
    }

    pub(crate) fn assemble(
        context: &Context,
        options: Options,
        (mut interfaces, ports, entries): (Vec<Interface>, Vec<Port>, Vec<Entry>),
    ) -> Result<Self> {
        let (host, worker) = (ucs::sys::host_id(), ucs::sys::random());
        let card = Card { identity: Identity { host, context: context.id(), worker }, entries };
        let mut engine = Self {
            state: State::new(context, &interfaces, Work::new(!options.terse)),
            wakeup: options.wakeup.then(|| Wakeup::new(&interfaces)).transpose()?,
            // SAFETY: the vector changes only in `shut_down`, which ends the hook first.
            #[allow(unsafe_code)]
            fork_hook: Some(unsafe { fork::disown_in_child(&mut interfaces) }),
            interfaces,
            ports,
            pacer: Pacer::default(),
            patience: Default::default(),
            has_chores: false,
            unskimmed: 0,
            serviced_at: None,
            backlog: Vec::new(),
            timers: Timers::default(),
            sockets: None,
            tables: Tables::default(),
            scratch: Default::default(),
            address: card.pack(),
            card: card.into(),
        };
        engine.plan_roll_call();
        Ok(engine)
    }

    /// Whether a front, after a call, has to [`settle`](Self::settle) and run callbacks.
    #[inline(always)]
    pub(crate) fn is_unsettled(&self) -> bool {
        self.state.work.pending
    }

    /// Carries out the tasks that wait. With `push`, what they send is not gathered, since a user
    /// who caused it may not make progress soon.
    #[inline(always)]
    pub(crate) fn settle(&mut self, push: bool) {
        if self.state.work.has_tasks() {
            self.run_tasks(push);
        }
    }

    #[inline(never)]
    fn run_tasks(&mut self, push: bool) {
        while let Some(task) = self.state.work.next_task() {
            match task {
                Task::Transmit(link) => {
                    if self.transmit(link) && push {
                        self.push_out(link);
                    }
                }
                Task::Fail(link, error) => self.end_link(link, error),
                Task::Deliver(arrival, receive) => self.deliver(arrival, receive),
                Task::Stripe { name, len, rails } => self.stripe(name, len, rails),
                Task::Redo(link, request) => self.redo(link, request),
                Task::Continue(sequel, outcome) => self.carry_on(sequel, outcome),
                Task::Connect(endpoint) => self.advance_connect(endpoint, false),
                Task::Hangup(endpoint, error) => self.hang_up(endpoint, error),
                Task::Wake(topic) => self.state.notices.push_back(Notice::Wake(topic)),
                Task::Regrant => self.regrant(),
            }
        }
    }

    fn carry_on(&mut self, sequel: Sequel, outcome: Outcome) {
        let state = &mut self.state;
        match sequel {
            Sequel::Nothing => {}
            Sequel::Piece(name) => self.end_piece(name, outcome.result),
            Sequel::Placed { buffer, offset } => state.on_placed(buffer, offset, outcome),
            Sequel::Greeted(link) => state.on_greeted(link),
            Sequel::Served(link) => {
                if let Some(link) = state.links.get_mut(link) {
                    link.serving -= 1;
                }
            }
            Sequel::Settled(link) => state.on_settled(link, outcome.result),
            Sequel::Barrier { link, is_fence } => state.on_barrier(link, is_fence, outcome.result),
            Sequel::Flushed { whole, endpoint, through } => {
                if let Some(endpoint) = state.endpoints.get_mut(endpoint) {
                    endpoint.flushed = endpoint.flushed.max(through);
                }
                self.end_piece(whole, outcome.result);
            }
        }
    }

    /// One of the things that the request called `name` waits for has ended.
    fn end_piece(&mut self, name: Key, result: Result<()>) {
        let Some(waiting) = self.state.waiting.get_mut(name) else { return };
        if let Err(error) = result {
            waiting.request.doom(error);
        }
        waiting.pieces -= 1;
        let (0, link) = (waiting.pieces, waiting.link) else { return };
        let Some(request) = self.state.stop_waiting(name) else { return };
        match (request.step, link) {
            (Step::Reading, Some(link)) => self.finish_reading(link, request),
            (Step::Flushing { operations }, Some(link)) => {
                self.state.finish_flush(link, operations, request);
            }
            _ => self.state.work.finish(request),
        }
    }
}
