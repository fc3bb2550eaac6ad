//! More peers than a worker keeps RC for: the others get UD, and RC again while they are busy.

use std::collections::VecDeque;

use ucp::{Endpoint, Handle, Role, Status};

use super::{
    container::main_lane,
    log::Log,
    site::{Extra, LARGE, Site, blank, context, data, mapped, mixed, payload, send},
};
use crate::harness::{Process, assert_same, config, mock, set_faults, source};

cases![
    peers_past_the_limit_get_ud_whichever_side_calls,
    an_estimate_of_many_peers_starts_all_on_ud,
    without_ud_every_peer_gets_rc,
    a_busy_peer_moves_to_rc_with_nothing_lost_or_reordered,
    puts_and_gets_move_a_peer_too,
    an_idle_peer_gives_way_to_a_busy_one,
    one_burst_is_enough_for_that,
    a_peer_stays_on_ud_if_rc_does_not_work,
    a_killed_peer_on_ud_is_noticed_at_once,
];

const TLS: (&str, &str) = ("TLS", "rc_verbs,ud_verbs,tcp");
const FEW: Extra<'_> = &[TLS, ("RC_MAX_NUM_EPS", "2")];
const MANY: Extra<'_> = &[TLS, ("NUM_EPS", "10000")];

/// Joins `hub` to a new worker with room to spare. Only one of them calls.
fn add_peer(site: &mut Site, hub: &Handle, hub_calls: bool) -> (Endpoint, Endpoint) {
    let peer = site.add_in(&context(&[TLS]));
    let (caller, callee) = if hub_calls { (hub, &peer) } else { (&peer, hub) };
    let first = caller.connect(&callee.address().unwrap()).unwrap();
    site.ok(first.flush());
    let second = callee.connect(&caller.address().unwrap()).unwrap();
    site.ok(second.flush());
    if hub_calls { (first, second) } else { (second, first) }
}

/// Without the one that a configuration whose adapter refuses GPU memory always gets.
fn warnings(log: &Log) -> String {
    let is_usual = |line: &str| !config().gpu_faults.is_empty() && line.contains("is staged");
    log.text().split_inclusive('\n').filter(|line| !is_usual(line)).collect()
}

fn has_rc(endpoint: &Endpoint) -> bool {
    main_lane(endpoint) == "rc_verbs"
}

fn peers_past_the_limit_get_ud_whichever_side_calls() {
    for hub_calls in [true, false] {
        let mut site = Site::new(FEW);
        let hub = site.add();
        let peers: Vec<_> = (0..6).map(|_| add_peer(&mut site, &hub, hub_calls)).collect();
        let kinds: Vec<_> = peers.iter().map(|(out, _)| has_rc(out)).collect();
        assert_eq!(kinds, [true, true, false, false, false, false]);
        let reasons = peers[5].0.info().unwrap().rejected.join("\n");
        assert!(reasons.contains("UCX_RC_MAX_NUM_EPS"), "{reasons}");
        for (out, back) in &peers {
            site.passes(out, back);
            site.passes(back, out);
        }
    }
}

fn an_estimate_of_many_peers_starts_all_on_ud() {
    let mut site = Site::new(MANY);
    let hub = site.add();
    add_peer(&mut site, &hub, true);
    let peer = site.add_in(&context(&[TLS]));
    let before = mock::count("create_qp");
    let (out, back) = site.join(&peer, &hub);
    assert_eq!((has_rc(&out), has_rc(&back), mock::count("create_qp")), (false, false, before));
}

fn without_ud_every_peer_gets_rc() {
    let mut site = Site::new(&[("RC_MAX_NUM_EPS", "1"), ("NUM_EPS", "10000")]);
    let hub = site.add();
    assert!((0..4).all(|it| has_rc(&add_peer(&mut site, &hub, it % 2 == 0).0)));
}

/// Keeps messages of all protocols under way in both directions, until `is_enough`.
fn talk_until(
    site: &mut Site,
    (ab, ba): (&Endpoint, &Endpoint),
    mut is_enough: impl FnMut() -> bool,
) {
    let (mut open, mut rest) = (VecDeque::new(), 40);
    let start = std::time::Instant::now();
    for (turn, len) in mixed(ab, 200).into_iter().cycle().enumerate() {
        let (from, to) = if turn % 3 == 0 { (ba, ab) } else { (ab, ba) };
        if rest > 0 {
            open.push_back((send(from, len), to, len));
            rest -= usize::from(rest < 40 || is_enough());
        }
        if open.len() > 16 || rest == 0 {
            let Some((sent, to, len)) = open.pop_front() else { return };
            site.expect(to.handle(), len);
            site.ok(sent);
        }
        assert!(start.elapsed().as_secs() < 60, "it goes on for ever: {:?}", ab.info());
    }
}

