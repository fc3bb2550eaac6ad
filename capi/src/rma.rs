//! Puts and gets, and the fences and flushes that order them.
#![allow(unsafe_code)]

use std::ptr;

use ucp::raw::{EndpointId, Posted, Source, Span, SpanMut, Target, Ticket};
use ucs::Result;

use crate::{
    abi::*, datatype::BYTES, operation::Options, progress::block, request::Kind, status,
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
        }
        let now = |data| raw.try_put(ep.id, &rkey, remote_addr, data);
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
        }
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
    let (_lock, raw) = (ep.worker.lock(), &ep.worker.raw);
    // SAFETY: by the contract.
    let data = unsafe { Span::from_raw(buffer.cast(), length) };
    if length == 0 || raw.put_now(ep.id, &rkey, remote_addr, data) {
        return UCS_OK;
    }
    implicit(&ep.worker, raw.put(ep.id, &rkey, remote_addr, Source::span(data), Ticket::NONE))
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
    let target = Target::span(unsafe { SpanMut::from_raw(buffer.cast(), length) });
    implicit(&ep.worker, ep.worker.raw.get(ep.id, &rkey, remote_addr, target, Ticket::NONE))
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
