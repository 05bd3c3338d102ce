//! Active messages: each is kept like an unexpected one, until a front has shown it to a handler.
//!
//! The copy that this takes frees the transport's buffer at once, and lets a handler send, or
//! keep the message, as it likes.

pub(crate) mod glance;

use std::collections::{HashMap, VecDeque};

use glance::Copied;
use rustc_hash::FxHashSet;
use ucs::codec::Field;
use ucs::slab::Key;
use ucs::{error, log};
use uct::{Inlet, Started};

use crate::TagInfo;
use crate::engine::{Active, Engine, Kind, Notice, State, Step, Topic, Urge, Violation};
use crate::message::{Arrival, Pending, Target};
use crate::wire::{Am, AmAnnounce, AmBrief, AmWord, Eager, EagerMore, Frame, Header, Offer};

/// Which ids have a handler, and the messages that wait for one.
#[derive(Default)]
pub(crate) struct Handlers {
    ids: FxHashSet<u16>,
    pub(crate) glances: glance::Glances,
    unhandled: HashMap<u16, VecDeque<Key>>,
}

/// An active message in a front's hands. It goes back to [`Engine::am_receive`] or
/// [`Engine::am_release`].
pub(crate) struct Incoming {
    arrival: Key,
    pub(crate) word: AmWord,
    pub(crate) header: Vec<u8>,
    /// Its payload, unless that is still at the sender.
    pub(crate) payload: Option<Vec<u8>>,
    pub(crate) len: usize,
    /// For [`State::reply_endpoint`].
    pub(crate) link: Key,
    pub(crate) pair: u64,
}

impl Incoming {
    #[inline(always)]
    fn take(key: Key, arrival: &mut Arrival) -> Option<Self> {
        let (header, pair) = arrival.am.take()?;
        let is_here = matches!(arrival.pending, Pending::Nothing);
        let payload = is_here.then(|| std::mem::take(&mut arrival.bytes));
        let (word, len) = (AmWord::from_bits(arrival.info.tag), arrival.info.len);
        Some(Self { arrival: key, word, header, payload, len, link: arrival.link, pair })
    }
}

fn split_header(word: u64, bytes: &[u8]) -> Result<(&[u8], &[u8]), Violation> {
    let split = bytes.split_at_checked(AmWord::from_bits(word).header_len.into());
    split.ok_or(Violation("is shorter than its header"))
}

impl State {
    #[inline]
    fn record_am(
        &mut self,
        (link, pair): (Key, u64),
        info: TagInfo,
        (header, bytes, carried): (&[u8], &[u8], usize),
        pending: Pending,
    ) -> Result<Key, Violation> {
        let key =
            self.record(link, info, (bytes, carried.saturating_add(header.len())), pending)?;
        if let Some(arrival) = self.arrivals.get_mut(key) {
            arrival.am = Some((self.work.spares.copy_of(header), pair));
        }
        Ok(key)
    }

    /// Takes up to `most` short messages with no header the short way, and returns how many.
    #[inline(never)]
    pub(crate) fn take_active_burst(
        &mut self,
        interface: usize,
        inlet: &mut Inlet<'_>,
        most: usize,
    ) -> usize {
        let link = self.link_of(interface, inlet.endpoint()).filter(|_| self.notices.is_empty());
        link.map_or(0, |link| self.handlers.glances.store_burst(link, inlet, most))
    }

    /// Takes one such message past the glances, if nothing has to be shown before it.
    #[inline(always)]
    pub(crate) fn take_glance(
        &mut self,
        interface: usize,
        inlet: &mut Inlet<'_>,
    ) -> Option<Copied> {
        let endpoint = inlet.endpoint();
        inlet.take_short(
            AmBrief::ID,
            #[inline(always)]
            |message| {
                let is_next = self.handlers.glances.takes_bare(message.word) && !self.has_news();
                Some(Copied::of(self.link_of(interface, endpoint).filter(|_| is_next)?, message))
            },
        )
    }

