//! The key of a region, the same for every kind of domain.

use ucs::codec::Field;
use ucs::envelope::Format;
use ucs::{Result, Status};

use crate::memory::{Extent, Target};
use crate::{Access, IoVec, RemoteKey};

const FORMAT: Format = Format { name: "InfiniBand key", magic: *b"UKi", version: 1 };
const NO_KEY: u32 = u32::MAX;

/// The adapter's names for a region.
///
/// Keys compare equal only if all of this does. A symmetric key therefore has no flush key, and
/// an atomic offset that is the same in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct IbKey {
    pub(crate) rkey: u32,
    /// For atomics, and for puts that follow a fence. It leads to strictly ordered memory, which
    /// `rkey` itself must if there is none.
    pub(crate) atomic_rkey: Option<u32>,
    /// Added to every address that is used with the atomic key.
    pub(crate) atomic_offset: u32,
    /// Reading address 0 through it makes earlier writes land.
    pub(crate) flush_rkey: Option<u32>,
}

impl IbKey {
    /// The key of a region that has only one.
    pub(crate) fn plain(rkey: u32) -> Self {
        Self { rkey, atomic_rkey: None, atomic_offset: 0, flush_rkey: None }
    }

    /// Appends the packed key, as one that gives `access` to `memory`.
    pub(crate) fn pack(self, memory: IoVec, access: Access, out: &mut Vec<u8>) {
        let [atomic, flush] = [self.atomic_rkey, self.flush_rkey].map(|key| key.unwrap_or(NO_KEY));
        let words = [self.rkey, atomic, self.atomic_offset, flush];
        let token = words.into_iter().fold(0, |token, word| token << 32 | u128::from(word));
        FORMAT.seal(out, |out| Extent::new(token, memory, access).append_to(out));
    }

    /// What a domain's `unpack_key` returns.
    pub(crate) fn unpack(packed: &[u8]) -> Result<RemoteKey> {
        Ok(RemoteKey { extent: FORMAT.unpack(packed)?, target: Target::Adapter })
    }

    /// Fails if `key` is of another kind of domain.
    #[inline]
    pub(crate) fn of(key: &RemoteKey) -> Result<Self, Status> {
        let Target::Adapter = key.target else { return Err(Status::InvalidAddress) };
        let word = |index: u32| (key.token() >> (96 - 32 * index)) as u32;
        let optional = |index| Some(word(index)).filter(|&key| key != NO_KEY);
        Ok(Self {
            rkey: word(0),
            atomic_rkey: optional(1),
            atomic_offset: word(2),
            flush_rkey: optional(3),
        })
    }

    /// The key and address with which `address` is reached in strict order.
    #[inline]
    pub(crate) fn strict(self, address: u64) -> (u32, u64) {
        match self.atomic_rkey {
            Some(rkey) => (rkey, address.wrapping_add(self.atomic_offset.into())),
            None => (self.rkey, address),
        }
    }
}
