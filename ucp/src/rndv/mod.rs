//! Rendezvous: only a message's header travels until a receive has matched it.
//!
//! The sender announces the message, and may offer keys to its memory. The receiver takes those
//! that it can use, reads the payload and acknowledges. Or else it pulls the payload as a stream.
//! A read that fails becomes a pull.

mod offer;
mod read;
mod stream;

pub(crate) use stream::{stream, stripe};
use ucs::slab::Key;
use ucs::{Error, Status};

use crate::engine::{Outcome, Sequel, State, Step, Task, Violation};
use crate::wire::{Ack, Refused, status_from_wire};

/// Less than this for each rail is not worth striping.
const MIN_STRIPE: usize = 32 << 10;

/// Splits `len` bytes in proportion to `bandwidths`, at whole cache lines. Yields the start and
/// length of each share.
fn shares(
    len: usize,
    bandwidths: impl Iterator<Item = u32> + Clone,
) -> impl Iterator<Item = (usize, usize)> {
    let weights = bandwidths.map(|bandwidth| u128::from(bandwidth.max(1)));
    let total: u128 = weights.clone().sum();
    weights.scan((0, 0), move |(sum, start), weight| {
        *sum += weight;
        let end = if *sum == total { len } else { (len as u128 * *sum / total) as usize & !63 };
        Some((*start, end - std::mem::replace(start, end)))
    })
}

impl State {
    pub(crate) fn on_ack(&mut self, link: Key, Ack { sender }: Ack) -> Result<(), Violation> {
        let (name, waiting) = self.named(link, sender)?;
        match &mut waiting.request.step {
            Step::AwaitReceiver { .. } => self.finish_waiting(name),
            Step::Striped { acknowledged: acknowledged @ false } => {
                *acknowledged = true;
                let outcome = Outcome { result: Ok(()), tag: 0, len: 0 };
                self.work.schedule(Task::Continue(Sequel::Piece(name), outcome));
            }
            _ => return Err(Violation("acknowledges something that is no send")),
        }
        Ok(())
    }

    pub(crate) fn on_refused(
        &mut self,
        link: Key,
        Refused { name, status }: Refused,
    ) -> Result<(), Violation> {
        let ((name, waiting), status) = (self.named(link, name)?, status_from_wire(status));
        let error = match waiting.request.step {
            Step::AwaitReceiver { cancellable: false, .. } => Status::Canceled.into(),
            Step::AwaitData { .. } | Step::AwaitValue if waiting.is_served => {
                crate::rma::refusal(status)
            }
            Step::AwaitData { .. } if !waiting.striped => {
                Error::from(status).context("the sender could not pack the message")
            }
            _ => return Err(Violation("refuses something that was not asked")),
        };
        waiting.request.doom(error);
        self.finish_waiting(name);
        Ok(())
    }
}
