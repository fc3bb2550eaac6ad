//! What every operation shares: reading its options, and deciding what its call returns.
#![allow(unsafe_code)]

use std::{mem, ptr};

use ucp::raw::{Done, Posted, Source, Span, Target, Ticket};
use ucs::Result;

use crate::{
    abi::*,
    datatype::{self, Unpack},
    progress::ucp_worker_progress,
    request::{HEADER, Kind, Request, Start},
    status,
};

/// The options of one call.
#[derive(Clone, Copy)]
pub struct Options {
    param: *const ucp_request_param_t,
    mask: u32,
}

macro_rules! option {
    ($self:ident.$field:ident, $bit:ident) => {
        // SAFETY: the mask names the field.
        if $self.has($bit) { Some(unsafe { (*$self.param).$field }) } else { None }
    };
}

impl Options {
    /// # Safety
    /// `param` and all that its mask names keep the contract, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn new(param: *const ucp_request_param_t) -> Self {
        // SAFETY: every version of the structure starts with the mask.
        Self { param, mask: unsafe { (*param).op_attr_mask } }
    }

    #[inline(always)]
    pub fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    /// The same options, for an operation that must give the program a request.
    pub fn with_request(self) -> Self {
        Self { mask: self.mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..self }
    }

    #[inline(always)]
    pub fn flags(self) -> u32 {
        option!(self.flags, UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0)
    }

    #[inline(always)]
    pub fn datatype(self) -> ucp_datatype_t {
        option!(self.datatype, UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(datatype::BYTES)
    }

    #[inline(always)]
    pub fn reply_buffer(self) -> Option<*mut c_void> {
        option!(self.reply_buffer, UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    /// The length of `count` elements, if they lie in one piece of host memory and none of the
    /// flags in `without` is set.
    #[inline(always)]
    pub fn contiguous(self, count: usize, without: u32) -> Option<usize> {
        if !self.has(without | UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE) {
            return Some(count);
        }
        let memory = option!(self.memory_type, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
        if self.has(without) || memory.is_some_and(crate::memory::is_gpu) {
            return None;
        }
        datatype::contiguous(self.datatype(), count)
    }

    #[inline(always)]
    fn check_memory(self) -> Result<()> {
        option!(self.memory_type, UCP_OP_ATTR_FIELD_MEMORY_TYPE)
            .map_or(Ok(()), crate::memory::check_type)
    }

    /// The bytes to send, if the engine's quick calls may be tried on them.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    pub unsafe fn quick(self, buffer: *const c_void, count: usize) -> Option<Span<'static>> {
        let len = self.contiguous(count, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?;
        // SAFETY: passed on from the caller.
        Some(unsafe { Span::from_raw(buffer.cast(), len) })
    }

    /// Posts an operation that reads a buffer.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    pub unsafe fn send(
        self,
        worker: ucp_worker_h,
        buffer: *const c_void,
        count: usize,
        post: impl FnOnce(Source, Ticket) -> Posted,
    ) -> ucs_status_ptr_t {
        if self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return status::pointer(UCS_ERR_NO_RESOURCE);
        }
        // SAFETY: passed on from the caller.
        let convert = |()| unsafe { datatype::source(self.datatype(), buffer, count) };
        match self.check_memory().and_then(convert) {
            Ok(source) => self.launch(worker, Kind::Plain, None, |ticket| post(source, ticket)),
            Err(error) => self.refuse(worker, Kind::Plain, error),
        }
    }

    /// Posts an operation that fills a buffer. `post` is also told its size in bytes.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    pub unsafe fn receive(
        self,
        worker: ucp_worker_h,
        kind: Kind,
        buffer: *mut c_void,
        count: usize,
        post: impl FnOnce(Target, usize, Ticket) -> Posted,
    ) -> ucs_status_ptr_t {
        // SAFETY: passed on from the caller.
        let convert = |()| unsafe { datatype::target(self.datatype(), buffer, count) };
        match self.check_memory().and_then(convert) {
            Ok((target, len, unpack)) => {
                self.launch(worker, kind, unpack, |ticket| post(target, len, ticket))
            }
            Err(error) => self.refuse(worker, kind, error),
        }
    }

    /// Fails an operation before it is posted. Open MPI looks only at its own request for that.
    #[cold]
    pub fn refuse(self, worker: ucp_worker_h, kind: Kind, error: ucs::Error) -> ucs_status_ptr_t {
        let status = worker.failure(&error);
        self.start(worker, kind, None).retract(status);
        status::pointer(status)
    }

    #[inline(always)]
    pub fn start(self, worker: ucp_worker_h, kind: Kind, unpack: Option<Box<Unpack>>) -> Request {
        // SAFETY: the storage keeps the contract.
        unsafe { Request::start(worker, self.storage(), self.describe(kind, unpack)) }
    }

    /// Starts a request if `post`, which runs none of the program's code, takes its ticket.
    #[inline(always)]
    pub fn start_if(
        self,
        worker: ucp_worker_h,
        kind: Kind,
        post: impl FnOnce(Ticket) -> bool,
    ) -> Option<Request> {
        let storage = self.storage();
        // SAFETY: the storage keeps the contract, and `post` leaves the pool alone.
        unsafe {
            let place = Request::next_place(worker, storage)?;
            post(place.ticket()).then(|| place.occupy(worker, storage, self.describe(kind, None)))
        }
    }

    #[inline(always)]
    fn storage(self) -> Option<*mut c_void> {
        option!(self.request, UCP_OP_ATTR_FIELD_REQUEST)
    }

    #[inline(always)]
    fn describe(self, kind: Kind, unpack: Option<Box<Unpack>>) -> Start {
        let callback = option!(self.cb, UCP_OP_ATTR_FIELD_CALLBACK)
            .unwrap_or(ucp_request_callback_t { send: None });
        let user_data = option!(self.user_data, UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default();
        Start { kind, callback, user_data, unpack }
    }

    /// Posts an operation under a new request, with the worker's lock held.
    #[inline(always)]
    pub fn launch(
        self,
        worker: ucp_worker_h,
        kind: Kind,
        unpack: Option<Box<Unpack>>,
        post: impl FnOnce(Ticket) -> Posted,
    ) -> ucs_status_ptr_t {
        let request = self.start(worker, kind, unpack);
        match post(request.ticket()) {
            Posted::Pending => request.to_c(),
            Posted::Done(done) => self.ended(worker, request, done),
        }
    }

    /// Whether the callback of a receive that has ended would take the stack too far down.
    #[inline(always)]
    pub fn is_too_deep(self, worker: ucp_worker_h) -> bool {
        // SAFETY: every kind of callback is an optional function.
        let callback =
            option!(self.cb, UCP_OP_ATTR_FIELD_CALLBACK).and_then(|cb| unsafe { cb.send });
        callback.is_some()
            && !self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
            && worker.nesting.is_too_deep(|| !worker.queue.is_empty())
    }

    #[inline]
    fn ended(self, worker: ucp_worker_h, request: Request, done: Done) -> ucs_status_ptr_t {
        let status = request.absorb(done);
        if matches!(request.kind(), Kind::Tag(_)) && self.is_too_deep(worker) {
            worker.defer(request, status);
            return request.to_c();
        }
        if self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            if may_call_back_at_once(request.kind()) {
                request.complete(status);
            } else {
                worker.defer(request, status);
            }
            return request.to_c();
        }
        if let Some(out) = option!(self.recv_info, UCP_OP_ATTR_FIELD_RECV_INFO) {
            // SAFETY: the program gave the place for this kind of operation.
            unsafe {
                match request.kind() {
                    Kind::Tag(_) => out.tag_info.write(request.info()),
                    Kind::Bytes | Kind::Stream(_) => out.length.write(request.info().length),
                    _ => {}
                }
            }
        }
        request.retract(status);
        status::pointer(status)
    }
}

