//! The eager protocols: the payload follows the tag at once, in one frame or in parts.

use ucs::slab::Key;
use ucs::{Error, Status};
use uct::IoVec;

use super::{Pending, TagInfo, Tags};
use crate::engine::{Active, FollowUp, Operation, Outlet, Segments, Sent, State, Step, Violation};
use crate::wire::{Ack, Eager, EagerFirst, EagerMore, EagerSync, Frame};

pub(crate) fn send_eager(outlet: &mut Outlet<'_>, send: &mut Operation) -> Result<Sent, Status> {
    let (tag, len) = (send.tag, send.len);
    if send.offset > 0 {
        outlet.send_part(EagerMore { offset: send.offset as u64 }, send, len)
    } else if outlet.copies_whole::<Eager>(len) {
        outlet.send_copy(Eager { tag }, send, len).map(|()| Sent::All)
    } else {
        outlet.send_part(EagerFirst { tag, len: len as u64 }, send, len)
    }
}

pub(crate) fn send_eager_sync(
    outlet: &mut Outlet<'_>,
    send: &mut Operation,
) -> Result<Sent, Status> {
    outlet.send_copy(EagerSync { tag: send.tag, sender: outlet.name }, send, send.len)?;
    send.step = Step::AwaitReceiver { announced: false };
    Ok(Sent::Question)
}

/// A message of which some parts have come. A link has at most one.
pub(crate) struct Assembly {
    len: usize,
    offset: usize,
    /// The transport has shown the header of the next part, and so it has been checked.
    begun: bool,
    target: Target,
}

enum Target {
    Receive(Active),
    /// Its buffer grows as parts come, since the length is only the peer's word.
    Arrival(Key),
}

impl Assembly {
    /// Where the next `len` bytes go.
    pub(crate) fn segments(&mut self, tags: &mut Tags, len: usize, max: usize) -> Option<Segments> {
        match &mut self.target {
            Target::Receive(receive) => Some(receive.data.segments(self.offset, len, max)),
            Target::Arrival(key) => {
                let bytes = &mut tags.arrivals.get_mut(*key)?.bytes;
                bytes.resize(self.offset + len, 0);
                Some([IoVec::from(&mut bytes[self.offset..])].into_iter().collect())
            }
        }
    }

    fn write(&mut self, tags: &mut Tags, part: &[u8]) {
        match &mut self.target {
            Target::Receive(receive) => receive.data.unpack(self.offset, part),
            Target::Arrival(key) => {
                if let Some(arrival) = tags.arrivals.get_mut(*key) {
                    arrival.bytes.truncate(self.offset);
                    arrival.bytes.extend_from_slice(part);
                }
            }
        }
    }

    /// The rest will never come. Returns the receive that has matched the message, if any.
    pub(super) fn lose(self, tags: &mut Tags, error: &Error) -> Option<Active> {
        match self.target {
            Target::Receive(receive) => Some(receive),
            Target::Arrival(key) => {
                let arrival = tags.arrivals.get_mut(key)?;
                let lost = Pending::Lost(error.clone());
                let Pending::Parts { receive } = std::mem::replace(&mut arrival.pending, lost)
                else {
                    return None;
                };
                receive.inspect(|_| drop(tags.arrivals.remove(key)))
            }
        }
    }
}

impl State {
    #[inline(always)]
    pub(crate) fn on_eager(&mut self, tag: u64, payload: &[u8]) {
        let info = TagInfo { tag, len: payload.len() };
        match self.tags.match_posted(info) {
            Some(mut receive) => {
                receive.data.unpack(0, payload);
                self.finished.succeed(receive);
            }
            None => drop(self.tags.keep(info, payload, Pending::Nothing)),
        }
    }

    pub(crate) fn on_eager_sync(
        &mut self,
        link: Key,
        header: EagerSync,
        payload: &[u8],
    ) -> FollowUp {
        let (info, sender) = (TagInfo { tag: header.tag, len: payload.len() }, header.sender);
        if let Some(mut receive) = self.tags.match_posted(info) {
            receive.data.unpack(0, payload);
            receive.remote = sender;
            self.acknowledge(link, receive);
            return FollowUp::Transmit;
        }
        self.tags.keep(info, payload, Pending::Acknowledgement { link, sender });
        self.oblige(link);
        FollowUp::Nothing
    }

