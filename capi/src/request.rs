//! Requests, and the pool that they come from.
//!
//! ```text
//! | Header | the program's `request_size` bytes |
//!          ^ what C calls the request
//! ```
//!
//! The program may also supply the storage, by a pointer to its end. Such a request may vanish the
//! moment that its status says it is complete.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    cell::{Cell, RefCell},
    mem::MaybeUninit,
    ptr::{self, NonNull},
    sync::atomic::{
        AtomicI8,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use ucp::raw::{Cancel, Canceled, Done, Ticket, Want, Width};
use ucs::Result;

use crate::{abi::*, convert, datatype::Unpack, status::invalid};

/// The bytes before the pointer that C holds.
pub const HEADER: usize = size_of::<Header>().next_multiple_of(16);
/// The room that `ucp_request_query` can fill.
pub const MAX_DESCRIPTION: usize = 96;

/// What the operation is, as far as its completion cares.
#[derive(Clone, Copy)]
pub enum Kind {
    /// It brings nothing back but a status.
    Plain,
    /// A tag receive. With a `Want`, it can be cancelled.
    Tag(Option<Want>),
    /// A receive of an active message.
    Bytes,
    /// A receive from this endpoint's stream. It ends before the endpoint does.
    Stream(ucp_ep_h),
    /// An atomic whose earlier value goes to this place.
    Fetch(*mut c_void, Width),
}

#[repr(C)]
struct Header {
    /// Stored last with `Release`, for a thread that tests it without the lock.
    status: AtomicI8,
    pooled: Cell<bool>,
    /// The program has let go, so it is in the pool, or returns there when it completes.
    released: Cell<bool>,
    /// A reply must be stored, a datatype finished, or a stream told.
    has_more: bool,
    worker: ucp_worker_h,
    callback: Cell<ucp_request_callback_t>,
    user_data: *mut c_void,
    kind: Kind,
    info: Cell<ucp_tag_recv_info_t>,
    unpack: Cell<Option<Box<Unpack>>>,
    /// The next one in the pool, while it is there.
    next: Cell<MaybeUninit<Option<Request>>>,
}

/// A request that is not in the pool. It is used under its worker's lock, but for its status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Request(NonNull<Header>);

/// What a request is started with.
pub struct Start {
    pub kind: Kind,
    pub callback: ucp_request_callback_t,
    pub user_data: *mut c_void,
    pub unpack: Option<Box<Unpack>>,
}

impl Request {
    /// Starts a request in the program's storage, or else in one from the pool.
    ///
    /// # Safety
    /// [`HEADER`] bytes before `storage` are aligned for a pointer, and ours until completion.
    #[inline(always)]
    pub unsafe fn start(worker: ucp_worker_h, storage: Option<*mut c_void>, start: Start) -> Self {
        // SAFETY: passed on from the caller.
        let place = unsafe { Self::next_place(worker, storage) };
        // SAFETY: it has just been found.
        unsafe { place.unwrap_or_else(|| worker.pool.grow()).occupy(worker, storage, start) }
    }

    /// Where [`start`](Self::start) would put a request, unless the pool has to grow for it.
    ///
    /// # Safety
    /// As for `start`. Only the result's ticket may be used, until it is occupied.
    #[inline(always)]
    pub unsafe fn next_place(worker: ucp_worker_h, storage: Option<*mut c_void>) -> Option<Self> {
        // SAFETY: passed on from the caller.
        storage.map_or(worker.pool.free.get(), |end| Some(unsafe { Self::from_c(end) }))
    }

    /// # Safety
    /// This is the [`next_place`](Self::next_place) for the same `worker` and `storage`.
    #[inline(always)]
    pub unsafe fn occupy(
        self,
        worker: ucp_worker_h,
        storage: Option<*mut c_void>,
        start: Start,
    ) -> Self {
        // SAFETY: there is room for a header, and a request in the pool has its `next`.
        unsafe {
            if storage.is_none() {
                worker.pool.free.set((*self.0.as_ptr()).next.get().assume_init());
            }
            self.0.write(Header {
                status: AtomicI8::new(UCS_INPROGRESS),
                pooled: Cell::new(storage.is_none()),
                released: Cell::new(false),
                has_more: start.unpack.is_some()
                    || matches!(start.kind, Kind::Fetch(..) | Kind::Stream(_)),
                worker,
                callback: Cell::new(start.callback),
                user_data: start.user_data,
                kind: start.kind,
                info: Cell::new(ucp_tag_recv_info_t { sender_tag: 0, length: 0 }),
                unpack: Cell::new(start.unpack),
                next: Cell::new(MaybeUninit::uninit()),
            });
        }
        self
    }

    /// # Safety
    /// `request` is a live request as C knows it.
    #[inline(always)]
    pub unsafe fn from_c(request: *mut c_void) -> Self {
        // SAFETY: the header lies before it.
        Self(unsafe { NonNull::new_unchecked(request.byte_sub(HEADER).cast()) })
    }

    #[inline(always)]
    pub fn to_c(self) -> *mut c_void {
        self.0.as_ptr().wrapping_byte_add(HEADER).cast()
    }

    /// # Safety
    /// The ticket is that of a live request.
    #[inline(always)]
    pub unsafe fn from_ticket(ticket: Ticket) -> Self {
        // SAFETY: so it is not null.
        Self(unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(ticket.0)) })
    }

    #[inline(always)]
    pub fn ticket(self) -> Ticket {
        Ticket(self.0.as_ptr().expose_provenance())
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: the request is live, and changes only through cells.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn status(self) -> ucs_status_t {
        self.header().status.load(Acquire)
    }

    #[inline(always)]
    pub fn info(self) -> ucp_tag_recv_info_t {
        self.header().info.get()
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        self.header().kind
    }

    /// Puts what an operation brought back in its place, and gives its status.
    #[inline(always)]
    pub fn absorb(self, done: Done) -> ucs_status_t {
        let header = self.header();
        header.info.set(ucp_tag_recv_info_t { sender_tag: done.value, length: done.len });
        if done.error.is_none() && done.staged.is_none() && !header.has_more {
            return UCS_OK;
        }
        self.absorb_more(done)
    }

    #[inline(never)]
    fn absorb_more(self, done: Done) -> ucs_status_t {
        let header = self.header();
        let status = match done.error {
            None => UCS_OK,
            // The peer's handler has refused a rendezvous, with a status for the sender.
            Some(error)
                if error.status() == ucs::Status::Rejected && matches!(done.value, 1..=100) =>
            {
                -(done.value as ucs_status_t)
            }
            Some(error) => header.worker.failure(&error),
        };
        if let (Kind::Fetch(reply, width), UCS_OK) = (header.kind, status) {
            // SAFETY: by the contract, the reply buffer holds a word until completion.
            unsafe { crate::atomic::store(reply, width, done.value) };
        }
        if let Kind::Stream(ep) = header.kind {
            crate::stream::receive_has_ended(&ep);
        }
        match header.unpack.take() {
            Some(unpack) => {
                unpack.finish(done.staged.as_deref().map_or(&[], Vec::as_slice), status)
            }
            None => status,
        }
    }

    /// Completes an operation that has brought back nothing but these two.
    #[inline(always)]
    pub fn succeed(self, value: u64, len: usize) {
        let header = self.header();
        header.info.set(ucp_tag_recv_info_t { sender_tag: value, length: len });
        if header.has_more { self.succeed_with_more() } else { self.complete(UCS_OK) }
    }

    #[inline(never)]
    fn succeed_with_more(self) {
        let ucp_tag_recv_info_t { sender_tag: value, length: len } = self.info();
        let done = Done { ticket: self.ticket(), error: None, value, len, staged: None };
        self.complete(self.absorb_more(done));
    }

    /// Marks it complete and then calls back.
    #[inline(always)]
    pub fn complete(self, status: ucs_status_t) {
        let header = self.header();
        // SAFETY: every kind of callback is an optional function.
        if unsafe { header.callback.get().send }.is_some() || header.released.get() {
            return self.complete_and_call(status);
        }
        header.status.store(status, Release);
    }

    #[inline(never)]
    fn complete_and_call(self, status: ucs_status_t) {
        let &Header { worker, user_data, kind, .. } = self.header();
        let (callback, released) = (self.header().callback.get(), self.header().released.get());
        let (request, info, length) =
            (self.to_c(), self.header().info.as_ptr(), self.info().length);
        self.header().status.store(status, Release);
        // SAFETY: the program gave the callback for this kind of operation.
        unsafe {
            match kind {
                Kind::Tag(_) => callback.recv.map(|call| call(request, status, info, user_data)),
                Kind::Bytes | Kind::Stream(_) => {
                    callback.recv_stream.map(|call| call(request, status, length, user_data))
                }
                _ => callback.send.map(|call| call(request, status, user_data)),
            }
        };
        if released {
            worker.pool.give(self);
        }
    }

    /// Ends a request that the program is never handed, though it may look at its own storage.
    #[inline(always)]
    pub fn retract(self, status: ucs_status_t) {
        self.header().status.store(status, Relaxed);
        if self.header().pooled.get() {
            // A stale release of its earlier life must not put it in the pool again.
            self.header().released.set(true);
            self.header().worker.pool.give(self);
        }
    }

    #[inline(always)]
    fn release(self, keep_callback: bool) {
        self.header().worker.locked(
            #[inline(always)]
            move || {
                let header = self.header();
                if self.status() == UCS_INPROGRESS || !header.pooled.get() || header.released.get()
                {
                    return self.release_otherwise(keep_callback);
                }
                header.released.set(true);
                header.worker.pool.give(self);
            },
        )
    }

    /// Releases a request that is pending, not the pool's, or released already.
    #[inline(never)]
    fn release_otherwise(self, keep_callback: bool) {
        let (header, worker) = (self.header(), self.header().worker);
        let pooled = header.pooled.get() || worker.pool.reclaim(self);
        // MPICH 5.0 releases some sends twice, and the pool must not hand one request out twice.
        let pooled = pooled && !header.released.get();
        header.released.set(header.released.get() || pooled);
        if self.status() == UCS_INPROGRESS {
            if !keep_callback {
                header.callback.set(ucp_request_callback_t { send: None });
            }
        } else if pooled {
            worker.pool.give(self);
        }
    }
}

