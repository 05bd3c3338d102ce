//! The memory domain of an adapter that makes KSM keys.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::sys::ProcessBound;
use ucs::{Result, error, log};

use super::crew::Crew;
use super::issuer::Issuer;
use super::registration::Registered;
use super::{Mlx5Config, RelaxedOrdering, export};
use crate::ib::Adapter;
use crate::ib::domain::VerbsDomain;
use crate::ib::key::IbKey;
use crate::memory::private_pages;
use crate::{
    Access, Allocation, Device, DomainAttributes, Interface, InterfaceParams, IoVec, MemoryDomain,
    Region, RegisterParams, RemoteKey,
};

/// What a domain's registrations share, and keep alive.
pub(super) struct Shared {
    pub(super) adapter: Arc<Adapter>,
    pub(super) issuer: Arc<Issuer>,
    pub(super) crew: Crew,
    pub(super) config: Mlx5Config,
    pub(super) is_relaxed: bool,
}

impl Shared {
    /// The issuer, if its keys can be exported and imported.
    pub(super) fn sharing_issuer(&self) -> Result<&Arc<Issuer>> {
        if !self.issuer.capabilities.aliases {
            let name = self.adapter.context().name();
            return Err(error!(Unsupported, "the firmware of {name} does not share keys"));
        }
        Ok(&self.issuer)
    }
}

pub(super) struct DevxDomain(ProcessBound<Arc<Shared>>);

impl DevxDomain {
    pub(super) fn new(adapter: Arc<Adapter>, issuer: Arc<Issuer>, config: &Mlx5Config) -> Self {
        let (context, capabilities) = (adapter.context(), &issuer.capabilities);
        let is_relaxed = config.wants_relaxed_ordering() && capabilities.indirect_atomics;
        if !is_relaxed && config.relaxed_ordering == RelaxedOrdering::Yes {
            log!(Warn, "{} keeps strict PCI order: it has no indirect atomics", context.name());
        }
        log!(Debug, "{} has DevX with {capabilities:?}", context.name());
        let threads = config.threads.value().map(|count| count as usize);
        let crew = Crew::new(threads, config.binding, context.device_directory());
        Self(Arc::new(Shared { adapter, issuer, crew, config: config.clone(), is_relaxed }).into())
    }

    /// The domain for a range that no KSM key can cover: an empty one, or all addresses.
    fn plain(&self) -> VerbsDomain {
        VerbsDomain(self.0.adapter.clone().into())
    }
}

/// The addresses of `memory`, if a window can be laid over them.
fn range_of(memory: IoVec) -> Option<std::ops::Range<u64>> {
    let start = memory.base.expose_provenance() as u64;
    let end = start.checked_add(memory.len as u64)?;
    (start < end && end < 1 << 63).then_some(start..end)
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
unsafe impl MemoryDomain for DevxDomain {
    fn query(&self) -> DomainAttributes {
        DomainAttributes {
            revocable_keys: true,
            symmetric_keys: self.0.issuer.symmetric_count() > 0,
            exports: self.0.issuer.capabilities.aliases,
            ..self.0.adapter.domain_attributes()
        }
    }

    fn devices(&self) -> Vec<Device> {
        self.0.adapter.devices()
    }

    fn open_interface(&self, device: &Device, params: &InterfaceParams) -> Result<Interface> {
        self.0.adapter.open_interface(device, params)
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        self.allocate_with(len, access.into())
    }

    fn allocate_with(&self, len: usize, params: RegisterParams) -> Result<Allocation> {
        let (pages, memory) = private_pages(len)?;
        let Some(range) = range_of(memory) else { return self.plain().allocate_with(len, params) };
        let params = RegisterParams { local_write: true, dmabuf: None, ..params };
        // SAFETY: the registration owns the pages, which nothing else refers to.
        unsafe {
            let mut registered = Registered::new(&self.0, memory, range, &params)?;
            registered.pages = Some(pages);
            Ok(Allocation::new(Region::new(memory, Box::new(registered))))
        }
    }

    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(range) = range_of(memory) else {
                return self.plain().register(memory, params);
            };
            Ok(Region::new(memory, Box::new(Registered::new(&self.0, memory, range, &params)?)))
        }
    }

    fn import(&self, exported: &[u8]) -> Result<Region> {
        export::import(self.0.sharing_issuer()?, exported)
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        IbKey::unpack(packed)
    }
}
