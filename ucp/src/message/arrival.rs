//! Messages that have arrived, or been announced, and have no receive yet.

use ucs::slab::Key;
use ucs::{Error, Status};

use crate::TagInfo;
use crate::am::glance::Glance;
use crate::data::Datatype;
use crate::engine::{Active, Engine, Line, Link, Sequel, State, Step, Task, Violation};
use crate::wire::{Ack, Frame};

/// What remains to be done for an arrival, besides copying its bytes.
pub(crate) enum Pending {
    Nothing,
    /// Its sender waits for an acknowledgement.
    Acknowledgement {
        sender: u64,
    },
    /// More parts are coming. A receive that matches meanwhile waits here.
    Parts {
        receive: Option<Active>,
    },
    /// Its payload is at the sender, and its bytes are the sender's offers.
    Rendezvous {
        sender: u64,
    },
    /// Its payload will never come. It keeps its place, so that the loss is not silent.
    Lost(Error),
}

impl Pending {
    /// The request that waits at the sender.
    pub(crate) fn sender(&self) -> Option<u64> {
        match *self {
            Self::Acknowledgement { sender } | Self::Rendezvous { sender } => Some(sender),
            _ => None,
        }
    }
}

pub(crate) struct Arrival {
    /// The tag of an active message is its [`AmWord`](crate::wire::AmWord).
    pub(crate) info: TagInfo,
    pub(crate) bytes: Vec<u8>,
    pub(crate) pending: Pending,
    pub(crate) link: Key,
    cost: usize,
    /// For an active message, its header and its sender's pair.
    pub(crate) am: Option<(Vec<u8>, u64)>,
}

impl State {
    /// Records an arrival with a copy of `bytes`. Its sender has counted `carried` bytes for it.
    #[inline]
    pub(crate) fn record(
        &mut self,
        link: Key,
        info: TagInfo,
        (bytes, carried): (&[u8], usize),
        pending: Pending,
    ) -> Result<Key, Violation> {
        let cost = self.charge(link, carried)?;
        if pending.sender().is_some() {
            self.link(link)?.debts += 1;
        }
        let bytes = self.work.spares.copy_of(bytes);
        Ok(self.arrivals.insert(Arrival { info, bytes, pending, link, cost, am: None }))
    }

    /// Records, without its bytes, an active message that was taken in as a glance.
    pub(crate) fn record_glance(&mut self, glance: Glance) -> Key {
        let (link, cost) = (glance.link, self.charge_late(glance.link, glance.len_with_header()));
        let info = TagInfo { tag: glance.word, len: glance.len as usize };
        let (bytes, pending) = (Vec::new(), Pending::Nothing);
        self.arrivals.insert(Arrival { info, bytes, pending, link, cost, am: None })
    }

    /// Whether receiving an arrival takes only a copy.
    #[cfg(feature = "capi")]
    pub(crate) fn is_at_hand(&self, key: Key) -> bool {
        self.arrivals.get(key).is_some_and(|arrival| matches!(arrival.pending, Pending::Nothing))
    }

    /// Takes an arrival off the books. The caller answers its sender, if that waits.
    #[inline]
    pub(crate) fn remove_arrival(&mut self, key: Key) -> Option<Arrival> {
        let mut arrival = self.arrivals.remove(key)?;
        self.refund(arrival.link, arrival.cost);
        if arrival.pending.sender().is_some()
            && let Some(link) = self.links.get_mut(arrival.link)
        {
            link.debts -= 1;
        }
        if let Some((header, _)) = arrival.am.take() {
            self.work.spares.give(header);
        }
        Some(arrival)
    }

    /// Frees what had come of an eager message that is lost.
    pub(super) fn drop_payload(&mut self, key: Key) {
        let Some(arrival) = self.arrivals.get_mut(key) else { return };
        let (link, len) = (arrival.link, arrival.info.len);
        (arrival.bytes, arrival.cost) = (Vec::new(), arrival.cost - len);
        self.refund(link, len);
    }

    /// Settles the messages of a link that has ended.
    pub(crate) fn lose_arrivals(&mut self, ended: Key, link: &mut Link, error: &Error) {
        self.close_account(&link.account);
        if let Some(assembly) = link.assembly.take() {
            self.lose_assembly(assembly, error.clone());
        }
        for index in 0..if link.debts > 0 { self.arrivals.slots() } else { 0 } {
            let arrival = self.arrivals.key_at(index).and_then(|key| self.arrivals.get_mut(key));
            let Some(arrival) = arrival.filter(|arrival| arrival.link == ended) else { continue };
            match arrival.pending {
                Pending::Acknowledgement { .. } => arrival.pending = Pending::Nothing,
                Pending::Rendezvous { .. } => arrival.pending = Pending::Lost(error.clone()),
                _ => {}
            }
        }
    }

    /// Queues the acknowledgement of a receive that has its message. The receive finishes only
    /// when that is on its way, since its owner may make no more progress afterwards.
    pub(crate) fn acknowledge(&mut self, key: Key, mut receive: Active) {
        (receive.step, receive.ticket) = (Step::Acknowledge, Default::default());
        match self.links.get_mut(key) {
            Some(link) => link.push(Line::Replies, receive),
            None => return self.work.finish(receive),
        }
        self.work.schedule(Task::Transmit(key));
    }
}

impl Engine {
    /// Drops an arrival that is out of matching. If its sender waits, the send completes.
    pub(crate) fn discard(&mut self, key: Key) {
        let state = &mut self.state;
        if let Some(Arrival { pending: Pending::Parts { .. }, .. }) = state.arrivals.get(key) {
            let nowhere = state.work.spawn(Step::Receive, Datatype::EMPTY, Sequel::Nothing);
            return self.deliver(key, nowhere);
        }
        let Some(Arrival { bytes, pending, link, .. }) = state.remove_arrival(key) else { return };
        state.work.spares.give(bytes);
        if let Some(sender) = pending.sender() {
            state.answer_discarded(link, Frame::Ack(Ack { sender }));
        }
    }

    /// Gives an arrival to the receive that matched it.
    #[inline(never)]
    pub(crate) fn deliver(&mut self, key: Key, mut receive: Active) {
        let state = &mut self.state;
        if let Some(Arrival { pending: Pending::Parts { receive: waiting }, .. }) =
            state.arrivals.get_mut(key)
        {
            receive.step = Step::Receive;
            *waiting = Some(receive);
            return;
        }
        let Some(Arrival { info, bytes, pending, link, .. }) = state.remove_arrival(key) else {
            return state.work.fail(receive, Status::NoMessage);
        };
        (receive.tag, receive.len) = (info.tag, info.len);
        match pending {
            Pending::Nothing | Pending::Parts { .. } => {
                receive.unpack(0, &bytes);
                state.work.finish(receive);
            }
            Pending::Acknowledgement { sender } => {
                receive.unpack(0, &bytes);
                receive.remote = sender;
                state.acknowledge(link, receive);
            }
            Pending::Rendezvous { sender } => {
                receive.remote = sender;
                self.start_rendezvous(link, receive, &bytes);
            }
            Pending::Lost(error) => state.work.fail(receive, error),
        }
        self.state.work.spares.give(bytes);
    }
}
