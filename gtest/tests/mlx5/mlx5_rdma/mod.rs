//! The tests that need an mlx5 adapter.

mod control;
mod keys;
mod model;
mod registration;
mod rig;
mod rings;
