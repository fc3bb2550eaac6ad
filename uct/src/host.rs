//! Numbers that are equal for two processes when they share a host or a namespace.

use std::{fs, os::unix::fs::MetadataExt};

/// Where the calling process is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Host {
    /// The running kernel and the host name: containers with names of their own count as hosts.
    pub id: u64,
    /// The running kernel alone.
    pub kernel: u64,
    /// The running kernel and the network namespace.
    pub network: u64,
    /// The pid namespace on this host, or 0 without `/proc`.
    pub pids: u64,
}

impl Host {
    pub fn current() -> Self {
        let name = ucs::log::host_name();
        let boot = fs::read("/proc/sys/kernel/random/boot_id");
        let boot = boot.as_deref().unwrap_or(name.as_bytes());
        let inode = |path| fs::metadata(path).map_or(0, |namespace| namespace.ino());
        Self {
            id: digest([0; 16], &[boot, name.as_bytes()]),
            kernel: digest([0; 16], &[boot]),
            network: digest([0; 16], &[boot, &inode("/proc/thread-self/ns/net").to_le_bytes()]),
            pids: inode("/proc/self/ns/pid"),
        }
    }
}

/// SipHash-2-4 of the joined `parts`, which is the same in every build.
#[allow(deprecated)] // For hash maps. Its replacement takes no key and may change.
pub(crate) fn digest(key: [u8; 16], parts: &[&[u8]]) -> u64 {
    use std::hash::{Hasher, SipHasher};
    let key = u128::from_le_bytes(key);
    let mut hasher = SipHasher::new_with_keys(key as u64, (key >> 64) as u64);
    parts.iter().for_each(|part| hasher.write(part));
    hasher.finish()
}
