//! Device, managed and pinned memory that belongs to a context.

use super::Out;
use crate::abi::*;
use crate::counts::Count;
use crate::driver::Current;
use crate::error::*;
use crate::memory::{Allocation, Kind};
use crate::process::{Locked, call};
use crate::report::refuse;
use crate::space;
use crate::stream::Role;
use std::ffi::c_uint;

/// The first steps of a call that allocates or frees.
fn begin(driver: &mut Locked) -> Result<Current> {
    let current = driver.current()?;
    driver.outside_capture().map(|()| current)
}

/// Frees memory in a call that may wait for the whole device. Programs count on that for the default stream, which they
/// may have used through calls that look synchronous, so only that is run first.
pub fn release_waiting(driver: &mut Locked, addr: usize, device: CUdevice) {
    driver.counts.add(Count::ImplicitWaits, device, 1);
    for end in driver.streams.ends(|stream| stream.role == Role::Legacy && stream.device == device)
    {
        driver.wait(end);
    }
    driver.release(addr);
}

/// The allocation that starts at `addr`.
pub fn starting_at(driver: &Locked, addr: usize) -> Option<&Allocation> {
    driver.memory.find(addr).filter(|it| it.addr == addr)
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemAlloc_v2(out: Out<CUdeviceptr>, len: usize) -> CUresult {
    call("cuMemAlloc_v2", |driver| {
        let Current { context, device } = begin(driver)?;
        out.check().and(require(len != 0, INVALID_VALUE))?;
        let total = driver.settings.faults.memory;
        out.set(driver.memory.allocate(context, None, device, len, total)?)
    })
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemAllocManaged(out: Out<CUdeviceptr>, len: usize, flags: c_uint) -> CUresult {
    call("cuMemAllocManaged", |driver| {
        let Current { context, device } = begin(driver)?;
        let attached = [CU_MEM_ATTACH_GLOBAL, CU_MEM_ATTACH_HOST].contains(&flags);
        out.check().and(require(len != 0 && attached, INVALID_VALUE))?;
        out.set(driver.memory.allocate_open(context, device, len, true)?)
    })
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemFree_v2(addr: CUdeviceptr) -> CUresult {
    call("cuMemFree_v2", |driver| {
        let current = begin(driver)?;
        match starting_at(driver, addr).map(|it| &it.kind) {
            Some(Kind::Plain | Kind::Managed(_)) => release_waiting(driver, addr, current.device),
            Some(Kind::Pooled(_) | Kind::Imported { .. }) => driver.release(addr),
            None if addr == 0 => {}
            _ => return Err(refuse!(INVALID_VALUE, "no allocation to free starts at {addr:#x}")),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> CUresult {
    call("cuMemGetInfo_v2", |driver| {
        let (device, all) = (driver.current()?.device, driver.settings.faults.memory);
        free.offer(all.saturating_sub(driver.memory.used[device as usize]));
        total.offer(all);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAddressRange_v2(
    base: Out<CUdeviceptr>,
    len: Out<usize>,
    addr: CUdeviceptr,
) -> CUresult {
    call("cuMemGetAddressRange_v2", |driver| {
        driver.current()?;
        let allocation = driver.memory.find(addr).ok_or(NOT_FOUND)?;
        base.offer(allocation.addr);
        len.offer(allocation.len);
        Ok(())
    })
}

fn allocate_host(driver: &mut Locked, out: Out<Address>, len: usize, flags: c_uint) -> Result {
    let Current { context, device } = begin(driver)?;
    out.check().and(require(flags < 8, INVALID_VALUE))?;
    out.set(if len == 0 { 0 } else { driver.memory.allocate_open(context, device, len, false)? })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(out: Out<Address>, len: usize, flags: c_uint) -> CUresult {
    call("cuMemHostAlloc", |driver| allocate_host(driver, out, len, flags))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocHost_v2(out: Out<Address>, len: usize) -> CUresult {
    call("cuMemAllocHost_v2", |driver| allocate_host(driver, out, len, 0))
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemFreeHost(addr: Address) -> CUresult {
    call("cuMemFreeHost", |driver| {
        let current = begin(driver)?;
        match starting_at(driver, addr).map(|it| &it.kind) {
            Some(Kind::Pinned(_)) => release_waiting(driver, addr, current.device),
            None if addr == 0 => {}
            _ => return Err(refuse!(INVALID_VALUE, "no pinned allocation starts at {addr:#x}")),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostRegister_v2(addr: Address, len: usize, flags: c_uint) -> CUresult {
    call("cuMemHostRegister_v2", |driver| {
        let Current { context, device } = begin(driver)?;
        let end = addr.checked_add(len).filter(|_| addr != 0 && len != 0 && flags < 16);
        match driver.memory.last_in(addr..end.ok_or(INVALID_VALUE)?).map(|it| &it.kind) {
            Some(Kind::Registered) => return Err(HOST_MEMORY_ALREADY_REGISTERED),
            Some(_) => return Err(INVALID_VALUE),
            None => {}
        }
        let writable = flags & CU_MEMHOSTREGISTER_READ_ONLY == 0;
        require(space::is_accessible(addr, len, writable), INVALID_VALUE)?;
        let allocation = Allocation::new(addr, len, addr, Kind::Registered, device);
        driver.memory.insert(Allocation { context, ..allocation });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostUnregister(addr: Address) -> CUresult {
    call("cuMemHostUnregister", |driver| {
        let current = begin(driver)?;
        let Some(Kind::Registered) = starting_at(driver, addr).map(|it| &it.kind) else {
            return Err(refuse!(HOST_MEMORY_NOT_REGISTERED, "no registration starts at {addr:#x}"));
        };
        release_waiting(driver, addr, current.device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostGetDevicePointer_v2(
    out: Out<CUdeviceptr>,
    addr: Address,
    flags: c_uint,
) -> CUresult {
    call("cuMemHostGetDevicePointer_v2", |driver| {
        driver.current()?;
        let pinned = driver.memory.find(addr).is_some_and(Allocation::is_host);
        require(pinned && flags == 0, INVALID_VALUE)?;
        out.set(addr)
    })
}