    /// Has the messages that were to go the short way go the long way after all.
    fn keep_glances(&mut self) {
        let glances: Vec<_> = std::iter::from_fn(|| self.handlers.glances.next()).collect();
        for (glance, parts) in glances.into_iter().rev() {
            // SAFETY: they are the bytes of the message, and are not cleared meanwhile.
            #[allow(unsafe_code)]
            let [header, payload] =
                parts.map(|part| unsafe { std::slice::from_raw_parts(part.base, part.len) });
            let key = self.record_glance(glance);
            if let Some(arrival) = self.arrivals.get_mut(key) {
                arrival.bytes = self.work.spares.copy_of(payload);
                arrival.am = Some((self.work.spares.copy_of(header), glance.pair));
            }
            self.notices.push_front(Notice::Message(key));
        }
    }

    #[inline]
    pub(crate) fn on_whole_am(
        &mut self,
        link: Key,
        (word, pair): (u64, u64),
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let (header, payload) = split_header(word, bytes)?;
        if !(self.notices.is_empty()
            && self.handlers.glances.store(link, (word, pair), (header.len(), bytes)))
        {
            let info = TagInfo { tag: word, len: payload.len() };
            let parts = (header, payload, info.len);
            let key = self.record_am((link, pair), info, parts, Pending::Nothing)?;
            self.notices.push_back(Notice::Message(key));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn on_am(
        &mut self,
        link: Key,
        Am { word, pair, len }: Am,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let ((header, first), info) =
            (split_header(word, bytes)?, TagInfo { tag: word, len: len as usize });
        if first.len() == info.len {
            return self.on_whole_am(link, (word, pair), bytes);
        }
        self.begin_assembly(link, info.len, |state| {
            let pending = Pending::Parts { receive: None };
            state
                .record_am((link, pair), info, (header, &[], info.len), pending)
                .map(Target::Arrival)
        })?;
        self.on_eager_part(link, Frame::EagerMore(EagerMore { offset: 0 }), first)
    }

    pub(crate) fn on_am_announce(
        &mut self,
        link: Key,
        AmAnnounce { word, pair, sender, len }: AmAnnounce,
        bytes: &[u8],
    ) -> Result<(), Violation> {
        let ((header, offers), info) =
            (split_header(word, bytes)?, TagInfo { tag: word, len: len as usize });
        if !Offer::is_list(offers) {
            return Err(Violation("ends in an offer that cannot be read"));
        }
        let pending = Pending::Rendezvous { sender };
        let key = self.record_am((link, pair), info, (header, offers, offers.len()), pending)?;
        self.notices.push_back(Notice::Message(key));
        Ok(())
    }
}

impl Engine {
    /// The longest header that every transport of this worker carries.
    pub(crate) fn max_am_header(&self) -> usize {
        let lanes =
            self.interfaces.iter().zip(&self.ports).filter(|(_, port)| port.carries_messages);
        let limits =
            lanes.map(|(interface, _)| interface.capabilities().am.copy.max - AmAnnounce::SIZE);
        limits.fold(u16::MAX.into(), usize::min)
    }

    /// Sends a short message on an endpoint's link with no request, if that is possible now.
    #[inline(always)]
    pub(crate) fn am_send_inline(
        &mut self,
        (link, pair): (Key, u64),
        (id, reply): (u16, bool),
        header: &[u8],
        payload: &[u8],
    ) -> Option<Started> {
        if header.is_empty()
            && let Some(brief) = AmBrief::new(AmWord { id, header_len: 0, reply }.to_bits(), pair)
        {
            return self.send_short(link, AmBrief::ID, brief.word, payload);
        }
        let word = AmWord { id, header_len: header.len().try_into().ok()?, reply }.to_bits();
        self.am_send_copied(link, (word, pair), header, payload)
    }

    #[inline(never)]
    fn am_send_copied(
        &mut self,
        link: Key,
        (word, pair): (u64, u64),
        header: &[u8],
        payload: &[u8],
    ) -> Option<Started> {
        let (link, len) = (self.state.links.get_mut(link)?, header.len() + payload.len());
        if len + (AmAnnounce::SIZE - Eager::SIZE) >= link.inline_limit || !link.credit.is_plenty() {
            return None;
        }
        let front = match AmBrief::new(word, pair) {
            Some(brief) => Frame::AmBrief(brief),
            None => Frame::Am(Am { word, pair, len: payload.len() as u64 }),
        };
        let ((id, front_len), interface) = (front.shape(), &mut self.interfaces[link.interface]);
        let started =
            interface.am_bcopy_with(link.endpoint, id, front_len + len, |mut frame, stores| {
                front.put(&mut frame);
                let (header_room, payload_room) = frame.split_at_mut(header.len());
                ucs::copy::slice(header, header_room);
                stores.copy(payload, payload_room);
                front_len + len
            });
        started.ok().inspect(|_| link.credit.spend(len))
    }

    pub(crate) fn am_send(
        &mut self,
        endpoint: Key,
        (id, reply, urge): (u16, bool, Urge),
        header: &[u8],
        mut send: Active,
    ) {
        let Ok(header_len) = header.len().try_into() else {
            let error = error!(ExceedsLimit, "a header has at most {} bytes", self.max_am_header());
            return self.state.work.fail(send, error);
        };
        (send.tag, send.step) =
            (AmWord { id, header_len, reply }.to_bits(), Step::Send(Kind::Am(urge)));
        send.hold().header = self.state.work.spares.copy_of(header);
        self.submit(endpoint, send);
    }

    /// Says whether the front has a handler for `id`. Messages without one wait for one.
    pub(crate) fn set_am_handled(&mut self, id: u16, is_handled: bool) {
        self.state.keep_glances();
        let State { handlers, notices, .. } = &mut self.state;
        if !is_handled {
            handlers.ids.remove(&id);
            return;
        }
        handlers.ids.insert(id);
        let waiting = handlers.unhandled.remove(&id).into_iter().flatten();
        waiting.rev().for_each(|key| notices.push_front(Notice::Message(key)));
    }

    /// Takes the message of a notice, unless it has no handler.
    #[inline]
    pub(crate) fn am_take(&mut self, key: Key) -> Option<Incoming> {
        let arrival = self.state.arrivals.get_mut(key)?;
        let id = AmWord::from_bits(arrival.info.tag).id;
        if self.state.handlers.ids.contains(&id) {
            return Incoming::take(key, arrival);
        }
        let waiting = self.state.handlers.unhandled.entry(id).or_insert_with(|| {
            log!(Diag, "active messages with id {id} wait for a handler or a claim");
            VecDeque::new()
        });
        if waiting.is_empty() {
            self.state.notices.push_back(Notice::Wake(Topic::Unhandled(id)));
        }
        waiting.push_back(key);
        None
    }

    /// Takes the oldest message for `id` that has found no handler.
    pub(crate) fn am_claim(&mut self, id: u16) -> Option<Incoming> {
        let key = self.state.handlers.unhandled.get_mut(&id)?.pop_front()?;
        self.am_unshelve(key)
    }

    /// Puts a message that a front keeps back into its arrival, where it takes no more memory than
    /// the budget has counted.
    #[cfg(feature = "capi")]
    pub(crate) fn am_shelve(&mut self, message: Incoming) -> Key {
        if let Some(arrival) = self.state.arrivals.get_mut(message.arrival) {
            arrival.am = Some((message.header, message.pair));
            message.payload.into_iter().for_each(|payload| arrival.bytes = payload);
        }
        message.arrival
    }

    pub(crate) fn am_unshelve(&mut self, key: Key) -> Option<Incoming> {
        Incoming::take(key, self.state.arrivals.get_mut(key)?)
    }

    /// Has the payload of `message` put in the buffer of `receive`.
    pub(crate) fn am_receive(&mut self, message: Incoming, receive: Active) {
        self.state.work.spares.give(message.header);
        if let (Some(arrival), Some(payload)) =
            (self.state.arrivals.get_mut(message.arrival), message.payload)
        {
            arrival.bytes = payload;
        }
        self.deliver(message.arrival, receive);
    }

    /// Likewise for a glance, of which the front has the `payload`.
    pub(crate) fn am_receive_glance(&mut self, payload: &[u8], mut receive: Active) {
        receive.len = payload.len();
        receive.unpack(0, payload);
        self.state.work.finish(receive);
    }

    /// Discards `message`. If its sender waits, the send completes.
    #[inline]
    pub(crate) fn am_release(&mut self, message: Incoming) {
        let Some(payload) = message.payload else {
            self.state.work.spares.give(message.header);
            return self.discard(message.arrival);
        };
        self.state.remove_arrival(message.arrival);
        self.state.work.spares.give(payload);
        self.state.work.spares.give(message.header);
    }
}
