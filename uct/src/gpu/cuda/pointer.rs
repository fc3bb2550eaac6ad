//! What the driver knows of an address.

use std::ffi::c_void;

use ucs::{Error, Result, Status};

use super::{Cuda, sys::*};
use crate::gpu::{Allocation, MemoryKind, Origin, Owner, driver::RawContext};

// The driver fills only the first bytes of a word for a narrower attribute.
const _: () = assert!(cfg!(target_endian = "little"));

impl Cuda {
    /// They are all 0 for an address that the driver does not know.
    pub(super) fn attributes<const N: usize>(
        &self,
        address: usize,
        mut names: [CUpointer_attribute; N],
    ) -> Result<[u64; N], CUresult> {
        let mut values = [0_u64; N];
        let mut places = values.each_mut().map(|it| std::ptr::from_mut(it).cast::<c_void>());
        let (names, places) = (names.as_mut_ptr(), places.as_mut_ptr());
        // SAFETY: there is a word for each attribute, and none that we ask for is longer.
        match unsafe { (self.api.cuPointerGetAttributes)(N as _, names, places, address as _) } {
            CUDA_SUCCESS => Ok(values),
            code => Err(code),
        }
    }

    pub(super) fn allocation(&self, address: usize) -> Result<Option<Allocation>> {
        let names = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
        ];
        let [place, managed, context, device, mut start, mut len, mut id, pool] =
            match self.attributes(address, names) {
                Ok(values) => values,
                // A driver that has not started has no memory.
                Err(
                    CUDA_ERROR_NOT_INITIALIZED
                    | CUDA_ERROR_STUB_LIBRARY
                    | CUDA_ERROR_NO_DEVICE
                    | CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
                ) => return Ok(None),
                Err(code) => return Err(self.error("cuPointerGetAttributes", code)),
            };
        let (kind, origin) = match (managed, pool, context) {
            (1.., ..) => (MemoryKind::CudaManaged, Origin::Managed),
            _ if place != CU_MEMORYTYPE_DEVICE.into() => return Ok(None),
            (_, 1.., _) => (MemoryKind::Cuda, Origin::Pooled),
            (_, _, 1..) => (MemoryKind::Cuda, Origin::Ordinary),
            _ => (MemoryKind::Cuda, Origin::Virtual),
        };
        if origin == Origin::Virtual {
            // The range is the whole reservation. The block changes if other memory is mapped here.
            let block;
            [start, len, block] = self.mapping(address)?;
            id ^= block.rotate_left(32);
        }
        if (address as u64).wrapping_sub(start) >= len {
            return Err(Error::new(Status::InvalidParam, "no GPU memory is mapped there")
                .with_remedy("keep a buffer mapped until its requests have completed"));
        }
        // Managed memory that lies on the host may have no device.
        let device = (device as i32).max(0) as u32;
        let owner = match origin {
            Origin::Ordinary | Origin::Managed if context != 0 && pool == 0 => {
                Owner::context(RawContext(context as usize), id)
            }
            _ => Owner::device(device),
        };
        let (start, len) = (start as usize, len as usize);
        Ok(Some(Allocation { kind, device, owner, start, len, id, origin }))
    }

    fn mapping(&self, address: usize) -> Result<[u64; 3]> {
        let names = [
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
            CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID,
        ];
        // The manual promises these only of the call that takes one.
        self.attributes(address, names).ok().filter(|it| it[1] != 0).map_or_else(
            || {
                let mut values = [0_u64; 3];
                for (value, name) in values.iter_mut().zip(names) {
                    let value = std::ptr::from_mut(value).cast();
                    // SAFETY: each of them is one word.
                    unsafe { call!(self, cuPointerGetAttribute(value, name, address as _)) }?;
                }
                Ok(values)
            },
            Ok,
        )
    }

    /// Fails unless `len` bytes at `address` lie in one allocation.
    pub(super) fn check_extent(&self, address: CUdeviceptr, len: usize) -> Result<()> {
        let (mut start, mut size) = (0, 0);
        // SAFETY: the call writes two words.
        if unsafe { call!(self, cuMemGetAddressRange_v2(&mut start, &mut size, address)) }.is_err()
        {
            let names = [CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE];
            let range = self.attributes(address as usize, names).unwrap_or_default();
            (start, size) = (range[0], range[1] as usize);
        }
        let room = (start + size as u64).saturating_sub(address);
        if len as u64 > room {
            let cause = format!("it has {room} bytes, and its export says {len}");
            return Err(Error::new(Status::Protocol, cause));
        }
        Ok(())
    }
}
