//! Sending active messages, and fetching or releasing their payloads.
#![allow(unsafe_code)]

use std::ptr;

use ucp::raw::{AmSend, MAX_AM_HEADER, Posted, Span};
use ucs::Result;

use crate::{
    abi::*, descriptor::Descriptor, operation::Options, request::Kind, status::invalid,
    worker::Worker,
};

#[inline(always)]
pub fn check_id(id: c_uint) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid(format!("the active message id {id} is above 65535")))
}

#[inline(always)]
fn describe(id: c_uint, header: Span<'_>, flags: u32) -> Result<AmSend<'_>> {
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
    Ok(AmSend { id: check_id(id)?, header, reply: flags & UCP_AM_SEND_FLAG_REPLY != 0, rendezvous })
}

/// Drops a payload. One that is still at its sender lets the sender complete.
///
/// # Safety
/// This is the descriptor's last use.
pub unsafe fn release(worker: &Worker, descriptor: Descriptor) {
    descriptor.remote().inspect(|&message| worker.raw.discard(message));
    // SAFETY: passed on from the caller.
    unsafe { descriptor.use_up() }
}

/// Sends an active message. The header is copied within the call.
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
        let am = match describe(id, Span::from_raw(header.cast(), header_length), options.flags()) {
            Ok(am) => am,
            Err(error) => return options.refuse(ep.worker, Kind::Plain, error),
        };
        match options.quick(buffer, count) {
            Some(data) if raw.am_send_quick(ep.id, am, data) => ptr::null_mut(),
            _ => options.send(ep.worker, buffer, count, |source, ticket| {
                raw.am_send(ep.id, am, source, ticket)
            }),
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

/// Receives the payload that a handler was given with `UCP_AM_RECV_ATTR_FLAG_RNDV` or
/// `UCP_AM_RECV_ATTR_FLAG_DATA`, and releases `data_desc`. The former always gives a request.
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
        let (descriptor, options) = (Descriptor::from_c(data_desc), Options::new(param));
        let options = if descriptor.remote().is_some() { options.with_request() } else { options };
        options.receive(worker, Kind::Bytes, buffer, count, |target, _, ticket| {
            let posted = match descriptor.remote() {
                Some(message) => worker.raw.receive(message, target, ticket),
                None => Posted::Done(target.fill(descriptor.span(), ticket)),
            };
            descriptor.use_up();
            posted
        })
    }
}

/// Releases a payload that a handler kept by returning `UCS_INPROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    let _lock = worker.lock();
    // SAFETY: by the contract.
    unsafe { release(&worker, Descriptor::from_c(data)) }
}
