//! Contiguous buffers, whose bytes stay in place while their owner moves.
#![allow(unsafe_code)]

use std::{ops::Range, ptr, rc::Rc, sync::Arc};

use ucs::{Error, Result, Status};

use super::GpuSpan;

/// Contiguous bytes that can be sent: a `Vec<u8>`, a `String`, `Bytes`, `BytesMut`, a
/// [`Region`](crate::Region), a [`GpuBuf`](crate::GpuBuf), or a `&`, `Box`, `Rc` or `Arc` of
/// anything that is `AsRef<[u8]>`.
///
/// # Safety
/// The bytes that `span` returns must be initialised. They must stay readable from any thread,
/// even if `self` is moved or leaked, until `self` is used again or dropped or its lifetime ends.
/// Meanwhile others may write them only by atomic stores, which is how operations write them.
/// The bytes that `gpu_span` returns must stay allocated for as long.
pub unsafe trait Buf {
    /// The bytes.
    ///
    /// # Panics
    /// If they are in GPU memory. Operations ask [`gpu_span`](Self::gpu_span) first.
    fn span(&self) -> *const [u8];

    /// The bytes, if they are in GPU memory. A type that wraps other buffers passes this on.
    #[inline(always)]
    fn gpu_span(&self) -> Option<GpuSpan<'_>> {
        None
    }

    /// Why it cannot be used, if so. An operation fails with that error before it has any effect.
    #[inline(always)]
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// Contiguous room to receive into: a `Vec<u8>`, a `BytesMut`, a [`Region`](crate::Region), a
/// [`GpuBuf`](crate::GpuBuf), or a `&mut` or `Box` of anything that is `AsMut<[u8]>`.
/// A vector offers its length, which a receive never changes.
///
/// # Safety
/// As for [`Buf`], but the bytes must be writable too, and no reference to them may be alive.
pub unsafe trait BufMut: Buf {
    /// The room. It panics where [`span`](Buf::span) does.
    fn span_mut(&mut self) -> *mut [u8];

    /// Whether others can still see the bytes once `self` has been given away, as with an `Arc` of
    /// a region. A type that wraps other buffers passes this on.
    #[inline(always)]
    fn is_shared(&self) -> bool {
        false
    }
}

macro_rules! readable {
    ($(<$($param:ident)?> $owner:ty),*) => {$(
        // SAFETY: the bytes are borrowed from the target of a pointer, which stays where it is and
        // cannot be borrowed mutably while the pointer is left alone.
        unsafe impl<$($param: AsRef<[u8]> + ?Sized)?> Buf for $owner {
            #[inline]
            fn span(&self) -> *const [u8] {
                AsRef::<[u8]>::as_ref(&**self)
            }
        }
    )*};
}

readable!(<> Vec<u8>, <> String, <T> &T, <T> &mut T, <T> Box<T>, <T> Rc<T>, <T> Arc<T>);
#[cfg(feature = "bytes")]
readable!(<> bytes::Bytes, <> bytes::BytesMut);

macro_rules! writable {
    ($(<$($param:ident)?> $owner:ty),*) => {$(
        // SAFETY: as for `Buf`, and the pointer is the only way to its target.
        unsafe impl<$($param: AsRef<[u8]> + AsMut<[u8]> + ?Sized)?> BufMut for $owner {
            #[inline]
            fn span_mut(&mut self) -> *mut [u8] {
                AsMut::<[u8]>::as_mut(&mut **self)
            }
        }
    )*};
}

writable!(<> Vec<u8>, <T> &mut T, <T> Box<T>);
#[cfg(feature = "bytes")]
writable!(<> bytes::BytesMut);

/// A range of another buffer. If the range is reversed or ends past the buffer, every operation
/// fails with [`InvalidParam`](Status::InvalidParam).
///
/// ```
/// # use ucp::{Context, Part, Tag, Worker};
/// # let mut worker = Worker::new(&Context::from_env()?)?;
/// # let peer = worker.connect(&worker.address()?)?;
/// worker.wait(peer.tag_send(Tag(1), Part::new("one two", 4..7))).result?;
/// let done = worker.wait(worker.tag_recv(Tag(1), Part::new(b"_____".to_vec(), 1..4)));
/// assert_eq!(done.buf.buf, b"_two_");
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Part<B> {
    /// The whole buffer.
    pub buf: B,
    /// The bytes of it that an operation uses.
    pub range: Range<usize>,
}

impl<B> Part<B> {
    /// The bytes of `buf` in `range`.
    pub fn new(buf: B, range: Range<usize>) -> Self {
        Self { buf, range }
    }

    /// It stays within `len` bytes for a caller that has not checked.
    #[inline]
    fn within(&self, len: usize) -> Range<usize> {
        let end = self.range.end.min(len);
        self.range.start.min(end)..end
    }

    #[inline]
    fn cut(&self, whole: *mut [u8]) -> *mut [u8] {
        let Range { start, end } = self.within(whole.len());
        ptr::slice_from_raw_parts_mut(whole.cast::<u8>().wrapping_add(start), end - start)
    }
}

// SAFETY: the bytes lie within those of `B`.
unsafe impl<B: Buf> Buf for Part<B> {
    #[inline]
    fn span(&self) -> *const [u8] {
        self.cut(self.buf.span().cast_mut())
    }

    #[inline]
    fn gpu_span(&self) -> Option<GpuSpan<'_>> {
        self.buf.gpu_span().and_then(|whole| whole.get(self.within(whole.len())))
    }

    #[inline]
    fn check(&self) -> Result<()> {
        self.buf.check()?;
        let len = self.buf.gpu_span().map_or_else(|| self.buf.span().len(), GpuSpan::len);
        let range = &self.range;
        if range.start <= range.end && range.end <= len {
            return Ok(());
        }
        let cause = format!("{range:?} is not a range within a buffer of {len} bytes");
        Err(Error::new(Status::InvalidParam, cause))
    }
}

// SAFETY: as above.
unsafe impl<B: BufMut> BufMut for Part<B> {
    #[inline]
    fn span_mut(&mut self) -> *mut [u8] {
        let whole = self.buf.span_mut();
        self.cut(whole)
    }

    #[inline]
    fn is_shared(&self) -> bool {
        self.buf.is_shared()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_never_leaves_its_buffer() {
        let whole = &b"abcd"[..];
        for (start, end, offset, len) in [(1, 3, 1, 2), (2, 9, 2, 2), (7, 9, 4, 0), (3, 1, 1, 0)] {
            let span = Part::new(whole, start..end).span();
            assert_eq!((span.addr() - whole.as_ptr().addr(), span.len()), (offset, len));
        }
    }
}
