//! Puts arriving messages in order, and drops duplicates.

use smallvec::{SmallVec, smallvec};
use ucs::{Span, SpanMut};

use super::seq::{Seq, SeqSet, WINDOW};

/// A copy of a message that came early. Copying gives the device its buffer back at once, so a
/// gap on one connection never starves the others.
pub struct Held {
    pub id: u8,
    pub data: SmallVec<[u8; 32]>,
}

/// The receiving half of a connection.
pub struct Receiver {
    /// The next message to deliver.
    pub expected: Seq,
    held: SeqSet,
    /// Empty until a message comes early.
    ring: Vec<Option<Held>>,
}

impl Receiver {
    pub fn new() -> Self {
        Self { expected: Seq::FIRST, held: SeqSet::default(), ring: Vec::new() }
    }

    /// The messages that wait for an earlier one.
    pub fn held(&self) -> SeqSet {
        self.held
    }

    /// Keeps a copy for [`pop`](Self::pop), unless it is a duplicate or beyond any window.
    pub fn hold(&mut self, seq: Seq, id: u8, data: Span<'_>) {
        if seq.since(self.expected) < WINDOW && !self.held.contains(seq) {
            self.ring.resize_with(WINDOW as usize, || None);
            let mut copy: SmallVec<_> = smallvec![0; data.len()];
            SpanMut::from(&mut copy[..]).copy_from(data);
            self.ring[seq.index()] = Some(Held { id, data: copy });
            self.held.insert(seq);
        }
    }

    /// The next message, if it is held.
    pub fn pop(&mut self) -> Option<Held> {
        let seq = self.expected;
        self.held.remove(seq).then(|| {
            self.expected = seq + 1;
            self.ring[seq.index()].take()
        })?
    }

    /// Forgets what is held.
    pub fn clear(&mut self) {
        (self.held, self.ring) = Default::default();
    }
}
