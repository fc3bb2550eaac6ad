//! Handlers of active messages, in both of UCX's forms.
//!
//! The older form knows no rendezvous. When one arrives for it, we fetch the payload first, and
//! later messages wait behind it to keep their order.
//!
//! A message that has no handler waits likewise, until the next progress call. A program may set
//! the handler for an answer only once its request has completed, and the async thread can put
//! both into one batch.
//!
//! Messages also wait while too many handlers run inside each other. As long as any wait, their
//! senders get no credit for more.
#![allow(unsafe_code)]

use std::ptr;

use ucp::raw::{AmMessage, MessageId};

use crate::{
    abi::*,
    am::{self, check_id},
    convert,
    descriptor::Descriptor,
    endpoint,
    inbox::{Function, Handler, Held},
    operation::Options,
    request::{Kind, ucp_request_release},
    status::{self, call, required},
};

fn set(worker: ucp_worker_h, id: u16, function: Function, arg: *mut c_void, flags: u32) {
    let (_lock, keeps) = (worker.lock(), flags & UCP_AM_FLAG_PERSISTENT_DATA != 0);
    worker.inbox.set_handler(id, Handler { function, arg, keeps });
}

/// Takes a message from the engine, and gives it back if it has been handled.
#[inline(always)]
pub fn arrived(worker: ucp_worker_h, message: Box<AmMessage>) -> Option<Box<AmMessage>> {
    let handler = worker.inbox.handler(message.id);
    if let Some(handler) =
        handler.filter(|it| !worker.inbox.is_busy() && must_fetch(it, &message).is_none())
    {
        deliver(worker, handler, &message, None);
        return Some(message);
    }
    hold(worker, message);
    None
}

#[cold]
fn hold(worker: ucp_worker_h, message: Box<AmMessage>) {
    if worker.inbox.handler(message.id).is_none() {
        worker.inbox.pause();
    }
    worker.inbox.held.borrow_mut().push_back(Held { message, fetched: None, is_coming: false });
    advance(worker);
}

#[inline]
fn must_fetch(handler: &Handler, message: &AmMessage) -> Option<MessageId> {
    message.rendezvous.filter(|_| matches!(handler.function, Function::Older(_)))
}

#[inline(always)]
fn deliver(worker: ucp_worker_h, handler: Handler, message: &AmMessage, fetched: Option<&[u8]>) {
    let reply_ep = message.reply.map_or(Handle::NULL, |id| endpoint::for_reply(worker, id));
    let (header, header_len) = (message.header().as_ptr().cast(), message.header().len());
    let run = |data: *mut c_void, len: usize, flag: ucp_am_recv_attr_t| {
        let field = if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP };
        let param = ucp_am_recv_param_t { recv_attr: flag | field, reply_ep };
        let flags = if flag == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA };
        // SAFETY: the program gave the function for this.
        unsafe {
            match handler.function {
                Function::Older(call) => {
                    call.map(|call| call(handler.arg, data, len, reply_ep, flags))
                }
                Function::Newer(call) => {
                    call.map(|call| call(handler.arg, header, header_len, data, len, &param))
                }
            }
        }
        .unwrap_or(UCS_OK)
    };
    let (bytes, alignment) = (fetched.unwrap_or(message.data()), worker.inbox.alignment());
    let (descriptor, flag) = match message.rendezvous.filter(|_| fetched.is_none()) {
        None if !handler.keeps && bytes.as_ptr().addr() & (alignment - 1) == 0 => {
            let (start, len) = (bytes.as_ptr(), bytes.len());
            worker.inbox.run((start, len), || run(start.cast_mut().cast(), len, 0));
            return;
        }
        None => (Descriptor::holding(bytes, alignment), UCP_AM_RECV_ATTR_FLAG_DATA),
        Some(id) => (Descriptor::remote_of(id, message.len), UCP_AM_RECV_ATTR_FLAG_RNDV),
    };
    let lend = || descriptor.lend(|| run(descriptor.to_c(), descriptor.size(), flag));
    if let Some(status) = worker.inbox.run((ptr::null(), 0), lend) {
        // SAFETY: the handler has not kept it.
        unsafe { am::release(&worker, descriptor, status) };
    }
}

/// Lets the messages go that an earlier progress call has held. False if it cannot yet.
#[cold]
pub fn resume(worker: ucp_worker_h) -> bool {
    worker.inbox.resume().then(|| advance(worker)).is_some()
}

/// Delivers held messages up to the first whose payload has yet to come.
#[cold]
fn advance(worker: ucp_worker_h) {
    loop {
        let first = worker.inbox.next();
        worker.raw.set_backlog(worker.inbox.held.borrow().len());
        let Some(Held { message, fetched, .. }) = first else { return };
        match worker.inbox.handler(message.id) {
            Some(handler) => match must_fetch(&handler, &message).filter(|_| fetched.is_none()) {
                Some(id) => fetch(worker, message, id),
                None => deliver(worker, handler, &message, fetched.as_deref()),
            },
            None => {
                let remote = message.rendezvous.filter(|_| fetched.is_none());
                if let Some(id) = remote {
                    am::drop_payload(&worker, id, UCS_ERR_INVALID_PARAM);
                }
                ucs::log!(
                    Warn,
                    "an active message with id {} has no handler, and is dropped",
                    message.id
                );
            }
        }
    }
}

fn fetch(worker: ucp_worker_h, message: Box<AmMessage>, id: MessageId) {
    // Zeroed, since a peer can claim to have written what it has not.
    let Some(mut room) = convert::zeroes(message.len) else {
        am::drop_payload(&worker, id, UCS_ERR_NO_MEMORY);
        status::refuse(convert::no_memory(message.len).context("an active message is dropped"));
        return;
    };
    let buffer = (room.as_mut_ptr().cast(), room.len());
    worker.inbox.held.borrow_mut().push_front(Held {
        message,
        fetched: Some(room),
        is_coming: true,
    });
    let mut param = ucp_request_param_t::none();
    param.op_attr_mask =
        UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    param.memory_type = UCS_MEMORY_TYPE_HOST;
    param.cb.recv_am = Some(fetched);
    param.user_data = worker.to_c();
    // SAFETY: the room is held until `fetched` runs, or until the engine has stopped.
    unsafe {
        let post = |target, ticket| worker.raw.receive(id, target, ticket);
        ucp_request_release(Options::new(&param).with_request().receive(
            worker,
            || Kind::Bytes,
            buffer,
            post,
        ));
    }
}

unsafe extern "C" fn fetched(_: *mut c_void, status: ucs_status_t, _: usize, worker: *mut c_void) {
    // `fetch` gave its worker, which is making progress.
    let worker = ucp_worker_h::from_c(worker);
    let mut held = worker.inbox.held.borrow_mut();
    if let Some(first) = held.front_mut() {
        first.is_coming = false;
    }
    held.pop_front_if(|_| status != UCS_OK);
    drop(held);
    advance(worker);
}

/// Sets the handler of an id from 0 to 65535, or with a NULL `cb` removes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_worker_set_am_recv_handler", || unsafe {
        let id = check_id(required(flagged!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID), "id")?)?;
        let function = required(flagged!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB), "cb")?;
        let arg = flagged!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        let flags = flagged!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        set(worker, id, Function::Newer(function), arg, flags);
        Ok(())
    })
}

/// The older form of `ucp_worker_set_am_recv_handler`, whose handler always gets the payload.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    flags: u32,
) -> ucs_status_t {
    set(worker, id, Function::Older(cb), arg, flags);
    UCS_OK
}
