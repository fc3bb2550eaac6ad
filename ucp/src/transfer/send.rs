//! The sending side of messages that could not leave within their call.

use std::sync::Arc;

use foldhash::HashSet;
use ucs::{Error, Key, Span, SpanMut, Status};
use uct::Refused;
use zerocopy::IntoBytes;

use super::{
    lend::Lender,
    offer::Rendezvous,
    push::{Lane, Push},
    send_piece,
};
use crate::{
    conn::{Halt, Kind, Net, Op, OpId, Ops, Ports, Protocols, Scheme, Step, Task},
    flow::{Part, SHORT},
    memory::{Context, PIECE, Source},
    request::{Done, canceled},
    status::{self, Census, Hex, Request, WaitsFor},
    wire::{self, Envelope, Label, Note, RangeRequest, Rtr, Violation},
};

struct Send {
    label: Label,
    header: Box<[u8]>,
    source: Source,
    /// Bytes of the body that have left.
    sent: usize,
    /// The receiver's answer is outstanding.
    is_unanswered: bool,
    /// The code with which the receiver has refused it, or 0.
    refusal: u8,
    rendezvous: Option<Box<Rendezvous>>,
}

/// Whether a payload that fits a frame is prepared whole, and has no better way.
fn is_packed_at_once(source: &mut Source, label: Label, protocols: &Protocols) -> bool {
    let (len, may_ipc) = (source.len(), protocols.has_ipc && label.ends().is_some());
    match source.as_gpu() {
        Some(reader) => len <= SHORT && !(may_ipc && reader.layout.is_resident()),
        None => source.is_generic() && len <= PIECE,
    }
}

/// A send as `rucx status` shows it.
pub(super) fn describe(label: Label, len: usize, waits_for: WaitsFor) -> Request {
    let (tag, am_id) = label.names();
    let kind = match () {
        () if label.is_sync() => status::Kind::TagSendSync,
        () if label.is_stream() => status::Kind::StreamSend,
        () if label.is_am() => status::Kind::AmSend,
        () => status::Kind::TagSend,
    };
    Request { tag: tag.map(Hex), am_id, ..Request::new(kind, waits_for, Some(len)) }
}

impl Send {
    /// Whether the whole RTS has left, and nothing has come back.
    fn awaits_receiver(&self) -> bool {
        self.is_unanswered
            && self.rendezvous.as_ref().is_some_and(|it| it.push.is_none())
            && self.sent == self.header.len()
    }

    fn body_len(&self) -> usize {
        self.header.len() + if self.rendezvous.is_some() { 0 } else { self.source.len() }
    }

    /// Sends the next frame, or on each rail the next range. True if that was the last.
    #[inline]
    fn step(&mut self, context: &Context, lane: Lane<'_>) -> Result<bool, Halt> {
        if lane.op.has_started() {
            return self.go_on(lane);
        }
        let len = self.source.len();
        let head = self.label.head(self.header[..].into(), lane.channel, lane.id.0);
        if head.rest_len() + len >= lane.conn.single_below() || self.label.forced() == Some(true) {
            return self.begin(context, lane);
        }
        let data = match self.source.whole() {
            Some(data) => data,
            None if is_packed_at_once(&mut self.source, self.label, lane.conn.protocols()) => {
                self.source.prepare(0, len, lane.events.owner_is_here())?.ok_or(Halt::Owner)?;
                self.source.piece(0)
            }
            None => return self.begin(context, lane),
        };
        lane.conn.send(lane.ports, head, data)?;
        lane.op.start();
        if self.label.is_sync() {
            (self.sent, self.is_unanswered) = (len, true);
            lane.op.expect();
        }
        Ok(true)
    }

