//! Operations that the target's worker carries out, after checking key, bounds and rights.
//!
//! A refusal harms nothing but the operation: a get or a fetching atomic is told at once, and a
//! put or any other atomic fails the next flush.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::slab::Key;
use ucs::{Error, Status, error};
use uct::Access;

use super::store_previous;
use crate::data::{Datatype, Segments, Staged};
use crate::engine::{Engine, Landing, Line, Operation, Rma, Sent, Sequel, State, Step, Violation};
use crate::memory::Window;
use crate::wire::{Amo, Fetched, Frame, Get, Put};

/// The most gets, fetching atomics and flushes that a link has unanswered.
pub(crate) const MAX_QUERIES: usize = 1024;

/// Why a target has refused an operation.
#[cold]
pub(crate) fn refusal(status: Status) -> Error {
    match status {
        Status::InvalidAddress => {
            error!(
                InvalidAddress,
                "the peer has no mapping with that key, or the word is misaligned"
            )
        }
        Status::Rejected => {
            error!(Rejected, "the peer's mapping does not give the right to do that")
        }
        Status::OutOfRange => error!(OutOfRange, "the range is not within the peer's mapping"),
        status => Error::from(status).context("the peer refused an operation on its memory"),
    }
}

impl Engine {
    pub(crate) fn send_software(
        &mut self,
        link: Key,
        rma: Rma,
        request: &mut Operation,
    ) -> Result<Sent, Status> {
        let mut outlet = self.outlet(link);
        let key =
            request.hold().key.as_ref().expect("an operation on a peer's memory holds its key");
        let ((low, high), address, len) = (key.window, request.remote, request.len as u64);
        let (frame, step) = match rma {
            Rma::Put => {
                let header = Put { low, high, address, len, offset: request.offset as u64 };
                return outlet.send_part(header, request, request.len);
            }
            Rma::Atomic(atomic) if len == 0 => {
                return outlet
                    .conclude(Frame::Amo(Amo::new((low, high), address, atomic, 0)), request);
            }
            _ if outlet.link.order.asked >= MAX_QUERIES => return Ok(Sent::Stalled),
            Rma::Atomic(atomic) => {
                (Frame::Amo(Amo::new((low, high), address, atomic, outlet.name)), Step::AwaitValue)
            }
            Rma::Get => {
                let get = Get { low, high, address, len, receiver: outlet.name };
                (Frame::Get(get), Step::AwaitData { may_stripe: false })
            }
        };
        // It is copied, and the answer is what the request waits for.
        let _ = outlet.send_frame(frame)?;
        request.step = step;
        Ok(Sent::Query)
    }
}

/// Writes a part of a put to device memory. The parts of one put come in order, and share `staged`,
/// so that each overlaps with the copy of those before it.
fn stage_put(
    window: &Window,
    staged: &mut Option<Arc<Staged>>,
    put: Put,
    bytes: &[u8],
) -> Result<(), Status> {
    if put.offset == 0 {
        *staged = None;
        *staged = Some(window.stage(Access::WRITE, put.address, put.len)?);
    }
    // Without one, the first part has been refused, and that fault stands.
    staged.as_ref().ok_or(Status::InvalidAddress)?.write(put.offset as usize, bytes)?;
    let whole = staged.take_if(|_| put.offset.saturating_add(bytes.len() as u64) >= put.len);
    whole.map_or(Ok(()), |staged| staged.finish()).map_err(|cause| cause.status())
}

impl State {
    fn note_fault(&mut self, link: Key, result: Result<(), Status>) -> Result<(), Violation> {
        if let Err(status) = result {
            self.link(link)?.order.peers_fault.get_or_insert(status);
        }
        Ok(())
    }

    fn refuse(&mut self, link: Key, name: u64, status: Status) {
        let refusal = self.work.spawn_note(Step::Refuse(status), name, Sequel::Served(link));
        self.queue(link, Line::Streams, refusal);
    }

