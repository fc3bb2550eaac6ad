//! Connections that outlive a queue pair, a port or an adapter of the mock.

use std::time::{Duration, Instant};

use ucp::{Atomic, Endpoint, Role, Status};

use super::{
    container::main_lane,
    duplex::Duplex,
    log::Log,
    site::{Extra, Site, blank, context, mapped, pair, send},
};
use crate::harness::{
    Process, config, count, full_scale, scaled, set_faults, skip, switch::Network,
};

cases![
    a_queue_pair_fails_at_any_point,
    a_stopped_srd_queue_pair_is_not_taken_for_a_death,
    what_landed_unacknowledged_takes_effect_once,
    each_port_fails_in_turn,
    traffic_moves_to_tcp_with_the_same_keys_and_back,
    a_silent_adapter_is_left_within_seconds,
    a_dead_adapter_is_left_for_good,
    the_only_path_may_be_down_for_a_while,
    a_port_may_get_another_address,
    rc_gives_way_to_ud_and_returns,
    a_reset_auxiliary_socket_costs_only_a_pause,
    an_adapters_atomic_of_unknown_outcome_says_so,
    an_owners_adapter_runs_atomics_again_after_a_failure,
    a_peer_that_is_killed_during_an_outage_is_reported,
    a_peer_that_is_killed_on_two_adapters_is_reported,
];

fn is_rc() -> bool {
    config().transport == "rc_verbs"
}

fn needs_rc() {
    if !is_rc() {
        skip("it is about RC");
    }
}

/// The names of the first two adapters, and a list of both with loopback.
fn adapters() -> ([String; 2], String) {
    let devices = config().devices();
    ([0, 1].map(|it| devices[it].clone()), format!("lo,{}", devices[..2].join(",")))
}

fn with_tcp() -> String {
    format!("{},tcp", config().transport)
}

/// The devices that carry data.
fn devices(endpoint: &Endpoint) -> Vec<String> {
    let lanes = endpoint.info().unwrap().lanes.into_iter().filter(|it| it.role != Role::Aux);
    let mut devices: Vec<_> = lanes.map(|it| it.device).collect();
    devices.sort();
    devices.dedup();
    devices
}

fn duplex(extra: Extra<'_>) -> Duplex {
    let (site, ab, ba) = pair(extra);
    Duplex::new(site, [ab, ba])
}

/// Two workers with TCP and one adapter each, so that a fault can befall one side alone.
fn apart() -> Duplex {
    let (mut site, tls) = (Site::new(&[]), with_tcp());
    let [a, b] = adapters().0.map(|name| {
        let devices = format!("lo,{name}");
        site.add_in(&context(&[("TLS", &tls), ("NET_DEVICES", &devices), ("RC_TIMEOUT", "20ms")]))
    });
    let (ab, ba) = site.join(&a, &b);
    Duplex::new(site, [ab, ba])
}

/// Plays a round in which `faults` begin after so many sends, and goes on until they have.
fn play_into(duplex: &mut Duplex, faults: &str, after: u64) {
    println!("{faults} after {after} sends");
    let start = count("work_requests");
    set_faults(&format!("{faults},after={after}"));
    duplex.play_until(|_| count("work_requests") > start + after);
}

/// How many requests a round posts.
fn sends_in_a_round(duplex: &mut Duplex) -> u64 {
    let before = count("work_requests");
    duplex.play();
    count("work_requests") - before
}

fn cut_points(duplex: &mut Duplex) -> impl Iterator<Item = u64> + use<> {
    let (sends, points) =
        (sends_in_a_round(duplex), if full_scale() { 150 } else { scaled(5) as u64 });
    (0..points).map(move |point| 1 + sends * point / points)
}

fn a_queue_pair_fails_at_any_point() {
    needs_rc();
    let both = adapters().1;
    for scheme in ["get_zcopy", "put_zcopy", "am"] {
        let log = Log::new();
        let extra = [("NET_DEVICES", &*both), ("RNDV_SCHEME", scheme), ("RNDV_THRESH", "20K")];
        let mut duplex = duplex(&[&extra[..], &log.at("warn")].concat());
        for after in cut_points(&mut duplex) {
            let before = log.text().len();
            play_into(&mut duplex, "qp_error=once", after);
            duplex.play_until(|_| log.text()[before..].contains("the connection to"));
        }
    }
}

