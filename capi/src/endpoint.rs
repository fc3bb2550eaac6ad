//! Endpoints as C holds them, and their failure.
#![allow(unsafe_code)]

use std::{cell::Cell, ptr};

use ucp::raw::{Close, EndpointId, Ticket};
use ucs::{Error, Status};

use crate::{
    abi::*,
    convert::{self, Name},
    status,
    worker::Worker,
};

pub struct Endpoint {
    pub worker: ucp_worker_h,
    pub id: EndpointId,
    /// Also the argument of the error handler, as in UCX.
    pub user_data: Cell<*mut c_void>,
    /// The receives from its stream whose end the program has yet to hear of.
    pub receives: Cell<usize>,
    /// `ucp_stream_worker_poll` has passed over it because of them.
    pub is_passed_over: Cell<bool>,
    /// Only the callbacks that its close runs can see this.
    pub is_closed: Cell<bool>,
    /// It was made with `UCP_ERR_HANDLING_MODE_PEER` or `UCP_ERR_HANDLING_MODE_FAILOVER`.
    pub handles_errors: Cell<bool>,
    on_error: Cell<ucp_err_handler_cb_t>,
    /// The program made or accepted it, and so will close it.
    owned: Cell<bool>,
    /// The program made it from a listener's address, and may be waiting for the server to speak.
    is_dialed: Cell<bool>,
    name: Cell<Option<Name>>,
}

impl Object for ucp_ep {
    type Rust = Endpoint;
}

impl Endpoint {
    /// # Safety
    /// `params` keeps the contract.
    pub unsafe fn apply(&self, params: *const ucp_ep_params_t) {
        // SAFETY: passed on from the caller.
        unsafe {
            if let Some(handler) = flagged!(params.err_handler, UCP_EP_PARAM_FIELD_ERR_HANDLER) {
                self.on_error.set(handler.cb);
                self.user_data.set(handler.arg);
                self.worker.handles_errors.update(|handles| handles || handler.cb.is_some());
            }
            if flagged!(params.err_mode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
                > Some(UCP_ERR_HANDLING_MODE_NONE)
            {
                self.handles_errors.set(true);
                self.worker.keep_awake();
            }
            if flagged!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR).is_some() {
                self.is_dialed.set(true);
            }
            flagged!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA)
                .inspect(|&it| self.user_data.set(it));
            let name = flagged!(params.name, UCP_EP_PARAM_FIELD_NAME);
            if name.is_some_and(|name| !name.is_null()) {
                self.name.set(Some(convert::name(name, "")));
            }
        }
    }

    /// The program has heard of the end of a receive from its stream.
    pub fn receive_has_ended(&self) {
        self.receives.update(|open| open - 1);
        if self.receives.get() == 0 && self.is_passed_over.take() {
            self.worker.raw.stream_poll_again(self.id);
        }
    }

    /// The name that the program gave it, or else its handle.
    pub fn name(&self) -> Name {
        // SAFETY: no pointer is passed.
        self.name.get().unwrap_or_else(|| unsafe { convert::name(None, &format!("{self:p}")) })
    }
}

/// The handle of an endpoint that the engine has named, which may be new to us.
pub fn for_reply(worker: ucp_worker_h, id: EndpointId) -> ucp_ep_h {
    *worker.endpoints.borrow_mut().entry(id).or_insert_with(|| {
        Handle::new(Endpoint {
            worker,
            id,
            user_data: Cell::new(ptr::null_mut()),
            receives: Cell::new(0),
            is_passed_over: Cell::new(false),
            is_closed: Cell::new(false),
            handles_errors: Cell::new(false),
            on_error: Cell::new(None),
            owned: Cell::new(false),
            is_dialed: Cell::new(false),
            name: Cell::new(None),
        })
    })
}

/// The same, for an endpoint that the program is to own.
pub fn adopt(worker: ucp_worker_h, id: EndpointId) -> ucp_ep_h {
    let ep = for_reply(worker, id);
    ep.owned.set(true);
    ep
}

/// Takes a failure from the engine.
#[cold]
pub fn failed(worker: &Worker, id: EndpointId, error: &Error) {
    let ep = worker.endpoints.borrow().get(&id).copied();
    // A peer that leaves first, even before wireup, is the usual end of an MPI job. It is news only
    // to an operation.
    let may_have_left = match error.status() {
        Status::ConnectionReset => true,
        Status::Unreachable => !ep.is_some_and(|ep| ep.is_dialed.get()),
        _ => false,
    };
    let status = if may_have_left {
        ucs::log!(Info, "{error}");
        status::of(error)
    } else {
        worker.failure(error)
    };
    match ep.filter(|ep| ep.owned.get()) {
        Some(ep) => {
            // SAFETY: the program gave the handler for this.
            _ = ep.on_error.get().map(|call| unsafe { call(ep.user_data.get(), ep, status) })
        }
        // The handle stays until the worker goes, since a handler may have kept it.
        None => _ = worker.raw.close(id, Close::Force, None, Ticket::NONE),
    }
}
