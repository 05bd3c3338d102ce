//! What can be sent from and received into.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;

use uct::IoVec;

use crate::data::{Datatype, Staged};
use crate::{MappedRange, Memory};

/// Bytes that a send can own: anything that is `AsRef<[u8]>`, an [`Iov`] of such, a
/// [`MappedRange`], or a [`Generic`](crate::Generic).
///
/// To send the same bytes several times at once, use a shared type such as `Arc<[u8]>` or
/// `bytes::Bytes`. The trait is sealed: a type of your own needs only `AsRef<[u8]>`.
pub trait SendBuffer: sealed::Source + 'static {}

/// Room that a receive can own.
///
/// A `Vec<u8>`, or with the feature `bytes` a `BytesMut`, takes a message of up to its *capacity*,
/// and on success has that message's length. The others keep their length, and have the message at
/// their start.
///
/// The trait is sealed: wrap a type of your own in a [`Slice`] or a [`Generic`](crate::Generic).
/// Shared bytes are no room:
///
/// ```compile_fail,E0277
/// fn receive(worker: &ucp::Worker, shared: std::sync::Arc<[u8]>) {
///     worker.tag_recv(1, u64::MAX, shared).wait();
/// }
/// ```
pub trait RecvBuffer: sealed::Sink + 'static {}

pub(super) mod sealed {
    #![allow(unreachable_pub)]
    use super::{Datatype, MappedRange};

    pub trait Source {
        fn contiguous(&self) -> Option<&[u8]>;

        /// # Safety
        /// `self` is not moved, used or dropped while the result is in use.
        unsafe fn source(&mut self) -> Datatype;

        #[inline(always)]
        fn mapped(&self) -> Option<&MappedRange> {
            None
        }
    }

    pub trait Sink {
        /// # Safety
        /// As for [`Source::source`].
        unsafe fn sink(&mut self) -> Datatype;

        #[inline(always)]
        fn mapped(&self) -> Option<&MappedRange> {
            None
        }

        /// # Safety
        /// The first `len` bytes of the last [`sink`](Self::sink) have been written.
        #[inline]
        unsafe fn filled(&mut self, len: usize) {
            let _ = len;
        }
    }
}

impl<T: AsRef<[u8]> + 'static> SendBuffer for T {}

impl<T: AsRef<[u8]>> sealed::Source for T {
    #[inline(always)]
    fn contiguous(&self) -> Option<&[u8]> {
        Some(self.as_ref())
    }

    #[inline(always)]
    unsafe fn source(&mut self) -> Datatype {
        // SAFETY: the caller in effect keeps the borrow that gave us the slice.
        unsafe { Datatype::contiguous((*self).as_ref().into()) }
    }
}

impl RecvBuffer for Vec<u8> {}

impl sealed::Sink for Vec<u8> {
    #[inline(always)]
    unsafe fn sink(&mut self) -> Datatype {
        // SAFETY: the caller leaves the vector, and so its allocation, alone.
        unsafe { Datatype::contiguous(IoVec { base: self.as_mut_ptr(), len: self.capacity() }) }
    }

    #[inline(always)]
    unsafe fn filled(&mut self, len: usize) {
        // SAFETY: the caller says that they are written, and so within the capacity.
        unsafe { self.set_len(len) };
    }
}

#[cfg(feature = "bytes")]
impl RecvBuffer for bytes::BytesMut {}

#[cfg(feature = "bytes")]
impl sealed::Sink for bytes::BytesMut {
    #[inline]
    unsafe fn sink(&mut self) -> Datatype {
        // Only its spare capacity gives a pointer to all its room, so it is emptied for a moment.
        let len = self.len();
        self.clear();
        let room = self.spare_capacity_mut();
        let memory = IoVec { base: room.as_mut_ptr().cast(), len: room.len() };
        // SAFETY: it had those bytes, and the caller leaves it, and so its room, alone.
        unsafe {
            self.set_len(len);
            Datatype::contiguous(memory)
        }
    }

    #[inline]
    unsafe fn filled(&mut self, len: usize) {
        // SAFETY: the caller says that they are written, and so within the capacity.
        unsafe { self.set_len(len) };
    }
}

macro_rules! fixed_sinks {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> RecvBuffer for $type {}

        impl<$($generics)*> sealed::Sink for $type {
            #[inline(always)]
            unsafe fn sink(&mut self) -> Datatype {
                // SAFETY: the caller in effect keeps the borrow that gave us the slice.
                unsafe { Datatype::contiguous(AsMut::<[u8]>::as_mut(self).into()) }
            }
        }
    )*};
}

