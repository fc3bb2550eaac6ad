//! The few services of `libucs` and `libucm` that programs use beside UCP.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::CStr;

use crate::{abi::*, convert};

const EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// An entry of a table of names.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

// SAFETY: it points to a constant.
unsafe impl Sync for Text {}

/// A table of `N` names, with NULL after the given ones.
pub const fn table<const N: usize>(names: &[&'static CStr]) -> [Text; N] {
    let (mut table, mut index) = ([Text(std::ptr::null()); N], 0);
    while index < names.len() {
        table[index] = Text(names[index].as_ptr());
        index += 1;
    }
    table
}

#[unsafe(no_mangle)]
static ucs_memory_type_names: [Text; 6] =
    table(&[c"host", c"cuda", c"cuda-managed", c"rocm", c"rocm-managed", c"unknown"]);

#[unsafe(no_mangle)]
static ucs_memory_type_descs: [Text; 6] = table(&[
    c"Host memory",
    c"CUDA memory",
    c"CUDA managed memory",
    c"ROCm memory",
    c"ROCm managed memory",
    c"Unknown memory",
]);

#[unsafe(no_mangle)]
static ucs_thread_mode_names: [Text; 3] = table(&[c"single", c"serialized", c"multi"]);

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

/// rucx keeps no statistics of a program's memory, so this and the next call have nothing to do.
#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_allocated(_address: *mut c_void, _size: usize, _name: *const c_char) {}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_releasing(_address: *mut c_void) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    address: *const sockaddr,
    text: *mut c_char,
    size: usize,
) -> *const c_char {
    // SAFETY: by the contract.
    unsafe {
        let address = convert::socket_address(address);
        convert::write_string(
            address.map_or("<invalid address>".into(), |it| it.to_string()),
            text,
            size,
        );
    }
    text
}

/// Prints a line of a program's own log. Rust can neither define a variadic function nor export
/// one from C, so this jumps to `log_dispatch.c` with the arguments untouched.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_log_dispatch() {
    unsafe extern "C" {
        fn rucx_log_dispatch();
    }
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("jmp {}", sym rucx_log_dispatch);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("b {}", sym rucx_log_dispatch);
}
