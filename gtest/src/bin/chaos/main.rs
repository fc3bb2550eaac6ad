//! Chaos on real processes. `docs/testing.md` is the manual.
//!
//! A row conducts a [`team`] of processes, and makes no call of rucx itself. Each process is a
//! [`node`] with one worker. Two nodes hold a [`session`], which is a series of
//! [rounds](round) whose every byte both can predict. A victim is a node with a [`fate`].
//!
//! `contrib/soak-chaos.sh` gives each row a network of its own, and an empty working directory.

mod census;
mod fate;
#[path = "../../harness/mod.rs"]
#[allow(dead_code, unused_imports, unused_macros, reason = "gtest uses the rest")]
mod harness;
mod kills;
mod mixed;
mod network;
mod node;
mod note;
#[path = "../../../sim/src/random.rs"]
#[allow(dead_code, reason = "the simulator uses the rest")]
mod random;
mod round;
mod session;
mod stop;
mod tally;
mod team;
mod transport;

use std::{env, panic, process::ExitCode, str::FromStr, sync::LazyLock, time::Duration};

use harness::Buffer;
use nix::time::ClockId;
use random::Random;
use ucp::MemoryKind;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let run = match arguments.first().map(String::as_str) {
        Some("kills") => kills::kills,
        Some("cuts") => kills::cuts,
        Some("stop") => stop::stop,
        Some("mixed") => mixed::mixed,
        Some("node") => node::node,
        _ => {
            eprintln!(
                "run this through contrib/soak.sh, with the row kills, gpu-kills, stop or mixed"
            );
            return ExitCode::from(2);
        }
    };
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL).unwrap();
    // Unwinding would destroy the worker, which waits for its peers.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    run(&arguments[1..]);
    ExitCode::SUCCESS
}

/// Where the buffers of rounds lie. The row `gpu-kills` sets `SOAK_MEMORY=cuda`.
fn memory() -> MemoryKind {
    static ON_GPU: LazyLock<bool> =
        LazyLock::new(|| env::var("SOAK_MEMORY").is_ok_and(|it| it == "cuda"));
    if *ON_GPU { MemoryKind::Cuda } else { MemoryKind::Host }
}

fn buffer(bytes: Vec<u8>) -> Buffer {
    Buffer::new(memory(), bytes)
}

/// The time, which is the same in every process.
fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().unwrap().into()
}

fn argument<T: FromStr>(arguments: &[String], place: usize, what: &str) -> T {
    let value = arguments.get(place).and_then(|text| text.parse().ok());
    value.unwrap_or_else(|| panic!("argument {} must be {what}", place + 1))
}

/// A number from `least` to `most`, with each order of magnitude about as likely as the others.
fn spread(random: &mut Random, least: usize, most: usize) -> usize {
    let bits = random.below((most - least).ilog2() as usize + 2);
    least + random.below((1 << bits).min(most - least + 1))
}
