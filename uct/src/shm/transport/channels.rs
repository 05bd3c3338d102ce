//! The life of an interface's channels: dialling, admitting and ending them.

use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};

use ucs::slab::Key;
use ucs::sys::Interest;
use ucs::sys::lobby::{BACKLOG_BATCHES, Verdict};
use ucs::{Error, Result, Status, error, log};

use super::{ADDRESS, Address, Notice, Shm};
use crate::shm::channel::Channel;
use crate::shm::segment::MAX_CHANNELS;
use crate::shm::socket::{self, Greeting, Received};

impl Shm {
    pub(super) fn reachable(&self, address: &[u8]) -> Result<Address> {
        let peer: Address = ADDRESS.unpack(address)?;
        match self.address.namespace.check_shared_with(peer.namespace, "network") {
            // A container may have no /proc, or a boot id of its own.
            Err(why) if !socket::is_bound(peer.interface) => Err(why),
            _ => Ok(peer),
        }
    }

    pub(super) fn add(&mut self, channel: Channel) -> Result<Key> {
        if self.channels.len() == MAX_CHANNELS {
            return Err(error!(
                ExceedsLimit,
                "an shm interface has at most {MAX_CHANNELS} endpoints"
            ));
        }
        Ok(self.channels.insert(channel))
    }

    /// Greets the peer, or has that tried again later.
    pub(super) fn introduce(&mut self, key: Key) -> Result<()> {
        let Some(channel) = self.channels.get_mut(key) else { return Ok(()) };
        let greeting =
            Greeting::new(self.doorbell.get().may_sleep, key.index(), self.address.interface);
        if channel.introduce(greeting, self.doorbell_file.as_fd())? {
            self.poller.watch(channel.socket(), key.to_bits(), Interest::NONE, Interest::READ)?;
        } else {
            self.unintroduced.push(key);
        }
        // Pairs with the fence in `Channel::announce_to_stranger`: what the peer wrote without
        // having read our greeting, it did not ring for.
        fence(Ordering::SeqCst);
        self.watched.add_unless_empty(key, channel);
        self.has_chores = true;
        Ok(())
    }

    /// Starts to end a channel. What is in its ring is still delivered.
    #[cold]
    fn end(&mut self, key: Key, error: Error) {
        if let Some(channel) = self.channels.get_mut(key).filter(|channel| channel.ended.is_none())
        {
            channel.end(error);
            self.poller.forget(channel.socket());
            self.watched.add_unless_empty(key, channel);
            self.ending.push(key);
            self.has_chores = true;
        }
    }

    pub(super) fn remove(&mut self, key: Key) -> Option<Channel> {
        let channel = self.channels.remove(key)?;
        self.poller.forget(channel.socket());
        self.watched.forget(&channel);
        self.budget.release(key, &channel);
        self.has_chores = true;
        Some(channel)
    }

    pub(super) fn check_sockets(&mut self) {
        for key in std::mem::take(&mut self.unintroduced) {
            self.introduce(key).unwrap_or_else(|error| self.end(key, error));
        }
        for (token, _) in self.poller.ready() {
            match Key::from_bits(token) {
                None => self.admit(token),
                Some(key) => {
                    if let Some(Err(error)) = self.channels.get_mut(key).map(Channel::read_socket) {
                        self.end(key, error);
                    }
                }
            }
        }
    }

    fn admit(&mut self, token: u64) {
        let admitted = self.lobby.serve(&self.poller, token, |socket, ()| {
            match socket::check_same_user(socket).and_then(|()| socket::receive(socket)) {
                Ok(Received::Greeting(greeting, files)) => Verdict::Admit((greeting, files)),
                Ok(Received::Nothing) => Verdict::Wait,
                Ok(Received::WakeUp) => Verdict::Refuse,
                Err(error) if error.status() == Status::ExceedsLimit => {
                    log!(Warn, "turned an shm peer away: {error}");
                    socket::turn_away(socket);
                    Verdict::Refuse
                }
                Err(error) => {
                    log!(Diag, "turned an shm peer away: {error}");
                    Verdict::Refuse
                }
            }
        });
        for (socket, (greeting, files)) in admitted {
            match Channel::accept(socket, greeting, &files).and_then(|channel| self.add(channel)) {
                Ok(key) => {
                    self.notices.push_back((key, Notice::Accepted(Some(greeting.interface))));
                    self.introduce(key).unwrap_or_else(|error| self.end(key, error));
                }
                Err(error) => log!(Warn, "turned an shm peer away: {error}"),
            }
        }
    }

    /// The oldest channel from `peer` that our user has yet to hear of. Ranks connect to each other
    /// before any makes progress, and would otherwise have two channels for each pair.
    pub(super) fn adopt(&mut self, peer: u128) -> Option<Key> {
        for _ in 0..BACKLOG_BATCHES {
            let Some(token) = self.lobby.backlog_token() else { break };
            self.admit(token);
        }
        let is_open = |channel: &Channel| channel.ended.is_none() && !channel.has_peer_closed();
        self.notices.iter_mut().find_map(|(key, notice)| {
            let Notice::Accepted(from) = notice else { return None };
            from.take_if(|from| *from == peer && self.channels.get(*key).is_some_and(is_open))?;
            Some(*key)
        })
    }
}
