//! Where a message goes: one buffer, a list of them, a generic datatype, or GPU memory.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use ucs::{Result, Span, SpanMut};
use uct::gpu::{Piece, Pieces};

use super::{
    Context, Layout, Writer,
    list::{List, pointer},
};

/// The receiving side of a generic datatype. Only the worker's owner calls it, in order of offset.
/// It keeps its own account of failure.
pub trait Unpacker {
    /// Takes the bytes from `offset` on. They end where a piece of a generic sender did.
    fn unpack(&mut self, offset: usize, data: Span<'_>);
}

/// The room for a receive or a get.
pub struct Target(To);

enum To {
    Span(SpanMut<'static>),
    Other(Box<Scatter>),
}

enum Scatter {
    List(List<SpanMut<'static>>),
    Staged { capacity: usize, bytes: Vec<u8> },
    Generic(Unpacking),
    Gpu(Box<Writer>),
}

#[derive(Clone, Copy)]
pub(crate) struct Unpacking {
    unpacker: NonNull<dyn Unpacker>,
    capacity: usize,
    /// Some of its bytes have had to wait for the owner.
    pub has_waited: bool,
}

// SAFETY: whichever thread holds it, only the owner's calls use the pointer.
unsafe impl Send for Unpacking {}

impl Unpacking {
    pub fn is(&self, other: &Self) -> bool {
        std::ptr::addr_eq(self.unpacker.as_ptr(), other.unpacker.as_ptr())
    }

    /// Runs the owner's code, on what fits of `data`.
    pub fn write(&mut self, offset: usize, data: Span<'_>) {
        let data = data.take(self.capacity.saturating_sub(offset));
        if !data.is_empty() {
            // SAFETY: it is ours until the operation's end is reported, which follows this.
            unsafe { self.unpacker.as_mut() }.unpack(offset, data);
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
        Self(To::Other(Scatter::List(List::new(pieces, SpanMut::len)).into()))
    }

    /// Pieces on the host or on GPUs, one after another.
    ///
    /// # Safety
    /// They stay in place until the operation ends, with no reference to them alive.
    pub unsafe fn pieces(context: &Context, pieces: Pieces) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let span = |it: &Piece| unsafe { SpanMut::from_raw(pointer(it), it.len) };
        // SAFETY: as above.
        Ok(match (unsafe { Layout::new(&pieces) }, &pieces[..]) {
            (Some(layout), _) => {
                context.0.gpu.admit()?;
                Self(To::Other(Scatter::Gpu(Writer::new(&context.0.gpu, layout).into()).into()))
            }
            (None, []) => Self::span(<&mut [u8]>::default().into()),
            (None, [only]) => Self::span(span(only)),
            (None, all) => Self::list(all.iter().map(span).collect()),
        })
    }

    /// Room for up to `capacity` bytes, which the engine allocates as they arrive and hands over
    /// with the completion.
    pub fn staged(capacity: usize) -> Self {
        Self(To::Other(Scatter::Staged { capacity, bytes: Vec::new() }.into()))
    }

    /// A generic datatype that takes up to `capacity` bytes. Its completion is always an event.
    ///
    /// # Safety
    /// Until the operation's end is reported, `unpacker` is valid and nothing else uses it.
    pub unsafe fn generic(unpacker: NonNull<dyn Unpacker>, capacity: usize) -> Self {
        Self(To::Other(
            Scatter::Generic(Unpacking { unpacker, capacity, has_waited: false }).into(),
        ))
    }

    /// How many bytes it takes.
    #[inline]
    pub fn capacity(&self) -> usize {
        match &self.0 {
            To::Span(span) => span.len(),
            To::Other(other) => match **other {
                Scatter::List(List { len: capacity, .. })
                | Scatter::Staged { capacity, .. }
                | Scatter::Generic(Unpacking { capacity, .. }) => capacity,
                Scatter::Gpu(ref writer) => writer.layout.len(),
            },
        }
    }

    /// Whether it can be written in any order.
    pub(crate) fn is_seekable(&self) -> bool {
        !matches!(&self.0, To::Other(other) if !matches!(**other, Scatter::List(_)))
    }

    #[inline]
    pub(crate) fn as_generic(&mut self) -> Option<&mut Unpacking> {
        let To::Other(other) = &mut self.0 else { return None };
        if let Scatter::Generic(unpacking) = &mut **other { Some(unpacking) } else { None }
    }

    #[inline]
    pub(crate) fn as_gpu(&mut self) -> Option<&mut Writer> {
        let To::Other(other) = &mut self.0 else { return None };
        if let Scatter::Gpu(writer) = &mut **other { Some(writer) } else { None }
    }

    /// All the room, if it is contiguous, for a transport to write while the engine does not.
    #[inline]
    pub(crate) fn whole(&self) -> Option<SpanMut<'static>> {
        let To::Span(span) = &self.0 else { return None };
        // SAFETY: the memory outlives the operation, which outlives its transfers.
        Some(unsafe { SpanMut::from_raw(span.as_ptr(), span.len()) })
    }

    /// The contiguous room from `offset` on, likewise. A target that is not seekable has none.
    pub(crate) fn piece(&mut self, offset: usize) -> Option<SpanMut<'static>> {
        let To::Other(other) = &mut self.0 else { return Some(self.whole()?.skip(offset)) };
        let Scatter::List(list) = &mut **other else { return None };
        let (piece, within) = list.seek(offset, SpanMut::len)?;
        // SAFETY: as in `whole`.
        Some(unsafe { SpanMut::from_raw(piece.as_ptr(), piece.len()) }.skip(within))
    }

    /// Whether it is one piece, or a list of pieces that are this long on average. GPU memory is
    /// staged in long ones.
    #[inline]
    pub(crate) fn has_pieces_of(&self, len: usize) -> bool {
        let To::Other(other) = &self.0 else { return true };
        match &**other {
            Scatter::List(list) => list.len / len >= list.pieces.len(),
            other => matches!(other, Scatter::Gpu(_)),
        }
    }

    /// Copies what fits of `data` to `offset`. For a generic datatype this runs the owner's code.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, data: Span<'_>) {
        match &mut self.0 {
            To::Span(span) => drop(span.reborrow().skip(offset).copy_from(data)),
            To::Other(other) => other.write(offset, data),
        }
    }

    /// Ends the writing. Gives what the owner has yet to look at: the staged bytes, or none for a
    /// generic datatype.
    #[inline]
    pub(crate) fn finish(self) -> Result<Option<Vec<u8>>> {
        let To::Other(other) = self.0 else { return Ok(None) };
        match *other {
            Scatter::Staged { bytes, .. } => Ok(Some(bytes)),
            Scatter::Generic(_) => Ok(Some(Vec::new())),
            Scatter::Gpu(mut writer) => writer.finish().map(|()| None),
            Scatter::List(_) => Ok(None),
        }
    }
}

impl Scatter {
    #[inline(never)]
    fn write(&mut self, mut offset: usize, mut data: Span<'_>) {
        match self {
            Self::Staged { capacity, bytes } => data.take(*capacity - bytes.len()).append_to(bytes),
            Self::Generic(unpacking) => unpacking.write(offset, data),
            Self::Gpu(writer) => writer.write(offset, data),
            Self::List(list) => {
                while !data.is_empty()
                    && let Some((piece, within)) = list.seek(offset, SpanMut::len)
                {
                    let count = piece.reborrow().skip(within).copy_from(data);
                    (offset, data) = (offset + count, data.skip(count));
                }
            }
        }
    }
}
