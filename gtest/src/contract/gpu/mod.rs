//! `uct::gpu` by itself: finding the driver, telling memory apart, and copying it.
#![allow(unsafe_code)]

pub mod adapter;
pub mod direct;
pub mod ipc;
pub mod near;

use std::{fs, thread};

use nix::{
    sys::wait::{WaitStatus, waitpid},
    unistd::{ForkResult, fork},
};
use ucs::Status;
use uct::gpu::{self, Allocation, Gpus, MemoryKind, Owner, Pieces, Queue, Transfer};

use super::verbs::assert_says;
use crate::harness::{
    Patience, assert_same,
    cuda::{self, Context, Memory},
    cumock::{count, counted, set_faults},
    pattern,
};

cases![
    a_driver_that_is_loaded_late_is_found,
    a_host_buffer_costs_at_most_one_call,
    the_current_context_is_ordered_before_any_transfer,
    each_kind_of_memory_is_located,
    a_buffer_has_a_piece_for_each_mapping_and_ends_with_them,
    a_failed_driver_stops_no_host_buffer,
    devices_are_listed_without_a_context,
    allocated_memory_is_zeroed_and_freed,
    every_queue_copies_with_few_calls,
    batches_fall_back_to_single_copies,
    a_refused_copy_leaves_none_under_way,
    a_short_copy_does_not_wait_behind_queued_ones,
    threads_share_the_queues,
    memory_without_a_context_takes_the_threads_or_the_primary_one,
    contexts_may_end_while_streams_and_pins_are_held,
    a_graph_that_is_being_captured_stays_whole,
    a_forked_child_sees_only_host_memory,
];

const MIB: usize = 1 << 20;

fn address(memory: &Memory) -> usize {
    memory.as_ptr().expose_provenance()
}

fn pieces(address: usize, len: usize) -> Pieces {
    let mut pieces = Pieces::new();
    gpu::locate(address, len, &mut pieces).unwrap();
    pieces
}

/// The first one, if there are several.
fn allocation(memory: &Memory) -> Allocation {
    pieces(address(memory), 1)[0].allocation.expect("it is taken for host memory")
}

fn filled(memory: Memory, seed: u64) -> Memory {
    memory.write(&pattern(seed, memory.size()));
    memory
}

fn read(gpus: &Gpus, owner: Owner, from: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xee; len];
    let to = bytes.as_mut_ptr().expose_provenance();
    // SAFETY: the callers name memory that is alive.
    unsafe { gpus.copy(owner, &[Transfer { to, from, len }]) }.unwrap();
    bytes
}

#[track_caller]
fn assert_reads(gpus: &Gpus, memory: &Memory, seed: u64) {
    let bytes = read(gpus, allocation(memory).owner, address(memory), memory.size());
    assert_same(&bytes, &pattern(seed, memory.size()), "a copy to the host");
}

/// Copies between two buffers in `parts`.
fn transfers(to: &Memory, from: &Memory, parts: usize) -> Vec<Transfer> {
    let len = to.size() / parts;
    let part = |at| Transfer { to: address(to) + at, from: address(from) + at, len };
    (0..parts).map(|index| part(index * len)).collect()
}

fn start(gpus: &Gpus, queue: Queue, to: &Memory, from: &Memory, parts: usize) -> gpu::Pending {
    let owner = allocation(if queue == Queue::ToHost { from } else { to }).owner;
    // SAFETY: the callers keep both buffers for longer than the result.
    unsafe { gpus.start(owner, queue, &transfers(to, from, parts)) }.unwrap()
}

#[track_caller]
fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let mut patience = Patience::new(what);
    while !holds() {
        patience.note(false);
    }
}

/// The names of this process's threads for GPUs.
fn gpu_threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.starts_with("rucx-gpu")).collect()
}

/// Pages that are neither in the heap nor on a stack.
fn host_pages() -> usize {
    let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new mapping overlaps nothing.
    let pages = unsafe { libc::mmap(std::ptr::null_mut(), MIB, rights, flags, -1, 0) };
    assert_ne!(pages, libc::MAP_FAILED);
    pages.expose_provenance()
}

