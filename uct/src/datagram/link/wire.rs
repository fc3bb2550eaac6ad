//! The packets of `ud_verbs` and `srd`. Numbers are little-endian.
//!
//! ```text
//! every packet  | slot 4 | id 1 | kind 1 | generation 2 | seq 4 | ack 4 |
//! data          | the message
//! the others    | slot 4 | generation 2 | window 2 | round 4 | polled 4 | held 32 |
//!   but status  | the sender's address
//!   connect     | worker 8 | secret 16 | nonce 8 | the sender's name
//! ```
//!
//! The first slot and generation name the receiver's endpoint, and the second the sender's.

use ucs::{Span, SpanMut};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U32, U64},
};

use super::seq::{Seq, SeqSet};

/// Names an endpoint to its interface. The generation, never 0, tells apart those that have had
/// one slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    pub slot: u32,
    pub generation: u16,
}

/// What a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A message.
    Data,
    /// A message whose sender wants a status.
    DataAndAsk,
    /// Asks for a new connection.
    Connect,
    /// Asks for a status. The first one also answers a connect.
    Poll,
    /// Says what has arrived.
    Status,
    /// The sender has closed its endpoint.
    Close,
    /// The sender has no such endpoint.
    Reset,
    /// The connect was meant for another worker, or lacks its secret.
    Refuse,
}

/// The front of every packet.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    slot: U32,
    label: U32,
    seq: U32,
    ack: U32,
}

impl Header {
    /// What the labels of all packets of this kind for `to` have in common.
    #[inline(always)]
    pub fn label(to: Route, kind: Kind) -> u32 {
        u32::from(to.generation) << 16 | (kind as u32) << 8
    }

    /// `label` comes from [`label`](Self::label).
    #[inline(always)]
    pub fn new(slot: u32, label: u32, id: u8, seq: Seq, ack: Seq) -> Self {
        let label = (label | u32::from(id)).into();
        Self { slot: slot.into(), label, seq: seq.0.into(), ack: ack.0.into() }
    }

    #[inline(always)]
    pub fn has_label(&self, label: u32) -> bool {
        self.label.get() & !0xff == label
    }

    #[inline(always)]
    pub fn to(&self) -> Route {
        Route { slot: self.slot.get(), generation: (self.label.get() >> 16) as u16 }
    }

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let all = [Data, DataAndAsk, Connect, Poll, Status, Close, Reset, Refuse];
        all.get(usize::from((self.label.get() >> 8) as u8)).copied()
    }

    /// The active-message id.
    #[inline(always)]
    pub fn id(&self) -> u8 {
        self.label.get() as u8
    }

    #[inline(always)]
    pub fn seq(&self) -> Seq {
        Seq(self.seq.get())
    }

    /// Every message before this one has reached the packet's sender.
    #[inline(always)]
    pub fn ack(&self) -> Seq {
        Seq(self.ack.get())
    }
}

/// Names a poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Poll {
    /// How many polls its sender has made, this one included.
    pub round: Seq,
    /// Every message before this one was sent before the poll.
    pub sent: Seq,
}

impl Poll {
    pub const NONE: Self = Self { round: Seq::FIRST, sent: Seq::FIRST };
}

/// A packet without a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Control {
    pub kind: Kind,
    pub to: Route,
    pub from: Route,
    pub ack: Seq,
    /// The most messages that its sender wants in flight toward it.
    pub window: u16,
    /// In a poll its name; otherwise the latest poll that the sender has seen.
    pub poll: Poll,
    /// The messages that have arrived ahead of `ack`.
    pub held: SeqSet,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    slot: U32,
    generation: U16,
    window: U16,
    round: U32,
    polled: U32,
    held: [U64; 4],
}

impl Control {
    pub const SIZE: usize = size_of::<Header>() + size_of::<Body>();

    /// An answer that needs no endpoint.
    pub fn answer(&self, kind: Kind) -> Self {
        Self { kind, to: self.from, from: self.to, held: SeqSet::default(), ..*self }
    }

    /// Writes it, and returns the room after it.
    pub fn write<'a>(&self, out: SpanMut<'a>) -> SpanMut<'a> {
        let label = Header::label(self.to, self.kind);
        out.write(&Header::new(self.to.slot, label, 0, Seq(0), self.ack)).write(&Body {
            slot: self.from.slot.into(),
            generation: self.from.generation.into(),
            window: self.window.into(),
            round: self.poll.round.0.into(),
            polled: self.poll.sent.0.into(),
            held: self.held.0.map(U64::new),
        })
    }

    /// Reads what follows `header`, and returns the rest too.
    pub fn read<'a>(header: &Header, bytes: Span<'a>) -> Option<(Self, Span<'a>)> {
        let (body, rest) = bytes.read::<Body>()?;
        let control = Self {
            kind: header.kind()?,
            to: header.to(),
            from: Route { slot: body.slot.get(), generation: body.generation.get() },
            ack: header.ack(),
            window: body.window.get(),
            poll: Poll { round: Seq(body.round.get()), sent: Seq(body.polled.get()) },
            held: SeqSet(body.held.map(U64::get)),
        };
        Some((control, rest))
    }
}

/// The part of a connect that proves the right to make it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    pub worker: U64,
    pub secret: [u8; 16],
    /// The same in every copy of one connect.
    pub nonce: U64,
}