/// The program's part of a pooled request.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: ucp_request_init_callback_t,
    cleanup: ucp_request_cleanup_callback_t,
}

impl Shape {
    pub fn new(
        size: usize,
        init: ucp_request_init_callback_t,
        cleanup: ucp_request_cleanup_callback_t,
    ) -> Result<Self> {
        let layout = Layout::from_size_align(HEADER.saturating_add(size), 64)
            .map_err(|_| invalid(format!("a request_size of {size} is too large")))?;
        Ok(Self { layout, init, cleanup })
    }
}

/// A worker's requests. The program's bytes in them survive reuse.
pub struct Pool {
    shape: Shape,
    /// The first of a list.
    free: Cell<Option<Request>>,
    all: RefCell<Vec<Request>>,
    /// From `ucp_request_alloc`. They come back as the program's own storage.
    lent: RefCell<Vec<Request>>,
}

impl Pool {
    pub fn new(shape: Shape) -> Self {
        Self { shape, free: Cell::new(None), all: RefCell::default(), lent: RefCell::default() }
    }

    #[inline(always)]
    fn give(&self, request: Request) {
        request.header().next.set(MaybeUninit::new(self.free.replace(Some(request))));
    }

    /// Puts a new request first in the list.
    #[cold]
    fn grow(&self) -> Request {
        let layout = self.shape.layout;
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        let request = Request(memory.unwrap_or_else(|| alloc::handle_alloc_error(layout)).cast());
        self.all.borrow_mut().push(request);
        if let Some(init) = self.shape.init {
            // SAFETY: the program gave the function for this.
            unsafe { init(request.to_c()) };
        }
        let next = MaybeUninit::new(self.free.replace(Some(request)));
        // SAFETY: the memory has room for a header.
        unsafe { (&raw mut (*request.0.as_ptr()).next).write(Cell::new(next)) };
        request
    }

