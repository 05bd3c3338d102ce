//! Two connected ucp workers in one thread.

use ucp::{
    Context, Endpoint, RecvBuffer, RecvError, RecvRequest, SendBuffer, SendRequest, TagInfo, Worker,
};

use crate::{config, until};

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

    /// Waits until a message with `tag` can be probed.
    #[track_caller]
    pub fn arrived(&self, tag: u64) {
        self.until("a message", || self.receiver().tag_probe(tag, EXACT).is_some());
    }
}
