//! What happens at `fork`: the child closes our descriptors and forgets the async thread, so
//! that it can neither disturb the parent nor hide the parent's death from its peers.
#![allow(unsafe_code)]

use std::{
    sync::atomic::{
        AtomicBool, AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
    time::{Duration, Instant},
};

/// How long a fork and a [`Pause`] wait for each other. Either may be inside the other, by way of
/// a signal handler or of another library's fork handler.
const PATIENCE: Duration = Duration::from_millis(500);

static FORKS: AtomicU32 = AtomicU32::new(0);
/// The forks and the pauses under way. Each side counts itself, and then reads the other.
static FORKING: AtomicU32 = AtomicU32::new(0);
static PAUSES: AtomicU32 = AtomicU32::new(0);

/// Marks the process that made an object. Objects that a child inherits must do nothing there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Relaxed) && !INSTALLED.swap(true, Relaxed) {
            // SAFETY: the handlers only touch atomics, sleep and close descriptors.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        }
        Self(FORKS.load(Relaxed))
    }

    /// False in a forked child.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}

/// Keeps other threads from forking while it lives. A child that is made between the opening of a
/// socket and its [`Fd`](crate::Fd) would keep the socket, and hide our death from the peer.
pub struct Pause(Process);

impl Pause {
    /// Waits for the forks that have begun.
    pub fn begin() -> Self {
        let process = Process::current();
        let enter = || {
            PAUSES.fetch_add(1, SeqCst);
            let is_clear = FORKING.load(SeqCst) == 0;
            PAUSES.fetch_sub((!is_clear).into(), SeqCst);
            is_clear
        };
        if !enter() && !wait_until(enter) {
            PAUSES.fetch_add(1, SeqCst);
        }
        Self(process)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        PAUSES.fetch_sub(self.0.is_current().into(), SeqCst);
    }
}

/// False if it has waited in vain.
fn wait_until(holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_micros(20));
    }
    true
}

extern "C" fn before_fork() {
    FORKING.fetch_add(1, SeqCst);
    wait_until(|| PAUSES.load(SeqCst) == 0);
}

extern "C" fn in_parent() {
    FORKING.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKING.store(0, SeqCst);
    PAUSES.store(0, SeqCst);
    FORKS.fetch_add(1, Relaxed);
    crate::fd::close_all();
    crate::engine::forget_thread();
    // SAFETY: a child starts with one thread.
    unsafe { crate::engine::forget_engines() };
}
