//! Fetching offered payloads before anybody asks for them.
//!
//! UCX sends some payloads eagerly that are offered here, and a program may count on their sends
//! to complete unreceived. Their senders mark such offers. One that stays unmatched for a while is
//! fetched into the budget, and so from then on are that peer's others.
//!
//! UCX also lets an endpoint close before its long sends are received. So an offer of any length is
//! marked once it has held up a close for a while.

use std::{collections::VecDeque, time::Duration};

use ucs::Span;

use super::{
    Key, State,
    deadline::Due,
    op::{Kind, Op},
    receive::Matched,
    unexpected::Payload,
    wire::{Envelope, Note},
};
use crate::{
    flow::Held,
    memory::Block,
    raw::{Done, Target, Ticket},
};

/// How long a close waits for receives, which spare the peer a copy.
const LINGER: Duration = Duration::from_secs(1);

/// The arrivals of marked offers, oldest first. Some have been matched since.
#[derive(Default)]
pub struct Offers {
    arrivals: VecDeque<Key>,
    /// How many of them were here when the timer began.
    old: usize,
}

impl Offers {
    #[inline]
    pub fn any(&self) -> bool {
        !self.arrivals.is_empty()
    }
}

impl State {
    /// A flushing close waits for the endpoint's operations.
    pub(super) fn linger(&mut self, endpoint: Key) {
        self.after(LINGER, Due::Linger(endpoint));
    }

    pub(super) fn ask_to_buffer(&mut self, endpoint: Key) {
        if !self.is_flushing_to_close(endpoint) {
            return;
        }
        let mut has_more = false;
        for key in self.ops.keys(|op| op.endpoint == endpoint) {
            let Op { kind: Kind::Send(send), conn, started, .. } = &mut self.ops[key] else {
                continue;
            };
            has_more |= !*started;
            if send.mark_buffered() {
                let conn = *conn;
                self.note(conn, Note::BUFFER, key.bits(), 0);
            }
        }
        if has_more {
            self.linger(endpoint);
        }
    }

    pub(super) fn on_buffer(&mut self, conn: Key, op: u64) {
        let Some(&key) = self.conns[conn].offers.get(&op) else { return };
        let envelope = &mut self.arrivals[key].envelope;
        let fits = (1..=self.context.settings().max_unexpected.0 as u64).contains(&envelope.len);
        if fits && !envelope.is(Envelope::ACTIVE | Envelope::BUFFERED) {
            envelope.flags |= Envelope::BUFFERED;
            self.may_buffer(conn, key);
        }
    }

    /// A marked offer has found no receive.
    pub(super) fn may_buffer(&mut self, conn: Key, arrival: Key) {
        if self.conns[conn].buffers_offers && self.buffer(arrival) {
            return;
        }
        self.oldest_offer();
        let Offers { arrivals, old } = &mut self.offers;
        if arrivals.len() > 2 * self.arrivals.len() + 64 {
            let is_live = |key: &Key| self.arrivals.get(*key).is_some();
            *old = arrivals.iter().take(*old).filter(|key| is_live(key)).count();
            arrivals.retain(is_live);
        }
        arrivals.push_back(arrival);
    }

    /// The oldest that can still be fetched, and the memory that it would take.
    fn oldest_offer(&mut self) -> Option<(Key, usize)> {
        loop {
            let Some(&key) = self.offers.arrivals.front() else {
                self.offers.arrivals.shrink_to(64);
                return None;
            };
            match self.arrivals.get(key) {
                Some(it) if matches!(it.payload, Payload::Offered(_)) => {
                    return Some((key, Block::size_for(it.envelope.len as usize)));
                }
                _ => drop(self.offers.arrivals.pop_front()),
            }
            self.offers.old = self.offers.old.saturating_sub(1);
        }
    }

    /// Notes which offers are here now. True if they will be fetched unless they are matched soon.
    pub(super) fn mark_offers(&mut self, owner_waits: bool) -> bool {
        let oldest = self.oldest_offer();
        self.offers.old = self.offers.arrivals.len();
        oldest.is_some_and(|(_, size)| owner_waits || self.flow.has_room_for_long(size))
    }

    pub(super) fn offers_lack_room(&mut self) -> bool {
        self.oldest_offer().is_some_and(|(_, size)| !self.flow.has_room_for_long(size))
    }

    /// Fetches those that have been here since the mark, as far as there is room. For an owner
    /// that waits, a full share gives way. True if it has so outgrown the whole budget.
    pub(super) fn buffer_stale_offers(&mut self, owner_waits: bool) -> bool {
        let stale = |state: &mut Self| state.oldest_offer().filter(|_| state.offers.old > 0);
        let is_stuck = stale(self).is_some_and(|(_, size)| !self.flow.has_room_for_long(size));
        let has_outgrown = is_stuck && owner_waits && self.flow.widen_share();
        while stale(self).is_some_and(|(key, _)| self.buffer(key)) {}
        has_outgrown
    }

    /// Asks for an offer's payload, if there is room for it.
    fn buffer(&mut self, key: Key) -> bool {
        let arrival = &self.arrivals[key];
        let (conn, envelope) = (arrival.conn, arrival.envelope);
        let (len, size) = (envelope.len as usize, Block::size_for(envelope.len as usize));
        if !self.flow.has_room_for_long(size) {
            return false;
        }
        let matched = Matched::new(Target::staged(len), envelope.word, len, len);
        let receive = Kind::Receive(Matched { buffers: key, ..matched });
        let op = self.add_op(Op::new(receive, Ticket::NONE, conn, Key::NONE));
        self.take_offer(conn, op, envelope.op, Span::EMPTY);
        self.conns[conn].buffers_offers = true;
        self.conns[conn].offers.remove(&envelope.op);
        self.set_payload(key, Payload::Fetching(op));
        self.hold_for(key, Held::Long, size);
        true
    }

    /// The fetch for an arrival has ended, with no receive for it yet.
    pub(super) fn buffered(&mut self, key: Key, done: Done) {
        let bytes = done.staged.unwrap_or_default();
        let payload = match done.error {
            Some(error) => Payload::Lost(error),
            None => match self.keep_bytes(bytes[..].into(), bytes.len()) {
                Ok(block) => Payload::Eager { block, got: bytes.len() },
                Err(breach) => Payload::Lost(ucs::Error::new(ucs::Status::NoMemory, breach)),
            },
        };
        // The sender needs no answer: it is done once the payload has left.
        self.arrivals[key].envelope.op = 0;
        self.set_payload(key, payload);
    }

    /// Lets a receive take over such a fetch.
    pub(super) fn take_over_fetch(&mut self, key: Key, mut target: Target, ticket: Ticket) {
        let op = &mut self.ops[key];
        if let Kind::Receive(matched) = &mut op.kind {
            std::mem::swap(&mut matched.target, &mut target);
            matched.target.write(0, target.into_staged().unwrap_or_default()[..].into());
            (matched.buffers, op.ticket) = (Key::NONE, ticket);
        }
    }
}
