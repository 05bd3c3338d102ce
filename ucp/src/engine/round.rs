//! A progress call: a round over every interface, or for a caller that spins, a look at them.

use uct::{Inlet, Sighting};

use super::{Engine, State};
use crate::am::glance::Copied;

/// What a [`look`](Engine::look) has found.
pub(crate) enum Sighted<'a> {
    Nothing,
    /// Nothing, but the interface with this index has a use for spare time.
    Leisure(usize),
    /// Messages on the interface with this index. A caller that has been spinning is likely to be
    /// waiting for one, and looking for a second would delay its answer by a cache miss.
    Messages(usize, Inlet<'a>, &'a mut State),
    /// A [`round`](Engine::round) is needed.
    Unknown,
}

impl Engine {
    /// Returns how much there was to do.
    #[inline(always)]
    pub(crate) fn progress(&mut self) -> usize {
        self.progress_or_take(false).unwrap_or(1)
    }

    /// Likewise, but if it `may_take` one, an active message that is all there is to do is returned
    /// for its handler.
    #[inline(always)]
    pub(crate) fn progress_or_take(&mut self, may_take: bool) -> Result<usize, Copied> {
        Ok(match self.look() {
            Sighted::Nothing => 0,
            Sighted::Leisure(index) => self.use_spare_time(index),
            Sighted::Messages(index, mut inlet, state) => {
                if may_take && let Some(copied) = state.take_glance(index, &mut inlet) {
                    self.note_one();
                    return Err(copied);
                }
                let is_taken = state.take_one(index, inlet);
                self.after_one(is_taken)
            }
            Sighted::Unknown => self.round(),
        })
    }

    #[inline(never)]
    pub(crate) fn use_spare_time(&mut self, index: usize) -> usize {
        self.interfaces[index].use_spare_time();
        0
    }

    /// It makes no call, and so an idle front need save no register. The pacer has a round follow
    /// any call that finds work, which is what keeps one busy peer from starving the others.
    #[inline(always)]
    pub(crate) fn look(&mut self) -> Sighted<'_> {
        if self.has_chores || self.state.work.pending || !self.pacer.skip() {
            return Sighted::Unknown;
        }
        let mut sighted = Sighted::Nothing;
        for (index, interface) in self.interfaces.iter_mut().enumerate() {
            match interface.look() {
                Sighting::Nothing => {}
                Sighting::Leisure => sighted = Sighted::Leisure(index),
                Sighting::Messages(inlet) => {
                    return Sighted::Messages(index, inlet, &mut self.state);
                }
                Sighting::Unknown => return Sighted::Unknown,
            }
        }
        sighted
    }

    /// Ends a call whose look has found messages.
    #[inline(always)]
    pub(crate) fn after_one(&mut self, is_taken: bool) -> usize {
        if !is_taken {
            return self.round();
        }
        self.settle(false);
        self.note_one()
    }

    /// Ends one that has taken a message and left no task.
    #[inline(always)]
    pub(crate) fn note_one(&mut self) -> usize {
        self.pacer.note_work(1);
        1
    }

    /// Polls each interface for one round.
    #[inline(never)]
    pub(crate) fn round(&mut self) -> usize {
        if self.pacer.is_due() {
            self.service();
        }
        let mut count = 0;
        for (index, interface) in self.interfaces.iter_mut().enumerate() {
            let needs_polling = interface.skim_with(
                &mut (&mut self.state, &mut count),
                #[inline(always)]
                |(state, count), inlet| state.drain(index, inlet, count),
                #[inline(always)]
                |(state, count), endpoint, id, data| {
                    **count += 1;
                    state.on_message(index, endpoint, id, data)
                },
            );
            if needs_polling {
                self.unskimmed |= 1 << (index % 64);
                self.has_chores = true;
            }
        }
        if self.has_chores || self.state.work.has_tasks() {
            count += self.finish_round();
        }
        self.pacer.note_work(count);
        count
    }

    /// Looks, if it is time, at what only a system call can tell.
    #[cold]
    #[inline(never)]
    fn service(&mut self) {
        let Some(now) = self.pacer.look() else { return };
        if self.state.context.is_inherited() {
            self.fail_inherited();
        }
        self.interfaces.iter_mut().for_each(|interface| interface.service(now));
        self.state.context.release_freed();
        (self.serviced_at, self.has_chores) = (Some(now), true);
    }

    #[cold]
    #[inline(never)]
    fn finish_round(&mut self) -> usize {
        let chosen = std::mem::take(&mut self.unskimmed);
        let mut count = self.resume_backlog() + self.poll(chosen);
        // Timers come last, so that what has arrived in time counts.
        if let Some(now) = self.serviced_at.take() {
            count += self.serve_sockets(now) + self.fire_timers(now);
            self.settle(false);
        }
        self.has_chores = !self.backlog.is_empty();
        count
    }

    /// Polls the interfaces whose index, modulo 64, is a bit of `chosen`.
    fn poll(&mut self, chosen: u64) -> usize {
        self.settle(false);
        let mut count = 0;
        for index in (0..self.interfaces.len()).filter(|index| chosen >> (index % 64) & 1 != 0) {
            while let Some(event) = self.interfaces[index].poll() {
                count += 1;
                if let Some((link, header)) = self.state.on_event(index, event) {
                    self.land(link, header);
                }
                self.settle(false);
            }
        }
        count
    }
}
