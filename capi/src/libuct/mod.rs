//! The queries of the UCT C API: which transports and devices there are, and what they are like.
//!
//! UCT's data path is inline in its header, and calls through tables inside UCX's own objects. rucx
//! does not offer it. A capability flag promises that a call works, so no interface has the flag
//! of an operation. That is also what makes Open MPI's `uct` BTL stand aside.
//!
//! Each transport is one component with one memory domain, both under its name. So listing them
//! touches no device, and every start of Open MPI lists them.

pub mod abi;
mod async_context;
mod component;
mod declined;
mod iface;
mod md;
