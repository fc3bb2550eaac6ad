//! A connection over TCP outlives its sockets, links and addresses, and not its peer.
//!
//! Each case breaks the network under a [`Job`], which checks every byte, the order of messages, and
//! that nothing takes effect twice.

use std::{
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use serde_json::Value;
use ucp::status::Worker;

use super::job::{Job, RAILS, now};
use crate::harness::Patience;

cases![
    either_side_may_reset_either_socket,
    each_move_is_logged_once_and_shown_by_status,
    either_rail_may_go_down_at_either_end,
    a_rail_that_goes_silent_is_left_and_taken_again,
    two_rails_on_one_subnet_stand_in_for_each_other,
    either_side_may_change_its_address,
    a_link_among_many_may_change_its_address,
    the_only_path_may_be_away,
    a_link_that_flaps_is_tried_less_and_less_often,
    resets_do_not_put_a_return_off,
    a_killed_peer_is_reported_at_once,
    a_restarted_peer_is_not_its_former_self,
    a_stopped_peer_outlasts_a_reset,
];

/// Longer than a path may be silent while there is another.
const LONG: Duration = Duration::from_millis(2700);

fn either_side_may_reset_either_socket() {
    let mut job = Job::new(2, &[]);
    for filter in ["dst 10.0.0.0/24", "dst 10.1.0.0/24", ""] {
        for host in [0, 1] {
            assert_ne!(job.hosts[host].reset(filter), 0);
            job.goes_on();
        }
    }
    // Some of these strike while it is resuming.
    (0..20).for_each(|turn| _ = job.hosts[turn % 2].reset(""));
    job.goes_over(&RAILS);
    job.finish();
}

fn each_move_is_logged_once_and_shown_by_status() {
    let mut job = Job::new(2, &[]);
    job.hosts[0].reset("dst 10.0.0.0/24");
    job.goes_on();
    job.hosts[0].ip("link set rail0 down");
    job.goes_over(&["rail1"]);
    job.hosts[0].ip("link set rail0 up");
    job.goes_over(&RAILS);

    let moves = ["resumed the connection", "onto tcp/rail1 after", "back onto tcp/rail0"];
    let tell_of_moves = |lines: &[String]| {
        let is_each = lines.iter().zip(moves).all(|(line, words)| line.contains(words));
        assert!(is_each && lines.len() == moves.len(), "{lines:#?}");
    };
    for host in [0, 1] {
        let mut status = Command::new(std::env::current_exe().unwrap().with_file_name("rucx"));
        let output = status.args(["status", "--json", &job.process(host).pid().to_string()]);
        let mut answer: Value = serde_json::from_slice(&output.output().unwrap().stdout).unwrap();
        let worker = answer["processes"][0]["workers"][0].take();
        let worker: Worker = serde_json::from_value(worker).unwrap();
        assert_eq!((worker.counters.lane_moves, worker.counters.peers_lost), (3, 0));
        assert!(worker.peers[0].lanes.iter().all(|lane| lane.encrypted), "{:?}", worker.peers);
        let history = worker.history.iter().map(|it| it.text.clone());
        tell_of_moves(&history.filter(|it| it.contains("the connection to")).collect::<Vec<_>>());
        tell_of_moves(&job.report(host).warnings);
    }
    assert!(job.finish()[0].warnings[1].contains("rail0 is down"));
}

fn either_rail_may_go_down_at_either_end() {
    for (host, rail) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let mut job = Job::new(2, &[]);
        if host == rail {
            job.switch.set_cable(RAILS[rail], host as u8 + 1, false);
        } else {
            job.hosts[host].ip(&format!("link set {} down", RAILS[rail]));
        }
        let pause = job.goes_over(&[RAILS[1 - rail]]);
        println!("{} at host {host}: {pause:.1?}", RAILS[rail]);
        job.finish();
    }
}

fn a_rail_that_goes_silent_is_left_and_taken_again() {
    let mut job = Job::new(2, &[]);
    job.switch.silence("rail0");
    println!("the main rail: {:.1?}", job.goes_over(&["rail1"]));
    job.switch.restore("rail0");
    job.goes_over(&RAILS);
    job.switch.silence("rail1");
    println!("the longer of that and the second rail: {:.1?}", job.goes_over(&["rail0"]));
    job.finish();
}

/// The routing is that which `docs/transports.md` gives.
fn two_rails_on_one_subnet_stand_in_for_each_other() {
    let job = Job::wired(2, &[("TCP_AF_PRIO", "inet")]);
    for (number, host) in (1..).zip(&job.hosts) {
        job.switch.0.ip(&format!("link set rail1-{number} master rail0-bridge"));
        host.ip(&format!("-4 address flush dev rail1; address add 10.0.0.1{number}/24 dev rail1"));
        host.inside(|| std::fs::write("/proc/sys/net/ipv4/conf/all/arp_ignore", "1").unwrap());
        for (rail, own) in [(0, number), (1, 10 + number)] {
            host.ip(&format!(
                "rule add from 10.0.0.{own} table 10{rail};
                 route add 10.0.0.0/24 dev rail{rail} table 10{rail}"
            ));
        }
    }
    let mut job = job.start();
    job.goes_over(&RAILS);
    job.switch.set_cable("rail0", 1, false);
    job.goes_over(&["rail1"]);
    job.finish();
}

