//! Memory that peers and adapters can reach: mappings, their keys, and passing registrations.

mod allocation;
mod device;
mod domain;
pub(crate) mod export;
pub(crate) mod key;
mod mapped;
mod mapping;
mod pages;
mod registry;
mod window;

pub use allocation::Memory;
pub(crate) use device::Device;
pub(crate) use domain::{Domain, Pin};
#[cfg(feature = "capi")]
pub(crate) use export::FORMAT as EXPORT_FORMAT;
pub use key::RemoteKey;
pub(crate) use key::Unpacked;
pub(crate) use mapped::Mapped;
pub use mapping::{MapOptions, MappedRange, Mapping};
pub(crate) use pages::Pages;
pub(crate) use registry::{Lookup, Registry};
pub(crate) use window::{Window, WindowKey};
