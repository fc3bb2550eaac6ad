//! GPU memory, registered with an adapter: as a dma-buf, or else as peer memory.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Mutex},
};

use nix::unistd::{SysconfVar, sysconf};
use ucs::{Error, Fd, Result, Status};

use super::{
    Allocation, Gpus, Origin, cache::Cache, context::lock, detect, export::still_alive,
    sweep::Sweep,
};
use crate::{Access, Md, Memory};

/// A cached registration covers whole windows of its allocation. The first size serves most
/// allocations with one. The second is a GPU's page, for one that shows an adapter little at a time.
const WINDOWS: [usize; 2] = [1 << 30, 64 << 10];

/// How many of the latest allocations each miss asks about. A sender may free each as soon as it is
/// sent, and allocate faster than the sweeper runs.
const RECENT: usize = 8;

/// Where GPU memory lies in a dma-buf.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DmaBuf<'a> {
    /// The dma-buf. A registration does not need it to stay open.
    pub descriptor: BorrowedFd<'a>,
    /// The place of the first byte.
    pub offset: usize,
}

impl Gpus {
    /// Registers GPU memory with a domain that [reaches it](crate::MdAttr::reaches_gpus). The
    /// result names bytes by their addresses on the device, and covers at least those asked for.
    ///
    /// # Safety
    /// As for [`Md::register`]. The bytes start in `allocation`, and go on only into other virtual
    /// mappings.
    pub unsafe fn register(
        &self,
        md: &dyn Md,
        (address, len): (usize, usize),
        allocation: &Allocation,
        access: Access,
    ) -> Result<Memory> {
        if !md.attr().reaches_gpus {
            return Err(Error::new(Status::Unsupported, "this transport reaches no GPU memory"));
        }
        // SAFETY: the caller's promise.
        let register =
            |dmabuf: Option<DmaBuf<'_>>| unsafe { md.register_gpu(address, len, dmabuf, access) };
        self.register_with((address, len), allocation, register)
    }

    /// Calls `register` with a dma-buf for the bytes, and if that fails without one.
    pub(crate) fn register_with<T>(
        &self,
        (address, len): (usize, usize),
        allocation: &Allocation,
        register: impl Fn(Option<DmaBuf<'_>>) -> Result<T>,
    ) -> Result<T> {
        if allocation.origin == Origin::Managed {
            return Err(Error::new(Status::Unsupported, "an adapter cannot reach managed memory")
                .with_remedy("use device memory or host memory"));
        }
        still_alive(allocation)?;
        let page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |it| it as usize);
        let offset = address % page;
        let (start, pages) = (address - offset, (offset + len).next_multiple_of(page));
        self.contexts.of(allocation.owner)?.run(|driver| {
            // SAFETY: the allocation is alive, and its context is current.
            let dmabuf = unsafe {
                driver.order_allocation(allocation);
                Fd::open(|| driver.dmabuf(allocation.device, start, pages))
            };
            dmabuf.and_then(|it| register(Some(DmaBuf { descriptor: it.as_fd(), offset }))).or_else(
                |first| {
                    register(None).map_err(|second| refused(allocation.origin, &first, &second))
                },
            )
        })
    }
}

