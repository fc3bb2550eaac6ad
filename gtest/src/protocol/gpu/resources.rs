//! What rucx holds of the driver's, and when it lets go.

use std::{
    fs,
    sync::Arc,
    time::{Duration, Instant},
};

use ucp::{MemoryKind, Tag};

use super::{LONG, Way, needs, partner::Partner, way};
use crate::{
    harness::{
        Buffer, Link, assert_same, config,
        cuda::{Context, Memory, Pool},
        cumock, descriptors, skip,
    },
    protocol::site::{Site, blank, data, mapped, pair, payload},
};

cases![
    staging_stays_bounded_for_a_very_long_message,
    staging_stays_bounded_for_hundreds_of_messages,
    a_buffer_is_exported_imported_and_registered_once,
    the_caches_let_go_of_freed_memory_within_seconds,
    nothing_outlives_the_last_context,
];

const MOST_PINNED: u64 = 64 << 20;

/// Trades `count` messages of `len` bytes each way at once, and checks the most that was pinned.
fn stays_bounded(
    site: &mut Site,
    endpoint: &ucp::Endpoint,
    link: &mut Link,
    count: usize,
    len: usize,
) {
    let (want, own) = (payload(len), endpoint.handle());
    let from = std::rc::Rc::new(ucp::GpuBuf::from_slice(MemoryKind::Cuda, 0, &want).unwrap());
    let rooms: Vec<_> = (0..count).map(|_| blank(len)).collect();
    let sends: Vec<_> = (0..count).map(|_| endpoint.tag_send(Tag(1), from.clone())).collect();
    let receives: Vec<_> = rooms.into_iter().map(|it| own.tag_recv(Tag(1), it)).collect();
    receives.into_iter().for_each(|it| assert_same(&site.ok(it).1, &want, "a message"));
    site.all_ok(sends);
    if config().has_mock_gpu() {
        let peak = cumock::count("pinned_peak");
        println!("at most {} MiB were pinned", peak >> 20);
        assert!((1..=MOST_PINNED).contains(&peak));
    }
    link.send(b"done");
    site.note(link);
}

fn both_stay_bounded<const COUNT: usize, const LEN: usize>() {
    needs(Way::Staged);
    let (mut site, endpoint, mut peer) = Site::with_process(&[], |link| {
        let (mut site, endpoint) = Site::over(link, &[]);
        stays_bounded(&mut site, &endpoint, link, COUNT, LEN);
    });
    stays_bounded(&mut site, &endpoint, &mut peer.link, COUNT, LEN);
    peer.join(|| site.step());
}

fn staging_stays_bounded_for_a_very_long_message() {
    both_stay_bounded::<1, { 80 << 20 }>();
}

/// Each would take a slot of 1 MiB.
fn staging_stays_bounded_for_hundreds_of_messages() {
    both_stay_bounded::<200, 600_000>();
}

fn needs_caches() {
    if way() == Way::Staged {
        skip("staging holds none of the application's memory");
    }
}

fn a_buffer_is_exported_imported_and_registered_once() {
    needs_caches();
    cumock::needed();
    let (mut partner, memory) =
        (Partner::new(&[]), Arc::new(Memory::device(Context::primary(0), LONG)));
    memory.write(&crate::harness::pattern(1, LONG));
    let own =
        || cumock::count("cuIpcGetMemHandle") + cumock::count("cuMemGetHandleForAddressRange");
    let costs = [(); 3].map(|()| {
        partner.send(Buffer::over(&memory), 1);
        (own(), partner.count("cuIpcOpenMemHandle"))
    });
    assert!(costs[0].0 > 0 && costs[0].1 == u64::from(way() == Way::Ipc), "{costs:?}");
    assert_eq!(costs[2], costs[0]);
}

/// Nobody makes another transfer, which could clear them in passing.
fn the_caches_let_go_of_freed_memory_within_seconds() {
    needs_caches();
    cumock::needed();
    let (context, mut partner) = (Context::primary(0), Partner::new(&[]));
    let pool = Pool::shareable(context);
    let held =
        |partner: &mut Partner| partner.count("ipc_mappings") + cumock::count("lingering_bytes");
    let all = [
        Memory::device(context, LONG),
        Memory::pooled(context, Some(&pool), LONG),
        Memory::mapped(context, 2, true),
    ];
    let all = all.map(Arc::new);
    for memory in &all {
        partner.trade(1, || Buffer::over(memory));
    }
    drop(all);
    println!("{} bytes were held at first", cumock::count("lingering_bytes"));
    let start = Instant::now();
    while held(&mut partner) > 0 {
        assert!(start.elapsed() < Duration::from_secs(15), "freed memory is still held");
        std::thread::sleep(Duration::from_millis(20));
    }
    println!("it was let go after {:.1?}", start.elapsed());
}

fn nothing_outlives_the_last_context() {
    let context = Context::primary(0);
    let footprint = || {
        let (mut site, ab, ba) = pair(&[]);
        site.passes(&ab, &ba);
        let region = mapped(ba.handle(), data(LONG));
        site.ok(ab.import(region.key()).unwrap().get(0, blank(LONG)));
        let (mut partner, pool) = (Partner::new(&[]), Pool::shareable(context));
        for memory in [Memory::pooled(context, Some(&pool), LONG), Memory::mapped(context, 2, true)]
        {
            let memory = Arc::new(memory);
            partner.trade(1, || Buffer::over(&memory));
        }
        drop((site, ab, ba, region, partner, pool));
        descriptors().len()
    };
    // A driver opens some of its own on first use.
    let first = footprint();
    assert_eq!(footprint(), first, "descriptors");
    let own_threads = || {
        let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.filter_map(|it| fs::read_to_string(it.path().join("comm")).ok());
        names.filter(|name| name.starts_with("rucx")).count()
    };
    Site::new(&[]).until("the threads to end", || (own_threads() == 0).then_some(()));
    if config().has_mock_gpu() {
        let names = [
            "streams",
            "events",
            "pinned_bytes",
            "ipc_mappings",
            "lingering_bytes",
            "device_bytes",
        ];
        assert_eq!(names.map(|it| (it, cumock::count(it))), names.map(|it| (it, 0)));
    }
}
