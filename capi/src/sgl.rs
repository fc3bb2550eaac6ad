//! Scattered puts and gets: many pieces, each with its own address and key, under one request.
//!
//! The whole list is checked before any piece moves. Each piece is then an access with a request of
//! its own, which the program never sees. The list's request ends with the last of those.
#![allow(unsafe_code)]

use std::slice;

use ucp::raw::{Access, Posted, Ticket};
use ucs::Result;

use crate::{
    abi::*,
    datatype::{BYTES, Buffer},
    operation::Options,
    place::Hints,
    request::{Kind, Request, Start, ucp_request_release},
    status::{self, invalid, required, unsupported},
};

/// One piece, with its local buffer as a source or a target.
struct Piece<T> {
    local: T,
    address: u64,
    key: ucp_rkey_h,
}

/// # Safety
/// `start` is null, or leads to `count` values.
unsafe fn array<'a, T>(start: Option<*const T>, count: usize, name: &str) -> Result<&'a [T]> {
    let start = required(start.filter(|start| !start.is_null()), name)?;
    // SAFETY: passed on from the caller.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

/// The pieces that are not empty, if the peer's keys give `access` to all.
///
/// # Safety
/// The arguments keep the contract, here and in the functions below.
unsafe fn pieces<T>(
    (local, count): (*const c_void, usize),
    options: Options,
    access: Access,
    convert: impl Fn(Buffer<'_>) -> Result<T>,
) -> Result<Vec<Piece<T>>> {
    let (_, remote, remote_count) = (options.remote())
        .filter(|&(datatype, remote, _)| datatype == UCP_DATATYPE_SGL && !remote.is_null())
        .ok_or_else(|| invalid("an SGL needs `remote`, and a `remote_datatype` that is SGL too"))?;
    if local.is_null() {
        return Err(invalid("the local SGL is NULL"));
    } else if let Some(other) = remote_count.filter(|&other| other != count) {
        return Err(invalid(format!("an SGL has {count} local pieces, but {other} remote ones")));
    }
    let (local, remote) =
        (local.cast::<ucp_dt_local_sgl_t>(), remote.cast::<ucp_dt_remote_sgl_t>());
    // SAFETY: by the contract, each flagged array has `count` entries.
    unsafe {
        let buffers = flagged!(local.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS);
        let lengths = flagged!(local.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS);
        let addresses = flagged!(remote.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS);
        let rooms = flagged!(remote.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS);
        let (buffers, lengths, addresses, rooms, keys) = (
            array(buffers, count, "buffers")?,
            array(lengths, count, "the local lengths")?,
            array(addresses, count, "remote_addrs")?,
            array(rooms, count, "the remote lengths")?,
            array(flagged!(remote.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS), count, "rkeys")?,
        );
        let memhs = flagged!(local.memhs, UCP_DT_LOCAL_SGL_FIELD_MEMHS);
        let memhs = memhs.map(|it| array(Some(it), count, "memhs")).transpose()?;
        if let Some(counts) = flagged!(local.counts, UCP_DT_LOCAL_SGL_FIELD_COUNTS)
            && array(Some(counts), count, "counts")?.iter().any(|&it| it != 1)
        {
            return Err(unsupported("repeated pieces in an SGL").with_remedy("list each block"));
        }
        let piece = |at: usize| {
            let (len, address, key) = (lengths[at], addresses[at], keys[at]);
            if len != rooms[at] {
                return Err(invalid(format!("it has {len} local bytes, but {} remote", rooms[at])));
            } else if key.is_null() {
                return Err(invalid("its key is NULL"));
            }
            key.check(address, len, access)?;
            let hints = Hints { memory_type: options.memory_type(), memh: memhs.map(|it| it[at]) };
            let local = convert(Buffer::find(BYTES, (buffers[at], len), hints)?)?;
            Ok(Piece { local, address, key })
        };
        (0..count)
            .filter(|&at| (lengths[at], rooms[at]) != (0, 0))
            .map(|at| piece(at).map_err(|error| error.context(format!("piece {at} of an SGL"))))
            .collect()
    }
}

/// Until the list's request ends, the value of its result counts its open pieces.
fn count_piece(whole: Request, change: i64) -> u64 {
    let open = whole.result().get()[0].wrapping_add_signed(change);
    whole.result().set([open, 0]);
    open
}

unsafe extern "C" fn piece_has_ended(_: *mut c_void, status: ucs_status_t, whole: *mut c_void) {
    // SAFETY: `launch` gave it, and it is pending while it has open pieces.
    let whole = unsafe { Request::from_c(whole) };
    whole.keep_first_failure(status);
    if count_piece(whole, -1) == 0 {
        whole.report();
    }
}

fn launch<T>(
    worker: ucp_worker_h,
    options: Options,
    pieces: Result<Vec<Piece<T>>>,
    post: impl Fn(Piece<T>, Ticket) -> Result<Posted>,
) -> ucs_status_ptr_t {
    // SAFETY: the ticket is of one of our requests, and each piece's is new and from the pool.
    options.launch(worker, Kind::Plain, None, |ticket| unsafe {
        let whole = Request::from_raw(ticket.as_ptr().expect("it has a request"));
        let callback = ucp_request_callback_t { send: Some(piece_has_ended) };
        for piece in pieces? {
            let start =
                Start { kind: Kind::Plain, callback, user_data: whole.to_c(), datatype: None };
            let part = Request::start(worker, None, start);
            let status = match post(piece, part.ticket()) {
                Ok(Posted::Pending) => {
                    count_piece(whole, 1);
                    ucp_request_release(part.to_c());
                    continue;
                }
                Ok(Posted::Done) => part.absorb(),
                Err(error) => worker.failure(&error),
            };
            part.retract(status);
            whole.keep_first_failure(status);
        }
        Ok(if count_piece(whole, 0) == 0 { Posted::Done } else { Posted::Pending })
    })
}

#[cold]
pub unsafe fn put(
    ep: ucp_ep_h,
    list: (*const c_void, usize),
    options: Options,
) -> ucs_status_ptr_t {
    if options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return status::pointer(UCS_ERR_NO_RESOURCE);
    }
    let raw = &ep.worker.raw;
    // SAFETY: passed on from the caller.
    let pieces = unsafe {
        pieces(list, options, Access::REMOTE_WRITE, |it| Ok(it.source(raw.context())?.0))
    };
    launch(ep.worker, options, pieces, |it, ticket| {
        raw.put(ep.id, &it.key, it.address, it.local, ticket)
    })
}

#[cold]
pub unsafe fn get(
    ep: ucp_ep_h,
    list: (*const c_void, usize),
    options: Options,
) -> ucs_status_ptr_t {
    let raw = &ep.worker.raw;
    // SAFETY: passed on from the caller.
    let pieces =
        unsafe { pieces(list, options, Access::REMOTE_READ, |it| Ok(it.target(raw.context())?.0)) };
    launch(ep.worker, options, pieces, |it, ticket| {
        raw.get(ep.id, &it.key, it.address, it.local, ticket)
    })
}
