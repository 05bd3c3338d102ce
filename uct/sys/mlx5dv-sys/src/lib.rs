//! The part of libmlx5 that ucr uses, under the names of `<infiniband/mlx5dv.h>`.
//!
//! The library is loaded at run time by [`Mlx5dv::get`]. A test compares every size, offset and
//! constant with the installed header. Fields that the adapter reads or writes are big-endian.
#![allow(unsafe_code, missing_docs, non_camel_case_types)]

mod library;
#[cfg(test)]
mod probe;
mod types;

pub use library::Mlx5dv;
pub use types::*;
