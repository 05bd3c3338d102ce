//! Multi-receive buffers: one posted buffer takes many messages, packed in the order of matching.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use ucs::slab::Key;
use ucs::{Error, Result, Status};

use super::{Posted, TagInfo};
use crate::engine::{Active, Engine, Outcome, Sequel, State, Step, Topic};

/// A buffer retires after so many empty messages, whose completions would otherwise have no bound.
const MAX_EMPTY_MESSAGES: usize = 1 << 16;

/// A message whose transfer into a buffer has ended. Its range is not written again.
pub(crate) struct Placed {
    pub(crate) info: TagInfo,
    pub(crate) offset: usize,
    pub(crate) result: Result<()>,
}

pub(super) struct Multi {
    /// It owns the memory, and finishes when the buffer is released.
    request: Option<Active>,
    tag: u64,
    mask: u64,
    /// The most bytes that can be used without it retiring. `None` if any message retires it.
    limit: Option<usize>,
    /// The same, but zero while a future waits, so that the short path need not ask.
    short_limit: usize,
    used: usize,
    empty_messages: usize,
    /// The transfers into it that have not ended.
    landing: usize,
    is_retired: bool,
    /// Nobody will ask for its completions.
    is_forgotten: bool,
    is_watched: bool,
    placed: VecDeque<Placed>,
}

impl State {
    /// Copies a whole message to the oldest receive, if that is a buffer that matches and will
    /// stay posted.
    #[inline]
    pub(super) fn place_expected(&mut self, tag: u64, payload: &[u8]) -> bool {
        let Some(&Posted::Many(key)) = self.tags.matcher.first_posted(tag) else { return false };
        let Some(Multi { request: Some(whole), used, short_limit, placed, .. }) =
            self.tags.buffers.get_mut(key)
        else {
            return false;
        };
        let (offset, len) = (*used, payload.len());
        let stays = len > 0 && offset + len <= *short_limit;
        if !stays || whole.data.unpack(offset, payload).is_err() {
            return false;
        }
        *used += len;
        placed.push_back(Placed { info: TagInfo { tag, len }, offset, result: Ok(()) });
        true
    }

    /// Finds a message its offset in `buffer`, which retires if that leaves too little or if the
    /// message does not fit.
    #[inline]
    pub(super) fn reserve(&mut self, key: Key, len: usize) -> Option<usize> {
        let buffer = self.tags.buffers.get_mut(key)?;
        let (offset, left) = (buffer.used, buffer.request.as_ref()?.data.len() - buffer.used);
        let fits = len <= left || offset == 0;
        if fits {
            (buffer.used, buffer.landing) = (offset + len.min(left), buffer.landing + 1);
            buffer.empty_messages += usize::from(len == 0);
        }
        let is_spent = buffer.limit.is_none_or(|limit| buffer.used > limit);
        if !fits || is_spent || buffer.empty_messages == MAX_EMPTY_MESSAGES {
            self.retire(key, None);
        }
        fits.then_some(offset)
    }

    /// Takes a buffer out of matching. It is released, with `cause` if any, once all has landed.
    pub(super) fn retire(&mut self, key: Key, cause: Option<Error>) {
        let Some(buffer) = self.tags.buffers.get_mut(key).filter(|b| !b.is_retired) else { return };
        buffer.is_retired = true;
        if let (Some(request), Some(cause)) = (&mut buffer.request, cause) {
            request.doom(cause);
        }
        let is_it = |posted: &Posted| matches!(posted, Posted::Many(many) if *many == key);
        self.tags.matcher.unpost(buffer.tag, buffer.mask, is_it);
        self.release_if_done(key);
    }

    /// Follows each change that a future could be waiting for.
    #[inline]
    fn release_if_done(&mut self, key: Key) {
        let Some(buffer) = self.tags.buffers.get_mut(key) else { return };
        if std::mem::take(&mut buffer.is_watched) {
            buffer.short_limit = buffer.limit.unwrap_or(0);
            self.work.wake(Topic::Placed(key));
        }
        if !buffer.is_retired || buffer.landing > 0 {
            return;
        }
        if let Some(request) = buffer.request.take() {
            self.work.finish(request);
        }
        if buffer.is_forgotten {
            self.tags.buffers.remove(key);
        }
    }

