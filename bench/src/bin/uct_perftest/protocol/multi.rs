//! `multi_recv_bw`: the sends of `tag_bw`, into two multi-receive buffers that take turns.

use std::collections::VecDeque;

use ucp::{MultiRecv, Placement, SendRequest};
use ucs::{Result, Status};

use super::buffers::{Bytes, Source};
use super::messages::{Kind, measure};
use super::session::{DATA_TAG, Session};
use crate::meter::Figures;
use crate::pattern::{Pattern, check_equal};
use crate::peer::Peer;
use crate::run::Run;

/// A buffer holds at most so many bytes and messages, but at least one message.
const BUFFER_BYTES: usize = 128 << 10;
const BUFFER_MESSAGES: usize = 256;

struct Multi<B: Bytes> {
    mask: u64,
    posted: VecDeque<MultiRecv<B>>,
    per_buffer: u64,
    /// The number of the first message in the oldest buffer.
    first: u64,
    /// Under `--verify`, which of its messages have been seen.
    seen: Vec<bool>,
}

impl<B: Bytes> Multi<B> {
    fn post(&mut self, session: &Session<'_>, buffer: B) {
        self.posted.push_back(session.worker.tag_recv_multi(DATA_TAG, self.mask, buffer));
    }

    #[inline(never)]
    fn repost(&mut self, session: &Session<'_>, peer: &mut Peer<'_>) -> Result<()> {
        let full = self.posted.pop_front().ok_or(Status::NoResource)?;
        session.wait(peer, || full.is_released())?;
        let released = full.wait();
        check_equal("the count of surplus messages", released.unread.len() as u64, 0)?;
        self.post(session, released.buffer);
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

impl<B: Bytes> Kind for Multi<B> {
    #[inline(always)]
    fn send<S: Source>(&mut self, session: &Session<'_>, source: S, _: u64) -> SendRequest<S> {
        session.endpoint.tag_send(DATA_TAG, source)
    }

    #[inline(always)]
    fn receive(
        &mut self,
        session: &Session<'_>,
        peer: &mut Peer<'_>,
        number: u64,
        _last: u64,
    ) -> Result<()> {
        let (oldest, mut next) = (self.posted.front().ok_or(Status::NoResource)?, None);
        session.wait(peer, || {
            next = oldest.next_message();
            next.is_some()
        })?;
        let (placement, bytes) = next.ok_or(Status::NoResource)?;
        if session.params.verify {
            check(session, (self.first, &mut self.seen), &placement, bytes)?;
        }
        placement.result?;
        if number - self.first + 1 == self.per_buffer { self.repost(session, peer) } else { Ok(()) }
    }
}

pub(super) fn run<S: Source, B: Bytes>(run: &mut Run<'_>, session: Session<'_>) -> Result<Figures> {
    let (size, count) = (session.size, (BUFFER_BYTES / session.size).clamp(1, BUFFER_MESSAGES));
    session.worker.set_min_multi_recv(size);
    let mut multi = Multi::<B> {
        mask: if run.params.wildcard { 0 } else { u64::MAX },
        posted: VecDeque::new(),
        per_buffer: count as u64,
        first: 1,
        seen: vec![false; count],
    };
    while session.receives() && multi.posted.len() < 2 {
        multi.post(&session, B::allocate(&session, count * size)?);
    }
    measure::<S>(run, session, multi)
}
