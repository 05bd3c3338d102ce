//! The cell that holds a worker's engine, and wakes its driver when the engine is used.
//!
//! Most calls leave something that a sleeping worker would miss: gathered bytes, a timer, a full
//! ring. Each already checks that the engine is free. So a sleeping driver marks the cell, that
//! check fails, and only then does anyone pay for waking it.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};

use crate::Signal;
use crate::engine::Engine;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    Free,
    Borrowed,
    /// Free, and armed by a driver that sleeps.
    Asleep,
}

pub(super) struct EngineCell {
    usage: Cell<Use>,
    signal: Option<Signal>,
    engine: UnsafeCell<Engine>,
}

/// The one borrow of an engine.
pub(super) struct Borrow<'a> {
    cell: &'a EngineCell,
    afterwards: Use,
}

impl EngineCell {
    pub(super) fn new(engine: Engine) -> Self {
        Self { usage: Cell::new(Use::Free), signal: engine.signal().ok(), engine: engine.into() }
    }

    /// For a call that may start something.
    #[inline(always)]
    pub(super) fn borrow_mut(&self) -> Borrow<'_> {
        if self.usage.get() != Use::Free {
            self.rouse();
        }
        self.usage.set(Use::Borrowed);
        Borrow { cell: self, afterwards: Use::Free }
    }

    /// For a call that only looks, or takes what has arrived. It lets the driver sleep, or else a
    /// future that shares the driver's task would keep it awake.
    #[inline(always)]
    pub(super) fn borrow(&self) -> Borrow<'_> {
        let afterwards = self.usage.replace(Use::Borrowed);
        if afterwards == Use::Borrowed {
            in_use();
        }
        Borrow { cell: self, afterwards }
    }

    pub(super) fn is_borrowed(&self) -> bool {
        self.usage.get() == Use::Borrowed
    }

    /// Says whether a driver has armed the engine and sleeps.
    pub(super) fn set_asleep(&self, is_asleep: bool) {
        if !self.is_borrowed() {
            self.usage.set(if is_asleep { Use::Asleep } else { Use::Free });
        }
    }

    /// Goes through the descriptor, since calling a waker here would run the user's code in the
    /// middle of any call.
    #[cold]
    #[inline(never)]
    fn rouse(&self) {
        if self.is_borrowed() {
            in_use();
        }
        self.signal.iter().for_each(Signal::raise);
    }
}

#[cold]
#[inline(never)]
fn in_use() -> ! {
    panic!("a worker was used by a generic datatype or a logger that it had called")
}

impl Deref for Borrow<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        // SAFETY: the cell makes no other borrow while it says that there is one.
        unsafe { &*self.cell.engine.get() }
    }
}

impl DerefMut for Borrow<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.cell.engine.get() }
    }
}

impl Drop for Borrow<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.cell.usage.set(self.afterwards);
    }
}
