//! A memory domain as this tier uses it, and registrations that last for one transfer.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::Result;
use uct::{
    Cached, DomainAttributes, IoVec, MemoryDomain, Region, RegisterParams, RegistrationCache,
};

use crate::{Config, Context};

/// What finding a registration in the cache costs: `cargo bench -p ucr-uct --bench cache_hit`.
const CACHE_HIT_NS: f64 = 1500.0;

pub(crate) struct Domain {
    pub(crate) inner: Arc<dyn MemoryDomain>,
    pub(crate) attributes: DomainAttributes,
    cache: Option<RegistrationCache>,
}

/// Keeps a request's buffer registered.
pub(crate) enum Pin {
    Cached(Cached),
    Own(Region),
}

impl Domain {
    pub(crate) fn new(inner: Arc<dyn MemoryDomain>, config: &Config) -> Self {
        let attributes = inner.query();
        let cache =
            attributes.local_keys.then(|| RegistrationCache::new(inner.clone(), &config.uct.cache));
        Self { inner, attributes, cache }
    }

    pub(crate) fn is(&self, domain: &Arc<dyn MemoryDomain>) -> bool {
        Arc::ptr_eq(&self.inner, domain)
    }

    /// Whether a device of its own moves its data.
    #[inline]
    pub(crate) fn is_adapter(&self) -> bool {
        self.attributes.local_keys
    }

    /// Whether peers could reach the caller's memory through it without our help.
    pub(crate) fn opens_memory(&self) -> bool {
        self.attributes.registers && !self.attributes.emulated
    }

    /// What [`pin`](Self::pin) is expected to cost. Most programs reuse their buffers.
    pub(crate) fn pin_ns(&self) -> f64 {
        let is_cached = self.cache.as_ref().is_some_and(RegistrationCache::is_active);
        if is_cached { CACHE_HIT_NS } else { self.attributes.registration_ns }
    }

    /// # Safety
    /// As for [`MemoryDomain::register`], until the result is dropped.
    pub(crate) unsafe fn pin(&self, memory: IoVec, params: RegisterParams) -> Result<Pin> {
        // SAFETY: the caller makes the same promise. A cached key outlives the pin, but peers are
        // shown only those that read, and `docs/failures.md` counts that among what they may do.
        unsafe {
            match &self.cache {
                Some(cache) => cache.get(memory, params).map(Pin::Cached),
                None => self.inner.register(memory, params).map(Pin::Own),
            }
        }
    }
}

impl Context {
    fn caches(&self) -> impl Iterator<Item = &RegistrationCache> {
        self.domains().iter().filter_map(|domain| domain.cache.as_ref())
    }

    pub(crate) fn cache_counters(&self) -> uct::CacheCounters {
        let mut sum = uct::CacheCounters::default();
        for one in self.caches().map(RegistrationCache::counters) {
            (sum.hits, sum.misses) = (sum.hits + one.hits, sum.misses + one.misses);
            (sum.regions, sum.bytes) = (sum.regions + one.regions, sum.bytes + one.bytes);
            sum.evictions += one.evictions;
            sum.invalidations += one.invalidations;
        }
        sum
    }

    /// Unpins what the application has freed, which would otherwise wait for its next transfer.
    pub(crate) fn release_freed(&self) {
        self.caches().for_each(RegistrationCache::release_freed);
    }

    /// Runs `register`, and once more without the idle cached regions if it fails. Those of all
    /// domains count against one limit on locked memory.
    pub(crate) fn making_room<T>(&self, register: impl Fn() -> Result<T>) -> Result<T> {
        register().or_else(|_| {
            self.caches().for_each(RegistrationCache::evict_idle);
            register()
        })
    }
}

impl Pin {
    pub(crate) fn region(&self) -> &Region {
        match self {
            Self::Cached(cached) => cached.region(),
            Self::Own(region) => region,
        }
    }

    /// Ends a registration whose key a failed peer may still have.
    pub(crate) fn revoke(self) {
        if let Self::Cached(cached) = self {
            cached.invalidate();
        }
    }
}
