//! Sequence numbers that wrap, and sets of them.

use std::ops::Add;

/// The most messages that one connection has in flight.
pub const WINDOW: u32 = 256;

/// The number of a message within one direction of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Seq(pub u32);

impl Seq {
    /// Just short of wrapping, so that every connection in use proves that wrapping works.
    pub const FIRST: Self = Self(u32::MAX - 20);

    /// How far this lies after `earlier`; a huge number if it lies before.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }

    #[inline(always)]
    pub fn is_before(self, other: Self) -> bool {
        self.since(other).cast_signed() < 0
    }

    /// Its place in a ring of [`WINDOW`] entries.
    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 % WINDOW) as usize
    }

    /// The numbers from this one up to, and without, `end`.
    pub fn until(self, end: Self) -> impl DoubleEndedIterator<Item = Self> {
        (0..end.since(self)).map(move |step| self + step)
    }
}

impl Add<u32> for Seq {
    type Output = Self;
    #[inline(always)]
    fn add(self, steps: u32) -> Self {
        Self(self.0.wrapping_add(steps))
    }
}

/// A set of numbers that lie within one [`WINDOW`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SeqSet(pub [u64; WINDOW as usize / 64]);

impl SeqSet {
    #[inline]
    pub fn contains(&self, seq: Seq) -> bool {
        self.0[seq.index() / 64] >> (seq.0 % 64) & 1 != 0
    }

    #[inline]
    pub fn insert(&mut self, seq: Seq) {
        self.0[seq.index() / 64] |= 1 << (seq.0 % 64);
    }

    /// Tells whether it was a member.
    #[inline]
    pub fn remove(&mut self, seq: Seq) -> bool {
        let was_member = self.contains(seq);
        self.0[seq.index() / 64] &= !(1 << (seq.0 % 64));
        was_member
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == [0; _]
    }

    pub fn len(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }
}
