//! The part of CUDA's driver API that rucx calls. `contrib/real/cuda-layout.sh` checks each line of
//! it against NVIDIA's headers, so it uses their names.
#![allow(non_camel_case_types, non_snake_case, clippy::upper_case_acronyms)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUmemGenericAllocationHandle = u64;
pub type CUcontext = usize;
pub type CUstream = usize;
pub type CUevent = usize;
pub type CUmemoryPool = usize;
pub type CUdevice_attribute = c_uint;
pub type CUpointer_attribute = c_uint;
pub type CUstreamCaptureMode = c_uint;
pub type CUmemAllocationHandleType = c_uint;
pub type CUmemRangeHandleType = c_uint;

pub const CUDA_SUCCESS: c_uint = 0;
pub const CUDA_ERROR_INVALID_VALUE: c_uint = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: c_uint = 2;
pub const CUDA_ERROR_NOT_INITIALIZED: c_uint = 3;
pub const CUDA_ERROR_DEINITIALIZED: c_uint = 4;
pub const CUDA_ERROR_STUB_LIBRARY: c_uint = 34;
pub const CUDA_ERROR_DEVICE_UNAVAILABLE: c_uint = 46;
pub const CUDA_ERROR_NO_DEVICE: c_uint = 100;
pub const CUDA_ERROR_INVALID_DEVICE: c_uint = 101;
pub const CUDA_ERROR_INVALID_CONTEXT: c_uint = 201;
pub const CUDA_ERROR_ALREADY_MAPPED: c_uint = 208;
pub const CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: c_uint = 217;
pub const CUDA_ERROR_OPERATING_SYSTEM: c_uint = 304;
pub const CUDA_ERROR_INVALID_HANDLE: c_uint = 400;
pub const CUDA_ERROR_NOT_READY: c_uint = 600;
pub const CUDA_ERROR_CONTEXT_IS_DESTROYED: c_uint = 709;
pub const CUDA_ERROR_TOO_MANY_PEERS: c_uint = 711;
pub const CUDA_ERROR_NOT_PERMITTED: c_uint = 800;
pub const CUDA_ERROR_NOT_SUPPORTED: c_uint = 801;
pub const CUDA_ERROR_SYSTEM_NOT_READY: c_uint = 802;
pub const CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: c_uint = 803;

pub const CU_POINTER_ATTRIBUTE_CONTEXT: c_uint = 1;
pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_uint = 6;
pub const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_uint = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_uint = 12;
pub const CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: c_uint = 14;
pub const CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: c_uint = 17;
pub const CU_POINTER_ATTRIBUTE_MAPPING_SIZE: c_uint = 18;
pub const CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: c_uint = 19;
pub const CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: c_uint = 20;
pub const CU_MEMORYTYPE_HOST: c_uint = 1;
pub const CU_MEMORYTYPE_DEVICE: c_uint = 2;
pub const CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: c_uint = 89;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: c_uint = 116;
pub const CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: c_uint = 124;
pub const CU_CTX_SYNC_MEMOPS: c_uint = 0x80;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_MEM_ATTACH_GLOBAL: c_uint = 1;
pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMCPY_SRC_ACCESS_ORDER_STREAM: c_uint = 1;
pub const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_uint = 1;
pub const CU_MEM_HANDLE_TYPE_FABRIC: c_uint = 8;
pub const CU_MEM_LOCATION_TYPE_DEVICE: c_uint = 1;
pub const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_uint = 3;
pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;

#[repr(C)]
pub struct CUuuid {
    pub bytes: [u8; 16],
}

#[repr(C)]
pub struct CUipcMemHandle {
    pub reserved: [u8; 64],
}

#[repr(C)]
pub struct CUmemPoolPtrExportData {
    pub reserved: [u8; 64],
}

#[repr(C)]
pub struct CUmemFabricHandle {
    pub data: [u8; 64],
}

#[derive(Default)]
#[repr(C)]
pub struct CUmemLocation {
    pub r#type: c_uint,
    pub id: c_int,
}

#[repr(C)]
pub struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: c_uint,
}

#[derive(Default)]
#[repr(C)]
pub struct CUmemcpyAttributes {
    pub srcAccessOrder: c_uint,
    pub srcLocHint: CUmemLocation,
    pub dstLocHint: CUmemLocation,
    pub flags: c_uint,
}

macro_rules! functions {
    ($($name:ident($($arg:ty),*);)* @optional $($maybe:ident($($maybe_arg:ty),*);)*) => {
        /// Each under the name that the library exports. Older drivers lack the optional ones.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($arg),*) -> CUresult,)*
            $(pub $maybe: Option<unsafe extern "C" fn($($maybe_arg),*) -> CUresult>,)*
        }

        impl Functions {
            /// They are valid for as long as `library` is loaded.
            pub fn find(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the library's own signatures.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($maybe: library.get(stringify!($maybe).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(CUresult, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDeviceCanAccessPeer(*mut c_int, CUdevice, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetFlags(*mut c_uint);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
    cuMemFree_v2(CUdeviceptr);
    cuMemAllocHost_v2(*mut *mut c_void, usize);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuMemPoolExportToShareableHandle(*mut c_void, CUmemoryPool, CUmemAllocationHandleType, u64);
    cuMemPoolImportFromShareableHandle(*mut CUmemoryPool, *mut c_void, CUmemAllocationHandleType, u64);
    cuMemPoolExportPointer(*mut CUmemPoolPtrExportData, CUdeviceptr);
    cuMemPoolImportPointer(*mut CUdeviceptr, CUmemoryPool, *mut CUmemPoolPtrExportData);
    cuMemPoolSetAccess(CUmemoryPool, *const CUmemAccessDesc, usize);
    cuMemPoolDestroy(CUmemoryPool);
    cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void);
    cuMemExportToShareableHandle(*mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, u64);
    cuMemImportFromShareableHandle(*mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, u64);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    @optional
    cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, u64);
    cuCtxSetFlags(c_uint);
    cuMemcpyBatchAsync(*mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize, *mut CUmemcpyAttributes, *mut usize, usize, *mut usize, CUstream);
    cuMemcpyBatchAsync_v2(*mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize, *mut CUmemcpyAttributes, *mut usize, usize, CUstream);
}
