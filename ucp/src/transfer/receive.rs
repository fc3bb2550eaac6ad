//! Receives that have their message, and wait for its bytes.

use ucs::{Copier, Error, Key, Span};
use uct::Refused;
use wireup::Link;

use super::{
    WINDOW,
    admission::Admission,
    answer::{Receive, Stage, UNASKED},
    keys::Pins,
    pull::{Lane, Pulled},
};
use crate::{
    conn::{Halt, Kind, Net, Op, OpId, Ops, Ports, Side, Step, Task},
    memory::Target,
    request::{Done, Ticket},
    status::{self, Census, Hex, Request, WaitsFor},
    wire::{Data, Envelope, Note, RangeKey, Violation},
};

#[derive(Default)]
pub struct Receives {
    ops: Ops<Receive, { Kind::Receive as u8 }>,
    /// By connection, the one whose body is arriving.
    eager: Side<Option<OpId>>,
    /// Those whose window moves once the owner has unpacked what is here.
    await_owner: Vec<OpId>,
    /// What has been fetched for arrivals.
    prefetched: Vec<(Key, Done)>,
    admissions: Side<Admission>,
}

impl Receives {
    pub fn op(&mut self, id: OpId) -> Option<&mut Op> {
        self.ops.get(id).map(|(op, _)| op)
    }