    #[cold]
    fn reclaim(&self, request: Request) -> bool {
        let mut lent = self.lent.borrow_mut();
        lent.iter().rposition(|it| *it == request).map(|index| lent.swap_remove(index)).is_some()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.take() {
            // SAFETY: `grow` made it and `start` filled it in, and it dies with its worker.
            unsafe {
                self.shape.cleanup.inspect(|cleanup| cleanup(request.to_c()));
                request.0.drop_in_place();
                alloc::dealloc(request.0.as_ptr().cast(), self.shape.layout);
            }
        }
    }
}

/// Gives storage for `UCP_OP_ATTR_FIELD_REQUEST`, until `ucp_request_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    let _lock = worker.lock();
    let callback = ucp_request_callback_t { send: None };
    let start = Start { kind: Kind::Plain, callback, user_data: ptr::null_mut(), unpack: None };
    // SAFETY: it takes no storage of the program's.
    let request = unsafe { Request::start(worker, None, start) };
    request.header().pooled.set(false);
    request.retract(UCS_OK);
    worker.pool.lent.borrow_mut().push(request);
    request.to_c()
}

/// Lets go of a request. An unfinished operation goes on, without its callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    // SAFETY: by the contract.
    unsafe { Request::from_c(request) }.release(false);
}

/// Lets go of a request. An unfinished operation goes on, and still calls back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: by the contract.
    unsafe { Request::from_c(request) }.release(true);
}

