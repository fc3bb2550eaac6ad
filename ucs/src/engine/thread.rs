//! The process's one async thread, and its registration for `membarrier`.
#![allow(unsafe_code)]

use std::{
    os::unix::fs::MetadataExt,
    ptr,
    sync::{
        Mutex, PoisonError,
        atomic::{
            AtomicBool, AtomicPtr,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::{
        eventfd::{EfdFlags, EventFd},
        resource::{Resource, getrlimit},
        signal::{SigSet, SigmaskHow},
    },
};
use tokio::runtime::{Builder, Handle};

use crate::{Error, Result};

/// Behind a pointer so that a forked child can start afresh even if the mutex was held.
static RUNTIME: AtomicPtr<Mutex<Option<Handle>>> = AtomicPtr::new(ptr::null_mut());
static HAS_BARRIER: AtomicBool = AtomicBool::new(false);

/// The runtime on the async thread, which starts on first use.
pub(super) fn runtime() -> Result<Handle> {
    if RUNTIME.load(Acquire).is_null() {
        let fresh = Box::into_raw(Box::default());
        if RUNTIME.compare_exchange(ptr::null_mut(), fresh, AcqRel, Acquire).is_err() {
            // SAFETY: the box was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
    // SAFETY: a published box is never freed.
    let slot = unsafe { &*RUNTIME.load(Acquire) };
    let mut slot = slot.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(handle) = &*slot {
        return Ok(handle.clone());
    }
    Ok(slot.insert(start()?).clone())
}

fn start() -> Result<Handle> {
    // The kernel registers a lone thread at once, but makes any other wait some 15 ms.
    if std::fs::metadata("/proc/self/task").is_ok_and(|tasks| tasks.nlink() <= 3) {
        register_barrier();
        let _it_grows_on_demand_otherwise = grow_descriptor_table();
    } else {
        let _the_mutex_serves_otherwise = spawn("rucx-barrier", register_barrier);
    }
    let runtime = (Builder::new_current_thread().enable_io().enable_time().build())
        .map_err(|error| Error::os("start the async runtime", error))?;
    let handle = runtime.handle().clone();
    spawn("rucx-async", move || runtime.block_on(std::future::pending()))?;
    Ok(handle)
}

/// Makes room for descriptors. Once a process has a second thread, each doubling of its table,
/// from 64 on, waits as long as a late registration does.
fn grow_descriptor_table() -> nix::Result<()> {
    let last = getrlimit(Resource::RLIMIT_NOFILE)?.0.min(1024) as i32 - 1;
    let any = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
    nix::unistd::close(fcntl(&any, FcntlArg::F_DUPFD_CLOEXEC(last))?)
}

/// Starts a thread that takes none of the application's signals.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    let _a_valid_mask = before.and_then(|mask| mask.thread_set_mask());
    spawned.map(drop).map_err(|error| {
        Error::os("start the async thread", error)
            .with_remedy("raise `ulimit -u` or the pids limit")
    })
}

pub(crate) fn forget() {
    RUNTIME.store(ptr::null_mut(), Release);
    HAS_BARRIER.store(false, Release);
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

pub(super) fn register_barrier() {
    let works = membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
        && membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    HAS_BARRIER.store(works, Release);
}

pub(super) fn has_barrier() -> bool {
    HAS_BARRIER.load(Acquire)
}

/// A full memory barrier on every core that runs this process.
pub(super) fn barrier() {
    if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A filter installed since, or a kernel out of memory. Owners use the mutex from now on,
        // and no store buffer holds a write for as long as this sleep.
        HAS_BARRIER.store(false, Release);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_descriptor_table_grows_ahead_of_use() {
        grow_descriptor_table().unwrap();
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let size =
            status.lines().find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok());
        assert!(size >= Some(getrlimit(Resource::RLIMIT_NOFILE).unwrap().0.min(1024)), "{size:?}");
    }
}
