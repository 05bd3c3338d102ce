//! Rendezvous: only a message's header travels until a receive has matched it.
//!
//! The sender announces the message, and may offer a key to its memory. The receiver chooses: it
//! reads the payload and acknowledges, or pulls it as a stream. A read that fails becomes a pull.

mod get;
mod stream;

pub(crate) use get::{Offers, ReadState};
pub(crate) use stream::{pull, stream};
use ucs::Status;
use ucs::slab::Key;

use crate::TagInfo;
use crate::engine::{
    Active, Engine, FollowUp, Grant, Operation, Outlet, Sent, State, Step, Violation,
};
use crate::protocol::Protocol;
use crate::tag::Pending;
use crate::wire::{Announce, Offer};

pub(crate) fn announce(
    outlet: &mut Outlet<'_>,
    send: &mut Operation,
    protocol: Protocol,
    offers: Offers<'_>,
) -> Result<Sent, Status> {
    let made = send.data.as_contiguous().and_then(|memory| offers.make(protocol, memory));
    let made = made.filter(|(offer, _)| offer.len() <= outlet.copy_limit::<Announce>());
    let (offer, region) = made.unwrap_or_default();
    // It is copied, and the answer is what the request waits for.
    let _ = outlet
        .send(Announce { tag: send.tag, sender: outlet.name, len: send.len as u64 }, offer)?;
    send.step = Step::AwaitReceiver { announced: true };
    send.grant = region.map(|region| Grant::Given { _region: region });
    Ok(Sent::Question)
}

impl State {
    pub(crate) fn on_announce(
        &mut self,
        link: Key,
        Announce { tag, sender, len }: Announce,
        offer: &[u8],
    ) -> Result<FollowUp, Violation> {
        if !offer.is_empty() && Offer::parse(offer).is_none() {
            return Err(Violation("ends in an offer that cannot be read"));
        }
        self.oblige(link);
        let (info, pending) =
            (TagInfo { tag, len: len as usize }, Pending::Rendezvous { link, sender });
        Ok(match self.tags.match_posted(info) {
            Some(receive) => FollowUp::Deliver(self.tags.record(info, offer, pending), receive),
            None => {
                self.tags.keep(info, offer, pending);
                FollowUp::Nothing
            }
        })
    }
}

impl Engine {
    /// Queues the first step of a receive that has matched an announcement.
    pub(crate) fn start_rendezvous(&mut self, key: Key, mut receive: Active, offer: &[u8]) {
        if receive.wanted() == 0 {
            return self.state.acknowledge(key, receive);
        }
        let offer = Offer::parse(offer).filter(|_| receive.data.as_contiguous().is_some());
        let accepted = offer.and_then(|offer| self.accept_offer(key, offer));
        let Some(link) = self.state.links.get_mut(key) else {
            return self.state.finished.add(receive, Err(Status::NotConnected.into()));
        };
        if let Some(offer) = offer
            && let Some((interface, remote_key)) = accepted
            && let Some(lane) = link.lane(interface)
        {
            receive.step = Step::Get { address: offer.address };
            receive.grant = Some(Grant::Taken(remote_key));
            lane.gets.push(receive);
        } else {
            link.fall_back_to_stream(receive);
        }
    }
}
