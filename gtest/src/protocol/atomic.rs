//! Atomics.

use std::sync::LazyLock;

use ucp::{Atomic, MemoryKind, RemoteRegion, Result, Rights, Role, Status, Word};
use uct::{AtomicOp, Width};

use super::{
    rma::{Exposed, assert_refused},
    site::{Extra, Site, mapped, needs_peers, pair},
};
use crate::{
    contract::{model, trials},
    harness::{Buffer, Link, Process, config, scaled, skip},
};

cases![
    every_operation_computes_in_both_widths,
    fetching_adds_each_see_another_value,
    a_misplaced_word_is_refused,
    four_processes_on_mixed_transports_get_the_exact_sum,
];

/// Whether atomics reach a region of this kind. In device memory they are those of 64 bits.
pub fn has_atomics(kind: MemoryKind) -> bool {
    // Only a trial shows whether a real adapter reaches the GPU.
    static REAL: LazyLock<bool> = LazyLock::new(|| {
        let (mut site, ab, ba) = pair(&[]);
        let region = mapped(ba.handle(), Buffer::new(MemoryKind::Cuda, vec![0; 8]));
        let added = site.wait(ab.import(region.key()).unwrap().fetch(0, Atomic::Add(1_u64)));
        !added.result.is_err_and(|error| error.status() == Status::Unsupported)
    });
    let adapter = || if config().is_mock() { config().gpu_faults.is_empty() } else { *REAL };
    kind != MemoryKind::Cuda || (config().transport == "rc_verbs" && adapter())
}

/// Skips the case unless atomics reach both of its kinds of memory.
pub fn needs_atomics() {
    if !config().kinds.into_iter().all(has_atomics) {
        skip("only an RC adapter that has registered device memory runs atomics on it");
    }
}

/// The same, for a case in which an adapter has to run them.
pub fn needs_adapter_atomics() {
    needs_atomics();
    if config().kinds.contains(&MemoryKind::CudaManaged) {
        skip("no adapter reaches managed memory");
    }
}

/// Runs one trial on the word at offset 8, and returns what it fetched.
fn apply<W: Word>(
    site: &mut Site,
    remote: &RemoteRegion,
    (op, [value, current]): (AtomicOp, [W; 2]),
    fetching: bool,
) -> Option<u64> {
    let atomic = match op {
        AtomicOp::Add => Atomic::Add(value),
        AtomicOp::And => Atomic::And(value),
        AtomicOp::Or => Atomic::Or(value),
        AtomicOp::Xor => Atomic::Xor(value),
        AtomicOp::Swap => Atomic::Swap(value),
        AtomicOp::CompareSwap => Atomic::CompareSwap { current, new: value },
    };
    if fetching {
        return Some(site.ok(remote.fetch(8, atomic)).0.into());
    }
    site.all_ok([remote.update(8, atomic), remote.endpoint().flush()]);
    None
}

fn every_operation_computes_in_both_widths() {
    computes_in_both_widths(&[]);
}

pub fn computes_in_both_widths(extra: Extra<'_>) {
    needs_atomics();
    let (mut site, ab, ba) = pair(extra);
    for region in Exposed::both(ba.handle(), 24, Rights::all()) {
        let remote = region.import(&ab);
        for (trial, fetching) in trials() {
            if trial.atomic.width == Width::U32 && remote.kind() == MemoryKind::Cuda {
                continue;
            }
            let (atomic, operands) = (trial.atomic, [trial.atomic.value, trial.atomic.compare]);
            region.write(0, &trial.image(trial.word));
            let fetched = match atomic.width {
                Width::U32 => {
                    apply(&mut site, &remote, (atomic.op, operands.map(|it| it as u32)), fetching)
                }
                Width::U64 => apply(&mut site, &remote, (atomic.op, operands), fetching),
            };
            assert_eq!(fetched, fetching.then_some(trial.word), "{atomic:?}");
            assert_eq!(region.read(0, 24), trial.image(model(atomic, trial.word)), "{atomic:?}");
        }
    }
}

/// Waits for an atomic, and gives what it has fetched.
type Awaited = Box<dyn FnOnce(&mut Site) -> Result<u64>>;

