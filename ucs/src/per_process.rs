//! State that a whole process shares.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ptr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{
            AtomicPtr,
            Ordering::{AcqRel, Acquire},
        },
    },
};

use crate::fork::Process;

/// A static mutex whose value a forked child makes afresh, even if it was locked at the fork.
pub struct PerProcess<T>(AtomicPtr<(Process, Mutex<T>)>, PhantomData<Mutex<T>>);

impl<T: Default> PerProcess<T> {
    /// The value is made on first use.
    #[allow(clippy::new_without_default, reason = "it is only of use in a static")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// Locks the value of the calling process.
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: a published box is never freed.
            if let Some((_, value)) = unsafe { known.as_ref() }.filter(|it| it.0.is_current()) {
                return value.lock().unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new((Process::current(), Mutex::default())));
            if self.0.compare_exchange(known, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
