//! Closing an endpoint: its operations end, the peer is told, and a flush proves that.

use std::time::Duration;

use ucs::{Error, Key, Result, Status};

use super::super::{Parts, Worker};
use crate::{
    conn::{Deadline, Due, Holder, INTRODUCED, Op, Queue, Task},
    event::EndpointId,
    request::{Done, Posted, Ticket, canceled},
    rma::{self, Purpose},
    wire::Note,
};

/// How long a forced close waits for the peer to give its rendezvous back.
pub(super) const GRACE: Duration = Duration::from_millis(100);
/// How long a flushing close waits for receives, which spare the peer a copy.
const LINGER: Duration = Duration::from_secs(1);

/// How an endpoint closes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// After everything posted on it has finished and reached the peer's host.
    Flush,
    /// As soon as its buffers can be given back. Unfinished operations are cancelled.
    Force,
}

#[derive(Default)]
pub struct Closing {
    ticket: Ticket,
    is_forced: bool,
    /// It waits a moment for its rendezvous, rather than cut the connection at once.
    is_in_grace: bool,
    deadline: Option<Deadline>,
    /// The caller has set no limit.
    is_patient: bool,
    /// When the limit last passed, messages waited for credit or for lanes.
    was_held: bool,
    /// Its operations have ended, and the flush that ends it is queued.
    is_flushing: bool,
    error: Option<Error>,
}

impl Closing {
    pub fn fail(&mut self, error: &Error) {
        self.error.get_or_insert_with(|| error.clone());
    }
}

impl Worker {
    pub fn close(
        &mut self,
        id: EndpointId,
        how: Close,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.post(ticket, true, |worker, ticket| {
            let parts = &mut worker.parts;
            let is_forced =
                parts.net.endpoints.close(id.0)?.failure().is_some() || how == Close::Force;
            let closing =
                Closing { ticket, is_forced, is_patient: limit.is_none(), ..Closing::default() };
            parts.registry.lives.entry(id.0).closing = Some(Box::new(closing));
            parts.streams.remove(&mut parts.net, id.0);
            parts.net.set_has_work(true);
            worker.drive_close(id.0, limit);
            Ok(())
        })
    }

    fn drive_close(&mut self, key: Key, limit: Option<Duration>) {
        if !self.parts.net.endpoints[key].has_ops() {
            self.parts.go_on_closing(key);
        } else if self.parts.closing(key).is_some_and(|closing| closing.is_forced) {
            self.recall_all(key);
        } else {
            self.parts.net.agenda.after(LINGER, Due::Linger(key));
        }
        let (net, life) = (&mut self.parts.net, self.parts.registry.lives.get_mut(key));
        if let Some(closing) = life.and_then(|life| life.closing.as_mut()) {
            let limit = if closing.is_in_grace {
                GRACE
            } else {
                limit.unwrap_or(net.context.settings().close_timeout)
            };
            closing.deadline = Some(net.agenda.after(limit, Due::Close(key)));
        }
    }

    /// Cancels what an endpoint has pending. What has begun to leave can only be stopped with the
    /// whole connection, so that ends too unless other endpoints use it.
    fn recall_all(&mut self, key: Key) {
        let (parts, is_its) = (&mut self.parts, |op: &Op| op.endpoint() == key);
        parts.ops(is_its).into_iter().for_each(|op| _ = parts.recall(op, true));
        if parts.net.endpoints[key].failure().is_some() || !parts.is_alone(key) {
        } else if parts.ops(is_its).into_iter().all(|op| parts.sends.awaits_receiver(op)) {
            if let Some(closing) = parts.closing(key) {
                closing.is_in_grace = true;
            }
        } else {
            self.cut(key, canceled());
        }
    }

    fn cut(&mut self, key: Key, error: Error) {
        // The close that asked for this does not fail by it.
        self.parts.net.endpoints.fail(key, &error);
        self.end_conn(
            self.parts.net.endpoints[key].conn(),
            &error.context("an endpoint was closed by force"),
        );
    }

    /// Ends the connection of an endpoint, so that both sides' endpoints on it fail.
    pub fn cut_off(&mut self, id: EndpointId, error: &Error) {
        let net = &mut self.parts.net;
        net.endpoints
            .get(id.0)
            .map(|it| it.conn())
            .inspect(|it| net.defer(Task::End(*it, error.clone())));
        self.settle();
    }

