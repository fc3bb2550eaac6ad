//! The short sends of a burst, which wait as the calls that they are.
//!
//! An operation costs several times as much as such a send. So those on one endpoint are only
//! listed, until their connection is pumped. A call that adds or looks at
//! operations first turns these into some.

use ucs::Span;

use super::{
    Key, State,
    conn::Detour,
    op::{Kind, Op},
    send::Send,
};
use crate::raw::{Done, EndpointId, Ticket};

/// A whole `TAG` frame, or an `AM` frame with no header.
#[derive(Clone, Copy)]
pub struct Short {
    pub id: u8,
    pub word: u64,
    pub data: Span<'static>,
    pub ticket: Ticket,
}

pub struct Batch {
    endpoint: EndpointId,
    /// It is active, and had nothing queued before these. `NONE` if there are none.
    pub conn: Key,
    sends: Vec<Short>,
}

impl Default for Batch {
    fn default() -> Self {
        Self { endpoint: EndpointId(Key::NONE), conn: Key::NONE, sends: Vec::new() }
    }
}

impl State {
    /// Adds a send to the batch, if it belongs to a burst. Its ticket then comes back.
    #[inline(always)]
    pub(super) fn join_batch(&mut self, to: EndpointId, send: Short) -> bool {
        if self.batch.endpoint != to && !self.begin_batch(to) {
            return false;
        }
        let (key, len) = (self.batch.conn, send.data.len());
        let Some(conn) = self.conns.get_mut(key).filter(|it| len < it.single_below) else {
            return false;
        };
        self.batch.sends.push(send);
        if conn.hold(len) {
            self.pace.rouse();
        } else {
            self.send_full_batch(key);
        }
        true
    }

    #[inline(always)]
    fn begin_batch(&mut self, to: EndpointId) -> bool {
        let key = self.endpoints.get(to.0).map_or(Key::NONE, |it| it.route);
        let begins = self.batch.conn == Key::NONE
            && self.conns.get(key).is_some_and(|conn| {
                conn.detour == Detour::BURST && self.context.clock().now() < conn.burst_until
            });
        if begins {
            debug_assert!(self.active.contains(&key));
            (self.batch.endpoint, self.batch.conn) = (to, key);
        }
        begins
    }

    #[inline(never)]
    fn send_full_batch(&mut self, key: Key) {
        self.pump_now(key);
        self.pace.rouse();
    }

    /// Sends what the transport takes, and queues the rest. Returns how many have left.
    #[inline(never)]
    pub(super) fn send_batch(&mut self) -> usize {
        let (key, mut sent) = (self.batch.conn, 0);
        let is_open = self.route(self.batch.endpoint).is_ok_and(|route| route == key);
        if is_open && self.conns.get(key).is_some_and(|conn| conn.detour == Detour::BURST) {
            self.cork(key, true);
            let conn = &mut self.conns[key];
            for &Short { id, word, data, ticket } in &self.batch.sends {
                if data.len() >= conn.single_below
                    || conn.send_word(&mut self.ports, id, word, data).is_err()
                {
                    break;
                }
                conn.count_sent(data.len());
                self.events.push_plain(ticket, 0, 0);
                sent += 1;
            }
            conn.held_bytes = 0;
            self.cork(key, false);
            self.touch(key);
            self.batch.sends.drain(..sent);
        }
        self.queue_batch();
        sent
    }

    /// Makes the batch's sends known to everything that looks at operations.
    #[inline(always)]
    pub fn settle_batch(&mut self) {
        if self.batch.conn != Key::NONE {
            self.queue_batch();
        }
    }

    #[inline(never)]
    fn queue_batch(&mut self) {
        let Batch { endpoint, mut sends, .. } = std::mem::take(&mut self.batch);
        for send in sends.drain(..) {
            match self.route(endpoint) {
                Ok(conn) => {
                    let kind = Kind::Send(Send::short(send));
                    self.enqueue(Op::new(kind, send.ticket, conn, endpoint.0));
                }
                Err(error) => self.report(Done::new(send.ticket, Some(error))),
            }
        }
        self.batch.sends = sends;
    }
}
