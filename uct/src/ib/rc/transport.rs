//! The operations, each as one work request.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use rdma_core_sys::ibv_sge;
use ucs::{Result, Status};

use super::Rc;
use super::connection::Fetch;
use super::queues::{MAX_RANGES, Queues, Verb};
use super::send::Poster;
use super::wire::{ADDRESS, Address};
use crate::ib::key::IbKey;
use crate::{
    Atomic, Endpoint, Event, RemoteKey, Route, Segments, Started, Ticket, Transport, Width,
};

/// The ranges of a zero-copy request. An adapter would take an empty one for 2 GiB.
struct Ranges {
    all: [ibv_sge; MAX_RANGES],
    end: usize,
}

impl Ranges {
    /// The first place is left for a header.
    #[inline]
    fn of(segments: Segments<'_>) -> Result<Self, Status> {
        let mut ranges = Self { all: Default::default(), end: 1 };
        for (index, segment) in segments.iter().enumerate().filter(|(_, segment)| segment.len > 0) {
            let lkey = segments.keys().get(index).ok_or(Status::InvalidParam)?.0;
            let addr = segment.base.expose_provenance() as u64;
            ranges.all[ranges.end] = ibv_sge { addr, length: segment.len as u32, lkey };
            ranges.end += 1;
        }
        Ok(ranges)
    }

    #[inline]
    fn payload(&self) -> &[ibv_sge] {
        &self.all[1..self.end]
    }
}

impl<Q: Queues> Poster<'_, Q> {
    /// A put's request. Under relaxed ordering a write can overtake another on its way to the
    /// peer's memory, so those that follow a fence take the strict key until the others have landed.
    #[inline]
    fn write(&mut self, key: IbKey, address: u64) -> Verb {
        let connection = &mut *self.connection;
        connection.strict = connection.strict && connection.has_unlanded_puts();
        connection.unflushed = Some(key.flush_rkey);
        let (key, address) =
            if connection.strict { key.strict(address) } else { (key.rkey, address) };
        Verb::Write { key, address }
    }
}

