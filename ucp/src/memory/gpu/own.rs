//! The GPU regions that this process has exported.
//!
//! Another process copies through a mapping of its own, which keeps the memory. Our own workers
//! copy in place, so they may start only while the region is mapped, and unmapping waits for them.

use std::collections::BTreeMap;

use ucs::PerProcess;
use uct::gpu::Gpus;

use crate::wire::RegionId;

/// By each region's secret, whether it has been copied in place.
static MAPPED: PerProcess<BTreeMap<u64, bool>> = PerProcess::new();

pub fn add(region: RegionId) {
    MAPPED.lock().insert(region.secret, false);
}

/// Runs `start`, unless the region has been unmapped.
pub fn while_mapped(region: RegionId, start: impl FnOnce()) -> bool {
    let mut mapped = MAPPED.lock();
    let Some(is_copied) = mapped.get_mut(&region.secret) else { return false };
    *is_copied = true;
    start();
    true
}

/// No copy touches the region afterwards.
pub fn remove(region: RegionId, gpus: &Gpus) {
    let is_copied = MAPPED.lock().remove(&region.secret);
    if is_copied == Some(true) {
        gpus.drain_peers();
    }
}
