//! What tags mean: how the MPIs lay theirs out, and which receive a message nearly matches.

use std::fmt;

use serde::Serialize;
use ucp::status::{Hex, Request, Unmatched, Worker};

use super::process::Process;

/// The `tag_sender_mask` of Open MPI's point-to-point layer. Its other workers have other tags.
const OPEN_MPI: u64 = 0x8000_00ff_ffff_ffff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Unknown,
    /// tag 24 | source 20 | communicator 20. The tags of collectives are negative.
    OpenMpi,
    /// context 16 | source 16 | flags 4 | tag 28. The contexts of collectives are odd.
    Mpich,
}

/// A tag as an MPI program sees it. `None` is any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Envelope {
    /// The sender's rank in the communicator.
    pub source: Option<u32>,
    pub tag: Option<i32>,
    /// The MPI's own number for it. That of `MPI_COMM_WORLD` is 0.
    pub communicator: u32,
    pub is_collective: bool,
}

impl Layout {
    pub fn of(process: &Process, worker: &Worker) -> Self {
        match worker.tag_sender_mask {
            Some(Hex(OPEN_MPI)) => Self::OpenMpi,
            None if process.has_mpich => Self::Mpich,
            _ => Self::Unknown,
        }
    }

    /// Reads the tag of a message, or with a `mask` that of a receive.
    pub fn read(self, tag: Option<Hex>, mask: Option<Hex>) -> Option<Envelope> {
        let (Hex(word), wanted) = (tag?, mask.map_or(u64::MAX, |it| it.0));
        let bits = |shift: u32, width: u32| {
            let all = (1 << width) - 1;
            (wanted >> shift & all == all).then_some((word >> shift & all) as u32)
        };
        match self {
            Self::OpenMpi => Some(Envelope {
                source: bits(20, 20),
                tag: bits(40, 24).map(|it| (it << 8) as i32 >> 8),
                communicator: bits(0, 20)?,
                is_collective: word >> 63 == 1,
            }),
            Self::Mpich => Some(Envelope {
                source: bits(32, 16),
                tag: bits(0, 28).map(|it| it as i32),
                communicator: bits(48, 16)? & !1,
                is_collective: word >> 48 & 1 == 1,
            }),
            Self::Unknown => None,
        }
    }
}

impl Envelope {
    /// The parts in which a message is not what this receive takes.
    fn differences(&self, message: &Self) -> Vec<&'static str> {
        let is_other_tag = self.tag.is_some_and(|it| Some(it) != message.tag);
        let parts = [
            ("source", self.source.is_some_and(|it| Some(it) != message.source)),
            ("tag", is_other_tag || self.is_collective != message.is_collective),
            ("communicator", self.communicator != message.communicator),
        ];
        parts.into_iter().filter(|it| it.1).map(|it| it.0).collect()
    }
}

/// All but the source.
impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tag {
            _ if self.is_collective => write!(f, "a collective")?,
            Some(tag) => write!(f, "tag {tag}")?,
            None => write!(f, "any tag")?,
        }
        match self.communicator {
            0 => write!(f, " in MPI_COMM_WORLD"),
            number => write!(f, " in communicator {number}"),
        }
    }
}

/// A receive that a message nearly matches.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct NearMatch {
    /// Its place among the worker's requests.
    pub request: usize,
    pub differs_in: String,
}

/// Under an MPI, a receive that differs in one part of the envelope. Otherwise the nearest that
/// differs in two bits, or only within 16 that lie together.
pub fn nearest(layout: Layout, message: &Unmatched, requests: &[Request]) -> Option<NearMatch> {
    let (tag, envelope) = (message.tag?.0, layout.read(message.tag, None));
    let distance = |(request, it): (usize, &Request)| {
        let wrong = (it.tag?.0 ^ tag) & it.mask?.0;
        let differs_in = match layout.read(it.tag, it.mask).zip(envelope) {
            // A collective's later rounds often come early.
            Some((wanted, got)) if wanted.is_collective && got.is_collective => return None,
            Some((wanted, got)) => match wanted.differences(&got)[..] {
                [part] => format!("its {part}"),
                _ => return None,
            },
            None if wrong == 0 => return None,
            None if wrong.count_ones() <= 2 || wrong >> wrong.trailing_zeros() < 1 << 16 => {
                format!("the bits {wrong:#x}")
            }
            None => return None,
        };
        // The right sender with the wrong tag is the likelier slip.
        Some(((differs_in == "its source", wrong.count_ones()), NearMatch { request, differs_in }))
    };
    requests.iter().enumerate().filter_map(distance).min_by_key(|it| it.0).map(|it| it.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bits in which MPICH flags errors.
    const MPICH_ERRORS: u64 = 3 << 29;

    fn read(layout: Layout, tag: u64, mask: u64) -> (Option<u32>, String) {
        let envelope = layout.read(Some(Hex(tag)), Some(Hex(mask))).unwrap();
        (envelope.source, envelope.to_string())
    }

    #[test]
    fn both_layouts_give_source_tag_and_communicator() {
        use Layout::{Mpich, OpenMpi};
        for (layout, tag, mask, source, rest) in [
            (OpenMpi, 0x0000_0700_0050_0000, u64::MAX, Some(5), "tag 7 in MPI_COMM_WORLD"),
            (
                OpenMpi,
                0x0000_00ff_fff0_0003,
                0x8000_0000_000f_ffff,
                None,
                "any tag in communicator 3",
            ),
            (OpenMpi, 0xffff_f000_0010_0000, u64::MAX, Some(1), "a collective in MPI_COMM_WORLD"),
            (Mpich, 0x0000_0005_0000_0007, !MPICH_ERRORS, Some(5), "tag 7 in MPI_COMM_WORLD"),
            (
                Mpich,
                0x0030_0000_0000_0000,
                0xffff_0000_9000_0000,
                None,
                "any tag in communicator 48",
            ),
            (
                Mpich,
                0x0001_0001_0000_0001,
                !MPICH_ERRORS,
                Some(1),
                "a collective in MPI_COMM_WORLD",
            ),
        ] {
            assert_eq!(read(layout, tag, mask), (source, rest.into()));
        }
        assert_eq!(Mpich.read(Some(Hex(1)), Some(Hex(0xff))), None);
    }

    #[test]
    fn a_message_nearly_matches_the_receive_that_differs_least() {
        let near = |layout, tag, wanted: &[u64]| {
            let (mask, message) =
                (Some(Hex(!0)), Unmatched { tag: Some(Hex(tag)), ..<_>::default() });
            let receive = |tag: &u64| Request { tag: Some(Hex(*tag)), mask, ..Request::default() };
            let found = nearest(layout, &message, &Vec::from_iter(wanted.iter().map(receive)));
            found.map(|it| (it.request, it.differs_in))
        };
        assert_eq!(near(Layout::Unknown, 8, &[7, 9]), Some((1, "the bits 0x1".into())));
        assert_eq!(near(Layout::Unknown, 8, &[0xdead_beef_0000]), None);
        let open_mpi = |tag: u64, source: u64| tag << 40 | source << 20;
        let wanted = [open_mpi(8, 3), open_mpi(7, 1)];
        assert_eq!(near(Layout::OpenMpi, open_mpi(8, 1), &wanted), Some((1, "its tag".into())));
        assert_eq!(near(Layout::OpenMpi, open_mpi(9, 2), &wanted), None);
    }
}