    pub(in crate::worker) fn close_is_late(&mut self, key: Key, error: Error) {
        let (is_alone, net) = (self.parts.is_alone(key), &mut self.parts.net);
        let Some(closing) =
            self.parts.registry.lives.get_mut(key).and_then(|it| it.closing.as_mut())
        else {
            return;
        };
        let conn = net.endpoints[key].conn();
        let is_held = net.conns.get(conn).is_some_and(|it| it.has(Queue::Starved))
            || self.parts.failover.is_reconnecting(conn);
        let was_in_grace = std::mem::take(&mut closing.is_in_grace);
        if was_in_grace && is_alone {
            return self.cut(key, canceled());
        }
        // A peer that is busy keeps its credit, and neither that nor an outage must cost it the messages.
        let was_held = std::mem::replace(&mut closing.was_held, is_held);
        // Nor must the end of the grace cost an endpoint that has been made since.
        if was_in_grace || ((is_held || was_held) && closing.is_patient && !closing.is_forced) {
            let limit = net.context.settings().close_timeout.max(GRACE);
            closing.deadline = Some(net.agenda.after(limit, Due::Close(key)));
            return;
        }
        let error = error.with_remedy("the peer is stopped, or has not received all that was sent");
        closing.fail(&error);
        if std::mem::replace(&mut closing.is_forced, true) {
            self.cut(key, error);
        } else if closing.is_flushing {
            self.parts.finish_close(key, None);
        } else {
            self.drive_close(key, None);
        }
    }
}

impl Parts {
    fn closing(&mut self, key: Key) -> Option<&mut Closing> {
        self.registry.lives.get_mut(key)?.closing.as_deref_mut()
    }

    /// Whether no other endpoint uses its connection.
    fn is_alone(&self, key: Key) -> bool {
        let channels =
            self.net.endpoints.get(key).and_then(|it| self.registry.channels.get(it.conn()));
        channels.is_some_and(|it| it.by_number.len() == 1)
    }

    pub(in crate::worker) fn linger_is_over(&mut self, key: Key) {
        if self.closing(key).is_some_and(|it| !it.is_forced)
            && self.sends.ask_to_buffer(&mut self.net, key)
        {
            self.net.agenda.after(LINGER, Due::Linger(key));
        }
    }

    /// The next step of a close whose endpoint has no operations left.
    pub(in crate::worker) fn go_on_closing(&mut self, key: Key) {
        let Some(closing) = self.closing(key).filter(|it| !it.is_flushing) else { return };
        closing.is_flushing = true;
        let (is_forced, endpoint) = (closing.is_forced, &self.net.endpoints[key]);
        let (conn, channel) = (endpoint.conn(), endpoint.peer_channel());
        let is_known_to_peer = endpoint.failure().is_none()
            && self.net.conns.get(conn).is_some_and(|it| {
                it.is_connected() || (channel & INTRODUCED != 0 && it.peer().is_some())
            });
        if is_known_to_peer {
            self.net.note(conn, Note::CLOSE, channel, is_forced.into());
        }
        if is_forced || !is_known_to_peer {
            return self.finish_close(key, None);
        }
        let purpose = Purpose::Close { endpoint: key, needs_answer: self.is_introduced(key) };
        self.rma.queue_flush(&mut self.net, Op::new(Ticket::NONE, conn, Key::NONE), purpose);
    }

    pub(in crate::worker) fn finish_close(&mut self, key: Key, flushed: Option<Error>) {
        let Some(closing) = self.registry.lives.get_mut(key).and_then(|it| it.closing.take())
        else {
            return;
        };
        self.net.agenda.cancel(closing.deadline);
        let error = closing.error.or(flushed.filter(rma::is_fault));
        self.remove_endpoint(key);
        self.net.events.complete_in_turn(closing.ticket, Done::new(error));
    }

    /// The peer has closed the other end of a channel.
    pub(in crate::worker) fn on_close(&mut self, conn: Key, channel: u64, is_forced: bool) {
        self.net.note(conn, Note::NOTHING, 0, 0);
        let Some(key) = self.channel(conn, channel, false) else { return };
        let peer = self.registry.peer(key).map(ToString::to_string).unwrap_or_default();
        let error =
            Error::new(Status::ConnectionReset, format!("peer {peer} has closed its endpoint"));
        let stays = match self.net.endpoints[key].holder() {
            // An endpoint made from an address leads to the whole worker, which is still there.
            Holder::User => !self.is_introduced(key),
            Holder::Nobody | Holder::Replier => self.streams.has_unread(key),
        };
        if !is_forced {
            self.streams.set_whole(key);
        }
        if stays {
            self.streams.end(&mut self.net, key, &error);
            self.end_calls(key, error);
        } else if !self.net.endpoints[key].is_closing() {
            let has_ops = self.net.endpoints[key].has_ops();
            self.fail_endpoint(key, &error, !self.rma.has_writes(self.home(conn)));
            let ops = if has_ops { self.ops(|op| op.endpoint() == key) } else { Vec::new() };
            for op in ops {
                match self.op(op).is_some_and(|op| op.has_started()) {
                    true => drop(self.recall(op, true)),
                    false => self.abort(op, Some(error.clone())),
                }
            }
        }
    }
}
