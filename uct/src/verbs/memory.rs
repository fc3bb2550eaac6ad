//! Registered memory: the user's, and the pools of buffers that transports copy through.
#![allow(unsafe_code)]

use std::{
    ffi::c_void,
    num::NonZeroUsize,
    os::fd::AsRawFd,
    ptr::NonNull,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use ucs::{Error, Result, Status, fork::Process};

use super::{Hca, Object, explain, sys};
use crate::{
    Access, LocalKey, Memory, Remote, Rkey,
    gpu::{self, DmaBuf, GpuInfo},
};

/// A registration.
pub(crate) struct Region {
    pub lkey: u32,
    pub rkey: u32,
    _object: Object<sys::Mr>,
    hca: Arc<Hca>,
}

impl Drop for Region {
    fn drop(&mut self) {
        self.hca.registrations.fetch_sub(1, Relaxed);
    }
}

impl Region {
    /// Registers memory with as much of `access` as the device has.
    ///
    /// # Safety
    /// As for [`Md::register`](crate::Md::register).
    pub unsafe fn new(
        hca: &Arc<Hca>,
        address: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::ordered(hca, address, len, None, access, false) }
    }

    /// The same, with relaxed ordering on PCIe if it `may_relax` and no peer can write the memory.
    /// A completion still comes after the data. But a peer's writes could land in any order, and a
    /// fence promises that they do not. With a `dmabuf` the memory comes from there, and `address`
    /// only names it.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub(super) unsafe fn ordered(
        hca: &Arc<Hca>,
        address: *mut u8,
        len: usize,
        dmabuf: Option<DmaBuf<'_>>,
        access: Access,
        may_relax: bool,
    ) -> Result<Self> {
        if hca.is_inherited() {
            return Err(explain::inherited(hca));
        }
        let relaxes = may_relax && !access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let mut flags = remote_flags(hca, access);
        if access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            flags |= sys::ACCESS_LOCAL_WRITE;
        }
        let verbs = hca.verbs;
        // SAFETY: the protection domain outlives the registration; the caller vouches for the rest.
        unsafe {
            let iova = address.addr() as u64;
            let relaxed = flags | if relaxes { sys::ACCESS_RELAXED_ORDERING } else { 0 };
            let raw = match (dmabuf, verbs.ibv_reg_mr_iova2.filter(|_| relaxes)) {
                (Some(DmaBuf { descriptor, offset }), _) => {
                    let register = verbs.ibv_reg_dmabuf_mr.ok_or_else(|| {
                        Error::new(Status::Unsupported, "libibverbs is older than rdma-core 34")
                    })?;
                    let descriptor = descriptor.as_raw_fd();
                    register(hca.pd(), offset as u64, len, iova, descriptor, relaxed as _)
                }
                // Unlike the next call, this drops the flag where the kernel does not know it.
                (None, Some(register)) => register(hca.pd(), address.cast(), len, iova, relaxed),
                (None, None) => (verbs.ibv_reg_mr)(hca.pd(), address.cast(), len, flags),
            };
            let object = Object::new(raw, verbs.ibv_dereg_mr)
                .map_err(|error| explain::not_registered(hca, len, error))?;
            hca.registrations.fetch_add(1, Relaxed);
            Ok(Self { lkey: (*raw).lkey, rkey: (*raw).rkey, _object: object, hca: Arc::clone(hca) })
        }
    }

    /// Registers a GPU's memory: from the dma-buf if there is one, and otherwise as peer memory.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn on_gpu(
        hca: &Arc<Hca>,
        address: *mut u8,
        len: usize,
        dmabuf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::ordered(hca, address, len, dmabuf, access, false) }
    }

    /// The registration as the layers above hold it. Its key is the rkey, little-endian.
    pub(super) fn into_memory(self, address: *mut u8, len: usize) -> Memory {
        Memory::new(address, len, LocalKey(self.lkey.into()), &self.rkey.to_le_bytes(), self)
    }
}

