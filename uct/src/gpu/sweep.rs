//! The thread that empties the caches. An entry can keep freed GPU memory alive, and nothing tells
//! us of a free. Releasing one may wait for the device, so the async thread must not do it.

use std::{
    sync::{Arc, Condvar, Mutex, PoisonError, Weak},
    time::{Duration, Instant},
};

use ucs::{engine::Thread, fork::Process, log::Level};

use super::context::lock;

const PERIOD: Duration = Duration::from_millis(500);

pub(super) trait Sweep: Send + Sync {
    /// Drops what is no longer needed, and returns whether anything is left.
    fn sweep(&self) -> bool;

    /// Releases what has left the cache, between two sweeps.
    fn release(&self) {}
}

#[derive(Default)]
struct State {
    /// The caches that may have entries.
    caches: Vec<Weak<dyn Sweep>>,
    is_running: bool,
    must_release: bool,
    must_stop: bool,
}

impl State {
    fn add(&mut self, cache: Weak<dyn Sweep>) {
        if self.caches.iter().all(|known| !known.ptr_eq(&cache)) {
            self.caches.push(cache);
        }
    }
}

/// Runs the thread for as long as a cache has entries.
pub(super) struct Sweeper {
    shared: Arc<(Mutex<State>, Condvar)>,
    thread: Mutex<Option<Thread>>,
    process: Process,
}

impl Default for Sweeper {
    fn default() -> Self {
        Self { shared: Arc::default(), thread: Mutex::default(), process: Process::current() }
    }
}

impl Sweeper {
    /// Has the caches [release](Sweep::release) at once.
    pub fn hurry(&self) {
        lock(&self.shared.0).must_release = true;
        self.shared.1.notify_one();
    }

    /// Notes that `cache` has a new entry.
    pub fn watch(&self, cache: &Arc<impl Sweep + 'static>) {
        let mut state = lock(&self.shared.0);
        state.add(Arc::downgrade(cache) as Weak<dyn Sweep>);
        if state.is_running {
            return;
        }
        let shared = Arc::clone(&self.shared);
        match Thread::spawn(c"rucx-gpu-sweep", move || run(&shared.0, &shared.1)) {
            Ok(thread) => {
                state.is_running = true;
                let ended = lock(&self.thread).replace(thread);
                drop(state);
                drop(ended);
            }
            Err(error) => {
                ucs::log::once(Level::Warn, error.context("freed GPU memory may stay in use"));
            }
        }
    }
}

fn run(state: &Mutex<State>, wake: &Condvar) {
    let (mut locked, mut swept) = (lock(state), Instant::now());
    while !locked.caches.is_empty() {
        let left = PERIOD.saturating_sub(swept.elapsed());
        let waited = wake.wait_timeout_while(locked, left, |it| !it.must_stop && !it.must_release);
        (locked, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if locked.must_stop {
            break;
        }
        locked.must_release = false;
        let mut caches = std::mem::take(&mut locked.caches);
        drop(locked);
        if swept.elapsed() < PERIOD {
            caches.iter().filter_map(Weak::upgrade).for_each(|cache| cache.release());
        } else {
            caches.retain(|cache| cache.upgrade().is_some_and(|cache| cache.sweep()));
            swept = Instant::now();
        }
        locked = lock(state);
        caches.into_iter().for_each(|cache| locked.add(cache));
    }
    locked.is_running = false;
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let thread = self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if !self.process.is_current() {
            return std::mem::forget(thread);
        }
        lock(&self.shared.0).must_stop = true;
        self.shared.1.notify_one();
    }
}
