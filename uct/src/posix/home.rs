//! The memory that a worker shows to all its peers: its bell, and the pool from which it sends.

use std::{ops::RangeInclusive, sync::Arc};

use ucs::{Fd, Result};

use super::{
    arena::{Arena, Extent},
    bell::{self, Bell},
    segment::{Mapping, Region},
};
use crate::EpId;

/// A chunk holds 32 KiB of the user's bytes and the headers of the layers above.
pub(super) const CHUNK: usize = (32 << 10) + 128;
const CHUNKS: usize = 256;
pub(super) const POOL: usize = CHUNKS * CHUNK;
/// Far enough from the bell that a fault there maps none of the pool with it.
const POOL_AT: usize = 128 << 10;
/// A chunk rests until so many others have been returned. Fetching lines that are still in the
/// reader's own cache, of 1 or 2 MiB, costs up to two thirds of the bandwidth. But every chunk in
/// use takes cache, and each reader must map it. So only a long run of loans to one of them earns
/// the longest rest, and not if its copies replace whole lines.
const REST: RangeInclusive<usize> = 32..=96;

/// Our own or a peer's. Only pages that were used take memory.
#[derive(Clone)]
pub(super) struct Home {
    pub bell: Bell<Region<{ bell::SIZE }>>,
    pub pool: Region<POOL>,
}

impl Home {
    pub fn create(homes: &mut Arena) -> Result<(Self, Extent)> {
        let extent = homes.carve(POOL_AT + POOL)?;
        Ok((Self::new(&Self::map(&extent.file, extent.offset)?), extent))
    }

    pub fn map(file: &Fd, offset: usize) -> Result<Arc<Mapping>> {
        Mapping::new(file, offset, POOL_AT + POOL, None).map(Arc::new)
    }

    pub fn new(mapping: &Arc<Mapping>) -> Self {
        Self { bell: Bell(Region::new(mapping, 0)), pool: Region::new(mapping, POOL_AT) }
    }
}

/// Which chunks of our pool no peer holds. Each is named by its offset.
#[derive(Default)]
pub(super) struct Chunks {
    returned: Vec<u32>,
    touched: usize,
    /// Who last asked for one, and how often in a row.
    run: Option<(EpId, usize)>,
}

impl Chunks {
    /// How many one peer may hold: enough for both sides to copy without waiting, or when chunks
    /// run short, just enough for both to copy at once.
    pub fn share(&self) -> usize {
        if self.returned.len() + (CHUNKS - self.touched) > CHUNKS / 2 { 16 } else { 2 }
    }

    /// Notes who is about to get one, and whether filling it `fetches` many of its lines first.
    pub fn ask(&mut self, ep: EpId, fetches: bool) {
        let before =
            self.run.filter(|(last, _)| *last == ep && fetches).map_or(0, |(_, count)| count);
        self.run = Some((ep, (before + 1).min(*REST.end())));
    }

    fn rest(&self) -> usize {
        self.run.map_or(0, |(_, count)| count).max(*REST.start())
    }

    /// A chunk that has rested.
    pub fn reuse(&mut self) -> Option<u32> {
        let index = self.returned.len().checked_sub(self.rest() + 1)?;
        Some(self.returned.remove(index))
    }

    /// Any chunk.
    pub fn take(&mut self, home: &Home) -> Option<u32> {
        if self.returned.len() > self.rest() || self.touched == CHUNKS {
            return self.reuse().or_else(|| self.returned.pop());
        }
        let chunk = self.touched * CHUNK;
        self.touched += 1;
        home.pool.populate(chunk, CHUNK);
        Some(chunk as u32)
    }

    pub fn give_back(&mut self, chunk: u32) {
        self.returned.push(chunk);
    }

    /// Frees the memory of a home whose worker has ended, but for chunks that peers have yet to read.
    pub fn discard(&self, home: &Extent) {
        if self.returned.len() == self.touched {
            return home.release();
        }
        self.returned.iter().for_each(|&chunk| home.discard(POOL_AT + chunk as usize, CHUNK));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_run_of_loans_to_one_peer_goes_round_many_chunks() {
        let (home, _) = Home::create(&mut Arena::new(1)).unwrap();
        let touched = [(1, true), (15, true), (1, false)].map(|(peers, fetches)| {
            let mut chunks = Chunks::default();
            for loan in 0..1000 {
                chunks.ask(EpId(loan % peers), fetches);
                let chunk = chunks.take(&home).unwrap();
                chunks.give_back(chunk);
            }
            chunks.touched
        });
        assert_eq!(touched, [97, 33, 33]);
    }
}
