//! Protection domains and memory regions.

use std::sync::Arc;

use rdma_core_sys::*;
use ucs::{Result, error};

use super::{Context, Handle, check, report};
use crate::{Dmabuf, IoVec};

pub(crate) struct ProtectionDomain {
    raw: Handle<ibv_pd>,
    context: Arc<Context>,
}

impl ProtectionDomain {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Arc<Self>> {
        // SAFETY: the context is live.
        let raw = unsafe { (context.verbs.ibv_alloc_pd)(context.as_ptr()) };
        let raw = Handle::new(raw, "allocating a protection domain")?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_pd {
        self.raw.get()
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Registers `memory`, which is not empty, with `IBV_ACCESS_*` flags.
    ///
    /// # Safety
    /// Until the region is dropped, the memory tolerates the accesses that `flags` allow.
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        memory: IoVec,
        flags: u32,
        dmabuf: Option<Dmabuf>,
    ) -> Result<MemoryRegion> {
        let (verbs, pd, IoVec { base, len }) = (self.context.verbs, self.as_ptr(), memory);
        let address = base.expose_provenance() as u64;
        // SAFETY: the domain is live, the kernel checks the range, and the caller vouches for
        // what happens to it.
        let raw = unsafe {
            match (dmabuf, verbs.ibv_reg_dmabuf_mr, verbs.ibv_reg_mr_iova2) {
                (Some(Dmabuf { fd, offset }), Some(register), _) => {
                    register(pd, offset, len, address, fd, flags as i32)
                }
                (Some(_), None, _) => {
                    return Err(error!(Unsupported, "this libibverbs cannot register a dma-buf"));
                }
                (None, _, Some(register)) => register(pd, base.cast(), len, address, flags),
                (None, _, None) => {
                    let flags = flags & !IBV_ACCESS_RELAXED_ORDERING;
                    (verbs.ibv_reg_mr)(pd, base.cast(), len, flags as i32)
                }
            }
        };
        let (name, kind) =
            (self.context.name(), if dmabuf.is_some() { " of a dma-buf" } else { "" });
        let raw = Handle::new(raw, format_args!("registering {len} bytes{kind} with {name}"))?;
        Ok(MemoryRegion { raw, memory, domain: self.clone() })
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: everything made from it is gone.
        let code = unsafe { (self.context.verbs.ibv_dealloc_pd)(self.as_ptr()) };
        report(code, "freeing a protection domain");
    }
}

pub(crate) struct MemoryRegion {
    raw: Handle<ibv_mr>,
    memory: IoVec,
    domain: Arc<ProtectionDomain>,
}

impl MemoryRegion {
    pub(crate) fn lkey(&self) -> u32 {
        // SAFETY: the region is live, and its keys never change.
        unsafe { (*self.raw.get()).lkey }
    }

    pub(crate) fn rkey(&self) -> u32 {
        // SAFETY: as above.
        unsafe { (*self.raw.get()).rkey }
    }

    /// Has the adapter map the pages of an on-demand region now, and not when it first needs each.
    pub(crate) fn prefetch(&self, for_writing: bool) -> Result<()> {
        // SAFETY: the context is live.
        let Some(advise) = (unsafe { extended_op!(self.domain.context.as_ptr(), advise_mr) })
        else {
            return Err(error!(Unsupported, "this adapter cannot prefetch pages"));
        };
        let advice = match for_writing {
            true => IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE,
            false => IBV_ADVISE_MR_ADVICE_PREFETCH,
        };
        let mut rest = self.memory;
        while rest.len > 0 {
            let IoVec { base, len } = rest.split_to(1 << 30);
            let mut range =
                ibv_sge { addr: base.addr() as u64, length: len as u32, lkey: self.lkey() };
            // SAFETY: the domain is live, and the list has one entry.
            let code = unsafe {
                advise(self.domain.as_ptr(), advice, IBV_ADVISE_MR_FLAG_FLUSH, &mut range, 1)
            };
            check(code, "prefetching pages")?;
        }
        Ok(())
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is live, and is not used again.
        let code = unsafe { (self.domain.context.verbs.ibv_dereg_mr)(self.raw.get()) };
        report(code, "deregistering memory");
    }
}
