//! The contract between [`Interface`] and a transport.
#![allow(unsafe_code, unused_variables)]

use std::os::fd::BorrowedFd;
use std::time::Instant;

use ucs::{Result, Status};

#[cfg(doc)]
use super::Interface;
use super::{Atomic, Endpoint, Event, Route, Started};
use crate::{IoVec, RemoteKey, Segments};

/// What a transport implements. Each method is specified by the [`Interface`] method of the same
/// name, and those of operations that the transport lacks can be left out.
///
/// [`Interface`] has already checked sizes against the capabilities, and remote ranges against
/// the key, from whose start each `offset` counts.
///
/// # Safety
/// Safe code frees and reads buffers on the transport's word. An operation that is reported
/// complete or landed has written all the bytes it was to write. After that, after
/// [`Event::Closed`] or [`close`](Self::close) of its endpoint, and after the transport is
/// dropped, its buffers are not touched. A one-sided transport whose scope is not the network
/// completes each put, get and atomic before it returns.
pub unsafe trait Transport: Send {
    /// See [`Interface::address`].
    fn address(&self) -> Vec<u8>;

    /// See [`Interface::reach`].
    fn reach(&self, address: &[u8]) -> Result<Route>;

    /// See [`Interface::connect`].
    fn connect(&mut self, address: &[u8]) -> Result<Endpoint>;

    /// See [`Interface::close`].
    fn close(&mut self, endpoint: Endpoint);

    /// See [`Interface::check`].
    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status>;

    /// `pack` is called at most once, and only if the message is then accepted. It may panic.
    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// See [`Interface::am_zcopy`].
    ///
    /// # Safety
    /// As there.
    unsafe fn am_zcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: Segments<'_>,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// See [`Interface::land`].
    ///
    /// # Safety
    /// As there.
    unsafe fn land(&mut self, destination: &[IoVec]) -> Result<(), Status> {
        Err(Status::NoMessage)
    }

    /// See [`Interface::put`].
    fn put(
        &mut self,
        endpoint: Endpoint,
        data: &[u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// See [`Interface::put_zcopy`].
    ///
    /// # Safety
    /// As there.
    unsafe fn put_zcopy(
        &mut self,
        endpoint: Endpoint,
        source: Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// See [`Interface::get`].
    fn get(
        &mut self,
        endpoint: Endpoint,
        data: &mut [u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// See [`Interface::get_zcopy`].
    ///
    /// # Safety
    /// As there.
    unsafe fn get_zcopy(
        &mut self,
        endpoint: Endpoint,
        destination: Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// [`Interface::atomic_fetch`] if `previous` is given, else [`Interface::atomic_post`].
    fn atomic(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        offset: u64,
        previous: Option<&mut u64>,
    ) -> Result<Started, Status> {
        Err(Status::Unsupported)
    }

    /// The default suits a transport whose operations all complete at once.
    fn flush(&mut self, endpoint: Endpoint) -> Result<Started, Status> {
        self.fence(endpoint).map(|()| Started::Done)
    }

    /// The default suits a transport whose operations take effect in order, or are made by this
    /// thread's own loads and stores.
    fn fence(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        // Pairs with whatever acquiring load lets the peer see a later operation's effect.
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        self.check(endpoint)
    }

    /// See [`Interface::service`].
    fn service(&mut self, now: Instant) {}

    /// See [`Interface::poll`].
    fn poll(&mut self) -> Option<Event<'_>> {
        None
    }

    /// See [`Interface::arm`].
    fn arm(&mut self) -> Result<(), Status> {
        Ok(())
    }

    /// See [`Interface::event_fd`].
    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// Implements put, get and atomics of a [`Transport`] whose keys are memory of this process,
/// given a method `with_memory(endpoint, key, |span| ..)`.
macro_rules! direct_access {
    () => {
        #[inline]
        fn put(
            &mut self,
            endpoint: Endpoint,
            data: &[u8],
            key: &RemoteKey,
            offset: u64,
        ) -> Result<Started, Status> {
            self.with_memory(endpoint, key, |span| span.write(offset, data))
        }

        unsafe fn put_zcopy(
            &mut self,
            endpoint: Endpoint,
            source: $crate::Segments<'_>,
            key: &RemoteKey,
            offset: u64,
        ) -> Result<Started, Status> {
            // SAFETY: the caller vouches for `source`.
            self.with_memory(endpoint, key, |span| unsafe { span.write_from(offset, &source) })
        }

        #[inline]
        fn get(
            &mut self,
            endpoint: Endpoint,
            data: &mut [u8],
            key: &RemoteKey,
            offset: u64,
        ) -> Result<Started, Status> {
            self.with_memory(endpoint, key, |span| span.read(offset, data))
        }

        unsafe fn get_zcopy(
            &mut self,
            endpoint: Endpoint,
            destination: $crate::Segments<'_>,
            key: &RemoteKey,
            offset: u64,
        ) -> Result<Started, Status> {
            // SAFETY: the caller vouches for `destination`.
            self.with_memory(endpoint, key, |span| unsafe { span.read_into(offset, &destination) })
        }

        #[inline]
        fn atomic(
            &mut self,
            endpoint: Endpoint,
            atomic: Atomic,
            key: &RemoteKey,
            offset: u64,
            previous: Option<&mut u64>,
        ) -> Result<Started, Status> {
            self.with_memory(endpoint, key, |span| {
                *previous.unwrap_or(&mut 0) = span.apply(offset, atomic)?;
                Ok(())
            })
        }
    };
}
pub(crate) use direct_access;
