//! Registered memory and the keys that let peers reach it.

mod file;
mod key;
mod kind;
mod region;
mod segments;
mod span;
mod window;

pub(crate) use file::create_file;
pub use key::{Access, RemoteKey};
pub(crate) use key::{Extent, Target};
pub use kind::MemoryKind;
pub(crate) use region::private_pages;
pub use region::{Allocation, Dmabuf, Region, RegisterParams, Registration};
pub use segments::{LocalKey, Segments};
pub use span::{IoVec, Span};
pub(crate) use window::{Window, WindowTable};
