//! What only tcp does: gathering, sharing a socket, and failing to connect.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use gtest::interfaces::{Pair, Side};
use gtest::{DEADLINE, payload, until};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ucs::Status;
use ucs::codec::Field;
use uct::internals::tcp::{ADDRESS, Address, FrameHeader, Hello, MAGIC, VERSION};
use uct::{Endpoint, InterfaceParams, Started};

use crate::conformance::send;

pub(crate) const TCP: &str = "TLS=tcp";

pub(crate) fn address_of(side: &Side) -> Address {
    ADDRESS.unpack(&side.interface.address()).unwrap()
}

/// Connects `side` to a plain socket, and reads the hello from it.
pub(crate) fn connect_to_socket(side: &mut Side) -> (Endpoint, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address::new(7, listener.local_addr().unwrap());
    let endpoint = side.interface.connect(&ADDRESS.pack(&address)).unwrap();
    let (mut socket, _) = listener.accept().unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.read_exact(&mut [0; Hello::SIZE]).unwrap();
    (endpoint, socket)
}

/// Reads `count` frames of ten bytes, and checks that no more has been written.
fn expect_frames(socket: &mut TcpStream, count: usize) {
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.read_exact(&mut vec![0; count * (FrameHeader::SIZE + 10)]).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    assert!(socket.read(&mut [0]).is_err(), "more was written");
}

#[test]
fn the_first_send_goes_at_once_and_a_burst_completes_only_when_written() {
    let mut side = Side::open(TCP, false);
    let (endpoint, mut socket) = connect_to_socket(&mut side);
    for _ in 0..3 {
        assert_eq!(send(&mut side.interface, endpoint, 1, &[0; 10]), Ok(Started::Done));
        let burst: Vec<_> =
            (0..5).map(|_| send(&mut side.interface, endpoint, 1, &[0; 10])).collect();
        assert!(burst.iter().all(|sent| matches!(sent, Ok(Started::Pending(_)))));
        expect_frames(&mut socket, 1);
        side.progress();
        expect_frames(&mut socket, 5);
        assert!(
            matches!(burst[4], Ok(Started::Pending(last)) if side.seen.has_completed(endpoint, last))
        );
    }
}

#[test]
fn flushing_and_arming_write_what_was_gathered() {
    let mut side = Side::open(TCP, true);
    let (endpoint, mut socket) = connect_to_socket(&mut side);
    (0..3).for_each(|_| _ = send(&mut side.interface, endpoint, 1, &[0; 10]));
    assert_eq!(side.interface.flush(endpoint), Ok(Started::Done));
    expect_frames(&mut socket, 3);
    (0..3).for_each(|_| _ = send(&mut side.interface, endpoint, 1, &[0; 10]));
    assert_eq!(side.interface.arm(), Err(Status::Busy));
    expect_frames(&mut socket, 3);
}

#[test]
fn a_setting_turns_gathering_off() {
    let mut side = Side::open("TLS=tcp TCP_GATHER=off", false);
    let (endpoint, mut socket) = connect_to_socket(&mut side);
    (0..5).for_each(|_| {
        assert_eq!(send(&mut side.interface, endpoint, 1, &[0; 10]), Ok(Started::Done))
    });
    expect_frames(&mut socket, 5);
}

/// The established connections that were accepted on `port`.
fn connections_on(port: u16) -> usize {
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[1].ends_with(&format!(":{port:04X}")) && row[3] == "01").count()
}

#[test]
fn two_sides_that_connect_at_once_end_up_on_one_socket() {
    let mut pair = Pair::new(TCP);
    let (near_address, endpoint) = (pair.near.interface.address(), pair.endpoint);
    let back = pair.far().interface.connect(&near_address).unwrap();
    let ports = [address_of(&pair.near).port, address_of(pair.far()).port];
    pair.until("the merge", |_| ports.map(connections_on).iter().sum::<usize>() == 1);
    send(&mut pair.near.interface, endpoint, 1, b"out").map(drop).unwrap();
    send(&mut pair.far().interface, back, 1, b"in").map(drop).unwrap();
    pair.until("both messages", |pair| {
        pair.near.seen.messages.len() + pair.far().seen.messages.len() == 2
    });
    assert_eq!((pair.near.seen.messages[0].0, pair.far().seen.messages[0].0), (endpoint, back));
}

/// Two sides that have dialled each other and made no progress, the lower token first.
fn crossed() -> [(Side, Endpoint); 2] {
    let mut sides = [Side::open(TCP, false), Side::open(TCP, false)];
    sides.sort_by_key(|side| address_of(side).token);
    let [mut low, mut high] = sides;
    let ends = [
        low.interface.connect(&high.interface.address()),
        high.interface.connect(&low.interface.address()),
    ];
    let [of_low, of_high] = ends.map(Result::unwrap);
    [(low, of_low), (high, of_high)]
}

