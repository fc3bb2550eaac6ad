//! What every operation shares: reading its options, and deciding what its call returns.
#![allow(unsafe_code)]

use std::{mem, ptr};

use ucp::{
    MemoryKind,
    raw::{Label, Posted, Source, Span, SpanMut, Target, Ticket},
};
use ucs::{Result, Status};

use crate::{
    abi::*,
    datatype::{self, Buffer, Started},
    place::{self, Hints},
    request::{Kind, Request, Start},
    status,
};

/// The longest GPU buffer that is copied to the host for a send that must end within its call.
const MAX_FORCED_FROM_GPU: usize = 8 << 10;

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

    #[inline(always)]
    pub fn memory_type(self) -> Option<ucs_memory_type_t> {
        option!(self.memory_type, UCP_OP_ATTR_FIELD_MEMORY_TYPE)
    }

    /// The peer's side of a scattered access: its datatype, its descriptor, and the count if given.
    pub fn remote(self) -> Option<(ucp_datatype_t, *const c_void, Option<usize>)> {
        Some((
            option!(self.remote_datatype, UCP_OP_ATTR_FIELD_REMOTE_DATATYPE)?,
            option!(self.remote, UCP_OP_ATTR_FIELD_REMOTE)?,
            option!(self.remote_count, UCP_OP_ATTR_FIELD_REMOTE_COUNT),
        ))
    }

    /// The length of `count` elements, if they lie in one piece that is surely host memory, and none
    /// of the flags in `without` is set.
    #[inline(always)]
    pub fn contiguous(self, buffer: *const c_void, count: usize, without: u32) -> Option<usize> {
        self.contiguous_if(count, without, |stated| place::is_surely_host(buffer, stated))
    }

    /// The same with another test for host memory, which is given the stated type.
    #[inline(always)]
    pub fn contiguous_if(
        self,
        count: usize,
        without: u32,
        is_host: impl Fn(Option<ucs_memory_type_t>) -> bool,
    ) -> Option<usize> {
        if !self.has(without | UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE) {
            return is_host(None).then_some(count);
        }
        if self.has(without) || !is_host(self.memory_type()) {
            return None;
        }
        datatype::contiguous(self.datatype(), count)
    }

    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    unsafe fn find<'a>(self, buffer: (*const c_void, usize)) -> Result<Buffer<'a>> {
        let memh = option!(self.memh, UCP_OP_ATTR_FIELD_MEMH);
        let hints = Hints { memory_type: self.memory_type(), memh };
        // SAFETY: passed on from the caller.
        unsafe { Buffer::find(self.datatype(), buffer, hints) }
    }

    /// The bytes to send, if they may leave without a request.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    pub unsafe fn span(self, buffer: *const c_void, count: usize) -> Option<Span<'static>> {
        let len = self.contiguous(buffer, count, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?;
        // SAFETY: passed on from the caller.
        Some(unsafe { Span::from_raw(buffer.cast(), len) })
    }

    /// Posts an operation that reads a buffer. `now` takes host bytes without a request if it can,
    /// and is told whether the program will try again, as with `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL`.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    pub unsafe fn send(
        self,
        worker: ucp_worker_h,
        (buffer, count): (*const c_void, usize),
        now: impl FnOnce(Span<'_>, bool) -> Result<bool>,
        post: impl FnOnce(Source, Ticket) -> Result<Posted>,
    ) -> ucs_status_ptr_t {
        let Some(len) = self.contiguous(buffer, count, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) else {
            // SAFETY: passed on from the caller.
            return unsafe { self.send_any(worker, (buffer, count), now, post) };
        };
        // SAFETY: as above.
        let source = Source::span(unsafe { Span::from_raw(buffer.cast(), len) });
        self.launch(
            worker,
            Kind::Plain,
            None,
            #[inline(always)]
            |ticket| post(source, noting(ticket, len, MemoryKind::Host)),
        )
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn send_any(
        self,
        worker: ucp_worker_h,
        (buffer, count): (*const c_void, usize),
        now: impl FnOnce(Span<'_>, bool) -> Result<bool>,
        post: impl FnOnce(Source, Ticket) -> Result<Posted>,
    ) -> ucs_status_ptr_t {
        let (context, is_forced) =
            (worker.raw.context(), self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
        // SAFETY: passed on from the caller.
        let attempt = || unsafe {
            let found = self.find((buffer, count))?;
            let memory = found.kind();
            let len = found.contiguous().filter(|_| !self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
            let has_left = match len {
                Some(len) if memory == MemoryKind::Host => {
                    now(Span::from_raw(buffer.cast(), len), is_forced)?
                }
                Some(..=MAX_FORCED_FROM_GPU) if is_forced => {
                    let bytes = found.source(context)?.0.to_vec()?;
                    return now(bytes[..].into(), true).map(at_once);
                }
                _ => false,
            };
            if has_left || is_forced {
                return Ok(at_once(has_left));
            }
            let (source, started) = found.source(context)?;
            let len = source.len();
            Ok(self
                .launch(worker, Kind::Plain, started, |it| post(source, noting(it, len, memory))))
        };
        attempt().unwrap_or_else(|error| match error.status() {
            Status::ExceedsLimit if is_forced => at_once(false),
            _ => self.refuse(worker, Kind::Plain, error),
        })
    }

    /// Posts an operation that fills a buffer. Its `kind` is made where it is used, since a copy
    /// of a fresh one would stall the processor.
    ///
    /// # Safety
    /// The buffer keeps the contract.
    #[inline(always)]
    pub unsafe fn receive(
        self,
        worker: ucp_worker_h,
        kind: impl Fn() -> Kind,
        (buffer, count): (*mut c_void, usize),
        post: impl FnOnce(Target, Ticket) -> Result<Posted>,
    ) -> ucs_status_ptr_t {
        let Some(len) = self.contiguous(buffer, count, 0) else {
            // SAFETY: passed on from the caller.
            return unsafe { self.receive_any(worker, kind(), (buffer, count), post) };
        };
        // SAFETY: as above.
        let target = Target::span(unsafe { SpanMut::from_raw(buffer.cast(), len) });
        self.launch(
            worker,
            kind(),
            None,
            #[inline(always)]
            |ticket| post(target, noting(ticket, len, MemoryKind::Host)),
        )
    }

    /// # Safety
    /// As for [`receive`](Self::receive).
    #[inline(never)]
    unsafe fn receive_any(
        self,
        worker: ucp_worker_h,
        kind: Kind,
        (buffer, count): (*mut c_void, usize),
        post: impl FnOnce(Target, Ticket) -> Result<Posted>,
    ) -> ucs_status_ptr_t {
        // SAFETY: passed on from the caller.
        let target = unsafe {
            self.find((buffer, count))
                .and_then(|it| Ok((it.kind(), it.target(worker.raw.context())?)))
        };
        match target {
            Ok((memory, (target, started))) => {
                let len = target.capacity();
                self.launch(worker, kind, started, |it| post(target, noting(it, len, memory)))
            }
            Err(error) => self.refuse(worker, kind, error),
        }
    }

    /// Fails an operation before it is posted.
    #[cold]
    pub fn refuse(self, worker: ucp_worker_h, kind: Kind, error: ucs::Error) -> ucs_status_ptr_t {
        self.turn_down(worker, kind, worker.failure(&error))
    }

    /// The same with a status. Open MPI looks only at its own request for that.
    #[cold]
    pub fn turn_down(
        self,
        worker: ucp_worker_h,
        kind: Kind,
        status: ucs_status_t,
    ) -> ucs_status_ptr_t {
        self.start(worker, kind, None).retract(status);
        status::pointer(status)
    }

    #[inline(always)]
    fn describe(self, kind: Kind, datatype: Started) -> (Option<*mut c_void>, Start) {
        let callback = option!(self.cb, UCP_OP_ATTR_FIELD_CALLBACK)
            .unwrap_or(ucp_request_callback_t { send: None });
        let user_data = option!(self.user_data, UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default();
        let storage = option!(self.request, UCP_OP_ATTR_FIELD_REQUEST);
        (storage, Start { kind, callback, user_data, datatype })
    }

    #[inline(always)]
    fn start(self, worker: ucp_worker_h, kind: Kind, datatype: Started) -> Request {
        let (storage, start) = self.describe(kind, datatype);
        // SAFETY: the storage keeps the contract.
        unsafe { Request::start(worker, storage, start) }
    }

    /// Starts a request, if that runs none of the program's code.
    #[inline(always)]
    pub fn try_start(self, worker: ucp_worker_h, kind: Kind) -> Option<Request> {
        let (storage, start) = self.describe(kind, None);
        // SAFETY: the storage keeps the contract.
        unsafe { Request::try_start(worker, storage, start) }
    }

    /// Posts an operation under a new request, with the worker's lock held.
    #[inline(always)]
    pub fn launch(
        self,
        worker: ucp_worker_h,
        kind: Kind,
        datatype: Started,
        post: impl FnOnce(Ticket) -> Result<Posted>,
    ) -> ucs_status_ptr_t {
        let request = self.start(worker, kind, datatype);
        // SAFETY: it is new.
        match post(unsafe { request.ticket() }) {
            Ok(Posted::Pending) => return request.to_c(),
            Ok(Posted::Done) => {}
            Err(error) => request.fail(error),
        }
        self.ended(worker, kind, request)
    }

    /// Whether the callback of a receive that has ended would take the stack too far down.
    #[inline]
    fn is_too_deep(self, worker: ucp_worker_h) -> bool {
        // SAFETY: every kind of callback is an optional function.
        let callback =
            option!(self.cb, UCP_OP_ATTR_FIELD_CALLBACK).and_then(|cb| unsafe { cb.send });
        callback.is_some()
            && !self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
            && worker.nesting.is_too_deep(|| worker.raw.has_events())
    }

    /// What a call returns for an operation that has ended within it.
    #[inline(always)]
    fn ended(self, worker: ucp_worker_h, kind: Kind, request: Request) -> ucs_status_ptr_t {
        let needs_request = self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
        // The program is given no later bytes of a stream until it has heard of the earlier ones.
        if matches!(kind, Kind::Stream(ep) if !ep.is_closed.get() && (ep.receives.get() > 1 || needs_request || self.is_too_deep(worker)))
        {
            request.report_later();
            return request.to_c();
        }
        let status = request.absorb();
        if (matches!(kind, Kind::Tag(_)) && self.is_too_deep(worker))
            || (needs_request && !may_call_back_at_once(kind))
        {
            request.report_later();
            return request.to_c();
        } else if needs_request {
            request.report();
            return request.to_c();
        }
        if let Some(out) = option!(self.recv_info, UCP_OP_ATTR_FIELD_RECV_INFO) {
            // SAFETY: the program gave the place for this kind of operation.
            unsafe {
                match kind {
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

/// What a call returns that may not give a request.
fn at_once(has_left: bool) -> ucs_status_ptr_t {
    if has_left { ptr::null_mut() } else { status::pointer(UCS_ERR_NO_RESOURCE) }
}

/// Tells the request of a new ticket about its buffer.
#[inline(always)]
fn noting(ticket: Ticket, len: usize, memory: MemoryKind) -> Ticket {
    if let Some(request) = ticket.as_ptr() {
        // SAFETY: every ticket that `launch` gives out is of one of our requests.
        unsafe { Request::from_raw(request) }.set_buffer(len, memory);
    }
    ticket
}

/// The one way of every message that has not left at once.
///
/// # Safety
/// The arguments keep the contract.
#[inline(always)]
pub unsafe fn post_send(
    ep: ucp_ep_h,
    label: Label,
    header: Span<'_>,
    buffer: (*const c_void, usize),
    options: Options,
) -> ucs_status_ptr_t {
    let raw = &ep.worker.raw;
    let now = move |data: Span<'_>, is_forced| match is_forced {
        true => raw.try_send(ep.id, label, header, data),
        false => Ok(raw.send_now(ep.id, label, header, data)),
    };
    // SAFETY: passed on from the caller.
    unsafe {
        options.send(
            ep.worker,
            buffer,
            now,
            #[inline(always)]
            move |source, ticket| raw.send(ep.id, label, header, source, ticket),
        )
    }
}

/// The same, kept out of a caller that has sent most messages by itself.
///
/// # Safety
/// As for [`post_send`].
#[inline(never)]
pub unsafe fn post_send_apart(
    ep: ucp_ep_h,
    label: Label,
    header: Span<'_>,
    buffer: (*const c_void, usize),
    options: Options,
) -> ucs_status_ptr_t {
    // SAFETY: passed on from the caller.
    unsafe { post_send(ep, label, header, buffer, options) }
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
