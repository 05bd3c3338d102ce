//! From an address to lanes.
//!
//! The two sides never have to agree. Each proposes its own lanes by connecting them, a worker
//! accepts on every interface that it advertises, and a path counts only once it has connected.

mod greeting;
pub(crate) mod handshake;
mod lanes;
mod listener;
mod path;
mod race;
mod sides;

pub(crate) use handshake::Handshake;
pub(crate) use lanes::Lanes;
pub(crate) use listener::{Petition, Sockets};
pub(crate) use path::{MAX_RAILS, Path, carries_messages, traits_of};
pub(crate) use race::Race;
