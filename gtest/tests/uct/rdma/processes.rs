//! A peer in a process of its own: `src/bin/rdma_peer.rs`.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use gtest::interfaces::{Pair, Side};
use gtest::{DEADLINE, assert_same, payload, until};
use ucs::Status;
use uct::{Atomic, AtomicOp, RemoteKey, Segments, Width};

use crate::conformance::{fetch, get, send};

/// It is killed when this is dropped.
struct Process {
    child: Child,
    channel: UnixStream,
}

impl Process {
    fn start(settings: &str, role: &str) -> Self {
        let (channel, theirs) = UnixStream::pair().unwrap();
        channel.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdma_peer"));
        let child = command.args([settings, role]).stdin(OwnedFd::from(theirs)).spawn().unwrap();
        Self { child, channel }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Connects to a peer, has it echo `messages`, and leaves it stalled. Returns its address too.
fn meet(settings: &str, messages: &[Vec<u8>]) -> (Process, Pair, RemoteKey, [u8; 256]) {
    let (mut peer, mut near) =
        (Process::start(settings, "echo-and-stall"), Side::open(settings, true));
    let [address, key] = [[0; 256]; 2].map(|mut slot| {
        peer.channel.read_exact(&mut slot).unwrap();
        slot
    });
    let (endpoint, key) =
        (near.interface.connect(&address).unwrap(), near.domain.unpack_key(&key).unwrap());
    let messages = [messages, &[Vec::new()]].concat();
    for bytes in &messages {
        near.sleep_until(|near| send(&mut near.interface, endpoint, 1, bytes).is_ok());
    }
    near.sleep_until(|near| near.seen.messages.len() == messages.len());
    near.seen.messages.iter().zip(&messages).for_each(|(echo, sent)| assert_same(&echo.2, sent));
    (peer, Pair::of(near, endpoint), key, address)
}

pub(super) fn two_processes_exchange_messages_and_memory(settings: &str) {
    let messages: Vec<_> = (1..=100).map(|n| payload(n, n as usize * 83)).collect();
    let (_peer, mut pair, key, _) = meet(settings, &messages);

    let (len, start) = (key.size() as usize, key.start());
    let mut bytes = [payload(7, len), vec![0; len]].concat();
    let mut rest = uct::IoVec::from(&mut bytes[..]);
    // SAFETY: `bytes` outlives the region.
    let (_region, local) = unsafe { pair.near.pin(rest) };
    let (source, destination, keys) = ([rest.split_to(len)], [rest], [local]);
    // SAFETY: each runs to its end while `bytes` is left alone.
    unsafe {
        pair.run(|i, e| i.put_zcopy(e, Segments::registered(&source, &keys), &key, start))
            .map(drop)
            .unwrap();
        pair.run(|i, e| i.get_zcopy(e, Segments::registered(&destination, &keys), &key, start))
            .map(drop)
            .unwrap();
    }
    assert_same(&bytes[len..], &payload(7, len));

    let word = u64::from_ne_bytes(bytes[..8].try_into().unwrap());
    let atomic = |op, operand| Atomic { op, width: Width::U64, operand };
    for (op, operand, previous) in [
        (AtomicOp::CompareSwap { expected: !word }, 1, word),
        (AtomicOp::CompareSwap { expected: word }, 40, word),
        (AtomicOp::Add, 2, 40),
    ] {
        assert_eq!(fetch(&mut pair, &key, start, atomic(op, operand)), Ok(previous));
    }
    assert_eq!(get(&mut pair, &key, start, 8).unwrap(), 42u64.to_ne_bytes());
}

pub(super) fn a_sleeper_notices_a_killed_peer(settings: &str) {
    // On one host it takes no probe.
    let settings = format!("{settings} RC_KEEPALIVE_INTERVAL=inf");
    let (peer, Pair { mut near, endpoint, .. }, _, address) = meet(&settings, &[]);
    drop(peer);
    near.sleep_until(|near| !near.seen.closed.is_empty());
    assert_eq!(near.seen.failure(endpoint).unwrap().status(), Status::ConnectionReset);
    assert_eq!(near.interface.connect(&address).unwrap_err().status(), Status::Unreachable);
}

pub(super) fn passing_the_locking_limit_names_ulimit(settings: &str) {
    let mut peer = Process::start(settings, "exceed-the-locking-limit");
    until("the peer to exit", || peer.child.try_wait().unwrap().is_some());
    assert!(peer.child.wait().unwrap().success());
}
