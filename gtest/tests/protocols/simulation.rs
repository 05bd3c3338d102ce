//! Several workers on a transport that refuses, delays and breaks at random, doing everything at
//! once, and now and then being replaced. Each request ends, and its outcome is true. Messages and
//! streams keep their order and bytes, with no gap. Nothing is left behind.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use gtest::fabric::Fabric;
use gtest::{assert_same, payload, payload_word, until};
use ucp::{Atomic, Context, Endpoint, MapOptions, Mapping, ReadRequest, RecvError, Worker};

use crate::wireup::port;

const WORKERS: usize = 3;
const MAX_LEN: usize = 140_000;

/// Says whether a request has ended, and checks it once it has.
type Watch = Box<dyn FnMut() -> bool>;

macro_rules! watch {
    ($request:expr, $check:expr) => {{
        let (mut request, check) = (Some($request), $check);
        Box::new(move || request.take_if(|r| r.is_complete()).map(|r| check(r.wait())).is_some())
    }};
}

struct Connection {
    endpoint: Endpoint,
    id: u64,
    from: usize,
    to: usize,
    sent: u64,
    /// The id of the other half of its pair, and the bytes of their streams so far.
    other_id: u64,
    written: usize,
    read: usize,
    reading: Option<ReadRequest<Vec<u8>>>,
}

fn stream_bytes(id: u64, start: usize, len: usize) -> Vec<u8> {
    (start..start + len).map(|offset| ((offset as u64 + id) % 251) as u8).collect()
}

impl Connection {
    fn read_stream(&mut self) {
        while let Some(read) = self.reading.take_if(|read| read.is_complete())
            && let (Ok(len), bytes) = read.wait()
        {
            assert_same(&bytes, &stream_bytes(self.other_id, self.read, len));
            self.read += len;
            self.reading = Some(self.endpoint.stream_recv(Vec::with_capacity(1500)));
        }
    }
}

#[derive(Default)]
struct Ledger {
    /// The tags of the messages that nobody tried to cancel, whose sends were canceled, whose
    /// synchronous sends succeeded, and that were matched.
    meant: Vec<u64>,
    canceled: Vec<u64>,
    confirmed: Vec<u64>,
    received: HashSet<u64>,
    /// The connections whose error handlers have run.
    failed: HashSet<u64>,
    streamed: usize,
    /// The last number that was seen from each connection, of tagged and of active messages.
    last: HashMap<(u64, bool), u64>,
    adds_started: [u64; WORKERS],
    adds_confirmed: [u64; WORKERS],
}

impl Ledger {
    fn note_order(&mut self, tag: u64, is_active: bool) {
        let previous = self.last.insert((tag >> 32, is_active), tag);
        assert!(
            previous.is_none_or(|previous| previous < tag),
            "{tag:#x} came after {previous:x?}"
        );
    }
}

struct Simulation {
    fabric: Fabric,
    workers: [Worker; WORKERS],
    mappings: [Mapping; WORKERS],
    connections: Vec<Connection>,
    watches: Vec<Watch>,
    ledger: Rc<RefCell<Ledger>>,
    /// Every buffer that is sent holds one.
    buffers: Rc<()>,
    random: u64,
    made: u64,
}

