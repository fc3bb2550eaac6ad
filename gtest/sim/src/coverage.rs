//! What the schedules have reached, as seen on the network. No worker's own word counts for it.

use std::{collections::BTreeMap, fmt, ops::AddAssign};

use crate::net::{Packet, Port, Shape};

pub const WIREUP: u8 = 12;
pub const MOVE: u8 = 16;
pub const SESSION: u8 = 21;
pub const PIECE: u8 = 22;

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
    TornPuts "puts torn",
    TornGets "gets torn",
    LostAcks "acknowledgements lost",
    LostAtHost "messages lost at their host",
    DevicesDown "devices down",
    DevicesSilent "devices silent",
    AddressChanges "address changes",
    WritesLost "severs with writes lost",
    WritesInDoubt "severs with landed writes in doubt",
    Resumes "resumes",
    Pieces "pieces",
    Moves "moves",
    Failbacks "moves back",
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

/// What has passed from one worker to another.
#[derive(Default)]
struct Direction {
    /// The ports of its first and of its latest resume.
    lanes: Option<[(Shape, u8); 2]>,
    /// A link has been cut since the latest.
    is_recovering: bool,
}

#[derive(Default)]
pub struct Coverage {
    pub counts: Counts,
    directions: BTreeMap<[u64; 2], Direction>,
}

impl Coverage {
    pub fn count(&mut self, class: Class) {
        self.counts.0[class as usize] += 1;
    }

    pub fn has_had(&self, class: Class) -> bool {
        self.counts.0[class as usize] > 0
    }

    pub fn count_if(&mut self, class: Class, has_happened: bool) {
        self.counts.0[class as usize] += usize::from(has_happened);
    }

    /// `next` was about to go `from` one port `to` the other.
    pub fn on_cut(&mut self, from: &Port, to: &Port, next: Option<&Packet>) {
        let mut was_recovering = false;
        for pair in [[from.worker, to.worker], [to.worker, from.worker]] {
            let direction = self.directions.entry(pair).or_default();
            was_recovering |= std::mem::replace(&mut direction.is_recovering, true);
        }
        let is_wireup = matches!(next, Some(Packet::Message(WIREUP, ..)));
        self.count_if(Class::CutSchedules, !self.has_had(Class::Cuts));
        self.count(Class::Cuts);
        self.count_if(Class::CutsInWireup, is_wireup);
        self.count_if(Class::CutsInRecovery, was_recovering);
    }

    pub fn on_severed(&mut self, in_doubt: usize, landed: usize) {
        self.count_if(Class::WritesLost, in_doubt > landed);
        self.count_if(Class::WritesInDoubt, landed > 0);
    }

    pub fn on_frame(&mut self, from: &Port, to: &Port, kind: u8, _bytes: &[u8]) {
        self.count_if(Class::Pieces, kind == PIECE);
        if kind != SESSION {
            return;
        }
        let direction = self.directions.entry([from.worker, to.worker]).or_default();
        let lane = (from.shape, from.device);
        let [first, last] = *direction.lanes.get_or_insert([lane; 2]);
        direction.lanes = Some([first, lane]);
        let was_recovering = std::mem::take(&mut direction.is_recovering);
        self.count_if(Class::Resumes, was_recovering);
        self.count_if(Class::Moves, lane != last);
        self.count_if(Class::Failbacks, lane != last && lane == first);
    }
}
