//! Moving a connection's queues into its transports, and holding sends for a batch.

use std::{collections::VecDeque, time::Duration};

use ucs::{Error, Result, Status};
use uct::Refused;

use super::{
    Key, State,
    conn::{Conn, Detour},
    flush::Purpose,
    links::Chore,
    op::{Kind, Op},
    wire::{self, Note},
};
use crate::{flow::Part, raw::Posted};

/// Sends this close together are a burst.
const BURST_GAP: Duration = Duration::from_micros(20);
/// A batch leaves when it has this many bytes, each message counting for at least a 256th.
const BATCH_BYTES: usize = 128 << 10;
/// Steps of bulk transfers in one turn, so that arrivals and other peers get theirs.
const BULK_STEPS: usize = 16;
/// The same for the user's operations: a receiver that keeps up must still be heard.
const ORDERED_STEPS: usize = 512;
/// A sender that only posts looks for credit once in this many sends that have to wait for some.
const LOOK_EVERY: u32 = 64;

/// Messages that wait for credit, and the flushes behind them. They are older than all of the
/// connection's other operations, of which one-sided ones pass them unless a fence forbids it.
#[derive(Default)]
pub struct Starved {
    ops: VecDeque<Key>,
    /// How many must leave before the last thing that the receiver would take without asking.
    urgent: usize,
    /// Sends that were posted since it was last empty.
    posts: u32,
}

impl Starved {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    pub fn shrink_to(&mut self, len: usize) {
        self.ops.shrink_to(len);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Queue {
    Starved,
    Ordered,
    Bulk,
}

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
    #[inline(always)]
    fn queue(&mut self, queue: Queue) -> &mut VecDeque<Key> {
        match queue {
            Queue::Starved => &mut self.starved.ops,
            Queue::Ordered => &mut self.ordered,
            Queue::Bulk => &mut self.bulk,
        }
    }

    /// Whether the operation at the head of a queue has to wait for credit, or behind what does.
    #[inline(always)]
    fn starves(&self, queue: Queue, op: &Op) -> bool {
        let is_behind = queue == Queue::Ordered && !self.starved.is_empty();
        match &op.kind {
            Kind::Send(_) if op.started => is_behind || !self.credit.may_send(Part::Rest),
            Kind::Send(_) | Kind::Stream(_) => is_behind || !self.credit.may_send(Part::First),
            Kind::Flush(_) => is_behind,
            _ => false,
        }
    }

    /// Moves such an operation out of the way of the others. False for a fence, which stays.
    #[cold]
    fn set_aside(&mut self, op: &Op) -> bool {
        let is_fence = matches!(&op.kind, Kind::Flush(it) if it.purpose == Purpose::Barrier);
        self.starved.ops.extend(self.ordered.pop_front_if(|_| !is_fence));
        let is_urgent = match &op.kind {
            Kind::Send(send) => send.is_active(),
            Kind::Flush(_) => is_fence || self.rma.queued > 0 || self.rma.has_writes(),
            _ => false,
        };
        if is_urgent {
            self.starved.urgent = self.starved.ops.len();
        }
        !is_fence
    }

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

    /// Like [`post`](Self::post), for a message, which a fence holds back.
    #[inline(always)]
    pub(super) fn post_message(&mut self, op: Op, len: usize) -> Result<Posted> {
        if self.conns[op.conn].fence_holds_messages() {
            self.barrier(op.conn);
        }
        self.post(op, len)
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
        self.pump(key);
        if let Some(Conn { starved, .. }) =
            self.conns.get_mut(key).filter(|it| !it.starved.is_empty())
        {
            starved.posts = starved.posts.wrapping_add(1);
            if starved.posts % LOOK_EVERY == 1 {
                self.look_for_credit();
            }
        }
        if let Some(conn) = self.conns.get_mut(key).filter(|conn| conn.batches) {
            conn.detour.insert(Detour::BURST);
            conn.burst_until = self.context.clock().now() + BURST_GAP;
            // The look for credit may have retired it, and nobody else would end the burst.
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
        if conn.ordered.is_empty() && conn.starved.is_empty() {
            conn.detour.remove(Detour::QUEUED);
            conn.detour.set(Detour::FENCED, conn.fence_holds_messages());
            conn.ordered.shrink_to(1024);
            conn.starved.shrink_to(1024);
            conn.starved.posts = 0;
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
        let ordered = self.pump_users_queues(key, count);
        self.pump_queue(key, Queue::Bulk, BULK_STEPS, count).and(ordered)
    }

    #[inline(always)]
    fn pump_users_queues(&mut self, key: Key, count: &mut usize) -> Result<(), Refused> {
        if !self.conns[key].starved.is_empty() {
            self.pump_starved(key, count)?;
        }
        self.pump_queue(key, Queue::Ordered, ORDERED_STEPS, count)?;
        let conn = &mut self.conns[key];
        if conn.starved.urgent > 0 && conn.credit.blocks() {
            self.note(key, Note::BLOCKED, 0, 0);
        }
        Ok(())
    }

    #[inline(never)]
    fn pump_starved(&mut self, key: Key, count: &mut usize) -> Result<(), Refused> {
        let before = self.conns[key].starved.ops.len();
        let result = self.pump_queue(key, Queue::Starved, ORDERED_STEPS, count);
        let starved = &mut self.conns[key].starved;
        starved.urgent = starved.urgent.saturating_sub(before - starved.ops.len());
        result
    }

    #[inline(always)]
    fn pump_queue(
        &mut self,
        conn: Key,
        queue: Queue,
        mut steps: usize,
        count: &mut usize,
    ) -> Result<(), Refused> {
        while steps > 0 {
            let it = &mut self.conns[conn];
            let Some(&key) = it.queue(queue).front() else { break };
            let op = self.ops.get(key).filter(|op| !op.aborted);
            if let Some(op) = op.filter(|op| queue != Queue::Bulk && it.starves(queue, op)) {
                // This takes no step: each operation is set aside only once.
                if queue == Queue::Ordered && it.set_aside(op) {
                    continue;
                }
                break;
            }
            let step = match op.map(|op| &op.kind) {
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
                Step::Finished | Step::Parked => drop(self.conns[conn].queue(queue).pop_front()),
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
