//! Views of bytes that a peer or a device may be changing, and so must never become references.
//!
//! A span only copies in and out, atomically byte by byte, so threads may race on the same bytes.
//! `Span<'static>` stands for memory that somebody has promised to keep in place until an
//! operation completes; making one takes `unsafe`.
#![allow(unsafe_code)]

use std::{marker::PhantomData, mem::MaybeUninit, ptr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::copy::{copy, copy_in, copy_out};

/// Readable bytes.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    ptr: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

/// Writable bytes, which need not be initialised.
#[derive(Debug)]
pub struct SpanMut<'a> {
    ptr: *mut u8,
    len: usize,
    life: PhantomData<&'a mut [u8]>,
}

// SAFETY: a span gives the access of the slice reference that it stands for, and no more.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}
// SAFETY: as above.
unsafe impl Send for SpanMut<'_> {}

impl<'a> Span<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { ptr: ptr::dangling(), len: 0, life: PhantomData };

    /// # Safety
    /// `len` bytes at `ptr` must stay readable for as long as the span, or a copy of it, is used.
    #[inline]
    pub unsafe fn from_raw(ptr: *const u8, len: usize) -> Self {
        Self { ptr, len, life: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.ptr
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// At most the first `count` bytes.
    #[inline]
    #[must_use]
    pub fn take(self, count: usize) -> Self {
        Self { len: count.min(self.len), ..self }
    }

    /// What follows the first `count` bytes, if anything does.
    #[inline]
    #[must_use]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { ptr: self.ptr.wrapping_add(count), len: self.len - count, ..self }
    }

    /// Copies a value out of the front and returns it with the rest, or `None` if it does not fit.
    #[inline]
    pub fn read<T: FromBytes>(self) -> Option<(T, Self)> {
        (self.len >= size_of::<T>()).then(|| {
            let mut value = MaybeUninit::<T>::uninit();
            // SAFETY: the bytes are in bounds, and any bytes make a valid `T`.
            let value = unsafe {
                copy_in(self.ptr, value.as_mut_ptr().cast(), size_of::<T>());
                value.assume_init()
            };
            (value, self.skip(size_of::<T>()))
        })
    }

    /// Appends a copy of the bytes to `out`.
    #[inline(always)]
    pub fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        let len = out.len();
        // SAFETY: that many bytes are reserved, and the copy initialises them.
        unsafe {
            copy(self.ptr, out.as_mut_ptr().add(len), self.len);
            out.set_len(len + self.len);
        }
    }

    /// A copy of the bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.len);
        self.append_to(&mut out);
        out
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// `len` bytes at `ptr` must stay writable, with no reference to them alive, for as long as
    /// the span is used.
    #[inline]
    pub unsafe fn from_raw(ptr: *mut u8, len: usize) -> Self {
        Self { ptr, len, life: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.ptr
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The same bytes, for a shorter time.
    #[inline]
    pub fn reborrow(&mut self) -> SpanMut<'_> {
        SpanMut { ptr: self.ptr, len: self.len, life: PhantomData }
    }

    /// At most the first `count` bytes.
    #[inline]
    #[must_use]
    pub fn take(self, count: usize) -> Self {
        Self { len: count.min(self.len), ..self }
    }

    /// What follows the first `count` bytes, if anything does.
    #[inline]
    #[must_use]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { ptr: self.ptr.wrapping_add(count), len: self.len - count, ..self }
    }

    /// Copies as much of `from` as fits to the front, and returns how much that was.
    #[inline(always)]
    pub fn copy_from(&mut self, from: Span<'_>) -> usize {
        let count = self.len.min(from.len);
        // SAFETY: both spans hold `count` bytes.
        unsafe { copy(from.ptr, self.ptr, count) };
        count
    }

    /// Copies as much of `from` as fits to the front, and returns the room after it.
    #[inline(always)]
    pub fn put(mut self, from: Span<'_>) -> Self {
        let count = self.copy_from(from);
        self.skip(count)
    }

    /// Like [`put`](Self::put), for the bytes of a value.
    #[inline(always)]
    pub fn write<T: IntoBytes + Immutable>(self, value: &T) -> Self {
        if self.len < size_of::<T>() {
            return self.put(value.as_bytes().into());
        }
        // SAFETY: the value fits.
        unsafe { copy_out(value.as_bytes(), self.ptr) };
        self.skip(size_of::<T>())
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { ptr: bytes.as_ptr(), len: bytes.len(), life: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { ptr: bytes.as_mut_ptr(), len: bytes.len(), life: PhantomData }
    }
}

impl<'a> From<&'a mut [MaybeUninit<u8>]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [MaybeUninit<u8>]) -> Self {
        Self { ptr: bytes.as_mut_ptr().cast(), len: bytes.len(), life: PhantomData }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_what_fits() {
        let from: Vec<u8> = (1..=80).collect();
        for len in 0..=80 {
            for room in 0..=80 {
                let mut to = [0_u8; 81];
                let count = SpanMut::from(&mut to[..room]).copy_from(from[..len].into());
                assert_eq!(count, len.min(room));
                assert_eq!(to[..count], from[..count]);
                assert!(to[count..].iter().all(|&byte| byte == 0));
            }
        }
    }

    #[test]
    fn reading_past_the_end_gives_nothing() {
        let span = Span::from(&[1_u8, 0, 0, 0, 9][..]);
        let (value, rest) = span.read::<[u8; 4]>().unwrap();
        assert_eq!((value, rest.to_vec()), ([1, 0, 0, 0], vec![9]));
        assert!(rest.read::<u16>().is_none());
        assert!(span.skip(99).is_empty());
    }
}
