//! Event channels. Events wait here; the client's eventfd is readable exactly while some do.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{Adapter, Outcome, Refusal, kernel_requires};
use crate::protocol::{Id, Kind, Purpose, Reply};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Event {
    Completion,
    CqOverrun,
    QpFatal,
    InvalidRequest,
    AccessViolation,
    LastWqeReached,
}

impl Event {
    /// The hardware's number, and the `ibv_event_type`.
    fn numbers(self) -> (u16, u8) {
        match self {
            Self::Completion => (0, 0),
            Self::CqOverrun => (0x04, 0),
            Self::QpFatal => (0x05, 1),
            Self::InvalidRequest => (0x10, 2),
            Self::AccessViolation => (0x11, 3),
            Self::LastWqeReached => (0x13, 16),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Waiting {
    object: Id,
    cookie: u64,
    event: Event,
}

pub(super) struct Channel {
    purpose: Purpose,
    signal: OwnedFd,
    waiting: VecDeque<Waiting>,
}

pub(super) struct Subscription {
    channel: Id,
    number: u16,
    cookie: u64,
}

impl Channel {
    fn push(&mut self, waiting: Waiting) {
        if self.purpose != Purpose::DevxWithoutData || !self.waiting.contains(&waiting) {
            self.waiting.push_back(waiting);
            rustix::io::write(&self.signal, &1u64.to_ne_bytes()).expect("signalling an eventfd");
        }
    }

    fn settle(&self) {
        // The client decides whether the descriptor blocks.
        let mut descriptors = [PollFd::new(&self.signal, PollFlags::IN)];
        if self.waiting.is_empty() && poll(&mut descriptors, Some(&Timespec::default())) == Ok(1) {
            rustix::io::read(&self.signal, &mut [0; 8]).expect("draining an eventfd");
        }
    }
}

impl Adapter {
    pub(super) fn create_channel(
        &mut self,
        context: Id,
        purpose: Purpose,
        signal: Option<OwnedFd>,
    ) -> Outcome<Id> {
        if matches!(purpose, Purpose::Devx | Purpose::DevxWithoutData) {
            self.require_devx(context)?;
        }
        let signal = signal.ok_or(Refusal::Kernel(libc::EMFILE, "out of descriptors"))?;
        let id = self.add(context, Kind::Channel, Vec::new());
        self.channels.insert(id, Channel { purpose, signal, waiting: VecDeque::new() });
        if purpose == Purpose::Asynchronous {
            self.contexts.get_mut(&context).expect("an open context").asynchronous_events =
                Some(id);
        }
        Ok(id)
    }

    pub(super) fn subscribe(
        &mut self,
        context: Id,
        channel: Id,
        object: Id,
        numbers: &[u16],
        cookie: u64,
    ) -> Outcome<()> {
        self.find(context, Kind::Channel, channel)?;
        let known = self.objects.get(&object).is_some_and(|object| object.context == context);
        kernel_requires(known && (1..=16).contains(&numbers.len()), "bad subscription")?;
        let new = numbers.iter().map(|&number| Subscription { channel, number, cookie });
        self.subscriptions.entry(object).or_default().extend(new);
        Ok(())
    }

    /// Tells whoever listens: DevX subscribers, or the verbs channel for this kind of event.
    pub(super) fn raise(&mut self, object: Id, event: Event) {
        let verbs = self.objects[&object].cookie.and_then(|cookie| {
            let channel = match event {
                Event::Completion => self.cqs[&object].channel,
                _ => self.context_of(object).asynchronous_events,
            };
            Some((channel?, cookie))
        });
        let subscribed = (self.subscriptions.get(&object).into_iter().flatten())
            .filter(|subscription| subscription.number == event.numbers().0)
            .map(|subscription| (subscription.channel, subscription.cookie));
        for (channel, cookie) in subscribed.chain(verbs) {
            if let Some(channel) = self.channels.get_mut(&channel) {
                channel.push(Waiting { object, cookie, event });
            }
        }
    }

    /// The reply holds the object, its cookie, and the event's two numbers.
    pub(super) fn next_event(&mut self, context: Id, id: Id) -> Outcome {
        self.find(context, Kind::Channel, id)?;
        let channel = self.channels.get_mut(&id).expect("a live channel");
        let next = channel.waiting.pop_front().ok_or(Refusal::Kernel(libc::EAGAIN, "no event"))?;
        channel.settle();
        self.object(next.object).events_taken += 1;
        let (hardware, verbs) = next.event.numbers();
        Ok(Reply {
            errno: 0,
            id: next.object,
            value: next.cookie,
            data: vec![hardware as u8, verbs],
        })
    }

    /// Events that nobody has read go with their object.
    pub(super) fn forget_events(&mut self, object: Id) {
        self.subscriptions.remove(&object);
        for channel in self.channels.values_mut().filter(|channel| !channel.waiting.is_empty()) {
            channel.waiting.retain(|waiting| waiting.object != object);
            channel.settle();
        }
    }
}
