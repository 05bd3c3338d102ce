//! Handles that spare the shortest messages every lookup, for a user that counts instructions.
#![allow(unsafe_code, missing_debug_implementations)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use ucs::slab::Key;
use ucs::sys::ChildHook;

use super::channel::Channel;
use super::prefetch::NextLine;
use super::ring::{Offered, PLAIN_BYTES, Pen, Plain};
use super::segment::MappedRing;
use crate::Endpoint;

/// Sends short messages on one endpoint without its interface.
pub struct Outbox {
    pen: Arc<Pen>,
    ring: MappedRing,
    next_line: NextLine,
    _fork_hook: ChildHook,
}

/// What became of a message for an [`Outbox`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is sent.
    Yes,
    /// It is sent once [`Interface::announce`](crate::Interface::announce) has been called.
    Unannounced,
    /// It has to go through the interface.
    No,
}

impl Outbox {
    /// The longest payload.
    pub const MAX_PAYLOAD: usize = PLAIN_BYTES;

    pub(super) fn new(channel: &Channel, next_line: &NextLine) -> Self {
        let pen = channel.tx.pen().clone();
        Self {
            pen: pen.clone(),
            ring: channel.tx.memory().clone(),
            next_line: next_line.clone(),
            _fork_hook: ChildHook::new(move || pen.lift()),
        }
    }

    /// Like [`Interface::am_short`](crate::Interface::am_short), and in order with it.
    ///
    /// # Safety
    /// Nothing else uses the interface, or another outbox of it, meanwhile.
    #[inline(always)]
    pub unsafe fn post(&mut self, id: u8, header: u64, payload: &[u8]) -> Posted {
        // SAFETY: the ring is the pen's, and the caller vouches for the rest.
        let written = unsafe { self.pen.write(&mut self.ring, (id, header), payload) };
        let Some(next_line) = written else { return Posted::No };
        self.next_line.note_send(next_line);
        if self.ring.is_polled() { Posted::Yes } else { Posted::Unannounced }
    }
}

/// The messages that wait on one endpoint, to be read in place.
#[repr(C)]
pub struct Inlet<'a> {
    /// A reference would have to stay valid for the whole of a call that took this by value, and
    /// such a call may end with a callback that closes the channel.
    channel: NonNull<Channel>,
    key: Key,
    borrow: PhantomData<&'a mut Channel>,
}

impl<'a> Inlet<'a> {
    #[inline(always)]
    pub(super) fn new(channel: &'a mut Channel, key: Key) -> Self {
        Self { channel: channel.into(), key, borrow: PhantomData }
    }

    #[inline(always)]
    fn channel(&mut self) -> &mut Channel {
        // SAFETY: it is borrowed for as long as this lives.
        unsafe { self.channel.as_mut() }
    }

    /// The same inlet, for a shorter time.
    #[inline(always)]
    pub fn reborrow(&mut self) -> Inlet<'_> {
        Inlet { ..*self }
    }

    /// Whose they are.
    #[inline(always)]
    pub fn endpoint(&self) -> Endpoint {
        Endpoint(self.key)
    }

    /// The id of the next, if there is one.
    #[inline(always)]
    pub fn next_id(&mut self) -> u8 {
        self.channel().rx.next_id()
    }

    /// Offers `take` up to `most` messages with this `id` that an [`Outbox`] could have sent, until
    /// it returns false. Returns how many it took.
    #[inline(always)]
    pub fn offer_short(
        &mut self,
        id: u8,
        most: usize,
        take: impl FnMut(Plain<'_>) -> bool,
    ) -> usize {
        self.channel().rx.offer_plain(id, most, take)
    }

    /// Likewise for one, which is taken unless `take` returns `None`.
    #[inline(always)]
    pub fn take_short<T>(
        &mut self,
        id: u8,
        take: impl FnOnce(Plain<'_>) -> Option<T>,
    ) -> Option<T> {
        self.channel().rx.take_plain(id, take)
    }

    /// Offers `take` the next message, and says whether it took one. If not, the interface may
    /// have to be polled.
    #[inline(always)]
    pub fn offer(&mut self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        let Offered::Taken { publish } = self.channel().rx.offer(take) else { return false };
        if publish {
            self.channel().publish();
        }
        true
    }
}

/// What a look at an interface has found.
pub enum Sighting<'a> {
    /// A round would do nothing.
    Nothing,
    /// Messages. Whatever else there is has not been looked for.
    Messages(Inlet<'a>),
    /// Nothing, but it has a use for [spare time](crate::Interface::use_spare_time).
    Leisure,
    /// Only a round can tell.
    Unknown,
}
