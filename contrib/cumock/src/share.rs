//! How memory reaches other processes and adapters: tickets, which are plain bytes, and descriptors.

use crate::abi::*;
use crate::driver::Driver;
use crate::error::*;
use crate::heap::{Foreign, Heap, LABEL, Store};
use crate::memory::{Allocation, Import, Kind};
use crate::space::{GRANULE, Use, page_size};
use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Legacy = 1,
    PoolPointer,
    Pool,
    Physical,
}

/// Names a store of some process's heap, and an allocation in it.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ticket {
    pub pid: u32,
    fd: u32,
    pub nonce: u64,
    store: u64,
    /// The label of the allocation's pool.
    pub pool: u64,
    pub buffer_id: u64,
    /// In the exporter.
    pub addr: usize,
    pub len: usize,
}

impl Ticket {
    fn checksum(sort: Sort, words: &[u64]) -> u64 {
        let mix =
            |sum: u64, word: &u64| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        words.iter().fold(sort as u64, mix) | 1
    }

    pub fn new(heap: &mut Heap, store: u64) -> Result<Self> {
        let (file, nonce) = heap.file()?;
        let (pid, fd) = (std::process::id(), file.as_raw_fd() as u32);
        Ok(Self { pid, fd, nonce, store, ..Self::default() })
    }

    pub fn encode(self, sort: Sort) -> [u8; 64] {
        let Self { pid, fd, nonce, store, pool, buffer_id, addr, len } = self;
        let process = u64::from(pid) << 32 | u64::from(fd);
        let mut words = [process, nonce, store, pool, buffer_id, addr as u64, len as u64, 0];
        words[7] = Self::checksum(sort, &words[..7]);
        std::array::from_fn(|index| words[index / 8].to_ne_bytes()[index % 8])
    }

    pub fn decode(bytes: &[u8; 64], sort: Sort) -> Option<Self> {
        let words: [_; 8] = std::array::from_fn(|it| u64::from_ne_bytes(bytes.as_chunks().0[it]));
        let [process, nonce, store, pool, buffer_id, addr, len, sum] = words;
        let (pid, fd, addr, len) = ((process >> 32) as u32, process as u32, addr as _, len as _);
        (sum == Self::checksum(sort, &words[..7])).then_some(Self {
            pid,
            fd,
            nonce,
            store,
            pool,
            buffer_id,
            addr,
            len,
        })
    }

    /// Fails once the exporter has gone.
    pub fn heap(&self) -> Option<Foreign> {
        Foreign::of_process(self.pid, self.fd, self.nonce)
    }
}

/// What an importer learns about a shared store.
#[derive(Clone, Copy)]
pub struct Label {
    pub sort: Sort,
    pub host: u8,
    pub gpu: u8,
    pub len: usize,
    pub handle_types: u32,
    pub flags: [u8; 8],
}

impl Label {
    pub fn write(self, heap: &mut Heap, store: &mut Store) -> Result {
        let Self { sort, host, gpu, len, handle_types, flags } = self;
        let (types, flags) = (handle_types.into(), u64::from_ne_bytes(flags));
        heap.write_label(store, &[sort as u64, host.into(), gpu.into(), len as u64, types, flags])
    }

    /// Holds the store, and reads its label if it is of that sort and on this host.
    pub fn read(heap: &Foreign, store: u64, sort: Sort, host: u8) -> Option<Self> {
        heap.hold(store).ok()?;
        let [its_sort, its_host, gpu, len, types, flags] = heap.read_label(store)?;
        let (gpu, len, handle_types, flags) = (gpu as _, len as _, types as _, flags.to_ne_bytes());
        (its_sort == sort as u64 && its_host == host.into()).then_some(Self {
            sort,
            host,
            gpu,
            len,
            handle_types,
            flags,
        })
    }
}

/// A shareable handle of a pool or of virtual memory.
pub enum Shareable {
    Descriptor(RawFd),
    Fabric([u8; 64]),
}

impl Shareable {
    /// The heap, and the offset of the label in it.
    pub fn open(&self, sort: Sort) -> Option<(Foreign, u64)> {
        match self {
            Self::Descriptor(fd) => Some((Foreign::of_descriptor(*fd)?, Foreign::position(*fd)?)),
            Self::Fabric(bytes) => {
                Ticket::decode(bytes, sort).and_then(|it| Some((it.heap()?, it.store)))
            }
        }
    }
}

/// The first word of a label for an adapter. The number of extents follows, and then the offset and length of each.
const DMA_BUF: u64 = u64::from_ne_bytes(*b"cumockDB");

