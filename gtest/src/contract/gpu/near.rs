//! Which adapter a thread wants when it has a GPU.

use uct::{
    Locality,
    gpu::{self, Distance},
};

use crate::harness::{config, cuda::Context};

cases![a_thread_with_a_context_wants_the_adapter_beside_its_gpu];

fn a_thread_with_a_context_wants_the_adapter_beside_its_gpu() {
    let settings = config().settings(&[("NET_DEVICES", &config().devices().join(","))]);
    let mut all = uct::survey(&[config().component()], &settings).unwrap();
    let (locality, mut firsts) = (Locality::claim(&mut all, 1), Vec::new());
    for gpu in gpu::devices().unwrap() {
        let order = Context::primary(gpu.number).with(|| locality.order(all.iter()));
        let distance = |&index: &usize| gpu.distance(all[index].place.as_ref().unwrap()).unwrap();
        let distances: Vec<_> = order.iter().map(distance).collect();
        assert!(distances.is_sorted() && distances[0] == Distance::Switch, "{distances:?}");
        firsts.push(order[0]);
    }
    assert_ne!(firsts[0], firsts[1]);
}