fn a_driver_that_is_loaded_late_is_found() {
    let is_loaded = || {
        // SAFETY: it loads nothing.
        !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }
            .is_null()
    };
    let (gpus, host) = (Gpus::shared(), host_pages());
    assert_eq!(gpus.kinds(), [MemoryKind::Cuda, MemoryKind::CudaManaged]);
    assert!(gpu::is_surely_host(host) && pieces(host, MIB)[0].allocation.is_none());
    assert_says(&gpus.allocate(MemoryKind::Cuda, None, 1).unwrap_err(), &["no GPU driver"]);
    assert!(!is_loaded());

    // SAFETY: the name is a C string.
    assert!(!unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null());
    assert!(pieces(host, MIB)[0].allocation.is_none(), "before cuInit");
    let memory = filled(Memory::device(Context::primary(0), 100), 1);
    assert!(!gpu::is_surely_host(address(&memory)));
    assert_reads(&gpus, &memory, 1);
}

fn a_host_buffer_costs_at_most_one_call() {
    let (_gpus, _context, local) = (Gpus::shared(), Context::primary(0), [0_u8; 64]);
    // SAFETY: it only reads the end of the heap.
    let heap = unsafe { libc::sbrk(0) }.addr() - 1;
    let calls = |address: usize| {
        let locate =
            || assert!(gpu::is_surely_host(address) || pieces(address, 1)[0].allocation.is_none());
        counted(["calls"], locate)[0]
    };
    assert_eq!([local.as_ptr().addr(), heap, host_pages()].map(calls), [0, 0, 1]);
}

fn the_current_context_is_ordered_before_any_transfer() {
    let context = Context::primary(0);
    let sets = || counted(["cuCtxSetFlags"], || drop(Gpus::shared()))[0];
    assert_eq!([sets(), context.with(sets), context.with(sets)], [0, 1, 0]);
}

fn each_kind_of_memory_is_located() {
    let context = Context::primary(0);
    for (memory, kind) in [
        (Memory::device(context, 3000), Some(MemoryKind::Cuda)),
        (Memory::managed(context, 3000), Some(MemoryKind::CudaManaged)),
        (Memory::pooled(context, None, 3000), Some(MemoryKind::Cuda)),
        (Memory::pinned(context, 3000), None),
    ] {
        let [piece] = pieces(address(&memory) + 1000, 2000)[..] else { panic!("several pieces") };
        assert_eq!((piece.address, piece.len), (address(&memory) + 1000, 2000));
        assert_eq!(piece.allocation.map(|it| it.kind), kind);
        if let Some(found) = piece.allocation {
            assert_eq!((found.start, found.device), (address(&memory), 0));
            let error = gpu::locate(found.start + 1, found.len, &mut Pieces::new()).unwrap_err();
            assert_says(&error, &["runs past the end"]);
        }
    }
    let ids = [(); 2].map(|()| allocation(&Memory::device(context, 2 * MIB)).id);
    assert_ne!(ids[0], ids[1]);
    assert!(pieces(8, 0).is_empty());
}

fn a_buffer_has_a_piece_for_each_mapping_and_ends_with_them() {
    let memory = Memory::mapped(Context::primary(0), 3, true);
    let (start, step) = (address(&memory), memory.size() / 3);
    let before = pieces(start + 5, 3 * step - 7);
    let found: Vec<_> = before.iter().map(|it| (it.address - start, it.len)).collect();
    assert_eq!(found, [(5, step - 5), (step, step), (2 * step, step - 2)]);
    memory.remap(1);
    let after = pieces(start + 5, 3 * step - 7);
    let is_same = [0, 1, 2].map(|index| before[index].allocation == after[index].allocation);
    assert_eq!(is_same, [true, false, true]);
    let mut kept = before;
    gpu::locate(start, 3 * step + 1, &mut kept).unwrap_err();
    assert_eq!(kept.len(), 3);
}

fn a_failed_driver_stops_no_host_buffer() {
    let (memory, host) = (Memory::device(Context::primary(0), 100), host_pages());
    set_faults("cuPointerGetAttributes=ILLEGAL_ADDRESS");
    assert!(pieces(host, 1)[0].allocation.is_none());
    let error = gpu::locate(address(&memory), 1, &mut Pieces::new()).unwrap_err();
    assert_says(&error, &["cuPointerGetAttributes", "CUDA_ERROR_ILLEGAL_ADDRESS"]);
}

fn devices_are_listed_without_a_context() {
    let (devices, driver) = (gpu::devices().unwrap(), gpu::driver().unwrap());
    assert!(driver.version >= (11, 8) && driver.file.is_file(), "{driver:?}");
    assert_eq!(devices.len(), cuda::devices() as usize);
    for device in &devices {
        assert!(device.memory > 0 && !device.name.is_empty() && device.uuid.len() == 40);
        assert_eq!(device.pci_address.len(), "0000:3b:00.0".len(), "{device:?}");
        assert_eq!(devices.iter().filter(|it| it.uuid == device.uuid).count(), 1);
        assert!(!cuda::is_started(device.number));
    }
}

