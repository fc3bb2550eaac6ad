//! The process's one async thread, and its registration for `membarrier`.
//!
//! The thread runs for as long as it has a [`Task`]. Nothing here needs the caller's thread-local
//! storage, which is gone in an `atexit` handler and may be in a thread-local destructor.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    future::poll_fn,
    io,
    mem::MaybeUninit,
    os::unix::fs::MetadataExt,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    ptr,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
        mpsc,
    },
    task::Poll,
    time::{Duration, Instant},
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::{
        eventfd::{EfdFlags, EventFd},
        resource::{Resource, getrlimit},
        signal::{SigSet, SigmaskHow},
        time::TimeSpec,
    },
    time::ClockId,
};
use tokio::{
    runtime::{Builder, Handle},
    sync::{oneshot, watch},
    task::AbortHandle,
};

use crate::{Error, PerProcess, Result, fork::Process};

/// How long to wait for something that takes microseconds, unless the thread is blocked: by a
/// handler, or by the loader if the caller is a constructor within `dlopen`.
const PATIENCE: Duration = Duration::from_secs(1);

static RUNNING: PerProcess<Weak<Runtime>> = PerProcess::new();
static HAS_BARRIER: AtomicBool = AtomicBool::new(false);

/// Tells every task of one that has failed.
pub(crate) type Failures = watch::Sender<Option<Error>>;

/// The fields drop in this order, which ends the threads and then waits for them.
struct Runtime {
    handle: Handle,
    failures: Failures,
    _stop: oneshot::Sender<()>,
    thread: Thread,
    _registrar: Option<Thread>,
}

/// Work on the async thread. Dropping it ends the work, and the thread if it has no other.
pub struct Task {
    /// `None` only while it drops.
    runtime: Option<Arc<Runtime>>,
    abort: Option<AbortHandle>,
    /// Disconnects when the work has let go of all that it held.
    ended: Mutex<mpsc::Receiver<()>>,
    process: Process,
}

impl Task {
    pub(crate) fn start<F>(work: impl FnOnce(Failures) -> F) -> Result<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let mut known = RUNNING.lock();
        let runtime = known.upgrade().map_or_else(|| Runtime::start().map(Arc::new), Ok)?;
        *known = Arc::downgrade(&runtime);
        drop(known);
        let (running, ended) = mpsc::channel();
        let mut both = (Box::pin(work(runtime.failures.clone())), running);
        let task = runtime.handle.spawn(poll_fn(move |cx| {
            // Taken as one, so that the two drop in this order.
            let both = &mut both;
            let (work, _running) = both;
            work.as_mut().poll(cx)
        }));
        let (runtime, abort) = (Some(runtime), Some(task.abort_handle()));
        Ok(Self { runtime, abort, ended: Mutex::new(ended), process: Process::current() })
    }

    /// Whether the work has ended by itself, which only a failure makes it do.
    pub fn has_failed(&self) -> bool {
        self.abort.as_ref().is_none_or(AbortHandle::is_finished)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let (runtime, abort) = (self.runtime.take(), self.abort.take());
        if !self.process.is_current() {
            return std::mem::forget((runtime, abort));
        }
        abort.inspect(AbortHandle::abort);
        if runtime.as_ref().is_some_and(|runtime| !runtime.thread.is_current()) {
            let ended = self.ended.get_mut().unwrap_or_else(PoisonError::into_inner);
            let _gone = ended.recv_timeout(PATIENCE);
        }
    }
}

/// Whether the caller runs on the async thread, and so holds up every worker while it waits.
pub fn is_async_thread() -> bool {
    let runtime = RUNNING.lock().upgrade();
    runtime.is_some_and(|runtime| runtime.thread.is_current())
}

/// Runs `work`, which ends only by failing or by a panic, and returns the cause.
pub(super) async fn until_failure(work: impl Future<Output = Error>) -> Error {
    let mut work = pin!(work);
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx)))
            .unwrap_or_else(|panic| Poll::Ready(Error::panicked("rucx's async thread", panic)))
    })
    .await
}

