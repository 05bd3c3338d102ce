//! One registration: which keys it has, over what, and when each is made.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use memmap2::MmapRaw;
use rdma_core_sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_ON_DEMAND, IBV_ACCESS_RELAXED_ORDERING};
use ucs::{Result, error, log};

use super::backing::{Backing, KeySpec};
use super::command::Rights;
use super::domain::Shared;
use super::export::Handle;
use super::issuer::Key;
use super::layout::Shape;
use crate::ib::key::IbKey;
use crate::{Access, IoVec, LocalKey, RegisterParams, Registration};

/// The fields are dropped in order: keys, then what they lead to.
pub(super) struct Registered {
    /// Decided once, so that all peers use the same addresses for atomics.
    atomic: OnceLock<Option<Key>>,
    indirect: Mutex<Option<Key>>,
    exported: Mutex<Option<(Key, [u8; 32])>>,
    symmetric: Option<Key>,
    /// Joins the chunks of `backing`, if it has several.
    joined: Option<Key>,
    /// The same memory in strict order, if `backing` is relaxed and peers write to it.
    strict: Option<Backing>,
    backing: Backing,
    pub(super) pages: Option<MmapRaw>,
    memory: IoVec,
    rights: Rights,
    is_dmabuf: bool,
    shared: Arc<Shared>,
}

/// Processes of one host often use the same addresses, and an adapter serialises the atomics on
/// equal addresses. An offset that is taken from the index of a key sets them apart.
fn offset_from(index: u32) -> u32 {
    8 * (index & 0xff)
}

