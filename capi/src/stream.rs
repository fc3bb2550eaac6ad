//! Streams of bytes between paired endpoints.
//!
//! The engine may have filled a receive that the program has not heard of yet. Until it has, it is
//! given no later bytes, so that it sees the stream in order.
#![allow(unsafe_code)]

use std::{cell::Cell, ptr};

use ucp::raw::Posted;

use crate::{
    abi::*, datatype, descriptor::Descriptor, endpoint::Endpoint, operation::Options,
    request::Kind, status,
};

/// The receives from one endpoint's stream.
#[derive(Default)]
pub struct Receives {
    /// Those whose end the program has yet to hear of.
    open: Cell<usize>,
    /// `ucp_stream_worker_poll` has passed over the endpoint because of them.
    passed_over: Cell<bool>,
}

pub fn receive_has_ended(ep: &Endpoint) {
    ep.receives.open.update(|open| open - 1);
    if ep.receives.open.get() == 0 && ep.receives.passed_over.take() {
        ep.worker.raw.stream_poll_again(ep.id);
    }
}

/// Reports the receives of an endpoint that the engine has closed.
pub fn end_receives(ep: ucp_ep_h) {
    if ep.receives.open.get() > 0 {
        ep.worker.report_only(|it| matches!(it.kind(), Kind::Stream(from) if from.id == ep.id));
    }
}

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
        if options.quick(buffer, count).is_some_and(|it| ep.worker.raw.stream_send_quick(ep.id, it))
        {
            return std::ptr::null_mut();
        }
        if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            let send = |data| ep.worker.raw.try_stream_send(ep.id, data);
            return options.send_now(ep.worker, buffer, count, send);
        }
        options.send(ep.worker, buffer, count, |source, ticket| {
            ep.worker.raw.stream_send(ep.id, source, ticket)
        })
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
        let (raw, is_behind) = (&ep.worker.raw, ep.receives.open.get() > 0);
        if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            let len = datatype::room(options.datatype(), buffer, count);
            if len.is_ok_and(|len| !raw.stream_is_ready(ep.id, unit(len)) || is_behind) {
                return status::pointer(UCS_ERR_NO_RESOURCE);
            }
        }
        let waits = || {
            !ep.is_closed.get()
                && (is_behind
                    || options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
                    || options.is_too_deep(ep.worker))
        };
        options.receive(ep.worker, Kind::Stream(ep), buffer, count, |target, len, ticket| {
            ep.receives.open.update(|open| open + 1);
            match raw.stream_recv(ep.id, target, unit(len), ticket) {
                Posted::Done(done) if waits() => raw.report_later(done),
                Posted::Done(done) => {
                    if !length.is_null() {
                        length.write(done.len);
                    }
                    Posted::Done(done)
                }
                Posted::Pending => Posted::Pending,
            }
        })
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
    if ep.receives.open.get() > 0 {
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
        ep.receives.passed_over.set(ep.receives.open.get() > 0);
        !ep.receives.passed_over.get()
    });
    let listed = ready.take(max_eps).enumerate().map(|(index, &ep)| {
        let entry =
            ucp_stream_poll_ep_t { ep, user_data: ep.user_data.get(), flags: 0, reserved: [0; _] };
        // SAFETY: by the contract, the array has `max_eps` entries.
        unsafe { poll_eps.add(index).write(entry) }
    });
    listed.count() as ssize_t
}
