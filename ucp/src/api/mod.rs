//! The safe front: handles that own their buffers, over the engine.

mod am;
mod buffer;
mod cell;
mod counters;
mod driver;
mod endpoint;
mod generic;
mod listener;
mod multi;
mod request;
mod rma;
mod shared;
mod slot;
#[cfg(any(feature = "futures-io", feature = "tokio"))]
mod stream;
mod tag;
mod transfer;
mod waiters;
mod worker;

pub use am::{AmMessage, AmOptions};
pub use buffer::{Iov, RecvBuffer, SendBuffer, Slice};
pub use endpoint::Endpoint;
pub use generic::{Generic, Pack, Unpack};
pub use listener::{ConnectionRequest, Listener};
pub use multi::{MultiRecv, Placement, Released};
pub use request::{ReadRequest, Request};
pub use rma::{Atomic, Word};
#[cfg(any(feature = "futures-io", feature = "tokio"))]
pub use stream::Stream;
pub use tag::Message;
pub use transfer::{RecvError, RecvRequest, SendRequest};
#[cfg(feature = "internals")]
pub use worker::inventory;
pub use worker::{Armed, Worker, WorkerBuilder};