impl Runtime {
    fn start() -> Result<Self> {
        let mut registrar = None;
        // The kernel registers a lone thread at once, but makes any other wait some 15 ms.
        if std::fs::metadata("/proc/self/task").is_ok_and(|tasks| tasks.nlink() <= 3) {
            register_barrier();
            let _it_grows_on_demand_otherwise = grow_descriptor_table();
        } else if !has_barrier() {
            // The mutex serves otherwise.
            registrar = Thread::spawn(c"rucx-barrier", register_barrier).ok();
        }
        let runtime = (Builder::new_current_thread().enable_io().enable_time().build())
            .map_err(|error| Error::os("start the async runtime", error))?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = Thread::spawn(c"rucx-async", move || {
            let _the_sender_has_gone = runtime.block_on(stopped);
            // Dropping it would make a thread-local, for which the loader's lock is needed. The
            // thread that waits for this one may hold that, if it is inside `dlclose`.
            runtime.shutdown_background();
        })?;
        let failures = Failures::new(None);
        Ok(Self { handle, failures, _stop: stop, thread, _registrar: registrar })
    }
}

/// Makes room for descriptors. Once a process has a second thread, each doubling of its table,
/// from 64 on, waits as long as a late registration does.
fn grow_descriptor_table() -> nix::Result<()> {
    let last = getrlimit(Resource::RLIMIT_NOFILE)?.0.min(1024) as i32 - 1;
    let any = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
    nix::unistd::close(fcntl(&any, FcntlArg::F_DUPFD_CLOEXEC(last))?)
}

/// A thread that takes none of the application's signals. Dropping it waits for its end.
///
/// One of the standard library takes a global lock as it starts and as it ends. A child that was
/// forked at such a moment would wait for that lock in vain.
pub struct Thread(libc::pthread_t);

type Start = (&'static CStr, Box<dyn FnOnce() + Send>);

impl Thread {
    /// Starts a thread with that name.
    pub fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        /// Returns the kernel's id of the thread.
        extern "C" fn run(start: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` has given this thread the box.
            let (name, work) = *unsafe { Box::from_raw(start.cast::<Start>()) };
            let _nameless_otherwise = nix::sys::prctl::set_name(name);
            let _the_panic_hook_has_told = catch_unwind(AssertUnwindSafe(work));
            ptr::without_provenance_mut(nix::unistd::gettid().as_raw() as usize)
        }
        let start = Box::into_raw(Box::<Start>::new((name, Box::new(work))));
        let mut id = MaybeUninit::uninit();
        let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        // SAFETY: `run` takes the box, and does not unwind.
        let errno =
            unsafe { libc::pthread_create(id.as_mut_ptr(), ptr::null(), run, start.cast()) };
        let _a_valid_mask = before.and_then(|mask| mask.thread_set_mask());
        if errno != 0 {
            // SAFETY: no thread has taken the box.
            drop(unsafe { Box::from_raw(start) });
            let action = format!("start the thread {}", name.to_string_lossy());
            return Err(Error::os(action, io::Error::from_raw_os_error(errno))
                .with_remedy("raise `ulimit -u` or the pids limit"));
        }
        // SAFETY: the call has succeeded.
        Ok(Self(unsafe { id.assume_init() }))
    }

    fn is_current(&self) -> bool {
        // SAFETY: it has no precondition.
        self.0 == unsafe { libc::pthread_self() }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let end = ClockId::CLOCK_REALTIME.now().unwrap_or(TimeSpec::new(0, 0)) + PATIENCE.into();
        let mut id = ptr::null_mut();
        // SAFETY: the thread is neither joined nor detached yet.
        let mut join = || unsafe { libc::pthread_timedjoin_np(self.0, &mut id, end.as_ref()) };
        if self.is_current() || join() != 0 {
            // SAFETY: as above.
            unsafe { libc::pthread_detach(self.0) };
            return;
        }
        // The kernel counts the thread for a moment longer, which `unshare` would hold against us.
        let (process, since) = (std::process::id(), Instant::now());
        // SAFETY: the call takes no pointer, and signal 0 is not sent.
        while unsafe { libc::syscall(libc::SYS_tgkill, process, id.addr(), 0) } == 0
            && since.elapsed() < PATIENCE
        {
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

pub(crate) fn forget() {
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
