//! The transports: one conformance suite for all, and tests of each one's own mechanisms.
#![allow(unsafe_code)]

mod cma;
mod conformance;
mod fixtures;
mod model_checks;
mod rdma;
mod ring;
mod shm;
mod tcp;
mod tcp_stream;
