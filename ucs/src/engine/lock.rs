//! The asymmetric lock: plain stores for the owner, `membarrier` for the async thread.
//!
//! The owner raises `inside` and then reads `open`. The borrower takes the mutex, lowers `open`,
//! forces a barrier on every core, and then reads `inside`. So at least one sees the other. An
//! owner that finds the gate shut queues on the mutex and reopens it. Until the process is
//! registered for `membarrier` the gate stays shut, and the mutex alone does the work.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    marker::PhantomData,
    mem::ManuallyDrop,
    num::NonZeroUsize,
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::NonNull,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            compiler_fence,
        },
    },
};

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};
use tokio::sync::Notify;

use super::{Driven, thread};
use crate::{Error, Result, Status, fork::Process};

/// Lives in a page that `fork` zeroes, so that a child finds the gate shut at no cost to the parent.
struct Gate {
    open: AtomicBool,
    inside: AtomicBool,
    progressed: AtomicBool,
}

/// What the two sides tell each other under the mutex.
#[derive(Default)]
pub(super) struct Notes {
    /// The owner has entered since the borrower last cleared this.
    pub entered: bool,
    /// The borrower has stopped ticking, and must be woken when the owner returns.
    pub parked: bool,
    /// Control work is waiting: whoever gets in first does it.
    asked: bool,
    /// The same for a report.
    wants_report: bool,
    closed: bool,
    /// The async thread serves the engine no more. The gate stays shut from then on.
    failure: Option<Error>,
}

pub(super) struct Lock<T> {
    gate: NonNull<Gate>,
    state: UnsafeCell<ManuallyDrop<T>>,
    wiped_on_fork: bool,
    process: Process,
    notes: Mutex<Notes>,
    /// The owner is queueing on the mutex, which is not fair by itself.
    knocking: AtomicBool,
    pub wake: Notify,
}

// SAFETY: the lock hands `T` to one thread at a time, and the gate holds only atomics.
unsafe impl<T: Send> Send for Lock<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Lock<T> {}

/// The owner's way in. Its own pointer to the gate spares each entry a load that others wait for.
pub(super) struct Owner<T> {
    gate: NonNull<Gate>,
    pub lock: Arc<Lock<T>>,
}

// SAFETY: as for the lock.
unsafe impl<T: Send> Send for Owner<T> {}

/// The owner's exclusive access to the state.
pub struct Entered<'a, T> {
    gate: &'a Gate,
    state: NonNull<T>,
    life: PhantomData<&'a mut T>,
}

/// The async thread's exclusive access to the state.
pub(super) struct Borrowed<'a, T> {
    pub state: &'a mut T,
    pub notes: MutexGuard<'a, Notes>,
}

const GATE_BYTES: NonZeroUsize = NonZeroUsize::new(size_of::<Gate>()).unwrap();

