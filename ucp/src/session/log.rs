//! Copies of the frames that one rail has carried, until the peer has counted them.
//!
//! A frame is a record in a chunk: a word with its length and id, and its bytes. Chunks are freed
//! whole, so nothing looks at a record again unless the lane fails.

use std::{
    collections::VecDeque,
    ops::{Deref, DerefMut},
};

use memmap2::MmapMut;

/// The first chunk of a log. Each further one is four times as long, up to [`CHUNK`].
const FIRST: usize = 256;
/// The longest chunk that is not [`CHUNK`].
const SMALL: usize = 4 << 10;
/// It holds the longest frame of any built-in transport. Only the pages that are used take memory.
const CHUNK: usize = 264 << 10;
/// Two windows of credit.
const MAX_SPARE: usize = 32;
const HEADER: usize = size_of::<u64>();
/// The id of a frame that is counted, but not kept.
const PERISHED: u8 = u8::MAX;

/// A long chunk is a mapping. From the heap it would take all its pages at once, and keep them.
enum Bytes {
    Heap(Box<[u8]>),
    Mapped(MmapMut),
}

impl Default for Bytes {
    fn default() -> Self {
        Self::Heap(Box::default())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

impl DerefMut for Bytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(bytes) => bytes,
            Self::Mapped(bytes) => bytes,
        }
    }
}

/// The chunks that a worker's logs have given back.
#[derive(Default)]
pub struct Spares {
    chunks: Vec<Bytes>,
    /// A log has outgrown its first chunks since this was last taken.
    pub has_grown: bool,
}

impl Spares {
    /// Frees them all.
    pub fn clear(&mut self) {
        self.chunks = Vec::new();
    }

    fn take(&mut self, len: usize) -> Bytes {
        self.has_grown |= len > 4 * FIRST;
        let spare = (len == CHUNK).then(|| self.chunks.pop()).flatten();
        let map = || (len > SMALL).then(|| MmapMut::map_anon(len).ok().map(Bytes::Mapped))?;
        spare.or_else(map).unwrap_or_else(|| Bytes::Heap(vec![0; len].into()))
    }

    fn give(&mut self, chunk: Bytes) {
        if chunk.len() == CHUNK && self.chunks.len() < MAX_SPARE {
            self.chunks.push(chunk);
        }
    }
}

#[derive(Default)]
struct Chunk {
    bytes: Bytes,
    used: usize,
    /// The number of the frame after its last.
    end: u64,
}

impl Chunk {
    fn frames(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut rest = &self.bytes[..self.used];
        std::iter::from_fn(move || {
            let (header, tail) = rest.split_first_chunk()?;
            let header = u64::from_le_bytes(*header);
            let bytes;
            (bytes, rest) = tail.split_at((header >> 8) as usize);
            Some((header as u8, bytes))
        })
    }
}

#[derive(Default)]
pub struct Log {
    open: Chunk,
    /// Oldest first, and their used bytes.
    full: VecDeque<Chunk>,
    full_bytes: usize,
    /// The number of the oldest frame here, and how many the peer is known to have taken.
    first: u64,
    counted: u64,
    /// The length of the last chunk, unless the log has been at rest since.
    last_len: usize,
}