    /// Each part is checked as the whole, so that no part of a put that is too long lands.
    pub(crate) fn on_put(&mut self, link: Key, put: Put, bytes: &[u8]) -> Result<(), Violation> {
        let window = self.lookup.window(self.context.registry(), (put.low, put.high));
        let written = window.and_then(|window| {
            if window.is_on_device()
                && let Some(link) = self.links.get_mut(link)
            {
                return stage_put(window, &mut link.order.staged_put, put, bytes);
            }
            window.with(Access::WRITE, put.address, put.len, |span| span.write(put.offset, bytes))
        });
        self.note_fault(link, written)
    }

    /// Offers `place` the destination of a put, if its pages can outlive their mapping.
    pub(crate) fn land_put(
        &mut self,
        put: Put,
        len: usize,
        place: impl FnOnce(Segments) -> bool,
    ) -> Option<Landing> {
        let window = self.lookup.window(self.context.registry(), (put.low, put.high)).ok()?;
        let (mut room, pages) = window.lend(Access::WRITE, put.address, put.len).ok()??;
        room.split_to(put.offset as usize);
        place([room.split_to(len)].into_iter().collect()).then_some(Landing::Put { _pages: pages })
    }

    pub(crate) fn on_get(&mut self, link: Key, get: Get) -> Result<(), Violation> {
        self.owe_answer(link)?;
        let window = self.lookup.window(self.context.registry(), (get.low, get.high));
        let lent = window
            .and_then(|window| Ok((window, window.lend(Access::READ, get.address, get.len)?)));
        let (len, sequel) = (get.len as usize, Sequel::Served(link));
        let mut answer = match lent {
            Err(status) => {
                self.refuse(link, get.receiver, status);
                return Ok(());
            }
            Ok((_, Some((memory, pages)))) => {
                // SAFETY: the answer holds the pages, to which there is no reference.
                let mut answer = self.work.spawn(
                    Step::Stream { len },
                    unsafe { Datatype::shared(memory) },
                    sequel,
                );
                answer.hold().pages = Some(pages);
                answer
            }
            Ok((window, None)) if window.is_on_device() => {
                match window.stage(Access::READ, get.address, get.len) {
                    Ok(staged) => {
                        self.work.spawn(Step::Stream { len }, Datatype::staged(staged, len), sequel)
                    }
                    Err(status) => self.work.spawn_note(Step::Refuse(status), get.receiver, sequel),
                }
            }
            Ok((window, None)) => {
                // SAFETY: the answer holds the window.
                let data = unsafe { Datatype::window(window, get.address, len) };
                let mut answer = self.work.spawn(Step::Stream { len }, data, sequel);
                answer.hold().window = Some(window.clone());
                answer
            }
        };
        answer.remote = get.receiver;
        self.queue(link, Line::Streams, answer);
        Ok(())
    }

    pub(crate) fn on_amo(&mut self, link: Key, amo: Amo) -> Result<(), Violation> {
        let atomic = amo.atomic().ok_or(Violation("names no atomic operation"))?;
        let window = self.lookup.window(self.context.registry(), (amo.low, amo.high));
        let previous = window.and_then(|window| window.apply(amo.address, atomic));
        if amo.receiver == 0 {
            return self.note_fault(link, previous.map(drop));
        }
        self.owe_answer(link)?;
        match previous {
            Ok(value) => self.say(link, Frame::Fetched(Fetched { receiver: amo.receiver, value })),
            Err(status) => self.refuse(link, amo.receiver, status),
        }
        Ok(())
    }

    pub(crate) fn on_fetched(
        &mut self,
        link: Key,
        Fetched { receiver, value }: Fetched,
    ) -> Result<(), Violation> {
        let (name, waiting) = self.named(link, receiver)?;
        if !matches!(waiting.request.step, Step::AwaitValue) {
            return Err(Violation("carries a value that was not asked for"));
        }
        store_previous(&mut waiting.request, value);
        self.finish_waiting(name);
        Ok(())
    }
}
