//! Virtual memory: addresses and memory that are made apart, and then mapped. None of it needs a context.

use super::ipc::{check_requested, check_type, read_shareable, write_shareable};
use super::{In, Out};
use crate::abi::*;
use crate::driver::Driver;
use crate::error::*;
use crate::memory::{Access, Allocation, Kind, Physical};
use crate::process::call;
use crate::report::refuse;
use crate::share::{Label, Sort};
use crate::space::{GRANULE, Use, page_size};
use std::ffi::{c_uint, c_void};

fn find(driver: &mut Driver, handle: CUmemGenericAllocationHandle) -> Result<&mut Physical> {
    let found = driver.memory.physical.get_mut(&handle).filter(|it| it.references != 0);
    found.ok_or_else(|| refuse!(INVALID_VALUE, "{handle:#x} is no memory handle, or was released"))
}

fn add(driver: &mut Driver, physical: Physical) -> CUmemGenericAllocationHandle {
    let handle = driver.new_handle();
    driver.memory.physical.insert(handle, physical);
    handle
}

/// The starts of the mappings that fill a range exactly.
fn whole_mappings(driver: &Driver, addr: usize, len: usize) -> Result<Vec<usize>> {
    let whole = |all: &Vec<&Allocation>| {
        all[0].addr == addr && all.iter().map(|it| it.len).sum::<usize>() == len
    };
    let mappings = driver.memory.mappings(addr, len).filter(whole).ok_or_else(|| {
        refuse!(INVALID_VALUE, "the {len} bytes at {addr:#x} are not whole mappings")
    })?;
    Ok(mappings.iter().map(|it| it.addr).collect())
}

