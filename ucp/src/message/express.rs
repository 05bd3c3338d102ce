//! Sending the shortest messages from an endpoint's handle, with no look at the engine.
#![allow(unsafe_code)]

use std::cell::{Cell, OnceCell, UnsafeCell};
use std::rc::Rc;

use ucs::slab::Key;
use ucs::sys::ChildHook;
use uct::{Outbox, Posted};

use super::credit::cost_of;
use crate::engine::Engine;

/// The part of a link that the handles of its endpoints share.
#[derive(Default)]
pub(crate) struct Express {
    /// What the link's messages have cost since it began.
    pub(super) spent: Cell<u64>,
    /// With `spent`, this gives their bytes too.
    pub(super) eager_messages: Cell<u64>,
    /// Up to this cost they may go by the outbox. Zero while they could overtake.
    open_until: Cell<u64>,
    /// Takes the outbox from a child of `fork`, since it leads to the parent's ring.
    fork_hook: OnceCell<ChildHook>,
    outbox: UnsafeCell<Option<Outbox>>,
}

impl Express {
    /// Sends a whole message whose header is one `word`. If it is left unannounced,
    /// [`Engine::announce_express`] must follow.
    ///
    /// # Safety
    /// The engine does not run meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn post(&self, id: u8, word: u64, payload: &[u8]) -> Posted {
        let spent = self.spent.get();
        // SAFETY: only this and the engine use the outbox, and neither calls out meanwhile.
        let outbox = unsafe { &mut *self.outbox.get() };
        let Some(outbox) = outbox.as_mut().filter(|_| spent < self.open_until.get()) else {
            return Posted::No;
        };
        // SAFETY: nor does anything but the engine use the interface.
        let posted = unsafe { outbox.post(id, word, payload) };
        if posted != Posted::No {
            self.count(payload.len());
        }
        posted
    }

    /// Counts an eager message that carries `len` bytes.
    #[inline(always)]
    pub(super) fn count(&self, len: usize) {
        self.spent.update(|spent| spent + cost_of(len));
        self.eager_messages.update(|count| count + 1);
    }

    #[inline]
    pub(super) fn open_until(&self, spent: u64) {
        self.open_until.set(spent);
    }

    /// Its link has ended.
    pub(super) fn close(&self) {
        // SAFETY: as in `post`.
        drop(unsafe { self.outbox.get().replace(None) });
    }

    /// Gives it an outbox, unless it has one.
    #[inline]
    pub(crate) fn equip(self: &Rc<Self>, find: impl FnOnce() -> Option<Outbox>) {
        // SAFETY: as in `post`. `find` is a call on the interface.
        let outbox = unsafe { &mut *self.outbox.get() };
        if outbox.is_none() {
            *outbox = find();
            if outbox.is_some() {
                self.keep_from_children();
            }
        }
    }

    #[cold]
    fn keep_from_children(self: &Rc<Self>) {
        let place = self.outbox.get().expose_provenance();
        // SAFETY: the place is on the heap and outlasts the hook, and in a child nothing runs
        // meanwhile. What it held is leaked.
        let empty = move || unsafe {
            std::ptr::with_exposed_provenance_mut::<Option<Outbox>>(place).write(None);
        };
        self.fork_hook.get_or_init(|| ChildHook::new(empty));
    }
}

impl Engine {
    pub(crate) fn express_of(&self, link: Option<Key>) -> Option<Rc<Express>> {
        Some(self.state.links.get(link?)?.credit.express.clone())
    }

    pub(crate) fn announce_express(&mut self, link: Option<Key>) {
        if let Some(link) = link.and_then(|key| self.state.links.get(key)) {
            self.interfaces[link.interface].announce(link.endpoint);
        }
    }
}
