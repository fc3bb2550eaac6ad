//! Things that must happen by some time.

use std::{collections::BTreeMap, time::Duration};

use ucs::{
    Error, Status,
    engine::{Alarm, Watched},
};

use super::{Key, State};

/// The alarm's token in the control set, above those of the interfaces.
pub const TOKEN: u64 = 1 << 8;

#[derive(Clone, Copy, Debug)]
pub enum Due {
    /// The endpoint fails unless it is connected.
    Connect(Key),
    /// The connection's peer is called again.
    Call(Key),
    /// The endpoint's close is forced.
    Close(Key),
    /// The peer is asked to buffer the offers that hold up the endpoint's close.
    Linger(Key),
    /// The stand-in may tell the connection's peer again that the owner is away.
    Absence(Key),
    /// The connection ends, since its peer has said goodbye.
    Goodbye(Key),
    /// The flush fails.
    Flush(Key),
    /// A limit of flow control gives way, unless something has moved.
    Stall,
    /// A budget that nobody waits behind is looked at again.
    Patrol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(Duration, u64);

pub struct Deadlines {
    alarm: Alarm,
    pending: BTreeMap<Deadline, (Due, Duration)>,
    count: u64,
}

impl Deadlines {
    pub fn new(watched: &Watched) -> Self {
        Self { alarm: watched.control.alarm(TOKEN), pending: BTreeMap::new(), count: 0 }
    }

    #[inline]
    pub fn cancel(&mut self, deadline: Option<Deadline>) {
        if let Some(deadline) = deadline {
            self.pending.remove(&deadline);
        }
    }
}

impl State {
    pub(super) fn after(&mut self, limit: Duration, due: Due) -> Deadline {
        self.deadlines.count += 1;
        let deadline =
            Deadline(self.context.clock().now().saturating_add(limit), self.deadlines.count);
        self.deadlines.pending.insert(deadline, (due, limit));
        self.deadlines.alarm.fire_by(deadline.0);
        deadline
    }

    pub(super) fn meet_deadlines(&mut self) {
        self.deadlines.alarm.take();
        let now = self.context.clock().now();
        while let Some(first) = self.deadlines.pending.first_entry() {
            if first.key().0 > now {
                return self.deadlines.alarm.fire_by(first.key().0);
            }
            let (due, limit) = first.remove();
            let late = |what| Error::new(Status::TimedOut, format!("{what} within {limit:?}"));
            match due {
                Due::Connect(endpoint) => {
                    self.give_up_connecting(endpoint, late("no connection came about"))
                }
                Due::Call(conn) => self.call_peer_again(conn),
                Due::Close(endpoint) => {
                    self.close_is_late(endpoint, late("the close did not finish"))
                }
                Due::Linger(endpoint) => self.ask_to_buffer(endpoint),
                Due::Absence(conn) => self.absence_is_due(conn),
                Due::Goodbye(conn) => self.goodbye_is_due(conn),
                Due::Flush(op) => self.give_up(op, late("the flush did not finish")),
                Due::Patrol => self.patrol(),
                Due::Stall => self.stall_is_due(),
            }
        }
    }
}
