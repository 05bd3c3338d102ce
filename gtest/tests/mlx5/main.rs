//! The mlx5 DevX memory domain and rc_mlx5.
//!
//! The tests under `mlx5_rdma` need an adapter, and `contrib/test-mlx5` runs them on the model.
//! Those that are not under `model` suit a real one too: see `docs/mlx5.md`.
#![allow(unsafe_code)]

mod commands;
mod history;
mod layout;
mod mlx5_rdma;
