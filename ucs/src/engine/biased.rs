//! A reentrant lock for threads that share a worker. Many programs ask for that and then call from
//! one thread, so a thread that has had the lock to itself for a while takes it with plain stores.
//! Another thread ends that with a `membarrier`, and the next grant takes twice as long a while.

use std::{
    cell::Cell,
    sync::atomic::{
        AtomicBool, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
        compiler_fence,
    },
    time::Duration,
};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::thread;

/// Calls in a row that earn the first grant. They take about as long as a `membarrier`.
const FIRST_STREAK: u64 = 1024;

/// The thread that took the mutex last, how often in a row, and how many grants have ended.
type Streak = Cell<(usize, u64, u32)>;

/// The lock.
#[derive(Default)]
pub struct BiasedLock {
    /// The only thread that ever skips the mutex, so that a late store of its harms no other.
    favoured: AtomicUsize,
    /// It changes under the mutex.
    is_granted: AtomicBool,
    /// How many of the favoured thread's guards have skipped the mutex.
    depth: AtomicUsize,
    mutex: ReentrantMutex<Streak>,
}

/// Holds a [`BiasedLock`] until it is dropped.
pub struct BiasedGuard<'a>(Result<ReentrantMutexGuard<'a, Streak>, &'a AtomicUsize>);

impl BiasedLock {
    /// Waits until no other thread holds it.
    #[inline(always)]
    pub fn lock(&self) -> BiasedGuard<'_> {
        #[allow(unsafe_code)]
        // SAFETY: it has no preconditions.
        let me = unsafe { libc::pthread_self() } as usize;
        if self.favoured.load(Relaxed) == me {
            let depth = self.depth.load(Relaxed);
            self.depth.store(depth + 1, Relaxed);
            // Pairs with the `membarrier` in `take_mutex`.
            compiler_fence(SeqCst);
            if self.is_granted.load(Relaxed) || depth > 0 {
                return BiasedGuard(Err(&self.depth));
            }
            self.depth.store(0, Release);
        }
        BiasedGuard(Ok(self.take_mutex(me)))
    }

    #[inline(never)]
    fn take_mutex(&self, me: usize) -> ReentrantMutexGuard<'_, Streak> {
        let streak = self.mutex.lock();
        let (last, count, mut ended) = streak.get();
        if self.is_granted.load(Relaxed) {
            self.is_granted.store(false, Relaxed);
            thread::barrier();
            // Acquire: pairs with the guard's drop.
            while self.depth.load(Acquire) > 0 {
                std::thread::sleep(Duration::from_micros(10));
            }
            ended += 1;
        }
        let count = if last == me { count + 1 } else { 0 };
        streak.set((me, count, ended));
        if count >= FIRST_STREAK << ended
            && [0, me].contains(&self.favoured.load(Relaxed))
            && thread::has_barrier()
        {
            self.favoured.store(me, Relaxed);
            self.is_granted.store(true, Relaxed);
        }
        streak
    }
}

impl Drop for BiasedGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Err(depth) = self.0 {
            depth.store(depth.load(Relaxed) - 1, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_ends_without_two_threads_ever_being_inside() {
        thread::register_barrier();
        for _ in 0..200 {
            let (lock, count) = (BiasedLock::default(), AtomicUsize::new(0));
            let bump = || {
                let _outer = lock.lock();
                let seen = count.load(Relaxed);
                drop(lock.lock());
                count.store(seen + 1, Relaxed);
            };
            (0..FIRST_STREAK).for_each(|_| bump());
            assert_eq!(lock.is_granted.load(Relaxed), thread::has_barrier());
            let own = std::thread::scope(|scope| {
                let other = scope.spawn(|| (0..1000).for_each(|_| bump()));
                (0..).take_while(|_| !other.is_finished()).map(|_| bump()).count()
            });
            assert_eq!(count.into_inner(), FIRST_STREAK as usize + 1000 + own);
        }
    }
}
