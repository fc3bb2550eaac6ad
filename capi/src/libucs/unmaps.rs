//! `libucm`: how a program reports its unmaps, so that registrations can be cached.
#![allow(unsafe_code)]

use std::{
    ptr,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use ucp::raw;

use crate::abi::*;

const EVENT_VM_UNMAPPED: c_int = 1 << 17;

/// The page that a test is unmapping, until that is reported.
static PROBE: AtomicUsize = AtomicUsize::new(0);

/// The program promises to report `events`. With unmaps among them, registrations are cached.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucm_set_external_event(events: c_int) {
    if events & EVENT_VM_UNMAPPED != 0 {
        // SAFETY: this call is that promise.
        unsafe { raw::trust_unmap_reports() };
    }
}

/// Reports an unmap. It may be called from inside `free`, on any thread.
#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(address: *mut c_void, length: usize) {
    raw::unmapped(address.addr(), length);
    let _unrelated = PROBE.compare_exchange(address.addr(), 0, SeqCst, SeqCst);
}

/// Whether the program reports a page that we unmap.
fn is_unmap_reported() -> bool {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the page is new, and nothing refers to it.
    unsafe {
        let page = libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, flags, -1, 0);
        PROBE.store(page.addr(), SeqCst);
        page != libc::MAP_FAILED && libc::munmap(page, 1) == 0 && PROBE.load(SeqCst) == 0
    }
}

/// Whether the library copes with `events`, of which it knows only unmaps. Without a promise of
/// reports it does, by caching nothing. A promise is put to the test, and forgotten if it is broken.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(events: c_int) -> ucs_status_t {
    if events & EVENT_VM_UNMAPPED != 0 && raw::unmaps_are_reported() && !is_unmap_reported() {
        raw::distrust_unmap_reports();
        say!(
            Warn,
            "the program's hooks do not report munmap, so registrations are no longer cached"
        );
        return UCS_ERR_UNSUPPORTED;
    }
    if events & !EVENT_VM_UNMAPPED == 0 { UCS_OK } else { UCS_ERR_UNSUPPORTED }
}

/// The same, since the library has no hooks of its own.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(events: c_int) -> ucs_status_t {
    ucm_test_events(events)
}
