//! NVIDIA's driver, from CUDA 11.8 on. A device's handle is its number, as in the runtime API.

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($cuda:expr, $name:ident($($arg:expr),*)) => {
        $cuda.check(stringify!($name), ($cuda.api.$name)($($arg),*))
    };
}

mod explain;
mod pointer;
mod share;
mod sys;

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::PathBuf,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use smallvec::SmallVec;
use sys::*;
use ucs::{Error, Result, Status};

use super::{
    Allocation, DriverInfo, GpuInfo, MemoryKind, Origin, Transfer,
    driver::{
        CaptureMode, Driver, Event, Marker, Opaque, Pool, RawContext, Shared, Sharing, Stream,
        Uuid, Vendor,
    },
};

pub(super) const VENDOR: Vendor = Vendor {
    library: c"libcuda.so.1",
    device_files: &["/dev/nvidiactl"],
    peer_memory_modules: &["nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"],
    kinds: &[MemoryKind::Cuda, MemoryKind::CudaManaged],
    remedy: "to use GPUs, install NVIDIA's driver; a container needs `--gpus all`",
    bind: |library| match Functions::find(library) {
        Ok(api) => Ok(Box::new(Cuda { api, refuses_batches: AtomicBool::new(false) })),
        Err(error) => Err(Error::new(Status::NoDevice, format!("the driver is too old: {error}"))
            .with_remedy("install one for CUDA 11.8 or later")),
    },
};

struct Cuda {
    api: Functions,
    refuses_batches: AtomicBool,
}

impl Cuda {
    fn has(&self, device: u32, attribute: CUdevice_attribute) -> bool {
        let mut value = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device as _)) }.is_ok()
            && value != 0
    }

    fn text(&self, fill: impl FnOnce(*mut c_char, c_int) -> Result<()>) -> Result<String> {
        let mut bytes = [0_u8; 256];
        fill(bytes.as_mut_ptr().cast(), bytes.len() as c_int - 1)?;
        Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into())
    }

    /// `None` if the copies must be queued one by one.
    ///
    /// # Safety
    /// As for [`Driver::copy`].
    unsafe fn copy_batch(&self, stream: Stream, transfers: &[Transfer]) -> Option<Result<()>> {
        let Functions { cuMemcpyBatchAsync: first, cuMemcpyBatchAsync_v2: second, .. } = self.api;
        if first.is_none() && second.is_none() || self.refuses_batches.load(Relaxed) {
            return None;
        }
        let mut to: SmallVec<[_; 16]> = transfers.iter().map(|it| it.to as CUdeviceptr).collect();
        let mut from: SmallVec<[_; 16]> = transfers.iter().map(|it| it.from as _).collect();
        let mut lens: SmallVec<[_; 16]> = transfers.iter().map(|it| it.len).collect();
        let (to, from, lens) = (to.as_mut_ptr(), from.as_mut_ptr(), lens.as_mut_ptr());
        let how = &mut CUmemcpyAttributes {
            srcAccessOrder: CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            ..Default::default()
        };
        let count = transfers.len();
        // SAFETY: each array has `count` entries, and one set of attributes holds from the first.
        let code = unsafe {
            match second {
                Some(copy) => copy(to, from, lens, count, how, &mut 0, 1, stream.0),
                None => first?(to, from, lens, count, how, &mut 0, 1, &mut 0, stream.0),
            }
        };
        self.refuses_batches.fetch_or(code == CUDA_ERROR_NOT_SUPPORTED, Relaxed);
        // A batch takes fewer kinds of memory than a single copy does.
        (!matches!(code, CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_INVALID_VALUE))
            .then(|| self.check("cuMemcpyBatchAsync", code))
    }

    /// The id of the pinned allocation at `address`.
    fn pinned_id(&self, address: usize) -> Option<u64> {
        let names = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_BUFFER_ID];
        let [place, id] = self.attributes(address, names).ok()?;
        (place == CU_MEMORYTYPE_HOST.into()).then_some(id)
    }
}