// SAFETY: a ticket completes with its work request, and a connection's queue pair is destroyed
// before `Closed`, and by `close` unless none of its requests uses the caller's memory.
unsafe impl<Q: Queues> Transport for Rc<Q> {
    fn address(&self) -> Vec<u8> {
        ADDRESS.pack(&self.wireup.address)
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        self.wireup.port.reach(&ADDRESS.unpack::<Address>(address)?.port)
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        self.request(ADDRESS.unpack(address)?).map(Endpoint)
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.close_connection(endpoint.0);
    }

    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        // A read that was under way can outlast a close that lingers, but not outrun its notice.
        self.read_datagrams();
        self.connections.get(endpoint.0).ok_or(Status::NotConnected)?.check()
    }

    #[inline]
    fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: &mut dyn FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        let (mut poster, buffer) = self.admit(endpoint.0, true)?;
        // SAFETY: the buffer is lent to this operation alone.
        let len = pack(unsafe { buffer.bytes(len) }).min(len);
        let verb = poster.message(id);
        poster.post_buffer(verb, buffer, len, None).map(|()| poster.promise())
    }

    unsafe fn am_zcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: Segments<'_>,
    ) -> Result<Started, Status> {
        let mut ranges = Ranges::of(payload)?;
        let (mut poster, buffer) = self.admit(endpoint.0, true)?;
        // SAFETY: the buffer is lent to this operation alone.
        unsafe { buffer.bytes(header.len()) }.copy_from_slice(header);
        ranges.all[0] = buffer.range(header.len());
        let (verb, first) = (poster.message(id), usize::from(header.is_empty()));
        // SAFETY: the buffer is held, and the caller vouches for the payload.
        unsafe { poster.post(verb, &ranges.all[first..ranges.end], false, true) }?;
        poster.hold(None);
        Ok(poster.borrow())
    }

    #[inline]
    fn put(
        &mut self,
        endpoint: Endpoint,
        data: &[u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let (names, address) = (IbKey::of(key)?, key.start().wrapping_add(offset));
        let (mut poster, buffer) = self.admit(endpoint.0, false)?;
        let verb = poster.write(names, address);
        if !data.is_empty() && poster.fits_inline(data.len()) {
            let addr = data.as_ptr().expose_provenance() as u64;
            let range = ibv_sge { addr, length: data.len() as u32, lkey: 0 };
            // SAFETY: inline bytes are copied before the call returns.
            unsafe { poster.post(verb, &[range], true, false) }?;
        } else {
            // SAFETY: the buffer is lent to this operation alone.
            unsafe { buffer.bytes(data.len()) }.copy_from_slice(data);
            poster.post_buffer(verb, buffer, data.len(), None)?;
        }
        Ok(poster.promise())
    }

    unsafe fn put_zcopy(
        &mut self,
        endpoint: Endpoint,
        source: Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let (ranges, names) = (Ranges::of(source)?, IbKey::of(key)?);
        let (mut poster, _) = self.admit(endpoint.0, false)?;
        let verb = poster.write(names, key.start().wrapping_add(offset));
        // SAFETY: the caller vouches for the source.
        unsafe { poster.post(verb, ranges.payload(), false, true) }.map(|()| poster.borrow())
    }

    #[inline]
    fn get(
        &mut self,
        endpoint: Endpoint,
        data: &mut [u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let verb =
            Verb::Read { key: IbKey::of(key)?.rkey, address: key.start().wrapping_add(offset) };
        let (mut poster, buffer) = self.admit(endpoint.0, false)?;
        let result = Some(Fetch::Bytes(data.len() as u32));
        poster.post_buffer(verb, buffer, data.len(), result).map(|()| poster.ticket())
    }

    unsafe fn get_zcopy(
        &mut self,
        endpoint: Endpoint,
        destination: Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let verb =
            Verb::Read { key: IbKey::of(key)?.rkey, address: key.start().wrapping_add(offset) };
        let ranges = Ranges::of(destination)?;
        let (mut poster, _) = self.admit(endpoint.0, false)?;
        // SAFETY: the caller vouches for the destination.
        unsafe { poster.post(verb, ranges.payload(), false, true) }.map(|()| poster.borrow())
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
        let (key, address) = IbKey::of(key)?.strict(key.start().wrapping_add(offset));
        let (verb, len) = (Verb::Atomic { key, address, atomic }, atomic.width as usize);
        let (mut poster, buffer) = self.admit(endpoint.0, false)?;
        if previous.is_some() {
            let result = if atomic.width == Width::U64 { Fetch::Word } else { Fetch::HalfWord };
            return poster.post_buffer(verb, buffer, len, Some(result)).map(|()| poster.ticket());
        }
        let sink = poster.sender.sink.range(len);
        // SAFETY: the sink outlives the pair, and is never read.
        unsafe { poster.post(verb, &[sink], false, false) }.map(|()| poster.promise())
    }

    fn flush(&mut self, endpoint: Endpoint) -> Result<Started, Status> {
        let connection = self.connections.get_mut(endpoint.0).ok_or(Status::NotConnected)?;
        connection.check()?;
        let ledger = &mut connection.ledger;
        if connection.unflushed.is_none() && ledger.signaled == ledger.posted {
            if ledger.awaits(ledger.posted) {
                ledger.ticketed = ledger.posted;
            }
            let is_pending = ledger.delivered < ledger.ticketed;
            return Ok(if is_pending {
                Started::Pending(Ticket(ledger.ticketed))
            } else {
                Started::Done
            });
        }
        let (mut poster, _) = self.admit(endpoint.0, false)?;
        // An adapter acknowledges a write before it is in memory, but answers a read only after.
        if let Some(flush_key) = poster.connection.unflushed.take() {
            let theirs = &poster.connection.theirs;
            let (key, address) =
                flush_key.map_or((theirs.flush_key, theirs.flush_address), |key| (key, 0));
            let sink = poster.sender.sink.range(size_of::<u64>());
            // SAFETY: the sink outlives the pair, and is never read.
            unsafe { poster.post(Verb::Read { key, address }, &[sink], false, true) }?;
            poster.connection.ledger.flushing = poster.connection.ledger.posted;
        } else {
            poster.post_marker()?;
        }
        Ok(poster.ticket())
    }

    #[inline]
    fn fence(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        let connection = self.connections.get_mut(endpoint.0).ok_or(Status::NotConnected)?;
        connection.fenced = connection.ledger.awaits(connection.ledger.reading);
        connection.strict = connection.has_unlanded_puts();
        if connection.fenced {
            connection.ledger.last_short = 0;
        }
        connection.check()
    }

    fn service(&mut self, now: Instant) {
        self.look_around(now, false);
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        self.next_event()
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.prepare_to_sleep()
    }

    fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }
}
