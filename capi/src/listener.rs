//! Listeners, through which clients that know only a socket address reach a worker.
#![allow(unsafe_code)]

use std::net::SocketAddr;

use ucp::raw::{Caller, ListenerId};

use crate::{
    abi::*,
    convert, endpoint,
    status::{call, invalid, required},
    worker::Worker,
};

pub struct Listener {
    worker: ucp_worker_h,
    id: ListenerId,
    address: SocketAddr,
    handler: Handler,
    arg: *mut c_void,
}

impl Object for ucp_listener {
    type Rust = Listener;
}

#[derive(Clone, Copy)]
enum Handler {
    Accepted(unsafe extern "C" fn(ucp_ep_h, *mut c_void)),
    Asked(unsafe extern "C" fn(ucp_conn_request_h, *mut c_void)),
}

/// Takes a client from the engine. Dropping it, if its listener is gone, turns it down.
#[cold]
pub fn called(worker: &Worker, id: ListenerId, caller: Caller) {
    let Some(listener) = worker.listeners.borrow().get(&id).copied() else { return };
    let Listener { worker, handler, arg, .. } = *listener;
    // SAFETY: the program gave the handler for this.
    unsafe {
        match handler {
            Handler::Asked(call) => call(Handle::new(caller), arg),
            Handler::Accepted(call) => match worker.raw.accept(caller) {
                Ok(id) => call(endpoint::adopt(worker, id), arg),
                Err(error) => _ = worker.failure(&error),
            },
        }
    }
}

/// Listens at a socket address, with exactly one of the two handlers. Port 0 takes a free port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    let _lock = worker.lock();
    // SAFETY: by the contract.
    call("ucp_listener_create", || unsafe {
        let address =
            required(flagged!(params.sockaddr, UCP_LISTENER_PARAM_FIELD_SOCK_ADDR), "sockaddr")?;
        let accepted = flagged!(params.accept_handler, UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER)
            .and_then(|it| Some((Handler::Accepted(it.cb?), it.arg)));
        let asked = flagged!(params.conn_handler, UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
            .and_then(|it| Some((Handler::Asked(it.cb?), it.arg)));
        let (handler, arg) = (accepted.xor(asked)).ok_or_else(|| {
            invalid("exactly one of accept_handler and conn_handler must be given")
        })?;
        let (id, address) = worker.raw.listen(convert::socket_address(address.addr)?)?;
        let listener = Handle::new(Listener { worker, id, address, handler, arg });
        worker.listeners.borrow_mut().insert(id, listener);
        listener_p.write(listener);
        Ok(())
    })
}

/// Stops listening. Clients that the handler was given can still be accepted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    let Listener { worker, id, .. } = *listener;
    let _lock = worker.lock();
    worker.listeners.borrow_mut().remove(&id);
    worker.raw.close_listener(id);
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { listener.take() });
}

/// Tells where a listener listens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        answer!(attr.sockaddr, UCP_LISTENER_ATTR_FIELD_SOCKADDR, convert::storage(listener.address))
    };
    UCS_OK
}

/// Turns a client down. Its endpoint fails with `UCS_ERR_REJECTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    _listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { conn_request.take() });
    UCS_OK
}

/// Tells who a waiting client is. Its id is 0 if it sent none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        answer!(
            attr.client_address,
            UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR,
            convert::storage(conn_request.client_address())
        );
        answer!(attr.client_id, UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID, conn_request.client_id());
    }
    UCS_OK
}