impl<T: Driven> Lock<T> {
    pub fn new(state: T) -> Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a fresh mapping replaces nothing, and its zeros are a valid `Gate`.
        let page = unsafe { mmap_anonymous(None, GATE_BYTES, access, MapFlags::MAP_PRIVATE) }
            .map_err(|errno| Error::os("map a page", errno))?;
        // SAFETY: the page is ours.
        let advice = unsafe { madvise(page, GATE_BYTES.get(), MmapAdvise::MADV_WIPEONFORK) };
        Ok(Self {
            gate: page.cast(),
            state: UnsafeCell::new(ManuallyDrop::new(state)),
            wiped_on_fork: advice.is_ok(),
            process: Process::current(),
            notes: Mutex::default(),
            knocking: AtomicBool::new(false),
            wake: Notify::new(),
        })
    }

    #[inline(always)]
    fn gate(&self) -> &Gate {
        // SAFETY: the page is mapped until `self` drops.
        unsafe { self.gate.as_ref() }
    }

    #[inline(always)]
    fn state(&self) -> NonNull<T> {
        NonNull::from(&self.state).cast()
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn queue(&self) -> bool {
        let gate = self.gate();
        gate.inside.store(false, Release);
        if !self.process.is_current() {
            return false;
        }
        self.knocking.store(true, Relaxed);
        let mut notes = self.notes();
        self.knocking.store(false, Relaxed);
        gate.inside.store(true, Relaxed);
        if let Some(cause) = notes.failure.clone() {
            drop(notes);
            // SAFETY: as below.
            let may_enter = tell_failure(unsafe { self.state().as_mut() }, &cause);
            gate.inside.store(may_enter, Release);
            return may_enter;
        }
        gate.open.store(self.wiped_on_fork && thread::has_barrier(), Relaxed);
        notes.entered = true;
        let (parked, asked) = (std::mem::take(&mut notes.parked), std::mem::take(&mut notes.asked));
        let wants_report = std::mem::take(&mut notes.wants_report);
        drop(notes);
        if parked {
            self.wake.notify_one();
        }
        if asked {
            // SAFETY: `inside` was raised under the mutex, so no borrower is in or can get in.
            unsafe { self.state().as_mut() }.control();
        }
        if wants_report {
            // SAFETY: as above.
            unsafe { self.state().as_mut() }.report();
        }
        true
    }

    /// Borrows the state unless the owner is inside. With `control`, [`Driven::control`] runs
    /// first, or else at the owner's next entry or the next borrow.
    pub fn borrow(&self, control: bool) -> Option<Borrowed<'_, T>> {
        self.borrow_with(self.notes(), control)
    }

    /// Like [`borrow`](Self::borrow), for a thread that may be holding the mutex already.
    pub fn try_borrow(&self) -> Option<Borrowed<'_, T>> {
        self.borrow_with(self.notes.try_lock().ok()?, false)
    }

    /// Gives the state if the owner is outside. It stays there for as long as `notes` is held, since
    /// its next entry queues on that mutex.
    fn shut_gate(&self, notes: &MutexGuard<'_, Notes>) -> Option<NonNull<T>> {
        let gate = self.gate();
        if notes.closed {
            return None;
        } else if gate.open.swap(false, Relaxed) {
            thread::barrier();
        }
        // Pairs with the release in `Entered::drop`.
        (!gate.inside.load(Acquire)).then(|| self.state())
    }

    fn borrow_with<'a>(
        &'a self,
        mut notes: MutexGuard<'a, Notes>,
        control: bool,
    ) -> Option<Borrowed<'a, T>> {
        notes.asked |= control && !notes.closed;
        // SAFETY: we hold the mutex for as long as the state.
        let state = unsafe { self.shut_gate(&notes)?.as_mut() };
        if std::mem::take(&mut notes.asked) {
            state.control();
        }
        Some(Borrowed { state, notes })
    }

    /// See [`Visitor::ask`](super::Visitor::ask).
    pub fn ask_for_report(&self) -> Result<()> {
        let mut notes = self.notes();
        if let Some(cause) = &notes.failure {
            return Err(cause.clone());
        }
        notes.wants_report = true;
        if let Some(mut state) = self.shut_gate(&notes) {
            notes.wants_report = false;
            // SAFETY: we hold the mutex.
            unsafe { state.as_mut() }.report();
        }
        Ok(())
    }

    /// Whether control work still waits for somebody to get in.
    pub fn is_asked(&self) -> bool {
        self.notes().asked
    }

    /// Makes the engine fail. False if the owner is inside, and the state has yet to hear of it.
    pub fn fail(&self, cause: &Error) -> bool {
        let mut notes = self.notes();
        (notes.failure, notes.asked) = (Some(cause.clone()), false);
        notes.closed
            || self.borrow_with(notes, false).map(|it| tell_failure(it.state, cause)).is_some()
    }

    /// Why the owner could not enter.
    #[cold]
    pub fn refusal(&self) -> Error {
        let failure = self.process.is_current().then(|| self.notes().failure.clone());
        failure.flatten().unwrap_or_else(|| {
            let cause = "this worker came through fork, or is inside another call";
            Error::new(Status::InvalidParam, cause)
                .with_remedy("a child process must create its own context and workers")
        })
    }

    /// Whether the owner neither waits to enter nor has made progress since the last `reset`.
    pub fn owner_is_away(&self, reset: bool) -> bool {
        let progressed = self.gate().progressed.load(Relaxed);
        if progressed && reset {
            self.gate().progressed.store(false, Relaxed);
        }
        !progressed && !self.knocking.load(Relaxed)
    }

    /// Drops the state on the owner's thread. False in a forked child, where it is left alone.
    ///
    /// # Safety
    /// The owner must be outside, and must neither enter nor close again.
    pub unsafe fn close(&self) -> bool {
        if !self.process.is_current() {
            return false;
        }
        self.notes().closed = true;
        // SAFETY: no borrow starts after `closed` is set, and none was running then.
        unsafe { self.state().drop_in_place() };
        true
    }
}

/// Whether the state, which a panic may have left in any condition, can still be entered.
fn tell_failure(state: &mut impl Driven, cause: &Error) -> bool {
    catch_unwind(AssertUnwindSafe(|| state.fail(cause))).unwrap_or(false)
}

