//! Fetching the payload of a rendezvous before anybody asks for it.
//!
//! UCX sends some payloads eagerly that go by rendezvous here, and a program may count on their
//! sends to complete unreceived. Their senders mark such an RTS. One that stays unmatched for a
//! while is fetched into the budget, and so from then on are that peer's others.
//!
//! UCX also lets an endpoint close before its long sends are received. So an RTS of any length is
//! marked once it has held up a close for a while.

use std::collections::VecDeque;

use ucs::Key;

use super::{Arrivals, Receives};
use crate::{
    conn::{Net, Side, UCX_EAGER_MOST},
    memory::Block,
    wire::Envelope,
};

#[derive(Default)]
pub struct Prefetch {
    /// The arrivals that are marked, oldest first. Some have been matched since.
    marked: VecDeque<Key>,
    /// How many of them were here when the timer began.
    old: usize,
    /// The connections whose peer has been seen to count on it.
    relying: Side<()>,
}

type Parts<'a> = (&'a mut Net, &'a mut Arrivals, &'a mut Receives);

impl Prefetch {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.marked.is_empty()
    }

    /// A message has found no receive.
    pub fn on_unmatched(&mut self, parts: Parts<'_>, arrival: Key) {
        let is_marked = |rts: &Envelope| {
            rts.is(Envelope::BUFFERED) && (1..UCX_EAGER_MOST as u64).contains(&rts.len)
        };
        if let Some((conn, _)) = parts.1.remote(arrival).filter(|(_, rts)| is_marked(rts)) {
            self.mark(parts, conn, arrival);
        }
    }

    /// The sender's close waits for one of its sends.
    pub fn on_buffer(&mut self, parts: Parts<'_>, conn: Key, send: u64) {
        let Some(arrival) = parts.1.of_send(conn, send) else { return };
        let Some((_, rts)) = parts.1.remote(arrival) else { return };
        let fits = (1..=parts.0.context.settings().max_unexpected.0 as u64).contains(&rts.len);
        if fits && !rts.is(Envelope::ACTIVE | Envelope::BUFFERED) {
            rts.flags |= Envelope::BUFFERED;
            self.mark(parts, conn, arrival);
        }
    }

    fn mark(&mut self, (net, arrivals, receives): Parts<'_>, conn: Key, arrival: Key) {
        if self.relying.get(conn).is_some() && self.fetch((net, arrivals, receives), arrival) {
            return;
        }
        self.oldest(arrivals);
        if self.marked.len() > 2 * arrivals.len() + 64 {
            let is_live = |key: &Key| arrivals.get(*key).is_some();
            self.old = self.marked.iter().take(self.old).filter(|key| is_live(key)).count();
            self.marked.retain(is_live);
        }
        self.marked.push_back(arrival);
    }

    /// The oldest that can still be fetched, and the memory that it would take.
    fn oldest(&mut self, arrivals: &mut Arrivals) -> Option<(Key, usize)> {
        while let Some(&key) = self.marked.front() {
            if let Some((_, rts)) = arrivals.remote(key) {
                return Some((key, Block::size_for(rts.len as usize)));
            }
            self.marked.pop_front();
            self.old = self.old.saturating_sub(1);
        }
        self.marked.shrink_to(64);
        None
    }

    /// Whether the oldest has room in the budget, if there is one.
    pub fn has_room(&mut self, net: &Net, arrivals: &mut Arrivals) -> Option<bool> {
        self.oldest(arrivals).map(|(_, size)| net.flow.has_room_for_long(size))
    }

    /// Notes which are here now. True if they will be fetched unless they are matched soon.
    pub fn start_timing(&mut self, net: &Net, arrivals: &mut Arrivals, owner_waits: bool) -> bool {
        let has_room = self.has_room(net, arrivals);
        self.old = self.marked.len();
        has_room.is_some_and(|has_room| owner_waits || has_room)
    }

    /// Fetches those that have been here since then, as far as there is room. For an owner that
    /// waits, a full share gives way. True if it has so outgrown the whole budget.
    pub fn fetch_stale(&mut self, (net, arrivals, receives): Parts<'_>, owner_waits: bool) -> bool {
        let is_stuck = self.has_room(net, arrivals) == Some(false) && self.old > 0;
        let has_outgrown = is_stuck && owner_waits && net.flow.widen_share();
        while let Some((key, _)) = self.oldest(arrivals).filter(|_| self.old > 0)
            && self.fetch((net, arrivals, receives), key)
        {}
        has_outgrown
    }

    /// Asks for a payload, if there is room for it.
    fn fetch(&mut self, (net, arrivals, receives): Parts<'_>, key: Key) -> bool {
        let Some((conn, rts)) = arrivals.remote(key) else { return false };
        let size = Block::size_for(rts.len as usize);
        let has_room = net.flow.has_room_for_long(size);
        if has_room {
            self.relying.entry(conn);
            arrivals.fetch(net, receives, key, size);
        }
        has_room
    }
}
