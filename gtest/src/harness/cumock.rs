//! Steers and watches the mock GPU driver from inside a case.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    mem::transmute,
};

use super::{config, cuda, skip};

/// A function of the mock's own. The case is skipped on a real driver.
fn function(name: &CStr) -> *mut c_void {
    if !config().has_mock_gpu() {
        skip(format_args!("only the mock has {}", name.to_string_lossy()));
    }
    cuda::symbol(name)
}

/// Skips the case on a real driver, before it does any work.
pub fn needed() {
    function(c"cumock_count");
}

/// Replaces the faults of this process.
pub fn set_faults(faults: &str) {
    type SetFaults = unsafe extern "C" fn(*const c_char) -> c_int;
    let (function, text) = (function(c"cumock_set_faults"), CString::new(faults).unwrap());
    // SAFETY: the mock gives the function this signature.
    let status = unsafe { transmute::<*mut c_void, SetFaults>(function)(text.as_ptr()) };
    assert_eq!(status, 0, "the mock does not know the faults {faults:?}");
}

/// One of this process's counts. The mock aborts on an unknown name.
pub fn count(name: &str) -> u64 {
    type Count = unsafe extern "C" fn(*const c_char) -> u64;
    let (function, name) = (function(c"cumock_count"), CString::new(name).unwrap());
    // SAFETY: the mock gives the function this signature.
    unsafe { transmute::<*mut c_void, Count>(function)(name.as_ptr()) }
}

/// By how much these counts grow while `work` runs.
pub fn counted<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = names.map(count);
    work();
    std::array::from_fn(|index| count(names[index]) - before[index])
}
