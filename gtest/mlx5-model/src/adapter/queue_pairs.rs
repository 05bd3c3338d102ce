//! Queue pairs and their states.

use std::collections::VecDeque;

use super::completions::{Completion, Syndrome};
use super::doorbells::SendRing;
use super::events::Event;
use super::receives::ReceiveQueue;
use super::{Adapter, Line, Outcome, kernel_requires};
use crate::protocol::{Id, Kind, QpAttributes, QpShape, QpState, Work};

/// `enum ibv_qp_attr_mask`.
pub(super) mod mask {
    pub(crate) const STATE: u32 = 1 << 0;
    pub(crate) const CURRENT_STATE: u32 = 1 << 1;
    pub(crate) const ACCESS: u32 = 1 << 3;
    pub(crate) const PKEY: u32 = 1 << 4;
    pub(crate) const PORT: u32 = 1 << 5;
    pub(crate) const QKEY: u32 = 1 << 6;
    pub(crate) const PATH: u32 = 1 << 7;
    pub(crate) const MTU: u32 = 1 << 8;
    pub(crate) const TIMEOUT: u32 = 1 << 9;
    pub(crate) const RETRY: u32 = 1 << 10;
    pub(crate) const RNR_RETRY: u32 = 1 << 11;
    pub(crate) const RECEIVE_PSN: u32 = 1 << 12;
    pub(crate) const READS: u32 = 1 << 13;
    pub(crate) const RNR_TIMER: u32 = 1 << 15;
    pub(crate) const SEND_PSN: u32 = 1 << 16;
    pub(crate) const PEER_READS: u32 = 1 << 17;
    pub(crate) const PEER: u32 = 1 << 20;
}

/// The values of a context's `atomic_mode` from which each form is accepted.
pub(super) mod atomic_mode {
    pub(crate) const PLAIN: u8 = 1;
    pub(crate) const MASKED_8_BYTES: u8 = 2;
    pub(crate) const MASKED: u8 = 3;
}

pub(super) struct QueuePair {
    pub shape: QpShape,
    pub attributes: QpAttributes,
    pub pending: VecDeque<Work>,
    /// It has been ready to receive, so a peer that finds it unready need not wait.
    pub was_connected: bool,
    pub atomic_mode: u8,
    pub user_index: u32,
    /// The largest response and the largest message that may travel in a completion.
    pub scatter: (u64, u64),
    pub ring: Option<SendRing>,
}

impl QueuePair {
    pub(super) fn new(shape: QpShape) -> Self {
        Self {
            shape,
            attributes: QpAttributes::default(),
            pending: VecDeque::new(),
            was_connected: false,
            atomic_mode: atomic_mode::MASKED,
            user_index: 0,
            scatter: (0, 0),
            ring: None,
        }
    }

    pub(super) fn can_receive(&self) -> bool {
        matches!(self.attributes.state, QpState::Rtr | QpState::Rts)
    }
}

/// The attributes that a transition needs, and those that it may also have.
fn transition(datagram: bool, from: QpState, to: QpState) -> Option<(u32, u32)> {
    use QpState::{Error, Init, Reset, Rtr, Rts};
    use mask::*;
    Some(match (datagram, from, to) {
        (_, Reset, Error) => return None,
        (_, _, Reset | Error) => (0, 0),
        (false, Reset, Init) => (PKEY | PORT | ACCESS, 0),
        (false, Init, Init) => (0, PKEY | PORT | ACCESS),
        (false, Init, Rtr) => {
            (PATH | MTU | PEER | RECEIVE_PSN | PEER_READS | RNR_TIMER, ACCESS | PKEY)
        }
        (false, Rtr, Rts) => {
            (TIMEOUT | RETRY | RNR_RETRY | SEND_PSN | READS, CURRENT_STATE | ACCESS | RNR_TIMER)
        }
        (false, Rts, Rts) => (0, CURRENT_STATE | ACCESS | RNR_TIMER),
        (true, Reset, Init) => (PKEY | PORT | QKEY, 0),
        (true, Init, Init) => (0, PKEY | PORT | QKEY),
        (true, Init, Rtr) => (0, PKEY | QKEY),
        (true, Rtr, Rts) => (SEND_PSN, CURRENT_STATE | QKEY),
        (true, Rts, Rts) => (0, CURRENT_STATE | QKEY),
        _ => return None,
    })
}

impl Adapter {
    pub(super) fn qp(&mut self, id: Id) -> &mut QueuePair {
        self.qps.get_mut(&id).expect("a live queue pair")
    }

    pub(super) fn add_qp(&mut self, context: Id, qp: QueuePair, mut uses: Vec<Id>) -> Outcome<Id> {
        let shape = qp.shape;
        uses.push(self.find(context, Kind::Pd, shape.pd)?);
        uses.push(self.find(context, Kind::Cq, shape.send_cq)?);
        uses.push(self.find(context, Kind::Cq, shape.receive_cq)?);
        let id = self.add(context, Kind::Qp, uses);
        self.qps.insert(id, qp);
        Ok(id)
    }

