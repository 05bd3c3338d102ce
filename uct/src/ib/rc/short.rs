//! The short cuts for small operations on a connection to which nothing special is happening.
//!
//! Each does what the general path would, or declines with no effect. `contrib/count-instructions`
//! measures them.
#![allow(unsafe_code)]

use std::hint::cold_path;

use rdma_core_sys::ibv_sge;

use super::Rc;
use super::connection::State;
use super::queues::{Queues, Skimmed, Verb};
use super::wire::Immediate;
use crate::ib::key::IbKey;
use crate::{Access, Endpoint, RemoteKey};

/// What fits one 64-byte block of an mlx5 adapter, after the other segments.
const MAX_PUT: usize = 28;
const MAX_PAYLOAD: usize = 36;
/// Messages in one skim.
const BATCH: usize = 16;

#[inline(always)]
fn range_of(bytes: &[u8]) -> ibv_sge {
    ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey: 0 }
}

impl<Q: Queues> Rc<Q> {
    /// Posts a put, which is then done. It makes all of the checks itself.
    #[inline(always)]
    pub(crate) fn put_short(
        &mut self,
        to: Endpoint,
        data: &[u8],
        key: &RemoteKey,
        address: u64,
    ) -> bool {
        if !(1..=MAX_PUT.min(self.queues.max_inline())).contains(&data.len()) {
            return false;
        }
        if key.offset_of(address, data.len(), Access::WRITE).is_err() {
            cold_path();
            return false;
        }
        let admitted = self.admit_short(to.0).filter(|poster| !poster.connection.strict);
        let Some(poster) = admitted else { return false };
        let Ok(key) = IbKey::of(key) else { return false };
        poster.connection.unflushed = Some(key.flush_rkey);
        // SAFETY: it is a live slice, and short enough.
        unsafe { poster.post_short(Verb::Write { key: key.rkey, address }, &[range_of(data)]) }
    }

    /// Posts an active message, which is then done.
    #[inline(always)]
    pub(crate) fn am_short(&mut self, to: Endpoint, id: u8, header: u64, payload: &[u8]) -> bool {
        let header = header.to_le_bytes();
        if payload.len() > MAX_PAYLOAD || header.len() + payload.len() > self.queues.max_inline() {
            return false;
        }
        let admitted = self.admit_short(to.0).filter(|poster| poster.connection.credits > 0);
        let Some(mut poster) = admitted else { return false };
        let verb = poster.message(id);
        // SAFETY: they are live slices, and short enough.
        unsafe { poster.post_short(verb, &[range_of(&header), range_of(payload)]) }
    }

    /// Offers `take` the messages that have arrived, where they are, until it declines one.
    /// Returns whether there is anything else to poll for.
    #[inline(always)]
    pub(crate) fn skim(&mut self, mut take: impl FnMut(Endpoint, u8, &[u8]) -> bool) -> bool {
        // Notices are older than what is in the queue.
        if !self.notices.is_empty() {
            return true;
        }
        for _ in 0..BATCH {
            let Self { queues, connections, recent, sender, .. } = self;
            let mut owes_credits = false;
            let skimmed = queues.skim_receive(|number, immediate, data| {
                let Immediate { id, credits } = Immediate::from_bits(immediate);
                let (Some(id), Some(connection)) = (id, connections.get_mut(*recent)) else {
                    return false;
                };
                let is_plain = connection.state == State::Open && connection.is_visible;
                if connection.ours.queue_pair != number || !is_plain {
                    return false;
                }
                if !take(Endpoint(*recent), id, data) {
                    return false;
                }
                if credits > 0 {
                    connection.credits = connection.credits.saturating_add(credits.into());
                    sender.has_news = true;
                }
                connection.received += 1;
                connection.owed = connection.owed.wrapping_add(1);
                owes_credits = connection.owes_credits();
                true
            });
            match skimmed {
                Skimmed::Nothing => return self.has_chores(),
                Skimmed::Left => return true,
                Skimmed::Taken if owes_credits => {
                    cold_path();
                    self.return_credits(self.recent);
                }
                Skimmed::Taken => {}
            }
        }
        true
    }

    /// Whether a round would do more than look for messages.
    #[inline(always)]
    fn has_chores(&self) -> bool {
        self.sender.has_news || self.sender.is_short || self.queues.may_have_sent()
    }
}
