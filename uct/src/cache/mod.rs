//! The registration cache: keeps buffers registered between transfers, until their pages go.
//!
//! One lock guards the index, and a thread that reuses its buffers does without it. The domain is
//! never called with it held, and the monitor's thread never takes it, so any thread may free
//! memory at any time.
#![allow(unsafe_code)]

mod config;
mod entry;
mod index;
pub(crate) mod monitor;
mod recent;

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

pub use config::{CacheConfig, Caching, Limit};
pub use entry::Cached;
use entry::Entry;
use index::{Index, Removed, pinned_bytes};
use monitor::Monitor;
use ucs::sys::Origin;
use ucs::unmap::UnmapMonitor;
use ucs::{Result, log};

use crate::{IoVec, MemoryDomain, Region, RegisterParams};

/// What a [`RegistrationCache`] has done, and what it holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheCounters {
    /// Requests that an existing region served.
    pub hits: u64,
    /// Requests that went to the domain.
    pub misses: u64,
    /// Idle regions given up for room, or so that a registration might succeed.
    pub evictions: u64,
    /// Regions given up because their pages were replaced, or because a user asked.
    pub invalidations: u64,
    /// The regions in the cache now.
    pub regions: usize,
    /// Their size, in whole pages.
    pub bytes: usize,
}

#[derive(Default)]
struct State {
    index: Index,
    counters: CacheCounters,
}

struct Shared {
    domain: Arc<dyn MemoryDomain>,
    max_regions: usize,
    max_bytes: usize,
    caching: Caching,
    /// Started by the first request. There is none if the cache is off, or cannot work.
    monitor: OnceLock<Option<&'static dyn Monitor>>,
    origin: Origin,
    state: Mutex<State>,
    /// How far the monitor's changes have been applied to the index. It changes under the lock.
    position: AtomicU64,
    /// The hits that took no lock. Relaxed: it only counts.
    recent_hits: AtomicU64,
}

impl Shared {
    /// A child of `fork` has other pages, and may have inherited the lock held.
    #[inline]
    fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    #[inline]
    fn monitor(&self) -> Option<&'static dyn Monitor> {
        if self.is_inherited() {
            return None;
        }
        *self.monitor.get_or_init(|| {
            let started = UnmapMonitor::of_process().inspect_err(|why| match self.caching {
                Caching::Yes => log!(Warn, "registrations cannot be cached: {why}"),
                _ => log!(Diag, "registrations cannot be cached: {why}"),
            });
            started.ok().map(|monitor| monitor as _)
        })
    }

    /// Runs `step` on the state, with the changes that are known applied, unless it is inherited.
    #[inline]
    fn update<T>(&self, step: impl FnOnce(&mut State, &mut Removed) -> T) -> Option<T> {
        if self.is_inherited() {
            return None;
        }
        // Declared first, so that it is dropped after the lock.
        let mut removed = Removed::new();
        let mut guard = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let state = &mut *guard;
        if let Some(Some(monitor)) = self.monitor.get() {
            let mut changed = |range| state.index.remove_changed(&range, &mut removed);
            let position = monitor.changes(self.position.load(Ordering::Relaxed), &mut changed);
            // Release pairs with `find_recent`, which must see these entries marked as removed.
            self.position.store(position, Ordering::Release);
            state.counters.invalidations += removed.len() as u64;
        }
        recent::report(self, &mut state.index);
        Some(step(state, &mut removed))
    }

    /// An entry that this thread has used lately, if the index has it and is up to date.
    #[inline]
    fn find_recent(
        &self,
        monitor: &dyn Monitor,
        range: &Range<usize>,
        params: &RegisterParams,
    ) -> Option<Arc<Entry>> {
        // Acquire pairs with `update`.
        let applied = self.position.load(Ordering::Acquire);
        if monitor.changes(applied, &mut drop) != applied {
            return None;
        }
        let entry = recent::find(self, range, params);
        let entry = entry.filter(|entry| entry.is_indexed.load(Ordering::Relaxed))?;
        self.recent_hits.fetch_add(1, Ordering::Relaxed);
        Some(entry)
    }

    fn forget(&self, entry: &Arc<Entry>) {
        self.update(|state, removed| {
            let found = state.index.remove_entry(entry);
            state.counters.invalidations += u64::from(found.is_some());
            removed.extend(found);
        });
    }
}