#[cold]
fn refused(origin: Origin, dmabuf: &Error, peer: &Error) -> Error {
    let cause = format!(
        "the adapter cannot reach the GPU's memory, neither as a dma-buf ({}) nor as peer memory \
         ({})",
        dmabuf.cause(),
        peer.cause()
    );
    let is_full = |it: &&Error| matches!(it.status(), Status::NoMemory | Status::ExceedsLimit);
    match [dmabuf, peer].into_iter().find(is_full) {
        Some(full) => Error::new(full.status(), cause).with_remedy(
            "register less at a time: `nvidia-smi -q -d MEMORY` shows how much BAR1 memory is free",
        ),
        None if origin == Origin::Pooled => Error::new(Status::Unsupported, cause)
            .with_remedy("use memory from cudaMalloc, and not from a pool"),
        None if origin == Origin::Virtual => Error::new(Status::Unsupported, cause)
            .with_remedy("give cuMemCreate the flag gpuDirectRDMACapable, and see `rucx doctor`"),
        None => Error::new(Status::Unsupported, cause).with_remedy(
            "use NVIDIA's open kernel modules on Linux 5.12 or later, or load nvidia-peermem",
        ),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The allocation's start and id.
    allocation: (usize, u64),
    /// The bytes. With none, the entry says that even a small part has been refused.
    range: (usize, usize),
    access: u8,
}

impl Sweep for Cache<Key, Memory> {
    fn sweep(&self) -> bool {
        // One that has been used since the last sweep is asked about at the next.
        let mut idle: Vec<_> = self.age().into_iter().filter(|it| it.1 > 1).collect();
        idle.dedup_by_key(|it| it.0.allocation);
        let all = idle.into_iter().map(|it| it.0.allocation);
        let freed: Vec<_> = all.filter(|&(start, id)| detect::find(start, id).is_none()).collect();
        self.remove(.., |key, _| freed.binary_search(&key.allocation).is_ok());
        !self.is_empty()
    }
}

/// A domain's registrations for single transfers. Each lasts until its allocation is freed.
pub struct Registrations {
    cache: Arc<Cache<Key, Memory>>,
    /// The start and id of the allocations that were registered last, the newest first.
    recent: Mutex<Vec<(usize, u64)>>,
    max_bytes: usize,
    md: Arc<dyn Md>,
    gpus: Arc<Gpus>,
}

impl Registrations {
    /// An empty cache that holds up to `max_bytes`.
    pub fn new(gpus: &Arc<Gpus>, md: &Arc<dyn Md>, max_bytes: usize) -> Self {
        Self {
            cache: Arc::default(),
            recent: Mutex::default(),
            max_bytes,
            md: Arc::clone(md),
            gpus: Arc::clone(gpus),
        }
    }

    /// Like [`Gpus::register`], but cheap after the first time, also if it fails. `access` lets no
    /// peer write.
    ///
    /// # Safety
    /// The bytes lie within `allocation`, which is not freed while operations use the result.
    pub unsafe fn get(
        &self,
        (address, len): (usize, usize),
        allocation: &Allocation,
        access: Access,
    ) -> Result<Arc<Memory>> {
        self.gpus.contexts.check_process()?;
        let key = |range| Key {
            allocation: (allocation.start, allocation.id),
            range,
            access: access.bits(),
        };
        let [wide, narrow] = WINDOWS.map(|size| key(window(allocation, address, len, size)));
        if wide != narrow && wide.range.1 <= self.max_bytes {
            // SAFETY: the caller's promise.
            let make = || unsafe { self.make(wide, allocation, access) };
            if let Ok(memory) = self.cache.get(&wide).unwrap_or_else(make) {
                return Ok(memory);
            }
        }
        let refusal = key((0, 0));
        self.cache.get(&narrow).or_else(|| self.cache.get(&refusal)).unwrap_or_else(|| {
            // SAFETY: the caller's promise.
            let make = || unsafe { self.make(narrow, allocation, access) };
            let made = make().or_else(|error| {
                let may_help = matches!(error.status(), Status::NoMemory | Status::ExceedsLimit)
                    && self.cache.remove(.., |_, it| it.value.is_ok() && !it.is_held());
                if may_help { make() } else { Err(error) }
            });
            made.or_else(|error| self.cache.insert(refusal, Err(error)))
        })
    }

    /// # Safety
    /// As for [`get`](Self::get).
    #[cold]
    unsafe fn make(
        &self,
        key: Key,
        allocation: &Allocation,
        access: Access,
    ) -> Result<Arc<Memory>> {
        let (start, len) = key.range;
        self.drop_freed(key.allocation);
        // What lay here before has been freed.
        self.cache.remove(.., |it, _| {
            it.allocation != key.allocation
                && it.range.0 < start + len
                && start < it.range.0 + it.range.1
        });
        // SAFETY: the caller's promise.
        let made = unsafe { self.gpus.register(&*self.md, key.range, allocation, access) };
        let memory = self.cache.insert(key, made);
        self.cache.trim(self.max_bytes, |key, it| if it.value.is_ok() { key.range.1 } else { 0 });
        self.gpus.sweeper.watch(&self.cache);
        memory
    }

    fn drop_freed(&self, newest: (usize, u64)) {
        let mut freed = lock(&self.recent).clone();
        freed.retain(|&it| it != newest && detect::find(it.0, it.1).is_none());
        self.cache.remove(.., |key, _| freed.contains(&key.allocation));
        let mut recent = lock(&self.recent);
        recent.retain(|it| *it != newest && !freed.contains(it));
        recent.insert(0, newest);
        recent.truncate(RECENT);
    }
}

impl Drop for Registrations {
    fn drop(&mut self) {
        // The sweeper may hold the cache for a moment longer.
        if self.gpus.contexts.check_process().is_ok() {
            self.cache.remove(.., |_, _| true);
        }
    }
}

/// The address and length of the windows of `size` bytes that a range touches.
fn window(allocation: &Allocation, address: usize, len: usize, size: usize) -> (usize, usize) {
    let offset = address - allocation.start;
    let (from, to) = (offset - offset % size, (offset + len).next_multiple_of(size));
    (allocation.start + from, to.min(allocation.len) - from)
}
