//! The frames on a lane. The transport's message id says which; numbers are little-endian.
//!
//! | Id | Content |
//! |---|---|
//! | `TAG` | tag `u64`, payload: a whole tagged message |
//! | `SYNC` | tag `u64`, the sender's operation `u64`, payload: the same, to be answered when matched |
//! | `AM` | id `u16`, header length `u16`, 4 zeros, header, payload: a whole active message |
//! | `FIRST` | [`Envelope`], exposure, start of the body: any other message |
//! | `MORE` | more of the body. Bodies never interleave |
//! | `STREAM` | channel `u64`, bytes |
//! | `ASK` | [`Ask`], exposure: the receiver wants an offered payload |
//! | `DATA`, `BULK` | [`Data`], in `BULK` padded to 64 bytes, bytes: for an ask or a get |
//! | `PUT`, `GET`, `ATOMIC` | [`Place`] and bytes, [`Get`], [`Amo`] |
//! | `NOTE` | [`Note`] |
//! | `WIREUP` | a piece of a wireup message |
//!
//! The first six cost [credit](crate::flow), and the others none.
//!
//! A body is an active message's header and then, unless it is offered, the payload. An exposure
//! lets the peer reach a buffer directly. It is empty, or an address `u64` and then for each rail
//! its number `u8`, a length `u8` and that transport's key.

use ucs::Span;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::memory::RegionId;

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

pub const TAG: u8 = 0;
pub const AM: u8 = 1;
pub const FIRST: u8 = 2;
pub const MORE: u8 = 3;
pub const STREAM: u8 = 4;
pub const ASK: u8 = 5;
pub const DATA: u8 = 6;
pub const BULK: u8 = 7;
pub const PUT: u8 = 8;
pub const GET: u8 = 9;
pub const ATOMIC: u8 = 10;
pub const NOTE: u8 = 11;
pub const WIREUP: u8 = 12;
pub const SYNC: u8 = 13;

/// Where a `BULK` frame's bytes start: on a cache line, which large copies need to run at full speed.
pub const BULK_START: usize = 64;
/// The longest exposure. With an envelope it fits the 512 bytes that every lane can carry.
pub const MAX_EXPOSURE: usize = 400;

/// How a peer broke the protocol.
pub type Breach = &'static str;

#[inline(always)]
pub fn read<T: FromBytes>(frame: Span<'_>) -> Result<(T, Span<'_>), Breach> {
    frame.read().ok_or("a frame that is too short")
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    /// The tag, or the channel to reply on.
    pub word: u64,
    /// Of the payload.
    pub len: u64,
    /// The sender's operation if it waits for an answer, or 0.
    pub op: u64,
    pub flags: u16,
    pub am_id: u16,
    pub header_len: u16,
    pub exposure_len: u16,
}

impl Envelope {
    pub const ACTIVE: u16 = 1;
    pub const OFFER: u16 = 2;
    pub const REPLY: u16 = 4;
    /// The sender of this offer may count on it to complete unreceived.
    pub const BUFFERED: u16 = 8;

    #[inline]
    pub fn is(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn body_len(&self) -> usize {
        let payload = if self.is(Self::OFFER) { 0 } else { self.len as usize };
        payload.saturating_add(self.header_len.into())
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ask {
    pub send: u64,
    pub receive: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Data {
    pub op: u64,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Place {
    pub region: RegionId,
    pub address: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Get {
    pub place: Place,
    pub len: u64,
    pub op: u64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Amo {
    pub place: Place,
    pub value: u64,
    pub compare: u64,
    /// The operation that waits for the old value, or 0.
    pub op: u64,
    pub code: u32,
    pub width: u32,
}

/// A small control message about an operation or a channel of the side that reads it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Note {
    pub kind: u64,
    pub about: u64,
    pub value: u64,
}

impl Note {
    /// The send was matched, and its payload is needed no more. A `value` other than 0 is the
    /// code with which the receiver has refused it.
    pub const TAKEN: u64 = 0;
    /// `value` bytes of the receive were written by puts on this lane.
    pub const WROTE: u64 = 1;
    /// The sender of this offer wants it back: with `value` 1, even if it has been claimed.
    pub const WITHDRAW: u64 = 2;
    /// Nobody had matched the offer, and nobody will.
    pub const WITHDRAWN: u64 = 3;
    /// `about` bytes more of credit. With `value` 1, long tagged payloads are to be offered.
    pub const CREDIT: u64 = 4;
    /// The sender has no credit, and more than messages that nobody asks for waits for some.
    pub const BLOCKED: u64 = 5;
    /// A server has accepted this channel.
    pub const OPEN: u64 = 6;
    /// The channel's other end is closed.
    pub const CLOSE: u64 = 7;
    /// The worker is being destroyed.
    pub const GOODBYE: u64 = 8;
    /// The answer to those two, which makes a TCP peer's kernel acknowledge them without delay.
    pub const NOTHING: u64 = 9;
    /// Answer when every earlier access is served. `about` is the sender's operation.
    pub const FLUSH: u64 = 10;
    /// That answer, with `value` 1 if a put or atomic was refused.
    pub const FLUSHED: u64 = 11;
    /// The atomic found `value`.
    pub const FETCHED: u64 = 12;
    /// The get or atomic was refused.
    pub const REFUSED: u64 = 13;
    /// The words of `wireup::Parting`, with their number in `value`.
    pub const PART: u64 = 14;
    pub const PART_YES: u64 = 15;
    pub const PART_NO: u64 = 16;
    /// The stand-in has served the latest of `value` writes, since the owner is away.
    pub const AWAY: u64 = 17;
    /// The sender's close waits for this offer, which is from now on as if `BUFFERED`.
    pub const BUFFER: u64 = 18;

    pub fn new(kind: u64, about: u64, value: u64) -> Self {
        Self { kind, about, value }
    }
}
