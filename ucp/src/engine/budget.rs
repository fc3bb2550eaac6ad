//! The one budget for data that nobody has asked for yet: tags, active messages and streams.
//!
//! Lanes are always read. Past the budget, each peer that goes on sending is told to hold its
//! payloads back, until half of the budget is free again. One that goes on far past it is cut off.

use std::time::Duration;

use super::{
    Key, State,
    deadline::Due,
    wire::{Breach, Note},
};

/// Payloads up to this size stay eager: an offer would take as much room.
pub const TINY: usize = 64;
/// The most messages that may wait. A peer that sends more is cut off.
const MAX_MESSAGES: usize = 1 << 24;
/// No threshold keeps a longer payload eager: once begun, it could not be held back.
pub const LONGEST_EAGER: usize = 128 << 20;
/// How far a worker goes past its budget before it counts what each peer adds, and the most that
/// one may add then. So the peer that is cut off is one that floods.
const OVERDRAFT: usize = 512 << 20;
/// The end for any sender, since many may outrun the receiver together.
const MOST_EXCESS: usize = 4 << 30;
/// A sender that makes no progress call looks for the receiver's word after this many bytes.
const LISTEN_EVERY: u64 = 1 << 20;
/// How often a worker looks whether a flood has been received, if its budget is worth giving back.
const EBB_EVERY: Duration = Duration::from_millis(250);
const WORTH_GIVING_BACK: usize = 1 << 20;

pub struct Budget {
    limit: usize,
    pub used: usize,
    /// The part of `used` that lies in events for the owner.
    pub queued: usize,
    /// Entries of the unexpected queue whose message is gone.
    pub gone: usize,
    pub exceeded: bool,
    warned: bool,
    /// All refunds so far.
    refunded: usize,
    ebb: Ebb,
}

/// The wait for a flood to be received.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ebb {
    Over,
    /// A timer runs. This much was left at the last look.
    Watching(usize),
    /// Nothing was received between two looks, so the next refund starts the timer again.
    Paused,
}

/// What a peer has added while its receiver was far past the budget, less what was received since.
#[derive(Default)]
pub struct Overdraft {
    bytes: usize,
    /// [`Budget::refunded`] at its last message.
    refunded: usize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let (exceeded, warned) = (false, false);
        Self { limit, used: 0, queued: 0, gone: 0, exceeded, warned, refunded: 0, ebb: Ebb::Over }
    }
}

impl Overdraft {
    /// Counts `len` bytes that leave the worker `excess` past its budget. True if that is too much.
    fn add(&mut self, len: usize, excess: usize, refunded: usize) -> bool {
        let received = refunded.wrapping_sub(std::mem::replace(&mut self.refunded, refunded));
        self.bytes = if excess > OVERDRAFT { self.bytes.saturating_sub(received) + len } else { 0 };
        self.bytes > OVERDRAFT || excess > MOST_EXCESS
    }
}

impl State {
    /// Accounts for `len` bytes from `conn` that are being kept.
    #[inline(always)]
    pub(super) fn charge(&mut self, conn: Key, len: usize) -> Result<(), Breach> {
        self.budget.used += len;
        if self.budget.used > self.budget.limit {
            self.overdraw(conn, len)?;
        }
        if self.unexpected.len() + self.events.len() > MAX_MESSAGES {
            return Err("another message while 16,777,216 were waiting to be received");
        }
        Ok(())
    }

    #[cold]
    fn overdraw(&mut self, key: Key, len: usize) -> Result<(), Breach> {
        let (conn, excess) = (&mut self.conns[key], self.budget.used - self.budget.limit);
        if conn.overdraft.add(len, excess, self.budget.refunded) {
            return Err(
                "another message while gigabytes more than UCX_MAX_UNEXPECTED were waiting",
            );
        }
        if !conn.throttling {
            self.throttle(key);
        }
        Ok(())
    }

