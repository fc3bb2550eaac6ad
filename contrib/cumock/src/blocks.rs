//! Blocks: device addresses with memory behind them. Small allocations of one owner share a block.

use crate::error::{OUT_OF_MEMORY, Result};
use crate::heap::{Heap, Store};
use crate::space::{GRANULE, Mapping, Space, Use};
use std::collections::{BTreeMap, HashMap};

const MAX_SMALL: usize = 1 << 20;
const ALIGNMENT: usize = 512;

/// The handle of a context or of a pool.
pub type Owner = usize;

pub struct Block {
    addresses: Mapping,
    pub store: Store,
    allocations: usize,
}

/// The small allocations of one owner.
#[derive(Default)]
struct Arena {
    /// What has never been given out of the newest block.
    fresh: std::ops::Range<usize>,
    /// By length, the latest last.
    freed: HashMap<usize, Vec<usize>>,
    /// The latest free, if its block went with it.
    last: Option<(usize, usize)>,
}

#[derive(Default)]
pub struct Blocks {
    blocks: BTreeMap<usize, Block>,
    arenas: HashMap<Owner, Arena>,
}

/// What blocks are made from.
pub struct Supply<'a> {
    pub space: &'a mut Space,
    pub heap: &'a mut Heap,
    /// The device's free bytes.
    pub room: usize,
}

impl Block {
    pub fn range(&self) -> std::ops::Range<usize> {
        self.addresses.addr()..self.addresses.addr() + self.addresses.len()
    }

    /// Where the byte with a device address lies.
    pub fn bytes(&self, addr: usize) -> usize {
        self.store.view.addr() + (addr - self.addresses.addr())
    }

    fn new(supply: Supply<'_>, len: usize, wish: usize) -> Result<Self> {
        let len = len.checked_next_multiple_of(GRANULE).filter(|&len| len <= supply.room);
        let addresses = supply.space.take(Use::Device, len.ok_or(OUT_OF_MEMORY)?, GRANULE, wish)?;
        Ok(Self { store: supply.heap.take(addresses.len())?, addresses, allocations: 0 })
    }
}

impl Blocks {
    pub fn containing(&mut self, addr: usize) -> Option<&mut Block> {
        let last = self.blocks.range_mut(..=addr).next_back();
        last.map(|(_, block)| block).filter(|block| block.range().contains(&addr))
    }

    /// Returns the device address, where its bytes lie, and the length of a block that was made for it.
    pub fn allocate(
        &mut self,
        supply: Supply<'_>,
        owner: Owner,
        len: usize,
    ) -> Result<(usize, usize, usize)> {
        let add = |len, wish| -> Result<usize> {
            let block = Block::new(supply, len, wish)?;
            Ok(self.blocks.entry(block.range().start).or_insert(block).range().start)
        };
        let addr = if len > MAX_SMALL {
            add(len, 0)?
        } else {
            let (arena, len) = (self.arenas.entry(owner).or_default(), rounded(len));
            let last = arena.last.take().filter(|last| last.1 == len).map(|last| last.0);
            let freed = arena.freed.entry(len).or_default();
            if let Some(addr) = freed.pop_if(|_| last.is_none()) {
                addr
            } else {
                if last.is_some() || arena.fresh.len() < len {
                    let (wish, offset) =
                        last.map_or((0, 0), |it| (it - it % GRANULE, it % GRANULE));
                    let start = add(GRANULE, wish)?;
                    arena.fresh = start + offset..start + GRANULE;
                }
                arena.fresh.start += len;
                arena.fresh.start - len
            }
        };
        let block = self.containing(addr).expect("an allocation lies in a block");
        let grown = if block.allocations == 0 { block.range().len() } else { 0 };
        block.allocations += 1;
        block.store.view.scramble(addr - block.range().start, len);
        Ok((addr, block.bytes(addr), grown))
    }

    /// Returns the block's addresses and memory if it is now empty.
    pub fn free(&mut self, owner: Owner, addr: usize, len: usize) -> Option<(Mapping, Store)> {
        let block = self.containing(addr)?;
        block.allocations -= 1;
        let (range, is_empty) = (block.range(), block.allocations == 0);
        if len <= MAX_SMALL {
            let arena = self.arenas.entry(owner).or_default();
            arena.freed.entry(rounded(len)).or_default().push(addr);
            arena.last = is_empty.then_some((addr, rounded(len)));
            if is_empty {
                arena.freed.retain(|_, freed| {
                    freed.retain(|addr| !range.contains(addr));
                    !freed.is_empty()
                });
                if arena.fresh.end == range.end {
                    arena.fresh = 0..0;
                }
            }
        }
        let block = is_empty.then(|| self.blocks.remove(&range.start))??;
        Some((block.addresses, block.store))
    }
}

fn rounded(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT)
}
