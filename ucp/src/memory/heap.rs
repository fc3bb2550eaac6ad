//! Giving freed memory back to the system.
#![allow(unsafe_code)]

/// glibc keeps small freed blocks for good once anything that lives on lies above them. Other C
/// libraries return them by themselves.
pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches no block that is in use.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
