//! The table as text for people: each choice, and the reason for it.

use std::fmt;

use ucs::config::{Size, Value};

use super::{DELIVERIES, Delivery, Protocol, Row, Rows, SOURCES, Source, Table};
use crate::{Config, RmaScheme, RndvScheme};

/// The settings that take candidates out of the model.
pub(super) fn overrules(config: &Config, same_host: bool) -> Vec<String> {
    let threshold = if same_host { config.rndv_thresh.intra } else { config.rndv_thresh.inter };
    let settings = [
        (threshold.value().is_some(), "RNDV_THRESH", threshold.to_text()),
        (config.rndv_scheme != RndvScheme::Auto, "RNDV_SCHEME", config.rndv_scheme.to_text()),
        (config.zcopy_thresh.value().is_some(), "ZCOPY_THRESH", config.zcopy_thresh.to_text()),
        (config.rma_scheme != RmaScheme::Auto, "RMA_SCHEME", config.rma_scheme.to_text()),
    ];
    let changed = settings.into_iter().filter(|(is_changed, ..)| *is_changed);
    changed.map(|(_, name, value)| format!("UCX_{name}={value}")).collect()
}

impl Source {
    fn words(self) -> &'static str {
        match self {
            Self::Host => "ordinary memory",
            Self::Mappable => "library allocations",
            Self::Registered => "registered memory",
            Self::Imported => "imported memory",
            Self::Scattered => "scattered memory",
            Self::Packed => "generic datatypes and device memory",
        }
    }
}

impl Table {
    fn words(&self, protocol: Protocol, lane: usize) -> String {
        let (main, lane) = (&self.lanes[0].name, &self.lanes[lane].name);
        match protocol {
            Protocol::Eager => format!("eager over {main}"),
            Protocol::Stream => format!("rendezvous, streamed over {main}"),
            Protocol::Read(lane) => format!("rendezvous, read through {}", self.lanes[lane].name),
            Protocol::Software => format!("by the target's worker, over {main}"),
            Protocol::Copy => format!("copied through {lane}"),
            Protocol::Zcopy => format!("zero-copy through {lane}"),
        }
    }

    /// A line for each range of sizes.
    fn lines(&self, row: &Row, lane: usize) -> String {
        let mut text = String::new();
        for (sizes, protocol) in &row.ranges {
            // Not at the very start, where the two best cost the same.
            let size = sizes.start().saturating_mul(2).clamp(*sizes.start(), *sizes.end());
            let possible =
                row.candidates.iter().filter(|candidate| candidate.sizes.contains(&size));
            let (chosen, others): (Vec<_>, Vec<_>) = possible.partition(|c| c.choice == *protocol);
            let cost = chosen.first().map_or(0.0, |candidate| candidate.cost.at(size));
            let next = others.iter().min_by(|a, b| a.cost.at(size).total_cmp(&b.cost.at(size)));
            let reason = next.map_or("the only one possible".into(), |next| {
                let (rival, rivals_cost) = (self.words(next.choice, lane), next.cost.at(size));
                format!("{cost:.0} ns at {size} bytes, against {rivals_cost:.0} for {rival}")
            });
            let (start, end, how) =
                (sizes.start(), Size(*sizes.end()), self.words(*protocol, lane));
            text += &format!("  {start:>8}..{end:<8} {how} ({reason})\n");
        }
        text
    }

    /// Kinds of memory whose lines are the same share them.
    fn section(
        &self,
        f: &mut fmt::Formatter<'_>,
        title: &str,
        rows: &Rows,
        lane: usize,
    ) -> fmt::Result {
        let mut groups: Vec<(Vec<&str>, String)> = Vec::new();
        let can_import = self.lanes.iter().any(|lane| lane.domain.exports);
        for (row, source) in
            rows.iter().zip(SOURCES).filter(|&(_, s)| can_import || s != Source::Imported)
        {
            let lines = self.lines(row, lane);
            match groups.iter_mut().find(|(_, known)| *known == lines) {
                Some((sources, _)) => sources.push(source.words()),
                None => groups.push((vec![source.words()], lines)),
            }
        }
        groups
            .iter()
            .try_for_each(|(sources, lines)| write!(f, "{title} {}:\n{lines}", sources.join(", ")))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.overrules.is_empty() {
            writeln!(f, "limited by {}", self.overrules.join(", "))?;
        }
        for (rows, delivery) in self.messages.iter().zip(DELIVERIES) {
            match delivery {
                Delivery::Plain => self.section(f, "tag or active message from", rows, 0)?,
                Delivery::Synchronous => self.section(f, "synchronous tag from", rows, 0)?,
                Delivery::Announced => {}
            }
        }
        for (index, [puts, gets]) in self.transfers.iter().enumerate() {
            let lane = &self.lanes[index];
            if lane.capabilities.one_sided || index == 0 {
                self.section(f, &format!("put with a key for {}, from", lane.name), puts, index)?;
                self.section(f, &format!("get with a key for {}, to", lane.name), gets, index)?;
            }
        }
        writeln!(f, "any other put, get or atomic:\n  {}", self.words(Protocol::Software, 0))
    }
}
