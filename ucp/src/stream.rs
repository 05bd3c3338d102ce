//! Byte streams between paired endpoints. Each frame stands alone, and is always eager.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::time::Duration;

use ucs::slab::Key;
use ucs::{Error, Status, error};

use crate::data::Segments;
use crate::engine::{
    Active, Engine, Landing, Operation, Outlet, Queue, Request, Sent, State, Step, TIED, Task,
    Timer, Violation,
};
use crate::message::Allowance;
use crate::wire::Bytes;

/// When our own connection fails, the one that the peer made may still be waiting to be accepted.
const GRACE_FOR_LAST_BYTES: Duration = Duration::from_millis(250);

/// Bytes that came before a receive for them.
struct Chunk {
    bytes: Vec<u8>,
    taken: usize,
    link: Key,
    cost: usize,
}

/// The receiving end of a stream. It has chunks or receives, never both.
#[derive(Default)]
pub(crate) struct Inbox {
    chunks: VecDeque<Chunk>,
    receives: Queue,
    /// Why nothing will follow the chunks.
    ended: Option<Error>,
    /// The peer ended it on purpose, after all that it had sent.
    pub(crate) is_whole: bool,
}

impl Inbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// The bytes that wait for a receive.
    pub(crate) fn len(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.bytes.len() - chunk.taken).sum()
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ended.is_some()
    }

    pub(crate) fn withdraw(&mut self, request: NonNull<Request>) -> Option<Active> {
        self.receives.remove(request)
    }
}

pub(crate) fn send_bytes(outlet: &mut Outlet<'_>, send: &mut Operation) -> Result<Sent, Status> {
    if send.len == 0 {
        return Ok(Sent::All);
    }
    match outlet.allowance() {
        Ok(Allowance::Header) if !outlet.link.credit.allows_bytes() => return Ok(Sent::Parked),
        Err(sent) => return Ok(sent),
        Ok(_) => {}
    }
    let before = send.offset;
    let sent = outlet.send_part(Bytes { pair: send.remote }, send, send.len)?;
    outlet.link.credit.spend_otherwise(send.offset - before);
    if before == 0 {
        outlet.link.count(crate::Protocol::Stream, send.len);
    }
    Ok(sent)
}

/// Gives a receive as much of `bytes` as it has room for, and returns how much that was.
fn fill(receive: &mut Operation, bytes: &[u8]) -> usize {
    let len = bytes.len().min(receive.data.len() - receive.offset);
    receive.unpack(receive.offset, &bytes[..len]);
    receive.offset += len;
    len
}

/// Whether a receive is done if no more bytes are at hand.
fn is_satisfied(receive: &Operation) -> bool {
    let Step::TakeBytes { unit } = receive.step else { return true };
    receive.offset == receive.data.len()
        || receive.offset > 0 && receive.offset.is_multiple_of(unit)
}

impl State {
    /// The endpoint whose stream the peer of `link` calls `pair`, unless the user has closed it.
    fn stream_of(&mut self, link: Key, pair: u64) -> Result<Option<Key>, Violation> {
        let peer =
            self.link(link)?.peer_worker().ok_or(Violation("is part of a stream from nobody"))?;
        let inlet_of = self.links.get(link).map_or(&[][..], |link| &link.inlet_of).iter();
        let mut known =
            inlet_of.filter(|&&key| self.endpoints.get(key).is_some_and(|e| e.pair == pair));
        let key = known.next().or_else(|| self.endpoints.pairs.get(&(peer, pair))).copied();
        Ok(key.filter(|key| self.endpoints.get(*key).is_some_and(|e| !e.closing)))
    }

