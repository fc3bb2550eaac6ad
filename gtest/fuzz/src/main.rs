//! The fuzz targets without libFuzzer: as seeded property tests, or on inputs that it has saved.

use std::{panic, process::ExitCode};

use rucx_sim::Random;

const USAGE: &str = "usage: fuzz [--list | TARGET [RUNS [FIRST_SEED]] | TARGET FILE...]";

type Target = fn(&[u8]);

/// Each with the number of seeds that `make test` plays.
const TARGETS: [(&str, Target, u64); 6] = [
    ("addresses", rucx_fuzz::addresses, 600),
    ("keys", rucx_fuzz::keys, 600),
    ("handshakes", rucx_fuzz::handshakes, 900),
    ("frames", rucx_fuzz::frames, 600),
    ("rings", rucx_fuzz::rings, 400),
    ("settings", rucx_fuzz::settings, 2000),
];

/// Inputs, each with the arguments that replay it.
type Inputs<'a> = Box<dyn Iterator<Item = (String, Vec<u8>)> + 'a>;

fn inputs(arguments: &[String], quick_runs: u64) -> Result<Inputs<'_>, String> {
    let numbers: Result<Vec<u64>, _> = arguments.iter().map(|it| it.parse()).collect();
    let (runs, first) = match numbers.as_deref() {
        Ok([]) => (quick_runs, 0),
        Ok(&[runs @ 1..=u64::MAX]) => (runs, 0),
        Ok(&[runs @ 1..=u64::MAX, first]) => (runs, first),
        Ok(_) => return Err(USAGE.into()),
        Err(_) => {
            let read = |path: &String| match std::fs::read(path) {
                Ok(input) => Ok((path.clone(), input)),
                Err(error) => Err(format!("cannot read {path}: {error}")),
            };
            let files: Result<Vec<_>, _> = arguments.iter().map(read).collect();
            return Ok(Box::new(files?.into_iter()));
        }
    };
    let seeds = (first..=u64::MAX).take(runs as usize);
    Ok(Box::new(seeds.map(|seed| (format!("1 {seed}"), Random::new(seed).bytes(600)))))
}

/// The inputs that passed and failed. A target stops at its first failure.
fn run(arguments: &[String]) -> Result<(u64, u64), String> {
    let (chosen, rest) = arguments.split_first().unzip();
    let (mut passed, mut failed) = (0, 0);
    for (name, target, runs) in TARGETS.into_iter().filter(|it| chosen.is_none_or(|n| n == it.0)) {
        for (replay, input) in inputs(rest.unwrap_or_default(), runs)? {
            if panic::catch_unwind(|| target(&input)).is_err() {
                println!("an input failed; replay it with: fuzz {name} {replay}");
                failed += 1;
                break;
            }
            passed += 1;
        }
    }
    if passed + failed == 0 { Err(USAGE.into()) } else { Ok((passed, failed)) }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if arguments == ["--list"] {
        TARGETS.iter().for_each(|(name, ..)| println!("{name}"));
        return ExitCode::SUCCESS;
    }
    match run(&arguments) {
        Ok((passed, failed)) => {
            println!("{passed} passed, {failed} failed, 0 skipped");
            ExitCode::from(u8::from(failed > 0))
        }
        Err(complaint) => {
            eprintln!("{complaint}");
            ExitCode::from(2)
        }
    }
}
