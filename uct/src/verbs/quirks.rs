//! What sets one vendor's devices apart, where no attribute tells.
#![allow(unsafe_code)]

use std::ffi::c_int;

use super::{Hca, sys};

const INTEL: u32 = 0x8086;
const SOFT_ROCE: u32 = 0xff_ffff;
/// Its IEEE and its PCI number: devices report either.
const MELLANOX: [u32; 2] = [0x02c9, 0x15b3];

impl Hca {
    /// Whether an inline send may have two parts. Before rdma-core 44, Intel's provider sends only
    /// the first, and reports success. No call gives the provider's release.
    pub fn gathers_inline(&self) -> bool {
        self.attr.vendor_id != INTEL && self.attr.max_sge >= 2
    }

    /// Whether a stopped queue pair flushes only what has not been acknowledged. Broadcom's and
    /// Intel's providers flush everything since the last completion.
    pub fn flushes_exactly(&self) -> bool {
        MELLANOX.contains(&self.attr.vendor_id) || self.attr.vendor_id == SOFT_ROCE
    }

    /// Whether strict ordering on PCIe holds it below its line rate here. This is UCX's rule.
    pub(super) fn prefers_relaxed_ordering(&self) -> bool {
        MELLANOX.contains(&self.attr.vendor_id) && ucs::zen_family().is_some()
    }

    /// The function that polls this device's completion queues, given the provider's own.
    pub(super) fn corrected(&self, poll: sys::PollCq) -> sys::PollCq {
        if self.attr.vendor_id == INTEL { poll_intel } else { poll }
    }
}

/// Before rdma-core 44, Intel's provider takes every arrival with immediate data for an RDMA write.
/// No peer of ours posts such a write.
unsafe extern "C" fn poll_intel(cq: *mut sys::Cq, room: c_int, first: *mut sys::Wc) -> c_int {
    // SAFETY: the arguments are those of the provider's function, which fills `count` entries.
    unsafe {
        let count = (*(*cq).context).ops.poll_cq.map_or(-1, |poll| poll(cq, room, first));
        for wc in std::slice::from_raw_parts_mut(first, count.max(0) as usize) {
            if wc.opcode == sys::WC_RECV_RDMA_WITH_IMM {
                wc.opcode = sys::WC_RECV;
            }
        }
        count
    }
}
