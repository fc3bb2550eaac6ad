//! The frames on a lane. The transport's message id says which; numbers are little-endian.
//!
//! | Id | Content |
//! |---|---|
//! | `TAG` | tag `u64`, payload: a whole tagged message |
//! | `SYNC` | tag `u64`, the sender's operation `u64`, payload: the same, to be answered by an ATS |
//! | `AM` | [`AmWord`], with `reply` a channel `u64`, header, payload: a whole active message |
//! | `FIRST` | [`Envelope`], keys, start of the body: any other message, or its RTS |
//! | `MORE` | more of the body. Bodies never interleave |
//! | `STREAM` | channel `u64`, bytes |
//! | `STREAM_END` | channel `u64`: no more bytes will come |
//! | `CALL`, `ANSWER` | like `AM`, always with the channel: the two halves of a call |
//! | `RTR` | [`Rtr`], keys: the receiver is ready for a payload |
//! | `DATA`, `BULK` | [`Data`], in `BULK` padded to 64 bytes, bytes: for an RTR or a get |
//! | `RANGE_REQUEST`, `RANGE_KEY` | [`RangeRequest`]; [`RangeKey`] and that transport's key |
//! | `PUT`, `GET`, `ATOMIC` | [`Place`] and bytes, [`Get`], [`Amo`] |
//! | `PUT_PART` | like `PUT`, for GPU memory: the next frame of that put follows |
//! | `NOTE` | [`Note`] |
//! | `WIREUP` | a piece of a wireup message |
//! | `MOVE` | [`Move`] |
//! | `SESSION` | [`Word`] `u64`, and its numbers `u64` |
//! | `PIECE` | part of a frame that was too long for this lane |
//!
//! The frames above `RTR` cost credit, and the others none.
//!
//! A body is an active message's header and then, except in an RTS, the payload. Keys let the peer
//! reach a buffer directly. They are empty, or an address `u64` and then for each rail its number
//! `u8`, the sender's interface `u8`, a length `u8` and that transport's key. With [`Envelope::EXPORTS`], the address is followed
//! by the export of GPU memory instead.

use smallvec::SmallVec;
use ucs::{Span, SpanMut};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

const _: () = assert!(cfg!(all(target_endian = "little", target_pointer_width = "64")));

pub const TAG: u8 = 0;
pub const AM: u8 = 1;
pub const FIRST: u8 = 2;
pub const MORE: u8 = 3;
pub const STREAM: u8 = 4;
pub const RTR: u8 = 5;
pub const DATA: u8 = 6;
pub const BULK: u8 = 7;
pub const PUT: u8 = 8;
pub const GET: u8 = 9;
pub const ATOMIC: u8 = 10;
pub const NOTE: u8 = 11;
pub const WIREUP: u8 = 12;
pub const SYNC: u8 = 13;
pub const RANGE_REQUEST: u8 = 14;
pub const RANGE_KEY: u8 = 15;
pub const MOVE: u8 = 16;
pub const PUT_PART: u8 = 17;
pub const CALL: u8 = 18;
pub const ANSWER: u8 = 19;
pub const STREAM_END: u8 = 20;
pub const SESSION: u8 = 21;
pub const PIECE: u8 = 22;

#[inline]
pub fn costs_credit(id: u8) -> bool {
    matches!(id, TAG | SYNC | AM | FIRST | MORE | STREAM | STREAM_END | CALL | ANSWER)
}

/// Whether a session counts such frames. The others are about the lanes themselves.
#[inline]
pub fn is_counted(id: u8) -> bool {
    !matches!(id, WIREUP | MOVE | SESSION)
}

/// The longest header of an active message.
pub const MAX_AM_HEADER: usize = 8192;
/// Where a `BULK` frame's bytes start: on a cache line, which large copies need to run at full speed.
pub const BULK_START: usize = 64;
/// The most bytes of keys. With an envelope they fit the 512 bytes that every lane can carry.
pub const MAX_KEYS: usize = 400;
/// The fewest bytes that a `RANGE_KEY` covers, unless they end their request.
pub const MIN_KEYED: usize = 4096;

/// What a peer has sent in breach of the protocol.
pub type Violation = &'static str;

#[inline]
pub fn read<T: FromBytes>(frame: Span<'_>) -> Result<(T, Span<'_>), Violation> {
    frame.read().ok_or("a frame that is too short")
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

/// What a message is for at its receiver. It is two scalars, and so stays in registers.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    mode: Mode,
    /// The tag, or an [`AmWord`] without the header's length.
    word: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Tag,
    TagSoon,
    TagSync,
    Stream,
    StreamEnd,
    Am,
    AmEager,
    AmRendezvous,
    Call,
    Answer,
}