    /// Sends an envelope: with the start of the body, or as an RTS.
    #[inline(never)]
    fn begin(&mut self, context: &Context, mut lane: Lane<'_>) -> Result<bool, Halt> {
        let (len, mut protocols, link) =
            (self.source.len(), *lane.conn.protocols(), lane.conn.main());
        if let Some(reader) = self.source.as_gpu().filter(|it| it.layout.is_resident()) {
            // A handler may not expect a short message to come by rendezvous.
            let may_ipc = protocols.has_ipc && self.label.ends().is_some() && len <= SHORT;
            let is_exported = may_ipc && context.0.gpu.export(&reader.layout).is_some();
            protocols.suit_gpu(
                is_exported,
                context.0.domains[usize::from(link.iface)].seems_to_reach_gpus(),
            );
        }
        let (is_rts, is_buffered) = match self.label.ends() {
            None if self.label.is_stream() => return self.go_on(lane),
            None => (self.label.forced().unwrap_or(len >= protocols.rendezvous), false),
            Some(ends) => (
                len >= protocols.rendezvous.min(lane.conn.eager_below()),
                protocols.is_buffered(len, ends, self.source.whole().is_some()),
            ),
        };
        let mut envelope = self.label.envelope(self.header.len(), len, lane.channel);
        self.rendezvous.take_if(|_| !is_rts);
        if is_rts && self.rendezvous.is_none() {
            let it = self
                .rendezvous
                .insert(Box::new(Rendezvous { is_buffered, ..Rendezvous::default() }));
            if let Some(reader) = self.source.as_gpu() {
                it.offer_gpu(context, lane.conn, &reader.layout);
            } else if protocols.scheme == Scheme::Get && len >= protocols.rendezvous_zcopy.lasting {
                it.prepare_gets(context, &mut lane, &mut self.source);
            } else if protocols.lends_freely && self.source.whole().is_some() {
                it.lender = Some(Lender::default());
            }
        }
        let body = self.body_len();
        let keys = self.rendezvous.as_ref().map_or(Span::EMPTY, |it| it.keys[..].into());
        if let Some(it) = &self.rendezvous {
            envelope.flags |= Envelope::RTS | if is_buffered { Envelope::BUFFERED } else { 0 };
            envelope.flags |= if it.early.is_some() { Envelope::EARLY } else { 0 };
            envelope.flags |= if it.lender.is_some() { Envelope::RANGES } else { 0 };
            envelope.flags |= if it.exporter.is_some() { Envelope::EXPORTS } else { 0 };
            envelope.flags |= if self.source.as_gpu().is_some() { Envelope::GPU } else { 0 };
            envelope.flags |= if self.source.whole().is_some() { Envelope::WHOLE } else { 0 };
        }
        envelope.op = if is_rts || self.label.is_sync() { lane.id.0 } else { 0 };
        envelope.keys_len = keys.len() as u16;
        let is_apart = self.source.is_packed()
            || (self.source.whole().is_some() && len >= protocols.eager_zcopy);
        let most = if is_apart { self.header.len() } else { body };
        let mut outlet = lane.conn.main_outlet(lane.ports);
        let most = outlet.room(size_of::<Envelope>() + keys.len(), most);
        let fill =
            |room: SpanMut<'_>| self.source.read(0, room.put(keys).put(self.header[..].into()));
        let room = keys.len() + most.min(64)..=keys.len() + most;
        let sent = outlet.send(wire::FIRST, &envelope, room, fill)?;
        (self.sent, self.is_unanswered) = (sent - keys.len(), envelope.op != 0);
        let is_done = self.sent == body;
        lane.conn
            .spend(size_of::<Envelope>() + sent, if is_done { Part::First } else { Part::Rest });
        lane.conn.count_sent(1, len);
        lane.op.start();
        if self.is_unanswered {
            lane.op.expect();
        }
        Ok(is_done)
    }

    /// Sends more of the body or of a stream, or what an RTR has asked for.
    #[inline(never)]
    fn go_on(&mut self, lane: Lane<'_>) -> Result<bool, Halt> {
        if let Some(push) = self.rendezvous.as_mut().and_then(|it| it.push.as_mut()) {
            return push.step(&mut self.source, lane);
        }
        let Lane { ports, conn, events, op, id, channel, .. } = lane;
        let (body, is_stream) = (self.body_len(), self.label.is_stream());
        let (frame, head) =
            if is_stream { (wire::STREAM, channel.as_bytes()) } else { (wire::MORE, &[][..]) };
        let (offset, left) = (self.sent.saturating_sub(self.header.len()), body - self.sent);
        let long = if is_stream { left } else { self.source.len() };
        let zcopy = self.source.whole().filter(|_| long >= conn.protocols().eager_zcopy);
        let mut outlet = conn.main_outlet(ports);
        let count = if let Some(header) = self.header.get(self.sent..).filter(|it| !it.is_empty()) {
            let fill = |room: SpanMut<'_>| _ = room.put(header.into());
            outlet.send(frame, &(), crate::memory::any_part_of(header.len()), fill)?
        } else if let Some(data) = zcopy {
            let data = data.skip(offset).take(outlet.limits().am_zcopy - head.len());
            op.track(outlet.send_lent(frame, head, data, id.token()))?;
            data.len()
        } else if is_stream {
            send_piece((outlet, events), (frame, &channel), &mut self.source, offset, left)?
        } else {
            send_piece((outlet, events), (frame, &()), &mut self.source, offset, left)?
        };
        op.start();
        self.sent += count;
        conn.spend(
            head.len() + count,
            if is_stream || count == left { Part::First } else { Part::Rest },
        );
        conn.count_sent(0, if is_stream { count } else { 0 });
        Ok(count == left)
    }
}

