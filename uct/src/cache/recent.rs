//! The entries that a thread has used lately, so that it finds them again without the cache's lock.
//!
//! Such a hit cannot move its entry in the index's order of use. The thread catches up on that when
//! it next takes the lock, which is before it evicts anything.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Weak};

use ucs::slab::Key;

use super::Shared;
use super::entry::Entry;
use super::index::{Index, serves};
use crate::RegisterParams;

/// It covers the usual window of outstanding transfers, and is searched in order.
const REMEMBERED: usize = 64;

struct Use {
    cache: *const Shared,
    range: Range<usize>,
    params: RegisterParams,
    /// Weak, so that remembering keeps nothing registered.
    entry: Weak<Entry>,
    node: Key,
    is_reported: bool,
}

/// The latest is first.
type Uses = [Option<Use>; REMEMBERED];

thread_local! {
    static USES: RefCell<Uses> = const { RefCell::new([const { None }; REMEMBERED]) };
}

/// A thread that is exiting has no list. No step drops an entry, which would run callers' code.
fn with_uses<T>(step: impl FnOnce(&mut Uses) -> Option<T>) -> Option<T> {
    USES.try_with(|uses| step(&mut uses.borrow_mut())).ok().flatten()
}

/// An entry that serves the request. It may have left the index since.
#[inline]
pub(super) fn find(
    cache: &Shared,
    range: &Range<usize>,
    params: &RegisterParams,
) -> Option<Arc<Entry>> {
    with_uses(|uses| {
        let place = uses.iter().map_while(Option::as_ref).position(|used| {
            (used.range.start <= range.start && range.end <= used.range.end)
                && std::ptr::eq(used.cache, cache)
                && serves(&used.params, params)
                && used.entry.strong_count() > 0
        })?;
        uses[..=place].rotate_right(1);
        let used = uses[0].as_mut()?;
        used.is_reported = false;
        used.entry.upgrade()
    })
}

/// Remembers the entry that the index has just found at `node`.
pub(super) fn note(cache: &Shared, entry: &Arc<Entry>, node: Key) {
    let (range, params, entry) = (entry.range.clone(), entry.params, Arc::downgrade(entry));
    with_uses(|uses| {
        uses.rotate_right(1);
        uses[0].replace(Use { cache, range, params, entry, node, is_reported: true })
    });
}

/// Tells the index of this thread's hits, oldest first.
pub(super) fn report(cache: &Shared, index: &mut Index) {
    with_uses(|uses| {
        for used in uses.iter_mut().rev().flatten().filter(|used| std::ptr::eq(used.cache, cache)) {
            if !std::mem::replace(&mut used.is_reported, true) {
                index.touch_if_present(used.node);
            }
        }
        Some(())
    });
}
