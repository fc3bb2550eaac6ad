//! The table of a context's mapped regions: for checking emulated access, and for finding their
//! registrations by address.
#![allow(unsafe_code)]

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard},
};

use slab::Slab;
use ucs::Result;
use uct::{Access, Atomic, Memory, Width, Window, gpu::Gpus};

use super::{Buffer, adapter::Adapter, domains::Domain, gpu::Layout};
use crate::wire::RegionId;

const REMOTE: Access = Access::LOCAL_WRITE.complement();

/// The domains that one registration serves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Adapter(usize),
    Domain(usize),
}

struct Registration {
    scope: Scope,
    access: Access,
    /// `None` if it was refused, which is not tried again.
    memory: Option<Arc<Memory>>,
}

pub(super) struct Region {
    secret: u64,
    start: usize,
    len: usize,
    access: Access,
    /// In GPU memory it allows nothing, but atomics where processors can run them.
    window: Window,
    gpu: Option<(Arc<Gpus>, Layout)>,
    registrations: Mutex<Vec<Registration>>,
    /// The adapter that runs its 64-bit atomics, with its registration there.
    atomics: Option<(Arc<Adapter>, Arc<Memory>)>,
}

impl Region {
    /// # Safety
    /// As for [`Mapping::new`](super::Mapping::new), until the region is dropped.
    pub unsafe fn new(
        (address, len, access): Buffer,
        gpu: Option<(Arc<Gpus>, Layout)>,
        secret: u64,
    ) -> Self {
        let direct = match &gpu {
            None => access,
            Some((_, layout)) if layout.admits_processors() => access & Access::REMOTE_ATOMIC,
            Some(_) => Access::empty(),
        };
        let start = address.expose_provenance();
        // SAFETY: passed on from the caller.
        let window = unsafe { Window::new(start as u64, address.cast_mut(), len, direct, None) };
        let (registrations, atomics) = Default::default();
        Self { secret, start, len, access, window, gpu, registrations, atomics }
    }

    fn allows(&self, address: u64, len: usize, access: Access) -> bool {
        self.access.contains(access) && self.window.locate(address, len, Access::empty()).is_some()
    }

    /// Whether its packed key lets peers do anything.
    pub fn has_rights(&self) -> bool {
        self.access.intersects(REMOTE)
    }

    /// Its registration for a domain that allows `wanted`, made now if there is none.
    ///
    /// A peer may read any region that it is sent a message from. The registration that the packed
    /// key names must allow no more than the key, so where that grants only other rights, reading
    /// takes a second one.
    pub fn registration(
        &self,
        (index, domain): (usize, &Domain),
        wanted: Access,
    ) -> Option<Arc<Memory>> {
        let is_read = wanted.contains(Access::REMOTE_READ) || !self.has_rights();
        let access = match is_read && !self.access.contains(Access::REMOTE_READ) {
            true => (self.access - REMOTE) | Access::REMOTE_READ,
            false => self.access,
        };
        let is_reached =
            |(_, layout): &(_, Layout)| domain.attr.reaches_gpus && layout.is_resident();
        if self.len == 0 || !access.contains(wanted) || !self.gpu.as_ref().is_none_or(is_reached) {
            return None;
        }
        let scope = domain.attr.adapter.map_or(Scope::Domain(index), Scope::Adapter);
        let mut known = self.registrations.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(found) = known.iter().find(|it| (it.scope, it.access) == (scope, access)) {
            return found.memory.clone();
        }
        let warn = if self.gpu.is_some() {
            Domain::warn_gpu_unregistered
        } else {
            Domain::warn_unregistered
        };
        let memory =
            self.register(domain, access).map(Arc::new).map_err(|it| warn(domain, &it)).ok();
        known.push(Registration { scope, access, memory: memory.clone() });
        memory
    }

    fn register(&self, domain: &Domain, access: Access) -> Result<Memory> {
        let (md, address) = (&*domain.md, std::ptr::with_exposed_provenance_mut(self.start));
        let on_gpu = (self.gpu.as_ref())
            .and_then(|(gpus, layout)| Some((gpus, layout.pieces(0..1).next()?.1.allocation?)));
        // SAFETY: as promised in `new`. Whoever else holds the result holds its bytes too.
        unsafe {
            match on_gpu {
                Some((gpus, first)) => gpus.register(md, (self.start, self.len), &first, access),
                None => md.register(address, self.len, access),
            }
        }
    }

    /// From now on its 64-bit atomics run on `adapter`, with which it has this registration.
    pub fn run_atomics_on(&mut self, adapter: Arc<Adapter>, memory: Arc<Memory>) {
        self.atomics = Some((adapter, memory));
    }
}

