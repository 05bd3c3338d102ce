//! Tagged messages: matching, every protocol, the life of requests, bad input and real peers.

mod bad_input;
mod custom_transport;
mod lifecycle;
mod matching;
mod processes;
mod selection;
mod threads;
mod transfers;
