//! What the data path allocates.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    hint::black_box,
    mem::take,
};

use ucp::Tag;

use super::site::{needs_host_memory, pair};
use crate::harness::scaled;

cases![a_short_send_and_its_receive_allocate_nothing];

thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

// SAFETY: each call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

fn allocations(work: impl FnOnce()) -> usize {
    let before = CALLS.get();
    work();
    CALLS.get() - before
}

fn a_short_send_and_its_receive_allocate_nothing() {
    needs_host_memory("only the path of host memory is promised to allocate nothing");
    assert_eq!(allocations(|| drop(black_box(vec![1]))), 1);
    let (mut site, ab, ba) = pair(&[]);
    let mut room = vec![0; 8];
    let mut exchange = |expected: bool| {
        let mut post = || ba.handle().tag_recv(Tag(1), take(&mut room));
        let early = expected.then(&mut post);
        site.ok(ab.tag_send(Tag(1), b"8 bytes."));
        let received = early.unwrap_or_else(|| {
            site.until("a probe", || ba.handle().tag_probe(Tag(1)));
            post()
        });
        room = site.ok(received).1;
        assert_eq!(room, b"8 bytes.");
    };
    // Queues grow to their working size first, and one may grow late after a loss.
    let count = scaled(500);
    let mut batch = || allocations(|| (0..count).for_each(|it| exchange(it % 2 == 0)));
    let counts = [batch(), batch(), batch(), batch()];
    assert!(counts.contains(&0), "allocations in each batch: {counts:?}");
}
