//! Queue pairs, shared receive queues and address handles.

use std::ptr::null_mut;
use std::sync::Arc;

use rdma_core_sys::*;
use ucs::{Result, error};

use super::{CompletionQueue, Handle, Inbox, ProtectionDomain, check, report};

/// Receives in one call to the provider.
const RECEIVE_BATCH: usize = 16;

/// Posts one receive for each id and buffer, in chains.
///
/// # Safety
/// `queue` is live, and the adapter may write to each buffer until its receive completes.
#[inline]
unsafe fn post_receives<Q>(
    post: Post<Q, ibv_recv_wr>,
    queue: *mut Q,
    mut buffers: impl Iterator<Item = (u64, ibv_sge)>,
) -> Result<()> {
    let mut ranges = [ibv_sge::default(); RECEIVE_BATCH];
    let mut chain = [ibv_recv_wr::default(); RECEIVE_BATCH];
    let (ranges, chain) = (ranges.as_mut_ptr(), chain.as_mut_ptr());
    loop {
        let mut first = null_mut::<ibv_recv_wr>();
        // Linked from the back, since the order of empty buffers means nothing.
        for (index, (wr_id, range)) in (0..RECEIVE_BATCH).zip(&mut buffers) {
            // SAFETY: the index is inside both arrays.
            unsafe {
                let (sg_list, request) = (ranges.add(index), chain.add(index));
                sg_list.write(range);
                request.write(ibv_recv_wr { wr_id, next: first, sg_list, num_sge: 1 });
                first = request;
            }
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the chain is whole, and the caller vouches for the rest.
        check(unsafe { post(queue, first, &mut null_mut()) }, "posting receives")?;
    }
}

pub(crate) struct SharedReceiveQueue {
    raw: Handle<ibv_srq>,
    post: Post<ibv_srq, ibv_recv_wr>,
    domain: Arc<ProtectionDomain>,
}

impl SharedReceiveQueue {
    /// A queue with room for `len` receives of one buffer each.
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        len: u32,
        inbox: &Inbox,
    ) -> Result<Arc<Self>> {
        let context = domain.context();
        let Some(post) = context.ops().post_srq_recv else {
            return Err(error!(Unsupported, "{} has no shared receive queues", context.name()));
        };
        let attr = ibv_srq_attr { max_wr: len, max_sge: 1, srq_limit: 0 };
        let mut wanted = ibv_srq_init_attr { srq_context: Inbox::tag(Some(inbox)), attr };
        // SAFETY: the domain is live.
        let raw = unsafe { (context.verbs.ibv_create_srq)(domain.as_ptr(), &mut wanted) };
        let raw = Handle::new(raw, format_args!("creating a receive queue of {len} entries"))?;
        Ok(Arc::new(Self { raw, post, domain: domain.clone() }))
    }

    /// # Safety
    /// The adapter may write to each buffer until its receive completes or the queue is dropped.
    #[inline]
    pub(crate) unsafe fn post(&self, buffers: impl Iterator<Item = (u64, ibv_sge)>) -> Result<()> {
        // SAFETY: the queue is live, and the caller vouches for the buffers.
        unsafe { post_receives(self.post, self.raw.get(), buffers) }
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs are gone.
        let code = unsafe { (self.domain.context().verbs.ibv_destroy_srq)(self.raw.get()) };
        report(code, "destroying a shared receive queue");
    }
}

/// What a queue pair is made of.
#[derive(Clone)]
pub(crate) struct QueuePairSpec {
    /// One of `IBV_QPT_*`.
    pub(crate) kind: u32,
    pub(crate) sizes: ibv_qp_cap,
    pub(crate) sends: Arc<CompletionQueue>,
    pub(crate) receives: Arc<CompletionQueue>,
    pub(crate) shared: Option<Arc<SharedReceiveQueue>>,
    pub(crate) domain: Arc<ProtectionDomain>,
}

