//! The model is no yes-man: each of its rules is shown to refuse, and to accept its neighbour.
//!
//! The tests call the library's functions directly, with the adapter on a thread of this process.
#![allow(unsafe_code)]

mod control;
mod devx_queues;
mod exports;
mod keys;
mod rig;
mod verbs;
