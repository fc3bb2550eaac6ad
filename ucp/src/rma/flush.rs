//! Flushes. One takes its turn in the connection's queue, and then asks each path that has anything
//! outstanding.

use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use ucs::{Error, Key, Result};
use uct::{Caps, Refused};

use super::{Path, Rma, Writes, refused, repeat::REPLAY};
use crate::{
    conn::{Class, Conn, Deadline, Due, Job, Net, Op, OpId, Ports, Step, Task},
    event::EndpointId,
    request::{Done, Ticket},
    status::{Kind, Request, WaitsFor},
    wire::Note,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    User,
    /// One connection's part of that flush of the worker.
    PartOf(OpId),
    /// If only what stays on the main lane follows, that lane's own fence may do.
    Barrier {
        is_for_lane: bool,
    },
    /// The end of an endpoint's close, which needs the messages to have arrived too. The peer's
    /// answer proves that it has seen the close, and so failed its own endpoint.
    Close {
        endpoint: Key,
        needs_answer: bool,
    },
    /// Likewise, for a worker that leaves.
    Goodbye,
}

pub struct Flush {
    purpose: Purpose,
    /// 0 is the goodbye. Then each rail has two: the peer is asked, and then the transport.
    stage: usize,
    covers: [u64; 3],
    unanswered: usize,
    deadline: Option<Deadline>,
}

impl Flush {
    fn new(purpose: Purpose) -> Self {
        Self { purpose, stage: 0, covers: [0; 3], unanswered: 0, deadline: None }
    }

    pub(super) fn describe(&self, op: &Op) -> Request {
        let kind = match self.purpose {
            Purpose::User | Purpose::PartOf(_) => Kind::Flush,
            Purpose::Barrier { .. } => Kind::Fence,
            Purpose::Close { .. } => Kind::Close,
            Purpose::Goodbye => Kind::Goodbye,
        };
        Request::new(kind, if self.stage > 0 { WaitsFor::Transfer } else { op.waits_for() }, None)
    }
}

impl Rma {
    #[inline]
    pub(super) fn needs_flush(&self, key: Key, conn: &Conn) -> bool {
        if !conn.is_established() {
            return conn.has_endpoints();
        }
        conn.has_jobs()
            || self.peers.get(key).is_some_and(|it| it.has_unfinished(conn) || it.fault.is_some())
    }

    /// Puts a flush behind a connection's operations.
    pub fn queue_flush(&mut self, net: &mut Net, op: Op, purpose: Purpose) -> OpId {
        let (conn, peer) = (op.conn(), self.peers.entry(op.conn()));
        let is_urgent = peer.queued > 0 || peer.has_writes();
        let class = if let Purpose::Barrier { .. } = purpose {
            Class::Barrier
        } else {
            Class::Flush { is_urgent }
        };
        net.begin(conn, op.endpoint());
        let op = self.flushes.add(op, || Flush::new(purpose));
        net.conns.enqueue(conn, Job { op, class }, 0, net.context.clock());
        net.set_has_work(true);
        op
    }

    /// Carries out a fence: for what stays on the main lane, or for everything.
    pub(super) fn barrier(&mut self, net: &mut Net, conn: Key, is_for_lane: bool) {
        let (peer, main) = (self.peers.entry(conn), net.conns[conn].rails().first());
        let is_for_lane = is_for_lane && main.is_some_and(|it| it.direct.contains(Caps::FENCE));
        (peer.is_fenced, peer.is_lane_fenced) = (peer.is_fenced && is_for_lane, true);
        (peer.has_striped, peer.queued) = (false, peer.queued + 1);
        self.queue_flush(
            net,
            Op::new(Ticket::NONE, conn, Key::NONE),
            Purpose::Barrier { is_for_lane },
        );
        // It holds up messages too.
        net.conns[conn].set_fenced(false);
    }

