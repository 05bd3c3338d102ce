//! Cancelling requests. Each still has exactly one outcome, and that outcome is true.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use ucs::slab::Key;
use ucs::{Error, Status};

use super::Posted;
use crate::engine::{Engine, Line, Request, State, Step, Violation};
use crate::wire::{Cancel, Frame, Refused, status_to_wire};

impl Engine {
    /// Cancels a receive that has taken nothing yet, and says whether `request` was one.
    ///
    /// # Safety
    /// `request` is valid, and was started on this engine.
    pub(crate) unsafe fn cancel_receive(&mut self, request: NonNull<Request>) -> bool {
        // SAFETY: the caller vouches for it, and the engine is borrowed.
        let Some(receive) = (unsafe { request.as_ref().in_progress() }) else { return false };
        let found = match (receive.step, receive.tag, receive.endpoint) {
            (Step::Posted { mask }, tag, _) => {
                let is_it = |posted: &Posted| matches!(posted, Posted::One(one) if one.is(request));
                match self.state.tags.all_posted().unpost(tag, mask, is_it) {
                    Some(Posted::One(receive)) => Some(receive),
                    _ => None,
                }
            }
            (Step::TakeBytes { .. }, _, Some(endpoint)) if receive.offset == 0 => {
                self.state.endpoints.get_mut(endpoint).and_then(|e| e.inbox.withdraw(request))
            }
            _ => None,
        };
        found.map(|receive| self.state.work.fail(receive, Status::Canceled)).is_some()
    }

    /// Cancels a send of which nothing has gone, or asks the peer to forget an unmatched one.
    ///
    /// # Safety
    /// As for [`cancel_receive`](Self::cancel_receive).
    pub(crate) unsafe fn cancel_send(&mut self, request: NonNull<Request>) {
        // SAFETY: the caller vouches for it, and the engine is borrowed.
        let Some(send) = (unsafe { request.as_ref().in_progress() }) else { return };
        let (step, tag, name, state) = (send.step, send.tag, send.remote, &mut self.state);
        let Some(endpoint) = send.endpoint.and_then(|key| state.endpoints.get_mut(key)) else {
            return;
        };
        match (step, endpoint.link()) {
            (Step::Send(_), None) => {
                if let Some(send) = endpoint.early.remove(request) {
                    state.work.fail(send, Status::Canceled);
                }
            }
            (Step::Send(_), Some(key)) => {
                let Some(link) = state.links.get_mut(key) else { return };
                if let Some(send) = link.edit(Line::Sends, |sends| sends.remove(request)) {
                    link.unstall();
                    state.work.fail(send, Status::Canceled);
                    self.transmit(key);
                }
            }
            (Step::AwaitReceiver { announced, cancellable: true }, Some(link)) => {
                if let Ok((_, waiting)) = state.named(link, name) {
                    waiting.request.step = Step::AwaitReceiver { announced, cancellable: false };
                    state.say(link, Frame::Cancel(Cancel { tag, sender: name }));
                }
            }
            _ => {}
        }
    }
}

impl State {
    /// A message that has been matched or claimed is answered as usual.
    pub(crate) fn on_cancel(
        &mut self,
        link: Key,
        Cancel { tag, sender }: Cancel,
    ) -> Result<(), Violation> {
        let is_it = |&key: &Key| {
            self.arrivals
                .get(key)
                .is_some_and(|a| a.link == link && a.pending.sender() == Some(sender))
        };
        if let Some(key) = self.tags.matcher.withdraw_unexpected(tag, is_it) {
            self.remove_arrival(key);
            let status = status_to_wire(Status::Canceled);
            self.answer_discarded(link, Frame::Refused(Refused { name: sender, status }));
        }
        Ok(())
    }

    pub(crate) fn cancel_all_posted(&mut self, error: &Error) {
        for posted in self.tags.all_posted().take_all_posted() {
            match posted {
                Posted::One(receive) => self.work.fail(receive, error.clone()),
                Posted::Many(buffer) => self.retire(buffer, Some(error.clone())),
                Posted::Probe(_) => {}
            }
        }
    }
}
