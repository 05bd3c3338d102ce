//! Messages and remote memory access between processes, over the best path there is.
//!
//! A [`Context`] holds what a process shares. Each thread makes a [`Worker`], gives its
//! [`Address`] to its peers by any means, and connects an [`Endpoint`] to each of theirs. A client
//! that knows only a socket address connects to a [`Listener`].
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
//!
//! | To | Start with |
//! |---|---|
//! | Match messages by tag | [`Endpoint::tag_send`], [`Worker::tag_recv`], [`Worker::tag_claim`] |
//! | Take many messages into one buffer | [`Worker::tag_recv_multi`] |
//! | Make remote calls | [`Endpoint::am_send`], [`Worker::set_am_handler`], [`Worker::am_claim_async`] |
//! | Move a stream of bytes | [`Endpoint::stream_send`], [`Endpoint::stream_recv`] |
//! | Read and write a peer's memory | [`Context::map`], [`Endpoint::put`], [`Endpoint::get`], [`Endpoint::atomic_fetch`] |
//!
//! # Requests and buffers
//!
//! An operation starts when it is called, and returns a request. It takes its [`SendBuffer`] or
//! [`RecvBuffer`] by value and gives it back with the result, so a request can be dropped or
//! forgotten at any time. Each operation says what dropping its request does. A borrow will not do:
//!
//! ```compile_fail,E0521
//! fn send(peer: &ucp::Endpoint, bytes: &[u8]) {
//!     std::mem::forget(peer.tag_send(1, bytes));
//! }
//! ```
//!
//! # Progress
//!
//! Nothing happens in the background. A worker moves data in [`Worker::progress`], and while one of
//! its requests is waited for, which spins. [`Worker::wait`] sleeps until there is work.
//!
//! Every request is also a future, on any executor. While it is pending it makes progress as `wait`
//! does, unless a [`Worker::driver`] runs, which sleeps when there is nothing to do. Polling or
//! waiting for a request that has already given its outcome panics.
//!
//! ```
//! # use ucp::{Config, Context, Settings};
//! # let worker = Context::new(Config::from_vars([("UCX_TLS", "self")])?)?.worker()?;
//! # let server = worker.connect(worker.address())?;
//! const SHOUT: u16 = 1;
//! const ANSWER: u16 = 2;
//!
//! worker.set_am_handler(SHOUT, |call| {
//!     let loud = call.header().to_ascii_uppercase();
//!     drop(call.reply_endpoint().am_send(ANSWER, &loud, []));
//! });
//! let call = async {
//!     server.am_send(SHOUT, b"hello", []).await.0?;
//!     worker.am_claim_async(ANSWER).await
//! };
//! let answer = tokio::runtime::Builder::new_current_thread().build()?.block_on(call)?;
//! assert_eq!(answer.header(), b"HELLO");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Remote memory
//!
//! ```
//! # use ucp::{Atomic, Config, Context, MapOptions, Settings};
//! # let context = Context::new(Config::from_vars([("UCX_TLS", "self")])?)?;
//! # let worker = context.worker()?;
//! # let owner = worker.connect(worker.address())?;
//! let mapping = context.map(4096, MapOptions::default())?;
//! // The packed key goes to a peer, which then needs nothing more of the owner's code.
//! let key = owner.unpack_key(&mapping.pack_key())?;
//!
//! owner.put(&key, key.start(), 40u64.to_ne_bytes()).wait().0?;
//! owner.fence();
//! assert_eq!(owner.atomic_fetch(&key, key.start(), Atomic::Add(2u64)).wait()?, 40);
//! # Ok::<(), ucp::Error>(())
//! ```
//!
//! # Failures
//!
//! An [`Error`] has a [`Status`] to match on, and its cause in words. When a peer dies, each
//! request on its endpoint fails once, and other peers carry on: see [`Endpoint::error`].
//!
//! # Threads
//!
//! A context, and addresses, memory, keys, [`Signal`]s and [`ConnectionRequest`]s, can go to any
//! thread. A worker stays on the one that made it, with its endpoints and requests:
//!
//! ```compile_fail,E0277
//! fn elsewhere(worker: ucp::Worker) {
//!     std::thread::spawn(move || worker.progress());
//! }
//! ```
//! ```compile_fail,E0277
//! fn elsewhere(peer: &'static ucp::Endpoint) {
//!     std::thread::spawn(|| peer.fence());
//! }
//! ```
//! ```compile_fail,E0277
//! fn elsewhere(receive: ucp::RecvRequest<Vec<u8>>) {
//!     std::thread::spawn(move || receive.wait());
//! }
//! ```
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `tokio` | `Worker::tokio_driver`, and `Stream` with tokio's `AsyncRead` and `AsyncWrite` |
//! | `futures-io` | `Stream` with the same traits of `futures` |
//! | `bytes` | `BytesMut` as a [`RecvBuffer`] |
//! | `hwloc` | The topology from libhwloc 2, in place of sysfs |
#![cfg_attr(not(feature = "internals"), warn(missing_debug_implementations))]

mod address;
mod am;
mod api;
#[cfg(feature = "capi")]
mod capi;
mod config;
mod context;
mod counters;
mod data;
mod engine;
mod memory;
mod message;
mod protocol;
#[cfg(feature = "internals")]
mod reread;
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
    AmMessage, AmOptions, Armed, Atomic, ConnectionRequest, Endpoint, Generic, Iov, Listener,
    Message, MultiRecv, Pack, Placement, ReadRequest, RecvBuffer, RecvError, RecvRequest, Released,
    Request, SendBuffer, SendRequest, Slice, Unpack, Word, Worker, WorkerBuilder,
};
#[cfg(feature = "capi")]
#[doc(hidden)]
pub use capi::layout_probe;
pub use config::{Addressing, AtomicMode, Config, KeyMode, RmaScheme, RndvScheme, RndvThreshold};
pub use context::Context;
pub use counters::{Counters, Protocol, Traffic};
pub use engine::Signal;
pub use memory::{MapOptions, MappedRange, Mapping, Memory, RemoteKey};
pub use tag::TagInfo;
pub use ucs::config::{Auto, Description, NameList, Settings, Size};
pub use ucs::log::Level as LogLevel;
pub use ucs::{Error, Result, Status};
/// The tier below, whose settings are in [`Config`] and to which transports can be added.
pub use uct;
pub use uct::{Access, CacheCounters, MemoryKind};

const _: () = {
    const fn crosses_threads<T: Send + Sync>() {}
    crosses_threads::<(Context, WorkerBuilder, Address, Signal, ConnectionRequest, RecvError)>();
    crosses_threads::<(Memory, Mapping, MappedRange, RemoteKey)>();
};

/// What the test suite reaches into. Nothing here is stable.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::address::FORMAT as ADDRESS_FORMAT;
    pub use crate::api::inventory;
    pub use crate::memory::key::FORMAT as KEY_FORMAT;
    pub use crate::reread::reread;
    pub use crate::tag::matcher::Matcher;
    pub mod protocol {
        pub use crate::protocol::*;
    }
    pub mod wire {
        pub use crate::wire::*;
    }
}
