//! Put, get and atomics in software: the requests that we wait on, and serving the peer's.
//!
//! The wire carries a region's secret and an offset, never an address. The target looks the
//! secret up and checks rights and bounds itself.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;

use ucs::codec::Field;

use super::Segments;
use super::buffer::BufferPool;
use super::outbound::Outbound;
use super::wire::{AtomicBody, Fault, GetBody, Kind, MAX_GET, Place};
use crate::memory::{Window, WindowTable};
use crate::{Access, Ticket};

/// The most unanswered requests on a connection, and the most bytes that they ask for.
const MAX_REQUESTS: usize = 256;
const MAX_REQUESTED_BYTES: usize = 1 << 20;
/// A target with more than this waiting to be written has a peer that ignores those limits.
const MAX_BACKLOG: usize = 2 * MAX_REQUESTED_BYTES;

/// What to do with a reply.
pub(super) enum Delivery {
    /// Hand it to the user in an event.
    Event,
    /// Copy it to the user's memory. A flush has none.
    Into(Segments),
}

struct Request {
    ticket: Ticket,
    len: usize,
    delivery: Delivery,
}

/// Our unanswered requests, oldest first.
#[derive(Default)]
pub(super) struct Requests {
    waiting: VecDeque<Request>,
    bytes: usize,
}

impl Requests {
    pub(super) fn has_room(&self) -> bool {
        self.waiting.len() < MAX_REQUESTS && self.bytes + MAX_GET <= MAX_REQUESTED_BYTES
    }

    /// # Safety
    /// The memory in `delivery` stays writable until the request is answered or dropped.
    pub(super) unsafe fn push(&mut self, ticket: Ticket, len: usize, delivery: Delivery) {
        self.bytes += len;
        self.waiting.push_back(Request { ticket, len, delivery });
    }

    /// No operation from this ticket on is complete.
    #[inline]
    pub(super) fn oldest(&self) -> Option<Ticket> {
        self.waiting.front().map(|request| request.ticket)
    }

    /// Takes the reply to the oldest request, which can only have been among the `written`.
    /// Returns its ticket if the user is to be handed the reply.
    pub(super) fn answer(
        &mut self,
        reply: &[u8],
        written: Ticket,
    ) -> Result<Option<Ticket>, Fault> {
        let expected = |request: &Request| request.len == reply.len() && request.ticket <= written;
        if !self.waiting.front().is_some_and(expected) {
            return Err(Fault::Unasked);
        }
        let request = self.waiting.pop_front().ok_or(Fault::Unasked)?;
        self.bytes -= request.len;
        match request.delivery {
            Delivery::Event => Ok(Some(request.ticket)),
            Delivery::Into(destination) => {
                // SAFETY: promised to `push`.
                unsafe { super::scatter(reply, &destination) };
                Ok(None)
            }
        }
    }
}

/// Applies peers' requests to the domain's regions.
pub(super) struct Responder {
    table: Arc<WindowTable>,
    /// Spares a run of requests the table's lock.
    last: Option<Arc<Window>>,
}

impl Responder {
    pub(super) fn new(table: Arc<WindowTable>) -> Self {
        Self { table, last: None }
    }

    fn find(&mut self, place: Place) -> Result<&Window, Fault> {
        if self.last.as_ref().is_none_or(|window| window.extent.secret != place.secret) {
            self.last = self.table.find(place.secret);
        }
        self.last.as_deref().ok_or(Fault::BadKey)
    }

    /// Carries out a request, and queues its reply if it has one.
    pub(super) fn serve(
        &mut self,
        kind: Kind,
        mut body: &[u8],
        out: &mut Outbound,
        pool: &mut BufferPool,
    ) -> Result<(), Fault> {
        if out.copied_len() > MAX_BACKLOG {
            return Err(Fault::TooManyRequests);
        }
        let reply = (Kind::Reply, 0);
        match kind {
            Kind::Put => {
                let place = Place::take(&mut body).ok_or(Fault::Malformed)?;
                self.find(place)?.with(Access::WRITE, |span| span.write(place.offset, body))?;
            }
            Kind::Get => {
                let get = GetBody::from_exact(body).filter(|get| get.len as usize <= MAX_GET);
                let GetBody { place, len } = get.ok_or(Fault::Malformed)?;
                self.find(place)?.with(Access::READ, |span| {
                    span.check(place.offset, len as usize)?;
                    let mut read = Ok(());
                    out.push_frame(reply, len as usize, pool, |data| {
                        read = span.read(place.offset, data);
                        data.len()
                    });
                    read
                })?;
            }
            Kind::Atomic => {
                let request = AtomicBody::from_exact(body).ok_or(Fault::Malformed)?;
                let (atomic, place) = (request.atomic().ok_or(Fault::Malformed)?, request.place);
                let previous = self
                    .find(place)?
                    .with(Access::ATOMIC, |span| span.apply(place.offset, atomic))?;
                if request.fetch != 0 {
                    out.push_frame(reply, u64::SIZE, pool, |mut data| {
                        previous.put(&mut data);
                        u64::SIZE
                    });
                }
            }
            Kind::Flush if body.is_empty() => out.push_frame(reply, 0, pool, |_| 0),
            _ => return Err(Fault::Malformed),
        }
        Ok(())
    }
}
