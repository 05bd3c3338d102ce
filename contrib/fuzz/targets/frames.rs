//! What a peer that holds the address sends on a connection: ucp's messages over shm, tcp and rc,
//! the frames of tcp, and the immediate data of rc. The worker's own user acts in between.
//!
//! The first byte chooses the carrier, and the first byte of each step what the step is.
#![no_main]

use std::cell::RefCell;

use ucp::Address;
use ucp::internals::wire::Frame;
use ucr_fuzz::tcp::{Socket, frame};
use ucr_fuzz::user::{ACTS, Host, User};
use ucr_fuzz::{BREAK, begin, find, interface, rc, reseal, resources, settle, steps, worker};
use uct::internals::tcp::Kind;
use uct::{Access, Allocation, Endpoint, Event, Interface, Resource};

const TCP: u8 = 0;
const SHM: u8 = 1;
const RC: u8 = 2;
/// To a tcp interface without ucp, which serves puts, gets and atomics itself.
const BARE_TCP: u8 = 3;

/// Then an act of the user's and its choice.
const ACT: u8 = 0;
/// Then an id, a detail, a number of zeros to append (2), and bytes. On rc the detail is credits.
const MESSAGE: u8 = 1;
/// The same, as a bulk frame of tcp of which the detail says how much payload comes at first.
const BULK: u8 = 2;
/// The same, as a frame of tcp whose kind is the detail.
const FRAME: u8 = 3;
/// Then bytes for the socket.
const BYTES: u8 = 4;
/// Later steps take the other of two sockets.
const SWITCH: u8 = 5;

struct World {
    /// For the first three carriers.
    hosts: [Host; 3],
    resources: [Resource; 2],
    port: RefCell<rc::Port>,
    region: Allocation,
}

thread_local!(static WORLD: &'static World = Box::leak(Box::new(World::new())));

enum Step<'a> {
    Act(u8, u8),
    Message { form: u8, id: u8, detail: u8, body: Vec<u8> },
    Bytes(&'a [u8]),
    Switch,
}

fn parse(step: &[u8]) -> Option<Step<'_>> {
    Some(match (step.first()? % 8, &step[1..]) {
        (ACT, &[act, choice, ..]) => Step::Act(act, choice),
        (form @ MESSAGE..=FRAME, &[id, detail, low, high, ref bytes @ ..]) => {
            let mut body = bytes.to_vec();
            reseal(&mut body);
            body.resize(bytes.len() + usize::from(u16::from_le_bytes([low, high])), 0);
            Step::Message { form, id, detail, body }
        }
        (BYTES, bytes) => Step::Bytes(bytes),
        (SWITCH, _) => Step::Switch,
        _ => return None,
    })
}

fn message_step(form: u8, id: u8, detail: u8, body: &[u8]) -> Vec<u8> {
    let zeros = body.iter().rev().take(u16::MAX.into()).take_while(|&&byte| byte == 0).count();
    // A header keeps its zeros, so that they can be changed.
    let zeros = zeros.min(body.len().saturating_sub(64));
    let front = [form, id, detail, zeros as u8, (zeros >> 8) as u8];
    [&front, &body[..body.len() - zeros], &BREAK].concat()
}

/// Sends a message, unless it is too long or finds no room.
fn send(interface: &mut Interface, endpoint: Endpoint, id: u8, body: &[u8]) {
    _ = interface.am_bcopy(endpoint, id, body.len(), |room| {
        room.copy_from_slice(body);
        body.len()
    });
}

