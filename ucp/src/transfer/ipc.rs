//! A rendezvous between GPU buffers on one host: the receiver maps the sender's memory, and copies.
//!
//! The RTS has the export of a payload in one allocation. Otherwise the receiver asks, and the
//! sender answers with a `RANGE_KEY` for each piece. A receiver that cannot map one of them lets
//! the rest go by, and then asks for a copy.

use std::sync::Arc;

use ucs::{Error, Span};
use uct::{Refused, gpu::Export};

use crate::{
    conn::{Net, Op, OpId, Outlet, Step},
    memory::{Context, Layout},
    wire::{self, RangeKey, Violation},
};

/// The sender's side. It is in the connection's queue of transfers exactly while it is not idle.
pub struct Exporter {
    /// One for each piece.
    exports: Vec<Arc<Export>>,
    /// The receive that has asked for them.
    receive: Option<u64>,
    /// How many have left, and the offset of the next.
    sent: usize,
    offset: usize,
}

impl Exporter {
    /// Exports a payload, and gives the keys for its RTS.
    pub fn new(context: &Context, layout: &Layout) -> Option<(Self, Vec<u8>)> {
        let (exports, mut keys) = (context.0.gpu.export(layout)?, Vec::new());
        if let ([only], Some((_, piece))) = (&exports[..], layout.pieces(0..layout.len()).next()) {
            keys = [&(piece.address as u64).to_le_bytes(), only.bytes()].concat();
        }
        Some((Self { exports, receive: None, sent: 0, offset: 0 }, keys))
    }

    pub fn is_idle(&self) -> bool {
        self.receive.is_none() || self.sent == self.exports.len()
    }

    /// False if somebody has asked before.
    pub fn on_request(&mut self, receive: u64) -> bool {
        self.receive.replace(receive).is_none()
    }

    /// Sends the next export.
    pub fn step(&mut self, mut outlet: Outlet<'_>, layout: &Layout) -> Result<Step, Refused> {
        let next = layout.pieces(self.offset..layout.len()).next().zip(self.receive);
        let ((offset, piece), receive) = next.ok_or(Refused::Invalid)?;
        let (offset, len, address) = (offset as u64, piece.len as u64, piece.address as u64);
        let range = RangeKey { receive, offset, len, address, needs_ack: 0 };
        outlet.send_whole(wire::RANGE_KEY, &range, self.exports[self.sent].bytes().into())?;
        (self.sent, self.offset) = (self.sent + 1, self.offset + piece.len);
        Ok(if self.is_idle() { Step::Done } else { Step::Again })
    }
}

/// Posts the copies from the sender's `address` to a range of the receive's buffer.
pub fn copy(
    net: &mut Net,
    (op, id): (&mut Op, OpId),
    (layout, range): (&Layout, std::ops::Range<usize>),
    (address, export): (u64, Span<'_>),
) -> Result<(), Error> {
    let (gpu, mut copies) = (&net.context.0.gpu, Vec::new());
    layout
        .copies_with_peer(&gpu.gpus, (range, false), (address, &export.to_vec()), &mut copies)
        .inspect_err(|error| gpu.warn_unshared(error))?;
    net.post_copies((op, id), copies);
    Ok(())
}

/// The receiver's count of the exports that have come.
pub struct Importer {
    /// The bytes that they cover, and the length of the payload.
    pub covered: usize,
    pub len: usize,
}

impl Importer {
    pub fn is_complete(&self) -> bool {
        self.covered == self.len
    }

    /// Checks that an export is the next, and gives its offsets.
    pub fn on_key(&mut self, key: RangeKey) -> Result<std::ops::Range<usize>, Violation> {
        let (start, left) = (self.covered, (self.len - self.covered) as u64);
        let is_next = key.offset == start as u64 && (1..=left).contains(&key.len);
        is_next.then_some(()).ok_or("an export that was not asked for")?;
        self.covered += key.len as usize;
        Ok(start..self.covered)
    }
}
