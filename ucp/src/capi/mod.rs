//! The C front: the functions of UCX 1.22's `ucp.h` and `ucp_compat.h`, for `libucp.so.0`.
//!
//! Only C calls them, and it keeps the contracts of those headers: a handle is one that we gave
//! out and it has not destroyed, a buffer is as long as its count says and is left alone until
//! its operation completes, and a worker has the threads that its mode allows. The types of the
//! arguments stand for those promises. A panic cannot leave an `extern "C"` function: it aborts.
#![allow(unsafe_code)]

mod abi;
mod am;
mod args;
mod buffer;
mod compat;
mod config;
mod context;
mod datatype;
mod endpoint;
mod listener;
mod lock;
mod memory;
mod progress;
mod request;
mod rma;
mod slot;
mod stream;
mod tag;
mod worker;

pub use abi::layout_probe;
