//! Short messages allocate nothing.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    rc::Rc,
};

use ucp::{AmId, Tag};

use crate::{common::on, pair::Pair};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs `round` until its queues have grown, and then counts what this thread allocates.
fn assert_no_allocation(mut round: impl FnMut()) {
    let before = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(0)));
    assert_eq!(ALLOCATIONS.get(), before + 1);
    (0..1000).for_each(|_| round());
    let before = ALLOCATIONS.get();
    (0..1000).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get() - before, 0);
}

#[test]
fn a_short_send_and_its_receive_allocate_nothing() {
    for transports in ["posix", "tcp"] {
        on(transports, |context| {
            let (mut pair, mut room) = (Pair::new(context), vec![0; 8]);
            assert_no_allocation(|| {
                let expected = pair.b.tag_recv(Tag(1), std::mem::take(&mut room));
                pair.wait(pair.to_b.tag_send(Tag(1), b"8 bytes.")).result.unwrap();
                room = pair.wait(expected).into_result().unwrap().1;

                pair.wait(pair.to_b.tag_send(Tag(2), b"8 bytes!")).result.unwrap();
                pair.until(|pair| pair.b.tag_probe(Tag(2)).is_some());
                let unexpected = pair.b.tag_recv(Tag(2), std::mem::take(&mut room));
                room = pair.wait(unexpected).into_result().unwrap().1;
            });
            assert_eq!(room, b"8 bytes!");
        });
    }
}

#[test]
fn a_short_active_message_allocates_nothing() {
    on("posix", |context| {
        let (mut pair, bytes) = (Pair::new(context), Rc::new(Cell::new(0)));
        let count = Rc::clone(&bytes);
        pair.b.on_am(AmId(0), move |_, message| count.set(message.data().unwrap().len()));
        assert_no_allocation(|| {
            pair.wait(pair.to_b.am_send(AmId(0), b"header", b"8 bytes.")).result.unwrap();
            pair.until(|_| bytes.take() == 8);
        });
    });
}
