//! Runs each case on each configuration, and gives cases their tools.

mod buffer;
pub mod capture;
mod config;
pub mod cuda;
pub mod cumock;
pub mod mock;
pub mod netns;
mod process;
pub mod relay;
mod runner;
mod sample;
mod seccomp;
mod subject;
pub mod switch;
mod usage;

use std::{env, process::ExitCode, time::Duration};

pub use ::contract::{
    Case, Link, Patience, Process, assert_same, cpu_time, descriptors, edges, pattern, readable,
    wakeups,
};
pub use buffer::{Buffer, keep_to_the_host, source, target};
pub use config::{Config, config, full_scale, is_slow, scaled};
pub use mock::{address_handles, count, doorbells, set_faults};
pub use seccomp::{forbid_cma, forbid_netlink_groups, hide_send_queues};
#[allow(unused_imports, reason = "the soak uses them")]
pub use usage::{cap_memory, heap, needs_descriptors, peak_resident, resident, size_in};

/// The exit status of a case that did not run. Its reason is the last line of its output.
const SKIPPED: u8 = 77;

/// The named functions, as a list of cases.
macro_rules! cases {
    ($($name:ident),* $(,)?) => { ::contract::cases![$($name),*]; };
}

/// The cases of one layer.
pub struct Suite {
    pub name: &'static str,
    /// Lists of cases, each with a prefix for their names.
    pub groups: &'static [(&'static str, &'static [Case])],
    /// Whether the group with this prefix runs on a configuration.
    pub runs_on: fn(&str, &Config) -> bool,
}

/// How long nothing may happen before a case counts as stuck.
pub fn patience() -> Duration {
    Duration::from_secs(if is_slow() { 60 } else { 20 })
}

/// Ends the case as skipped.
pub fn skip(reason: impl std::fmt::Display) -> ! {
    eprintln!("{reason}");
    std::process::exit(SKIPPED.into())
}

fn all(suites: &[Suite]) -> Vec<(String, &'static Config, fn())> {
    let mut all = Vec::new();
    for suite in suites {
        for config in config::ALL.iter().filter(|config| config.applies()) {
            for (prefix, cases) in suite.groups {
                for case in cases.iter().filter(|_| (suite.runs_on)(prefix, config)) {
                    let name = format!("{prefix}{}", case.name);
                    if !sample::is_left_out(&name, config) {
                        all.push((
                            format!("{}::{}::{name}", suite.name, config.name),
                            config,
                            case.run,
                        ));
                    }
                }
            }
        }
    }
    all
}

/// Acts as the runner, or as the case or the peer that the runner's environment names.
pub fn main(suites: &[Suite]) -> ExitCode {
    let cases = all(suites);
    let Ok(wanted) = env::var("GTEST_CASE") else {
        return runner::run(cases.into_iter().map(|(name, config, _)| (name, config)));
    };
    let &(_, config, run) = cases.iter().find(|case| case.0 == wanted).expect("no such case");
    config::choose(config);
    ::contract::choose(subject::Configured);
    let peer = process::role();
    if peer.is_none() {
        config.isolate();
    }
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL).unwrap();
    // A panic on any thread ends the case at once: unwinding would free buffers that are in use.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    match peer {
        Some((role, mut link)) => role(&mut link),
        None => run(),
    }
    ExitCode::SUCCESS
}
