//! What the safe API adds to the engine: ownership of buffers, scopes, threads and wakeups.

mod common;
mod endpoints;
mod gpu;
mod ownership;
mod pair;
mod panics;
mod races;
mod ranges;
mod scopes;
mod threads;
mod tracked;
