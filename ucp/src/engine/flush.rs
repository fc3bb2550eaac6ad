//! Flush and fence.
//!
//! A flush takes its turn in the connection's queue, and then asks each path that has anything
//! outstanding. A fence only marks the connection: the next access or message that could
//! overtake what came before is preceded by a flush that holds up the queue.

use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use ucs::{Error, Result};
use uct::{Caps, Refused};

use super::{
    Key, State,
    bypass::{Absence, Bypass},
    conn::{Conn, Detour},
    deadline::{Deadline, Due},
    endpoint::Endpoint,
    op::{Kind, Op, done_now, token, track},
    pump::Step,
    rma::refused,
    wire::Note,
};
use crate::raw::{Done, EndpointId, Posted, Ticket};

/// Requests that may wait for the peer's answer, which it has to hold until we take it.
const MAX_ASKED: usize = 1 << 16;

/// How an access that is not to mapped memory travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Emulated,
    Native,
}

/// What a connection has outstanding, by path.
#[derive(Debug, Default)]
pub struct Unflushed {
    written: [u64; 2],
    flushed: [u64; 2],
    /// Gets and fetching atomics that wait for data.
    pub reading: [usize; 2],
    /// Flushes that the peer has not answered.
    flushing: usize,
    /// Accesses and barriers that have gone through the queue and are not complete.
    pub queued: usize,
    pub fenced: bool,
    /// A refusal that came to a barrier, and that the next flush reports.
    fault: Option<Error>,
    /// We have refused a put or atomic of the peer, and its next flush hears of that.
    pub refused_peer: bool,
    pub bypass: Bypass,
    pub absence: Absence,
}

impl Unflushed {
    #[inline(always)]
    pub fn wrote(&mut self, path: Path) {
        self.written[path as usize] += 1;
    }

    #[inline]
    pub fn has_writes(&self) -> bool {
        self.written != self.flushed
    }

    /// Refuses a request that needs an answer while too many wait for theirs.
    #[inline]
    pub fn may_ask(&self) -> Result<(), Refused> {
        let asked = self.reading[Path::Emulated as usize] + self.flushing;
        (asked < MAX_ASKED).then_some(()).ok_or(Refused::Full)
    }

    pub fn emulated_writes(&self) -> u64 {
        self.written[Path::Emulated as usize]
    }

    /// Whether every access is known to have taken effect, though a refusal may be unreported.
    pub fn is_applied(&self) -> bool {
        let is_served = self.emulated_writes() == self.bypass.served();
        self.queued == 0
            && !self.is_pending(Path::Native)
            && (is_served || !self.is_pending(Path::Emulated))
    }

    /// An access has completed.
    pub fn settled(&mut self, reading: Option<Path>) {
        self.queued -= 1;
        reading.into_iter().for_each(|path| self.reading[path as usize] -= 1);
    }

    #[inline]
    fn is_pending(&self, path: Path) -> bool {
        let path = path as usize;
        self.written[path] != self.flushed[path] || self.reading[path] > 0
    }
}

impl Conn {
    #[inline]
    fn needs_flush(&self) -> bool {
        if !self.is_ready() {
            return !self.channels.is_empty();
        }
        self.detour.contains(Detour::QUEUED)
            || self.rma.queued > 0
            || self.rma.has_writes()
            || self.rma.fault.is_some()
    }

    /// Whether a fence lies between earlier accesses and one on `path`, which is `None` for mapped
    /// memory and while it is not known.
    #[inline(always)]
    pub fn needs_barrier(&mut self, path: Option<Path>) -> bool {
        self.rma.fenced = self.rma.fenced && self.has_unfinished();
        let rma = &self.rma;
        rma.fenced
            && (rma.queued > 0
                || self.detour.contains(Detour::QUEUED)
                || match path {
                    Some(Path::Emulated) => rma.is_pending(Path::Native),
                    Some(Path::Native) => {
                        rma.is_pending(Path::Emulated)
                            || !self.rails[0].direct.contains(Caps::RMA_ORDERED)
                    }
                    None => true,
                })
    }

    /// Whether a fence would have anything to wait for.
    #[inline(always)]
    fn has_unfinished(&self) -> bool {
        self.rma.queued > 0 || self.rma.has_writes() || self.detour.contains(Detour::QUEUED)
    }

