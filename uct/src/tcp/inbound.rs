//! Cuts a connection's incoming bytes into frames, wherever the reads happened to split them.
#![allow(unsafe_code)]

use rustix::io::Errno;
use smallvec::SmallVec;
use ucs::Status;
use ucs::codec::Field;

use super::buffer::{Buffer, BufferPool};
use super::socket::Socket;
use super::wire::{Fault, FrameHeader, Kind};
use super::{MAX_IOV, Segments};
use crate::IoVec;

/// The least that one read asks for.
const MIN_READ: usize = 16 << 10;
/// What a read takes past a payload that is landing. It saves a call for the next header, and
/// whatever it takes of the next payload must be copied.
const READ_PAST_LANDING: usize = 1 << 10;

/// What the buffered bytes hold.
pub(super) enum Decoded {
    /// Too little. Read more.
    Incomplete,
    /// A frame, now taken: its body is [`Inbound::body`].
    Frame { kind: Kind, id: u8, len: usize },
    /// The start of a bulk frame: [`Inbound::header`], and `len` bytes of payload to come.
    Announced { id: u8, len: usize },
    /// The payload is where [`Inbound::land`] asked.
    Landed,
}

/// What a read found.
#[derive(PartialEq, Eq)]
pub(super) enum Read {
    Nothing,
    /// All there was.
    Some,
    /// As much as was asked for, so more is likely.
    Full,
    End,
}

#[derive(Default)]
enum Stage {
    #[default]
    Between,
    Announced(FrameHeader),
    /// Where the rest of the payload goes, last segment first.
    Landing(Segments),
    /// The connection is closed on our side.
    Discarding,
}

#[derive(Default)]
pub(super) struct Inbound {
    buffer: Buffer,
    stage: Stage,
    /// The bytes missing from the frame at the front.
    missing: usize,
}

impl Inbound {
    #[inline]
    pub(super) fn decode(&mut self) -> Result<Decoded, Fault> {
        match &mut self.stage {
            Stage::Landing(rest) if rest.is_empty() => {
                self.stage = Stage::Between;
                return Ok(Decoded::Landed);
            }
            Stage::Landing(_) | Stage::Discarding => return Ok(Decoded::Incomplete),
            Stage::Between | Stage::Announced(_) => {}
        }
        let mut rest = self.buffer.filled();
        let Some(header) = FrameHeader::take(&mut rest) else { return Ok(Decoded::Incomplete) };
        let (kind, id, len) = (header.check()?, header.id, header.len as usize);
        self.missing = len.saturating_sub(rest.len());
        if self.missing == 0 {
            self.stage = Stage::Between;
            self.buffer.take(FrameHeader::SIZE + len);
            return Ok(Decoded::Frame { kind, id, len });
        }
        let header_len = usize::from(header.header_len);
        if kind == Kind::Bulk && rest.len() >= header_len && matches!(self.stage, Stage::Between) {
            self.stage = Stage::Announced(header);
            return Ok(Decoded::Announced { id, len: len - header_len });
        }
        Ok(Decoded::Incomplete)
    }

    /// The body of the frame just decoded.
    #[inline]
    pub(super) fn body(&self, len: usize) -> &[u8] {
        self.buffer.taken(len)
    }

    /// The header of the frame just announced.
    pub(super) fn header(&self) -> &[u8] {
        let Stage::Announced(header) = self.stage else { return &[] };
        &self.buffer.filled()[FrameHeader::SIZE..][..header.header_len.into()]
    }

    /// Sends the payload just announced to `destination`.
    ///
    /// # Safety
    /// It stays writable until it has landed or [`abandon`](Self::abandon) is called, and has at
    /// most [`MAX_IOV`] segments.
    pub(super) unsafe fn land(&mut self, destination: &[IoVec]) -> Result<(), Status> {
        let Stage::Announced(header) = self.stage else { return Err(Status::NoMessage) };
        let header_len = usize::from(header.header_len);
        if IoVec::total_len(destination) != header.len as usize - header_len {
            return Err(Status::InvalidParam);
        }
        let mut rest: Segments = destination.iter().rev().filter(|s| s.len > 0).copied().collect();
        self.buffer.take(FrameHeader::SIZE + header_len);
        // The frame is incomplete, so all that is buffered belongs to it.
        let arrived = self.buffer.take(self.buffer.len());
        // SAFETY: the caller vouches for `destination`.
        unsafe { super::scatter(arrived, destination) };
        super::consume(&mut rest, arrived.len());
        (self.stage, self.missing) = (Stage::Landing(rest), 0);
        Ok(())
    }

    /// Whether the stream could end here without cutting a frame.
    pub(super) fn is_between_frames(&self) -> bool {
        self.buffer.len() == 0 && matches!(self.stage, Stage::Between)
    }

    /// Forgets the destination and what is buffered. Later reads are thrown away.
    pub(super) fn abandon(&mut self) {
        (self.stage, self.missing) = (Stage::Discarding, 0);
    }

    #[inline]
    pub(super) fn read(&mut self, socket: &Socket, pool: &mut BufferPool) -> Result<Read, Errno> {
        if let Stage::Discarding = self.stage {
            self.buffer.take(self.buffer.len());
        }
        let mut room = IoVec::from(self.buffer.room(self.missing.max(MIN_READ), pool));
        let (offered, read) = if let Stage::Landing(rest) = &self.stage {
            let mut parts: SmallVec<[IoVec; MAX_IOV + 1]> = rest.iter().rev().copied().collect();
            parts.push(room.split_to(READ_PAST_LANDING));
            // SAFETY: the last is our buffer, and `land` was promised the rest.
            (IoVec::total_len(&parts), unsafe { socket.read(&mut parts) }?)
        } else {
            // SAFETY: it is our buffer.
            (room.len, unsafe { socket.read(&mut [room]) }?)
        };
        let Some(len) = read else { return Ok(Read::Nothing) };
        self.buffer.commit(match &mut self.stage {
            Stage::Landing(rest) => super::consume(rest, len),
            _ => len,
        });
        Ok(match len {
            0 => Read::End,
            _ if len == offered => Read::Full,
            _ => Read::Some,
        })
    }

    /// Gives the buffer back, unless it holds part of a frame.
    #[inline]
    pub(super) fn release(&mut self, pool: &mut BufferPool) {
        self.buffer.release(pool);
    }
}
