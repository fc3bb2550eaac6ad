//! Closing endpoints, parting with connections that nobody uses, and leaving.

use std::time::Duration;

use ucs::{Error, Result, Status};
use wireup::{PartingStep, PartingWord};

use super::{
    Key, State,
    deadline::{Deadline, Due},
    endpoint::{Holder, INTRODUCED, closed},
    flush::{Flush, Purpose},
    links::{Chore, shut_down},
    op::{Kind, Op, canceled},
    receive::Incoming,
    wire::Note,
};
use crate::raw::{Close, Done, EndpointId, Event, Events, Posted, Queued, Ticket};

/// How long a forced close waits for the peer to give offers back.
const GRACE: Duration = Duration::from_millis(100);

pub struct Closing {
    ticket: Ticket,
    forced: bool,
    /// It waits a moment for its offers, rather than cut the connection at once.
    in_grace: bool,
    deadline: Option<Deadline>,
    /// The caller has set no limit.
    is_patient: bool,
    /// When the limit last passed, messages waited for credit.
    was_starved: bool,
    /// The flush that ends it, once its operations have.
    flush: Key,
    pub error: Option<Error>,
}

impl State {
    pub fn close(
        &mut self,
        id: EndpointId,
        how: Close,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        let key = id.0;
        let endpoint =
            self.endpoints.get_mut(key).filter(|it| it.closing.is_none()).ok_or_else(closed)?;
        let forced = how == Close::Force || endpoint.failure.is_some();
        endpoint.route = Key::NONE;
        endpoint.closing = Some(Box::new(Closing {
            ticket,
            forced,
            in_grace: false,
            deadline: None,
            is_patient: limit.is_none(),
            was_starved: false,
            flush: Key::NONE,
            error: None,
        }));
        self.drop_stream(key);
        self.drive_close(key, limit);
        self.follow_up();
        self.pace.rouse();
        let waits = self.endpoints.get(key).is_some() || self.is_behind_events(ticket);
        Ok(if waits { Posted::Pending } else { self.take_back(ticket) })
    }

    pub(super) fn is_flushing_to_close(&mut self, key: Key) -> bool {
        self.closing(key).is_some_and(|closing| !closing.forced)
    }

    fn closing(&mut self, key: Key) -> Option<&mut Closing> {
        self.endpoints.get_mut(key)?.closing.as_deref_mut()
    }

    fn drive_close(&mut self, key: Key, limit: Option<Duration>) {
        if self.endpoints[key].ops == 0 {
            self.go_on_closing(key);
        } else if self.closing(key).is_some_and(|closing| closing.forced) {
            self.recall_all(key);
        } else {
            self.linger(key);
        }
        if let Some(in_grace) = self.closing(key).map(|closing| closing.in_grace) {
            let limit = if in_grace { Some(GRACE) } else { limit };
            let deadline =
                self.after(limit.unwrap_or(self.context.settings().close_timeout), Due::Close(key));
            self.closing(key).into_iter().for_each(|closing| closing.deadline = Some(deadline));
        }
    }

    /// Cancels what an endpoint has pending. What has begun to leave can only be stopped with the
    /// whole connection, so that ends too unless other endpoints use it.
    fn recall_all(&mut self, key: Key) {
        let failed = self.endpoints[key].failure.is_some();
        for op in self.ops.keys(|op| op.endpoint == key) {
            self.recall(op, false);
        }
        if !failed && self.is_alone(key) {
            let is_offer = |op: &Op| matches!(&op.kind, Kind::Send(send) if send.is_offered());
            if self.ops.iter().all(|(_, op)| op.endpoint != key || is_offer(op)) {
                self.closing(key).into_iter().for_each(|closing| closing.in_grace = true);
            } else {
                self.cut(key, canceled());
            }
        }
    }

    /// Whether no other endpoint uses its connection.
    fn is_alone(&self, key: Key) -> bool {
        let conn = self.endpoints.get(key).and_then(|endpoint| self.conns.get(endpoint.conn));
        conn.is_some_and(|conn| conn.channels.values().all(|other| *other == key))
    }

    fn cut(&mut self, key: Key, error: Error) {
        let kept = self.closing(key).and_then(|closing| closing.error.take());
        let endpoint = &mut self.endpoints[key];
        // The close that asked for this does not fail by it.
        endpoint.failure.get_or_insert_with(|| error.clone());
        let conn = endpoint.conn;
        self.closing(key).into_iter().for_each(|closing| closing.error = kept.clone());
        self.end_conn(conn, &error.context("an endpoint was closed by force"));
    }