    /// A receive into the room that [`reserve`](Self::reserve) has found.
    pub(super) fn receive_at(&mut self, key: Key, offset: usize, info: TagInfo) -> Option<Active> {
        let whole = self.tags.buffers.get(key)?.request.as_ref()?;
        // SAFETY: the buffer is not released while this is landing, and reserved ranges are apart.
        let room = unsafe { whole.data.part(offset, info.len) };
        let mut receive =
            self.work.spawn(Step::Receive, room, Sequel::Placed { buffer: key, offset });
        (receive.tag, receive.len) = (info.tag, info.len);
        Some(receive)
    }

    /// Copies a whole message into the room that [`reserve`](Self::reserve) has found.
    #[inline]
    pub(super) fn place_whole(&mut self, key: Key, offset: usize, tag: u64, payload: &[u8]) {
        let buffer = self.tags.buffers.get_mut(key);
        let Some(Multi { request: Some(whole), .. }) = buffer else { return };
        let copied = whole.data.unpack(offset, payload);
        let result = if payload.len() > whole.data.len() { Err(Status::Truncated) } else { copied };
        self.on_placed(
            key,
            offset,
            Outcome { result: result.map_err(Error::from), tag, len: payload.len() },
        );
    }

    #[inline]
    pub(crate) fn on_placed(
        &mut self,
        key: Key,
        offset: usize,
        Outcome { result, tag, len }: Outcome,
    ) {
        if let Some(buffer) = self.tags.buffers.get_mut(key) {
            buffer.landing -= 1;
            buffer.placed.push_back(Placed { info: TagInfo { tag, len }, offset, result });
            self.release_if_done(key);
        }
    }
}

impl Engine {
    /// Posts the contiguous buffer of `request`, for the tag that it holds. The front must
    /// [`forget_multi`](Self::forget_multi) the result in the end.
    pub(crate) fn tag_recv_multi(&mut self, mask: u64, min_free: usize, request: Active) -> Key {
        let (tag, limit) = (request.tag, request.data.len().checked_sub(min_free.max(1)));
        let key = self.state.tags.buffers.insert(Multi {
            request: Some(request),
            tag,
            mask,
            limit,
            short_limit: limit.unwrap_or(0),
            used: 0,
            empty_messages: 0,
            landing: 0,
            is_retired: false,
            is_forgotten: false,
            is_watched: false,
            placed: VecDeque::new(),
        });
        self.state.tags.all_posted().post(tag, mask, Posted::Many(key));
        while self.state.tags.buffers.get(key).is_some_and(|buffer| !buffer.is_retired)
            && let Some(info) = self.tag_probe(tag, mask)
            && let Some(offset) = self.state.reserve(key, info.len)
            && let Some((arrival, _)) = self.tag_claim(tag, mask)
            && let Some(receive) = self.state.receive_at(key, offset, info)
        {
            self.deliver(arrival, receive);
        }
        key
    }

    #[inline]
    pub(crate) fn next_placed(&mut self, key: Key) -> Option<Placed> {
        self.state.tags.buffers.get_mut(key)?.placed.pop_front()
    }

    /// Has the next change to a buffer wake its futures.
    pub(crate) fn watch_multi(&mut self, key: Key) {
        if let Some(buffer) = self.state.tags.buffers.get_mut(key) {
            (buffer.is_watched, buffer.short_limit) = (true, 0);
        }
    }

    /// Releases a buffer as canceled, or fails with `Busy` while a transfer is landing in it.
    pub(crate) fn cancel_multi(&mut self, key: Key) -> Result<(), Status> {
        if self.state.tags.buffers.get(key).is_some_and(|buffer| buffer.landing > 0) {
            return Err(Status::Busy);
        }
        self.state.retire(key, Some(Status::Canceled.into()));
        Ok(())
    }

    /// Retires a buffer, and drops its completions.
    pub(crate) fn forget_multi(&mut self, key: Key) {
        if let Some(buffer) = self.state.tags.buffers.get_mut(key) {
            buffer.is_forgotten = true;
        }
        self.state.retire(key, Some(Status::Canceled.into()));
        self.state.release_if_done(key);
    }
}
