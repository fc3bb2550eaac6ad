//! A mock RDMA fabric that stands in for libibverbs and libefa. `docs/testing.md` is its manual.
//!
//! Each process is a host with the devices of a `profile`. All its state is one `nic::Nic` behind one lock (`process`). The C entry
//! points (`api`) queue work on a queue pair (`qp`), which turns it into packets (`wire`) that travel over Unix sockets
//! (`fabric`). Whoever polls a completion queue moves that work along; a thread does so when nobody polls.
//!
//! The crate has no Rust interface: load it as a shared library.

mod abi;
mod adapter;
mod address;
mod api;
mod atomics;
mod counts;
mod cq;
mod events;
mod fabric;
mod fault_file;
mod faults;
mod gpu;
mod memory;
mod model;
mod nic;
mod process;
mod profile;
mod qp;
mod report;
mod settings;
mod sysfs;
mod wire;
mod witness;