impl State {
    fn evict_until(&mut self, enough: impl Fn(&Index) -> bool, removed: &mut Removed) {
        let before = removed.len();
        self.index.evict_until(enough, removed);
        self.counters.evictions += (removed.len() - before) as u64;
    }
}

/// What a request that missed learned under the lock.
struct Miss {
    merged: Range<usize>,
    position: u64,
}

/// Registrations with one domain, kept for reuse. Threads can share it.
///
/// It is for the buffers of transfers. A key that is published should come from
/// [`MemoryDomain::register`], so that it covers what was asked for and ends when its owner says.
pub struct RegistrationCache(Arc<Shared>);

impl RegistrationCache {
    /// An empty cache for `domain`.
    pub fn new(domain: Arc<dyn MemoryDomain>, config: &CacheConfig) -> Self {
        let (max_regions, max_bytes) = (config.max_regions.0, config.max_bytes());
        let is_off = config.enable == Caching::No || max_regions == 0 || max_bytes == 0;
        Self(Arc::new(Shared {
            domain,
            max_regions,
            max_bytes,
            caching: config.enable,
            monitor: if is_off { OnceLock::from(None) } else { OnceLock::new() },
            origin: Origin::here(),
            state: Mutex::default(),
            position: AtomicU64::new(0),
            recent_hits: AtomicU64::new(0),
        }))
    }

