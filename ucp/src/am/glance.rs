//! The short way for short active messages.
//!
//! Such a message is copied to one buffer, shown to its handler within the same progress call, and
//! gone. It needs no arrival, and no place in the budget for unexpected messages unless the handler
//! keeps it. One goes this way only while no notice waits, so all are older than any notice.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use ucs::slab::Key;
use uct::{Inlet, IoVec, Outbox, Plain};

use crate::wire::{AmBrief, AmWord, Header};

pub(crate) const ROOM: usize = 64 << 10;
/// How many there is room for.
pub(crate) const MOST: usize = ROOM / size_of::<Glance>();
/// Longer ones gain little, and would take the room of many.
pub(crate) const MAX_LEN: usize = 1024;
/// What the address of each payload is a multiple of.
pub(crate) const ALIGNMENT: usize = align_of::<Glance>();

/// A message. In the buffer its header and its payload come after it.
#[derive(Clone, Copy)]
pub(crate) struct Glance {
    pub(crate) link: Key,
    pub(crate) pair: u64,
    pub(crate) word: u64,
    /// Where its payload is, which its header precedes.
    start: u32,
    pub(crate) len: u32,
    next: usize,
}

impl Glance {
    #[inline(always)]
    pub(crate) fn len_with_header(&self) -> usize {
        usize::from(AmWord::from_bits(self.word).header_len) + self.len as usize
    }
}

type Bytes = [MaybeUninit<u8>; Copied::MAX_LEN];

/// A message with a copy of its bytes.
pub(crate) struct Copied {
    pub(crate) glance: Glance,
    bytes: Bytes,
}

impl Copied {
    pub(crate) const MAX_LEN: usize = Outbox::MAX_PAYLOAD;

    #[inline(always)]
    pub(super) fn of(link: Key, message: Plain<'_>) -> Self {
        let (word, pair) = AmBrief { word: message.word }.split();
        let glance = Glance { link, pair, word, start: 0, len: message.len as u32, next: 0 };
        Self { glance, bytes: message.room.map(MaybeUninit::new) }
    }

    /// Its header and its payload.
    #[inline(always)]
    pub(crate) fn parts(&self) -> (&[u8], &[u8]) {
        let header_len = usize::from(AmWord::from_bits(self.glance.word).header_len);
        // SAFETY: that many were stored.
        unsafe { self.bytes[..self.glance.len_with_header()].assume_init_ref() }
            .split_at(header_len)
    }
}

#[derive(Default)]
pub(crate) struct Glances {
    /// By id, whether its handler takes them.
    ids: Vec<bool>,
    /// The longest, header included, that the front takes.
    max_len: usize,
    /// Only its spare capacity is used, and never moves, since a handler may make progress.
    room: Vec<u64>,
    /// The offsets of the next one to show, and of the next to be stored.
    shown: usize,
    used: usize,
}

impl Glances {
    /// Says whether those for `id` go this way. The front takes up to `max_len` bytes, which is at
    /// least what an outbox sends.
    pub(crate) fn allow(&mut self, id: u16, is_allowed: bool, max_len: usize) {
        self.max_len = max_len.clamp(Outbox::MAX_PAYLOAD, MAX_LEN);
        self.room.reserve_exact(ROOM / size_of::<u64>());
        self.ids.resize(self.ids.len().max(usize::from(id) + 1), false);
        self.ids[usize::from(id)] = is_allowed;
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.used == 0
    }

    #[inline(always)]
    fn at(&mut self, offset: usize) -> *mut u8 {
        self.room.as_mut_ptr().cast::<u8>().wrapping_add(offset)
    }

