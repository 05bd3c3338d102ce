//! Completion queues, and the channels that wake their owners.

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_core_sys::*;
use ucs::{Error, OsContext, Result, Status, error};

use super::{Context, Handle, Inbox, check, report, string_of};

/// Its descriptor is readable from a completion on an armed queue until [`clear`](Self::clear).
pub(crate) struct CompletionChannel {
    raw: Handle<ibv_comp_channel>,
    context: Arc<Context>,
}

impl CompletionChannel {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is live.
        let raw = unsafe { (context.verbs.ibv_create_comp_channel)(context.as_ptr()) };
        let raw = Handle::new(raw, "creating a completion channel")?;
        let channel = Self { raw, context: context.clone() };
        rustix::io::ioctl_fionbio(&channel, true).doing("preparing a completion channel")?;
        Ok(Arc::new(channel))
    }

    /// Takes the wake-ups that have come.
    pub(crate) fn clear(&self) {
        let (verbs, mut queue, mut tag) = (self.context.verbs, null_mut(), null_mut());
        // SAFETY: the channel is live and does not block, and destroying the queue that it names
        // waits for the acknowledgement.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.raw.get(), &mut queue, &mut tag) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queues are gone.
        let code = unsafe { (self.context.verbs.ibv_destroy_comp_channel)(self.raw.get()) };
        report(code, "destroying a completion channel");
    }
}

pub(crate) struct CompletionQueue {
    raw: Handle<ibv_cq>,
    poll: PollCq,
    notify: ReqNotifyCq,
    channel: Arc<CompletionChannel>,
}

impl CompletionQueue {
    /// A queue with room for `len` completions.
    pub(crate) fn new(
        channel: &Arc<CompletionChannel>,
        len: u32,
        inbox: Option<&Inbox>,
    ) -> Result<Arc<Self>> {
        let (context, ops) = (&channel.context, channel.context.ops());
        let (Some(poll), Some(notify)) = (ops.poll_cq, ops.req_notify_cq) else {
            return Err(error!(Unsupported, "{} has no completion queues", context.name()));
        };
        let (create, tag) = (context.verbs.ibv_create_cq, Inbox::tag(inbox));
        // SAFETY: the context and channel are live.
        let raw = unsafe { create(context.as_ptr(), len as i32, tag, channel.raw.get(), 0) };
        let raw = Handle::new(raw, format_args!("creating a completion queue of {len} entries"))?;
        Ok(Arc::new(Self { raw, poll, notify, channel: channel.clone() }))
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.raw.get()
    }

    /// Takes as many completions as there are and `room` holds. A queue that has broken gives
    /// none, and says so in an asynchronous event.
    #[inline]
    pub(crate) fn poll<'a>(&self, room: &'a mut [ibv_wc]) -> &'a [ibv_wc] {
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { (self.poll)(self.as_ptr(), room.len() as i32, room.as_mut_ptr()) };
        &room[..count.max(0) as usize]
    }

    /// Has the next completion wake the channel. Those that are already queued do not.
    pub(crate) fn arm(&self) -> Result<()> {
        // SAFETY: the queue is live.
        check(unsafe { (self.notify)(self.as_ptr(), 0) }, "arming a completion queue")
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs are gone.
        let code = unsafe { (self.channel.context.verbs.ibv_destroy_cq)(self.as_ptr()) };
        report(code, "destroying a completion queue");
    }
}

/// What a completion with a bad status means.
#[cold]
pub(crate) fn completion_error(context: &Context, completion: &ibv_wc) -> Error {
    let (status, meaning) = match completion.status {
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RNR_RETRY_EXC_ERR => {
            (Status::EndpointTimeout, "the peer stopped answering")
        }
        IBV_WC_REM_ACCESS_ERR => {
            (Status::InvalidAddress, "the peer's key is revoked, or does not allow that access")
        }
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => {
            (Status::Rejected, "the peer's adapter refused an operation")
        }
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => (
            Status::InvalidParam,
            "a local key does not cover its memory, or does not allow that access",
        ),
        IBV_WC_WR_FLUSH_ERR => (Status::ConnectionReset, "the adapter ended the connection"),
        _ => (Status::Io, "an operation failed"),
    };
    // SAFETY: the library returns a static string.
    let text = unsafe { string_of((context.verbs.ibv_wc_status_str)(completion.status)) };
    let (name, vendor) = (context.name(), completion.vendor_err);
    Error::new(status, format!("{meaning} ({name}: {text}, vendor code {vendor:#x})"))
}
