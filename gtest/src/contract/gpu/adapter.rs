//! GPU memory that an adapter reads and writes by itself.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::{Result, Span, SpanMut, Status};
use uct::{
    Access, Caps, Md, Remote,
    gpu::{Gpus, Registrations},
};

use super::{MIB, address, allocation, assert_says, filled, gpu_threads, until};
use crate::{
    contract::net::Net,
    harness::{
        assert_same, config,
        cuda::{Context, Memory},
        cumock, descriptors, mock, pattern, skip,
    },
};

cases![
    a_dma_buf_is_read_and_written_at_every_length,
    peer_memory_serves_without_a_dma_buf,
    one_registration_spans_virtual_mappings,
    a_refusal_names_both_ways_and_is_remembered,
    only_a_domain_with_rdma_reaches_gpus,
    the_cache_keeps_a_registration_until_its_memory_is_freed,
    the_cache_keeps_to_its_bound,
    a_miss_lets_go_of_memory_that_has_just_been_freed,
];

const READABLE: Access = Access::LOCAL_WRITE.union(Access::REMOTE_READ);

fn domain() -> Arc<dyn Md> {
    config().component().open(&config().device(), &config().settings(&[])).unwrap()
}

/// Skips the case on real devices that have no way to each other.
pub(super) fn needs_gpudirect() {
    if !config().is_mock() {
        let memory = Memory::device(Context::primary(0), MIB);
        register(&Gpus::shared(), &*domain(), &memory, 0).unwrap_or_else(|why| skip(why));
    }
}

/// All but the first `skip` bytes.
fn register(gpus: &Gpus, md: &dyn Md, memory: &Memory, skip: usize) -> Result<uct::Memory> {
    let range = (address(memory) + skip, memory.size() - skip);
    // SAFETY: the callers drop the registration first.
    unsafe { gpus.register(md, range, &allocation(memory), READABLE | Access::REMOTE_WRITE) }
}

fn cached(cache: &Registrations, memory: &Memory, at: usize) -> Result<Arc<uct::Memory>> {
    // SAFETY: no operation uses the result.
    unsafe { cache.get((address(memory) + at, 100), &allocation(memory), READABLE) }
}

/// Gets and puts, from an odd address to another.
fn move_between(make: impl Fn() -> Memory) {
    needs_gpudirect();
    let (gpus, (mut net, a, b)) = (Gpus::shared(), Net::pair(Caps::GET_ZCOPY | Caps::PUT_ZCOPY));
    let (near, far) = (make(), make());
    let (size, open) = (near.size(), descriptors().len());
    let local = register(&gpus, &*net[a].md, &near, 1).unwrap();
    let exposed = register(&gpus, &*net[b].md, &far, 3).unwrap();
    assert!(!config().is_mock() || descriptors().len() <= open + 2);
    let (key, lkey) = (net[a].md.unpack(exposed.key()).unwrap(), local.local_key());
    let remote = Remote { address: address(&far) as u64 + 3, key: &key };
    for (len, is_get) in
        [1, 8, 32, 64, 4097, size - 3].into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let mut sides = [(&near, 1), (&far, 3)];
        sides.rotate_left(is_get.into());
        let [(from, from_at), (to, to_at)] = sides;
        let (sent, mut want) = (pattern(len as u64, size), vec![0xee; size]);
        from.write(&sent);
        to.write(&want);
        let start = local.address();
        // SAFETY: the memory outlives the operation, and only the adapter touches it.
        let token = net.post(a, |iface, token| unsafe {
            match is_get {
                true => iface.get_zcopy(a.ep, SpanMut::from_raw(start, len), lkey, remote, token),
                false => iface.put_zcopy(a.ep, Span::from_raw(start, len), lkey, remote, token),
            }
        });
        net.finish(a, token.unwrap()).unwrap();
        net.flush(a);
        want[to_at..][..len].copy_from_slice(&sent[from_at..][..len]);
        assert_same(&to.read(), &want, format_args!("{len} bytes, by a get: {is_get}"));
    }
}

fn a_dma_buf_is_read_and_written_at_every_length() {
    let context = Context::primary(0);
    // The others then start within a page.
    let _first = Memory::device(context, 100);
    move_between(|| Memory::device(context, 20_000));
}

