//! What each protocol for a put or a get costs.

use ucs::cost::Cost;

use super::{LaneModel, Protocol, Row, Source};
use crate::rma::MAX_COPY;
use crate::{Config, RmaScheme};

/// The copy between the caller's buffer and the transport's.
const STAGING: Cost = Cost::with_bandwidth(5.0, 40.0);

/// The row for a key that serves on the lane with this `index`. What no candidate covers is left
/// to the target's worker.
pub(super) fn row(
    lanes: &[LaneModel],
    index: usize,
    is_get: bool,
    source: Source,
    config: &Config,
) -> Row {
    let (main, lane, mut row) = (&lanes[0].capabilities, &lanes[index], Row::default());
    let modes = if is_get { lane.capabilities.get } else { lane.capabilities.put };
    let is_native = lane.capabilities.one_sided
        && config.rma_scheme == RmaScheme::Auto
        && (is_get || !lane.domain.late_writes);
    let is_adapter = lane.domain.local_keys;

    let registration = match source {
        _ if !is_native || modes.zcopy.max == 0 => None,
        Source::Host if is_adapter => Some(lane.pin_ns),
        Source::Host | Source::Mappable | Source::Registered => Some(0.0),
        Source::Imported => lane.domain.exports.then_some(0.0),
        Source::Scattered => (!is_adapter).then_some(0.0),
        Source::Packed => None,
    };
    let forced = config.zcopy_thresh.value().map(|size| size.0);
    let forced = forced.filter(|_| registration.is_some() && source != Source::Imported);
    if is_native && modes.copy.max > 0 && source != Source::Imported {
        // A copied get that completes later must be one operation.
        let end =
            if is_get && lane.is_network { modes.copy.max.min(MAX_COPY) + 1 } else { usize::MAX };
        let per_frame =
            Cost { fixed: 0.0, per_byte: modes.copy.cost.fixed / modes.copy.max as f64 };
        let cost = modes.copy.cost + STAGING + per_frame;
        row.consider(Protocol::Copy, 0, end.min(forced.unwrap_or(usize::MAX)), cost);
    }
    if let Some(registration) = registration {
        let start = row.candidates.first().filter(|_| forced.is_some());
        let start = start.map_or(0, |copy| copy.sizes.end().saturating_add(1));
        row.consider(
            Protocol::Zcopy,
            start,
            usize::MAX,
            modes.zcopy.cost + Cost::fixed(registration),
        );
    }
    // Needing nothing of the target is worth more than the model can say. Only a lane that costs
    // a system call each time has to compete.
    if row.candidates.is_empty() || index > 0 && !is_adapter && source != Source::Imported {
        let one_way = main.am.copy.cost + Cost::fixed(main.latency_ns);
        let back = Cost::fixed(if is_get { one_way.fixed } else { 0.0 });
        // The target copies while it could compute, so its time counts too.
        let served = Cost { fixed: 0.0, per_byte: one_way.per_byte };
        row.consider(Protocol::Software, 0, usize::MAX, one_way + back + served);
    }
    row.decided()
}