impl<T: Driven> Owner<T> {
    pub fn new(lock: Lock<T>) -> Self {
        Self { gate: lock.gate, lock: Arc::new(lock) }
    }

    #[inline(always)]
    fn gate(&self) -> &Gate {
        // SAFETY: the page is mapped until the lock drops.
        unsafe { self.gate.as_ref() }
    }

    /// # Safety
    /// Only one thread at a time may act as the owner, and not after [`close`](Lock::close).
    #[inline(always)]
    pub unsafe fn enter(&self) -> Option<Entered<'_, T>> {
        // SAFETY: passed on from the caller.
        unsafe { self.enter_or(|| self.lock.queue()) }
    }

    /// Enters only through an open gate.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    #[inline(always)]
    pub unsafe fn try_enter(&self) -> Option<Entered<'_, T>> {
        let back_off = || {
            self.gate().inside.store(false, Release);
            false
        };
        // SAFETY: passed on from the caller.
        unsafe { self.enter_or(back_off) }
    }

    /// # Safety
    /// As for [`enter`](Self::enter). `shut` gets past a shut gate, or lowers `inside` and fails.
    #[inline(always)]
    unsafe fn enter_or(&self, shut: impl FnOnce() -> bool) -> Option<Entered<'_, T>> {
        let gate = self.gate();
        if gate.inside.load(Relaxed) {
            return None;
        }
        gate.inside.store(true, Relaxed);
        // Pairs with the `membarrier` in `borrow`. Only the owner opens the gate, under the
        // mutex, so an open gate also means that the borrower's last writes are visible.
        compiler_fence(SeqCst);
        if !gate.open.load(Relaxed) && !shut() {
            return None;
        }
        compiler_fence(SeqCst);
        Some(Entered { gate, state: self.lock.state(), life: PhantomData })
    }
}

impl<T> Drop for Lock<T> {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the page any more.
        let _mapped_in_new = unsafe { munmap(self.gate.cast(), GATE_BYTES.get()) };
    }
}

impl<T> Entered<'_, T> {
    /// Records a progress call, which keeps the stand-in away. True for the first in a tick.
    #[inline(always)]
    pub fn note_progress(&self) -> bool {
        let first = !self.gate.progressed.load(Relaxed);
        if first {
            self.gate.progressed.store(true, Relaxed);
        }
        first
    }
}

impl<T> Deref for Entered<'_, T> {
    type Target = T;
    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `inside` keeps the borrower and a second entry out while `self` lives.
        unsafe { self.state.as_ref() }
    }
}

impl<T> DerefMut for Entered<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { self.state.as_mut() }
    }
}

impl<T> Drop for Entered<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.gate.inside.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::{
        hint::black_box,
        time::{Duration, Instant},
    };

    use super::*;
    use crate::engine::Armed;

    /// A count kept in two steps, which any overlap of the two sides would tear.
    #[derive(Default)]
    struct Pair(u64, u64);

    impl Pair {
        fn bump(&mut self) {
            assert_eq!(self.0, self.1);
            *black_box(&mut self.0) += 1;
            *black_box(&mut self.1) += 1;
        }
    }

    impl Driven for Pair {
        fn control(&mut self) {}
        fn stand_in(&mut self) -> Armed {
            Armed::Yes
        }
    }

    #[test]
    fn owner_and_borrower_exclude_each_other_on_real_cores() {
        thread::register_barrier();
        let owner = Owner::new(Lock::new(Pair::default()).unwrap());
        let lock = &owner.lock;
        let end = Instant::now() + Duration::from_secs(2);
        let total = std::thread::scope(|scope| {
            let borrower = scope.spawn(|| {
                let mut count = 0;
                while Instant::now() < end || count == 0 {
                    count += lock.borrow(false).map(|it| it.state.bump()).map_or(0, |()| 1);
                    (0..200).for_each(|_| std::hint::spin_loop());
                }
                count
            });
            let mut count = 0;
            while Instant::now() < end {
                for _ in 0..1000 {
                    // SAFETY: this thread is the only owner.
                    unsafe { owner.try_enter().or_else(|| owner.enter()) }.unwrap().bump();
                    count += 1;
                }
            }
            count + borrower.join().unwrap()
        });
        // SAFETY: as above.
        let pair = unsafe { owner.enter() }.unwrap();
        assert_eq!((pair.0, pair.1), (total, total));
        // SAFETY: as above.
        assert!(unsafe { owner.enter() }.is_none(), "a second entry must be refused");
    }
}