impl Driver for Cuda {
    fn info(&self) -> Result<DriverInfo> {
        let mut version = 0;
        // SAFETY: both calls fill what they are given, and the name lasts as the library does.
        let file = unsafe {
            call!(self, cuDriverGetVersion(&mut version))?;
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(self.api.cuInit as *const _, &mut info);
            (!info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))
        };
        let file = PathBuf::from(OsStr::from_bytes(file.unwrap_or(VENDOR.library).to_bytes()));
        let version = (version as u32 / 1000, version as u32 % 1000 / 10);
        Ok(DriverInfo { name: "CUDA", version, file })
    }

    fn init(&self) -> Result<()> {
        // SAFETY: it has no precondition.
        unsafe { call!(self, cuInit(0)) }
    }

    fn device_count(&self) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self, cuDeviceGetCount(&mut count)) }.map(|()| count as u32)
    }

    fn device(&self, number: u32) -> Result<GpuInfo> {
        let (mut device, mut memory) = (0, 0);
        // SAFETY: each call writes one value, or text of at most the length that it is told.
        let (name, pci_address) = unsafe {
            call!(self, cuDeviceGet(&mut device, number as c_int))?;
            call!(self, cuDeviceTotalMem_v2(&mut memory, device))?;
            (
                self.text(|to, len| call!(self, cuDeviceGetName(to, len, device)))?,
                self.text(|to, len| call!(self, cuDeviceGetPCIBusId(to, len, device)))?,
            )
        };
        let hex = format!("{:032x}", u128::from_be_bytes(self.uuid(number)?));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &hex[range]);
        Ok(GpuInfo {
            number,
            name,
            uuid: format!("GPU-{}", groups.join("-")),
            pci_address: pci_address.to_lowercase(),
            memory,
            has_dmabuf: self.has(number, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
            has_gpudirect: self.has(number, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
        })
    }

    fn uuid(&self, device: u32) -> Result<Uuid> {
        let mut uuid = CUuuid { bytes: [0; _] };
        // SAFETY: the call writes the UUID.
        unsafe { call!(self, cuDeviceGetUuid_v2(&mut uuid, device as _)) }.map(|()| uuid.bytes)
    }

    fn shares_managed(&self, device: u32) -> bool {
        self.has(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)
    }

    fn reaches(&self, device: u32, peer: u32) -> bool {
        let mut can = 0;
        // SAFETY: the call writes one integer.
        unsafe { (self.api.cuDeviceCanAccessPeer)(&mut can, device as _, peer as _) };
        can != 0
    }

    fn query(&self, address: usize) -> Result<Option<Allocation>> {
        self.allocation(address)
    }

    fn current(&self) -> Result<Option<RawContext>> {
        let mut context = 0;
        // SAFETY: the call writes one handle.
        unsafe { call!(self, cuCtxGetCurrent(&mut context)) }?;
        Ok((context != 0).then_some(RawContext(context)))
    }

    fn current_device(&self) -> Result<u32> {
        let mut device = 0;
        // SAFETY: the call writes one integer.
        unsafe { call!(self, cuCtxGetDevice(&mut device)) }.map(|()| device as u32)
    }

    fn retain_primary(&self, device: u32) -> Result<RawContext> {
        let mut context = 0;
        // SAFETY: the call writes one handle.
        unsafe { call!(self, cuDevicePrimaryCtxRetain(&mut context, device as _)) }?;
        Ok(RawContext(context))
    }

    unsafe fn release_primary(&self, device: u32) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuDevicePrimaryCtxRelease_v2)(device as _) };
    }

    unsafe fn push(&self, context: RawContext) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuCtxPushCurrent_v2(context.0)) }
    }

    unsafe fn pop(&self) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuCtxPopCurrent_v2)(&mut 0) };
    }

    fn relax(&self) -> Option<CaptureMode> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one integer.
        let code = unsafe { (self.api.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        (code == CUDA_SUCCESS && mode != CU_STREAM_CAPTURE_MODE_RELAXED)
            .then_some(CaptureMode(mode as usize))
    }

    fn restore(&self, mode: CaptureMode) {
        // SAFETY: the call swaps one integer.
        unsafe { (self.api.cuThreadExchangeStreamCaptureMode)(&mut (mode.0 as c_uint)) };
    }

    unsafe fn order_context(&self) {
        let (mut flags, Some(set)) = (0, self.api.cuCtxSetFlags) else { return };
        // SAFETY: the caller's promise.
        unsafe {
            if (self.api.cuCtxGetFlags)(&mut flags) == CUDA_SUCCESS
                && flags & CU_CTX_SYNC_MEMOPS == 0
                && set(flags | CU_CTX_SYNC_MEMOPS) != CUDA_SUCCESS
            {
                // A context may report flags that can no longer be set.
                set(CU_CTX_SYNC_MEMOPS);
            }
        }
    }

    unsafe fn order_allocation(&self, allocation: &Allocation) {
        let (on, start): (c_uint, _) = (1, allocation.start as CUdeviceptr);
        // Other memory does not take the attribute.
        if allocation.origin == Origin::Ordinary {
            let name = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
            // SAFETY: the caller's promise.
            unsafe { (self.api.cuPointerSetAttribute)((&raw const on).cast(), name, start) };
        }
    }

    unsafe fn mark(&self) -> Result<Marker> {
        let mut byte = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemAllocHost_v2(&mut byte, 1)) }?;
        let address = byte.expose_provenance();
        let Some(id) = self.pinned_id(address) else {
            // SAFETY: it was allocated above.
            unsafe { (self.api.cuMemFreeHost)(byte) };
            return Err(Error::new(Status::Unsupported, "the GPU has no unified addressing"));
        };
        Ok(Marker { address, id })
    }

    fn is_marked(&self, marker: Marker) -> bool {
        self.pinned_id(marker.address) == Some(marker.id)
    }

    unsafe fn unmark(&self, marker: Marker) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuMemFreeHost)(ptr::with_exposed_provenance_mut(marker.address)) };
    }

    unsafe fn allocate(&self, kind: MemoryKind, len: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the caller's promise.
        unsafe {
            match kind {
                MemoryKind::CudaManaged => {
                    call!(self, cuMemAllocManaged(&mut address, len, CU_MEM_ATTACH_GLOBAL))
                }
                _ => call!(self, cuMemAlloc_v2(&mut address, len)),
            }
        }
        .map(|()| address as usize)
    }

    unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuMemFree_v2)(address as _) };
    }

    unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemHostRegister_v2(start, len, CU_MEMHOSTREGISTER_PORTABLE)) }
    }

    unsafe fn unpin(&self, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuMemHostUnregister)(ptr::with_exposed_provenance_mut(address)) };
    }

    unsafe fn create_stream(&self) -> Result<Stream> {
        let mut stream = 0;
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)) }?;
        Ok(Stream(stream))
    }

    unsafe fn destroy_stream(&self, stream: Stream) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuStreamDestroy_v2)(stream.0) };
    }

    unsafe fn zero(&self, stream: Stream, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemsetD8Async(address as _, 0, len, stream.0)) }
    }

    unsafe fn copy(&self, stream: Stream, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let batched = (transfers.len() > 1).then(|| self.copy_batch(stream, transfers));
            batched.flatten().unwrap_or_else(|| {
                transfers.iter().try_for_each(|&Transfer { to, from, len }| {
                    call!(self, cuMemcpyAsync(to as _, from as _, len, stream.0))
                })
            })
        }
    }

    unsafe fn wait_for_stream(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamSynchronize(stream.0)) }
    }

    unsafe fn create_event(&self) -> Result<Event> {
        let mut event = 0;
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuEventCreate(&mut event, CU_EVENT_DISABLE_TIMING)) }?;
        Ok(Event(event))
    }

    unsafe fn destroy_event(&self, event: Event) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuEventDestroy_v2)(event.0) };
    }

    unsafe fn record(&self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuEventRecord(event.0, stream.0)) }
    }

    unsafe fn has_happened(&self, event: Event) -> Result<bool> {
        // SAFETY: the caller's promise.
        match unsafe { (self.api.cuEventQuery)(event.0) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            code => self.check("cuEventQuery", code).map(|()| true),
        }
    }

    unsafe fn wait_for_event(&self, event: Event) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuEventSynchronize(event.0)) }
    }

    unsafe fn share(&self, allocation: &Allocation) -> Result<Sharing> {
        self.sharing(allocation)
    }

    unsafe fn descriptor(&self, allocation: &Allocation) -> Result<OwnedFd> {
        self.export_descriptor(allocation)
    }

    unsafe fn open_ordinary(&self, handle: &Opaque, len: usize) -> Result<usize> {
        let (mut address, handle) = (0, CUipcMemHandle { reserved: *handle });
        let flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
        // SAFETY: the caller's promise.
        unsafe {
            call!(self, cuIpcOpenMemHandle_v2(&mut address, handle, flags))?;
            self.check_extent(address, len).inspect_err(|_| self.close_ordinary(address as _))?;
        }
        Ok(address as usize)
    }

    unsafe fn close_ordinary(&self, address: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuIpcCloseMemHandle)(address as _) };
    }

    unsafe fn open_pool(&self, shared: Shared<'_>, device: u32) -> Result<Pool> {
        self.import_pool(shared, device)
    }

    unsafe fn close_pool(&self, pool: Pool) {
        // SAFETY: the caller's promise.
        unsafe { (self.api.cuMemPoolDestroy)(pool.0) };
    }

    unsafe fn open_pooled(&self, pool: Pool, place: &Opaque, len: usize) -> Result<usize> {
        let (mut address, mut place) = (0, CUmemPoolPtrExportData { reserved: *place });
        // SAFETY: the caller's promise.
        unsafe {
            call!(self, cuMemPoolImportPointer(&mut address, pool.0, &mut place))?;
            self.check_extent(address, len).inspect_err(|_| self.free(address as _))?;
        }
        Ok(address as usize)
    }

    unsafe fn open_virtual(&self, shared: Shared<'_>, len: usize, device: u32) -> Result<usize> {
        self.import_virtual(shared, len, device)
    }

    unsafe fn close_virtual(&self, address: usize, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            (self.api.cuMemUnmap)(address as _, len);
            (self.api.cuMemAddressFree)(address as _, len);
        }
    }

    unsafe fn dmabuf(&self, device: u32, address: usize, len: usize) -> Result<OwnedFd> {
        let export = self.api.cuMemGetHandleForAddressRange;
        let export = export.filter(|_| self.has(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED));
        let export = export.ok_or_else(|| {
            Error::new(Status::Unsupported, format!("the driver offers none for GPU {device}"))
        })?;
        let (mut number, kind): (c_int, _) = (-1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: the caller's promise. This kind of handle is an integer, which is then ours.
        unsafe {
            let code = export((&raw mut number).cast(), address as _, len, kind, 0);
            self.check("cuMemGetHandleForAddressRange", code)?;
            share::own(number)
        }
    }
}
