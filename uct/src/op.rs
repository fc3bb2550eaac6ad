//! Arguments and results of the operations on an endpoint.

use crate::Rkey;

/// Why an operation was not accepted. Nothing was sent, and its token will not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// No room now. A retry is worthwhile after progress; `arm` covers the wait.
    Full,
    /// The endpoint has failed. [`Event::Failed`](crate::Event::Failed) gives or gave the cause.
    Failed,
    /// The interface lacks the operation, a size is over its limit, the endpoint is unknown, or
    /// a mapped key does not cover the access.
    Invalid,
}

/// How far an accepted operation got within the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is complete, and its token will not be reported. An atomic gives the word's earlier
    /// value, anything else 0.
    Done(u64),
    /// Exactly one [`Event::Completed`](crate::Event::Completed) will carry its token.
    Pending,
}

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug)]
pub struct Remote<'a> {
    /// The address in the peer's process.
    pub address: u64,
    /// The key that covers it.
    pub key: &'a Rkey,
}

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicOp {
    /// Adds the value, wrapping.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Stores the value.
    Swap,
    /// Stores the value if the word equals [`Atomic::compare`].
    CompareSwap,
}

impl AtomicOp {
    /// Every operation, each at the index that `as usize` gives it.
    pub const ALL: [Self; 6] =
        [Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap, Self::CompareSwap];
}

/// The size of an atomic's word, which must be aligned to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// Four bytes.
    U32,
    /// Eight bytes.
    U64,
}

impl Width {
    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }
}

/// An atomic operation with its operands. A 32-bit one uses their low halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// What it does.
    pub op: AtomicOp,
    /// To how wide a word.
    pub width: Width,
    /// The operand, or the value to store.
    pub value: u64,
    /// What compare-and-swap expects to find.
    pub compare: u64,
}

impl Atomic {
    /// An operation with one operand.
    pub const fn new(op: AtomicOp, width: Width, value: u64) -> Self {
        Self { op, width, value, compare: 0 }
    }

    /// Stores `value` if the word equals `compare`.
    pub const fn compare_swap(width: Width, compare: u64, value: u64) -> Self {
        Self { op: AtomicOp::CompareSwap, width, value, compare }
    }
}
