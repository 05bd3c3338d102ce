//! Asynchronous events. An adapter has one stream of them, which whoever reads first sorts into
//! the inboxes of all.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rdma_core_sys::*;
use rustix::event::{EventfdFlags, eventfd};
use ucs::slab::{Key, Slab};
use ucs::{Error, OsContext, Result, error, log};

use super::{Context, string_of};

/// What the adapter reported of an inbox's own queues.
#[derive(Debug)]
pub(crate) enum AsyncEvent {
    /// The queue pair with this number has failed.
    Failed(u32, Error),
    /// The failed or halted queue pair with this number will take no more shared receives.
    Drained(u32),
    /// The adapter, or a queue that all queue pairs share, no longer works.
    Fatal(Error),
}

struct Subscriber {
    events: Vec<AsyncEvent>,
    signal: Arc<OwnedFd>,
}

#[derive(Default)]
pub(super) struct Subscribers(Mutex<Slab<Subscriber>>);

impl Subscribers {
    fn lock(&self) -> MutexGuard<'_, Slab<Subscriber>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Subscriber {
    fn deliver(&mut self, event: AsyncEvent) {
        self.events.push(event);
        // It fails only if the counter is full, and the descriptor is then readable.
        let _ = rustix::io::write(&*self.signal, &1u64.to_ne_bytes());
    }
}

/// Receives the events of the queues that were made with it.
pub(crate) struct Inbox {
    context: Arc<Context>,
    key: Key,
    signal: Arc<OwnedFd>,
}

impl Inbox {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let signal = Arc::new(signal.doing("creating an event descriptor")?);
        let subscriber = Subscriber { events: Vec::new(), signal: signal.clone() };
        let key = context.subscribers.lock().insert(subscriber);
        Ok(Self { context: context.clone(), key, signal })
    }

    /// What a queue keeps as its context, for its events to find this inbox.
    pub(super) fn tag(inbox: Option<&Self>) -> *mut std::ffi::c_void {
        std::ptr::without_provenance_mut(inbox.map_or(0, |inbox| inbox.key.to_bits() as usize))
    }

    /// One of these is readable while [`take`](Self::take) has something to do.
    pub(crate) fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.context.async_fd(), self.signal.as_fd()]
    }

    /// The events since the last call.
    pub(crate) fn take(&self) -> Vec<AsyncEvent> {
        while self.sort_next() {}
        let mut subscribers = self.context.subscribers.lock();
        let events = subscribers.get_mut(self.key).map(|own| std::mem::take(&mut own.events));
        let events = events.unwrap_or_default();
        if !events.is_empty() {
            let _ = rustix::io::read(&*self.signal, &mut [0; 8]);
        }
        events
    }

    /// Delivers the adapter's next event, if there is one.
    fn sort_next(&self) -> bool {
        let (context, mut raw) = (&*self.context, ibv_async_event::default());
        // SAFETY: the context is live, and its descriptor does not block.
        if unsafe { (context.verbs.ibv_get_async_event)(context.as_ptr(), &mut raw) } != 0 {
            return false;
        }
        // SAFETY: the library returns a static string.
        let what = unsafe { string_of((context.verbs.ibv_event_type_str)(raw.event_type)) };
        let cause = error!(Io, "{} reports: {what}", context.name());
        // SAFETY: the type says which member is set, and destroying that object waits for the
        // acknowledgement below.
        let addressed = unsafe {
            let qp = raw.element.qp;
            match raw.event_type {
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    Some(((*qp).qp_context, AsyncEvent::Failed((*qp).qp_num, cause.clone())))
                }
                IBV_EVENT_QP_LAST_WQE_REACHED => {
                    Some(((*qp).qp_context, AsyncEvent::Drained((*qp).qp_num)))
                }
                IBV_EVENT_CQ_ERR => {
                    Some(((*raw.element.cq).cq_context, AsyncEvent::Fatal(cause.clone())))
                }
                IBV_EVENT_SRQ_ERR => {
                    Some(((*raw.element.srq).srq_context, AsyncEvent::Fatal(cause.clone())))
                }
                _ => None,
            }
        };
        let mut subscribers = context.subscribers.lock();
        if let Some((tag, event)) = addressed {
            let owner = Key::from_bits(tag.addr() as u64).and_then(|key| subscribers.get_mut(key));
            owner.into_iter().zip([event]).for_each(|(owner, event)| owner.deliver(event));
        } else if raw.event_type == IBV_EVENT_DEVICE_FATAL {
            for key in subscribers.iter().map(|(key, _)| key).collect::<Vec<_>>() {
                let subscriber = subscribers.get_mut(key).expect("it was just listed");
                subscriber.deliver(AsyncEvent::Fatal(cause.clone()));
            }
        }
        drop(subscribers);
        // Only now may the queue be destroyed, so its number cannot yet name another.
        // SAFETY: it is the event that was just read.
        unsafe { (context.verbs.ibv_ack_async_event)(&mut raw) };
        match raw.event_type {
            // Connections outlast a short outage, and fail by themselves in a long one.
            IBV_EVENT_PORT_ERR | IBV_EVENT_LID_CHANGE => log!(Warn, "{cause}"),
            _ => log!(Debug, "{cause}"),
        }
        true
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.context.subscribers.lock().remove(self.key);
    }
}
