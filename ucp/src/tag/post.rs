//! Where a front's tag operations enter the engine.

use std::ptr::NonNull;

use ucs::Status;
use ucs::slab::Key;
use uct::Started;

use super::TagInfo;
use crate::engine::{Active, Engine, Request, Step};
use crate::protocol::{Protocol, Source};
use crate::wire::{Eager, Header};

impl Engine {
    /// Sends a short message with no request, if that is possible now.
    #[inline(always)]
    pub(crate) fn tag_send_inline(
        &mut self,
        link: Key,
        tag: u64,
        payload: &[u8],
    ) -> Option<Started> {
        let lane =
            &self.state.links.get(link).filter(|link| payload.len() < link.inline_limit)?.main;
        self.interfaces[lane.interface].am_short(lane.endpoint, Eager::ID, tag, payload).ok()
    }

    pub(crate) fn tag_send(&mut self, key: Key, sync: bool, mut send: Active) {
        let link = self.state.links.get_mut(key);
        let Some((table, link)) = link.and_then(|link| Some((link.table.clone()?, link))) else {
            return self.state.finished.add(send, Err(Status::NotConnected.into()));
        };
        if let Some(error) = &link.error {
            return self.state.finished.add(send, Err(error.clone()));
        }
        let source = match send.data.as_contiguous() {
            None => Source::Scattered,
            Some(memory)
                if send.len >= table.inline_limit
                    && self.allocations.find(self.context.allocator(), memory).is_some() =>
            {
                Source::Allocated
            }
            Some(_) => Source::Contiguous,
        };
        send.step = match table.select(sync, source, send.len) {
            Protocol::Eager if sync => Step::EagerSync,
            Protocol::Eager => Step::Eager,
            rendezvous => Step::Announce(rendezvous),
        };
        link.sends.push(send);
        self.transmit(key);
    }

    /// Starts a receive for the tag that it holds.
    #[inline(always)]
    pub(crate) fn tag_recv(&mut self, mask: u64, mut receive: Active) {
        let (matcher, tag) = (&mut self.state.tags.matcher, receive.tag);
        match matcher.take_unexpected(tag, mask) {
            Some(arrival) => self.tag_recv_claimed(arrival, receive),
            None => {
                receive.step = Step::Posted { mask };
                matcher.post(tag, mask, receive);
            }
        }
    }

    /// Starts the receive of an arrival that [`tag_claim`](Self::tag_claim) returned.
    #[inline(never)]
    pub(crate) fn tag_recv_claimed(&mut self, arrival: Key, receive: Active) {
        if let Some(link) = self.deliver(arrival, receive) {
            self.flush_replies(link);
        }
    }

    pub(crate) fn tag_probe(&mut self, tag: u64, mask: u64) -> Option<TagInfo> {
        let tags = &mut self.state.tags;
        Some(tags.arrivals.get(*tags.matcher.peek_unexpected(tag, mask)?)?.info)
    }

    /// Takes the arrival that a receive would match out of matching.
    pub(crate) fn tag_claim(&mut self, tag: u64, mask: u64) -> Option<(Key, TagInfo)> {
        let tags = &mut self.state.tags;
        let key = tags.matcher.take_unexpected(tag, mask)?;
        Some((key, tags.arrivals.get(key)?.info))
    }

    pub(crate) fn tag_cancel(&mut self, (tag, mask): (u64, u64), request: NonNull<Request>) {
        if let Some(receive) = self.state.tags.matcher.unpost(tag, mask, |r| r.is(request)) {
            self.state.finished.add(receive, Err(Status::Canceled.into()));
        }
    }
}
