//! Where a message comes from and where it goes.
#![allow(unsafe_code)]

use ucs::{Error, Span, SpanMut, Status};

use super::{Done, Ticket};

/// The bytes of a send or a put.
#[derive(Debug)]
pub struct Source(From);

#[derive(Debug)]
enum From {
    Span(Span<'static>),
    List(Box<List<Span<'static>>>),
    #[allow(clippy::box_collection)] // Keeps the common case three words long.
    Owned(Box<Vec<u8>>),
}

/// The room for a receive or a get.
#[derive(Debug)]
pub struct Target(To);

#[derive(Debug)]
enum To {
    Span(SpanMut<'static>),
    List(Box<List<SpanMut<'static>>>),
    Staged(Box<Staged>),
}

#[derive(Debug)]
struct Staged {
    capacity: usize,
    bytes: Vec<u8>,
}

/// Pieces laid end to end, with a cursor because access is nearly always in order.
#[derive(Debug)]
struct List<T> {
    pieces: Vec<T>,
    len: usize,
    index: usize,
    start: usize,
}

impl<T> List<T> {
    fn new(pieces: Vec<T>, len: impl Fn(&T) -> usize) -> Box<Self> {
        let len = pieces.iter().map(len).fold(0, usize::saturating_add);
        Box::new(Self { pieces, len, index: 0, start: 0 })
    }

    /// The piece that holds `offset`, and the offset within it.
    fn seek(&mut self, offset: usize, len: impl Fn(&T) -> usize) -> Option<(&mut T, usize)> {
        if offset < self.start {
            (self.index, self.start) = (0, 0);
        }
        while offset - self.start >= len(self.pieces.get(self.index)?) {
            self.start += len(&self.pieces[self.index]);
            self.index += 1;
        }
        Some((&mut self.pieces[self.index], offset - self.start))
    }
}

impl Source {
    /// One contiguous buffer.
    #[inline]
    pub fn span(span: Span<'static>) -> Self {
        Self(From::Span(span))
    }

    /// Several buffers, one after another.
    pub fn list(pieces: Vec<Span<'static>>) -> Self {
        match pieces[..] {
            [only] => Self::span(only),
            _ => Self(From::List(List::new(pieces, |piece| piece.len()))),
        }
    }

    /// Bytes that the engine frees when it is done: a packed generic datatype.
    pub fn owned(bytes: Vec<u8>) -> Self {
        Self(From::Owned(Box::new(bytes)))
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            From::Span(span) => span.len(),
            From::List(list) => list.len,
            From::Owned(bytes) => bytes.len(),
        }
    }

    /// The caller's buffer, if it is one that outlasts the source.
    #[inline(always)]
    pub(crate) fn lent(&self) -> Option<Span<'static>> {
        if let From::Span(span) = self.0 { Some(span) } else { None }
    }

    /// All the bytes, if they are contiguous. The engine keeps the source for as long as a
    /// transport holds the span.
    #[inline]
    pub(crate) fn whole(&self) -> Option<Span<'static>> {
        match &self.0 {
            From::Span(span) => Some(*span),
            From::List(_) => None,
            // SAFETY: the bytes are never changed or moved, and live as stated above.
            From::Owned(bytes) => Some(unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) }),
        }
    }

    /// The contiguous bytes from `offset` on.
    #[inline]
    pub(crate) fn piece(&mut self, offset: usize) -> Span<'_> {
        match &mut self.0 {
            From::Span(span) => span.skip(offset),
            From::Owned(bytes) => Span::from(&bytes[..]).skip(offset),
            From::List(list) => (list.seek(offset, |piece| piece.len()))
                .map_or(Span::EMPTY, |(piece, within)| piece.skip(within)),
        }
    }

    /// Fills `room` with the bytes from `offset` on.
    #[inline]
    pub(crate) fn read(&mut self, mut offset: usize, mut room: SpanMut<'_>) {
        while let count @ 1.. = room.copy_from(self.piece(offset)) {
            offset += count;
            room = room.skip(count);
        }
    }
}

impl Target {
    /// One contiguous buffer.
    #[inline]
    pub fn span(span: SpanMut<'static>) -> Self {
        Self(To::Span(span))
    }

    /// Several buffers, one after another.
    pub fn list(pieces: Vec<SpanMut<'static>>) -> Self {
        Self(To::List(List::new(pieces, SpanMut::len)))
    }

    /// Room for up to `capacity` bytes, which the engine allocates as they arrive and hands over
    /// in [`Done::staged`](super::Done::staged): for generic datatypes, and messages of any length.
    pub fn staged(capacity: usize) -> Self {
        Self(To::Staged(Box::new(Staged { capacity, bytes: Vec::new() })))
    }

    /// Receives bytes that the caller holds already.
    pub fn fill(mut self, data: Span<'_>, ticket: Ticket) -> Done {
        let (len, room) = (data.len(), self.capacity());
        self.write(0, data);
        let cause = || format!("a message of {len} bytes does not fit a buffer of {room}");
        let error = (len > room).then(|| Error::new(Status::Truncated, cause()));
        Done { len, staged: self.into_staged(), ..Done::new(ticket, error) }
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        match &self.0 {
            To::Span(span) => span.len(),
            To::List(list) => list.len,
            To::Staged(staged) => staged.capacity,
        }
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        matches!(self.0, To::Span(_))
    }

    /// All the room, if it is contiguous, for a transport to write while the engine does not.
    #[inline(always)]
    pub(crate) fn whole(&mut self) -> Option<SpanMut<'static>> {
        match &self.0 {
            // SAFETY: the memory outlives the operation, which outlives its transfers.
            To::Span(span) => Some(unsafe { SpanMut::from_raw(span.as_ptr(), span.len()) }),
            _ => None,
        }
    }

    /// Copies what fits of `data` to `offset`. Staged room must be written in order.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, data: Span<'_>) {
        match &mut self.0 {
            To::Span(span) => drop(span.reborrow().skip(offset).copy_from(data)),
            _ => self.write_apart(offset, data),
        }
    }

    fn write_apart(&mut self, mut offset: usize, mut data: Span<'_>) {
        match &mut self.0 {
            To::Span(_) => self.write(offset, data),
            To::Staged(staged) => {
                data.take(staged.capacity - staged.bytes.len()).append_to(&mut staged.bytes);
            }
            To::List(list) => {
                while !data.is_empty()
                    && let Some((piece, within)) = list.seek(offset, SpanMut::len)
                {
                    let count = piece.reborrow().skip(within).copy_from(data);
                    (offset, data) = (offset + count, data.skip(count));
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::box_collection)]
    pub(crate) fn into_staged(self) -> Option<Box<Vec<u8>>> {
        match self.0 {
            To::Staged(staged) => Some(Box::new(staged.bytes)),
            _ => None,
        }
    }
}
