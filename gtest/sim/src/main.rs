//! `sim [RUNS [FIRST_SEED]]` plays that many seeds. With one run it prints what happens.

use std::{panic, process::ExitCode};

use rucx_sim::{Summary, play};

/// The set that `make test` plays.
const QUICK_RUNS: u64 = 1500;
/// One seed in this many is played twice, to prove that a seed replays.
const REPLAYED: u64 = 25;
/// Failures after which it stops. The set of `make test` stops at its first.
const MOST_FAILURES: u64 = 5;

fn run(seed: u64, verbose: bool) -> Summary {
    let summary = play(seed, verbose);
    if seed.is_multiple_of(REPLAYED) && summary.history.is_some() {
        assert_eq!(play(seed, false), summary, "the replay went another way");
    }
    summary
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|arg| arg.parse()).collect();
    let (runs, first) = match numbers.as_deref() {
        Ok([]) => (QUICK_RUNS, 0),
        Ok(&[runs @ 1..=u64::MAX]) => (runs, 0),
        Ok(&[runs @ 1..=u64::MAX, first]) => (runs, first),
        _ => {
            eprintln!("usage: sim [RUNS [FIRST_SEED]], with at least one run");
            return ExitCode::from(2);
        }
    };
    let (mut passed, mut failed, mut workers, mut operations, mut resends) = (0, 0, 0, 0, 0);
    for seed in (first..=u64::MAX).take(runs as usize) {
        let Ok(summary) = panic::catch_unwind(|| run(seed, runs == 1)) else {
            println!("seed {seed} failed; replay it with: sim 1 {seed}");
            failed += 1;
            if failed == MOST_FAILURES || runs == QUICK_RUNS {
                break;
            }
            continue;
        };
        passed += 1;
        workers += summary.workers;
        operations += summary.operations;
        resends += summary.resends;
    }
    println!("{workers} workers, {operations} operations checked, {resends} packets resent");
    println!("{passed} passed, {failed} failed, 0 skipped");
    ExitCode::from(u8::from(failed > 0))
}
