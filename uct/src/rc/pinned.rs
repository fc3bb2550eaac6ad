//! Work requests that are built once and point at each other.
#![allow(unsafe_code)]

use std::ptr::NonNull;

/// An array that never moves and is reached only through raw pointers, which a `Box` would
/// invalidate by asserting that it is unique.
pub(super) struct Pinned<T>(NonNull<[T]>);

// SAFETY: the requests point only into their own interface, and move between threads with it.
unsafe impl<T> Send for Pinned<T> {}

impl<T: Default> Pinned<T> {
    pub fn new(count: usize) -> Self {
        Self(Box::leak((0..count).map(|_| T::default()).collect()).into())
    }

    /// The element at `index`, which must be below the count.
    #[inline(always)]
    pub fn at(&self, index: usize) -> *mut T {
        debug_assert!(index < self.0.len());
        self.0.as_ptr().cast::<T>().wrapping_add(index)
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and this is its last use.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
