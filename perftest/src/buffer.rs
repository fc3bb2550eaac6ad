//! The memory of a test. Peers and devices write it at any time, and as in `ucx_perftest` every
//! operation in flight uses the same bytes, so there is never a reference to it.
//!
//! A buffer on a GPU has a mirror on the host. Its spans, flag and words are the mirror's, and
//! [`Buffer::upload`] and [`Buffer::download`] copy between the two.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    any::Any,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicU8, AtomicU32, AtomicU64,
            Ordering::{Acquire, Relaxed},
        },
    },
};

use ucp::{Part, Region};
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
    /// The bytes that operations use, if those are on a GPU.
    pub gpu: Option<Arc<Region>>,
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
            let size = params.size;
            Ok::<_, Error>(Buffer { start, pitch, slots, pieces, size, gpu: None, _owner })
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

/// One byte of a buffer.
#[derive(Clone, Copy)]
pub struct Flag<'a> {
    byte: &'a AtomicU8,
    on_gpu: Option<(&'a Region, usize)>,
}

impl Flag<'_> {
    #[inline(always)]
    pub fn set(self, value: u8) -> Result<()> {
        self.byte.store(value, Relaxed);
        self.on_gpu.map_or(Ok(()), |(gpu, offset)| gpu.write(offset, &[value]))
    }

    #[inline(always)]
    pub fn get(self) -> Result<u8> {
        let Some((gpu, offset)) = self.on_gpu else { return Ok(self.byte.load(Acquire)) };
        let mut byte = [0];
        gpu.read(offset, &mut byte).map(|()| byte[0])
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

    /// The same pieces on the GPU, if it is on one.
    pub fn parts(&self, slot: usize) -> Option<impl Iterator<Item = Part<Arc<Region>>>> {
        let (region, slot) = (self.gpu.as_ref()?, self.offset(slot));
        let part = move |&(at, len)| Part::new(Arc::clone(region), slot + at..slot + at + len);
        Some(self.pieces.iter().map(part))
    }

    /// The offsets of all of `slot`.
    pub fn extent(&self, slot: usize) -> Range<usize> {
        self.offset(slot)..self.offset(slot) + self.pitch
    }

    /// Copies these offsets from the mirror to the GPU, if there is one.
    #[inline(always)]
    pub fn upload(&self, range: Range<usize>) -> Result<()> {
        #[cold]
        fn upload(gpu: &Region, offset: usize, mirror: SpanMut<'_>) -> Result<()> {
            // SAFETY: what can be written can be read.
            gpu.write(offset, &unsafe { Span::from_raw(mirror.as_ptr(), mirror.len()) }.to_vec())
        }
        self.gpu.as_ref().map_or(Ok(()), |gpu| upload(gpu, range.start, self.mirror(range)))
    }

    /// Copies them the other way.
    #[inline(always)]
    pub fn download(&self, range: Range<usize>) -> Result<()> {
        #[cold]
        fn download(gpu: &Region, offset: usize, mut mirror: SpanMut<'_>) -> Result<()> {
            let mut bytes = vec![0; mirror.len()];
            gpu.read(offset, &mut bytes).map(|()| _ = mirror.copy_from(bytes[..].into()))
        }
        self.gpu.as_ref().map_or(Ok(()), |gpu| download(gpu, range.start, self.mirror(range)))
    }

    fn mirror(&self, range: Range<usize>) -> SpanMut<'_> {
        // SAFETY: these are all its bytes, and no reference to them is ever made.
        let all = unsafe { SpanMut::from_raw(self.start, self.pitch * self.slots) };
        all.skip(range.start).take(range.len())
    }

    /// The last byte of the first message, by which a ping-pong of puts sees an arrival.
    #[inline(always)]
    pub fn flag(&self) -> Flag<'_> {
        let end = self.pieces.iter().rfind(|piece| piece.1 > 0).map_or(1, |(at, len)| at + len);
        // SAFETY: the byte is in the first slot.
        let byte = unsafe { AtomicU8::from_ptr(self.start.add(end - 1)) };
        Flag { byte, on_gpu: self.gpu.as_deref().map(|gpu| (gpu, end - 1)) }
    }

    /// The word that the other end's atomics count in.
    #[inline(always)]
    pub fn counter(&self) -> Result<u64> {
        self.download(0..8).map(|()| self.word(0))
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
