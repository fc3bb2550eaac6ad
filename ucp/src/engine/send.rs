//! Sending tagged and active messages: at once, or step by step from the queue.

use ucs::{Error, Result, Span, SpanMut, Status};
use uct::{Access, LocalKey, Refused};
use wireup::Link;
use zerocopy::{Immutable, IntoBytes};

use super::{
    Key, State,
    batch::Short,
    conn::Conn,
    op::{Kind, Op, canceled, done_now, token, track},
    port::{Ports, piece_of},
    protocols::Scheme,
    pump::Step,
    wire::{self, Breach, Envelope},
};
use crate::{
    flow::Part,
    raw::{AmSend, EndpointId, MAX_AM_HEADER, Posted, SendEnds, Source, Ticket},
};

pub struct Send {
    envelope: Envelope,
    header: Box<[u8]>,
    pub source: Source,
    /// Bytes of the body that have left.
    sent: usize,
    rendezvous: Option<bool>,
    ends: SendEnds,
    /// The receiver's answer is outstanding.
    pub unanswered: bool,
    /// The code with which the receiver has refused it, or 0.
    pub refusal: u8,
    exposure: Option<Box<[u8]>>,
}

/// What became of an offer or a synchronous send.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// With a code other than 0, it was refused.
    Taken(u8),
    Withdrawn,
}

impl Send {
    #[inline(always)]
    fn new(envelope: Envelope, source: Source) -> Self {
        let envelope = Envelope { len: source.len() as u64, ..envelope };
        let header = Box::default();
        Self {
            envelope,
            header,
            source,
            sent: 0,
            rendezvous: None,
            ends: SendEnds::WhenFree,
            unanswered: false,
            refusal: 0,
            exposure: None,
        }
    }

    pub fn short(Short { id, word, data, .. }: Short) -> Self {
        let envelope = match id {
            wire::AM => {
                Envelope { flags: Envelope::ACTIVE, am_id: word as u16, ..Envelope::default() }
            }
            _ => Envelope { word, ..Envelope::default() },
        };
        Self::new(envelope, Source::span(data))
    }

    pub fn is_active(&self) -> bool {
        self.envelope.is(Envelope::ACTIVE)
    }

    /// Whether the whole offer has left, and nothing has come back.
    pub fn is_offered(&self) -> bool {
        self.unanswered && self.envelope.is(Envelope::OFFER) && self.sent == self.header.len()
    }

    /// Marks an offer as one that may complete unreceived. False if it may not, or is marked.
    pub fn mark_buffered(&mut self) -> bool {
        let is_new = self.is_offered()
            && self.ends != SendEnds::WhenMatched
            && !self.envelope.is(Envelope::ACTIVE | Envelope::BUFFERED);
        self.envelope.flags |= if is_new { Envelope::BUFFERED } else { 0 };
        is_new
    }

    /// Whether it is eager and synchronous, and has not been matched.
    pub fn awaits_match(&self) -> bool {
        self.unanswered && !self.envelope.is(Envelope::OFFER)
    }

    /// Fills `room` with the body from where it has got to.
    #[inline]
    fn fill(&mut self, room: SpanMut<'_>) {
        let room = room.put(Span::from(&self.header[..]).skip(self.sent));
        self.source.read(self.sent.saturating_sub(self.header.len()), room);
    }
}

impl Conn {
    /// Sends a frame of a word and `bytes`, if there is credit.
    #[inline(always)]
    pub fn send_word(
        &mut self,
        ports: &mut Ports,
        id: u8,
        word: u64,
        bytes: Span<'_>,
    ) -> Result<(), Refused> {
        self.send_frame(8 + bytes.len(), |link| ports.send_word(link, id, word, bytes))
    }

    /// Has `send` send a frame of `len` bytes that begins a message, if there is credit.
    #[inline(always)]
    fn send_frame(
        &mut self,
        len: usize,
        send: impl FnOnce(Link) -> Result<(), Refused>,
    ) -> Result<(), Refused> {
        if !self.credit.may_send(Part::First) {
            return Err(Refused::Full);
        }
        send(self.main).map(|()| self.credit.spend(len))
    }

