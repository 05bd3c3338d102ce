//! Makes the keys of a domain, and chooses their tags and indexes.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::MmapRaw;
use rdma_core_sys::IBV_ACCESS_REMOTE_READ;
use ucs::{Result, error};

use super::Mlx5Config;
use super::command::{AdapterCapabilities, AllowAccess, CreateAlias, CreateKey, Rights};
use super::devx::{Devx, Object};
use super::history::History;
use super::layout::Layout;
use crate::Access;
use crate::ib::verbs::MemoryRegion;
use crate::memory::private_pages;

/// How often a key is made before giving up on getting one that was not revoked lately.
const ATTEMPTS: usize = 64;

/// Eight bytes of our own, and the flush key, through which peers read them as address 0.
struct Anchor {
    key: Object,
    region: MemoryRegion,
    layout: Layout,
    _page: MmapRaw,
}

pub(super) struct Issuer {
    /// Before the anchor, which its plugs lead to.
    history: Mutex<History<Object>>,
    anchor: Anchor,
    /// How many of the indexes for symmetric keys are behind us. It never falls, so no index of
    /// the reserve is used twice.
    symmetric_cursor: Mutex<u32>,
    symmetric_block: u32,
    pub(super) capabilities: AdapterCapabilities,
    devx: Arc<Devx>,
}

/// A key that leads into other keys. Dropping it revokes it.
pub(super) struct Key {
    object: Object,
    tag: u8,
    issuer: Arc<Issuer>,
}

impl Key {
    pub(super) fn index(&self) -> u32 {
        self.object.number()
    }

    /// What work requests name it by.
    pub(super) fn value(&self) -> u32 {
        self.index() << 8 | u32::from(self.tag)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        // It is noted while it still holds its index, so no other thread can miss it.
        let plug = self.issuer.history().revoke(self.value());
        drop(plug);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes a key over the eight bytes of `region`.
fn key_at_zero(
    devx: &Arc<Devx>,
    region: &MemoryRegion,
    layout: &Layout,
    remote: Access,
) -> Result<Object> {
    let (rights, pieces) = (Rights { remote, local_write: false }, &[region.lkey()]);
    devx.create(&CreateKey { domain: devx.domain, index: 0, tag: 0, rights, layout, pieces })
}

impl Issuer {
    pub(super) fn new(
        devx: &Arc<Devx>,
        mut capabilities: AdapterCapabilities,
        config: &Mlx5Config,
    ) -> Result<Arc<Self>> {
        let (page, memory) = private_pages(8)?;
        // SAFETY: the anchor keeps the page for longer than the region, and never touches it.
        let region = unsafe { devx.pd.register(memory, IBV_ACCESS_REMOTE_READ, None) }?;
        let layout = Layout::at_zero(memory.base.addr() as u64);
        let key = key_at_zero(devx, &region, &layout, Access::READ)?;
        // The capability does not say whether KSM keys can be shared, so one is tried.
        let trial = AllowAccess { index: key.number(), secret: random_secret() };
        capabilities.aliases = capabilities.aliases && devx.run(&trial).is_ok();
        Ok(Arc::new(Self {
            history: Mutex::new(History::new(config.remembered_keys as usize)),
            anchor: Anchor { key, region, layout, _page: page },
            symmetric_cursor: Mutex::new(0),
            symmetric_block: config.symmetric_block,
            capabilities,
            devx: devx.clone(),
        }))
    }

    fn history(&self) -> MutexGuard<'_, History<Object>> {
        lock(&self.history)
    }

    pub(super) fn is_revoked(&self, key: u32) -> bool {
        self.history().is_revoked(key)
    }

    pub(super) fn flush_key(&self) -> u32 {
        self.anchor.key.number() << 8
    }

    /// Makes a key with `create`, which is given its tag, until it is none that a peer may hold.
    fn issue(self: &Arc<Self>, create: impl Fn(u8) -> Result<Object>) -> Result<Key> {
        for _ in 0..ATTEMPTS {
            let tag = self.history().next_tag();
            let object = create(tag)?;
            let value = object.number() << 8 | u32::from(tag);
            if !self.is_revoked(value) {
                return Ok(Key { object, tag, issuer: self.clone() });
            }
            // The object cannot be the plug: it is just what the revoked key would open.
            drop(object);
            let Anchor { region, layout, .. } = &self.anchor;
            let plug = key_at_zero(&self.devx, region, layout, Access::empty())?;
            let unneeded = self.history().plug(value, plug);
            drop(unneeded);
        }
        Err(error!(
            ExceedsLimit,
            "the firmware offers only keys that were revoked lately; lower \
             UCX_IB_MAX_IDLE_RKEY_COUNT"
        ))
    }

    /// Makes a KSM key, at `index` if that is given.
    pub(super) fn key(
        self: &Arc<Self>,
        layout: &Layout,
        pieces: &[u32],
        rights: Rights,
        index: Option<u32>,
    ) -> Result<Key> {
        let domain = self.devx.domain;
        let create = |index, tag| {
            self.devx.create(&CreateKey { domain, index, tag, rights, layout, pieces })
        };
        match index {
            // Peers' keys can be equal only if their tags are.
            Some(index) => Ok(Key { object: create(index, 0)?, tag: 0, issuer: self.clone() }),
            None => self.issue(|tag| create(0, tag)),
        }
    }

    /// The indexes for symmetric keys are the first half of the reserve. Their atomic keys lie
    /// this much further on.
    pub(super) fn symmetric_count(&self) -> u32 {
        self.capabilities.reserved_indexes.len() as u32 / 2
    }

    /// Has `make` make a key at the next index of the reserve that is free, if there is one.
    pub(super) fn symmetric(&self, make: impl Fn(u32) -> Result<Key>) -> Option<Key> {
        let mut cursor = lock(&self.symmetric_cursor);
        while *cursor < self.symmetric_count() {
            let made = make(self.capabilities.reserved_indexes.start + *cursor);
            *cursor += 1;
            match made {
                Ok(key) => return Some(key),
                // By UCX's convention, the process that has a block's first index owns the block.
                Err(_) => *cursor = cursor.next_multiple_of(self.symmetric_block),
            }
        }
        None
    }

    /// Lets other functions make an alias of `key`, and returns the secret that they need.
    pub(super) fn share(&self, key: &Key) -> Result<[u8; 32]> {
        let secret = random_secret();
        self.devx.run(&AllowAccess { index: key.index(), secret }).map(|_| secret)
    }

    /// Makes a key that stands for a shared one. An alias answers to any tag.
    pub(super) fn alias(
        self: &Arc<Self>,
        vhca_id: u16,
        index: u32,
        secret: [u8; 32],
    ) -> Result<Key> {
        let command = CreateAlias { domain: self.devx.domain, vhca_id, index, secret };
        self.issue(|_| self.devx.create(&command))
    }
}

/// With a secret for each key, a handle that has outlived its region opens no other.
fn random_secret() -> [u8; 32] {
    let halves = [ucs::sys::random(), ucs::sys::random()].map(u128::to_le_bytes);
    std::array::from_fn(|index| halves.as_flattened()[index])
}
