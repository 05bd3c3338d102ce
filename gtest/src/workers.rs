//! Two connected ucp workers in one thread.

use std::time::Instant;

use ucp::{
    Context, Endpoint, MapOptions, Mapping, ReadRequest, RecvBuffer, RecvError, RecvRequest,
    RemoteKey, Request, SendBuffer, SendRequest, TagInfo, Worker,
};

use crate::{DEADLINE, config, until};

/// A mask that matches one tag.
pub const EXACT: u64 = u64::MAX;

/// A sender with an endpoint to a receiver. With `TLS=self` they are one worker.
#[allow(missing_docs)]
pub struct Pair {
    pub endpoint: Endpoint,
    pub sender: Worker,
    other: Option<Worker>,
    pub context: Context,
}

/// A worker with a context of its own.
pub fn worker(settings: &str) -> Worker {
    Context::new(config(settings)).unwrap().worker().unwrap()
}

/// One that may sleep.
pub fn sleeper(settings: &str) -> Worker {
    Context::new(config(settings)).unwrap().worker_builder().with_wakeup(true).build().unwrap()
}

/// Sleeps whenever the worker lets it, so that a lost wakeup runs into the deadline. Returns how
/// many turns that took.
#[track_caller]
pub fn sleep_until(worker: &Worker, mut done: impl FnMut() -> bool) -> usize {
    let (start, mut turns) = (Instant::now(), 0);
    while !done() {
        turns += 1;
        if worker.progress() == 0 && !done() {
            worker.wait(DEADLINE).unwrap();
        }
        assert!(start.elapsed() < DEADLINE, "a wakeup was lost");
    }
    turns
}

impl Pair {
    /// Connects two workers of these settings.
    pub fn new(settings: &str) -> Self {
        let other = (!settings.contains("TLS=self")).then(|| worker(settings));
        Self::between(Context::new(config(settings)).unwrap(), other)
    }

    /// Connects a new worker of `context` to `other`, or to itself.
    pub fn between(context: Context, other: Option<Worker>) -> Self {
        let sender = context.worker().unwrap();
        let endpoint = sender.connect(other.as_ref().unwrap_or(&sender).address()).unwrap();
        Self { endpoint, sender, other, context }
    }

    /// Connects a worker to itself.
    pub fn of_one(sender: Worker) -> Self {
        let endpoint = sender.connect(sender.address()).unwrap();
        Self { endpoint, context: sender.context().clone(), sender, other: None }
    }

    /// The receiving worker.
    pub fn receiver(&self) -> &Worker {
        self.other.as_ref().unwrap_or(&self.sender)
    }

    /// The receiving worker, which must be one of its own.
    pub fn take_receiver(&mut self) -> Worker {
        self.other.take().expect("the pair has two workers")
    }

    /// One progress call on each worker.
    pub fn progress(&self) -> usize {
        self.sender.progress() + self.other.as_ref().map_or(0, Worker::progress)
    }

    /// Makes progress until `done`.
    #[track_caller]
    pub fn until(&self, what: &str, mut done: impl FnMut() -> bool) {
        until(what, || {
            done() || {
                self.progress();
                false
            }
        });
    }

    /// Finishes a send.
    #[track_caller]
    pub fn sent<B: SendBuffer>(&self, send: SendRequest<B>) -> (ucp::Result<()>, B) {
        self.until("a send", || send.is_complete());
        send.wait()
    }

    /// Finishes a receive.
    #[track_caller]
    pub fn received<B: RecvBuffer>(
        &self,
        receive: RecvRequest<B>,
    ) -> (Result<TagInfo, RecvError>, B) {
        self.until("a receive", || receive.is_complete());
        receive.wait()
    }

    /// Finishes a flush, a close or an atomic.
    #[track_caller]
    pub fn done<T>(&self, request: Request<T>) -> ucp::Result<T> {
        self.until("a request", || request.is_complete());
        request.wait()
    }

    /// Finishes a get, a stream receive or the receive of an active message.
    #[track_caller]
    pub fn read<B: RecvBuffer>(&self, request: ReadRequest<B>) -> (ucp::Result<usize>, B) {
        self.until("a read", || request.is_complete());
        request.wait()
    }

    /// Waits until the endpoint is connected and flushed.
    #[track_caller]
    pub fn flush(&self) -> ucp::Result<()> {
        self.done(self.endpoint.flush())
    }

    /// The other half of the endpoint's pair. A worker's endpoint to itself is both.
    pub fn back(&self) -> Endpoint {
        let connect = |other: &Worker| other.connect(self.sender.address()).unwrap();
        self.other.as_ref().map_or_else(|| self.endpoint.clone(), connect)
    }

    /// A mapping of the receiver's, allocated or on the heap, and the sender's key to it.
    pub fn map(&self, allocated: bool, len: usize, options: MapOptions) -> (Mapping, RemoteKey) {
        let context = self.receiver().context();
        let mapping = if allocated {
            context.map(len, options)
        } else {
            context.map_owned(vec![0; len], options)
        };
        let mapping = mapping.unwrap();
        let key = self.endpoint.unpack_key(&mapping.pack_key()).unwrap();
        (mapping, key)
    }

    /// Waits until a message with `tag` can be probed.
    #[track_caller]
    pub fn arrived(&self, tag: u64) {
        self.until("a message", || self.receiver().tag_probe(tag, EXACT).is_some());
    }
}
