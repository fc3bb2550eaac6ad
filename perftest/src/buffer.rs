//! The memory of a test. Peers and devices write it at any time, and as in `ucx_perftest` every
//! operation in flight uses the same bytes, so there is never a reference to it.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    any::Any,
    sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Acquire},
};

use ucs::{Error, Result, Span, SpanMut, Status};

use crate::params::Params;

/// Zeroed, page-aligned memory from the heap.
pub struct Pages(*mut u8, Layout);

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let layout = Layout::from_size_align(len.max(1), 4096).ok();
        // SAFETY: the size is not zero.
        let pages = layout.map(|layout| (unsafe { alloc::alloc_zeroed(layout) }, layout));
        let (start, layout) = pages.filter(|(start, _)| !start.is_null()).ok_or_else(|| {
            Error::new(Status::NoMemory, format!("cannot allocate a buffer of {len} bytes"))
        })?;
        Ok(Self(start, layout))
    }

    pub fn start(&self) -> *mut u8 {
        self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: allocated in `new`, with this layout.
        unsafe { alloc::dealloc(self.0, self.1) }
    }
}

/// Room for some messages, each in a slot of its own.
pub struct Buffer {
    start: *mut u8,
    /// The distance between slots.
    pitch: usize,
    slots: usize,
    /// The offset in its slot and the length of each piece of a message.
    pieces: Vec<(usize, usize)>,
    size: usize,
    _owner: Box<dyn Any>,
}

/// The two buffers of one end.
pub struct Buffers {
    /// What is sent or put, and where gets and fetched words land.
    pub local: Buffer,
    /// Where messages land, and what the other end puts to, gets from or adds to.
    pub exposed: Buffer,
}

impl Buffers {
    /// # Safety
    /// `allocate(len)` must return the start of `len` writable, 8-aligned bytes, and an owner that
    /// keeps them in place. The result must outlive every worker that is given its spans.
    pub unsafe fn new(
        params: &Params,
        mut allocate: impl FnMut(usize) -> Result<(*mut u8, Box<dyn Any>)>,
    ) -> Result<Self> {
        let mut buffer = |end| {
            let (pieces, slots) = (params.pieces(end), params.slots);
            let extent = pieces.last().map_or(0, |(offset, len)| offset + len);
            let pitch = extent.max(8).next_multiple_of(64);
            let len = fitting(pitch.saturating_mul(slots))?;
            let (start, _owner) = allocate(len)?;
            // SAFETY: the bytes are new and ours. Writing gives each page memory of its own, where
            // reading alone would measure one shared page of zeros.
            unsafe { start.write_bytes(std::hint::black_box(0), len) };
            Ok::<_, Error>(Buffer { start, pitch, slots, pieces, size: params.size, _owner })
        };
        Ok(Self { local: buffer(0)?, exposed: buffer(1)? })
    }
}

/// Refuses a buffer that the kernel would grant, and then kill us for touching.
fn fitting(len: usize) -> Result<usize> {
    let info = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    match line.and_then(|line| line.trim_end_matches("kB").trim().parse::<usize>().ok()) {
        Some(free) if len >> 10 > free / 2 => {
            let (len, free) = (len >> 20, free >> 10);
            let cause = format!("a buffer of {len} MiB is too large for the {free} MiB available");
            Err(Error::new(Status::NoMemory, cause).with_remedy("use a smaller size"))
        }
        _ => Ok(len),
    }
}

impl Buffer {
    /// How far `slot` lies from the start, here and in the other end's buffer of the same kind.
    #[inline(always)]
    pub fn offset(&self, slot: usize) -> usize {
        assert!(slot < self.slots);
        slot * self.pitch
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// The message in `slot`, if it is in one piece.
    #[inline(always)]
    pub fn span(&self, slot: usize) -> Span<'static> {
        // SAFETY: a slot has at least `size` bytes, which outlive the workers by `Buffers::new`.
        unsafe { Span::from_raw(self.start.add(self.offset(slot)), self.size) }
    }

    /// Like [`span`](Self::span).
    #[inline(always)]
    pub fn span_mut(&self, slot: usize) -> SpanMut<'static> {
        // SAFETY: as in `span`, and no reference to the bytes is ever made.
        unsafe { SpanMut::from_raw(self.start.add(self.offset(slot)), self.size) }
    }

    /// The message in `slot`, piece by piece.
    pub fn pieces(&self, slot: usize) -> impl Iterator<Item = (Span<'static>, SpanMut<'static>)> {
        let slot = self.start.wrapping_add(self.offset(slot));
        self.pieces.iter().map(move |&(offset, len)| {
            let start = slot.wrapping_add(offset);
            // SAFETY: every piece lies within its slot; otherwise as in `span_mut`.
            unsafe { (Span::from_raw(start, len), SpanMut::from_raw(start, len)) }
        })
    }

    /// The last byte of the first message, by which a ping-pong of puts sees an arrival.
    #[inline(always)]
    pub fn flag(&self) -> &AtomicU8 {
        let end = self.pieces.iter().rfind(|piece| piece.1 > 0).map_or(1, |(at, len)| at + len);
        // SAFETY: the byte is in the first slot.
        unsafe { AtomicU8::from_ptr(self.start.add(end - 1)) }
    }

    /// The word at the start of `slot`, as wide as the test's atomics.
    #[inline(always)]
    pub fn word(&self, slot: usize) -> u64 {
        let start = self.start.wrapping_add(self.offset(slot));
        // SAFETY: a slot is aligned, and has at least 8 bytes.
        unsafe {
            match self.size {
                4 => AtomicU32::from_ptr(start.cast()).load(Acquire).into(),
                _ => AtomicU64::from_ptr(start.cast()).load(Acquire),
            }
        }
    }

    /// `value` as [`word`](Self::word) would give it.
    #[inline(always)]
    pub fn narrow(&self, value: u64) -> u64 {
        if self.size == 4 { u64::from(value as u32) } else { value }
    }

    /// Keeps what an atomic fetched.
    #[inline(always)]
    pub fn set_word(&self, slot: usize, value: u64) {
        match self.size {
            4 => self.span_mut(slot).write(&(value as u32)),
            _ => self.span_mut(slot).write(&value),
        };
    }
}
