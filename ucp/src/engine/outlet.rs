//! Writing the frames of requests to a link's transport.

use ucs::Status;
use ucs::slab::Key;
use uct::{Interface, IoVec, Started};

use super::{Engine, Link, Operation};
use crate::wire::{Frame, Header, MAX_HEADER};

/// Where a request stands after its turn.
pub(crate) enum Sent {
    /// It has more to do at once.
    Part,
    /// It is done, once the transport is.
    All,
    /// It waits for the peer, under the name that its frame gave.
    Question,
    /// Likewise, for an answer that the peer's worker gives by itself.
    Query,
    /// It waits for so many pieces, under the name that they were given.
    Pieces { count: usize, is_served: bool },
    /// It and its queue wait for an event.
    Stalled,
    /// It waits for credit where it holds up no message.
    Parked,
    /// It goes on in the same queue of this side link.
    Aside(Key),
    /// It goes back to this link, which had passed it aside.
    Back(Key),
}

/// A link, ready to take one request's next frame.
pub(crate) struct Outlet<'a> {
    interface: &'a mut Interface,
    pub(crate) link: &'a mut Link,
    zcopy_from: usize,
    /// The name that the request gets if it is to wait for the peer.
    pub(crate) name: u64,
}

impl Engine {
    /// # Panics
    /// If the link has ended. It cannot while it is transmitting.
    #[inline]
    pub(crate) fn outlet(&mut self, key: Key) -> Outlet<'_> {
        let link = self.state.links.get_mut(key).expect("the link is transmitting");
        Outlet {
            interface: &mut self.interfaces[link.interface],
            zcopy_from: self.ports[link.interface].zcopy_from,
            name: self.state.waiting.next_key().to_bits(),
            link,
        }
    }
}

impl Outlet<'_> {
    /// The most bytes that can be copied after a header `H`.
    #[inline]
    pub(crate) fn copy_limit<H: Header>(&self) -> usize {
        self.interface.capabilities().am.copy.max - H::SIZE
    }

    /// Whether `len` bytes go after a header `H` in one copied frame.
    #[inline]
    pub(crate) fn copies_whole<H: Header>(&self, len: usize) -> bool {
        len <= self.copy_limit::<H>() && len < self.zcopy_from
    }

    /// Whether `len` bytes are better copied than sent from where they are.
    pub(crate) fn copies(&self, len: usize) -> bool {
        len < self.zcopy_from
    }

    /// Once one frame has been refused, none may slip past it.
    #[inline]
    fn emit(
        &mut self,
        send: impl FnOnce(&mut Interface, uct::Endpoint) -> Result<Started, Status>,
    ) -> Result<Started, Status> {
        if self.link.blocked {
            return Err(Status::NoResource);
        }
        let sent = send(self.interface, self.link.endpoint);
        self.link.blocked = sent.is_err();
        sent
    }

    pub(crate) fn send_frame(&mut self, frame: Frame) -> Result<Started, Status> {
        let (id, len) = frame.shape();
        self.emit(|interface, endpoint| {
            interface.am_bcopy(endpoint, id, len, |mut bytes| {
                frame.put(&mut bytes);
                len
            })
        })
    }

    /// Sends the last frame of a request.
    pub(crate) fn conclude(
        &mut self,
        frame: Frame,
        request: &mut Operation,
    ) -> Result<Sent, Status> {
        request.track(self.send_frame(frame)?);
        Ok(Sent::All)
    }

    /// Sends `header` and a copy of each of `tails`.
    #[inline]
    pub(crate) fn send<H: Header>(
        &mut self,
        header: H,
        tails: [&[u8]; 2],
    ) -> Result<Started, Status> {
        let len = H::SIZE + tails[0].len() + tails[1].len();
        self.emit(|interface, endpoint| {
            interface.am_bcopy(endpoint, H::ID, len, |mut frame| {
                header.put(&mut frame);
                let (first, second) = frame.split_at_mut(tails[0].len());
                first.copy_from_slice(tails[0]);
                second.copy_from_slice(tails[1]);
                len
            })
        })
    }

    /// Sends `header`, `prefix` and a copy of the request's next `len` bytes. With `whole`, a
    /// generic datatype must give them all. If they cannot be had, the request is doomed and the
    /// frame is empty.
    #[inline]
    pub(crate) fn send_copy<H: Header>(
        &mut self,
        (header, prefix): (H, &[u8]),
        request: &mut Operation,
        (len, whole): (usize, bool),
    ) -> Result<(), Status> {
        let (offset, front_len, mut packed) = (request.offset, H::SIZE + prefix.len(), Ok(0));
        let started = self.emit(|interface, endpoint| {
            interface.am_bcopy_with(endpoint, H::ID, front_len + len, |mut frame, stores| {
                header.put(&mut frame);
                let (front, rest) = frame.split_at_mut(prefix.len());
                front.copy_from_slice(prefix);
                packed = request.data.pack_with(stores, offset, rest);
                if whole && packed.is_ok_and(|packed| packed < len) {
                    packed = Err(Status::InvalidParam);
                }
                packed.map_or(0, |packed| front_len + packed)
            })
        })?;
        request.track(started);
        match packed {
            Ok(packed) => request.offset += packed,
            Err(status) => request.doom_buffer(status),
        }
        Ok(())
    }

    /// Sends `header` and as many of the request's bytes before `end` as one frame takes.
    pub(crate) fn send_part<H: Header>(
        &mut self,
        header: H,
        request: &mut Operation,
        end: usize,
    ) -> Result<Sent, Status> {
        let (left, lane) = (end - request.offset, self.interface.capabilities());
        // Judged frame by frame, since many small segments are better copied together.
        let segments = (left >= self.zcopy_from)
            .then(|| {
                request.data.segments(request.offset, left.min(lane.am.zcopy.max), lane.max_iov)
            })
            .filter(|segments| {
                IoVec::total_len(segments) >= self.zcopy_from.min(lane.am.zcopy.max)
            });
        if let Some(segments) = segments {
            let mut bytes = [0; MAX_HEADER];
            header.put(&mut &mut bytes[..]);
            // SAFETY: the request finishes only when its ticket has completed, or in `end_link`,
            // which closes the endpoint first.
            #[allow(unsafe_code)]
            let started = self.emit(|interface, endpoint| unsafe {
                interface.am_zcopy(endpoint, H::ID, &bytes[..H::SIZE], &segments)
            })?;
            request.track(started);
            request.offset += IoVec::total_len(&segments);
        } else {
            // Whole cache lines keep the later parts as aligned as the first.
            self.send_copy(
                (header, &[]),
                request,
                (left.min(self.copy_limit::<H>() & !63), false),
            )?;
        }
        Ok(if request.offset == end || request.is_doomed() { Sent::All } else { Sent::Part })
    }
}
