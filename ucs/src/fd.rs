//! Descriptors that a forked child closes.
#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use crate::fork::{Pause, Process};

/// One bit per descriptor, up to the kernel's default ceiling. A fork handler can take no lock.
static OURS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_USED: AtomicUsize = AtomicUsize::new(0);

/// Wraps the owner of a descriptor, which must have been opened close-on-exec.
#[derive(Debug)]
pub struct Fd<T: AsFd = OwnedFd> {
    inner: ManuallyDrop<T>,
    process: Process,
}

impl<T: AsFd> Fd<T> {
    /// Takes charge of `inner`.
    pub fn new(inner: T) -> Self {
        let process = Process::current();
        let number = inner.as_fd().as_raw_fd() as usize;
        if let Some(word) = OURS.get(number / 64) {
            WORDS_USED.fetch_max(number / 64 + 1, Relaxed);
            word.fetch_or(1 << (number % 64), Relaxed);
        }
        Self { inner: ManuallyDrop::new(inner), process }
    }

    /// Takes charge of what `open` makes, with no moment at which a child could be left with it.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let _no_fork = Pause::begin();
        open().map(Self::new)
    }

    /// True in a forked child, where the descriptor is closed and must not be used.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }
}

impl<T: AsFd> Drop for Fd<T> {
    fn drop(&mut self) {
        // In a child the number is closed already, and may be somebody else's by now.
        if self.process.is_current() {
            let _no_fork = Pause::begin();
            let number = self.as_fd().as_raw_fd() as usize;
            if let Some(word) = OURS.get(number / 64) {
                word.fetch_and(!(1 << (number % 64)), Relaxed);
            }
            // SAFETY: this is the last use.
            unsafe { ManuallyDrop::drop(&mut self.inner) }
        }
    }
}

impl<T: AsFd> Deref for Fd<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for Fd<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

pub(crate) fn close_all() {
    for (index, word) in OURS[..WORDS_USED.load(Relaxed)].iter().enumerate() {
        let mut bits = word.swap(0, Relaxed);
        while bits != 0 {
            // SAFETY: the descriptor belongs to an `Fd` of the parent, which is inert here.
            unsafe { libc::close((index * 64) as i32 + bits.trailing_zeros() as i32) };
            bits &= bits - 1;
        }
    }
}
