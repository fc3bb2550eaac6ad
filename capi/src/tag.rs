//! Tagged messages.
#![allow(unsafe_code)]

use std::ptr;

use ucp::{
    MemoryKind,
    raw::{Label, SendEnds, Span, SpanMut, Want, gpu},
};

use crate::{
    abi::*,
    operation::{Options, post_send},
    place,
    request::Kind,
    status,
};

/// # Safety
/// The arguments keep the contract, here and in the next five functions.
#[inline(always)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let worker = ep.worker;
    worker.locked(
        // SAFETY: passed on from the caller.
        #[inline(always)]
        move || unsafe {
            let (options, label) = (Options::new(param), |ends| Label::tag(tag, ends));
            match options.span(buffer, count) {
                Some(data)
                    if worker.raw.send_now(ep.id, label(SendEnds::WhenFree), Span::EMPTY, data) =>
                {
                    ptr::null_mut()
                }
                _ => post_tagged(ep, buffer, count, tag, param),
            }
        },
    )
}

/// Its arguments are in the registers that the entry point got them in, so it can be jumped to.
#[inline(never)]
unsafe fn post_tagged(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: passed on from the caller.
    unsafe {
        let options = Options::new(param);
        let ends = if options.has(UCP_OP_ATTR_FLAG_FAST_CMPL) {
            SendEnds::Soon
        } else {
            SendEnds::WhenFree
        };
        post_send(ep, Label::tag(tag, ends), Span::EMPTY, (buffer, count), options)
    }
}

#[inline(always)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    want: Want,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    worker.locked(
        // SAFETY: passed on from the caller, who keeps the buffer until the request has ended.
        #[inline(always)]
        move || unsafe {
            if gpu::is_absent() {
                try_receive(worker, buffer, count, want, param, |stated| {
                    !stated.is_some_and(place::is_gpu)
                })
            } else {
                receive_beside_gpu(worker, buffer, count, want, param)
            }
        },
    )
}

/// Telling a host buffer from a GPU's takes a call here, for which others should not save registers.
#[inline(never)]
unsafe fn receive_beside_gpu(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    want: Want,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: passed on from the caller.
    unsafe {
        try_receive(worker, buffer, count, want, param, |stated| {
            place::is_surely_host(buffer, stated)
        })
    }
}

#[inline(always)]
unsafe fn try_receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    want: Want,
    param: *const ucp_request_param_t,
    is_host: impl Fn(Option<ucs_memory_type_t>) -> bool,
) -> ucs_status_ptr_t {
    // SAFETY: passed on from the caller.
    unsafe {
        let (options, mut request) = (Options::new(param), ptr::null_mut());
        let mut start = |len| {
            let started = options.try_start(worker, Kind::Tag(Some(want)))?;
            started.set_buffer(len, MemoryKind::Host);
            request = started.to_c();
            Some(started.ticket())
        };
        match options.contiguous_if(count, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL, is_host) {
            Some(len)
                if worker
                    .raw
                    .tag_post(want, SpanMut::from_raw(buffer.cast(), len), || start(len)) =>
            {
                request
            }
            _ => post_receive(worker, buffer, count, want, param),
        }
    }
}

#[inline(never)]
unsafe fn post_receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    want: Want,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: passed on from the caller.
    unsafe {
        let (options, kind) = (Options::new(param), move || Kind::Tag(Some(want)));
        if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !worker.raw.tag_is_ready(want) {
            return options.turn_down(worker, kind(), UCS_ERR_NO_RESOURCE);
        }
        options.receive(
            worker,
            kind,
            (buffer, count),
            #[inline(always)]
            move |target, ticket| worker.raw.tag_recv(want, target, ticket),
        )
    }
}

/// The options of the older receives, which always return a request.
#[inline(always)]
fn older_receive(
    datatype: ucp_datatype_t,
    callback: ucp_tag_recv_callback_t,
) -> ucp_request_param_t {
    let mut param = ucp_request_param_t::older(datatype, callback.map(|callback| callback as _), 0);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    param
}

/// Sends a tagged message. Completion frees the buffer, and the message then needs no further call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe { send(ep, buffer, count, tag, param) }
}

/// The older form of `ucp_tag_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let param = ucp_request_param_t::older_send(datatype, cb, 0);
    // SAFETY: by the contract.
    unsafe { send(ep, buffer, count, tag, &param) }
}

/// The older form of `ucp_tag_send_nbx` with the caller's own request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let mut param = ucp_request_param_t::older(datatype, None, 0).stored_at(req);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_FAST_CMPL;
    // SAFETY: by the contract.
    status::of_pointer(unsafe { ucp_tag_send_nbx(ep, buffer, count, tag, &param) })
}

/// Sends a tagged message that completes only once a receive has matched it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    unsafe {
        post_send(
            ep,
            Label::tag(tag, SendEnds::WhenMatched),
            Span::EMPTY,
            (buffer, count),
            Options::new(param),
        )
    }
}

/// The older form of `ucp_tag_send_sync_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        ucp_tag_send_sync_nbx(
            ep,
            buffer,
            count,
            tag,
            &ucp_request_param_t::older_send(datatype, cb, 0),
        )
    }
}

/// Receives the earliest message whose tag equals `tag` in the bits of `tag_mask`. With
/// `UCP_OP_ATTR_FLAG_NO_IMM_CMPL`, the callback may run within the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe { receive(worker, buffer, count, Want { tag, mask: tag_mask }, param) }
}

/// The older form of `ucp_tag_recv_nbx`. It always gives a request, and may call back at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let param = older_receive(datatype, cb);
    // SAFETY: by the contract.
    unsafe { receive(worker, buffer, count, Want { tag, mask: tag_mask }, &param) }
}

/// The older form of `ucp_tag_recv_nbx` with the caller's own request, which tells the outcome.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    let param = older_receive(datatype, None).stored_at(req);
    // SAFETY: by the contract.
    status::of_pointer(unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, tag_mask, &param) })
        .min(UCS_OK)
}

/// Looks for a message that a receive would get now, without making progress. With `remove`, the
/// message leaves matching and must be passed to `ucp_tag_msg_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    let _lock = worker.lock();
    let Some(found) = worker.raw.tag_probe(Want { tag, mask: tag_mask }, remove != 0) else {
        return Handle::NULL;
    };
    if !info.is_null() {
        // SAFETY: by the contract.
        unsafe { info.write(ucp_tag_recv_info_t { sender_tag: found.tag, length: found.len }) };
    }
    found.claimed.map_or(Handle::dangling(), Handle::new)
}

/// Receives a message that a probe removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (_lock, kind) = (worker.lock(), Kind::Tag(None));
    // SAFETY: by the contract, and a posted receive is the last use of `message`.
    unsafe {
        let options = Options::new(param);
        if message.is_null() || message.is_dangling() {
            return options.refuse(
                worker,
                kind,
                status::invalid("the message was not removed by its probe"),
            );
        }
        if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) && !worker.raw.message_is_ready(*message) {
            return options.turn_down(worker, kind, UCS_ERR_NO_RESOURCE);
        }
        options.receive(
            worker,
            || kind,
            (buffer, count),
            |target, ticket| {
                let id = *message;
                drop(message.take());
                worker.raw.receive(id, target, ticket)
            },
        )
    }
}

/// The older form of `ucp_tag_msg_recv_nbx`. It always gives a request, and may call back at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe { ucp_tag_msg_recv_nbx(worker, buffer, count, message, &older_receive(datatype, cb)) }
}