fn either_side_may_change_its_address() {
    // Without IPv6, no link-local address stays behind.
    for (rails, families) in [(1, "inet"), (1, "inet,inet6"), (2, "inet")] {
        let mut job = Job::new(rails, &[("TCP_AF_PRIO", families)]);
        for (host, old, new) in [(0, 1, 11), (1, 2, 12), (0, 11, 1)] {
            job.hosts[host].ip(&format!(
                "address del 10.0.0.{old}/24 dev rail0; address add 10.0.0.{new}/24 dev rail0"
            ));
            job.goes_on();
        }
        job.goes_over(&RAILS[..rails]);
        job.finish();
    }
}

fn a_link_among_many_may_change_its_address() {
    let job = Job::wired(0, &[("NET_DEVICES", "all"), ("TCP_AF_PRIO", "inet")]);
    for (number, host) in (1..).zip(&job.hosts) {
        for pair in 0..9 {
            host.ip(&format!(
                "link add left{pair} up type veth peer name right{pair}; link set right{pair} up;
                 address add 172.16.{number}.1{pair}/32 dev left{pair};
                 address add 172.16.{number}.2{pair}/32 dev right{pair}"
            ));
        }
    }
    job.switch.add_rail("rail0", 0, job.hosts.each_ref());
    let mut job = job.start();
    job.goes_over(&["others"]);
    for (host, old, new) in [(0, 1, 11), (1, 2, 12)] {
        job.hosts[host].ip(&format!(
            "address del 10.0.0.{old}/24 dev rail0; address add 10.0.0.{new}/24 dev rail0"
        ));
        job.goes_on();
    }
    job.finish();
}

fn the_only_path_may_be_away() {
    let mut job = Job::new(1, &[]);
    job.switch.silence("rail0");
    sleep(LONG);
    job.switch.restore("rail0");
    job.goes_on();
    assert_eq!(job.report(0).warnings, [""; 0], "the socket could have waited");

    // This time no socket is left to wait.
    job.hosts[1].ip("link set rail0 down");
    job.hosts.iter().for_each(|host| assert_eq!(host.reset(""), 1));
    sleep(LONG / 3);
    job.hosts[1].ip("link set rail0 up");
    job.goes_on();
    job.finish();
}

fn a_link_that_flaps_is_tried_less_and_less_often() {
    let mut job = Job::new(2, &[]);
    for at_least in [1, 2, 4] {
        let start = Instant::now();
        job.hosts[0].ip("link set rail0 down");
        job.goes_over(&["rail1"]);
        job.hosts[0].ip("link set rail0 up");
        job.goes_over(&RAILS);
        assert!(start.elapsed().as_secs() >= at_least, "back after {:?}", start.elapsed());
    }
    job.finish();
}

fn resets_do_not_put_a_return_off() {
    let mut job = Job::new(2, &[]);
    job.hosts[0].ip("link set rail0 down");
    job.goes_over(&["rail1"]);
    job.hosts[0].ip("link set rail0 up");
    let mut patience = Patience::new("a return");
    while job.report(0).devices != RAILS {
        job.hosts[0].reset("dst 10.1.0.0/24");
        sleep(Duration::from_millis(300));
        patience.note(false);
    }
    job.finish();
}

fn a_killed_peer_is_reported_at_once() {
    for (rails, is_down) in [(1, false), (2, false), (2, true)] {
        let mut job = Job::new(rails, &[]);
        if is_down {
            job.switch.silence("rail0");
            job.hosts[1].ip("link set rail0 down");
            job.goes_over(&["rail1"]);
        }
        let killed = job.kill(1);
        let delay = job.loses_peer(0) - killed;
        println!("{rails} rails, one of them down: {is_down}: {delay:.1?}");
        assert!(delay < Duration::from_millis(1500), "it has waited for a timeout: {delay:?}");
    }
}

fn a_restarted_peer_is_not_its_former_self() {
    for hears_hang_up in [true, false] {
        let mut job = Job::new(1, &[("TCP_PORT_RANGE", "7000-7000")]);
        job.process(0).pause();
        if !hears_hang_up {
            job.switch.silence("rail0");
            job.hosts[1].reset("");
        }
        job.kill(1);
        job.spawn(1);
        job.switch.restore("rail0");
        let resumed = now();
        job.process(0).resume();
        if !hears_hang_up {
            // It may have nothing to send, and would wait for its keepalive.
            job.hosts[0].reset("dst 10.0.0.2");
        }
        assert!(job.loses_peer(0) > resumed);
        let successor = job.report(1);
        assert!(successor.connections == 0 && successor.warnings.is_empty(), "{successor:#?}");
    }
}

fn a_stopped_peer_outlasts_a_reset() {
    let mut job = Job::new(2, &[]);
    job.process(1).pause();
    assert_eq!(job.hosts[0].reset("dst 10.0.0.0/24"), 1);
    sleep(LONG);
    job.process(1).resume();
    job.goes_over(&RAILS);
    job.finish();
}
