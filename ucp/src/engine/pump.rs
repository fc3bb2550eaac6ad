//! Moving a connection's queues into its transports, and holding sends for a batch.

use std::time::Duration;

use ucs::{Error, Result, Status};
use uct::Refused;

use super::{
    Key, State,
    conn::{Conn, Detour},
    links::Chore,
    op::{Kind, Op},
    wire,
};
use crate::raw::Posted;

/// Sends this close together are a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// A batch leaves when it has this many bytes, each message counting for at least a 256th.
const BATCH_BYTES: usize = 128 << 10;
/// Steps of bulk transfers in one turn, so that arrivals and other peers get theirs.
const BULK_STEPS: usize = 16;
/// The same for the user's operations: a receiver that keeps up must still be heard.
const ORDERED_STEPS: usize = 512;

/// What one step of the operation at the head of a queue has achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Something has left, and there is more.
    Again,
    /// It leaves the queue, and so has one thing less to wait for.
    Finished,
    /// It leaves the queue, but goes on waiting.
    Parked,
    /// It holds up the queue until it completes.
    Blocks,
}

impl Step {
    #[inline]
    pub fn finished_if(finished: bool) -> Result<Self, Refused> {
        Ok(if finished { Self::Finished } else { Self::Again })
    }
}

impl Conn {
    /// Counts a send of `len` bytes towards a batch. False once that is full.
    #[inline(always)]
    pub fn hold(&mut self, len: usize) -> bool {
        self.held_bytes = self.held_bytes.saturating_add(len.max(BATCH_BYTES / 256));
        self.held_bytes < BATCH_BYTES
    }
}

impl State {
    /// Has a connection pumped when transports can next be called.
    #[inline]
    pub(super) fn schedule(&mut self, key: Key) {
        self.pace.has_work = true;
        self.activate(key);
    }

    #[inline(always)]
    fn activate(&mut self, key: Key) {
        if let Some(conn) = self.conns.get_mut(key).filter(|conn| !conn.scheduled) {
            conn.scheduled = true;
            self.active.push(key);
        }
    }

    /// Puts an operation behind the connection's others, without calling a transport.
    #[inline(always)]
    pub(super) fn enqueue(&mut self, op: Op) -> Key {
        let conn_key = op.conn;
        let key = self.add_op(op);
        let conn = &mut self.conns[conn_key];
        conn.ordered.push_back(key);
        conn.detour.insert(Detour::QUEUED);
        self.touch(conn_key);
        self.activate(conn_key);
        key
    }

    /// Starts a user's operation of `len` bytes. It leaves at once, unless it is part of a burst.
    #[inline(always)]
    pub(super) fn post(&mut self, op: Op, len: usize) -> Result<Posted> {
        let (conn_key, ticket) = (op.conn, op.ticket);
        let key = self.enqueue(op);
        let conn = &mut self.conns[conn_key];
        let held = (conn.hold(len) || conn.stalled)
            && conn.detour.contains(Detour::BURST)
            && (conn.ordered.len() > 1 || self.context.clock().now() < conn.burst_until);
        if !held {
            self.pump_now(conn_key);
        }
        self.posted(key, ticket)
    }

    #[inline(never)]
    pub(super) fn pump_now(&mut self, key: Key) {
        self.listen_in_a_flood(key);
        self.pump(key);
        if let Some(conn) = self.conns.get_mut(key).filter(|conn| conn.batches) {
            conn.detour.insert(Detour::BURST);
            conn.burst_until = self.context.clock().now() + BURST_GAP;
            // Listening may have retired it, and nobody else would end the burst.
            self.activate(key);
        }
    }

    /// Pumps every active connection, and returns how much left. With `new_turn`, a burst ends
    /// unless it has just filled a batch.
    #[inline(never)]
    pub(super) fn pump_all(&mut self, new_turn: bool) -> usize {
        let (mut count, mut next) = (0, 0);
        while let Some(&key) = self.active.get(next) {
            let sent = self.pump(key);
            count += sent;
            let stays = self.conns.get_mut(key).is_some_and(|conn| {
                if new_turn && conn.detour.contains(Detour::BURST) {
                    if sent > 1 {
                        conn.burst_until = self.context.clock().now() + BURST_GAP;
                    } else {
                        conn.detour.remove(Detour::BURST);
                    }
                }
                conn.scheduled =
                    conn.is_ready() && (conn.has_queued() || conn.detour.contains(Detour::BURST));
                conn.scheduled
            });
            if stays {
                next += 1;
            } else {
                self.active.swap_remove(next);
            }
        }
        count
    }

