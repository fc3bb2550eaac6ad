//! Where the bytes of a GPU buffer lie, and the copies that reach a range of them.
#![allow(unsafe_code)]

use std::{ops::Range, ptr, sync::Arc};

use smallvec::SmallVec;
use ucs::{Error, Result, Span, SpanMut, Status};
use uct::gpu::{Gpus, Import, MemoryKind, Owner, Pending, Piece, Queue, Transfer};

/// Copies that have started. Dropping them waits for their end.
pub(super) type Started = SmallVec<[Pending; 1]>;

/// A copy between our GPU memory and a local peer's.
pub struct PeerCopy {
    pub owner: Owner,
    pub transfer: Transfer,
    /// Keeps the peer's memory mapped.
    pub import: Arc<Import>,
}

/// Pieces laid end to end, of which at least one is on a GPU. Clones are cheap.
#[derive(Clone)]
pub struct Layout {
    /// Each with its offset in the whole, of which this is `base..base + len`.
    pieces: Arc<[(usize, Piece)]>,
    base: usize,
    len: usize,
    /// The first piece on a GPU.
    kind: MemoryKind,
    owner: Owner,
    is_resident: bool,
}

/// Whether a piece stays in a device's memory, where peers and adapters can reach it.
pub(super) fn is_resident(piece: &Piece) -> bool {
    piece.allocation.is_some_and(|it| it.kind == MemoryKind::Cuda)
}

impl Layout {
    /// `None` if all of the pieces are on the host.
    ///
    /// # Safety
    /// The bytes must stay in place, as for a span, while any copy or transfer uses them.
    pub unsafe fn new(pieces: &[Piece]) -> Option<Self> {
        let pieces = || pieces.iter().filter(|piece| piece.len > 0);
        let (first, mut len) = (pieces().find_map(|piece| piece.allocation)?, 0_usize);
        let is_resident = pieces().all(is_resident);
        let place = |piece: &Piece| {
            let offset = len;
            len = len.saturating_add(piece.len);
            (offset, *piece)
        };
        let pieces = pieces().map(place).collect();
        Some(Self { pieces, base: 0, len, kind: first.kind, owner: first.owner, is_resident })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }

    /// Whether all of it stays in devices' memory.
    pub fn is_resident(&self) -> bool {
        self.is_resident
    }

    /// Whether processors may run atomics on all of it.
    pub fn admits_processors(&self) -> bool {
        self.pieces.iter().all(|it| it.1.allocation.is_none_or(|it| it.admits_processors()))
    }

    /// The bytes in `range`, which lies within it.
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { base: self.base + range.start, len: range.len(), ..self.clone() }
    }

    /// The parts of its pieces that lie in `range`, each with its offset.
    pub fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (usize, Piece)> {
        let (start, end) = (self.base + range.start, self.base + range.end.min(self.len));
        let first = self.pieces.partition_point(|(offset, _)| *offset <= start) - 1;
        self.pieces[first..].iter().map_while(move |&(offset, piece)| {
            let (from, to) = (offset.max(start), offset.saturating_add(piece.len).min(end));
            let (address, len) = (piece.address + (from - offset), to.checked_sub(from)?);
            (len > 0).then(|| (from - self.base, Piece { address, len, ..piece }))
        })
    }

    /// Waits for every copy between its contexts and pinned memory.
    pub fn drain(&self, gpus: &Gpus) {
        let mut owners: Vec<_> =
            self.pieces.iter().filter_map(|it| Some(it.1.allocation?.owner)).collect();
        owners.dedup();
        owners.into_iter().for_each(|owner| gpus.drain(owner));
    }

    /// Copies `range` to or from the host's bytes at `host`, as `queue` says. With `started` that
    /// only begins.
    ///
    /// # Safety
    /// `host` has room for the range, and stays until the copies have ended. With `started` it is
    /// pinned.
    pub(super) unsafe fn copy(
        &self,
        gpus: &Gpus,
        (range, host, queue): (Range<usize>, usize, Queue),
        mut started: Option<&mut Started>,
    ) -> Result<()> {
        let mut run = |owner, transfers: &[Transfer]| match &mut started {
            // SAFETY: by the caller's promise and the one made in `new`.
            Some(all) => unsafe { gpus.start(owner, queue, transfers) }.map(|it| all.push(it)),
            // SAFETY: as above.
            None => unsafe { gpus.copy(owner, transfers) },
        };
        let (mut owner, mut batch) = (self.owner, SmallVec::<[Transfer; 4]>::new());
        for (offset, Piece { address, len, allocation }) in self.pieces(range.clone()) {
            let staged = host + (offset - range.start);
            let (to, from) =
                if queue == Queue::ToHost { (staged, address) } else { (address, staged) };
            let Some(allocation) = allocation else {
                // SAFETY: as above, and both ends are on the host.
                unsafe {
                    SpanMut::from_raw(ptr::with_exposed_provenance_mut(to), len)
                        .copy_from(Span::from_raw(ptr::with_exposed_provenance(from), len))
                };
                continue;
            };
            if allocation.owner != owner && !batch.is_empty() {
                run(owner, &std::mem::take(&mut batch))?;
            }
            owner = allocation.owner;
            batch.push(Transfer { to, from, len });
        }
        if batch.is_empty() { Ok(()) } else { run(owner, &batch) }
    }

    /// Adds the copies between `range` and the bytes from `address` on in a peer's `export`. The
    /// buffer [is resident](Self::is_resident).
    pub fn copies_with_peer(
        &self,
        gpus: &Gpus,
        (range, is_put): (Range<usize>, bool),
        (address, export): (u64, &[u8]),
        copies: &mut Vec<PeerCopy>,
    ) -> Result<()> {
        for (offset, piece) in self.pieces(range.clone()) {
            let owner = piece.allocation.map_or(self.owner, |it| it.owner);
            let (import, len) = (gpus.import(owner, export)?, piece.len);
            let theirs = import.locate(address.wrapping_add((offset - range.start) as u64), len);
            let theirs = theirs.ok_or_else(|| {
                Error::new(Status::Protocol, "the peer has named bytes outside what it exported")
            })?;
            let (to, from) = if is_put { (theirs, piece.address) } else { (piece.address, theirs) };
            copies.push(PeerCopy { owner, transfer: Transfer { to, from, len }, import });
        }
        Ok(())
    }
}