/// Changes who may access the memory of `gpu`.
pub fn grant(
    driver: &Driver,
    access: &mut Access,
    gpu: u8,
    grants: &In<CUmemAccessDesc>,
    count: usize,
) -> Result {
    require(count != 0, INVALID_VALUE)?;
    for index in 0..count {
        let CUmemAccessDesc { location, flags } = grants.get(index)?;
        let known = [0, CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE];
        require(known.contains(&flags), INVALID_VALUE)?;
        let device = driver.located(location)?;
        require(driver.settings.reaches(device, gpu), INVALID_DEVICE)?;
        access[device as usize] = flags;
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationGranularity(
    out: Out<usize>,
    wanted: In<CUmemAllocationProp>,
    option: c_uint,
) -> CUresult {
    call("cuMemGetAllocationGranularity", |driver| {
        require(driver.settings.faults.vmm, NOT_SUPPORTED)?;
        require(option <= 1, INVALID_VALUE)?;
        driver.located(wanted.get(0)?.location)?;
        out.set(GRANULE)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(
    out: Out<CUmemGenericAllocationHandle>,
    len: usize,
    wanted: In<CUmemAllocationProp>,
    flags: u64,
) -> CUresult {
    call("cuMemCreate", |driver| {
        let (properties, faults) = (out.check().and(wanted.get(0))?, &driver.settings.faults);
        require(faults.vmm, NOT_SUPPORTED)?;
        require(properties.r#type == CU_MEM_ALLOCATION_TYPE_PINNED && flags == 0, INVALID_VALUE)?;
        require(len != 0 && len.is_multiple_of(GRANULE), INVALID_VALUE)?;
        require(faults.rdma || properties.allocFlags[1] == 0, INVALID_DEVICE)?;
        check_requested(driver, properties.requestedHandleTypes)?;
        let device = driver.located(properties.location)?;
        let room = faults.memory.saturating_sub(driver.memory.used[device as usize]);
        require(len <= room, OUT_OF_MEMORY)?;
        let (gpu, store) = (driver.settings.gpu(device)?, driver.memory.heap.take(len)?);
        driver.memory.used[device as usize] += len;
        store.view.scramble(0, len);
        out.set(add(driver, Physical { store, properties, gpu, references: 1, mappings: 0 }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: CUmemGenericAllocationHandle) -> CUresult {
    call("cuMemRelease", |driver| {
        find(driver, handle)?.references -= 1;
        driver.memory.collect_handle(handle);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRetainAllocationHandle(
    out: Out<CUmemGenericAllocationHandle>,
    addr: Address,
) -> CUresult {
    call("cuMemRetainAllocationHandle", |driver| {
        let Some(&Kind::Mapped { handle, .. }) = driver.memory.find(addr).map(|it| &it.kind) else {
            return Err(INVALID_VALUE);
        };
        out.set(handle)?;
        driver.memory.physical.entry(handle).and_modify(|physical| physical.references += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationPropertiesFromHandle(
    out: Out<CUmemAllocationProp>,
    handle: CUmemGenericAllocationHandle,
) -> CUresult {
    call("cuMemGetAllocationPropertiesFromHandle", |driver| {
        out.set(find(driver, handle)?.properties)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(
    out: Out<CUdeviceptr>,
    len: usize,
    align: usize,
    wish: CUdeviceptr,
    flags: u64,
) -> CUresult {
    call("cuMemAddressReserve", |driver| {
        require(driver.settings.faults.vmm, NOT_SUPPORTED)?;
        let aligned = len.is_multiple_of(GRANULE) && wish.is_multiple_of(page_size());
        out.check().and(require(len != 0 && aligned && flags == 0, INVALID_VALUE))?;
        require(align == 0 || (align.is_power_of_two() && align <= 1 << 40), INVALID_VALUE)?;
        let addresses =
            driver.memory.space.take(Use::Reservation, len, align.max(GRANULE), wish)?;
        let addr = addresses.addr();
        driver.memory.reservations.insert(addr, addresses);
        out.set(addr)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(addr: CUdeviceptr, len: usize) -> CUresult {
    call("cuMemAddressFree", |driver| {
        let memory = &mut driver.memory;
        if memory.reservations.get(&addr).is_none_or(|it| it.len() != len) {
            return Err(refuse!(INVALID_VALUE, "the {len} bytes at {addr:#x} are no reservation"));
        }
        if memory.last_in(addr..addr + len).is_some() {
            return Err(refuse!(INVALID_VALUE, "the reservation at {addr:#x} still has mappings"));
        }
        let addresses = memory.reservations.remove(&addr).ok_or(INVALID_VALUE)?;
        memory.space.give_back(Use::Reservation, addresses);
        Ok(())
    })
}

/// As the driver does, it maps only the whole of a handle's memory.
#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemMap(
    addr: CUdeviceptr,
    len: usize,
    offset: usize,
    handle: CUmemGenericAllocationHandle,
    flags: u64,
) -> CUresult {
    call("cuMemMap", |driver| {
        let size = find(driver, handle)?.store.view.len();
        require(flags == 0 && addr.is_multiple_of(GRANULE), INVALID_VALUE)?;
        require((1..=size).contains(&len) && len.is_multiple_of(GRANULE), INVALID_VALUE)?;
        require(offset == 0 && len == size, NOT_SUPPORTED)?;
        let reserved = driver.memory.reservation(addr).is_some_and(|it| len <= it.end - addr);
        if !reserved || driver.memory.last_in(addr..addr + len).is_some() {
            return Err(refuse!(
                INVALID_VALUE,
                "the {len} bytes at {addr:#x} are not reserved and free"
            ));
        }
        let physical = find(driver, handle)?;
        physical.mappings += 1;
        let (bytes, device) = (physical.store.view.addr(), physical.properties.location.id);
        let origin = physical.store.imported.then_some(physical.gpu);
        let kind = Kind::Mapped { handle, access: Access::default() };
        driver
            .memory
            .insert(Allocation { origin, ..Allocation::new(addr, len, bytes, kind, device) });
        Ok(())
    })
}

#[cfg_attr(not(target_arch = "x86_64"), unsafe(no_mangle))]
pub extern "C" fn cuMemUnmap(addr: CUdeviceptr, len: usize) -> CUresult {
    call("cuMemUnmap", |driver| {
        whole_mappings(driver, addr, len)?.into_iter().for_each(|start| driver.release(start));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemSetAccess(
    addr: CUdeviceptr,
    len: usize,
    grants: In<CUmemAccessDesc>,
    count: usize,
) -> CUresult {
    call("cuMemSetAccess", |driver| {
        for start in whole_mappings(driver, addr, len)? {
            if let Some(&Kind::Mapped { handle, mut access }) =
                driver.memory.find(start).map(|it| &it.kind)
            {
                grant(driver, &mut access, driver.memory.physical[&handle].gpu, &grants, count)?;
                driver.memory.find_mut(start).ok_or(INVALID_VALUE)?.kind =
                    Kind::Mapped { handle, access };
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAccess(
    flags: Out<u64>,
    location: In<CUmemLocation>,
    addr: CUdeviceptr,
) -> CUresult {
    call("cuMemGetAccess", |driver| {
        let device = driver.located(location.get(0)?)?;
        let Some(Kind::Mapped { access, .. }) = driver.memory.find(addr).map(|it| &it.kind) else {
            return Err(INVALID_VALUE);
        };
        flags.set(access[device as usize].into())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(
    out: Out<c_void>,
    handle: CUmemGenericAllocationHandle,
    wanted: c_uint,
    flags: u64,
) -> CUresult {
    call("cuMemExportToShareableHandle", |driver| {
        find(driver, handle)?;
        let (sort, host, memory) =
            (Sort::Physical, driver.settings.faults.host, &mut driver.memory);
        let Physical { store, properties, gpu, .. } =
            memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        let (handle_types, len, offset) =
            (properties.requestedHandleTypes, store.view.len(), store.offset);
        require(flags == 0 && !store.imported, INVALID_VALUE)?;
        check_type(wanted, handle_types)?;
        Label { sort, host, gpu: *gpu, len, handle_types, flags: properties.allocFlags }
            .write(&mut memory.heap, store)?;
        write_shareable(driver, out, wanted, sort, offset)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemImportFromShareableHandle(
    out: Out<CUmemGenericAllocationHandle>,
    handle: Address,
    its_type: c_uint,
) -> CUresult {
    call("cuMemImportFromShareableHandle", |driver| {
        out.check().and(require(driver.settings.faults.vmm, NOT_SUPPORTED))?;
        let source = read_shareable(driver, handle, its_type)?.open(Sort::Physical);
        let (heap, offset) = source.ok_or(INVALID_VALUE)?;
        let label = Label::read(&heap, offset, Sort::Physical, driver.settings.faults.host);
        let Label { gpu, len, handle_types, flags, .. } = label.ok_or(INVALID_VALUE)?;
        let id = driver.settings.ordinal(gpu).ok_or(INVALID_DEVICE)?;
        let properties = CUmemAllocationProp {
            r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: handle_types,
            location: CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id },
            win32HandleMetaData: 0,
            allocFlags: flags,
        };
        let store = heap.map(offset, len)?;
        out.set(add(driver, Physical { store, properties, gpu, references: 1, mappings: 0 }))
    })
}
