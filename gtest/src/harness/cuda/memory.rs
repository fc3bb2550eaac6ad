//! The ways in which an application allocates memory from CUDA.

use std::{process, ptr::null_mut, sync::Arc};

use super::{Context, driver::*};
use crate::harness::skip;

/// Attributes of a device.
const VIRTUAL_MEMORY: i32 = 102;
const DESCRIPTORS: i32 = 103;
const VIRTUAL_MEMORY_FOR_ADAPTERS: i32 = 110;
const POOLS: i32 = 115;
const POOL_HANDLE_TYPES: i32 = 119;

/// A pool whose allocations other processes can import.
pub struct Pool(usize);

impl Pool {
    pub fn shareable(context: Context) -> Arc<Self> {
        if context.attribute(POOLS) == 0 || context.attribute(POOL_HANDLE_TYPES) & 1 == 0 {
            skip("the GPU has no pools that processes can share");
        }
        let mut pool = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cuMemPoolCreate(&mut pool, &Properties::new(context.device, true)) };
        Arc::new(Self(pool.expose_provenance()))
    }

    fn handle(&self) -> Handle {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: each allocation has kept it alive.
        unsafe { cuMemPoolDestroy(self.handle()) }
    }
}

enum Origin {
    /// Device or managed memory.
    Ordinary,
    Pinned,
    Pooled {
        _pool: Option<Arc<Pool>>,
    },
    /// Mappings of this length, side by side.
    Virtual {
        step: usize,
        shareable: bool,
    },
}

/// An allocation of at least one byte, which is freed when it is dropped.
pub struct Memory {
    context: Context,
    address: usize,
    len: usize,
    origin: Origin,
    /// A forked child cannot call the driver.
    process: u32,
}

impl Memory {
    fn new(context: Context, len: usize, origin: Origin, make: impl FnOnce(&mut usize)) -> Self {
        let mut address = 0;
        context.with(|| make(&mut address));
        Self { context, address, len, origin, process: process::id() }
    }

    pub fn device(context: Context, len: usize) -> Self {
        // SAFETY: it writes one address.
        Self::new(context, len, Origin::Ordinary, |at| unsafe { cuMemAlloc_v2(at, len) })
    }

    pub fn managed(context: Context, len: usize) -> Self {
        const GLOBAL: u32 = 1;
        // SAFETY: it writes one address.
        let make = |at: &mut _| unsafe { cuMemAllocManaged(at, len, GLOBAL) };
        Self::new(context, len, Origin::Ordinary, make)
    }

    /// Host memory that the driver knows of.
    pub fn pinned(context: Context, len: usize) -> Self {
        // SAFETY: it writes one address.
        Self::new(context, len, Origin::Pinned, |at| unsafe { cuMemAllocHost_v2(at, len) })
    }

    /// From `pool`, or else from the device's own, which no other process can import.
    pub fn pooled(context: Context, pool: Option<&Arc<Pool>>, len: usize) -> Self {
        if context.attribute(POOLS) == 0 {
            skip("the GPU has no pools");
        }
        // SAFETY: they write one address, and the pool lives.
        Self::new(context, len, Origin::Pooled { _pool: pool.cloned() }, |at| unsafe {
            match pool {
                Some(pool) => cuMemAllocFromPoolAsync(at, len, pool.handle(), DEFAULT_STREAM),
                None => cuMemAllocAsync(at, len, DEFAULT_STREAM),
            }
            cuStreamSynchronize(DEFAULT_STREAM);
        })
    }

    /// One range of addresses, with `count` mappings of the shortest length in it.
    pub fn mapped(context: Context, count: usize, shareable: bool) -> Self {
        if context.attribute(VIRTUAL_MEMORY) == 0 || context.attribute(DESCRIPTORS) == 0 {
            skip("the GPU has no virtual memory that processes can share");
        }
        let (mut step, properties) = (0, Properties::new(context.device, shareable));
        // SAFETY: it writes one number.
        unsafe { cuMemGetAllocationGranularity(&mut step, &properties, 0) };
        // SAFETY: it writes one address.
        let reserve = |at: &mut _| unsafe { cuMemAddressReserve(at, count * step, 0, 0, 0) };
        let memory = Self::new(context, count * step, Origin::Virtual { step, shareable }, reserve);
        (0..count).for_each(|index| memory.map(index, false));
        memory
    }

    /// One mapping that only a fabric handle can share.
    pub fn on_fabric(context: Context) -> Self {
        let (memory, mut block) = (Self::mapped(context, 1, false), 0);
        let Self { address, len, .. } = memory;
        // SAFETY: the range is this one's own, and the mapping keeps the block alive.
        context.with(|| unsafe {
            cuMemUnmap(address, len);
            cuMemCreate(&mut block, len, &Properties::on_fabric(context.device), 0);
            cuMemMap(address, len, 0, block, 0);
            cuMemRelease(block);
            cuMemSetAccess(address, len, &Access::read_write(context.device), 1);
        });
        memory
    }

    /// Puts new memory in place of one of the mappings.
    pub fn remap(&self, index: usize) {
        self.map(index, true);
    }

    fn map(&self, index: usize, replaces: bool) {
        let Origin::Virtual { step, shareable } = self.origin else { panic!("it has no mappings") };
        let (at, device, mut block) = (self.address + index * step, self.context.device, 0);
        let mut properties = Properties::new(device, shareable);
        // This is `gpuDirectRDMACapable`.
        properties.rest[1] = self.context.attribute(VIRTUAL_MEMORY_FOR_ADAPTERS) as u8;
        // SAFETY: the range is this one's own, and the mapping keeps the block alive.
        self.context.with(|| unsafe {
            if replaces {
                cuMemUnmap(at, step);
            }
            cuMemCreate(&mut block, step, &properties, 0);
            cuMemMap(at, step, 0, block, 0);
            cuMemRelease(block);
            cuMemSetAccess(at, step, &Access::read_write(device), 1);
        });
    }

    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// Replaces all of its bytes.
    pub fn write(&self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: both sides have this length, and the processor reaches pinned memory.
        self.context.with(|| unsafe {
            if let Origin::Pinned = self.origin {
                return self.as_ptr().copy_from(bytes.as_ptr(), self.len);
            }
            cuMemcpyHtoD_v2(self.address, bytes.as_ptr(), self.len);
            // The copy returns once it has read `bytes`, which may be before it has written them.
            cuStreamSynchronize(DEFAULT_STREAM);
        });
    }

    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: as above.
        self.context.with(|| unsafe {
            match self.origin {
                Origin::Pinned => self.as_ptr().copy_to(bytes.as_mut_ptr(), self.len),
                _ => cuMemcpyDtoH_v2(bytes.as_mut_ptr(), self.address, self.len),
            }
        });
        bytes
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.process != process::id() {
            return;
        }
        // SAFETY: each call undoes those that made it.
        self.context.with(|| unsafe {
            match self.origin {
                Origin::Ordinary => cuMemFree_v2(self.address),
                Origin::Pinned => cuMemFreeHost(self.address),
                Origin::Pooled { .. } => {
                    cuMemFreeAsync(self.address, DEFAULT_STREAM);
                    cuStreamSynchronize(DEFAULT_STREAM);
                }
                Origin::Virtual { step, .. } => {
                    (0..self.len).step_by(step).for_each(|at| cuMemUnmap(self.address + at, step));
                    cuMemAddressFree(self.address, self.len);
                }
            }
        });
    }
}
