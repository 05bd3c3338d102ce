//! A context's mappings: by key for peers, and by address for our own sends.
//!
//! Only allocations are found by address. They cannot overlap, and cannot be freed behind our
//! back, so any part of one, in any wrapper, takes the fast path.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use ucs::Status;
use ucs::interval::IntervalMap;
use uct::IoVec;

use super::{Mapped, Window, WindowKey};

#[derive(Default)]
pub(crate) struct Registry {
    windows: Mutex<HashMap<WindowKey, Arc<Window>>>,
    allocations: Mutex<IntervalMap<Weak<Mapped>>>,
    /// Rises with every change to `allocations`.
    version: AtomicU64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Registry {
    /// Lists `window`, unless its key is in use.
    pub(super) fn open(&self, window: Window) -> Option<Arc<Window>> {
        match lock(&self.windows).entry(window.key) {
            Entry::Occupied(_) => None,
            Entry::Vacant(place) => Some(place.insert(Arc::new(window)).clone()),
        }
    }

    pub(super) fn close(&self, window: &Window) {
        window.close();
        lock(&self.windows).remove(&window.key);
    }

    fn change(&self, change: impl FnOnce(&mut IntervalMap<Weak<Mapped>>)) {
        let mut allocations = lock(&self.allocations);
        change(&mut allocations);
        // Relaxed: whatever passes a buffer to a worker's thread also passes on this change.
        self.version.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn add_allocation(&self, mapped: &Arc<Mapped>) {
        let start = mapped.memory.base.addr();
        let range = start..start + mapped.memory.len;
        self.change(|allocations| drop(allocations.insert(range, Arc::downgrade(mapped))));
    }

    pub(super) fn remove_allocation(&self, memory: IoVec) {
        self.change(|allocations| drop(allocations.remove(memory.base.addr())));
    }
}

/// What a worker remembers of the registry, so that it seldom takes the context's locks.
#[derive(Default)]
pub(crate) struct Lookup {
    allocations: IntervalMap<Weak<Mapped>>,
    version: u64,
    window: Option<Arc<Window>>,
    /// Those that peers have used. The closed ones go when it would have to grow.
    windows: HashMap<WindowKey, Arc<Window>>,
}

impl Lookup {
    /// The allocation that holds `memory`.
    pub(crate) fn allocation(&mut self, registry: &Registry, memory: IoVec) -> Option<Arc<Mapped>> {
        // Relaxed: see `Registry::change`.
        let version = registry.version.load(Ordering::Relaxed);
        if version != self.version {
            (self.allocations, self.version) = (lock(&registry.allocations).clone(), version);
        }
        let start = memory.base.addr();
        self.allocations.containing(start..start + memory.len)?.1.upgrade()
    }

    #[inline]
    pub(crate) fn window(
        &mut self,
        registry: &Registry,
        key: WindowKey,
    ) -> Result<&Arc<Window>, Status> {
        // A key that was not drawn at random may come back, for another mapping.
        let is_current = |known: &Arc<Window>| known.key == key && (key.1 > 1 || known.is_open());
        if !self.window.as_ref().is_some_and(is_current) {
            self.window = self.other_window(registry, key);
        }
        self.window.as_ref().ok_or(Status::InvalidAddress)
    }

    #[inline(never)]
    fn other_window(&mut self, registry: &Registry, key: WindowKey) -> Option<Arc<Window>> {
        if let Some(known) = self.windows.get(&key).filter(|known| known.is_open()) {
            return Some(known.clone());
        }
        let found = lock(&registry.windows).get(&key).cloned()?;
        if self.windows.len() == self.windows.capacity() {
            self.windows.retain(|_, known| known.is_open());
            self.windows.reserve(self.windows.len());
        }
        self.windows.insert(key, found.clone());
        Some(found)
    }
}
