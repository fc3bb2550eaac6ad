//! Deterministic simulation: the real protocol and wireup code over simulated transports in virtual
//! time, with delay, loss, partitions, crashes, restarts and damaged frames, held to a model.
//!
//! `sim [RUNS [FIRST_SEED]]` plays that many seeds. With one run it prints what happens.

mod act;
mod model;
mod net;
mod random;
mod transport;
mod world;

use std::{panic, process::ExitCode};

/// The set that `make test` plays.
const QUICK_RUNS: u64 = 1500;

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|arg| arg.parse()).collect();
    let (runs, first) = match numbers.as_deref() {
        Ok([]) => (QUICK_RUNS, 0),
        Ok(&[runs]) => (runs, 0),
        Ok(&[runs, first]) => (runs, first),
        _ => {
            eprintln!("usage: sim [RUNS [FIRST_SEED]]");
            return ExitCode::from(2);
        }
    };
    let (mut passed, mut failed, mut checked) = (0, 0, 0);
    for seed in (first..).take(runs as usize) {
        match panic::catch_unwind(|| world::World::play(seed, runs == 1)) {
            Ok(count) => (passed, checked) = (passed + 1, checked + count),
            Err(_) => {
                println!("seed {seed} failed; replay it with: sim 1 {seed}");
                failed += 1;
            }
        }
        if failed == 5 {
            break;
        }
    }
    println!("{checked} completions checked\n{passed} passed, {failed} failed, 0 skipped");
    ExitCode::from(u8::from(failed > 0))
}
