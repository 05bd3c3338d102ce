//! Writing to a channel's ring, and waiting for room in it.

use std::sync::atomic::Ordering;

use ucs::Status;
use ucs::copy::Stores;
use ucs::slab::Key;

use super::{Notice, Shm};
use crate::shm::channel::Channel;
use crate::shm::ring::{LINE, PLAIN_BYTES};
use crate::shm::{MAX_MESSAGE, Outbox, prefetch};
use crate::{Endpoint, Started};

impl Shm {
    /// Sends a short message if that takes nothing but its own stores, as is usual.
    #[inline(always)]
    pub(crate) fn send_plain(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> bool {
        let Some(channel) = self.channels.get_mut(endpoint.0) else { return false };
        let next_line = channel.send_plain(id, header, payload);
        next_line.map(|line| self.foresight.next_line.note_send(line)).is_some()
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: impl FnOnce(&mut [u8], Stores) -> usize,
    ) -> Result<Started, Status> {
        let writes_early = self.foresight.writes_early;
        let channel = match self.channels.get_mut(endpoint.0) {
            Some(channel) if channel.tx.fits(len) && channel.ended.is_none() => channel,
            _ => self.make_room(endpoint.0, len)?,
        };
        if writes_early {
            // The peer polls the header's line, and giving it up takes as long as a short copy.
            prefetch::for_write(channel.tx.next_line());
        }
        channel.stores.write(
            len,
            #[inline(always)]
            |stores| {
                channel.tx.push(
                    id,
                    len,
                    #[inline(always)]
                    |frame| pack(frame, stores),
                )
            },
        );
        channel.announce_if_needed();
        let next_line = channel.tx.next_line();
        if len <= 2 * LINE - size_of::<u64>() {
            self.foresight.next_line.note_send(next_line);
        } else {
            self.foresight.note_long_send(endpoint.0, len);
        }
        Ok(Started::Done)
    }

    /// Sends a header of one word, and a payload that [`send_plain`](Self::send_plain) has not.
    #[inline(never)]
    pub(crate) fn send_copy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<Started, Status> {
        let len = size_of::<u64>() + payload.len();
        if len > MAX_MESSAGE {
            return Err(Status::ExceedsLimit);
        }
        self.send(
            endpoint,
            id,
            len,
            #[inline(always)]
            |frame, stores| {
                let (front, rest) = frame.split_at_mut(size_of::<u64>());
                // The line that the peer polls is written last.
                let parts = payload.split_first_chunk::<PLAIN_BYTES>();
                if let Some(((near, far), (near_room, far_room))) =
                    parts.zip(rest.split_first_chunk_mut())
                {
                    stores.copy(far, far_room);
                    *near_room = *near;
                } else {
                    ucs::copy::slice(payload, rest);
                }
                front.copy_from_slice(&header.to_le_bytes());
                len
            },
        )
    }

    pub(crate) fn outbox(&self, endpoint: Endpoint) -> Option<Outbox> {
        let channel = self.channels.get(endpoint.0).filter(|channel| channel.is_peer_wakeful())?;
        Some(Outbox::new(channel, &self.foresight.next_line))
    }

    pub(crate) fn announce(&mut self, endpoint: Endpoint) {
        if let Some(channel) = self.channels.get_mut(endpoint.0) {
            channel.announce();
        }
    }

    /// The slow half of a send: widens or wraps the ring, or notes that the sender must wait.
    #[inline(never)]
    fn make_room(&mut self, key: Key, len: usize) -> Result<&mut Channel, Status> {
        let channel = self.channels.get_mut(key).filter(|channel| channel.ended.is_none());
        let channel = channel.ok_or(Status::NotConnected)?;
        // Until the peer holds the rings, a record would be lost if this process exited.
        if channel.is_introduced() {
            self.budget.widen(key, channel, len);
            let before = channel.tx.position();
            if channel.tx.make_room(len) {
                return Ok(channel);
            }
            if channel.tx.position() != before {
                channel.announce();
            }
        }
        channel.usage.ran_out = true;
        if channel.blocked_on.replace(len).is_none() {
            self.blocked.push(key);
            self.has_chores = true;
        }
        Err(Status::NoResource)
    }

    /// Queues a notice for each blocked channel that has room now.
    pub(super) fn check_blocked(&mut self) {
        self.blocked.retain(|&key| {
            let Some(channel) = self.channels.get_mut(key) else { return false };
            let Some(len) = channel.blocked_on else { return false };
            // If it would wrap, the retry does that, and announces it.
            let worth_retrying = channel.is_introduced()
                && (channel.tx.end_of(len) > channel.tx.window() || channel.tx.make_room(len));
            if worth_retrying {
                channel.blocked_on = None;
                if self.doorbell.get().may_sleep {
                    // Relaxed: a needless wake-up is harmless.
                    channel.tx.memory().flags().waiting.store(0, Ordering::Relaxed);
                }
                self.notices.push_back((key, Notice::Writable));
            }
            !worth_retrying
        });
    }
}
