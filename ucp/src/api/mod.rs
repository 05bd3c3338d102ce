//! The safe front: handles that own their buffers, over the engine.

mod am;
mod buffer;
mod completion;
mod endpoint;
mod generic;
mod listener;
mod multi;
mod request;
mod rma;
mod shared;
mod slot;
mod tag;
mod worker;

pub use am::{AmMessage, AmOptions};
pub use buffer::{Iov, RecvBuffer, SendBuffer, Slice};
pub use completion::{ReadRequest, Request};
pub use endpoint::Endpoint;
pub use generic::{Generic, Pack, Unpack};
pub use listener::{ConnectionRequest, Listener};
pub use multi::{MultiRecv, Placement, Released};
pub use request::{RecvError, RecvRequest, SendRequest};
pub use rma::{Atomic, Word};
pub use tag::Message;
pub use worker::{Worker, WorkerBuilder};
