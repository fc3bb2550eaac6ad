//! What happens at `fork`: the child closes our descriptors and forgets the async thread, so
//! that it can neither disturb the parent nor hide the parent's death from its peers.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Marks the process that made an object. Objects that a child inherits must do nothing there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Relaxed) && !INSTALLED.swap(true, Relaxed) {
            // SAFETY: the handler only touches atomics and closes descriptors.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
        Self(FORKS.load(Relaxed))
    }

    /// False in a forked child.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Relaxed);
    crate::fd::close_all();
    crate::engine::forget_thread();
    // SAFETY: a child starts with one thread.
    unsafe { crate::engine::forget_engines() };
}
