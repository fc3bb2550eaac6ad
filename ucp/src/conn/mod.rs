//! Connections and all that protocols need of them: lanes, send queues, credit, endpoints, the
//! bookkeeping of operations in flight, and timers. Nothing here knows what a frame means.
//!
//! [`Ports`] lies apart from [`Net`], because a transport is borrowed while it delivers. So what
//! handles a frame cannot send. It queues a note or a job, or [defers](Net::defer) a task, and the
//! worker sees to those when the poll has returned.

mod agenda;
mod connection;
mod copies;
mod endpoint;
mod op;
mod outlet;
mod port;
mod protocols;
mod queue;
#[cfg(test)]
pub mod rig;
mod table;

use std::sync::Arc;

use ucs::{Error, Key, engine::Alarm};
use wireup::{Address, Link};

pub use agenda::{Agenda, Deadline, Due, Task};
pub use connection::{Conn, Rail, Spare};
pub use copies::Copies;
pub use endpoint::{Endpoint, Endpoints, Holder, INTRODUCED, closed, other_end};
pub use op::{Halt, Kind, Op, OpId, Ops, RangeTokens, Step};
pub use outlet::Outlet;
pub use port::Ports;
pub use protocols::{Protocols, Scheme, UCX_EAGER_MOST, Zcopy};
pub use queue::{Class, Job, Queue};
pub use table::{Bound, Conns, Side};

use crate::{
    event::Events,
    flow::{self, AccountId, Grant, Held, Part},
    memory::{Context, PeerCopy, Pool},
    request::Ticket,
    session::Session,
    wire::{Note, Rtr, Violation},
};

/// Each account has its connection, and its peer.
pub type Flow = flow::Receiver<(Key, Arc<Address>)>;

/// What every protocol works on. Each field guards its own state.
pub struct Net {
    pub context: Context,
    pub conns: Conns,
    pub endpoints: Endpoints,
    pub flow: Flow,
    pub events: Events,
    pub agenda: Agenda,
    /// For messages that nobody has asked for yet.
    pub pool: Pool,
    pub range_tokens: RangeTokens,
    pub copies: Copies,
    /// There is a task, or a connection got something to send, since this was last taken.
    has_work: bool,
}

impl Net {
    pub fn new(context: &Context, alarm: Alarm) -> Self {
        Self {
            context: context.clone(),
            conns: Conns::default(),
            endpoints: Endpoints::default(),
            flow: Flow::new(context.settings().max_unexpected.0),
            events: Events::default(),
            agenda: Agenda::new(alarm, context.clock().clone()),
            pool: Pool::default(),
            range_tokens: RangeTokens::default(),
            copies: Copies::new(&context.0.gpu.gpus),
            has_work: false,
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    #[inline]
    pub fn set_has_work(&mut self, has_work: bool) {
        self.has_work = has_work;
    }

    #[inline(never)]
    pub fn defer(&mut self, task: Task) {
        self.agenda.push(task);
        self.has_work = true;
    }

    pub fn link_lost(&mut self, link: Link, error: Error) {
        self.agenda.lose(link, error);
        self.has_work = true;
    }

    /// Has a connection's queues looked at when transports can next be called.
    #[inline]
    pub fn schedule(&mut self, conn: Key) {
        self.conns.activate(conn);
        self.has_work = true;
    }

    /// Queues a note, unless the connection has ended.
    #[inline]
    pub fn note(&mut self, conn: Key, kind: u64, about: u64, value: u64) {
        if let Some(it) = self.conns.get_mut(conn) {
            it.queues.push_note(Note::new(kind, about, value));
            self.schedule(conn);
        }
    }

    pub fn queue_rtr(&mut self, conn: Key, rtr: Rtr, keys: Vec<u8>) {
        self.conns[conn].queues.push_rtr(rtr, keys);
        self.schedule(conn);
    }

    /// Queues a transfer that the peer has agreed to, or an answer to it.
    pub fn queue_bulk(&mut self, conn: Key, op: OpId) {
        self.conns[conn].queues.push_bulk(op);
        self.schedule(conn);
    }

    /// Lets such a transfer go on, ahead of those that have yet to pin anything.
    pub fn resume_bulk(&mut self, conn: Key, op: OpId) {
        self.conns[conn].queues.resume_bulk(op);
        self.schedule(conn);
    }

    /// Gives an operation a token for each of these copies.
    pub fn post_copies(&mut self, (op, id): (&mut Op, OpId), copies: Vec<PeerCopy>) {
        if self.copies.is_idle() {
            self.defer(Task::Copying);
        }
        copies.iter().for_each(|_| _ = op.track(Ok(uct::Posted::Pending)));
        self.copies.post(id, copies);
    }

    /// Counts a new operation, for which a close and a disconnect then wait.
    #[inline]
    pub fn begin(&mut self, conn: Key, endpoint: Key) {
        if let Some(conn) = self.conns.get_mut(conn) {
            conn.ops += 1;
        }
        self.endpoints.begin(endpoint);
    }

    /// Undoes [`begin`](Self::begin), and gives what is left of the operation.
    #[inline(always)]
    pub fn end(&mut self, op: &mut Op) -> (Ticket, Option<Error>) {
        if self.endpoints.end(op.endpoint()) {
            self.defer(Task::Drained(op.endpoint()));
        }
        if let Some(conn) = self.conns.get_mut(op.conn()) {
            conn.ops -= 1;
            if conn.ops == 0 && conn.may_be_unused {
                self.defer(Task::Idle(op.conn()));
            }
        }
        op.take_outcome()
    }

    /// Takes the cost of a frame of `len` bytes from its sender's credit.
    #[inline(never)]
    pub fn charge(&mut self, conn: Key, len: usize, part: Part) -> Result<(), Violation> {
        let it = &mut self.conns[conn];
        if !it.charge_slack(len) {
            it.charge(&mut self.flow, len, part)?;
            self.heed_flow();
            self.count_traffic(conn, len);
        }
        Ok(())
    }

    /// Counts a frame of `len` bytes that was not taken from the slack.
    #[inline]
    pub fn count_traffic(&mut self, conn: Key, len: usize) {
        if self.conns[conn].completes_lump(flow::cost(len)) {
            self.defer(Task::Busy(conn));
        }
    }

    /// Notes what flow control wants done, after it has heard of an arrival.
    pub fn heed_flow(&mut self) {
        self.has_work |= self.flow.is_due() || self.flow.is_pressed();
    }

    /// The memory of something that was held for a peer is free.
    #[inline]
    pub fn release(&mut self, account: AccountId, what: Held, bytes: usize) {
        self.flow.release(account, what, bytes);
        self.has_work |= self.flow.is_due() || self.flow.wants_owner();
    }

    /// Queues the credit that is due.
    pub fn grant_credit(&mut self) {
        while let Some((account, Grant { bytes, rendezvous })) = self.flow.grant() {
            let conn = self.flow.peer(account).0;
            self.note(conn, Note::CREDIT, bytes as u64, rendezvous.into());
            self.conns.get_mut(conn).and_then(|it| it.with_session(Session::count_with_credit));
        }
    }
}