    pub(crate) fn on_bytes(
        &mut self,
        link: Key,
        Bytes { pair }: Bytes,
        mut bytes: &[u8],
    ) -> Result<(), Violation> {
        let Some(key) = self.stream_of(link, pair)? else { return Ok(()) };
        if bytes.is_empty() {
            self.complete_stream(key, error!(ConnectionReset, "the peer has ended its stream"));
        }
        while !bytes.is_empty()
            && let Some(mut receive) =
                self.endpoints.get_mut(key).and_then(|e| e.inbox.receives.pop())
        {
            bytes = &bytes[fill(&mut receive, bytes)..];
            self.finish_or_keep(key, receive);
        }
        if !bytes.is_empty() {
            let cost = self.charge_stream(link, bytes.len())?;
            let chunk = Chunk { bytes: self.work.spares.copy_of(bytes), taken: 0, link, cost };
            self.endpoints.get_mut(key).expect("it was just found").inbox.chunks.push_back(chunk);
        }
        Ok(())
    }

    /// Finishes the first receive of a stream, or puts it back.
    fn finish_or_keep(&mut self, key: Key, mut receive: Active) {
        receive.len = receive.offset;
        match self.endpoints.get_mut(key).map(|endpoint| &mut endpoint.inbox) {
            _ if is_satisfied(&receive) => self.work.finish(receive),
            Some(Inbox { ended: Some(error), .. }) => self.work.fail(receive, error.clone()),
            Some(inbox) => inbox.receives.push_front(receive),
            None => self.work.fail(receive, Status::Canceled),
        }
    }

    /// Offers `place` the room in the first receive, if that takes all `len` bytes.
    pub(crate) fn land_bytes(
        &mut self,
        link: Key,
        Bytes { pair }: Bytes,
        (len, max_segments): (usize, usize),
        place: impl FnOnce(Segments) -> bool,
    ) -> Result<Option<Landing>, Violation> {
        let Some(key) = self.stream_of(link, pair)? else { return Ok(None) };
        let receives = &mut self.endpoints.get_mut(key).expect("it was just found").inbox.receives;
        let Some(mut receive) = receives.pop() else { return Ok(None) };
        let offset = receive.offset;
        if place(receive.data.segments(offset, len, max_segments)) {
            return Ok(Some(Landing::Bytes { endpoint: key, receive, len }));
        }
        receives.push_front(receive);
        Ok(None)
    }

    /// The link whose transport is writing to a receive of this endpoint's stream.
    pub(crate) fn landing_link(&self, key: Key) -> Option<Key> {
        self.endpoints.get(key)?.inlet.filter(|&inlet| {
            let landing = self.links.get(inlet).and_then(|link| link.landing.as_ref());
            matches!(landing, Some(Landing::Bytes { endpoint, .. }) if *endpoint == key)
        })
    }

    pub(crate) fn on_bytes_landed(&mut self, key: Key, mut receive: Active, len: usize) {
        receive.offset += len;
        self.finish_or_keep(key, receive);
        if let Some(link) = self.endpoints.get(key).filter(|e| e.closing).and_then(|e| e.link()) {
            self.work.schedule(Task::Transmit(link));
        }
    }

    /// Takes the oldest chunk's remaining bytes to `take`, which says how many it has used.
    pub(crate) fn take_chunk(&mut self, key: Key, take: impl FnOnce(&[u8]) -> usize) -> bool {
        let Some(chunks) = self.endpoints.get_mut(key).map(|e| &mut e.inbox.chunks) else {
            return false;
        };
        let Some(chunk) = chunks.front_mut() else { return false };
        chunk.taken += take(&chunk.bytes[chunk.taken..]);
        if chunk.taken == chunk.bytes.len()
            && let Some(Chunk { bytes, link, cost, .. }) = chunks.pop_front()
        {
            self.work.spares.give(bytes);
            self.refund_stream(link, cost);
        }
        true
    }

    /// Nothing will follow what has arrived.
    fn end_stream(&mut self, key: Key, error: Error) {
        let Some(inbox) = self.endpoints.get_mut(key).map(|e| &mut e.inbox) else { return };
        let error = inbox.ended.get_or_insert(error).clone();
        for mut receive in std::mem::take(&mut inbox.receives) {
            receive.len = receive.offset;
            self.work.fail(receive, error.clone());
        }
    }

