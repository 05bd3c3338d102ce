//! Tagged messages: matching, the eager protocols, and messages that arrive unexpected.

mod arrival;
mod eager;
pub(crate) mod matcher;
mod post;

pub(crate) use arrival::{Pending, Tags};
pub(crate) use eager::{Assembly, send_eager, send_eager_sync};

/// What a receive or a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagInfo {
    /// The tag that the message was sent with.
    pub tag: u64,
    /// The message's whole length in bytes.
    pub len: usize,
}
