//! Finding an endpoint's main link by trying its paths, best first.
//!
//! A path that has not connected after a while gets company from the next. Nothing of the user's
//! is sent until one has won, so a dead end loses nothing.

use std::rc::Rc;
use std::time::Duration;

use ucs::slab::Key;
use ucs::sys::Descriptor;
use ucs::{Error, Result, Status, log};

use super::Path;
use super::handshake::report_linked;
use crate::Address;
use crate::address::Card;
use crate::engine::{Engine, Release, Task, Timer, Way};

const TICK: Duration = Duration::from_millis(250);
/// The ticks for which a better transport is waited for, once the peer is known to make progress.
/// Until then its silence says nothing, since its connections may need the peer's worker.
const PATIENCE: u32 = 8;
/// The most paths of one transport that are tried at once.
const MAX_ABREAST: usize = 4;

struct Runner {
    path: Path,
    /// Once it has been started.
    link: Option<Key>,
}

pub(crate) struct Race {
    card: Rc<Card>,
    /// The paths that have not failed, best first.
    runners: Vec<Runner>,
    refusals: Vec<String>,
    status: Status,
    waited: u32,
    /// The server that waits to hear that we have connected.
    server: Option<Descriptor>,
}

impl Race {
    pub(crate) fn links(&self) -> impl Iterator<Item = Key> {
        self.runners.iter().filter_map(|runner| runner.link)
    }

    fn failure(&self) -> Error {
        Error::new(self.status, format!("the peer is unreachable: {}", self.refusals.join("; ")))
    }
}

impl Engine {
    /// Makes an endpoint, of which the caller has a handle. Fails if every path does at once.
    pub(crate) fn connect(&mut self, address: &Address) -> Result<Key> {
        let card = Rc::new(Card::unpack(address.as_bytes())?);
        let worker = card.identity.worker;
        let pair = self.state.endpoints.made.get(&worker).copied().unwrap_or(0);
        let key = self.state.endpoints.paired(worker, pair);
        if let Err(error) = self.begin_race(key, card, None) {
            self.state.tidy_endpoint(key);
            return Err(error);
        }
        self.state.endpoints.made.insert(worker, pair + 1);
        if let Some(endpoint) = self.state.endpoints.get_mut(key) {
            endpoint.handles += 1;
        }
        self.settle(true);
        if self.state.endpoints.get(key).is_some_and(|endpoint| endpoint.is_connecting()) {
            self.timers.set(TICK, Timer::Race(key));
            self.state.endpoints.list_as_busy(key);
        }
        Ok(key)
    }

