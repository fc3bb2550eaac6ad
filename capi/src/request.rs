//! Requests: the engine's own, with what C adds to it.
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
    cell::Cell,
    ptr::{self, NonNull},
};

use ucp::{
    MemoryKind,
    raw::{self, Canceled, Done, Extras, Posted, Ticket, Want, Width},
};

use crate::{
    abi::*,
    convert,
    datatype::{self, Started},
    endpoint::Endpoint,
    place::{self, Word},
    status::{call, required},
    worker::Shape,
};

/// The bytes before the pointer that C holds.
pub const HEADER: usize = size_of::<Header>().next_multiple_of(16);

const _: () = assert!(raw::Request::OK == UCS_OK && raw::Request::PENDING == UCS_INPROGRESS);

/// What the operation is, as far as its completion cares.
#[derive(Clone, Copy)]
pub enum Kind {
    /// It brings nothing back but a status.
    Plain,
    /// A tag receive, which without a `Want` has its message from a probe.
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
    core: raw::Request,
    own: Own,
}

struct Own {
    /// It is the pool's, and the program has not let go of it.
    is_held: Cell<bool>,
    /// The program has let go of it, and it returns to the pool when it is reported.
    is_released: Cell<bool>,
    /// Its final status, unless there is something to [absorb](Request::absorb) first.
    outcome: Cell<ucs_status_t>,
    /// Its buffer, for `ucp_request_query`.
    memory: Cell<MemoryKind>,
    len: Cell<usize>,
    worker: ucp_worker_h,
    callback: Cell<ucp_request_callback_t>,
    user_data: *mut c_void,
    datatype: Cell<Started>,
    kind: Kind,
}

/// A request that is not in the pool. It is used under its worker's lock, but for its status.
#[derive(Clone, Copy)]
pub struct Request(NonNull<Header>);

/// What a request is started with.
pub struct Start {
    pub kind: Kind,
    pub callback: ucp_request_callback_t,
    pub user_data: *mut c_void,
    pub datatype: Started,
}

impl Request {
    /// Starts a request in the program's storage, or else in one from the pool.
    ///
    /// # Safety
    /// [`HEADER`] bytes before `storage` are aligned for a pointer, and ours until completion.
    #[inline(always)]
    pub unsafe fn start(worker: ucp_worker_h, storage: Option<*mut c_void>, start: Start) -> Self {
        // SAFETY: passed on from the caller, and the program gave `init` for a new request.
        unsafe {
            let init = |it| _ = worker.shape.init.map(|init| init(Self::from_raw(it).to_c()));
            let request = storage
                .map_or_else(|| Self::from_raw(worker.pool.take(init)), |end| Self::from_c(end));
            request.occupy(worker, storage.is_none(), start)
        }
    }

    /// The same, unless the pool would have to grow, which runs the program's code.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(always)]
    pub unsafe fn try_start(
        worker: ucp_worker_h,
        storage: Option<*mut c_void>,
        start: Start,
    ) -> Option<Self> {
        // SAFETY: passed on from the caller.
        unsafe {
            let request = match storage {
                Some(end) => Self::from_c(end),
                None => Self::from_raw(worker.pool.take_free()?),
            };
            Some(request.occupy(worker, storage.is_none(), start))
        }
    }

    /// # Safety
    /// There is room for a header, which nothing else uses.
    #[inline(always)]
    unsafe fn occupy(self, worker: ucp_worker_h, is_held: bool, start: Start) -> Self {
        let Start { kind, callback, user_data, datatype } = start;
        let has_more = datatype.is_some() || matches!(kind, Kind::Fetch(..) | Kind::Stream(_));
        // SAFETY: passed on from the caller, and every kind of callback is an optional function.
        unsafe {
            raw::Request::start(self.0.cast(), has_more || callback.send.is_some());
            (&raw mut (*self.0.as_ptr()).own).write(Own {
                is_held: Cell::new(is_held),
                is_released: Cell::new(false),
                outcome: Cell::new(if has_more { UCS_INPROGRESS } else { UCS_OK }),
                memory: Cell::new(MemoryKind::Host),
                len: Cell::new(0),
                worker,
                callback: Cell::new(callback),
                user_data,
                datatype: Cell::new(datatype),
                kind,
            });
        }
        self
    }

    /// # Safety
    /// `request` is a live request as C knows it.
    #[inline]
    pub unsafe fn from_c(request: *mut c_void) -> Self {
        // SAFETY: the header lies before it.
        Self(unsafe { NonNull::new_unchecked(request.byte_sub(HEADER).cast()) })
    }

