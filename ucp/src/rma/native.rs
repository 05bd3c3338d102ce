//! Operations that a transport carries out by itself, and atomics built from compare-swap.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::slab::Key;
use uct::{Atomic, AtomicOp, Segments, Started, Ticket, Width};

use super::store_previous;
use crate::engine::{Engine, Line, Operation, Rma, Sent, State, Step, Task};

/// The most bytes in one operation, which for a copy by the processor delays all else.
const MAX_ZCOPY: usize = 16 << 20;
pub(crate) const MAX_COPY: usize = 64 << 10;

/// Where the word that `atomic` changes at `address` lies in its aligned 64 bits: a shift and a mask.
fn field(atomic: Atomic, address: u64) -> (u64, u64) {
    match atomic.width {
        Width::U64 => (0, u64::MAX),
        Width::U32 => {
            ((address & 4 ^ if cfg!(target_endian = "big") { 4 } else { 0 }) * 8, u32::MAX.into())
        }
    }
}

/// What `atomic` makes of the aligned 64 bits `word`.
fn apply(atomic: Atomic, address: u64, word: u64) -> u64 {
    let (shift, mask) = field(atomic, address);
    let (old, operand) = (word >> shift & mask, atomic.operand);
    let new = match atomic.op {
        AtomicOp::Add => old.wrapping_add(operand),
        AtomicOp::And => old & operand,
        AtomicOp::Or => old | operand,
        AtomicOp::Xor => old ^ operand,
        AtomicOp::CompareSwap { expected } if expected & mask != old => old,
        AtomicOp::Swap | AtomicOp::CompareSwap { .. } => operand,
    };
    word & !(mask << shift) | (new & mask) << shift
}

/// Takes what a fetching atomic has found, and says whether the request is done.
fn take_previous(request: &mut Operation, found: u64) -> bool {
    let Step::Emulate { atomic, address, guess } = request.step else {
        store_previous(request, found);
        return true;
    };
    // An operation that changes nothing has, in effect, been applied by reading.
    let is_done = found == guess || apply(atomic, address, found) == found;
    if is_done {
        store_previous(request, found >> field(atomic, address).0);
    } else {
        request.step = Step::Emulate { atomic, address, guess: found };
    }
    is_done
}

impl Engine {
    /// Gives the transport of link `key` the next part of a request.
    pub(crate) fn issue_native(
        &mut self,
        key: Key,
        request: &mut Operation,
    ) -> Result<Sent, Status> {
        let status = match self.issue(key, request) {
            Err(status @ (Status::NoResource | Status::NotConnected)) => return Err(status),
            Err(status) => status,
            sent => return sent,
        };
        let owner = self.outlet(key).link.owner.filter(|_| request.endpoint.is_some());
        if let (
            Some(owner),
            Status::Unreachable,
            Step::Native { rma: rma @ (Rma::Put | Rma::Get), .. },
        ) = (owner, status, request.step)
        {
            // The system has withdrawn its permission, and the target's worker needs none.
            self.abandon_lane(owner, key);
            (request.step, request.offset) = (Step::Software(rma), 0);
            return Ok(Sent::Back(owner));
        }
        request.doom(match status {
            Status::InvalidAddress => super::refusal(status),
            status => request.data.cause(status),
        });
        Ok(Sent::All)
    }

