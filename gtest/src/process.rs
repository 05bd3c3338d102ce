//! A ucp worker in a process of its own: `src/bin/peer.rs`.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use ucp::{Address, Worker};

use crate::{DEADLINE, until};

/// Gives the other end of `channel` our address, and returns its own.
pub fn swap_addresses(channel: &mut UnixStream, worker: &Worker) -> Address {
    channel.set_read_timeout(Some(DEADLINE)).unwrap();
    // Padded to a fixed size, as MPI launchers do.
    let mut slot = worker.address().as_bytes().to_vec();
    slot.resize(4096, 0);
    channel.write_all(&slot).unwrap();
    channel.read_exact(&mut slot).unwrap();
    Address::from_bytes(&slot).unwrap()
}

/// The process. It is killed when this is dropped.
pub struct Peer {
    child: Child,
    channel: UnixStream,
    /// Its worker's address.
    pub address: Address,
}

impl Peer {
    /// Starts `program` with `settings`, in the role that the words of `role` give.
    pub fn start(program: &str, settings: &str, role: &str, ours: &Worker) -> Self {
        let (mut channel, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(program);
        let child =
            command.arg(settings).args(role.split(' ')).stdin(OwnedFd::from(theirs)).spawn();
        drop(command);
        let address = swap_addresses(&mut channel, ours);
        Self { child: child.unwrap(), channel, address }
    }

    /// Waits for it to say that it has done its part and makes no more progress.
    pub fn await_stall(&mut self, mut progress: impl FnMut()) {
        self.channel.set_nonblocking(true).unwrap();
        until("the peer to stall", || {
            progress();
            self.channel.read(&mut [0]).is_ok_and(|len| len == 1)
        });
    }

    /// Sends it SIGKILL, and waits until it is gone.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Waits for it to exit, which it must do successfully.
    pub fn await_success(&mut self, mut progress: impl FnMut()) {
        until("the peer to exit", || {
            progress();
            self.child.try_wait().unwrap().is_some()
        });
        assert!(self.child.wait().unwrap().success(), "the peer failed");
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}
