//! What the schedules have reached, as seen on the network. No worker's own word counts for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    ops::AddAssign,
};

use crate::net::{Packet, Port, Shape};

const NOTE: u8 = 11;
pub const WIREUP: u8 = 12;
pub const MOVE: u8 = 16;
pub const SESSION: u8 = 21;
pub const PIECE: u8 = 22;
/// The notes of a close, a goodbye, and a disconnect with its answers.
const PARTINGS: [u8; 5] = [7, 8, 14, 15, 16];
/// Shorter frames are often alike.
const DISTINCT: usize = 32;

pub fn is_parting(packet: &Packet) -> bool {
    matches!(packet, Packet::Message(NOTE, bytes, _) if PARTINGS.contains(&bytes[0]))
}

macro_rules! classes {
    ($($class:ident $words:literal,)*) => {
        #[derive(Clone, Copy)]
        pub enum Class { $($class,)* }
        const WORDS: &[&str] = &[$($words,)*];
    };
}

classes! {
    CutSchedules "schedules with a cut",
    StrictSchedules "schedules in which nothing had an excuse to fail",
    Cuts "cuts",
    CutsInWireup "cuts in wireup",
    CutsInRecovery "cuts in recovery",
    CutsInReplay "cuts in a replay",
    CutsInMove "cuts in a planned move",
    CutsInParting "cuts in a close or a disconnect",
    TornPuts "puts torn",
    TornGets "gets torn",
    LostAcks "acknowledgements lost",
    LostAtHost "messages lost at their host",
    DevicesDown "devices down",
    DevicesSilent "devices silent",
    AddressChanges "address changes",
    WritesLost "severs with writes lost",
    WritesInDoubt "severs with landed writes in doubt",
    UnknownAtomics "reports of an atomic with an unknown outcome",
    Resumes "resumes",
    Replayed "lost frames sent again",
    Pieces "pieces",
    Failovers "moves to another device or transport",
    Failbacks "moves back",
    Rehomings "planned moves between datagrams and queue pairs",
    Deaths "deaths",
}

/// How often each class of event has come about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts([usize; WORDS.len()]);

impl Counts {
    /// A class that never has.
    pub fn missing(&self) -> Option<&'static str> {
        self.0.iter().position(|count| *count == 0).map(|class| WORDS[class])
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().zip(WORDS).try_for_each(|(count, words)| writeln!(f, "{count:>10} {words}"))
    }
}

/// What has passed between two workers.
#[derive(Default)]
struct Pair {
    /// The ports of the first and of the latest resume, at the worker with the lower id.
    lanes: Option<[(Shape, u8); 2]>,
    /// Since the latest, a link has been cut, or a move has been asked for.
    is_recovering: bool,
    is_moving: bool,
}

#[derive(Default)]
pub struct Coverage {
    pub counts: Counts,
    pairs: BTreeMap<[u64; 2], Pair>,
    /// The starts of the frames that were sent and did not arrive.
    lost: BTreeSet<[u8; DISTINCT]>,
}

fn start(kind: u8, bytes: &[u8]) -> Option<&[u8; DISTINCT]> {
    bytes.first_chunk().filter(|_| !matches!(kind, WIREUP | SESSION))
}

impl Coverage {
    pub fn count(&mut self, class: Class) {
        self.count_if(class, true);
    }

    pub fn count_if(&mut self, class: Class, has_happened: bool) {
        self.counts.0[class as usize] += usize::from(has_happened);
    }

    pub fn has_had(&self, class: Class) -> bool {
        self.counts.0[class as usize] > 0
    }

    fn pair(&mut self, a: &Port, b: &Port) -> &mut Pair {
        self.pairs.entry([a.worker.min(b.worker), a.worker.max(b.worker)]).or_default()
    }

    /// A link between two ports is cut while these packets are on it.
    pub fn on_cut<'a>(&mut self, a: &Port, b: &Port, flying: impl Iterator<Item = &'a Packet>) {
        let pair = self.pair(a, b);
        let was_recovering = std::mem::replace(&mut pair.is_recovering, true);
        let (mut in_wireup, mut in_replay, mut in_move, mut in_parting) =
            (false, false, pair.is_moving, false);
        for packet in flying {
            let Packet::Message(kind, bytes, _) = packet else { continue };
            in_wireup |= *kind == WIREUP;
            in_replay |=
                *kind == PIECE || start(*kind, bytes).is_some_and(|it| self.lost.contains(it));
            in_move |= *kind == MOVE;
            in_parting |= is_parting(packet);
        }
        self.count_if(Class::CutSchedules, !self.has_had(Class::Cuts));
        self.count(Class::Cuts);
        self.count_if(Class::CutsInWireup, in_wireup);
        self.count_if(Class::CutsInRecovery, was_recovering);
        self.count_if(Class::CutsInReplay, in_replay);
        self.count_if(Class::CutsInMove, in_move);
        self.count_if(Class::CutsInParting, in_parting);
    }

    pub fn on_lost(&mut self, packet: &Packet) {
        if let Packet::Message(kind, bytes, _) = packet {
            self.lost.extend(start(*kind, bytes));
        }
    }

    pub fn on_severed(&mut self, in_doubt: usize, landed: usize) {
        self.count_if(Class::WritesLost, in_doubt > landed);
        self.count_if(Class::WritesInDoubt, landed > 0);
    }

    /// A frame has arrived.
    pub fn on_frame(&mut self, from: &Port, to: &Port, kind: u8, bytes: &[u8]) {
        let was_lost = start(kind, bytes).is_some_and(|it| self.lost.remove(it));
        self.count_if(Class::Replayed, was_lost);
        self.count_if(Class::Pieces, kind == PIECE);
        if kind == MOVE {
            self.pair(from, to).is_moving = true;
        } else if kind == SESSION && bytes.starts_with(&[0; 8]) && from.worker < to.worker {
            self.on_resume(from, to);
        }
    }

    fn on_resume(&mut self, from: &Port, to: &Port) {
        let lane = (from.shape, from.device);
        let Pair { lanes, is_recovering, is_moving } = std::mem::take(self.pair(from, to));
        let [home, last] = lanes.unwrap_or([lane; 2]);
        let is_rehoming = is_moving
            && last == home
            && matches!(
                [last.0, lane.0],
                [Shape::Nic, Shape::Datagram] | [Shape::Datagram, Shape::Nic]
            );
        self.pair(from, to).lanes = Some([if is_rehoming { lane } else { home }, lane]);
        self.count_if(Class::Resumes, is_recovering && lanes.is_some());
        self.count_if(Class::Failovers, lane != last && !is_moving);
        self.count_if(Class::Failbacks, lane != last && lane == home && is_moving);
        self.count_if(Class::Rehomings, is_rehoming);
    }
}