/// As in UCX, a tag receive does. The MPIs fill in other requests only after the call returns.
#[inline(always)]
fn may_call_back_at_once(kind: Kind) -> bool {
    /// The upper half of MPICH's mask for `MPI_ANY_SOURCE`. MPICH 5.0 ties such a receive to the
    /// program's request only after the call, and waits for ever if it has been called back by then.
    const MPICH_ANY_SOURCE: u64 = 0xffff_0000;
    matches!(kind, Kind::Tag(want) if want.is_none_or(|want| want.mask >> 32 != MPICH_ANY_SOURCE))
}

impl ucp_request_param_t {
    /// No options.
    #[inline(always)]
    pub fn none() -> Self {
        // SAFETY: zero is a valid value of every field.
        unsafe { mem::zeroed() }
    }

    /// The options of one of the older calls. Their callbacks lack only the last argument, which
    /// in C's calling conventions the caller both places and removes.
    #[inline(always)]
    pub fn older(datatype: ucp_datatype_t, callback: Option<*const ()>, flags: u32) -> Self {
        let mut param = Self::none();
        param.op_attr_mask =
            UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS;
        // SAFETY: the address is null or a function's.
        param.cb.send = unsafe {
            mem::transmute::<*const (), ucp_send_nbx_callback_t>(callback.unwrap_or(ptr::null()))
        };
        (param.datatype, param.flags) = (datatype, flags);
        param
    }

    /// Like [`older`](Self::older), for a callback that is told only the status.
    #[inline(always)]
    pub fn older_send(datatype: ucp_datatype_t, callback: ucp_send_callback_t, flags: u32) -> Self {
        Self::older(datatype, callback.map(|callback| callback as _), flags)
    }

    /// These options, with the program's own storage for the request.
    #[inline(always)]
    pub fn stored_at(self, request: *mut c_void) -> Self {
        Self { op_attr_mask: self.op_attr_mask | UCP_OP_ATTR_FIELD_REQUEST, request, ..self }
    }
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
