//! Generic datatypes that travel range by range.
#![allow(unsafe_code)]

use std::{
    mem,
    ops::{Deref, DerefMut},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::NonNull,
};

use ucs::{Error, Result, Span};

use super::datatype::{Datatype, Gather, Scatter};
use crate::{
    Context,
    raw::{Packer, Source, Target, Unpacker},
};

/// The most bytes that [`UnpackRange::unpack_range`] is given at once.
const LONGEST: usize = 256 << 10;

/// A value that is packed and unpacked one range at a time, through [`PackRange`] and
/// [`UnpackRange`]. Unlike a [`Generic`](crate::Generic) one it needs no memory for its whole packed
/// form, and moves only while its worker is driven.
///
/// The methods run inside the worker's calls, and must not use that worker, nor drop its requests
/// or endpoints. That panics on a local worker, and deadlocks on a shared one.
///
/// ```
/// # use ucp::{Context, PackRange, Ranged, Result, Tag, UnpackRange, Worker};
/// # let mut worker = Worker::new(&Context::from_env()?)?;
/// # let peer = worker.connect(&worker.address()?)?;
/// struct Ones(usize);
/// impl PackRange for Ones {
///     fn packed_len(&self) -> usize {
///         self.0
///     }
///     fn pack_range(&mut self, _offset: usize, room: &mut [u8]) {
///         room.fill(1);
///     }
/// }
/// struct Sum(usize);
/// impl UnpackRange for Sum {
///     fn capacity(&self) -> usize {
///         usize::MAX
///     }
///     fn unpack_range(&mut self, _offset: usize, bytes: &[u8]) -> Result<()> {
///         self.0 += bytes.iter().map(|&byte| usize::from(byte)).sum::<usize>();
///         Ok(())
///     }
/// }
/// let _sent = peer.tag_send(Tag(1), Ranged::new(Ones(1 << 20)));
/// assert_eq!(worker.wait(worker.tag_recv(Tag(1), Ranged::new(Sum(0)))).buf.0, 1 << 20);
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Debug)]
pub struct Ranged<T> {
    /// The engine points to it while the request moves.
    inner: Box<Inner<T>>,
}

#[derive(Debug)]
struct Inner<T> {
    value: T,
    /// A copy of the range, since the transport's bytes may change.
    bytes: Vec<u8>,
    error: Option<Error>,
}

/// How a [`Ranged`] value is sent.
pub trait PackRange {
    /// The number of bytes to send.
    fn packed_len(&self) -> usize;

    /// Fills `room` with the bytes from `offset` on. Ranges come once each, in order. A panic fails
    /// the request, and if part of its message has left, the endpoint.
    fn pack_range(&mut self, offset: usize, room: &mut [u8]);
}

/// How a [`Ranged`] value is received.
pub trait UnpackRange {
    /// The most bytes that it takes. A get and a stream receive of everything ask for this many.
    fn capacity(&self) -> usize;

    /// Takes in the bytes from `offset` on. Ranges come in order, and may end anywhere. They are a
    /// peer's, so check them. After an error or a panic no more come, and the request fails.
    fn unpack_range(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
}

impl<T> Ranged<T> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self { inner: Box::new(Inner { value, bytes: Vec::new(), error: None }) }
    }

    /// The value.
    pub fn into_inner(self) -> T {
        self.inner.value
    }
}

impl<T> Deref for Ranged<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner.value
    }
}

impl<T> DerefMut for Ranged<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner.value
    }
}

impl<T: PackRange> Packer for Inner<T> {
    fn pack(&mut self, offset: usize, room: &mut [u8]) -> Result<usize> {
        let packed = catch_unwind(AssertUnwindSafe(|| self.value.pack_range(offset, room)));
        packed.map(|()| room.len()).map_err(|panic| Error::panicked("`pack_range`", panic))
    }
}

impl<T: UnpackRange> Unpacker for Inner<T> {
    fn unpack(&mut self, offset: usize, data: Span<'_>) {
        for start in (0..data.len()).step_by(LONGEST) {
            if self.error.is_none() {
                self.bytes.clear();
                data.skip(start).take(LONGEST).append_to(&mut self.bytes);
                let unpack =
                    AssertUnwindSafe(|| self.value.unpack_range(offset + start, &self.bytes));
                self.error = catch_unwind(unpack)
                    .map_or_else(|it| Some(Error::panicked("`unpack_range`", it)), Result::err);
            }
        }
    }
}

impl<T> Datatype for Ranged<T> {}

impl<T: PackRange> Gather for Ranged<T> {
    unsafe fn source(&mut self, _: &Context) -> Result<Source> {
        let len = self.packed_len();
        let packer: NonNull<dyn Packer + '_> = NonNull::from(&mut *self.inner);
        // SAFETY: the caller keeps the box, and what it borrows, for as long as the source is used.
        Ok(unsafe {
            Source::generic(
                mem::transmute::<NonNull<dyn Packer + '_>, NonNull<dyn Packer>>(packer),
                len,
            )
        })
    }
}

impl<T: UnpackRange> Scatter for Ranged<T> {
    unsafe fn target(&mut self, _: &Context) -> Result<Target> {
        let capacity = self.capacity();
        self.inner.error = None;
        let unpacker: NonNull<dyn Unpacker + '_> = NonNull::from(&mut *self.inner);
        // SAFETY: as above.
        Ok(unsafe {
            Target::generic(
                mem::transmute::<NonNull<dyn Unpacker + '_>, NonNull<dyn Unpacker>>(unpacker),
                capacity,
            )
        })
    }

    fn unstage(&mut self, _: Vec<u8>) -> Result<()> {
        self.inner.bytes = Vec::new();
        self.inner.error.take().map_or(Ok(()), Err)
    }
}
