//! The one budget for data that nobody has asked for yet: tags, active messages and streams.
//!
//! Lanes are always read. Past the budget, each peer that goes on sending is told to hold its
//! payloads back, until half of the budget is free again.

use super::{
    Key, State,
    wire::{Breach, Note},
};

/// Payloads up to this size stay eager: an offer would take as much room.
pub const TINY: usize = 64;
/// The most messages that may wait. A peer that sends more is cut off.
const MAX_MESSAGES: usize = 1 << 24;

pub struct Budget {
    limit: usize,
    pub used: usize,
    /// The part of `used` that lies in events for the owner.
    pub queued: usize,
    /// Entries of the unexpected queue whose message is gone.
    pub gone: usize,
    pub exceeded: bool,
    warned: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, queued: 0, gone: 0, exceeded: false, warned: false }
    }
}

impl State {
    /// Accounts for `len` bytes from `conn` that are being kept.
    #[inline]
    pub(super) fn charge(&mut self, conn: Key, len: usize) -> Result<(), Breach> {
        self.budget.used += len;
        if self.budget.used > self.budget.limit && !self.conns[conn].throttling {
            self.throttle(conn);
        }
        if self.unexpected.len() + self.events.len() > MAX_MESSAGES {
            return Err("another message while 16,777,216 were waiting to be received");
        }
        Ok(())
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
        if self.budget.exceeded && self.budget.used <= self.budget.limit / 2 {
            self.unthrottle();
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
        self.pace.rouse();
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
