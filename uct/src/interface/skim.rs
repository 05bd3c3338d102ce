//! The cheap start of a round: messages that a transport can show in place, and transports that
//! have nothing to show. What is hidden here is for ucp, and is not stable.

use ucs::Status;
use ucs::copy::Stores;

use super::{AnyTransport, Endpoint, Interface, Started};
use crate::shm::{Inlet, Outbox, RING_BATCH, Sighting};

impl Interface {
    /// The cheap start of a round: offers `take` the messages that the transport can show in
    /// place, until it declines one. Returns whether the round needs [`poll`](Self::poll) too.
    #[doc(hidden)]
    #[inline(always)]
    pub fn skim(&mut self, mut take: impl FnMut(Endpoint, u8, &[u8]) -> bool) -> bool {
        self.skim_with(
            &mut take,
            #[inline(always)]
            |take, mut inlet| {
                let endpoint = inlet.endpoint();
                (0..RING_BATCH).all(|_| inlet.offer(|id, data| take(endpoint, id, data)))
            },
            |take, endpoint, id, data| take(endpoint, id, data),
        )
    }

    /// Like [`skim`](Self::skim), but where there are inlets `drain` gets those. It takes a bounded
    /// number of messages, and returns false if it stopped at something that it could not take.
    #[doc(hidden)]
    #[inline(always)]
    pub fn skim_with<T>(
        &mut self,
        user: &mut T,
        mut drain: impl FnMut(&mut T, Inlet<'_>) -> bool,
        mut take: impl FnMut(&mut T, Endpoint, u8, &[u8]) -> bool,
    ) -> bool {
        match &mut self.transport {
            AnyTransport::Shm(shm) => shm.skim(|inlet| drain(user, inlet)),
            _ if self.at_rest => false,
            AnyTransport::RcMlx5(rc) => {
                rc.skim(|endpoint, id, data| take(user, endpoint, id, data))
            }
            _ => self.check_rest(),
        }
    }

    /// Cheaper still, for a caller that spins. Rounds must come between its looks from time to
    /// time, and after each that finds messages.
    #[doc(hidden)]
    #[inline(always)]
    pub fn look(&mut self) -> Sighting<'_> {
        match &mut self.transport {
            AnyTransport::Shm(shm) => shm.look(),
            _ if self.at_rest => Sighting::Nothing,
            _ => Sighting::Unknown,
        }
    }

    /// Gets ready for the messages that are likely to be sent next.
    #[doc(hidden)]
    #[inline]
    pub fn use_spare_time(&mut self) {
        if let AnyTransport::Shm(shm) = &mut self.transport {
            shm.use_spare_time();
        }
    }

    /// Like [`am_bcopy`](Self::am_bcopy), but `pack` is also told how a long copy is best written.
    #[doc(hidden)]
    #[inline(always)]
    pub fn am_bcopy_with(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        mut pack: impl FnMut(&mut [u8], Stores) -> usize,
    ) -> Result<Started, Status> {
        match &mut self.transport {
            AnyTransport::Shm(shm) if len <= self.capabilities.am.copy.max => {
                shm.send(endpoint, id, len, pack)
            }
            _ => self.am_bcopy(endpoint, id, len, |frame| pack(frame, Stores::Cached)),
        }
    }

    /// An outbox for `endpoint`, if it can have one yet.
    #[doc(hidden)]
    #[inline]
    pub fn outbox(&self, endpoint: Endpoint) -> Option<Outbox> {
        let AnyTransport::Shm(shm) = &self.transport else { return None };
        shm.outbox(endpoint)
    }

    /// Tells the peer of a message that an outbox has left unannounced.
    #[doc(hidden)]
    pub fn announce(&mut self, endpoint: Endpoint) {
        if let AnyTransport::Shm(shm) = &mut self.transport {
            shm.announce(endpoint);
        }
    }

    /// Says whether the transport needs polling, and remembers if it does not.
    #[inline(never)]
    pub(super) fn check_rest(&mut self) -> bool {
        self.at_rest = match &self.transport {
            AnyTransport::Tcp(tcp) => !tcp.busy,
            AnyTransport::Loopback(loopback) => !loopback.has_events(),
            AnyTransport::Cma(_) => true,
            AnyTransport::RcVerbs(rc) => rc.is_idle(),
            AnyTransport::RcMlx5(rc) => rc.is_idle(),
            AnyTransport::Shm(_) | AnyTransport::Other(_) => false,
        };
        !self.at_rest
    }
}
