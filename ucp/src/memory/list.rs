//! Lists of buffers on the host.

use uct::gpu::Piece;

/// Pieces laid end to end, with a cursor because access is nearly always in order.
pub struct List<T> {
    pub pieces: Vec<T>,
    pub len: usize,
    index: usize,
    start: usize,
}

impl<T> List<T> {
    pub fn new(pieces: Vec<T>, len: impl Fn(&T) -> usize) -> Self {
        let len = pieces.iter().map(len).fold(0, usize::saturating_add);
        Self { pieces, len, index: 0, start: 0 }
    }

    /// The piece that holds `offset`, and the offset within it.
    pub fn seek(&mut self, offset: usize, len: impl Fn(&T) -> usize) -> Option<(&mut T, usize)> {
        while offset < self.start {
            self.index -= 1;
            self.start -= len(&self.pieces[self.index]);
        }
        while offset - self.start >= len(self.pieces.get(self.index)?) {
            self.start += len(&self.pieces[self.index]);
            self.index += 1;
        }
        Some((&mut self.pieces[self.index], offset - self.start))
    }
}

/// The first byte of a piece on the host.
pub fn pointer(piece: &Piece) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(piece.address)
}
