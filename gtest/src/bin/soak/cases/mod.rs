//! The rows that are lists of cases, which run on several transports as those of `gtest` do.
//!
//! `soak ROW::[FILTER]` runs them scaled down, and with `GTEST_SCALE=full` in full.

mod budget;
mod crowd;
mod failover;
mod faults;
mod handshakes;
#[path = "../../../protocol/job.rs"]
#[allow(dead_code, reason = "gtest uses the rest")]
mod job;
mod limits;
#[path = "../../../protocol/log.rs"]
mod log;
#[path = "../../../protocol/outage.rs"]
#[allow(dead_code, reason = "gtest uses the rest")]
mod outage;
mod scale;
#[path = "../../../protocol/site.rs"]
#[allow(dead_code, reason = "gtest uses the rest")]
mod site;
mod unexpected;

use ucp::{Request, Worker};

use crate::harness::{Config, Suite, full_scale, patience};

pub const SUITES: &[Suite] = &[
    Suite { name: "budget", groups: &[("", budget::CASES)], runs_on: |_, it| is_main(it) },
    Suite {
        name: "scale",
        groups: &[
            ("", scale::CASES),
            ("crowd::", crowd::CASES),
            ("handshakes::", handshakes::CASES),
        ],
        runs_on: |group, it| match group {
            "crowd::" => it.name == "rc_verbs_mlx5_ib" && it.is_mock(),
            "handshakes::" => it.name == "tcp_tls",
            _ => is_main(it),
        },
    },
    // Matching and the limits lie above the transports.
    Suite {
        name: "unexpected",
        groups: &[("", unexpected::CASES)],
        runs_on: |_, it| it.name == "posix",
    },
    Suite { name: "failover", groups: &[("", failover::CASES)], runs_on: |_, it| it.name == "tcp" },
    Suite {
        name: "faults",
        groups: &[
            ("huge::", faults::huge::CASES),
            ("storm::", faults::storm::CASES),
            ("pause::", faults::pause::CASES),
            ("remap::", faults::remap::CASES),
            ("tools::", faults::tools::CASES),
            ("limits::", limits::CASES),
        ],
        runs_on: |group, it| match group {
            "huge::" => full_scale() && (is_main(it) || ["self", "cma"].contains(&it.name)),
            "storm::" => ["posix", "tcp"].contains(&it.name),
            "pause::" => full_scale() && ["tcp", "ud_verbs", "srd"].contains(&it.name),
            "remap::" => it.name == "rc_verbs",
            "tools::" => it.name == "tcp",
            _ => it.name == "posix",
        },
    },
];

/// One configuration for each transport that carries messages to other processes. A quick run
/// leaves out the datagrams.
fn is_main(config: &Config) -> bool {
    ["posix", "tcp", "rc_verbs", "ud_verbs", "srd"][..sized(5, 3)].contains(&config.name)
}

/// The first number in a full run, and otherwise the second.
fn sized(full: usize, quick: usize) -> usize {
    if full_scale() { full } else { quick }
}

fn mib(bytes: usize) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

/// Sleeps until a request has succeeded, which leaves the cores to a crowd of other processes.
#[track_caller]
fn sleep_for<T, B>(worker: &mut Worker, mut request: Request<T, B>) -> (T, B) {
    let done = worker.wait_timeout(&mut request, patience() * sized(15, 3) as u32);
    done.expect("a request is stuck").into_result().unwrap()
}
