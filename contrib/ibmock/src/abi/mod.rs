//! The binary interface of `<infiniband/verbs.h>` and `<infiniband/efadv.h>`.
#![allow(unsafe_code)]

mod attrs;
pub mod codes;
mod objects;

pub use attrs::*;
pub use objects::*;

/// The address by which C knows an object. It is looked up and never followed, so a stale one is caught.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, zerocopy::FromZeros)]
pub struct Handle(pub usize);

impl Handle {
    pub const NULL: Self = Self(0);

    pub fn non_null(self) -> Option<Self> {
        (self != Self::NULL).then_some(self)
    }
}

/// The part of an object that C callers read and write in place.
pub struct Public<T>(std::ptr::NonNull<T>);

// SAFETY: a `Public` owns its allocation, as a `Box` does.
unsafe impl<T: Send> Send for Public<T> {}

impl<T: zerocopy::FromZeros> Public<T> {
    pub fn new(fill: impl FnOnce(&mut T)) -> Self {
        let mut value = Box::new(T::new_zeroed());
        fill(&mut value);
        Self(Box::leak(value).into())
    }

    pub fn handle(&self) -> Handle {
        Handle(self.0.as_ptr() as usize)
    }

    pub fn with<R>(&mut self, access: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the allocation is live, and C writes to it only between its calls on this object.
        access(unsafe { self.0.as_mut() })
    }
}

impl<T> Drop for Public<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak` and is freed once.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
