//! One registration, and the handles that share it.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::{fmt, mem};

use ucs::sys::Origin;

use super::Shared;
use crate::{Region, RegisterParams};

type Completion = Box<dyn FnOnce() + Send>;

/// The index holds one reference, and each user one. So it is idle when there is only one.
pub(super) struct Entry {
    /// It is there until the entry is dropped.
    region: Option<Region>,
    pub(super) range: Range<usize>,
    pub(super) params: RegisterParams,
    /// Relaxed: it changes under the cache's lock, and the cache's position publishes that.
    pub(super) is_indexed: AtomicBool,
    cache: Weak<Shared>,
    origin: Origin,
    completions: Mutex<Vec<Completion>>,
}

impl Entry {
    pub(super) fn new(region: Region, params: RegisterParams, cache: Weak<Shared>) -> Arc<Self> {
        let start = region.memory().base.addr();
        Arc::new(Self {
            range: start..start.saturating_add(region.memory().len),
            region: Some(region),
            params,
            is_indexed: AtomicBool::new(false),
            cache,
            origin: Origin::here(),
            completions: Mutex::default(),
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let completions = self.completions.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (region, completions) = (self.region.take(), mem::take(completions));
        if self.origin.is_inherited() {
            // The device is shared with our parent, who still uses the registration.
            return mem::forget((region, completions));
        }
        drop(region);
        completions.into_iter().for_each(|completion| completion());
    }
}

/// The use of a region from a [`RegistrationCache`](crate::RegistrationCache). The region stays
/// registered at least until this is dropped.
#[derive(Clone)]
pub struct Cached(pub(super) Arc<Entry>);

impl Cached {
    /// The region. It may cover more than was asked for, and may give more rights.
    #[inline]
    pub fn region(&self) -> &Region {
        self.0.region.as_ref().expect("an entry has its region until it is dropped")
    }

    /// Ends this use and takes the region out of the cache, so that its last user deregisters it.
    /// Returns whether that was the caller, in which case its keys are now revoked.
    pub fn invalidate(self) -> bool {
        if let Some(cache) = self.0.cache.upgrade() {
            cache.forget(&self.0);
        }
        Arc::into_inner(self.0).is_some()
    }

    /// [Invalidates](Self::invalidate) the region, and calls `revoked` once its keys are revoked:
    /// before this returns, or on the thread that ends the last use. No lock is held meanwhile.
    pub fn invalidate_then(self, revoked: impl FnOnce() + Send + 'static) {
        self.0.completions.lock().unwrap_or_else(PoisonError::into_inner).push(Box::new(revoked));
        self.invalidate();
    }
}

impl fmt::Debug for Cached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cached").field(self.region()).finish()
    }
}
