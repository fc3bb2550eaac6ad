//! The driver itself, and its devices.

use super::{In, Out};
use crate::abi::*;
use crate::error::*;
use crate::process::{self, call, call_early, code};
use crate::settings::BusId;
use std::ffi::{c_char, c_int, c_uint};

/// The last attribute of CUDA 13.0.
const LAST_ATTRIBUTE: c_uint = 147;

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> CUresult {
    call_early("cuInit", |driver| {
        let visible = &driver.settings.visible;
        require(flags == 0, INVALID_VALUE)?;
        require(!visible.is_empty(), NO_DEVICE)?;
        require(
            (1..visible.len()).all(|it| !visible[..it].contains(&visible[it])),
            INVALID_DEVICE,
        )?;
        process::initialize()
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> CUresult {
    call_early("cuDriverGetVersion", |driver| version.set(driver.settings.version))
}

fn describe(error: CUresult, text: Out<Text>, as_name: bool) -> CUresult {
    let known = ALL.iter().find(|entry| entry.0 == error);
    let found = known.map(|entry| if as_name { entry.1 } else { entry.2 }.as_ptr());
    code(text.set(found.unwrap_or(std::ptr::null())).and(require(found.is_some(), INVALID_VALUE)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(error: CUresult, name: Out<Text>) -> CUresult {
    describe(error, name, true)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(error: CUresult, text: Out<Text>) -> CUresult {
    describe(error, text, false)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> CUresult {
    call("cuDeviceGetCount", |driver| count.set(driver.settings.visible.len() as c_int))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: Out<CUdevice>, ordinal: c_int) -> CUresult {
    call("cuDeviceGet", |driver| driver.settings.gpu(ordinal).and_then(|_| device.set(ordinal)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetName(name: Out<c_char>, room: c_int, device: CUdevice) -> CUresult {
    call("cuDeviceGetName", |driver| {
        driver.settings.gpu(device)?;
        name.set_text("Mock GPU", room)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(uuid: Out<CUuuid>, device: CUdevice) -> CUresult {
    call("cuDeviceGetUuid", |driver| uuid.set(driver.settings.uuid(driver.settings.gpu(device)?)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid_v2(uuid: Out<CUuuid>, device: CUdevice) -> CUresult {
    call("cuDeviceGetUuid_v2", |driver| {
        uuid.set(driver.settings.uuid(driver.settings.gpu(device)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: CUdevice) -> CUresult {
    call("cuDeviceTotalMem_v2", |driver| {
        driver.settings.gpu(device)?;
        bytes.set(driver.settings.faults.memory)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetPCIBusId(
    text: Out<c_char>,
    room: c_int,
    device: CUdevice,
) -> CUresult {
    call("cuDeviceGetPCIBusId", |driver| {
        let bus_id = driver.settings.bus_ids[usize::from(driver.settings.gpu(device)?)];
        text.set_text(&bus_id.to_string(), room)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetByPCIBusId(device: Out<CUdevice>, text: In<c_char>) -> CUresult {
    call("cuDeviceGetByPCIBusId", |driver| {
        let (wanted, settings) =
            (BusId::parse(&text.text()?).ok_or(INVALID_VALUE)?, &driver.settings);
        let gpu = settings.bus_ids.iter().position(|&it| it == wanted);
        device.set(gpu.and_then(|gpu| settings.ordinal(gpu as u8)).ok_or(INVALID_DEVICE)?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(
    value: Out<c_int>,
    attribute: c_uint,
    device: CUdevice,
) -> CUresult {
    call("cuDeviceGetAttribute", |driver| {
        let (settings, faults) = (&driver.settings, &driver.settings.faults);
        let bus_id = settings.bus_ids[usize::from(settings.gpu(device)?)];
        let since = match attribute {
            CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => 11070,
            CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID => 12020,
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED => 12030,
            _ => 0,
        };
        require((1..=LAST_ATTRIBUTE).contains(&attribute), INVALID_VALUE)?;
        require(since <= settings.version, INVALID_VALUE)?;
        let answer = match attribute {
            CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID => bus_id.domain,
            CU_DEVICE_ATTRIBUTE_PCI_BUS_ID => bus_id.bus,
            CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID => bus_id.device,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 9,
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => 132,
            CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT => 3,
            CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY
            | CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING
            | CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY
            | CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS
            | CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
            | CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED => 1,
            CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS => faults.late_pageable.into(),
            CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED => faults.vmm.into(),
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED => faults.fabric.into(),
            CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED => faults.pools.into(),
            CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES if faults.pools => {
                faults.handle_types()
            }
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED
            | CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS => faults.rdma.into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => {
                (faults.rdma && faults.vmm).into()
            }
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING if faults.ordered_writes => {
                CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER
            }
            CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => faults.dmabuf.into(),
            _ => 0,
        };
        value.set(answer as c_int)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceCanAccessPeer(
    can: Out<c_int>,
    device: CUdevice,
    peer: CUdevice,
) -> CUresult {
    call("cuDeviceCanAccessPeer", |driver| {
        let differ = driver.settings.gpu(device)? != driver.settings.gpu(peer)?;
        can.set((differ && driver.settings.faults.peer).into())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint) -> CUresult {
    call("cuFlushGPUDirectRDMAWrites", |driver| {
        driver.current()?;
        let scopes = [
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES,
        ];
        require(target == 0 && scopes.contains(&scope), INVALID_VALUE)?;
        require(driver.settings.faults.rdma, NOT_SUPPORTED)
    })
}
