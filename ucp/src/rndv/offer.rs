//! The sender's side of a rendezvous: announcing a message, with keys to its memory.

use smallvec::SmallVec;
use ucs::slab::Key;
use ucs::{Result, Status, error, log};
use uct::Access;

use crate::data::Shape;
use crate::engine::{Engine, Kind, Operation, Sent, Step};
use crate::protocol::Protocol;
use crate::wire::{AmAnnounce, Announce, Offer};

impl Engine {
    pub(crate) fn announce(
        &mut self,
        key: Key,
        kind: Kind,
        protocol: Protocol,
        send: &mut Operation,
    ) -> Result<Sent, Status> {
        self.scratch[1].clear();
        if let Protocol::Read(lane) = protocol {
            send.hold().pins.clear();
            let lanes = self.state.links.get(key).and_then(|link| link.lanes.as_deref());
            let domains: SmallVec<[_; 4]> =
                lanes.map(|lanes| lanes.offered_domains(lane)).unwrap_or_default();
            for domain in domains {
                if let Err(why) = self.offer(domain, send) {
                    log!(Diag, "cannot offer a message for reading: {why}");
                }
            }
        }
        let scratch = std::mem::take(&mut self.scratch[1]);
        let mut outlet = self.outlet(key);
        let header = send.held().map_or(&[][..], |hold| &hold.header);
        let fits = header.len() + scratch.len() <= outlet.copy_limit::<AmAnnounce>();
        let offers = if fits { &scratch[..] } else { &[] };
        let (tag, sender, len) = (send.tag, outlet.name, send.len as u64);
        // It is copied, and the answer is what the request waits for.
        let sent = match kind {
            Kind::Am(_) => outlet
                .send(AmAnnounce { word: tag, pair: send.remote, sender, len }, [header, offers]),
            Kind::Tag | Kind::TagSync => outlet.send(Announce { tag, sender, len }, [&[], offers]),
        };
        if sent.is_ok() {
            outlet.link.credit.spend_otherwise(header.len() + offers.len());
            outlet.link.count(crate::Protocol::Rendezvous, header.len() + len as usize);
            let cancellable = !matches!(kind, Kind::Am(_));
            (send.step, send.remote) =
                (Step::AwaitReceiver { announced: true, cancellable }, sender);
        }
        self.scratch[1] = scratch;
        sent.map(|_| Sent::Question)
    }

    /// Appends to the offers one for reading `send` through the domain with this `index`.
    fn offer(&mut self, index: usize, send: &mut Operation) -> Result<()> {
        let ([key, offers], domain) = (&mut self.scratch, &self.state.context.domains()[index]);
        let (data, hold) = send.split();
        let memory = data.range().ok_or(Status::Unsupported)?;
        let mapping =
            hold.mapping.as_deref().filter(|mapping| mapping.access.contains(Access::READ));
        key.clear();
        let (address, lasting) = match mapping.and_then(|m| Some((m, m.region(index)?))) {
            Some((mapping, region)) => {
                region.pack_key_into(key);
                (
                    region.memory().base.addr() + (memory.base.addr() - mapping.memory.base.addr()),
                    true,
                )
            }
            None if data.shape() == Shape::Imported => {
                return Err(error!(Unsupported, "it was imported for another adapter"));
            }
            None => {
                // SAFETY: the request keeps the pin, and drops it before it hands back the
                // buffer, which until then is only read.
                #[allow(unsafe_code)]
                let pin = || unsafe { domain.pin(memory, Access::READ.into()) };
                let pin = self.state.context.making_room(pin)?;
                pin.region().pack_revocable_key_into(key)?;
                hold.pins.push(pin);
                (memory.base.expose_provenance(), domain.is_adapter())
            }
        };
        Offer { domain: index as u8, lasting, address: address as u64, key }.append_to(offers);
        Ok(())
    }
}