/// The worker's sends, from the call that could not finish them until they complete.
#[derive(Default)]
pub struct Sends {
    ops: Ops<Send, { Kind::Send as u8 }>,
    /// Those that have left the queue of transfers until the owner is back to pack for them.
    await_owner: Vec<OpId>,
    /// Each send that has been pinned before its RTS holds a clone.
    early: Arc<()>,
}

impl Sends {
    /// The caller gives it its steps, at once or through the connection's queue.
    #[inline]
    pub fn add(
        &mut self,
        net: &mut Net,
        op: Op,
        label: Label,
        header: Span<'_>,
        source: Source,
    ) -> OpId {
        net.begin(op.conn(), op.endpoint());
        let header = if header.is_empty() { Box::default() } else { header.to_vec().into() };
        let (sent, is_unanswered, refusal, rendezvous) = Default::default();
        self.ops.add(op, || Send {
            label,
            header,
            source,
            sent,
            is_unanswered,
            refusal,
            rendezvous,
        })
    }

    #[inline]
    pub fn next_id(&self) -> OpId {
        self.ops.next_id()
    }

    /// Adds a synchronous send that has left whole, under the [next id](Self::next_id).
    #[inline(always)]
    pub fn add_unanswered(&mut self, net: &mut Net, mut op: Op, label: Label, source: Source) {
        net.begin(op.conn(), op.endpoint());
        op.start();
        let (sent, header, refusal, rendezvous) = (source.len(), Box::default(), 0, None);
        let is_unanswered = true;
        self.ops.add(op, || Send {
            label,
            header,
            source,
            sent,
            is_unanswered,
            refusal,
            rendezvous,
        });
    }

    #[inline]
    pub fn op(&mut self, id: OpId) -> Option<&mut Op> {
        self.ops.get(id).map(|(op, _)| op)
    }

    pub fn ops(&self) -> impl Iterator<Item = (OpId, &Op)> {
        self.ops.ops()
    }

    pub fn census(&mut self, census: &mut Census) {
        self.ops.census(census, |op, send| {
            let waits_for = match send.sent < send.body_len() {
                true => WaitsFor::Turn,
                false
                    if send.awaits_receiver()
                        || (send.is_unanswered && send.rendezvous.is_none()) =>
                {
                    WaitsFor::Receive
                }
                false => op.waits_for(),
            };
            describe(send.label, send.source.len(), waits_for)
        });
    }

    #[inline]
    pub fn step(&mut self, net: &mut Net, ports: &mut Ports, id: OpId) -> Result<Step, Refused> {
        let Some((op, send)) = self.ops.live(id) else { return Ok(Step::Done) };
        let (key, channel) = (op.conn(), net.endpoints[op.endpoint()].peer_channel());
        if let Some(it) = send.rendezvous.as_mut().filter(|it| !it.is_idle()) {
            let (exporter, conn) =
                (it.exporter.as_mut().filter(|it| !it.is_idle()), &mut net.conns[key]);
            if let Some((exporter, reader)) = exporter.zip(send.source.as_gpu()) {
                return exporter.step(conn.main_outlet(ports), &reader.layout);
            }
            let lender = it.lender.as_mut().ok_or(Refused::Invalid)?;
            return match lender.step((&net.context, ports, conn), &mut send.source) {
                Ok(step) => Ok(step),
                Err(Halt::Refused(refused)) => Err(refused),
                Err(halt) => Ok(self.halt(net, id, halt)),
            };
        }
        let (conn, early) = (&mut net.conns[key], &self.early);
        let lane = Lane { ports, conn, events: &net.events, op, id, channel, early };
        match send.step(&net.context, lane) {
            Ok(false) => return Ok(Step::Again),
            Ok(true) if op.release() => self.complete(net, id),
            Ok(true) => {}
            Err(Halt::Refused(refused)) => return Err(refused),
            Err(halt) => return Ok(self.halt(net, id, halt)),
        }
        Ok(Step::Done)
    }

