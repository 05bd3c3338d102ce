//! Letting go of links, and the one path by which a link ends, for whatever reason.

use std::time::Duration;

use ucs::slab::Key;
use ucs::{Error, Status, error, log};

use super::{Engine, Landing, Link, Release, Step, Task, Timer};
use crate::wire::{self, Frame};

/// How long a link that nothing holds is given to connect, so that it can be released in order.
const PATIENCE_WITH_UNUSED: Duration = Duration::from_secs(30);

impl Engine {
    /// One of a link's holders lets go of it.
    pub(crate) fn release_link(&mut self, key: Key) {
        let Some(link) = self.state.links.get_mut(key) else { return };
        (link.holders, link.owner, link.racer) = (link.holders - 1, None, None);
        if !link.proven {
            self.timers.set(PATIENCE_WITH_UNUSED, Timer::Unused(key));
        }
        self.state.work.schedule(Task::Transmit(key));
    }

    /// None of our requests is left on a link that is closing, or that nothing holds.
    #[inline(never)]
    pub(super) fn wind_down(&mut self, key: Key) {
        self.finish_closes(key);
        let Some(link) = self.state.links.get_mut(key) else { return };
        if link.holders > 0 || !link.is_quiet() {
            return;
        }
        let is_mute = !self.ports[link.interface].carries_messages;
        if link.release == Release::Owed && !is_mute {
            link.release = Release::Sent;
            return self.state.say(key, Frame::Release(wire::Release { reserved: 0 }));
        }
        if is_mute || link.peer_released && link.debts == 0 && link.controls.is_empty() {
            self.end_link(key, error!(ConnectionReset, "the peer has closed its endpoint"));
        } else if link.release == Release::Sent {
            // The peer may have one of them for its main link, and ours for a side link.
            self.give_up_sides(key);
        }
    }

    /// Ends a link: stops the transports' access to its buffers, then finishes each of its
    /// requests. Unmatched receives belong to the worker, and stay posted.
    #[cold]
    pub(crate) fn end_link(&mut self, key: Key, error: Error) {
        let Some(mut link) = self.state.remove_link(key) else { return };
        self.interfaces[link.interface].close(link.endpoint);
        if error.status() == Status::Io {
            log!(Diag, "closed a connection: {error}");
        }
        let ours = self.state.waiting.iter().take(if link.questions > 0 { usize::MAX } else { 0 });
        let names: Vec<_> =
            ours.filter(|(_, w)| w.link == Some(key)).map(|(name, _)| name).collect();
        self.end_companions(&link, &names, &error);

        let state = &mut self.state;
        if let Some(Landing::Bytes { endpoint, receive, .. }) = link.landing.take() {
            state.on_bytes_landed(endpoint, receive, 0);
        }
        // A piece that finishes now finds its whole gone, and no piece is left to outlive one.
        let waiting: Vec<_> = names.iter().filter_map(|&name| state.stop_waiting(name)).collect();
        // A receive that says that it was canceled has taken no message.
        let loss = match error.status() {
            Status::Canceled => error.clone().with_status(Status::ConnectionReset),
            _ => error.clone(),
        };
        let mut has_lost_work = link.order.has_unflushed();
        for request in link.take_all().chain(waiting) {
            if matches!(request.step, Step::Acknowledge) {
                // It has its message. Only the sender misses the news.
                state.work.finish(request);
            } else if request.endpoint.is_some() {
                has_lost_work = true;
                state.work.fail(request, error.clone());
            } else {
                state.work.fail(request, loss.clone());
            }
        }
        for mut close in std::mem::take(&mut link.closers) {
            if has_lost_work {
                close.doom(error.clone());
            }
            state.work.finish(close);
        }
        self.state.lose_arrivals(key, &mut link, &loss);

        for &endpoint in &link.senders {
            if let Some(endpoint) = self.state.endpoints.get_mut(endpoint) {
                endpoint.flushed = endpoint.submitted;
                endpoint.submitted += u64::from(has_lost_work);
            }
            self.state.endpoints.list_as_busy(endpoint);
            self.end_endpoint(endpoint, error.clone());
        }
        for &endpoint in &link.inlet_of {
            self.state.end_inlet(endpoint, error.clone());
        }
        if let Some(owner) = link.owner {
            self.on_side_ended(owner, key, &link, &error);
        }
        if let Some(endpoint) = link.racer {
            self.on_runner_lost(endpoint, key, error);
        }
    }

    /// Ends the other links through which the buffers of an ended link's requests can be reached,
    /// and lets go of its idle side links.
    fn end_companions(&mut self, link: &Link, names: &[Key], error: &Error) {
        for side in link.lanes.iter().flat_map(|lanes| lanes.side_links()) {
            match self.state.links.get_mut(side).filter(|side| !side.is_quiet()) {
                Some(busy) => {
                    busy.owner = None;
                    self.end_link(side, error.clone());
                }
                None => self.release_link(side),
            }
        }
        if names.is_empty() {
            return;
        }
        let is_offered = |name: &Key| {
            let step = self.state.waiting.get(*name).map(|waiting| waiting.request.step);
            matches!(step, Some(Step::AwaitReceiver { announced: true, .. }))
        };
        let has_offers = names.iter().any(is_offered);
        let is_companion = |other: &Link| match other.landing {
            Some(Landing::Data { receiver, .. }) if names.contains(&receiver) => true,
            _ => {
                has_offers
                    && other.is_peers_rail
                    && other.peer_worker() == link.peer_worker()
                    && self.interfaces[other.interface].capabilities().one_sided
            }
        };
        let companions = self.state.links.iter().filter(|(_, other)| is_companion(other));
        for key in companions.map(|(key, _)| key).collect::<Vec<_>>() {
            self.end_link(key, error.clone());
        }
    }

    /// Ends every link, endpoint and request.
    pub(super) fn fail_all(&mut self, error: &Error) {
        let links: Vec<_> = self.state.links.iter().map(|(key, _)| key).collect();
        for key in links {
            self.push_out(key);
            self.end_link(key, error.clone());
        }
        let endpoints: Vec<_> = self.state.endpoints.iter().map(|(key, _)| key).collect();
        for key in endpoints {
            self.state.cancel_stream(key);
            self.end_endpoint(key, error.clone());
        }
        self.settle(false);
        self.state.cancel_all_posted(error);
    }

    /// Finishes every request and closes every interface.
    pub(crate) fn shut_down(&mut self) {
        self.fail_all(&error!(Canceled, "the worker was dropped"));
        self.state.notices.clear();
        self.fork_hook = None;
        self.interfaces.clear();
        self.sockets = None;
    }
}
