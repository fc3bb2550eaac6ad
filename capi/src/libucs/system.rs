//! The host's identity, and the end of a spinlock. A program's inline functions do the locking.
#![allow(unsafe_code)]

use std::{
    fs,
    hash::{DefaultHasher, Hasher},
};

use crate::abi::*;

/// The same for all processes of one running kernel. UCC groups its ranks by it.
#[unsafe(no_mangle)]
extern "C" fn ucs_get_system_id() -> u64 {
    let boot = fs::read("/proc/sys/kernel/random/boot_id");
    let mut hasher = DefaultHasher::new();
    hasher.write(&boot.unwrap_or_else(|_| ucs::log::host_name().into()));
    hasher.finish()
}

/// The start of `ucs_recursive_spinlock_t`.
#[repr(C)]
struct RecursiveSpinlock {
    lock: libc::pthread_spinlock_t,
    depth: c_int,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_spinlock_destroy(lock: *mut libc::pthread_spinlock_t) {
    // SAFETY: by the contract.
    unsafe { libc::pthread_spin_destroy(lock) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_recursive_spinlock_destroy(lock: *mut RecursiveSpinlock) {
    // SAFETY: by the contract.
    unsafe {
        match (*lock).depth {
            0 => ucs_spinlock_destroy(&raw mut (*lock).lock),
            _ => say!(Warn, "the program destroys a spinlock that is still held; unlock it first"),
        }
    }
}
