//! Each way in which CUDA allocates, across processes, and addresses that are used again.
#![allow(unsafe_code)]

use std::sync::Arc;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use ucp::{MemoryKind, Part, Region, Rights, Tag};

use super::{LONG, Way, lane_way, partner::Partner, way};
use crate::{
    harness::{
        Buffer, assert_same, config,
        cuda::{Context, Memory, Pool},
        pattern, scaled, skip,
    },
    protocol::{
        log::Log,
        site::{blank, pair, payload},
    },
};

cases![
    a_part_of_an_allocation_is_moved_and_no_more,
    short_allocations_that_are_neighbours_stay_apart,
    pooled_memory_is_shared,
    virtual_memory_is_shared_across_its_mappings,
    a_remap_in_the_middle_of_a_buffer_is_followed,
    memory_that_cannot_be_shared_is_moved_otherwise_with_one_warning,
    a_new_allocation_at_an_old_address_is_not_taken_for_the_old,
    a_freed_address_may_become_host_memory,
];

/// A partner, and the log of this process's warnings.
fn watched() -> (Partner, Log) {
    let log = Log::new();
    (Partner::with_settings(&log.at("warn"), &[]), log)
}

/// On a real driver, this is all that shows that IPC was used.
#[track_caller]
fn assert_shared(log: &Log) {
    assert!(!log.text().contains("cuda_ipc"), "{}", log.text());
}

fn a_part_of_an_allocation_is_moved_and_no_more() {
    let (mut site, ab, ba) = pair(&[]);
    let (bytes, range) = (payload(LONG), 1_000_001..3_000_003);
    let sent =
        ab.tag_send(Tag(1), Part::new(Buffer::new(MemoryKind::Cuda, bytes.clone()), range.clone()));
    let got = site.ok(ba.handle().tag_recv(Tag(1), Part::new(blank(LONG), 77..LONG))).1.buf;
    let want = [&[0; 77], &bytes[range.clone()], &vec![0; LONG - 77 - range.len()]].concat();
    assert_same(&got, &want, "the allocation");
    site.ok(sent);
}

/// A driver carves these from one block, which is what a peer maps.
fn short_allocations_that_are_neighbours_stay_apart() {
    let (mut partner, log) = watched();
    let all = [(); 6].map(|()| Arc::new(Memory::device(Context::primary(0), 20_000)));
    for (seed, memory) in (0..).zip(&all) {
        partner.trade(seed, || Buffer::over(memory));
    }
    for (seed, memory) in (0..).zip(&all) {
        assert_same(&memory.read(), &pattern(!seed, 20_000), seed);
    }
    assert_shared(&log);
}

/// An adapter may be refused a pool's memory, so only the bytes count there.
fn trade_pooled(partner: &mut Partner, way: Way, seed: u64, memory: Memory) {
    let memory = Arc::new(memory);
    match lane_way() {
        Way::Direct => _ = partner.trade(seed, || Buffer::over(&memory)),
        _ => partner.trade_by(way, seed, || Buffer::over(&memory)),
    }
}

fn pooled_memory_is_shared() {
    let (context, (mut partner, log)) = (Context::primary(0), watched());
    // The second pool may get the first one's handle, and each allocation an earlier address.
    for pool in [0, 10] {
        let (first, pool) = (pool, Pool::shareable(context));
        for seed in first..first + 2 {
            trade_pooled(&mut partner, way(), seed, Memory::pooled(context, Some(&pool), LONG));
        }
    }
    assert_shared(&log);
}

fn virtual_memory_is_shared_across_its_mappings() {
    let (mut partner, log) = watched();
    for count in [1, 3] {
        let memory = Arc::new(Memory::mapped(Context::primary(0), count, true));
        partner.trade_by(way(), count as u64, || Buffer::over(&memory));
    }
    assert_shared(&log);
}

fn a_remap_in_the_middle_of_a_buffer_is_followed() {
    let (mut partner, log) = watched();
    let memory = Arc::new(Memory::mapped(Context::primary(0), 3, true));
    for (seed, index) in [(1, 1), (2, 0), (3, 2)] {
        partner.trade_by(way(), seed, || Buffer::over(&memory));
        memory.remap(index);
        // A peer or an adapter that still has the old memory would miss this.
        memory.write(&pattern(seed + 10, memory.size()));
        partner.send(Buffer::over(&memory), seed + 10).assert_is(way(), memory.size(), "a send");
    }
    assert_shared(&log);
}

fn memory_that_cannot_be_shared_is_moved_otherwise_with_one_warning() {
    let (context, (mut partner, log)) = (Context::primary(0), watched());
    for (seed, memory) in
        [(1, Memory::pooled(context, None, LONG)), (2, Memory::mapped(context, 2, false))]
    {
        let (memory, len) = (Arc::new(memory), LONG);
        memory.write(&pattern(seed, memory.size()));
        let copied = partner.send(Buffer::over(&memory), seed);
        if seed == 1 && lane_way() == Way::Staged {
            copied.assert_is(Way::Staged, len, "a send");
        }
        partner.trade(seed, || Buffer::over(&memory));
    }
    let warnings = log.text().matches("cuda_ipc is not used").count();
    assert_eq!(warnings, usize::from(way() == Way::Ipc), "{}", log.text());
}

fn a_new_allocation_at_an_old_address_is_not_taken_for_the_old() {
    let ((mut partner, log), mut addresses) = (watched(), Vec::new());
    // A shorter and a longer one follow each other too.
    for (seed, len) in (0..).zip([300_000, 300_000, 200_000, 400_000].repeat(scaled(5))) {
        let memory = Arc::new(Memory::device(Context::primary(0), len));
        addresses.push(memory.as_ptr());
        memory.write(&pattern(seed, len));
        partner.send(Buffer::over(&memory), seed).assert_is(way(), len, "the first send");
        partner.trade_by(way(), seed + 100, || Buffer::over(&memory));
    }
    assert!(addresses[0] == addresses[1] || !config().has_mock_gpu(), "no address came again");
    assert_shared(&log);
}

fn a_freed_address_may_become_host_memory() {
    const LEN: usize = 2 << 20;
    let mut partner = Partner::new(&[]);
    let memory = Arc::new(Memory::device(Context::primary(0), LEN));
    partner.trade_by(way(), 1, || Buffer::over(&memory));
    let address = memory.as_ptr().addr().try_into().ok();
    drop(memory);
    let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED_NOREPLACE;
    let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the pages are new, and are never unmapped.
    let pages: &'static mut [u8] = unsafe {
        let start = mmap_anonymous(address, LEN.try_into().unwrap(), rights, flags);
        let start = start.unwrap_or_else(|errno| {
            assert!(!config().has_mock_gpu(), "{errno}");
            skip("the driver keeps the address reserved")
        });
        std::slice::from_raw_parts_mut(start.as_ptr().cast(), LEN)
    };
    pages.copy_from_slice(&pattern(2, LEN));
    let region = Region::map(partner.endpoint.handle().context(), pages, Rights::all()).unwrap();
    assert_eq!(region.kind(), MemoryKind::Host);
    partner.gets(&region, 2);
    partner.puts(&region, 3);
    assert_same(region.unmap(), &pattern(3, LEN), "the host's pages");
}