    /// # Safety
    /// It is the core of a live request.
    #[inline]
    pub unsafe fn from_raw(core: NonNull<raw::Request>) -> Self {
        Self(core.cast())
    }

    #[inline]
    pub fn to_c(self) -> *mut c_void {
        self.0.as_ptr().wrapping_byte_add(HEADER).cast()
    }

    /// # Safety
    /// The engine does not hold it.
    #[inline]
    pub unsafe fn ticket(self) -> Ticket {
        // SAFETY: it stays until it has ended, and only its status is read meanwhile.
        unsafe { Ticket::new(self.0.cast()) }
    }

    #[inline]
    fn core(&self) -> &raw::Request {
        // SAFETY: the request is live, and changes only through cells.
        unsafe { &self.0.as_ref().core }
    }

    #[inline]
    fn own(&self) -> &Own {
        // SAFETY: as above.
        unsafe { &self.0.as_ref().own }
    }

    #[inline]
    pub fn status(self) -> ucs_status_t {
        self.core().status()
    }

    #[inline]
    pub fn info(self) -> ucp_tag_recv_info_t {
        let [sender_tag, length] = self.core().result().get();
        ucp_tag_recv_info_t { sender_tag, length: length as usize }
    }

    #[inline]
    pub fn kind(self) -> Kind {
        self.own().kind
    }

    /// Notes its buffer's length and memory.
    #[inline(always)]
    pub fn set_buffer(self, len: usize, memory: MemoryKind) {
        self.own().len.set(len);
        self.own().memory.set(memory);
    }

    /// What it is, in words. UCXX's tests look for those of UCX in the length and in a stream's receive.
    fn description(self) -> String {
        let (len, memory) = (self.own().len.get(), self.own().memory.get());
        let buffer = format!("length {len} in {memory} memory");
        match self.kind() {
            Kind::Tag(Some(Want { tag, mask })) => {
                format!("receive of tag {tag:#x} under mask {mask:#x}, {buffer}")
            }
            Kind::Tag(None) => format!("receive of a probed message, {buffer}"),
            Kind::Bytes => format!("receive of an active message, {buffer}"),
            Kind::Stream(_) => {
                format!("receive from a stream, {buffer}, no debug info beyond that")
            }
            Kind::Fetch(..) => "fetching atomic".into(),
            Kind::Plain if len == 0 => "flush, close, atomic, SGL or empty send".into(),
            Kind::Plain => format!("send, put or get, {buffer}"),
        }
    }

    /// Room for its owner's use, as long as the engine does not hold it.
    pub fn result(&self) -> &Cell<[u64; 2]> {
        self.core().result()
    }

    /// For a request that stands for several operations, one of which has ended with `status`.
    pub fn keep_first_failure(self, status: ucs_status_t) {
        self.own().outcome.update(|first| if first == UCS_OK { status } else { first });
    }

    /// Gives it the result of a call that has failed.
    #[cold]
    pub fn fail(self, error: ucs::Error) {
        self.core().store(Done::new(Some(error)));
    }

    /// Puts what an operation has brought back in its place, once, and gives its status.
    #[inline]
    pub fn absorb(self) -> ucs_status_t {
        match self.own().outcome.get() {
            outcome if outcome != UCS_INPROGRESS && !self.core().has_extras() => outcome,
            _ => self.absorb_more(),
        }
    }

    #[inline(never)]
    fn absorb_more(self) -> ucs_status_t {
        let own = self.own();
        let Done { value, extras, .. } = self.core().take();
        let mut status = match extras.map(|extras| *extras) {
            Some(Extras { error: Some(error), .. }) => match (error.status(), value) {
                // The peer's handler has refused a rendezvous, with a status for the sender.
                (ucs::Status::Rejected, 1..=100) => -(value as ucs_status_t),
                _ => own.worker.failure(&error),
            },
            _ => UCS_OK,
        };
        // SAFETY: by the contract a reply buffer holds a word until completion, and the engine has
        // let go of the datatype.
        unsafe {
            match own.kind {
                Kind::Fetch(at, width) if status == UCS_OK => {
                    if let Err(error) = (Word { at, width }).store(own.worker.raw.context(), value)
                    {
                        status = own.worker.failure(&error);
                    }
                }
                Kind::Stream(ep) => Endpoint::receive_has_ended(&ep),
                _ => {}
            }
            status = own.datatype.take().map_or(status, |it| datatype::finish(it, status));
        }
        own.outcome.set(status);
        status
    }

