//! Steers the mock fabric from inside a case.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};

use super::{config, skip};

/// Replaces the faults of this process. The case is skipped on real devices.
pub fn set_faults(faults: &str) {
    if !config().is_mock() {
        skip("only the mock has faults on demand");
    }
    let text = CString::new(faults).unwrap();
    // SAFETY: the library is the mock, is never unloaded, and gives the function this signature.
    let status = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the mock is missing");
        let function = libc::dlsym(library, c"ibmock_set_faults".as_ptr());
        let function: Option<unsafe extern "C" fn(*const c_char) -> c_int> =
            std::mem::transmute(function);
        function.expect("libibverbs is not the mock")(text.as_ptr())
    };
    assert_eq!(status, 0, "the mock does not know the faults {faults:?}");
}
