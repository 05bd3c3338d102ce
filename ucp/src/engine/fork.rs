//! An engine that a child of `fork` inherits: it has no transports, and all on it fails.
#![allow(unsafe_code)]

use ucs::sys::{ChildHook, inherited};
use uct::Interface;

use super::Engine;

/// Has each child disown `interfaces` at once, so that no call on the data path need ask.
///
/// # Safety
/// They neither move nor are dropped before the result is.
pub(super) unsafe fn disown_in_child(interfaces: &mut Vec<Interface>) -> ChildHook {
    let (first, count) = (interfaces.as_mut_ptr().expose_provenance(), interfaces.len());
    ChildHook::new(move || {
        let first = std::ptr::with_exposed_provenance_mut::<Interface>(first);
        // SAFETY: they are still there, and a thread that was using one does not exist here.
        (0..count).for_each(|index| unsafe { (*first.add(index)).disown_if_inherited() });
    })
}

impl Engine {
    /// Fails all that was under way in the parent, so that no wait in the child is endless.
    #[cold]
    pub(super) fn fail_inherited(&mut self) {
        self.fail_all(&inherited("the worker"));
    }
}
