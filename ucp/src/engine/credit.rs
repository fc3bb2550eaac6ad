//! Runs [flow control](crate::flow) on the worker's connections.

use std::sync::Arc;

use wireup::Address;

use super::{
    Key, State,
    receive::Incoming,
    wire::{Breach, Note},
};
use crate::flow::{self, AccountId, Grant, Held, Overrun, Part};

/// An account's connection, and its peer.
pub type Receiver = flow::Receiver<(Key, Arc<Address>)>;

impl State {
    /// Takes the cost of a frame from its sender's credit.
    #[inline(always)]
    pub(super) fn charge(&mut self, conn: Key, frame: usize, part: Part) -> Result<(), Breach> {
        if self.tally.charge(conn, frame) {
            Ok(())
        } else {
            self.charge_untallied(conn, frame, part)
        }
    }

    #[inline(never)]
    fn charge_untallied(&mut self, conn: Key, frame: usize, part: Part) -> Result<(), Breach> {
        if self.tally.is_for(conn) {
            self.settle_tally();
        }
        let charged = self.flow.arrive(self.conns[conn].account, flow::cost(frame), part);
        self.pace.has_work |= self.flow.is_due() || self.flow.is_pressed();
        charged.map_err(|Overrun| "a message for which it had no credit")
    }

    /// Follows a frame that may have begun or ended a message of several.
    #[inline]
    pub(super) fn note_next_part(&mut self, conn: Key, was: Part) {
        let it = &self.conns[conn];
        let next = if matches!(it.incoming, Incoming::Nothing) { Part::First } else { Part::Rest };
        if next != was {
            self.settle_tally();
            self.flow.expect(self.conns[conn].account, next);
            self.pace.has_work |= self.flow.is_due() || self.flow.is_pressed();
        }
    }

    /// The memory of something that was held is free.
    #[inline]
    pub(super) fn release_held(&mut self, account: AccountId, what: Held, bytes: usize) {
        self.flow.release(account, what, bytes);
        self.watch.has_probed &= self.flow.held() > 0;
        self.pace.has_work |= self.flow.is_due() || self.flow.wants_owner();
    }

    /// Queues the grants that are due, and calls the owner for those that need it.
    #[inline]
    pub(super) fn grant_credit(&mut self) {
        if self.flow.is_due() {
            self.queue_grants();
        }
        if self.flow.wants_owner() {
            self.pace.survey_soon();
            self.pace.rouse();
        }
    }

    #[inline(never)]
    fn queue_grants(&mut self) {
        self.settle_tally();
        while let Some((account, Grant { bytes, rendezvous })) = self.flow.grant() {
            self.note(self.flow.peer(account).0, Note::CREDIT, bytes as u64, rendezvous.into());
        }
    }

    pub(super) fn on_credit(&mut self, key: Key, bytes: u64, rendezvous: bool) {
        let conn = &mut self.conns[key];
        conn.credit.add(Grant { bytes: bytes as usize, rendezvous });
        conn.single_below = conn.protocols.single_below().min(conn.eager_below());
        if !conn.starved.is_empty() {
            self.schedule(key);
        }
    }

    pub(super) fn on_blocked(&mut self, conn: Key) {
        self.settle_tally();
        self.flow.blocked(self.conns[conn].account);
        self.pace.survey_soon();
    }

    /// The owner has taken the events, and the active messages among them.
    #[inline(always)]
    pub(super) fn events_taken(&mut self) {
        if self.flow.taken() {
            self.tally.forget_queued();
        }
    }

    /// The owner has put aside this many active messages that it cannot handle yet.
    pub fn set_backlog(&mut self, messages: usize) {
        self.flow.set_backlog(messages);
        self.grant_credit();
    }

    /// Reads the lanes for a sender that has run out of credit, and may be making no progress call.
    #[cold]
    pub(super) fn look_for_credit(&mut self) {
        if self.poll_every_port() + self.follow_up() > 0 {
            self.pace.note_moved();
        }
    }
}
