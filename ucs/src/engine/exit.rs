//! What happens when the process calls `exit` with workers still alive.
//!
//! The hook is a finalizer of the library, so it runs after the program's `atexit` handlers and
//! static destructors, which may still communicate, and `dlclose` leaves nothing registered.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use super::{Driven, lock::Lock};

/// How long to try for a lock. The thread that exits may hold it, if it is in a signal handler.
const LOCKED_OUT: Duration = Duration::from_millis(500);
const PAUSES: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(2)];

/// One round of an engine's last work, given the time spent so far. `None` if it is locked.
type Round = Box<dyn Fn(Duration) -> Option<bool> + Send>;

/// The engines of this process, by the address of their lock.
struct Engines(UnsafeCell<Mutex<BTreeMap<usize, Round>>>);

// SAFETY: the mutex is replaced only while the process has one thread.
unsafe impl Sync for Engines {}

static ENGINES: Engines = Engines(UnsafeCell::new(Mutex::new(BTreeMap::new())));

#[used]
#[unsafe(link_section = ".fini_array")]
static FINALIZER: extern "C" fn() = finalize;

fn engines() -> &'static Mutex<BTreeMap<usize, Round>> {
    // SAFETY: see `forget`.
    unsafe { &*ENGINES.0.get() }
}

pub(super) fn register<T: Driven>(lock: &Arc<Lock<T>>, round: fn(&mut T, Duration) -> bool) {
    // A linker takes from an archive only the objects that something refers to.
    std::hint::black_box(&FINALIZER);
    let (key, lock) = (Arc::as_ptr(lock).addr(), Arc::clone(lock));
    let round = Box::new(move |waited| Some(round(lock.try_borrow()?.state, waited)));
    engines().lock().unwrap_or_else(PoisonError::into_inner).insert(key, round);
}

pub(super) fn deregister<T>(lock: &Arc<Lock<T>>) {
    let mut engines = engines().lock().unwrap_or_else(PoisonError::into_inner);
    engines.remove(&Arc::as_ptr(lock).addr());
    if engines.is_empty() {
        // An emptied map keeps a node, which `dlclose` would leak.
        *engines = BTreeMap::new();
    }
}

/// Leaves the parent's engines to the parent.
///
/// # Safety
/// Only a forked child may call this, before it starts a thread.
pub(crate) unsafe fn forget() {
    // SAFETY: whoever held the mutex is a thread of the parent.
    unsafe { ENGINES.0.get().write(Mutex::new(BTreeMap::new())) };
}

/// Ends the process now. It runs no exit handler, since other threads may hold what those need.
pub fn end_process(status: u8) -> ! {
    // SAFETY: it has no precondition.
    unsafe { libc::_exit(status.into()) }
}

extern "C" fn finalize() {
    let _the_process_ends_anyway = catch_unwind(AssertUnwindSafe(finish_engines));
}

fn finish_engines() {
    let start = Instant::now();
    let (mut entered, mut pause) = (start, PAUSES[0]);
    while entered.elapsed() < LOCKED_OUT {
        if let Ok(engines) = engines().try_lock() {
            // Each has its turn in every round, since they may be each other's peers.
            let (mut is_locked, mut is_busy) = (false, false);
            for finished in engines.values().map(|round| round(start.elapsed())) {
                is_locked |= finished.is_none();
                is_busy |= finished == Some(false);
            }
            if is_busy {
                entered = Instant::now();
            } else if !is_locked {
                return;
            }
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(PAUSES[1]);
    }
}
