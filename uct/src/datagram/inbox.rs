//! The receive buffers, which go back to the device in batches.
#![allow(unsafe_code)]

use std::{ffi::c_int, ptr, sync::Arc};

use ucs::{Result, Span};

use crate::{
    direct::queue::{BATCH, Queue},
    verbs::{Buffers, Hca, sge, sys},
};

/// The id of a receive is the address of its buffer, and so has zeroes in these bits.
pub const TAG_BITS: u32 = 6;

pub struct Inbox {
    requests: Box<[(sys::RecvWr, sys::Sge); BATCH]>,
    returned: usize,
    batch: usize,
    buffers: Buffers,
}

// SAFETY: the pointers are to its own parts, and are set again before use.
unsafe impl Send for Inbox {}

impl Inbox {
    /// Up to `count` buffers of `size` bytes, and at least 4.
    pub fn new(hca: &Arc<Hca>, size: usize, count: usize) -> Result<Self> {
        let buffers = Buffers::new(hca, size.next_multiple_of(1 << TAG_BITS), count, 4)?;
        let wr = sys::RecvWr { num_sge: 1, ..Default::default() };
        let requests = Box::new([(wr, sge(ptr::null(), size, buffers.lkey())); _]);
        Ok(Self { requests, returned: 0, batch: (buffers.count() / 4).min(BATCH), buffers })
    }

    pub fn count(&self) -> usize {
        self.buffers.count()
    }

    /// Posts the buffers, and returns 0 or an `errno`.
    ///
    /// # Safety
    /// The queue has none of them, and is stopped or dropped before they are.
    pub unsafe fn fill(&mut self, queue: &mut Queue) -> c_int {
        self.returned = 0;
        let mut errno = 0;
        for index in 0..self.count().min(queue.receives) {
            let id = self.buffers.at(index).expose_provenance() as u64;
            // SAFETY: the caller's promise.
            errno = errno.max(unsafe { self.give_back(id, queue) });
        }
        errno
    }

    /// The packet of a receive, after its first `prefix` bytes.
    ///
    /// # Safety
    /// `wc` is the success of one of these receives, whose buffer is not given back while the span
    /// is in use.
    #[inline(always)]
    pub unsafe fn packet<'a>(wc: &sys::Wc, prefix: usize) -> Span<'a> {
        let start = ptr::with_exposed_provenance::<u8>(wc.wr_id as usize).wrapping_add(prefix);
        // SAFETY: the device wrote that many bytes to the buffer.
        unsafe { Span::from_raw(start, (wc.byte_len as usize).saturating_sub(prefix)) }
    }

    /// Returns a buffer to the device, now or with later ones; 0 or an `errno`.
    ///
    /// # Safety
    /// `id` is that of one of these receives, which has completed on `queue`.
    #[inline(always)]
    pub unsafe fn give_back(&mut self, id: u64, queue: &mut Queue) -> c_int {
        self.requests[self.returned % BATCH].0.wr_id = id;
        self.returned += 1;
        if self.returned == self.batch { self.post(queue) } else { 0 }
    }

    #[inline(never)]
    fn post(&mut self, queue: &mut Queue) -> c_int {
        let mut list = ptr::null_mut();
        for (wr, sge) in &mut self.requests[..std::mem::take(&mut self.returned)] {
            sge.addr = wr.wr_id;
            (wr.next, wr.sg_list) = (list, sge);
            list = wr;
        }
        // SAFETY: the callers of `give_back` vouched for the buffers.
        unsafe { queue.receive(list) }
    }
}
