//! The send buffers that an interface's endpoints share.
//!
//! A stalled peer keeps its buffers until it goes on or is given up. So an endpoint that waits for
//! a completion may hold only as many as are free, and for one that waits for none, more are
//! registered when they run out.

use std::sync::Arc;

use super::wire::BUFFER;
use crate::verbs::{Buffers, Hca, sge, sys};

/// How many one registration adds.
const STEP: usize = 16;

pub(super) struct Stock {
    free: Vec<sys::Sge>,
    /// Half of the first lot.
    half: usize,
    lots: Vec<Buffers>,
    /// `None` where locked memory is scarce.
    supplier: Option<Arc<Hca>>,
}

impl Stock {
    pub fn new(first: Buffers, supplier: Option<Arc<Hca>>) -> Self {
        let half = first.count().div_ceil(2);
        let mut stock = Self { free: Vec::new(), half, lots: Vec::new(), supplier };
        stock.add(first);
        stock
    }

    fn add(&mut self, lot: Buffers) {
        self.free.extend((0..lot.count()).map(|index| sge(lot.at(index), 0, lot.lkey())));
        self.lots.push(lot);
    }

    /// Whether a request that is not signalled may take one, which it may keep for good.
    #[inline(always)]
    pub fn is_ample(&self) -> bool {
        self.free.len() > self.half
    }

    /// Whether there is one for a signalled request of an endpoint that `holds` so many. Unless it
    /// `waits` for a completion, nothing but that request will free them.
    #[inline(always)]
    pub fn can_spare(&mut self, holds: usize, waits: bool) -> bool {
        if waits { holds < self.free.len() } else { !self.free.is_empty() || self.grow() }
    }

    #[cold]
    fn grow(&mut self) -> bool {
        match self.supplier.as_ref().and_then(|hca| Buffers::new(hca, BUFFER, STEP, STEP).ok()) {
            Some(lot) => self.add(lot),
            None => self.supplier = None,
        }
        !self.free.is_empty()
    }

    /// The first `len` bytes of a buffer that was found to be there.
    #[inline]
    pub fn take(&mut self, len: usize) -> sys::Sge {
        sys::Sge { length: len as u32, ..self.free.pop().expect("a free buffer was seen") }
    }

    #[inline]
    pub fn give_back(&mut self, buffer: sys::Sge) {
        self.free.push(buffer);
    }
}
