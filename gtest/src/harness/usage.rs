//! Measuring and limiting what this process holds.
#![allow(dead_code, reason = "the soak uses the rest")]

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::skip;

/// A size in bytes from a file like `/proc/self/status`.
pub fn size_in(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(file).unwrap();
    let value = text.split_whitespace().skip_while(|word| word.strip_suffix(':') != Some(field));
    value.take(2).last().unwrap().parse::<usize>().unwrap() << 10
}

/// The bytes that are in memory now.
pub fn resident() -> usize {
    size_in("/proc/self/status", "VmRSS")
}

/// The bytes that the allocator has handed out. It also gives its free pages back to the system.
#[allow(unsafe_code)]
pub fn heap() -> usize {
    // SAFETY: neither call has a precondition.
    let heap = unsafe {
        libc::malloc_trim(0);
        libc::mallinfo2()
    };
    heap.uordblks + heap.hblkhd
}

/// The most that have been in memory.
pub fn peak_resident() -> usize {
    size_in("/proc/self/status", "VmHWM")
}

/// Makes allocations fail past `bytes`, here and in each later peer. The case is skipped if the
/// host has less than that to spare.
pub fn cap_memory(bytes: usize) {
    if size_in("/proc/meminfo", "MemAvailable") < bytes {
        skip(format!("less than {} MiB of memory is free", bytes >> 20));
    }
    setrlimit(Resource::RLIMIT_DATA, bytes as u64, bytes as u64).unwrap();
}

/// Raises the limit on descriptors, or skips the case.
pub fn needs_descriptors(count: usize) {
    let ceiling = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    if ceiling < count as u64 {
        skip(format!("it needs {count} descriptors, and `ulimit -Hn` is {ceiling}"));
    }
    setrlimit(Resource::RLIMIT_NOFILE, ceiling, ceiling).unwrap();
}
