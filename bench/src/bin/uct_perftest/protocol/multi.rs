//! `multi_recv_bw`: the sends of `tag_bw`, into two multi-receive buffers that take turns.

use std::collections::VecDeque;

use ucp::{MultiRecv, Placement};
use ucs::{Result, Status};

use super::buffers::{Bytes, Source};
use super::sends::Sends;
use super::session::{DATA_TAG, Session};
use crate::meter::Figures;
use crate::pattern::{Pattern, check_equal};
use crate::peer::Peer;
use crate::run::{Exchange, Run};

/// A buffer holds at most so many bytes and messages, but at least one message.
const BUFFER_BYTES: usize = 128 << 10;
const BUFFER_MESSAGES: usize = 256;

struct Multi<'a, S: Source, B: Bytes> {
    mask: u64,
    sends: Sends<S>,
    posted: VecDeque<MultiRecv<B>>,
    per_buffer: u64,
    /// The number of the first message in the oldest buffer.
    first: u64,
    /// Under `--verify`, which of its messages have been seen.
    seen: Vec<bool>,
    session: Session<'a>,
}

impl<S: Source, B: Bytes> Multi<'_, S, B> {
    fn post(&mut self, buffer: B) {
        self.posted.push_back(self.session.worker.tag_recv_multi(DATA_TAG, self.mask, buffer));
    }

    #[inline(never)]
    fn repost(&mut self, peer: &mut Peer<'_>) -> Result<()> {
        let full = self.posted.pop_front().ok_or(Status::NoResource)?;
        self.session.wait(peer, || full.is_released())?;
        let released = full.wait();
        check_equal("the count of surplus messages", released.unread.len() as u64, 0)?;
        self.post(released.buffer);
        self.first += self.per_buffer;
        self.seen.fill(false);
        Ok(())
    }
}

/// Messages may finish in any order, so the place of each tells which it is.
fn check(
    session: &Session<'_>,
    (first, seen): (u64, &mut [bool]),
    placement: &Placement,
    bytes: &[u8],
) -> Result<()> {
    let (info, size, start) = (placement.result.clone()?, session.size, placement.range.start);
    check_equal("a message's tag", info.tag, DATA_TAG)?;
    check_equal("a message's length", info.len as u64, size as u64)?;
    check_equal("the length placed", bytes.len() as u64, size as u64)?;
    check_equal("a message's offset", start as u64, (start - start % size) as u64)?;
    let earlier = std::mem::replace(&mut seen[start / size], true);
    check_equal("the count of earlier messages at an offset", earlier.into(), 0)?;
    Pattern::new(session.params.seed, first + (start / size) as u64).check(0, bytes)
}

impl<S: Source, B: Bytes> Exchange for Multi<'_, S, B> {
    #[inline(always)]
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()> {
        let (source, owner) = self.sends.next(&self.session, peer, number)?;
        self.sends.started(self.session.endpoint.tag_send(DATA_TAG, source), owner)
    }

    #[inline(always)]
    fn receive(&mut self, peer: &mut Peer<'_>, number: u64, _last: u64) -> Result<()> {
        let (oldest, mut next) = (self.posted.front().ok_or(Status::NoResource)?, None);
        self.session.wait(peer, || {
            next = oldest.next_message();
            next.is_some()
        })?;
        let (placement, bytes) = next.ok_or(Status::NoResource)?;
        if self.session.params.verify {
            check(&self.session, (self.first, &mut self.seen), &placement, bytes)?;
        }
        placement.result?;
        if number - self.first + 1 == self.per_buffer { self.repost(peer) } else { Ok(()) }
    }

    fn finish(&mut self, peer: &mut Peer<'_>, _last: u64) -> Result<()> {
        self.sends.drain(&self.session, peer)?;
        self.session.confirm(peer)
    }

    fn progress(&mut self) -> Result<usize> {
        Ok(self.session.worker.progress())
    }
}

pub(super) fn run<S: Source, B: Bytes>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let (size, count) = (session.size, (BUFFER_BYTES / session.size).clamp(1, BUFFER_MESSAGES));
    session.worker.set_min_multi_recv(size);
    let mut multi = Multi::<S, B> {
        mask: if run.params.wildcard { 0 } else { u64::MAX },
        sends: Sends::new(&session)?,
        posted: VecDeque::new(),
        per_buffer: count as u64,
        first: 1,
        seen: vec![false; count],
        session,
    };
    while multi.session.receives() && multi.posted.len() < 2 {
        multi.post(B::allocate(&multi.session, count * size)?);
    }
    run.measure(&mut multi)
}
