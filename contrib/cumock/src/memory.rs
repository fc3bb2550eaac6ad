//! Everything that has an address: allocations of each kind, reservations, and the pools and handles behind them.

use crate::abi::*;
use crate::blocks::{Blocks, Supply};
use crate::error::{OUT_OF_MEMORY, Result, require};
use crate::heap::{Foreign, Heap, Store};
use crate::settings::MAX_DEVICES;
use crate::share::Ticket;
use crate::space::{self, GRANULE, Mapping, Space, Use};
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// The `CUmemAccess_flags` of each device.
pub type Access = [u32; MAX_DEVICES];

pub enum Kind {
    /// From `cuMemAlloc`.
    Plain,
    Pooled(CUmemoryPool),
    Managed(Mapping),
    /// From `cuMemHostAlloc`.
    Pinned(Mapping),
    Registered,
    /// From `cuIpcOpenMemHandle`.
    Opened {
        import: Import,
        references: u32,
    },
    /// From `cuMemPoolImportPointer`.
    Imported {
        import: Import,
        pool: CUmemoryPool,
    },
    /// From `cuMemMap`.
    Mapped {
        handle: CUmemGenericAllocationHandle,
        access: Access,
    },
}

/// Another process's block, and its addresses here.
pub struct Import {
    pub addresses: Mapping,
    pub store: Store,
    pub ticket: Ticket,
}

pub struct Allocation {
    pub addr: usize,
    pub len: usize,
    /// Where its bytes lie.
    pub bytes: usize,
    pub kind: Kind,
    pub device: CUdevice,
    /// Zero for pooled and virtual memory.
    pub context: CUcontext,
    pub buffer_id: u64,
    /// The GPU of memory that another process owns.
    pub origin: Option<u8>,
    pub sync_memops: bool,
    pub exported: bool,
}

impl Allocation {
    pub fn new(addr: usize, len: usize, bytes: usize, kind: Kind, device: CUdevice) -> Self {
        let (context, buffer_id, origin, sync_memops, exported) = (0, 0, None, false, false);
        Self { addr, len, bytes, kind, device, context, buffer_id, origin, sync_memops, exported }
    }

    pub fn range(&self) -> Range<usize> {
        self.addr..self.addr + self.len
    }

    pub fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Pinned(_) | Kind::Registered)
    }

    pub fn pool(&self) -> Option<CUmemoryPool> {
        match self.kind {
            Kind::Pooled(pool) | Kind::Imported { pool, .. } => Some(pool),
            _ => None,
        }
    }

    pub fn import(&self) -> Option<&Import> {
        match &self.kind {
            Kind::Opened { import, .. } | Kind::Imported { import, .. } => Some(import),
            _ => None,
        }
    }
}

pub struct Pool {
    pub device: CUdevice,
    pub gpu: u8,
    pub handle_types: u32,
    pub access: Access,
    /// Holds its label once it is exported.
    pub label: Option<Store>,
    /// The heap and the label of an imported pool.
    pub source: Option<(Foreign, u64)>,
    /// Its allocations outlive it.
    pub destroyed: bool,
}

/// The memory of a `cuMemCreate`.
pub struct Physical {
    pub store: Store,
    pub properties: CUmemAllocationProp,
    pub gpu: u8,
    pub references: u32,
    pub mappings: u32,
}

#[derive(Default)]
pub struct Memory {
    allocations: BTreeMap<usize, Allocation>,
    pub blocks: Blocks,
    pub reservations: BTreeMap<usize, Mapping>,
    pub physical: HashMap<CUmemGenericAllocationHandle, Physical>,
    pub pools: HashMap<CUmemoryPool, Pool>,
    /// Each device's default pool and its current one.
    pub device_pools: HashMap<CUdevice, (CUmemoryPool, CUmemoryPool)>,
    /// For the start and end of each range that adapters were given, the offset and length of its label.
    pub dma_labels: BTreeMap<(usize, usize), (u64, usize)>,
    pub space: Space,
    pub heap: Heap,
    /// The bytes of each device that blocks and handles take.
    pub used: [usize; MAX_DEVICES],
    last_buffer_id: u64,
    pinned: usize,
    pub pinned_peak: usize,
}

impl Memory {
    pub fn iter(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations.values()
    }

    pub fn find(&self, addr: usize) -> Option<&Allocation> {
        let last = self.allocations.range(..=addr).next_back();
        last.map(|(_, it)| it).filter(|it| it.range().contains(&addr))
    }

    pub fn find_mut(&mut self, addr: usize) -> Option<&mut Allocation> {
        let last = self.allocations.range_mut(..=addr).next_back();
        last.map(|(_, it)| it).filter(|it| it.range().contains(&addr))
    }

    /// The last allocation that has a byte in the range.
    pub fn last_in(&self, range: Range<usize>) -> Option<&Allocation> {
        let last = self.allocations.range(..range.end).next_back();
        last.map(|(_, it)| it).filter(|it| it.range().end > range.start)
    }

    pub fn reservation(&self, addr: usize) -> Option<Range<usize>> {
        let (&start, mapping) = self.reservations.range(..=addr).next_back()?;
        Some(start..start + mapping.len()).filter(|range| range.contains(&addr))
    }

    /// The mappings that cover a range of one reservation without a gap.
    pub fn mappings(&self, addr: usize, len: usize) -> Option<Vec<&Allocation>> {
        let end = addr.checked_add(len).filter(|_| len != 0)?;
        self.reservation(addr).filter(|reservation| end <= reservation.end)?;
        let (mut next, mut found) = (addr, Vec::new());
        while next < end {
            let mapping = self.find(next)?;
            next = mapping.range().end;
            found.push(mapping);
        }
        Some(found)
    }

