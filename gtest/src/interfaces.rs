//! Connected uct interfaces, with a record of their events.

use std::sync::Arc;

use ucs::sys::wait_readable;
use ucs::{Error, Status};
use uct::{
    Access, Endpoint, Event, Interface, InterfaceParams, IoVec, LocalKey, MemoryDomain, Region,
    RegisterParams, Started, Ticket,
};

use crate::{DEADLINE, config, until};

/// What an interface has reported.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Seen {
    pub messages: Vec<(Endpoint, u8, Vec<u8>)>,
    pub fetched: Vec<(Ticket, Vec<u8>)>,
    pub completed: Vec<(Endpoint, Ticket)>,
    pub writable: Vec<Endpoint>,
    pub accepted: Vec<Endpoint>,
    pub closed: Vec<(Endpoint, Error)>,
}

impl Seen {
    /// Notes `event`, and checks the rules that hold for every transport.
    pub fn record(&mut self, event: Event<'_>) {
        let is_open = |endpoint| self.closed.iter().all(|(closed, _)| *closed != endpoint);
        match event {
            Event::Message { endpoint, id, data } => {
                assert!(is_open(endpoint), "a message followed Closed");
                self.messages.push((endpoint, id, data.to_vec()));
            }
            Event::Fetched { ticket, data, .. } => self.fetched.push((ticket, data.to_vec())),
            Event::Completed { endpoint, through } => {
                assert!(is_open(endpoint), "a completion followed Closed");
                assert!(!self.has_completed(endpoint, through), "tickets did not rise");
                self.completed.retain(|(known, _)| *known != endpoint);
                self.completed.push((endpoint, through));
            }
            Event::Writable { endpoint } => self.writable.push(endpoint),
            Event::Accepted { endpoint } => {
                assert!(
                    self.messages.iter().all(|m| m.0 != endpoint),
                    "Accepted followed a message"
                );
                self.accepted.push(endpoint);
            }
            Event::Closed { endpoint, error } => {
                assert!(is_open(endpoint), "Closed came twice");
                self.closed.push((endpoint, error));
            }
            _ => {}
        }
    }

    /// Why `endpoint` closed, if it has.
    pub fn failure(&self, endpoint: Endpoint) -> Option<&Error> {
        self.closed.iter().find(|(closed, _)| *closed == endpoint).map(|(_, error)| error)
    }

    /// Whether `ticket` has completed.
    pub fn has_completed(&self, endpoint: Endpoint, ticket: Ticket) -> bool {
        self.completed.iter().any(|&(known, through)| known == endpoint && through >= ticket)
    }
}

/// An interface, its domain and its events.
#[allow(missing_docs)]
pub struct Side {
    pub interface: Interface,
    pub domain: Arc<dyn MemoryDomain>,
    pub seen: Seen,
}

impl Side {
    /// Opens the one device that `settings` leave.
    pub fn open(settings: &str, wakeup: bool) -> Self {
        let config = config(settings).uct;
        let found = uct::discover(&config, &uct::components(&config)).unwrap();
        let [resource] = &found.resources[..] else { panic!("{settings} selects {found:?}") };
        let mut params = InterfaceParams::default();
        params.wakeup = wakeup;
        let interface = resource.open(&params).unwrap();
        Self { interface, domain: resource.domain.clone(), seen: Seen::default() }
    }

    /// One progress call.
    pub fn progress(&mut self) -> usize {
        self.interface.progress(|event| self.seen.record(event))
    }

    /// Makes progress as a program that sleeps would, until `done`.
    #[track_caller]
    pub fn sleep_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until("the sleeper", || {
            while self.progress() > 0 {}
            done(self) || {
                match (self.interface.arm(), self.interface.event_fd()) {
                    (Ok(()), Some(fd)) => {
                        assert!(wait_readable(fd, DEADLINE).unwrap(), "a wake-up was lost")
                    }
                    (armed, _) => assert_eq!(armed, Err(Status::Busy)),
                }
                false
            }
        });
    }

    /// Whether it is on an RDMA adapter. A connection then opens only as both sides make progress,
    /// and zero-copy memory must be registered.
    pub fn is_adapter(&self) -> bool {
        self.domain.query().local_keys
    }

    /// `count`, or less of it on an adapter, which may be one in an emulated machine.
    pub fn effort(&self, count: u32) -> u32 {
        if self.is_adapter() { count.div_ceil(8).min(1000) } else { count }
    }

    /// Registers `memory` for this side's zero-copy operations, if the domain needs that.
    ///
    /// # Safety
    /// The memory is writable, and outlives the region.
    #[allow(unsafe_code)]
    pub unsafe fn pin(&self, memory: IoVec) -> (Option<Region>, LocalKey) {
        let mut params = RegisterParams::from(Access::empty());
        params.local_write = true;
        // SAFETY: peers get no access, and the caller vouches for the rest.
        let region =
            self.is_adapter().then(|| unsafe { self.domain.register(memory, params) }.unwrap());
        let key = region.as_ref().map(Region::local_key).unwrap_or_default();
        (region, key)
    }
}

