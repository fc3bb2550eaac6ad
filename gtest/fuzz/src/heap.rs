//! Makes a runaway allocation a crash. libFuzzer sees allocations only through a sanitizer.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

/// No input gives cause to ask for this much at once.
const LARGEST: usize = 64 << 20;

struct Capped;

#[global_allocator]
static HEAP: Capped = Capped;

fn capped(size: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    if size > LARGEST { std::ptr::null_mut() } else { allocate() }
}

// SAFETY: each call either fails, or is the system allocator's with the same arguments.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is the same.
        capped(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        capped(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, old: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        capped(size, || unsafe { System.realloc(old, layout, size) })
    }

    unsafe fn dealloc(&self, old: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(old, layout) }
    }
}
