//! The local memory of a zero-copy operation.

use std::ops::Deref;

use super::IoVec;

/// Names a [`Region`](crate::Region) to the device that reads or writes it on this side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LocalKey(pub u32);

/// Ranges of memory, with a key for each if the domain needs
/// [`local_keys`](crate::DomainAttributes::local_keys).
#[derive(Clone, Copy, Debug)]
pub struct Segments<'a> {
    ranges: &'a [IoVec],
    keys: &'a [LocalKey],
}

impl<'a> Segments<'a> {
    /// Each range lies in the region whose key has the same index.
    #[inline]
    pub fn registered(ranges: &'a [IoVec], keys: &'a [LocalKey]) -> Self {
        Self { ranges, keys }
    }

    /// The keys. A transport that needs them refuses too few with `InvalidParam`.
    #[inline]
    pub fn keys(&self) -> &'a [LocalKey] {
        self.keys
    }
}

impl Deref for Segments<'_> {
    type Target = [IoVec];

    #[inline]
    fn deref(&self) -> &[IoVec] {
        self.ranges
    }
}

impl<'a, T: AsRef<[IoVec]> + ?Sized> From<&'a T> for Segments<'a> {
    #[inline]
    fn from(ranges: &'a T) -> Self {
        Self { ranges: ranges.as_ref(), keys: &[] }
    }
}
