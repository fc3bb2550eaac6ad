//! The calls that open memory to another process, and that map another's.
//!
//! Each needs a current context, and an allocation that is alive.

use std::{
    ffi::{c_int, c_void},
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    ptr,
};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use ucs::{Error, Fd, Result, Status};

use super::{Cuda, sys::*};
use crate::gpu::{
    Allocation, Origin,
    driver::{Pool, Shared, Sharing},
};

/// # Safety
/// The driver has just opened `number` for us.
pub(super) unsafe fn own(number: c_int) -> Result<OwnedFd> {
    if number < 0 {
        return Err(Error::new(Status::Io, "the driver has given no descriptor"));
    }
    // SAFETY: the caller's promise.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    let _it_is_open = fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
    Ok(descriptor)
}

/// A descriptor is passed in place of a pointer.
fn os_handle(shared: Shared<'_>) -> (*mut c_void, CUmemAllocationHandleType) {
    match shared {
        Shared::Descriptor(it) => (
            ptr::without_provenance_mut(it.as_raw_fd() as usize),
            CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        ),
        Shared::Fabric(it) => (it.as_ptr().cast_mut().cast(), CU_MEM_HANDLE_TYPE_FABRIC),
    }
}

fn full_access(device: u32) -> CUmemAccessDesc {
    let location = CUmemLocation { r#type: CU_MEM_LOCATION_TYPE_DEVICE, id: device as c_int };
    CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }
}

#[cold]
fn not_shareable(origin: Origin) -> Error {
    let (cause, remedy) = match origin {
        Origin::Pooled => (
            "its pool, like a device's default one, has no handle type",
            "allocate from a pool whose handleTypes have cudaMemHandleTypePosixFileDescriptor",
        ),
        _ => (
            "it was created with no handle type",
            "give cuMemCreate CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR in requestedHandleTypes",
        ),
    };
    Error::new(Status::Unsupported, cause).with_remedy(remedy)
}

impl Cuda {
    fn pool_of(&self, allocation: &Allocation) -> Result<Pool> {
        let pool = self.attributes(allocation.start, [CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE]);
        match pool.map_err(|code| self.error("cuPointerGetAttributes", code))? {
            [0] => Err(Error::new(Status::InvalidParam, "the memory has been freed")),
            [pool] => Ok(Pool(pool as usize)),
        }
    }

    /// Exports an allocation's pool, or its physical memory.
    ///
    /// # Safety
    /// `to` has room for a handle of that `kind`.
    unsafe fn export(
        &self,
        allocation: &Allocation,
        kind: CUmemAllocationHandleType,
        to: *mut c_void,
    ) -> Result<()> {
        let (mut handle, start) = (0, ptr::without_provenance_mut(allocation.start));
        // SAFETY: the caller's promise, and handles that the driver has just given.
        unsafe {
            if allocation.origin == Origin::Pooled {
                let pool = self.pool_of(allocation)?.0;
                return call!(self, cuMemPoolExportToShareableHandle(to, pool, kind, 0));
            }
            call!(self, cuMemRetainAllocationHandle(&mut handle, start))?;
            let exported = call!(self, cuMemExportToShareableHandle(to, handle, kind, 0));
            (self.api.cuMemRelease)(handle);
            exported
        }
    }

    pub(super) fn export_descriptor(&self, allocation: &Allocation) -> Result<OwnedFd> {
        let (mut number, kind): (c_int, _) = (-1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
        // SAFETY: this kind of handle is an integer, which is ours after the call.
        unsafe {
            self.export(allocation, kind, (&raw mut number).cast())?;
            own(number)
        }
    }

    pub(super) fn sharing(&self, allocation: &Allocation) -> Result<Sharing> {
        let start = allocation.start as CUdeviceptr;
        if allocation.origin == Origin::Ordinary {
            let mut handle = CUipcMemHandle { reserved: [0; _] };
            // SAFETY: the call writes the handle.
            unsafe { call!(self, cuIpcGetMemHandle(&mut handle, start)) }?;
            return Ok(Sharing { handle: Some(handle.reserved), pooled: None });
        }
        let [kinds] = (self
            .attributes(allocation.start, [CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES]))
        .map_err(|code| self.error("cuPointerGetAttributes", code))?;
        let allows = |kind| kinds & u64::from(kind) != 0;
        let (handle, _descriptor) = if allows(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
            // A refusal shows here, and a pool must have been exported before its memory is.
            (None, Some(Fd::open(|| self.export_descriptor(allocation))?))
        } else if allows(CU_MEM_HANDLE_TYPE_FABRIC) {
            let mut handle = CUmemFabricHandle { data: [0; _] };
            // SAFETY: that is the handle of this kind.
            unsafe {
                self.export(allocation, CU_MEM_HANDLE_TYPE_FABRIC, (&raw mut handle).cast())
            }?;
            (Some(handle.data), None)
        } else {
            return Err(not_shareable(allocation.origin));
        };
        if allocation.origin != Origin::Pooled {
            return Ok(Sharing { handle, pooled: None });
        }
        let mut place = CUmemPoolPtrExportData { reserved: [0; _] };
        // SAFETY: the call writes the place.
        unsafe { call!(self, cuMemPoolExportPointer(&mut place, start)) }?;
        Ok(Sharing { handle, pooled: Some((self.pool_of(allocation)?, place.reserved)) })
    }

    pub(super) fn import_pool(&self, shared: Shared<'_>, device: u32) -> Result<Pool> {
        let (mut pool, (handle, kind)) = (0, os_handle(shared));
        // SAFETY: the handle is of its kind, and the pool is ours once the first call has made it.
        unsafe {
            call!(self, cuMemPoolImportFromShareableHandle(&mut pool, handle, kind, 0))?;
            call!(self, cuMemPoolSetAccess(pool, &full_access(device), 1)).inspect_err(|_| {
                (self.api.cuMemPoolDestroy)(pool);
            })?;
        }
        Ok(Pool(pool))
    }

    pub(super) fn import_virtual(
        &self,
        from: Shared<'_>,
        len: usize,
        device: u32,
    ) -> Result<usize> {
        let (mut memory, mut address, (handle, kind)) = (0, 0, os_handle(from));
        // SAFETY: the handle is of its kind. Each step works on what the last has made, and is
        // undone if a later one fails. The driver maps no more than the memory has.
        unsafe {
            call!(self, cuMemImportFromShareableHandle(&mut memory, handle, kind))?;
            let reserved = call!(self, cuMemAddressReserve(&mut address, len, 0, 0, 0));
            let mapped = reserved.and_then(|()| {
                let mapped = call!(self, cuMemMap(address, len, 0, memory, 0)).and_then(|()| {
                    let opened = call!(self, cuMemSetAccess(address, len, &full_access(device), 1));
                    opened.inspect_err(|_| _ = (self.api.cuMemUnmap)(address, len))
                });
                mapped.inspect_err(|_| _ = (self.api.cuMemAddressFree)(address, len))
            });
            // A mapping keeps its memory.
            (self.api.cuMemRelease)(memory);
            mapped.map(|()| address as usize)
        }
    }
}
