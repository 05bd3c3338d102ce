//! The bytes of a connection that the kernel does not have yet.
//!
//! An operation's ticket is the position in the stream at which its frame ends.
#![allow(unsafe_code)]

use rustix::io::Errno;
use smallvec::SmallVec;
use ucs::codec::Field;

use super::buffer::{Buffer, BufferPool};
use super::socket::Socket;
use super::wire::{FrameHeader, Kind};
use super::{MAX_IOV, Segments};
use crate::{IoVec, Ticket};

#[derive(Default)]
pub(super) struct Outbound {
    copied: Buffer,
    /// At most one payload that is still in its caller's memory, last segment first.
    borrowed: Segments,
    /// How many of the copied bytes come before it.
    borrowed_at: usize,
    queued: u64,
    written: u64,
}

impl Outbound {
    /// The ticket of the last frame queued.
    #[inline]
    pub(super) fn queued(&self) -> Ticket {
        Ticket(self.queued)
    }

    /// Frames up to this ticket are with the kernel.
    #[inline]
    pub(super) fn written(&self) -> Ticket {
        Ticket(self.written)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.copied.len() == 0 && self.borrowed.is_empty()
    }

    #[inline]
    pub(super) fn copied_len(&self) -> usize {
        self.copied.len()
    }

    #[inline]
    pub(super) fn has_borrowed(&self) -> bool {
        !self.borrowed.is_empty()
    }

    /// Queues as many of `len` bytes as `pack` says that it filled.
    #[inline]
    pub(super) fn push_bytes(
        &mut self,
        len: usize,
        pool: &mut BufferPool,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) {
        let len = pack(&mut self.copied.room(len, pool)[..len]).min(len);
        self.copied.commit(len);
        self.queued += len as u64;
    }

    /// Queues a frame, whose body is as many of `len` bytes as `pack` says that it filled.
    #[inline]
    pub(super) fn push_frame(
        &mut self,
        (kind, id): (Kind, u8),
        len: usize,
        pool: &mut BufferPool,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) {
        self.push_bytes(FrameHeader::SIZE + len, pool, |frame| {
            let (mut header, body) = frame.split_at_mut(FrameHeader::SIZE);
            let len = pack(body).min(len);
            FrameHeader::new(kind, id, len).put(&mut header);
            FrameHeader::SIZE + len
        });
    }

    /// Queues a frame whose body is a copy of `prefix`, then `payload` from where it is.
    ///
    /// # Safety
    /// `payload` stays readable until it is written or [`abandon`](Self::abandon)ed. No other
    /// payload is borrowed, and this has at most [`MAX_IOV`] segments.
    pub(super) unsafe fn push_borrowing(
        &mut self,
        (kind, id): (Kind, u8),
        prefix: &[u8],
        payload: &[IoVec],
        pool: &mut BufferPool,
    ) {
        let payload_len = IoVec::total_len(payload);
        let mut header = FrameHeader::new(kind, id, prefix.len() + payload_len);
        header.header_len = prefix.len() as u16;
        self.push_bytes(FrameHeader::SIZE + prefix.len(), pool, |mut front| {
            header.put(&mut front);
            front.copy_from_slice(prefix);
            usize::MAX
        });
        self.borrowed_at = self.copied.len();
        self.borrowed.extend(payload.iter().rev().filter(|segment| segment.len > 0).copied());
        self.queued += payload_len as u64;
    }

    /// Writes as much as the kernel takes.
    #[inline]
    pub(super) fn write(
        &mut self,
        socket: &mut Socket,
        pool: &mut BufferPool,
    ) -> Result<(), Errno> {
        let len = if self.borrowed.is_empty() {
            // SAFETY: it is a live slice.
            let len = unsafe { socket.write(&[self.copied.filled().into()]) }?;
            self.copied.take(len);
            len
        } else {
            self.write_around_borrowed(socket)?
        };
        self.written += len as u64;
        self.copied.release(pool);
        Ok(())
    }

    fn write_around_borrowed(&mut self, socket: &mut Socket) -> Result<usize, Errno> {
        let (before, after) = self.copied.filled().split_at(self.borrowed_at);
        let mut parts = SmallVec::<[IoVec; MAX_IOV + 2]>::new();
        parts.push(before.into());
        parts.extend(self.borrowed.iter().rev().copied());
        parts.push(after.into());
        // SAFETY: two are live slices, and `push_borrowing` was promised the rest.
        let written = unsafe { socket.write(&parts) }?;

        let of_before = written.min(self.borrowed_at);
        self.borrowed_at -= of_before;
        let of_after = super::consume(&mut self.borrowed, written - of_before);
        self.copied.take(of_before + of_after);
        Ok(written)
    }

    /// Drops whatever has not been written.
    pub(super) fn abandon(&mut self, pool: &mut BufferPool) {
        self.borrowed.clear();
        self.copied.take(self.copied.len());
        self.copied.release(pool);
    }
}