impl Driver {
    /// Exports the allocation around `addr`, which lies in a block.
    pub fn export(&mut self, addr: usize, sort: Sort, pool: u64) -> Result<[u8; 64]> {
        let (memory, host) = (&mut self.memory, self.settings.faults.host);
        let allocation = memory.find_mut(addr).ok_or(INVALID_VALUE)?;
        let Allocation { addr, len, buffer_id, device, exported, .. } = *allocation;
        allocation.exported = true;
        let store = &mut memory.blocks.containing(addr).ok_or(INVALID_VALUE)?.store;
        if !exported {
            let (gpu, len) = (self.settings.gpu(device)?, store.view.len());
            Label { sort, host, gpu, len, handle_types: 0, flags: [0; 8] }
                .write(&mut memory.heap, store)?;
            memory.heap.mark_exported(buffer_id, true)?;
        }
        let ticket = Ticket::new(&mut memory.heap, store.offset)?;
        Ok(Ticket { pool, buffer_id, addr, len, ..ticket }.encode(sort))
    }

    /// Maps the allocation of a ticket for `device`, unless it has been freed.
    pub fn import(
        &mut self,
        heap: Foreign,
        ticket: Ticket,
        sort: Sort,
        device: CUdevice,
        kind: impl FnOnce(Import) -> Kind,
    ) -> Option<Result<Allocation>> {
        let label = Label::read(&heap, ticket.store, sort, self.settings.faults.host)?;
        heap.is_exported(ticket.buffer_id).then(|| {
            let store = heap.map(ticket.store, label.len)?;
            let addresses = self.memory.space.take(Use::Import, label.len, GRANULE, 0)?;
            let offset = ticket.addr % GRANULE;
            let addr = addresses.addr() + offset;
            let import = Import { addresses, store, ticket };
            let bytes = import.store.view.addr() + offset;
            let allocation = Allocation::new(addr, ticket.len, bytes, kind(import), device);
            Ok(Allocation { origin: Some(label.gpu), ..allocation })
        })
    }

    /// A descriptor from which the mock adapter can map whole pages of this process's device memory.
    pub fn dma_buf(&mut self, addr: usize, len: usize) -> Result<File> {
        let aligned = addr.is_multiple_of(page_size()) && len.is_multiple_of(page_size());
        let end = addr.checked_add(len).filter(|_| aligned && len != 0).ok_or(INVALID_VALUE)?;
        let memory = &mut self.memory;
        // Each piece is a store, and the part of it that is wanted.
        let mut pieces = Vec::new();
        if let Some(mappings) = memory.mappings(addr, len) {
            let device = mappings[0].device;
            let parts = mappings.iter().filter_map(|it| match it.kind {
                Kind::Mapped { handle, .. } => Some((handle, it.range(), it.device)),
                _ => None,
            });
            for (handle, range, its_device) in parts.collect::<Vec<_>>() {
                let physical = memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
                let capable = physical.properties.allocFlags[1] != 0 && !physical.store.imported;
                require(capable && its_device == device, INVALID_VALUE)?;
                physical.store.shared = true;
                let start = addr.max(range.start);
                pieces.push((
                    physical.store.offset,
                    start - range.start,
                    end.min(range.end) - start,
                ));
            }
        } else {
            // The pages may reach past an allocation, but not past its block. Pools are not for adapters.
            let block = memory.blocks.containing(addr).map(|block| block.range());
            let block = block.filter(|block| end <= block.end).ok_or(INVALID_VALUE)?;
            let inside = memory.last_in(addr..end).ok_or(INVALID_VALUE)?;
            require(matches!(inside.kind, Kind::Plain), INVALID_VALUE)?;
            let store = &mut memory.blocks.containing(addr).ok_or(INVALID_VALUE)?.store;
            store.shared = true;
            pieces.push((store.offset, addr - block.start, len));
        }
        if !memory.dma_labels.contains_key(&(addr, end)) {
            let extents =
                pieces.iter().map(|&(store, at, len)| [store + LABEL + at as u64, len as _]);
            let words: Vec<_> =
                [DMA_BUF, pieces.len() as u64].into_iter().chain(extents.flatten()).collect();
            // A long label runs on into the store.
            let mut label = memory.heap.take(size_of_val(&words[..]))?;
            memory.heap.write_label(&mut label, &words)?;
            memory.dma_labels.insert((addr, end), (label.offset, label.view.len()));
        }
        let held: Vec<_> = pieces.iter().map(|piece| piece.0).collect();
        memory.heap.descriptor(memory.dma_labels[&(addr, end)].0, &held)
    }
}
