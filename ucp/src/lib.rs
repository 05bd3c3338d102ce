//! Messages between processes, over the best path there is.
//!
//! A [`Context`] holds what a process shares. Each thread makes a [`Worker`], gives its
//! [`Address`] to its peers by any means, and connects an [`Endpoint`] to each of theirs.
//!
//! An operation takes its buffer by value and gives it back with the result, so a request can be
//! dropped or forgotten at any time. Nothing happens in the background: a worker moves data
//! while it is in [`Worker::progress`], or while one of its requests is waited for.
//!
//! ```
//! use ucp::{Address, Config, Context, Settings};
//!
//! let config = Config::from_vars([("UCX_NET_DEVICES", "lo")])?;
//! let worker = Context::new(config)?.worker()?;
//! // Ordinarily these bytes come from another process.
//! let peer = worker.connect(&Address::from_bytes(worker.address().as_bytes())?)?;
//!
//! let receive = worker.tag_recv(42, u64::MAX, Vec::with_capacity(64));
//! let (sent, _) = peer.tag_send(42, "hello").wait();
//! let (received, message) = receive.wait();
//! sent?;
//! assert_eq!((received?.tag, &message[..]), (42, &b"hello"[..]));
//! # Ok::<(), ucp::Error>(())
//! ```

mod address;
mod am;
mod api;
#[cfg(feature = "capi")]
mod capi;
mod config;
mod context;
mod data;
mod engine;
mod memory;
mod message;
mod protocol;
mod rma;
mod rndv;
mod stream;
mod tag;
mod wire;
mod wireup;

pub use address::Address;
#[cfg(any(feature = "futures-io", feature = "tokio"))]
pub use api::Stream;
pub use api::{
    AmMessage, AmOptions, Atomic, ConnectionRequest, Endpoint, Generic, Iov, Listener, Message,
    MultiRecv, Pack, Placement, ReadRequest, RecvBuffer, RecvError, RecvRequest, Released, Request,
    SendBuffer, SendRequest, Slice, Unpack, Word, Worker, WorkerBuilder,
};
#[cfg(feature = "capi")]
#[doc(hidden)]
pub use capi::layout_probe;
pub use config::{Addressing, AtomicMode, Config, KeyMode, RmaScheme, RndvScheme, RndvThreshold};
pub use context::Context;
pub use engine::Signal;
pub use memory::{MapOptions, MappedRange, Mapping, Memory, RemoteKey};
pub use tag::TagInfo;
pub use ucs::config::{Auto, NameList, Settings, Size};
pub use ucs::{Error, Result, Status};
pub use uct::{Access, MemoryKind};

/// What the test suite reaches into. Nothing here is stable.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::address::FORMAT as ADDRESS_FORMAT;
    pub use crate::memory::key::FORMAT as KEY_FORMAT;
    pub use crate::tag::matcher::Matcher;
    pub mod protocol {
        pub use crate::protocol::*;
    }
    pub mod wire {
        pub use crate::wire::*;
    }
}
