//! Put, get and atomics: by a transport where one can, and otherwise by the target's worker.

mod direct;
mod native;
mod order;
mod plan;
mod software;

pub(crate) use native::MAX_COPY;
pub(crate) use order::Order;
pub(crate) use software::{MAX_QUERIES, refusal};
use uct::Width;

use crate::engine::Operation;

/// Puts the previous value of an atomic in the request's buffer, if it has one.
fn store_previous(request: &mut Operation, previous: u64) {
    if request.len == Width::U32 as usize {
        request.unpack(0, &(previous as u32).to_ne_bytes());
    } else {
        request.unpack(0, &previous.to_ne_bytes());
    }
}