    /// Ends the connection of an endpoint, so that both sides' endpoints on it fail.
    pub fn cut_off(&mut self, id: EndpointId, error: &Error) {
        if let Some(conn) = self.endpoints.get(id.0).map(|endpoint| endpoint.conn) {
            self.chore(Chore::End(conn, error.clone()));
            self.follow_up();
            self.pace.rouse();
        }
    }

    pub(super) fn close_is_late(&mut self, key: Key, error: Error) {
        let conn = self.endpoints.get(key).and_then(|endpoint| self.conns.get(endpoint.conn));
        let is_starved = conn.is_some_and(|conn| !conn.starved.is_empty());
        let limit = self.context.settings().close_timeout.max(GRACE);
        let is_alone = self.is_alone(key);
        let Some(closing) = self.closing(key) else { return };
        let in_grace = std::mem::take(&mut closing.in_grace);
        if in_grace && is_alone {
            return self.cut(key, canceled());
        }
        // A peer that is busy keeps its credit, and that must not cost it the messages.
        let was_starved = std::mem::replace(&mut closing.was_starved, is_starved);
        // Nor must the end of the grace cost an endpoint that has been made since.
        if in_grace || ((is_starved || was_starved) && closing.is_patient && !closing.forced) {
            let deadline = self.after(limit, Due::Close(key));
            return self.closing(key).into_iter().for_each(|it| it.deadline = Some(deadline));
        }
        let error = error.with_remedy("the peer is stopped, or has not received all that was sent");
        closing.error.get_or_insert_with(|| error.clone());
        let flush = closing.flush;
        if std::mem::replace(&mut closing.forced, true) {
            self.cut(key, error);
        } else if flush == Key::NONE {
            self.drive_close(key, None);
        } else {
            self.finish_close(key, None);
        }
    }

    /// The next step of a close whose endpoint has no operations left.
    pub(super) fn go_on_closing(&mut self, key: Key) {
        let endpoint = &self.endpoints[key];
        let (conn, channel) = (endpoint.conn, endpoint.peer_channel());
        let known_to_peer = |it: &&super::conn::Conn| {
            it.is_ready() || (channel & INTRODUCED != 0 && it.peer.is_some())
        };
        if endpoint.failure.is_some() || self.conns.get(conn).filter(known_to_peer).is_none() {
            return self.finish_close(key, None);
        }
        self.note(conn, Note::CLOSE, channel, 0);
        if self.closing(key).is_some_and(|closing| closing.forced) {
            return self.finish_close(key, None);
        }
        let flush = self.enqueue(Op::new(
            Kind::Flush(Flush::new(Purpose::Close(key))),
            Ticket::NONE,
            conn,
            Key::NONE,
        ));
        self.closing(key).into_iter().for_each(|closing| closing.flush = flush);
    }

    pub(super) fn finish_close(&mut self, key: Key, flushed: Option<Error>) {
        let Some(closing) = self.endpoints.get_mut(key).and_then(|it| it.closing.take()) else {
            return;
        };
        self.deadlines.cancel(closing.deadline);
        let error =
            closing.error.or(flushed.filter(|error| error.status() == Status::RemoteAccess));
        self.remove_endpoint(key);
        self.report(Done::new(closing.ticket, error));
    }

    pub(super) fn on_close(&mut self, conn: Key, channel: u64) {
        self.note(conn, Note::NOTHING, 0, 0);
        let Some(key) = self.channel(conn, channel, false) else { return };
        let endpoint = &self.endpoints[key];
        let peer = endpoint.peer.as_ref().map(ToString::to_string).unwrap_or_default();
        let error =
            Error::new(Status::ConnectionReset, format!("peer {peer} has closed its endpoint"));
        match endpoint.holder {
            // An endpoint made from an address leads to the whole worker, which is still there.
            Holder::User if !endpoint.is_introduced() => self.end_stream(key, &error),
            Holder::Nobody | Holder::Replier if self.has_unread(key) => {
                self.end_stream(key, &error)
            }
            _ if endpoint.closing.is_some() => {}
            _ => {
                let harmless = !self.conns[self.home(conn)].rma.has_writes();
                self.fail_endpoint(key, &error, harmless);
                for op in self.ops.keys(|op| op.endpoint == key) {
                    self.recall_for(op, &error);
                }
            }
        }
    }

