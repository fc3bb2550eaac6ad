//! Operations in flight, and the one place where they complete.

use std::sync::Arc;

use ucs::{Error, Result, Status};
use uct::{Memory, Refused, Token};

use super::{
    Key, State, flush, links::Chore, receive, rendezvous, rma, send, serve, stream, wire::Note,
};
use crate::raw::{Cancel, Canceled, Done, Posted, Ticket};

pub enum Kind {
    Send(send::Send),
    /// A synchronous send that has left whole.
    Unmatched,
    Push(rendezvous::Push),
    Receive(receive::Matched),
    Stream(stream::Append),
    Access(rma::Access),
    Flush(flush::Flush),
    Serve(serve::Serve),
}

/// It completes when `waits` and `tokens` are both 0.
pub struct Op {
    pub kind: Kind,
    pub ticket: Ticket,
    pub conn: Key,
    /// The endpoint whose close waits for it.
    pub endpoint: Key,
    /// Its place in a queue, and each answer that it needs.
    pub waits: u32,
    /// What it has in flight in transports, which may still touch its buffer.
    pub tokens: u32,
    /// Some of it has left, so it cannot simply be dropped.
    pub started: bool,
    /// It waits only for its tokens.
    pub aborted: bool,
    pub error: Option<Error>,
    /// Registrations that it needs until it ends.
    pub pins: Vec<Arc<Memory>>,
}

impl Op {
    /// An operation that waits for one thing.
    #[inline(always)]
    pub fn new(kind: Kind, ticket: Ticket, conn: Key, endpoint: Key) -> Self {
        Self {
            kind,
            ticket,
            conn,
            endpoint,
            waits: 1,
            tokens: 0,
            started: false,
            aborted: false,
            error: None,
            pins: Vec::new(),
        }
    }

    /// Whether the owner has started it, rather than a peer.
    pub fn is_owners(&self) -> bool {
        match &self.kind {
            Kind::Receive(matched) => matched.buffers == Key::NONE,
            kind => !matches!(kind, Kind::Serve(_)),
        }
    }
}

/// Counts a posted operation among `tokens` unless it is done, and then gives its value.
#[inline]
pub fn track(
    tokens: &mut u32,
    posted: Result<uct::Posted, Refused>,
) -> Result<Option<u64>, Refused> {
    Ok(match posted? {
        uct::Posted::Done(value) => Some(value),
        uct::Posted::Pending => {
            *tokens += 1;
            None
        }
    })
}

#[inline]
pub fn token(op: Key) -> Token {
    Token(op.bits())
}

pub fn canceled() -> Error {
    Error::new(Status::Canceled, "the operation was cancelled")
}

/// The result of an operation that has succeeded within its call.
#[inline(always)]
pub fn done_now(ticket: Ticket) -> Result<Posted> {
    Ok(Posted::Done(Done::new(ticket, None)))
}

impl State {
    #[inline(always)]
    pub(super) fn add_op(&mut self, op: Op) -> Key {
        self.count_in(op.ticket, op.conn, op.endpoint);
        self.ops.insert(op)
    }

    /// Adds a synchronous send that has left whole.
    #[inline(always)]
    pub(super) fn add_unmatched(&mut self, ticket: Ticket, conn: Key, endpoint: Key) {
        self.count_in(ticket, conn, endpoint);
        let op = || Op::new(const { Kind::Unmatched }, ticket, conn, endpoint);
        let key = self.ops.insert_with(op);
        self.ops[key].started = true;
    }

    #[inline(always)]
    fn count_in(&mut self, ticket: Ticket, conn: Key, endpoint: Key) {
        if self.tickets.is_some() {
            self.index_next_op(ticket);
        }
        if let Some(conn) = self.conns.get_mut(conn) {
            conn.ops += 1;
        }
        if let Some(endpoint) = self.endpoints.get_mut(endpoint) {
            endpoint.ops += 1;
        }
    }

    #[cold]
    fn index_next_op(&mut self, ticket: Ticket) {
        self.tickets.take_if(|tickets| tickets.len() > 2 * self.ops.len());
        self.tickets.iter_mut().for_each(|tickets| _ = tickets.insert(ticket, self.ops.next_key()));
    }

    /// The operation that was posted on `endpoint` with `ticket`.
    fn find_op(&mut self, endpoint: Key, ticket: Ticket) -> Option<Key> {
        let all = || self.ops.iter().map(|(key, op)| (op.ticket, key)).collect();
        let key = *self.tickets.get_or_insert_with(all).get(&ticket)?;
        self.ops.get(key).filter(|op| op.ticket == ticket && op.endpoint == endpoint).map(|_| key)
    }

