//! The wakers of pending futures, and the one way in which every future is polled.
//!
//! Cloning, calling and dropping a waker run the user's code, so none happens within a borrow.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use ucs::time::Spin;
use ucs::{Result, error};

use super::shared::Shared;
use crate::engine::Topic;

/// One future's place among those that wait for a topic.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) topic: Topic,
    pub(super) number: u64,
}

/// The wakers of a topic, each with the number of its seat.
type Row = SmallVec<[(u64, Waker); 1]>;

#[derive(Default)]
pub(super) struct Waiters {
    rows: RefCell<FxHashMap<Topic, Row>>,
    last_number: Cell<u64>,
    /// There is a driver, so futures need not make progress themselves.
    pub(super) is_driven: Cell<bool>,
    /// The worker has been dropped.
    pub(super) is_over: Cell<bool>,
    spin: RefCell<Spin>,
}

impl Waiters {
    pub(super) fn next_number(&self) -> u64 {
        self.last_number.update(|number| number + 1);
        self.last_number.get()
    }

    /// Returns the waker that the seat had.
    fn sit(&self, Seat { topic, number }: Seat, waker: Waker) -> Option<Waker> {
        let mut rows = self.rows.borrow_mut();
        let row = rows.entry(topic).or_default();
        match row.iter_mut().find(|(seated, _)| *seated == number) {
            Some((_, old)) => return Some(std::mem::replace(old, waker)),
            None => row.push((number, waker)),
        }
        None
    }

    /// Returns the waker that the seat had.
    pub(super) fn leave(&self, Seat { topic, number }: Seat) -> Option<Waker> {
        let mut rows = self.rows.borrow_mut();
        let row = rows.get_mut(&topic)?;
        let (_, waker) = row.remove(row.iter().position(|(seated, _)| *seated == number)?);
        if row.is_empty() {
            rows.remove(&topic);
        }
        Some(waker)
    }

    #[inline(never)]
    pub(super) fn wake(&self, topic: Topic) {
        let row = self.rows.borrow_mut().remove(&topic);
        row.into_iter().flatten().for_each(|(_, waker)| waker.wake());
    }

    pub(super) fn wake_all(&self) {
        self.rows.take().into_values().flatten().for_each(|(_, waker)| waker.wake());
    }
}

impl Shared {
    /// Polls a future that is ready when `find` gives something. `watch` has the engine announce
    /// the seat's topic when that may have changed.
    pub(super) fn poll<T>(
        self: &Rc<Self>,
        (context, seat): (&Context<'_>, Seat),
        mut find: impl FnMut() -> Option<T>,
        watch: impl FnOnce(),
    ) -> Poll<T> {
        if let Some(found) = find() {
            return Poll::Ready(found);
        }
        if self.waiters.is_driven.get() {
            let waker = context.waker().clone();
            watch();
            drop(self.waiters.sit(seat, waker));
            return Poll::Pending;
        }
        if self.progress() == 0 {
            self.waiters.spin.borrow_mut().idle();
        } else {
            self.waiters.spin.take();
        }
        find().map_or_else(
            || {
                context.waker().wake_by_ref();
                Poll::Pending
            },
            Poll::Ready,
        )
    }

    /// Waits until `find` gives something, or fails because the worker was dropped or inherited.
    pub(super) async fn until<T>(
        self: &Rc<Self>,
        topic: Topic,
        mut find: impl FnMut() -> Option<T>,
        watch: impl Fn(),
    ) -> Result<T> {
        let seat = Seat { topic, number: self.waiters.next_number() };
        let _leave = OnDrop(|| drop(self.waiters.leave(seat)));
        let mut find_or_fail = || {
            let over = || Err(error!(Canceled, "the worker was dropped"));
            let found = find().map(Ok).or_else(|| self.waiters.is_over.get().then(over));
            found.or_else(|| self.context.check_own().err().map(Err))
        };
        poll_fn(|context| self.poll((context, seat), &mut find_or_fail, &watch)).await
    }
}

/// Calls its function when it is dropped, as it is with the future that holds it.
pub(super) struct OnDrop<F: FnMut()>(pub(super) F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