    /// Fails an operation unless it has begun to leave, and asks for an offer back.
    fn recall_for(&mut self, op: Key, error: &Error) {
        match self.ops.get(op) {
            Some(Op { started: false, .. }) => self.abort(op, Some(error.clone())),
            _ => drop(self.recall(op, false)),
        }
    }

    fn is_unused(&self, key: Key) -> bool {
        let conn = &self.conns[key];
        let to_self =
            conn.peer.as_ref().is_some_and(|(peer, _)| peer.worker == self.own.identity.id);
        conn.channels.is_empty()
            && conn.ops == 0
            && matches!(conn.incoming, Incoming::Nothing)
            && !to_self
    }

    pub(super) fn part_if_unused(&mut self, key: Key) {
        if self.conns.get(key).is_none_or(|conn| !conn.may_part) || !self.is_unused(key) {
            return;
        }
        let conn = &mut self.conns[key];
        if conn.peer.is_none() {
            self.conns.remove(key);
        } else if conn.is_ready()
            && let Some(word) = conn.parting.ask()
        {
            conn.may_part = false;
            self.say(key, word);
        }
    }

    fn say(&mut self, conn: Key, word: PartingWord) {
        match word {
            PartingWord::Ask(number) => self.note(conn, Note::PART, 0, number.into()),
            PartingWord::Yes(number) => self.note(conn, Note::PART_YES, 0, number.into()),
            PartingWord::No => self.note(conn, Note::PART_NO, 0, 0),
        }
    }

    pub(super) fn on_parting(&mut self, key: Key, word: PartingWord) {
        let unused = self.is_unused(key);
        match self.conns[key].parting.hear(word, unused) {
            PartingStep::Wait => {}
            PartingStep::Say(answer) => self.say(key, answer),
            PartingStep::End => {
                let error =
                    Error::new(Status::ConnectionReset, "neither side has an endpoint left");
                self.chore(Chore::End(key, error));
            }
        }
        if !self.conns[key].parting.is_under_way() {
            // At once, since the next frame may be for one of them.
            self.end_waiting(key, u64::MAX);
        }
        self.part_if_unused(key);
    }

    /// The peer is about to hang up. Over datagrams that news can be lost, so it has a deadline.
    pub(super) fn on_goodbye(&mut self, conn: Key) {
        self.note(conn, Note::NOTHING, 0, 0);
        if !std::mem::replace(&mut self.conns[conn].peer_left, true) {
            self.after(self.context.settings().close_timeout.max(GRACE), Due::Goodbye(conn));
        }
    }

    pub(super) fn goodbye_is_due(&mut self, key: Key) {
        if let Some(link) = self.conns.get(key).map(|conn| conn.main) {
            self.chore(Chore::End(key, self.loss(key, link, shut_down())));
        }
    }

    /// One round of leaving in good order. True when nothing is left to wait for.
    pub fn leave(&mut self) -> bool {
        self.lobby.cm.close_listeners();
        let own = self.own.identity.id;
        let owed = self.conns.keys(|conn| {
            let to_self = conn.peer.as_ref().is_some_and(|(peer, _)| peer.worker == own);
            !conn.said_goodbye
                && !conn.peer_left
                && !to_self
                && (conn.is_ready() || conn.has_queued())
        });
        for conn in owed {
            self.conns[conn].said_goodbye = true;
            self.enqueue(Op::new(
                Kind::Flush(Flush::new(Purpose::Goodbye)),
                Ticket::NONE,
                conn,
                Key::NONE,
            ));
        }
        ucs::engine::Driven::control(self);
        self.work_while_leaving();
        let is_goodbye =
            |op: &Op| matches!(&op.kind, Kind::Flush(flush) if flush.purpose == Purpose::Goodbye);
        !self.ops.iter().any(|(_, op)| is_goodbye(op) && !op.aborted)
    }

    /// Ends everything, and returns the completions that are left.
    pub fn stop(&mut self) -> Events {
        self.warn_of_unreceived();
        self.end_everything(&shut_down());
        let (mut all, mut completions) = (std::mem::take(&mut self.events), Events::default());
        while let Some(event) = all.pop() {
            if let Event::Done(done) = event {
                completions.push(Queued::Done(done));
            }
        }
        completions
    }
}
