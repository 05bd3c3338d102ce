//! The registration cache, over a domain that models pinning. These tests fork, count allocations
//! and have the heap watched, so they have a program of their own.
#![allow(unsafe_code)]

mod domain;
mod policy;
mod rdma;
mod unmapping;
