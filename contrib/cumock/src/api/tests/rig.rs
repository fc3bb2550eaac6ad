//! Short forms of the calls that most tests make.

pub(super) use super::isolated;
pub use crate::abi::*;
pub use crate::api::{
    In, Out, context::*, control::*, copy::*, device::*, event::*, ipc::*, lookup::*, memory::*,
    pointer::*, pool::*, stream::*, vmm::*,
};
pub use crate::error::*;
use std::ffi::CStr;

pub const MIB: usize = 1 << 20;
pub const DESCRIPTOR: u32 = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

#[track_caller]
pub fn ok(code: CUresult) {
    assert_eq!(code, 0);
}

/// The result of a call, which may declare it as `void`.
pub fn tried<T, U>(call: impl FnOnce(Out<U>) -> CUresult) -> Result<T> {
    let mut value = std::mem::MaybeUninit::<T>::zeroed();
    match call(Out(value.as_mut_ptr().cast())) {
        // SAFETY: every result is plain numbers.
        0 => Ok(unsafe { value.assume_init() }),
        code => Err(code),
    }
}

#[track_caller]
pub fn got<T>(call: impl FnOnce(Out<T>) -> CUresult) -> T {
    tried(call).unwrap()
}

pub fn count(name: &CStr) -> u64 {
    cumock_count(In(name.as_ptr()))
}

pub fn set_faults(text: &CStr) {
    assert_eq!(cumock_set_faults(In(text.as_ptr())), 0);
}

/// Makes a device's primary context current.
pub fn start(device: CUdevice) -> CUcontext {
    ok(cuInit(0));
    let context = got(|out| cuDevicePrimaryCtxRetain(out, device));
    ok(cuCtxSetCurrent(context));
    context
}

pub fn alloc(len: usize) -> usize {
    got(|out| cuMemAlloc_v2(out, len))
}

pub fn filled(len: usize, value: u8) -> usize {
    let addr = alloc(len);
    ok(cuMemsetD8_v2(addr, value, len));
    addr
}

pub fn pinned(len: usize) -> usize {
    got(|out| cuMemHostAlloc(out, len, 0))
}

pub fn peek(addr: usize) -> u8 {
    // SAFETY: the tests pass host memory, except to show that the rest faults.
    unsafe { (addr as *const u8).read_volatile() }
}

pub fn poke(addr: usize, value: u8) {
    // SAFETY: the tests pass host memory.
    unsafe { (addr as *mut u8).write_volatile(value) }
}

pub fn read(addr: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    ok(cuMemcpyDtoH_v2(bytes.as_mut_ptr() as usize, addr, len));
    bytes
}

pub fn stream() -> CUstream {
    got(|out| cuStreamCreate(out, CU_STREAM_NON_BLOCKING))
}

pub fn recorded(stream: CUstream) -> CUevent {
    let event = got(|out| cuEventCreate(out, CU_EVENT_DISABLE_TIMING));
    ok(cuEventRecord(event, stream));
    event
}

/// Returns how many queries found it unfinished.
pub fn poll(event: CUevent) -> usize {
    let unfinished = (0..).take_while(|_| cuEventQuery(event) == NOT_READY).count();
    ok(cuEventQuery(event));
    unfinished
}

pub fn attribute(attribute: u32, addr: usize) -> usize {
    tried(|out| cuPointerGetAttribute(out, attribute, addr)).unwrap()
}

pub fn access(id: CUdevice) -> CUmemAccessDesc {
    let location = CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id };
    CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }
}

/// Two MiB for virtual memory, which adapters may use if `rdma` is 1.
pub fn create(handle_types: u32, rdma: u8) -> Result<usize> {
    let wanted = CUmemAllocationProp {
        r#type: CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_types,
        location: access(0).location,
        win32HandleMetaData: 0,
        allocFlags: [0, rdma, 0, 0, 0, 0, 0, 0],
    };
    tried(|out| cuMemCreate(out, 2 * MIB, In(&wanted), 0))
}

pub fn reserve(len: usize) -> usize {
    got(|out| cuMemAddressReserve(out, len, 0, 0, 0))
}

pub fn map(addr: usize, handle: usize) {
    ok(cuMemMap(addr, 2 * MIB, 0, handle, 0));
    ok(cuMemSetAccess(addr, 2 * MIB, In(&access(0)), 1));
}