    /// The live operation that a frame from `conn` names.
    #[inline]
    pub(super) fn op_named(&mut self, conn: Key, id: u64) -> Option<(Key, &mut Op)> {
        let key = Key::from_bits(id);
        self.ops.get_mut(key).filter(|op| op.conn == conn && !op.aborted).map(|op| (key, op))
    }

    /// One of the things that `key` waits for has happened.
    #[inline]
    pub(super) fn release(&mut self, key: Key) {
        if let Some(op) = self.ops.get_mut(key).filter(|op| !op.aborted) {
            op.waits -= 1;
            if op.waits == 0 && op.tokens == 0 {
                self.complete(key);
            }
        }
    }

    /// Stops an operation. It completes as soon as the transports have let go.
    pub(super) fn abort(&mut self, key: Key, error: Option<Error>) {
        let Some(op) = self.ops.get_mut(key).filter(|op| !op.aborted) else { return };
        (op.aborted, op.waits, op.error) = (true, 0, error);
        if op.tokens == 0 {
            self.complete(key);
        }
    }

    /// Ends at once an operation that has lent no buffer: one that has not started, or a flush.
    /// A token of it that comes back later finds nothing.
    pub(super) fn give_up(&mut self, key: Key, error: Error) {
        // A flush of the worker passes on what it has learnt so far.
        if let Some(op) = self.ops.get_mut(key).filter(|op| op.conn == Key::NONE) {
            self.lost_writes = self.lost_writes.take().or(op.error.take());
        }
        self.abort(key, Some(error));
        self.complete(key);
    }

    /// Aborts the operations that `pick` accepts, flushes last. With `harmless`, flushes succeed
    /// if nothing else was lost.
    pub(super) fn abort_ops(&mut self, pick: impl Fn(&Op) -> bool, error: &Error, harmless: bool) {
        let is_flush = |op: &Op| matches!(op.kind, Kind::Flush(_));
        let work = self.ops.keys(|op| pick(op) && !is_flush(op));
        let harmless = harmless && work.iter().all(|key| self.ops[*key].endpoint == Key::NONE);
        for key in work {
            self.abort(key, Some(error.clone()));
        }
        for key in self.ops.keys(|op| pick(op) && is_flush(op)) {
            self.abort(key, (!harmless).then(|| error.clone()));
        }
    }

    /// A transport has finished with one of an operation's tokens.
    pub(super) fn completed(&mut self, key: Key, result: Result<u64>) {
        let Some(op) = self.ops.get_mut(key) else { return };
        op.tokens -= 1;
        match (&mut op.kind, result) {
            _ if op.aborted => {}
            (Kind::Receive(receive::Matched { fetch: Some(fetch), .. }), result) => {
                fetch.fault = fetch.fault.take().or(result.err());
                if op.tokens == 0 && fetch.posted {
                    return self.chore(Chore::Fetched(key));
                }
            }
            (Kind::Access(access), Ok(value)) => access.fetched = value,
            (_, Ok(_)) => {}
            (_, Err(error)) if error.status() == Status::RemoteAccess => op.error = Some(error),
            // The link is going, and its loss will end the operation with a better account.
            (_, Err(error)) => {
                op.waits += 1;
                if let Some(conn) = self.conns.get(op.conn) {
                    return self.link_lost(conn.main, error);
                }
            }
        }
        if op.waits == 0 && op.tokens == 0 {
            self.complete(key);
        }
    }

    pub(super) fn complete(&mut self, key: Key) {
        match self.ops.get(key) {
            // These bring nothing back, and so need not be moved.
            Some(&Op {
                kind: Kind::Send(_) | Kind::Unmatched | Kind::Push(_) | Kind::Stream(_),
                error: None,
                ticket,
                conn,
                endpoint,
                ..
            }) => {
                self.ops.discard(key);
                self.events.push_plain(ticket, 0, 0);
                let parting = self.count_off(conn);
                self.go_on_without(endpoint, parting);
            }
            _ => self.complete_with_result(key),
        }
    }

