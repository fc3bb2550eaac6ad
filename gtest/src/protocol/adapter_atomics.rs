//! Atomics that one adapter runs, though they are atomic only against each other.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ucp::{Atomic, MemoryKind, Region, Rights, Status};

use super::{
    atomic::{computes_in_both_widths, join_owner, needs_adapter_atomics},
    log::Log,
    rma::Exposed,
    site::{Site, blank, context, mapped, needs_host_memory, pair},
};
use crate::harness::{Link, Process, config, count, scaled};

cases![
    every_operation_computes_in_both_widths,
    an_add_needs_no_processor_of_the_target,
    parties_on_every_path_get_the_exact_sum,
    by_default_the_owners_processor_may_be_a_party,
    without_such_an_adapter_processors_serve,
];

const DEVICE: &[(&str, &str)] = &[("ATOMIC_MODE", "device")];

fn every_operation_computes_in_both_widths() {
    computes_in_both_widths(DEVICE);
}

fn an_add_needs_no_processor_of_the_target() {
    needs_adapter_atomics();
    for mode in ["device", "guess"] {
        let (mut site, ab, ba) = pair(&[("ATOMIC_MODE", mode), ("ASYNC_PROGRESS", "wireup")]);
        let _idle = site.take(ba.handle());
        let region = mapped(ba.handle(), blank(16));
        let remote = ab.import(region.key()).unwrap();
        assert_eq!(site.ok(remote.fetch(0, Atomic::Add(5_u64))).0, 0);
        assert_eq!(site.ok(remote.fetch(0, Atomic::CompareSwap { current: 5_u64, new: 9 })).0, 5);
        assert_eq!(region.atomic_u64(0).unwrap_err().status(), Status::Unsupported);
        if region.kind() == MemoryKind::Host {
            assert_eq!(region.atomic_u32(0).unwrap().load(SeqCst), 9);
        }
        assert_eq!(region.unmap()[..8], 9_u64.to_ne_bytes());
    }
}

fn adds() -> u64 {
    scaled(300) as u64
}

/// Adds to the first word, flips its own bit of that an odd number of times, and adds to another,
/// which on the host is narrow.
fn party(link: &mut Link) {
    let [tls, devices, bit] = [(); 3].map(|()| String::from_utf8(link.recv()).unwrap());
    let mut site = Site::new(&[("TLS", &tls), ("NET_DEVICES", &devices)]);
    let endpoint = join_owner(&mut site, &tls, link);
    for _ in 0..2 {
        let remote = endpoint.import(&link.recv()).unwrap();
        for turn in 0..adds() {
            site.ok(remote.fetch(0, Atomic::Add(1_u64)));
            site.ok(match remote.kind() {
                MemoryKind::Host => remote.update(8, Atomic::Add(1_u32)),
                _ => remote.update(8, Atomic::Add(1_u64)),
            });
            if turn < 21 {
                site.ok(remote.update(0, Atomic::Xor(1_u64 << bit.parse::<u32>().unwrap())));
            }
        }
        site.ok(endpoint.flush());
        link.send(b"added");
    }
}

/// Runs a party on each path to an owner with two adapters. `own` runs beside them for each region,
/// until it is told to stop, and gives what it has added.
fn run_parties(mode: &str, own: impl Fn(&Exposed, &AtomicBool) -> u64 + Sync) {
    needs_adapter_atomics();
    let devices = config().devices();
    let [first, second] = [0, 1].map(|it| format!("lo,{}", devices[it]));
    let paths = [
        ("rc_verbs,tcp", &first),
        ("rc_verbs,tcp", &second),
        ("ud_verbs", &first),
        ("posix", &first),
        ("tcp", &first),
    ];
    let both = format!("{first},{}", devices[1]);
    let mut site = Site::new(&[
        ("TLS", "rc_verbs,ud_verbs,posix,tcp"),
        ("NET_DEVICES", &both),
        ("ATOMIC_MODE", mode),
    ]);
    let owner = site.add();
    let spawn = |(bit, (tls, devices)): (u32, (&str, &String))| {
        let mut peer = Process::spawn(party);
        [tls, devices, &bit.to_string()].iter().for_each(|note| peer.link.send(note.as_bytes()));
        peer.link.send(&owner.address().unwrap());
        peer
    };
    let mut peers: Vec<_> = (40..).zip(paths).map(spawn).collect();
    peers.iter_mut().for_each(|peer| _ = site.note(&mut peer.link));
    for region in Exposed::both(&owner, 16, Rights::all()) {
        let stop = AtomicBool::new(false);
        let added = std::thread::scope(|scope| {
            let own = scope.spawn(|| own(&region, &stop));
            peers.iter_mut().for_each(|peer| peer.link.send(region.key()));
            peers.iter_mut().for_each(|peer| _ = site.note(&mut peer.link));
            stop.store(true, SeqCst);
            own.join().unwrap()
        });
        assert_eq!(
            [region.read_word(0), region.read_word(8)],
            [(0b11111 << 40) + 5 * adds() + added, 5 * adds()]
        );
    }
    peers.into_iter().for_each(|peer| peer.join(|| site.step()));
}

fn parties_on_every_path_get_the_exact_sum() {
    let before = count("work_requests");
    run_parties("device", |_, _| 0);
    assert!(count("work_requests") - before >= 2 * 3 * adds(), "the owner has used its adapter");
}

fn by_default_the_owners_processor_may_be_a_party() {
    needs_host_memory("no processor reaches GPU memory");
    let default = ucp::Settings::TABLE.iter().find(|it| it.name == "ATOMIC_MODE").unwrap().default;
    run_parties(default, |region, stop| {
        let add = |_: &u64| {
            std::thread::yield_now();
            !stop.load(SeqCst) && region.word().fetch_add(1, SeqCst) < u64::MAX
        };
        (0..).take_while(add).count() as u64
    });
}

fn without_such_an_adapter_processors_serve() {
    needs_host_memory("no processor reaches GPU memory");
    for (mode, warns) in [("guess", false), ("device", true)] {
        let log = Log::new();
        let context = context(
            &[&[("TLS", "ud_verbs,tcp"), ("ATOMIC_MODE", mode)], &log.at("warn")[..]].concat(),
        );
        let region = Region::allocate(&context, 8, Rights::all()).unwrap();
        assert!(region.atomic_u64(0).is_ok());
        assert_eq!(log.text().contains("no adapter in use has atomics"), warns, "{}", log.text());
    }
}
