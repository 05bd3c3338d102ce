//! Watching doorbell records.
//!
//! A client of DevX queues posts and arms by plain stores, to a record and then to a UAR page. The
//! records say all there is to know, and unlike the page's registers are not shared between queues.

use super::{Adapter, Line, dma, entries};
use crate::protocol::{Id, QpState};

/// What the adapter leaves in an arm word, since a first request can be all zeros.
const NEVER_ARMED: u32 = u32::MAX;

/// Successive posts alternate between two registers of this size.
const REGISTER: usize = 256;

pub(super) struct Record {
    address: u64,
    value: u32,
}

pub(super) struct SendRing {
    pub address: u64,
    pub log_size: u8,
    /// How many blocks have been decoded.
    pub fetched: u16,
    /// The address of its UAR page.
    pub uar: u64,
    /// For the log, the blocks of the last entry.
    pub newest: Vec<u8>,
}

impl Adapter {
    pub(super) fn watch(&mut self, context: Id, queue: Id, address: u64) {
        self.watched.entry(context).or_default().insert(queue, Record { address, value: 0 });
    }

    pub(super) fn watch_arm_word(&mut self, context: Id, cq: Id, address: u64) {
        // If this fails the client is dying.
        dma::write(self.contexts[&context].pid, address, &NEVER_ARMED.to_be_bytes()).ok();
        let record = Record { address, value: NEVER_ARMED };
        self.watched.entry(context).or_default().insert(cq, record);
    }

    pub(super) fn unwatch(&mut self, context: Id, queue: Id) {
        if let Some(records) = self.watched.get_mut(&context)
            && records.remove(&queue).is_some()
            && records.is_empty()
        {
            self.watched.remove(&context);
        }
    }

    pub(super) fn arm_word(&self, cq: Id) -> Option<u32> {
        let record = self.watched.get(&self.objects[&cq].context)?.get(&cq)?;
        Some(record.value).filter(|&word| word != NEVER_ARMED)
    }

    /// Looks at every record. Says whether any has changed.
    pub(super) fn watch_all(&mut self) -> bool {
        let contexts: Vec<Id> = self.watched.keys().copied().collect();
        contexts.into_iter().fold(false, |changed, context| self.watch_context(context) | changed)
    }

    pub(super) fn watch_context(&mut self, context: Id) -> bool {
        let pid = self.contexts[&context].pid;
        let Some(records) = self.watched.get_mut(&context) else { return false };
        let addresses: Vec<u64> = records.values().map(|record| record.address).collect();
        // One record that the client has unmapped must not hide the others.
        let glimpses = dma::read_words(pid, &addresses).ok();
        let mut changes = Vec::new();
        for (index, (&queue, record)) in records.iter_mut().enumerate() {
            if glimpses.as_ref().is_none_or(|words| words[index] != record.value)
                && let Ok(value) = dma::read_record(pid, record.address)
                && std::mem::replace(&mut record.value, value) != value
            {
                changes.push((queue, value));
            }
        }
        for &(queue, value) in &changes {
            if self.qps.contains_key(&queue) {
                self.fetch(context, queue, value as u16);
            } else if self.cqs.contains_key(&queue) {
                self.check_arm_word(queue, value);
            }
        }
        !changes.is_empty()
    }

    /// Logs how much of each queue's newest entry is in a register of its UAR page. This is exact
    /// only while the client is not posting, so it is done when a test asks.
    pub(super) fn log_registers(&mut self, context: Id) {
        let pid = self.contexts[&context].pid;
        let queues = self.watched.get(&context).into_iter().flat_map(|records| records.keys());
        for id in queues.copied().collect::<Vec<_>>() {
            let Some(ring) = self.qps.get_mut(&id).and_then(|qp| qp.ring.as_mut()) else {
                continue;
            };
            let (entry, mut registers) = (std::mem::take(&mut ring.newest), [0; 2 * REGISTER]);
            if entry.is_empty() || dma::read(pid, ring.uar + 0x800, &mut registers).is_err() {
                continue;
            }
            let held = |register: &[u8]| match register {
                _ if register.starts_with(&entry) => entry.len() as u64,
                _ => 8 * u64::from(register.starts_with(&entry[..8])),
            };
            let line = Line::new("DOORBELL").field("qpn", id).field("entry", entry.len() as u64);
            let (even, odd) = registers.split_at(REGISTER);
            self.log(context, || line.field("even", held(even)).field("odd", held(odd)));
        }
    }

    /// Decodes the entries that the record has newly announced.
    fn fetch(&mut self, context: Id, id: Id, announced: u16) {
        let (pid, logging) = (self.contexts[&context].pid, self.contexts[&context].log.is_some());
        let qp = self.qp(id);
        if !matches!(qp.attributes.state, QpState::Rts | QpState::Error) {
            return;
        }
        let ring = qp.ring.as_mut().expect("a DevX queue pair");
        let mut index = std::mem::replace(&mut ring.fetched, announced);
        let (blocks, size) = (usize::from(announced.wrapping_sub(index)), 1 << ring.log_size);
        let mut bytes = vec![0; 64 * blocks.min(size)];
        let start = usize::from(index) % size;
        let (tail, wrapped) = bytes.split_at_mut(64 * blocks.min(size - start));
        let read = dma::read(pid, ring.address + 64 * start as u64, tail)
            .and_then(|()| dma::read(pid, ring.address, wrapped));
        self.busy.insert(id);
        if read.is_err() || blocks > size {
            let work = entries::malformed(index, 0, "the doorbell record is beyond the ring");
            return self.qp(id).pending.push_back(work);
        }
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let mut line = if logging { Line::new("WQE") } else { Line::default() };
            let (work, used) = entries::decode(rest, id, index, &mut line);
            self.log(context, || line);
            let qp = self.qp(id);
            qp.pending.push_back(work);
            if logging {
                qp.ring.as_mut().expect("a DevX queue pair").newest = rest[..64 * used].to_vec();
            }
            index = index.wrapping_add(used as u16);
            rest = &rest[64 * used..];
        }
    }
}