fn peer_memory_serves_without_a_dma_buf() {
    let make = || Memory::device(Context::primary(0), 20_000);
    mock::set_faults("dmabuf=none,peermem=loaded");
    move_between(make);
    mock::set_faults("peermem=loaded");
    cumock::set_faults("dmabuf=none");
    move_between(make);
}

fn one_registration_spans_virtual_mappings() {
    move_between(|| Memory::mapped(Context::primary(0), 2, false));
}

fn a_refusal_names_both_ways_and_is_remembered() {
    let (gpus, md, context) = (Gpus::shared(), domain(), Context::primary(0));
    let managed = register(&gpus, &*md, &Memory::managed(context, 64), 0).unwrap_err();
    assert_says(&managed, &["managed"]);
    mock::set_faults("dmabuf=none");
    let (cache, memory) =
        (Registrations::new(&gpus, &md, usize::MAX), Memory::device(context, MIB));
    let error = cached(&cache, &memory, 0).unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
    assert_says(&error, &["dma-buf", "peer memory", "nvidia-peermem"]);
    let again =
        || [0, MIB / 2].into_iter().for_each(|at| _ = cached(&cache, &memory, at).unwrap_err());
    assert_eq!(cumock::counted(["cuCtxGetCurrent"], again), [0]);
}

fn only_a_domain_with_rdma_reaches_gpus() {
    let (gpus, memory) = (Gpus::shared(), Memory::device(Context::primary(0), 64));
    let settings = config().settings(&[]);
    for (value, reaches) in [("try", true), ("no", false)] {
        let settings = config().settings(&[("IB_GPU_DIRECT_RDMA", value)]);
        let md = config().component().open(&config().device(), &settings).unwrap();
        assert_eq!(md.attr().reaches_gpus, reaches);
    }
    for (name, device) in [("ud_verbs", &*config().device()), ("tcp", "lo"), ("posix", "memory")] {
        let component = uct::components().into_iter().find(|it| it.name() == name).unwrap();
        let md = component.open(device, &settings).unwrap();
        assert!(!md.attr().reaches_gpus, "{name}");
        assert_eq!(register(&gpus, &*md, &memory, 0).unwrap_err().status(), Status::Unsupported);
    }
}

fn the_cache_keeps_a_registration_until_its_memory_is_freed() {
    needs_gpudirect();
    let (gpus, context) = (Gpus::shared(), Context::primary(0));
    let cache = Registrations::new(&gpus, &domain(), usize::MAX);
    let mut last = std::sync::Weak::new();
    for _ in 0..2 {
        let memory = filled(Memory::device(context, 4 * MIB), 1);
        let [first, second] = [7, 3 * MIB].map(|at| cached(&cache, &memory, at).unwrap());
        assert!(Arc::ptr_eq(&first, &second) && !last.ptr_eq(&Arc::downgrade(&first)));
        assert_eq!((first.address(), first.size()), (memory.as_ptr(), memory.size()));
        last = Arc::downgrade(&first);
    }
    until("the registration to go", || last.strong_count() == 0);
    until("the sweeper to end", || gpu_threads().is_empty());
}

fn the_cache_keeps_to_its_bound() {
    needs_gpudirect();
    let (gpus, memory) = (Gpus::shared(), Memory::device(Context::primary(0), 4 * MIB));
    let cache = Registrations::new(&gpus, &domain(), MIB);
    let part = |at| Arc::downgrade(&cached(&cache, &memory, at).unwrap());
    let all: Vec<_> = (0..4 * MIB).step_by(MIB / 8).map(part).collect();
    let kept: usize = all.iter().filter_map(|it| it.upgrade()).map(|it| it.size()).sum();
    assert_eq!(kept, MIB);
    drop(cache);
    assert!(all.iter().all(|it| it.strong_count() == 0));
}

fn a_miss_lets_go_of_memory_that_has_just_been_freed() {
    needs_gpudirect();
    let cache = Registrations::new(&Gpus::shared(), &domain(), usize::MAX);
    // No two have the same address.
    for memory in [(); 6].map(|()| Memory::device(Context::primary(0), 4 * MIB)) {
        cached(&cache, &memory, 0).unwrap();
        assert_eq!(cumock::count("lingering_bytes"), 0);
    }
    assert!(cumock::count("lingering_bytes") <= 4 * MIB as u64);
}