fn allocated_memory_is_zeroed_and_freed() {
    let gpus = Gpus::shared();
    let last = gpu::devices().unwrap().len() as u32 - 1;
    let refusal = |device, len| gpus.allocate(MemoryKind::Cuda, device, len).unwrap_err();
    assert_says(&refusal(None, 1), &["no current GPU context"]);
    assert_says(&refusal(Some(last + 1), 1), &["there is no GPU"]);
    assert_eq!(refusal(Some(last), 1 << 50).status(), Status::NoMemory);
    for kind in [MemoryKind::Cuda, MemoryKind::CudaManaged].repeat(2) {
        let memory = gpus.allocate(kind, Some(last), 5000).unwrap();
        let (to, ones) = (memory.address().addr(), [1_u8; 5000]);
        let found = pieces(to, 5000)[0].allocation.unwrap();
        assert_eq!((found.kind, found.device), (kind, last));
        assert_eq!(read(&gpus, found.owner, to, 5000), [0; 5000]);
        let from = ones.as_ptr().expose_provenance();
        // SAFETY: both have that many bytes.
        unsafe { gpus.copy(found.owner, &[Transfer { to, from, len: 5000 }]) }.unwrap();
        drop(memory);
        assert!(pieces(to, 1)[0].allocation.is_none(), "it has not been freed");
    }
    assert!(!Context::any_is_current() && (last == 0 || !cuda::is_started(0)));
    drop(gpus);
    assert!(!cuda::is_started(last));
}

fn every_queue_copies_with_few_calls() {
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let [a, b] = [(); 2].map(|()| Memory::device(context, 4096));
    let [first, last] = [(); 2].map(|()| Memory::pinned(context, 4096));
    for (seed, parts) in [(1, 1), (2, 64)] {
        first.write(&pattern(seed, 4096));
        start(&gpus, Queue::FromHost, &a, &first, parts).wait().unwrap();
        let mut pending = start(&gpus, Queue::Peer, &b, &a, parts);
        until("a copy", || pending.poll().map(Result::unwrap).is_some());
        let _pending = start(&gpus, Queue::ToHost, &last, &b, parts);
        gpus.drain(allocation(&b).owner);
        assert_same(&last.read(), &pattern(seed, 4096), parts);
    }
    assert_reads(&gpus, &a, 2);
    assert!(!Context::any_is_current());
    let calls = |work: &dyn Fn()| counted(["calls"], work)[0];
    let (owner, from) = (allocation(&a).owner, address(&a));
    // Out of its context, each of these also pushes and pops it.
    assert_eq!(calls(&|| _ = read(&gpus, owner, from, 8)), 7);
    context.with(|| {
        assert_eq!(calls(&|| _ = read(&gpus, owner, from, 8)), 5);
        assert_eq!(calls(&|| start(&gpus, Queue::ToHost, &last, &a, 64).wait().unwrap()), 7);
    });
    drop(gpus);
    assert_eq!(["streams", "events", "context_waits"].map(count), [0; 3]);
}

fn batches_fall_back_to_single_copies() {
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let (to, from) = (Memory::device(context, 800), filled(Memory::device(context, 800), 1));
    set_faults("cuMemcpyBatchAsync=NOT_SUPPORTED");
    let calls = counted(["cuMemcpyBatchAsync", "cuMemcpyAsync"], || {
        (0..2).for_each(|_| start(&gpus, Queue::Peer, &to, &from, 8).wait().unwrap());
    });
    assert_eq!(calls, [1, 16]);
    assert_reads(&gpus, &to, 1);
}

fn a_refused_copy_leaves_none_under_way() {
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let [to, from] = [(); 2].map(|()| Memory::device(context, 800));
    for (faults, call) in [
        ("cuMemcpyBatchAsync=NOT_SUPPORTED,cuMemcpyAsync=OUT_OF_MEMORY@3", "cuMemcpyAsync"),
        ("cuEventRecord=OUT_OF_MEMORY", "cuEventRecord"),
    ] {
        set_faults(faults);
        // SAFETY: both buffers outlive the call.
        let started =
            unsafe { gpus.start(allocation(&to).owner, Queue::Peer, &transfers(&to, &from, 8)) };
        assert_says(&started.err().unwrap(), &[call, "CUDA_ERROR_OUT_OF_MEMORY"]);
        assert_eq!(["pending_copies", "context_depth"].map(count), [0; 2]);
    }
}

