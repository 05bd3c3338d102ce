//! Receive queues: lists that verbs posts to, and DevX rings.

use std::collections::VecDeque;

use super::mailbox::get;
use super::{Adapter, Outcome, Refusal, dma, kernel_requires};
use crate::protocol::{Buffer, Id, Place, QpState, Receive, Reply};

/// The key that ends a scatter list early.
const TERMINATOR: u32 = 0x100;

pub(super) struct ReceiveQueue {
    pub pd: Id,
    pub supply: Supply,
}

pub(super) enum Supply {
    Posted { capacity: u32, receives: VecDeque<Receive> },
    Ring(ReceiveRing),
}

pub(super) struct ReceiveRing {
    pub pid: i32,
    pub address: u64,
    pub record: u64,
    pub log_size: u8,
    pub log_stride: u8,
    /// Each entry names the next, instead of the ring being used in order.
    pub linked: bool,
    pub next: u16,
    pub taken: u16,
}

impl ReceiveQueue {
    pub(super) fn posted(pd: Id, capacity: u32) -> Self {
        Self { pd, supply: Supply::Posted { capacity, receives: VecDeque::new() } }
    }

    pub(super) fn take(&mut self) -> Option<Receive> {
        match &mut self.supply {
            Supply::Posted { receives, .. } => receives.pop_front(),
            Supply::Ring(ring) => ring.take(),
        }
    }
}

impl ReceiveRing {
    fn take(&mut self) -> Option<Receive> {
        if dma::read_record(self.pid, self.record).ok()? as u16 == self.taken {
            return None;
        }
        let index = u64::from(self.next) % (1 << self.log_size);
        let mut entry = vec![0; 1 << self.log_stride];
        dma::read(self.pid, self.address + (index << self.log_stride), &mut entry).ok()?;
        let id = self.next.into();
        self.taken = self.taken.wrapping_add(1);
        self.next = if self.linked { get(&entry, 16, 16) as u16 } else { self.taken };
        let buffers = entry[16..].chunks(16).map(data_segment);
        Some(Receive { id, buffers: buffers.take_while(|it| it.place.key != TERMINATOR).collect() })
    }
}

/// To the hardware, a byte count of 0 means 2 GiB.
pub(super) fn data_segment(segment: &[u8]) -> Buffer {
    let place = Place { key: get(segment, 32, 32) as u32, address: get(segment, 64, 64) };
    Buffer {
        place,
        length: Some(get(segment, 1, 31)).filter(|&count| count > 0).unwrap_or(1 << 31),
    }
}

impl Adapter {
    /// `id` is a shared queue or a queue pair. The reply says how many receives fitted.
    pub(super) fn post_receives(&mut self, id: Id, new: Vec<Receive>) -> Outcome {
        let state = self.qps.get(&id).map(|qp| qp.attributes.state);
        kernel_requires(state != Some(QpState::Reset), "the queue pair is in reset")?;
        let Some(Supply::Posted { capacity, receives }) =
            self.receive_queues.get_mut(&id).map(|queue| &mut queue.supply)
        else {
            return Err(Refusal::Kernel(libc::EINVAL, "no receive queue of its own"));
        };
        let fitting = new.len().min(*capacity as usize - receives.len());
        let errno = if fitting < new.len() { libc::ENOMEM } else { 0 };
        receives.extend(new.into_iter().take(fitting));
        if state == Some(QpState::Error) {
            self.flush_receives(id);
        }
        Ok(Reply { errno, value: fitting as u64, ..Reply::default() })
    }
}