fn a_stopped_srd_queue_pair_is_not_taken_for_a_death() {
    if config().transport != "srd" {
        skip("only EFA answers for a queue pair that has stopped");
    }
    for mut duplex in [apart(), duplex(&[("NET_DEVICES", &adapters().1)])] {
        let home = devices(&duplex.ends[0]);
        play_into(&mut duplex, "qp_error=once", 30);
        duplex.play_until(|it| devices(it) != home);
    }
}

fn what_landed_unacknowledged_takes_effect_once() {
    if config().transport == "ud_verbs" {
        skip("no device acknowledges on UD");
    }
    for after in cut_points(&mut apart()).skip(1).step_by(3) {
        let mut duplex = apart();
        play_into(&mut duplex, "device=0,acks=lost", after);
        duplex.play_until(|it| main_lane(it) == "tcp");
        set_faults("");
    }
}

fn each_port_fails_in_turn() {
    let (names, both) = adapters();
    let mut duplex = duplex(&[("NET_DEVICES", &both)]);
    let (home, sends) = (devices(&duplex.ends[0]), sends_in_a_round(&mut duplex));
    for (device, name) in names.iter().enumerate().filter(|(_, name)| home.contains(name)) {
        play_into(&mut duplex, &format!("device={device},port=down"), sends / 3);
        duplex.play_until(|it| devices(it) == [names[1 - device].clone()]);
        println!("{name} comes back");
        set_faults("");
        duplex.play_until(|it| devices(it) == home);
    }
}

fn traffic_moves_to_tcp_with_the_same_keys_and_back() {
    let (both, tls, log) = (adapters().1, with_tcp(), Log::new());
    let extra = [("NET_DEVICES", &*both), ("TLS", &tls)];
    let mut duplex = duplex(&[&extra[..], &log.at("warn")].concat());
    let (home, sends) = (devices(&duplex.ends[0]), sends_in_a_round(&mut duplex));
    play_into(&mut duplex, "port=down", sends / 2);
    duplex.play_until(|it| main_lane(it) == "tcp");
    set_faults("");
    duplex.play_until(|it| devices(it) == home);
    let before = count("bytes_sent");
    duplex.play();
    assert!(count("bytes_sent") - before > Duplex::LONG as u64, "the adapters are not used again");
    let text = log.text();
    assert!(text.contains("is DOWN") && text.contains("back onto"), "{text}");
}

fn a_silent_adapter_is_left_within_seconds() {
    let (names, both) = adapters();
    let mut duplex = duplex(&[("NET_DEVICES", &both), ("RC_TIMEOUT", "inf")]);
    let lanes = duplex.ends[0].info().unwrap().lanes;
    let main = lanes.into_iter().find(|it| it.role == Role::Am).unwrap().device;
    let device = usize::from(main == names[1]);
    let (sends, start) = (sends_in_a_round(&mut duplex), Instant::now());
    play_into(&mut duplex, &format!("device={device},blackhole=all"), sends / 4);
    duplex.play_until(|it| !devices(it).contains(&main));
    println!("the pause was under {:.1?}", start.elapsed());
}

fn a_dead_adapter_is_left_for_good() {
    let mut duplex = apart();
    let sends = sends_in_a_round(&mut duplex);
    play_into(&mut duplex, "device=1,adapter=dead", sends / 3);
    duplex.play_until(|it| main_lane(it) == "tcp");
    duplex.site.linger();
    let worker = duplex.site.worker(duplex.ends[1].handle());
    assert!((0..1000).any(|_| worker.progress() == 0), "the worker never rests");
}

fn the_only_path_may_be_down_for_a_while() {
    let mut duplex = duplex(&[("TLS", if is_rc() { "rc_verbs,tcp:aux" } else { config().tls })]);
    let (sends, start) = (sends_in_a_round(&mut duplex), Instant::now());
    // Longer than the mock's adapters try.
    let outage = Duration::from_millis(if is_rc() { 2200 } else { 1000 });
    set_faults(&format!("port=down,after={}", sends / 2));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(outage);
            set_faults("");
        });
        duplex.play_until(|_| start.elapsed() > outage);
    });
    assert_eq!(main_lane(&duplex.ends[0]), config().transport);
}

fn a_port_may_get_another_address() {
    if !config().is_roce() {
        skip("the mock changes only a RoCE port's address");
    }
    let log = Log::new();
    let mut duplex = duplex(&log.at("warn"));
    play_into(&mut duplex, "subnet=1", 20);
    duplex
        .play_until(|it| log.text().contains("and now GID") && main_lane(it) == config().transport);
}

