//! Rendezvous by reading the sender's memory: one copy, and nothing needed of the sender.

use std::sync::Arc;

use smallvec::SmallVec;
use ucs::slab::Key;
use ucs::{Result, Status, log};
use uct::{Access, RemoteKey};

use super::{MIN_STRIPE, shares};
use crate::data::Shape;
use crate::engine::{Active, Engine, Line, Rma, Sequel, Step};
use crate::wire::Offer;
use crate::{Protocol, RndvScheme};

/// The most lasting keys that a lane keeps unpacked. Each may be a mapping. One more empties the
/// cache, which is also how the keys of freed allocations go.
const MAX_KEPT_KEYS: usize = 256;

/// An offer that has been taken up.
struct Reader {
    link: Key,
    domain: usize,
    bandwidth: u32,
    key: Arc<RemoteKey>,
    address: u64,
}

impl Engine {
    /// Starts a receive that has matched an announcement.
    pub(crate) fn start_rendezvous(&mut self, key: Key, mut receive: Active, offers: &[u8]) {
        if receive.wanted() == 0 {
            return self.state.acknowledge(key, receive);
        }
        let may_read = self.state.context.config().rndv_scheme != RndvScheme::Stream
            && receive.data.range().is_some()
            && !offers.is_empty();
        let readers = if may_read { self.take_up(key, &receive, offers) } else { SmallVec::new() };
        if readers.is_empty() {
            return self.state.fall_back_to_stream(key, receive);
        }
        if readers.iter().any(|reader| self.state.context.domains()[reader.domain].is_adapter()) {
            self.source_of(&mut receive, Access::empty());
        }

        let (name, count) = (self.state.waiting.next_key(), readers.len());
        let shares = shares(receive.wanted(), readers.iter().map(|reader| reader.bandwidth));
        for (reader, (start, len)) in readers.iter().zip(shares) {
            // SAFETY: the receive waits for its pieces, and the shares are apart.
            #[allow(unsafe_code)]
            let room = unsafe { receive.data.part(start, len) };
            let address = reader.address.wrapping_add(start as u64);
            let step = Step::Native { rma: Rma::Get, address, zcopy: true };
            let mut piece = self.state.work.spawn(step, room, Sequel::Piece(name));
            let hold = piece.hold();
            hold.native = Some(reader.key.clone());
            hold.mapping = receive.held().and_then(|hold| hold.mapping.clone());
            match self.pin_buffer(reader.domain, &mut piece, true) {
                Ok(()) => {
                    self.state.count((key, reader.link), Protocol::RendezvousRead, len);
                    self.state.queue(reader.link, Line::Reads, piece);
                }
                Err(why) => self.state.work.fail(piece, why),
            }
        }
        receive.step = Step::Reading;
        self.state.wait(Some(key), receive, count);
    }

    /// The lanes to read through: the rails that can, or else the first lane that can.
    fn take_up(&mut self, key: Key, receive: &Active, offers: &[u8]) -> SmallVec<[Reader; 2]> {
        let mut readers = SmallVec::new();
        let Some(lanes) = self.plan_lanes(key).and_then(|link| link.lanes.as_deref()) else {
            return readers;
        };
        let (rails, others) = (lanes.rails.clone(), lanes.readers.clone());
        let most = (receive.wanted() / MIN_STRIPE).max(1);
        let needs_adapter = receive.data.shape() == Shape::Imported;
        for (lane, is_rail) in
            rails.into_iter().map(|l| (l, true)).chain(others.into_iter().map(|l| (l, false)))
        {
            if readers.len() == most || !(is_rail || readers.is_empty()) {
                break;
            }
            match self.reader(key, lane, needs_adapter, offers) {
                Ok(reader) => readers.extend(reader),
                Err(why) => self.refuse_reads(key, Some(lane), &why),
            }
        }
        readers
    }

    fn reader(
        &mut self,
        key: Key,
        index: usize,
        needs_adapter: bool,
        mut offers: &[u8],
    ) -> Result<Option<Reader>> {
        let Some(lane) = self.lane(key, index).filter(|lane| lane.reads) else { return Ok(None) };
        let (path, mut offers) = (lane.path, std::iter::from_fn(|| Offer::take(&mut offers)));
        let Some(offer) = offers.find(|offer| offer.domain == path.peer_domain) else {
            return Ok(None);
        };
        if needs_adapter && !self.state.context.domains()[path.domain].is_adapter() {
            return Ok(None);
        }
        let link = self.lane_link(key, index)?;
        if !self.state.links.get(link).is_some_and(|link| link.proven) {
            return Ok(None);
        }
        let lanes = self.state.links.get_mut(key).and_then(|link| link.lanes.as_deref_mut());
        let kept = &mut lanes.ok_or(Status::NotConnected)?.all[index].keys;
        let unpacked = match offer.lasting.then(|| kept.get(offer.key)).flatten() {
            Some(known) => known.clone(),
            None => {
                let unpacked = Arc::new(
                    self.state.context.domains()[path.domain].inner.unpack_key(offer.key)?,
                );
                if offer.lasting {
                    if kept.len() == MAX_KEPT_KEYS {
                        kept.clear();
                    }
                    kept.insert(offer.key.into(), unpacked.clone());
                }
                unpacked
            }
        };
        let (domain, bandwidth, address) = (path.domain, path.bandwidth, offer.address);
        Ok(Some(Reader { link, domain, bandwidth, key: unpacked, address }))
    }

    /// Stops reading through one lane of a link, or through all.
    #[cold]
    fn refuse_reads(&mut self, key: Key, only: Option<usize>, why: &ucs::Error) {
        log!(Diag, "cannot read a peer's memory, so it will stream: {why}");
        let lanes = self.state.links.get_mut(key).and_then(|link| link.lanes.as_deref_mut());
        for (index, lane) in lanes.into_iter().flat_map(|lanes| &mut lanes.all).enumerate() {
            // The main lane is given up only if it is the one that cannot read.
            lane.reads &= only.map_or(index == 0 && !lane.path.is_network, |only| only != index);
        }
    }

    /// Queues the next step of a receive whose pieces have all ended.
    pub(crate) fn finish_reading(&mut self, key: Key, mut receive: Active) {
        let failure = receive.reprieve();
        // A sender that has closed has taken its buffer back, so what we read may be anything.
        // The pull then fails with the link.
        let link = self.state.links.get(key);
        let in_time =
            link.is_some_and(|link| self.interfaces[link.interface].check(link.endpoint).is_ok());
        match failure {
            None if in_time => return self.state.acknowledge(key, receive),
            // Too little locked memory, or a buffer that cannot be pinned, is this message's own.
            Some(why) if !matches!(why.status(), Status::Rejected | Status::Unreachable) => {
                log!(Diag, "cannot read a message, so it will be streamed: {why}");
            }
            Some(why) => self.refuse_reads(key, None, &why),
            None => {}
        }
        self.state.fall_back_to_stream(key, receive);
    }
}
