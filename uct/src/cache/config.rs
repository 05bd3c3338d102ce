//! The settings of the registration cache.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use ucs::config::{Auto, Size, Value};

ucs::choice! {
    /// Whether registrations are cached.
    pub enum Caching {
        /// Where the kernel reports unmapping.
        Try = "try" | "auto",
        /// The same, with a warning where it does not.
        Yes = "y" | "yes" | "on" | "1" | "true",
        /// Never.
        No = "n" | "no" | "off" | "0" | "false",
    }
}

/// A greatest number of things. `inf` is `usize::MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit(pub usize);

impl Value for Limit {
    fn syntax() -> String {
        "a whole number, or inf".into()
    }

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("inf") { Some(usize::MAX) } else { text.parse().ok() }
            .map(Self)
    }

    fn to_text(&self) -> String {
        if self.0 == usize::MAX { "inf".into() } else { self.0.to_string() }
    }
}

ucs::settings! {
    /// The settings of a [`RegistrationCache`](crate::RegistrationCache).
    pub struct CacheConfig {
        /// Keeps buffers registered with an adapter between transfers. It needs userfaultfd;
        /// where that is denied, each transfer registers its buffer, and y warns of it.
        "RCACHE_ENABLE" enable: Caching = "try",
        /// The most regions that the cache of one memory domain holds. 0 turns it off.
        "RCACHE_MAX_REGIONS" max_regions: Limit = "16384",
        /// The most bytes, in whole pages, that the cache of one memory domain holds. 0 turns it
        /// off. auto is a quarter of the host's memory, or half of `ulimit -l` if that is less.
        "RCACHE_MAX_SIZE" max_size: Auto<Size> = "auto",
    }
}

impl CacheConfig {
    pub(super) fn max_bytes(&self) -> usize {
        self.max_size.value().map_or_else(automatic_size, |size| size.0)
    }
}

/// Queues and the application's own registrations count against the same limit as we do.
fn automatic_size() -> usize {
    let host = rustix::system::sysinfo();
    let memory = (host.totalram as usize).saturating_mul(host.mem_unit as usize);
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let lockable = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
    (memory / 4).min(lockable.map_or(usize::MAX, |bytes| bytes as usize / 2))
}
