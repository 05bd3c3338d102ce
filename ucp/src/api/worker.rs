//! One thread's communication state, and the calls that belong to no one peer.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::time::Instant;

use ucs::Result;
use ucs::pool::Pool;
use ucs::slab::Key;
use ucs::time::Spin;
use uct::Started;

use super::slot::{Handle, Slot, run_borrowed};
use super::{Endpoint, RecvBuffer, RecvError, RecvRequest};
use crate::engine::{Engine, Request};
use crate::{Address, Context, TagInfo};

/// What a worker's handles share. No code of the user's but its logger runs while the engine is
/// borrowed.
pub(super) struct Shared {
    pub(super) engine: RefCell<Engine>,
    pub(super) pool: Pool,
    in_callback: Cell<bool>,
}

impl Shared {
    /// Runs `call`, and then the callbacks of the requests that it finished.
    #[inline(always)]
    pub(super) fn with_engine<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.engine.borrow_mut();
        let result = call(&mut engine);
        let has_callbacks = engine.state.finished.has_callbacks();
        drop(engine);
        if has_callbacks {
            self.run_callbacks();
        }
        result
    }

    #[cold]
    fn run_callbacks(&self) {
        struct Running<'a>(&'a Cell<bool>);

        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.set(false);
            }
        }

        // A callback may call the worker. Nesting here would go as deep as the queue is long.
        if self.in_callback.replace(true) {
            return;
        }
        let _running = Running(&self.in_callback);
        let next = || self.engine.borrow_mut().state.finished.next_callback();
        while let Some(callback) = next() {
            callback();
        }
    }

    #[inline(always)]
    pub(super) fn send_inline(&self, link: Key, tag: u64, bytes: &[u8]) -> Option<Started> {
        self.engine.borrow_mut().tag_send_inline(link, tag, bytes)
    }

    #[inline(never)]
    fn progress(&self) -> usize {
        self.with_engine(Engine::progress)
    }

    /// Makes progress until `request` has finished. Returns false if `deadline` came first.
    #[inline(never)]
    pub(super) fn progress_until(&self, deadline: Option<Instant>, request: &Request) -> bool {
        let mut spin = Spin::default();
        while !request.is_finished() {
            // A busy call may have copied megabytes, so it is followed by a look at the time too.
            let is_time_to_look = match self.progress() {
                0 => spin.idle().is_some(),
                _ => {
                    spin = Spin::default();
                    true
                }
            };
            if is_time_to_look && deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return request.is_finished();
            }
        }
        true
    }
}

/// Sends, receives and makes progress for one thread.
///
/// Dropping it closes its connections and cancels its requests, whose handles stay valid. Sends
/// that were complete still arrive.
pub struct Worker {
    shared: Rc<Shared>,
    address: Address,
}

impl Worker {
    pub(crate) fn new(context: &Context) -> Result<Self> {
        let engine = Engine::new(context)?;
        let address = Address::of(&engine.interfaces);
        let pool = Pool::new(size_of::<Slot>());
        Ok(Self {
            shared: Rc::new(Shared {
                engine: RefCell::new(engine),
                pool,
                in_callback: Cell::new(false),
            }),
            address,
        })
    }

    /// What peers need to connect to this worker.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Makes an endpoint to the worker at `address`, which may be this one. It does not wait for
    /// the peer, and the endpoint can be used at once.
    ///
    /// Fails, with the reason for each transport, if none can reach the peer. A failure that
    /// takes time to show fails the endpoint instead.
    pub fn connect(&self, address: &Address) -> Result<Endpoint> {
        let link = self.shared.with_engine(|engine| engine.connect(address))?;
        Ok(Endpoint { worker: self.shared.clone(), link })
    }

    /// Moves every transfer on as far as it can without waiting. Returns 0 if there was nothing
    /// to do.
    #[inline]
    pub fn progress(&self) -> usize {
        self.shared.progress()
    }

    /// Receives the earliest message, from any peer, whose tag equals `tag` in the bits that are
    /// set in `mask`.
    #[inline(always)]
    pub fn tag_recv<B: RecvBuffer>(&self, tag: u64, mask: u64, buffer: B) -> RecvRequest<B> {
        let (handle, receive) = Handle::start(&self.shared, tag, buffer, B::sink);
        self.shared.with_engine(
            #[inline(always)]
            |engine| engine.tag_recv(mask, receive),
        );
        RecvRequest(handle)
    }

    /// Receives into borrowed bytes, and makes progress until a message has come, however long
    /// that is.
    pub fn tag_recv_blocking(
        &self,
        tag: u64,
        mask: u64,
        bytes: &mut [u8],
    ) -> Result<TagInfo, RecvError> {
        let submit = |receive| self.shared.with_engine(|engine| engine.tag_recv(mask, receive));
        // SAFETY: `bytes` is borrowed mutably for the whole call.
        #[allow(unsafe_code)]
        let (result, info) = unsafe { run_borrowed(&self.shared, tag, bytes.into(), submit) };
        RecvError::outcome(result, info)
    }

    /// The message that [`tag_recv`](Self::tag_recv) would match now. Makes no progress.
    pub fn tag_probe(&self, tag: u64, mask: u64) -> Option<TagInfo> {
        self.shared.engine.borrow_mut().tag_probe(tag, mask)
    }

    /// Like [`tag_probe`](Self::tag_probe), but takes the message, so that no other receive can
    /// match it.
    pub fn tag_claim(&self, tag: u64, mask: u64) -> Option<Message> {
        let (arrival, info) = self.shared.engine.borrow_mut().tag_claim(tag, mask)?;
        Some(Message { worker: self.shared.clone(), arrival: Some(arrival), info })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.with_engine(Engine::shut_down);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.address).finish()
    }
}

/// A message that [`Worker::tag_claim`] took. Dropping it discards the message, and lets its
/// send complete.
#[must_use = "dropping a claimed message discards it"]
pub struct Message {
    worker: Rc<Shared>,
    /// `None` once a receive has it.
    arrival: Option<Key>,
    info: TagInfo,
}

impl Message {
    /// Its tag and length.
    pub fn info(&self) -> TagInfo {
        self.info
    }

    /// Receives it.
    pub fn recv<B: RecvBuffer>(mut self, buffer: B) -> RecvRequest<B> {
        self.start(buffer)
    }

    fn start<B: RecvBuffer>(&mut self, buffer: B) -> RecvRequest<B> {
        let (handle, receive) = Handle::start(&self.worker, self.info.tag, buffer, B::sink);
        let arrival = self.arrival.take().expect("a message is received once");
        self.worker.with_engine(|engine| engine.tag_recv_claimed(arrival, receive));
        RecvRequest(handle)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if self.arrival.is_some() {
            drop(self.start([0; 0]));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Message").field(&self.info).finish()
    }
}
