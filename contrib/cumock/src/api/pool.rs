//! Pools, and allocation in stream order.

use super::ipc::{check_requested, check_type, read_shareable, write_shareable};
use super::memory::starting_at;
use super::vmm::grant;
use super::{In, Out};
use crate::abi::*;
use crate::driver::Driver;
use crate::error::*;
use crate::memory::{Access, Kind, Pool};
use crate::process::call;
use crate::report::refuse;
use crate::share::{Label, Sort, Ticket};
use crate::stream::{Cause, Work};
use std::ffi::{c_uint, c_void};

fn find(driver: &mut Driver, pool: CUmemoryPool) -> Result<&mut Pool> {
    let found = driver.memory.pools.get_mut(&pool).filter(|it| !it.destroyed);
    found.ok_or_else(|| refuse!(INVALID_VALUE, "{pool:#x} is no pool, or was destroyed"))
}

fn create(driver: &mut Driver, device: CUdevice, handle_types: c_uint) -> Result<CUmemoryPool> {
    require(driver.settings.faults.pools, NOT_SUPPORTED)?;
    let (gpu, handle, mut access) =
        (driver.settings.gpu(device)?, driver.new_handle(), Access::default());
    access[device as usize] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let pool =
        Pool { device, gpu, handle_types, access, label: None, source: None, destroyed: false };
    driver.memory.pools.insert(handle, pool);
    Ok(handle)
}