    /// A cache that believes `monitor`, in place of the kernel.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    pub fn with_monitor(
        domain: Arc<dyn MemoryDomain>,
        config: &CacheConfig,
        monitor: &'static dyn Monitor,
    ) -> Self {
        let cache = Self::new(domain, config);
        cache.0.monitor.get_or_init(|| Some(monitor));
        cache
    }

    /// Whether it keeps anything. If not, each [`get`](Self::get) costs a registration.
    pub fn is_active(&self) -> bool {
        self.0.monitor().is_some()
    }

    /// A region that holds `memory` with at least the rights of `params`, on the pages that are
    /// there now. A hit does not allocate.
    ///
    /// Memory that cannot be watched, or that does not fit the limits, is registered for this one
    /// use. If the domain fails, the idle regions are given up and it is asked again.
    ///
    /// # Safety
    /// Until the result is dropped, as for [`MemoryDomain::register`]. The region can outlast that
    /// and cover other requests' memory, so the domain must tolerate memory that is freed while
    /// registered, as one that pins pages does. Whoever is given its key must be trusted to touch
    /// only `memory`, and only until the result is dropped or its invalidation completes.
    #[inline]
    pub unsafe fn get(&self, memory: IoVec, params: RegisterParams) -> Result<Cached> {
        // Empty if it wraps, so that the domain gets to refuse it.
        let range = memory.base.addr()..memory.base.addr().wrapping_add(memory.len);
        // A dma-buf's pages belong to its descriptor, and not to the address.
        let monitor = self.0.monitor().filter(|_| !range.is_empty() && params.dmabuf.is_none());
        let trusted = monitor.is_some_and(|monitor| monitor.settle());
        if let Some(monitor) = monitor.filter(|_| trusted)
            && let Some(entry) = self.0.find_recent(monitor, &range, &params)
        {
            return Ok(Cached(entry));
        }
        let found = self.0.update(|state, _| {
            if trusted && let Some((entry, node)) = state.index.find(&range, &params) {
                recent::note(&self.0, &entry, node);
                state.counters.hits += 1;
                return Ok(entry);
            }
            state.counters.misses += 1;
            let merged = if trusted { state.index.merged(&range, &params) } else { range.clone() };
            Err(Miss { merged, position: self.0.position.load(Ordering::Relaxed) })
        });
        match found {
            Some(Ok(entry)) => Ok(Cached(entry)),
            // SAFETY: the caller makes the same promise.
            miss => unsafe { self.fill(memory, params, monitor.zip(miss.and_then(Result::err))) },
        }
    }

    /// # Safety
    /// As for [`get`](Self::get).
    #[cold]
    unsafe fn fill(
        &self,
        memory: IoVec,
        params: RegisterParams,
        miss: Option<(&dyn Monitor, Miss)>,
    ) -> Result<Cached> {
        let fits = |range: &Range<usize>| pinned_bytes(range) <= self.0.max_bytes;
        let range = memory.base.addr()..memory.base.addr().wrapping_add(memory.len);
        // Watched before it is pinned, so that no change falls between the two.
        let miss = miss.filter(|(monitor, _)| {
            let refused = |why: &_| log!(Debug, "a registration is not cached: {why}");
            fits(&range) && monitor.watch(range.clone()).inspect_err(refused).is_ok()
        });
        // SAFETY: the caller vouches for its own memory, and for what the cache adds to it.
        let register = |memory| unsafe { self.0.domain.register(memory, params) };
        let merged =
            miss.as_ref().map(|(_, miss)| &miss.merged).filter(|&m| *m != range && fits(m));
        let merged = merged.map(|m| IoVec { base: memory.base.with_addr(m.start), len: m.len() });
        // A neighbour may have become unregistrable, which is no reason for this request to fail.
        let region = match merged.and_then(|merged| register(merged).ok()) {
            Some(region) => region,
            None => self.with_retry(|| register(memory))?,
        };
        let entry = Entry::new(region, params, Arc::downgrade(&self.0));
        if let Some((monitor, miss)) = miss {
            self.admit(&entry, monitor, miss.position);
        }
        Ok(Cached(entry))
    }

    fn with_retry(&self, register: impl Fn() -> Result<Region>) -> Result<Region> {
        // Asked again even if nothing was idle: another thread may just have made the room.
        register().or_else(|_| {
            self.evict_idle();
            register()
        })
    }

    /// Indexes `entry`, if there is room and none of its pages has changed since `position`.
    fn admit(&self, entry: &Arc<Entry>, monitor: &dyn Monitor, position: u64) {
        let (range, shared) = (&entry.range, &self.0);
        let Some(room) = shared.max_bytes.checked_sub(pinned_bytes(range)) else { return };
        let has_room = |index: &Index| index.len() < shared.max_regions && index.bytes() <= room;
        shared.update(|state, removed| {
            let mut stale = false;
            monitor.changes(position, &mut |changed| {
                stale |= changed.start < range.end && range.start < changed.end;
            });
            if stale {
                return;
            }
            state.index.remove_superseded(range, &entry.params, removed);
            state.evict_until(has_room, removed);
            if has_room(&state.index) {
                state.index.insert(entry.clone());
            }
        });
    }

    /// Deregisters the idle regions whose memory has been freed, so that their pages go back to
    /// the system. Every other call does this too. With nothing freed, it takes no lock.
    pub fn release_freed(&self) {
        let applied = self.0.position.load(Ordering::Relaxed);
        if let Some(Some(monitor)) = self.0.monitor.get()
            && !self.0.is_inherited()
            && monitor.changes(applied, &mut drop) != applied
        {
            self.0.update(|_, _| ());
        }
    }

    /// Deregisters every idle region, for when something else has run out of lockable memory.
    pub fn evict_idle(&self) {
        self.0.update(|state, removed| state.evict_until(|_| false, removed));
    }

    /// What it has done, and what it holds.
    pub fn counters(&self) -> CacheCounters {
        let counters = self.0.update(|State { index, counters, .. }, _| CacheCounters {
            hits: counters.hits + self.0.recent_hits.load(Ordering::Relaxed),
            regions: index.len(),
            bytes: index.bytes(),
            ..*counters
        });
        counters.unwrap_or_default()
    }
}

impl Drop for RegistrationCache {
    fn drop(&mut self) {
        if self.0.is_inherited() {
            // Another thread of the parent may have been half way through changing the index.
            std::mem::forget(self.0.clone());
        }
    }
}

impl fmt::Debug for RegistrationCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegistrationCache").field(&self.counters()).finish()
    }
}
