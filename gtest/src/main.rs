//! Suites that are written once and run on every transport. `docs/testing.md` is the manual.
//!
//! A case is a function without arguments. It runs in a process of its own for each
//! configuration, which it reads from [`harness::config`].

#[macro_use]
mod harness;
mod contract;
mod protocol;

fn main() -> std::process::ExitCode {
    harness::main(&[contract::SUITE, protocol::SUITE])
}