    fn issue(&mut self, key: Key, request: &mut Operation) -> Result<Sent, Status> {
        let link = self.state.links.get_mut(key).expect("the link is transmitting");
        let (interface, endpoint) = (&mut self.interfaces[link.interface], link.endpoint);
        let (step, offset, left) = (request.step, request.offset, request.len - request.offset);
        let (data, hold) = request.split();
        let native = hold.native.as_deref().expect("a native operation holds its key");
        let mut found = 0;
        let (rma, address, zcopy) = match step {
            Step::Native { rma, address, zcopy } => {
                (rma, address.wrapping_add(offset as u64), zcopy)
            }
            Step::Emulate { atomic, address, guess } => {
                let (op, operand) =
                    (AtomicOp::CompareSwap { expected: guess }, apply(atomic, address, guess));
                (Rma::Atomic(Atomic { op, width: Width::U64, operand }), address & !7, false)
            }
            _ => unreachable!("only native operations are issued"),
        };
        let (lane, is_emulated) = (interface.capabilities(), matches!(step, Step::Emulate { .. }));
        let modes = if matches!(rma, Rma::Get) { lane.get } else { lane.put };
        let scratch = &mut self.scratch[0];

        let (started, moved) = match rma {
            Rma::Atomic(atomic) if left == 0 && !is_emulated => {
                (interface.atomic_post(endpoint, atomic, native, address)?, 0)
            }
            Rma::Atomic(atomic) => {
                let started =
                    interface.atomic_fetch(endpoint, atomic, native, address, &mut found)?;
                if started == Started::Done && !take_previous(request, found) {
                    return Ok(Sent::Part);
                }
                // What follows must not overtake a second try.
                link.order.held |= is_emulated && started != Started::Done;
                request.track(started);
                return Ok(Sent::All);
            }
            Rma::Put | Rma::Get if zcopy => {
                let len = left.min(modes.zcopy.max).min(MAX_ZCOPY);
                let ranges = match data.range() {
                    Some(mut range) => {
                        range.split_to(offset);
                        [range.split_to(len)].into_iter().collect()
                    }
                    None => data.segments(offset, len, lane.max_iov),
                };
                let domain = self.ports[link.interface].domain;
                let mapped = hold.mapping.as_deref().and_then(|mapping| mapping.region(domain));
                let region = hold.pins.first().map(|pin| pin.region()).or(mapped);
                let keys = [region.map(|region| region.local_key()).unwrap_or_default()];
                let segments = Segments::registered(&ranges, &keys);
                // SAFETY: the request finishes only when its ticket has completed, or in
                // `end_link`, which closes the endpoint first.
                let started = unsafe {
                    match rma {
                        Rma::Put => interface.put_zcopy(endpoint, segments, native, address),
                        _ => interface.get_zcopy(endpoint, segments, native, address),
                    }
                };
                (started?, uct::IoVec::total_len(&ranges))
            }
            Rma::Put => {
                scratch.resize(left.min(modes.copy.max).min(MAX_COPY), 0);
                let len = data.pack(offset, scratch)?;
                (interface.put(endpoint, &scratch[..len], native, address)?, len)
            }
            Rma::Get => {
                scratch.resize(left.min(modes.copy.max).min(MAX_COPY), 0);
                let started = interface.get(endpoint, scratch, native, address)?;
                if started == Started::Done {
                    request.unpack(offset, scratch);
                }
                (started, scratch.len())
            }
        };
        request.track(started);
        request.offset += moved;
        Ok(if request.offset == request.len { Sent::All } else { Sent::Part })
    }
}

impl State {
    /// The result of a pending get or atomic, each of which is one transport operation.
    pub(crate) fn on_fetched_natively(&mut self, key: Key, ticket: Ticket, data: &[u8]) {
        while let Some(link) = self.links.get_mut(key)
            && let Some(mut request) = link.in_flight.pop_if(|request| request.ticket <= ticket)
        {
            match (request.step, data.try_into()) {
                (Step::Native { rma: Rma::Get, zcopy: false, .. }, _) => request.unpack(0, data),
                (Step::Native { rma: Rma::Atomic(_), .. }, Ok(found)) if request.len > 0 => {
                    take_previous(&mut request, u64::from_le_bytes(found));
                }
                (Step::Emulate { .. }, Ok(found)) => {
                    link.order.held = false;
                    self.work.schedule(Task::Transmit(key));
                    if !take_previous(&mut request, u64::from_le_bytes(found)) {
                        return link.edit(Line::Rma, |queue| queue.push_front(request));
                    }
                }
                // It came before, and so has completed.
                _ => {
                    self.work.finish(request);
                    continue;
                }
            }
            link.advances += 1;
            if link.holders == 0 || !link.closers.is_empty() {
                self.work.schedule(Task::Transmit(key));
            }
            return self.work.finish(request);
        }
    }
}
