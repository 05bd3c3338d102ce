//! The utilities, each against a plain model.

mod config;
mod formats;
mod structures;
mod topology;
