//! What travels on a socket after the greetings: little-endian words, and payloads.
//!
//! ```text
//! head:     | kind: u8 | detail: u8 | len: u48 |
//!
//! Message   head (detail: id)                                 len bytes
//! Put       head, key, address                                len bytes
//! Get       head, key, address
//! Atomic    head (detail: op, 0x10 if 64-bit, 0x20 to fetch), key, address, value, compare
//! Flush     head
//! Ping      head
//! Data      head                                              len bytes
//! Reply     head (detail: 1 if refused), value
//! Padding   head                                              len bytes, at most 255
//! ```
//!
//! A get, a fetching atomic and a flush each get one `Reply`, in order, so requests need no ids.
//! `Data` precedes the reply to a get. A `Ping` asks only the kernel to acknowledge at once.

use smallvec::{SmallVec, smallvec};

use crate::{Atomic, AtomicOp, Remote, Width};

/// The longest message: 256 KiB of the user's bytes and the headers of the layers above.
pub(super) const MAX_MESSAGE: usize = (256 << 10) + 128;
pub(super) const MAX_LEN: usize = (1 << 48) - 1;
/// Gets up to this size are answered with a copy. Longer ones are read as the socket takes them.
pub(super) const MAX_COPIED_GET: usize = 8 << 10;
/// How many requests may wait for their replies.
pub(super) const MAX_AWAITED: usize = 128;
/// Where the byte that refuses lies in a `Reply`.
pub(super) const REFUSED_AT: usize = 1;

/// Registered memory at the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub key: u64,
    pub address: u64,
    pub len: usize,
}

impl Extent {
    pub fn new(remote: Remote<'_>, len: usize) -> Self {
        Self { key: remote.key.words[0], address: remote.address, len }
    }

    pub fn advance(&mut self, count: usize) {
        self.address = self.address.wrapping_add(count as u64);
        self.len -= count;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    Message { id: u8, len: usize },
    Put(Extent),
    Get(Extent),
    Atomic { key: u64, address: u64, atomic: Atomic, fetch: bool },
    Flush,
    Ping,
    Data(usize),
    Reply(Option<u64>),
    Padding(u8),
}

/// Bytes that no version of the peer would send.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Malformed(pub &'static str);

impl Frame {
    #[inline(always)]
    pub fn words(self) -> SmallVec<[u64; 5]> {
        let head =
            |kind: u64, detail: u8, len: usize| kind | u64::from(detail) << 8 | (len as u64) << 16;
        match self {
            Self::Message { id, len } => smallvec![head(1, id, len)],
            Self::Put(to) => smallvec![head(2, 0, to.len), to.key, to.address],
            Self::Get(from) => smallvec![head(3, 0, from.len), from.key, from.address],
            Self::Atomic { key, address, atomic: Atomic { op, width, value, compare }, fetch } => {
                let detail = op as u8 | u8::from(width == Width::U64) << 4 | u8::from(fetch) << 5;
                smallvec![head(4, detail, 0), key, address, value, compare]
            }
            Self::Flush => smallvec![head(5, 0, 0)],
            Self::Ping => smallvec![head(6, 0, 0)],
            Self::Data(len) => smallvec![head(7, 0, len)],
            Self::Reply(value) => smallvec![head(8, value.is_none().into(), 0), value.unwrap_or(0)],
            Self::Padding(len) => smallvec![head(9, 0, len.into())],
        }
    }

    /// The frame at the front and the size of its words and padding, once they are all there.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Malformed> {
        let words = bytes.as_chunks::<8>().0;
        let word = |index: usize| u64::from_le_bytes(words[index]);
        let Some(&[kind, detail, ..]) = words.first() else { return Ok(None) };
        let len = (word(0) >> 16) as usize;
        let count = match kind {
            1 if len <= MAX_MESSAGE => return Ok(Some((Self::Message { id: detail, len }, 8))),
            1 => return Err(Malformed("a message that is too long")),
            9 => {
                let len = len as u8;
                let size = 8 + usize::from(len);
                return Ok((bytes.len() >= size).then_some((Self::Padding(len), size)));
            }
            2 | 3 => 3,
            4 => 5,
            5..=7 => 1,
            8 => 2,
            _ => return Err(Malformed("an unknown kind of frame")),
        };
        if words.len() < count {
            return Ok(None);
        }
        let frame = match kind {
            2 => Self::Put(Extent { key: word(1), address: word(2), len }),
            3 => Self::Get(Extent { key: word(1), address: word(2), len }),
            4 => {
                let op = AtomicOp::ALL.get(usize::from(detail & 0xf));
                let op = *op.ok_or(Malformed("an unknown atomic"))?;
                let width = if detail & 0x10 != 0 { Width::U64 } else { Width::U32 };
                let atomic = Atomic { op, width, value: word(3), compare: word(4) };
                Self::Atomic { key: word(1), address: word(2), atomic, fetch: detail & 0x20 != 0 }
            }
            5 => Self::Flush,
            6 => Self::Ping,
            7 => Self::Data(len),
            _ => Self::Reply((detail == 0).then(|| word(1))),
        };
        Ok(Some((frame, count * 8)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bytes(frame: Frame) -> Vec<u8> {
        frame.words().into_iter().flat_map(u64::to_le_bytes).collect()
    }

    proptest! {
        #[test]
        fn frames_survive_the_wire(key: u64, address: u64, value: u64, id: u8, fetch: bool,
                                   len in 0..=MAX_LEN, op in 0..6_usize) {
            let extent = Extent { key, address, len };
            let width = if id % 2 == 0 { Width::U32 } else { Width::U64 };
            let atomic = Atomic { op: AtomicOp::ALL[op], width, value, compare: !value };
            for frame in [
                Frame::Message { id, len: len % (MAX_MESSAGE + 1) },
                Frame::Put(extent),
                Frame::Get(extent),
                Frame::Atomic { key, address, atomic, fetch },
                Frame::Flush,
                Frame::Ping,
                Frame::Data(len),
                Frame::Reply(fetch.then_some(value)),
            ] {
                let bytes = bytes(frame);
                prop_assert_eq!(Frame::parse(&bytes), Ok(Some((frame, bytes.len()))));
                prop_assert_eq!(Frame::parse(&bytes[..bytes.len() - 1]), Ok(None));
            }
        }

        #[test]
        fn any_bytes_parse_within_bounds(kind in 0..10_u8, rest in prop::collection::vec(any::<u8>(), 0..48)) {
            let bytes = [&[kind][..], &rest].concat();
            if let Ok(Some((frame, size))) = Frame::parse(&bytes) {
                prop_assert!(size <= bytes.len());
                let too_long = matches!(frame, Frame::Message { len, .. } if len > MAX_MESSAGE);
                prop_assert!(!too_long);
            }
        }
    }
}
