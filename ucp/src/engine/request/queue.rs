//! A queue that is linked through its requests.

use std::ptr::NonNull;

use super::{Active, Request};

/// Requests, oldest first. It owns them, and so may stand in for their `Active`s.
#[derive(Default)]
pub(crate) struct Queue(Option<(NonNull<Request>, NonNull<Request>)>);

impl Queue {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline(always)]
    pub(crate) fn has_several(&self) -> bool {
        self.0.is_some_and(|(first, last)| first != last)
    }

    #[inline]
    pub(crate) fn push(&mut self, mut request: Active) {
        request.next = None;
        match &mut self.0 {
            None => self.0 = Some((request.0, request.0)),
            Some((_, last)) => Active(std::mem::replace(last, request.0)).next = Some(request.0),
        }
    }

    #[inline]
    pub(crate) fn push_front(&mut self, mut request: Active) {
        request.next = self.0.map(|(first, _)| first);
        self.0 = Some((request.0, self.0.map_or(request.0, |(_, last)| last)));
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Active> {
        self.pop_if(|_| true)
    }

    #[inline(always)]
    pub(crate) fn pop_if(&mut self, wanted: impl FnOnce(&Active) -> bool) -> Option<Active> {
        let (first, last) = self.0?;
        let first = Some(Active(first)).filter(wanted)?;
        self.0 = first.next.map(|next| (next, last));
        Some(first)
    }

    /// Takes `request` out, in time that grows with its place.
    pub(crate) fn remove(&mut self, request: NonNull<Request>) -> Option<Active> {
        let (first, last) = self.0?;
        if first == request {
            return self.pop();
        }
        let mut before = Active(first);
        while before.next? != request {
            before = Active(before.next?);
        }
        before.next = Active(request).next;
        self.0 = Some((first, if last == request { before.0 } else { last }));
        Some(Active(request))
    }
}

impl Iterator for Queue {
    type Item = Active;

    fn next(&mut self) -> Option<Active> {
        self.pop()
    }
}