    #[inline(never)]
    fn complete_with_result(&mut self, key: Key) {
        let Some(Op { kind, ticket, conn, endpoint, error, aborted, .. }) = self.ops.remove(key)
        else {
            return;
        };
        let (mut done, parting) = (Done::new(ticket, error), self.count_off(conn));
        if let Some(conn) = self.conns.get_mut(conn) {
            match &kind {
                Kind::Access(access) => conn.rma.settled(access.reading),
                Kind::Receive(receive) if receive.is_get => {
                    conn.rma.settled(Some(flush::Path::Emulated))
                }
                _ => {}
            }
        }
        match kind {
            Kind::Receive(receive @ receive::Matched { buffers: Key::NONE, .. }) => {
                done = receive.finish(done)
            }
            Kind::Receive(receive) => {
                self.buffered(receive.buffers, receive.finish(done));
                return self.go_on_without(endpoint, parting);
            }
            Kind::Send(send) => done.value = send.refusal.into(),
            Kind::Access(access) => access.finish(&mut done),
            Kind::Flush(flush) => self.finish_flush(conn, flush, aborted, &mut done),
            Kind::Unmatched | Kind::Push(_) | Kind::Stream(_) | Kind::Serve(_) => {}
        }
        if ticket == Ticket::NONE && endpoint != Key::NONE {
            self.keep_fault(
                conn,
                done.error.take().filter(|error| error.status() == Status::RemoteAccess),
            );
        }
        self.report(done);
        self.go_on_without(endpoint, parting);
    }

    /// Takes an operation from its connection's count. Gives `key` back if a parting waited for it.
    #[inline(always)]
    fn count_off(&mut self, key: Key) -> Option<Key> {
        let conn = self.conns.get_mut(key)?;
        conn.ops -= 1;
        (conn.may_part && conn.ops == 0).then_some(key)
    }

    /// Lets a close or a parting go on, if it waited for the operation that has just ended.
    #[inline(always)]
    fn go_on_without(&mut self, endpoint: Key, parting: Option<Key>) {
        if let Some(owner) = self.endpoints.get_mut(endpoint) {
            owner.ops -= 1;
            if owner.ops == 0 && owner.closing.is_some() {
                self.go_on_closing(endpoint);
            }
        }
        if let Some(conn) = parting {
            self.part_if_unused(conn);
        }
    }

    /// What a posting call returns for the operation that it has made.
    #[inline]
    pub(super) fn posted(&mut self, key: Key, ticket: Ticket) -> Result<Posted> {
        let posted = match self.ops.get(key) {
            Some(_) => Posted::Pending,
            None => self.take_back(ticket),
        };
        self.pace.rouse();
        Ok(posted)
    }

    /// Whether a flush or a close that has ended must let earlier completions be seen first.
    pub(super) fn is_behind_events(&self, ticket: Ticket) -> bool {
        self.events.len() > 1 && ticket != Ticket::NONE
    }

    pub fn report_later(&mut self, done: Done) {
        self.report(done);
        self.pace.rouse();
    }

    pub fn withdraw(&mut self, chosen: impl FnMut(Ticket) -> bool) -> Vec<Done> {
        self.events.withdraw(chosen)
    }

    /// The completion of an operation that has ended within its call, unless others have followed.
    pub(super) fn take_back(&mut self, ticket: Ticket) -> Posted {
        match self.events.take_last(ticket) {
            Some(done) => Posted::Done(done),
            _ if ticket == Ticket::NONE => Posted::Done(Done::new(ticket, None)),
            _ => Posted::Pending,
        }
    }

    pub fn cancel(&mut self, what: Cancel, ticket: Ticket) -> Canceled {
        let endpoint = match what {
            Cancel::TagRecv(want) => {
                let found = self.posted.cancel(want, ticket);
                return found.map_or(Canceled::TooLate, |_| Canceled::Now);
            }
            Cancel::On(endpoint) => endpoint.0,
        };
        if self.cancel_stream_recv(endpoint, ticket) {
            return Canceled::Now;
        }
        let Some(key) = self.find_op(endpoint, ticket) else { return Canceled::TooLate };
        let outcome = self.recall(key, true);
        self.follow_up();
        self.pace.rouse();
        outcome
    }

    /// Ends an operation if nothing of it has left, or else asks for its offer back. Without
    /// `silently` its endpoint is going, and it stops waiting for the peer's user too.
    pub(super) fn recall(&mut self, key: Key, silently: bool) -> Canceled {
        let Some(op) = self.ops.get_mut(key).filter(|op| !op.aborted) else {
            return Canceled::TooLate;
        };
        if !op.started {
            if silently {
                op.ticket = Ticket::NONE;
            }
            self.give_up(key, canceled());
            return Canceled::Now;
        }
        match &mut op.kind {
            Kind::Send(send) if send.is_offered() => {
                let conn = op.conn;
                self.note(conn, Note::WITHDRAW, key.bits(), (!silently).into());
                Canceled::Asked
            }
            Kind::Send(send) if !silently && send.awaits_match() => {
                (send.unanswered, op.error) = (false, Some(canceled()));
                self.release(key);
                Canceled::Asked
            }
            Kind::Unmatched | Kind::Stream(_) if !silently => {
                self.abort(key, Some(canceled()));
                Canceled::Asked
            }
            _ => Canceled::TooLate,
        }
    }
}
