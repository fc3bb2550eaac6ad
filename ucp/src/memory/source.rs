//! Where a message comes from: one buffer, a list of them, a generic datatype, or GPU memory.
#![allow(unsafe_code)]

use std::{ops::RangeInclusive, ptr::NonNull};

use ucs::{Error, Result, Span, SpanMut, Status};
use uct::gpu::{Piece, Pieces};

use super::{
    Context, Layout, Reader,
    list::{List, pointer},
};

/// The bytes that a generic datatype is asked for at once. They stay in the nearest cache, and the
/// receiver unpacks one piece while the sender packs the next.
pub(crate) const PIECE: usize = 16 << 10;
/// The longest piece, for a datatype that packs nothing into less.
const LONGEST_PIECE: usize = 16 << 20;

/// The sending side of a generic datatype. Only the worker's owner calls it, in order of offset.
pub trait Packer {
    /// Writes the bytes from `offset` on to the start of `room`, and returns how many.
    fn pack(&mut self, offset: usize, room: &mut [u8]) -> Result<usize>;
}

/// The bytes of a send or a put.
pub struct Source(From);

enum From {
    Span(Span<'static>),
    Other(Box<Gather>),
}

enum Gather {
    List(List<Span<'static>>),
    Owned(Vec<u8>),
    Generic(Packing),
    Gpu(Reader),
}

/// The piece that was packed last is `piece[..end - start]`.
struct Packing {
    packer: NonNull<dyn Packer>,
    len: usize,
    piece: Vec<u8>,
    start: usize,
    end: usize,
}

// SAFETY: whichever thread holds it, only the owner's calls use the pointer.
unsafe impl Send for Packing {}

impl Packing {
    /// Packs the piece after the last, of up to `most` bytes if the datatype can do with that.
    fn advance(&mut self, most: usize) -> Result<()> {
        let (start, left) = (self.end, self.len - self.end);
        let (mut room, mut count) = (left.min(most).min(PIECE), 0);
        // Nothing is gained by calling again with the odd bytes that a datatype has left free.
        while count == 0 || (room == left && count < left) {
            self.piece.resize(room.max(self.piece.len()), 0);
            // SAFETY: the packer is ours until the operation ends.
            let packer = unsafe { self.packer.as_mut() };
            match packer.pack(start + count, &mut self.piece[count..room])? {
                0 if room < left.min(LONGEST_PIECE) => room = (2 * room).min(left),
                more if (1..=room - count).contains(&more) => count += more,
                more => {
                    let asked = room - count;
                    let cause =
                        format!("a generic datatype packed {more} bytes into room for {asked}");
                    return Err(Error::new(Status::InvalidParam, cause));
                }
            }
        }
        (self.start, self.end) = (start, start + count);
        Ok(())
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
            _ => Self(From::Other(Gather::List(List::new(pieces, |piece| piece.len())).into())),
        }
    }

    /// Pieces on the host or on GPUs, one after another.
    ///
    /// # Safety
    /// They stay in place until the operation ends.
    pub unsafe fn pieces(context: &Context, pieces: Pieces) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let span = |it: &Piece| unsafe { Span::from_raw(pointer(it), it.len) };
        // SAFETY: as above.
        Ok(match (unsafe { Layout::new(&pieces) }, &pieces[..]) {
            (Some(layout), _) => {
                context.0.gpu.admit()?;
                Self(From::Other(Gather::Gpu(Reader::new(&context.0.gpu, layout)).into()))
            }
            (None, []) => Self::span(Span::EMPTY),
            (None, [only]) => Self::span(span(only)),
            (None, all) => Self::list(all.iter().map(span).collect()),
        })
    }

    /// Bytes that the engine frees when it is done.
    pub fn owned(bytes: Vec<u8>) -> Self {
        Self(From::Other(Gather::Owned(bytes).into()))
    }

