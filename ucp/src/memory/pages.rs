//! The memory behind a mapping that owns it.
#![allow(unsafe_code)]

use std::ptr;

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use ucs::{OsContext, Result, error, log};
use uct::{Access, Allocation, IoVec, Region};

use super::Domain;

/// Initialised bytes that stay where they are, and to which no Rust reference is kept.
pub(crate) struct Pages {
    pub(super) memory: IoVec,
    /// The caller chose their address, and may use it again as soon as they are unmapped. So no
    /// transfer can keep them.
    pub(super) is_fixed: bool,
    /// The domain through which local peers map them, and their allocation in it.
    shared: Option<(usize, Allocation)>,
    _own_mapping: Option<Unmap>,
    _adopted: Vec<u8>,
}

struct Unmap(IoVec);

impl Drop for Unmap {
    fn drop(&mut self) {
        // SAFETY: we made this mapping, and its owner is gone. If this fails, it leaks.
        let _ = unsafe { mm::munmap(self.0.base.cast(), self.0.len) };
    }
}

impl Pages {
    pub(super) fn adopt(mut bytes: Vec<u8>) -> Self {
        let memory = IoVec { base: bytes.as_mut_ptr(), len: bytes.len() };
        Self { memory, is_fixed: false, shared: None, _own_mapping: None, _adopted: bytes }
    }

    /// Zeroed pages, which local peers can map with `access` if one of `domains` allows it.
    ///
    /// # Safety
    /// Whatever is mapped `at` that address may be replaced.
    pub(super) unsafe fn allocate(
        domains: &[Domain],
        len: usize,
        access: Access,
        at: Option<*mut u8>,
    ) -> Result<Self> {
        if len == 0 {
            return Ok(Self::adopt(Vec::new()));
        }
        if let Some(address) = at.filter(|at| at.addr() % rustix::param::page_size() != 0) {
            return Err(error!(InvalidParam, "the fixed address {address:p} is not a page's"));
        }
        let action = format_args!("allocating {len} bytes");
        let private = |place: *mut u8, flags| {
            let rights = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the caller vouches for a fixed place, and any other is free.
            let base = unsafe { mm::mmap_anonymous(place.cast(), len, rights, flags) };
            base.mapping(action).map(|base| Unmap(IoVec { base: base.cast(), len }))
        };
        // Taken first, since the kernel might put the shared pages in that very place.
        let fixed = at.map(|at| private(at, MapFlags::PRIVATE | MapFlags::FIXED)).transpose()?;
        let share = |domain: &Domain| {
            let allocation = domain.inner.allocate(len, access)?;
            if let Some(Unmap(place)) = &fixed {
                let original = allocation.region().memory().base.cast();
                // SAFETY: an old length of zero makes a second view of shared pages, and leaves
                // the first alone. The place is ours.
                unsafe {
                    mm::mremap_fixed(original, 0, len, MremapFlags::MAYMOVE, place.base.cast())
                }
                .mapping(action)?;
            }
            Result::<_>::Ok(allocation)
        };
        let mappable = domains.iter().enumerate().find(|(_, domain)| domain.attributes.mappable);
        let shared = mappable.and_then(|(index, domain)| {
            let allocation =
                share(domain).inspect_err(|why| log!(Diag, "using private memory: {why}"));
            Some((index, allocation.ok()?))
        });
        let own = match (&shared, fixed) {
            (Some((_, allocation)), None) => {
                let memory = allocation.region().memory();
                return Ok(Self { memory, shared, ..Self::adopt(Vec::new()) });
            }
            (Some(_), Some(fixed)) => fixed,
            // Valgrind refuses a second view, and a refusal may have unmapped the place.
            (None, Some(fixed)) => {
                std::mem::forget(fixed);
                private(at.unwrap_or_default(), MapFlags::PRIVATE | MapFlags::FIXED)?
            }
            (None, None) => private(ptr::null_mut(), MapFlags::PRIVATE)?,
        };
        let (memory, is_fixed) = (own.0, at.is_some());
        Ok(Self { memory, is_fixed, shared, _own_mapping: Some(own), _adopted: Vec::new() })
    }

    /// The domain that allocated them, and its region, which may lie at another address.
    pub(super) fn shared(&self) -> Option<(usize, &Region)> {
        self.shared.as_ref().map(|(domain, allocation)| (*domain, allocation.region()))
    }
}
