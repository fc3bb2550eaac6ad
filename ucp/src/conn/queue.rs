//! What waits to leave on a connection, and in which order it does.

use std::collections::VecDeque;

use super::OpId;
use crate::{
    flow::{self, Part},
    wire::{Note, Rtr},
};

/// A sender that only posts looks for credit once in this many sends that have to wait for some.
const LOOK_EVERY: u32 = 64;

/// How an operation of the user's stands to credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// It costs credit. It is urgent if the receiver would take it without asking for it.
    Message { is_urgent: bool },
    /// It needs none, and passes the messages that wait for some.
    Access,
    /// It waits behind those messages, and lets accesses pass. It is urgent if it covers any.
    Flush { is_urgent: bool },
    /// It waits behind them, and lets nothing pass.
    Barrier,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub op: OpId,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// Messages that wait for credit, and the flushes behind them. They are older than `Ordered`.
    Starved,
    /// The user's other operations.
    Ordered,
    /// Transfers that the peer has agreed to, and answers to its accesses.
    Bulk,
}

#[derive(Default)]
pub(super) struct Queues {
    /// Frames that answer the peer. They leave first, and so never wait for the peer's answers.
    pub notes: VecDeque<Note>,
    pub rtrs: VecDeque<(Rtr, Vec<u8>)>,
    starved: VecDeque<Job>,
    ordered: VecDeque<Job>,
    bulk: VecDeque<OpId>,
    /// The user's youngest operation, which may have left since.
    last: Option<Job>,
    /// How many of the starved must leave before the last urgent one has.
    urgent: usize,
    /// Sends that were posted since none was starved.
    posts: u32,
}

