//! What the safe API adds to the engine: ownership of buffers, scopes, threads and wakeups.

mod calls;
mod common;
mod endpoints;
mod gets;
mod gpu;
mod ownership;
mod pair;
mod panics;
mod races;
mod ranges;
mod runtimes;
mod scopes;
#[cfg(feature = "tokio")]
mod streams;
#[cfg(all(feature = "bytes", feature = "tokio"))]
mod tasks;
mod threads;
mod tracked;
