//! The memory domain of plain verbs: one region, and one key, for each registration.
#![allow(unsafe_code)]

use std::sync::Arc;

use memmap2::MmapRaw;
use ucs::Result;
use ucs::sys::ProcessBound;

use super::Adapter;
use super::key::IbKey;
use super::verbs::MemoryRegion;
use crate::memory::private_pages;
use crate::{
    Access, Allocation, Device, DomainAttributes, Interface, InterfaceParams, IoVec, LocalKey,
    MemoryDomain, Region, RegisterParams, Registration, RemoteKey,
};

pub(super) struct VerbsDomain(pub(super) ProcessBound<Arc<Adapter>>);

struct Registered {
    /// An empty range has none: the kernel refuses it, and adapters ignore the key of no bytes.
    region: Option<MemoryRegion>,
    memory: IoVec,
    access: Access,
    /// After the region, which must go first.
    _pages: Option<MmapRaw>,
}

impl Registration for Registered {
    fn pack_key(&self, out: &mut Vec<u8>) {
        let rkey = self.region.as_ref().map_or(0, MemoryRegion::rkey);
        IbKey::plain(rkey).pack(self.memory, self.access, out);
    }

    fn local_key(&self) -> LocalKey {
        LocalKey(self.region.as_ref().map_or(0, MemoryRegion::lkey))
    }
}

impl VerbsDomain {
    /// # Safety
    /// As for [`MemoryDomain::register`].
    unsafe fn region(
        &self,
        memory: IoVec,
        params: RegisterParams,
        pages: Option<MmapRaw>,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        let region =
            (memory.len > 0).then(|| unsafe { self.0.register(memory, &params, 0) }).transpose()?;
        Ok(Region::new(
            memory,
            Box::new(Registered { region, memory, access: params.access, _pages: pages }),
        ))
    }
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
unsafe impl MemoryDomain for VerbsDomain {
    fn query(&self) -> DomainAttributes {
        self.0.domain_attributes()
    }

    fn devices(&self) -> Vec<Device> {
        self.0.devices()
    }

    fn open_interface(&self, device: &Device, params: &InterfaceParams) -> Result<Interface> {
        self.0.open_interface(device, params)
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        self.allocate_with(len, access.into())
    }

    fn allocate_with(&self, len: usize, params: RegisterParams) -> Result<Allocation> {
        let (pages, memory) = private_pages(len)?;
        let params = RegisterParams { local_write: true, dmabuf: None, ..params };
        // SAFETY: the registration owns the pages, which nothing else refers to.
        unsafe { Ok(Allocation::new(self.region(memory, params, Some(pages))?)) }
    }

    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { self.region(memory, params, None) }
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        IbKey::unpack(packed)
    }
}