impl Log {
    /// How many frames have left.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.open.end
    }

    /// How many of them the peer has taken, as far as it has said.
    pub fn counted(&self) -> u64 {
        self.counted
    }

    pub fn bytes(&self) -> usize {
        self.full_bytes + self.open.used
    }

    /// Those of the chunks that have filled up.
    pub fn full_bytes(&self) -> usize {
        self.full_bytes
    }

    /// Whether it holds more memory than an idle connection should.
    pub fn is_large(&self) -> bool {
        self.open.bytes.len() > 4 * FIRST || !self.full.is_empty()
    }

    #[inline]
    pub fn fits(&self, len: usize) -> bool {
        self.open.used + HEADER + len <= self.open.bytes.len()
    }

    /// Makes a frame of `len` bytes fit. True if a chunk of the full length has filled up.
    #[cold]
    pub fn grow(&mut self, len: usize, spares: &mut Spares) -> bool {
        let wanted = (4 * self.last_len).max(FIRST).max((HEADER + len).next_power_of_two());
        self.last_len = if wanted <= SMALL { wanted } else { CHUNK };
        let bytes = spares.take(self.last_len.max(HEADER + len));
        let chunk = Chunk { bytes, used: 0, end: self.sent() };
        let old = std::mem::replace(&mut self.open, chunk);
        let was_long = old.bytes.len() >= CHUNK;
        self.full_bytes += old.used;
        self.full.extend((old.used > 0).then_some(old));
        was_long
    }

    /// The place of the next frame, which [fits](Self::fits).
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        &mut self.open.bytes[self.open.used + HEADER..][..len]
    }

    /// Keeps the first `len` bytes there.
    #[inline]
    pub fn commit(&mut self, id: u8, len: usize) {
        self.push(id, len);
    }

    /// Adds a frame, and gives the place for its bytes. `None` unless it fits.
    #[inline(always)]
    pub fn push(&mut self, id: u8, len: usize) -> Option<&mut [u8]> {
        let Chunk { bytes, used, end } = &mut self.open;
        let (header, room) = bytes.get_mut(*used..*used + HEADER + len)?.split_first_chunk_mut()?;
        *header = ((len as u64) << 8 | u64::from(id)).to_le_bytes();
        (*used, *end) = (*used + HEADER + len, *end + 1);
        Some(room)
    }

    /// The same for a frame of a word and `len` more bytes, whose place it gives.
    #[inline(always)]
    pub fn push_short(&mut self, id: u8, word: u64, len: usize) -> Option<&mut [u8]> {
        // No frame is that long, and knowing it spares the checks for overflow.
        let (first, rest) = self.push(id, 8 + len as u32 as usize)?.split_first_chunk_mut()?;
        *first = word.to_le_bytes();
        Some(rest)
    }

    /// Counts a frame that is not to be sent again. One of no bytes must fit.
    pub fn skip(&mut self) {
        self.push(PERISHED, 0);
    }

    /// Whether the peer may have taken so many.
    pub fn allows(&self, count: u64) -> bool {
        (self.counted..=self.sent()).contains(&count)
    }

    /// The peer has taken `count` frames, which is [allowed](Self::allows).
    pub fn set_counted(&mut self, count: u64) {
        self.counted = count;
    }

    /// Frees the chunks that hold only such frames.
    pub fn trim(&mut self, spares: &mut Spares) {
        let count = self.counted;
        while let Some(chunk) = self.full.pop_front_if(|it| it.end <= count) {
            (self.first, self.full_bytes) = (chunk.end, self.full_bytes - chunk.used);
            spares.give(chunk.bytes);
        }
        if count == self.sent() {
            (self.first, self.open.used) = (count, 0);
            if self.is_large() {
                spares.give(std::mem::take(&mut self.open.bytes));
            }
        }
    }

    /// The next chunk is to be a short one again.
    pub fn rest(&mut self) {
        self.last_len = 0;
    }

    /// Takes out the frames that the peer has not counted, each with its number. The next to leave
    /// gets the first of those numbers.
    pub fn rewind(&mut self, spares: &mut Spares) -> Vec<(u64, u8, Vec<u8>)> {
        let all = self.full.iter().chain([&self.open]).flat_map(Chunk::frames);
        let lost = (self.first..).zip(all).filter(|it| it.0 >= self.counted && it.1.0 != PERISHED);
        let lost = lost.map(|(number, (id, bytes))| (number, id, bytes.to_vec())).collect();
        let counted = std::mem::replace(&mut self.counted, self.open.end);
        self.trim(spares);
        (self.first, self.counted, self.open.end) = (counted, counted, counted);
        lost
    }
}
