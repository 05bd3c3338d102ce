//! The part of libibverbs that ucr uses, under the names of `<infiniband/verbs.h>`.
//!
//! The library is loaded at run time by [`Verbs::get`], so one binary serves hosts with and
//! without it. Posting, polling and arming are inline functions in C, and are called here through
//! [`ibv_context::ops`]. A test compares every size, offset and constant with the installed header.
#![allow(unsafe_code, missing_docs, non_camel_case_types)]

#[macro_use]
mod declare;
mod constants;
mod library;
#[cfg(test)]
mod probe;
mod types;

pub use constants::*;
pub use library::Verbs;
pub use types::*;