/// A device's default pool and its current one.
fn pools_of(driver: &mut Driver, device: CUdevice) -> Result<(CUmemoryPool, CUmemoryPool)> {
    if !driver.memory.device_pools.contains_key(&device) {
        let pool = create(driver, device, 0)?;
        driver.memory.device_pools.insert(device, (pool, pool));
    }
    Ok(driver.memory.device_pools[&device])
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetDefaultMemPool(out: Out<CUmemoryPool>, device: CUdevice) -> CUresult {
    call("cuDeviceGetDefaultMemPool", |driver| out.set(pools_of(driver, device)?.0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetMemPool(out: Out<CUmemoryPool>, device: CUdevice) -> CUresult {
    call("cuDeviceGetMemPool", |driver| out.set(pools_of(driver, device)?.1))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool) -> CUresult {
    call("cuDeviceSetMemPool", |driver| {
        let (default, found) = (pools_of(driver, device)?.0, find(driver, pool)?);
        require(found.device == device && found.source.is_none(), INVALID_VALUE)?;
        driver.memory.device_pools.insert(device, (default, pool));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolCreate(out: Out<CUmemoryPool>, wanted: In<CUmemPoolProps>) -> CUresult {
    call("cuMemPoolCreate", |driver| {
        let wanted = out.check().and(wanted.get(0))?;
        let pinned = wanted.allocType == CU_MEM_ALLOCATION_TYPE_PINNED;
        require(pinned && wanted.reserved == [0; 54], INVALID_VALUE)?;
        check_requested(driver, wanted.handleTypes)?;
        let device = driver.located(wanted.location)?;
        out.set(create(driver, device, wanted.handleTypes)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolDestroy(pool: CUmemoryPool) -> CUresult {
    call("cuMemPoolDestroy", |driver| {
        if driver.memory.device_pools.values().any(|pools| pools.0 == pool) {
            return Err(refuse!(INVALID_VALUE, "a device's default pool cannot be destroyed"));
        }
        find(driver, pool)?.destroyed = true;
        for pools in driver.memory.device_pools.values_mut().filter(|pools| pools.1 == pool) {
            pools.1 = pools.0;
        }
        driver.memory.collect_pool(pool);
        Ok(())
    })
}

/// The mock's pools keep no spare memory, so their attributes change nothing.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAttribute(
    pool: CUmemoryPool,
    attribute: c_uint,
    value: Address,
) -> CUresult {
    call("cuMemPoolSetAttribute", |driver| {
        find(driver, pool)?;
        require(matches!(attribute, 1..=4 | 6 | 8) && value != 0, INVALID_VALUE)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolTrimTo(pool: CUmemoryPool, _keep: usize) -> CUresult {
    call("cuMemPoolTrimTo", |driver| find(driver, pool).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAccess(
    pool: CUmemoryPool,
    grants: In<CUmemAccessDesc>,
    count: usize,
) -> CUresult {
    call("cuMemPoolSetAccess", |driver| {
        let Pool { gpu, mut access, .. } = *find(driver, pool)?;
        grant(driver, &mut access, gpu, &grants, count)?;
        find(driver, pool).map(|pool| pool.access = access)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolGetAccess(
    flags: Out<c_uint>,
    pool: CUmemoryPool,
    location: In<CUmemLocation>,
) -> CUresult {
    call("cuMemPoolGetAccess", |driver| {
        let device = driver.located(location.get(0)?)?;
        flags.set(find(driver, pool)?.access[device as usize])
    })
}

fn allocate(driver: &mut Driver, out: Out<CUdeviceptr>, len: usize, pool: CUmemoryPool) -> Result {
    let found = out.check().and(find(driver, pool))?;
    if found.source.is_some() {
        return Err(refuse!(INVALID_VALUE, "an imported pool cannot allocate"));
    }
    let (device, total) = (found.device, driver.settings.faults.memory);
    out.set(if len == 0 { 0 } else { driver.memory.allocate(0, Some(pool), device, len, total)? })
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemAllocAsync(out: Out<CUdeviceptr>, len: usize, stream: CUstream) -> CUresult {
    call("cuMemAllocAsync", |driver| {
        let device = driver.stream(stream)?.1.device;
        let pool = pools_of(driver, device)?.1;
        allocate(driver, out, len, pool)
    })
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemAllocFromPoolAsync(
    out: Out<CUdeviceptr>,
    len: usize,
    pool: CUmemoryPool,
    stream: CUstream,
) -> CUresult {
    call("cuMemAllocFromPoolAsync", |driver| {
        driver.stream(stream)?;
        allocate(driver, out, len, pool)
    })
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemFreeAsync(addr: CUdeviceptr, stream: CUstream) -> CUresult {
    call("cuMemFreeAsync", |driver| {
        let (stream, _) = driver.stream(stream)?;
        match starting_at(driver, addr).map(|it| &it.kind) {
            Some(Kind::Plain | Kind::Pooled(_) | Kind::Imported { .. }) => {}
            None if addr == 0 => return Ok(()),
            _ => return Err(refuse!(INVALID_VALUE, "no allocation to free starts at {addr:#x}")),
        }
        driver.submit(stream, Work::Free(addr))?;
        // On an idle stream the address is free at once.
        let end = driver.streams.end(stream);
        driver.streams.advance(end, Cause::Query);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolExportToShareableHandle(
    out: Out<c_void>,
    pool: CUmemoryPool,
    wanted: c_uint,
    flags: u64,
) -> CUresult {
    call("cuMemPoolExportToShareableHandle", |driver| {
        let (sort, host, found) = (Sort::Pool, driver.settings.faults.host, find(driver, pool)?);
        let Pool { gpu, handle_types, .. } = *found;
        require(flags == 0 && found.source.is_none(), INVALID_VALUE)?;
        check_type(wanted, handle_types)?;
        let mut store = match found.label.take() {
            Some(store) => store,
            None => driver.memory.heap.take(1)?,
        };
        let label = Label { sort, host, gpu, len: 0, handle_types, flags: [0; 8] };
        label.write(&mut driver.memory.heap, &mut store)?;
        let offset = find(driver, pool)?.label.insert(store).offset;
        write_shareable(driver, out, wanted, sort, offset)
    })
}

/// No device has access to an imported pool until it is given some.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolImportFromShareableHandle(
    out: Out<CUmemoryPool>,
    handle: Address,
    its_type: c_uint,
    flags: u64,
) -> CUresult {
    call("cuMemPoolImportFromShareableHandle", |driver| {
        out.check().and(require(flags == 0, INVALID_VALUE))?;
        require(driver.settings.faults.pools, NOT_SUPPORTED)?;
        let source = read_shareable(driver, handle, its_type)?.open(Sort::Pool);
        let (heap, offset) = source.ok_or(INVALID_VALUE)?;
        let label = Label::read(&heap, offset, Sort::Pool, driver.settings.faults.host);
        let Label { gpu, handle_types, .. } = label.ok_or(INVALID_VALUE)?;
        let pool = Pool {
            device: driver.settings.ordinal(gpu).ok_or(INVALID_DEVICE)?,
            gpu,
            handle_types,
            access: Access::default(),
            label: None,
            source: Some((heap, offset)),
            destroyed: false,
        };
        let handle = driver.new_handle();
        driver.memory.pools.insert(handle, pool);
        out.set(handle)
    })
}

/// The pool must have been exported first.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolExportPointer(
    out: Out<CUmemPoolPtrExportData>,
    addr: CUdeviceptr,
) -> CUresult {
    call("cuMemPoolExportPointer", |driver| {
        let Some(&Kind::Pooled(pool)) = driver.memory.find(addr).map(|it| &it.kind) else {
            return Err(INVALID_VALUE);
        };
        let label = driver.memory.pools[&pool].label.as_ref().ok_or(INVALID_VALUE)?.offset;
        out.set(CUmemPoolPtrExportData { reserved: driver.export(addr, Sort::PoolPointer, label)? })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolImportPointer(
    out: Out<CUdeviceptr>,
    pool: CUmemoryPool,
    data: In<CUmemPoolPtrExportData>,
) -> CUresult {
    call("cuMemPoolImportPointer", |driver| {
        let data = out.check().and(data.get(0))?;
        let ticket = Ticket::decode(&data.reserved, Sort::PoolPointer).ok_or(INVALID_VALUE)?;
        let Pool { device, ref source, .. } = *find(driver, pool)?;
        let source = source.as_ref().filter(|it| (it.0.nonce, it.1) == (ticket.nonce, ticket.pool));
        let heap = source.ok_or(INVALID_VALUE)?.0.again().ok_or(OPERATING_SYSTEM)?;
        let kind = |import| Kind::Imported { import, pool };
        let allocation = driver.import(heap, ticket, Sort::PoolPointer, device, kind);
        out.set(driver.memory.insert(allocation.ok_or(INVALID_VALUE)??))
    })
}