    /// The paths of an endpoint's lanes, or the best one that it is still trying.
    #[cfg(feature = "capi")]
    pub(crate) fn paths_of(&self, key: Key) -> Vec<Path> {
        match self.state.endpoints.get(key).map(|endpoint| &endpoint.way) {
            Some(Way::Racing(race)) => {
                race.runners.iter().take(1).map(|runner| runner.path).collect()
            }
            Some(&Way::Linked(link)) => {
                (0..).map_while(|index| self.lane(link, index)).map(|lane| lane.path).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Starts a client's race, once its server has answered on `socket`.
    pub(super) fn race_to_server(
        &mut self,
        key: Key,
        card: Card,
        socket: Descriptor,
    ) -> Result<()> {
        self.begin_race(key, card.into(), Some(socket))?;
        self.timers.set(TICK, Timer::Race(key));
        Ok(())
    }

    fn begin_race(&mut self, key: Key, card: Rc<Card>, server: Option<Descriptor>) -> Result<()> {
        if let Some(link) = self.adoptable(key) {
            self.link_endpoint(key, link);
            return Ok(());
        }
        let mut refusals = Vec::new();
        let paths = self.paths(
            &card,
            |i| self.ports[i].carries_messages,
            |why| refusals.push(why.to_string()),
        );
        let runners = paths.into_iter().map(|path| Runner { path, link: None }).collect();
        let mut race = Box::new(Race {
            card,
            runners,
            refusals,
            status: Status::Unreachable,
            waited: 0,
            server,
        });
        self.start_runner(key, &mut race);
        if race.runners.is_empty() {
            return Err(race.failure());
        }
        self.state.endpoints.get_mut(key).ok_or(Status::NotConnected)?.way = Way::Racing(race);
        self.state.work.schedule(Task::Connect(key));
        Ok(())
    }

    /// The link that the peer's half of a pair has made, if ours can send on it too.
    fn adoptable(&self, key: Key) -> Option<Key> {
        let endpoint = self.state.endpoints.get(key)?;
        let (inlet, is_server) = (endpoint.inlet?, matches!(endpoint.way, Way::Socket(_)));
        let link = self.state.links.get(inlet)?;
        (is_server || link.holders == 0 && link.release != Release::Sent).then_some(inlet)
    }

    fn transport_of(&self, runner: &Runner) -> &'static str {
        self.interfaces[runner.path.interface].device().transport
    }

    /// Starts the best path that is waiting its turn.
    fn start_runner(&mut self, key: Key, race: &mut Race) {
        let is_next = |engine: &Self, race: &Race, runner: &Runner| {
            let running = race.runners.iter().filter(|other| other.link.is_some());
            let abreast =
                running.filter(|other| engine.transport_of(other) == engine.transport_of(runner));
            runner.link.is_none() && abreast.count() < MAX_ABREAST
        };
        while let Some(place) = race.runners.iter().position(|runner| is_next(self, race, runner)) {
            match self.dial(&race.runners[place].path, &race.card, false) {
                Ok(link) => {
                    race.runners[place].link = Some(link);
                    self.state.links.get_mut(link).expect("it has just been made").racer =
                        Some(key);
                    return;
                }
                Err(why) => self.strike(race, place, why),
            }
        }
    }

    fn strike(&self, race: &mut Race, place: usize, why: Error) {
        let path = self.describe_path(&race.runners.remove(place).path, &race.card);
        log!(Diag, "cannot connect {path}: {why}");
        race.refusals.push(format!("{path}: {why}"));
        race.status = why.status();
    }

    /// Takes the race of an endpoint, which the caller puts back.
    fn take_race(&mut self, key: Key) -> Option<Box<Race>> {
        let way = &mut self.state.endpoints.get_mut(key)?.way;
        match std::mem::replace(way, Way::Unused) {
            Way::Racing(race) => Some(race),
            other => {
                *way = other;
                None
            }
        }
    }

    fn put_race(&mut self, key: Key, race: Box<Race>) {
        if let Some(endpoint) = self.state.endpoints.get_mut(key) {
            endpoint.way = Way::Racing(race);
        }
    }

    pub(crate) fn on_runner_lost(&mut self, key: Key, link: Key, why: Error) {
        let Some(mut race) = self.take_race(key) else { return };
        if let Some(place) = race.runners.iter().position(|runner| runner.link == Some(link)) {
            self.strike(&mut race, place, why);
            self.start_runner(key, &mut race);
        }
        self.put_race(key, race);
        self.state.work.schedule(Task::Connect(key));
    }

    /// Links an endpoint if it has a winner, and fails it if it has no runner left.
    pub(crate) fn advance_connect(&mut self, key: Key, is_tick: bool) {
        if !self.state.endpoints.get(key).is_some_and(|endpoint| endpoint.is_connecting()) {
            return;
        }
        if let Some(link) = self.adoptable(key) {
            return self.link_endpoint(key, link);
        }
        let Some(mut race) = self.take_race(key) else { return };
        let winner = self.judge(key, &mut race, is_tick);
        let failure = race.runners.is_empty().then(|| race.failure());
        if let Some(runner) =
            race.runners.iter().find(|runner| winner.is_some() && runner.link == winner)
        {
            log!(Info, "connected over {}", self.describe_path(&runner.path, &race.card));
        }
        self.put_race(key, race);
        match (winner, failure) {
            (Some(link), _) => self.link_endpoint(key, link),
            (_, Some(error)) => self.end_endpoint(key, error),
            _ if is_tick => self.timers.set(TICK, Timer::Race(key)),
            _ => {}
        }
    }

    fn judge(&mut self, key: Key, race: &mut Race, is_tick: bool) -> Option<Key> {
        let proven = |(place, runner): (usize, &Runner)| {
            let link = self.state.links.get(runner.link?).filter(|link| link.proven)?;
            Some((place, runner.link?, link.answered))
        };
        let Some((place, link, answered)) = race.runners.iter().enumerate().find_map(proven) else {
            if is_tick {
                self.start_runner(key, race);
            }
            return None;
        };
        if is_tick && place > 0 {
            let transport = self.transport_of(&race.runners[place]);
            if race.runners[..place].iter().all(|better| self.transport_of(better) == transport) {
                race.waited += PATIENCE / 2;
            } else if answered {
                race.waited += 1;
            } else {
                self.ping(link);
            }
        }
        (place == 0 || race.waited >= PATIENCE).then_some(link)
    }

    /// Lets go of what an endpoint had while it was connecting. It has succeeded, or has `failure`.
    pub(crate) fn leave_way(&mut self, way: Way, failure: Option<&Error>) {
        match way {
            Way::Racing(race) => {
                race.links().for_each(|link| self.release_link(link));
                if let (Some(server), None) = (race.server, failure) {
                    report_linked(&server);
                }
            }
            Way::Socket(handshake) => self.close_handshake(*handshake),
            Way::Unused | Way::Linked(_) | Way::Ended(_) => {}
        }
    }
}