    #[cold]
    fn halt(&mut self, net: &mut Net, id: OpId, halt: Halt) -> Step {
        let (op, send) = self.ops.get(id).expect("it has just taken a step");
        match (halt, send.rendezvous.as_mut().and_then(|it| it.push.as_mut())) {
            (Halt::Failed(error), _) => {
                // The receiver waits for the rest, and can be told only by a hang-up.
                if op.has_started() {
                    net.conns[op.conn()].halt();
                    net.defer(Task::End(op.conn(), error.clone()));
                    return Step::Blocks;
                } else if op.abort(Some(error)) {
                    self.complete(net, id);
                }
            }
            (Halt::Window, Some(push)) => push.pause(),
            (_, push) => {
                net.events.want_owner();
                // Answers to the peer's accesses must not wait behind it.
                let Some(_) = push else { return Step::Blocks };
                self.await_owner.push(id);
            }
        }
        Step::Done
    }

    /// A connection has new lanes, and its transports have let go of every buffer.
    pub fn rewind(&mut self, net: &mut Net, conn: Key) {
        let mut unqueued = HashSet::default();
        for id in self.ops.of(conn) {
            let Some((op, send)) = self.ops.get(id) else { continue };
            // What a failed token was to carry is in the session's log, or starts again.
            let mut has_ended = op.refloat() && op.release();
            if let Some(it) = &mut send.rendezvous {
                if let Some(lender) = it.lender.as_mut().filter(|it| !it.is_idle()) {
                    lender.forget_requests();
                    unqueued.insert(id);
                }
                if it.push.take_if(|it| it.perishes()).is_some_and(|it| !it.is_done()) {
                    has_ended = op.release();
                    unqueued.insert(id);
                }
                it.push.iter_mut().for_each(|it| it.relink(net.conns[conn].main()));
            }
            if has_ended {
                self.complete(net, id);
            }
        }
        net.conns[conn].forget_keyed(|id| unqueued.contains(&id));
    }

    /// The owner is back.
    #[inline]
    pub fn resume(&mut self, net: &mut Net) {
        while let Some(id) = self.await_owner.pop() {
            if let Some((op, _)) = self.ops.live(id) {
                net.queue_bulk(op.conn(), id);
            }
        }
    }

    /// Reports an operation that has ended.
    #[inline]
    pub fn complete(&mut self, net: &mut Net, id: OpId) {
        let Some((op, send)) = self.ops.get(id) else { return };
        let ((ticket, error), value) = (net.end(op), send.refusal.into());
        self.ops.discard(id);
        net.events.complete(ticket, Done { value, ..Done::new(error) });
    }

    /// The receiver has matched a send and needs no more of it, or refuses it with a `code`.
    #[inline]
    pub fn on_ats(&mut self, net: &mut Net, conn: Key, id: OpId, code: u8) {
        // A synchronous send may have been closed by force before its match.
        let Some((op, send)) = self.ops.named(conn, id).filter(|it| it.1.is_unanswered) else {
            return;
        };
        (send.is_unanswered, send.refusal) = (false, code);
        if code != 0 {
            op.fail(Some(Error::new(
                Status::Rejected,
                "the receiver has refused an active message",
            )));
        }
        if op.release() {
            self.complete(net, id);
        }
    }

    /// The receiver has dropped an RTS, as it was asked to.
    pub fn on_canceled(&mut self, net: &mut Net, conn: Key, id: OpId) -> Result<(), Violation> {
        let found = self.ops.named(conn, id).filter(|it| it.1.awaits_receiver());
        found.ok_or("an answer to no send")?.0.fail(Some(canceled()));
        self.on_ats(net, conn, id, 0);
        Ok(())
    }

    pub fn on_rtr(
        &mut self,
        net: &mut Net,
        conn: Key,
        rtr: Rtr,
        keys: Span<'_>,
    ) -> Result<(), Violation> {
        let (id, len) = (OpId(rtr.send), rtr.len as usize);
        let (op, send) = self.ops.named(conn, id).ok_or("an RTR for no send")?;
        let is_wanted = send.awaits_receiver()
            && (1..=send.source.len()).contains(&len)
            && (keys.is_empty() || (send.source.whole().is_some() && rtr.window == 0));
        let it = send.rendezvous.as_mut().filter(|it| is_wanted && it.is_idle());
        let it = it.ok_or("an RTR that fits no RTS")?;
        (it.lender, it.exporter) = (None, None);
        let lanes = (&net.context, &net.conns[conn]);
        let push = it.push.insert(Push::new(lanes, &send.source, (rtr, keys), &mut it.pins));
        // What it had waited for was this answer; now it waits for its turn in the queue.
        send.is_unanswered = push.perishes() || rtr.acks != 0;
        if send.is_unanswered {
            op.expect();
        }
        net.queue_bulk(conn, id);
        Ok(())
    }