    /// Whether a fence lies between a message and earlier accesses that it could overtake.
    #[inline(always)]
    pub fn fence_holds_messages(&self) -> bool {
        let puts_lag = || {
            self.rma.is_pending(Path::Native) && !self.rails[0].direct.contains(Caps::PUT_THEN_AM)
        };
        self.rma.fenced && (self.rma.queued > 0 || puts_lag())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    User,
    /// One connection's part of that flush of the worker.
    PartOf(Key),
    Barrier,
    /// The end of that endpoint's close, which needs the messages to have arrived too.
    Close(Key),
    /// Likewise, for a worker that leaves.
    Goodbye,
}

pub struct Flush {
    pub purpose: Purpose,
    /// 0 is the goodbye, 1 the emulated path, and then come the rails.
    stage: usize,
    covers: [u64; 2],
    unanswered: bool,
    deadline: Option<Deadline>,
}

impl Flush {
    pub fn new(purpose: Purpose) -> Self {
        Self { purpose, stage: 0, covers: [0; 2], unanswered: false, deadline: None }
    }
}

impl State {
    #[inline(always)]
    pub(super) fn touch(&mut self, key: Key) {
        if !std::mem::replace(&mut self.conns[key].touched, true) {
            self.touched.push(key);
            if self.touched.len() > 2 * self.conns.len() {
                self.prune_touched();
            }
        }
    }

    fn prune_touched(&mut self) {
        self.touched.retain(|key| {
            self.conns.get_mut(*key).is_some_and(|conn| {
                conn.touched = conn.needs_flush();
                conn.touched
            })
        });
    }

    #[inline]
    pub fn fence(&mut self) {
        fence(Ordering::Release);
        if !self.touched.is_empty() {
            self.prune_touched();
            for key in &self.touched {
                let conn = &mut self.conns[*key];
                conn.rma.fenced = conn.has_unfinished();
                conn.detour.set(Detour::FENCED, conn.fence_holds_messages());
            }
        }
    }

    pub(super) fn barrier(&mut self, conn: Key) {
        let rma = &mut self.conns[conn].rma;
        (rma.fenced, rma.queued) = (false, rma.queued + 1);
        self.enqueue(Op::new(
            Kind::Flush(Flush::new(Purpose::Barrier)),
            Ticket::NONE,
            conn,
            Key::NONE,
        ));
    }

    #[inline]
    pub fn flush(
        &mut self,
        endpoint: Option<EndpointId>,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        // Stores to mapped memory have taken effect once other processors can see them.
        fence(Ordering::SeqCst);
        let pending = match endpoint {
            None => !self.touched.is_empty() || self.lost_writes.is_some(),
            Some(id) if self.endpoints.get(id.0).is_some_and(|it| it.harmless && it.ops == 0) => {
                false
            }
            Some(id) => self.conns[self.route(id)?].needs_flush(),
        };
        match pending {
            true => self.start_flush(endpoint, limit, ticket),
            false if self.events.is_empty() || ticket == Ticket::NONE => done_now(ticket),
            false => Ok(self.flush_behind_events(ticket)),
        }
    }

    /// Nothing is outstanding, but completions wait for the owner, and must be seen first.
    #[cold]
    fn flush_behind_events(&mut self, ticket: Ticket) -> Posted {
        self.events.push_plain(ticket, 0, 0);
        self.pace.rouse();
        Posted::Pending
    }

    #[inline(never)]
    fn start_flush(
        &mut self,
        endpoint: Option<EndpointId>,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        let flush = |purpose| Kind::Flush(Flush::new(purpose));
        let key = if let Some(id) = endpoint {
            self.enqueue(Op::new(flush(Purpose::User), ticket, self.route(id)?, id.0))
        } else {
            self.prune_touched();
            let (waits, error) = (1 + self.touched.len() as u32, self.lost_writes.take());
            let key = self.add_op(Op {
                waits,
                error,
                ..Op::new(flush(Purpose::User), ticket, Key::NONE, Key::NONE)
            });
            for conn in self.touched.clone() {
                self.enqueue(Op::new(flush(Purpose::PartOf(key)), Ticket::NONE, conn, Key::NONE));
            }
            self.release(key);
            key
        };
        self.pump_all(false);
        if let Some(limit) = limit.filter(|_| self.ops.get(key).is_some()) {
            let deadline = self.after(limit, Due::Flush(key));
            if let Kind::Flush(flush) = &mut self.ops[key].kind {
                flush.deadline = Some(deadline);
            }
        }
        if self.is_behind_events(ticket) {
            self.pace.rouse();
            return Ok(Posted::Pending);
        }
        self.posted(key, ticket)
    }

