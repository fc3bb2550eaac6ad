//! What peers exchange, and the encodings that the device wants.
//!
//! A message is a send with immediate data and no header of ours. The immediate word is
//! little-endian:
//!
//! ```text
//!  31       30      29                        8 7                     0
//! | credit | grant | the receiver's endpoint   | message id, or grants |
//! ```
//!
//! A credit message is empty. Each of its grants lets the peer send another half window. Any other
//! message may carry one grant.

use std::time::Duration;

use ucs::{Error, Result, Status};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U32},
};

use crate::verbs::PortAddress;

/// The size of every receive buffer: 8 KiB of payload and a header.
pub(super) const BUFFER: usize = 8192 + 64;
pub(super) const CREDIT: u32 = 1 << 31;
pub(super) const GRANT: u32 = 1 << 30;
pub(super) const MAX_ENDPOINTS: usize = 1 << 22;
/// Queue pair and packet sequence numbers have 24 bits.
pub(super) const NUMBER_MASK: u32 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct EpAddress {
    pub qp: U32,
    pub first_psn: U32,
    pub index: U32,
    /// Messages that the peer may send before it has a grant. Even.
    pub window: U16,
    /// Reads and atomics that it serves at a time.
    pub reads: u8,
}

impl EpAddress {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let valid = |address: &Self| {
            (2..=NUMBER_MASK).contains(&address.qp.get())
                && address.first_psn.get() <= NUMBER_MASK
                && (address.index.get() as usize) < MAX_ENDPOINTS
                && address.window.get() >= 2
                && address.window.get().is_multiple_of(2)
        };
        Self::read_from_bytes(bytes).ok().filter(valid).ok_or_else(|| malformed("endpoint"))
    }
}

pub(super) fn port_address(bytes: &[u8]) -> Result<PortAddress> {
    PortAddress::read_from_bytes(bytes).map_err(|_| malformed("interface"))
}

#[cfg(feature = "internals")]
impl crate::internals::Parsers {
    /// Reads the addresses of two ports, and gives the distance between them and the second's MTU.
    pub fn port_distance(ours: &[u8], prefix: u32, theirs: &[u8]) -> Result<(u8, usize)> {
        let (ours, theirs) = (port_address(ours)?, port_address(theirs)?);
        Ok((ours.distance(prefix, &theirs)?, theirs.mtu()))
    }

    /// Reads the address of an endpoint, and gives its window.
    pub fn rc_window(address: &[u8]) -> Result<u16> {
        Ok(EpAddress::parse(address)?.window.get())
    }
}

fn malformed(what: &str) -> Error {
    Error::new(Status::InvalidParam, format!("the peer's rc_verbs {what} address is malformed"))
}

/// What a send request does. A failed completion keeps only `wr_id`, so that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    /// A copying put, which counts among the [writes](super::doubt).
    Put,
    /// An atomic without a token, which does too.
    Update,
    Write,
    Read,
    Atomic,
    Flush,
    /// Posted to a stopped queue pair. When it completes, everything before it has.
    Marker,
}

/// A request's place in its send queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    /// The low bits of its sequence number.
    pub sequence: u16,
    /// How many [writes](super::doubt) came before it.
    pub writes: u16,
}

impl Kind {
    /// The `wr_id` of a send request. It is odd; that of a receive is an aligned pointer.
    #[inline]
    pub fn id(self, ep: usize, Place { sequence, writes }: Place) -> u64 {
        let place = u64::from(sequence) << 48 | u64::from(writes) << 32;
        place | (ep as u64) << 8 | (self as u64) << 1 | 1
    }

    /// The kind, endpoint and place in a `wr_id`, or `None` for a receive.
    #[inline]
    pub fn of(id: u64) -> Option<(Self, usize, Place)> {
        use Kind::*;
        let kinds = [Send, Put, Update, Write, Read, Atomic, Flush, Marker];
        let kind = *kinds.get(usize::from(id as u8 >> 1))?;
        let place = Place { sequence: (id >> 48) as u16, writes: (id >> 32) as u16 };
        (id & 1 == 1).then_some((kind, id as u32 as usize >> 8, place))
    }

    #[inline]
    pub fn is_counted(self) -> bool {
        matches!(self, Self::Put | Self::Update)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send",
            Self::Put | Self::Write => "RDMA write",
            Self::Read => "RDMA read",
            Self::Update | Self::Atomic => "atomic",
            Self::Flush | Self::Marker => "flush",
        }
    }
}

/// The code of the shortest acknowledgement timeout, 4.096 us times 2^code, of at least `time`.
pub(super) fn timeout_code(time: Duration) -> u8 {
    const NEVER: u8 = 0;
    (1..32).find(|code| 4096 << code >= time.as_nanos()).unwrap_or(NEVER)
}

/// The code of the shortest receiver-not-ready wait of at least `time`. Waits run from 10 us
/// through 20, 30, 40, 60, 80 and so on, and code 0 is the longest.
pub(super) fn rnr_code(time: Duration) -> u8 {
    let wait_us =
        |code: u8| if code == 1 { 10 } else { (20 + 10 * u128::from(code % 2)) << (code / 2 - 1) };
    (1..32).find(|&code| wait_us(code) >= time.as_micros()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_round_up_to_the_codes_of_the_specification() {
        let us = Duration::from_micros;
        assert_eq!([0, 67_108, 67_109, 1_000_000].map(|t| timeout_code(us(t))), [1, 14, 15, 18]);
        assert_eq!(timeout_code(Duration::MAX), 0);
        let waits = [0, 10, 30, 640, 1000, 491_520, 491_521];
        assert_eq!(waits.map(|t| rnr_code(us(t))), [1, 1, 3, 12, 14, 31, 0]);
    }

    #[test]
    fn request_ids_keep_their_parts() {
        let place = Place { sequence: u16::MAX, writes: 0x8001 };
        let id = Kind::Marker.id(MAX_ENDPOINTS - 1, place);
        assert_eq!(Kind::of(id), Some((Kind::Marker, MAX_ENDPOINTS - 1, place)));
        assert_eq!(Kind::of(0x7f00_0000_1000), None);
    }

    #[test]
    fn addresses_out_of_range_are_refused() {
        let good = EpAddress {
            qp: 9.into(),
            first_psn: 1.into(),
            index: 0.into(),
            window: 2.into(),
            reads: 1,
        };
        assert!(EpAddress::parse(good.as_bytes()).is_ok());
        assert!(EpAddress::parse(&good.as_bytes()[1..]).is_err());
        for bad in [
            EpAddress { qp: 1.into(), ..good },
            EpAddress { first_psn: (1 << 24).into(), ..good },
            EpAddress { index: (1 << 22).into(), ..good },
            EpAddress { window: 0.into(), ..good },
            EpAddress { window: 3.into(), ..good },
        ] {
            assert!(EpAddress::parse(bad.as_bytes()).is_err(), "{bad:?}");
        }
    }
}