    pub(crate) fn oblige(&mut self, link: Key) {
        if let Some(link) = self.links.get_mut(link) {
            link.obligations += 1;
        }
    }

    /// Queues the acknowledgement of a receive that has its message. The receive finishes only
    /// when that is on its way, since its owner may make no more progress afterwards.
    pub(crate) fn acknowledge(&mut self, link: Key, mut receive: Active) {
        (receive.step, receive.ticket) = (Step::Acknowledge, Default::default());
        match self.links.get_mut(link) {
            Some(link) => link.replies.push(receive),
            None => self.finished.succeed(receive),
        }
    }

    pub(crate) fn on_ack(&mut self, link: Key, header: Ack) -> Result<FollowUp, Violation> {
        let (name, send) = self.named(link, header.sender)?;
        if !matches!(send.step, Step::AwaitReceiver { .. }) {
            return Err(Violation("acknowledges something that is no send"));
        }
        if let Some(send) = self.stop_waiting(name) {
            self.finished.succeed(send);
        }
        Ok(FollowUp::Transmit)
    }

    /// Checks the header of a part of `len` bytes. A first part is matched now.
    pub(crate) fn begin_eager_part(
        &mut self,
        key: Key,
        frame: Frame,
        len: usize,
    ) -> Result<(), Violation> {
        let Some(link) = self.links.get_mut(key) else { return Ok(()) };
        let assembly = match (frame, &mut link.assembly) {
            (_, Some(Assembly { begun: true, .. })) => return Ok(()),
            (Frame::EagerMore(more), Some(assembly)) if more.offset == assembly.offset as u64 => {
                assembly
            }
            (Frame::EagerFirst(first), None) => {
                let info = TagInfo { tag: first.tag, len: first.len as usize };
                let target = match self.tags.match_posted(info) {
                    Some(receive) => Target::Receive(receive),
                    None => {
                        Target::Arrival(self.tags.keep(info, &[], Pending::Parts { receive: None }))
                    }
                };
                link.obligations += 1;
                link.assembly.insert(Assembly { len: info.len, offset: 0, begun: false, target })
            }
            _ => return Err(Violation("is a part out of sequence")),
        };
        assembly.begun = true;
        if len > assembly.len - assembly.offset {
            return Err(Violation("runs past the length that it gave"));
        }
        Ok(())
    }

    pub(crate) fn on_eager_part(
        &mut self,
        key: Key,
        frame: Frame,
        part: &[u8],
    ) -> Result<FollowUp, Violation> {
        self.begin_eager_part(key, frame, part.len())?;
        if let Some(assembly) = self.links.get_mut(key).and_then(|link| link.assembly.as_mut()) {
            assembly.write(&mut self.tags, part);
        }
        Ok(self.advance_assembly(key, part.len()))
    }

    /// The next `len` bytes of the link's assembly are in place.
    pub(crate) fn advance_assembly(&mut self, key: Key, len: usize) -> FollowUp {
        let Some(link) = self.links.get_mut(key) else { return FollowUp::Nothing };
        let whole = link.assembly.take_if(|assembly| {
            (assembly.offset, assembly.begun) = (assembly.offset + len, false);
            assembly.offset >= assembly.len
        });
        let Some(assembly) = whole else { return FollowUp::Nothing };
        link.obligations -= 1;
        match assembly.target {
            Target::Receive(receive) => self.finished.succeed(receive),
            Target::Arrival(key) => {
                if let Some(arrival) = self.tags.arrivals.get_mut(key)
                    && let Pending::Parts { receive: Some(receive) } =
                        std::mem::replace(&mut arrival.pending, Pending::Nothing)
                {
                    return FollowUp::Deliver(key, receive);
                }
            }
        }
        FollowUp::Nothing
    }
}
