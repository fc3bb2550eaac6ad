//! GPU memory on the direct path.
#![allow(unsafe_code)]

use ucs::Result;
use uct::{
    Access,
    direct::{self, Endpoint, Need, Path, RegionId, RemoteRegion},
};

use super::{assert_says, filled};
use crate::{
    contract::direct::{finish, pair},
    harness::{
        assert_same, config,
        cuda::{self, Context, Memory},
        cumock, mock, pattern,
    },
};

cases![
    gpu_memory_is_offered_only_where_it_can_be_registered,
    the_device_moves_gpu_memory_with_no_copy,
    what_the_device_cannot_reach_is_refused,
];

fn register(endpoint: &mut Endpoint, memory: &Memory) -> Result<RegionId> {
    let access = Access::all() - Access::REMOTE_ATOMIC;
    // SAFETY: no operation is under way when the callers free the memory.
    unsafe { endpoint.register_gpu(memory.as_ptr(), memory.size(), access) }
}

fn gpu_memory_is_offered_only_where_it_can_be_registered() {
    let paths = |need, tls| {
        let offers = direct::query(need, &config().settings(&[("TLS", tls)])).unwrap();
        assert!(offers.iter().all(|it| it.provides.contains(Need::GPU) == (need == Need::GPU)));
        offers.iter().filter(|it| it.transport == "srd").map(|it| it.path).collect::<Vec<_>>()
    };
    assert_eq!(paths(Need::MSG, "srd"), [Path::Direct, Path::Full]);
    assert_eq!((paths(Need::GPU, "^cuda"), cumock::count("calls")), (vec![], 0));
    for (adapter, gpu, is_direct) in [
        ("", "", true),
        ("dmabuf=none", "", false),
        ("", "dmabuf=none", false),
        ("dmabuf=none,peermem=loaded", "", true),
        ("peermem=loaded", "rdma=none", false),
    ] {
        mock::set_faults(adapter);
        cumock::set_faults(gpu);
        let expected = &[Path::Direct, Path::Full][usize::from(!is_direct)..];
        assert_eq!(paths(Need::GPU, "srd"), expected, "{adapter} and {gpu}");
    }
    assert!(!cuda::is_started(0));
}

fn the_device_moves_gpu_memory_with_no_copy() {
    super::adapter::needs_gpudirect();
    let context = Context::primary(0);
    let (here, there) = (filled(Memory::device(context, 400), 1), Memory::device(context, 400));
    there.write(&[0; 400]);
    let [(mut a, to_b), (mut b, _)] = pair();
    let (local, far) = (register(&mut a, &here).unwrap(), register(&mut b, &there).unwrap());
    assert!(a.bytes(local).is_empty() && a.bytes_mut(local).is_empty());
    let remote = RemoteRegion::parse(&b.key(far).unwrap()).unwrap();
    // The first is short enough to go inline, were it on the host.
    b.receive(far, 0..100, 1).unwrap();
    a.send(to_b, local, 0..8, 2).unwrap();
    assert_eq!((finish(&mut a, 2), finish(&mut b, 1)), (0, 8));
    a.write(to_b, (local, 8..400), (&remote, 8), 3).unwrap();
    finish(&mut a, 3);
    assert_same(&there.read(), &pattern(1, 400), "a send and a write");
    a.read(to_b, (local, 1..400), (&remote, 0), 4).unwrap();
    finish(&mut a, 4);
    assert_same(&here.read()[1..], &pattern(1, 400)[..399], "a read");
    assert!(a.deregister(local).unwrap().is_empty());
    assert_eq!(["cuMemcpyAsync", "cuMemcpyBatchAsync"].map(cumock::count), [0; 2]);
}

fn what_the_device_cannot_reach_is_refused() {
    let (context, [(mut a, _), _]) = (Context::primary(0), pair());
    let device = Memory::device(context, 64);
    assert_says(&register(&mut a, &Memory::pinned(context, 64)).unwrap_err(), &["no address on"]);
    assert_says(&register(&mut a, &Memory::managed(context, 64)).unwrap_err(), &["managed"]);
    let settings = config().settings(&[("TLS", "^cuda")]);
    let mut forbidding = Endpoint::open(&config().device(), &settings).unwrap();
    assert_says(&register(&mut forbidding, &device).unwrap_err(), &["UCX_TLS"]);
    mock::set_faults("dmabuf=none");
    assert_says(&register(&mut a, &device).unwrap_err(), &["dma-buf", "peer memory"]);
}
