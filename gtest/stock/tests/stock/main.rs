//! Stock UCX works on real adapters. So it checks the model, and on the model it checks ucr.
//!
//! These tests need `contrib/peers ucx`, and are ignored unless `contrib/test` asks for them.

mod entries;
mod fields;
mod mailboxes;
mod perftest;
mod run;
