//! The pool from which an owner takes its requests.

use std::{
    alloc::{self, Layout},
    cell::{Cell, RefCell},
    mem::MaybeUninit,
    ptr::NonNull,
};

use super::Request;

/// Records that start with a [`Request`]. What follows it is the owner's, and survives reuse.
pub struct Pool {
    layout: Layout,
    /// The first of a list.
    free: Cell<Option<NonNull<Request>>>,
    all: RefCell<Vec<NonNull<Request>>>,
}

impl Pool {
    /// For records of this layout.
    pub fn new(layout: Layout) -> Self {
        assert!(layout.size() >= size_of::<Request>() && layout.align() >= align_of::<Request>());
        Self { layout, free: Cell::new(None), all: RefCell::default() }
    }

    /// A record whose request the caller overwrites. `init` sees a new one, which is zeroed.
    #[inline]
    pub fn take(&self, init: impl FnOnce(NonNull<Request>)) -> NonNull<Request> {
        self.take_free().unwrap_or_else(|| self.grow(init))
    }

    /// The same, unless the pool would have to grow.
    #[inline]
    pub fn take_free(&self) -> Option<NonNull<Request>> {
        // SAFETY: a request in the pool has its `next`.
        self.free.get().inspect(|it| self.free.set(unsafe { it.as_ref().next.get().assume_init() }))
    }

    #[cold]
    fn grow(&self, init: impl FnOnce(NonNull<Request>)) -> NonNull<Request> {
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc::alloc_zeroed(self.layout) });
        let record = memory.unwrap_or_else(|| alloc::handle_alloc_error(self.layout)).cast();
        // SAFETY: it has room for a request.
        unsafe { record.write(Request::new(false)) };
        self.all.borrow_mut().push(record);
        init(record);
        record
    }

    /// # Safety
    /// The record came from this pool, its result has been taken, and nothing uses it any more.
    #[inline]
    pub unsafe fn give(&self, record: NonNull<Request>) {
        // SAFETY: passed on from the caller.
        unsafe { record.as_ref() }.next.set(MaybeUninit::new(self.free.replace(Some(record))));
    }

    /// Every record, whether it is in use or not.
    pub fn all(&self) -> Vec<NonNull<Request>> {
        self.all.borrow().clone()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for record in self.all.take() {
            // SAFETY: `grow` made it, and a pool outlives the engine that has seen its tickets.
            unsafe {
                record.as_ref().leave_list();
                record.drop_in_place();
                alloc::dealloc(record.as_ptr().cast(), self.layout);
            }
        }
    }
}
