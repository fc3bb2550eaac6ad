//! Hosts with many adapters: which ones a worker opens, and which ones its lanes take.

use std::collections::{BTreeMap, BTreeSet};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use ucp::{Endpoint, Handle, Region, Rights, Role};
use ucs::Settings;

use super::{
    container::main_lane,
    log::Log,
    site::{Extra, LARGE, Site, blank, context, data, mapped, payload, send},
};
use crate::harness::{Process, assert_same, config, mock, needs_descriptors, set_faults, skip};

cases![
    a_worker_opens_only_the_devices_that_it_uses,
    a_pinned_worker_takes_the_devices_of_its_node,
    the_ranks_of_a_host_spread_over_its_devices,
    a_key_from_before_a_worker_covers_its_devices,
    a_region_is_registered_only_with_the_rails,
    a_device_that_is_down_is_replaced_in_silence,
    a_port_without_a_cable_or_an_address_is_not_opened,
    a_full_efa_host_has_room_for_192_workers,
    rails_that_are_fabrics_of_their_own_are_tried_once,
    a_move_remembers_the_ports_that_failed,
    a_fast_port_behind_a_router_outranks_a_slow_one,
    each_path_of_a_port_carries_a_share,
];

/// Every adapter, and no shared memory.
const TLS: (&str, &str) = ("TLS", "ib,tcp");

fn devices() -> String {
    format!("lo,{}", config().devices().join(","))
}

fn site(extra: Extra<'_>) -> Site {
    Site::new(&[&[TLS, ("NET_DEVICES", &devices())], extra].concat())
}

fn needs_many() {
    if config().devices().len() < 4 {
        skip("its host has no more devices than a worker takes");
    }
}

fn needs_rc() {
    if config().transport != "rc_verbs" {
        skip("it has no RC");
    }
}

fn adapters(worker: &Handle) -> BTreeSet<String> {
    let resources = worker.info().unwrap().resources.into_iter();
    resources.map(|it| it.device).filter(|device| device != "lo").collect()
}

fn lanes(endpoint: &Endpoint, role: Role) -> Vec<String> {
    let lanes = endpoint.info().unwrap().lanes.into_iter();
    lanes.filter(|it| it.role == role).map(|it| it.device).collect()
}

/// Binds this thread to a processor of `node`, and gives the devices there.
fn bind_to(node: u32, allowed: &CpuSet) -> BTreeSet<String> {
    let mut all = config().component().devices(&Settings::default()).unwrap();
    all.retain(|it| it.place.as_ref().unwrap().numa_node == Some(node));
    let near = &all[0].place.as_ref().unwrap().cpus;
    let cpu = near.iter().find(|&&cpu| allowed.is_set(cpu).unwrap());
    let others = (0..CpuSet::count()).any(|it| allowed.is_set(it).unwrap() && !near.contains(&it));
    let Some(&cpu) = cpu.filter(|_| others) else { skip("it needs a processor on each node") };
    let mut set = CpuSet::new();
    set.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(0), &set).unwrap();
    all.into_iter().map(|it| it.name).collect()
}

fn allowed() -> CpuSet {
    sched_getaffinity(Pid::from_raw(0)).unwrap()
}

