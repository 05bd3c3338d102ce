//! Finishing requests, making the engine's own, and the tasks that wait for it to be free.
//!
//! An event borrows its interface, so its handler cannot send. It leaves a [`Task`] instead.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use ucs::pool::Pool;
use ucs::slab::Key;
use ucs::{Error, Status, log};

use super::request::{OK, Then};
use super::{Active, Callback, Outcome, Queue, Request, Step, Topic};
use crate::data::Datatype;
use crate::message::Spares;

/// What the end of one of the engine's own requests means.
#[derive(Clone, Copy)]
pub(crate) enum Sequel {
    Nothing,
    /// One more piece of the waiting request with this name has ended.
    Piece(Key),
    /// A message has been placed in a multi-receive buffer.
    Placed {
        buffer: Key,
        offset: usize,
    },
    /// Our address has left on this link, which shows that it is connected.
    Greeted(Key),
    /// One of the questions of this link's peer has been answered.
    Served(Key),
    /// The flush with which a close on this link began has ended.
    Settled(Key),
    /// The flush that holds this link's operations back has ended.
    Barrier {
        link: Key,
        is_fence: bool,
    },
    /// A piece of `whole`, which flushed this endpoint's requests up to that number.
    Flushed {
        whole: Key,
        endpoint: Key,
        through: u64,
    },
}

pub(crate) enum Task {
    /// The link may have something to send, or be finished.
    Transmit(Key),
    Fail(Key, Error),
    /// Give this arrival to this receive.
    Deliver(Key, Active),
    /// Stream so many bytes of the waiting send with this name, over at most so many rails.
    Stripe {
        name: Key,
        len: usize,
        rails: usize,
    },
    /// Queue a request that a side link could not carry on its owner again.
    Redo(Key, Active),
    Continue(Sequel, Outcome),
    /// Something has changed for an endpoint that is not linked yet.
    Connect(Key),
    /// The peer has closed its half of this endpoint's tied pair.
    Hangup(Key, Error),
    /// Memory has come free that starved peers may have.
    Regrant,
    Wake(Topic),
}

pub(crate) struct Work {
    /// There are tasks or callbacks, so that a call with neither tests only this.
    pub(super) pending: bool,
    tasks: VecDeque<Task>,
    callbacks: Queue,
    pub(crate) spares: Spares,
    /// A failed request keeps its cause in words, which its front must then take.
    keeps_causes: bool,
    pool: Pool,
}

/// Finishes a run of requests that [end simply](Active::ends_simply), and makes no call.
pub(crate) struct Finisher(Queue);

impl Finisher {
    #[inline(always)]
    pub(crate) fn finish(&mut self, request: Active) {
        debug_assert!(request.ends_simply() && request.is_plain());
        let has_callback = !matches!(request.then().get(), Then::Nothing);
        request.publish(OK, has_callback.then_some(&mut self.0));
    }
}

impl Work {
    /// Lends `run` a finisher, which the compiler can keep in registers.
    #[inline(always)]
    pub(crate) fn with_finisher<T>(&mut self, run: impl FnOnce(&mut Finisher) -> T) -> T {
        let mut finisher = Finisher(std::mem::take(&mut self.callbacks));
        let result = run(&mut finisher);
        self.pending |= !finisher.0.is_empty();
        self.callbacks = finisher.0;
        result
    }

    pub(super) fn new(keeps_causes: bool) -> Self {
        let (tasks, callbacks, spares) = Default::default();
        let pool = Pool::new(size_of::<Request>());
        Self { pending: false, tasks, callbacks, spares, keeps_causes, pool }
    }

    #[inline]
    pub(crate) fn schedule(&mut self, task: Task) {
        self.pending = true;
        self.tasks.push_back(task);
    }

    /// Has the front wake the futures that wait for `topic`.
    #[cold]
    pub(crate) fn wake(&mut self, topic: Topic) {
        self.schedule(Task::Wake(topic));
    }

    #[inline]
    pub(super) fn next_task(&mut self) -> Option<Task> {
        let task = self.tasks.pop_front();
        self.pending = task.is_some() || !self.callbacks.is_empty();
        task
    }

