//! Where a front's tag operations enter the engine.

use ucs::slab::Key;
use uct::Started;

use super::{Posted, TagInfo};
use crate::engine::{Active, Engine, Kind, Step};
use crate::wire::{Eager, Header};

impl Engine {
    /// Sends a short message on an endpoint's link with no request, if that is possible now.
    #[inline(always)]
    pub(crate) fn tag_send_inline(
        &mut self,
        link: Key,
        tag: u64,
        payload: &[u8],
    ) -> Option<Started> {
        self.send_short(link, Eager::ID, tag, payload)
    }

    /// Starts a send of the tag that it holds.
    pub(crate) fn tag_send(&mut self, endpoint: Key, sync: bool, mut send: Active) {
        send.step = Step::Send(if sync { Kind::TagSync } else { Kind::Tag });
        self.submit(endpoint, send);
    }

    /// Starts a receive for the tag that it holds.
    #[inline(always)]
    pub(crate) fn tag_recv(&mut self, mask: u64, receive: Active) {
        if self.has_unexpected() {
            return self.match_or_post(mask, receive);
        }
        self.post(mask, receive);
    }

    /// Whether a receive could find its message already here.
    #[inline(always)]
    pub(crate) fn has_unexpected(&self) -> bool {
        self.state.tags.matcher.has_unexpected()
    }

    #[inline(never)]
    fn match_or_post(&mut self, mask: u64, receive: Active) {
        match self.state.tags.matcher.take_unexpected(receive.tag, mask) {
            Some(arrival) => self.deliver(arrival, receive),
            None => self.post(mask, receive),
        }
    }

    /// For a receive that no unexpected message matches.
    #[inline(always)]
    pub(crate) fn post(&mut self, mask: u64, mut receive: Active) {
        receive.step = Step::Posted { mask };
        self.state.tags.fresh.push(receive);
    }

    /// Whether a receive would be done at once.
    #[cfg(feature = "capi")]
    pub(crate) fn tag_is_at_hand(&mut self, tag: u64, mask: u64) -> bool {
        let arrival = self.state.tags.matcher.peek_unexpected(tag, mask).copied();
        arrival.is_some_and(|arrival| self.state.is_at_hand(arrival))
    }

    pub(crate) fn tag_probe(&mut self, tag: u64, mask: u64) -> Option<TagInfo> {
        let state = &mut self.state;
        Some(state.arrivals.get(*state.tags.matcher.peek_unexpected(tag, mask)?)?.info)
    }

    /// Has the next message that matches wake the probe `number`, or with `false` no longer.
    pub(crate) fn watch_tag(&mut self, (tag, mask): (u64, u64), number: u64, is_watched: bool) {
        let matcher = self.state.tags.all_posted();
        matcher.unpost(tag, mask, |posted| matches!(posted, Posted::Probe(n) if *n == number));
        if is_watched {
            matcher.post(tag, mask, Posted::Probe(number));
        }
    }

    /// Takes the arrival that a receive would match out of matching, for
    /// [`deliver`](Self::deliver).
    pub(crate) fn tag_claim(&mut self, tag: u64, mask: u64) -> Option<(Key, TagInfo)> {
        let key = self.state.tags.matcher.take_unexpected(tag, mask)?;
        Some((key, self.state.arrivals.get(key)?.info))
    }
}
