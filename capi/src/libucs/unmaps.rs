//! `libucm`: how a program reports its unmaps, so that registrations can be cached.
#![allow(unsafe_code)]

use crate::abi::*;

const EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// The program promises to report `events`. With unmaps among them, registrations are cached.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucm_set_external_event(events: c_int) {
    if events & EVENT_VM_UNMAPPED != 0 {
        // SAFETY: this call is that promise.
        unsafe { ucp::raw::trust_unmap_reports() };
    }
}

/// Reports an unmap. It may be called from inside `free`, on any thread.
#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(address: *mut c_void, length: usize) {
    ucp::raw::unmapped(address.addr(), length);
}

/// Programs ask this to learn whether a stale registration could corrupt their data. It cannot:
/// without reports nothing is cached.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> ucs_status_t {
    UCS_OK
}

/// The same question, about the events that the program reports.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> ucs_status_t {
    UCS_OK
}