#[test]
fn what_follows_an_invitation_is_delivered_though_our_own_dial_has_ended() {
    let [(mut low, of_low), (mut high, of_high)] = crossed();
    gtest::for_a_while(Duration::from_millis(5), || _ = low.progress());
    assert_eq!(send(&mut low.interface, of_low, 1, b"last words"), Ok(Started::Done));
    drop(low);
    high.interface.close(of_high);
    until("Closed", || high.progress() > 0 && !high.seen.closed.is_empty());
    assert_eq!(high.seen.messages[0].2, b"last words");
}

#[test]
fn a_reset_of_the_socket_that_is_only_written_closes_a_merging_connection() {
    for peer_token in [0, u128::MAX] {
        let mut side = Side::open(TCP, false);
        let (listener, ours) = (TcpListener::bind("127.0.0.1:0").unwrap(), address_of(&side));
        let peer = Address::new(peer_token, listener.local_addr().unwrap());
        let endpoint = side.interface.connect(&ADDRESS.pack(&peer)).unwrap();
        let (mut dial, mut hello) = (TcpStream::connect(ours.socket()).unwrap(), Vec::new());
        Hello { magic: MAGIC, version: VERSION, shared: 1, from: peer_token, to: ours.token }
            .append_to(&mut hello);
        dial.write_all(&hello).unwrap();
        gtest::for_a_while(Duration::from_millis(5), || _ = side.progress());
        assert!(side.seen.accepted.is_empty(), "the two did not merge");

        // The peer turns our dial away, and closes its own only when it sees that end.
        drop(listener);
        dial.set_nonblocking(true).unwrap();
        until("Closed", || {
            if dial.read(&mut [0; 64]).is_ok_and(|len| len == 0) {
                let _ = dial.shutdown(std::net::Shutdown::Both);
            }
            side.progress() > 0 && !side.seen.closed.is_empty()
        });
        assert_eq!(side.seen.closed[0].0, endpoint);
    }
}

/// Whatever is connected, closed and connected again, and in whatever order the two sides hear of
/// it, a completed send arrives unless its sender is told that the connection has ended.
#[test]
fn connecting_and_closing_in_any_order_loses_nothing_silently() {
    proptest!(gtest::cases(150), |(steps in vec((0..2usize, 0..7u8, any::<Index>()), 0..40))| {
        let mut sides = [Side::open(TCP, false), Side::open(TCP, false)];
        let addresses = [1, 0].map(|side| sides[side].interface.address());
        let (mut dialled, mut closed, mut sent) = ([vec![], vec![]], [vec![], vec![]], Vec::new());
        for (side, action, which) in steps {
            let known = [&dialled[side][..], &sides[side].seen.accepted].concat();
            let (interface, chosen) = (&mut sides[side].interface, (!known.is_empty()).then(|| *which.get(&known)));
            match (action, chosen) {
                (0, _) | (_, None) if action < 4 => dialled[side].push(interface.connect(&addresses[side]).unwrap()),
                (1, Some(endpoint)) => {
                    interface.close(endpoint);
                    closed[side].push(endpoint);
                }
                (2 | 3, Some(endpoint)) => {
                    let id = sent.len() as u8;
                    if send(interface, endpoint, id, &[]).is_ok() && interface.flush(endpoint) == Ok(Started::Done) {
                        sent.push((side, endpoint, id));
                    }
                }
                _ => {
                    std::thread::sleep(Duration::from_micros(250));
                    sides[side].progress();
                }
            }
        }
        until("every send to be accounted for", || {
            sides.iter_mut().for_each(|side| _ = side.progress());
            sent.iter().all(|&(side, endpoint, id)| {
                sides[1 - side].seen.messages.iter().any(|message| message.1 == id)
                    || closed[side].contains(&endpoint)
                    || sides[side].seen.closed.iter().any(|ended| ended.0 == endpoint)
            })
        });
        for (_, error) in sides.iter().flat_map(|side| &side.seen.closed) {
            prop_assert_eq!(error.status(), Status::ConnectionReset, "{}", error);
            prop_assert!(!closed.concat().is_empty());
        }
    });
}

#[test]
fn a_round_ends_though_each_completion_causes_another() {
    let mut side = Side::open(TCP, false);
    let (endpoint, _socket) = connect_to_socket(&mut side);
    let mut completions = 0;
    while completions == 0 || side.interface.poll().is_some() {
        (0..2).for_each(|_| _ = send(&mut side.interface, endpoint, 1, &[]));
        assert_eq!(side.interface.flush(endpoint), Ok(Started::Done));
        completions += 1;
        assert!(completions < 1000, "the round does not end");
    }
}

