//! Mapped memory, and the keys to it.
#![allow(unsafe_code)]

use ucp::{
    MemoryKind,
    raw::{Access, Mapping, Placement},
};

use crate::{
    abi::*,
    convert, place,
    status::{call, invalid, required, unsupported},
};

fn access(prot: ucp_mem_map_prot) -> Access {
    let grant = |bit, access| if prot & bit != 0 { access } else { Access::empty() };
    let access = grant(UCP_MEM_MAP_PROT_LOCAL_WRITE, Access::LOCAL_WRITE)
        | grant(UCP_MEM_MAP_PROT_REMOTE_READ, Access::REMOTE_READ)
        | grant(UCP_MEM_MAP_PROT_REMOTE_WRITE, Access::REMOTE_WRITE);
    let both = access.contains(Access::REMOTE_READ | Access::REMOTE_WRITE);
    if both { access | Access::REMOTE_ATOMIC } else { access }
}

/// Lets peers with the key reach memory, or with `UCP_MEM_MAP_ALLOCATE` allocates memory that
/// local peers reach by plain loads and stores. Allocated memory lies at the given address if that
/// is free, and with `UCP_MEM_MAP_FIXED` replaces what was mapped there. An empty mapping lies at NULL.
/// With a CUDA `memory_type` it allocates in the thread's current CUDA context, at any address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: by the contract, which also keeps the memory in place until it is unmapped.
    call("ucp_mem_map", || unsafe {
        if (*params).field_mask & UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER != 0 {
            return Err(unsupported("exported memory handles"));
        }
        let stated = flagged!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE);
        let kind = stated.map_or(Ok(None), place::kind_of)?.unwrap_or_default();
        let len = required(flagged!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH), "length")?;
        let address = flagged!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let flags = flagged!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let access =
            flagged!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT).map_or(Access::all(), access);
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let (allocates, fixed) =
            (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0);
        let allocate = |at| Mapping::allocate(&context.inner, len, at, access);
        let misplaced =
            || invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and the address of a page");
        let mapping = if fixed && address.addr() % page != 0 {
            Err(misplaced())
        } else if len == 0 {
            allocate(None)
        } else if fixed && (!allocates || address.is_null()) {
            Err(misplaced())
        } else if flags & UCP_MEM_MAP_LOCK != 0 && flags & UCP_MEM_MAP_NONBLOCK != 0 {
            Err(invalid("UCP_MEM_MAP_LOCK and UCP_MEM_MAP_NONBLOCK exclude each other"))
        } else if !allocates {
            Mapping::new(&context.inner, address.cast(), len, access)
        } else if kind != MemoryKind::Host && fixed {
            Err(unsupported("UCP_MEM_MAP_FIXED for GPU memory"))
        } else if kind != MemoryKind::Host {
            Mapping::allocate_on(&context.inner, kind, None, len, access)
        } else if fixed {
            allocate(Some(Placement::over(address.addr())))
        } else if address.addr() >= page {
            allocate(Some(Placement::free(address.addr() / page * page)))
                .or_else(|_| allocate(None))
        } else {
            allocate(None)
        };
        memh_p.write(Handle::new(mapping?));
        Ok(())
    })
}

/// Ends peers' access to memory, and frees it if it was allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(_context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { memh.take() });
    UCS_OK
}

/// Tells where mapped memory lies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe {
        answer!(attr.address, UCP_MEM_ATTR_FIELD_ADDRESS, memh.address().cast());
        answer!(attr.length, UCP_MEM_ATTR_FIELD_LENGTH, memh.size());
        answer!(attr.mem_type, UCP_MEM_ATTR_FIELD_MEM_TYPE, place::type_of(memh.kind()));
    }
    UCS_OK
}

/// Checks the range, and needs no advice: what a device reaches is pinned when it is mapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_advise(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_mem_advise", || unsafe {
        let address =
            required(flagged!(params.address, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS), "address")?;
        let len = required(flagged!(params.length, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH), "length")?;
        let advice =
            required(flagged!(params.advice, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE), "advice")?;
        if advice > UCP_MADV_WILLNEED {
            return Err(invalid(format!("{advice} is not an advice")));
        }
        let room = memh.size().checked_sub(address.addr().wrapping_sub(memh.address().addr()));
        if room < Some(len) {
            return Err(invalid(format!("{len} bytes at {address:p} lie outside the mapping")));
        }
        Ok(())
    })
}

/// Packs the key to mapped memory, until `ucp_rkey_buffer_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_pack(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    let params = ucp_memh_pack_params_t { field_mask: 0, flags: 0 };
    // SAFETY: by the contract.
    unsafe { ucp_memh_pack(memh, &params, rkey_buffer_p, size_p) }
}

/// The newer form of `ucp_rkey_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: by the contract.
    call("ucp_memh_pack", || unsafe {
        if flagged!(params.flags, UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0)
            & UCP_MEMH_PACK_FLAG_EXPORT
            != 0
        {
            return Err(unsupported("exported memory handles"));
        }
        (*buffer_p, *buffer_size_p) = (convert::allocated(memh.key(), 0)?, memh.key().len());
        Ok(())
    })
}

/// Frees a packed key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    // SAFETY: it came from `convert::allocated`.
    unsafe { libc::free(rkey_buffer) }
}

/// The newer form of `ucp_rkey_buffer_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    // SAFETY: by the contract.
    unsafe { ucp_rkey_buffer_release(buffer) }
}

/// Unpacks a key from the endpoint's peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    let _lock = ep.worker.lock();
    // SAFETY: by the contract.
    call("ucp_ep_rkey_unpack", || unsafe {
        rkey_p.write(Handle::new(ep.worker.raw.import(ep.id, convert::packed(rkey_buffer)?)?));
        Ok(())
    })
}

/// Gives a pointer to a peer's address, if that is host memory and is mapped into this process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    let Some(local) = rkey.locate(raddr) else {
        let is_host = rkey.kind() == MemoryKind::Host;
        return if is_host { UCS_ERR_INVALID_ADDR } else { UCS_ERR_UNREACHABLE };
    };
    // SAFETY: by the contract.
    unsafe { addr_p.write(local.cast()) };
    UCS_OK
}

/// Orders two keys. They are equal only if they are to the same mapping.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_compare(
    _worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    _params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    // SAFETY: by the contract.
    unsafe { result.write(rkey1.identity().cmp(&rkey2.identity()) as c_int) };
    UCS_OK
}

/// Frees a key. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    // SAFETY: by the contract, this is the handle's last use.
    drop(unsafe { rkey.take() });
}
