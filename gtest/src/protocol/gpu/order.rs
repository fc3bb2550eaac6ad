//! Fences, flushes and unmapping, while accesses take different ways and copies are slow.

use std::sync::Arc;

use ucp::{Atomic, Endpoint, MemoryKind, Status, Tag};

use super::{KINDS, LONG, slow_copies};
use crate::{
    harness::{
        Buffer, assert_same, config,
        cuda::{Context, Memory},
        pattern, skip,
    },
    protocol::{
        atomic::has_atomics,
        site::{Site, blank, data, mapped, pair, payload},
    },
};

cases![
    a_fence_orders_accesses_from_every_kind_of_memory,
    a_flush_proves_that_copies_have_ended,
    a_message_behind_a_fence_proves_the_put,
    a_region_may_be_unmapped_while_it_is_served,
    atomics_that_cannot_run_are_refused_with_the_remedy,
    an_adapter_runs_atomics_in_every_mode,
];

const LEN: usize = 300_000;

/// Between device buffers they take the configuration's way, and the others are staged.
fn a_fence_orders_accesses_from_every_kind_of_memory() {
    let (mut site, ab, ba) = pair(&[]);
    let (region, own) = (mapped(ba.handle(), blank(LEN)), ab.handle());
    let remote = ab.import(region.key()).unwrap();
    let pairs = KINDS.into_iter().flat_map(|first| KINDS.map(|second| [first, second]));
    // The buffers are made first, since the driver would wait for the copies.
    let buffers = (0..).zip(pairs).map(|(seed, [first, second])| {
        let puts =
            [(first, pattern(seed, LEN)), (second, pattern(!seed, 9000)), (first, vec![7; 8])];
        (seed, puts.map(|(kind, it)| Buffer::new(kind, it)), Buffer::new(second, vec![0; LEN]))
    });
    let buffers: Vec<_> = buffers.collect();
    slow_copies();
    let post = |(seed, puts, room): (u64, [Buffer; 3], Buffer)| {
        let puts = puts.map(|it| (remote.put(0, it), own.fence()).0);
        (seed, puts, (remote.get(0, room), own.fence()).0)
    };
    for (seed, puts, got) in buffers.into_iter().map(post).collect::<Vec<_>>() {
        let want = [&[7; 8], &pattern(!seed, 9000)[8..], &pattern(seed, LEN)[9000..]].concat();
        assert_same(&site.ok(got).1, &want, format_args!("round {seed}"));
        site.all_ok(puts);
    }
}

/// Puts from each kind at each length, has `prove` tell the owner, and looks at the region's memory.
fn puts_are_proved(prove: impl Fn(&mut Site, &Endpoint, &Endpoint)) {
    let (mut site, ab, ba) = pair(&[]);
    slow_copies();
    for (kind, len) in
        KINDS.into_iter().flat_map(|kind| [8, 20_000, 1_100_000].map(|len| (kind, len)))
    {
        let memory = Arc::new(Memory::device(Context::primary(0), len));
        memory.write(&vec![0; len]);
        let region = mapped(ba.handle(), Buffer::over(&memory));
        let put = ab.import(region.key()).unwrap().put(0, Buffer::new(kind, payload(len)));
        prove(&mut site, &ab, &ba);
        // Unmapping would wait for the copies, and this does not.
        assert_same(&memory.read(), &payload(len), format_args!("a put from {kind:?}"));
        site.ok(put);
    }
}

fn a_flush_proves_that_copies_have_ended() {
    puts_are_proved(|site, ab, _| _ = site.ok(ab.flush()));
    puts_are_proved(|site, ab, _| _ = site.ok(ab.handle().flush()));
}

fn a_message_behind_a_fence_proves_the_put() {
    puts_are_proved(|site, ab, ba| {
        ab.handle().fence();
        let sent = ab.tag_send(Tag(1), "look");
        site.ok(ba.handle().tag_recv(Tag(1), vec![0; 4]));
        site.ok(sent);
    });
}

/// The memory is freed at once, and the mock complains if a copy still uses it.
fn a_region_may_be_unmapped_while_it_is_served() {
    slow_copies();
    for (kind, steps) in
        [MemoryKind::Cuda, MemoryKind::Host].into_iter().flat_map(|it| [(it, 0), (it, 2), (it, 12)])
    {
        let (mut site, ab, ba) = pair(&[]);
        let region = mapped(ba.handle(), data(LONG));
        let remote = ab.import(region.key()).unwrap();
        let [from, to] = [payload(LONG), vec![0; LONG]].map(|it| Buffer::new(kind, it));
        let (put, get) = (remote.put(0, from), remote.get(0, to));
        (0..steps).for_each(|_| _ = site.step());
        drop(region);
        let (put, got) = (site.wait(put), site.wait(get));
        println!("{kind:?} after {steps} steps: {:?}, {:?}", put.result, got.result);
        if got.result.is_ok() {
            assert_same(&got.buf, &payload(LONG), "a get that beat the unmapping");
        }
        let _ended = site.wait(ab.flush());
        let late = site.wait(remote.put(0, Buffer::new(kind, payload(LEN)))).result;
        assert!(late.and(site.wait(ab.flush()).result).is_err(), "a put has outlived its region");
        // A device that refuses an access takes its connection down.
        if config().profile.is_none() {
            site.passes(&ab, &ba);
        }
    }
}

fn atomics_that_cannot_run_are_refused_with_the_remedy() {
    let (mut site, ab, ba) = pair(&[]);
    let region = mapped(ba.handle(), blank(8));
    let remote = ab.import(region.key()).unwrap();
    let mut errors = vec![
        site.wait(remote.fetch(0, Atomic::Add(1_u32))).result.unwrap_err(),
        site.wait(remote.update(0, Atomic::Swap(1_u32))).result.unwrap_err(),
    ];
    if !has_atomics(MemoryKind::Cuda) {
        errors.push(site.wait(remote.fetch(0, Atomic::Add(1_u64))).result.unwrap_err());
        errors.push(site.wait(remote.update(0, Atomic::Xor(1_u64))).result.unwrap_err());
    }
    for error in errors {
        let is_clear = error.cause().contains("GPU") && error.remedy().is_some();
        assert!(error.status() == Status::Unsupported && is_clear, "{error:?}");
    }
    site.ok(ab.flush());
    assert_eq!(region.unmap(), [0; 8]);
    site.passes(&ab, &ba);
}

fn an_adapter_runs_atomics_in_every_mode() {
    if !has_atomics(MemoryKind::Cuda) {
        skip("it has no RC adapter that reaches the GPU");
    }
    slow_copies();
    for mode in ["cpu", "guess", "device"] {
        let (mut site, ab, ba) = pair(&[("ATOMIC_MODE", mode)]);
        let region = mapped(ba.handle(), blank(LEN));
        let remote = ab.import(region.key()).unwrap();
        // This one is staged, and the atomic must wait for it.
        let put = remote.put(0, Buffer::new(MemoryKind::CudaManaged, vec![1; LEN]));
        ab.handle().fence();
        assert_eq!(site.ok(remote.fetch(8, Atomic::Add(2_u64))).0, u64::from_ne_bytes([1; 8]));
        site.ok(remote.fetch(8, Atomic::Swap(5_u64)));
        site.ok(put);
        assert_eq!(region.unmap()[8..16], 5_u64.to_ne_bytes());
    }
}
