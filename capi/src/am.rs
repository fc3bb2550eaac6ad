//! Sending active messages, and fetching or releasing their payloads.
#![allow(unsafe_code)]

use std::{num::NonZeroU8, ptr};

use ucp::raw::{Done, Label, MAX_AM_HEADER, MessageId, Span};
use ucs::Result;

use crate::{
    abi::*,
    descriptor::Descriptor,
    operation::{Options, post_send_apart},
    request::Kind,
    status::{self, invalid},
    worker::Worker,
};

#[inline(always)]
pub fn check_id(id: c_uint) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid(format!("the active message id {id} is above 65535")))
}

#[inline(always)]
fn describe(id: c_uint, header: Span<'_>, flags: u32) -> Result<Label> {
    if header.len() > MAX_AM_HEADER {
        return Err(invalid(format!(
            "a header of {} bytes is longer than max_am_header",
            header.len()
        )));
    }
    let rendezvous = match (flags & UCP_AM_SEND_FLAG_EAGER != 0, flags & UCP_AM_SEND_FLAG_RNDV != 0)
    {
        (true, true) => {
            return Err(invalid("an active message cannot be both eager and rendezvous"));
        }
        (eager, rendezvous) => (eager || rendezvous).then_some(rendezvous),
    };
    Ok(Label::am(check_id(id)?, flags & UCP_AM_SEND_FLAG_REPLY != 0, rendezvous))
}

/// Drops a payload that is still at its sender, which completes with `status` if that is an error.
pub fn drop_payload(worker: &Worker, message: MessageId, status: ucs_status_t) {
    match u8::try_from(-i32::from(status)).ok().and_then(NonZeroU8::new) {
        Some(code) => worker.raw.refuse(message, code),
        None => worker.raw.discard(message),
    }
}

/// Drops a payload, wherever it is.
///
/// # Safety
/// This is the descriptor's last use.
pub unsafe fn release(worker: &Worker, descriptor: Descriptor, status: ucs_status_t) {
    if let Some(message) = descriptor.remote() {
        drop_payload(worker, message, status);
    }
    // SAFETY: passed on from the caller.
    unsafe { descriptor.use_up() }
}

/// Sends an active message. The header lies in host memory, and is copied within the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (_lock, raw) = (ep.worker.lock(), &ep.worker.raw);
    // SAFETY: by the contract.
    unsafe {
        let options = Options::new(param);
        let header = Span::from_raw(header.cast(), header_length);
        match (describe(id, header, options.flags()), options.span(buffer, count)) {
            (Ok(label), Some(data)) if raw.send_now(ep.id, label, header, data) => ptr::null_mut(),
            (Ok(label), _) => post_send_apart(ep, label, header, (buffer, count), options),
            (Err(error), _) => options.refuse(ep.worker, Kind::Plain, error),
        }
    }
}

/// The older form of `ucp_am_send_nbx`, which has no header and is eager.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let flags = flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
    let param = ucp_request_param_t::older_send(datatype, cb, flags);
    // SAFETY: by the contract.
    unsafe { ucp_am_send_nbx(ep, id.into(), ptr::null(), 0, buffer, count, &param) }
}

/// Receives the payload that a running handler was given, or that one has kept, and releases
/// `data_desc`. With `UCP_AM_RECV_ATTR_FLAG_RNDV` it always gives a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let _lock = worker.lock();
    // SAFETY: by the contract, and a posted receive is the last use of the descriptor.
    unsafe {
        let options = Options::new(param);
        if let Some(len) = worker.inbox.lent_at(data_desc) {
            return options.receive(
                worker,
                || Kind::Bytes,
                (buffer, count),
                |target, ticket| {
                    Ok(ticket.done_now(Done::filling(
                        target,
                        0,
                        Span::from_raw(data_desc.cast(), len),
                    )))
                },
            );
        }
        let descriptor = Descriptor::from_c(data_desc);
        if descriptor.remote().is_some() && options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            return status::pointer(UCS_ERR_NO_RESOURCE);
        }
        let options = if descriptor.remote().is_some() { options.with_request() } else { options };
        options.receive(
            worker,
            || Kind::Bytes,
            (buffer, count),
            |target, ticket| {
                let posted = match descriptor.remote() {
                    Some(message) => worker.raw.receive(message, target, ticket),
                    None => Ok(ticket.done_now(Done::filling(target, 0, descriptor.span()))),
                };
                descriptor.use_up();
                posted
            },
        )
    }
}

/// Releases a payload that a handler kept by returning `UCS_INPROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    let _lock = worker.lock();
    if worker.inbox.lent_at(data).is_none() {
        // SAFETY: by the contract.
        unsafe { release(&worker, Descriptor::from_c(data), UCS_OK) }
    }
}