    /// The `len` bytes of a generic datatype.
    ///
    /// # Safety
    /// Until the operation ends, `packer` is valid and nothing else uses it.
    pub unsafe fn generic(packer: NonNull<dyn Packer>, len: usize) -> Self {
        let packing = Packing { packer, len, piece: Vec::new(), start: 0, end: 0 };
        Self(From::Other(Gather::Generic(packing).into()))
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many bytes it has.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            From::Span(span) => span.len(),
            From::Other(other) => match &**other {
                Gather::List(List { len, .. }) | Gather::Generic(Packing { len, .. }) => *len,
                Gather::Owned(bytes) => bytes.len(),
                Gather::Gpu(reader) => reader.layout.len(),
            },
        }
    }

    #[inline]
    pub(crate) fn is_generic(&self) -> bool {
        matches!(&self.0, From::Other(other) if matches!(**other, Gather::Generic(_)))
    }

    /// Whether it has bytes only where they have been [prepared](Self::prepare), in order.
    #[inline]
    pub(crate) fn is_packed(&self) -> bool {
        matches!(&self.0, From::Other(other) if matches!(**other, Gather::Generic(_) | Gather::Gpu(_)))
    }

    #[inline]
    pub(crate) fn as_gpu(&mut self) -> Option<&mut Reader> {
        let From::Other(other) = &mut self.0 else { return None };
        if let Gather::Gpu(reader) = &mut **other { Some(reader) } else { None }
    }

    /// A copy of all the bytes.
    pub fn to_vec(mut self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()];
        self.drain_into((&mut bytes[..]).into()).map(|()| bytes)
    }

    /// The caller's buffer, if it is one that outlasts the source.
    #[inline]
    pub(crate) fn lent(&self) -> Option<Span<'static>> {
        if let From::Span(span) = self.0 { Some(span) } else { None }
    }

    /// All the bytes, if they are contiguous. The engine keeps the source for as long as a
    /// transport holds the span.
    #[inline]
    pub(crate) fn whole(&self) -> Option<Span<'static>> {
        match &self.0 {
            From::Span(span) => Some(*span),
            From::Other(other) => match &**other {
                Gather::Owned(bytes) => {
                    // SAFETY: the bytes are never changed or moved, and live as stated above.
                    Some(unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) })
                }
                _ => None,
            },
        }
    }

    /// Makes up to `most` bytes from `offset` on readable, and gives the lengths that a frame may
    /// take of them. `None` if that needs the owner, who is away.
    #[inline]
    pub(crate) fn prepare(
        &mut self,
        offset: usize,
        most: usize,
        owner_is_here: bool,
    ) -> Result<Option<RangeInclusive<usize>>> {
        let From::Other(other) = &mut self.0 else { return Ok(Some(any_part_of(most))) };
        let packing = match &mut **other {
            Gather::Generic(packing) => packing,
            Gather::Gpu(reader) if most > 0 => {
                return Ok(Some(any_part_of(most.min(reader.prepare(offset)?))));
            }
            _ => return Ok(Some(any_part_of(most))),
        };
        if offset == packing.end && most > 0 {
            if !owner_is_here {
                return Ok(None);
            }
            packing.advance(most)?;
        }
        // A piece travels whole: the other side may unpack only whole elements.
        let count = most.min(packing.end - offset);
        Ok(Some(count..=count))
    }

    /// The contiguous, prepared bytes from `offset` on.
    #[inline]
    pub(crate) fn piece(&mut self, offset: usize) -> Span<'_> {
        match &mut self.0 {
            From::Span(span) => span.skip(offset),
            From::Other(other) => match &mut **other {
                Gather::Owned(bytes) => Span::from(&bytes[..]).skip(offset),
                Gather::Generic(it) => it.piece[offset - it.start..it.end - it.start].into(),
                Gather::Gpu(reader) => reader.piece(offset),
                Gather::List(list) => (list.seek(offset, |piece| piece.len()))
                    .map_or(Span::EMPTY, |(piece, within)| piece.skip(within)),
            },
        }
    }

    /// The contiguous bytes from `offset` on, as for [`whole`](Self::whole). A source that
    /// [is packed](Self::is_packed) has none.
    pub(crate) fn lasting_piece(&mut self, offset: usize) -> Span<'static> {
        if let From::Other(other) = &mut self.0
            && let Gather::List(list) = &mut **other
        {
            let found = list.seek(offset, |piece| piece.len());
            return found.map_or(Span::EMPTY, |(piece, within)| piece.skip(within));
        }
        self.whole().map_or(Span::EMPTY, |all| all.skip(offset))
    }

    /// Fills `room` with all the bytes, for the owner.
    #[inline]
    pub(crate) fn drain_into(&mut self, mut room: SpanMut<'_>) -> Result<()> {
        let mut offset = 0;
        while !room.is_empty()
            && let Some(len) = self.prepare(offset, room.len(), true)?
        {
            self.read(offset, room.reborrow().take(*len.end()));
            (offset, room) = (offset + len.end(), room.skip(*len.end()));
        }
        Ok(())
    }

    /// Fills `room` with the prepared bytes from `offset` on.
    #[inline]
    pub(crate) fn read(&mut self, mut offset: usize, mut room: SpanMut<'_>) {
        while !room.is_empty()
            && let count @ 1.. = room.copy_from(self.piece(offset))
        {
            (offset, room) = (offset + count, room.skip(count));
        }
    }
}

/// The lengths to offer a transport for the next part of `left` bytes: not so few that frames
/// get silly.
#[inline]
pub(crate) fn any_part_of(left: usize) -> RangeInclusive<usize> {
    left.min(256)..=left
}
