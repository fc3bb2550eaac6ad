//! Registered buffers for outgoing packets. The pool grows with the packets in flight, so that a
//! stalled peer holds only its own window.
//!
//! A buffer is free again once its taker has released it and the device has finished with it.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::{Result, SpanMut};

use super::link::{Route, Seq};
use crate::verbs::{Buffers, Hca, sge, sys};

const NONE: u32 = u32::MAX;
/// The most buffers that one registration adds.
const LARGEST_STEP: usize = 256;

/// A buffer of one pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct Packet(pub u32);

pub struct Slot {
    start: *mut u8,
    lkey: u32,
    len: u32,
    next_free: u32,
    /// Its taker, and each signalled request that names it.
    users: u16,
    taken: bool,
    /// The endpoint and message of its latest signalled request.
    pub owner: (Route, Seq),
}

impl Slot {
    #[inline(always)]
    pub fn sge(&self) -> sys::Sge {
        sge(self.start, self.len as usize, self.lkey)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> SpanMut<'_> {
        // SAFETY: `take` kept the length within the buffer, which is reached only by raw pointers.
        unsafe { SpanMut::from_raw(self.start, self.len as usize) }
    }

    /// Counts a request that [`Pool::on_completed`] will end.
    #[inline(always)]
    pub fn lend(&mut self, owner: (Route, Seq)) {
        (self.users, self.owner) = (self.users + 1, owner);
    }
}

pub struct Pool {
    slots: Vec<Slot>,
    free: u32,
    size: usize,
    memory: Vec<Buffers>,
    hca: Arc<Hca>,
}

// SAFETY: the pointers are into `memory`, which belongs to no thread.
unsafe impl Send for Pool {}

impl Pool {
    /// A pool that starts with up to `count` buffers of `size` bytes.
    pub fn new(hca: &Arc<Hca>, size: usize, count: usize) -> Result<Self> {
        let hca = Arc::clone(hca);
        let mut pool = Self { slots: Vec::new(), free: NONE, size, memory: Vec::new(), hca };
        pool.add(count)?;
        Ok(pool)
    }

    pub fn grow(&mut self) -> Result<()> {
        self.add(self.slots.len().min(LARGEST_STEP))
    }

    fn add(&mut self, count: usize) -> Result<()> {
        let buffers = Buffers::new(&self.hca, self.size.next_multiple_of(64), count, 1)?;
        for index in 0..buffers.count() {
            let next_free = std::mem::replace(&mut self.free, self.slots.len() as u32);
            let (start, lkey, owner) =
                (buffers.at(index), buffers.lkey(), (Route::default(), Seq(0)));
            self.slots.push(Slot { start, lkey, len: 0, next_free, users: 0, taken: false, owner });
        }
        self.memory.push(buffers);
        Ok(())
    }

    #[inline(always)]
    pub fn has_free(&self) -> bool {
        (self.free as usize) < self.slots.len()
    }

    pub fn is_idle(&self) -> bool {
        self.slots.iter().all(|slot| slot.users == 0)
    }

    /// A buffer of `len` bytes, or of as many as fit. The pool must [have one](Self::has_free).
    #[inline(always)]
    pub fn take(&mut self, len: usize) -> (Packet, &mut Slot) {
        let packet = Packet(self.free);
        let slot = &mut self.slots[self.free as usize];
        self.free = slot.next_free;
        (slot.len, slot.users, slot.taken) = (len.min(self.size) as u32, 1, true);
        (packet, slot)
    }

    #[inline(always)]
    pub fn slot(&mut self, packet: Packet) -> &mut Slot {
        &mut self.slots[packet.0 as usize]
    }

    /// The taker has finished with it.
    #[inline(always)]
    pub fn release(&mut self, packet: Packet) {
        self.slot(packet).taken = false;
        self.on_completed(packet);
    }

    /// The device has finished one request that names it.
    #[inline(always)]
    pub fn on_completed(&mut self, packet: Packet) {
        let slot = &mut self.slots[packet.0 as usize];
        slot.users -= 1;
        if slot.users == 0 {
            slot.next_free = std::mem::replace(&mut self.free, packet.0);
        }
    }

    /// The device has been stopped, and its requests will not complete.
    pub fn on_stopped(&mut self) {
        for packet in (0..self.slots.len() as u32).map(Packet) {
            while self.slot(packet).users > self.slot(packet).taken.into() {
                self.on_completed(packet);
            }
        }
    }
}