fn rc_gives_way_to_ud_and_returns() {
    needs_rc();
    let mut duplex = duplex(&[("TLS", "rc_verbs,ud_verbs"), ("RC_TIMEOUT", "20ms")]);
    play_into(&mut duplex, "blackhole=rc", 50);
    duplex.play_until(|it| main_lane(it) == "ud_verbs");
    set_faults("");
    duplex.play_until(|it| main_lane(it) == "rc_verbs");
}

fn a_reset_auxiliary_socket_costs_only_a_pause() {
    needs_rc();
    // Only the case's own sockets are in there.
    let (network, log) = (Network::enter(), Log::new());
    let mut duplex = duplex(&log.at("warn"));
    for _ in 0..3 {
        let before = log.text().len();
        duplex.play_around(|| assert!(network.reset("") > 0, "no socket was reset"));
        duplex.play_until(|it| {
            log.text()[before..].contains("resumed") && main_lane(it) == "rc_verbs"
        });
    }
}

fn an_adapters_atomic_of_unknown_outcome_says_so() {
    needs_rc();
    for fetches in [true, false] {
        let (mut site, ab, ba) = pair(&[("ATOMIC_MODE", "device"), ("RC_TIMEOUT", "20ms")]);
        let region = mapped(ba.handle(), blank(8));
        let remote = ab.import(region.key()).unwrap();
        site.linger();
        set_faults("acks=lost");
        let error = match fetches {
            true => site.wait(remote.fetch(0, Atomic::Add(1_u64))).result.map(drop),
            false => {
                let updated = site.wait(remote.update(0, Atomic::Add(1_u64))).result;
                updated.and(site.wait(ab.flush()).result)
            }
        };
        set_faults("");
        let error = error.unwrap_err();
        assert_eq!(error.status(), Status::Io);
        assert!(error.cause().contains("may or may not have run"), "{error}");
        assert_eq!(site.ok(remote.fetch(0, Atomic::Add(0_u64))).0, 1);
        site.ok(ab.flush());
        site.passes(&ab, &ba);
        assert!(site.failures.borrow().is_empty(), "{:?}", site.failures.borrow());
    }
}

fn an_owners_adapter_runs_atomics_again_after_a_failure() {
    needs_rc();
    if config().profile == Some("bnxt") {
        skip("its atomics agree with the processors', so the owner needs no adapter");
    }
    let mut site = Site::new(&[("ATOMIC_MODE", "device")]);
    let (a, b) = (site.add_in(&context(&[("TLS", "tcp")])), site.add());
    let region = mapped(&b, blank(8));
    let (ab, _ba) = site.join(&a, &b);
    let remote = ab.import(region.key()).unwrap();
    assert_eq!(site.ok(remote.fetch(0, Atomic::Add(1_u64))).0, 0);
    set_faults("qp_error=once");
    assert!(site.wait(remote.fetch(0, Atomic::Add(1_u64))).result.is_err());
    assert_eq!(site.ok(remote.fetch(0, Atomic::Add(1_u64))).0, 1);
}

fn a_peer_that_is_killed_on_two_adapters_is_reported() {
    if config().transport == "ud_verbs" {
        skip("on UD a killed peer is only silent");
    }
    let mut peer = Process::spawn(|link| {
        let (mut site, _endpoint) = Site::over(link, &[("NET_DEVICES", &adapters().1)]);
        site.note(link);
    });
    let (mut site, endpoint) = Site::over(&mut peer.link, &[("NET_DEVICES", &adapters().1)]);
    peer.kill();
    let _may_leave_first = send(&endpoint, 8);
    assert_eq!(site.failure(&endpoint).status(), Status::ConnectionReset);
}

fn a_peer_that_is_killed_during_an_outage_is_reported() {
    let mut peer = Process::spawn(|link| {
        let (mut site, endpoint) = Site::over(link, &[("TLS", &with_tcp())]);
        site.expect(endpoint.handle(), 8);
        site.ok(send(&endpoint, 8));
        site.note(link);
    });
    let (mut site, endpoint) = Site::over(&mut peer.link, &[("TLS", &with_tcp())]);
    set_faults("port=down");
    site.ok(send(&endpoint, 8));
    site.expect(endpoint.handle(), 8);
    assert_eq!(main_lane(&endpoint), "tcp");
    peer.kill();
    assert_eq!(site.failure(&endpoint).status(), Status::ConnectionReset);
}
