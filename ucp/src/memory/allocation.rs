//! Bytes that the library allocates for the caller's own sends and receives.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use ucs::Result;
use uct::Access;

use super::mapped::Origin;
use super::{Mapped, Pages};
use crate::Context;

/// Bytes from [`Context::allocate`].
///
/// A peer on this host maps them once, and then receives each large message from them with one
/// copy and no system call. An adapter has them registered already. Each takes a file descriptor,
/// so prefer a few large ones, and send [`Slice`](crate::Slice)s of them. Without shared memory or
/// descriptors they are ordinary bytes.
pub struct Memory(Arc<Mapped>);

impl Context {
    /// Allocates `len` zeroed bytes that move by the fastest path there is.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        // SAFETY: it has no fixed address, and is not borrowed.
        unsafe {
            let pages = Pages::allocate(self.domains(), len, Access::READ, None)?;
            Mapped::new(self, Origin::Allocated(pages), None).map(Memory)
        }
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: we own the bytes, and no key gives peers the right to write them.
        unsafe { std::slice::from_raw_parts(self.0.memory.base, self.0.memory.len) }
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. Peers read through mappings of their own, and use what they
        // read only if the send that owns the bytes was still in progress.
        unsafe { std::slice::from_raw_parts_mut(self.0.memory.base, self.0.memory.len) }
    }
}

impl AsRef<[u8]> for Memory {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Memory {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len())
    }
}
