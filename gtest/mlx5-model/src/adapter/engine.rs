//! Executing work requests, each queue's in order.
//!
//! Nothing here reads a clock. Where hardware would retry and then succeed, the queue waits for as
//! long as it takes; where hardware would retry in vain, the request fails at once.

use super::completions::{Completion, Side, Syndrome};
use super::dma::{self, CopyFault, Extent, Fault, Source};
use super::events::Event;
use super::queue_pairs::atomic_mode;
use super::{Adapter, Line};
use crate::port::{LOG_MAX_MESSAGE, MTU};
use crate::protocol::{Atomic, Buffer, Change, Id, Operation, Path, Piece, Place, QpState};
use crate::protocol::{Receive, Work, access};

const RETRY_FOR_EVER: u8 = 7;

enum Stop<'a> {
    Wait,
    Fail(Syndrome, &'a str),
}

type Step<T> = Result<T, Stop<'static>>;

/// What a read or an atomic brought back for the completion to carry, if anything.
type Response = Option<Vec<u8>>;

const PEER_GONE: Stop = Stop::Fail(Syndrome::RetryExceeded, "the peer's process is gone");
const UNMAPPED: &str = "the memory is not mapped";

fn require(condition: bool, syndrome: Syndrome, otherwise: &'static str) -> Step<()> {
    if condition { Ok(()) } else { Err(Stop::Fail(syndrome, otherwise)) }
}

fn length_of(work: &Work) -> u64 {
    let length = |piece: &Piece| match piece {
        Piece::Inline(bytes) => bytes.len() as u64,
        Piece::Keyed(buffer) => buffer.length,
    };
    work.data.iter().map(length).sum()
}

impl Change {
    fn apply(self, old: u64) -> u64 {
        match self {
            Self::Add { addend, boundaries } => {
                (old & !boundaries).wrapping_add(addend & !boundaries) ^ (old ^ addend) & boundaries
            }
            Self::Swap { swap, compare, swap_mask, compare_mask } => {
                let equal = (old ^ compare) & compare_mask == 0;
                if equal { old & !swap_mask | swap & swap_mask } else { old }
            }
        }
    }
}

impl Adapter {
    /// Runs every queue until it is empty or must wait.
    pub(super) fn run(&mut self) {
        loop {
            // One queue's failure can end another's wait.
            let before = self.busy.len();
            for id in self.busy.clone() {
                if self.run_queue(id) {
                    self.busy.remove(&id);
                }
            }
            if self.busy.len() == before {
                return;
            }
        }
    }

    /// Says whether the queue is now empty.
    fn run_queue(&mut self, id: Id) -> bool {
        while let Some(work) = self.qp(id).pending.pop_front() {
            let outcome = match self.qps[&id].attributes.state {
                QpState::Error => Err(Stop::Fail(Syndrome::Flushed, "flushed")),
                _ if self.context_of(id).held => Err(Stop::Wait),
                _ => self.execute(id, &work),
            };
            let side = Side::Requester { opcode: work.opcode, sequence: work.sequence };
            let completion = Completion { qp: id, id: work.id, side, ..Completion::default() };
            match outcome {
                Ok(scattered) if work.signalled => {
                    self.complete(&Completion {
                        length: length_of(&work) as u32,
                        scattered,
                        ..completion
                    });
                }
                Ok(_) => {}
                Err(Stop::Wait) => {
                    self.qp(id).pending.push_front(work);
                    return false;
                }
                Err(Stop::Fail(syndrome, reason)) => {
                    self.log(self.objects[&id].context, || {
                        let mut line = Line::new("ERROR").field("qpn", id).field("wr_id", work.id);
                        line.add("syndrome", syndrome as u8).text("reason", reason);
                        line
                    });
                    self.complete(&Completion { error: Some(syndrome), ..completion });
                    self.fail_qp(id, None);
                }
            }
        }
        true
    }

