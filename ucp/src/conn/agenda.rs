//! What the worker has to do soon, or by some time.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use ucs::{Clock, Error, Key, engine::Alarm};
use wireup::Link;

use super::OpId;
use crate::wire::Move;

/// Work that needs a transport, or a part above the one in which it arose.
pub enum Task {
    Connected(Link),
    /// A frame on a link that no connection has yet.
    Frame(Link, u8, Vec<u8>),
    /// All the gets of a rendezvous receive have ended.
    Fetched(OpId),
    /// There are copies between GPUs to poll for.
    Copying,
    /// A payload has been fetched that no receive has yet.
    Prefetched,
    /// The last operation of a closing endpoint has ended.
    Drained(Key),
    /// So has the flush behind them.
    Flushed(Key, Option<Error>),
    /// The last operation of a connection that may be unused has ended.
    Idle(Key),
    /// A connection that is [watched](super::Conn::watch) has received another lump.
    Busy(Key),
    /// A busy peer needs the paired lanes of an idle one.
    MakeRoom(Key),
    /// The peer has taken a step of a move.
    Move(Key, Move),
    /// The connection does not move after all.
    Stay(Key),
    /// The connection's old lanes are drained, and it moves now.
    Switch(Key),
    /// A token has failed, and so will one of the connection's links.
    Stranded(Key, Error),
    /// The connection must end.
    End(Key, Error),
}

#[derive(Clone, Copy, Debug)]
pub enum Due {
    /// The endpoint fails unless it is connected.
    Connect(Key),
    /// The connection's peer is called again.
    Call(Key),
    /// The connection tries for its first lanes.
    Return(Key),
    /// Idle connections give back the memory of their logs.
    Sweep,
    /// The endpoint's close is forced.
    Close(Key),
    /// The peer is asked to buffer the messages that hold up the endpoint's close.
    Linger(Key),
    /// The stand-in may tell the connection's peer again that the owner is away.
    Absence(Key),
    /// The connection ends, since its peer has said goodbye.
    Goodbye(Key),
    /// The flush fails.
    Flush(OpId),
    /// Paired connections may have been idle for long enough to make room.
    Room,
    /// A limit of flow control gives way, unless something has moved.
    Stall,
    /// A budget that nobody waits behind is looked at again.
    Patrol,
    /// The owner is reminded.
    Reminder,
    /// An owner that has asked for it is woken, whether or not there is work.
    Wakeup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(Duration, u64);

pub struct Agenda {
    tasks: VecDeque<Task>,
    /// Links that have failed. What they and their neighbours still hold comes first.
    lost: VecDeque<(Link, Error)>,
    deadlines: BTreeMap<Deadline, (Due, Duration)>,
    count: u64,
    alarm: Alarm,
    clock: Clock,
}

impl Agenda {
    pub(super) fn new(alarm: Alarm, clock: Clock) -> Self {
        let (tasks, lost, deadlines) = Default::default();
        Self { tasks, lost, deadlines, count: 0, alarm, clock }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty() && self.lost.is_empty()
    }

    pub(super) fn push(&mut self, task: Task) {
        self.tasks.push_back(task);
    }

    pub fn push_first(&mut self, task: Task) {
        self.tasks.push_front(task);
    }

    pub fn next_task(&mut self) -> Option<Task> {
        self.tasks.pop_front()
    }

    pub(super) fn lose(&mut self, link: Link, error: Error) {
        self.lost.push_back((link, error));
    }

    /// The links whose loss has yet to be dealt with, oldest first.
    pub fn lost(&self) -> impl Iterator<Item = Link> {
        self.lost.iter().map(|(link, _)| *link)
    }

    pub fn losses(&self) -> impl Iterator<Item = (Link, &Error)> {
        self.lost.iter().map(|(link, error)| (*link, error))
    }

    /// Takes the oldest loss, if it is still that of `link`.
    pub fn take_loss(&mut self, link: Link) -> Option<Error> {
        self.lost.pop_front_if(|(first, _)| *first == link).map(|(_, error)| error)
    }

    /// Drops all that names a link, whose id its transport may hand out again.
    pub fn forget(&mut self, link: Link) {
        self.lost.retain(|(it, _)| *it != link);
        self.tasks.retain(
            |task| !matches!(task, Task::Connected(it) | Task::Frame(it, ..) if *it == link),
        );
    }

    pub fn after(&mut self, limit: Duration, due: Due) -> Deadline {
        self.count += 1;
        let deadline = Deadline(self.clock.now().saturating_add(limit), self.count);
        self.deadlines.insert(deadline, (due, limit));
        self.alarm.fire_by(deadline.0);
        deadline
    }

    #[inline]
    pub fn cancel(&mut self, deadline: Option<Deadline>) {
        if let Some(deadline) = deadline {
            self.deadlines.remove(&deadline);
        }
    }

    /// Begins a round of [`next_due`](Self::next_due), and gives its time.
    pub fn wake(&mut self) -> Duration {
        self.alarm.take();
        self.clock.now()
    }

    /// The next deadline that had passed at `now`, with its limit.
    pub fn next_due(&mut self, now: Duration) -> Option<(Due, Duration)> {
        let first = self.deadlines.first_entry()?;
        if first.key().0 > now {
            self.alarm.fire_by(first.key().0);
            return None;
        }
        Some(first.remove())
    }
}
