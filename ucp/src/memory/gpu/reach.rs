//! A range of a GPU buffer as a lane's own puts and gets reach it: in place, or staged.
#![allow(unsafe_code)]

use std::{ops::Range, ptr, sync::Arc};

use ucs::{Span, SpanMut};
use uct::{Access, Memory, gpu::Piece};

use super::{Layout, layout::is_resident, staging::Stage};
use crate::{
    memory::{Context, mapped},
    wire::MIN_KEYED,
};

/// A registration in `domain` for a piece of GPU memory, unless the piece has to be staged.
pub fn registered(
    context: &Context,
    domain: u8,
    piece: &Piece,
    access: Access,
) -> Option<Arc<Memory>> {
    let it = &context.0.domains[usize::from(domain)];
    let allocation = piece.allocation.filter(|_| it.attr.reaches_gpus && is_resident(piece))?;
    let buffer = (ptr::without_provenance(piece.address), piece.len, access);
    mapped(context, domain, buffer).or_else(|| {
        let cache = it.cache.of_gpus(context, &it.md);
        // SAFETY: an operation holds its buffer while it uses the registration.
        let found = unsafe { cache.get((piece.address, piece.len), &allocation, access) };
        found.map_err(|error| it.warn_gpu_unregistered(&error)).ok()
    })
}

/// The bytes at offsets `range`. They stay for as long as this and the operation do.
pub struct Reachable {
    pub range: Range<usize>,
    address: usize,
    /// Without it, the bytes are on the host and have to be copied.
    pub memory: Option<Arc<Memory>>,
    pub(super) stage: Option<Arc<Stage>>,
}

impl Reachable {
    /// The start of `range` in place, if the domain's device can reach that, and it is worth a
    /// request of its own.
    pub(super) fn in_place(
        (context, domain): (&Context, u8),
        layout: &Layout,
        range: Range<usize>,
        access: Access,
    ) -> Option<Self> {
        let (start, piece) = layout.pieces(range.clone()).next()?;
        (piece.len >= range.len().min(MIN_KEYED)).then_some(())?;
        let memory = Some(registered(context, domain, &piece, access)?);
        Some(Self { range: start..start + piece.len, address: piece.address, memory, stage: None })
    }

    /// `range`, which lies `skipped` bytes into a stage.
    pub(super) fn staged(
        (context, domain): (&Context, u8),
        range: Range<usize>,
        (stage, skipped): (Arc<Stage>, usize),
    ) -> Self {
        let (address, memory) = (stage.address() + skipped, stage.registration(context, domain));
        Self { range, address, memory, stage: Some(stage) }
    }

    pub fn is_staged(&self) -> bool {
        self.stage.is_some()
    }

    /// The bytes from `offset` on. Unless they are staged, only a device may touch them.
    pub fn span(&self, offset: usize) -> Span<'static> {
        let start = ptr::with_exposed_provenance(self.address);
        // SAFETY: the engine keeps this for as long as a transport holds the span.
        unsafe { Span::from_raw(start, self.range.len()) }.skip(offset - self.range.start)
    }

    /// The same as room.
    pub fn room(&self, offset: usize) -> SpanMut<'static> {
        let span = self.span(offset);
        // SAFETY: as above, and only a target's ranges are asked for this.
        unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) }
    }
}
