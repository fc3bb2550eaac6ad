//! Copies of the puts that a lane has taken and so completed, until it knows that they have landed.

use std::collections::VecDeque;

use ucs::Span;

use crate::wire::Place;

/// A journal is first trimmed at this many bytes, each write counting for a few more than it has.
const TRIM_AT: usize = 32 << 10;

/// Where a write stands among its connection's other traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// How many frames had left before it on the main rail.
    pub frames: u64,
    /// It counts the writes that the lanes have done themselves.
    pub writes: u64,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    position: Position,
    place: Place,
    /// 0 for an atomic, which cannot be repeated.
    len: usize,
}

/// The latest copying puts and unanswered atomics on one rail, oldest first.
#[derive(Debug, Default)]
pub struct Writes {
    entries: VecDeque<Entry>,
    bytes: Vec<u8>,
    /// Its size after the last trim.
    trimmed: usize,
}

/// A write that may not have taken effect. An atomic has no bytes.
#[derive(Debug)]
pub struct Doubtful {
    pub position: Position,
    pub rail: usize,
    pub place: Place,
    pub bytes: Vec<u8>,
}

impl Writes {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn size(&self) -> usize {
        self.bytes.len() + self.entries.len() * size_of::<Entry>()
    }

    /// Adds a write. Now and then it asks how many of the latest are `in_doubt`, and drops the others.
    #[inline]
    pub fn push(
        &mut self,
        (position, place): (Position, Place),
        data: Span<'_>,
        in_doubt: impl FnOnce() -> usize,
    ) {
        self.entries.push_back(Entry { position, place, len: data.len() });
        data.append_to(&mut self.bytes);
        if self.size() >= TRIM_AT + 2 * self.trimmed {
            self.keep_last(in_doubt());
        }
    }

    #[cold]
    fn keep_last(&mut self, count: usize) {
        let landed = self.entries.drain(..self.entries.len().saturating_sub(count));
        self.bytes.drain(..landed.map(|it| it.len).sum::<usize>());
        self.trimmed = self.size();
    }

    /// All have landed.
    pub fn clear(&mut self) {
        self.keep_last(0);
        self.bytes.shrink_to(TRIM_AT);
    }

    /// The last `count`, which were posted on `rail`.
    pub fn into_last(mut self, count: usize, rail: usize) -> impl Iterator<Item = Doubtful> {
        self.keep_last(count);
        let mut bytes = self.bytes.into_iter();
        self.entries.into_iter().map(move |Entry { position, place, len }| Doubtful {
            position,
            rail,
            place,
            bytes: bytes.by_ref().take(len).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_is_in_doubt_and_little_more() {
        let mut writes = Writes::default();
        for number in 0..100_000_u64 {
            let position = Position { frames: 0, writes: number };
            let data = &number.to_le_bytes()[..1 + number as usize % 8];
            writes.push((position, Place::default()), data.into(), || 300);
            assert!(writes.size() < 4 * TRIM_AT);
        }
        let kept: Vec<_> = writes.into_last(300, 0).collect();
        assert!(kept.iter().map(|it| it.position.writes).eq(99_700..100_000));
        for Doubtful { position: Position { writes, .. }, bytes, .. } in kept {
            assert_eq!(bytes, writes.to_le_bytes()[..1 + writes as usize % 8]);
        }
    }
}
