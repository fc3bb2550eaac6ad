//! The calls of `cuda.h` that cases make.
#![allow(unsafe_code, non_snake_case)]

use std::{
    ffi::{CStr, c_int, c_uint, c_void},
    ptr::null_mut,
    sync::OnceLock,
};

/// A context, a stream or a pool.
pub type Handle = *mut c_void;

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location(c_int, c_int);

impl Location {
    pub fn device(device: u32) -> Self {
        Self(1, device as c_int)
    }
}

/// `CUmemAllocationProp` and `CUmemPoolProps`, which begin alike.
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    windows: usize,
    pub rest: [u8; 64],
}

impl Properties {
    /// A device's own memory. If it is `shareable`, a descriptor can stand for it.
    pub fn new(device: u32, shareable: bool) -> Self {
        let location = Location::device(device);
        Self { kind: 1, handle_types: shareable.into(), location, windows: 0, rest: [0; 64] }
    }

    /// The same, which only a fabric handle can stand for.
    pub fn on_fabric(device: u32) -> Self {
        Self { handle_types: 8, ..Self::new(device, false) }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access(Location, c_int);

impl Access {
    pub fn read_write(device: u32) -> Self {
        Self(Location::device(device), 3)
    }
}

/// A function of the library that the loader finds, which may be the mock.
pub fn symbol(name: &CStr) -> *mut c_void {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    let library = *LIBRARY.get_or_init(|| {
        // SAFETY: the name is a C string.
        let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) };
        assert!(!library.is_null(), "libcuda.so.1 cannot be loaded; is a GPU's driver installed?");
        library.expose_provenance()
    });
    // SAFETY: the name is a C string, and the library is never unloaded.
    let function =
        unsafe { libc::dlsym(std::ptr::with_exposed_provenance_mut(library), name.as_ptr()) };
    assert!(!function.is_null(), "libcuda.so.1 has no {name:?}");
    function
}

macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $kind:ty),*);)*) => {$(
        /// It panics if the driver reports an error.
        ///
        /// # Safety
        /// As `cuda.h` says.
        #[track_caller]
        pub unsafe fn $name($($argument: $kind),*) {
            type Call = unsafe extern "C" fn($($kind),*) -> c_int;
            let name = CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes());
            let function = symbol(name.unwrap());
            // SAFETY: the driver gives the function this signature, and the caller does the rest.
            let status = unsafe { std::mem::transmute::<*mut c_void, Call>(function)($($argument),*) };
            assert!(status == 0, "{} has failed with CUDA error {status}", stringify!($name));
        }
    )*};
}

pub const DEFAULT_STREAM: Handle = null_mut();

calls! {
    fn cuInit(flags: c_uint);
    fn cuDeviceGetCount(count: &mut c_int);
    fn cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: u32);
    fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: u32);
    fn cuDevicePrimaryCtxGetState(device: u32, flags: &mut c_uint, is_active: &mut c_int);
    fn cuDevicePrimaryCtxReset_v2(device: u32);
    fn cuCtxCreate_v2(context: &mut Handle, flags: c_uint, device: u32);
    fn cuCtxDestroy_v2(context: Handle);
    fn cuCtxGetCurrent(context: &mut Handle);
    fn cuCtxPushCurrent_v2(context: Handle);
    fn cuCtxPopCurrent_v2(context: &mut Handle);
    fn cuStreamCreate(stream: &mut Handle, flags: c_uint);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamBeginCapture_v2(stream: Handle, mode: c_uint);
    fn cuStreamEndCapture(stream: Handle, graph: &mut Handle);
    fn cuGraphDestroy(graph: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuLaunchHostFunc(stream: Handle, function: extern "C" fn(*mut c_void), data: *mut c_void);
    fn cuMemAlloc_v2(address: &mut usize, len: usize);
    fn cuMemAllocManaged(address: &mut usize, len: usize, flags: c_uint);
    fn cuMemFree_v2(address: usize);
    fn cuMemAllocHost_v2(address: &mut usize, len: usize);
    fn cuMemFreeHost(address: usize);
    fn cuMemcpyHtoD_v2(to: usize, from: *const u8, len: usize);
    fn cuMemcpyDtoH_v2(to: *mut u8, from: usize, len: usize);
    fn cuMemPoolCreate(pool: &mut Handle, properties: &Properties);
    fn cuMemPoolDestroy(pool: Handle);
    fn cuMemAllocAsync(address: &mut usize, len: usize, stream: Handle);
    fn cuMemAllocFromPoolAsync(address: &mut usize, len: usize, pool: Handle, stream: Handle);
    fn cuMemFreeAsync(address: usize, stream: Handle);
    fn cuMemGetAllocationGranularity(len: &mut usize, properties: &Properties, option: c_int);
    fn cuMemAddressReserve(address: &mut usize, len: usize, align: usize, at: usize, flags: u64);
    fn cuMemAddressFree(address: usize, len: usize);
    fn cuMemCreate(block: &mut u64, len: usize, properties: &Properties, flags: u64);
    fn cuMemRelease(block: u64);
    fn cuMemMap(address: usize, len: usize, offset: usize, block: u64, flags: u64);
    fn cuMemUnmap(address: usize, len: usize);
    fn cuMemSetAccess(address: usize, len: usize, access: &Access, count: usize);
}
