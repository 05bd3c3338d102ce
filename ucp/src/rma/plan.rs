//! Checking an operation on a peer's memory against its key, and choosing who carries it out.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::slab::Key;
use ucs::{Error, Result, Status, error, log};
use uct::{Access, Atomic, AtomicOps, Capabilities, IoVec, RegisterParams, Width};

use super::order::{MAIN, SIDE, SOFTWARE};
use crate::data::Shape;
use crate::engine::{Active, Engine, Link, Operation, Rma, Sent, Step};
use crate::memory::Unpacked;
use crate::protocol::Protocol;
use crate::wireup::Path;
use crate::{RemoteKey, RmaScheme};

/// A lane that has a key for an operation.
struct Choice {
    lane: usize,
    path: Path,
    native: Arc<uct::RemoteKey>,
}

fn offers(lane: &Capabilities, atomic: Atomic) -> bool {
    let offered = if atomic.width == Width::U32 { lane.atomics32 } else { lane.atomics64 };
    offered.contains(atomic.op.into())
}

fn is_owner(link: &Link, key: &Unpacked) -> bool {
    link.peer.as_ref().is_some_and(|peer| peer.card.identity.context == key.owner)
}

#[cold]
fn explain(status: Status, key: &Unpacked, address: u64, len: usize) -> Error {
    let (start, size) = (key.start, key.len);
    match status {
        Status::Rejected => error!(Rejected, "the key does not give the right to do that"),
        Status::OutOfRange => error!(
            OutOfRange,
            "{len} bytes at {address:#x} are not within the key's {size} bytes at {start:#x}"
        ),
        _ => error!(InvalidParam, "{address:#x} is not aligned to {len} bytes"),
    }
}

impl Engine {
    /// Starts an operation on `address`. A put or a get moves the request's `len` bytes.
    pub(crate) fn start_rma(
        &mut self,
        endpoint: Key,
        rma: Rma,
        (key, address): (&RemoteKey, u64),
        mut request: Active,
    ) {
        let (right, len) = match rma {
            Rma::Put => (Access::WRITE, request.len),
            Rma::Get => (Access::READ, request.len),
            Rma::Atomic(atomic) => (Access::ATOMIC, atomic.width as usize),
        };
        // Only the target knows where an offset from zero lies.
        let is_misaligned =
            right == Access::ATOMIC && key.0.start != 0 && !address.is_multiple_of(len as u64);
        let checked = if is_misaligned {
            Err(Status::InvalidParam)
        } else {
            key.0.check(right, address, len)
        };
        if let Err(status) = checked {
            return self.state.work.fail(request, explain(status, &key.0, address, len));
        }
        if !key.0.natives.is_empty() && key.0.reader != self.card.identity.context {
            return self
                .state
                .work
                .fail(request, error!(InvalidParam, "another context unpacked the key"));
        }
        if len == 0 {
            return self.state.work.finish(request);
        }
        (request.step, request.remote) = (Step::Rma(rma), address);
        request.hold().key = Some(key.0.clone());
        self.submit(endpoint, request);
    }

    /// Chooses the lane and the protocol of the operation whose turn it is.
    pub(crate) fn plan_rma(&mut self, link: Key, rma: Rma, request: &mut Operation) -> Sent {
        let key =
            request.hold().key.clone().expect("an operation on a peer's memory holds its key");
        let planned = match rma {
            Rma::Atomic(atomic) => self.plan_atomic(link, &key, atomic, request.remote),
            Rma::Put | Rma::Get => self.plan_transfer(link, &key, rma, request),
        };
        let (route, step, choice) = match planned {
            Ok(None) => (SOFTWARE, Step::Software(rma), None),
            Ok(Some((choice, step))) if choice.lane != 0 => (SIDE, step, Some(choice)),
            Ok(Some((choice, step))) => {
                (if choice.path.is_network { MAIN } else { 0 }, step, Some(choice))
            }
            Err(error) => {
                request.doom(error);
                return Sent::All;
            }
        };
        let is_answered = route == SOFTWARE && !matches!(rma, Rma::Put) && request.len > 0;
        if !self.admit(link, route, !is_answered) {
            return Sent::Stalled;
        }
        request.step = step;
        let Some(choice) = choice else {
            self.state.count_rma(link, None, rma, request.len);
            return Sent::Part;
        };
        request.hold().native = Some(choice.native);
        let lane = self.lane_link(link, choice.lane);
        // Mapped memory is mostly reached without a request, so a count would miss some.
        if let (Ok(lane), true) = (&lane, route != 0) {
            self.state.count_rma(link, Some(*lane), rma, request.len);
        }
        match lane {
            Ok(side) if side != link => return Sent::Aside(side),
            Ok(_) => {}
            // The lane is dead now, and the next plan passes it over.
            Err(_) => request.step = Step::Rma(rma),
        }
        Sent::Part
    }

