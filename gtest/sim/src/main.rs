//! `sim [failover] [RUNS [FIRST_SEED]]` plays that many seeds. With one run it prints what happens.

use std::{panic, process::ExitCode};

use rucx_sim::{Counts, Mode, Summary, play};

/// The sets that `make test` plays.
const QUICK_SETS: [(Mode, u64); 2] = [(Mode::Mixed, 1500), (Mode::Failover, ENOUGH_RUNS)];
/// So many failover schedules must reach every class of fault and recovery.
const ENOUGH_RUNS: u64 = 2500;
/// One seed in this many is played twice, to prove that a seed replays.
const REPLAYED: u64 = 25;
/// Failures after which it stops. The sets of `make test` stop at their first.
const MOST_FAILURES: u64 = 20;

fn run(mode: Mode, seed: u64, verbose: bool) -> Summary {
    let summary = play(mode, seed, verbose);
    if seed.is_multiple_of(REPLAYED) && summary.history.is_some() {
        assert_eq!(play(mode, seed, false), summary, "the replay went another way");
    }
    summary
}

/// Returns how many seeds have passed, and how many have failed.
fn run_all(mode: Mode, runs: u64, first: u64, most_failures: u64) -> (u64, u64) {
    let (mut passed, mut failed, mut workers, mut operations, mut resends) = (0, 0, 0, 0, 0);
    let mut counts = Counts::default();
    for seed in (first..=u64::MAX).take(runs as usize) {
        let Ok(summary) = panic::catch_unwind(|| run(mode, seed, runs == 1)) else {
            let mode = if mode == Mode::Failover { "failover " } else { "" };
            println!("seed {seed} failed; replay it with: sim {mode}1 {seed}");
            failed += 1;
            if failed == most_failures {
                break;
            }
            continue;
        };
        passed += 1;
        workers += summary.workers;
        operations += summary.operations;
        resends += summary.resends;
        counts += summary.counts;
    }
    println!("{workers} workers, {operations} operations checked, {resends} packets resent");
    if mode == Mode::Failover && runs > 1 {
        print!("{counts}");
        if let Some(class) = counts.missing().filter(|_| passed >= ENOUGH_RUNS) {
            println!("the schedules have had no {class}");
            failed += 1;
        }
    }
    (passed, failed)
}

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1).peekable();
    let mode = arguments.next_if_eq("failover").map_or(Mode::Mixed, |_| Mode::Failover);
    let numbers: Result<Vec<u64>, _> = arguments.map(|arg| arg.parse()).collect();
    let results = match numbers.as_deref() {
        Ok([]) if mode == Mode::Mixed => {
            QUICK_SETS.map(|(mode, runs)| run_all(mode, runs, 0, 1)).into()
        }
        Ok(&[runs @ 1..=u64::MAX]) => vec![run_all(mode, runs, 0, MOST_FAILURES)],
        Ok(&[runs @ 1..=u64::MAX, first]) => vec![run_all(mode, runs, first, MOST_FAILURES)],
        _ => {
            eprintln!("usage: sim [[failover] RUNS [FIRST_SEED]], with at least one run");
            return ExitCode::from(2);
        }
    };
    let (passed, failed) = results.iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    println!("{passed} passed, {failed} failed, 0 skipped");
    ExitCode::from(u8::from(failed > 0))
}