/// A near side with an endpoint to a far side. For `self` they are one interface.
#[allow(missing_docs)]
pub struct Pair {
    pub near: Side,
    far: Option<Side>,
    pub endpoint: Endpoint,
}

impl Pair {
    /// Connects two interfaces of the transport that `settings` select.
    pub fn new(settings: &str) -> Self {
        Self::open(settings, false)
    }

    /// The same, with or without the ability to sleep.
    pub fn open(settings: &str, wakeup: bool) -> Self {
        let mut near = Side::open(settings, wakeup);
        let far = (near.interface.device().scope != uct::Scope::Process)
            .then(|| Side::open(settings, wakeup));
        let address = far.as_ref().unwrap_or(&near).interface.address();
        let endpoint = near.interface.connect(&address).unwrap();
        let mut pair = Self { near, far, endpoint };
        if pair.near.is_adapter() {
            pair.accepted();
        }
        pair
    }

    /// A near side that is already connected to the far side of another pair, or another process.
    pub fn of(near: Side, endpoint: Endpoint) -> Self {
        Self { near, far: None, endpoint }
    }

    /// Connects a new near side to this far side, and waits until that has accepted it.
    pub fn another(&mut self, settings: &str) -> Self {
        let (mut near, far) = (Side::open(settings, false), self.far());
        let (endpoint, before) =
            (near.interface.connect(&far.interface.address()).unwrap(), far.seen.accepted.len());
        until("the connection", || {
            near.progress() + far.progress() > 0 && far.seen.accepted.len() > before
        });
        Self::of(near, endpoint)
    }

    /// The far side.
    pub fn far(&mut self) -> &mut Side {
        self.far.as_mut().unwrap_or(&mut self.near)
    }

    /// The far side, if it is an interface of its own.
    pub fn take_far(&mut self) -> Option<Side> {
        self.far.take()
    }

    /// Makes progress on both sides until `done`.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        until(what, || {
            done(self) || {
                self.near.progress();
                self.far.as_mut().map(Side::progress);
                false
            }
        });
    }

    /// Starts an operation on the near side, making progress while it is pushed back.
    #[track_caller]
    pub fn start(
        &mut self,
        mut operation: impl FnMut(&mut Interface, Endpoint) -> Result<Started, Status>,
    ) -> Result<Started, Status> {
        let mut result = Err(Status::NoResource);
        self.until("room", |pair| {
            result = operation(&mut pair.near.interface, pair.endpoint);
            result != Err(Status::NoResource)
        });
        result
    }

    /// Runs an operation to its end. A failure that only the far side can see closes the
    /// endpoint, and is returned like one that the near side saw.
    #[track_caller]
    pub fn run(
        &mut self,
        operation: impl FnMut(&mut Interface, Endpoint) -> Result<Started, Status>,
    ) -> Result<Started, Status> {
        let (started, endpoint) = (self.start(operation), self.endpoint);
        // An adapter can find the failure of an earlier operation before this one starts.
        let is_adapter = self.near.is_adapter();
        let has_completed = |seen: &Seen| match started {
            Ok(Started::Pending(ticket)) => seen.has_completed(endpoint, ticket),
            _ => !(is_adapter && started == Err(Status::NotConnected)),
        };
        self.until("completion", |pair| {
            has_completed(&pair.near.seen) || pair.near.seen.failure(endpoint).is_some()
        });
        let failure = self.near.seen.failure(endpoint).filter(|_| !has_completed(&self.near.seen));
        failure.map_or(started, |error| Err(error.status()))
    }

    /// Waits until all that was started has taken effect.
    #[track_caller]
    pub fn flush(&mut self) -> Result<(), Status> {
        self.run(Interface::flush).map(drop)
    }

    /// The far side's end of the connection.
    pub fn accepted(&mut self) -> Endpoint {
        self.until("the connection", |pair| !pair.far().seen.accepted.is_empty());
        self.far().seen.accepted[0]
    }
}
