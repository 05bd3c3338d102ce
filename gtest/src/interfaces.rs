//! Connected uct interfaces, with a record of their events.

use std::sync::Arc;

use ucs::{Error, Status};
use uct::{Endpoint, Event, Interface, InterfaceParams, MemoryDomain, Started, Ticket};

use crate::{config, until};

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
        Self { near, far, endpoint }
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
        let (started, endpoint) = (self.start(operation)?, self.endpoint);
        let Started::Pending(ticket) = started else { return Ok(started) };
        let failure =
            |seen: &Seen| seen.closed.iter().find(|c| c.0 == endpoint).map(|c| c.1.status());
        self.until("completion", |pair| {
            pair.near.seen.has_completed(endpoint, ticket) || failure(&pair.near.seen).is_some()
        });
        failure(&self.near.seen)
            .filter(|_| !self.near.seen.has_completed(endpoint, ticket))
            .map_or(Ok(started), Err)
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
