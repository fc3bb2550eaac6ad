//! Reading what rucx logs.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::sys::memfd::{MFdFlags, memfd_create};

pub struct Log {
    _file: OwnedFd,
    path: String,
}

impl Log {
    pub fn new() -> Self {
        let file = memfd_create(c"log", MFdFlags::MFD_CLOEXEC).unwrap();
        Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()), _file: file }
    }

    /// The settings that send the log here. Those that the process has made last count.
    pub fn at<'a>(&'a self, level: &'a str) -> [(&'a str, &'a str); 2] {
        [("LOG_FILE", &self.path), ("LOG_LEVEL", level)]
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(&self.path).unwrap()
    }
}
