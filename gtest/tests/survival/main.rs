//! What a job must survive, with real processes: see `gtest::child`.

mod access;
mod peers;
mod strangers;