    /// The best lane of a link that has a native key and is `wanted`.
    fn choose(
        &self,
        link: Key,
        key: &Unpacked,
        wanted: impl Fn(&Path, &Capabilities) -> bool,
    ) -> Option<Choice> {
        let link = self.state.links.get(link)?;
        let (lanes, is_owner) = (link.lanes.as_deref()?, is_owner(link, key));
        lanes.rma.iter().find_map(|&lane| {
            let path = Some(&lanes.all[lane]).filter(|lane| !lane.is_dead)?.path;
            // A local key leads to its owner's memory, whichever endpoint it is used on. And an
            // adapter's may name anything at all in another process, such as a restarted one.
            if !(is_owner || path.is_network && key.is_symmetric())
                || !wanted(&path, self.interfaces[path.interface].capabilities())
            {
                return None;
            }
            let mut natives = key.natives.iter();
            let native =
                natives.find(|n| (n.domain, n.peer_domain) == (path.domain, path.peer_domain))?;
            Some(Choice { lane, path, native: native.key.clone() })
        })
    }

    fn plan_transfer(
        &mut self,
        link: Key,
        key: &Unpacked,
        rma: Rma,
        request: &mut Operation,
    ) -> Result<Option<(Choice, Step)>> {
        let (is_get, context) = (matches!(rma, Rma::Get), &self.state.context);
        let is_allowed = context.config().rma_scheme == RmaScheme::Auto;
        let wanted = |path: &Path, _: &Capabilities| {
            is_allowed && (is_get || !context.domains()[path.domain].attributes.late_writes)
        };
        let Some(choice) = self.choose(link, key, wanted) else { return Ok(None) };
        let source = self.source_of(request, Access::empty());
        let table = &self.outlet(link).link.lanes.as_ref().expect("a lane was chosen").table;
        let zcopy = match table.transfer(choice.lane, is_get, source, request.len) {
            Protocol::Copy => false,
            Protocol::Zcopy => match self.pin_buffer(choice.path.domain, request, is_get) {
                Ok(()) => true,
                Err(why) => {
                    log!(Diag, "copying instead: {why}");
                    if is_get {
                        return Ok(None);
                    }
                    false
                }
            },
            _ => return Ok(None),
        };
        let address = key.translate(&choice.native, request.remote);
        Ok(Some((choice, Step::Native { rma, address, zcopy })))
    }

    fn plan_atomic(
        &self,
        link: Key,
        key: &Unpacked,
        atomic: Atomic,
        address: u64,
    ) -> Result<Option<(Choice, Step)>> {
        let native_step = |choice: Choice| {
            let address = key.translate(&choice.native, address);
            (choice, Step::Native { rma: Rma::Atomic(atomic), address, zcopy: false })
        };
        let Some(adapter) = key.atomics else {
            let is_allowed = self.state.context.config().rma_scheme == RmaScheme::Auto;
            let wanted = |_: &Path, lane: &Capabilities| {
                is_allowed && !lane.adapter_atomics && offers(lane, atomic)
            };
            return Ok(self.choose(link, key, wanted).map(native_step));
        };
        let wanted = |path: &Path, lane: &Capabilities| {
            path.peer_domain == adapter && lane.atomics64.contains(AtomicOps::COMPARE_SWAP)
        };
        let Some(choice) = self.choose(link, key, wanted) else {
            if !key.is_symmetric() && self.state.links.get(link).is_some_and(|l| !is_owner(l, key))
            {
                // The peer's worker refuses it, as it does any key that is not its own.
                return Ok(None);
            }
            return Err(error!(
                Unsupported,
                "an adapter makes this mapping's atomics, and no lane reaches it; its owner can \
                 set UCX_ATOMIC_MODE=cpu"
            ));
        };
        let address = key.translate(&choice.native, address);
        if !address.is_multiple_of(atomic.width as u64) {
            return Err(explain(Status::InvalidParam, key, address, atomic.width as usize));
        }
        // No adapter can compare and swap a word that is partly outside. Every peer leaves such a
        // half word to the processor, whatever its own adapter could do.
        let word = (address & !7).checked_sub(choice.native.start());
        if word.is_none_or(|word| word.saturating_add(8) > choice.native.size()) {
            return Ok(None);
        }
        if offers(self.interfaces[choice.path.interface].capabilities(), atomic) {
            return Ok(Some(native_step(choice)));
        }
        Ok(Some((choice, Step::Emulate { atomic, address, guess: 0 })))
    }

    /// Makes sure that the adapter of a domain, if it has one, can reach a request's buffer.
    pub(crate) fn pin_buffer(
        &self,
        index: usize,
        request: &mut Operation,
        writes: bool,
    ) -> Result<()> {
        let (domain, len) = (&self.state.context.domains()[index], request.len);
        if !domain.is_adapter() {
            return Ok(());
        }
        let (data, hold) = request.split();
        hold.pins.clear();
        match hold.mapping.as_deref() {
            Some(mapping) if mapping.region(index).is_some() => return Ok(()),
            _ if data.shape() == Shape::Imported => {
                return Err(error!(Unsupported, "the buffer was imported for another adapter"));
            }
            _ => {}
        }
        let memory = IoVec { len, ..data.range().ok_or(Status::Unsupported)? };
        let mut params = RegisterParams::from(Access::empty());
        params.local_write = writes;
        // SAFETY: the request keeps the pin, and drops it before it hands back the buffer.
        let pin = || unsafe { domain.pin(memory, params) };
        hold.pins.push(self.state.context.making_room(pin)?);
        Ok(())
    }
}
