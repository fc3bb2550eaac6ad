//! The UCX C ABI: each entry point converts its arguments, calls [`ucp::raw`], and converts back.
//!
//! # Safety
//! Every entry point trusts its caller as UCX does. Handles are live and came from this library.
//! Pointers are valid for what the call does with them, and buffers stay so until their operation
//! completes. A worker is used as its thread mode allows. The comments call this *the contract*.
//!
//! Structures with a field mask may be shorter than ours and hold garbage outside the mask, so they
//! are reached one flagged field at a time and never through a reference.
//!
//! A panic means that an invariant of ours is broken. `extern "C"` turns it into an abort with its
//! message, so it never unwinds into the caller.
#![allow(non_camel_case_types)]

#[macro_use]
mod abi;

mod am;
mod am_receive;
mod atomic;
mod config;
mod connect;
mod context;
mod convert;
mod create;
mod datatype;
mod descriptor;
mod device;
mod endpoint;
#[cfg(test)]
mod header;
mod inbox;
mod libucs;
mod libuct;
mod listener;
mod memory;
mod nesting;
mod operation;
mod place;
mod progress;
mod report;
mod request;
mod rma;
mod sgl;
mod status;
mod stream;
mod tag;
mod worker;