    /// Starts the user's flush of an endpoint, or of all.
    #[inline]
    pub fn flush(
        &mut self,
        net: &mut Net,
        endpoint: Option<EndpointId>,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<()> {
        // Stores to mapped memory have taken effect once other processors can see them.
        fence(Ordering::SeqCst);
        let conn = endpoint.map(|id| net.endpoints.route(id)).transpose()?;
        if conn.is_none() && !net.conns.touched().is_empty() {
            net.conns.retain_touched(|key, conn| self.needs_flush(key, conn));
        }
        let id = match conn.zip(endpoint) {
            Some((conn, id)) if self.needs_flush(conn, &net.conns[conn]) => {
                self.queue_flush(net, Op::new(ticket, conn, id.0), Purpose::User)
            }
            None if !net.conns.touched().is_empty() => self.flush_all(net, ticket),
            found => {
                let error = self.lost_writes.take_if(|_| found.is_none());
                net.events.complete_in_turn(ticket, Done::new(error));
                return Ok(());
            }
        };
        if let Some((limit, (_, flush))) = limit.zip(self.flushes.get(id)) {
            flush.deadline = Some(net.agenda.after(limit, Due::Flush(id)));
        }
        Ok(())
    }

    fn flush_all(&mut self, net: &mut Net, ticket: Ticket) -> OpId {
        let mut op = Op::new(ticket, Key::NONE, Key::NONE);
        op.fail(self.lost_writes.take());
        (1..net.conns.touched().len()).for_each(|_| op.expect());
        let whole = self.flushes.add(op, || Flush::new(Purpose::User));
        for place in 0..net.conns.touched().len() {
            let op = Op::new(Ticket::NONE, net.conns.touched()[place], Key::NONE);
            self.queue_flush(net, op, Purpose::PartOf(whole));
        }
        whole
    }

    pub fn step_flush(
        &mut self,
        net: &mut Net,
        ports: &mut Ports,
        id: OpId,
    ) -> Result<Step, Refused> {
        let Some((op, flush)) = self.flushes.live(id) else { return Ok(Step::Done) };
        let (conn, peer) = (&mut net.conns[op.conn()], self.peers.entry(op.conn()));
        let is_barrier = matches!(flush.purpose, Purpose::Barrier { .. });
        if op.has_started() || peer.copying > 0 || peer.replays > 0 {
            return Ok(Step::Blocks);
        } else if flush.stage == 0
            && flush.purpose == (Purpose::Barrier { is_for_lane: true })
            // The connection may have moved to other lanes since.
            && conn.rails()[0].direct.contains(Caps::FENCE)
            && !peer.is_pending(Path::Emulated)
            && !peer.is_pending(Path::Striped)
            // A get that had to be repeated would meet the puts behind the fence.
            && !(conn.has_session() && peer.reading[Path::Native as usize] > 0)
        {
            ports.iface(conn.main().iface)?.fence(conn.main().ep)?;
            peer.has_atomics = false;
            if op.release() {
                self.complete_flush(net, id);
            }
            return Ok(Step::Done);
        } else if flush.stage == 0 {
            peer.has_atomics &= !is_barrier;
            if flush.purpose == Purpose::Goodbye {
                conn.main_outlet(ports).send_note(&Note::new(Note::GOODBYE, 0, 0))?;
            }
            (flush.stage, flush.covers) = (1, peer.written);
        }
        let is_deep = matches!(flush.purpose, Purpose::Close { .. } | Purpose::Goodbye);
        let is_striped = peer.is_pending(Path::Striped);
        while let Some(&rail) = conn.rails().get((flush.stage - 1) / 2) {
            let is_main = flush.stage <= 2;
            match rail.link.filter(|_| rail.has_messages) {
                Some(link) if flush.stage % 2 == 1 => {
                    let needs_answer = is_main
                        && matches!(flush.purpose, Purpose::Close { needs_answer: true, .. });
                    if needs_answer || ((is_main || is_striped) && peer.is_pending(Path::Emulated))
                    {
                        peer.may_ask()?;
                        conn.outlet(ports, link).send_note(&Note::new(Note::FLUSH, id.0, 0))?;
                        (peer.flushing, flush.unanswered) =
                            (peer.flushing + 1, flush.unanswered + 1);
                        op.expect();
                    }
                }
                Some(link)
                    if is_deep || is_striped || (is_main && peer.is_pending(Path::Native)) =>
                {
                    let was_corked = conn.cork(ports, false);
                    let posted = ports.iface(link.iface)?.flush(link.ep, id.token());
                    conn.cork(ports, was_corked);
                    op.track(posted)?;
                }
                _ => {}
            }
            flush.stage += 1;
        }
        if is_barrier {
            op.start();
        }
        if op.release() {
            self.complete_flush(net, id);
        } else if is_barrier {
            return Ok(Step::Blocks);
        }
        Ok(Step::Done)
    }

    pub fn on_flushed(&mut self, net: &mut Net, conn: Key, id: OpId, has_fault: bool) {
        if id == REPLAY {
            return self.on_replayed(net, conn, has_fault.then(refused));
        }
        let peer = self.peers.entry(conn);
        peer.flushing = peer.flushing.saturating_sub(1);
        let Some((op, flush)) = self.flushes.named(conn, id).filter(|(_, it)| it.unanswered > 0)
        else {
            // The flush has timed out, so the next one tells.
            return self.keep_fault(net, conn, has_fault.then(refused));
        };
        flush.unanswered -= 1;
        op.fail(has_fault.then(refused));
        if op.release() {
            self.complete_flush(net, id);
        }
    }

    /// Has the flushes that are under way wait for the end of a replay, whatever answers they get.
    pub(super) fn hold_flushes(&mut self, conn: Key) {
        for id in self.flushes.of(conn) {
            if let Some((op, _)) = self.flushes.live(id).filter(|it| it.1.stage > 0) {
                op.strand();
            }
        }
    }

    /// Ends a flush at once: it has lent no buffer, and a token that comes back finds nothing.
    pub fn give_up_flush(&mut self, net: &mut Net, id: OpId, error: Error) {
        let Some((op, _)) = self.flushes.get(id) else { return };
        // A flush of the worker passes on what it has learnt so far.
        if op.conn() == Key::NONE {
            self.lost_writes = self.lost_writes.take().or(op.take_error());
        }
        let _whatever_it_waits_for = op.abort(Some(error));
        self.complete_flush(net, id);
    }

    /// Whether a goodbye has yet to arrive.
    pub fn is_saying_goodbye(&self) -> bool {
        self.flushes
            .iter()
            .any(|(_, op, flush)| flush.purpose == Purpose::Goodbye && !op.is_aborted())
    }

    /// Reports a flush that has ended.
    pub fn complete_flush(&mut self, net: &mut Net, id: OpId) {
        let Some((mut op, flush)) = self.flushes.remove(id) else { return };
        let ((ticket, mut error), conn) = (net.end(&mut op), op.conn());
        net.agenda.cancel(flush.deadline);
        if !op.is_aborted() {
            self.prove_puts(net, conn, flush.covers[Path::Native as usize]);
        }
        if let Some(peer) = self.peers.get_mut(conn) {
            if !op.is_aborted() {
                peer.flushed =
                    std::array::from_fn(|path| peer.flushed[path].max(flush.covers[path]));
                error = error.or(peer.fault.take());
                if !peer.journals.is_empty() && !peer.has_writes() {
                    peer.journals.iter_mut().for_each(Writes::clear);
                }
            }
            if let Purpose::Barrier { .. } = flush.purpose {
                (peer.queued, peer.fault) = (peer.queued - 1, error.take());
                net.schedule(conn);
            }
            peer.lift_fence(&mut net.conns[conn]);
        }
        match flush.purpose {
            Purpose::User => net.events.complete_in_turn(ticket, Done::new(error)),
            Purpose::Close { endpoint, .. } => net.defer(Task::Flushed(endpoint, error)),
            Purpose::PartOf(whole) => match self.flushes.live(whole) {
                Some((op, _)) => {
                    self.lost_writes.take_if(|_| error.is_some());
                    op.fail(error);
                    if op.release() {
                        self.complete_flush(net, whole);
                    }
                }
                // The whole has timed out, so the next flush tells.
                None => self.keep_fault(net, conn, error.filter(|_| !op.is_aborted())),
            },
            Purpose::Barrier { .. } | Purpose::Goodbye => {}
        }
    }
}
