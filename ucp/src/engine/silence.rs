//! `UCX_PEER_TIMEOUT`: failing the peers that we wait for and that make no progress.

use std::time::Duration;

use ucs::config::Value;
use ucs::error;
use ucs::slab::Key;

use super::{Engine, Link, Timer};
use crate::wire::{Frame, Ping};

/// Looks are counted and not time, so that our own absence is not held against a peer.
const LOOKS: u8 = 5;

impl Engine {
    pub(crate) fn ping(&mut self, key: Key) {
        let link = self.state.links.get_mut(key);
        if link.is_some_and(|link| !std::mem::replace(&mut link.pinged, true)) {
            self.state.say(key, Frame::Ping(Ping { reserved: 0 }));
        }
    }

    pub(super) fn plan_roll_call(&mut self) {
        let timeout = self.state.context.config().peer_timeout;
        if timeout != Duration::MAX {
            self.timers.set(timeout / LOOKS.into(), Timer::RollCall);
        }
    }

    /// Whether an endpoint or a request of ours depends on the link's peer.
    fn is_awaited(&self, link: &Link) -> bool {
        let is_held = |key: &Key| self.state.endpoints.get(*key).is_some_and(|e| e.handles > 0);
        self.ports[link.interface].carries_messages
            && (link.holders > 0
                || !link.is_quiet()
                || link.assembly.is_some()
                || link.inlet_of.iter().chain(&link.senders).any(is_held))
    }

    pub(super) fn call_roll(&mut self) {
        let awaited = self.state.links.iter().filter(|(_, link)| self.is_awaited(link));
        for key in awaited.map(|(key, _)| key).collect::<Vec<_>>() {
            let Some(link) = self.state.links.get_mut(key) else { continue };
            link.missed_calls = if link.pinged { link.missed_calls + 1 } else { 0 };
            if link.missed_calls < LOOKS {
                self.ping(key);
                continue;
            }
            let timeout = self.state.context.config().peer_timeout.to_text();
            let error =
                error!(EndpointTimeout, "the peer made no progress for UCX_PEER_TIMEOUT={timeout}");
            self.end_link(key, error);
        }
        self.plan_roll_call();
    }
}
