//! The benchmarks of rucx.

use ucs::{Error, Result, Status};

/// The command line of `rucx perftest`.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
pub struct Args {}

/// Runs what `args` asks for.
pub fn run(_args: Args) -> Result<()> {
    Err(Error::new(Status::Unsupported, "no test is built in yet"))
}
