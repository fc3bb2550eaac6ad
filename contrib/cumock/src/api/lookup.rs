//! The table of entry points, and `cuGetProcAddress`.

use super::{In, Out};
use crate::abi::*;
use crate::error::{INVALID_VALUE, require};
use crate::process::call_early;
use std::ffi::{c_char, c_int, c_uint};

/// The version of the latest entry point.
pub const NEWEST: i32 = 13000;

struct Entry {
    symbol: &'static str,
    /// The version that brought this form of the function, as in `cudaTypedefs.h`.
    since: i32,
    address: fn() -> usize,
}

macro_rules! entries {
    ($($module:ident: $($symbol:ident $since:literal),*;)*) => {
        const ENTRIES: &[Entry] = &[$($(Entry {
            symbol: stringify!($symbol),
            since: $since,
            address: || super::$module::$symbol as *const () as usize,
        },)*)*];
    };
}

entries! {
    context: cuDevicePrimaryCtxRetain 7000, cuDevicePrimaryCtxRelease_v2 11000,
        cuDevicePrimaryCtxReset_v2 11000, cuDevicePrimaryCtxGetState 7000,
        cuDevicePrimaryCtxSetFlags_v2 11000, cuCtxCreate_v2 3020, cuCtxCreate_v3 11040,
        cuCtxCreate_v4 12050, cuCtxDestroy_v2 4000, cuCtxPushCurrent_v2 4000,
        cuCtxPopCurrent_v2 4000, cuCtxSetCurrent 4000, cuCtxGetCurrent 4000, cuCtxGetDevice 2000,
        cuCtxGetDevice_v2 13000, cuCtxGetId 12000, cuCtxGetApiVersion 3020, cuCtxGetFlags 7000,
        cuCtxSetFlags 12010, cuCtxGetStreamPriorityRange 5050, cuCtxSynchronize 2000,
        cuCtxSynchronize_v2 13000, cuCtxEnablePeerAccess 4000, cuCtxDisablePeerAccess 4000;
    copy: cuMemcpy 4000, cuMemcpyAsync 4000, cuMemcpyHtoD_v2 3020, cuMemcpyHtoDAsync_v2 3020,
        cuMemcpyDtoH_v2 3020, cuMemcpyDtoHAsync_v2 3020, cuMemcpyDtoD_v2 3020,
        cuMemcpyDtoDAsync_v2 3020, cuMemcpyPeer 4000, cuMemcpyPeerAsync 4000, cuMemsetD8_v2 3020,
        cuMemsetD8Async 3020, cuMemcpyBatchAsync 12080, cuMemcpyBatchAsync_v2 13000,
        cuStreamWaitValue32_v2 11070, cuStreamWriteValue32_v2 11070;
    device: cuInit 2000, cuDriverGetVersion 2020, cuGetErrorName 6000, cuGetErrorString 6000,
        cuDeviceGetCount 2000, cuDeviceGet 2000, cuDeviceGetName 2000, cuDeviceGetUuid 9020,
        cuDeviceGetUuid_v2 11040, cuDeviceTotalMem_v2 3020, cuDeviceGetPCIBusId 4010,
        cuDeviceGetByPCIBusId 4010, cuDeviceGetAttribute 2000, cuDeviceCanAccessPeer 4000,
        cuFlushGPUDirectRDMAWrites 11030;
    event: cuEventCreate 2000, cuEventDestroy_v2 4000, cuEventRecord 2000, cuEventQuery 2000,
        cuEventSynchronize 2000, cuEventElapsedTime 2000, cuEventElapsedTime_v2 12080;
    hookable: cuMemAlloc_v2 3020, cuMemAllocManaged 6000, cuMemFree_v2 3020, cuMemFreeHost 2000,
        cuMemAllocAsync 11020, cuMemAllocFromPoolAsync 11020, cuMemFreeAsync 11020, cuMemMap 10020,
        cuMemUnmap 10020;
    ipc: cuIpcGetMemHandle 4010, cuIpcOpenMemHandle_v2 11000, cuIpcCloseMemHandle 4010,
        cuMemGetHandleForAddressRange 11070;
    lookup: cuGetProcAddress 11030, cuGetProcAddress_v2 12000;
    memory: cuMemGetInfo_v2 3020, cuMemGetAddressRange_v2 3020, cuMemHostAlloc 2020,
        cuMemAllocHost_v2 3020, cuMemHostRegister_v2 6050, cuMemHostUnregister 4000,
        cuMemHostGetDevicePointer_v2 3020;
    pointer: cuPointerGetAttribute 4000, cuPointerGetAttributes 7000, cuPointerSetAttribute 6000,
        cuMemRangeGetAttribute 8000;
    pool: cuDeviceGetDefaultMemPool 11020, cuDeviceGetMemPool 11020, cuDeviceSetMemPool 11020,
        cuMemPoolCreate 11020, cuMemPoolDestroy 11020, cuMemPoolSetAttribute 11020,
        cuMemPoolTrimTo 11020, cuMemPoolSetAccess 11020, cuMemPoolGetAccess 11020,
        cuMemPoolExportToShareableHandle 11020, cuMemPoolImportFromShareableHandle 11020,
        cuMemPoolExportPointer 11020, cuMemPoolImportPointer 11020;
    stream: cuStreamCreate 2000, cuStreamCreateWithPriority 5050, cuStreamDestroy_v2 4000,
        cuStreamGetCtx 9020, cuStreamGetFlags 5050, cuStreamQuery 2000, cuStreamSynchronize 2000,
        cuStreamWaitEvent 3020, cuLaunchHostFunc 10000, cuStreamAddCallback 5000,
        cuThreadExchangeStreamCaptureMode 10010, cuStreamBeginCapture_v2 10010,
        cuStreamIsCapturing 10000, cuStreamEndCapture 10000, cuGraphDestroy 10000;
    vmm: cuMemGetAllocationGranularity 10020, cuMemCreate 10020, cuMemRelease 10020,
        cuMemRetainAllocationHandle 11000, cuMemGetAllocationPropertiesFromHandle 10020,
        cuMemAddressReserve 10020, cuMemAddressFree 10020, cuMemSetAccess 10020,
        cuMemGetAccess 10020, cuMemExportToShareableHandle 10020,
        cuMemImportFromShareableHandle 10020;
}

