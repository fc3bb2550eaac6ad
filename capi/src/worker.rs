//! Workers: their state on the C side, their life, and their addresses.
//!
//! In `UCS_THREAD_MODE_MULTI` every call holds the worker's lock, also while it runs callbacks,
//! which may call in again. No borrow of a cell here is held across a callback.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    ffi::CString,
    io,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
};

use foldhash::HashMap;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use ucp::raw::{self, EndpointId, ListenerId, Signal};
use ucs::{Error, Result, Status, log::Level};

use crate::{
    abi::*,
    am_receive::Inbox,
    convert::{self, Name},
    nesting::Nesting,
    progress::Queue,
    request::{self, Pool},
    status::{self, call, invalid},
};

/// MPICH reads this many bytes of an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

pub struct Worker {
    lock: Option<ReentrantMutex<()>>,
    pub raw: raw::Worker,
    /// Reached without the lock.
    pub signal: Arc<Signal>,
    pub pool: Pool,
    pub queue: Queue,
    pub nesting: Nesting,
    pub inbox: Inbox,
    pub endpoints: RefCell<HashMap<EndpointId, ucp_ep_h>>,
    pub listeners: RefCell<HashMap<ListenerId, ucp_listener_h>>,
    pub client_id: u64,
    /// The program has set an error handler, so a failed peer is no news for the log.
    pub handles_errors: Cell<bool>,
    last_logged: RefCell<String>,
    /// Strings that C has been given pointers to.
    strings: RefCell<BTreeSet<CString>>,
    thread_mode: ucs_thread_mode_t,
    pub name: Name,
}

impl Worker {
    /// Whether several threads may be in it at once.
    pub fn is_shared(&self) -> bool {
        self.lock.is_some()
    }

    #[inline(always)]
    pub fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        self.lock.as_ref().map(ReentrantMutex::lock)
    }

    /// Runs `call` under the lock. For the hottest calls: without a lock, nothing is left to do
    /// after it, so no register need be saved.
    #[inline(always)]
    pub fn locked<R>(&self, call: impl FnOnce() -> R) -> R {
        #[cold]
        #[inline(never)]
        fn under<R>(lock: &ReentrantMutex<()>, call: impl FnOnce() -> R) -> R {
            let _guard = lock.lock();
            call()
        }
        match &self.lock {
            None => call(),
            // A closure of its own keeps the other arm's captures out of memory.
            #[allow(clippy::redundant_closure)]
            Some(lock) => under(lock, move || call()),
        }
    }

    /// The status of a failed operation. Its cause is logged, but not once for every operation.
    #[cold]
    pub fn failure(&self, error: &Error) -> ucs_status_t {
        let level = match error.status() {
            Status::Canceled | Status::Truncated => Level::Debug,
            Status::InvalidParam | Status::RemoteAccess | Status::Unsupported => Level::Error,
            _ if self.handles_errors.get() => Level::Info,
            _ => Level::Error,
        };
        if *self.last_logged.borrow() != error.cause() {
            self.last_logged.replace(error.cause().into());
            ucs::log::emit(level, format_args!("{error}"));
        }
        status::of(error)
    }

    /// `text` as a C string that lives as long as the worker.
    pub fn intern(&self, text: &str) -> *const c_char {
        let (text, mut strings) =
            (CString::new(text).unwrap_or_default(), self.strings.borrow_mut());
        strings.insert(text.clone());
        strings.get(&text).map_or(c"".as_ptr(), |kept| kept.as_ptr())
    }

    fn address(&self, net_only: bool) -> Result<(*mut ucp_address_t, usize)> {
        let _lock = self.lock();
        let address = self.raw.address(net_only)?;
        Ok((convert::allocated(&address, ADDRESS_ROOM)?.cast(), address.len()))
    }
}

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
        if is_under_mpi() {
            raw.always_wait()?;
        }
        if let Some(set) = flagged!(params.event_fd, UCP_WORKER_PARAM_FIELD_EVENT_FD) {
            let events = flagged!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let user_data = flagged!(params.user_data, UCP_WORKER_PARAM_FIELD_USER_DATA);
            watch(raw.signal(), set, events, user_data.unwrap_or_default())?;
        }
        let unique = format!("{:#x}", raw.info()?.id);
        worker_p.write(Handle::new(Worker {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            signal: Arc::clone(raw.signal()),
            raw,
            pool: Pool::new(context.requests),
            queue: Queue::default(),
            nesting: Nesting::default(),
            inbox,
            endpoints: RefCell::default(),
            listeners: RefCell::default(),
            client_id: flagged!(params.client_id, UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            handles_errors: Cell::new(false),
            last_logged: RefCell::default(),
            strings: RefCell::default(),
            thread_mode,
            name: convert::name(flagged!(params.name, UCP_WORKER_PARAM_FIELD_NAME), &unique),
        }));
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
    drop(worker.raw.shutdown());
    // SAFETY: by the contract, this is the last use of the worker and of all that it made.
    unsafe {
        worker.endpoints.take().into_values().for_each(|ep| drop(ep.take()));
        worker.listeners.take().into_values().for_each(|listener| drop(listener.take()));
        drop(worker.take());
    }
}

/// Tells facts about a worker. Release the address with `ucp_worker_release_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_worker_query", || unsafe {
        answer!(attr.thread_mode, UCP_WORKER_ATTR_FIELD_THREAD_MODE, worker.thread_mode);
        answer!(attr.max_am_header, UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER, raw::MAX_AM_HEADER);
        answer!(attr.name, UCP_WORKER_ATTR_FIELD_NAME, worker.name);
        answer!(
            attr.max_debug_string,
            UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING,
            request::MAX_DESCRIPTION
        );
        if (*attr).field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
            let flags = flagged!(attr.address_flags, UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS);
            let net_only = flags.is_some_and(|flags| flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY != 0);
            ((*attr).address, (*attr).address_length) = worker.address(net_only)?;
        }
        Ok(())
    })
}

/// Gives a worker's address. Whoever has it can connect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_worker_get_address", || unsafe {
        (*address_p, *address_length_p) = worker.address(false)?;
        Ok(())
    })
}

/// Frees an address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(
    _worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    // SAFETY: it came from `convert::allocated`.
    unsafe { libc::free(address.cast()) }
}

/// Tells which worker an address belongs to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_worker_address_query", || unsafe {
        let id = raw::worker_id(convert::packed(address.cast())?)?;
        answer!(attr.worker_uid, UCP_WORKER_ADDRESS_ATTR_FIELD_UID, id);
        Ok(())
    })
}
