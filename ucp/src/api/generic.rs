//! Buffers that the user's own code packs and unpacks.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use ucs::{Result, Status};

use super::buffer::sealed::{Sink, Source};
use super::{RecvBuffer, SendBuffer};
use crate::data::{self, Datatype, GenericOps};

/// Data that can write itself out as bytes, a part at a time.
///
/// It is called in the middle of the worker's own work, so it must not use the worker or its
/// handles. If it does, or panics, its request fails.
pub trait Pack: 'static {
    /// How many bytes there are.
    fn packed_len(&self) -> usize;

    /// Writes bytes from `offset` on to the start of `out`, and returns how many. It may stop short
    /// to keep an element whole, and may be asked for the same bytes again.
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize>;
}

/// Data that can fill itself from bytes, a part at a time and in order. It is called as [`Pack`] is.
pub trait Unpack: 'static {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;

    /// Takes the bytes at `offset`. They end wherever the sender's part did.
    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
}

/// Makes a [`Pack`] a buffer to send from, and an [`Unpack`] one to receive into. The other side's
/// may be of any kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generic<T>(pub T);

/// # Safety
/// The state of `generic` is a `T` that nothing else is using.
unsafe fn call<T, R>(
    generic: data::Generic,
    call: impl FnOnce(&mut T) -> Result<R>,
) -> Result<R, Status> {
    // SAFETY: the caller vouches for it.
    let value = unsafe { &mut *generic.state().cast::<T>() };
    let result = catch_unwind(AssertUnwindSafe(|| call(value).map_err(|error| error.status())));
    // Dropping what it panicked with could panic again.
    match result.map_err(std::mem::forget).unwrap_or(Err(Status::Io)) {
        // These would say something else of the request, or of the transport.
        Err(Status::Truncated | Status::Canceled | Status::NoResource | Status::NotConnected) => {
            Err(Status::Io)
        }
        result => result,
    }
}

const NO_OPS: GenericOps = GenericOps {
    pack: |_, _, _| Err(Status::Unsupported),
    unpack: |_, _, _| Err(Status::Unsupported),
    finish: |_| (),
};

impl<T> Generic<T> {
    /// # Safety
    /// `ops` take their state for a `T`, and `self` is left alone while the result is in use.
    unsafe fn describe(&mut self, ops: &'static GenericOps, len: usize) -> Datatype {
        let state = (&raw mut self.0).cast();
        // SAFETY: the caller vouches for the state, and the table is static.
        Datatype::generic(unsafe { data::Generic::new(NonNull::from(ops), state) }, len)
    }
}

impl<T: Pack> SendBuffer for Generic<T> {}

impl<T: Pack> Source for Generic<T> {
    fn contiguous(&self) -> Option<&[u8]> {
        None
    }

    unsafe fn source(&mut self) -> Datatype {
        unsafe fn pack<T: Pack>(
            generic: data::Generic,
            offset: usize,
            out: &mut [u8],
        ) -> Result<usize, Status> {
            // SAFETY: it is only in the table of a `Generic<T>`.
            unsafe { call(generic, |value: &mut T| value.pack(offset, out)) }
        }
        let len = self.0.packed_len();
        // SAFETY: the caller makes the same promise.
        unsafe { self.describe(const { &GenericOps { pack: pack::<T>, ..NO_OPS } }, len) }
    }
}

impl<T: Unpack> RecvBuffer for Generic<T> {}

impl<T: Unpack> Sink for Generic<T> {
    unsafe fn sink(&mut self) -> Datatype {
        unsafe fn unpack<T: Unpack>(
            generic: data::Generic,
            offset: usize,
            bytes: &[u8],
        ) -> Result<(), Status> {
            // SAFETY: it is only in the table of a `Generic<T>`.
            unsafe { call(generic, |value: &mut T| value.unpack(offset, bytes)) }
        }
        let len = self.0.capacity();
        // SAFETY: the caller makes the same promise.
        unsafe { self.describe(const { &GenericOps { unpack: unpack::<T>, ..NO_OPS } }, len) }
    }
}