    /// Sends a whole active message that needs no envelope.
    #[inline(always)]
    fn send_am(
        &mut self,
        ports: &mut Ports,
        id: u16,
        header: Span<'_>,
        data: Span<'_>,
    ) -> Result<(), Refused> {
        let word = u64::from(id) | (header.len() as u64) << 16;
        if header.is_empty() {
            return self.send_word(ports, wire::AM, word, data);
        }
        self.send_body(ports, wire::AM, &word, header, data)
    }

    /// Sends `head`, `header` and `data` as one frame.
    #[inline(always)]
    pub fn send_body<H: IntoBytes + Immutable>(
        &mut self,
        ports: &mut Ports,
        id: u8,
        head: &H,
        header: Span<'_>,
        data: Span<'_>,
    ) -> Result<(), Refused> {
        let (len, fill) =
            (header.len() + data.len(), |room: SpanMut<'_>| _ = room.put(header).put(data));
        self.send_frame(size_of::<H>() + len, |link| {
            ports.send(link, id, head, len..=len, fill).map(drop)
        })
    }
}

impl State {
    /// Runs `send` if nothing stands between the endpoint and its lane, and `len` fits one frame.
    #[inline(always)]
    pub(super) fn send_quick(
        &mut self,
        endpoint: EndpointId,
        len: usize,
        send: impl FnOnce(&mut Ports, &mut Conn) -> Result<(), Refused>,
    ) -> bool {
        let Some(key) = self.endpoints.get(endpoint.0).map(|endpoint| endpoint.route) else {
            return false;
        };
        let Some(conn) = self.conns.get_mut(key) else { return false };
        // On a lane that gains from batches, a second send without progress may start a burst.
        conn.detour.is_empty()
            && len < conn.single_below
            && (!conn.batches
                || std::mem::replace(&mut conn.sent_in, self.pace.turn) != self.pace.turn)
            && send(&mut self.ports, conn).is_ok()
    }

    #[inline(always)]
    pub fn tag_send_quick(&mut self, endpoint: EndpointId, tag: u64, data: Span<'_>) -> bool {
        self.send_quick(
            endpoint,
            data.len(),
            #[inline(always)]
            |ports, conn| {
                conn.send_word(ports, wire::TAG, tag, data).map(|()| conn.count_sent(data.len()))
            },
        )
    }

    #[inline(always)]
    pub fn am_send_quick(&mut self, endpoint: EndpointId, am: AmSend<'_>, data: Span<'_>) -> bool {
        let plain = !am.reply && am.rendezvous != Some(true) && am.header.len() <= MAX_AM_HEADER;
        plain
            && self.send_quick(
                endpoint,
                am.header.len() + data.len(),
                #[inline(always)]
                |ports, conn| {
                    conn.send_am(ports, am.id, am.header, data)
                        .map(|()| conn.count_sent(data.len()))
                },
            )
    }

    /// The next quickest way. True if the send is pending, and false if nothing has happened.
    #[inline(always)]
    pub fn tag_send_held(
        &mut self,
        to: EndpointId,
        tag: u64,
        data: Span<'static>,
        ticket: Ticket,
    ) -> bool {
        self.join_batch(to, Short { id: wire::TAG, word: tag, data, ticket })
    }

    #[inline(always)]
    pub fn am_send_held(
        &mut self,
        to: EndpointId,
        am: AmSend<'_>,
        data: Span<'static>,
        ticket: Ticket,
    ) -> bool {
        am.header.is_empty()
            && !am.reply
            && am.rendezvous.is_none()
            && self.join_batch(to, Short { id: wire::AM, word: am.id.into(), data, ticket })
    }