    /// Whether an address outside every allocation is, or was, the device's and no host memory.
    pub fn is_dangling(&mut self, addr: usize) -> bool {
        self.blocks.containing(addr).is_some()
            || self.reservation(addr).is_some()
            || (space::is_in_area(addr) && !space::is_accessible(addr, 1, false))
    }

    pub fn access(&self, allocation: &Allocation, device: CUdevice) -> u32 {
        match (&allocation.kind, allocation.pool()) {
            (Kind::Mapped { access, .. }, _) => access[device as usize],
            (_, Some(pool)) => self.pools[&pool].access[device as usize],
            _ => CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        }
    }

    pub fn created_bytes(&self, device: CUdevice) -> usize {
        let own = |it: &&Physical| !it.store.imported && it.properties.location.id == device;
        self.physical.values().filter(own).map(|it| it.store.view.len()).sum()
    }

    /// Gives it a buffer id, and returns its address.
    pub fn insert(&mut self, mut allocation: Allocation) -> usize {
        self.last_buffer_id += 1;
        allocation.buffer_id = self.last_buffer_id;
        if allocation.is_host() {
            self.pinned += allocation.len;
            self.pinned_peak = self.pinned_peak.max(self.pinned);
        }
        self.allocations.entry(allocation.addr).insert_entry(allocation).get().addr
    }

    pub fn reset_peak(&mut self) {
        self.pinned_peak = self.pinned;
    }

    /// Allocates from `pool`, or else in `context`, on a device with `total` bytes.
    pub fn allocate(
        &mut self,
        context: CUcontext,
        pool: Option<CUmemoryPool>,
        device: CUdevice,
        len: usize,
        total: usize,
    ) -> Result<usize> {
        let room = total.saturating_sub(self.used[device as usize]);
        let supply = Supply { space: &mut self.space, heap: &mut self.heap, room };
        let (addr, bytes, grown) = self.blocks.allocate(supply, pool.unwrap_or(context), len)?;
        self.used[device as usize] += grown;
        let kind = pool.map_or(Kind::Plain, Kind::Pooled);
        Ok(self.insert(Allocation { context, ..Allocation::new(addr, len, bytes, kind, device) }))
    }

    /// Allocates managed memory, or pinned host memory.
    pub fn allocate_open(
        &mut self,
        context: CUcontext,
        device: CUdevice,
        len: usize,
        managed: bool,
    ) -> Result<usize> {
        let whole = len.checked_next_multiple_of(GRANULE).ok_or(OUT_OF_MEMORY)?;
        require(whole <= 1 << 40, OUT_OF_MEMORY)?;
        let mapping = match managed {
            true => self.space.take(Use::Managed, whole, GRANULE, 0)?,
            false => Mapping::of_host(len)?,
        };
        mapping.scramble(0, len);
        let addr = mapping.addr();
        let kind = if managed { Kind::Managed(mapping) } else { Kind::Pinned(mapping) };
        Ok(self.insert(Allocation { context, ..Allocation::new(addr, len, addr, kind, device) }))
    }

    pub fn remove(&mut self, addr: usize) {
        let Some(allocation) = self.allocations.remove(&addr) else { return };
        if allocation.exported {
            let _ = self.heap.mark_exported(allocation.buffer_id, false);
        }
        if allocation.is_host() {
            self.pinned -= allocation.len;
        }
        let (range, pool) = (allocation.range(), allocation.pool());
        match allocation.kind {
            Kind::Plain | Kind::Pooled(_) => {
                let owner = pool.unwrap_or(allocation.context);
                if let Some((addresses, store)) = self.blocks.free(owner, addr, allocation.len) {
                    self.used[allocation.device as usize] -= addresses.len();
                    self.revoke(addresses.addr()..addresses.addr() + addresses.len());
                    self.space.give_back(Use::Device, addresses);
                    self.heap.give_back(store);
                }
            }
            Kind::Managed(mapping) => self.space.give_back(Use::Managed, mapping),
            Kind::Opened { import, .. } | Kind::Imported { import, .. } => {
                self.space.give_back(Use::Import, import.addresses)
            }
            Kind::Mapped { handle, .. } => {
                self.revoke(range);
                self.physical.entry(handle).and_modify(|physical| physical.mappings -= 1);
                self.collect_handle(handle);
            }
            Kind::Pinned(mapping) => drop(mapping),
            Kind::Registered => {}
        }
        if let Some(pool) = pool {
            self.collect_pool(pool);
        }
    }

    /// Tells adapters that the memory behind a range has gone from it.
    fn revoke(&mut self, range: Range<usize>) {
        self.dma_labels.retain(|&(start, end), &mut (label, len)| {
            let stays = end <= range.start || range.end <= start;
            if !stays {
                self.heap.erase(label, len);
            }
            stays
        });
    }

    /// Frees a handle's memory if nothing refers to it.
    pub fn collect_handle(&mut self, handle: CUmemGenericAllocationHandle) {
        if self.physical.get(&handle).is_some_and(|it| it.references == 0 && it.mappings == 0)
            && let Some(Physical { store, properties, .. }) = self.physical.remove(&handle)
            && !store.imported
        {
            self.used[properties.location.id as usize] -= store.view.len();
            self.heap.give_back(store);
        }
    }

    /// Forgets a destroyed pool once it is empty.
    pub fn collect_pool(&mut self, pool: CUmemoryPool) {
        if self.pools[&pool].destroyed
            && self.iter().all(|it| it.pool() != Some(pool))
            && let Some(Pool { label: Some(label), .. }) = self.pools.remove(&pool)
        {
            self.heap.erase(label.offset, label.view.len());
        }
    }
}