    /// Makes a request of the engine's own.
    pub(crate) fn spawn(&mut self, step: Step, data: Datatype, sequel: Sequel) -> Active {
        // SAFETY: the slot goes back to the pool only when the request finishes.
        let mut request = unsafe { Request::start(self.pool.take().cast(), 0, data) };
        request.step = step;
        request.then().set(Then::Continue(sequel));
        request
    }

    /// Makes one that only tells the peer something about `remote`.
    pub(crate) fn spawn_note(&mut self, step: Step, remote: u64, sequel: Sequel) -> Active {
        let mut request = self.spawn(step, Datatype::EMPTY, sequel);
        request.remote = remote;
        request
    }

    /// Finishes a request with `error`, unless it was already doomed to another.
    #[cold]
    pub(crate) fn fail(&mut self, mut request: Active, error: impl Into<Error>) {
        request.doom(error);
        self.finish_carefully(request);
    }

    /// Finishes a request that has done its work: a receive is truncated if its buffer was short.
    #[inline(always)]
    pub(crate) fn finish(&mut self, request: Active) {
        if request.len > request.data.len() || !request.is_plain() {
            return self.finish_carefully(request);
        }
        match request.then().get() {
            Then::Nothing => request.publish(OK, None),
            Then::Call(_) => {
                self.pending = true;
                request.publish(OK, Some(&mut self.callbacks));
            }
            _ => self.finish_carefully(request),
        }
    }

    #[inline(never)]
    fn finish_carefully(&mut self, mut request: Active) {
        if request.len > request.data.len() {
            request.doom(Status::Truncated);
        }
        if let Some(mut hold) = request.take_hold() {
            // Ends the peer's access before the buffer is handed back.
            if request.is_doomed() {
                hold.pins.drain(..).for_each(|pin| pin.revoke());
            }
            self.spares.give(hold.header);
            if let Err(cause) = request.data.finish() {
                request.doom(cause.context("the bytes of the buffer could not be copied"));
            }
        }
        let status = request.cause.as_ref().map_or(OK, |cause| cause.status().code());
        let then = request.then().get();
        if let Then::Continue(sequel) = then {
            let result = request.cause.take().map_or(Ok(()), Err);
            let outcome = Outcome { result, tag: request.tag, len: request.len };
            // SAFETY: `spawn` took the slot from the pool, and its `Active` ends here.
            unsafe { self.pool.put_back(request.into_place().cast()) };
            if !matches!(sequel, Sequel::Nothing) {
                self.schedule(Task::Continue(sequel, outcome));
            }
            return;
        }
        if let Some(cause) = request.cause.take_if(|_| !self.keeps_causes) {
            log_cause(&cause);
        }
        if let Then::Wake = then {
            self.wake(Topic::Finished(request.address()));
        }
        let has_callback = matches!(then, Then::Call(_));
        self.pending |= has_callback;
        request.publish(status, has_callback.then_some(&mut self.callbacks));
    }

    #[inline(always)]
    pub(super) fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    #[inline(always)]
    pub(crate) fn has_callbacks(&self) -> bool {
        !self.callbacks.is_empty()
    }

    /// The next callback, to be called once the engine is no longer borrowed.
    #[inline(always)]
    pub(crate) fn next_callback(&mut self) -> Option<impl FnOnce() + use<>> {
        let Some(request) = self.callbacks.pop() else {
            self.pending = self.has_tasks();
            return None;
        };
        let Then::Call(Callback { function, argument }) = request.then().replace(Then::Nothing)
        else {
            unreachable!("only a request with a callback is queued for one")
        };
        let place = request.into_place();
        // SAFETY: the request has finished, and this is its callback's only call.
        Some(move || unsafe { function(place, argument) })
    }
}

/// For a front that reports only a status. The user's own mistakes are the loudest.
#[cold]
fn log_cause(cause: &Error) {
    match cause.status() {
        Status::Canceled | Status::Truncated => {}
        Status::InvalidParam | Status::OutOfRange | Status::ExceedsLimit | Status::Unsupported => {
            log!(Error, "an operation failed: {cause}");
        }
        _ => log!(Diag, "an operation failed: {cause}"),
    }
}
