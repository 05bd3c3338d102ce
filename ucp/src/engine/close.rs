//! Closing endpoints: gracefully, by force, and because they have failed.

use ucs::config::Value;
use ucs::slab::Key;
use ucs::{Error, error, log};

use super::{Active, Engine, Line, Sequel, Step, TIED, Task, Timer, Topic, Way};
use crate::data::Datatype;

impl Engine {
    /// One of the user's handles is gone. After the last, the endpoint's requests carry on, and
    /// then it closes.
    pub(crate) fn release_endpoint(&mut self, key: Key) {
        let Some(endpoint) = self.state.endpoints.get_mut(key) else { return };
        endpoint.handles -= 1;
        if endpoint.handles == 0 && !endpoint.is_reply && !endpoint.closing {
            let close = self.state.work.spawn(Step::Close, Datatype::EMPTY, Sequel::Nothing);
            self.begin_close(key, close);
        }
        self.state.tidy_endpoint(key);
    }

    /// Closes once the endpoint's requests are done and flushed. `close` fails if they were not,
    /// or stopped advancing for `UCX_CLOSE_TIMEOUT`.
    pub(crate) fn close(&mut self, key: Key, close: Active) {
        self.begin_close(key, close);
        self.settle(true);
        if self.state.endpoints.get(key).is_some_and(|endpoint| endpoint.error().is_none()) {
            self.time_close(key, None, 0);
        }
    }

    fn begin_close(&mut self, key: Key, mut close: Active) {
        self.state.cancel_stream(key);
        let Some(endpoint) = self.state.endpoints.get_mut(key) else {
            return self.state.work.finish(close);
        };
        (close.step, close.endpoint, endpoint.closing) = (Step::Close, Some(key), true);
        let has_lost_nothing = endpoint.submitted == endpoint.flushed;
        let is_done = endpoint.link().is_none() && has_lost_nothing && endpoint.early.is_empty();
        if endpoint.error().is_some() {
            self.end_landing(key, closed());
        }
        if is_done {
            self.end_endpoint(key, closed());
            return self.state.work.finish(close);
        }
        self.route(key, close);
    }

    pub(super) fn close_when_done(&mut self, key: Key, link: Key, close: Active) {
        if self.state.endpoints.get(key).is_some_and(|endpoint| endpoint.needs_flush()) {
            let step = Step::Flush { messages: true };
            let flush = self.state.work.spawn(step, Datatype::EMPTY, Sequel::Settled(link));
            // The close waits until it has heard how that flush went.
            self.state.links.get_mut(link).into_iter().for_each(|link| link.questions += 1);
            self.state.queue(link, Line::Rma, flush);
        }
        match self.state.links.get_mut(link) {
            Some(link) => link.closers.push(close),
            None => self.state.work.finish(close),
        }
        self.state.work.schedule(Task::Transmit(link));
    }

    /// Finishes the closes of a link on which none of our requests is left, but for those of
    /// endpoints with a stream receive that is being written.
    pub(super) fn finish_closes(&mut self, key: Key) {
        let closers = self.state.links.get_mut(key).map(|link| std::mem::take(&mut link.closers));
        for mut close in closers.into_iter().flatten() {
            let is_landing = close.endpoint.and_then(|key| self.state.landing_link(key)).is_some();
            let link = self.state.links.get_mut(key).expect("a close that need not wait ends none");
            if is_landing {
                link.closers.push(close);
                continue;
            }
            if let Some(fault) = link.order.fault.take() {
                close.doom(fault);
            }
            if let Some(endpoint) = close.endpoint {
                self.end_endpoint(endpoint, closed());
            }
            self.state.work.finish(close);
        }
    }

    /// Closes at once. The requests on the endpoint's connections fail as canceled.
    pub(crate) fn abort(&mut self, key: Key) {
        self.state.cancel_stream(key);
        let Some(endpoint) = self.state.endpoints.get_mut(key) else { return };
        endpoint.closing = true;
        let error = error!(Canceled, "the endpoint was closed by force");
        for link in [endpoint.link(), endpoint.inlet].into_iter().flatten() {
            self.push_out(link);
            self.end_link(link, error.clone());
        }
        self.end_endpoint(key, error);
    }

