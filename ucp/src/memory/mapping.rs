//! Memory that the user has mapped, and its packed key.
#![allow(unsafe_code)]

use std::{
    num::NonZeroUsize,
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use ucs::{Error, Result, Status, fork::Process};
use uct::{
    Access, LocalKey, Memory, Placement, Usage,
    gpu::{self, Export, MemoryKind, Pieces},
};

use super::{
    Context,
    adapter::Adapter,
    domains::Domain,
    gpu::{Layout, own},
    key,
    regions::Region,
};
use crate::wire::RegionId;

/// The packed key as it was while so many domains were in use, and the next that was needed.
#[derive(Default)]
struct Packed {
    domains: usize,
    bytes: Vec<u8>,
    later: OnceLock<Box<Packed>>,
}

/// Whether peers can reach mapped memory through a domain.
fn serves_rma((_, domain): &(usize, &Domain)) -> bool {
    domain.attr.registers
        && domain.attr.checks_keys
        && domain.usage.contains(Usage::DATA)
        && !domain.is_reserve()
}

/// Memory that peers with its key can reach, from any worker of its context. Once it is dropped
/// they cannot, and memory that it allocated is freed.
pub struct Mapping {
    context: Context,
    process: Process,
    id: RegionId,
    address: usize,
    len: usize,
    access: Access,
    /// The domain that runs its 64-bit atomics.
    adapter: Option<usize>,
    key: Packed,
    /// What lets local peers write without our help, by domain.
    guards: Vec<(usize, Memory)>,
    /// Its pieces if it is in GPU memory, and for local peers an export of each, or none.
    layout: Option<Layout>,
    exports: Vec<Arc<Export>>,
    allocation: Option<(Option<usize>, Memory)>,
}

impl Mapping {
    /// Maps `len` bytes at `address`, on the host or on a GPU. `len` may be 0.
    ///
    /// # Safety
    /// The bytes must stay mapped, and writable if `access` says so, until the result is dropped.
    /// No reference to them may be alive while a peer can write them.
    pub unsafe fn new(
        context: &Context,
        address: *mut u8,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        // SAFETY: passed on from the caller.
        unsafe { Self::publish(context, address, len, access, None) }
    }

    /// Allocates `len` zeroed bytes, which local peers map and then reach by plain loads and
    /// stores. With `at` they lie at exactly that place. `len` may be 0.
    pub fn allocate(
        context: &Context,
        len: usize,
        at: Option<Placement>,
        access: Access,
    ) -> Result<Self> {
        let access = access | Access::LOCAL_WRITE;
        let Some(size) = NonZeroUsize::new(len) else {
            // SAFETY: there are no bytes.
            return unsafe { Self::new(context, std::ptr::null_mut(), 0, access) };
        };
        let shared = (context.0.domains.iter())
            .find(|(_, domain)| domain.attr.allocates && domain.usage.contains(Usage::DATA));
        let allocation = match shared {
            Some((index, domain)) => (Some(index), domain.md.allocate(len, at, access)?),
            None => (None, private_pages(size, at)?),
        };
        // SAFETY: the mapping owns the allocation, and makes no reference to it.
        unsafe { Self::publish(context, allocation.1.address(), len, access, Some(allocation)) }
    }

    /// Allocates `len` zeroed bytes of a kind: on that GPU, or else in the thread's current context.
    pub fn allocate_on(
        context: &Context,
        kind: MemoryKind,
        device: Option<u32>,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        if kind == MemoryKind::Host || len == 0 {
            return Self::allocate(context, len, None, access);
        }
        context.0.gpu.admit()?;
        let (memory, access) =
            (context.0.gpu.gpus.allocate(kind, device, len)?, access | Access::LOCAL_WRITE);
        // SAFETY: the mapping owns the allocation.
        unsafe { Self::publish(context, memory.address(), len, access, Some((None, memory))) }
    }

    /// # Safety
    /// As for [`new`](Self::new).
    unsafe fn publish(
        context: &Context,
        address: *mut u8,
        len: usize,
        mut access: Access,
        allocation: Option<(Option<usize>, Memory)>,
    ) -> Result<Self> {
        if address.addr().checked_add(len).is_none() || (address.is_null() && len != 0) {
            let cause = format!("{len} bytes at {address:p} are not a range of memory");
            return Err(Error::new(Status::InvalidParam, cause));
        }
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE;
        }
        let (domains, gpu, mut pieces) = (&context.0.domains, &context.0.gpu, Pieces::new());
        gpu::locate(address.expose_provenance(), len, &mut pieces)?;
        // SAFETY: passed on from the caller. No copy outlasts the mapping.
        let layout = unsafe { Layout::new(&pieces) };
        layout.iter().try_for_each(|_| gpu.admit())?;
        let on_gpu = layout.clone().map(|layout| (Arc::clone(&gpu.gpus), layout));
        // SAFETY: passed on from the caller. The region leaves its table before the mapping is gone.
        let mut region = unsafe { Region::new((address, len, access), on_gpu, ucs::random()?) };
        for domain in
            domains.iter().filter(|it| serves_rma(it) && (it.1.attr.pins || region.has_rights()))
        {
            region.registration(domain, access);
        }
        let has_atomics = len > 0 && access.contains(Access::REMOTE_ATOMIC);
        let adapter = match &layout {
            _ if !has_atomics => None,
            Some(layout) => {
                layout.is_resident().then(|| gpu_atomics(context, &mut region, access)).flatten()
            }
            None => host_atomics(context, &mut region, len, access)?,
        };
        let is_shared = |layout: &&Layout| {
            let fits = layout.pieces(0..len).count() <= key::MAX_EXPORTS;
            if !fits && gpu.allowed.ipc && layout.is_resident() {
                gpu.warn_unshared(&key::too_many_exports());
            }
            fits
        };
        let exports = (layout.as_ref().filter(|_| region.has_rights()).filter(is_shared))
            .and_then(|layout| gpu.export(layout))
            .unwrap_or_default();
        let takes_puts = len > 0
            && allocation.is_none()
            && layout.is_none()
            && access.contains(Access::REMOTE_WRITE);
        let guards = (domains.iter())
            .filter(|(_, domain)| takes_puts && domain.usage.contains(Usage::DATA))
            // SAFETY: passed on from the caller.
            .filter_map(|(index, domain)| Some((index, unsafe { domain.md.guard(address, len) }?)))
            .collect();
        let mut mapping = Self {
            context: context.clone(),
            process: Process::current(),
            id: context.0.regions.add(region),
            address: address.expose_provenance(),
            len,
            access,
            adapter,
            key: Packed::default(),
            guards,
            layout,
            exports,
            allocation,
        };
        if !mapping.exports.is_empty() {
            own::add(mapping.id);
        }
        mapping.key = mapping.pack();
        Ok(mapping)
    }

    fn in_use(&self) -> impl Iterator<Item = (usize, &Domain)> {
        self.context.0.domains.iter().filter(|(_, domain)| !domain.is_reserve())
    }

    /// The key for the domains that are in use now, with which it is registered from now on.
    fn pack(&self) -> Packed {
        let (shared, open) = (&self.context.0, self.in_use().collect::<Vec<_>>());
        let registered = open.iter().copied().filter(serves_rma);
        let mut keys: Vec<_> = registered
            .filter_map(|domain| {
                Some((domain.0, shared.regions.keyed(self.id, domain)?.key().to_vec()))
            })
            .collect();
        if let Some((Some(index), memory)) = &self.allocation {
            keys.push((*index, memory.key().to_vec()));
        }
        keys.extend(self.guards.iter().map(|(index, guard)| (*index, guard.key().to_vec())));
        let range = (self.address as u64, self.len as u64, self.access);
        let pieces = self.layout.iter().flat_map(|layout| layout.pieces(0..self.len));
        let exports: Vec<_> =
            pieces.zip(&self.exports).map(|((_, piece), it)| (piece.len, it.bytes())).collect();
        let gpu =
            (self.kind(), self.layout.as_ref().is_none_or(Layout::admits_processors), &exports[..]);
        let bytes = key::pack(&self.context, self.id, range, (self.adapter, gpu), &keys);
        Packed { domains: open.len(), bytes, later: OnceLock::new() }
    }

    /// The first byte. Peers name bytes by their address in this process.
    pub fn address(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Where its bytes lie.
    #[inline]
    pub fn kind(&self) -> MemoryKind {
        self.layout.as_ref().map_or(MemoryKind::Host, Layout::kind)
    }

    /// Appends the pieces of `len` bytes at `address` without asking a driver. False if they are
    /// not all its own.
    pub fn locate(&self, address: usize, len: usize, pieces: &mut Pieces) -> bool {
        let offset = address.wrapping_sub(self.address);
        let is_inside = self.len.checked_sub(offset).is_some_and(|room| len <= room);
        match &self.layout {
            _ if !is_inside || len == 0 => {}
            Some(layout) => pieces.extend(layout.pieces(offset..offset + len).map(|it| it.1)),
            None => pieces.push(gpu::Piece { address, len, allocation: None }),
        }
        is_inside
    }

    /// The packed key. It names the devices that the context has opened so far. An earlier one
    /// stays good: on a device that it lacks, the owner's processor serves the accesses.
    pub fn key(&self) -> &[u8] {
        let (mut key, open) = (&self.key, self.in_use().count());
        while key.domains < open && self.process.is_current() {
            key = key.later.get_or_init(|| self.pack().into());
        }
        &key.bytes
    }

    /// Whether an adapter runs its 64-bit atomics, which are then not atomic against processors'.
    #[inline]
    pub fn has_device_atomics(&self) -> bool {
        self.adapter.is_some()
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.process.is_current() {
            drop(self.context.0.regions.remove(self.id));
            if let Some(layout) = &self.layout {
                // Peers' accesses that were served through pinned memory may have copies under way.
                layout.drain(&self.context.0.gpu.gpus);
                own::remove(self.id, &self.context.0.gpu.gpus);
            }
        }
    }
}

/// Gives a region's 64-bit atomics to an adapter if the settings say so, and returns its domain.
fn host_atomics(
    context: &Context,
    region: &mut Region,
    len: usize,
    access: Access,
) -> Result<Option<usize>> {
    let chosen = context.0.atomics.get_or_init(|| Adapter::choose(context, false));
    let Some(adapter) = chosen else { return Ok(None) };
    let domain = &context.0.domains[adapter.domain];
    let memory = region.registration((adapter.domain, domain), access).ok_or_else(|| {
        let cause =
            format!("{} is to run atomics, and cannot register {len} bytes", domain.resource);
        Error::new(Status::NoMemory, cause)
            .with_remedy("raise `ulimit -l`, or set UCX_ATOMIC_MODE=cpu")
    })?;
    region.run_atomics_on(adapter.clone(), memory);
    Ok(Some(adapter.domain))
}

/// The same for GPU memory, which has no atomics unless an adapter reaches it.
fn gpu_atomics(context: &Context, region: &mut Region, access: Access) -> Option<usize> {
    let adapter = context.0.gpu_atomics.get_or_init(|| Adapter::choose(context, true)).as_ref()?;
    let memory =
        region.registration((adapter.domain, &context.0.domains[adapter.domain]), access)?;
    region.run_atomics_on(adapter.clone(), memory);
    Some(adapter.domain)
}

/// Pages that no other process maps.
pub(super) fn private_pages(len: NonZeroUsize, at: Option<Placement>) -> Result<Memory> {
    struct Pages(usize, usize);
    impl Drop for Pages {
        fn drop(&mut self) {
            if let Some(start) = NonNull::new(std::ptr::with_exposed_provenance_mut(self.0)) {
                // SAFETY: the pages were mapped below, and their `Memory` is gone.
                let _mapped_below = unsafe { munmap(start, self.1) };
            }
        }
    }
    let fixed = MapFlags::from_bits_retain(at.map_or(0, Placement::flag));
    let (hint, rights) = (
        at.and_then(|at| NonZeroUsize::new(at.address())),
        ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
    );
    // SAFETY: it replaces nothing, unless the maker of the `Placement` vouched for that.
    let start = unsafe { mmap_anonymous(hint, len, rights, MapFlags::MAP_PRIVATE | fixed) }
        .map_err(|errno| Error::os(format_args!("allocate {len} bytes"), errno))?;
    let pages = Pages(start.as_ptr().expose_provenance(), len.get());
    // Old kernels, and valgrind, take the address as a hint.
    if at.is_some_and(|at| at.address() != pages.0) {
        return Err(Error::new(Status::Busy, "the address for the allocation is in use"));
    }
    Ok(Memory::new(start.as_ptr().cast(), len.get(), LocalKey::default(), &[], pages))
}