    /// Copies the bytes of a whole message, which begin with its header, if it can go this way.
    #[inline(always)]
    pub(super) fn store(
        &mut self,
        link: Key,
        (word, pair): (u64, u64),
        (header_len, bytes): (usize, &[u8]),
    ) -> bool {
        const LAST_PLACE: usize = ROOM - size_of::<Glance>() - MAX_LEN - 2 * ALIGNMENT;
        let (id, place) = (AmWord::from_bits(word).id, self.used);
        let Some(len) = bytes.len().checked_sub(header_len) else { return false };
        if self.ids.get(usize::from(id)) != Some(&true)
            || bytes.len() > self.max_len
            || place > LAST_PLACE
        {
            return false;
        }
        let start = place + size_of::<Glance>() + aligned(header_len);
        let glance = Glance {
            link,
            pair,
            word,
            start: start as u32,
            len: len as u32,
            next: start + aligned(len),
        };
        self.used = glance.next;
        let (place, header) = (self.at(place), self.at(start - header_len));
        // SAFETY: `allow` has made the room, and nothing refers to this aligned part of it.
        unsafe {
            place.cast::<Glance>().write(glance);
            ucs::copy::raw(bytes.as_ptr(), header, bytes.len());
        }
        true
    }

    /// Likewise for up to `most` of the shortest, which have no header. Returns how many.
    #[inline(always)]
    pub(super) fn store_burst(&mut self, link: Key, inlet: &mut Inlet<'_>, most: usize) -> usize {
        const STRIDE: usize = size_of::<(Glance, [u8; Outbox::MAX_PAYLOAD])>();
        let (room, mut used) = (self.at(0), self.used);
        let (ids, most) = (&self.ids[..], most.min((ROOM - used) / STRIDE));
        let count = inlet.offer_short(AmBrief::ID, most, |message| {
            if !is_for(ids, message.word) {
                return false;
            }
            let (word, pair) = AmBrief { word: message.word }.split();
            let (start, len) = ((used + size_of::<Glance>()) as u32, message.len as u32);
            let glance = Glance { link, pair, word, start, len, next: used + STRIDE };
            // SAFETY: as in `store`. `most` keeps it within the room.
            unsafe {
                room.add(used).cast::<Glance>().write(glance);
                room.add(start as usize).cast::<[u8; Outbox::MAX_PAYLOAD]>().write(*message.room);
            }
            used += STRIDE;
            true
        });
        self.used = used;
        count
    }

    /// Whether a brief message with this word has no header, and a handler that takes glances.
    #[inline(always)]
    pub(crate) fn takes_bare(&self, word: u64) -> bool {
        is_for(&self.ids, word)
    }

    /// The next message, with its header and its payload, which last until [`clear`](Self::clear).
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<(Glance, [IoVec; 2])> {
        if self.shown == self.used {
            return None;
        }
        // SAFETY: `store` has written one there.
        let glance = unsafe { self.at(self.shown).cast::<Glance>().read() };
        let (start, len) = (glance.start as usize, glance.len as usize);
        let header_len = usize::from(AmWord::from_bits(glance.word).header_len);
        self.shown = glance.next;
        let header = IoVec { base: self.at(start - header_len), len: header_len };
        Some((glance, [header, IoVec { base: self.at(start), len }]))
    }

    /// Like [`next`](Self::next), for a front that takes no more than [`Copied`] holds.
    #[inline(always)]
    pub(crate) fn next_copy(&mut self) -> Option<Copied> {
        let next = self.next();
        if self.shown == self.used {
            self.clear();
        }
        let (glance, [header, _]) = next?;
        // SAFETY: both ways of storing leave that much of the room after the start of a message.
        let bytes = unsafe { header.base.cast::<Bytes>().read() };
        Some(Copied { glance, bytes })
    }

    /// Every message has been shown, and nothing refers to one.
    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        (self.shown, self.used) = (0, 0);
    }
}

#[inline(always)]
fn is_for(ids: &[bool], word: u64) -> bool {
    // A header's length lies above the id, and so makes this miss.
    ids.get(word as u32 as usize) == Some(&true)
}

#[inline(always)]
fn aligned(len: usize) -> usize {
    (len + ALIGNMENT - 1) & !(ALIGNMENT - 1)
}
