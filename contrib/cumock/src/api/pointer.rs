//! What the driver knows of an address.

use super::{In, Out};
use crate::abi::*;
use crate::driver::Driver;
use crate::error::*;
use crate::memory::{Allocation, Kind};
use crate::process::call;
use crate::space::GRANULE;
use crate::thread;
use std::ffi::{c_uint, c_void};

/// Whether an attribute is eight bytes wide, and not four.
fn is_wide(attribute: c_uint) -> Result<bool> {
    match attribute {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        | CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
        | CU_POINTER_ATTRIBUTE_IS_MANAGED
        | CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        | CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        | CU_POINTER_ATTRIBUTE_MAPPED
        | CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES
        | CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE
        | CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => Ok(false),
        CU_POINTER_ATTRIBUTE_CONTEXT
        | CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        | CU_POINTER_ATTRIBUTE_HOST_POINTER
        | CU_POINTER_ATTRIBUTE_BUFFER_ID
        | CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
        | CU_POINTER_ATTRIBUTE_RANGE_SIZE
        | CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
        | CU_POINTER_ATTRIBUTE_MAPPING_SIZE
        | CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR
        | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => Ok(true),
        _ => Err(INVALID_VALUE),
    }
}

fn write(data: &Out<c_void>, attribute: c_uint, value: usize) -> Result {
    if is_wide(attribute)? { data.cast().set(value) } else { data.cast().set(value as u32) }
}

fn attribute_of(driver: &mut Driver, attribute: c_uint, addr: usize) -> Result<usize> {
    let current = thread::current().and_then(|it| Some(driver.contexts.probe(it).ok()?.device));
    let block = driver.memory.blocks.containing(addr).map(|it| (it.range(), it.store.offset));
    let memory = &driver.memory;
    let reservation = memory.reservation(addr);
    let Some(allocation @ Allocation { kind, .. }) = memory.find(addr) else {
        return match (attribute, reservation) {
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, Some(range)) => Ok(range.start),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, Some(range)) => Ok(range.len()),
            (CU_POINTER_ATTRIBUTE_MAPPED, Some(_)) => Ok(0),
            _ => Err(INVALID_VALUE),
        };
    };
    let physical = match kind {
        Kind::Mapped { handle, .. } => Some(&memory.physical[handle]),
        _ => None,
    };
    let (mapping, block_id) = block.unwrap_or_else(|| match allocation.import() {
        Some(import) => {
            let start = addr.min(allocation.addr) / GRANULE * GRANULE;
            (start..start + import.addresses.len(), allocation.buffer_id)
        }
        None => (allocation.range(), allocation.buffer_id),
    });
    let (range, managed) =
        (reservation.unwrap_or(allocation.range()), matches!(kind, Kind::Managed(_)));
    Ok(match attribute {
        CU_POINTER_ATTRIBUTE_CONTEXT => allocation.context,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE if allocation.is_host() => CU_MEMORYTYPE_HOST as usize,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE => CU_MEMORYTYPE_DEVICE as usize,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER => current.map(|_| addr).ok_or(INVALID_CONTEXT)?,
        CU_POINTER_ATTRIBUTE_HOST_POINTER if allocation.is_host() || managed => addr,
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS => (allocation.sync_memops || managed).into(),
        CU_POINTER_ATTRIBUTE_BUFFER_ID => allocation.buffer_id as usize,
        CU_POINTER_ATTRIBUTE_IS_MANAGED => managed.into(),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => allocation.device as usize,
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE => matches!(kind, Kind::Plain).into(),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => range.start,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE => range.len(),
        CU_POINTER_ATTRIBUTE_MAPPED => 1,
        CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES => {
            let of_pool = allocation.pool().map(|pool| memory.pools[&pool].handle_types);
            of_pool.or(physical.map(|it| it.properties.requestedHandleTypes)).unwrap_or(0) as usize
        }
        CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE => {
            let asked = physical.is_some_and(|it| it.properties.allocFlags[1] != 0);
            (driver.settings.faults.rdma && (asked || matches!(kind, Kind::Plain))).into()
        }
        CU_POINTER_ATTRIBUTE_ACCESS_FLAGS => {
            memory.access(allocation, current.ok_or(INVALID_CONTEXT)?) as usize
        }
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE => allocation.pool().unwrap_or(0),
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE => mapping.len(),
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR => mapping.start,
        CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID => block_id as usize,
        _ => return Err(INVALID_VALUE),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttribute(
    data: Out<c_void>,
    attribute: c_uint,
    addr: CUdeviceptr,
) -> CUresult {
    call("cuPointerGetAttribute", |driver| {
        write(&data, attribute, attribute_of(driver, attribute, addr)?)
    })
}

/// Unlike the call for one attribute, it succeeds for any address.
#[unsafe(no_mangle)]
pub extern "C" fn cuPointerGetAttributes(
    count: c_uint,
    attributes: In<c_uint>,
    data: In<Untyped>,
    addr: CUdeviceptr,
) -> CUresult {
    call("cuPointerGetAttributes", |driver| {
        require(count != 0, INVALID_VALUE)?;
        (0..count as usize).try_for_each(|index| {
            let attribute = attributes.get(index)?;
            let is_ordinal = attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
            let unknown = if is_ordinal { CU_DEVICE_INVALID as usize } else { 0 };
            let value = attribute_of(driver, attribute, addr).unwrap_or(unknown);
            write(&Out(data.get(index)?), attribute, value)
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuPointerSetAttribute(
    value: In<c_uint>,
    attribute: c_uint,
    addr: CUdeviceptr,
) -> CUresult {
    call("cuPointerSetAttribute", |driver| {
        require(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, INVALID_VALUE)?;
        let allocation = driver.memory.find_mut(addr).ok_or(INVALID_VALUE)?;
        require(!matches!(allocation.kind, Kind::Mapped { .. }), NOT_SUPPORTED)?;
        value.get(0).map(|value| allocation.sync_memops = value != 0)
    })
}

/// The mock takes no advice, so managed memory has no preferred place.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemRangeGetAttribute(
    data: Out<c_void>,
    room: usize,
    attribute: c_uint,
    addr: CUdeviceptr,
    len: usize,
) -> CUresult {
    call("cuMemRangeGetAttribute", |driver| {
        let managed = driver.memory.find(addr).filter(|it| matches!(it.kind, Kind::Managed(_)));
        let fits = managed.is_some_and(|it| (1..=it.range().end - addr).contains(&len));
        require(fits && room == 4, INVALID_VALUE)?;
        data.cast().set(match attribute {
            CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY => 0,
            CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION
            | CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION => CU_DEVICE_INVALID,
            _ => return Err(INVALID_VALUE),
        })
    })
}
