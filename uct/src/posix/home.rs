//! The segment that a worker shows to all its peers: its bell, and the pool from which it sends.

use std::sync::Arc;

use ucs::{Fd, Result};

use super::{
    bell::{self, Bell},
    segment::{self, Mapping, Region},
};

/// A chunk holds 32 KiB of the user's bytes and the headers of the layers above.
pub(super) const CHUNK: usize = (32 << 10) + 128;
const CHUNKS: usize = 256;
pub(super) const POOL: usize = CHUNKS * CHUNK;
/// Far enough from the bell that a fault there maps none of the pool with it.
const POOL_AT: usize = 128 << 10;
/// A chunk rests until this many others have been returned. Writing to lines that are still in
/// the reader's own cache, of 1 or 2 MiB, costs up to two thirds of the bandwidth.
const REST: usize = 96;

/// The mapped segment, our own or a peer's. Only pages that were used take memory.
pub(super) struct Home {
    pub bell: Bell<Region<{ bell::SIZE }>>,
    pub pool: Region<POOL>,
}

impl Home {
    pub fn create() -> Result<(Self, Fd)> {
        let file = segment::create(POOL_AT + POOL)?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: &Fd) -> Result<Self> {
        let mapping = Arc::new(Mapping::new(file, POOL_AT + POOL, None)?);
        Ok(Self { bell: Bell(Region::new(&mapping, 0)), pool: Region::new(&mapping, POOL_AT) })
    }
}

/// Which chunks of our pool no peer holds. Each is named by its offset.
#[derive(Default)]
pub(super) struct Chunks {
    returned: Vec<u32>,
    touched: usize,
}

impl Chunks {
    /// How many one peer may hold: enough for both sides to copy without waiting, or when chunks
    /// run short, just enough for both to copy at once.
    pub fn share(&self) -> usize {
        if self.returned.len() + (CHUNKS - self.touched) > CHUNKS / 2 { 16 } else { 2 }
    }

    /// A chunk that has rested.
    pub fn reuse(&mut self) -> Option<u32> {
        let index = self.returned.len().checked_sub(REST + 1)?;
        Some(self.returned.remove(index))
    }

    /// Any chunk.
    pub fn take(&mut self, home: &Home) -> Option<u32> {
        if self.returned.len() > REST || self.touched == CHUNKS {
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
}
