//! The rows of the soak that run real processes. `contrib/soak/ROW.sh` starts each, and
//! `docs/soak.md` is the manual.
//!
//! `soak ROW [ARGUMENT...]` runs one row, which prints its figures and panics to fail.

#[macro_use]
#[path = "../../harness/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "gtest uses the rest")]
mod harness;

mod cases;

use std::{env, panic, process::ExitCode};

/// Takes the arguments that follow the row's name.
type Row = fn(&[String]);

const ROWS: &[(&str, Row)] = &[];

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if env::var_os("GTEST_CASE").is_some() || arguments.first().is_some_and(|it| it.contains("::"))
    {
        return harness::main(cases::SUITES);
    }
    let Some((_, row)) = ROWS.iter().find(|row| arguments.first().is_some_and(|it| it == row.0))
    else {
        let names: Vec<_> = ROWS.iter().map(|row| row.0).collect();
        eprintln!("usage: soak ROW [ARGUMENT...], where ROW is one of: {}", names.join(", "));
        return ExitCode::from(2);
    };
    // No process outlives the one that started it.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL).unwrap();
    // A panic on any thread ends the row at once: unwinding would free buffers that are in use.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    row(&arguments[1..]);
    ExitCode::SUCCESS
}