fixed_sinks! {
    [] Box<[u8]>;
    [] &'static mut [u8];
    [] Memory;
    [const N: usize] [u8; N];
    [T: AsMut<[u8]> + 'static] Slice<T>;
}

impl MappedRange {
    fn describe(&self) -> Datatype {
        if self.mapped.imported {
            return Datatype::imported(self.memory);
        }
        // SAFETY: the request holds the mapping, which gives out no reference.
        unsafe {
            match &self.mapped.device {
                Some(device) => {
                    Datatype::staged(Staged::new(device.clone(), self.memory), self.memory.len)
                }
                None => Datatype::shared(self.memory),
            }
        }
    }
}

impl SendBuffer for MappedRange {}

impl sealed::Source for MappedRange {
    fn contiguous(&self) -> Option<&[u8]> {
        None
    }

    unsafe fn source(&mut self) -> Datatype {
        self.describe()
    }

    fn mapped(&self) -> Option<&MappedRange> {
        Some(self)
    }
}

/// A range of a read-only mapping has no room.
impl RecvBuffer for MappedRange {}

impl sealed::Sink for MappedRange {
    unsafe fn sink(&mut self) -> Datatype {
        if self.mapped.writable { self.describe() } else { Datatype::EMPTY }
    }

    fn mapped(&self) -> Option<&MappedRange> {
        Some(self)
    }
}

/// A range of another buffer's bytes. It also lets any `AsMut<[u8]>` type be received into.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice<T> {
    owner: T,
    range: Range<usize>,
}

impl<T: AsRef<[u8]>> Slice<T> {
    /// The bytes of `owner` in `range`. Gives `owner` back if it does not have them.
    pub fn new(owner: T, range: Range<usize>) -> Result<Self, T> {
        if owner.as_ref().get(range.clone()).is_some() {
            Ok(Self { owner, range })
        } else {
            Err(owner)
        }
    }
}

impl<T> Slice<T> {
    /// The whole buffer.
    pub fn into_inner(self) -> T {
        self.owner
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Slice<T> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.owner.as_ref()[self.range.clone()]
    }
}

impl<T: AsMut<[u8]>> AsMut<[u8]> for Slice<T> {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.owner.as_mut()[self.range.clone()]
    }
}

/// Several buffers that make up one message, in order. The other side's may be laid out in any
/// way. A receive fills each part to its present length.
#[derive(Clone)]
pub struct Iov<T> {
    parts: Vec<T>,
    /// Where the parts' bytes are. Kept, so that reusing an `Iov` allocates nothing.
    list: Vec<IoVec>,
}

impl<T> Iov<T> {
    /// A message of these parts.
    pub fn new(parts: Vec<T>) -> Self {
        Self { list: Vec::with_capacity(parts.len()), parts }
    }

    /// The parts.
    pub fn parts(&self) -> &[T] {
        &self.parts
    }

    /// The parts, to change.
    pub fn parts_mut(&mut self) -> &mut [T] {
        &mut self.parts
    }

    /// Gives the parts back.
    pub fn into_parts(self) -> Vec<T> {
        self.parts
    }

    /// # Safety
    /// As for [`sealed::Source::source`], and `locate` borrows the part as its use requires.
    unsafe fn describe(&mut self, locate: impl FnMut(&mut T) -> IoVec) -> Datatype {
        self.list.clear();
        self.list.extend(self.parts.iter_mut().map(locate));
        // SAFETY: the caller in effect keeps the borrows of the parts and of the list.
        unsafe { Datatype::scattered(&self.list) }
    }
}

impl<T> From<Vec<T>> for Iov<T> {
    fn from(parts: Vec<T>) -> Self {
        Self::new(parts)
    }
}

impl<T> FromIterator<T> for Iov<T> {
    fn from_iter<I: IntoIterator<Item = T>>(parts: I) -> Self {
        Self::new(parts.into_iter().collect())
    }
}

impl<T: fmt::Debug> fmt::Debug for Iov<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Iov").field(&self.parts).finish()
    }
}

impl<T: AsRef<[u8]> + 'static> SendBuffer for Iov<T> {}

impl<T: AsRef<[u8]>> sealed::Source for Iov<T> {
    fn contiguous(&self) -> Option<&[u8]> {
        None
    }

    unsafe fn source(&mut self) -> Datatype {
        // SAFETY: the caller makes the same promise.
        unsafe { self.describe(|part| (*part).as_ref().into()) }
    }
}

impl<T: AsMut<[u8]> + 'static> RecvBuffer for Iov<T> {}

impl<T: AsMut<[u8]>> sealed::Sink for Iov<T> {
    unsafe fn sink(&mut self) -> Datatype {
        // SAFETY: the caller makes the same promise.
        unsafe { self.describe(|part| part.as_mut().into()) }
    }
}
