//! Moving the connections' queues into their transports.

use ucs::{Error, Key, Status};
use uct::Refused;

use super::{Parts, Worker};
use crate::{
    conn::{Kind, OpId, Queue, Step},
    wire::Note,
};

/// Steps of bulk transfers in one turn, so that arrivals and other peers get theirs.
/// They are enough to fill a lane, since the sender may not call again for long.
const BULK_STEPS: usize = 128;
/// The same where a turn's frames leave together, and the receiver should not wait for them all.
const BATCHED_BULK_STEPS: usize = 16;
/// The same for the user's operations: a receiver that keeps up must still be heard.
const ORDERED_STEPS: usize = 512;

impl Worker {
    /// Has the part that holds an operation send its next frame. A run sends several, and adds
    /// the others to `count`.
    #[inline(always)]
    pub(super) fn step(&mut self, conn: Key, op: OpId, count: &mut usize) -> Result<Step, Refused> {
        let (Parts { net, runs, sends, receives, rma, server, .. }, ports) =
            (&mut self.parts, &mut self.ports);
        match op.kind() {
            Kind::Send => sends.step(net, ports, op),
            Kind::Run => runs.step(net, ports, op, count),
            Kind::Receive => receives.step(net, ports, op),
            Kind::Access => rma.step_access(net, ports, op),
            Kind::Flush => rma.step_flush(net, ports, op),
            Kind::Answer => server.step(net, ports, conn),
        }
    }

    /// Sends what has just been queued, and lets what follows soon wait for a batch.
    #[inline(never)]
    pub(super) fn pump_now(&mut self, conn: Key) {
        self.pump(conn);
        if self.parts.net.conns[conn].should_look_for_credit() {
            self.look_for_credit();
        }
        let net = &mut self.parts.net;
        net.conns.begin_burst(conn, net.context.clock());
    }

    /// Pumps every active connection, and returns how much left. With `new_turn`, a burst ends
    /// unless it has just filled a batch.
    #[inline(never)]
    pub(super) fn pump_all(&mut self, new_turn: bool) -> usize {
        let (mut count, mut place) = (0, 0);
        while let Some(&conn) = self.parts.net.conns.active().get(place) {
            let (sent, net) = (self.pump(conn), &mut self.parts.net);
            place +=
                usize::from(net.conns.stays_active(place, new_turn, sent, net.context.clock()));
            count += sent;
        }
        count
    }

    /// Sends what the transport has room for, and returns the number of steps.
    #[inline]
    pub(super) fn pump(&mut self, key: Key) -> usize {
        let Some(conn) = self.parts.net.conns.get(key) else { return 0 };
        let mut count = 0;
        let result = if conn.needs_turn() {
            self.pump_behind_session(key, &mut count)
        } else if conn.is_ready() && conn.has_queued() {
            self.pump_ready(key, &mut count)
        } else {
            return 0;
        };
        let net = &mut self.parts.net;
        if net.conns[key].rest(&mut self.ports, result.is_err()) {
            net.note(key, Note::BLOCKED, 0, 0);
        }
        if result == Err(Refused::Invalid) {
            let (conn, cause) = (
                &mut net.conns[key],
                "the transport refuses an operation within its stated limits",
            );
            conn.halt();
            let error = conn.loss(&net.context, conn.main(), Error::new(Status::Io, cause));
            self.parts.lose_peer(key, error);
        }
        count
    }

    #[inline(never)]
    fn pump_behind_session(&mut self, key: Key, count: &mut usize) -> Result<(), Refused> {
        let turn = self.take_turn(key, count);
        if self.parts.net.conns[key].is_ready() {
            self.pump_ready(key, count).and(turn)
        } else {
            turn
        }
    }

    #[inline(always)]
    fn pump_ready(&mut self, key: Key, count: &mut usize) -> Result<(), Refused> {
        let conn = &mut self.parts.net.conns[key];
        conn.send_answers(&mut self.ports, count)?;
        if conn.has_jobs() || conn.has(Queue::Bulk) { self.pump_queues(key, count) } else { Ok(()) }
    }

    #[inline(never)]
    fn pump_queues(&mut self, conn: Key, count: &mut usize) -> Result<(), Refused> {
        let mut ordered = self.pump_queue(conn, Queue::Starved, ORDERED_STEPS, count);
        if ordered.is_ok() {
            ordered = self.pump_queue(conn, Queue::Ordered, ORDERED_STEPS, count);
        }
        // A lane can be full for one queue and not for the other: they may use different rails.
        let batches = self.parts.net.conns[conn].batches();
        let steps = if batches { BATCHED_BULK_STEPS } else { BULK_STEPS };
        self.pump_queue(conn, Queue::Bulk, steps, count).and(ordered)
    }

    #[inline(always)]
    fn pump_queue(
        &mut self,
        conn: Key,
        queue: Queue,
        steps: usize,
        count: &mut usize,
    ) -> Result<(), Refused> {
        let end = *count + steps;
        while *count < end {
            let Parts { net, runs, sends, rma, .. } = &mut self.parts;
            let is_live = |id| {
                let op = runs.op(id).or_else(|| sends.op(id)).or_else(|| rma.op(id));
                op.is_some_and(|op| !op.is_aborted())
            };
            let Some(op) = net.conns[conn].next(queue, is_live) else { break };
            match self.step(conn, op, count)? {
                Step::Blocks => break,
                Step::Again => {}
                Step::Yields => {
                    *count += 1;
                    break;
                }
                Step::Done => self.parts.net.conns[conn].pop(queue),
            }
            *count += 1;
        }
        Ok(())
    }
}
