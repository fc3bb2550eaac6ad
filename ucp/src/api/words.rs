//! Copies to and from memory that is shared as aligned 8-byte atomics.
//!
//! Rust allows no race between atomics of different sizes. So a byte is always reached through the
//! same one: its aligned word, or itself where that word sticks out of the memory.
#![allow(unsafe_code)]

use std::{
    slice,
    sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed},
};

pub(super) struct Words<'a> {
    head: &'a [AtomicU8],
    words: &'a [AtomicU64],
    tail: &'a [AtomicU8],
}

/// The share of one copy in each part of the memory, as an offset in that part and a length.
type Shares = [(usize, usize); 3];

impl Words<'_> {
    /// # Safety
    /// The bytes must be initialised and writable, and be used only atomically, while this lives.
    #[inline]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        if len == 0 {
            return Self { head: &[], words: &[], tail: &[] };
        }
        // SAFETY: passed on from the caller, and any eight atomic bytes make an atomic word.
        let (head, words, tail) =
            unsafe { slice::from_raw_parts(start.cast::<AtomicU8>(), len).align_to() };
        Self { head, words, tail }
    }

    #[inline]
    fn shares(&self, mut offset: usize, mut len: usize) -> Shares {
        [self.head.len(), self.words.len() * 8, self.tail.len()].map(|size| {
            let start = offset.min(size);
            let count = len.min(size - start);
            (offset, len) = (offset - start, len - count);
            (start, count)
        })
    }

    /// Fills `out` from `offset` on, which must lie within the memory.
    #[inline]
    pub fn load(&self, offset: usize, out: &mut [u8]) {
        let [head, (at, count), tail] = self.shares(offset, out.len());
        let (before, rest) = out.split_at_mut(head.1);
        let (middle, after) = rest.split_at_mut(count);
        for (out, bytes) in [(before, &self.head[head.0..]), (after, &self.tail[tail.0..])] {
            out.iter_mut().zip(bytes).for_each(|(out, byte)| *out = byte.load(Relaxed));
        }
        let (first, rest) = middle.split_at_mut(count.min(at.wrapping_neg() % 8));
        let (whole, last) = rest.as_chunks_mut();
        let load = |word: &AtomicU64| word.load(Relaxed).to_ne_bytes();
        let words = &self.words[at.div_ceil(8)..];
        if !first.is_empty() {
            first.copy_from_slice(&load(&self.words[at / 8])[at % 8..][..first.len()]);
        }
        whole.iter_mut().zip(words).for_each(|(out, word)| *out = load(word));
        if !last.is_empty() {
            last.copy_from_slice(&load(&words[whole.len()])[..last.len()]);
        }
    }

    /// Writes `data` at `offset`, which must lie within the memory.
    #[inline]
    pub fn store(&self, offset: usize, data: &[u8]) {
        let [head, (at, count), tail] = self.shares(offset, data.len());
        let (before, rest) = data.split_at(head.1);
        let (middle, after) = rest.split_at(count);
        for (data, bytes) in [(before, &self.head[head.0..]), (after, &self.tail[tail.0..])] {
            data.iter().zip(bytes).for_each(|(data, byte)| byte.store(*data, Relaxed));
        }
        let (first, rest) = middle.split_at(count.min(at.wrapping_neg() % 8));
        let (whole, last) = rest.as_chunks();
        let words = &self.words[at.div_ceil(8)..];
        if !first.is_empty() {
            patch(&self.words[at / 8], at % 8, first);
        }
        for (data, word) in whole.iter().zip(words) {
            word.store(u64::from_ne_bytes(*data), Relaxed);
        }
        if !last.is_empty() {
            patch(&words[whole.len()], 0, last);
        }
    }
}

/// Changes some bytes of a word, and loses no write to the others.
fn patch(word: &AtomicU64, at: usize, data: &[u8]) {
    let _never_refused = word.fetch_update(Relaxed, Relaxed, |old| {
        let mut bytes = old.to_ne_bytes();
        bytes[at..][..data.len()].copy_from_slice(data);
        Some(u64::from_ne_bytes(bytes))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_exact_at_every_alignment() {
        let data: Vec<u8> = (1..=40).collect();
        for (skew, size) in (0..8).flat_map(|skew| [0, 3, 8, 13, 33].map(|size| (skew, size))) {
            for (offset, len) in (0..=size).flat_map(|at| (0..=size - at).map(move |n| (at, n))) {
                let mut memory = [0_u64; 6];
                // SAFETY: the bytes lie within `memory`, which is left alone meanwhile.
                let words = unsafe { Words::new(memory.as_mut_ptr().cast::<u8>().add(skew), size) };
                let mut back = vec![0; len];
                words.store(offset, &data[..len]);
                words.load(offset, &mut back);
                assert_eq!(back, data[..len]);
                let mut expected = [0; 48];
                expected[skew + offset..][..len].copy_from_slice(&back);
                assert_eq!(memory.map(u64::to_ne_bytes).as_flattened(), expected);
            }
        }
    }
}
