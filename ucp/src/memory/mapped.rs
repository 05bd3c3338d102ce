//! What every kind of mapping is inside: memory, registered with each domain that can use it.
#![allow(unsafe_code)]

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;
use ucs::{Result, error, log};
use uct::{Access, DeviceAllocation, IoVec, Region, RegisterParams};

use super::{Device, Domain, MapOptions, Pages, Window, WindowKey};
use crate::{Addressing, AtomicMode, Context, KeyMode};

/// The high word of a key that follows from an adapter's symmetric key.
pub(super) const SYMMETRIC: u64 = 1;

/// Its keys die when it is dropped.
pub(crate) struct Mapped {
    pub(crate) memory: IoVec,
    pub(crate) access: Access,
    /// What peers call its first byte.
    pub(super) start: u64,
    /// The domain whose adapter makes its atomics. Without one, processors do.
    pub(super) atomics: Option<usize>,
    /// The memory is another process's.
    pub(crate) imported: bool,
    /// This process may write it.
    pub(crate) writable: bool,
    /// Where it is, if only a driver can reach it. No domain then has it registered.
    pub(crate) device: Option<Device>,
    pub(super) window: Option<Arc<Window>>,
    /// Each with the index of its domain. They are dropped before the pages.
    regions: Vec<(usize, Region)>,
    pages: Option<Arc<Pages>>,
    _device_allocation: Option<DeviceAllocation>,
    listed: bool,
    pub(super) context: Context,
}

/// Where the memory of a new mapping comes from.
pub(super) enum Origin {
    Allocated(Pages),
    Adopted(Pages),
    Borrowed(IoVec),
    AllocatedOn(Device, DeviceAllocation),
    BorrowedOn(Device, IoVec),
}

impl Mapped {
    fn bare(context: &Context, memory: IoVec, access: Access) -> Self {
        let start = match context.config().addressing {
            Addressing::Virtual => memory.base.expose_provenance() as u64,
            Addressing::Offset => 0,
        };
        Self {
            memory,
            access,
            start,
            atomics: None,
            imported: false,
            writable: true,
            device: None,
            window: None,
            regions: Vec::new(),
            pages: None,
            _device_allocation: None,
            listed: false,
            context: context.clone(),
        }
    }

    /// Registers memory everywhere. Without `options` it is only for our own transfers: it has no
    /// key of its own, and does without the domains that refuse it.
    ///
    /// # Safety
    /// Borrowed memory is as for [`uct::MemoryDomain::register`], until the result is dropped.
    pub(super) unsafe fn new(
        context: &Context,
        origin: Origin,
        options: Option<&MapOptions>,
    ) -> Result<Arc<Self>> {
        context.check_own()?;
        let listed = matches!(&origin, Origin::Allocated(pages) if pages.memory.len > 0);
        let (memory, pages, device, allocation) = match origin {
            Origin::Allocated(pages) | Origin::Adopted(pages) => {
                (pages.memory, Some(pages.into()), None, None)
            }
            Origin::Borrowed(memory) => (memory, None, None, None),
            Origin::AllocatedOn(device, owned) => (owned.memory(), None, Some(device), Some(owned)),
            Origin::BorrowedOn(device, memory) => (memory, None, Some(device), None),
        };
        let mut mapped = Self::bare(context, memory, options.map_or(Access::READ, |o| o.access));
        let is_registrable = device.is_none() && memory.len > 0;
        (mapped.pages, mapped.device, mapped._device_allocation) = (pages, device, allocation);
        let chosen = options.map_or(Ok(None), |options| chosen_key(context, options))?;

        let mut params = RegisterParams::from(mapped.access);
        mapped.writable = options.is_none_or(|options| options.local_write);
        params.local_write = mapped.writable;
        if let Some(options) = options {
            (params.symmetric, params.on_demand) = (options.symmetric, options.on_demand);
            params.exportable = options.exportable;
        }
        // Any other domain's key would differ from peer to peer.
        let has_symmetric = |domain: &Domain| domain.attributes.symmetric_keys;
        let is_symmetric = params.symmetric && context.domains().iter().any(has_symmetric);
        let is_wanted = |domain: &Domain| {
            is_registrable && domain.opens_memory() && (domain.is_adapter() || !is_symmetric)
        };
        for (index, domain) in context.domains().iter().enumerate().filter(|(_, d)| is_wanted(d)) {
            // SAFETY: the pages outlive the regions, and the caller vouches for other memory.
            // Nothing is put through a domain whose writes can be late.
            match context.making_room(|| unsafe { domain.inner.register(memory, params) }) {
                Ok(region) => mapped.regions.push((index, region)),
                Err(why) if options.is_some() && domain.is_adapter() => {
                    return Err(why.context(&domain.attributes.name));
                }
                Err(why) => log!(Diag, "{} cannot use a mapping: {why}", domain.attributes.name),
            }
        }
        if let Some(options) = options {
            mapped.choose_atomics(options.atomics.unwrap_or(context.config().atomic_mode))?;
            // SAFETY: as for the regions. `drop` closes the window.
            unsafe { mapped.open_window(chosen, options.symmetric) }?;
        }
        mapped.listed = listed;
        let mapped = Arc::new(mapped);
        if listed {
            context.registry().add_allocation(&mapped);
        }
        Ok(mapped)
    }