impl Hca {
    /// Whether it and the kernel have a way to register the memory of `gpu`.
    pub fn reaches(&self, gpu: &GpuInfo) -> bool {
        let takes_dmabufs = || {
            self.verbs.ibv_reg_dmabuf_mr.is_some_and(|register| {
                // SAFETY: there is no descriptor -1, so nothing is registered.
                let raw = unsafe { register(self.pd(), 0, 4096, 0, -1, 0) };
                // Only a driver that takes dma-bufs gets as far as to look at the descriptor.
                raw.is_null() && nix::Error::last() == nix::Error::EBADF
            })
        };
        let has_module = || self.sysfs.ancestors().nth(3).is_some_and(gpu::has_peer_memory_in);
        (gpu.has_dmabuf && takes_dmabufs()) || (gpu.has_gpudirect && has_module())
    }
}

/// The remote rights among `access` that the device can grant.
pub(crate) fn remote_flags(hca: &Hca, access: Access) -> u32 {
    let has = |bit| hca.efa.is_none_or(|efa| efa.device_caps & bit != 0);
    [
        (Access::REMOTE_READ, sys::ACCESS_REMOTE_READ, has(sys::EFADV_DEVICE_ATTR_CAPS_RDMA_READ)),
        (
            Access::REMOTE_WRITE,
            sys::ACCESS_REMOTE_WRITE,
            has(sys::EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE),
        ),
        (Access::REMOTE_ATOMIC, sys::ACCESS_REMOTE_ATOMIC, hca.attr.atomic_cap != sys::ATOMIC_NONE),
    ]
    .into_iter()
    .filter(|&(right, _, offered)| offered && access.contains(right))
    .fold(0, |flags, (_, flag, _)| flags | flag)
}

pub(super) fn unpack(key: &[u8]) -> Result<Rkey> {
    let key = key.try_into().map_err(|_| {
        Error::new(Status::InvalidParam, format!("a verbs key has 4 bytes, not {}", key.len()))
    })?;
    Ok(Rkey { words: [u32::from_le_bytes(key).into(), 0], window: None })
}

/// The device's name for a peer's memory.
#[inline(always)]
pub(crate) fn rkey(remote: Remote<'_>) -> u32 {
    remote.key.words[0] as u32
}

/// The device's name for `len` bytes of ours, which are no more than one request takes.
#[inline(always)]
pub(crate) fn sge(start: *const u8, len: usize, lkey: u32) -> sys::Sge {
    sys::Sge { addr: start.expose_provenance() as u64, length: len as u32, lkey }
}

/// Pages of our own, so that pinning them affects nothing else at `fork`.
struct Pages(NonNull<c_void>, usize, Process);

// SAFETY: the mapping belongs to no thread, and is reached only through raw pointers.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

/// Equal buffers in one registration, which the local device may read and write.
pub(crate) struct Buffers {
    count: usize,
    size: usize,
    region: Region,
    pages: Pages,
}

impl Buffers {
    /// `wanted` buffers of `size` bytes, or where memory cannot be locked fewer, down to `least`.
    /// The first lies at the start of a page.
    pub fn new(hca: &Arc<Hca>, size: usize, wanted: usize, least: usize) -> Result<Self> {
        let mut count = wanted.min(explain::memlock_share() / size).max(least);
        loop {
            let len = NonZeroUsize::new(count * size).expect("a pool is not empty");
            let rights = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            // SAFETY: a new private mapping overlaps nothing.
            let base = unsafe { mmap_anonymous(None, len, rights, MapFlags::MAP_PRIVATE) }
                .map_err(|errno| Error::os(format_args!("map {len} bytes of buffers"), errno))?;
            let pages = Pages(base, len.get(), Process::current());
            // SAFETY: the pages are dropped after the region, and no peer may access them.
            match unsafe { Region::new(hca, base.as_ptr().cast(), len.get(), Access::LOCAL_WRITE) }
            {
                Ok(region) => return Ok(Self { count, size, region, pages }),
                // Large steps leave room for whatever is pinned next.
                Err(error) if error.status() == Status::NoMemory && count > least => {
                    count = (count / 4).max(least);
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn lkey(&self) -> u32 {
        self.region.lkey
    }

    /// The start of buffer `index`, which must be below [`count`](Self::count).
    #[inline(always)]
    pub fn at(&self, index: usize) -> *mut u8 {
        debug_assert!(index < self.count);
        self.pages.0.as_ptr().cast::<u8>().wrapping_add(index * self.size)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // A child may lack the pages (`MADV_DONTFORK`), and have something else in their place.
        if self.2.is_current() {
            // SAFETY: the mapping is ours, and no longer registered.
            let _cannot_fail = unsafe { munmap(self.0, self.1) };
        }
    }
}
