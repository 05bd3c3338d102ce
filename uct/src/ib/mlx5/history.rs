//! What keeps a revoked key from coming back to life.
//!
//! A key is a 24-bit index, which the firmware chooses and soon reuses, and an 8-bit tag, which we
//! choose. Each new key takes the tag that has rested longest. When the tags have gone round, a
//! new key can still equal a revoked one. It is then given up, and its index is plugged for as
//! long as the revoked key is remembered, so that the firmware has to choose another.
#![allow(unreachable_pub)]

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// The tags, and the keys that were revoked last. `Plug` is what occupies an index.
pub struct History<Plug> {
    /// Least recently used first.
    tags: VecDeque<u8>,
    /// Oldest first.
    order: VecDeque<u32>,
    revoked: FxHashMap<u32, Option<Plug>>,
    limit: usize,
}

impl<Plug> History<Plug> {
    /// Remembers up to `limit` revoked keys.
    pub fn new(limit: usize) -> Self {
        let (order, revoked) = Default::default();
        Self { tags: (0..=u8::MAX).collect(), order, revoked, limit }
    }

    /// The tag for a new key.
    pub fn next_tag(&mut self) -> u8 {
        let tag = self.tags[0];
        self.tags.rotate_left(1);
        tag
    }

    /// Whether a peer may still hold `key` from an earlier life.
    pub fn is_revoked(&self, key: u32) -> bool {
        self.revoked.contains_key(&key)
    }

    /// Notes that `key` is about to be destroyed. Returns a plug that is no longer needed.
    pub fn revoke(&mut self, key: u32) -> Option<Plug> {
        self.tags.retain(|&tag| tag != key as u8);
        self.tags.push_back(key as u8);
        if self.is_revoked(key) {
            return None;
        }
        self.revoked.insert(key, None);
        self.order.push_back(key);
        let oldest = (self.order.len() > self.limit).then(|| self.order.pop_front())??;
        self.revoked.remove(&oldest)?
    }

    /// Keeps `plug` for as long as `key` is remembered. Returns a plug that is not needed.
    pub fn plug(&mut self, key: u32, plug: Plug) -> Option<Plug> {
        match self.revoked.get_mut(&key) {
            Some(place) => place.replace(plug),
            None => Some(plug),
        }
    }
}
