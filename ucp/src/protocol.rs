//! Choosing a protocol for each size of message, from what the transports say that they cost.

use std::fmt;
use std::ops::RangeInclusive;

use ucs::codec::Field;
use ucs::config::Size;
use ucs::cost::{Candidate, Cost, lower_envelope};
use uct::{Capabilities, Device};

use crate::wire::{Eager, EagerSync, MAX_HEADER};
use crate::{Config, RndvScheme};

/// What an eager message is expected to cost beyond its transfer: one in five arrives before its
/// receive and is copied again at 40 GB/s. This puts the thresholds where tag_lat and tag_bw
/// cross over between UCX_RNDV_THRESH=inf and 0.
const UNEXPECTED_COPY: Cost = Cost::new(0.0, 200.0);
/// The largest message sent eagerly unless the user says so. Unexpected ones take memory.
const MAX_AUTO_EAGER: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    /// The payload follows the tag at once.
    Eager,
    /// Rendezvous: the receiver asks for the payload, and the sender streams it.
    Stream,
    /// Rendezvous: the receiver reads the library allocation that holds the payload.
    GetMapped,
    /// Rendezvous: the receiver reads the payload, registered with this interface's domain.
    GetRegistered(usize),
}

/// What kind of memory a message is sent from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Contiguous,
    Allocated,
    Scattered,
}

/// An interface through which a peer could read our memory.
pub(crate) struct Reader<'a> {
    pub(crate) protocol: Protocol,
    pub(crate) device: &'a Device,
    pub(crate) cost: Cost,
}

type Ranges = Vec<(RangeInclusive<usize>, Protocol)>;

/// The protocols of one endpoint configuration.
pub(crate) struct Table {
    /// By whether the send is synchronous, then by [`Source`]. Each covers every size.
    ranges: [[Ranges; 3]; 2],
    /// Shorter messages go eagerly in one copied frame, whatever their memory.
    pub(crate) inline_limit: usize,
    description: String,
}

/// The size from which a frame is sent without a copy.
pub(crate) fn zcopy_threshold(lane: &Capabilities, config: &Config) -> usize {
    if lane.am.zcopy.max == 0 || lane.max_header < MAX_HEADER {
        return usize::MAX;
    }
    let modes = [(false, lane.am.copy), (true, lane.am.zcopy)].map(|(choice, mode)| Candidate {
        choice,
        sizes: 0..=usize::MAX,
        cost: mode.cost,
    });
    let modelled = || {
        let zcopy = lower_envelope(&modes).into_iter().find(|&(_, zcopy)| zcopy);
        zcopy.map_or(usize::MAX, |(sizes, _)| *sizes.start())
    };
    config.zcopy_thresh.value().map_or_else(modelled, |size| size.0).max(1)
}

struct Model<'a> {
    lane: &'a Capabilities,
    readers: &'a [Reader<'a>],
    scheme: RndvScheme,
    threshold: Option<usize>,
    zcopy_from: usize,
}

impl Model<'_> {
    fn ranges(&self, sync: bool, source: Source) -> Ranges {
        // Eager is possible below `eager_end`, and rendezvous from `rndv_start`. A synchronous
        // send waits for an answer anyway, so it is eager only within one frame.
        let one_frame = self.lane.am.copy.max - EagerSync::SIZE + 1;
        let eager_end = self.threshold.unwrap_or(MAX_AUTO_EAGER + 1);
        let eager_end = if sync { eager_end.min(one_frame) } else { eager_end };
        let rndv_start = if self.threshold.is_some() { eager_end } else { 0 };
        let one_way = Cost::fixed(self.lane.latency_ns + self.lane.am.copy.cost.fixed);

        let readers = self.readers.iter().filter(|reader| match source {
            _ if self.scheme == RndvScheme::Stream => false,
            Source::Contiguous => reader.protocol != Protocol::GetMapped,
            Source::Allocated => true,
            Source::Scattered => false,
        });
        let mut candidates = Vec::new();
        let mut consider = |choice, start: usize, end: usize, cost| {
            if start < end {
                let last = if end == usize::MAX { end } else { end - 1 };
                candidates.push(Candidate { choice, sizes: start..=last, cost });
            }
        };
        let may_stream = self.scheme != RndvScheme::Get || readers.clone().next().is_none();
        let am = self.lane.am;
        let modes = [(0, self.zcopy_from, am.copy), (self.zcopy_from, usize::MAX, am.zcopy)];
        for (start, end, mode) in modes {
            consider(Protocol::Eager, start, end.min(eager_end), mode.cost + UNEXPECTED_COPY);
            if may_stream {
                consider(Protocol::Stream, start.max(rndv_start), end, mode.cost + one_way * 2.0);
            }
        }
        for reader in readers {
            consider(reader.protocol, rndv_start, usize::MAX, reader.cost + one_way * 2.0);
        }
        lower_envelope(&candidates)
    }

    fn describe(&self, device: &Device, ranges: &Ranges) -> String {
        let line = |(sizes, protocol): &(RangeInclusive<usize>, Protocol)| {
            let reader = self.readers.iter().find(|reader| reader.protocol == *protocol);
            let how = match (protocol, reader) {
                (Protocol::Eager, _) => format!("eager over {device}"),
                (_, None) => format!("rendezvous, streamed over {device}"),
                (_, Some(reader)) => format!("rendezvous, read through {}", reader.device),
            };
            format!("  {:>8}..{:<8} {how}\n", sizes.start(), Size(*sizes.end()))
        };
        ranges.iter().map(line).collect()
    }
}

impl Table {
    pub(crate) fn new(
        (device, lane): (&Device, &Capabilities),
        readers: &[Reader<'_>],
        config: &Config,
        same_host: bool,
    ) -> Self {
        let threshold = if same_host { config.rndv_thresh.intra } else { config.rndv_thresh.inter };
        let model = Model {
            lane,
            readers,
            scheme: config.rndv_scheme,
            threshold: threshold.value().map(|size| size.0),
            zcopy_from: zcopy_threshold(lane, config),
        };
        let ranges = [false, true].map(|sync| {
            [Source::Contiguous, Source::Allocated, Source::Scattered]
                .map(|s| model.ranges(sync, s))
        });
        let eager_end = |ranges: &Ranges| match ranges.first() {
            Some((sizes, Protocol::Eager)) => sizes.end().saturating_add(1),
            _ => 0,
        };
        let one_frame = (lane.am.copy.max - Eager::SIZE + 1).min(model.zcopy_from);
        let inline_limit = ranges[0].iter().map(eager_end).fold(one_frame, usize::min);
        let titles = ["ordinary memory", "library allocations", "scattered memory"];
        let description = (titles.iter().zip(&ranges[0]))
            .map(|(title, ranges)| {
                format!("tag send from {title}:\n{}", model.describe(device, ranges))
            })
            .collect();
        Self { ranges, inline_limit, description }
    }

    #[inline]
    pub(crate) fn select(&self, sync: bool, source: Source, len: usize) -> Protocol {
        let ranges = &self.ranges[usize::from(sync)][source as usize];
        let found = ranges.iter().find(|(sizes, _)| len <= *sizes.end());
        found.map_or(Protocol::Stream, |&(_, protocol)| protocol)
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
