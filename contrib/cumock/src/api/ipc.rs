//! Sharing memory: the handles of `cuMemAlloc`'s memory, shareable handles, and dma-bufs.

use super::memory::{release_waiting, starting_at};
use super::{In, Out};
use crate::abi::*;
use crate::driver::{Current, Driver};
use crate::error::*;
use crate::memory::{Allocation, Kind};
use crate::process::call;
use crate::report::refuse;
use crate::share::{Shareable, Sort, Ticket};
use std::ffi::{c_uint, c_void};
use std::os::fd::IntoRawFd;

/// An address inside an allocation gives the handle of its start.
#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(out: Out<CUipcMemHandle>, addr: CUdeviceptr) -> CUresult {
    call("cuIpcGetMemHandle", |driver| {
        driver.current()?;
        let is_plain = driver.memory.find(addr).is_some_and(|it| matches!(it.kind, Kind::Plain));
        require(is_plain, INVALID_VALUE)?;
        out.set(CUipcMemHandle { reserved: driver.export(addr, Sort::Legacy, 0)? })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(
    out: Out<CUdeviceptr>,
    handle: CUipcMemHandle,
    flags: c_uint,
) -> CUresult {
    call("cuIpcOpenMemHandle_v2", |driver| {
        let Current { context, device } = driver.current()?;
        out.check().and(require(flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE))?;
        driver.outside_capture()?;
        let ticket = Ticket::decode(&handle.reserved, Sort::Legacy).ok_or(INVALID_VALUE)?;
        if ticket.nonce == driver.memory.heap.file()?.1 {
            return Err(refuse!(INVALID_CONTEXT, "the handle was made by this process"));
        }
        let opened = driver.memory.iter().filter_map(|it| match &it.kind {
            Kind::Opened { import, .. } if import.ticket.nonce == ticket.nonce => {
                Some((it, import.ticket))
            }
            _ => None,
        });
        let opened: Vec<_> = opened.filter(|(it, _)| it.device == device).collect();
        // One context of each device may open the handles of another process.
        require(opened.iter().all(|(it, _)| it.context == context), INVALID_CONTEXT)?;
        if let Some(addr) = opened.iter().find(|it| it.1 == ticket).map(|(it, _)| it.addr) {
            if let Some(Kind::Opened { references, .. }) =
                driver.memory.find_mut(addr).map(|it| &mut it.kind)
            {
                *references += 1;
            }
            return out.set(addr);
        }
        // The handle of memory that has been freed stands in the way of what took its place.
        let in_the_way = opened.iter().any(|(_, other)| {
            other.addr < ticket.addr + ticket.len && ticket.addr < other.addr + other.len
        });
        let kind = |import| Kind::Opened { import, references: 1 };
        let heap = ticket.heap().ok_or(INVALID_HANDLE)?;
        let allocation = driver.import(heap, ticket, Sort::Legacy, device, kind);
        let allocation = allocation.ok_or(INVALID_HANDLE)??;
        require(!in_the_way, ALREADY_MAPPED)?;
        if allocation.origin != driver.settings.gpu(device).ok() {
            require(driver.settings.faults.peer, PEER_ACCESS_UNSUPPORTED)?;
            require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE)?;
        }
        out.set(driver.memory.insert(Allocation { context, ..allocation }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcCloseMemHandle(addr: CUdeviceptr) -> CUresult {
    call("cuIpcCloseMemHandle", |driver| {
        let current = driver.current()?;
        driver.outside_capture()?;
        let opener = starting_at(driver, addr).map(|it| it.context);
        let (Some(opener), Some(Kind::Opened { references, .. })) =
            (opener, driver.memory.find_mut(addr).map(|it| &mut it.kind))
        else {
            return Err(refuse!(INVALID_VALUE, "no open handle is mapped at {addr:#x}"));
        };
        if opener != current.context {
            return Err(refuse!(INVALID_CONTEXT, "{addr:#x} was opened in context {opener:#x}"));
        }
        *references -= 1;
        if *references == 0 {
            release_waiting(driver, addr, current.device);
        }
        Ok(())
    })
}

/// Checks the types of handle that a pool or virtual memory is to be created with.
pub fn check_requested(driver: &Driver, types: c_uint) -> Result {
    let missing = types & !driver.settings.faults.handle_types();
    require(missing != CU_MEM_HANDLE_TYPE_FABRIC, NOT_PERMITTED)?;
    require(missing == 0, NOT_SUPPORTED)
}

/// Whether `wanted` is one type of handle, and among `allowed`.
pub fn check_type(wanted: c_uint, allowed: c_uint) -> Result {
    require(wanted.is_power_of_two() && wanted & allowed != 0, INVALID_VALUE)
}

/// Writes a shareable handle for the store with that label.
pub fn write_shareable(
    driver: &mut Driver,
    out: Out<c_void>,
    wanted: c_uint,
    sort: Sort,
    label: u64,
) -> Result {
    out.check()?;
    match wanted {
        CU_MEM_HANDLE_TYPE_FABRIC => {
            out.cast().set(Ticket::new(&mut driver.memory.heap, label)?.encode(sort))
        }
        _ => out.cast().set(driver.memory.heap.descriptor(label, &[label])?.into_raw_fd()),
    }
}

/// A descriptor is passed as the pointer itself, and a fabric handle by its address.
pub fn read_shareable(driver: &Driver, handle: Address, its_type: c_uint) -> Result<Shareable> {
    check_requested(driver, its_type).and(check_type(its_type, its_type))?;
    Ok(match its_type {
        CU_MEM_HANDLE_TYPE_FABRIC => Shareable::Fabric(In(handle as *const _).get(0)?),
        _ => Shareable::Descriptor(handle.try_into().map_err(|_| INVALID_VALUE)?),
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetHandleForAddressRange(
    out: Out<c_void>,
    addr: CUdeviceptr,
    len: usize,
    wanted: c_uint,
    flags: u64,
) -> CUresult {
    call("cuMemGetHandleForAddressRange", |driver| {
        driver.current()?;
        out.check()?;
        require(wanted == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && flags <= 1, INVALID_VALUE)?;
        // The one flag is for hosts with two paths between an adapter and a GPU.
        require(driver.settings.faults.dmabuf && flags == 0, NOT_SUPPORTED)?;
        out.cast().set(driver.dma_buf(addr, len)?.into_raw_fd())
    })
}