/// What precedes the payload in a frame that holds a whole message.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub id: u8,
    pub word: u64,
    pub second: Option<u64>,
    pub header: Span<'a>,
}

impl Head<'_> {
    /// The bytes after the first word.
    #[inline]
    pub fn rest_len(&self) -> usize {
        self.second.map_or(0, |_| 8) + self.header.len()
    }

    /// Writes all of it, and gives the room for the payload.
    #[inline]
    pub fn write<'r>(&self, room: SpanMut<'r>) -> SpanMut<'r> {
        let room = match self.second {
            Some(second) => room.write(&[self.word, second]),
            None => room.write(&self.word),
        };
        if self.header.is_empty() { room } else { room.put(self.header) }
    }
}

impl Label {
    /// For the stream of the paired endpoint.
    pub const STREAM: Self = Self { mode: Mode::Stream, word: 0 };

    /// For the end of that stream. It has no payload.
    pub const STREAM_END: Self = Self { mode: Mode::StreamEnd, word: 0 };

    /// For a call of `method`. It travels as an active message does, with ids of its own.
    #[inline]
    pub fn call(method: u16) -> Self {
        Self { mode: Mode::Call, ..Self::am(method, true, None) }
    }

    /// For the answer to a call, likewise.
    #[inline]
    pub fn answer(outcome: u16) -> Self {
        Self { mode: Mode::Answer, ..Self::am(outcome, true, None) }
    }

    /// For a receive that takes this tag.
    #[inline]
    pub fn tag(tag: u64, ends: SendEnds) -> Self {
        let mode = match ends {
            SendEnds::WhenFree => Mode::Tag,
            SendEnds::Soon => Mode::TagSoon,
            SendEnds::WhenMatched => Mode::TagSync,
        };
        Self { mode, word: tag }
    }

    /// For the handler of `id`, which with `reply` is given an endpoint to reply on. `rendezvous`
    /// forces that protocol, or with `Some(false)` forbids it at any size.
    #[inline]
    pub fn am(id: u16, reply: bool, rendezvous: Option<bool>) -> Self {
        let mode = match rendezvous {
            None => Mode::Am,
            Some(false) => Mode::AmEager,
            Some(true) => Mode::AmRendezvous,
        };
        Self { mode, word: transmute!(AmWord { id, header_len: 0, reply: reply.into() }) }
    }

    /// When it ends, if it is a tagged send.
    #[inline]
    pub(crate) fn ends(self) -> Option<SendEnds> {
        match self.mode {
            Mode::Tag => Some(SendEnds::WhenFree),
            Mode::TagSoon => Some(SendEnds::Soon),
            Mode::TagSync => Some(SendEnds::WhenMatched),
            _ => None,
        }
    }

    /// The tag of a tagged message, and the id of an active one.
    pub(crate) fn names(self) -> (Option<u64>, Option<u16>) {
        let word: AmWord = transmute!(self.word);
        (self.ends().map(|_| self.word), self.is_am().then_some(word.id))
    }

    /// Whether the sender waits for the match.
    #[inline]
    pub(crate) fn is_sync(self) -> bool {
        self.mode == Mode::TagSync
    }

    #[inline]
    pub(crate) fn is_stream(self) -> bool {
        self.mode == Mode::Stream
    }

    #[inline]
    pub(crate) fn is_am(self) -> bool {
        matches!(
            self.mode,
            Mode::Am | Mode::AmEager | Mode::AmRendezvous | Mode::Call | Mode::Answer
        )
    }

    /// The protocol that the sender has chosen: true for rendezvous.
    #[inline]
    pub(crate) fn forced(self) -> Option<bool> {
        match self.mode {
            Mode::AmEager => Some(false),
            Mode::AmRendezvous => Some(true),
            _ => None,
        }
    }

    /// Whether such a message is done with once it has left in one frame.
    #[inline]
    pub(crate) fn is_plain(self, header: Span<'_>) -> bool {
        !self.is_sync() && self.forced() != Some(true) && header.len() <= MAX_AM_HEADER
    }

