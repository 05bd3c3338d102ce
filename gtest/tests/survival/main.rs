//! What a job must survive, with real processes: see `gtest::child`.

mod access;
mod limits;
mod peers;
mod strangers;