    /// Marks a request that has ended as complete, and then calls back.
    #[inline(never)]
    pub fn report(self) {
        let (status, own) = (self.absorb(), self.own());
        let &Own { worker, user_data, kind, .. } = own;
        let (callback, is_released) = (own.callback.get(), own.is_released.get());
        // The callback may free the request, and post another in its place.
        let (request, mut info) = (self.to_c(), self.info());
        self.core().set_status(status);
        // SAFETY: the program gave the callback for this kind of operation.
        unsafe {
            match kind {
                Kind::Tag(_) => {
                    callback.recv.map(|call| call(request, status, &raw mut info, user_data))
                }
                Kind::Bytes | Kind::Stream(_) => {
                    callback.recv_stream.map(|call| call(request, status, info.length, user_data))
                }
                _ => callback.send.map(|call| call(request, status, user_data)),
            };
            if is_released {
                worker.pool.give(self.0.cast());
            }
        }
    }

    /// Has a progress call report a request that has ended within its own call.
    #[inline(never)]
    pub fn report_later(self) {
        self.core().set_status(UCS_INPROGRESS);
        // SAFETY: the engine has let go of it.
        if self.own().worker.raw.report_later(unsafe { self.ticket() }) == Posted::Done {
            self.report();
        }
    }

    /// Ends a request that the program is never handed, though it may look at its own storage.
    #[inline]
    pub fn retract(self, status: ucs_status_t) {
        self.core().set_status(status);
        self.give_back();
    }

    /// MPICH 5.0 releases some sends twice, and the pool must not hand one request out twice.
    #[inline]
    fn give_back(self) {
        if self.own().is_held.replace(false) {
            // SAFETY: it is the pool's, and has ended.
            unsafe { self.own().worker.pool.give(self.0.cast()) };
        }
    }

    #[inline(always)]
    fn release(self, keeps_callback: bool) {
        self.own().worker.locked(
            #[inline(always)]
            move || match self.status() != UCS_INPROGRESS && self.own().is_held.get() {
                true => self.give_back(),
                false => self.release_otherwise(keeps_callback),
            },
        )
    }

    /// Releases a request that is pending, not the pool's, or released already.
    #[inline(never)]
    fn release_otherwise(self, keeps_callback: bool) {
        let (own, worker) = (self.own(), self.own().worker);
        let lent = worker.lent.borrow().iter().rposition(|it| *it == self.to_c());
        if let Some(place) = lent {
            worker.lent.borrow_mut().swap_remove(place);
            own.is_held.set(true);
        }
        if self.status() != UCS_INPROGRESS || !worker.raw.watch(self.core()) {
            return self.give_back();
        } else if !keeps_callback {
            own.callback.set(ucp_request_callback_t { send: None });
        }
        own.is_released.update(|is_released| own.is_held.take() || is_released);
    }

    /// For a request of the pool of a worker that ends.
    pub fn clean_up(self, shape: Shape) {
        // SAFETY: the program gave the function for this. A datatype's own state is left alone.
        unsafe {
            if let Some(cleanup) = shape.cleanup {
                cleanup(self.to_c());
            }
            if let Some(started) = self.own().datatype.take() {
                drop(Box::from_raw(started.as_ptr()));
            }
        }
    }
}

/// Gives storage for `UCP_OP_ATTR_FIELD_REQUEST`, until `ucp_request_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    let _lock = worker.lock();
    let callback = ucp_request_callback_t { send: None };
    let start = Start { kind: Kind::Plain, callback, user_data: ptr::null_mut(), datatype: None };
    // SAFETY: it takes no storage of the program's.
    let request = unsafe { Request::start(worker, None, start) };
    request.own().is_held.set(false);
    request.retract(UCS_OK);
    worker.lent.borrow_mut().push(request.to_c());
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
    // SAFETY: by the contract, and it is cancelled on the worker that it names.
    unsafe {
        let request = Request::from_c(request);
        if request.status() == UCS_INPROGRESS
            && request.own().worker.raw.cancel(request.0.cast(), true) == Canceled::Now
        {
            request.fail(raw::canceled());
            request.report();
        }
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
    call("ucp_request_query", || unsafe {
        let request = Request::from_c(request);
        answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, request.status());
        let memory_type = place::type_of(request.own().memory.get());
        answer!(attr.mem_type, UCP_REQUEST_ATTR_FIELD_MEM_TYPE, memory_type);
        if let Some(room) = flagged!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = flagged!(attr.debug_string_size, UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            convert::write_string(
                request.description(),
                room,
                required(size, "debug_string_size")?,
            );
        }
        Ok(())
    })
}