    /// `channel` is the receiver's for the endpoint, and `op` is named in the answer.
    #[inline]
    pub(crate) fn head(self, header: Span<'_>, channel: u64, op: u64) -> Head<'_> {
        let (id, word, second) = match self.mode {
            Mode::Tag | Mode::TagSoon => (TAG, self.word, None),
            Mode::TagSync => (SYNC, self.word, Some(op)),
            Mode::Stream => (STREAM, channel, None),
            Mode::StreamEnd => (STREAM_END, channel, None),
            Mode::Call | Mode::Answer => {
                let word = AmWord { header_len: header.len() as u16, ..transmute!(self.word) };
                let id = if self.mode == Mode::Call { CALL } else { ANSWER };
                (id, transmute!(word), Some(channel))
            }
            Mode::Am | Mode::AmEager | Mode::AmRendezvous => {
                let word = AmWord { header_len: header.len() as u16, ..transmute!(self.word) };
                (AM, transmute!(word), (word.reply != 0).then_some(channel))
            }
        };
        Head { id, word, second, header }
    }

    /// For a tagged or an active message that is not one frame.
    pub(crate) fn envelope(self, header_len: usize, len: usize, channel: u64) -> Envelope {
        let (word, flags, am_id) = match transmute!(self.word) {
            _ if !self.is_am() => (self.word, 0, 0),
            AmWord { id, reply: 0, .. } => (0, Envelope::ACTIVE, id),
            AmWord { id, .. } => match self.mode {
                Mode::Call => (channel, Envelope::ACTIVE | Envelope::CALL, id),
                Mode::Answer => (channel, Envelope::ACTIVE | Envelope::ANSWER, id),
                _ => (channel, Envelope::ACTIVE | Envelope::REPLY, id),
            },
        };
        let (len, header_len) = (len as u64, header_len as u16);
        Envelope { word, len, op: 0, flags, am_id, header_len, keys_len: 0 }
    }
}

/// Defines structures that are copied to and from frames as they are.
macro_rules! formats {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        $item
    )*};
}

formats! {
    pub struct AmWord {
        pub id: u16,
        pub header_len: u16,
        pub reply: u32,
    }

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
        pub keys_len: u16,
    }

    pub struct Rtr {
        pub send: u64,
        pub receive: u64,
        pub len: u64,
        /// With 0, pieces may come in any order. Otherwise they come in order, and none starts at
        /// or past this offset until a `WINDOW` note moves it.
        pub window: u64,
        /// With 1, the receiver sends an ATS once it has all, and the send waits for that.
        pub acks: u64,
    }

    pub struct Data {
        pub op: u64,
        pub offset: u64,
    }

    /// Asks for a range of a payload. It is answered in order on that rail, by keys and by data.
    pub struct RangeRequest {
        pub send: u64,
        pub receive: u64,
        pub offset: u64,
        pub len: u64,
        pub rail: u64,
    }

    pub struct RangeKey {
        pub receive: u64,
        pub offset: u64,
        pub len: u64,
        /// Of the byte at `offset`.
        pub address: u64,
        /// With 1, the bytes stay pinned until a `RANGE_ACK`.
        pub needs_ack: u64,
    }

    /// Names a region in its context, and proves the right to use it.
    pub struct RegionId {
        pub index: u64,
        pub secret: u64,
    }

    pub struct Place {
        pub region: RegionId,
        pub address: u64,
    }

    pub struct Get {
        pub place: Place,
        pub len: u64,
        /// What the first piece of the answer starts with.
        pub reply: Data,
    }

    pub struct Amo {
        pub place: Place,
        pub value: u64,
        pub compare: u64,
        /// The operation that waits for the old value, or 0.
        pub op: u64,
        pub code: u32,
        pub width: u32,
    }

    /// A small control message, mostly about an operation or a channel of the side that reads it.
    pub struct Note {
        pub kind: u64,
        pub about: u64,
        pub value: u64,
    }
}

impl Envelope {
    pub const ACTIVE: u16 = 1;
    /// Ready to send: the payload stays with the sender until the receiver acts.
    pub const RTS: u16 = 2;
    pub const REPLY: u16 = 4;
    /// The sender of this RTS may count on it to complete unreceived.
    pub const BUFFERED: u16 = 8;
    /// The sender of this RTS answers requests for ranges.
    pub const RANGES: u16 = 16;
    /// It has pinned the payload already, since other transfers of its own are under way.
    pub const EARLY: u16 = 32;
    /// Its payload is in GPU memory.
    pub const GPU: u16 = 64;
    /// A local receiver may map that. If there are no keys, it asks for the exports.
    pub const EXPORTS: u16 = 128;
    /// The active message is a call, or the answer to one.
    pub const CALL: u16 = 256;
    pub const ANSWER: u16 = 512;
    /// The payload of this RTS is one piece of host memory, so an RTR may have keys.
    pub const WHOLE: u16 = 1024;