/// Ends a tag receive that has no message yet, calling back at once. Anything else goes on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    let _lock = worker.lock();
    // SAFETY: by the contract.
    let request = unsafe { Request::from_c(request) };
    if let (UCS_INPROGRESS, Kind::Tag(Some(want))) = (request.status(), request.kind())
        && worker.raw.cancel(Cancel::TagRecv(want), request.ticket()) == Canceled::Now
    {
        request.header().unpack.take().map(|unpack| unpack.finish(&[], UCS_ERR_CANCELED));
        request.complete(UCS_ERR_CANCELED);
    }
}

/// `UCS_INPROGRESS`, or how the operation ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { Request::from_c(request) }.status()
}

/// Whether the operation has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: by the contract.
    c_int::from(unsafe { Request::from_c(request) }.status() != UCS_INPROGRESS)
}

/// Like `ucp_request_check_status`, and fills in `info` for a tag receive that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        let request = Request::from_c(request);
        let status = request.status();
        if status != UCS_INPROGRESS && !info.is_null() && matches!(request.kind(), Kind::Tag(_)) {
            info.write(request.info());
        }
        status
    }
}

/// The same as `ucp_request_test`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { ucp_request_test(request, info) }
}

/// Like `ucp_request_check_status`, and gives the length of a stream receive that has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        let request = Request::from_c(request);
        let status = request.status();
        if status != UCS_INPROGRESS {
            length_p.write(request.info().length);
        }
        status
    }
}

/// Tells facts about a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    crate::status::call("ucp_request_query", || unsafe {
        let request = Request::from_c(request);
        answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, request.status());
        answer!(attr.mem_type, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, UCS_MEMORY_TYPE_HOST);
        if let Some(room) = flagged!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = flagged!(attr.debug_string_size, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let text = match request.kind() {
                Kind::Tag(Some(Want { tag, mask })) => {
                    format!("receive of tag {tag:#x} under mask {mask:#x}")
                }
                Kind::Tag(None) => "receive of a probed message".into(),
                Kind::Bytes => "receive of an active message".into(),
                Kind::Stream(_) => "receive from a stream".into(),
                Kind::Fetch(..) => "fetching atomic".into(),
                Kind::Plain => "send, transfer, flush or close".into(),
            };
            convert::write_string(&text, room, crate::status::required(size, "debug_string_size")?);
        }
        Ok(())
    })
}
