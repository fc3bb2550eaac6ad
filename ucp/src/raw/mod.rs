//! The engine's own interface, under both the safe API and the C ABI. It is not a stable API.
//!
//! Buffers are `'static` spans: whoever makes one promises that the memory stays put until the
//! operation completes. An operation that can wait takes a [`Ticket`], which is any number that
//! the caller likes, and returns [`Posted`]. If it is `Pending`, exactly one [`Done`] with that
//! ticket comes out of a later [`Worker::progress`] or [`Worker::shutdown`]. Nothing here runs
//! the caller's code, so the caller may post again while it handles events.
#![doc(hidden)]

mod buffer;
mod event;
mod linger;
mod worker;

pub use buffer::{Source, Target};
pub use event::{AmData, AmMessage, ConnectRequest, Done, Event, Events};
pub use ucs::{Span, SpanMut};
pub use uct::{Access, Atomic, AtomicOp, Placement, Width, Window};
pub use wireup::packed_len;
pub use worker::{Signal, Worker};

pub use crate::{
    engine::Caller,
    memory::{Mapping, RemoteKey, trust_unmap_reports, unmapped},
};
pub(crate) use event::{Queued, QueuedAm};

/// The longest header of an active message.
pub const MAX_AM_HEADER: usize = 8192;

/// The [`WorkerInfo::id`](crate::WorkerInfo::id) of the worker at `address`.
pub fn worker_id(address: &[u8]) -> crate::Result<u64> {
    Ok(wireup::Address::unpack(address)?.identity.id)
}

/// The caller's name for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub usize);

impl Ticket {
    /// For an operation whose completion nobody wants to hear of.
    pub const NONE: Self = Self(0);
}

/// How far an operation got within its call.
#[derive(Debug)]
#[must_use]
pub enum Posted {
    /// It has ended, well or badly, and its ticket will not come back.
    Done(Done),
    /// Its ticket will come back.
    Pending,
}

/// An endpoint of one worker. Using it after its close gives an error, never another endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(pub(crate) crate::engine::Key);

/// A listener of one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub(crate) uct::cm::ListenerId);

/// A message that has left matching and waits for [`Worker::receive`] or [`Worker::discard`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(pub(crate) crate::engine::Key);

/// Which tags a receive takes: those that equal `tag` in the bits that `mask` has set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Want {
    /// The wanted bits.
    pub tag: u64,
    /// The bits that count.
    pub mask: u64,
}

/// What a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probed {
    /// The sender's tag.
    pub tag: u64,
    /// The whole length.
    pub len: usize,
    /// The message, if the probe claimed it.
    pub claimed: Option<MessageId>,
}

/// When a tagged send ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendEnds {
    /// When its buffer is free, which for a long one takes a receive.
    WhenFree,
    /// The same, for a sender that blocks on it, and may expect a longer one to need no receive.
    Soon,
    /// When a receive has matched it.
    WhenMatched,
}

/// Everything about an active message but its payload.
#[derive(Clone, Copy, Debug)]
pub struct AmSend<'a> {
    /// Selects the handler.
    pub id: u16,
    /// Copied within the call; at most [`MAX_AM_HEADER`] bytes.
    pub header: Span<'a>,
    /// Gives the receiver an endpoint to reply on.
    pub reply: bool,
    /// Forces rendezvous, or with `Some(false)` forbids it at any size.
    pub rendezvous: Option<bool>,
}

/// What [`Worker::cancel`] needs to find an operation.
#[derive(Clone, Copy, Debug)]
pub enum Cancel {
    /// A tag receive that was posted with this.
    TagRecv(Want),
    /// A send, a stream receive, an RMA operation or a flush on this endpoint.
    On(EndpointId),
}

/// What a cancel achieved. In every case the ticket still comes back as usual, unless stated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Canceled {
    /// The operation has ended without effect. Its ticket will **not** come back.
    Now,
    /// The receiver has been asked to give the message up. The completion tells whether it did.
    Asked,
    /// The operation is under way or has ended.
    TooLate,
}

/// How an endpoint closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// After everything posted on it has finished and reached the peer's host.
    Flush,
    /// As soon as its buffers can be given back. Unfinished operations are cancelled.
    Force,
}