    fn execute<'a>(&mut self, id: Id, work: &'a Work) -> Result<Response, Stop<'a>> {
        let length = length_of(work);
        require(length <= 1 << LOG_MAX_MESSAGE, Syndrome::LocalLength, "the message is too long")?;
        let unbindable = |reason| Stop::Fail(Syndrome::Bind, reason);
        match work.operation {
            Operation::Nop => {}
            Operation::Malformed { ref reason } => {
                return Err(Stop::Fail(Syndrome::LocalOperation, reason));
            }
            Operation::Bind { key, new_key, target, access } => {
                let binding = Some((new_key as u8, target, access));
                self.rebind(self.domain(id), key, binding).map_err(unbindable)?;
            }
            Operation::Invalidate { key } => {
                self.rebind(self.domain(id), key, None).map_err(unbindable)?;
            }
            Operation::Datagram { immediate, path, qp, qkey } => {
                require(length <= MTU, Syndrome::LocalLength, "the datagram exceeds the MTU")?;
                self.send_datagram(id, work, immediate, (path, qp, qkey))?;
            }
            Operation::Send { immediate } => {
                let (sources, peer) = (self.sources(id, work)?, self.peer(id)?);
                let receive = self.take_receive(id, peer)?;
                let arrival = self.arrival(id, peer, work, immediate);
                self.deliver(&sources, &receive, arrival)?;
            }
            Operation::Write { remote, immediate } => self.write(id, work, remote, immediate)?,
            Operation::Read { remote } => {
                let (targets, peer) = (self.targets(id, work)?, self.peer(id)?);
                let extents = self.remote(peer, remote, length, access::REMOTE_READ)?;
                let sources: Vec<_> = extents.into_iter().map(Source::Memory).collect();
                return self.respond(id, peer, work, &sources, &targets);
            }
            Operation::Atomic { remote, atomic } => return self.atomic(id, work, remote, atomic),
        }
        Ok(None)
    }

    /// The function and the protection domain in which a queue pair's keys are looked up.
    fn domain(&self, id: Id) -> (u16, Id) {
        (self.context_of(id).settings.vhca, self.qps[&id].shape.pd)
    }

    fn local(&self, id: Id, buffer: Buffer, right: u32) -> Step<Vec<Extent>> {
        let mut extents = Vec::new();
        let resolved = self.keys.resolve(self.domain(id), buffer, right, &mut extents);
        resolved.map_err(|reason| Stop::Fail(Syndrome::LocalProtection, reason))?;
        Ok(extents)
    }

    fn sources<'a>(&self, id: Id, work: &'a Work) -> Step<Vec<Source<'a>>> {
        let mut sources = Vec::new();
        for piece in &work.data {
            match piece {
                Piece::Inline(bytes) => sources.push(Source::Bytes(bytes)),
                Piece::Keyed(buffer) => sources.extend(
                    self.local(id, *buffer, access::LOCAL_READ)?.into_iter().map(Source::Memory),
                ),
            }
        }
        Ok(sources)
    }

    fn targets(&self, id: Id, work: &Work) -> Step<Vec<Extent>> {
        let mut targets = Vec::new();
        for piece in &work.data {
            let Piece::Keyed(buffer) = piece else {
                return Err(Stop::Fail(Syndrome::LocalOperation, "a response cannot be inline"));
            };
            targets.extend(self.local(id, *buffer, access::LOCAL_WRITE)?);
        }
        Ok(targets)
    }

    /// The queue pair at the end of `path`.
    fn reach(&self, from: Id, path: Path, to: Id) -> Option<Id> {
        let roce = self.context_of(from).settings.roce;
        let alike = self.qps.get(&to)?.shape.datagram == self.qps[&from].shape.datagram;
        (alike && path.arrives(roce) && self.context_of(to).settings.roce == roce).then_some(to)
    }

    fn peer(&self, id: Id) -> Step<Id> {
        let lost = Syndrome::RetryExceeded;
        let own = self.qps[&id].attributes;
        let peer =
            self.reach(id, own.path, own.peer).ok_or(Stop::Fail(lost, "no peer is there"))?;
        let (qp, theirs) = (&self.qps[&peer], self.qps[&peer].attributes);
        if !qp.was_connected && theirs.state != QpState::Error {
            return Err(Stop::Wait);
        }
        require(qp.can_receive(), lost, "the peer's queue pair has failed")?;
        let answers = self.reach(peer, theirs.path, theirs.peer) == Some(id);
        require(answers, lost, "the peer answers to another queue pair")?;
        require(theirs.receive_psn == own.send_psn, lost, "the sequence numbers differ")?;
        require(theirs.mtu == own.mtu, Syndrome::InvalidRequest, "the MTUs differ")?;
        Ok(peer)
    }

    /// A responder that refuses a request fails too.
    fn refuse(&mut self, peer: Id, syndrome: Syndrome, reason: &'static str) -> Stop<'static> {
        let invalid = syndrome == Syndrome::InvalidRequest;
        self.fail_qp(
            peer,
            Some(if invalid { Event::InvalidRequest } else { Event::AccessViolation }),
        );
        Stop::Fail(syndrome, reason)
    }

    fn remote_fault(&mut self, peer: Id, fault: Fault) -> Stop<'static> {
        match fault {
            Fault::ProcessGone => PEER_GONE,
            Fault::Unmapped => self.refuse(peer, Syndrome::RemoteAccess, UNMAPPED),
        }
    }

    fn remote(&mut self, peer: Id, place: Place, length: u64, right: u32) -> Step<Vec<Extent>> {
        if self.qps[&peer].attributes.access & right == 0 {
            return Err(self.refuse(
                peer,
                Syndrome::RemoteAccess,
                "the queue pair lacks the right",
            ));
        }
        let mut extents = Vec::new();
        match self.keys.resolve(self.domain(peer), Buffer { place, length }, right, &mut extents) {
            Ok(()) => Ok(extents),
            Err(reason) => Err(self.refuse(peer, Syndrome::RemoteAccess, reason)),
        }
    }

    fn write(&mut self, id: Id, work: &Work, remote: Place, immediate: Option<u32>) -> Step<()> {
        let (sources, peer) = (self.sources(id, work)?, self.peer(id)?);
        let targets = self.remote(peer, remote, length_of(work), access::REMOTE_WRITE)?;
        let receive = immediate.map(|_| self.take_receive(id, peer)).transpose()?;
        dma::copy(&sources, &targets).map_err(|fault| match fault {
            CopyFault::Reading(_) => Stop::Fail(Syndrome::LocalProtection, UNMAPPED),
            CopyFault::Writing(fault) => self.remote_fault(peer, fault),
        })?;
        if let Some(receive) = receive {
            let arrival = self.arrival(id, peer, work, immediate);
            self.complete(&Completion { id: receive.id, side: Side::Written, ..arrival });
        }
        Ok(())
    }

    fn respond(
        &mut self,
        id: Id,
        peer: Id,
        work: &Work,
        sources: &[Source],
        targets: &[Extent],
    ) -> Step<Response> {
        if work.signalled && (1..=self.qps[&id].scatter.0).contains(&length_of(work)) {
            return dma::gather(sources).map(Some).map_err(|fault| self.remote_fault(peer, fault));
        }
        dma::copy(sources, targets).map_err(|fault| match fault {
            CopyFault::Reading(fault) => self.remote_fault(peer, fault),
            CopyFault::Writing(_) => Stop::Fail(Syndrome::LocalProtection, UNMAPPED),
        })?;
        Ok(None)
    }

    /// Atomic with respect to the adapter only, as on hardware. Memory is in host order.
    fn atomic(&mut self, id: Id, work: &Work, remote: Place, atomic: Atomic) -> Step<Response> {
        let settings = &self.context_of(id).settings;
        let supported = settings.atomics && (settings.masked_atomics || !atomic.masked);
        let (size, host_endian) =
            (u64::from(atomic.size), settings.host_endian && atomic.size == 8);
        require(supported, Syndrome::LocalOperation, "the atomic is not supported")?;
        require(length_of(work) == size, Syndrome::LocalLength, "the reply has another size")?;
        let (targets, peer) = (self.targets(id, work)?, self.peer(id)?);
        let mode = match (atomic.masked, size) {
            (false, _) => atomic_mode::PLAIN,
            (true, 8) => atomic_mode::MASKED_8_BYTES,
            (true, _) => atomic_mode::MASKED,
        };
        if self.qps[&peer].atomic_mode < mode {
            return Err(self.refuse(
                peer,
                Syndrome::InvalidRequest,
                "beyond the peer's atomic_mode",
            ));
        }
        if !remote.address.is_multiple_of(size) {
            return Err(self.refuse(peer, Syndrome::InvalidRequest, "a misaligned atomic"));
        }
        let Extent { pid, address, .. } = self.remote(peer, remote, size, access::ATOMIC)?[0];
        let (mut bytes, size) = ([0; 8], size as usize);
        dma::read(pid, address, &mut bytes[..size]).map_err(|it| self.remote_fault(peer, it))?;
        let old = u64::from_le_bytes(bytes);
        let new = atomic.change.apply(old);
        if new != old {
            let written = dma::write(pid, address, &new.to_le_bytes()[..size]);
            written.map_err(|fault| self.remote_fault(peer, fault))?;
        }
        if !host_endian {
            bytes[..size].reverse();
        }
        self.respond(id, peer, work, &[Source::Bytes(&bytes[..size])], &targets)
    }

    fn next_receive(&mut self, qp: Id) -> Option<Receive> {
        self.receive_queues.get_mut(&self.qps[&qp].shape.shared_queue.unwrap_or(qp))?.take()
    }

    fn take_receive(&mut self, id: Id, peer: Id) -> Step<Receive> {
        self.next_receive(peer).ok_or(match self.qps[&id].attributes.rnr_retry {
            RETRY_FOR_EVER => Stop::Wait,
            _ => Stop::Fail(Syndrome::RnrRetryExceeded, "the peer has posted no receive"),
        })
    }

    fn arrival(&self, source: Id, qp: Id, work: &Work, immediate: Option<u32>) -> Completion {
        let (length, solicited) = (length_of(work) as u32, work.solicited);
        Completion { qp, source, length, immediate, solicited, ..Completion::default() }
    }

    /// Fills a receive and completes it. An error is the one that a reliable sender would see.
    fn deliver(&mut self, sources: &[Source], receive: &Receive, arrival: Completion) -> Step<()> {
        let mut arrival = Completion { id: receive.id, ..arrival };
        let (local, seen, reason) = match self.place(sources, receive, &mut arrival) {
            Ok(()) => {
                self.complete(&arrival);
                return Ok(());
            }
            Err(Misplaced::TooLong) => {
                (Syndrome::LocalLength, Syndrome::InvalidRequest, "the receive is too short")
            }
            Err(Misplaced::Protected(reason)) => {
                (Syndrome::LocalProtection, Syndrome::RemoteOperation, reason)
            }
            Err(Misplaced::Copy(CopyFault::Writing(Fault::ProcessGone))) => return Err(PEER_GONE),
            Err(Misplaced::Copy(CopyFault::Writing(Fault::Unmapped))) => {
                (Syndrome::LocalProtection, Syndrome::RemoteOperation, UNMAPPED)
            }
            Err(Misplaced::Copy(CopyFault::Reading(_))) => {
                (Syndrome::Flushed, Syndrome::LocalProtection, UNMAPPED)
            }
        };
        self.complete(&Completion { error: Some(local), ..arrival });
        self.fail_qp(arrival.qp, None);
        Err(Stop::Fail(seen, reason))
    }

    fn place(
        &self,
        sources: &[Source],
        receive: &Receive,
        arrival: &mut Completion,
    ) -> Result<(), Misplaced> {
        let qp = &self.qps[&arrival.qp];
        let pd = self.receive_queues[&qp.shape.shared_queue.unwrap_or(arrival.qp)].pd;
        let domain = (self.domain(arrival.qp).0, pd);
        let (mut targets, mut left) = (Vec::new(), u64::from(arrival.length));
        for &buffer in &receive.buffers {
            let used = Buffer { length: buffer.length.min(left), ..buffer };
            let resolved = self.keys.resolve(domain, used, access::LOCAL_WRITE, &mut targets);
            resolved.map_err(Misplaced::Protected)?;
            left -= used.length;
        }
        if left > 0 {
            return Err(Misplaced::TooLong);
        }
        if (1..=qp.scatter.1).contains(&arrival.length.into()) {
            let payload = dma::gather(sources).map_err(CopyFault::Reading);
            arrival.scattered = Some(payload.map_err(Misplaced::Copy)?);
            return Ok(());
        }
        dma::copy(sources, &targets).map_err(Misplaced::Copy)
    }

    /// The sender learns nothing of a datagram's fate.
    fn send_datagram(
        &mut self,
        id: Id,
        work: &Work,
        immediate: Option<u32>,
        (path, to, qkey): (Path, Id, u32),
    ) -> Step<()> {
        let payload = dma::gather(&self.sources(id, work)?)
            .map_err(|_| Stop::Fail(Syndrome::LocalProtection, UNMAPPED))?;
        let context = self.contexts.get_mut(&self.objects[&id].context).expect("an open context");
        context.datagrams_sent += 1;
        let lost = context.datagrams_sent.is_multiple_of(context.settings.lose);
        let header = path.routing_header(context.settings.roce, payload.len() as u16);
        // A key with its top bit set stands for the sender's own.
        let qkey = if qkey >> 31 == 1 { self.qps[&id].attributes.qkey } else { qkey };
        let listens = |to: &Id| self.qps[to].can_receive() && self.qps[to].attributes.qkey == qkey;
        if let Some(to) = self.reach(id, path, to).filter(listens).filter(|_| !lost)
            && let Some(receive) = self.next_receive(to)
        {
            let mut arrival = self.arrival(id, to, work, immediate);
            arrival.length += header.len() as u32;
            arrival.routing_header = path.global;
            self.deliver(&[Source::Bytes(&header), Source::Bytes(&payload)], &receive, arrival)
                .ok();
        }
        Ok(())
    }
}

/// Why a message did not reach its receive buffer.
enum Misplaced {
    TooLong,
    Protected(&'static str),
    Copy(CopyFault),
}
