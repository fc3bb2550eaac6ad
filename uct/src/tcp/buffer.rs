//! Bytes on their way to or from a socket. An endpoint holds a buffer only while it has some.

use super::frame::MAX_MESSAGE;

/// Holds the longest message and a read beyond it. Only the pages that are used take memory.
const SIZE: usize = MAX_MESSAGE + (128 << 10);
const PAGE: usize = 4096;
const MAX_SPARE: usize = 8;

/// A queue of bytes that lie in one piece.
#[derive(Default)]
pub(super) struct Buffer {
    bytes: Box<[u8]>,
    start: usize,
    end: usize,
}

#[derive(Default)]
pub(super) struct Spares(Vec<Box<[u8]>>);

impl Buffer {
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    /// Room for `len` more bytes, of which `commit` keeps some.
    #[inline(always)]
    pub fn room(&mut self, len: usize, spares: &mut Spares) -> &mut [u8] {
        if self.bytes.is_empty() {
            self.bytes = spares.0.pop().unwrap_or_else(|| zeroes(SIZE));
            (self.start, self.end) = (self.front(), self.front());
        }
        if self.end + len > self.bytes.len() {
            self.make_room(len);
        }
        &mut self.bytes[self.end..self.end + len]
    }

    #[cold]
    fn make_room(&mut self, len: usize) {
        self.compact();
        if self.end + len > self.bytes.len() {
            let mut wider = zeroes((self.end + len).next_power_of_two());
            wider[self.start..self.end].copy_from_slice(self.bytes());
            self.bytes = wider;
        }
    }

    /// The start of a page, for the reason given at `Outbox::align`.
    #[inline(always)]
    fn front(&self) -> usize {
        self.bytes.as_ptr().addr().wrapping_neg() % PAGE
    }

    /// Moves the bytes to the front, so that a long run of reads stays on the same pages.
    pub fn compact(&mut self) {
        let front = self.front();
        if self.start > front {
            self.bytes.copy_within(self.start..self.end, front);
            (self.start, self.end) = (front, front + self.len());
        }
    }

    /// Adds `len` bytes, which the caller must fill.
    #[inline(always)]
    pub fn append(&mut self, len: usize, spares: &mut Spares) -> &mut [u8] {
        self.room(len, spares);
        self.end += len;
        &mut self.bytes[self.end - len..self.end]
    }

    #[inline]
    pub fn commit(&mut self, count: usize) {
        self.end += count;
    }

    #[inline]
    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// Gives the memory up if it holds nothing.
    #[inline(always)]
    pub fn release(&mut self, spares: &mut Spares) {
        if self.len() == 0 {
            let Self { bytes, .. } = std::mem::take(self);
            if bytes.len() == SIZE && spares.0.len() < MAX_SPARE {
                spares.0.push(bytes);
            }
        }
    }
}

#[cold]
fn zeroes(len: usize) -> Box<[u8]> {
    vec![0; len].into()
}