    /// The memory of another process, which `regions` have opened to our adapters.
    pub(super) fn imported(
        context: &Context,
        memory: IoVec,
        access: Access,
        regions: Vec<(usize, Region)>,
    ) -> Arc<Self> {
        let mut mapped = Self::bare(context, memory, access);
        mapped.atomics = regions.first().map(|&(domain, _)| domain);
        (mapped.imported, mapped.regions) = (true, regions);
        Arc::new(mapped)
    }

    fn choose_atomics(&mut self, mode: AtomicMode) -> Result<()> {
        if self.device.is_some() {
            return match mode {
                AtomicMode::Adapter => {
                    Err(error!(Unsupported, "no adapter makes atomics on device memory"))
                }
                _ => Ok(()),
            };
        }
        let adapter = self.context.domains().iter().position(|domain| domain.is_adapter());
        if mode == AtomicMode::Adapter && adapter.is_none() {
            return Err(error!(
                Unsupported,
                "adapter atomics were asked for, with no adapter in use"
            ));
        }
        self.atomics = adapter.filter(|_| mode != AtomicMode::Cpu);
        Ok(())
    }

    /// The key that peers with the same adapter keys also arrive at.
    fn symmetric_key(&self) -> Option<WindowKey> {
        let is_symmetric = |domain: usize| self.context.domains()[domain].attributes.symmetric_keys;
        let (domain, region) = self.regions.iter().find(|(domain, _)| is_symmetric(*domain))?;
        let key = self.context.domains()[*domain].inner.unpack_key(&region.pack_key()).ok()?;
        Some((FxBuildHasher.hash_one(key.token()), SYMMETRIC))
    }

    /// # Safety
    /// As for [`Window::new`].
    unsafe fn open_window(&mut self, chosen: Option<u64>, symmetric: bool) -> Result<()> {
        let open = |key| {
            // SAFETY: the caller makes the same promise.
            let window = unsafe {
                Window::new(
                    key,
                    self.start,
                    self.access,
                    self.memory,
                    self.pages.clone().filter(|pages| !pages.is_fixed),
                    self.device.clone(),
                )
            };
            self.context.registry().open(window)
        };
        let random = ucs::sys::random();
        self.window = match chosen {
            Some(key) => open((key, 0)),
            None => (self.symmetric_key().filter(|_| symmetric).and_then(open))
                .or_else(|| open((random as u64, (random >> 64) as u64 | 1 << 63))),
        };
        let key = chosen.unwrap_or_default();
        self.window
            .as_ref()
            .map(drop)
            .ok_or_else(|| error!(AlreadyExists, "the key {key} is in use"))
    }

    /// Its regions, each with the index of its domain.
    pub(super) fn regions(&self) -> impl Iterator<Item = (usize, &Region)> {
        let allocation = self.pages.as_deref().and_then(Pages::shared);
        allocation.into_iter().chain(self.regions.iter().map(|(domain, region)| (*domain, region)))
    }

    #[inline]
    pub(crate) fn region(&self, domain: usize) -> Option<&Region> {
        self.regions().find(|&(index, _)| index == domain).map(|(_, region)| region)
    }

    pub(crate) fn is_of(&self, context: &Context) -> bool {
        self.context.id() == context.id()
    }

    /// Whether local peers can map it.
    pub(crate) fn is_mappable(&self) -> bool {
        self.pages.as_deref().is_some_and(|pages| pages.shared().is_some())
    }
}

fn chosen_key(context: &Context, options: &MapOptions) -> Result<Option<u64>> {
    if context.config().key_mode == KeyMode::Library {
        return Ok(None);
    }
    if let Some(adapter) = context.domains().iter().find(|domain| domain.is_adapter()) {
        return Err(error!(
            Unsupported,
            "{} assigns its own keys, and so cannot honour UCX_KEY_MODE=caller; leave it out \
             with UCX_TLS",
            adapter.attributes.name
        ));
    }
    let missing = || error!(InvalidParam, "with UCX_KEY_MODE=caller, each mapping needs a key");
    options.key.map(Some).ok_or_else(missing)
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            // A thread of the parent's may have held the locks.
            return std::mem::forget(self.window.take());
        }
        if let Some(window) = &self.window {
            self.context.registry().close(window);
        }
        // A peer's get or put that is under way may keep the pages.
        if let Some((_, allocation)) = self.pages.as_deref().and_then(Pages::shared) {
            allocation.revoke();
        }
        if self.listed {
            self.context.registry().remove_allocation(self.memory);
        }
    }
}
