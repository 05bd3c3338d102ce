//! Choosing a protocol for each size, from what the transports say that they cost.
//!
//! Each protocol that can serve an operation and a kind of memory gives a range of sizes and a
//! line of cost. The lower envelope of those lines is a row of the table.
#![allow(unreachable_pub, missing_docs)]

mod describe;
mod messages;
mod transfers;

use std::ops::RangeInclusive;
use std::rc::Rc;

pub(crate) use messages::zcopy_threshold;
use ucs::codec::Field;
use ucs::cost::{Candidate, Cost, lower_envelope};
use uct::{Capabilities, DomainAttributes};

use crate::Config;
use crate::wire::Eager;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// The payload follows the header at once.
    Eager,
    /// Rendezvous: the receiver asks for the payload, and the sender streams it.
    Stream,
    /// Rendezvous: the receiver reads the payload through the lane with this index.
    Read(usize),
    /// A put or get that the target's worker carries out.
    Software,
    /// One that the transport carries out, through its own buffers or straight from the caller's.
    Copy,
    Zcopy,
}

/// The datatype, memory type and registration state of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// One range of ordinary memory.
    Host,
    /// A range of a library allocation that local peers can map.
    Mappable,
    /// A range of any other mapping.
    Registered,
    Imported,
    Scattered,
    /// A generic datatype, or memory that only copies reach.
    Packed,
}

pub const SOURCES: [Source; 6] = {
    use Source::{Host, Imported, Mappable, Packed, Registered, Scattered};
    [Host, Mappable, Registered, Imported, Scattered, Packed]
};

/// What is asked of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Plain,
    Synchronous,
    /// Only its header may go until it is received.
    Announced,
}

pub const DELIVERIES: [Delivery; 3] = [Delivery::Plain, Delivery::Synchronous, Delivery::Announced];

/// What the model knows of a lane. The first carries the messages.
#[derive(Clone, Debug)]
pub struct LaneModel {
    pub name: String,
    pub capabilities: Capabilities,
    pub domain: DomainAttributes,
    /// What registering a buffer for one transfer costs.
    pub pin_ns: f64,
    pub is_network: bool,
    /// A rendezvous may be read through it.
    pub reads: bool,
}

/// The protocols of one operation on one kind of memory.
#[derive(Default)]
pub struct Row {
    pub candidates: Vec<Candidate<Protocol>>,
    pub ranges: Vec<(RangeInclusive<usize>, Protocol)>,
}

impl Row {
    /// Adds a candidate for the sizes from `start` up to but without `end`, unless that is the
    /// greatest.
    fn consider(&mut self, choice: Protocol, start: usize, end: usize, cost: Cost) {
        if start < end {
            let last = if end == usize::MAX { end } else { end - 1 };
            self.candidates.push(Candidate { choice, sizes: start..=last, cost });
        }
    }

    fn decided(mut self) -> Self {
        self.ranges = lower_envelope(&self.candidates);
        self
    }

    #[inline]
    fn select(&self, len: usize) -> Option<Protocol> {
        self.ranges.iter().find(|(sizes, _)| sizes.contains(&len)).map(|&(_, protocol)| protocol)
    }
}

type Rows = [Row; SOURCES.len()];

/// The protocols of one endpoint configuration.
pub struct Table {
    /// By [`Delivery`].
    pub messages: [Rows; DELIVERIES.len()],
    /// By lane, and then for puts and for gets.
    pub transfers: Vec<[Rows; 2]>,
    /// Shorter messages go eagerly in one copied frame, if their memory can be copied at all.
    pub inline_limit: usize,
    lanes: Vec<LaneModel>,
    /// The settings that have overruled the model.
    overrules: Vec<String>,
}

impl Table {
    pub fn new(lanes: Vec<LaneModel>, config: &Config, same_host: bool) -> Self {
        let model = messages::Model::new(&lanes, config, same_host);
        let messages = DELIVERIES.map(|delivery| SOURCES.map(|source| model.row(delivery, source)));
        let rows_of = |lane| {
            [false, true].map(|is_get| {
                SOURCES.map(|source| transfers::row(&lanes, lane, is_get, source, config))
            })
        };
        let eager_end = |(row, source): (&Row, Source)| match row.ranges.first() {
            Some((sizes, Protocol::Eager)) => sizes.end().saturating_add(1),
            _ if source == Source::Imported => usize::MAX,
            _ => 0,
        };
        let one_frame = (lanes[0].capabilities.am.copy.max - Eager::SIZE + 1).min(model.zcopy_from);
        let inline_limit =
            messages[0].iter().zip(SOURCES).map(eager_end).fold(one_frame, usize::min);
        let (transfers, overrules) =
            ((0..lanes.len()).map(rows_of).collect(), describe::overrules(config, same_host));
        Self { messages, transfers, inline_limit, lanes, overrules }
    }

    #[inline]
    pub fn message(&self, delivery: Delivery, source: Source, len: usize) -> Protocol {
        self.messages[delivery as usize][source as usize].select(len).unwrap_or(Protocol::Stream)
    }

    /// The protocol of a put or a get whose key serves on `lane`.
    #[inline]
    pub fn transfer(&self, lane: usize, is_get: bool, source: Source, len: usize) -> Protocol {
        let row = self.transfers.get(lane).map(|rows| &rows[usize::from(is_get)][source as usize]);
        row.and_then(|row| row.select(len)).unwrap_or(Protocol::Software)
    }
}

/// What determines a table: each lane's interface and whether it reads, and where the peer is.
pub(crate) type Configuration = (Vec<(usize, bool)>, bool);

/// Endpoints of the same configuration share one table.
pub(crate) type Tables = Vec<(Configuration, Rc<Table>)>;