    pub fn is(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub fn body_len(&self) -> usize {
        let payload = if self.is(Self::RTS) { 0 } else { self.len as usize };
        payload.saturating_add(self.header_len.into())
    }

    /// Whether it agrees with itself, and with a first part of the body of this length.
    pub fn is_sound(&self, first: usize) -> bool {
        first <= self.body_len()
            && self.len <= isize::MAX as u64
            && usize::from(self.header_len) <= if self.is(Self::ACTIVE) { MAX_AM_HEADER } else { 0 }
            && (self.op != 0 || !self.is(Self::RTS))
    }
}

impl Note {
    /// Ack to sender: the send was matched, and its payload is needed no more. A `value` other
    /// than 0 is the code with which the receiver has refused it.
    pub const ATS: u64 = 0;
    /// Ack to put: `value` bytes of the receive were written by puts on this lane.
    pub const ATP: u64 = 1;
    /// The sender cancels this RTS: with `value` 1, even if it has been claimed.
    pub const CANCEL: u64 = 2;
    /// Nobody had matched the RTS, and nobody will.
    pub const CANCELED: u64 = 3;
    /// `about` bytes more of credit. With `value` 1, long tagged payloads are to go by rendezvous.
    pub const CREDIT: u64 = 4;
    /// The sender has no credit, and more than messages that nobody asks for waits for some.
    pub const BLOCKED: u64 = 5;
    /// A server has accepted this channel.
    pub const OPEN: u64 = 6;
    /// The channel's other end is closed: with `value` 1, by force.
    pub const CLOSE: u64 = 7;
    /// The worker is being destroyed.
    pub const GOODBYE: u64 = 8;
    /// The answer to those two, which makes a TCP peer's kernel acknowledge them without delay.
    pub const NOTHING: u64 = 9;
    /// Answer when every earlier access on this lane is served. `about` is the sender's operation.
    pub const FLUSH: u64 = 10;
    /// That answer, with `value` 1 if a put or atomic was refused.
    pub const FLUSHED: u64 = 11;
    /// The atomic found `value`.
    pub const FETCHED: u64 = 12;
    /// The get or atomic was refused.
    pub const REFUSED: u64 = 13;
    /// The messages of `wireup::Disconnect`, with their number in `value`.
    pub const DISCONNECT: u64 = 14;
    pub const DISCONNECT_ACK: u64 = 15;
    pub const DISCONNECT_NAK: u64 = 16;
    /// The stand-in has served the latest of `value` writes, since the owner is away.
    pub const AWAY: u64 = 17;
    /// The sender's close waits for this RTS, which is from now on as if `BUFFERED`.
    pub const BUFFER: u64 = 18;
    /// The [window](Rtr::window) of this send now ends at `value`.
    pub const WINDOW: u64 = 19;
    /// The range of this send that ends at `value` has been read.
    pub const RANGE_ACK: u64 = 20;
    /// The receive `value` asks for the exports of this send, as a `RANGE_KEY` for each piece.
    pub const EXPORT: u64 = 21;
    /// The sender's receive `about` has read a payload that nothing but the connection vouches for.
    /// Or its put `about` lies ahead on this lane.
    pub const PING: u64 = 22;
    /// The answer: the connection has outlived that, and so has the send.
    pub const PONG: u64 = 23;
    /// The calls on this channel get no answer: its other end is closed, or with `value` 1 that
    /// worker takes no calls.
    pub const UNANSWERED: u64 = 24;

    pub fn new(kind: u64, about: u64, value: u64) -> Self {
        Self { kind, about, value }
    }
}

/// A step of a connection's move to other lanes.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Move {
    pub word: u32,
    /// The attempt of wireup that has made those lanes.
    pub attempt: u32,
}

impl Move {
    pub const ASK: u32 = 1;
    pub const NO: u32 = 2;
}

/// What the two sides of a session tell each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// The first frame on new lanes. For each rail: how many frames the sender has taken.
    Resume,
    /// The same numbers, later.
    Count,
    /// Asks for those.
    Ask,
    /// The same, unless more frames have come than the one number says.
    Idle,
    /// The sender hangs up, and will not call again.
    End,
}

impl Word {
    pub fn read(frame: Span<'_>) -> Result<(Self, SmallVec<[u64; 4]>), Violation> {
        let (word, mut rest) = read::<u64>(frame)?;
        let all = [Self::Resume, Self::Count, Self::Ask, Self::Idle, Self::End];
        let word = all.get(word as usize).filter(|_| rest.len() <= 8 * wireup::MAX_IFACES);
        let numbers = std::iter::from_fn(|| rest.read().map(|it| (it.0, rest = it.1).0));
        Ok((*word.ok_or("a word of no known kind")?, numbers.collect()))
    }
}