/// Adds 1 to the narrowest word that the region's memory allows.
fn add_one(remote: &RemoteRegion, offset: u64) -> Awaited {
    if remote.kind() != MemoryKind::Cuda {
        let added = remote.fetch(offset, Atomic::Add(1_u32));
        return Box::new(|site| site.wait(added).result.map(u64::from));
    }
    let added = remote.fetch(offset, Atomic::Add(1_u64));
    Box::new(|site| site.wait(added).result)
}

fn fetching_adds_each_see_another_value() {
    needs_atomics();
    let (mut site, ab, ba) = pair(&[]);
    let (third, count) = (site.add(), scaled(2000));
    let (cb, _bc) = site.join(&third, ba.handle());
    for region in Exposed::both(ba.handle(), 8, Rights::ATOMIC) {
        let remotes = [region.import(&ab), region.import(&cb)];
        let adds = (0..count).map(|turn| add_one(&remotes[turn % 2], 0));
        let adds: Vec<_> = adds.collect();
        let mut values: Vec<_> = adds.into_iter().map(|add| add(&mut site).unwrap()).collect();
        values.sort_unstable();
        assert!(values.into_iter().eq(0..count as u64));
    }
}

fn a_misplaced_word_is_refused() {
    needs_atomics();
    let (mut site, ab, ba) = pair(&[]);
    for region in Exposed::both(ba.handle(), 64, Rights::all()) {
        let remote = region.import(&ab);
        let last = if remote.kind() != MemoryKind::Cuda {
            assert_refused(&mut site, &remote, remote.fetch(64, Atomic::Add(1_u32)));
            60
        } else {
            assert_refused(&mut site, &remote, remote.fetch(64, Atomic::Add(1_u64)));
            56
        };
        assert!(site.wait(remote.fetch(4, Atomic::Add(1_u64))).result.is_err());
        assert!(site.wait(remote.fetch(2, Atomic::Add(1_u32))).result.is_err());
        assert_eq!(region.read(0, 64), [0; 64]);
        assert_eq!(add_one(&remote, last)(&mut site).unwrap(), 0);
    }
}

fn adds() -> u64 {
    scaled(4000) as u64
}

/// Connects to the owner of a word, and tells it once atomics take the first transport of `tls`.
pub fn join_owner(site: &mut Site, tls: &str, link: &mut Link) -> ucp::Endpoint {
    let endpoint = site.add().connect(&link.recv()).unwrap();
    site.ok(endpoint.flush());
    let lane = endpoint.info().unwrap().lanes.into_iter().find(|lane| lane.role == Role::Amo);
    assert!(tls.starts_with(&lane.unwrap().transport));
    link.send(b"ready");
    endpoint
}

fn adder(link: &mut Link) {
    let tls = String::from_utf8(link.recv()).unwrap();
    let mut site = Site::new(&[("TLS", &tls)]);
    let endpoint = join_owner(&mut site, &tls, link);
    for _ in 0..2 {
        let remote = endpoint.import(&link.recv()).unwrap();
        for turn in 0..adds() {
            if turn % 100 == 0 {
                site.ok(remote.fetch(0, Atomic::Add(1_u64)));
                // Keeps a fast transport at it for as long as the slow ones are.
                std::thread::sleep(std::time::Duration::from_micros(500));
            } else {
                site.ok(remote.update(0, Atomic::Add(1_u64)));
            }
        }
        site.ok(endpoint.flush());
        link.send(b"added");
    }
}

fn four_processes_on_mixed_transports_get_the_exact_sum() {
    needs_peers();
    needs_atomics();
    let choices = [config().tls, "posix", "tcp", config().tls];
    let mut site = Site::new(&[("TLS", &choices.join(","))]);
    let owner = site.add();
    let mut peers = choices.map(|tls| {
        let mut peer = Process::spawn(adder);
        peer.link.send(tls.as_bytes());
        peer.link.send(&owner.address().unwrap());
        peer
    });
    // The owner makes no progress call: it sleeps in these reads.
    peers.iter_mut().for_each(|peer| drop(peer.link.recv()));
    for region in Exposed::both(&owner, 8, Rights::all()) {
        peers.iter_mut().for_each(|peer| peer.link.send(region.key()));
        peers.iter_mut().for_each(|peer| drop(peer.link.recv()));
        assert_eq!(region.read_word(0), 4 * adds());
    }
    peers.into_iter().for_each(|peer| peer.join(|| false));
}
