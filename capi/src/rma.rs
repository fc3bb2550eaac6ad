//! Puts and gets, and the fences and flushes that order them.
#![allow(unsafe_code)]

use std::ptr;

use ucp::raw::{EndpointId, Posted, Source, Span, SpanMut, Target, Ticket};
use ucs::Result;

use crate::{
    abi::*,
    datatype::{BYTES, Buffer},
    operation::Options,
    place::{Hints, is_surely_host},
    progress::block,
    request::Kind,
    sgl, status,
    worker::Worker,
};

/// The status of an operation that only a flush completes.
#[inline(always)]
pub fn implicit(worker: &Worker, posted: Result<Posted>) -> ucs_status_t {
    match posted {
        Ok(Posted::Pending) => UCS_INPROGRESS,
        Ok(Posted::Done) => UCS_OK,
        Err(error) => worker.failure(&error),
    }
}

#[inline(always)]
fn flush(worker: ucp_worker_h, endpoint: Option<EndpointId>, options: Options) -> ucs_status_ptr_t {
    let _lock = worker.lock();
    options.launch(worker, Kind::Plain, None, |ticket| worker.raw.flush(endpoint, None, ticket))
}

/// Writes to a peer's memory. Completion frees the buffer, and a flush proves arrival.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if count == 0 {
        return ptr::null_mut();
    }
    let (_lock, raw) = (ep.worker.lock(), &ep.worker.raw);
    // SAFETY: by the contract.
    unsafe {
        let options = Options::new(param);
        if options.span(buffer, count).is_some_and(|it| raw.put_now(ep.id, &rkey, remote_addr, it))
        {
            return ptr::null_mut();
        } else if options.datatype() == UCP_DATATYPE_SGL {
            return sgl::put(ep, (buffer, count), options);
        }
        let now = |data: Span<'_>, is_forced| match is_forced {
            true => raw.try_put(ep.id, &rkey, remote_addr, data),
            false => Ok(raw.put_now(ep.id, &rkey, remote_addr, data)),
        };
        options.send(ep.worker, (buffer, count), now, |source, ticket| {
            raw.put(ep.id, &rkey, remote_addr, source, ticket)
        })
    }
}

/// Reads from a peer's memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    if count == 0 {
        return ptr::null_mut();
    }
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    unsafe {
        let options = Options::new(param);
        if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return status::pointer(UCS_ERR_NO_RESOURCE);
        } else if options.datatype() == UCP_DATATYPE_SGL {
            return sgl::get(ep, (buffer, count), options);
        }
        // UCX gives such a get a request even from mapped memory, and UCXX counts on one.
        let needs_request = options.has(UCP_OP_ATTR_FIELD_CALLBACK) && ep.handles_errors.get();
        let options = if needs_request { options.with_request() } else { options };
        options.receive(
            ep.worker,
            || Kind::Plain,
            (buffer, count),
            |target, ticket| ep.worker.raw.get(ep.id, &rkey, remote_addr, target, ticket),
        )
    }
}

/// A put without a request. After `UCS_INPROGRESS` the buffer is ours until a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbi(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    unsafe {
        match is_surely_host(buffer, None) {
            true => put_span(ep, Span::from_raw(buffer.cast(), length), remote_addr, rkey),
            false => put_any(ep, buffer, length, remote_addr, rkey),
        }
    }
}

#[inline(always)]
fn put_span(ep: ucp_ep_h, data: Span<'static>, to: u64, rkey: ucp_rkey_h) -> ucs_status_t {
    let raw = &ep.worker.raw;
    if data.is_empty() || raw.put_now(ep.id, &rkey, to, data) {
        return UCS_OK;
    }
    implicit(&ep.worker, raw.put(ep.id, &rkey, to, Source::span(data), Ticket::NONE))
}

/// # Safety
/// The arguments keep the contract.
#[cold]
unsafe fn put_any(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    to: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let raw = &ep.worker.raw;
    // SAFETY: passed on from the caller.
    let posted = unsafe {
        match Hints::default().on_gpu(buffer, length) {
            Ok(None) => return put_span(ep, Span::from_raw(buffer.cast(), length), to, rkey),
            Ok(Some(pieces)) => Source::pieces(raw.context(), pieces)
                .and_then(|source| raw.put(ep.id, &rkey, to, source, Ticket::NONE)),
            Err(error) => Err(error),
        }
    };
    implicit(&ep.worker, posted)
}

/// A get without a request. After `UCS_INPROGRESS` the data is there after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbi(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    if length == 0 {
        return UCS_OK;
    }
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    let target = unsafe {
        if !is_surely_host(buffer, None) {
            return get_any(ep, buffer, length, remote_addr, rkey);
        }
        Target::span(SpanMut::from_raw(buffer.cast(), length))
    };
    implicit(&ep.worker, ep.worker.raw.get(ep.id, &rkey, remote_addr, target, Ticket::NONE))
}

/// # Safety
/// The arguments keep the contract.
#[cold]
unsafe fn get_any(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    from: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let raw = &ep.worker.raw;
    // SAFETY: passed on from the caller.
    let target = unsafe {
        Buffer::find(BYTES, (buffer, length), Hints::default())
            .and_then(|found| found.target(raw.context()))
    };
    let posted = target.and_then(|(target, _)| raw.get(ep.id, &rkey, from, target, Ticket::NONE));
    implicit(&ep.worker, posted)
}

/// The older form of `ucp_put_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        ucp_put_nbx(
            ep,
            buffer,
            length,
            remote_addr,
            rkey,
            &ucp_request_param_t::older_send(BYTES, cb, 0),
        )
    }
}

/// A put that makes progress until it completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        block(ep.worker, ucp_request_param_t::none(), |param| {
            ucp_put_nbx(ep, buffer, length, remote_addr, rkey, param)
        })
    }
}

/// The older form of `ucp_get_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        ucp_get_nbx(
            ep,
            buffer,
            length,
            remote_addr,
            rkey,
            &ucp_request_param_t::older_send(BYTES, cb, 0),
        )
    }
}

/// A get that makes progress until it completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        block(ep.worker, ucp_request_param_t::none(), |param| {
            ucp_get_nbx(ep, buffer, length, remote_addr, rkey, param)
        })
    }
}

/// Makes later puts, gets and atomics toward each peer take effect after earlier ones.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    let _lock = worker.lock();
    worker.raw.fence();
    UCS_OK
}

/// Completes when the endpoint's earlier puts, gets and atomics have taken effect, and its
/// earlier sends have left or wait for their receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    flush(ep.worker, Some(ep.id), unsafe { Options::new(param) })
}

/// The older form of `ucp_ep_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe { ucp_ep_flush_nbx(ep, &ucp_request_param_t::older_send(BYTES, cb, flags)) }
}

/// A flush that makes progress until it completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { block(ep.worker, ucp_request_param_t::none(), |param| ucp_ep_flush_nbx(ep, param)) }
}

/// Flushes every endpoint of a worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    flush(worker, None, unsafe { Options::new(param) })
}

/// The older form of `ucp_worker_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe { ucp_worker_flush_nbx(worker, &ucp_request_param_t::older_send(BYTES, cb, flags)) }
}

/// A flush that makes progress until it completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        block(worker, ucp_request_param_t::none(), |param| ucp_worker_flush_nbx(worker, param))
    }
}
