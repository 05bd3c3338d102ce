//! Utilities of the ucr communication framework. Nothing here knows of networks.

pub mod codec;
pub mod config;
pub mod copy;
pub mod cost;
pub mod envelope;
mod error;
pub mod interval;
pub mod list;
pub mod log;
pub mod pool;
pub mod slab;
mod status;
pub mod sys;
pub mod time;
pub mod topology;
pub mod unmap;

pub use error::{Error, OsContext, Result};
pub use status::Status;
