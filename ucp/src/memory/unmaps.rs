//! The host program's reports of unmapped memory, without which no registration is cached.
//!
//! Reports come from any thread, even from inside `free`, so they only write to a fixed ring.
//! Each cache reads what is new before a lookup, and forgets everything if it has missed any.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

const SLOTS: usize = 256;

/// `number` is 0 while the slot is being written, and then one more than the report's number.
struct Slot {
    number: AtomicUsize,
    start: AtomicUsize,
    end: AtomicUsize,
}

static REPORTED: AtomicBool = AtomicBool::new(false);
static COUNT: AtomicUsize = AtomicUsize::new(0);
static RING: [Slot; SLOTS] = [const {
    Slot { number: AtomicUsize::new(0), start: AtomicUsize::new(0), end: AtomicUsize::new(0) }
}; SLOTS];

/// Turns the registration cache on for connections made afterwards.
///
/// # Safety
/// From now on, every range that this process unmaps or moves is passed to [`unmapped`] first.
/// Otherwise a device could write to pages that have come to hold something else.
#[allow(unsafe_code)] // The declaration only.
pub unsafe fn trust_unmap_reports() {
    REPORTED.store(true, SeqCst);
}

/// Turns the registration cache off: the reports have proved incomplete.
pub fn distrust_unmap_reports() {
    REPORTED.store(false, SeqCst);
}

/// Whether the program has promised to report its unmaps.
pub fn are_reported() -> bool {
    REPORTED.load(SeqCst)
}

/// Reports that `len` bytes at `address` are being unmapped. It neither allocates nor locks.
pub fn unmapped(address: usize, len: usize) {
    let number = COUNT.fetch_add(1, SeqCst);
    let slot = &RING[number % SLOTS];
    slot.number.store(0, SeqCst);
    slot.start.store(address, SeqCst);
    slot.end.store(address.saturating_add(len), SeqCst);
    slot.number.store(number + 1, SeqCst);
}

/// Passes each range reported since `seen` to `forget`, or all of memory if one cannot be read.
pub(super) fn replay(seen: &mut usize, mut forget: impl FnMut(Range<usize>)) {
    let count = COUNT.load(SeqCst);
    for number in std::mem::replace(seen, count)..count {
        let slot = &RING[number % SLOTS];
        let written = slot.number.load(SeqCst) == number + 1;
        let range = slot.start.load(SeqCst)..slot.end.load(SeqCst);
        if !written || COUNT.load(SeqCst) - number > SLOTS {
            return forget(0..usize::MAX);
        }
        forget(range);
    }
}
