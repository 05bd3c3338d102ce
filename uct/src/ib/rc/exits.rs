//! Hearing at once that a peer on this host has exited.
//!
//! An adapter drops packets for a dead process in silence, as a broken link does, so by itself it
//! finds out only when its retries run out. The kernel knows better, of its own processes.

use std::os::fd::OwnedFd;

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use ucs::sys::Interest;
use ucs::{Result, Status, error};

use super::Rc;
use super::queues::Queues;
use super::wire::Address;

/// The processes of local peers, by the tokens of their interfaces, which the poller reports.
pub(super) type Processes = FxHashMap<u64, OwnedFd>;

impl<Q: Queues> Rc<Q> {
    /// Fails if the peer is known to have exited. One that cannot be watched is left to probes.
    pub(super) fn watch_process(&mut self, peer: &Address) -> Result<()> {
        let own = &self.wireup.address;
        let is_new_neighbour = peer.namespace == own.namespace
            && peer.pid != own.pid
            && !self.processes.contains_key(&peer.token);
        let pid = i32::try_from(peer.pid).ok().filter(|_| is_new_neighbour).and_then(Pid::from_raw);
        match pid.map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
            Some(Ok(fd)) => {
                if self.poller.watch(&fd, peer.token, Interest::NONE, Interest::READ).is_ok() {
                    self.processes.insert(peer.token, fd);
                }
                Ok(())
            }
            Some(Err(Errno::SRCH)) => Err(error!(Unreachable, "the peer has exited")),
            _ => Ok(()),
        }
    }

    /// Fails the connections of the processes that have exited.
    pub(super) fn notice_exits(&mut self) {
        if self.processes.is_empty() {
            return;
        }
        for (token, _) in self.poller.ready() {
            let Some(fd) = self.processes.remove(&token) else { continue };
            self.poller.forget(fd);
            for key in self.keys() {
                if let Some(connection) = self.connections.get_mut(key)
                    && connection.peer.token == token
                {
                    connection.is_told = true;
                    connection.failure.take_if(|error| error.status() == Status::EndpointTimeout);
                    self.fail(key, error!(ConnectionReset, "the peer has exited"));
                }
            }
        }
    }

    /// Stops watching the processes to which no connection is left.
    pub(super) fn forget_processes(&mut self) {
        if self.processes.is_empty() {
            return;
        }
        let peers: FxHashSet<_> = self.connections.iter().map(|(_, c)| c.peer.token).collect();
        let unused = self.processes.extract_if(|token, _| !peers.contains(token));
        unused.for_each(|(_, fd)| self.poller.forget(fd));
    }
}
