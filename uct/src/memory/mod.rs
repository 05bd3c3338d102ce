//! Registered memory and the keys that let peers reach it.

mod key;
mod region;
mod span;
mod window;

pub use key::{Access, RemoteKey};
pub(crate) use key::{Extent, Target};
pub(crate) use region::private_pages;
pub use region::{Allocation, Region, Registration};
pub use span::IoVec;
pub(crate) use span::Span;
pub(crate) use window::{Window, WindowTable};
