//! The context that a worker is made on. In UCX it runs the worker's callbacks, and here it has none.
#![allow(unsafe_code)]

use std::ptr;

use crate::abi::*;

pub struct ucs_async_context_t;

/// Gives the token that `uct_worker_create` asks for. No callback can be set on it, in any mode.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_async_context_create(
    _mode: c_uint,
    async_p: *mut *mut ucs_async_context_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { async_p.write(ptr::dangling_mut()) };
    UCS_OK
}

/// The token holds nothing.
#[unsafe(no_mangle)]
extern "C" fn ucs_async_context_destroy(_async: *mut ucs_async_context_t) {}
