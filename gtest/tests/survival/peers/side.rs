//! One of two processes that are connected, and may have a request of every kind on the other.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use gtest::child::Channel;
use gtest::workers::{EXACT, sleep_until, sleeper};
use gtest::{assert_same, payload};
use ucp::{
    Address, AmOptions, Atomic, Endpoint, Error, Iov, MapOptions, Mapping, ReadRequest, RecvError,
    RemoteKey, Result, SendBuffer, SendRequest, Status, Worker,
};

/// Long enough to be a rendezvous on every transport.
pub(super) const LONG: usize = 300_000;
/// The lengths of the tagged messages that are received, by tag.
const LENGTHS: [usize; 7] = [8, 20_000, 8, LONG, LONG, LONG, LONG];
const UNMATCHED: u64 = 100;

/// Every transfer carries the start of these.
pub(super) static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| payload(7, LONG));

/// Yields a request's outcome once it has one. With `true`, a receive that no message has matched
/// is canceled first.
type Poll = Box<dyn FnMut(bool) -> Option<Result<()>>>;

#[derive(Default)]
struct Requests {
    pending: Vec<(&'static str, Poll)>,
    ended: Vec<(&'static str, Result<()>)>,
}

macro_rules! polling {
    ($request:expr, $outcome:expr) => {{
        let mut request = Some($request);
        Box::new(move |_| request.take_if(|r| r.is_complete()).map(|r| r.wait()).map($outcome))
    }};
}

fn sending<B: SendBuffer>(send: SendRequest<B>) -> Poll {
    polling!(send, |(result, _)| result)
}

fn reading(read: ReadRequest<Vec<u8>>) -> Poll {
    polling!(read, |(result, bytes)| result.map(|len| assert_same(&bytes, &BYTES[..len])))
}

pub(super) struct Side {
    pub(super) endpoint: Endpoint,
    pub(super) worker: Worker,
    pub(super) peer: Address,
    /// An allocation and heap memory, each `BYTES` and a word; and the keys to the peer's.
    pub(super) mappings: [Mapping; 2],
    pub(super) keys: [RemoteKey; 2],
    requests: Rc<RefCell<Requests>>,
    /// What the error handler has been told, and when.
    failures: Rc<RefCell<Vec<(Error, Instant)>>>,
}

impl Side {
    /// Connects to the other end of `channel`, which does the same. Neither makes progress.
    pub(super) fn meet(settings: &str, channel: &mut Channel) -> Self {
        let worker = sleeper(settings);
        let (context, options) = (worker.context(), MapOptions::default());
        let mappings =
            [context.map(LONG + 8, options), context.map_owned(vec![0; LONG + 8], options)]
                .map(|mapping| mapping.unwrap());
        mappings.iter().for_each(|mapping| mapping.write(0, &BYTES).unwrap());
        let peer = channel.swap_addresses(&worker);
        let endpoint = worker.connect(&peer).unwrap();
        let keys = mappings.each_ref().map(|mapping| {
            channel.tell(mapping.pack_key());
            endpoint.unpack_key(&channel.hear()).unwrap()
        });
        let failures = Rc::<RefCell<Vec<_>>>::default();
        let seen = failures.clone();
        endpoint.on_error(move |error| seen.borrow_mut().push((error, Instant::now())));
        Self { endpoint, worker, peer, mappings, keys, requests: Rc::default(), failures }
    }

    /// Returns once the other end, which does the same, has connected too.
    pub(super) fn meet_fully(settings: &str, channel: &mut Channel) -> Self {
        let side = Self::meet(settings, channel);
        let receive = side.worker.tag_recv(UNMATCHED + 1, EXACT, [0]);
        let send = side.endpoint.tag_send_sync(UNMATCHED + 1, [0]);
        sleep_until(&side.worker, || send.is_complete() && receive.is_complete());
        send.wait().0.unwrap();
        channel.tell("connected");
        channel.hear_during(|| _ = side.worker.progress());
        side
    }

    fn add(&self, name: &'static str, poll: Poll) {
        self.requests.borrow_mut().pending.push((name, poll));
    }

    /// Starts what completes if the peer does the same and makes progress, and what never does.
    pub(super) fn start_everything(&self) {
        self.start_receives();
        self.start_sends();
        for key in &self.keys {
            let (endpoint, start) = (&self.endpoint, key.start());
            for len in [8, LONG] {
                self.add("put", sending(endpoint.put(key, start, &BYTES[..len])));
                self.add("get", reading(endpoint.get(key, start, len, Vec::with_capacity(len))));
            }
            endpoint.fence();
            let word = start + LONG as u64;
            self.add("add", polling!(endpoint.atomic(key, word, Atomic::Add(1u64)), |r| r));
            let fetch = endpoint.atomic_fetch(key, word, Atomic::Or(0u64));
            self.add("fetch", polling!(fetch, |result| result.map(drop)));
        }
        self.add("flush", polling!(self.endpoint.flush(), |result| result));
        self.add("worker flush", polling!(self.worker.flush(), |result| result));
        self.start_the_unanswered();
    }

    /// Starts requests that the peer never completes.
    pub(super) fn start_the_unanswered(&self) {
        self.add("unanswered", sending(self.endpoint.tag_send(UNMATCHED, &BYTES[..])));
        self.add("unanswered", sending(self.endpoint.tag_send_sync(UNMATCHED, "short")));
        self.add("unanswered", reading(self.endpoint.stream_recv_exact(vec![0; 2 * LONG])));
    }

    fn start_receives(&self) {
        for (len, tag) in LENGTHS.into_iter().zip(0..) {
            let mut receive = Some(self.worker.tag_recv(tag, EXACT, Vec::with_capacity(len)));
            let poll = move |cancels: bool| {
                cancels.then(|| receive.as_ref().map(|receive| receive.cancel()));
                match receive.take_if(|receive| receive.is_complete())?.wait() {
                    (Ok(_), bytes) => assert_same(&bytes, &BYTES[..len]),
                    (Err(RecvError::Canceled), _) => {}
                    (Err(error), _) => return Some(Err(error.into())),
                }
                Some(Ok(()))
            };
            self.add("receive", Box::new(poll));
        }
        self.add("stream", reading(self.endpoint.stream_recv_exact(Vec::with_capacity(LONG))));
        let requests = self.requests.clone();
        self.worker.set_am_handler(1, move |message| {
            let read = reading(message.recv(Vec::with_capacity(LONG)));
            requests.borrow_mut().pending.push(("active message", read));
        });
    }

    fn start_sends(&self) {
        let (endpoint, all) = (&self.endpoint, &BYTES[..]);
        let mut allocated = self.worker.context().allocate(LONG).unwrap();
        allocated.copy_from_slice(all);
        let sends = [
            sending(endpoint.tag_send(0, &all[..LENGTHS[0]])),
            sending(endpoint.tag_send(1, &all[..LENGTHS[1]])),
            sending(endpoint.tag_send_sync(2, &all[..LENGTHS[2]])),
            sending(endpoint.tag_send(3, all)),
            sending(endpoint.tag_send(4, allocated)),
            sending(endpoint.tag_send(5, self.mappings[1].range(0..LONG).unwrap())),
            sending(endpoint.tag_send(6, Iov::new(all.chunks(70_000).collect()))),
            sending(endpoint.am_send_with(1, b"header", all, AmOptions::EAGER)),
            sending(endpoint.am_send_with(1, b"header", all, AmOptions::RENDEZVOUS)),
            sending(endpoint.stream_send(all)),
        ];
        sends.into_iter().for_each(|send| self.add("send", send));
    }

    /// The requests that have not ended. Those that have, with success, had the right bytes.
    fn pending(&self, cancels: bool) -> Vec<&'static str> {
        let Requests { pending, ended } = &mut *self.requests.borrow_mut();
        pending.retain_mut(|(name, poll)| poll(cancels).map(|r| ended.push((name, r))).is_none());
        pending.iter().map(|&(name, _)| name).collect()
    }

    /// Whether all has succeeded that can.
    pub(super) fn is_done(&self) -> bool {
        let is_done = self.pending(false).iter().all(|&name| name == "unanswered");
        let ended = &self.requests.borrow().ended;
        assert!(ended.iter().all(|(_, result)| result.is_ok()), "{ended:?}");
        is_done
    }

    /// Sleeps until every request has ended, the unanswered with an error.
    pub(super) fn await_requests(&self) {
        sleep_until(&self.worker, || self.pending(true).is_empty());
        let ended = &self.requests.borrow().ended;
        assert!(ended.iter().all(|(name, r)| *name != "unanswered" || r.is_err()), "{ended:?}");
    }

    /// The same for the requests on the endpoint, which it has closed. A receive belongs to the
    /// worker, and may wait on a connection that the peer made.
    pub(super) fn await_own_requests(&self) {
        let is_own = |(name, _): &(&str, Poll)| !["receive", "active message"].contains(name);
        self.requests.borrow_mut().pending.retain(is_own);
        self.await_requests();
    }

    /// Sleeps until the endpoint has failed with `status`, and so has all that was on it. Returns
    /// the error, and how long after this call the handler ran.
    #[track_caller]
    pub(super) fn await_failure(&self, status: Status) -> (Error, Duration) {
        let (error, delay) = self.await_any_failure();
        assert_eq!(error.status(), status, "{error}");
        (error, delay)
    }

    /// For a peer that goes while requests are in an adapter, which may be the first to say so.
    #[track_caller]
    pub(super) fn await_any_failure(&self) -> (Error, Duration) {
        let start = Instant::now();
        sleep_until(&self.worker, || !self.failures.borrow().is_empty());
        self.await_requests();
        let [(error, time)] = self.failures.borrow().clone().try_into().unwrap();
        assert_eq!(self.endpoint.error(), Some(error.clone()));
        assert_eq!(self.endpoint.tag_send(0, "late").wait().0, Err(error.clone()));
        for key in &self.keys {
            assert_eq!(self.endpoint.put(key, key.start(), [0]).wait().0, Err(error.clone()));
        }
        (error, time.saturating_duration_since(start))
    }
}

/// A child that connects and then makes no progress.
pub(super) fn connect_and_stall(settings: &str, parent: &mut Channel) {
    let _side = Side::meet_fully(settings, parent);
    parent.tell("stalled");
    parent.stall();
}