fn a_worker_opens_only_the_devices_that_it_uses() {
    needs_many();
    let (mut site, mut peer) = (
        site(&[]),
        Process::spawn(|link| {
            let (mut site, endpoint) = Site::over(link, &[TLS, ("NET_DEVICES", &devices())]);
            site.expect(endpoint.handle(), LARGE);
            site.note(link);
        }),
    );
    let own = site.add();
    let endpoint = site.meet(&own, &mut peer.link);
    site.ok(send(&endpoint, LARGE));
    let used: BTreeSet<_> = lanes(&endpoint, Role::Rndv).into_iter().collect();
    assert_eq!((used.len(), main_lane(&endpoint)), (2, config().transport.into()));
    // InfiniBand's first device is kept in reserve.
    let reserve = (config().transport == "rc_verbs").then(|| config().devices().remove(0));
    let expected: BTreeSet<_> = used.into_iter().chain(reserve).collect();
    assert_eq!((mock::count("open_device"), adapters(&own)), (expected.len() as u64, expected));
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn a_pinned_worker_takes_the_devices_of_its_node() {
    needs_many();
    let (mut site, allowed) = (site(&[]), allowed());
    let shared = context(&[TLS, ("NET_DEVICES", &devices())]);
    let [(a, near_a), (b, near_b)] = [0, 1].map(|node| {
        let near = bind_to(node, &allowed);
        (site.add_in(&shared), near)
    });
    let (ab, ba) = site.join(&a, &b);
    site.passes(&ab, &ba);
    for (endpoint, near) in [(ab, near_a), (ba, near_b)] {
        let rails: BTreeSet<_> = lanes(&endpoint, Role::Rndv).into_iter().collect();
        assert!(rails.len() == 2 && rails.is_subset(&near), "{rails:?} are not of {near:?}");
    }
}

fn the_ranks_of_a_host_spread_over_its_devices() {
    needs_many();
    let (mut site, near) = (site(&[("MAX_RNDV_RAILS", "1")]), bind_to(1, &allowed()));
    let mut ranks = BTreeMap::new();
    for _ in 0..2 * near.len() {
        let rank = site.add();
        let own = rank.connect(&rank.address().unwrap()).unwrap();
        site.ok(own.flush());
        *ranks.entry(lanes(&own, Role::Am).remove(0)).or_insert(0) += 1;
    }
    assert_eq!(ranks, near.into_iter().map(|device| (device, 2)).collect());
}

fn a_key_from_before_a_worker_covers_its_devices() {
    needs_many();
    let (mut site, allowed) = (site(&[]), allowed());
    bind_to(0, &allowed);
    let owner = context(&[TLS, ("NET_DEVICES", &devices())]);
    let region = Region::map(&owner, data(LARGE), Rights::all()).unwrap();
    let key = region.key().to_vec();
    bind_to(1, &allowed);
    let (a, b) = (site.add(), site.add_in(&owner));
    let (ab, _ba) = site.join(&a, &b);
    let before = mock::count("work_requests");
    let got = site.ok(ab.import(&key).unwrap().get(0, blank(LARGE))).1;
    assert_same(&got, &payload(LARGE), "the get");
    let requests = mock::count("work_requests") - before;
    assert!(requests < 100, "{requests} requests mean that the target has served it");
}

fn a_region_is_registered_only_with_the_rails() {
    needs_many();
    let (mut site, _near) = (site(&[]), bind_to(1, &allowed()));
    let (worker, before) = (site.add(), mock::count("reg_mr"));
    let _region = mapped(&worker, data(LARGE));
    assert_eq!(mock::count("reg_mr") - before, 2);
}

fn a_device_that_is_down_is_replaced_in_silence() {
    needs_many();
    let (log, first) = (Log::new(), config().devices().remove(0));
    let mut site = site(&[&log.at("warn")[..], &[("WARN_INVALID_CONFIG", "n")]].concat());
    set_faults("device=0,port=down");
    let (a, b) = (site.add(), site.add());
    let (ab, ba) = site.join(&a, &b);
    site.passes(&ab, &ba);
    let rails: BTreeSet<_> = lanes(&ab, Role::Rndv).into_iter().collect();
    assert!(rails.len() == 2 && !adapters(&a).contains(&first), "{rails:?}");
    assert_eq!(log.text(), "");
}

fn a_port_without_a_cable_or_an_address_is_not_opened() {
    if config().profile != Some("mlx5-roce") {
        skip("it has no two RoCE ports");
    }
    let mut site = site(&[("WARN_INVALID_CONFIG", "n")]);
    set_faults("device=0,port=down,gids=none");
    let before = mock::count("open_device");
    assert_eq!(adapters(&site.add()), ["mlx5_1:1".to_owned()].into());
    assert_eq!(mock::count("open_device") - before, 1);
}

/// In one context they all want the same devices, whose queue pairs run out.
fn a_full_efa_host_has_room_for_192_workers() {
    if config().profile != Some("efa-p5") {
        skip("it is no full EFA host");
    }
    needs_descriptors(8192);
    let (log, list) = (Log::new(), devices());
    let extra = [&[("TLS", "ib"), ("NET_DEVICES", &list)], &log.at("warn")[..]].concat();
    for has_one_context in [true, false] {
        let (mut site, shared) = (Site::new(&extra), context(&extra));
        let mut add = || if has_one_context { site.add_in(&shared) } else { site.add() };
        let workers: Vec<_> = (0..192).map(|_| add()).collect();
        for worker in &workers {
            let resources = worker.info().unwrap().resources;
            assert_eq!(resources.iter().filter(|it| it.transport == "srd").count(), 2);
        }
        let (ab, ba) = site.join(&workers[0], &workers[191]);
        site.passes(&ab, &ba);
        println!("{} queue pairs", mock::count("queue_pairs"));
        assert_eq!((main_lane(&ab), log.text()), ("srd".into(), String::new()));
    }
}

fn rails_that_are_fabrics_of_their_own_are_tried_once() {
    needs_many();
    needs_rc();
    set_faults("fabric=device");
    let (log, allowed) = (Log::new(), allowed());
    let mut site = site(&[&log.at("warn")[..], &[("RC_TIMEOUT", "20ms")]].concat());
    bind_to(0, &allowed);
    let a = site.add();
    bind_to(1, &allowed);
    for _ in 0..3 {
        let b = site.add();
        let ab = a.connect(&b.address().unwrap()).unwrap();
        let sent = send(&ab, LARGE);
        site.expect(&b, LARGE);
        site.ok(sent);
        assert_eq!(
            (main_lane(&ab), &lanes(&ab, Role::Am)[..]),
            ("rc_verbs".into(), &config().devices()[..1])
        );
    }
    assert_eq!(log.text().lines().count(), 1, "{}", log.text());
}

fn a_move_remembers_the_ports_that_failed() {
    needs_many();
    needs_rc();
    set_faults("fabric=device");
    let (mut site, allowed) = (site(&[("NUM_EPS", "10000"), ("RC_TIMEOUT", "20ms")]), allowed());
    let [a, b] = [0, 1].map(|node| {
        bind_to(node, &allowed);
        site.add()
    });
    let (ab, ba) = site.join(&a, &b);
    let start = std::time::Instant::now();
    while main_lane(&ba) != "rc_verbs" {
        let sent = send(&ab, 300_000);
        site.expect(&b, 300_000);
        site.ok(sent);
        assert!(start.elapsed().as_secs() < 60, "it does not move: {:?}", ba.info());
    }
    let reasons = [ab, ba].map(|it| it.info().unwrap().rejected).concat().join("\n");
    assert!(reasons.contains("it has just failed toward"), "{reasons}");
}

fn a_fast_port_behind_a_router_outranks_a_slow_one() {
    if config().profile != Some("mlx5-roce") {
        skip("it has no two RoCE ports");
    }
    set_faults("device=0,speed=10;device=1,subnet=1");
    let mut peer = Process::spawn(|link| {
        set_faults("device=0,speed=10;device=1,subnet=2");
        let (mut site, _endpoint) = Site::over(link, &[TLS, ("NET_DEVICES", &devices())]);
        site.note(link);
    });
    let (mut site, endpoint) = Site::over(&mut peer.link, &[TLS, ("NET_DEVICES", &devices())]);
    assert_eq!(lanes(&endpoint, Role::Rndv), ["mlx5_1:1"]);
    peer.link.send(b"done");
    peer.join(|| site.step());
}

fn each_path_of_a_port_carries_a_share() {
    needs_rc();
    let own = if config().profile == Some("mlx5-roce") { 1 } else { 2 };
    for (setting, paths) in [("auto", own), ("1", 1), ("3", 3)] {
        let mut site = Site::new(&[("IB_NUM_PATHS", setting)]);
        let (a, b) = (site.add(), site.add());
        let (ab, ba) = site.join(&a, &b);
        assert_eq!(
            (lanes(&ab, Role::Rndv).len(), mock::count("queue_pairs")),
            (paths, 2 * paths as u64)
        );
        site.passes(&ab, &ba);
        let [there, here] = [&b, &a].map(|it| mapped(it, data(LARGE)));
        let (remote, before) = (ab.import(there.key()).unwrap(), mock::count("work_requests"));
        site.ok(remote.get(0, here));
        assert_eq!(mock::count("work_requests") - before, paths as u64);
    }
}
