//! A mock GPU driver that stands in for libcuda. `docs/testing.md` is its manual.
//!
//! A process's state is one `driver::Driver` behind one lock (`process`), which the C entry points (`api`) take. A device
//! address (`space`) is a mapping that nothing may touch. Its bytes lie in a file (`heap`), which other processes and the
//! mock adapter can map (`share`). Copies wait in a `stream` until somebody asks after them.
//!
//! The crate has no Rust interface: load it as a shared library.

mod abi;
mod api;
mod blocks;
mod context;
mod copy;
mod counts;
mod driver;
mod error;
mod faults;
mod heap;
mod memory;
mod process;
mod report;
mod settings;
mod share;
mod space;
mod stream;
mod thread;
