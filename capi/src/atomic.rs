//! Atomics, in three generations of calls.
#![allow(unsafe_code)]

use ucp::raw::{Atomic, AtomicOp, Ticket, Width};
use ucs::Result;

use crate::{
    abi::*,
    datatype::{self, BYTES},
    operation::Options,
    place::Word,
    progress::block,
    request::Kind,
    rma::implicit,
    status::{self, invalid},
};

/// The operations by number. The calls that fetch use these numbers, and `ucp_atomic_post` its own.
const NUMBERED: &[AtomicOp] = {
    use AtomicOp::*;
    &[Add, Swap, CompareSwap, And, Or, Xor]
};
const POSTED: &[AtomicOp] = &[AtomicOp::Add, AtomicOp::And, AtomicOp::Or, AtomicOp::Xor];

#[inline(always)]
fn decode(ops: &[AtomicOp], opcode: u32, size: usize) -> Result<(AtomicOp, Width)> {
    let op = ops
        .get(opcode as usize)
        .ok_or_else(|| invalid(format!("{opcode} is not an atomic operation")))?;
    match size {
        4 => Ok((*op, Width::U32)),
        8 => Ok((*op, Width::U64)),
        _ => Err(invalid("an atomic works on one word of 4 or 8 bytes")),
    }
}

/// Runs an atomic on the bytes of a key.
///
/// # Safety
/// The arguments keep the contract.
#[inline(always)]
unsafe fn run(
    ep: ucp_ep_h,
    (rkey, at): (ucp_rkey_h, u64),
    what: Result<(AtomicOp, Width)>,
    operand: impl FnOnce(Width) -> Result<u64>,
    reply: Option<*mut c_void>,
    options: Options,
) -> ucs_status_ptr_t {
    let _lock = ep.worker.lock();
    let atomic = what.and_then(|(op, width)| match (op, reply) {
        (AtomicOp::CompareSwap, Some(at)) => {
            // SAFETY: the reply buffer brings in the value to store. As in UCX, a stated memory
            // type is only the operand's.
            let new = unsafe { Word { at, width }.load(ep.worker.raw.context(), None) }?;
            Ok(Atomic::compare_swap(width, operand(width)?, new))
        }
        (AtomicOp::CompareSwap, None) => Err(invalid("compare-and-swap needs a reply buffer")),
        _ => Ok(Atomic::new(op, width, operand(width)?)),
    });
    let is_forced = options.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    match atomic {
        // The operand has been copied, so nothing is left for a request to tell.
        Ok(atomic) if is_forced && reply.is_none() => {
            let posted = ep.worker.raw.atomic(ep.id, (&rkey, at), atomic, false, Ticket::NONE);
            status::pointer(implicit(&ep.worker, posted).min(UCS_OK))
        }
        Ok(atomic) if is_forced && !ep.worker.raw.atomic_is_ready(ep.id, &rkey, atomic.width) => {
            status::pointer(UCS_ERR_NO_RESOURCE)
        }
        Ok(atomic) => {
            let kind = reply.map_or(Kind::Plain, |reply| Kind::Fetch(reply, atomic.width));
            options.launch(ep.worker, kind, None, |ticket| {
                ep.worker.raw.atomic(ep.id, (&rkey, at), atomic, reply.is_some(), ticket)
            })
        }
        Err(error) => options.refuse(ep.worker, Kind::Plain, error),
    }
}

/// The oldest calls that fetch, which block.
///
/// # Safety
/// The arguments keep the contract.
unsafe fn fetch_now<T: Into<u64>>(
    ep: ucp_ep_h,
    place: (ucp_rkey_h, u64),
    opcode: ucp_atomic_op_t,
    operand: T,
    result: *mut T,
) -> ucs_status_t {
    let what = decode(NUMBERED, opcode, size_of::<T>());
    // SAFETY: passed on from the caller.
    unsafe {
        block(ep.worker, ucp_request_param_t::none(), |param| {
            run(ep, place, what, |_| Ok(operand.into()), Some(result.cast()), Options::new(param))
        })
    }
}

/// The same for compare-and-swap, whose result brings in the value to store.
///
/// # Safety
/// The arguments keep the contract.
unsafe fn compare_swap_now<T: Into<u64>>(
    ep: ucp_ep_h,
    place: (ucp_rkey_h, u64),
    [compare, swap]: [T; 2],
    result: *mut T,
) -> ucs_status_t {
    let width = if size_of::<T>() == 4 { Width::U32 } else { Width::U64 };
    // SAFETY: passed on from the caller.
    unsafe {
        if let Err(error) =
            (Word { at: result.cast(), width }).store(ep.worker.raw.context(), swap.into())
        {
            let _lock = ep.worker.lock();
            return ep.worker.failure(&error);
        }
        fetch_now(ep, place, UCP_ATOMIC_OP_CSWAP, compare, result)
    }
}

/// Runs an atomic on one word of a peer's memory; the operand is copied within the call. A reply
/// buffer gets the word's earlier value. For compare-and-swap, the operand is the value to compare
/// and the reply buffer brings the value to store.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: ucp_atomic_op_t,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: by the contract.
    unsafe {
        let options = Options::new(param);
        let size = datatype::contiguous(options.datatype(), 1).filter(|_| count == 1);
        let what = decode(NUMBERED, opcode, size.unwrap_or(0));
        run(
            ep,
            (rkey, remote_addr),
            what,
            |width| {
                Word { at: buffer.cast_mut(), width }
                    .load(ep.worker.raw.context(), options.memory_type())
            },
            options.reply_buffer(),
            options,
        )
    }
}

/// The older form of `ucp_atomic_op_nbx` with a reply buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: ucp_atomic_fetch_op_t,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let (param, what) =
        (ucp_request_param_t::older_send(BYTES, cb, 0), decode(NUMBERED, opcode, op_size));
    // SAFETY: by the contract.
    unsafe { run(ep, (rkey, remote_addr), what, |_| Ok(value), Some(result), Options::new(&param)) }
}

/// An atomic without a reply or a request. A flush proves that it took effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: ucp_atomic_post_op_t,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let (worker, _lock) = (&ep.worker, ep.worker.lock());
    match decode(POSTED, opcode, op_size) {
        Ok((op, width)) => {
            let atomic = Atomic::new(op, width, value);
            implicit(
                worker,
                worker.raw.atomic(ep.id, (&rkey, remote_addr), atomic, false, Ticket::NONE),
            )
            .min(UCS_OK)
        }
        Err(error) => worker.failure(&error),
    }
}

/// Posts a 32-bit add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add.into(), 4, remote_addr, rkey) }
}

/// A blocking 32-bit fetch-and-add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { fetch_now(ep, (rkey, remote_addr), UCP_ATOMIC_OP_ADD, add, result) }
}

/// A blocking 32-bit swap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { fetch_now(ep, (rkey, remote_addr), UCP_ATOMIC_OP_SWAP, swap, result) }
}

/// A blocking 32-bit compare-and-swap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { compare_swap_now(ep, (rkey, remote_addr), [compare, swap], result) }
}

/// Posts a 64-bit add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, 8, remote_addr, rkey) }
}

/// A blocking 64-bit fetch-and-add.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { fetch_now(ep, (rkey, remote_addr), UCP_ATOMIC_OP_ADD, add, result) }
}

/// A blocking 64-bit swap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { fetch_now(ep, (rkey, remote_addr), UCP_ATOMIC_OP_SWAP, swap, result) }
}

/// A blocking 64-bit compare-and-swap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { compare_swap_now(ep, (rkey, remote_addr), [compare, swap], result) }
}
