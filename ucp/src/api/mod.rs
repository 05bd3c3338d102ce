//! The safe Rust front. It gives the engine's requests memory, and buffers that they own.

mod buffer;
mod endpoint;
mod request;
mod slot;
mod worker;

pub use buffer::{Iov, RecvBuffer, SendBuffer, Slice};
pub use endpoint::Endpoint;
pub use request::{RecvError, RecvRequest, SendRequest};
pub use worker::{Message, Worker};
