//! Making a link, and what is said first on it: who we are, and which endpoint sends on it.

use std::rc::Rc;

use ucs::slab::Key;
use ucs::{Result, Status, error};

use super::Path;
use crate::address::Card;
use crate::data::Datatype;
use crate::engine::{
    Engine, Line, Operation, Peer, Release, Sent, Sequel, State, Step, TIED, Task, Violation,
    other_half,
};
use crate::wire::{Frame, Goodbye, Hello, Open};

/// The longest worker address that is taken from a peer.
pub(super) const MAX_ADDRESS: usize = 64 << 10;

/// A link carries the pair of the side that made it, and that of the other if it was shared.
const MAX_PAIRS: usize = 2;

impl Engine {
    /// Connects a path, and returns its link, which the caller now holds.
    pub(super) fn dial(&mut self, path: &Path, card: &Rc<Card>, rail: bool) -> Result<Key> {
        let (interface, address) =
            (&mut self.interfaces[path.interface], &card.entries[path.entry].address);
        let mut key = self.state.link_for(path.interface, interface.connect(address)?);
        // The transport has shared the peer's connection, which we are using already.
        if self.state.links.get(key).is_some_and(|link| link.greeted) {
            key = self.state.link_for(path.interface, interface.connect(address)?);
        }
        let link = self.state.links.get_mut(key).ok_or(Status::NotConnected)?;
        (link.holders, link.release, link.greeted) = (link.holders + 1, Release::Owed, true);
        link.peer = Some(Peer { card: card.clone(), entry: path.entry });
        // A local transport has said at once whether it can.
        link.proven |= !path.is_network;
        if self.ports[path.interface].carries_messages {
            // SAFETY: our address does not change, and every link ends before the engine does.
            #[allow(unsafe_code)]
            let address = unsafe { Datatype::contiguous(self.address.as_bytes().into()) };
            let hello = self.state.work.spawn(Step::Hello { rail }, address, Sequel::Greeted(key));
            self.state.queue(key, Line::Replies, hello);
        }
        Ok(key)
    }

    pub(crate) fn send_hello(
        &mut self,
        key: Key,
        rail: bool,
        hello: &mut Operation,
    ) -> Result<Sent, Status> {
        let mut outlet = self.outlet(key);
        let len = (hello.len - hello.offset).min(outlet.copy_limit::<Hello>());
        let left = (hello.len - hello.offset - len) as u64;
        let header = Hello { interface: outlet.link.interface as u64, rail: rail.into(), left };
        outlet.send_copy((header, &[]), hello, (len, true))?;
        Ok(if left == 0 { Sent::All } else { Sent::Part })
    }

    pub(crate) fn open_pair(&mut self, link: Key, pair: u64) {
        self.state.say(link, Frame::Open(Open { pair }));
    }
}

impl State {
    /// The link is known to be connected.
    pub(crate) fn on_greeted(&mut self, key: Key) {
        if let Some(link) = self.links.get_mut(key) {
            link.proven = true;
            if let Some(endpoint) = link.racer {
                self.work.schedule(Task::Connect(endpoint));
            }
        }
    }

    pub(crate) fn on_hello(
        &mut self,
        key: Key,
        hello: Hello,
        part: &[u8],
    ) -> Result<(), Violation> {
        let link = self.link(key)?;
        if link.greeting.len() + part.len() > MAX_ADDRESS {
            return Err(Violation("has an address that is too long"));
        }
        link.greeting.extend_from_slice(part);
        if hello.left > 0 {
            return Ok(());
        }
        let (card, entry) =
            (Card::unpack(&std::mem::take(&mut link.greeting)), hello.interface as usize);
        if card.as_ref().is_err_and(|why| why.status() == Status::Unsupported) {
            return Err(Violation("has a worker address of another format version"));
        }
        let card = card.ok().filter(|card| entry < card.entries.len());
        let card = card.ok_or(Violation("has an address that cannot be read"))?.into();
        link.peer.get_or_insert(Peer { card, entry });
        link.is_peers_rail = hello.rail != 0;
        self.on_greeted(key);
        Ok(())
    }

    /// Our half of a pair that the peer names, unless we have finished with it. It is made now if
    /// the user has yet to.
    fn half_of(&mut self, peer: u128, pair: u64) -> Option<Key> {
        let was_made =
            pair & TIED != 0 || self.endpoints.made.get(&peer).is_some_and(|&made| pair < made);
        let known = self.endpoints.pairs.get(&(peer, pair)).copied();
        known.or_else(|| (!was_made).then(|| self.endpoints.paired(peer, pair)))
    }

    /// Tells the peer, after the link's messages, that our half of `pair` has closed.
    pub(crate) fn say_goodbye(&mut self, link: Key, pair: u64, sequel: Sequel) {
        let goodbye = self.work.spawn_note(Step::Goodbye, other_half(pair), sequel);
        self.queue(link, Line::Sends, goodbye);
    }

    pub(crate) fn on_open(&mut self, key: Key, Open { pair }: Open) -> Result<(), Violation> {
        let link = self.link(key)?;
        let peer = link.peer_worker().filter(|_| link.inlet_of.len() < MAX_PAIRS);
        let peer = peer.ok_or(Violation("opens an endpoint out of turn"))?;
        let endpoint_key = self.half_of(peer, pair);
        let endpoint = endpoint_key.and_then(|key| self.endpoints.get_mut(key));
        if pair & TIED != 0 && endpoint.as_ref().is_none_or(|endpoint| endpoint.error().is_some()) {
            // Our half has closed before it had a link on which to say so.
            self.owe_answer(key)?;
            self.say_goodbye(key, pair, Sequel::Served(key));
        } else if let Some((endpoint_key, endpoint)) = endpoint_key.zip(endpoint) {
            if endpoint.inlet.is_some() {
                return Err(Violation("opens an endpoint twice"));
            }
            endpoint.inlet = Some(key);
            self.link(key)?.inlet_of.push(endpoint_key);
            self.work.schedule(Task::Connect(endpoint_key));
        }
        Ok(())
    }

    pub(crate) fn on_goodbye(
        &mut self,
        key: Key,
        Goodbye { pair }: Goodbye,
    ) -> Result<(), Violation> {
        let peer = self.link(key)?.peer_worker();
        let endpoint = peer.and_then(|peer| self.half_of(peer, pair));
        let is_ours = |endpoint: &Key| {
            self.endpoints.get(*endpoint).is_some_and(|e| e.inlet.is_none_or(|inlet| inlet == key))
        };
        if let Some(endpoint) = endpoint.filter(is_ours) {
            self.link(key)?.inlet_of.retain(|other| *other != endpoint);
            let error = error!(ConnectionReset, "the peer has closed its endpoint");
            self.complete_stream(endpoint, error.clone());
            self.end_inlet(endpoint, error);
        }
        Ok(())
    }
}
