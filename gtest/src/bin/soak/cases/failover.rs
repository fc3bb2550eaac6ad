//! How long checked traffic pauses when its path fails, under default settings.
//!
//! A pause is the longest round of a [`Job`] that has met one fault.

use std::{thread::sleep, time::Duration};

use super::{
    job::{Job, RAILS},
    sized,
};
use crate::harness::{full_scale, skip};

cases![
    nothing_fails,
    a_socket_is_reset,
    one_of_two_rails_goes_down,
    one_of_two_rails_goes_silent,
    a_peer_is_killed,
    the_only_path_is_away_for_two_minutes,
];

/// Gives each trial a new job. It varies the host and the rail, and the moment within a second.
fn measure(what: &str, trials: usize, trial: impl Fn(&mut Job, usize, usize) -> Duration) {
    let run = |turn: usize| {
        let mut job = Job::new(2, &[]);
        sleep(Duration::from_millis(turn as u64 * 137 % 500));
        let time = trial(&mut job, turn % 2, turn / 2 % 2);
        if job.processes.iter().all(Option::is_some) {
            job.finish();
        }
        time
    };
    let mut times: Vec<_> = (0..trials).map(run).collect();
    times.sort();
    println!(
        "{what}: median {:.1?}, longest {:.1?} of {trials}",
        times[trials / 2],
        times[trials - 1]
    );
}

fn nothing_fails() {
    measure("the longest round", sized(12, 1), |job, _, _| job.goes_on());
}

fn a_socket_is_reset() {
    measure("the pause", sized(20, 1), |job, host, rail| {
        assert_eq!(job.hosts[host].reset(&format!("dst 10.{rail}.0.0/24")), 1);
        job.goes_over(&RAILS)
    });
}

fn one_of_two_rails_goes_down() {
    measure("the pause", sized(20, 1), |job, host, rail| {
        job.hosts[host].ip(&format!("link set {} down", RAILS[rail]));
        job.goes_over(&[RAILS[1 - rail]])
    });
}

fn one_of_two_rails_goes_silent() {
    needs_a_full_run();
    measure("the pause", 12, |job, _, rail| {
        job.switch.silence(RAILS[rail]);
        job.goes_over(&[RAILS[1 - rail]])
    });
}

fn a_peer_is_killed() {
    measure("until it is reported", sized(20, 1), |job, host, _| {
        let killed = job.kill(host);
        job.loses_peer(1 - host) - killed
    });
}

fn needs_a_full_run() {
    if !full_scale() {
        skip("it mostly waits, and gtest has a short form");
    }
}

fn the_only_path_is_away_for_two_minutes() {
    const OUTAGE: Duration = Duration::from_secs(120);
    needs_a_full_run();
    let jobs = [(); 3].map(|()| Job::new(1, &[]));
    jobs[0].switch.silence("rail0");
    jobs[1].hosts[0].ip("link set rail0 down");
    jobs[2].switch.set_cable("rail0", 1, false);
    jobs[2].hosts.iter().for_each(|host| assert_eq!(host.reset(""), 1));
    sleep(OUTAGE);
    jobs[0].switch.restore("rail0");
    jobs[1].hosts[0].ip("link set rail0 up");
    jobs[2].switch.set_cable("rail0", 1, true);
    for (mut job, how) in jobs.into_iter().zip(["silent", "down", "down, with its socket reset"]) {
        println!("{how}: a pause of {:.1?}", job.goes_on());
        job.finish();
    }
}
