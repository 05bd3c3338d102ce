//! The other process of the tests on an adapter: `rdma_peer SETTINGS ROLE`.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use gtest::interfaces::Side;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucs::Status;
use uct::{Access, InterfaceParams};

/// Gives the parent our address and a key, echoes its messages up to an empty one, and then makes
/// no more progress.
fn echo_and_stall(mut side: Side) {
    let mut channel = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned().unwrap());
    let memory = side.domain.allocate(1 << 20, Access::all()).unwrap();
    for mut slot in [side.interface.address(), memory.region().pack_key()] {
        slot.resize(256, 0);
        channel.write_all(&slot).unwrap();
    }
    for index in 0.. {
        side.sleep_until(|side| side.seen.messages.len() > index);
        let (endpoint, id, bytes) = side.seen.messages[index].clone();
        side.sleep_until(|side| {
            let echo = |frame: &mut [u8]| {
                frame.copy_from_slice(&bytes);
                bytes.len()
            };
            side.interface.am_bcopy(endpoint, id, bytes.len(), echo).is_ok()
        });
        if bytes.is_empty() {
            break;
        }
    }
    let _ = channel.read(&mut [0]);
}

fn exceed_the_locking_limit(side: Side) {
    // Root may lock any amount.
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    for limit in [64 << 10, 0] {
        setrlimit(Resource::Memlock, Rlimit { current: Some(limit), maximum: Some(limit) })
            .unwrap();
        let opened =
            side.domain.open_interface(side.interface.device(), &InterfaceParams::default());
        for error in
            [side.domain.allocate(1 << 20, Access::all()).unwrap_err(), opened.unwrap_err()]
        {
            assert_eq!(error.status(), Status::ExceedsLimit, "{error}");
            assert!(error.to_string().contains("`ulimit -l`"), "{error}");
        }
    }
}

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let side = Side::open(&arguments[0], true);
    match arguments[1].as_str() {
        "echo-and-stall" => echo_and_stall(side),
        "exceed-the-locking-limit" => exceed_the_locking_limit(side),
        role => panic!("unknown role {role}"),
    }
}
