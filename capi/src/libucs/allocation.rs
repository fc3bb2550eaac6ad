//! Named allocations. They are the C library's, and `UCX_LOG_LEVEL=debug` lists the ones that a
//! program reports.
#![allow(unsafe_code)]

use crate::{abi::*, convert::string};

#[unsafe(no_mangle)]
extern "C" fn ucs_malloc(size: usize, _name: *const c_char) -> *mut c_void {
    // SAFETY: any size may be asked for.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_free(address: *mut c_void) {
    // SAFETY: by the contract.
    unsafe { libc::free(address) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_memtrack_allocated(
    address: *mut c_void,
    size: usize,
    name: *const c_char,
) {
    // SAFETY: by the contract.
    let name = unsafe { string(name) }.unwrap_or_default();
    say!(Debug, "the program allocated {size} bytes at {address:p} for {name}");
}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_releasing(address: *mut c_void) {
    say!(Debug, "the program releases its memory at {address:p}");
}
