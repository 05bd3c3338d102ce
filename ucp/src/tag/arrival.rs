//! Messages that have arrived, or been announced, and have no receive yet.

use ucs::slab::{Key, Slab};
use ucs::{Error, Status};

use super::matcher::Matcher;
use super::{Assembly, TagInfo};
use crate::engine::{Active, Engine, State, Step};

/// The most memory kept in the buffers of delivered messages, for later ones to reuse.
const MAX_SPARE_BYTES: usize = 4 << 20;
/// What a kept buffer counts as at least, which also bounds how many there are.
const MIN_BUFFER: usize = 64;

/// What remains to be done for an arrival, besides copying its bytes.
pub(crate) enum Pending {
    Nothing,
    /// Its sender waits for an acknowledgement.
    Acknowledgement {
        link: Key,
        sender: u64,
    },
    /// More parts are coming. A receive that matches meanwhile waits here.
    Parts {
        receive: Option<Active>,
    },
    /// Its payload is at the sender, and its bytes are the sender's offer.
    Rendezvous {
        link: Key,
        sender: u64,
    },
    /// Its payload will never come. It keeps its place, so that the loss is not silent.
    Lost(Error),
}

pub(crate) struct Arrival {
    pub(super) info: TagInfo,
    pub(super) bytes: Vec<u8>,
    pub(super) pending: Pending,
}

#[derive(Default)]
pub(crate) struct Tags {
    pub(super) matcher: Matcher<Active, Key>,
    pub(super) arrivals: Slab<Arrival>,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Tags {
    /// The earliest posted receive that matches, told what it has matched.
    #[inline(always)]
    pub(crate) fn match_posted(&mut self, info: TagInfo) -> Option<Active> {
        let mut receive = self.matcher.take_posted(info.tag)?;
        (receive.tag, receive.len, receive.step) = (info.tag, info.len, Step::Receive);
        Some(receive)
    }

    /// Records an arrival with a copy of `bytes`.
    #[inline]
    pub(crate) fn record(&mut self, info: TagInfo, bytes: &[u8], pending: Pending) -> Key {
        let mut buffer = self.spare.pop().unwrap_or_default();
        self.spare_bytes -= buffer.capacity();
        buffer.reserve(bytes.len().max(MIN_BUFFER));
        buffer.extend_from_slice(bytes);
        self.arrivals.insert(Arrival { info, bytes: buffer, pending })
    }

    /// Records an arrival for later receives to match.
    #[inline(never)]
    pub(crate) fn keep(&mut self, info: TagInfo, bytes: &[u8], pending: Pending) -> Key {
        let key = self.record(info, bytes, pending);
        self.matcher.store(info.tag, key);
        key
    }

    #[inline]
    fn recycle(&mut self, mut buffer: Vec<u8>) {
        if self.spare_bytes + buffer.capacity() <= MAX_SPARE_BYTES {
            buffer.clear();
            self.spare_bytes += buffer.capacity();
            self.spare.push(buffer);
        }
    }

    pub(crate) fn take_all_posted(&mut self) -> Vec<Active> {
        self.matcher.take_all_posted()
    }
}

impl State {
    /// Settles the messages of a link that has failed.
    pub(crate) fn lose_arrivals(&mut self, failed: Key, assembly: Option<Assembly>, error: &Error) {
        if let Some(receive) = assembly.and_then(|assembly| assembly.lose(&mut self.tags, error)) {
            self.finished.add(receive, Err(error.clone()));
        }
        for index in 0..self.tags.arrivals.slots() {
            let key = self.tags.arrivals.key_at(index);
            let Some(arrival) = key.and_then(|key| self.tags.arrivals.get_mut(key)) else {
                continue;
            };
            match arrival.pending {
                Pending::Acknowledgement { link, .. } if link == failed => {
                    arrival.pending = Pending::Nothing;
                }
                Pending::Rendezvous { link, .. } if link == failed => {
                    arrival.pending = Pending::Lost(error.clone());
                }
                _ => {}
            }
        }
    }
}

impl Engine {
    /// Gives an arrival to the receive that matched it. Returns the link that was replied on.
    #[inline]
    pub(crate) fn deliver(&mut self, key: Key, mut receive: Active) -> Option<Key> {
        let state = &mut self.state;
        if let Some(Arrival { pending: Pending::Parts { receive: waiting }, .. }) =
            state.tags.arrivals.get_mut(key)
        {
            *waiting = Some(receive);
            return None;
        }
        let Some(Arrival { info, bytes, pending }) = state.tags.arrivals.remove(key) else {
            state.finished.add(receive, Err(Status::NoMessage.into()));
            return None;
        };
        (receive.tag, receive.len) = (info.tag, info.len);
        let replied_on = match pending {
            Pending::Nothing | Pending::Parts { .. } => {
                receive.data.unpack(0, &bytes);
                state.finished.succeed(receive);
                None
            }
            Pending::Acknowledgement { link, sender } => {
                receive.data.unpack(0, &bytes);
                receive.remote = sender;
                state.acknowledge(link, receive);
                Some(link)
            }
            Pending::Rendezvous { link, sender } => {
                receive.remote = sender;
                self.start_rendezvous(link, receive, &bytes);
                Some(link)
            }
            Pending::Lost(error) => {
                state.finished.add(receive, Err(error));
                None
            }
        };
        self.state.tags.recycle(bytes);
        if let Some(key) = replied_on
            && let Some(link) = self.state.links.get_mut(key)
        {
            link.obligations -= 1;
            self.transmit(key);
        }
        replied_on
    }
}