    pub(super) fn step_flush(&mut self, conn_key: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn_key], &mut self.ops[key]);
        let Kind::Flush(flush) = &mut op.kind else { return Err(Refused::Invalid) };
        let deep = matches!(flush.purpose, Purpose::Close(_) | Purpose::Goodbye);
        if flush.stage == 0 {
            if flush.purpose == Purpose::Goodbye {
                self.ports.send_note(conn.main, &Note::new(Note::GOODBYE, 0, 0))?;
            }
            (flush.stage, flush.covers) = (1, conn.rma.written);
        }
        if flush.stage == 1 {
            // The answer proves that the peer has seen the close, and so failed its endpoint.
            let tells_peer = matches!(flush.purpose, Purpose::Close(endpoint)
                if self.endpoints.get(endpoint).is_some_and(Endpoint::is_introduced));
            if tells_peer || conn.rma.is_pending(Path::Emulated) {
                conn.rma.may_ask()?;
                self.ports.send_note(conn.main, &Note::new(Note::FLUSH, key.bits(), 0))?;
                conn.rma.flushing += 1;
                (flush.unanswered, op.waits) = (true, op.waits + 1);
            }
            flush.stage = 2;
        }
        while let Some(rail) = conn.rails.get(flush.stage - 2) {
            let talks = self.ports.attr(rail.lane.local).caps.contains(Caps::AM_BCOPY);
            if let Some(link) = rail.link.filter(|link| {
                (deep && talks) || (*link == conn.main && conn.rma.is_pending(Path::Native))
            }) {
                let (iface, corked) =
                    (self.ports.iface(link.iface)?, conn.batches && link == conn.main);
                corked.then(|| iface.uncork(link.ep));
                let posted = iface.flush(link.ep, token(key));
                corked.then(|| iface.cork(link.ep));
                track(&mut op.tokens, posted)?;
            }
            flush.stage += 1;
        }
        if flush.purpose != Purpose::Barrier {
            return Ok(Step::Finished);
        }
        if !std::mem::replace(&mut op.started, true) {
            self.release(key);
        }
        Ok(if self.ops.get(key).is_some() { Step::Blocks } else { Step::Parked })
    }

    /// Keeps a failure that no request can report for the connection's next flush.
    pub(super) fn keep_fault(&mut self, key: Key, error: Option<Error>) {
        if let Some(conn) = self.conns.get_mut(key).filter(|_| error.is_some()) {
            conn.rma.fault = error;
            self.touch(key);
        }
    }

    pub(super) fn on_flushed(&mut self, conn: Key, id: u64, fault: bool) {
        let rma = &mut self.conns[conn].rma;
        rma.flushing = rma.flushing.saturating_sub(1);
        match self.op_named(conn, id) {
            Some((
                key,
                Op { kind: Kind::Flush(flush @ Flush { unanswered: true, .. }), error, .. },
            )) => {
                flush.unanswered = false;
                *error = error.take().or_else(|| fault.then(refused));
                self.release(key);
            }
            // The flush has timed out, so the next one tells.
            _ => self.keep_fault(conn, fault.then(refused)),
        }
    }

    pub(super) fn finish_flush(&mut self, key: Key, flush: Flush, aborted: bool, done: &mut Done) {
        self.deadlines.cancel(flush.deadline);
        if let Some(Conn { rma, .. }) = self.conns.get_mut(key) {
            if !aborted {
                rma.flushed = [0, 1].map(|path| rma.flushed[path].max(flush.covers[path]));
                done.error = done.error.take().or(rma.fault.take());
            }
            if flush.purpose == Purpose::Barrier {
                rma.settled(None);
                rma.fault = done.error.take();
                self.schedule(key);
            }
        }
        match flush.purpose {
            Purpose::Close(endpoint) => self.finish_close(endpoint, done.error.take()),
            // The whole has timed out, so the next flush tells.
            Purpose::PartOf(whole) if self.ops.get(whole).is_none() && !aborted => {
                self.keep_fault(key, done.error.take())
            }
            Purpose::PartOf(whole) => {
                if let Some(op) =
                    self.ops.get_mut(whole).filter(|op| op.error.is_none() && done.error.is_some())
                {
                    op.error = done.error.take();
                    self.lost_writes = None;
                }
                self.release(whole);
            }
            Purpose::User | Purpose::Barrier | Purpose::Goodbye => {}
        }
    }
}
