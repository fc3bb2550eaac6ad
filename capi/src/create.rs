//! Making and destroying workers.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use ucp::raw::{self, Signal};
use ucs::{Error, Result};

use crate::{
    abi::*,
    convert,
    inbox::Inbox,
    request::Request,
    status::{call, invalid},
    worker::Worker,
};

/// Adds a worker's descriptor to the program's own epoll set.
fn watch(signal: &Signal, set: c_int, events: c_uint, user_data: *mut c_void) -> Result<()> {
    let edge = if events & UCP_WAKEUP_EDGE != 0 { libc::EPOLLET } else { 0 };
    let mut event =
        libc::epoll_event { events: (libc::EPOLLIN | edge) as u32, u64: user_data as u64 };
    // SAFETY: the kernel checks both descriptors.
    match unsafe {
        libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, signal.as_fd().as_raw_fd(), &mut event)
    } {
        0 => Ok(()),
        _ => Err(Error::os("add to the epoll set in event_fd", io::Error::last_os_error())),
    }
}

/// Whether this library runs under an MPI. That makes progress only while it waits, and may wait
/// for its own shared memory or its launcher with no request open.
fn is_under_mpi() -> bool {
    // SAFETY: the name is a C string, and the symbol is not used.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"PMPI_Init".as_ptr()) }.is_null()
}

/// Makes a worker, in exactly the thread mode asked for.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_worker_create", || unsafe {
        let thread_mode = flagged!(params.thread_mode, UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode >= UCS_THREAD_MODE_LAST {
            return Err(invalid(format!("{thread_mode} is not a thread mode")));
        }
        let inbox = Inbox::new(
            flagged!(params.am_alignment, UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1),
        )?;
        let raw = raw::Worker::new(&context.inner)?;
        // NIXL frees all of a transfer's requests but the last, and takes the flush's word.
        raw.repeat_faults();
        if is_under_mpi() {
            raw.always_wait();
        }
        if let Some(set) = flagged!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD) {
            let events = flagged!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let user_data = flagged!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA);
            watch(raw.signal(), set, events, user_data.unwrap_or_default())?;
        }
        let unique = format!("{:#x}", raw.info()?.id);
        let name = convert::name(flagged!(params.name, UCP_WORKER_PARAM_FIELD_NAME), &unique);
        raw.describe(Some(convert::text(&name)), context.tag_sender_mask);
        let client_id = flagged!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0);
        worker_p.write(Handle::new(Worker::new(
            raw,
            context.requests,
            inbox,
            thread_mode,
            client_id,
            name,
        )));
        Ok(())
    })
}

/// Waits until what was sent has reached each peer's host, then frees the worker with its
/// endpoints, listeners and requests. Unfinished operations get no callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    if worker.is_null() {
        return;
    }
    // By now both MPIs have taken down what their callbacks and datatypes would touch.
    drop(worker.raw.shutdown(false));
    // SAFETY: by the contract, this is the last use of the worker and of all that it made.
    unsafe {
        worker.endpoints.take().into_values().for_each(|ep| drop(ep.take()));
        worker.listeners.take().into_values().for_each(|listener| drop(listener.take()));
        worker.pool.all().into_iter().for_each(|it| Request::from_raw(it).clean_up(worker.shape));
        drop(worker.take());
    }
}
