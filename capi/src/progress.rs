//! Progress, which turns the engine's events into callbacks, and sleeping until there is some.
#![allow(unsafe_code)]

use std::{
    mem,
    os::fd::{AsFd, AsRawFd},
};

use ucp::raw::Event;

use crate::{
    abi::*,
    am_receive, endpoint, listener,
    request::{HEADER, Request},
    status,
};

/// Runs the callbacks and the handlers of a progress call that has done `count` things.
#[inline(never)]
fn report(worker: ucp_worker_h, count: usize) -> c_uint {
    let (count, mut handled) =
        (count + usize::from(worker.inbox.is_due() && am_receive::resume(worker)), None);
    while let Some(event) = worker.raw.next_event(handled.take()) {
        match event {
            // SAFETY: every request among the events is one of ours, and stays until it is reported.
            Event::Done(request) => unsafe { Request::from_raw(request) }.report(),
            Event::Am(message) => handled = am_receive::arrived(worker, message),
            Event::Failed(failed) => endpoint::failed(&worker, failed.0, &failed.1),
            Event::Connect(call) => listener::called(&worker, call.0, call.1),
            // Only the Rust API asks for these.
            Event::Call(_) | Event::Answer(_) | Event::Unanswered(_) | Event::Reminder => {}
        }
    }
    count as c_uint
}

/// Posts an operation with a request on the stack, and makes progress until it ends.
///
/// # Safety
/// `post` is an entry point on `worker`, given arguments that keep the contract.
pub unsafe fn block(
    worker: ucp_worker_h,
    param: ucp_request_param_t,
    post: impl FnOnce(&ucp_request_param_t) -> ucs_status_ptr_t,
) -> ucs_status_t {
    let mut storage = mem::MaybeUninit::<[u64; HEADER / 8]>::uninit();
    let end = storage.as_mut_ptr().wrapping_add(1).cast();
    let mut status = status::of_pointer(post(&param.stored_at(end)));
    while status == UCS_INPROGRESS {
        // SAFETY: the worker is live, and the storage stays until the request completes.
        unsafe {
            if ucp_worker_progress(worker) == 0 {
                std::thread::yield_now();
            }
            status = Request::from_c(end).status();
        }
    }
    status
}

/// Moves data and runs callbacks. It returns 0 if nothing happened.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    worker.locked(
        #[inline(always)]
        move || match worker.raw.progress() {
            (count, false) if !worker.inbox.is_due() => count as c_uint,
            (count, _) => report(worker, count),
        },
    )
}

/// Gives the descriptor that becomes readable after `ucp_worker_arm` when there is work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_efd(worker: ucp_worker_h, fd: *mut c_int) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { fd.write(worker.signal.as_fd().as_raw_fd()) };
    UCS_OK
}

/// Asks for the descriptor to become readable when there is work. `UCS_ERR_BUSY` means that there
/// is work now: make progress, and ask again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_arm(worker: ucp_worker_h) -> ucs_status_t {
    let _lock = worker.lock();
    if worker.inbox.is_due() {
        return UCS_ERR_BUSY;
    }
    match worker.raw.arm() {
        Ok(true) => UCS_OK,
        Ok(false) => UCS_ERR_BUSY,
        Err(error) => worker.failure(&error),
    }
}

/// Sleeps until there may be work, or until `ucp_worker_signal`. While messages come in quick
/// succession it polls for up to 60 microseconds first, except in `UCS_THREAD_MODE_MULTI`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_wait(worker: ucp_worker_h) -> ucs_status_t {
    if !worker.is_shared() && !worker.inbox.is_due() && worker.raw.linger(None) {
        return UCS_OK;
    }
    // SAFETY: by the contract.
    match unsafe { ucp_worker_arm(worker) } {
        UCS_OK => _ = worker.signal.wait(None),
        UCS_ERR_BUSY => {}
        failure => return failure,
    }
    UCS_OK
}

/// Pauses for a moment in a loop that watches `address`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_wait_mem(_worker: ucp_worker_h, _address: *mut c_void) {
    std::hint::spin_loop();
}

/// Wakes a worker. Any thread may call it, in any thread mode.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_signal(worker: ucp_worker_h) -> ucs_status_t {
    worker.signal.signal();
    UCS_OK
}
