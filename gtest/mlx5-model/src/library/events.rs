//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};

use super::device::Context;
use super::memory::address_of;
use super::queues::{Cq, Qp};
use super::{Object, abi, minus_one, object};
use crate::protocol::{Kind, Purpose};

pub type CompChannel = Object<abi::CompChannelHead, OwnedFd>;

#[unsafe(no_mangle)]
pub extern "C" fn ibv_create_comp_channel(context: &Context) -> Option<Box<CompChannel>> {
    object(|| {
        context.link.scope.attempt("CREATE_CHANNEL")?;
        let (id, signal) = context.link.create_channel(Purpose::Completions)?;
        let public = abi::CompChannelHead {
            context: address_of(context),
            fd: signal.as_raw_fd(),
            refcnt: 0,
        };
        Ok(Object::new(&context.link, Kind::Channel, id, public, signal))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_destroy_comp_channel(channel: Box<CompChannel>) -> c_int {
    channel.release()
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_cq_event(
    channel: &CompChannel,
    cq: &mut *const Cq,
    cq_context: &mut *mut c_void,
) -> c_int {
    minus_one(|| {
        *cq = channel.link.next_event(channel.id, &channel.private)?.value as *const Cq;
        // SAFETY: the queue cannot be destroyed until this event is acknowledged.
        *cq_context = unsafe { &**cq }.cq_context;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_ack_cq_events(cq: &Cq, count: u32) {
    cq.link.acknowledge(cq.id, count.into());
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_get_async_event(context: &Context, event: &mut abi::AsyncEvent) -> c_int {
    minus_one(|| {
        let reply = context.link.next_event(context.events.0, &context.events.1)?;
        *event = abi::AsyncEvent { element: reply.value, event_type: reply.data[1].into() };
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ibv_ack_async_event(event: &abi::AsyncEvent) {
    const CQ_ERROR: u32 = 0;
    // The object may go as soon as it is acknowledged, so the link is held apart from it.
    let (link, id) = if event.event_type == CQ_ERROR {
        // SAFETY: the event came from `ibv_get_async_event`, and has kept its object alive.
        let cq = unsafe { &*(event.element as *const Cq) };
        (cq.link.clone(), cq.id)
    } else {
        // SAFETY: as above. All the model's other events concern a queue pair.
        let qp = unsafe { &*(event.element as *const Qp) };
        (qp.link.clone(), qp.id)
    };
    link.acknowledge(id, 1);
}
