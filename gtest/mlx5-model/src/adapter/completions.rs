//! Completion queues: rings in the client's memory, in the hardware's format or the library's.

use super::events::Event;
use super::mailbox::put;
use super::{Adapter, Outcome, dma};
use crate::port::LID;
use crate::protocol::{Id, Kind, slot};

/// How a work request failed. The values are the hardware's syndromes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    Bind = 0x06,
    InvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetryExceeded = 0x15,
    RnrRetryExceeded = 0x16,
}

impl Syndrome {
    /// `enum ibv_wc_status`.
    fn status(self) -> u32 {
        match self {
            Self::LocalLength => 1,
            Self::LocalOperation => 2,
            Self::LocalProtection => 4,
            Self::Flushed => 5,
            Self::Bind => 6,
            Self::InvalidRequest => 9,
            Self::RemoteAccess => 10,
            Self::RemoteOperation => 11,
            Self::RetryExceeded => 12,
            Self::RnrRetryExceeded => 13,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) enum Side {
    Requester {
        opcode: u8,
        sequence: u32,
    },
    #[default]
    Received,
    /// A write with immediate data.
    Written,
}

#[derive(Default)]
pub(super) struct Completion {
    pub qp: Id,
    pub id: u64,
    pub side: Side,
    pub error: Option<Syndrome>,
    pub length: u32,
    pub immediate: Option<u32>,
    pub source: Id,
    pub routing_header: bool,
    pub solicited: bool,
    /// A payload that travels in the entry, and not to its buffer.
    pub scattered: Option<Vec<u8>>,
}

pub(super) struct CompletionQueue {
    pub ring: u64,
    pub log_size: u8,
    pub stride: u64,
    /// The address of the consumer index. None if overruns are ignored.
    pub consumer: Option<u64>,
    pub channel: Option<Id>,
    pub hardware_format: bool,
    pub cursors: Cursors,
}

#[derive(Default)]
pub(super) struct Cursors {
    produced: u32,
    consumed: u32,
    /// `produced` after the last solicited or failed completion.
    solicited: u32,
    overrun: bool,
    /// A verbs queue's pending request for an event, and whether it is for solicited ones only.
    armed: Option<bool>,
    /// The sequence number of the last DevX request that was answered.
    answered: Option<u32>,
}

/// Indexes in doorbell records have 24 bits.
fn distance(from: u32, to: u32) -> u32 {
    to.wrapping_sub(from) & 0xff_ffff
}

impl Cursors {
    fn has_beyond(&self, index: u32, solicited_only: bool) -> bool {
        let newest = if solicited_only { self.solicited } else { self.produced };
        (1..=distance(index, self.produced).min(1 << 22)).contains(&distance(index, newest))
    }
}

impl Completion {
    fn verbs_slot(&self, roce: bool) -> [u8; 128] {
        let mut bytes = [0; 128];
        let entry = &mut bytes[64..];
        let (opcode, sequence) = match self.side {
            Side::Requester { opcode, sequence } => (u32::from(opcode), Some(sequence)),
            Side::Received => (128, None),
            Side::Written => (129, None),
        };
        entry[..8].copy_from_slice(&self.id.to_ne_bytes());
        let mut set = |at: usize, word: u32| entry[at..at + 4].copy_from_slice(&word.to_ne_bytes());
        set(28, self.qp);
        set(slot::SEQUENCE, sequence.unwrap_or(0));
        if let Some(syndrome) = self.error {
            set(8, syndrome.status());
            // The other fields are undefined after an error, and a caller must not rely on them.
            set(12, 0x7f);
            set(16, syndrome as u32);
        } else {
            set(12, opcode);
            set(20, self.length);
            set(24, self.immediate.unwrap_or(0).to_be());
            set(32, self.source);
            set(36, u32::from(self.routing_header) | u32::from(self.immediate.is_some()) << 1);
            entry[42..44].copy_from_slice(&(if roce { 0 } else { LID }).to_ne_bytes());
        }
        entry[slot::IS_SEND] = sequence.is_some().into();
        bytes
    }

    fn hardware_slot(&self, user_index: u32) -> [u8; 128] {
        let mut bytes = [0; 128];
        let entry = &mut bytes[64..];
        let (wqe_opcode, opcode) = match (self.side, self.error, self.immediate) {
            (Side::Requester { opcode, .. }, None, _) => (opcode, 0u8),
            (Side::Requester { opcode, .. }, Some(_), _) => (opcode, 13),
            (_, Some(_), _) => (0, 14),
            (Side::Written, ..) => (0, 1),
            (Side::Received, _, None) => (0, 2),
            (Side::Received, _, Some(_)) => (0, 3),
        };
        put(entry, 32 * 8, 32, user_index);
        put(entry, 36 * 8, 32, self.immediate.unwrap_or(0));
        put(entry, 44 * 8, 32, self.length);
        put(entry, 55 * 8, 8, self.error.map_or(0, |syndrome| syndrome as u8));
        put(entry, 56 * 8, 32, u32::from(wqe_opcode) << 24 | self.qp);
        put(entry, 60 * 8, 16, self.id);
        entry[63] = opcode << 4 | u8::from(self.solicited) << 1;
        if let Some(payload) = &self.scattered {
            let (start, flag) = if payload.len() <= 32 { (64, 4) } else { (0, 8) };
            bytes[start..][..payload.len()].copy_from_slice(payload);
            bytes[127] |= flag;
        }
        bytes
    }
}

impl Adapter {
    pub(super) fn create_verbs_cq(
        &mut self,
        context: Id,
        ring: u64,
        log_size: u8,
        record: u64,
        channel: Option<Id>,
        cookie: u64,
    ) -> Outcome<Id> {
        channel.map(|channel| self.find(context, Kind::Channel, channel)).transpose()?;
        let id = self.add(context, Kind::Cq, channel.into_iter().collect());
        self.object(id).cookie = Some(cookie);
        let cq = CompletionQueue {
            ring,
            log_size,
            stride: 64,
            consumer: Some(record),
            channel,
            hardware_format: false,
            cursors: Cursors::default(),
        };
        self.cqs.insert(id, cq);
        Ok(id)
    }

    /// Verbs promises an event only for a later completion. An mlx5 adapter also raises one for
    /// those that have not been polled, and stock UCX relies on that.
    pub(super) fn arm(&mut self, id: Id, solicited_only: bool) {
        let context = self.context_of(id);
        let (pid, strict) = (context.pid, context.settings.strict_arming);
        let cq = self.cqs.get_mut(&id).expect("a live queue");
        let solicited_only = solicited_only && cq.cursors.armed.take().unwrap_or(true);
        let consumed = cq.consumer.and_then(|record| dma::read_record(pid, record).ok());
        if !strict && consumed.is_some_and(|index| cq.cursors.has_beyond(index, solicited_only)) {
            cq.cursors.armed = None;
            self.raise(id, Event::Completion);
        } else {
            cq.cursors.armed = Some(solicited_only);
        }
    }

    /// Answers the request in a DevX queue's arm word, if the queue has entries beyond its index.
    /// A request with the sequence number of the last event is a repeat, and is ignored.
    pub(super) fn check_arm_word(&mut self, id: Id, word: u32) {
        let cq = self.cqs.get_mut(&id).expect("a live queue");
        let (cursors, sequence) = (&mut cq.cursors, word >> 28 & 3);
        if cursors.answered != Some(sequence) && cursors.has_beyond(word, word >> 24 & 1 == 1) {
            cursors.answered = Some(sequence);
            self.raise(id, Event::Completion);
        }
    }

    pub(super) fn complete(&mut self, completion: &Completion) {
        let qp = &self.qps[&completion.qp];
        let is_send = matches!(completion.side, Side::Requester { .. });
        let id = if is_send { qp.shape.send_cq } else { qp.shape.receive_cq };
        let context = self.context_of(id);
        let (pid, roce) = (context.pid, context.settings.roce);
        let cq = self.cqs.get_mut(&id).expect("a queue in use");
        let (cursors, size) = (&mut cq.cursors, 1 << cq.log_size);
        if cursors.overrun {
            return;
        }
        if let Some(record) = cq.consumer
            && distance(cursors.consumed, cursors.produced) >= size
        {
            // A client whose memory cannot be reached is dying, and needs no completion.
            let Ok(consumed) = dma::read_record(pid, record) else { return };
            cursors.consumed = consumed;
            if distance(consumed, cursors.produced) >= size {
                cursors.overrun = true;
                return self.overrun(id);
            }
        }
        let mut bytes = if cq.hardware_format {
            completion.hardware_slot(qp.user_index)
        } else {
            completion.verbs_slot(roce)
        };
        bytes[64 + slot::OWNER] |= (cursors.produced >> cq.log_size & 1) as u8;
        let address = cq.ring + u64::from(cursors.produced % size) * cq.stride;
        if dma::write(pid, address, &bytes[128 - cq.stride as usize..]).is_err() {
            return;
        }
        cursors.produced = cursors.produced.wrapping_add(1);
        let urgent = completion.solicited || completion.error.is_some();
        if urgent {
            cursors.solicited = cursors.produced;
        }
        if cursors.armed.take_if(|solicited_only| urgent || !*solicited_only).is_some() {
            self.raise(id, Event::Completion);
        } else if let Some(word) = self.arm_word(id) {
            self.check_arm_word(id, word);
        }
    }

    fn overrun(&mut self, cq: Id) {
        eprintln!("mlx5 model: completion queue {cq:#x} has overrun");
        self.raise(cq, Event::CqOverrun);
        let users =
            self.qps.iter().filter(|(_, qp)| [qp.shape.send_cq, qp.shape.receive_cq].contains(&cq));
        for qp in users.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.fail_qp(qp, Some(Event::QpFatal));
        }
    }
}
