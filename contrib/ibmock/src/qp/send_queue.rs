//! Posted sends, and how far each has come.

use super::Data;
use crate::abi::Handle;
use crate::cq::Failure;
use crate::model::Stage;
use crate::wire::Header;
use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

pub struct Work {
    pub wr_id: u64,
    /// Of the next fragment. Its `attempt` is 0 until the first one leaves.
    pub header: Header,
    pub node: u16,
    pub ah: Handle,
    pub data: Data,
    pub signaled: bool,
    pub fenced: bool,
    /// Of the buffers when they were posted.
    pub fingerprint: Option<u64>,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    /// The dice have been thrown for it.
    pub judged: bool,
    pub stage: Stage,
    pub lost: bool,
    pub doubled: bool,
    pub not_ready: u32,
    pub unanswered: u32,
    pub outcome: Option<Result<(), Failure>>,
}

pub struct Held {
    pub serial: u64,
    pub overtakers: u64,
    pub until: Instant,
}

#[derive(Default)]
pub struct SendQueue {
    /// Unfinished work, and finished work behind it. The first has the serial number `head`.
    pub work: VecDeque<Work>,
    pub head: u64,
    /// What is left to send, in order.
    pub ready: VecDeque<u64>,
    /// Datagrams held back, and SRD requests waiting for another try.
    pub reordered: Vec<Held>,
    pub retries: BTreeSet<(Instant, u64)>,
    /// When RC tries again.
    pub resume: Option<Instant>,
    /// Slots that no polled completion has given back.
    pub used: u32,
    /// The ids of finished unsignalled requests, whose slots go with the next completion.
    pub unreported: Vec<u64>,
    /// Nodes that have ever answered.
    pub answered: BTreeSet<u16>,
}

impl SendQueue {
    pub fn release(&mut self, slots: u32) {
        self.used = self.used.saturating_sub(slots);
    }

    pub fn unfinished(&mut self, serial: u64) -> Option<&mut Work> {
        self.work
            .get_mut(serial.checked_sub(self.head)? as usize)
            .filter(|work| work.progress.outcome.is_none())
    }

    /// Sends one SRD request again from its start.
    pub fn retry(&mut self, serial: u64, time: Instant) {
        self.unfinished(serial).into_iter().for_each(Work::restart);
        self.ready.retain(|&other| other != serial);
        self.retries.insert((time, serial));
    }

    pub fn serials(&self, wanted: impl Fn(&Work) -> bool) -> Vec<u64> {
        self.work
            .iter()
            .filter(|work| work.progress.outcome.is_none() && wanted(work))
            .map(|work| work.header.serial)
            .collect()
    }
}

impl Work {
    pub fn restart(&mut self) {
        (self.header.attempt, self.header.offset) = (0, 0);
    }
}
