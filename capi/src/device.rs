//! The host's side of UCX's device API, with which a GPU's kernels post operations by themselves.
//!
//! No transport of rucx can be driven from a kernel, so no list of memory can be made for one.
//! Counters are plain words, which peers' atomics can add to.
#![allow(unsafe_code)]

use ucp::raw::Width;

use crate::{
    abi::*,
    place::Word,
    status::{call, invalid, refuse, unsupported},
};

fn no_lists(name: &str) -> ucs_status_t {
    let error = unsupported("operations from within a GPU's kernel").context(name);
    refuse(error.with_remedy("post the transfer from the host"))
}

/// Returns `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_local_mem_list_create(
    _params: *const ucp_device_mem_list_params_t,
    _mem_list_h: *mut ucp_device_local_mem_list_h,
) -> ucs_status_t {
    no_lists("ucp_device_local_mem_list_create")
}

/// Returns `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_remote_mem_list_create(
    _params: *const ucp_device_mem_list_params_t,
    _mem_list_h: *mut ucp_device_remote_mem_list_h,
) -> ucs_status_t {
    no_lists("ucp_device_remote_mem_list_create")
}

/// Logs an error and returns 0, since no list can exist.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_get_mem_list_length(mem_list_h: *const c_void) -> u32 {
    refuse(invalid(format!("ucp_device_get_mem_list_length: {mem_list_h:p} is no list")));
    0
}

/// Logs an error for any pointer but NULL, since no list can exist.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_mem_list_release(mem_list_h: *mut c_void) {
    if !mem_list_h.is_null() {
        refuse(invalid(format!("ucp_device_mem_list_release: {mem_list_h:p} is no list")));
    }
}

/// Sets a counter of 8 bytes to 0, in any kind of memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_device_counter_init(
    worker: ucp_worker_h,
    _params: *const ucp_device_counter_params_t,
    counter_ptr: *mut c_void,
) -> ucs_status_t {
    let counter = Word { at: counter_ptr, width: Width::U64 };
    // SAFETY: by the contract.
    call("ucp_device_counter_init", || unsafe { counter.store(worker.raw.context(), 0) })
}

/// Reads such a counter. If it cannot, it logs why and returns 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_device_counter_read(
    worker: ucp_worker_h,
    _params: *const ucp_device_counter_params_t,
    counter_ptr: *mut c_void,
) -> u64 {
    let counter = Word { at: counter_ptr, width: Width::U64 };
    // SAFETY: by the contract.
    let value = unsafe { counter.load(worker.raw.context(), None) };
    value.map_err(|error| refuse(error.context("ucp_device_counter_read"))).unwrap_or(0)
}
