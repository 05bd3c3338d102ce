//! Noticing a host that has stopped answering while we have bytes for it.
//!
//! The kernel's keepalive covers only idle connections. Its user timeout would cover the rest, but
//! also ends a connection to a live peer that is not reading. Such a peer's kernel answers every
//! probe of its full window, so we look now and then for transmissions that got no answer.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use ucs::slab::Key;
use ucs::sys::{Alarm, Interest, Poller};
use ucs::{Error, Result, error};

use super::Tcp;
use super::socket::Delivery;

/// The poller's token for the alarm. No connection has it.
pub(super) const ALARM: u64 = u64::MAX;
/// How often we look within the limit.
const LOOKS: u32 = 8;

/// What the last look made of a connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Standing {
    /// It had nothing to deliver, and is not looked at.
    #[default]
    Clear,
    Sending,
    /// The answer may only have been on its way, so it takes a second look to tell.
    Unanswered,
}

pub(super) struct Vigil {
    /// The silence that keepalive allows an idle connection, if there is any limit.
    limit: Option<Duration>,
    /// The connections that are not clear.
    listed: Vec<Key>,
    due: Option<Instant>,
    /// For an interface that may sleep.
    alarm: Option<Alarm>,
}

impl Vigil {
    /// Takes the limit from the options of `listener`, which all our sockets share.
    pub(super) fn new(listener: BorrowedFd<'_>, poller: &Poller, may_sleep: bool) -> Result<Self> {
        let limit = || {
            sockopt::socket_keepalive(listener).ok().filter(|&is_on| is_on)?;
            let probing =
                sockopt::tcp_keepintvl(listener).ok()? * sockopt::tcp_keepcnt(listener).ok()?;
            Some(sockopt::tcp_keepidle(listener).ok()? + probing)
        };
        let alarm = may_sleep.then(Alarm::new).transpose()?;
        alarm.iter().try_for_each(|fd| poller.watch(fd, ALARM, Interest::NONE, Interest::READ))?;
        Ok(Self { limit: limit(), listed: Vec::new(), due: None, alarm })
    }

    /// Has a connection looked at, since it may have been written to.
    #[cold]
    pub(super) fn list(&mut self, key: Key, standing: &mut Standing) {
        *standing = Standing::Sending;
        self.listed.extend(self.limit.map(|_| key));
        if self.due.is_none() {
            self.plan(Instant::now());
        }
    }

    fn plan(&mut self, now: Instant) {
        self.due = self.limit.filter(|_| !self.listed.is_empty()).map(|limit| now + limit / LOOKS);
        if let Some(alarm) = &mut self.alarm {
            alarm.set(self.due);
        }
    }

    #[inline]
    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| due <= now)
    }
}

pub(super) fn silence_error() -> Error {
    error!(
        EndpointTimeout,
        "the peer's host answered nothing for UCX_TCP_KEEPIDLE and UCX_TCP_KEEPCNT times \
         UCX_TCP_KEEPINTVL"
    )
}

impl Tcp {
    /// Ends the connections whose peer's host has been silent for too long.
    #[cold]
    pub(super) fn look_for_silence(&mut self, now: Instant) {
        let Some(limit) = self.vigil.limit else { return };
        for key in std::mem::take(&mut self.vigil.listed) {
            let Some(connection) = self.connections.get_mut(key) else { continue };
            let worst = connection.sockets().map(|socket| socket.delivery(limit / 4)).max();
            connection.standing = match worst {
                Some(Delivery::Unanswered { silence })
                    if silence >= limit && connection.standing == Standing::Unanswered =>
                {
                    connection.sever(silence_error(), &mut self.pool);
                    self.settle(key);
                    continue;
                }
                Some(Delivery::Unanswered { .. }) => Standing::Unanswered,
                Some(Delivery::UnderWay) => Standing::Sending,
                Some(Delivery::Done) | None => Standing::Clear,
            };
            self.vigil.listed.extend((connection.standing != Standing::Clear).then_some(key));
        }
        self.vigil.plan(now);
    }
}
