//! Memory domains and transports: the tier of ucr that touches the kernel and the hardware.
//!
//! A [`Component`] opens [`MemoryDomain`]s. A domain registers memory and opens [`Interface`]s,
//! and an interface connects [`Endpoint`]s to its peers. Each does what its [`Capabilities`]
//! say and emulates nothing more.
//!
//! ```
//! use uct::{Config, Event, InterfaceParams, Settings};
//!
//! let config = Config::from_vars([("UCX_TLS", "self")])?;
//! let found = uct::discover(&config, &uct::components(&config))?;
//! let mut interface = found.resources[0].open(&InterfaceParams::default())?;
//! let endpoint = interface.connect(&interface.address())?;
//! let _ = interface.am_short(endpoint, 7, 0, b"hello")?;
//!
//! let mut received = Vec::new();
//! interface.progress(|event| {
//!     if let Event::Message { id: 7, data, .. } = event {
//!         received.extend_from_slice(&data[8..]);
//!     }
//! });
//! assert_eq!(received, b"hello");
//! # Ok::<(), uct::Error>(())
//! ```
//!
//! No operation on data blocks, and none goes on in the background. It is refused, is done at once,
//! or gives a [`Ticket`] that a later [`Event`] completes. Those that copy are safe, and those
//! that use the caller's memory where it is are `unsafe`.
//!
//! # Memory and keys
//!
//! A domain allocates or registers a [`Region`], whose packed key a peer's domain unpacks. An
//! [`Allocation`] needs no `unsafe`, and never lends its bytes, since peers may be writing them.
//!
//! ```
//! # use uct::{Access, Config, InterfaceParams, Settings, Started};
//! # let config = Config::from_vars([("UCX_TLS", "self")])?;
//! # let found = uct::discover(&config, &uct::components(&config))?;
//! # let (domain, mut interface) =
//! #     (&found.resources[0].domain, found.resources[0].open(&InterfaceParams::default())?);
//! # let endpoint = interface.connect(&interface.address())?;
//! let memory = domain.allocate(4096, Access::WRITE)?;
//! let key = domain.unpack_key(&memory.region().pack_key())?;
//! assert_eq!(interface.put(endpoint, b"hello", &key, key.start())?, Started::Done);
//!
//! let mut bytes = [0; 5];
//! memory.read(0, &mut bytes)?;
//! assert_eq!(&bytes, b"hello");
//! # Ok::<(), uct::Error>(())
//! ```
//!
//! An event's bytes are the transport's own, and cannot leave its handler:
//!
//! ```compile_fail,E0521
//! fn keep(interface: &mut uct::Interface) {
//!     let mut events = Vec::new();
//!     interface.progress(|event| events.push(event));
//! }
//! ```
//!
//! # Adding a transport
//!
//! Implement [`Component`], [`MemoryDomain`] and [`Transport`], and give the component to
//! [`discover`] beside the built-in [`components`]. Their signatures name a few types of [`ucs`].
#![cfg_attr(not(feature = "internals"), warn(missing_debug_implementations))]

mod cache;
mod cma;
mod component;
mod config;
mod cuda;
mod ib;
mod interface;
#[path = "self/mod.rs"]
mod loopback;
mod memory;
#[cfg(feature = "internals")]
mod reread;
mod selection;
mod shm;
mod tcp;
mod unknown;

pub use cache::{CacheConfig, CacheCounters, Cached, Caching, Limit, RegistrationCache};
pub use cma::CmaConfig;
pub use component::{
    Component, Device, DomainAttributes, InterfaceParams, MemoryDomain, Resource, Scope, components,
};
pub use config::Config;
pub use cuda::{CudaConfig, CudaDomain, DeviceAllocation};
#[doc(hidden)]
pub use cuda::{DeviceReader, DeviceWriter};
pub use ib::IbConfig;
pub use ib::mlx5::{Binding, ChunkSize, Mlx5Config, RelaxedOrdering, UseDevx};
pub use interface::{
    Atomic, AtomicOp, AtomicOps, Capabilities, Endpoint, Event, Interface, Mode, Operation, Route,
    Started, Ticket, Transport, Width,
};
pub use memory::{
    Access, Allocation, Dmabuf, IoVec, LocalKey, MemoryKind, Region, RegisterParams, Registration,
    RemoteKey, Segments,
};
// Only for ucp, which is released together with this crate.
#[doc(hidden)]
pub use memory::Span;
pub use selection::{Discovery, discover};
#[doc(hidden)]
pub use shm::{Inlet, Outbox, Plain, Posted, Sighting};
pub use shm::{RingSize, ShmConfig};
pub use tcp::{AddressFamily, TcpConfig};
/// The tier below, some of whose types a transport of another crate needs.
pub use ucs;
pub use ucs::config::{Auto, NameList, Settings, Size};
pub use ucs::{Error, Result, Status};

/// What the test suite reaches into. Nothing here is stable.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::reread::reread;
    pub mod cache {
        pub use crate::cache::monitor::Monitor;
    }
    pub mod mlx5 {
        pub use crate::ib::mlx5::command::*;
        pub use crate::ib::mlx5::history::*;
        pub use crate::ib::mlx5::layout::*;
    }
    pub mod ring {
        pub use crate::shm::ring::*;
    }
    pub mod signal {
        pub use crate::shm::signal::*;
    }
    pub mod tcp {
        pub use crate::tcp::wire::*;
    }
}