pub(crate) struct QueuePair {
    raw: Handle<ibv_qp>,
    post_send: Post<ibv_qp, ibv_send_wr>,
    post_recv: Post<ibv_qp, ibv_recv_wr>,
    /// Its sizes are those granted, which may be more than were asked for.
    spec: QueuePairSpec,
}

impl QueuePair {
    pub(crate) fn new(spec: &QueuePairSpec, inbox: Option<&Inbox>) -> Result<Self> {
        let (context, ops) = (spec.domain.context(), spec.domain.context().ops());
        let (Some(post_send), Some(post_recv)) = (ops.post_send, ops.post_recv) else {
            return Err(error!(Unsupported, "{} has no queue pairs", context.name()));
        };
        let mut wanted = ibv_qp_init_attr {
            qp_context: Inbox::tag(inbox),
            send_cq: spec.sends.as_ptr(),
            recv_cq: spec.receives.as_ptr(),
            srq: spec.shared.as_ref().map_or(null_mut(), |shared| shared.raw.get()),
            cap: spec.sizes,
            qp_type: spec.kind,
            sq_sig_all: 0,
        };
        // SAFETY: everything that it names is live.
        let raw = unsafe { (context.verbs.ibv_create_qp)(spec.domain.as_ptr(), &mut wanted) };
        let raw = Handle::new(raw, "creating a queue pair")?;
        let spec = QueuePairSpec { sizes: wanted.cap, ..spec.clone() };
        Ok(Self { raw, post_send, post_recv, spec })
    }

    #[inline]
    pub(crate) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live, and its number never changes.
        unsafe { (*self.raw.get()).qp_num }
    }

    pub(crate) fn sizes(&self) -> ibv_qp_cap {
        self.spec.sizes
    }

    /// Moves it to `attributes.qp_state`, and sets the other attributes that `mask` names.
    pub(crate) fn modify(
        &self,
        mut attributes: ibv_qp_attr,
        mask: u32,
        action: &str,
    ) -> Result<()> {
        let modify = self.spec.domain.context().verbs.ibv_modify_qp;
        // SAFETY: the queue pair is live.
        check(
            unsafe { modify(self.raw.get(), &mut attributes, (mask | IBV_QP_STATE) as i32) },
            action,
        )
    }

    /// # Safety
    /// The request is well formed, and the memory and address handle that it names stay valid for
    /// it until it completes or the queue pair is dropped. Inline data is copied at once.
    #[inline]
    pub(crate) unsafe fn post_send(&self, request: &mut ibv_send_wr) -> Result<()> {
        // SAFETY: the queue pair is live, and the caller vouches for the request.
        check(
            unsafe { (self.post_send)(self.raw.get(), request, &mut null_mut()) },
            "posting a send",
        )
    }

    /// # Safety
    /// The adapter may write to each buffer until its receive completes or the queue is dropped.
    pub(crate) unsafe fn post_receives(
        &self,
        buffers: impl Iterator<Item = (u64, ibv_sge)>,
    ) -> Result<()> {
        // SAFETY: the queue pair is live, and the caller vouches for the buffers.
        unsafe { post_receives(self.post_recv, self.raw.get(), buffers) }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the queue pair is live, and is not used again.
        let code = unsafe { (self.spec.domain.context().verbs.ibv_destroy_qp)(self.raw.get()) };
        report(code, "destroying a queue pair");
    }
}

/// The path that datagrams take to one port.
pub(crate) struct AddressHandle {
    raw: Handle<ibv_ah>,
    domain: Arc<ProtectionDomain>,
}

impl AddressHandle {
    pub(crate) fn new(domain: &Arc<ProtectionDomain>, mut path: ibv_ah_attr) -> Result<Self> {
        // SAFETY: the domain is live.
        let raw = unsafe { (domain.context().verbs.ibv_create_ah)(domain.as_ptr(), &mut path) };
        Ok(Self { raw: Handle::new(raw, "finding a path to the peer")?, domain: domain.clone() })
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_ah {
        self.raw.get()
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        let code = unsafe { (self.domain.context().verbs.ibv_destroy_ah)(self.as_ptr()) };
        report(code, "destroying an address handle");
    }
}