#[test]
fn completed_sends_survive_a_close_that_the_peer_writes_into() {
    let mut pair = Pair::new(TCP);
    let (accepted, endpoint) = (pair.accepted(), pair.endpoint);
    let (mut far, mut near) = (pair.take_far().unwrap(), pair.near);
    let mut count = 0;
    while send(&mut near.interface, endpoint, 1, &payload(count, 60_000)).is_ok()
        && near.interface.flush(endpoint) == Ok(Started::Done)
    {
        count += 1;
    }
    std::thread::scope(|scope| {
        scope.spawn(move || drop(near));
        std::thread::sleep(Duration::from_millis(50));
        let _ = send(&mut far.interface, accepted, 1, b"this would reset a closed socket");
        until("Closed", || far.progress() > 0 && !far.seen.closed.is_empty());
    });
    assert_eq!(far.seen.messages.len() as u64, count);
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let config = gtest::config(&format!("TLS=tcp TCP_PORT_RANGE={port}")).uct;
    let found = uct::discover(&config, &uct::components(&config)).unwrap();
    let error = found.resources[0].open(&InterfaceParams::default()).unwrap_err();
    assert_eq!(error.status(), Status::Busy);
    assert!(
        error.to_string().contains(&format!("UCX_TCP_PORT_RANGE={port} is already in use")),
        "{error}"
    );
}

#[test]
fn a_host_that_does_not_answer_times_out_and_wakes_a_sleeper() {
    // A listener whose backlog is full drops connection requests, as a dead route does.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address: SocketAddr = listener.local_addr().unwrap();
    rustix::net::listen(&listener, 0).unwrap();
    let _filler = TcpStream::connect(address).unwrap();

    let mut side = Side::open("TLS=tcp TCP_CONNECT_TIMEOUT=300ms", true);
    let endpoint = side.interface.connect(&ADDRESS.pack(&Address::new(7, address))).unwrap();
    assert!(matches!(send(&mut side.interface, endpoint, 1, &[]), Ok(Started::Pending(_))));
    until("quiet", || side.progress() == 0 && side.interface.arm().is_ok());
    assert!(ucs::sys::wait_readable(side.interface.event_fd().unwrap(), DEADLINE).unwrap());
    until("Closed", || side.progress() > 0 && !side.seen.closed.is_empty());
    let error = &side.seen.closed[0].1;
    assert_eq!(error.status(), Status::TimedOut);
    assert!(
        error.to_string().contains("UCX_TCP_CONNECT_TIMEOUT") && side.seen.completed.is_empty()
    );
}

#[test]
fn an_address_whose_port_has_a_new_owner_is_refused() {
    let (mut stale, mut owner) = (Side::open(TCP, false), Side::open(TCP, false));
    let address = Address { token: 7, ..address_of(&owner) };
    let endpoint = stale.interface.connect(&ADDRESS.pack(&address)).unwrap();
    send(&mut stale.interface, endpoint, 1, b"not for you").map(drop).unwrap();
    until("Closed", || owner.progress() + stale.progress() > 0 && !stale.seen.closed.is_empty());
    assert!(
        stale.seen.closed[0].1.to_string().contains("no longer has that port"),
        "{:?}",
        stale.seen.closed
    );
    assert!(owner.seen.accepted.is_empty() && owner.seen.messages.is_empty());
}

#[test]
fn a_loopback_address_of_another_host_is_not_dialled() {
    let mut side = Side::open(TCP, false);
    let mut address = address_of(&side);
    address.namespace.host ^= 1;
    let error = side.interface.connect(&ADDRESS.pack(&address)).unwrap_err();
    assert!(
        error.status() == Status::Unreachable && error.to_string().contains("another host"),
        "{error}"
    );
}

#[test]
fn strangers_on_the_port_do_not_keep_a_peer_out() {
    let mut far = Side::open(TCP, false);
    let strangers =
        [&b""[..], b"UC", b"GET / HTTP/1.1\r\n\r\n", b"UCRT\x09", &[0xff; 200]].map(|bytes| {
            let mut socket = TcpStream::connect(address_of(&far).socket()).unwrap();
            socket.write_all(bytes).unwrap();
            socket
        });
    let mut near = Side::open(TCP, false);
    let endpoint = near.interface.connect(&far.interface.address()).unwrap();
    send(&mut near.interface, endpoint, 1, b"real").map(drop).unwrap();
    until("the real message", || far.progress() > 0 && !far.seen.messages.is_empty());
    assert_eq!(
        (far.seen.accepted.len(), far.seen.messages.len(), far.seen.closed.len()),
        (1, 1, 0)
    );
    drop(strangers);
}
