//! The first frame of a message: its protocol is chosen when its turn and its credit have come.

use ucs::slab::Key;
use ucs::{Status, error};
use uct::{Access, Started};

use super::Allowance;
use super::flow::MAX_EAGER;
use crate::data::Shape;
use crate::engine::{Engine, Kind, Operation, Outlet, Sent, Step, Urge};
use crate::protocol::{Delivery, Protocol, Source};
use crate::wire::{Am, AmAnnounce, AmWord, Eager, EagerFirst, EagerSync, Frame};

impl Outlet<'_> {
    /// What may be sent now, or else what to do with the request whose turn it is.
    #[inline]
    pub(crate) fn allowance(&mut self) -> Result<Allowance, Sent> {
        match self.link.credit.allowance() {
            Allowance::Wait => Err(Sent::Stalled),
            Allowance::Ask(ask) => {
                self.link.controls.push_back(Frame::Ask(ask));
                Err(Sent::Part)
            }
            allowance => Ok(allowance),
        }
    }
}

impl Engine {
    /// Sends a whole message whose header is one `word`, with no request, if that is possible now.
    #[inline(always)]
    pub(crate) fn send_short(
        &mut self,
        link: Key,
        id: u8,
        word: u64,
        payload: &[u8],
    ) -> Option<Started> {
        let link = self.state.links.get_mut(link)?;
        if payload.len() >= link.inline_limit || !link.credit.is_plenty() {
            return None;
        }
        let interface = self.interfaces.get_mut(link.interface)?;
        let started = interface.am_short(link.endpoint, id, word, payload);
        started.ok().inspect(|_| link.credit.spend(payload.len()))
    }

    /// What kind of memory a request's buffer is, for one that needs `right` of its registration.
    /// A buffer in a library allocation then holds that.
    pub(crate) fn source_of(&mut self, request: &mut Operation, right: Access) -> Source {
        let memory = match (request.data.shape(), request.data.range()) {
            (Shape::Contiguous, Some(memory)) => memory,
            (Shape::Imported, _) => return Source::Imported,
            (Shape::Scattered, _) => return Source::Scattered,
            _ => return Source::Packed,
        };
        if request.held().is_none_or(|hold| hold.mapping.is_none())
            && let Some(found) = self.state.lookup.allocation(self.state.context.registry(), memory)
        {
            request.hold().mapping = Some(found);
        }
        match request.held().and_then(|hold| hold.mapping.as_ref()) {
            Some(mapping) if !mapping.access.contains(right) => Source::Host,
            Some(mapping) if mapping.is_mappable() => Source::Mappable,
            Some(_) => Source::Registered,
            None => Source::Host,
        }
    }

    pub(crate) fn begin_message(
        &mut self,
        key: Key,
        kind: Kind,
        send: &mut Operation,
    ) -> Result<Sent, Status> {
        let mut outlet = self.outlet(key);
        if outlet.link.blocked {
            return Err(Status::NoResource);
        }
        let limit = outlet.copy_limit::<AmAnnounce>();
        if matches!(kind, Kind::Am(_))
            && usize::from(AmWord::from_bits(send.tag).header_len) > limit
        {
            send.doom(error!(ExceedsLimit, "a header to this peer has at most {limit} bytes"));
            return Ok(Sent::All);
        }
        let is_too_long = send.len > MAX_EAGER - usize::from(u16::MAX);
        let delivery = match (kind, outlet.allowance()) {
            (_, Err(sent)) => return Ok(sent),
            (Kind::Am(Urge::Eager), _) if is_too_long => {
                send.doom(error!(ExceedsLimit, "an eager message has less than {MAX_EAGER} bytes"));
                return Ok(Sent::All);
            }
            _ if is_too_long => Delivery::Announced,
            (Kind::Am(Urge::Eager), _) => return send_eager(&mut outlet, kind, send),
            (Kind::Am(Urge::Rendezvous), _) | (_, Ok(Allowance::Header)) => Delivery::Announced,
            (Kind::TagSync, _) => Delivery::Synchronous,
            _ => Delivery::Plain,
        };
        let table = &outlet.link.lanes.as_ref().expect("a link that sends has lanes").table;
        if delivery == Delivery::Plain
            && send.len < table.inline_limit
            && send.data.shape() != Shape::Imported
        {
            return send_eager(&mut outlet, kind, send);
        }
        let table = table.clone();
        match table.message(delivery, self.source_of(send, Access::READ), send.len) {
            Protocol::Eager => send_eager(&mut self.outlet(key), kind, send),
            protocol => self.announce(key, kind, protocol, send),
        }
    }
}

fn send_eager(outlet: &mut Outlet<'_>, kind: Kind, send: &mut Operation) -> Result<Sent, Status> {
    let (tag, len, mut carried) = (send.tag, send.len, send.len);
    match kind {
        Kind::TagSync => {
            outlet.send_copy((EagerSync { tag, sender: outlet.name }, &[]), send, (len, true))?;
        }
        Kind::Tag if outlet.copies_whole::<Eager>(len) => {
            outlet.send_copy((Eager { tag }, &[]), send, (len, true))?;
        }
        Kind::Tag => {
            outlet.send_part(EagerFirst { tag, len: len as u64 }, send, len)?;
        }
        Kind::Am(_) => {
            let header = std::mem::take(&mut send.hold().header);
            let room = outlet.copy_limit::<Am>() - header.len();
            let first = if len <= room { len } else { room & !63 };
            let first = if outlet.copies(len) { first } else { 0 };
            let front = Am { word: tag, pair: send.remote, len: len as u64 };
            let sent = outlet.send_copy((front, &header), send, (first, false));
            carried += header.len();
            send.hold().header = header;
            sent?;
        }
    }
    outlet.link.credit.spend(carried);
    Ok(if send.is_doomed() {
        Sent::All
    } else if kind == Kind::TagSync {
        send.step = Step::AwaitReceiver { announced: false, cancellable: true };
        send.remote = outlet.name;
        Sent::Question
    } else {
        send.step = Step::More;
        if send.offset == len { Sent::All } else { Sent::Part }
    })
}
