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
        let link = self.state.links.get_mut(link)?;
        if payload.len() >= link.inline_limit || !link.credit.is_plenty() {
            return None;
        }
        let started =
            self.interfaces[link.interface].am_short(link.endpoint, Eager::ID, tag, payload);
        started.ok().inspect(|_| link.credit.spend(payload.len()))
    }

    /// Starts a send of the tag that it holds.
    pub(crate) fn tag_send(&mut self, endpoint: Key, sync: bool, mut send: Active) {
        send.step = Step::Send(if sync { Kind::TagSync } else { Kind::Tag });
        self.submit(endpoint, send);
    }

    /// Starts a receive for the tag that it holds.
    #[inline(always)]
    pub(crate) fn tag_recv(&mut self, mask: u64, mut receive: Active) {
        let (matcher, tag) = (&mut self.state.tags.matcher, receive.tag);
        match matcher.take_unexpected(tag, mask) {
            Some(arrival) => self.deliver(arrival, receive),
            None => {
                receive.step = Step::Posted { mask };
                matcher.post(tag, mask, Posted::One(receive));
            }
        }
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
        let matcher = &mut self.state.tags.matcher;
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