fn a_busy_peer_moves_to_rc_with_nothing_lost_or_reordered() {
    for (tls, faults) in [(TLS.1, ""), ("rc_verbs,ud_verbs", ""), (TLS.1, "loss=0.05,seed=3")] {
        set_faults(faults);
        let log = Log::new();
        let mut site = Site::new(&[&[("TLS", tls), MANY[1]], &log.at("warn")[..]].concat());
        let (a, b) = (site.add(), site.add());
        let (ab, ba) = site.join(&a, &b);
        assert!(!has_rc(&ab));
        talk_until(&mut site, (&ab, &ba), || has_rc(&ab) && has_rc(&ba));
        site.ok(ab.close());
        assert_eq!(warnings(&log), "");
    }
}

fn puts_and_gets_move_a_peer_too() {
    for is_put in [true, false] {
        let mut site = Site::new(MANY);
        let (a, b) = (site.add(), site.add());
        let (ab, _ba) = site.join(&a, &b);
        let region = mapped(&b, data(LARGE));
        let (remote, mut rounds_on_rc) = (ab.import(region.key()).unwrap(), 0);
        for round in 0..10_000 {
            let expected =
                if is_put { vec![round as u8; 100_000] } else { payload(LARGE)[..100_000].into() };
            let put = is_put.then(|| remote.put(0, source(expected.clone())));
            a.fence();
            assert_same(&site.ok(remote.get(0, blank(100_000))).1, &expected, "the get");
            site.all_ok(put);
            rounds_on_rc += usize::from(has_rc(&ab));
            if rounds_on_rc == 3 {
                break;
            }
        }
        assert_eq!(rounds_on_rc, 3);
    }
}

fn an_idle_peer_gives_way_to_a_busy_one() {
    let mut site = Site::new(&[TLS, ("RC_MAX_NUM_EPS", "1")]);
    let hub = site.add();
    let peers: Vec<_> = (0..3).map(|it| add_peer(&mut site, &hub, it == 1)).collect();
    for (out, back) in [&peers[1], &peers[2], &peers[0]] {
        talk_until(&mut site, (out, back), || has_rc(out));
        assert!(peers.iter().filter(|(out, _)| has_rc(out)).count() <= 2);
    }
    for (out, back) in &peers {
        site.passes(out, back);
    }
    assert!(site.failures.borrow().is_empty());
}

fn one_burst_is_enough_for_that() {
    let mut site = Site::new(&[TLS, ("RC_MAX_NUM_EPS", "1")]);
    let hub = site.add();
    let peers: Vec<_> = (0..3).map(|_| add_peer(&mut site, &hub, true)).collect();
    site.passes(&peers[0].0, &peers[0].1);
    for (out, back) in &peers[1..] {
        let sent = send(back, LARGE);
        site.expect(&hub, LARGE);
        site.ok(sent);
        site.until("the move", || has_rc(out).then_some(()));
    }
    assert_eq!(peers.iter().filter(|(out, _)| has_rc(out)).count(), 2);
}

fn a_peer_stays_on_ud_if_rc_does_not_work() {
    set_faults("blackhole=rc");
    let log = Log::new();
    let mut site = Site::new(&[MANY, &[("RC_TIMEOUT", "10ms")], &log.at("warn")].concat());
    let (a, b) = (site.add(), site.add());
    let (ab, ba) = site.join(&a, &b);
    let before = mock::count("create_qp");
    let has_warned = || log.text().contains("is busy, but has to do without rc_verbs");
    talk_until(&mut site, (&ab, &ba), || mock::count("create_qp") >= before + 6 && has_warned());
    assert!(!has_rc(&ab) && site.failures.borrow().is_empty());
    set_faults("");
    talk_until(&mut site, (&ab, &ba), || has_rc(&ab));
    assert!(warnings(&log).lines().count() <= 2, "each worker warns once: {}", log.text());
}

fn a_killed_peer_on_ud_is_noticed_at_once() {
    let mut peer = Process::spawn(|link| {
        let (mut site, _endpoint) = Site::over(link, MANY);
        site.note(link);
    });
    let (mut site, endpoint) = Site::over(&mut peer.link, MANY);
    let lanes = endpoint.info().unwrap().lanes;
    assert!(
        !has_rc(&endpoint) && lanes.iter().any(|it| it.role == Role::Aux && it.transport == "tcp")
    );
    peer.kill();
    assert_eq!(site.failure(&endpoint).status(), Status::ConnectionReset);
}
