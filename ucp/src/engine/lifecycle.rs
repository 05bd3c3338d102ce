//! Holding and releasing links, and the one path by which a link ends, for whatever reason.

use std::rc::Rc;

use ucs::slab::Key;
use ucs::{Error, Status, error, log};
use uct::Endpoint;

use super::link::Holding;
use super::{Engine, Queue, Step};
use crate::protocol::Table;

impl Engine {
    /// Gives a user's endpoint the link of a transport endpoint, which the peer may have made.
    pub(crate) fn hold(&mut self, interface: usize, endpoint: Endpoint, table: Rc<Table>) -> Key {
        let key = self.state.link_for(interface, endpoint);
        if let Some(link) = self.state.links.get_mut(key) {
            (link.holding, link.table) = (Holding::Yes, Some(table));
            link.update_inline_limit();
        }
        key
    }

    /// The user's endpoint is gone. Its sends carry on.
    pub(crate) fn release(&mut self, key: Key) {
        let Some(link) = self.state.links.get_mut(key) else { return };
        link.holding = Holding::Releasing;
        if link.error.is_some() {
            self.state.links.remove(key);
        } else {
            self.transmit(key);
            self.flush_replies(key);
        }
    }

    pub(super) fn lane_closed(&mut self, key: Key, interface: usize, error: Error) {
        let Some(link) = self.state.links.get_mut(key) else { return };
        let Some(place) = link.others.iter().position(|lane| lane.interface == interface) else {
            return self.fail(key, error.context(self.interfaces[interface].device()));
        };
        log!(Diag, "no longer reading through {}: {error}", self.interfaces[interface].device());
        let mut lane = link.others.swap_remove(place);
        while let Some(receive) = lane.in_flight.pop().or_else(|| lane.gets.pop()) {
            link.fall_back_to_stream(receive);
        }
        self.state.route(interface, lane.endpoint, None);
        self.transmit(key);
    }

    /// Ends a link: stops the transports' access to its buffers, then finishes each of its
    /// requests. Unmatched receives belong to the worker, and stay posted.
    #[cold]
    pub(crate) fn fail(&mut self, key: Key, error: Error) {
        let state = &mut self.state;
        let Some(link) = state.links.get_mut(key).filter(|link| link.error.is_none()) else {
            return;
        };
        let (held, had_obligations) = (link.holding == Holding::Yes, link.obligations > 0);
        if held || had_obligations || error.status() == Status::Io {
            log!(Diag, "an endpoint failed: {error}");
        }

        let mut queues = Vec::new();
        for lane in link.lanes() {
            self.interfaces[lane.interface].close(lane.endpoint);
            state.routes[lane.interface][lane.endpoint.0.index()] = None;
            queues.extend([&mut lane.in_flight, &mut lane.gets].map(std::mem::take));
        }
        queues.extend([&mut link.replies, &mut link.streams, &mut link.sends].map(std::mem::take));
        let assembly = link.assembly.take();
        (link.error, link.inline_limit, link.reads) = (Some(error.clone()), 0, Default::default());

        let mut answerless = Queue::default();
        if had_obligations {
            let ours = state.waiting.iter().filter(|(_, waiting)| waiting.link == key);
            let names: Vec<_> = ours.map(|(name, _)| name).collect();
            names
                .into_iter()
                .filter_map(|name| state.stop_waiting(name))
                .for_each(|r| answerless.push(r));
            state.lose_arrivals(key, assembly, &error);
        }
        for mut queue in [answerless].into_iter().chain(queues) {
            while let Some(request) = queue.pop() {
                match request.step {
                    // It has its message. Only the sender misses the news.
                    Step::Acknowledge => state.finished.succeed(request),
                    _ => state.finished.add(request, Err(error.clone())),
                }
            }
        }
        if !held {
            state.links.remove(key);
        }
    }

    /// Finishes every request and closes every interface.
    pub(crate) fn shut_down(&mut self) {
        let error = error!(Canceled, "the worker was dropped");
        let keys: Vec<_> = self.state.links.iter().map(|(key, _)| key).collect();
        for key in keys {
            self.flush_replies(key);
            self.fail(key, error.clone());
        }
        for receive in self.state.tags.take_all_posted() {
            self.state.finished.add(receive, Err(error.clone()));
        }
        self.interfaces.clear();
    }
}
