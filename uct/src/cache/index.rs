//! The cached entries, by address and by last use.
//!
//! Entries with different parameters are kept apart and never merge. So no byte ever gets a right
//! that nobody asked for it, such as writing to a read-only page.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucs::interval::IntervalMap;
use ucs::slab::{Key, Slab};

use super::entry::Entry;
use crate::{Access, RegisterParams};

/// Entries that have left the index. Dropping one may deregister it, which is slow and runs the
/// callers' completions, so it is done after the lock is released.
pub(super) type Removed = Vec<Arc<Entry>>;

/// The bytes of the pages that `range` touches.
pub(super) fn pinned_bytes(range: &Range<usize>) -> usize {
    let page = rustix::param::page_size();
    (range.end.div_ceil(page) - range.start / page).saturating_mul(page)
}

/// Whether a region that was registered with `held` serves one who asks for `wanted`.
pub(super) fn serves(held: &RegisterParams, wanted: &RegisterParams) -> bool {
    let writable = held.local_write || held.access.intersects(Access::WRITE | Access::ATOMIC);
    held.access.contains(wanted.access)
        && (writable || !wanted.local_write)
        && *held == RegisterParams { access: held.access, local_write: held.local_write, ..*wanted }
}

struct Node {
    entry: Arc<Entry>,
    older: Option<Key>,
    newer: Option<Key>,
}

#[derive(Default)]
pub(super) struct Index {
    /// A program uses only a few sets of parameters.
    classes: Vec<(RegisterParams, IntervalMap<Key>)>,
    nodes: Slab<Node>,
    oldest: Option<Key>,
    newest: Option<Key>,
    bytes: usize,
}

impl Index {
    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// An entry that serves the request, which becomes the one last used.
    #[inline]
    pub(super) fn find(
        &mut self,
        range: &Range<usize>,
        params: &RegisterParams,
    ) -> Option<(Arc<Entry>, Key)> {
        let mut classes = self.classes.iter().filter(|(held, _)| serves(held, params));
        let (_, &key) = classes.find_map(|(_, ranges)| ranges.containing(range.clone()))?;
        self.touch(key);
        Some((self.node(key).entry.clone(), key))
    }

    /// Makes the entry that was found at `key` the one last used, unless it has been removed.
    pub(super) fn touch_if_present(&mut self, key: Key) {
        if self.nodes.get(key).is_some() {
            self.touch(key);
        }
    }

    /// `range`, widened over the entries with these parameters that it overlaps.
    pub(super) fn merged(&self, range: &Range<usize>, params: &RegisterParams) -> Range<usize> {
        self.overlapping(range, params).fold(range.clone(), |merged, (other, _)| {
            merged.start.min(other.start)..merged.end.max(other.end)
        })
    }

    /// Adds an entry. The caller has removed those that it overlaps.
    pub(super) fn insert(&mut self, entry: Arc<Entry>) {
        let (range, params) = (entry.range.clone(), entry.params);
        entry.is_indexed.store(true, Ordering::Relaxed);
        self.bytes += pinned_bytes(&range);
        let key = self.nodes.insert(Node { entry, older: None, newer: None });
        self.link_as_newest(key);
        let inserted = self.class(params).insert(range, key);
        debug_assert!(inserted.is_ok(), "an entry is not empty, and overlaps none");
    }

    /// Removes the entries with these parameters that overlap `range`.
    pub(super) fn remove_superseded(
        &mut self,
        range: &Range<usize>,
        params: &RegisterParams,
        removed: &mut Removed,
    ) {
        while let Some(key) = { self.overlapping(range, params).next().map(|(_, &key)| key) } {
            removed.push(self.remove(key));
        }
    }

    /// Removes every entry that overlaps `range`.
    pub(super) fn remove_changed(&mut self, range: &Range<usize>, removed: &mut Removed) {
        for class in 0..self.classes.len() {
            let params = self.classes[class].0;
            self.remove_superseded(range, &params, removed);
        }
    }

    /// Removes this very entry, if it is here.
    pub(super) fn remove_entry(&mut self, entry: &Arc<Entry>) -> Option<Arc<Entry>> {
        let (_, &key) = self.overlapping(&entry.range, &entry.params).next()?;
        Arc::ptr_eq(&self.node(key).entry, entry).then(|| self.remove(key))
    }

    /// Removes idle entries, least recently used first, until there is `enough` room or none is left.
    pub(super) fn evict_until(&mut self, enough: impl Fn(&Self) -> bool, removed: &mut Removed) {
        for _ in 0..self.len() {
            let Some(key) = self.oldest.filter(|_| !enough(self)) else { return };
            // A thread that remembers it may take it at this moment, and then deregisters it.
            if Arc::strong_count(&self.node(key).entry) == 1 {
                removed.push(self.remove(key));
            } else {
                self.touch(key);
            }
        }
    }

    fn overlapping(
        &self,
        range: &Range<usize>,
        params: &RegisterParams,
    ) -> impl Iterator<Item = (Range<usize>, &Key)> {
        let class = self.classes.iter().find(|(held, _)| held == params);
        class.map(|(_, ranges)| ranges.overlapping(range.clone())).into_iter().flatten()
    }

    fn class(&mut self, params: RegisterParams) -> &mut IntervalMap<Key> {
        let found = self.classes.iter().position(|(held, _)| *held == params);
        let class = found.unwrap_or_else(|| {
            self.classes.push((params, IntervalMap::default()));
            self.classes.len() - 1
        });
        &mut self.classes[class].1
    }

    fn remove(&mut self, key: Key) -> Arc<Entry> {
        self.unlink(key);
        let entry = self.nodes.remove(key).expect("it was linked").entry;
        entry.is_indexed.store(false, Ordering::Relaxed);
        self.class(entry.params).remove(entry.range.start);
        self.bytes -= pinned_bytes(&entry.range);
        entry
    }

    #[inline]
    fn node(&mut self, key: Key) -> &mut Node {
        self.nodes.get_mut(key).expect("the maps and the list name only nodes that exist")
    }

    #[inline]
    fn touch(&mut self, key: Key) {
        if self.newest != Some(key) {
            self.unlink(key);
            self.link_as_newest(key);
        }
    }

    fn unlink(&mut self, key: Key) {
        let Node { older, newer, .. } = *self.node(key);
        match older {
            Some(older) => self.node(older).newer = newer,
            None => self.oldest = newer,
        }
        match newer {
            Some(newer) => self.node(newer).older = older,
            None => self.newest = older,
        }
    }

    fn link_as_newest(&mut self, key: Key) {
        let older = self.newest.replace(key);
        let node = self.node(key);
        (node.older, node.newer) = (older, None);
        match older {
            Some(older) => self.node(older).newer = Some(key),
            None => self.oldest = Some(key),
        }
    }
}