    pub fn on_range_request(
        &mut self,
        net: &mut Net,
        conn: Key,
        request: RangeRequest,
    ) -> Result<(), Violation> {
        let id = OpId(request.send);
        let found = self.ops.named(conn, id).filter(|it| it.1.awaits_receiver());
        let found = found.and_then(|(_, send)| {
            let it = send.rendezvous.as_mut()?;
            Some((send.source.len(), it.is_idle(), it.lender.as_mut()?))
        });
        let (len, was_idle, lender) = found.ok_or("a request for a range of no send")?;
        lender.on_request(net.conns[conn].rails(), len, request)?;
        if was_idle {
            net.queue_bulk(conn, id);
        }
        Ok(())
    }

    pub fn on_export_request(
        &mut self,
        net: &mut Net,
        conn: Key,
        id: OpId,
        receive: u64,
    ) -> Result<(), Violation> {
        let found = self.ops.named(conn, id).filter(|it| it.1.awaits_receiver());
        let found = found.and_then(|(_, it)| it.rendezvous.as_mut().filter(|it| it.is_idle()));
        let is_first =
            found.and_then(|it| it.exporter.as_mut()).is_some_and(|it| it.on_request(receive));
        is_first.then(|| net.queue_bulk(conn, id)).ok_or("a request for the exports of no send")
    }

    pub fn on_range_ack(&mut self, conn: Key, id: OpId, end: u64) {
        let lender =
            self.ops.named(conn, id).and_then(|(_, it)| it.rendezvous.as_mut()?.lender.as_mut());
        if let Some(lender) = lender {
            lender.on_ack(end);
        }
    }

    pub fn on_window(&mut self, net: &mut Net, conn: Key, id: OpId, window: u64) {
        // The last piece may have crossed it.
        let push =
            self.ops.named(conn, id).and_then(|(_, it)| it.rendezvous.as_mut()?.push.as_mut());
        if push.is_some_and(|it| it.move_window(window as usize)) {
            net.queue_bulk(conn, id);
        }
    }

    /// Asks the receiver to drop the RTS of a send that has started. With `is_closing`, one that
    /// waits for the peer's user in any other way stops doing so. False if it just goes on.
    pub fn recall(&mut self, net: &mut Net, id: OpId, is_closing: bool) -> bool {
        let Some((op, send)) = self.ops.live(id) else { return false };
        let has_ended = if send.awaits_receiver() {
            net.note(op.conn(), Note::CANCEL, id.0, is_closing.into());
            false
        } else if is_closing && send.is_unanswered && send.rendezvous.is_none() {
            send.is_unanswered = false;
            op.fail(Some(canceled()));
            op.release()
        } else if is_closing && send.label.is_stream() {
            op.abort(Some(canceled()))
        } else {
            return false;
        };
        if has_ended {
            self.complete(net, id);
        }
        true
    }

    /// Whether it is a rendezvous that only a receive, or a recall, would end.
    pub fn awaits_receiver(&mut self, id: OpId) -> bool {
        self.ops.get(id).is_some_and(|(_, send)| send.awaits_receiver())
    }

    /// Asks the receiver to buffer the tagged rendezvous that hold up an endpoint's close. True if
    /// there are sends that have yet to start.
    pub fn ask_to_buffer(&mut self, net: &mut Net, endpoint: Key) -> bool {
        let ids: Vec<_> =
            self.ops().filter(|it| it.1.endpoint() == endpoint).map(|it| it.0).collect();
        let mut has_more = false;
        for id in ids {
            let Some((op, send)) = self.ops.live(id) else { continue };
            has_more |= !op.has_started();
            let may =
                send.awaits_receiver() && send.label.ends().is_some() && !send.label.is_sync();
            if let Some(it) = send.rendezvous.as_mut().filter(|it| may && !it.is_buffered) {
                it.is_buffered = true;
                net.note(op.conn(), Note::BUFFER, id.0, 0);
            }
        }
        has_more
    }

    /// The sends with a generic datatype that have yet to pack, by their connections.
    pub fn unpacked(&self) -> impl Iterator<Item = (OpId, Key)> {
        let needs_owner = |send: &Send| send.source.is_generic() && send.sent < send.body_len();
        self.ops.iter().filter(move |it| needs_owner(it.2)).map(|(id, op, _)| (id, op.conn()))
    }
}