impl Queues {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.notes.len() + self.rtrs.len() + self.bulk.len() == 0 && !self.has_jobs()
    }

    /// Whether any operation of the user's waits.
    #[inline]
    pub fn has_jobs(&self) -> bool {
        self.ordered.len() + self.starved.len() > 0
    }

    #[inline]
    pub fn has(&self, queue: Queue) -> bool {
        match queue {
            Queue::Starved => !self.starved.is_empty(),
            Queue::Ordered => !self.ordered.is_empty(),
            Queue::Bulk => !self.bulk.is_empty(),
        }
    }

    pub fn has_urgent(&self) -> bool {
        self.urgent > 0
    }

    /// How many answers wait for the peer to take them.
    pub fn answers(&self) -> usize {
        self.notes.len() + self.bulk.len()
    }

    #[inline]
    pub fn push_note(&mut self, note: Note) {
        self.notes.push_back(note);
    }

    pub fn push_rtr(&mut self, rtr: Rtr, keys: Vec<u8>) {
        self.rtrs.push_back((rtr, keys));
    }

    pub fn push_bulk(&mut self, op: OpId) {
        self.bulk.push_back(op);
    }

    /// Drops what rests on keys to the old lanes: the RTRs that have any, and these transfers.
    pub fn forget_keyed(&mut self, is_keyed: impl Fn(OpId) -> bool) {
        self.rtrs.retain(|(_, keys)| keys.is_empty());
        self.bulk.retain(|op| !is_keyed(*op));
    }

    /// Puts it first, but for older ones of its kind: a program waits for its oldest.
    pub fn resume_bulk(&mut self, op: OpId) {
        let is_older =
            |it: &&OpId| it.kind() == op.kind() && op.serial().wrapping_sub(it.serial()) as i32 > 0;
        self.bulk.insert(self.bulk.iter().take_while(is_older).count(), op);
    }

    #[inline]
    pub fn push(&mut self, job: Job) {
        self.ordered.push_back(job);
        self.last = Some(job);
    }

    #[inline]
    pub fn last(&self) -> Option<Job> {
        self.last
    }

    /// Takes over what was posted before there was a connection, and gives the operations.
    pub fn append(&mut self, mut other: Self) -> Vec<OpId> {
        self.notes.append(&mut other.notes);
        self.ordered.extend(&other.ordered);
        self.last = other.last.or(self.last);
        other.ordered.iter().map(|job| job.op).collect()
    }

    /// The operation of a queue whose turn it is. `part` is what the next frame of a message would
    /// be. Those that have to wait for credit are set aside, or dropped if they are not live.
    #[inline(always)]
    pub fn next(
        &mut self,
        queue: Queue,
        (credit, part): (&flow::Sender, Part),
        is_live: impl FnMut(OpId) -> bool,
    ) -> Option<OpId> {
        match queue {
            Queue::Bulk => self.bulk.front().copied(),
            Queue::Ordered if self.starved.is_empty() && credit.may_send(part) => {
                Some(self.ordered.front()?.op)
            }
            _ => self
                .has(queue)
                .then(|| self.next_under_pressure(queue, credit.may_send(part), is_live))?,
        }
    }

    #[inline(never)]
    fn next_under_pressure(
        &mut self,
        queue: Queue,
        has_credit: bool,
        mut is_live: impl FnMut(OpId) -> bool,
    ) -> Option<OpId> {
        loop {
            let (job, is_behind) = match queue {
                Queue::Starved => (*self.starved.front()?, false),
                _ => (*self.ordered.front()?, !self.starved.is_empty()),
            };
            let is_urgent = match job.class {
                Class::Message { is_urgent } if is_behind || !has_credit => is_urgent,
                Class::Flush { is_urgent } if is_behind => is_urgent,
                Class::Barrier if is_behind => true,
                _ => return Some(job.op),
            };
            if !is_live(job.op) {
                self.pop(queue);
                continue;
            } else if queue == Queue::Starved {
                return None;
            }
            self.starved.extend(self.ordered.pop_front_if(|job| job.class != Class::Barrier));
            self.urgent = if is_urgent { self.starved.len() } else { self.urgent };
            if job.class == Class::Barrier {
                return None;
            }
        }
    }

    #[inline]
    pub fn pop(&mut self, queue: Queue) {
        match queue {
            Queue::Bulk => drop(self.bulk.pop_front()),
            Queue::Ordered => drop(self.ordered.pop_front()),
            Queue::Starved => {
                self.starved.pop_front();
                self.urgent = self.urgent.saturating_sub(1);
                self.posts *= u32::from(!self.starved.is_empty());
            }
        }
    }

    /// Counts a send of the user's. True if it has to wait for credit, and should look for some.
    pub fn should_look_for_credit(&mut self) -> bool {
        self.posts = self.posts.wrapping_add(u32::from(!self.starved.is_empty()));
        !self.starved.is_empty() && self.posts % LOOK_EVERY == 1
    }

    /// Gives back the memory of the user's queues beyond `jobs` entries.
    #[inline]
    pub fn shrink_to(&mut self, jobs: usize) {
        self.ordered.shrink_to(jobs);
        self.starved.shrink_to(jobs);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MESSAGE: Class = Class::Message { is_urgent: false };
    const FLUSH: Class = Class::Flush { is_urgent: false };

    /// The order in which jobs leave: first without credit, and then with some.
    fn order(classes: &[Class], dead: u64) -> [Vec<u64>; 2] {
        let (mut queues, mut spent) = (Queues::default(), flow::Sender::default());
        spent.spend(1 << 20);
        for (number, &class) in (0..).zip(classes) {
            queues.push(Job { op: OpId(number), class });
        }
        [spent, flow::Sender::default()].map(|credit| {
            let mut left = Vec::new();
            for queue in [Queue::Starved, Queue::Ordered] {
                while let Some(op) = queues.next(queue, (&credit, Part::First), |it| it.0 != dead) {
                    queues.pop(queue);
                    left.push(op.0);
                }
            }
            left
        })
    }

    #[test]
    fn accesses_pass_messages_that_wait_for_credit_but_no_barrier() {
        let jobs = [MESSAGE, Class::Access, FLUSH, Class::Access, Class::Barrier, Class::Access];
        assert_eq!(order(&jobs, 99), [vec![1, 3], vec![0, 2, 4, 5]]);
        assert_eq!(
            order(&jobs, 0),
            [vec![1, 2, 3, 4, 5], vec![]],
            "a cancelled send holds up none"
        );
    }
}