/// A symbol without its `_v2`.
pub fn stem(symbol: &str) -> &str {
    symbol.split_once('_').map_or(symbol, |(stem, _)| stem)
}

/// Whether it is a symbol, or the stem of one.
pub fn exists(name: &str) -> bool {
    ENTRIES.iter().any(|entry| entry.symbol == name || stem(entry.symbol) == name)
}

pub fn since(symbol: &str) -> i32 {
    ENTRIES.iter().find(|entry| entry.symbol == symbol).map_or(0, |entry| entry.since)
}

/// Gives the latest form of a function that `version` has, whose arguments may differ from those of earlier ones.
fn look_up(
    symbol: &'static str,
    name: In<c_char>,
    out: Out<Address>,
    version: c_int,
    flags: u64,
    status: Out<c_uint>,
) -> CUresult {
    call_early(symbol, |driver| {
        // The mock lacks the forms that make the null stream the thread's own.
        require(version <= driver.settings.version && flags <= 1, INVALID_VALUE)?;
        let name = name.text()?;
        let forms = || ENTRIES.iter().filter(|entry| stem(entry.symbol) == name);
        let found = forms().filter(|it| it.since <= version).max_by_key(|it| it.since);
        status.offer(match found {
            Some(_) => CU_GET_PROC_ADDRESS_SUCCESS,
            None if forms().any(|it| it.since <= driver.settings.version) => {
                CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT
            }
            None => CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND,
        });
        out.set(found.map_or(0, |entry| (entry.address)()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetProcAddress(
    name: In<c_char>,
    out: Out<Address>,
    version: c_int,
    flags: u64,
) -> CUresult {
    look_up("cuGetProcAddress", name, out, version, flags, Out(std::ptr::null_mut()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetProcAddress_v2(
    name: In<c_char>,
    out: Out<Address>,
    version: c_int,
    flags: u64,
    status: Out<c_uint>,
) -> CUresult {
    look_up("cuGetProcAddress_v2", name, out, version, flags, status)
}
