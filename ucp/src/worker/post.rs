//! The owner's operations. A message either leaves in [`Worker::send_now`], which takes no request,
//! or goes the one general way of [`Worker::send`].

use std::{ptr::NonNull, time::Duration};

use ucs::{Error, Key, Result, Span, SpanMut, Status};

use super::{Parts, Worker};
use crate::{
    conn::{Class, Job, Op, Queue, Step},
    event::{EndpointId, MessageId},
    memory::{RemoteKey, Source, Target},
    request::{Done, Posted, Request, Ticket},
    rma::What,
    tag::{Matched, Probed, Want},
    transfer::Short,
    wire::{Label, MAX_AM_HEADER, Note},
};

impl Worker {
    /// Ends a call of the owner's, other than progress, that may have left something to do.
    #[inline]
    pub(super) fn settle(&mut self) {
        if self.parts.net.has_work() {
            self.follow_up();
            self.parts.pace.rouse();
        }
    }

    /// Starts an operation, and tells whether it has ended already. With `in_turn`, one that has
    /// stays behind the events that wait.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        ticket: Ticket,
        in_turn: bool,
        start: impl FnOnce(&mut Self, Ticket) -> Result<()>,
    ) -> Result<Posted> {
        let request = ticket.as_ptr();
        start(self, ticket)?;
        Ok(self.outcome(request, in_turn))
    }

    #[inline(always)]
    fn outcome(&mut self, request: Option<NonNull<Request>>, in_turn: bool) -> Posted {
        self.settle();
        let posted =
            request.map_or(Posted::Pending, |it| self.parts.net.events.take_back(it, in_turn));
        if posted == Posted::Pending {
            self.parts.pace.rouse();
        }
        posted
    }

    /// Gives a new operation of `len` bytes its first step, or its place in the queue. That leaves
    /// at once too, unless the operation belongs to a burst and `may_wait`.
    #[inline]
    fn start(&mut self, conn: Key, job: Job, len: usize, may_wait: bool) {
        let is_clear =
            self.parts.net.conns.admitting(conn, len).is_some_and(|it| it.can_afford(job.class));
        let has_left = is_clear && self.step(conn, job.op, &mut 0) == Ok(Step::Done);
        let net = &mut self.parts.net;
        if has_left {
            // Accesses come in batches, which a flush ends.
            if job.class == Class::Access {
                net.conns.begin_burst(conn, net.context.clock());
            }
        } else if !(net.conns.enqueue(conn, job, len, net.context.clock()) && may_wait) {
            self.pump_now(conn);
        }
    }

    #[inline(always)]
    pub fn send_now(
        &mut self,
        to: EndpointId,
        label: Label,
        header: Span<'_>,
        data: Span<'_>,
    ) -> bool {
        let net = &mut self.parts.net;
        let Some(endpoint) = net.endpoints.get(to.0).filter(|_| label.is_plain(header)) else {
            return false;
        };
        let head = label.head(header, endpoint.peer_channel(), 0);
        let conn = net.conns.admitting(endpoint.route(), head.rest_len() + data.len());
        conn.is_some_and(|conn| conn.send(&mut self.ports, head, data).is_ok())
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        to: EndpointId,
        label: Label,
        header: Span<'_>,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (conn, len) = (self.parts.net.endpoints.route(to)?, header.len() + source.len());
        let Parts { net, runs, sends, pace, .. } = &mut self.parts;
        let (it, class) = (&mut net.conns[conn], class_of(label));
        let is_short = len > 0 && it.takes_short(8 + len) && label.forced() != Some(true);
        let Some(data) = source.lent().filter(|_| is_short && !ticket.is_none()) else {
            return self.send_alone(to, label, header, source, ticket);
        };
        if label.is_sync() {
            // The frame leaves first, and the operation is set up while it travels.
            let head = label.head(header, 0, sends.next_id().0);
            let admitting = net.conns.admitting(conn, 8 + len);
            if admitting.is_none_or(|it| it.send(&mut self.ports, head, data).is_err()) {
                return self.send_alone(to, label, header, source, ticket);
            }
            sends.add_unanswered(net, Op::new(ticket, conn, to.0), label, source);
            pace.rouse();
            return Ok(Posted::Pending);
        }
        let Some(run) = it.last_job(class).and_then(|last| runs.open(last, to.0)) else {
            return self.begin_run((conn, to), label, (header, data), ticket);
        };
        let request = ticket.as_ptr();
        run.push(Short::new(label, header, data, ticket));
        if it.hold(len, net.context.clock()) {
            pace.rouse();
            return Ok(Posted::Pending);
        }
        self.pump_now(conn);
        Ok(self.outcome(request, false))
    }

    /// Sends a short message that has no others to join.
    #[inline(never)]
    fn begin_run(
        &mut self,
        (conn, to): (Key, EndpointId),
        label: Label,
        (header, data): (Span<'_>, Span<'static>),
        ticket: Ticket,
    ) -> Result<Posted> {
        if self.send_now(to, label, header, data) {
            return Ok(ticket.done_now(Done::default()));
        }
        self.post(ticket, false, |worker, ticket| {
            let (Parts { net, runs, .. }, len) = (&mut worker.parts, header.len() + data.len());
            let op = runs.add(net, conn, to.0, Short::new(label, header, data, ticket));
            if !net.conns.enqueue(
                conn,
                Job { op, class: class_of(label) },
                len,
                net.context.clock(),
            ) {
                worker.pump_now(conn);
            }
            Ok(())
        })
    }

    /// Sends a message that needs an operation of its own.
    #[inline(never)]
    fn send_alone(
        &mut self,
        to: EndpointId,
        label: Label,
        header: Span<'_>,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (conn, len) = (self.parts.net.endpoints.route(to)?, header.len() + source.len());
        if header.len() > MAX_AM_HEADER {
            return Err(header_is_too_long(header.len()));
        } else if len == 0 && label.is_stream() {
            return Ok(ticket.done_now(Done::default()));
        }
        self.post(ticket, false, |worker, ticket| {
            let parts = &mut worker.parts;
            if parts.net.conns[conn].is_fenced() {
                parts.rma.order_message(&mut parts.net, conn);
            }
            // Nobody but the owner could send a generic datatype later.
            let (class, may_wait) = (class_of(label), !source.is_generic());
            let op =
                parts.sends.add(&mut parts.net, Op::new(ticket, conn, to.0), label, header, source);
            worker.start(conn, Job { op, class }, len, may_wait);
            Ok(())
        })
    }

    /// Sends what is queued for a connection. True if nothing is left in the way.
    fn clear_way(&mut self, conn: Key) -> bool {
        if self.parts.net.conns[conn].is_fenced() {
            self.parts.rma.order_message(&mut self.parts.net, conn);
        }
        if self.pump(conn) > 0 {
            self.parts.pace.rouse();
        }
        self.parts.net.conns[conn].leave_burst()
    }

    /// An active message or a put that is tried again and again waits as a queued one does.
    fn tell_if_blocked(&mut self, conn: Key) {
        if self.parts.net.conns[conn].is_newly_blocked() {
            self.parts.net.note(conn, Note::BLOCKED, 0, 0);
        }
    }

    pub fn try_send(
        &mut self,
        to: EndpointId,
        label: Label,
        header: Span<'_>,
        data: Span<'_>,
    ) -> Result<bool> {
        if !self.parts.net.conns[self.parts.net.endpoints.route(to)?].has_credit() {
            self.look_for_credit();
            self.parts.pace.rouse();
        }
        let (key, net) = (self.parts.net.endpoints.route(to)?, &self.parts.net);
        let head = label.head(header, net.endpoints[to.0].peer_channel(), 0);
        let (len, below) = (head.rest_len() + data.len(), net.conns[key].protocols().frame_below);
        if !label.is_plain(header) || (len == 0 && label.is_stream()) {
            return Ok(label.is_plain(header));
        } else if net.conns[key].is_ready() && len >= below {
            let cause =
                format!("{len} bytes are more than the {} that this lane takes at once", below - 1);
            return Err(
                Error::new(Status::ExceedsLimit, cause).with_remedy("use a send that can wait")
            );
        }
        let is_sent = self.clear_way(key)
            && self.parts.net.conns[key].send(&mut self.ports, head, data).is_ok();
        if !is_sent && label.is_am() {
            self.tell_if_blocked(key);
        }
        self.settle();
        Ok(is_sent)
    }

    #[inline(always)]
    pub fn tag_post(
        &mut self,
        want: Want,
        room: SpanMut<'static>,
        start: impl FnOnce() -> Option<Ticket>,
    ) -> bool {
        self.parts.tags.post(want, room, start)
    }

    #[inline(always)]
    pub fn tag_recv(&mut self, want: Want, target: Target, ticket: Ticket) -> Result<Posted> {
        let parts = &mut self.parts;
        match parts.tags.receive((&mut parts.net, &mut parts.arrivals), want, ticket, target) {
            Matched::Arrival(key, ticket, target) => self.receive(MessageId(key), target, ticket),
            Matched::Posted(posted) => {
                self.after_receiving();
                Ok(posted)
            }
        }
    }

    #[inline(never)]
    pub fn receive(
        &mut self,
        message: MessageId,
        target: Target,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.post(ticket, false, |worker, ticket| {
            let parts = &mut worker.parts;
            parts.arrivals.receive(
                &mut parts.net,
                &mut parts.receives,
                message.0,
                (ticket, target),
            )?;
            worker.after_receiving();
            Ok(())
        })
    }

    #[inline]
    fn after_receiving(&mut self) {
        self.parts.watch.has_received(&self.parts.net);
        self.settle();
    }

    /// Drops a message that has left matching. A `code` other than 0 fails its send.
    pub fn refuse(&mut self, message: MessageId, code: u8) {
        self.parts.arrivals.forget(&mut self.parts.net, message.0, Some(code));
        self.settle();
    }

    pub fn tag_probe(&mut self, want: Want, claim: bool) -> Option<Probed> {
        let parts = &mut self.parts;
        let found = parts.tags.probe((&mut parts.net, &mut parts.arrivals), want, claim);
        if !parts.watch.has_looked(found.is_some()) {
            parts.lookout.has_missed(want);
        }
        found
    }

    pub fn tag_is_ready(&mut self, want: Want) -> bool {
        let parts = &mut self.parts;
        parts.watch.has_looked(parts.tags.is_ready(&mut parts.arrivals, want))
    }

    pub fn message_is_ready(&self, message: MessageId) -> bool {
        self.parts.arrivals.is_all_here(message.0)
    }

    /// With an id, says that it has a handler. From either on, messages wait until theirs has one.
    pub fn handle(&mut self, id: Option<u16>) {
        self.parts.ams.keep_unhandled();
        if let Some(id) = id {
            self.parts.ams.handle(&mut self.parts.net, id);
        }
        self.settle();
    }

    pub fn set_backlog(&mut self, messages: usize) {
        self.parts.net.flow.set_backlog(messages);
        self.follow_up();
    }

    #[inline]
    pub fn stream_recv(
        &mut self,
        id: EndpointId,
        target: Target,
        unit: usize,
        ticket: Ticket,
    ) -> Result<Posted> {
        let posted = self.parts.streams.receive(&mut self.parts.net, id, unit, ticket, target);
        self.after_receiving();
        posted
    }

    pub fn stream_is_ready(&mut self, id: EndpointId, unit: usize) -> bool {
        let parts = &mut self.parts;
        parts.watch.has_looked(parts.streams.is_ready(&parts.net, id, unit))
    }

    pub fn stream_take(&mut self, id: EndpointId, most: usize) -> Result<Vec<u8>> {
        let bytes = self.parts.streams.take(&mut self.parts.net, id, most)?;
        if self.parts.watch.has_looked(!bytes.is_empty()) {
            self.after_receiving();
        }
        Ok(bytes)
    }

    pub fn stream_read(
        &mut self,
        id: EndpointId,
        take: impl FnOnce(&[u8]) -> usize,
    ) -> Result<Option<usize>> {
        let count = self.parts.streams.read(&mut self.parts.net, id, take)?;
        if count.is_some() {
            self.after_receiving();
        }
        Ok(count)
    }

    pub fn stream_watch(&mut self, id: EndpointId, ticket: Ticket) -> Result<Posted> {
        self.parts.streams.watch(&self.parts.net, id, ticket)
    }

    pub fn has_room(&self, id: EndpointId, most_ops: usize) -> Result<bool> {
        let net = &self.parts.net;
        let conn = &net.conns[net.endpoints.route(id)?];
        Ok(!conn.is_backed_up() && net.endpoints[id.0].ops() < most_ops)
    }

    pub fn stream_poll(&mut self) -> Option<EndpointId> {
        let found = self.parts.streams.poll();
        self.parts.watch.has_looked(found.is_some());
        found
    }

    pub fn stream_poll_again(&mut self, id: EndpointId) {
        self.parts.streams.list(&self.parts.net, id.0);
    }

    #[inline(always)]
    pub fn put_now(&mut self, id: EndpointId, key: &RemoteKey, to: u64, data: Span<'_>) -> bool {
        self.parts.rma.put_now((&mut self.parts.net, &mut self.ports), id, key, to, data)
    }

    pub fn try_put(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        to: u64,
        data: Span<'_>,
    ) -> Result<bool> {
        if !key.allows(to, data.len(), uct::Access::REMOTE_WRITE) {
            return Err(key.refusal(to, data.len(), uct::Access::REMOTE_WRITE));
        }
        let conn = self.parts.net.endpoints.route(id)?;
        self.parts.rma.settle_fence(&mut self.parts.net, conn, key);
        self.clear_way(conn);
        let is_sent = self.put_now(id, key, to, data);
        if !is_sent && self.parts.net.conns[conn].has(Queue::Starved) {
            self.tell_if_blocked(conn);
        }
        self.settle();
        Ok(is_sent)
    }

    #[inline(always)]
    pub fn access(
        &mut self,
        id: EndpointId,
        key: &RemoteKey,
        address: u64,
        what: What,
        ticket: Ticket,
    ) -> Result<Posted> {
        match self.parts.rma.on_window(&self.parts.net, id, key, address, what) {
            Ok(done) => Ok(ticket.done_now(done)),
            Err(what) => self.access_on_lane(id, (key, address), what, ticket),
        }
    }

    #[inline(never)]
    fn access_on_lane(
        &mut self,
        id: EndpointId,
        at: (&RemoteKey, u64),
        mut what: What,
        ticket: Ticket,
    ) -> Result<Posted> {
        let (leaving, may_wait, mut started) = (what.leaving(), !what.is_generic(), None);
        let is_implicit = ticket.is_none();
        let posted = self.post(ticket, false, |worker, ticket| {
            started = worker.parts.rma.add_access(&mut worker.parts.net, (id, ticket), at, what)?;
            let conn = worker.parts.net.endpoints[id.0].conn();
            started.inspect(|&op| {
                worker.start(conn, Job { op, class: Class::Access }, leaving, may_wait)
            });
            Ok(())
        })?;
        let has_ended = is_implicit && started.is_none_or(|op| self.parts.rma.op(op).is_none());
        Ok(if has_ended { Posted::Done } else { posted })
    }

    pub fn atomic_is_ready(&mut self, id: EndpointId, key: &RemoteKey, width: uct::Width) -> bool {
        let Ok(conn) = self.parts.net.endpoints.route(id) else { return true };
        if key.window().is_some() && self.parts.rma.settle_fence(&mut self.parts.net, conn, key) {
            self.settle();
        }
        key.window().is_some()
            && key.adapter_for(width).is_none()
            && self.parts.rma.may_touch(&self.parts.net, id)
    }

    pub fn repeat_faults(&mut self) {
        self.parts.rma.repeat_faults();
    }

    #[inline]
    pub fn fence(&mut self) {
        self.parts.rma.fence(&mut self.parts.net);
    }

    #[inline]
    pub fn flush(
        &mut self,
        endpoint: Option<EndpointId>,
        limit: Option<Duration>,
        ticket: Ticket,
    ) -> Result<Posted> {
        self.post(ticket, true, |Self { parts, .. }, ticket| match endpoint {
            Some(id) if parts.has_lost_nothing(id) => {
                parts.net.events.complete_in_turn(ticket, Done::default());
                Ok(())
            }
            _ => parts.rma.flush(&mut parts.net, endpoint, limit, ticket),
        })
    }
}

#[inline]
fn class_of(label: Label) -> Class {
    Class::Message { is_urgent: label.is_am() }
}

#[cold]
fn header_is_too_long(len: usize) -> Error {
    let cause = format!("a header of {len} bytes is over the limit of {MAX_AM_HEADER}");
    Error::new(Status::InvalidParam, cause).with_remedy("move the rest to the payload")
}
