//! Utilities of the ucr communication framework. Nothing here knows of transports.
//!
//! `ucp` and `uct` re-export what their users need. Come here to add a transport, or to place
//! threads by the machine's [`topology`].
//!
//! ```
//! use ucs::Status;
//!
//! let error = ucs::error!(Unreachable, "no route to rank {}", 3).context("broadcast");
//! assert_eq!(error.status(), Status::Unreachable);
//! assert_eq!(error.to_string(), "broadcast: no route to rank 3");
//! ```
//!
//! What this documentation does not show is for ucr's own crates, which depend on one exact version
//! of this one. It may change in any release.

pub mod config;
pub mod cost;
mod error;
pub mod log;
pub mod slab;
mod status;
pub mod time;
pub mod topology;

#[doc(hidden)]
pub mod codec;
#[doc(hidden)]
pub mod copy;
#[doc(hidden)]
pub mod envelope;
#[doc(hidden)]
pub mod interval;
#[doc(hidden)]
pub mod list;
#[doc(hidden)]
pub mod pool;
#[doc(hidden)]
pub mod sys;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod unmap;

#[doc(hidden)]
pub use error::OsContext;
pub use error::{Error, Result};
pub use status::Status;
