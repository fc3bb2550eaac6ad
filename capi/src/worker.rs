//! Workers: their state on the C side, and their addresses.
//!
//! In `UCS_THREAD_MODE_MULTI` every call holds the worker's lock, also while it runs callbacks,
//! which may call in again. No borrow of a cell here is held across a callback.
#![allow(unsafe_code)]

use std::{
    alloc::Layout,
    cell::{Cell, RefCell},
    collections::BTreeSet,
    ffi::CString,
    sync::Arc,
};

use foldhash::HashMap;
use ucp::raw::{self, EndpointId, ListenerId, Pool, Signal};
use ucs::{
    Error, Result, Status,
    engine::{BiasedGuard, BiasedLock},
    log::Level,
};

use crate::{
    abi::*,
    convert::{self, Name},
    inbox::Inbox,
    nesting::Nesting,
    status::{self, call, invalid},
};

/// MPICH reads this many bytes of an address, whatever its length.
const ADDRESS_ROOM: usize = 4096;

/// The room that `ucp_request_query` can fill.
const MAX_DESCRIPTION: usize = 128;

/// A pooled request: our `header`, and then the program's part.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    pub init: ucp_request_init_callback_t,
    pub cleanup: ucp_request_cleanup_callback_t,
}

impl Shape {
    pub fn new(
        header: usize,
        size: usize,
        init: ucp_request_init_callback_t,
        cleanup: ucp_request_cleanup_callback_t,
    ) -> Result<Self> {
        let layout = Layout::from_size_align(header.saturating_add(size), 64)
            .map_err(|_| invalid(format!("a request_size of {size} is too large")))?;
        Ok(Self { layout, init, cleanup })
    }
}

pub struct Worker {
    lock: Option<BiasedLock>,
    pub raw: raw::Worker,
    /// Reached without the lock.
    pub signal: Arc<Signal>,
    pub pool: Pool,
    pub shape: Shape,
    /// From `ucp_request_alloc`. They come back as the program's own storage.
    pub lent: RefCell<Vec<*mut c_void>>,
    pub nesting: Nesting,
    pub inbox: Inbox,
    pub endpoints: RefCell<HashMap<EndpointId, ucp_ep_h>>,
    pub listeners: RefCell<HashMap<ListenerId, ucp_listener_h>>,
    pub client_id: u64,
    /// The program has set an error handler, so a failed peer is no news for the log.
    pub handles_errors: Cell<bool>,
    is_kept_awake: Cell<bool>,
    last_logged: RefCell<String>,
    /// Strings that C has been given pointers to.
    strings: RefCell<BTreeSet<CString>>,
    thread_mode: ucs_thread_mode_t,
    pub name: Name,
}

impl Object for ucp_worker {
    type Rust = Worker;
}

impl Worker {
    pub fn new(
        raw: raw::Worker,
        shape: Shape,
        inbox: Inbox,
        thread_mode: ucs_thread_mode_t,
        client_id: u64,
        name: Name,
    ) -> Self {
        let lock = (thread_mode == UCS_THREAD_MODE_MULTI).then(BiasedLock::default);
        let (signal, pool) = (Arc::clone(raw.signal()), Pool::new(shape.layout));
        let (lent, nesting, endpoints, listeners, handles_errors, last_logged, strings) =
            Default::default();
        Self {
            lock,
            raw,
            signal,
            pool,
            shape,
            lent,
            nesting,
            inbox,
            endpoints,
            listeners,
            client_id,
            handles_errors,
            is_kept_awake: Cell::new(false),
            last_logged,
            strings,
            thread_mode,
            name,
        }
    }

    /// Whether several threads may be in it at once.
    pub fn is_shared(&self) -> bool {
        self.lock.is_some()
    }

    #[inline(always)]
    pub fn lock(&self) -> Option<BiasedGuard<'_>> {
        self.lock.as_ref().map(BiasedLock::lock)
    }

    /// Runs `call` under the lock. For the hottest calls: without a lock, nothing is left to do
    /// after it, so no register need be saved.
    #[inline(always)]
    pub fn locked<R>(&self, call: impl FnOnce() -> R) -> R {
        #[cold]
        #[inline(never)]
        fn under<R>(lock: &BiasedLock, call: impl FnOnce() -> R) -> R {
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
            Status::InvalidParam
            | Status::InvalidSetting
            | Status::RemoteAccess
            | Status::Unsupported => Level::Error,
            _ if self.handles_errors.get() => Level::Info,
            _ => Level::Error,
        };
        if *self.last_logged.borrow() != error.cause() {
            self.last_logged.replace(error.cause().into());
            ucs::log::emit(level, format_args!("{error}"));
        }
        status::of(error)
    }

    /// On UCX, the keepalive of an endpoint that handles errors ends every sleep in time. Programs
    /// that go to sleep with nothing left to wait for, as UCXX can, finish only by that.
    pub fn keep_awake(&self) {
        if !self.is_kept_awake.replace(true) {
            self.raw.wake_every(self.raw.context().settings().keepalive_interval);
        }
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
        answer!(attr.max_debug_string, UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING, MAX_DESCRIPTION);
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
