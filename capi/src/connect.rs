//! Making, asking and closing endpoints.
#![allow(unsafe_code)]

use ucp::raw::{Close, Done, EndpointId, Ticket};
use ucs::Result;

use crate::{
    abi::*,
    convert,
    datatype::BYTES,
    endpoint::{Endpoint, adopt},
    operation::Options,
    progress::block,
    request::{Kind, Request},
    status::{self, call, invalid, required, unsupported},
    worker::Worker,
};

/// # Safety
/// `params` keeps the contract.
unsafe fn connect(worker: &Worker, params: *const ucp_ep_params_t) -> Result<EndpointId> {
    // SAFETY: passed on from the caller, for whom this is the last use of a waiting client.
    unsafe {
        let flags = flagged!(params.flags, UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        if flagged!(params.err_mode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
            > Some(UCP_ERR_HANDLING_MODE_FAILOVER)
        {
            return Err(unsupported("that mode of error handling"));
        }
        if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0
            && let Some(server) = flagged!(params.sockaddr, UCP_EP_PARAM_FIELD_SOCK_ADDR)
        {
            let local = flagged!(params.local_sockaddr, UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
            let local = local.map(|local| convert::socket_address(local.addr)).transpose()?;
            let id =
                if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { worker.client_id } else { 0 };
            return worker.raw.dial(convert::socket_address(server.addr)?, local, id, None);
        }
        if let Some(caller) = flagged!(params.conn_request, UCP_EP_PARAM_FIELD_CONN_REQUEST) {
            return worker.raw.accept(*required(caller.take(), "conn_request")?);
        }
        let address = flagged!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
        let address = required(
            address,
            "address, conn_request, or sockaddr with UCP_EP_PARAMS_FLAGS_CLIENT_SERVER",
        )?;
        let address = convert::packed(address.cast())?;
        match flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK {
            0 => worker.raw.connect(address, None),
            _ => worker.raw.connect_in_pairs(address),
        }
    }
}

/// Makes an endpoint from a worker's address, a listener's socket address or a waiting client. It
/// never waits for the peer, and operations may be posted at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    let _lock = worker.lock();
    // SAFETY: by the contract.
    call("ucp_ep_create", || unsafe {
        let ep = adopt(worker, connect(&worker, params)?);
        ep.apply(params);
        ep_p.write(ep);
        Ok(())
    })
}

/// Changes an endpoint's error handler, user data or name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    status::pointer(call("ucp_ep_modify_nb", || unsafe {
        if (*params).field_mask & (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR)
            != 0
        {
            return Err(invalid("an endpoint's peer cannot be changed"));
        }
        ep.apply(params);
        Ok(())
    }))
}

/// Closes an endpoint after a flush, or with `UCP_EP_CLOSE_FLAG_FORCE` at once, by cancelling what
/// is unfinished. Receives from its stream end within the call, and other operations in progress
/// calls. The handle is then gone. A peer that has left already is no error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let Endpoint { worker, id, .. } = *ep;
    let _lock = worker.lock();
    if ep.is_closed.replace(true) {
        return status::pointer(UCS_ERR_NOT_CONNECTED);
    }
    worker.endpoints.borrow_mut().remove(&id);
    // SAFETY: by the contract.
    let options = unsafe { Options::new(param) };
    let result = if options.flags() & UCP_EP_CLOSE_FLAG_FORCE != 0 {
        let _goes_on_alone = worker.raw.close(id, Close::Force, None, Ticket::NONE);
        options.launch(worker, Kind::Plain, None, |ticket| Ok(ticket.done_now(Done::default())))
    } else {
        let close = |ticket| worker.raw.close(id, Close::Flush, None, ticket);
        options.launch(worker, Kind::Plain, None, close)
    };
    if ep.receives.get() > 0 {
        // SAFETY: every request among the events is one of ours, and stays until it is reported.
        let request = |it| unsafe { Request::from_raw(it) };
        let is_its = |it| matches!(request(it).kind(), Kind::Stream(from) if from.id == id);
        worker.raw.withdraw(is_its).into_iter().for_each(|it| request(it).report());
    }
    // SAFETY: by the contract, this is the handle's last use, and no request refers to it now.
    drop(unsafe { ep.take() });
    result
}

/// The older form of `ucp_ep_close_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
    // SAFETY: by the contract.
    unsafe { ucp_ep_close_nbx(ep, &ucp_request_param_t::older(BYTES, None, flags)) }
}

/// The oldest form of a flushing close.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe { ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH) }
}

/// A flushing close that makes progress until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    // SAFETY: by the contract.
    unsafe { block(ep.worker, ucp_request_param_t::none(), |param| ucp_ep_close_nbx(ep, param)) };
}

/// Tells facts about an endpoint. Only one that a listener introduced has socket addresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    let _lock = ep.worker.lock();
    let info = match ep.worker.raw.endpoint_info(ep.id) {
        Ok(info) => info,
        Err(error) => return ep.worker.failure(&error),
    };
    // SAFETY: by the contract; an entry is written only as far as `entry_size` goes.
    unsafe {
        answer!(attr.name, UCP_EP_ATTR_FIELD_NAME, ep.name());
        answer!(attr.user_data, UCP_EP_ATTR_FIELD_USER_DATA, ep.user_data.get());
        if let Some(room) = flagged!(attr.transports, UCP_EP_ATTR_FIELD_TRANSPORTS) {
            let mut lanes = Vec::new();
            for lane in &info.lanes {
                let names = [ep.worker.intern(&lane.transport), ep.worker.intern(&lane.device)];
                if !lanes.contains(&names) && lanes.len() < room.num_entries as usize {
                    let fields = (room.entry_size / size_of::<*const c_char>()).min(names.len());
                    let entry = room.entries.byte_add(lanes.len() * room.entry_size);
                    entry.cast::<*const c_char>().copy_from(names.as_ptr(), fields);
                    lanes.push(names);
                }
            }
            (*attr).transports.num_entries = lanes.len() as c_uint;
        }
        if (*attr).field_mask
            & (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR)
            != 0
        {
            let Some((local, remote)) = info.sockets else { return UCS_ERR_NOT_CONNECTED };
            answer!(attr.local_sockaddr, UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR, convert::storage(local));
            answer!(
                attr.remote_sockaddr,
                UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR,
                convert::storage(remote)
            );
        }
    }
    UCS_OK
}

/// Estimates the time of one message from the nominal figures of the endpoint's lane.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    call("ucp_ep_evaluate_perf", || unsafe {
        let size = required(
            flagged!(param.message_size, UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE),
            "message_size",
        )?;
        let time = ep.worker.raw.estimate(ep.id, size)?;
        answer!(attr.estimated_time, UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME, time.as_secs_f64());
        Ok(())
    })
}
