//! Unpacked remote keys.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use ucs::Status;

use super::{IoVec, Window};
use crate::Atomic;
use crate::shm::Attachment;

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Get.
        const READ = 1;
        /// Put.
        const WRITE = 1 << 1;
        /// Atomic operations.
        const ATOMIC = 1 << 2;
    }
}

impl Access {
    /// The offset of `len` bytes at `address` in the region of `size` bytes at `start`, if they are
    /// inside it and these rights include `right`. Every key and window is checked by this.
    #[doc(hidden)]
    #[inline(always)]
    pub fn admit(
        self,
        (start, size): (u64, u64),
        right: Self,
        (address, len): (u64, u64),
    ) -> Result<u64, Status> {
        if !self.contains(right) {
            return Err(Status::Rejected);
        }
        let last_offset = size.checked_sub(len);
        let offset = address.checked_sub(start);
        offset.filter(|&offset| Some(offset) <= last_offset).ok_or(Status::OutOfRange)
    }
}

ucs::record! {
    /// What every built-in key says: a secret that names the region, and what it covers.
    pub(crate) struct Extent {
        secret: u128,
        start: u64,
        len: u64,
        access: u8,
    }
}

impl Extent {
    pub(crate) fn new(secret: u128, memory: IoVec, access: Access) -> Self {
        let start = memory.base.expose_provenance() as u64;
        Self { secret, start, len: memory.len as u64, access: access.bits() }
    }
}

/// How a transport gets at the memory behind a key.
pub(crate) enum Target {
    /// By presenting the secret, which the owner's table must confirm.
    Token,
    Window(Arc<Window>),
    Mapped(Attachment),
    /// By giving an InfiniBand or RoCE adapter the numbers that take the secret's place.
    Adapter,
}

/// The right to reach one region of a peer's memory, through interfaces of the kind of domain
/// that unpacked it.
pub struct RemoteKey {
    pub(crate) extent: Extent,
    pub(crate) target: Target,
}

impl RemoteKey {
    /// A key for a transport of another crate, which keeps what it needs in `token`.
    pub fn new(start: u64, len: u64, access: Access, token: u128) -> Self {
        let extent = Extent { secret: token, start, len, access: access.bits() };
        Self { extent, target: Target::Token }
    }

    /// The region's first address in its owner's process.
    pub fn start(&self) -> u64 {
        self.extent.start
    }

    /// The region's length in bytes.
    pub fn size(&self) -> u64 {
        self.extent.len
    }

    /// What the key allows.
    #[inline]
    pub fn access(&self) -> Access {
        Access::from_bits_truncate(self.extent.access)
    }

    /// What was given to [`new`](Self::new).
    pub fn token(&self) -> u128 {
        self.extent.secret
    }

    /// A total order in which keys are equal only if either serves in place of the other.
    pub fn compare(&self, other: &Self) -> Ordering {
        let rank = |key: &Self| (key.token(), key.start(), key.size(), key.extent.access);
        rank(self).cmp(&rank(other))
    }

    /// Where this process has mapped the byte at `address`, if it has. The pointer lasts as long
    /// as the key, and allows writes only if the key does. No access through it is checked.
    pub fn pointer(&self, address: u64) -> Option<*mut u8> {
        let offset = self.offset_of(address, 0, Access::empty()).ok()?;
        match &self.target {
            Target::Mapped(attachment) => Some(attachment.base().wrapping_add(offset as usize)),
            _ => None,
        }
    }

    /// Whether this process has mapped the region, so that [`write`](Self::write) and
    /// [`apply`](Self::apply) reach it.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        matches!(self.target, Target::Mapped(_))
    }

    /// Copies `data` to `address` of a mapped region, with the checks of a put but no interface.
    #[doc(hidden)]
    #[inline(always)]
    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), Status> {
        let Target::Mapped(attachment) = &self.target else { return Err(Status::Unsupported) };
        let offset = self.offset_of(address, data.len(), Access::WRITE)?;
        attachment.with(|span| span.write(offset, data))
    }

    /// Likewise applies `atomic` to the word at `address`, and returns what that held.
    #[doc(hidden)]
    #[inline(always)]
    pub fn apply(&self, address: u64, atomic: Atomic) -> Result<u64, Status> {
        let Target::Mapped(attachment) = &self.target else { return Err(Status::Unsupported) };
        let offset = self.offset_of(address, atomic.width as usize, Access::ATOMIC)?;
        attachment.with(|span| span.apply(offset, atomic))
    }

    /// The offset of `address`, if the key gives `right` to `len` bytes there.
    #[inline]
    pub(crate) fn offset_of(&self, address: u64, len: usize, right: Access) -> Result<u64, Status> {
        self.access().admit((self.extent.start, self.extent.len), right, (address, len as u64))
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({:#x}, {} bytes, {:?})", self.start(), self.size(), self.access())
    }
}
