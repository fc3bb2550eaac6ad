//! UCX's profiler, which UCC imports and rucx does not offer. It can only be turned off.
#![allow(unsafe_code)]

use std::ptr;

use crate::{
    abi::*,
    status::{call, unsupported},
};

/// Takes only the empty set of modes, which turns profiling off. Its context is NULL.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_profile_init(
    modes: c_uint,
    _file: *const c_char,
    _size: usize,
    context: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { context.write(ptr::null_mut()) };
    call("ucs_profile_init", || match modes {
        0 => Ok(()),
        _ => Err(unsupported("UCX's profiler").with_remedy("unset PROFILE_MODE, and use perf")),
    })
}

/// Profiling was off, so there is nothing to write or to free.
#[unsafe(no_mangle)]
extern "C" fn ucs_profile_cleanup(_context: *mut c_void) {}