fn a_short_copy_does_not_wait_behind_queued_ones() {
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let (device, host) = (filled(Memory::device(context, 64), 1), Memory::pinned(context, 64));
    set_faults("copies=held");
    let mut pending = start(&gpus, Queue::ToHost, &host, &device, 1);
    assert_reads(&gpus, &device, 1);
    assert!(pending.poll().is_none());
    drop(pending);
    assert_same(&host.read(), &pattern(1, 64), "a copy that was dropped");
}

fn threads_share_the_queues() {
    let context = Context::primary(0);
    let gpus = &Gpus::shared();
    thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || {
                let from = filled(Memory::device(context, 4096), seed);
                for _ in 0..20 {
                    let to = Memory::device(context, 4096);
                    start(gpus, Queue::Peer, &to, &from, 2).wait().unwrap();
                    assert_reads(gpus, &to, seed);
                }
            });
        }
    });
}

fn memory_without_a_context_takes_the_threads_or_the_primary_one() {
    let (gpus, first) = (Gpus::shared(), Context::create(0));
    let memory = filled(Memory::mapped(first, 1, false), 1);
    let passing = Context::create(0);
    passing.with(|| assert_reads(&gpus, &memory, 1));
    assert_reads(&gpus, &memory, 1);
    assert!(!cuda::is_started(0));
    passing.destroy();
    assert_reads(&gpus, &memory, 1);
    assert!(cuda::is_started(0));
    drop(gpus);
    assert!(!cuda::is_started(0));
}

fn contexts_may_end_while_streams_and_pins_are_held() {
    let gpus = Gpus::shared();
    for round in 0..6 {
        let is_primary = round < 3;
        let context = if is_primary { Context::primary(0) } else { Context::create(0) };
        let memory = filled(Memory::device(context, 4096), round);
        let (owner, to) = (allocation(&memory).owner, host_pages());
        let allocated = context.with(|| gpus.allocate(MemoryKind::Cuda, None, 64)).unwrap();
        // SAFETY: the pages are never unmapped, and the copy ends at once.
        let pinned = unsafe {
            let pinned = gpus.pin(owner, to, MIB).unwrap();
            let transfer = Transfer { to, from: address(&memory), len: 4096 };
            gpus.start(owner, Queue::ToHost, &[transfer]).unwrap().wait().unwrap();
            pinned
        };
        assert_reads(&gpus, &memory, round);
        drop(memory);
        if is_primary {
            context.reset()
        } else {
            context.destroy()
        }
        // It may get the address of what has ended.
        let next = filled(Memory::device(Context::primary(0), 4096), 9);
        gpus.drain(owner);
        drop((pinned, allocated));
        assert_reads(&gpus, &next, 9);
    }
}

fn a_graph_that_is_being_captured_stays_whole() {
    let context = Context::primary(0);
    let (to, from) = (Memory::device(context, 4096), filled(Memory::device(context, 4096), 1));
    let work = || {
        let gpus = Gpus::shared();
        let mut pending = start(&gpus, Queue::Peer, &to, &from, 2);
        until("a copy", || pending.poll().map(Result::unwrap).is_some());
        start(&gpus, Queue::Peer, &to, &from, 1).wait().unwrap();
        assert_reads(&gpus, &to, 1);
        gpus.export(&allocation(&to)).unwrap();
        gpus.allocate(MemoryKind::Cuda, Some(0), 64).unwrap();
        // SAFETY: the pages are never unmapped.
        unsafe { gpus.pin(allocation(&to).owner, host_pages(), MIB) }.unwrap();
    };
    context.with_capture(|| {
        work();
        thread::scope(|scope| _ = scope.spawn(work));
    });
}

fn a_forked_child_sees_only_host_memory() {
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let [to, from] = [1, 2].map(|seed| filled(Memory::mapped(context, 1, true), seed));
    let (found, pending) = (allocation(&from), start(&gpus, Queue::Peer, &to, &from, 1));
    let held = (gpus.export(&found).unwrap(), gpus.allocate(MemoryKind::Cuda, Some(0), 1).unwrap());
    // SAFETY: the child uses only rucx, which prepares for this.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            assert!(gpu::is_surely_host(host_pages()));
            assert!(gpus.export(&found).is_err());
            let error = Gpus::shared().allocate(MemoryKind::Cuda, Some(0), 1).unwrap_err();
            assert_says(&error, &["forked"]);
            drop((pending, held, gpus));
            // SAFETY: leaves without running the parent's exit handlers.
            unsafe { libc::_exit(0) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
    }
    pending.wait().unwrap();
    assert_reads(&gpus, &to, 2);
}
