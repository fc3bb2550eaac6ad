//! Interfaces, which can be opened and asked about themselves, and the workers that they need.
#![allow(unsafe_code)]

use std::mem;

use uct::{Identity, IfaceAttr, Medium};

use super::{
    abi::*,
    async_context::ucs_async_context_t,
    component::settings,
    declined::{self, Operations},
};
use crate::{
    abi::*,
    convert::string,
    status::{call, required, unsupported},
};

const FLAG_INTER_NODE: u64 = 1 << 54;
/// The header of a short active message, which UCT counts in its limit.
const SHORT_HEADER: usize = 8;
const ZCOPY_HEADER: usize = 64;

/// UCX's inline `uct_worker_progress` runs the callbacks at the start of a worker, up to a NULL.
pub struct NoCallbacks(#[expect(dead_code, reason = "C reads it")] usize);

impl Object for uct_worker {
    type Rust = NoCallbacks;
}

/// What a real interface said. It is closed again at once, so no peer can connect to it.
#[repr(C)]
pub struct Interface {
    operations: Operations,
    attr: IfaceAttr,
    paths: u8,
}

impl Object for uct_iface {
    type Rust = Interface;
}

/// Makes a worker. It never has anything to do, so any thread may use it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_create(
    _async: *mut ucs_async_context_t,
    _thread_mode: ucs_thread_mode_t,
    worker_p: *mut uct_worker_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { worker_p.write(Handle::new(NoCallbacks(0))) };
    UCS_OK
}

/// Frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_worker_destroy(worker: uct_worker_h) {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { worker.take() });
}

/// Opens an interface on a device, for `uct_iface_query`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_open(
    md: uct_md_h,
    _worker: uct_worker_h,
    params: *const uct_iface_params_t,
    config: *const uct_iface_config_t,
    iface_p: *mut uct_iface_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("uct_iface_open", || unsafe {
        let mode = flagged!(params.open_mode, UCT_IFACE_PARAM_FIELD_OPEN_MODE);
        if required(mode, "open_mode")? != UCT_IFACE_OPEN_MODE_DEVICE {
            return Err(unsupported("an open_mode other than UCT_IFACE_OPEN_MODE_DEVICE"));
        }
        let is_named = (*params).field_mask & UCT_IFACE_PARAM_FIELD_DEVICE != 0;
        let names = required(is_named.then(|| (*params).mode.device), "mode.device")?;
        md.serves(string(names.tl_name))?;
        let device = md.open(&string(names.dev_name).unwrap_or_default(), &settings(config)?)?;
        let attr = *device.open_iface(&Identity::random()?)?.attr();
        let (operations, paths) = (declined::operations(), device.paths());
        iface_p.write(Handle::new(Interface { operations, attr, paths }));
        Ok(())
    })
}

/// Frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_close(iface: uct_iface_h) {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { iface.take() });
}

/// Tells an interface's limits, and the costs by which UCP ranks it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_query(
    iface: uct_iface_h,
    iface_attr: *mut uct_iface_attr_t,
) -> ucs_status_t {
    let IfaceAttr { medium, limits, cost, .. } = iface.attr;
    let rma = |max_short, max_bcopy, max_zcopy| uct_iface_rma_caps_t {
        max_short,
        max_bcopy,
        min_zcopy: 0,
        max_zcopy,
        opt_zcopy_align: 1,
        align_mtu: 1,
        max_iov: usize::from(max_zcopy > 0),
    };
    // SAFETY: it has only numbers.
    let mut attr: uct_iface_attr_t = unsafe { mem::zeroed() };
    attr.cap.put = rma(limits.put_short, limits.put_bcopy, limits.put_zcopy);
    attr.cap.get = rma(0, limits.get_bcopy, limits.get_zcopy);
    attr.cap.am = uct_iface_am_caps_t {
        max_short: if limits.am_short > 0 { limits.am_short + SHORT_HEADER } else { 0 },
        max_bcopy: limits.am_bcopy,
        min_zcopy: 0,
        max_zcopy: limits.am_zcopy,
        opt_zcopy_align: 1,
        align_mtu: 1,
        max_hdr: limits.am_zcopy.min(ZCOPY_HEADER),
        max_iov: usize::from(limits.am_zcopy > 0),
    };
    let bandwidth = f64::from(cost.bandwidth_mib_s) * 1_048_576.0;
    match medium {
        Medium::Loopback | Medium::Memory => attr.bandwidth.dedicated = bandwidth,
        _ => (attr.bandwidth.shared, attr.cap.flags) = (bandwidth, FLAG_INTER_NODE),
    }
    attr.overhead = f64::from(cost.overhead_ns) / 1e9;
    attr.latency.c = f64::from(cost.latency_ns) / 1e9;
    attr.dev_num_paths = iface.paths.into();
    attr.ctl_device = UCS_SYS_DEVICE_ID_UNKNOWN;
    // SAFETY: by the contract. The last field lies in what is padding to older callers.
    unsafe { iface_attr.write(attr) };
    UCS_OK
}