    #[inline(never)]
    pub fn tag_send(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source,
        ends: SendEnds,
        ticket: Ticket,
    ) -> Result<Posted> {
        let sync = ends == SendEnds::WhenMatched;
        if !sync && source.whole().is_some_and(|data| self.tag_send_quick(to, tag, data)) {
            return done_now(ticket);
        }
        if let Some(data) = source.whole().filter(|_| sync)
            && self.sync_send_quick(to, tag, data, ticket)
        {
            return Ok(Posted::Pending);
        }
        let (conn, len) = (self.route(to)?, source.len());
        let send =
            Send { ends, ..Send::new(Envelope { word: tag, ..Envelope::default() }, source) };
        self.post_message(Op::new(Kind::Send(send), ticket, conn, to.0), len)
    }

    /// Sends a synchronous message as one frame if it can, and leaves only the wait for its answer.
    fn sync_send_quick(
        &mut self,
        to: EndpointId,
        tag: u64,
        data: Span<'_>,
        ticket: Ticket,
    ) -> bool {
        let op = self.ops.next_key().bits();
        let sent = self.send_quick(to, 8 + data.len(), |ports, conn| {
            conn.send_body(ports, wire::SYNC, &[tag, op], Span::EMPTY, data)
                .map(|()| conn.count_sent(data.len()))
        });
        if sent {
            self.add_unmatched(ticket, self.endpoints[to.0].conn, to.0);
        }
        sent
    }

    #[inline(never)]
    pub fn am_send(
        &mut self,
        to: EndpointId,
        am: AmSend<'_>,
        source: Source,
        ticket: Ticket,
    ) -> Result<Posted> {
        if source.whole().is_some_and(|data| self.am_send_quick(to, am, data)) {
            return done_now(ticket);
        }
        if am.header.len() > MAX_AM_HEADER {
            let cause = format!(
                "a header of {} bytes is over the limit of {MAX_AM_HEADER}",
                am.header.len()
            );
            return Err(
                Error::new(Status::InvalidParam, cause).with_remedy("move the rest to the payload")
            );
        }
        let (conn, len) = (self.route(to)?, source.len());
        let flags = Envelope::ACTIVE | if am.reply { Envelope::REPLY } else { 0 };
        let envelope = Envelope {
            flags,
            am_id: am.id,
            header_len: am.header.len() as u16,
            ..Envelope::default()
        };
        let header = am.header.to_vec().into();
        let send = Send { header, rendezvous: am.rendezvous, ..Send::new(envelope, source) };
        self.post_message(Op::new(Kind::Send(send), ticket, conn, to.0), len)
    }