    /// The peer says that it has sent all that it will.
    pub(crate) fn complete_stream(&mut self, key: Key, error: Error) {
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            endpoint.inbox.is_whole |= endpoint.inbox.ended.is_none();
        }
        self.end_stream(key, error);
    }

    /// The peer's half of an endpoint's pair has closed, or its link has ended.
    pub(crate) fn end_inlet(&mut self, key: Key, error: Error) {
        let Some(endpoint) = self.endpoints.get_mut(key) else { return };
        endpoint.inlet = None;
        if endpoint.pair & TIED != 0 {
            self.work.schedule(Task::Hangup(key, error.clone()));
        }
        self.end_stream(key, error);
        self.tidy_endpoint(key);
    }

    pub(crate) fn end_stream_now(&mut self, key: Key) {
        let endpoint = self.endpoints.get(key).filter(|endpoint| endpoint.inlet.is_none());
        if let Some(error) = endpoint.and_then(|endpoint| endpoint.error().cloned()) {
            self.end_stream(key, error);
        }
    }

    pub(crate) fn discard_stream(&mut self, key: Key) {
        while self.take_chunk(key, <[u8]>::len) {}
    }

    /// The user is closing the endpoint.
    pub(crate) fn cancel_stream(&mut self, key: Key) {
        if let Some(endpoint) = self.endpoints.get_mut(key) {
            endpoint.inbox.is_whole &= endpoint.inbox.is_empty();
        }
        self.discard_stream(key);
        self.end_stream(key, error!(Canceled, "the endpoint was closed"));
    }
}

impl Engine {
    /// Ends the stream of an endpoint that has failed, unless the peer's own link will.
    pub(crate) fn end_stream_soon(&mut self, key: Key) {
        match self.state.endpoints.get(key).filter(|e| e.inlet.is_none() && e.inbox.ended.is_none())
        {
            Some(endpoint) if endpoint.pair & TIED != 0 => self.state.end_stream_now(key),
            Some(endpoint) if !endpoint.is_reply => {
                self.timers.set(GRACE_FOR_LAST_BYTES, Timer::StreamEnd(key))
            }
            _ => {}
        }
    }

    pub(crate) fn stream_send(&mut self, endpoint: Key, mut send: Active) {
        send.step = Step::SendBytes { is_end: false };
        self.submit(endpoint, send);
    }

    /// Tells the peer that no more bytes follow. The other direction stays open.
    #[cfg(any(feature = "futures-io", feature = "tokio"))]
    pub(crate) fn stream_end(&mut self, endpoint: Key, mut send: Active) {
        send.step = Step::SendBytes { is_end: true };
        self.submit(endpoint, send);
    }

    /// Starts a receive that is done once it has a multiple of `unit` bytes and no more are at
    /// hand, or is full. Its length is then what it has.
    pub(crate) fn stream_recv(&mut self, key: Key, unit: usize, mut receive: Active) {
        (receive.step, receive.endpoint) = (Step::TakeBytes { unit: unit.max(1) }, Some(key));
        let state = &mut self.state;
        let is_landing = state.landing_link(key).is_some();
        let Some(endpoint) = state.endpoints.get_mut(key).filter(|endpoint| !endpoint.is_reply)
        else {
            return state
                .work
                .fail(receive, error!(Unsupported, "a reply endpoint has no stream to receive"));
        };
        let is_behind = is_landing || !endpoint.inbox.receives.is_empty();
        if is_behind && receive.data.len() > 0 && endpoint.inbox.ended.is_none() {
            return endpoint.inbox.receives.push(receive);
        }
        while receive.offset < receive.data.len()
            && state.take_chunk(key, |bytes| fill(&mut receive, bytes))
        {}
        state.finish_or_keep(key, receive);
    }
}
