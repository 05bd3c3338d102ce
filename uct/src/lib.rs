//! Memory domains and transports: the tier of ucr that touches the kernel and the hardware.
//!
//! A [`Component`] opens [`MemoryDomain`]s. A domain registers memory and opens [`Interface`]s,
//! and an interface connects [`Endpoint`]s to its peers. Each does what its [`Capabilities`]
//! say and emulates nothing more.
//!
//! ```
//! use ucs::config::Settings;
//! use uct::{Config, Event, InterfaceParams};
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
//! # Ok::<(), ucs::Error>(())
//! ```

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
mod selection;
mod shm;
mod tcp;

pub use cache::{CacheConfig, CacheCounters, Cached, Caching, Limit, RegistrationCache};
pub use cma::CmaConfig;
pub use component::{
    Component, Device, DomainAttributes, InterfaceParams, MemoryDomain, Resource, Scope, components,
};
pub use config::Config;
pub use cuda::{CudaConfig, CudaDomain, DeviceAllocation, DeviceReader, DeviceWriter};
pub use ib::IbConfig;
pub use ib::mlx5::{Binding, ChunkSize, Mlx5Config, RelaxedOrdering, UseDevx};
pub use interface::{
    Atomic, AtomicOp, AtomicOps, Capabilities, Endpoint, Event, Interface, Mode, Operation, Route,
    Started, Ticket, Transport, Width,
};
pub use memory::{
    Access, Allocation, Dmabuf, IoVec, LocalKey, MemoryKind, Region, RegisterParams, Registration,
    RemoteKey, Segments, Span,
};
pub use selection::{Discovery, discover};
pub use shm::{RingSize, ShmConfig};
pub use tcp::{AddressFamily, TcpConfig};
pub use ucs::config::{Auto, NameList, Settings, Size};
pub use ucs::{Error, Result, Status};

/// What the test suite reaches into. Nothing here is stable.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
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