    #[inline]
    pub(super) fn step_send(&mut self, conn_key: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn_key], &mut self.ops[key]);
        let Kind::Send(send) = &mut op.kind else { return Err(Refused::Invalid) };
        if op.started {
            return self.step_body(conn_key, key);
        }
        let plain = send.ends != SendEnds::WhenMatched
            && !send.envelope.is(Envelope::REPLY)
            && send.rendezvous != Some(true);
        let fits = |data: &Span<'_>| plain && send.header.len() + data.len() < conn.single_below;
        let Some(data) = send.source.whole().filter(fits) else {
            return self.step_envelope(conn_key, key);
        };
        if send.envelope.is(Envelope::ACTIVE) {
            conn.send_am(&mut self.ports, send.envelope.am_id, send.header[..].into(), data)?;
        } else {
            conn.send_word(&mut self.ports, wire::TAG, send.envelope.word, data)?;
        }
        conn.count_sent(data.len());
        Ok(Step::Finished)
    }

    fn step_envelope(&mut self, conn_key: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn_key], &mut self.ops[key]);
        let Kind::Send(send) = &mut op.kind else { return Err(Refused::Invalid) };
        let (len, protocols) = (send.source.len(), &conn.protocols);
        let offer = send.rendezvous.unwrap_or(len >= protocols.rendezvous)
            || (!send.is_active() && len >= conn.eager_below());
        let is_buffered = offer && !send.is_active() && protocols.is_buffered(len, send.ends);
        let whole = send.source.whole();
        if let Some(data) =
            whole.filter(|_| offer && protocols.scheme == Scheme::Get && len >= protocols.direct)
            && send.exposure.is_none()
        {
            let buffer = (data.as_ptr(), len, Access::REMOTE_READ);
            send.exposure =
                Some(conn.expose(&self.context, Scheme::Get, buffer, &mut op.pins).into());
        }
        let exposure = send.exposure.take().unwrap_or_default();
        let mut envelope = send.envelope;
        envelope.exposure_len = if offer { exposure.len() as u16 } else { 0 };
        envelope.flags |= if offer { Envelope::OFFER } else { 0 };
        envelope.flags |= if is_buffered { Envelope::BUFFERED } else { 0 };
        envelope.op = if offer || send.ends == SendEnds::WhenMatched { key.bits() } else { 0 };
        if envelope.is(Envelope::REPLY) {
            envelope.word = self.endpoints[op.endpoint].peer_channel();
        }
        let keys = Span::from(&exposure[..envelope.exposure_len.into()]);
        let zcopy = whole.is_some() && len >= protocols.eager_zcopy;
        let most = if zcopy { send.header.len() } else { envelope.body_len() };
        // A body is cut after whole cache lines, between which copies run fastest.
        let fits =
            self.ports.attr(conn.main.iface).limits.am_bcopy - size_of::<Envelope>() - keys.len();
        let most = if most > fits { fits & !63 } else { most };
        let room = keys.len() + most.min(64)..=keys.len() + most;
        let sent = self
            .ports
            .send(conn.main, wire::FIRST, &envelope, room, |room| send.fill(room.put(keys)));
        let keys_len = keys.len();
        send.exposure = (sent.is_err() && !exposure.is_empty()).then_some(exposure);
        send.sent = sent? - keys_len;
        conn.credit.spend(size_of::<Envelope>() + keys_len + send.sent);
        conn.count_sent(len);
        (send.envelope, send.unanswered, op.started) = (envelope, envelope.op != 0, true);
        op.waits += u32::from(send.unanswered);
        Step::finished_if(send.sent == envelope.body_len())
    }

    fn step_body(&mut self, conn: Key, key: Key) -> Result<Step, Refused> {
        let (conn, op) = (&mut self.conns[conn], &mut self.ops[key]);
        let Kind::Send(send) = &mut op.kind else { return Err(Refused::Invalid) };
        let (link, body) = (conn.main, send.envelope.body_len());
        let zcopy = send.source.whole().filter(|data| data.len() >= conn.protocols.eager_zcopy);
        let count =
            if let (Some(data), Some(offset)) = (zcopy, send.sent.checked_sub(send.header.len())) {
                let data = data.skip(offset).take(self.ports.attr(link.iface).limits.am_zcopy);
                let iface = self.ports.iface(link.iface)?;
                let posted = iface.am_zcopy(
                    link.ep,
                    wire::MORE,
                    ().as_bytes(),
                    data,
                    LocalKey::default(),
                    token(key),
                );
                track(&mut op.tokens, posted)?;
                data.len()
            } else {
                let room = piece_of(body - send.sent);
                self.ports.send(link, wire::MORE, &(), room, |room| send.fill(room))?
            };
        send.sent += count;
        conn.credit.spend(count);
        Step::finished_if(send.sent == body)
    }

    /// The receiver needs nothing more of a send, has refused it, or has given its offer back.
    pub(super) fn on_taken(&mut self, conn: Key, id: u64, answer: Answer) -> Result<(), Breach> {
        let withdrawn = answer == Answer::Withdrawn;
        match self.op_named(conn, id) {
            Some((_, Op { kind: Kind::Unmatched, .. })) if !withdrawn => {}
            Some((_, Op { kind: Kind::Send(send @ Send { unanswered: true, .. }), error, .. })) => {
                send.unanswered = false;
                *error = withdrawn.then(canceled);
                if let Answer::Taken(code @ 1..) = answer {
                    let cause = "the receiver has refused an active message";
                    (send.refusal, *error) = (code, Some(Error::new(Status::Rejected, cause)));
                }
            }
            // A synchronous send may have been closed by force before its match.
            _ => return if withdrawn { Err("an answer to no send") } else { Ok(()) },
        }
        self.release(Key::from_bits(id));
        Ok(())
    }
}
