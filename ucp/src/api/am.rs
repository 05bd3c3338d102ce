//! Active messages: a header and a payload, given to the handler of their id.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use ucs::Result;

use super::request::State;
use super::shared::{AmHandler, Shared};
use super::slot::Handle;
use super::waiters::OnDrop;
use super::{Endpoint, ReadRequest, RecvBuffer, SendBuffer, SendRequest, Worker};
use crate::am::Incoming;
use crate::am::glance::{Copied, Glance};
use crate::engine::{Topic, Urge};
use crate::wire::{AmBrief, AmWord, Header};

/// The protocol of an active message. By default it is chosen by size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AmOptions(Urge);

impl AmOptions {
    /// Its handler finds the payload there, whatever its size.
    pub const EAGER: Self = Self(Urge::Eager);
    /// Its payload stays at the sender until the handler asks for it.
    pub const RENDEZVOUS: Self = Self(Urge::Rendezvous);
}

impl Endpoint {
    /// Sends a copy of `header`, and `payload`, to the peer's handler for `id`. Handlers are
    /// called in the order of sending.
    ///
    /// If the request is dropped, the message is still sent.
    #[inline(always)]
    pub fn am_send<B: SendBuffer>(&self, id: u16, header: &[u8], payload: B) -> SendRequest<B> {
        self.am_send_with(id, header, payload, AmOptions::default())
    }

    /// Like [`am_send`](Self::am_send), with a protocol of the caller's choice.
    ///
    /// If the request is dropped, the message is still sent.
    #[inline(always)]
    pub fn am_send_with<B: SendBuffer>(
        &self,
        id: u16,
        header: &[u8],
        payload: B,
        AmOptions(urge): AmOptions,
    ) -> SendRequest<B> {
        let brief = AmBrief::new(AmWord { id, header_len: 0, reply: true }.to_bits(), self.pair);
        if let Some(AmBrief { word }) =
            brief.filter(|_| header.is_empty() && urge != Urge::Rendezvous)
            && self.send_express(AmBrief::ID, word, &payload)
        {
            return SendRequest(State::Done(payload));
        }
        self.send(
            (0, payload),
            |engine, link, bytes| match urge {
                Urge::Rendezvous => None,
                Urge::None | Urge::Eager => {
                    engine.am_send_inline((link, self.pair), (id, true), header, bytes)
                }
            },
            |engine, key, send| engine.am_send(key, (id, true, urge), header, send),
        )
    }
}

impl Worker {
    /// Has `handler` called, during progress, with each active message for `id`. It replaces an
    /// earlier one. Messages that came before it have waited for it.
    ///
    /// A handler may use the worker and its handles freely, but no handler runs within another.
    pub fn set_am_handler(&self, id: u16, handler: impl FnMut(AmMessage) + 'static) {
        self.replace_am_handler(id, Some(Rc::new(RefCell::new(handler))));
    }

    /// Has the messages for `id` wait for a later handler, or to be [claimed](Self::am_claim).
    pub fn remove_am_handler(&self, id: u16) {
        self.replace_am_handler(id, None);
    }

    fn replace_am_handler(&self, id: u16, mut handler: Option<AmHandler>) {
        let mut engine = self.shared.engine.borrow_mut();
        engine.state.handlers.glances.allow(id, handler.is_some(), Copied::MAX_LEN);
        engine.set_am_handled(id, handler.is_some());
        let mut handlers = self.shared.am_handlers.borrow_mut();
        let len = handlers.len().max(usize::from(id) + 1);
        handlers.resize(len, None);
        // The old one is dropped last, since it may hold handles.
        std::mem::swap(&mut handlers[usize::from(id)], &mut handler);
    }

    /// Takes the oldest message for `id` that waits because there is no handler. Makes no progress.
    #[must_use = "dropping a message discards it"]
    pub fn am_claim(&self, id: u16) -> Option<AmMessage> {
        let incoming = self.shared.engine.borrow().am_claim(id)?;
        Some(AmMessage::new(self.shared.clone(), incoming))
    }

    /// Waits until [`am_claim`](Self::am_claim) takes a message, which is how a task receives
    /// active messages. Dropping the future loses nothing.
    ///
    /// # Errors
    /// `NotConnected` in a child of `fork`.
    pub async fn am_claim_async(&self, id: u16) -> Result<AmMessage> {
        self.shared.until(Topic::Unhandled(id), || self.am_claim(id), || ()).await
    }

    /// The longest header that can be sent to any peer.
    pub fn max_am_header(&self) -> usize {
        self.shared.engine.borrow().max_am_header()
    }
}

/// An active message. A handler may keep it, and it then counts against `UCX_UNEXPECTED_BUDGET`.
///
/// Dropping it discards the payload, and lets the send complete.
pub struct AmMessage {
    worker: Rc<Shared>,
    body: Body,
}