    /// The peer has closed its half of a tied pair.
    pub(super) fn hang_up(&mut self, key: Key, error: Error) {
        let Some(endpoint) = self.state.endpoints.get(key) else { return };
        let is_busy = |link: &Key| {
            self.state
                .links
                .get(*link)
                .is_some_and(|link| !link.is_quiet() || !link.closers.is_empty())
        };
        match endpoint.link().filter(is_busy) {
            // Both are closing, and the peer's worker may yet take what is left.
            Some(_) if endpoint.closing => {}
            // Nothing else would end requests that the peer never answers.
            Some(link) => self.end_link(link, error),
            None => self.end_endpoint(key, error),
        }
    }

    /// Looks four times within the timeout, and gives up if nothing advanced between any two.
    pub(super) fn time_close(&mut self, key: Key, last: Option<u64>, strikes: u8) {
        let Some(endpoint) = self.state.endpoints.get(key).filter(|e| e.error().is_none()) else {
            return;
        };
        let (link, timeout) = (endpoint.link(), self.state.context.config().close_timeout);
        let advances = link.map_or(0, |link| self.advances(link));
        let strikes = if last == Some(advances) { strikes + 1 } else { 0 };
        if strikes < 4 {
            return self.timers.set(timeout / 4, Timer::Close { endpoint: key, advances, strikes });
        }
        let error = error!(
            TimedOut,
            "closing could not flush: the peer took nothing for UCX_CLOSE_TIMEOUT={}",
            timeout.to_text()
        );
        match link {
            Some(link) => self.end_link(link, error),
            None => self.end_endpoint(key, error),
        }
    }

    /// How far our requests on a link and its side links have come.
    fn advances(&self, key: Key) -> u64 {
        let lanes = self.state.links.get(key).and_then(|link| link.lanes.as_deref());
        let links = lanes.into_iter().flat_map(|lanes| lanes.side_links()).chain([key]);
        links.filter_map(|link| self.state.links.get(link)).map(|link| link.advances).sum()
    }

    /// Makes `error` the answer to everything that is started on an endpoint from now on. A link
    /// that it held carries on with what is queued, and then tells the peer.
    pub(crate) fn end_endpoint(&mut self, key: Key, error: Error) {
        let state = &mut self.state;
        let Some(endpoint) = state.endpoints.get_mut(key).filter(|e| e.error().is_none()) else {
            return;
        };
        if !endpoint.closing && endpoint.handles > 0 {
            log!(Diag, "an endpoint failed: {error}");
        }
        let way = std::mem::replace(&mut endpoint.way, Way::Ended(error.clone()));
        let (pair, is_reply) = (endpoint.pair, endpoint.is_reply);
        if endpoint.is_watched {
            state.work.wake(Topic::Ended(key));
        }
        std::mem::take(&mut endpoint.early)
            .for_each(|request| state.work.fail(request, error.clone()));
        if let Way::Linked(link_key) = way
            && let Some(link) = state.links.get_mut(link_key)
        {
            if link.is_quiet() && !link.order.has_unflushed() {
                endpoint.flushed = endpoint.submitted;
            }
            endpoint.last_tally = crate::counters::Tally::of_link(link);
            link.senders.retain(|sender| *sender != key);
            link.has_lost_sender = true;
            link.reply.take_if(|reply| *reply == key);
            link.refresh();
            if !is_reply {
                link.holders -= 1;
                state.say_goodbye(link_key, pair, Sequel::Nothing);
            }
        }
        if let Way::Racing(race) = &way
            && pair & TIED == 0
        {
            // Whichever path connects tells the peer, whose half would wait for our stream.
            race.links().for_each(|link| state.say_goodbye(link, pair, Sequel::Nothing));
        }
        self.leave_way(way, Some(&error));
        self.end_landing(key, error);
        self.end_stream_soon(key);
        self.state.report_failure(key);
        self.state.tidy_endpoint(key);
    }

    /// Takes back the buffer of a stream receive that is being written, for a close that cannot
    /// wait for it. Only ending its connection does that.
    fn end_landing(&mut self, key: Key, error: Error) {
        let is_closing = self.state.endpoints.get(key).is_some_and(|endpoint| endpoint.closing);
        if let Some(link) = self.state.landing_link(key).filter(|_| is_closing) {
            self.end_link(link, error);
        }
    }
}

fn closed() -> Error {
    error!(NotConnected, "the endpoint was closed")
}