    pub(super) fn create_verbs_qp(
        &mut self,
        context: Id,
        shape: QpShape,
        cookie: u64,
    ) -> Outcome<Id> {
        let shared = shape.shared_queue.map(|id| self.find(context, Kind::Srq, id)).transpose()?;
        let id = self.add_qp(context, QueuePair::new(shape), shared.into_iter().collect())?;
        self.object(id).cookie = Some(cookie);
        if shared.is_none() {
            self.receive_queues.insert(id, ReceiveQueue::posted(shape.pd, shape.receive_capacity));
        }
        Ok(id)
    }

    pub(super) fn modify_verbs_qp(
        &mut self,
        id: Id,
        given: u32,
        mut new: QpAttributes,
        line: &mut Line,
    ) -> Outcome<()> {
        let qp = &self.qps[&id];
        if given & mask::STATE == 0 {
            new.state = qp.attributes.state;
        }
        *line = Line::new("MODIFY_QP").field("id", id).field("mask", given);
        line.raw(format_args!("from={:?} to={:?}", qp.attributes.state, new.state));
        let allowed = transition(qp.shape.datagram, qp.attributes.state, new.state);
        kernel_requires(allowed.is_some(), "no such transition")?;
        let (needed, optional) = allowed.unwrap_or_default();
        kernel_requires(given & needed == needed, "an attribute is missing")?;
        kernel_requires(given & !(needed | optional | mask::STATE) == 0, "an attribute too many")?;
        self.apply(id, given, new)
    }

    /// Checks and takes the attributes in `given`, and enters the new state.
    pub(super) fn apply(&mut self, id: Id, given: u32, new: QpAttributes) -> Outcome<()> {
        let has = |bit: u32| given & bit != 0;
        let roce = self.context_of(id).settings.roce;
        let require = super::firmware_requires;
        require(!has(mask::PORT) || new.port == 1, "no such port")?;
        require(!has(mask::PKEY) || new.pkey_index == 0, "no such partition")?;
        require(!has(mask::PATH) || new.path.is_valid(roce), "bad path")?;
        require(!has(mask::MTU) || (1..=5).contains(&new.mtu), "bad MTU")?;

        let qp = self.qp(id);
        let old = &mut qp.attributes;
        macro_rules! take {
            ($($bit:ident $field:ident),*) => { $(if has(mask::$bit) { old.$field = new.$field; })* };
        }
        take!(ACCESS access, PORT port, QKEY qkey, PATH path, MTU mtu, PEER peer);
        take!(RECEIVE_PSN receive_psn, SEND_PSN send_psn, RNR_RETRY rnr_retry);
        match new.state {
            QpState::Error => self.fail_qp(id, None),
            QpState::Reset => {
                qp.attributes = QpAttributes::default();
                qp.pending.clear();
                if let Some(ring) = &mut qp.ring {
                    ring.fetched = 0;
                }
                while self.receive_queues.get_mut(&id).and_then(ReceiveQueue::take).is_some() {}
            }
            state => {
                old.state = state;
                qp.was_connected |= qp.can_receive();
            }
        }
        Ok(())
    }

    pub(super) fn post_send(&mut self, id: Id, work: Work) -> Outcome<()> {
        let qp = self.qp(id);
        let ready = matches!(qp.attributes.state, QpState::Rts | QpState::Error);
        kernel_requires(ready, "the queue pair is not ready to send")?;
        qp.pending.push_back(work);
        self.busy.insert(id);
        Ok(())
    }

    /// Enters the error state. The engine then flushes what is pending.
    pub(super) fn fail_qp(&mut self, id: Id, cause: Option<Event>) {
        let qp = self.qp(id);
        if std::mem::replace(&mut qp.attributes.state, QpState::Error) == QpState::Error {
            return;
        }
        let shared = qp.shape.shared_queue.is_some();
        if let Some(event) = cause {
            self.raise(id, event);
        }
        self.flush_receives(id);
        if shared {
            self.raise(id, Event::LastWqeReached);
        }
    }

    pub(super) fn flush_receives(&mut self, qp: Id) {
        while let Some(receive) = self.receive_queues.get_mut(&qp).and_then(ReceiveQueue::take) {
            let error = Some(Syndrome::Flushed);
            self.complete(&Completion { qp, id: receive.id, error, ..Completion::default() });
        }
    }

    pub(super) fn break_connections(&mut self, context: Id) {
        let connected = self.qps.iter().filter(|(id, qp)| {
            self.objects[id].context == context && !qp.shape.datagram && qp.can_receive()
        });
        for id in connected.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail_qp(id, Some(Event::QpFatal));
        }
    }
}