    pub fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.ops.ops()
    }

    pub fn census(&mut self, census: &mut Census) {
        self.ops.census(census, |_, it| Request {
            // An active message has 0 here.
            tag: (it.word != 0).then_some(Hex(it.word)),
            ..Request::new(status::Kind::MatchedReceive, WaitsFor::Transfer, Some(it.len))
        });
    }

    /// Whether any is the owner's.
    pub fn any_posted(&self) -> bool {
        self.ops.iter().any(|(_, _, receive)| receive.arrival == Key::NONE)
    }

    /// Joins a receive to a message. `first` is the start of its payload, or the keys of an RTS.
    pub fn accept(
        &mut self,
        net: &mut Net,
        conn: Key,
        (envelope, first): (&Envelope, Span<'_>),
        (ticket, mut target): (Ticket, Target),
    ) {
        let body = if envelope.is(Envelope::RTS) { Span::EMPTY } else { first };
        if !body.is_empty() {
            net.events.write(&mut target, 0, body);
        }
        self.join(net, conn, (envelope, first), body.len(), (ticket, target));
    }

    /// The same for a target that has `got` the start. Gives the operation, unless it has ended.
    pub(super) fn join(
        &mut self,
        net: &mut Net,
        conn: Key,
        (envelope, keys): (&Envelope, Span<'_>),
        got: usize,
        (ticket, target): (Ticket, Target),
    ) -> Option<OpId> {
        let (word, len, is_rts) =
            (envelope.word, envelope.len as usize, envelope.is(Envelope::RTS));
        let expected = if is_rts { len.min(target.capacity()) } else { len };
        if envelope.op != 0 && (!is_rts || expected == 0) {
            net.note(conn, Note::ATS, envelope.op, 0);
        }
        if got == expected {
            net.events.complete(ticket, Done::received(target, word, len));
            return None;
        }
        net.begin(conn, Key::NONE);
        let (send, stage, pins, arrival) = (envelope.op, Stage::Eager, Pins::new(), Key::NONE);
        let (is_admitted, needs_proof) = (false, false);
        let receive = || Receive {
            target,
            word,
            len,
            expected,
            got,
            send,
            stage,
            pins,
            arrival,
            needs_proof,
            is_admitted,
        };
        let id = self.ops.add(Op::new(ticket, conn, Key::NONE), receive);
        if is_rts {
            let among = self.ops.count().max(1 + usize::from(envelope.is(Envelope::EARLY)));
            let (op, it) = self.ops.get(id)?;
            let is_exported = envelope.is(Envelope::EXPORTS);
            let is_copying = is_exported && it.begin_copies(net, (op, id), keys);
            // An export stands where the lanes' keys would.
            let lane_keys = if is_exported { keys.take(0) } else { keys };
            if !is_copying && it.answer_rts(net, (conn, id, among), envelope, lane_keys) {
                self.admissions.entry(conn).push(id, expected);
                self.admit(net, conn);
            }
        } else {
            *self.eager.entry(conn) = Some(id);
        }
        Some(id)
    }

    /// Lets those begin that wait for staging memory, as far as there is some.
    #[cold]
    fn admit(&mut self, net: &mut Net, conn: Key) {
        let Some(admission) =
            self.admissions.get_mut(conn).filter(|_| net.conns.get(conn).is_some())
        else {
            return drop(self.admissions.remove(conn));
        };
        while let Some(id) = admission.admit() {
            if let Some((_, it)) = self.ops.live(id) {
                it.is_admitted = true;
                it.stage.wake(net, conn, id);
            }
        }
    }

    /// Fetches the payload of an RTS for an arrival that no receive has yet.
    pub(super) fn prefetch(
        &mut self,
        net: &mut Net,
        conn: Key,
        rts: &Envelope,
        arrival: Key,
    ) -> OpId {
        let target = Target::staged(rts.len as usize);
        let id = self.join(net, conn, (rts, Span::EMPTY), 0, (Ticket::NONE, target));
        let id = id.expect("the payload is not empty");
        if let Some((_, receive)) = self.ops.get(id) {
            receive.arrival = arrival;
        }
        id
    }

    /// Lets a receive take over such a fetch.
    pub(super) fn take_over(&mut self, id: OpId, ticket: Ticket, target: Target) {
        let (op, receive) = self.ops.get(id).expect("its arrival has not heard of its end");
        let staged = std::mem::replace(&mut receive.target, target).finish();
        receive.target.write(0, staged.ok().flatten().unwrap_or_default()[..].into());
        receive.arrival = Key::NONE;
        op.replace_ticket(id, ticket);
    }

    pub(super) fn take_prefetched(&mut self) -> Option<(Key, Done)> {
        self.prefetched.pop()
    }

    /// Takes the next frame of a body. False if no receive has that message.
    pub fn on_more(&mut self, net: &mut Net, conn: Key, piece: Span<'_>) -> bool {
        let Some(&mut Some(id)) = self.eager.get_mut(conn) else { return false };
        let Some((op, receive)) = self.ops.live(id) else { return true };
        net.events.write(&mut receive.target, receive.got, piece);
        receive.got += piece.len();
        if receive.got == receive.expected && op.release() {
            *self.eager.entry(conn) = None;
            self.complete(net, id);
        }
        true
    }

    pub fn on_data(
        &mut self,
        net: &mut Net,
        conn: Key,
        head: Data,
        bytes: Span<'_>,
    ) -> Result<(), Violation> {
        let (id, offset) = (OpId(head.op), head.offset as usize);
        let (_, it) = self.ops.named(conn, id).ok_or("data for no receive")?;
        let is_wanted = match it.stage {
            Stage::Ranges { ref mut pull, .. } => {
                pull.on_data(head.offset, bytes.len())?;
                it.target.write(offset, bytes);
                it.stage.wake(net, conn, id);
                return Ok(());
            }
            Stage::Ready { window: 0, .. } => it.expected.checked_sub(offset) >= Some(bytes.len()),
            Stage::Ready { window, .. } => offset == it.got && offset < window,
            _ => false,
        };
        is_wanted.then_some(()).ok_or(UNASKED)?;
        Copier::fill_part(it.expected, bytes.len(), || {
            net.events.write(&mut it.target, offset, bytes)
        });
        self.count(net, id, bytes.len())
    }

    pub fn on_range_key(
        &mut self,
        net: &mut Net,
        conn: Key,
        range: RangeKey,
        key: Span<'_>,
    ) -> Result<(), Violation> {
        let id = OpId(range.receive);
        let (op, it) = self.ops.named(conn, id).ok_or("a range for no receive")?;
        if let Stage::Copies { .. } = it.stage {
            return it.on_export(net, (op, id), range, key);
        }
        let Stage::Ranges { pull, .. } = &mut it.stage else { return Err(UNASKED) };
        pull.on_key(&net.context, range, key)?;
        // A key that needs no ack outlasts the send.
        it.needs_proof |= range.needs_ack == 0 && net.conns[conn].protocols().reads_outlive_peer;
        it.stage.wake(net, conn, id);
        Ok(())
    }

    /// The sender has written `len` bytes directly.
    pub fn on_atp(
        &mut self,
        net: &mut Net,
        conn: Key,
        id: OpId,
        len: u64,
    ) -> Result<(), Violation> {
        let (_, it) = self.ops.named(conn, id).ok_or("an ATP for no receive")?;
        matches!(it.stage, Stage::Ready { has_keys: true, .. }).then_some(()).ok_or(UNASKED)?;
        self.count(net, id, len as usize)
    }

    fn count(&mut self, net: &mut Net, id: OpId, len: usize) -> Result<(), Violation> {
        let (op, it) = self
            .ops
            .get(id)
            .filter(|(_, it)| (1..=it.expected - it.got).contains(&len))
            .ok_or(UNASKED)?;
        let was_due = it.is_window_due();
        it.got += len;
        if it.got == it.expected {
            if let Stage::Ready { acks: true, .. } = it.stage {
                self.acknowledge(net, id);
            } else if op.release() {
                self.complete(net, id);
            }
        } else if it.is_window_due() && !was_due {
            self.await_owner.push(id);
            self.resume(net);
        }
        Ok(())
    }

    pub fn any_from(&self, conn: Key) -> bool {
        self.ops().any(|(_, op)| op.conn() == conn)
    }

    /// A connection has new lanes, and its transports have let go of every buffer. The payloads
    /// that were to come by keys to the old ones are asked for again, as copies.
    pub fn rewind(&mut self, net: &mut Net, conn: Key) {
        for id in self.ops.of(conn) {
            if let Some((_, it)) = self.ops.get(id)
                && let Stage::Gets { .. }
                | Stage::Ranges { .. }
                | Stage::Ready { has_keys: true, .. } = it.stage
            {
                it.got = 0;
                it.send_rtr(net, conn, id, Vec::new());
            }
        }
    }

    /// Moves the windows that are half spent, unless bytes still wait to be unpacked.
    #[inline]
    pub fn resume(&mut self, net: &mut Net) {
        while !net.events.has_unpacks()
            && let Some(id) = self.await_owner.pop()
        {
            if let Some((op, Receive { stage: Stage::Ready { window, .. }, got, send, .. })) =
                self.ops.live(id)
            {
                *window = *got + WINDOW;
                net.note(op.conn(), Note::WINDOW, *send, *window as u64);
            }
        }
    }

    /// Posts the next get on each rail.
    pub fn step(&mut self, net: &mut Net, ports: &mut Ports, id: OpId) -> Result<Step, Refused> {
        let Some((op, Receive { target, stage, send, .. })) = self.ops.live(id) else {
            return Ok(Step::Done);
        };
        let (plan, are_posted) = match stage {
            Stage::Gets { plan, are_posted, .. } => (plan, are_posted),
            Stage::Ranges { pull, waits, .. } => {
                let (context, conn, tokens) =
                    (&net.context, &mut net.conns[op.conn()], &mut net.range_tokens);
                match pull.step(Lane {
                    context,
                    ports,
                    conn,
                    tokens,
                    op,
                    target,
                    id,
                    send: *send,
                })? {
                    Pulled::Some => return Ok(Step::Again),
                    Pulled::Slowly => return Ok(Step::Yields),
                    Pulled::Nothing => *waits = true,
                    Pulled::All => net.defer(Task::Fetched(id)),
                }
                return Ok(Step::Done);
            }
            _ => return Ok(Step::Done),
        };
        let step = plan.step(|stripe| {
            let (link, (local, from)) = (stripe.way.link, stripe.direct().ok_or(Refused::Invalid)?);
            let count = stripe.left().min(ports.attr(link.iface).limits.get_zcopy);
            let room = target.whole().ok_or(Refused::Invalid)?.skip(stripe.next).take(count);
            op.track(ports.iface(link.iface)?.get_zcopy(link.ep, room, local, from, id.token()))?;
            Ok(stripe.advance(count))
        });
        *are_posted =
            step.map_err(|halt| if let Halt::Refused(it) = halt { it } else { Refused::Invalid })?;
        if *are_posted && !op.has_tokens() {
            net.defer(Task::Fetched(id));
        }
        Ok(if *are_posted { Step::Done } else { Step::Again })
    }

    /// The get at `offset` has ended, and its token is next.
    pub fn on_range_finished(&mut self, id: OpId, offset: usize) {
        if let Some((_, Receive { stage: Stage::Ranges { pull, .. }, .. })) = self.ops.get(id) {
            pull.on_finished(offset);
        }
    }

    /// One of its gets has ended, or of its copies between GPUs.
    pub fn on_token(&mut self, net: &mut Net, id: OpId, error: Option<Error>) {
        let Some((op, receive)) = self.ops.get(id) else { return };
        if matches!(op.untrack(None), Ok(true)) {
            self.complete(net, id);
        } else if let Stage::Gets { are_posted, fault, .. } = &mut receive.stage {
            *fault = fault.take().or(error);
            if *are_posted && !op.has_tokens() {
                net.defer(Task::Fetched(id));
            }
        } else if let Stage::Copies { importer, fault } = &mut receive.stage {
            *fault = fault.take().or(error);
            if importer.is_complete() && !op.has_tokens() {
                net.defer(Task::Fetched(id));
            }
        } else if let Stage::Ranges { fault, .. } = &mut receive.stage
            && !op.is_aborted()
        {
            *fault = fault.take().or(error);
            receive.stage.wake(net, op.conn(), id);
        }
    }

    /// The main link and the link of the gets, for a receive whose gets have ended. Copies between
    /// GPUs have none.
    pub fn links_of_gets(&mut self, net: &Net, id: OpId) -> Option<(Link, Option<Link>)> {
        let (op, receive) = self.ops.live(id)?;
        let link = match &receive.stage {
            Stage::Gets { plan, .. } => Some(plan.stripes()[0].way.link),
            Stage::Ranges { pull, .. } => Some(pull.first_link()),
            Stage::Copies { .. } => None,
            _ => return None,
        };
        Some((net.conns[op.conn()].main(), link))
    }

    /// Ends such a receive, or if a get has failed, asks for a copy and returns the failure.
    pub fn finish_gets(
        &mut self,
        net: &mut Net,
        id: OpId,
        may_succeed: bool,
        may_retry: bool,
    ) -> Option<Error> {
        let (op, receive) = self.ops.live(id)?;
        let (Stage::Gets { fault, .. } | Stage::Ranges { fault, .. } | Stage::Copies { fault, .. }) =
            &mut receive.stage
        else {
            return None;
        };
        match fault.take() {
            Some(error) if may_retry => {
                receive.send_rtr(net, op.conn(), id, Vec::new());
                return Some(error);
            }
            None if may_succeed && receive.needs_proof => {
                receive.stage = Stage::Pinged;
                net.note(op.conn(), Note::PING, id.0, 0);
            }
            None if may_succeed => self.acknowledge(net, id),
            _ => {}
        }
        None
    }

    pub fn on_pong(&mut self, net: &mut Net, conn: Key, id: OpId) -> Result<(), Violation> {
        let is_asked =
            self.ops.named(conn, id).is_some_and(|it| matches!(it.1.stage, Stage::Pinged));
        is_asked.then(|| self.acknowledge(net, id)).ok_or("an answer to no receive")
    }

    /// Ends a receive that has read its payload, and lets the send end.
    #[inline]
    fn acknowledge(&mut self, net: &mut Net, id: OpId) {
        if let Some((op, receive)) = self.ops.get(id) {
            net.note(op.conn(), Note::ATS, receive.send, 0);
            if op.release() {
                self.complete(net, id);
            }
        }
    }

    /// Reports an operation that has ended.
    pub fn complete(&mut self, net: &mut Net, id: OpId) {
        let Some((mut op, Receive { target, word, len, arrival, expected, is_admitted, .. })) =
            self.ops.remove(id)
        else {
            return;
        };
        let (ticket, error) = net.end(&mut op);
        let done = match error {
            None => Done::received(target, word, len),
            error => Done { value: word, ..Done::new(error) },
        };
        if is_admitted {
            self.admissions.get_mut(op.conn()).into_iter().for_each(|it| it.release(expected));
            self.admit(net, op.conn());
        }
        if arrival == Key::NONE {
            return net.events.complete(ticket, done);
        }
        self.prefetched.push((arrival, done));
        net.defer(Task::Prefetched);
    }
}