enum Body {
    /// With its number. It gets an arrival only if its handler returns and leaves it alive.
    Glance(Copied, u64),
    Arrival(Incoming),
    /// The engine has it back.
    Gone,
}

impl Shared {
    /// Gives a glance to its handler.
    #[inline(always)]
    pub(super) fn show_glance(self: &Rc<Self>, copied: Copied) {
        let (glance, number) = (copied.glance, self.waiters.next_number());
        self.showing.set(Some(number));
        let _count_if_kept = OnDrop(|| {
            if self.showing.take().is_some() {
                self.keep_glance(number, glance);
            }
        });
        let message = AmMessage { worker: self.clone(), body: Body::Glance(copied, number) };
        self.show(AmWord::from_bits(glance.word).id, message);
    }

    #[cold]
    fn keep_glance(&self, number: u64, glance: Glance) {
        self.with_engine(|engine| {
            self.kept.borrow_mut().insert(number, engine.state.record_glance(glance));
        });
    }

    #[inline(always)]
    pub(super) fn show(&self, id: u16, message: AmMessage) {
        let handler = self.am_handlers.borrow().get(usize::from(id)).cloned().flatten();
        if let Some(handler) = handler {
            handler.borrow_mut()(message);
        }
    }
}

impl AmMessage {
    #[inline]
    pub(super) fn new(worker: Rc<Shared>, incoming: Incoming) -> Self {
        Self { worker, body: Body::Arrival(incoming) }
    }

    #[inline(always)]
    fn read<'a, T>(
        &'a self,
        of_glance: impl FnOnce(&'a Copied) -> T,
        of_arrival: impl FnOnce(&'a Incoming) -> T,
    ) -> T {
        match &self.body {
            Body::Glance(copied, _) => of_glance(copied),
            Body::Arrival(incoming) => of_arrival(incoming),
            Body::Gone => unreachable!("the engine has it back only as it is dropped"),
        }
    }

    /// The id that it was sent to.
    pub fn id(&self) -> u16 {
        self.read(|copied| AmWord::from_bits(copied.glance.word), |incoming| incoming.word).id
    }

    /// Its header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.read(|copied| copied.parts().0, |incoming| &incoming.header)
    }

    /// Its payload, unless that is still at the sender and needs [`recv`](Self::recv).
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        self.read(|copied| Some(copied.parts().1), |incoming| incoming.payload.as_deref())
    }

    /// The length of its payload.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.read(|copied| copied.parts().1.len(), |incoming| incoming.len)
    }

    /// An endpoint to its sender: our half of the pair if we have one, or else one that lasts as
    /// long as the sender's and has no stream to receive.
    pub fn reply_endpoint(&self) -> Endpoint {
        let (link, pair) = self.read(
            |Copied { glance, .. }| (glance.link, glance.pair),
            |incoming| (incoming.link, incoming.pair),
        );
        let key = self.worker.engine.borrow_mut().state.reply_endpoint(link, pair);
        Endpoint::new(&self.worker, key)
    }

    /// Has its payload put in `buffer`, from wherever it is. One that is too short fails with
    /// `Truncated`. If the request is dropped, the payload is lost.
    pub fn recv<B: RecvBuffer>(mut self, buffer: B) -> ReadRequest<B> {
        let (handle, receive) = Handle::receiving(&self.worker, 0, buffer);
        if let Body::Glance(copied, _) = &self.body {
            self.worker.with_engine(|engine| engine.am_receive_glance(copied.parts().1, receive));
        } else if let Body::Arrival(incoming) = std::mem::replace(&mut self.body, Body::Gone) {
            self.worker.with_engine(|engine| engine.am_receive(incoming, receive));
        }
        ReadRequest::started(handle)
    }

    #[inline(never)]
    fn release(&mut self) {
        match std::mem::replace(&mut self.body, Body::Gone) {
            Body::Glance(_, number) => self.worker.with_engine(|engine| {
                let arrival = self.worker.kept.borrow_mut().remove(&number);
                arrival.into_iter().for_each(|arrival| engine.discard(arrival));
            }),
            Body::Arrival(incoming) => {
                self.worker.with_engine(|engine| engine.am_release(incoming));
            }
            Body::Gone => {}
        }
    }
}

impl Drop for AmMessage {
    #[inline]
    fn drop(&mut self) {
        match self.body {
            Body::Glance(_, number) if self.worker.showing.get() == Some(number) => {
                self.worker.showing.set(None);
            }
            _ => self.release(),
        }
    }
}

impl fmt::Debug for AmMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "AmMessage(id {}, {} + {} bytes)",
            self.id(),
            self.header().len(),
            self.payload_len()
        )
    }
}