#[derive(Default)]
struct Table {
    regions: Slab<Region>,
    /// The start and the index of each region, by the logarithm of its length. Regions may
    /// overlap, and this bounds how far before an address one that holds it can start.
    by_address: BTreeMap<u32, BTreeSet<(usize, usize)>>,
}

impl Table {
    fn get(&self, id: RegionId) -> Option<&Region> {
        self.regions.get(usize::try_from(id.index).ok()?).filter(|it| it.secret == id.secret)
    }

    /// The regions that hold all of these bytes, of which there is at least one.
    fn holding(&self, address: usize, len: usize) -> impl Iterator<Item = &Region> {
        let near = self.by_address.range(len.ilog2()..).flat_map(move |(&log, starts)| {
            let longest = usize::MAX >> (usize::BITS - 1 - log);
            starts.range((address.saturating_sub(longest), 0)..=(address, usize::MAX)).rev()
        });
        let holds = move |it: &&Region| it.allows(address as u64, len, Access::empty());
        near.map(|&(_, index)| &self.regions[index]).filter(holds)
    }
}

/// The mapped regions of a context.
#[derive(Default)]
pub(crate) struct Regions(RwLock<Table>);

impl Regions {
    #[inline]
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_empty(&self) -> bool {
        self.read().regions.is_empty()
    }

    pub(super) fn add(&self, region: Region) -> RegionId {
        let mut table = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let (start, log, secret) = (region.start, region.len.max(1).ilog2(), region.secret);
        let index = table.regions.insert(region);
        table.by_address.entry(log).or_default().insert((start, index));
        RegionId { index: index as u64, secret }
    }

    pub(super) fn remove(&self, id: RegionId) -> Region {
        let mut table = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let region = table.regions.remove(id.index as usize);
        let starts = table.by_address.entry(region.len.max(1).ilog2()).or_default();
        starts.remove(&(region.start, id.index as usize));
        table.by_address.retain(|_, starts| !starts.is_empty());
        region
    }

    /// Runs `access` on a region, which cannot be unmapped meanwhile.
    #[inline]
    pub fn with<R>(&self, id: RegionId, access: impl FnOnce(&Window) -> Option<R>) -> Option<R> {
        access(&self.read().get(id)?.window)
    }

    /// The same for a region in GPU memory that allows `rights` on `len` bytes at `address`.
    /// `access` gets the layout of all that follows there.
    pub fn with_gpu<R>(
        &self,
        id: RegionId,
        (address, len, rights): (u64, usize, Access),
        access: impl FnOnce(Layout) -> R,
    ) -> Option<R> {
        let table = self.read();
        let region = table.get(id).filter(|it| it.allows(address, len, rights))?;
        Some(access(region.gpu.as_ref()?.1.slice(address as usize - region.start..region.len)))
    }

    /// Runs an atomic in the way that all others on its word take, and gives the earlier value.
    #[inline]
    pub fn atomic(&self, id: RegionId, address: u64, atomic: Atomic) -> Option<u64> {
        let table = self.read();
        let region = table.get(id)?;
        let Some((adapter, memory)) =
            region.atomics.as_ref().filter(|_| atomic.width == Width::U64)
        else {
            return region.window.atomic(address, atomic);
        };
        (region.allows(address, 8, Access::REMOTE_ATOMIC) && address.is_multiple_of(8))
            .then_some(())?;
        adapter.run(memory, address, atomic)
    }

    /// The registration that the packed key of a region names for a domain.
    pub(super) fn keyed(&self, id: RegionId, domain: (usize, &Domain)) -> Option<Arc<Memory>> {
        let table = self.read();
        let region = table.get(id)?;
        region.has_rights().then(|| region.registration(domain, region.access))?
    }

    /// The registration for a domain of a region that holds a buffer, and allows what it needs.
    pub(super) fn covering(
        &self,
        domain: (usize, &Domain),
        (address, len, access): Buffer,
    ) -> Option<Arc<Memory>> {
        self.read()
            .holding(address.addr(), len.max(1))
            .find_map(|it| it.registration(domain, access))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_region_that_holds_a_range_is_found_however_they_overlap(
            spans in prop::collection::vec((1..300_usize, 0..300_usize, any::<bool>()), 0..30),
            (address, len) in (1..400_usize, 1..100_usize),
        ) {
            let (regions, mut expected) = (Regions::default(), Vec::new());
            for (secret, (start, size, stays)) in (0..).zip(spans) {
                let buffer = (std::ptr::without_provenance(start), size, Access::all());
                // SAFETY: nothing touches the bytes.
                let id = regions.add(unsafe { Region::new(buffer, None, secret) });
                if !stays {
                    regions.remove(id);
                } else if start <= address && address + len <= start + size {
                    expected.push(secret);
                }
            }
            let mut found: Vec<_> = regions.read().holding(address, len).map(|it| it.secret).collect();
            found.sort_unstable();
            prop_assert_eq!(found, expected);
        }
    }
}
