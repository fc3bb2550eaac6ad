//! The benchmarks of rucx, with the flags and the output of `ucx_perftest`.
//!
//! `plan` turns the command line into tests, and `session` runs them with the other end, which it
//! reaches through `meet` and `link`. For each test a layer (`uct`, `ucp` or `direct`) connects
//! and offers its operation as a `Side`, on which the loops in `drive` run.
//!
//! This crate serves the `rucx` command and the comparisons in `contrib`. It is not a stable API.

mod args;
mod buffer;
mod catalog;
mod cpu;
mod direct;
mod drive;
mod link;
mod meet;
mod memory;
mod meter;
mod numbers;
mod params;
mod pattern;
mod plan;
#[doc(hidden)]
pub mod plot;
mod report;
mod session;
mod ucp;
mod uct;

pub use args::Args;
#[doc(hidden)]
pub use cpu::cores;
use ucs::{Result, Settings};

/// Runs what `args` asks for, as the whole job of this process: it sets the affinity and takes
/// over Ctrl-C. With `--local` it starts this executable again, as `rucx perftest`.
pub fn run(args: &Args) -> Result<()> {
    let settings = Settings::from_env()?;
    ucs::log::configure(&settings);
    if args.local || args.loopback || args.server.is_some() {
        session::client(args, settings)
    } else {
        session::server(args, settings)
    }
}
