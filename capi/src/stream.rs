//! Streams of bytes between paired endpoints.
//!
//! The engine may have filled a receive that the program has not heard of yet. Until it has, it is
//! given no later bytes, so that it sees the stream in order.
#![allow(unsafe_code)]

use std::ptr;

use ucp::raw::{Label, Posted, Span};

use crate::{
    abi::*,
    datatype,
    descriptor::Descriptor,
    operation::{Options, post_send_apart},
    request::{Kind, Request},
    status,
};

/// Appends bytes to the stream toward the paired endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    unsafe {
        let options = Options::new(param);
        match options.span(buffer, count) {
            Some(data) if ep.worker.raw.send_now(ep.id, Label::STREAM, Span::EMPTY, data) => {
                ptr::null_mut()
            }
            _ => post_send_apart(ep, Label::STREAM, Span::EMPTY, (buffer, count), options),
        }
    }
}

/// The older form of `ucp_stream_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        ucp_stream_send_nbx(
            ep,
            buffer,
            count,
            &ucp_request_param_t::older_send(datatype, cb, flags),
        )
    }
}

/// Receives as many whole elements as have arrived, at least one, or with
/// `UCP_STREAM_RECV_FLAG_WAITALL` all. If it ends within the call, `length` tells the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    unsafe {
        let options = Options::new(param);
        let unit = |len: usize| match options.flags() & UCP_STREAM_RECV_FLAG_WAITALL {
            0 => datatype::contiguous(options.datatype(), 1).unwrap_or(1).min(len),
            _ => len,
        };
        let (raw, is_behind) = (&ep.worker.raw, ep.receives.get() > 0);
        if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            let len = datatype::room(raw.context(), options.datatype(), (buffer, count));
            if len.is_ok_and(|len| !raw.stream_is_ready(ep.id, unit(len)) || is_behind) {
                return status::pointer(UCS_ERR_NO_RESOURCE);
            }
        }
        options.receive(
            ep.worker,
            || Kind::Stream(ep),
            (buffer, count),
            |target, ticket| {
                ep.receives.update(|open| open + 1);
                let (request, unit) = (ticket.as_ptr(), unit(target.capacity()));
                let posted = raw.stream_recv(ep.id, target, unit, ticket);
                if let Some(request) =
                    request.filter(|_| !length.is_null() && !matches!(posted, Ok(Posted::Pending)))
                {
                    length.write(Request::from_raw(request).info().length);
                }
                posted
            },
        )
    }
}

/// The older form of `ucp_stream_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_stream_recv_callback_t,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::older(datatype, cb.map(|cb| cb as _), flags);
    // SAFETY: by the contract.
    unsafe { ucp_stream_recv_nbx(ep, buffer, count, length, &param) }
}

/// The most that `ucp_stream_recv_data_nb` gives at once, so that it copies no whole backlog.
const PIECE: usize = 256 << 10;

/// Takes bytes that have arrived, until `ucp_stream_data_release`. NULL if there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_data_nb(
    ep: ucp_ep_h,
    length: *mut usize,
) -> ucs_status_ptr_t {
    let _lock = ep.worker.lock();
    if ep.receives.get() > 0 {
        return ptr::null_mut();
    }
    match ep.worker.raw.stream_take(ep.id, PIECE) {
        Ok(bytes) if bytes.is_empty() => ptr::null_mut(),
        Ok(bytes) => {
            // SAFETY: by the contract.
            unsafe { length.write(bytes.len()) };
            Descriptor::holding(&bytes, 16).to_c()
        }
        Err(error) => status::pointer(ep.worker.failure(&error)),
    }
}

/// Frees what `ucp_stream_recv_data_nb` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_data_release(_ep: ucp_ep_h, data: *mut c_void) {
    // SAFETY: by the contract.
    unsafe { Descriptor::from_c(data).use_up() }
}

/// Lists endpoints that have unread bytes, and returns how many.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    poll_eps: *mut ucp_stream_poll_ep_t,
    max_eps: usize,
    _flags: c_uint,
) -> ssize_t {
    let (_lock, endpoints) = (worker.lock(), worker.endpoints.borrow());
    let ready = std::iter::from_fn(|| worker.raw.stream_poll()).filter_map(|id| endpoints.get(&id));
    let ready = ready.filter(|ep| {
        ep.is_passed_over.set(ep.receives.get() > 0);
        !ep.is_passed_over.get()
    });
    let listed = ready.take(max_eps).enumerate().map(|(index, &ep)| {
        let entry =
            ucp_stream_poll_ep_t { ep, user_data: ep.user_data.get(), flags: 0, reserved: [0; _] };
        // SAFETY: by the contract, the array has `max_eps` entries.
        unsafe { poll_eps.add(index).write(entry) }
    });
    listed.count() as ssize_t
}