struct Counted(Vec<u8>, #[allow(dead_code)] Rc<()>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn start(context: &Context, ledger: &Rc<RefCell<Ledger>>) -> Worker {
    let (worker, ledger) = (context.worker().unwrap(), ledger.clone());
    worker.set_am_handler(1, move |message| {
        let tag = u64::from_le_bytes(message.header().try_into().unwrap());
        ledger.borrow_mut().note_order(tag, true);
        message.payload().inspect(|bytes| assert_same(bytes, &payload(tag, bytes.len())));
        drop(message.reply_endpoint().am_send(2, b"", "seen"));
    });
    worker.set_am_handler(2, drop);
    worker
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let (fabric, ledger) = (Fabric::new(seed), Rc::<RefCell<Ledger>>::default());
        let settings = "UNEXPECTED_BUDGET=512K UNEXPECTED_HEADERS=256K RNDV_THRESH=20k LOG_LEVEL=error CLOSE_TIMEOUT=inf";
        let machine = |()| fabric.machine(&[port("one", 1, 10.0), port("two", 2, 5.0)], settings);
        let workers = [(); WORKERS].map(machine).map(|context| start(&context.unwrap(), &ledger));
        let mappings = workers
            .each_ref()
            .map(|w| w.context().map(MAX_LEN + 8, MapOptions::default()).unwrap());
        let (connections, watches, buffers) = Default::default();
        Self {
            fabric,
            workers,
            mappings,
            connections,
            watches,
            ledger,
            buffers,
            random: seed << 32,
            made: 0,
        }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.random += 1;
        u64::from_le_bytes(payload_word(self.random, 1)) as usize % limit
    }

    fn receive(&mut self, index: usize) -> bool {
        let Some(message) = self.workers[index].tag_claim(0, 0) else { return false };
        let (info, ledger) = (message.info(), self.ledger.clone());
        ledger.borrow_mut().note_order(info.tag, false);
        ledger.borrow_mut().received.insert(info.tag);
        self.watches.push(watch!(message.recv(Vec::with_capacity(info.len)), move |outcome| {
            match outcome {
                (Ok(_), bytes) => {
                    assert_same(&Vec::<u8>::from_iter(bytes), &payload(info.tag, info.len))
                }
                (result, _) => assert!(matches!(result, Err(RecvError::Failed(_))), "{result:?}"),
            }
        }));
        true
    }

    /// Makes both halves of a pair, of which one may be dropped before it has connected.
    fn connect(&mut self, one: usize, other: usize) {
        let (first, is_mutual) = (self.made + 1, self.below(2) == 0);
        let second = first + u64::from(one != other);
        self.made = second;
        let halves = [(one, other, first, second), (other, one, second, first)];
        for &(from, to, id, other_id) in &halves[..1 + usize::from(one != other)] {
            let endpoint = self.workers[from].connect(self.workers[to].address()).unwrap();
            let ledger = self.ledger.clone();
            endpoint.on_error(move |_| assert!(ledger.borrow_mut().failed.insert(id)));
            let reading = Some(endpoint.stream_recv(Vec::with_capacity(1500)));
            let (sent, written, read) = (0, 0, 0);
            let connection =
                Connection { endpoint, id, from, to, sent, other_id, written, read, reading };
            self.connections.extend((id == first || is_mutual).then_some(connection));
        }
    }

    fn disconnect(&mut self, index: usize) {
        let Connection { endpoint, id, from, read, .. } = self.connections.swap_remove(index);
        self.workers[from].progress();
        assert_eq!(endpoint.error().is_some(), self.ledger.borrow().failed.contains(&id));
        self.ledger.borrow_mut().streamed += read;
        match self.below(3) {
            0 => endpoint.abort(),
            1 => self.watches.push(watch!(endpoint.close(), drop)),
            _ => {}
        }
    }

    fn replace(&mut self, index: usize) {
        self.workers[index] = start(self.workers[index].context(), &self.ledger);
        self.connections.retain(|connection| connection.from != index);
    }

    fn operate(&mut self, index: usize) {
        let (choice, cancels) = (self.below(9), self.below(6) == 0);
        let most = [100, 100, 30_000, MAX_LEN][self.below(4)];
        let (len, ledger) = (self.below(most), self.ledger.clone());
        let Connection { endpoint, id, to, sent, written, .. } = &mut self.connections[index];
        *sent += 1;
        let (tag, to) = (*id << 32 | *sent, *to);
        let buffer = Counted(payload(tag, len), self.buffers.clone());
        let key = endpoint.unpack_key(&self.mappings[to].pack_key()).unwrap();
        let watch: Watch = match choice {
            0..3 => {
                let send = if choice == 0 {
                    endpoint.tag_send_sync(tag, buffer)
                } else {
                    endpoint.tag_send(tag, buffer)
                };
                cancels.then(|| send.cancel());
                ledger.borrow_mut().meant.extend((!cancels).then_some(tag));
                watch!(send, move |(result, _): (ucp::Result<()>, _)| {
                    // A forced close cancels too, but says so, and promises nothing.
                    if result == Err(ucp::Status::Canceled.into()) {
                        ledger.borrow_mut().canceled.push(tag);
                    } else if result.is_ok() && choice == 0 {
                        ledger.borrow_mut().confirmed.push(tag);
                    }
                })
            }
            3 => watch!(endpoint.am_send(1, &tag.to_le_bytes(), buffer), drop),
            4 => watch!(endpoint.put(&key, key.start() + 8, buffer), drop),
            5 => watch!(endpoint.get(&key, key.start() + 8, len, vec![0; len]), drop),
            6 => {
                ledger.borrow_mut().adds_started[to] += 1;
                let add = endpoint.atomic_fetch(&key, key.start(), Atomic::Add(1u64));
                watch!(add, move |result: ucp::Result<u64>| ledger.borrow_mut().adds_confirmed
                    [to] += u64::from(result.is_ok()))
            }
            7 => {
                let bytes = stream_bytes(*id, *written, len % 4000);
                *written += bytes.len();
                watch!(endpoint.stream_send(Counted(bytes, buffer.1)), drop)
            }
            _ if cancels => watch!(endpoint.flush(), drop),
            _ => return endpoint.fence(),
        };
        self.watches.push(watch);
    }

    fn step(&mut self) {
        let (worker, count) = (self.below(WORKERS), self.connections.len());
        match self.below(1000) {
            0 if self.below(2) == 0 => self.replace(worker),
            0..4 => self.fabric.break_connections(None),
            4..30 if count < 8 => {
                let other = self.below(WORKERS);
                self.connect(worker, other);
            }
            4..45 if count > 0 => {
                let index = self.below(count);
                self.disconnect(index);
            }
            45..50 => self.watches.push(watch!(self.workers[worker].flush(), drop)),
            50..300 if count > 0 && self.watches.len() < 300 => {
                let index = self.below(count);
                self.operate(index);
            }
            300..450 => drop(self.receive(worker)),
            450..480 => self.watches.retain_mut(|has_ended| !has_ended()),
            480..500 => self.connections.iter_mut().for_each(Connection::read_stream),
            _ => drop(self.workers[worker].progress()),
        }
    }

    fn finish(mut self) {
        self.connections.clear();
        until("every request and connection to end", || {
            let received = (0..WORKERS).filter(|&worker| self.receive(worker)).count();
            self.watches.retain_mut(|has_ended| !has_ended());
            let work = received + self.workers.iter().map(Worker::progress).sum::<usize>();
            work + self.watches.len() + self.fabric.open_ends() == 0
        });
        assert_eq!(Rc::strong_count(&self.buffers), 1);
        assert_eq!(self.workers.each_ref().map(ucp::internals::inventory), [[0; 4]; WORKERS]);
        let ledger = self.ledger.borrow();
        let Ledger { meant, canceled, confirmed, received, last, failed, streamed, .. } = &*ledger;
        assert!(!confirmed.is_empty() && !failed.is_empty() && *streamed > 0);
        assert!(confirmed.iter().all(|tag| received.contains(tag)));
        assert!(!canceled.iter().any(|tag| received.contains(tag)));
        let is_passed = |tag: &&u64| last.get(&(*tag >> 32, false)).is_some_and(|last| last > *tag);
        assert!(meant.iter().filter(is_passed).all(|tag| received.contains(tag)), "there is a gap");
        for (index, mapping) in self.mappings.iter().enumerate() {
            let sum = mapping.atomic_u64(0).unwrap().load(std::sync::atomic::Ordering::SeqCst);
            assert!((ledger.adds_confirmed[index]..=ledger.adds_started[index]).contains(&sum));
        }
    }
}

fn simulate(seed: u64, steps: usize) {
    let mut simulation = Simulation::new(seed);
    (0..steps).for_each(|_| simulation.step());
    simulation.finish();
}

#[test]
fn every_request_ends_and_order_holds_whatever_breaks() {
    (1..=4).for_each(|seed| simulate(seed, 12_000));
}

#[test]
#[ignore = "takes long; contrib/test --full runs it"]
fn every_request_ends_over_a_million_steps() {
    simulate(5, 1_000_000);
}