    /// Sends what the transport has room for, and returns the number of steps.
    #[inline]
    pub(super) fn pump(&mut self, key: Key) -> usize {
        let batched = if self.batch.conn == key { self.send_batch() } else { 0 };
        match self.conns.get(key) {
            Some(conn) if conn.is_ready() && conn.has_queued() => batched + self.pump_queued(key),
            _ => batched,
        }
    }

    #[inline(never)]
    fn pump_queued(&mut self, key: Key) -> usize {
        let mut count = 0;
        self.cork(key, true);
        let result = self.pump_queues(key, &mut count);
        self.cork(key, false);
        let conn = &mut self.conns[key];
        (conn.held_bytes, conn.stalled) = (0, result.is_err());
        if conn.ordered.is_empty() {
            conn.detour.remove(Detour::QUEUED);
            conn.ordered.shrink_to(1024);
        }
        if !conn.is_roomy {
            self.roomy.admit(&mut self.conns, key);
        }
        if result == Err(Refused::Invalid) {
            let conn = &mut self.conns[key];
            let (link, cause) =
                (conn.main, "the transport refuses an operation within its stated limits");
            conn.detour.insert(Detour::CONNECTING);
            let error = self.loss(key, link, Error::new(Status::Io, cause));
            self.chore(Chore::End(key, error));
        }
        count
    }

    #[inline]
    pub(super) fn cork(&mut self, key: Key, corked: bool) {
        let conn = &self.conns[key];
        if conn.batches
            && let Ok(iface) = self.ports.iface(conn.main.iface)
        {
            if corked { iface.cork(conn.main.ep) } else { iface.uncork(conn.main.ep) }
        }
    }

    fn pump_queues(&mut self, key: Key, count: &mut usize) -> Result<(), Refused> {
        let conn = &mut self.conns[key];
        while let Some(note) = conn.notes.front() {
            self.ports.send_note(conn.main, note)?;
            conn.notes.pop_front();
            *count += 1;
        }
        while let Some((ask, exposure)) = conn.asks.front() {
            self.ports.send_whole(conn.main, wire::ASK, ask, exposure[..].into())?;
            conn.asks.pop_front();
            *count += 1;
        }
        // A lane can be full for one queue and not for the other: they may use different rails.
        let ordered = self.pump_queue(key, false, ORDERED_STEPS, count);
        self.pump_queue(key, true, BULK_STEPS, count).and(ordered)
    }

    #[inline(always)]
    fn pump_queue(
        &mut self,
        conn: Key,
        bulk: bool,
        mut steps: usize,
        count: &mut usize,
    ) -> Result<(), Refused> {
        while steps > 0 {
            let it = &self.conns[conn];
            let Some(&key) = if bulk { &it.bulk } else { &it.ordered }.front() else { break };
            let step = match self.ops.get(key).filter(|op| !op.aborted).map(|op| &op.kind) {
                None | Some(Kind::Unmatched) => Step::Parked,
                Some(Kind::Send(_)) => self.step_send(conn, key)?,
                Some(Kind::Push(_)) => self.step_push(conn, key)?,
                Some(Kind::Receive(_)) => self.step_fetch(conn, key)?,
                Some(Kind::Stream(_)) => self.step_stream(conn, key)?,
                Some(Kind::Access(_)) => self.step_access(conn, key)?,
                Some(Kind::Flush(_)) => self.step_flush(conn, key)?,
                Some(Kind::Serve(_)) => self.step_serve(conn, key)?,
            };
            match step {
                Step::Blocks => break,
                Step::Again => {}
                Step::Finished | Step::Parked => {
                    let it = &mut self.conns[conn];
                    if bulk { &mut it.bulk } else { &mut it.ordered }.pop_front();
                }
            }
            if step == Step::Finished {
                self.release(key);
            }
            *count += 1;
            steps -= 1;
        }
        Ok(())
    }
}
