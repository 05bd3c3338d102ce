//! Matching tagged messages as they arrive.

use ucs::slab::Key;
use uct::{Inlet, Plain};

use super::{Posted, TagInfo};
use crate::engine::{Active, Queue, State, Step, Task, Topic, Violation};
use crate::message::Pending;
use crate::wire::{Announce, Eager, EagerSync, Header, Offer};

/// Where a message goes.
enum Match {
    Receive(Active),
    /// To this offset of a multi-receive buffer.
    Room(Key, usize),
}

#[inline(always)]
fn wants(receive: &Active, tag: u64) -> bool {
    matches!(receive.step, Step::Posted { mask } if (receive.tag ^ tag) & mask == 0)
}

/// Takes the first of `receives` and gives it `message`, if it matches and needs only a copy.
#[inline(always)]
fn fill_first(receives: &mut Queue, message: Plain<'_>) -> Option<Active> {
    let mut receive = receives.pop_if(
        #[inline(always)]
        |first| {
            wants(first, message.word)
                && first.ends_simply()
                && first.data.unpack_simply(message.bytes())
        },
    )?;
    (receive.tag, receive.len) = (message.word, message.len);
    Some(receive)
}

impl State {
    /// Gives up to `most` short messages to the oldest receives, for as long as that is simple.
    /// Returns how many.
    #[inline(never)]
    pub(crate) fn take_tagged_burst(&mut self, inlet: &mut Inlet<'_>, most: usize) -> usize {
        if self.tags.matcher.has_posted() {
            return 0;
        }
        let mut fresh = std::mem::take(&mut self.tags.fresh);
        let count = self.work.with_finisher(|finisher| {
            inlet.offer_short(Eager::ID, most, |message| {
                fill_first(&mut fresh, message).map(|receive| finisher.finish(receive)).is_some()
            })
        });
        self.tags.fresh = fresh;
        count
    }

    /// Likewise for one. Returns its receive, which [ends simply](Active::ends_simply).
    #[inline(always)]
    pub(crate) fn take_short_tagged(&mut self, inlet: &mut Inlet<'_>) -> Option<Active> {
        if self.tags.matcher.has_posted() {
            return None;
        }
        inlet.take_short(
            Eager::ID,
            #[inline(always)]
            |message| fill_first(&mut self.tags.fresh, message),
        )
    }

    /// Gives a whole message to the oldest receive, if that matches.
    #[inline(always)]
    pub(crate) fn take_expected(&mut self, tag: u64, payload: &[u8]) -> bool {
        if self.tags.matcher.has_posted() {
            return self.place_expected(tag, payload);
        }
        let Some(mut receive) = self.tags.fresh.pop_if(|first| wants(first, tag)) else {
            return false;
        };
        (receive.tag, receive.len) = (tag, payload.len());
        receive.unpack(0, payload);
        self.work.finish(receive);
        true
    }

    #[inline]
    fn find_match(&mut self, info: TagInfo) -> Option<Match> {
        self.tags.all_posted();
        loop {
            while !self.tags.buffers.is_empty()
                && let &Posted::Many(buffer) = self.tags.matcher.peek_posted(info.tag)?
            {
                if let Some(offset) = self.reserve(buffer, info.len) {
                    return Some(Match::Room(buffer, offset));
                }
            }
            match self.tags.matcher.take_posted(info.tag)? {
                Posted::One(mut receive) => {
                    (receive.tag, receive.len, receive.step) = (info.tag, info.len, Step::Receive);
                    return Some(Match::Receive(receive));
                }
                Posted::Probe(number) => self.work.wake(Topic::Probe(number)),
                Posted::Many(_) => unreachable!("a multi-receive buffer has been looked for"),
            }
        }
    }

    /// The earliest posted receive that matches, told what it has matched.
    pub(crate) fn match_posted(&mut self, info: TagInfo) -> Option<Active> {
        match self.find_match(info)? {
            Match::Receive(receive) => Some(receive),
            Match::Room(buffer, offset) => self.receive_at(buffer, offset, info),
        }
    }

    /// Records an arrival for later receives to match.
    #[inline]
    pub(crate) fn keep(
        &mut self,
        link: Key,
        info: TagInfo,
        bytes: (&[u8], usize),
        pending: Pending,
    ) -> Result<Key, Violation> {
        let key = self.record(link, info, bytes, pending)?;
        self.tags.matcher.store(info.tag, key);
        Ok(key)
    }

    #[inline]
    pub(crate) fn on_eager(
        &mut self,
        link: Key,
        tag: u64,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let info = TagInfo { tag, len: payload.len() };
        match self.find_match(info) {
            Some(Match::Receive(mut receive)) => {
                receive.unpack(0, payload);
                self.work.finish(receive);
            }
            Some(Match::Room(buffer, offset)) => self.place_whole(buffer, offset, tag, payload),
            None => drop(self.keep(link, info, (payload, info.len), Pending::Nothing)?),
        }
        Ok(())
    }

    pub(crate) fn on_eager_sync(
        &mut self,
        link: Key,
        EagerSync { tag, sender }: EagerSync,
        payload: &[u8],
    ) -> Result<(), Violation> {
        let info = TagInfo { tag, len: payload.len() };
        let Some(mut receive) = self.match_posted(info) else {
            let pending = Pending::Acknowledgement { sender };
            return self.keep(link, info, (payload, info.len), pending).map(drop);
        };
        receive.unpack(0, payload);
        receive.remote = sender;
        self.acknowledge(link, receive);
        Ok(())
    }

    pub(crate) fn on_announce(
        &mut self,
        link: Key,
        Announce { tag, sender, len }: Announce,
        offers: &[u8],
    ) -> Result<(), Violation> {
        if !Offer::is_list(offers) {
            return Err(Violation("ends in an offer that cannot be read"));
        }
        let info = TagInfo { tag, len: len as usize };
        let arrival =
            self.record(link, info, (offers, offers.len()), Pending::Rendezvous { sender })?;
        match self.match_posted(info) {
            Some(receive) => self.work.schedule(Task::Deliver(arrival, receive)),
            None => self.tags.matcher.store(tag, arrival),
        }
        Ok(())
    }
}
