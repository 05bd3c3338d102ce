//! Components and memory domains: how a transport is found and opened.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use ucs::config::with_origin;
use ucs::{Result, error};

use crate::{
    Access, Allocation, Config, Interface, IoVec, Region, RegisterParams, RemoteKey, loopback,
};

/// A family of transports that share a kind of memory domain.
pub trait Component: Send + Sync {
    /// The names of its transports, as `UCX_TLS` selects them.
    fn transports(&self) -> &[&'static str];

    /// Opens its domains on this host, or says why there is none.
    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>>;
}

/// The built-in components.
pub fn components(config: &Config) -> Vec<Box<dyn Component>> {
    vec![
        Box::new(loopback::SelfComponent),
        Box::new(config.shm.clone()),
        Box::new(config.cma.clone()),
        Box::new(config.tcp.clone()),
        Box::new(crate::ib::IbComponent(config.clone())),
    ]
}

/// How far a device's peers can be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scope {
    /// In this process.
    Process,
    /// On this host.
    Host,
    /// Wherever the network leads. `UCX_NET_DEVICES` selects among these devices.
    Network,
}

/// A transport on one device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Device {
    /// The transport's name.
    pub transport: &'static str,
    /// The device's name.
    pub name: String,
    /// How far it reaches.
    pub scope: Scope,
    /// Its directory under `/sys/devices`, from which its distance is judged.
    pub sysfs: Option<PathBuf>,
}

impl Device {
    /// The device `name` of `transport`.
    pub fn new(transport: &'static str, name: impl Into<String>, scope: Scope) -> Self {
        Self { transport, name: name.into(), scope, sysfs: None }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}/{}", self.transport, self.name))
    }
}

/// What a memory domain can do.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct DomainAttributes {
    /// The domain's name.
    pub name: String,
    /// Whether [`MemoryDomain::allocate`] works.
    pub allocates: bool,
    /// Whether [`MemoryDomain::register`] works.
    pub registers: bool,
    /// Whether peers map its allocations, and so reach them with plain loads and stores.
    pub mappable: bool,
    /// Nanoseconds to register a range, pack its key and release it.
    pub registration_ns: f64,
    /// Whether zero-copy operations need their memory registered, and its
    /// [`LocalKey`](crate::LocalKey). Such registrations pin pages, and are worth caching.
    pub local_keys: bool,
    /// Whether [`Region::pack_revocable_key`] makes a key of its own.
    pub revocable_keys: bool,
    /// Whether it heeds [`RegisterParams::symmetric`].
    pub symmetric_keys: bool,
    /// Whether [`Region::export`] and [`MemoryDomain::import`] work.
    pub exports: bool,
    /// Whether the target's own code serves its keys, so that none of its interfaces is
    /// [`one_sided`](crate::Capabilities::one_sided).
    pub emulated: bool,
    /// Whether a put that has begun may still land after its region was dropped.
    pub late_writes: bool,
}

/// What an interface is opened for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InterfaceParams {
    /// Allows [`Interface::arm`]. Over shared memory its peers then pay a fence for each message.
    pub wakeup: bool,
}

/// Memory that peers can be given access to, and the devices through which they reach it.
///
/// # Safety
/// Safe code reads and writes memory on the domain's word. Its attributes and the scopes of its
/// devices are true, and each region has exactly the range and the rights that were asked for.
#[allow(unsafe_code)]
pub unsafe trait MemoryDomain: Send + Sync {
    /// What the domain can do.
    fn query(&self) -> DomainAttributes;

    /// The transports and devices that can be opened on it.
    fn devices(&self) -> Vec<Device>;

    /// Opens an interface on one of [`devices`](Self::devices).
    fn open_interface(&self, device: &Device, params: &InterfaceParams) -> Result<Interface>;

    /// Allocates `len` zeroed bytes to which peers with the key have `access`.
    fn allocate(&self, len: usize, access: Access) -> Result<Allocation>;

    /// Like [`allocate`](Self::allocate), with the hints of `params`, whose dma-buf is ignored.
    fn allocate_with(&self, len: usize, params: RegisterParams) -> Result<Allocation> {
        self.allocate(len, params.access)
    }

    /// Gives the device, and peers with the key, access to the caller's memory.
    ///
    /// # Safety
    /// `memory` stays valid for what `params` allow until the region is dropped and peers have
    /// ended the writes that they began before that. Rust references to it must tolerate that
    /// access: none may exist while a peer writes, and no mutable one while a peer reads.
    #[allow(unsafe_code)]
    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        let _ = (memory, params);
        Err(error!(Unsupported, "the {} domain cannot register memory", self.query().name))
    }

    /// Opens what [`Region::export`] gave in another process. The region's addresses are that
    /// process's: the device can use them, but this CPU cannot.
    fn import(&self, exported: &[u8]) -> Result<Region> {
        let _ = exported;
        Err(error!(Unsupported, "the {} domain cannot import memory", self.query().name))
    }

    /// Reads a key that a peer's domain of this kind packed.
    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey>;
}

impl fmt::Debug for dyn Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Component").field(&self.transports()).finish()
    }
}

impl fmt::Debug for dyn MemoryDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryDomain").field(&self.query().name).finish()
    }
}

/// A device together with its domain.
#[derive(Clone)]
#[non_exhaustive]
pub struct Resource {
    /// The domain.
    pub domain: Arc<dyn MemoryDomain>,
    /// The device.
    pub device: Device,
}

impl Resource {
    /// Opens an interface on the device.
    pub fn open(&self, params: &InterfaceParams) -> Result<Interface> {
        let opened = self.domain.open_interface(&self.device, params);
        opened.map_err(|error| {
            with_origin(error).context(format_args!("cannot open {}", self.device))
        })
    }
}

impl fmt::Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Resource({})", self.device)
    }
}
