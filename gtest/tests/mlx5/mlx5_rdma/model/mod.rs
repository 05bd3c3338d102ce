//! The tests that change the adapter's capabilities, make it fail, or count its objects.

mod capabilities;
mod faults;
mod queues;
mod ucp;

const CHUNK: u64 = 16 << 10;
