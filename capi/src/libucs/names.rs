//! Tables of names, which programs index with the members of an enumeration.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::CStr;

use crate::abi::*;

/// An entry of a table of names.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Text(*const c_char);

// SAFETY: it points to a constant.
unsafe impl Sync for Text {}

/// A table of `N` names, with NULL in place of each empty one and after the last.
pub const fn table<const N: usize>(names: &[&'static CStr]) -> [Text; N] {
    let (mut table, mut index) = ([Text(std::ptr::null()); N], 0);
    while index < names.len() {
        if !names[index].is_empty() {
            table[index] = Text(names[index].as_ptr());
        }
        index += 1;
    }
    table
}

#[rustfmt::skip]
pub const LOG_LEVELS: [&CStr; 14] = [
    c"FATAL", c"ERROR", c"WARN", c"DIAG", c"INFO", c"DEBUG", c"TRACE",
    c"REQ", c"DATA", c"ASYNC", c"FUNC", c"POLL", c"", c"PRINT",
];

#[unsafe(no_mangle)]
static ucs_log_level_names: [Text; 14] = table(&LOG_LEVELS);

#[rustfmt::skip]
#[unsafe(no_mangle)]
static ucs_memory_type_names: [Text; 12] = table(&[
    c"host", c"cuda", c"cuda-managed", c"rocm", c"rocm-managed", c"rdma",
    c"ze-host", c"ze-device", c"ze-managed", c"gaudi", c"unknown",
]);

#[unsafe(no_mangle)]
static ucs_memory_type_descs: [Text; 11] = table(&[
    c"Host memory",
    c"CUDA memory",
    c"CUDA managed memory",
    c"ROCm memory",
    c"ROCm managed memory",
    c"Memory on an RDMA adapter",
    c"Level Zero host memory",
    c"Level Zero device memory",
    c"Level Zero managed memory",
    c"Gaudi memory",
    c"Unknown memory",
]);

#[unsafe(no_mangle)]
static ucs_thread_mode_names: [Text; 3] = table(&[c"single", c"serialized", c"multi"]);

#[unsafe(no_mangle)]
static ucs_profile_mode_names: [Text; 3] = table(&[c"accum", c"log"]);
