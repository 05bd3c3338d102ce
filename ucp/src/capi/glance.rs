//! The short way for short active messages, to a handler that does not keep them.
//!
//! Such a message is copied to one buffer, shown to its handler within the same progress call, and
//! gone. It needs no arrival, and no place in the budget for unexpected messages.

use ucs::slab::Key;

use crate::wire::AmWord;

const ROOM: usize = 64 << 10;
/// Longer ones gain little, and would take the room of many.
const MAX_LEN: usize = 1024;
/// What the address of each payload is a multiple of.
pub(super) const ALIGNMENT: usize = align_of::<u64>();

/// A message whose header and payload lie in [`Glances`].
#[derive(Clone, Copy)]
pub(crate) struct Glance {
    pub(super) link: Key,
    pub(super) pair: u64,
    pub(super) word: u64,
    start: u32,
    len: u32,
}

#[derive(Default)]
pub(crate) struct Glances {
    /// By id, whether its handler takes them.
    ids: Vec<bool>,
    /// Only its spare capacity is used, and never moves, since a handler may make progress.
    room: Vec<u64>,
    used: usize,
}

impl Glances {
    pub(super) fn allow(&mut self, id: u16, is_allowed: bool) {
        self.room.reserve_exact(ROOM / ALIGNMENT);
        self.ids.resize(self.ids.len().max(usize::from(id) + 1), false);
        self.ids[usize::from(id)] = is_allowed;
    }

    #[inline(always)]
    pub(super) fn allows(&self, id: u16) -> bool {
        self.ids.get(usize::from(id)) == Some(&true)
    }

    /// Copies the header and the payload of a whole message, if it can go this way.
    #[inline(always)]
    pub(crate) fn store(
        &mut self,
        (link, pair): (Key, u64),
        word: u64,
        bytes: &[u8],
    ) -> Option<Glance> {
        let AmWord { id, header_len, .. } = AmWord::from_bits(word);
        let start = (self.used + usize::from(header_len)).next_multiple_of(ALIGNMENT)
            - usize::from(header_len);
        if !self.allows(id) || bytes.len() > MAX_LEN || start + bytes.len() > ROOM {
            return None;
        }
        let glance = Glance { link, pair, word, start: start as u32, len: bytes.len() as u32 };
        // SAFETY: `allow` has made the room, and nothing refers to this part of it.
        unsafe { ucs::copy::raw(bytes.as_ptr(), self.bytes(glance).base, bytes.len()) };
        self.used = start + bytes.len();
        Some(glance)
    }

    /// The header and the payload, which last until [`clear`](Self::clear).
    #[inline(always)]
    pub(super) fn bytes(&mut self, Glance { start, len, .. }: Glance) -> uct::IoVec {
        let base = self.room.as_mut_ptr().cast::<u8>().wrapping_add(start as usize);
        uct::IoVec { base, len: len as usize }
    }

    /// Every message has been shown.
    pub(super) fn clear(&mut self) {
        self.used = 0;
    }
}
