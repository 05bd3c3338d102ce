//! What each protocol for a tagged or active message costs.

use ucs::codec::Field;
use ucs::cost::{Candidate, Cost, lower_envelope};
use uct::{Capabilities, DomainAttributes};

use super::{Delivery, LaneModel, Protocol, Row, Source};
use crate::wire::{EagerSync, MAX_HEADER};
use crate::{Config, RndvScheme};

/// What an eager message is expected to cost beyond its transfer: one in five arrives before its
/// receive and is copied again at 8 GB/s. This puts the thresholds where tag_lat and tag_bw
/// cross over between UCX_RNDV_THRESH=inf and 0.
const UNEXPECTED_COPY: Cost = Cost::with_bandwidth(0.0, 40.0);
/// What the two workers spend on a rendezvous: tag_lat with UCX_RNDV_THRESH=0, less the round trip.
const RENDEZVOUS_NS: f64 = 1500.0;
/// The largest message sent eagerly unless the user says so. Unexpected ones take memory.
const MAX_AUTO_EAGER: usize = 256 << 10;

/// The size from which a frame is sent without a copy. An adapter's frames are too short to be
/// worth a registration.
pub(crate) fn zcopy_threshold(
    lane: &Capabilities,
    domain: &DomainAttributes,
    config: &Config,
) -> usize {
    if lane.am.zcopy.max == 0 || lane.max_header < MAX_HEADER || domain.local_keys {
        return usize::MAX;
    }
    let modes = [(false, lane.am.copy), (true, lane.am.zcopy)];
    let modes =
        modes.map(|(choice, mode)| Candidate { choice, sizes: 0..=usize::MAX, cost: mode.cost });
    let modelled = || {
        let zcopy = lower_envelope(&modes).into_iter().find(|&(_, zcopy)| zcopy);
        zcopy.map_or(usize::MAX, |(sizes, _)| *sizes.start())
    };
    config.zcopy_thresh.value().map_or_else(modelled, |size| size.0).max(1)
}

pub(super) struct Model<'a> {
    lanes: &'a [LaneModel],
    scheme: RndvScheme,
    threshold: Option<usize>,
    pub(super) zcopy_from: usize,
}

impl<'a> Model<'a> {
    pub(super) fn new(lanes: &'a [LaneModel], config: &Config, same_host: bool) -> Self {
        let threshold = if same_host { config.rndv_thresh.intra } else { config.rndv_thresh.inter };
        Self {
            lanes,
            scheme: config.rndv_scheme,
            threshold: threshold.value().map(|size| size.0),
            zcopy_from: zcopy_threshold(&lanes[0].capabilities, &lanes[0].domain, config),
        }
    }

    /// What it costs the peer to read `source` through a lane, if it can.
    fn read_cost(&self, index: usize, source: Source) -> Option<Cost> {
        let lane = Some(&self.lanes[index])
            .filter(|lane| lane.reads && self.scheme != RndvScheme::Stream)?;
        let registration = match source {
            // The key of a mapping is not revoked when a send fails. Only the connection that
            // carried the offer can tell the reader that it read in time.
            Source::Mappable if lane.domain.mappable && index == 0 => 0.0,
            Source::Mappable | Source::Registered if lane.domain.registers => 0.0,
            Source::Imported if lane.domain.exports => 0.0,
            Source::Host if lane.domain.registers => lane.pin_ns,
            _ => return None,
        };
        Some(lane.capabilities.get.zcopy.cost + Cost::fixed(registration))
    }

    pub(super) fn row(&self, delivery: Delivery, source: Source) -> Row {
        // Eager is possible below `eager_end`, and rendezvous from `rndv_start`. A synchronous
        // send waits for an answer anyway, so it is eager only within one frame.
        let (main, limit) =
            (&self.lanes[0].capabilities, self.threshold.unwrap_or(MAX_AUTO_EAGER + 1));
        let eager_end = match delivery {
            _ if source == Source::Imported => 0,
            Delivery::Plain => limit,
            Delivery::Synchronous => limit.min(main.am.copy.max - EagerSync::SIZE + 1),
            Delivery::Announced => 0,
        };
        let rndv_start = if self.threshold.is_some() { eager_end } else { 0 };
        let round_trip =
            Cost::fixed(RENDEZVOUS_NS + 2.0 * (main.latency_ns + main.am.copy.cost.fixed));
        let reads =
            (0..self.lanes.len()).filter_map(|lane| Some((lane, self.read_cost(lane, source)?)));
        let must_read = self.scheme == RndvScheme::Get || source == Source::Imported;
        let may_stream = !must_read || reads.clone().next().is_none();

        let mut row = Row::default();
        let zcopy_from = if source == Source::Packed { usize::MAX } else { self.zcopy_from };
        // A long copy is cut into frames, each with its own fixed cost.
        let per_frame = main.am.copy.cost.fixed / main.am.copy.max as f64;
        let copy = main.am.copy.cost + Cost { fixed: 0.0, per_byte: per_frame };
        for (start, end, cost) in
            [(0, zcopy_from, copy), (zcopy_from, usize::MAX, main.am.zcopy.cost)]
        {
            row.consider(Protocol::Eager, start, end.min(eager_end), cost + UNEXPECTED_COPY);
            if may_stream {
                row.consider(Protocol::Stream, start.max(rndv_start), end, cost + round_trip);
            }
        }
        for (lane, cost) in reads {
            row.consider(Protocol::Read(lane), rndv_start, usize::MAX, cost + round_trip);
        }
        row.decided()
    }
}
