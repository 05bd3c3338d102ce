//! Keeps a child of `fork` from harming its parent, with whom it shares sockets, shared memory
//! and devices, and from waiting for a lock whose holder it has not inherited.
//!
//! What the child inherits is cut off from the parent before `fork` returns, and is leaked when it
//! is dropped. None of this costs the parent's data path anything.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use crate::slab::{Key, Slab};

/// Those of ancestors stay here unused, since a child cannot free them as they run.
type Actions = Option<Slab<(Origin, Box<dyn Fn() + Send>)>>;

// Relaxed: it changes only while the process has one thread.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static ACTIONS: Mutex<Actions> = Mutex::new(None);

thread_local! {
    /// The lock, from before a `fork` until after it.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Actions>>>> =
        const { Cell::new(None) };
}

fn lock() -> MutexGuard<'static, Actions> {
    ACTIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(FORKING.take().or_else(|| Some(ManuallyDrop::new(lock()))));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(actions) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    let parent = Origin(GENERATION.fetch_add(1, Ordering::Relaxed));
    let all = actions.iter().flat_map(Slab::iter).map(|(_, action)| action);
    all.filter(|(origin, _)| *origin == parent).for_each(|(_, action)| action());
}

/// The process in which something was made. Asking takes no system call, and unlike a process id
/// it is right across PID namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u64);

impl Origin {
    /// This process.
    #[inline]
    pub fn here() -> Self {
        // Not a `Once`, which a child could inherit locked. Handlers that run twice do no harm.
        static HANDLED: AtomicBool = AtomicBool::new(false);
        // Acquire pairs with the Release below, so the handlers precede any fork of ours.
        if !HANDLED.load(Ordering::Acquire) {
            // SAFETY: the child's handler neither allocates nor takes a lock.
            let failed =
                unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
            HANDLED.store(failed == 0, Ordering::Release);
        }
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether it is an ancestor of this process.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != GENERATION.load(Ordering::Relaxed)
    }
}

/// Has an action run in each child that this process forks, until it is dropped.
#[derive(Debug)]
pub struct ChildHook {
    key: Key,
    origin: Origin,
}

impl ChildHook {
    /// `action` runs before `fork` returns, wherever the other threads were. So it must not
    /// allocate, free or lock.
    pub fn new(action: impl Fn() + Send + 'static) -> Self {
        let origin = Origin::here();
        Self { key: lock().get_or_insert_default().insert((origin, Box::new(action))), origin }
    }

    /// Makes something and its action, with no `fork` between the two.
    pub(super) fn with<T, E, A: Fn() + Send + 'static>(
        make: impl FnOnce() -> Result<(T, A), E>,
    ) -> Result<(T, Self), E> {
        let (origin, mut actions) = (Origin::here(), lock());
        let (made, action) = make()?;
        Ok((
            made,
            Self {
                key: actions.get_or_insert_default().insert((origin, Box::new(action))),
                origin,
            },
        ))
    }

    /// Ends it and calls `unmake`, with no `fork` between the two. In a child it does neither.
    pub(super) fn end_with(&mut self, unmake: impl FnOnce()) {
        if !self.has_run() {
            let mut actions = lock();
            if actions.as_mut().and_then(|actions| actions.remove(self.key)).is_some() {
                unmake();
            }
        }
    }

    /// Whether this is a child, in which the action has run.
    #[inline]
    pub fn has_run(&self) -> bool {
        self.origin.is_inherited()
    }
}

impl Drop for ChildHook {
    fn drop(&mut self) {
        self.end_with(|| {});
    }
}

/// A value that only the process that made it drops. In a child it is leaked.
pub struct ProcessBound<T> {
    value: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> ProcessBound<T> {
    /// Whether this is a child of the process that made it.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }
}

impl<T> From<T> for ProcessBound<T> {
    fn from(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), origin: Origin::here() }
    }
}

impl<T> Deref for ProcessBound<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: it is dropped only here.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A static that each process initialises for itself. A child could inherit a plain one half
/// made, or with a lock inside it held.
pub struct PerProcess<T> {
    /// Each points to its parent's, which a leak checker would otherwise report.
    current: AtomicPtr<(Origin, OnceLock<T>, *const ())>,
    shared_as: PhantomData<OnceLock<T>>,
}

impl<T> PerProcess<T> {
    /// One that no process has initialised.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), shared_as: PhantomData }
    }

    /// This process's value, or the place for it.
    pub fn cell(&'static self) -> &'static OnceLock<T> {
        loop {
            // Acquire pairs with the Release that publishes a cell below.
            let current = self.current.load(Ordering::Acquire);
            // SAFETY: a cell is never freed.
            if let Some((_, cell, _)) = unsafe { current.as_ref() }.filter(|c| !c.0.is_inherited())
            {
                return cell;
            }
            let fresh = Box::new((Origin::here(), OnceLock::new(), current.cast_const().cast()));
            let _ = self.current.compare_exchange(
                current,
                Box::leak(fresh),
                Ordering::Release,
                Ordering::Relaxed,
            );
        }
    }
}
