//! What a worker's handles share, and running the user's code once the engine has been let go.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use rustc_hash::FxHashMap;
use ucs::Error;
use ucs::pool::Pool;
use ucs::slab::Key;
use ucs::time::Spin;

use super::AmMessage;
use super::cell::EngineCell;
use super::slot::Slot;
use super::waiters::Waiters;
use crate::Context;
use crate::engine::{Engine, Notice, Request, Then, Topic};

pub(super) const SPENT: &str = "a request was used after its future had given its outcome";

pub(super) type AmHandler = Rc<RefCell<dyn FnMut(AmMessage)>>;
pub(super) type ErrorHandler = Box<dyn FnOnce(Error)>;

pub(super) struct Shared {
    pub(super) engine: EngineCell,
    pub(super) pool: Pool,
    in_callback: Cell<bool>,
    in_handler: Cell<bool>,
    /// By id.
    pub(super) am_handlers: RefCell<Vec<Option<AmHandler>>>,
    /// The number of the glance whose handler is running, unless that has dropped it.
    pub(super) showing: Cell<Option<u64>>,
    /// By number, the arrivals of the glances that have outlived their handler.
    pub(super) kept: RefCell<FxHashMap<u64, Key>>,
    pub(super) error_handlers: RefCell<FxHashMap<Key, ErrorHandler>>,
    pub(super) waiters: Waiters,
    pub(super) context: Context,
}

/// Raises a flag until it is dropped, by unwinding too.
struct Running<'a>(&'a Cell<bool>);

impl<'a> Running<'a> {
    /// The user's code may call the worker. Nesting would go as deep as a queue is long.
    fn unless_already(flag: &'a Cell<bool>) -> Option<Self> {
        (!flag.replace(true)).then(|| Self(flag))
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.set(false);
    }
}

impl Shared {
    pub(super) fn new(context: Context, engine: Engine) -> Rc<Self> {
        Rc::new(Self {
            engine: EngineCell::new(engine),
            pool: Pool::new(size_of::<Slot>()),
            in_callback: Cell::new(false),
            in_handler: Cell::new(false),
            am_handlers: RefCell::default(),
            showing: Cell::new(None),
            kept: RefCell::default(),
            error_handlers: RefCell::default(),
            waiters: Waiters::default(),
            context,
        })
    }

    /// Runs `call`, and then what it has left to do.
    #[inline(always)]
    pub(super) fn with_engine<T>(&self, call: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.engine.borrow_mut();
        let result = call(&mut engine);
        let is_unsettled = engine.is_unsettled();
        drop(engine);
        if is_unsettled {
            self.settle();
        }
        result
    }

    #[inline(never)]
    fn settle(&self) {
        self.engine.borrow_mut().settle(true);
        let Some(_running) = Running::unless_already(&self.in_callback) else { return };
        let next = || self.engine.borrow_mut().state.work.next_callback();
        while let Some(callback) = next() {
            callback();
        }
    }

    #[inline(never)]
    pub(super) fn progress(self: &Rc<Self>) -> usize {
        let mut engine = self.engine.borrow_mut();
        let count = match engine.progress_or_take(!self.in_handler.get()) {
            Ok(count) => count,
            Err(copied) => {
                drop(engine);
                let _running = Running::unless_already(&self.in_handler);
                self.show_glance(copied);
                return 1;
            }
        };
        let (is_unsettled, has_news) = (engine.is_unsettled(), engine.state.has_news());
        drop(engine);
        if is_unsettled {
            self.settle();
        }
        if has_news { count + self.run_handlers() } else { count }
    }

    /// Polls for a moment, and says whether that found work. The user's code waits for progress.
    pub(super) fn linger(&self) -> bool {
        let mut engine = self.engine.borrow_mut();
        let Some(linger) = engine.linger() else { return false };
        let found_work = linger.spin(|| engine.progress() > 0 || engine.state.has_news());
        engine.lingered(found_work);
        found_work
    }

    #[inline(never)]
    fn run_handlers(self: &Rc<Self>) -> usize {
        let Some(_running) = Running::unless_already(&self.in_handler) else { return 0 };
        let mut count = 0;
        loop {
            let mut engine = self.engine.borrow_mut();
            if let Some(copied) = engine.state.handlers.glances.next_copy() {
                drop(engine);
                self.show_glance(copied);
                count += 1;
                continue;
            }
            match engine.state.notices.pop_front() {
                None => return count,
                Some(Notice::Message(arrival)) => {
                    let Some(message) = engine.am_take(arrival) else { continue };
                    drop(engine);
                    self.show(message.word.id, AmMessage::new(self.clone(), message));
                }
                Some(Notice::EndpointFailed(key)) => {
                    let error = engine.state.endpoints.get(key).and_then(|e| e.error().cloned());
                    drop(engine);
                    let handler = self.error_handlers.borrow_mut().remove(&key);
                    if let Some((handler, error)) = handler.zip(error) {
                        handler(error);
                    }
                }
                Some(Notice::Wake(topic)) => {
                    drop(engine);
                    self.waiters.wake(topic);
                }
                Some(Notice::Petition) => {
                    drop(engine);
                    self.waiters.wake(Topic::Petition);
                }
            }
            count += 1;
        }
    }

    /// Makes progress until `request` has finished. Returns false if `deadline` came first.
    #[inline(never)]
    pub(super) fn progress_until(
        self: &Rc<Self>,
        deadline: Option<Instant>,
        request: &Request,
    ) -> bool {
        assert!(!matches!(request.then().get(), Then::Spent), "{SPENT}");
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
