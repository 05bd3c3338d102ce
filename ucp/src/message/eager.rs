//! Eager messages of several frames: sending the later parts, and putting them together.

use ucs::slab::Key;
use ucs::{Error, Status};
use uct::IoVec;

use super::Pending;
use crate::TagInfo;
use crate::data::Segments;
use crate::engine::{
    Active, Landing, Notice, Operation, Outlet, Sent, State, Step, Task, Violation,
};
use crate::wire::{Abandon, EagerMore, Frame, status_from_wire};

/// What is set aside at once for a message that is kept. Its length is only the peer's word.
const MAX_RESERVED: usize = 256 << 10;

pub(crate) fn send_more(outlet: &mut Outlet<'_>, send: &mut Operation) -> Result<Sent, Status> {
    let sent = outlet.send_part(EagerMore { offset: send.offset as u64 }, send, send.len)?;
    let Some(status) = send.fate() else { return Ok(sent) };
    send.step = Step::Abandon(status);
    Ok(Sent::Part)
}

/// A message of which some parts have come. A link has at most one.
pub(crate) struct Assembly {
    len: usize,
    offset: usize,
    /// The transport has shown the header of the next part, and so it has been checked.
    begun: bool,
    target: Target,
}

pub(crate) enum Target {
    Receive(Active),
    Arrival(Key),
}

impl State {
    /// Starts to put together a message of `len` bytes, whose target `find` gives.
    pub(crate) fn begin_assembly(
        &mut self,
        key: Key,
        len: usize,
        find: impl FnOnce(&mut Self) -> Result<Target, Violation>,
    ) -> Result<(), Violation> {
        if self.link(key)?.assembly.is_some() {
            return Err(Violation("is a part out of sequence"));
        }
        let target = find(self)?;
        if let Target::Arrival(arrival) = target
            && let Some(arrival) = self.arrivals.get_mut(arrival)
        {
            arrival.bytes = self.work.spares.take(len.min(MAX_RESERVED));
        }
        let link = self.link(key)?;
        link.debts += 1;
        link.assembly = Some(Assembly { len, offset: 0, begun: false, target });
        Ok(())
    }

    /// Checks the header of a part of `len` bytes. A first part is matched now.
    fn begin_part(&mut self, key: Key, frame: Frame, len: usize) -> Result<(), Violation> {
        match (frame, &self.link(key)?.assembly) {
            (_, Some(Assembly { begun: true, .. })) => {}
            (Frame::EagerMore(more), Some(assembly)) if more.offset == assembly.offset as u64 => {}
            (Frame::EagerFirst(first), _) => {
                let info = TagInfo { tag: first.tag, len: first.len as usize };
                self.begin_assembly(key, info.len, |state| match state.match_posted(info) {
                    Some(receive) => Ok(Target::Receive(receive)),
                    None => {
                        let pending = Pending::Parts { receive: None };
                        state.keep(key, info, (&[], info.len), pending).map(Target::Arrival)
                    }
                })?;
            }
            _ => return Err(Violation("is a part out of sequence")),
        }
        let assembly = self.link(key)?.assembly.as_mut().expect("it has just been found or made");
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
    ) -> Result<(), Violation> {
        self.begin_part(key, frame, part.len())?;
        if let Some(assembly) = self.links.get_mut(key).and_then(|link| link.assembly.as_mut()) {
            match &mut assembly.target {
                Target::Receive(receive) => receive.unpack(assembly.offset, part),
                Target::Arrival(arrival) => {
                    if let Some(arrival) = self.arrivals.get_mut(*arrival) {
                        arrival.bytes.truncate(assembly.offset);
                        arrival.bytes.extend_from_slice(part);
                    }
                }
            }
        }
        self.advance_assembly(key, part.len());
        Ok(())
    }

    /// Offers `place` the destination of a part of `len` bytes.
    pub(crate) fn land_part(
        &mut self,
        key: Key,
        frame: Frame,
        (len, max_segments): (usize, usize),
        place: impl FnOnce(Segments) -> bool,
    ) -> Result<Option<Landing>, Violation> {
        self.begin_part(key, frame, len)?;
        let assembly = self.links.get_mut(key).and_then(|link| link.assembly.as_mut());
        let destination = assembly.and_then(|Assembly { offset, target, .. }| match target {
            Target::Receive(receive) => Some(receive.data.segments(*offset, len, max_segments)),
            Target::Arrival(arrival) => {
                let bytes = &mut self.arrivals.get_mut(*arrival)?.bytes;
                bytes.resize(*offset + len, 0);
                Some([IoVec::from(&mut bytes[*offset..])].into_iter().collect())
            }
        });
        Ok(destination.is_some_and(place).then_some(Landing::Eager { len }))
    }

    /// The next `len` bytes of the link's assembly are in place.
    pub(crate) fn advance_assembly(&mut self, key: Key, len: usize) {
        let Some(link) = self.links.get_mut(key) else { return };
        let whole = link.assembly.take_if(|assembly| {
            (assembly.offset, assembly.begun) = (assembly.offset + len, false);
            assembly.offset >= assembly.len
        });
        let Some(assembly) = whole else { return };
        link.debts -= 1;
        let key = match assembly.target {
            Target::Receive(receive) => return self.work.finish(receive),
            Target::Arrival(key) => key,
        };
        let Some(arrival) = self.arrivals.get_mut(key) else { return };
        match std::mem::replace(&mut arrival.pending, Pending::Nothing) {
            Pending::Parts { receive: Some(receive) } => {
                self.work.schedule(Task::Deliver(key, receive))
            }
            _ if arrival.am.is_some() => self.notices.push_back(Notice::Message(key)),
            _ => {}
        }
    }

    pub(crate) fn on_abandon(
        &mut self,
        key: Key,
        Abandon { status }: Abandon,
    ) -> Result<(), Violation> {
        let link = self.link(key)?;
        let assembly = link.assembly.take().ok_or(Violation("abandons nothing"))?;
        link.debts -= 1;
        let error = Error::from(status_from_wire(status));
        self.lose_assembly(assembly, error.context("the sender could not pack the message"));
        Ok(())
    }

    /// The rest will never come.
    pub(super) fn lose_assembly(&mut self, assembly: Assembly, error: Error) {
        let key = match assembly.target {
            Target::Receive(receive) => return self.work.fail(receive, error),
            Target::Arrival(key) => key,
        };
        let Some(arrival) = self.arrivals.get_mut(key) else { return };
        match std::mem::replace(&mut arrival.pending, Pending::Lost(error)) {
            Pending::Parts { receive: Some(receive) } => {
                self.work.schedule(Task::Deliver(key, receive))
            }
            _ if arrival.am.is_some() => drop(self.remove_arrival(key)),
            _ => self.drop_payload(key),
        }
    }
}