    /// Reads the lanes in the middle of a long run of sends.
    #[inline]
    pub(super) fn listen_in_a_flood(&mut self, key: Key) {
        let Some(conn) = self.conns.get_mut(key) else { return };
        let (turn, since) = conn.listened;
        if turn != self.pace.turn {
            conn.listened = (self.pace.turn, conn.counters.bytes_sent);
        } else if conn.counters.bytes_sent - since >= LISTEN_EVERY {
            conn.listened.1 = conn.counters.bytes_sent;
            if self.poll_every_port() > 0 {
                // As after a visit of the async thread, the owner's last probe is out of date.
                ucs::engine::Driven::control(self);
            }
        }
    }

    #[cold]
    fn throttle(&mut self, conn: Key) {
        if !std::mem::replace(&mut self.budget.warned, true) {
            ucs::log!(
                Warn,
                "messages that nobody has received take over {} bytes, so senders now hold theirs \
                 back, which is slower; receive sooner or raise UCX_MAX_UNEXPECTED",
                self.budget.limit
            );
        }
        self.budget.exceeded = true;
        self.conns[conn].throttling = true;
        self.note(conn, Note::THROTTLE, 0, 1);
        for endpoint in self.conns[self.home(conn)].channels.values().copied().collect::<Vec<_>>() {
            self.pull(endpoint);
        }
    }

    #[inline]
    pub(super) fn refund(&mut self, len: usize) {
        self.budget.used -= len;
        self.budget.refunded = self.budget.refunded.wrapping_add(len);
        if self.budget.exceeded && self.budget.used <= self.budget.limit / 2 {
            self.unthrottle();
        } else if self.budget.ebb == Ebb::Paused {
            self.ebb(false);
        }
    }

    /// The owner has taken the events, and the active messages among them.
    #[inline]
    pub(super) fn release_queued_messages(&mut self) {
        if self.budget.queued > 0 {
            let queued = std::mem::take(&mut self.budget.queued);
            self.refund(queued);
        }
    }

    #[cold]
    fn unthrottle(&mut self) {
        self.budget.exceeded = false;
        for conn in self.conns.keys(|conn| conn.throttling) {
            self.conns[conn].throttling = false;
            self.note(conn, Note::THROTTLE, 0, 0);
        }
        if self.budget.limit >= WORTH_GIVING_BACK && !matches!(self.budget.ebb, Ebb::Watching(_)) {
            self.ebb(false);
        }
        self.pace.rouse();
    }

    /// Gives a flood's memory back to the system, once little has been left of it twice running.
    #[cold]
    pub(super) fn ebb(&mut self, was_low: bool) {
        let left = self.budget.used + self.unexpected.len() * TINY;
        let is_low = left <= self.budget.limit / 256;
        self.budget.ebb = if was_low && is_low {
            crate::memory::trim_heap();
            Ebb::Over
        } else if !is_low && self.budget.ebb == Ebb::Watching(left) {
            Ebb::Paused
        } else {
            self.after(EBB_EVERY, Due::Ebb(is_low));
            Ebb::Watching(left)
        };
    }

    pub(super) fn on_throttle(&mut self, key: Key, throttled: bool) {
        let conn = &mut self.conns[key];
        conn.throttled = throttled;
        conn.single_below =
            conn.protocols.single_below().min(if throttled { TINY + 1 } else { usize::MAX });
        if !throttled {
            for endpoint in conn.channels.values().copied().collect::<Vec<_>>() {
                self.resume_stream(endpoint);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn only_a_peer_that_outruns_the_receiver_is_cut_off() {
        let (mut honest, mut flooder) = (Overdraft::default(), Overdraft::default());
        assert!((0..10_000).all(|turn| !honest.add(MIB, 2 * OVERDRAFT, turn * MIB)));
        let last = (1..).find(|turn| flooder.add(MIB, turn * MIB, 0));
        assert_eq!(last, Some(2 * OVERDRAFT / MIB + 1));
        assert!(honest.add(MIB, MOST_EXCESS + 1, 10_000 * MIB));
    }
}