fn drain(interface: &mut Interface, mut handle: impl FnMut(Event<'_>)) {
    for _ in 0..64 {
        if interface.arm().is_ok() & (interface.progress(&mut handle) == 0) {
            return;
        }
    }
}

/// Writes a step to one of two sockets. `pause` lets the other end read.
fn write(sockets: &mut [Option<Socket>; 2], to: &[u8], step: Step<'_>, mut pause: impl FnMut()) {
    let socket = sockets[0].get_or_insert_with(|| Socket::greet(to));
    match step {
        Step::Message { form: BULK, id, detail, body } => {
            let header_len = Frame::parse(id, &body).map_or(0, |(frame, _)| frame.shape().1);
            let bytes = frame(Kind::Bulk as u8, id, header_len, &body);
            let late = (body.len() - header_len).saturating_sub(detail.into());
            let (first, rest) = bytes.split_at(bytes.len() - late);
            socket.write(first);
            pause();
            socket.write(rest);
        }
        Step::Message { form, id, detail, body } => {
            let kind = if form == FRAME { detail } else { Kind::Message as u8 };
            socket.write(&frame(kind, id, 0, &body));
        }
        Step::Bytes(bytes) => socket.write(bytes),
        Step::Switch => sockets.swap(0, 1),
        Step::Act(..) => {}
    }
    pause();
}

impl World {
    fn new() -> Self {
        let named = |tls| format!("TLS={tls} KEY_MODE=caller KEY_ADDRESSING=offset");
        let hosts = [named("tcp"), named("sm"), "TLS=rc".into()].map(|text| Host::new(&text));
        let resources = ["TLS=tcp", "TLS=posix"].map(|settings| resources(settings).remove(0));
        let address = rc::address_in(worker(&hosts[2].context).address().as_bytes());
        let region = resources[0].domain.allocate(4096, Access::all()).unwrap();
        Self { hosts, resources, port: rc::Port::open(&address).into(), region }
    }

    fn feed_worker(&self, carrier: u8, input: &[u8]) {
        let mut user = User::new(&self.hosts[usize::from(carrier)]);
        let to = user.worker.address().as_bytes().to_vec();
        let (mut sockets, mut port) = ([None, None], self.port.borrow_mut());
        let mut ring = (carrier == SHM).then(|| {
            let mut interface = interface(&self.resources[1]);
            (interface.connect(&to[find(&to, b"UAs")]).unwrap(), interface)
        });
        if carrier == RC {
            let address = rc::address_in(&to);
            let request = port.request(&address);
            port.send_datagram(address.wireup, &rc::DATAGRAM.pack(&request));
            settle(&user.worker);
            port.join().expect("a valid request is accepted");
        }
        for step in steps(input).filter_map(parse) {
            match (step, &mut ring) {
                (Step::Act(act, choice), _) => user.act(act, choice),
                (step, _) if carrier == TCP => {
                    write(&mut sockets, &to, step, || settle(&user.worker));
                    continue;
                }
                (Step::Message { id, body, .. }, Some((endpoint, interface))) => {
                    drain(interface, |_| {});
                    send(interface, *endpoint, id, &body);
                }
                (Step::Message { form, id, detail, body }, None) => {
                    let flag = u8::from(form != FRAME);
                    port.send(u32::from_le_bytes([id, flag, detail, detail & 0x80]), &body);
                }
                _ => {}
            }
            settle(&user.worker);
        }
        drop((sockets, ring));
        user.finish();
    }

    fn feed_interface(&self, input: &[u8]) {
        let key = self.resources[0].domain.unpack_key(&self.region.region().pack_key()).unwrap();
        let (mut victim, mut sockets, mut accepted) =
            (interface(&self.resources[0]), [None, None], None);
        let to = victim.address();
        for mut step in steps(input).filter_map(parse) {
            match (&mut step, accepted) {
                // A place begins with the region's secret.
                (Step::Message { form: FRAME, body, .. }, _) => {
                    body.iter_mut().zip(key.token().to_le_bytes()).for_each(|(a, b)| *a ^= b);
                }
                (Step::Act(0, len), Some(endpoint)) => {
                    _ = victim.get(endpoint, &mut vec![0; (*len).into()], &key, key.start());
                }
                (Step::Act(1, _), Some(endpoint)) => {
                    _ = victim.put(endpoint, &[0], &key, key.start());
                    _ = victim.flush(endpoint);
                }
                _ => {}
            }
            write(&mut sockets, &to, step, || {
                drain(&mut victim, |event| {
                    if let Event::Accepted { endpoint } = event {
                        accepted = Some(endpoint);
                    }
                });
            });
        }
    }

    /// The steps that a real peer sends when it and the user, for whom `true` stands, act in turn.
    fn record(&self, carrier: u8, acts: &[(bool, u8, u8)]) -> Vec<u8> {
        let index = usize::from(carrier);
        let (mut users, mut tap) =
            ([(); 2].map(|()| User::new(&self.hosts[index])), interface(&self.resources[index]));
        let (mut tapped, own) = (users[1].worker.address().as_bytes().to_vec(), tap.address());
        let place = find(&tapped, &own[..3]);
        let to_user = tap.connect(&tapped[place.clone()]).unwrap();
        tapped[place].copy_from_slice(&own);
        reseal(&mut tapped);
        let endpoint = users[0].worker.connect(&Address::from_bytes(&tapped).unwrap()).unwrap();
        drop(endpoint.am_send(0, &[], ""));
        users[0].endpoint.replace(Some(endpoint));

        let (mut script, mut to_peer) = (Vec::new(), to_user);
        for &(is_user, act, choice) in [(false, 17, 0)].iter().chain(acts) {
            users[usize::from(is_user)].act(act, choice);
            if is_user {
                script.extend([[ACT, act, choice], BREAK].concat());
            }
            for _ in 0..4 {
                users.iter().for_each(|user| settle(&user.worker));
                let mut messages = Vec::new();
                drain(&mut tap, |event| {
                    if let Event::Message { endpoint, id, data } = event {
                        messages.push((endpoint, id, data.to_vec()));
                    }
                });
                if messages.is_empty() {
                    break;
                }
                for (from, id, body) in messages {
                    if from != to_user {
                        let form = if body.len() > 512 { BULK } else { MESSAGE };
                        script.extend(message_step(form, id, 1, &body));
                        to_peer = from;
                    }
                    send(&mut tap, if from == to_user { to_peer } else { to_user }, id, &body);
                }
                drain(&mut tap, |_| {});
            }
        }
        users.into_iter().for_each(User::finish);
        script
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    // What starts a transfer, and what the other side or the same one then does about it.
    let pairs = [(6, 0), (6, 1), (6, 2), (7, 0), (8, 0), (9, 3), (10, 11), (10, 12)];
    let pairs = pairs.map(|(first, second)| (first, second, true)).into_iter();
    let pairs = pairs.chain([(7, 4, false)]).chain((13..ACTS).map(|act| (act, 5, false)));
    for (first, second, is_other) in pairs {
        for (choice, side) in
            [1, 0x43, 0x84, 5, 0xc2].into_iter().flat_map(|c| [(c, true), (c, false)])
        {
            let acts = [(side, first, choice), (side ^ is_other, second, choice)];
            for acts in [acts, [acts[1], acts[0]]] {
                let [tcp, shm] = [TCP, SHM].map(|c| WORLD.with(|world| world.record(c, &acts)));
                seeds.extend((choice == 0x84).then(|| [&[RC], &tcp[..]].concat()));
                seeds.extend([[vec![TCP], tcp].concat(), [vec![SHM], shm].concat()]);
            }
        }
    }
    for id in 0..=u8::MAX {
        if let Some((frame, _)) = Frame::parse(id, &[0; 64]) {
            seeds.push(
                [vec![TCP], message_step(MESSAGE, id, 0, &vec![0; frame.shape().1])].concat(),
            );
        }
    }
    let opening = [&[BARE_TCP, BYTES][..], &BREAK, &[ACT, 0, 28], &BREAK].concat();
    for kind in Kind::Message as u8..=Kind::Fault as u8 {
        for len in [0, 28, 43] {
            seeds.push([opening.clone(), message_step(FRAME, 0, kind, &vec![0; len])].concat());
        }
    }
    seeds
}

libfuzzer_sys::fuzz_target!(init: begin(seeds), |input: &[u8]| WORLD.with(|world| {
    match input.split_first() {
        Some((&BARE_TCP, input)) => world.feed_interface(input),
        Some((&RC, input)) => rc::within_share(|| world.feed_worker(RC, input)),
        Some((&carrier @ (TCP | SHM), input)) => world.feed_worker(carrier, input),
        _ => {}
    }
}));