impl Registered {
    /// Registers `memory`, whose addresses are `range`.
    ///
    /// # Safety
    /// As for [`MemoryDomain::register`](crate::MemoryDomain::register).
    pub(super) unsafe fn new(
        shared: &Arc<Shared>,
        memory: IoVec,
        range: Range<u64>,
        params: &RegisterParams,
    ) -> Result<Self> {
        let (issuer, flags) = (&shared.issuer, shared.adapter.access_flags(params));
        let mut rights =
            Rights { remote: params.access, local_write: flags & IBV_ACCESS_LOCAL_WRITE != 0 };
        if !shared.adapter.has_atomics() {
            rights.remote -= Access::ATOMIC;
        }
        let can_derive =
            issuer.capabilities.indirect_atomics || !rights.remote.contains(Access::ATOMIC);
        let is_symmetric = params.symmetric && can_derive && issuer.symmetric_count() > 0;
        let is_chunked = memory.len >= shared.config.threshold.0
            && can_derive
            && !is_symmetric
            && flags & IBV_ACCESS_ON_DEMAND == 0
            && params.dmabuf.is_none()
            && shared.crew.is_wanted();
        let (chunk, limit) = (shared.config.chunk.bytes() as u64, issuer.capabilities.max_entries);
        let whole = Shape::whole(range.clone());
        let shape = if is_chunked { Shape::chunked(range, chunk, limit) } else { whole };

        // SAFETY: the caller's promise.
        let pin = |shape, flags| unsafe { Backing::pin(shared, shape, params, flags) };
        let ordering = if shared.is_relaxed { IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        let mut backing = pin(shape, ordering)?;
        let mut joined = None;
        if backing.whole().is_none() {
            match backing.derive(KeySpec::new("joining", rights)) {
                Ok(key) => joined = Some(key),
                Err(why) => {
                    log!(Diag, "registering in one piece: {why}");
                    drop(backing);
                    backing = pin(whole, ordering)?;
                }
            }
        }
        let mut this = Self {
            atomic: OnceLock::new(),
            indirect: Mutex::default(),
            exported: Mutex::default(),
            symmetric: None,
            joined,
            strict: None,
            backing,
            pages: None,
            memory,
            rights,
            is_dmabuf: params.dmabuf.is_some(),
            shared: shared.clone(),
        };
        let order = if shared.is_relaxed { "relaxed" } else { "strict" };
        log!(Debug, "key {:#x}: {order} order, {}", this.direct().1, this.backing.shape());
        if is_symmetric {
            let spec = |index| KeySpec { index: Some(index), ..KeySpec::new("symmetric", rights) };
            this.symmetric = issuer.symmetric(|index| this.backing.derive(spec(index)));
            if this.symmetric.is_none() {
                log!(Debug, "no index is left for a symmetric key");
            }
        }
        if shared.is_relaxed && rights.remote.intersects(Access::WRITE | Access::ATOMIC) {
            this.strict = Some(pin(this.backing.shape(), 0)?);
            // Nothing else leads to the twin, so this key cannot be done without.
            this.atomic = Some(this.make_atomic()?).into();
        }
        Ok(this)
    }

    /// The local and remote keys that need no further command.
    fn direct(&self) -> (u32, u32) {
        match (&self.joined, self.backing.whole()) {
            (Some(key), _) => (key.value(), key.value()),
            (None, Some(region)) => (region.lkey(), region.rkey()),
            (None, None) => unreachable!("chunks are always joined"),
        }
    }

    fn in_strict_order(&self) -> &Backing {
        self.strict.as_ref().unwrap_or(&self.backing)
    }

    fn atomic_offset(&self) -> u32 {
        match &self.symmetric {
            _ if !self.shared.config.atomic_keys => 0,
            Some(key) => offset_from(key.index()),
            None => offset_from(self.shared.issuer.flush_key() >> 8),
        }
    }

    fn make_atomic(&self) -> Result<Key> {
        let spec = KeySpec { offset: self.atomic_offset(), ..KeySpec::new("atomic", self.rights) };
        let derive = |index| self.in_strict_order().derive(KeySpec { index, ..spec });
        match &self.symmetric {
            Some(key) => {
                let partner = key.index() + self.shared.issuer.symmetric_count();
                derive(Some(partner)).or_else(|_| derive(None))
            }
            None => derive(None),
        }
    }

    fn atomic(&self) -> Option<&Key> {
        let make = || {
            let is_wanted = self.rights.remote.contains(Access::ATOMIC)
                && self.shared.issuer.capabilities.indirect_atomics
                && self.shared.config.atomic_keys;
            let made = is_wanted.then(|| self.make_atomic())?;
            made.inspect_err(|why| log!(Diag, "atomics use the region's own key: {why}")).ok()
        };
        self.atomic.get_or_init(make).as_ref()
    }

    fn pack(&self, rkey: u32, access: Access, out: &mut Vec<u8>) {
        let atomic_rkey = self.atomic().map(Key::value);
        let key = IbKey {
            rkey,
            atomic_rkey,
            atomic_offset: atomic_rkey.map_or(0, |_| self.atomic_offset()),
            // The flush key differs between processes.
            flush_rkey: self.symmetric.is_none().then(|| self.shared.issuer.flush_key()),
        };
        key.pack(self.memory, access, out);
    }

    fn without_atomics(&self) -> Rights {
        Rights { remote: self.rights.remote - Access::ATOMIC, ..self.rights }
    }
}

/// Reads what is in `slot`, after filling it if it is empty. A failure leaves it empty.
fn read_or_make<T, R>(
    slot: &Mutex<Option<T>>,
    make: impl FnOnce() -> Result<T>,
    read: impl FnOnce(&T) -> R,
) -> Result<R> {
    let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
    let value = slot.take().map_or_else(make, Ok)?;
    Ok(read(slot.insert(value)))
}

impl Registration for Registered {
    fn pack_key(&self, out: &mut Vec<u8>) {
        let rkey = self.symmetric.as_ref().map_or(self.direct().1, Key::value);
        self.pack(rkey, self.rights.remote, out);
    }

    fn local_key(&self) -> LocalKey {
        LocalKey(self.direct().0)
    }

    fn chunks(&self) -> usize {
        self.backing.shape().count()
    }

    fn pack_revocable_key(&self, out: &mut Vec<u8>) -> Result<()> {
        let has_atomics = self.shared.issuer.capabilities.indirect_atomics;
        let carries_atomics = has_atomics && self.atomic().is_none();
        let rights = if carries_atomics { self.rights } else { self.without_atomics() };
        let make = || self.backing.derive(KeySpec::new("indirect", rights));
        let rkey = read_or_make(&self.indirect, make, Key::value)?;
        self.pack(rkey, if has_atomics { self.rights.remote } else { rights.remote }, out);
        Ok(())
    }

    fn export(&self) -> Result<Vec<u8>> {
        let (issuer, rights) = (self.shared.sharing_issuer()?, self.without_atomics());
        if self.is_dmabuf {
            return Err(error!(Unsupported, "a region of a dma-buf cannot be exported"));
        }
        let make = || {
            // An import has only this key, so its fences need the strict order.
            let key = self.in_strict_order().derive(KeySpec::new("exported", rights))?;
            issuer.share(&key).map(|secret| (key, secret))
        };
        read_or_make(&self.exported, make, |(key, secret)| {
            let vhca_id = issuer.capabilities.vhca_id;
            Handle::new(self.memory, rights.remote, vhca_id, key.index(), *secret).pack()
        })
    }
}
