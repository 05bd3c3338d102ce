//! The utilities, each against a plain model.

mod config;
mod formats;
mod logging;
mod structures;
mod topology;
