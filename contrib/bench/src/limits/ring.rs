//! A ring between two threads. A slot starts with its sequence number, which shares a cache line
//! with a short payload.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    io, ptr,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use super::Channel;

const LINE: usize = 64;
const MAX_BYTES: usize = 512 << 10;
const MAX_SLOTS: usize = 1024;

#[repr(align(4096))]
struct Page(#[expect(dead_code, reason = "reached through pointers")] UnsafeCell<[u8; 4096]>);

// SAFETY: the sequence numbers and the tail give each slot to one thread at a time.
unsafe impl Sync for Page {}

/// One direction, as one end sees it. The first page holds the tail, and the slots follow.
struct Ring {
    pages: Arc<[Page]>,
    /// The slots less one; their number is a power of two.
    mask: u64,
    pitch: usize,
    /// Where in a slot the payload starts, and how long it may be.
    offset: usize,
    chunk: usize,
    /// Slots that this end has used.
    used: u64,
    /// Slots that the producer knows to be consumed.
    freed: u64,
}

pub struct End {
    out: Ring,
    inward: Ring,
    /// In a ping-pong of messages that take one slot, the reply shows that the slot is free.
    credits: bool,
}

pub fn pair(size: usize, chunk: usize, turns: bool) -> [End; 2] {
    let (credits, chunk) = (!turns || size > chunk, size.clamp(8, chunk));
    let offset = if chunk <= LINE - 8 { 8 } else { LINE };
    let pitch = (offset + chunk).next_multiple_of(LINE);
    let slots = if credits { (MAX_BYTES / chunk).min(MAX_SLOTS).next_power_of_two() } else { 1 };
    let pages = || (0..=(slots * pitch).div_ceil(4096)).map(|_| Page([0; _].into())).collect();
    let both: [Arc<[Page]>; 2] = [pages(), pages()];
    let ring = |side: usize| {
        let (pages, mask) = (Arc::clone(&both[side]), slots as u64 - 1);
        Ring { pages, mask, pitch, offset, chunk, used: 0, freed: 0 }
    };
    [0, 1].map(|side| End { out: ring(side), inward: ring(1 - side), credits })
}

impl Ring {
    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        self.pages.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset)
    }

    #[inline(always)]
    fn tail(&self) -> &AtomicU64 {
        // SAFETY: the first word of the first page is aligned, and used only atomically.
        unsafe { AtomicU64::from_ptr(self.at(0).cast()) }
    }

    /// The sequence number and the payload of the next slot.
    #[inline(always)]
    fn slot(&self) -> (&AtomicU64, *mut u8) {
        let slot = self.at(4096 + (self.used & self.mask) as usize * self.pitch);
        // SAFETY: so is the first word of each slot, and the pages cover every slot.
        (unsafe { AtomicU64::from_ptr(slot.cast()) }, slot.wrapping_add(self.offset))
    }
}

impl End {
    #[inline(always)]
    fn push(&mut self, data: &[u8]) {
        let ring = &mut self.out;
        while self.credits && ring.used - ring.freed > ring.mask {
            // Pairs with the store in `pop`.
            ring.freed = ring.tail().load(Acquire);
        }
        let (sequence, payload) = ring.slot();
        // SAFETY: the slot is free, and `send` passes at most a chunk.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), payload, data.len()) };
        sequence.store(ring.used + 1, Release);
        ring.used += 1;
    }

    #[inline(always)]
    fn pop(&mut self, room: &mut [u8]) {
        let ring = &mut self.inward;
        let (sequence, payload) = ring.slot();
        // Pairs with the store in `push`.
        while sequence.load(Acquire) != ring.used + 1 {}
        // SAFETY: the slot is full, and `recv` passes at most a chunk.
        unsafe { ptr::copy_nonoverlapping(payload, room.as_mut_ptr(), room.len()) };
        ring.used += 1;
        if self.credits && ring.used & (ring.mask / 8) == 0 {
            ring.tail().store(ring.used, Release);
        }
    }
}

impl Channel for End {
    #[inline(always)]
    fn send(&mut self, data: &[u8]) -> io::Result<()> {
        match data.len() {
            ..=8 => self.push(data),
            _ => data.chunks(self.out.chunk).for_each(|chunk| self.push(chunk)),
        }
        Ok(())
    }

    #[inline(always)]
    fn recv(&mut self, room: &mut [u8]) -> io::Result<()> {
        match room.len() {
            ..=8 => self.pop(room),
            _ => room.chunks_mut(self.inward.chunk).for_each(|chunk| self.pop(chunk)),
        }
        Ok(())
    }
}
