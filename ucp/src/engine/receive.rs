//! Joining messages to receives, whether or not anybody has asked for them yet.

use smallvec::SmallVec;
use ucs::{Error, Result, Span, SpanMut, Status};
use uct::Flow;

use super::{
    Key, State,
    active::PartialAm,
    matching::HasTicket,
    op::{Kind, Op},
    protocols::UCX_EAGER_COPIED,
    rendezvous::Fetch,
    unexpected::{Arrival, Body, Payload},
    wire::{Breach, Envelope, Note, read},
};
use crate::raw::{Done, MAX_AM_HEADER, MessageId, Posted, Target, Ticket, Want};

pub const TOO_MUCH: Breach = "more of a message than it had announced";

/// A receive that waits for a message.
pub struct Receive {
    ticket: Ticket,
    target: Target,
}

impl HasTicket for Receive {
    fn ticket(&self) -> Ticket {
        self.ticket
    }
}

/// A receive with its message, or an emulated get, that waits for bytes.
pub struct Matched {
    pub target: Target,
    pub tag: u64,
    pub len: usize,
    /// Bytes that will come, and that have come.
    pub expected: usize,
    pub got: usize,
    pub fetch: Option<Box<Fetch>>,
    /// The sender was told that it may write the target directly.
    pub exposed: bool,
    pub is_get: bool,
    /// The arrival for which it fetches, until a receive takes over.
    pub buffers: Key,
}

/// Where the connection's next `MORE` frame goes.
pub enum Incoming {
    Nothing,
    Matched(Key),
    Arrival(Key),
    Active(Box<PartialAm>),
}

#[cold]
fn truncated(len: usize, capacity: usize) -> Error {
    Error::new(
        Status::Truncated,
        format!("a message of {len} bytes came for a buffer of {capacity}"),
    )
}

#[inline(always)]
fn received(ticket: Ticket, target: Target, tag: u64, len: usize) -> Done {
    let error = (len > target.capacity()).then(|| truncated(len, target.capacity()));
    Done { ticket, error, value: tag, len, staged: target.into_staged() }
}

impl Receive {
    #[inline(always)]
    fn fill(mut self, tag: u64, payload: Span<'_>) -> Done {
        self.target.write(0, payload);
        received(self.ticket, self.target, tag, payload.len())
    }
}

impl Matched {
    pub fn new(target: Target, tag: u64, len: usize, expected: usize) -> Self {
        let (exposed, is_get, buffers) = (false, false, Key::NONE);
        Self { target, tag, len, expected, got: 0, fetch: None, exposed, is_get, buffers }
    }

    pub fn finish(self, done: Done) -> Done {
        match done.error {
            None => received(done.ticket, self.target, self.tag, self.len),
            Some(_) => Done { value: self.tag, ..done },
        }
    }
}

impl State {
    #[inline(always)]
    pub fn tag_recv_quick(&mut self, want: Want, room: SpanMut<'static>, ticket: Ticket) -> bool {
        self.unexpected.len() == 0
            && self.posted.push_within(want, || Receive { ticket, target: Target::span(room) })
    }

    #[inline(always)]
    pub fn tag_recv(&mut self, want: Want, target: Target, ticket: Ticket) -> Result<Posted> {
        let receive = Receive { ticket, target };
        if self.unexpected.len() > 0 {
            return self.recv_unexpected(want, receive);
        }
        self.posted.push(want, || receive);
        Ok(Posted::Pending)
    }

    #[inline(never)]
    fn recv_unexpected(&mut self, want: Want, receive: Receive) -> Result<Posted> {
        let Some((tag, body)) = self.find(want).and_then(|place| self.unexpected.remove(place))
        else {
            self.posted.push(want, || receive);
            return Ok(Posted::Pending);
        };
        if let Body::Arrival(key) = body {
            return self.receive(MessageId(key), receive.target, receive.ticket);
        }
        let done = self.consume(body, |payload| receive.fill(tag, payload.into()));
        self.follow_up_for_owner();
        Ok(Posted::Done(done))
    }

    pub fn receive(
        &mut self,
        message: MessageId,
        target: Target,
        ticket: Ticket,
    ) -> Result<Posted> {
        let gone =
            || Error::new(Status::InvalidParam, "the message was received or dropped already");
        let Arrival { conn, envelope, payload, .. } =
            self.remove_arrival(message.0).ok_or_else(gone)?;
        let mut receive = Receive { ticket, target };
        let op = match &payload {
            Payload::Eager { block, got } => {
                receive.target.write(0, self.pool.bytes(block)[..*got].into());
                self.matched_eager(conn, &envelope, *got, receive)
            }
            Payload::Offered(exposure) => {
                let exposure = SmallVec::<[u8; 128]>::from_slice(self.pool.bytes(exposure));
                self.matched_offer(conn, &envelope, exposure[..].into(), receive)
            }
            &Payload::Fetching(op) => {
                self.take_over_fetch(op, receive.target, ticket);
                op
            }
            Payload::Lost(error) => {
                let done = Done { value: envelope.word, ..Done::new(ticket, Some(error.clone())) };
                self.follow_up_for_owner();
                return Ok(Posted::Done(done));
            }
        };
        self.free_payload(payload);
        self.follow_up();
        self.posted(op, ticket)
    }

    /// Drops an offer, and fails its send with a code other than 0.
    pub fn refuse(&mut self, message: MessageId, code: u8) {
        let Some(Arrival { conn, envelope, payload, .. }) = self.remove_arrival(message.0) else {
            return;
        };
        if matches!(payload, Payload::Offered(_)) {
            self.note(conn, Note::TAKEN, envelope.op, code.into());
        }
        self.free_payload(payload);
        self.follow_up_for_owner();
    }

    /// Joins a receive to an eager message, of which it has `got` bytes. Returns the operation, if
    /// the receive is not complete yet.
    fn matched_eager(&mut self, conn: Key, envelope: &Envelope, got: usize, it: Receive) -> Key {
        let (tag, len) = (envelope.word, envelope.len as usize);
        if envelope.op != 0 {
            self.note(conn, Note::TAKEN, envelope.op, 0);
        }
        if got == len {
            self.report(received(it.ticket, it.target, tag, len));
            return Key::NONE;
        }
        let matched = Matched { got, ..Matched::new(it.target, tag, len, len) };
        let key = self.add_op(Op::new(Kind::Receive(matched), it.ticket, conn, Key::NONE));
        self.conns[conn].incoming = Incoming::Matched(key);
        key
    }

    /// The same for an offer.
    fn matched_offer(
        &mut self,
        conn: Key,
        offer: &Envelope,
        exposure: Span<'_>,
        it: Receive,
    ) -> Key {
        let (tag, len) = (offer.word, offer.len as usize);
        let expected = len.min(it.target.capacity());
        if expected == 0 {
            return self.matched_eager(conn, offer, len, it);
        }
        let matched = Matched::new(it.target, tag, len, expected);
        let key = self.add_op(Op::new(Kind::Receive(matched), it.ticket, conn, Key::NONE));
        self.take_offer(conn, key, offer.op, exposure);
        key
    }

    /// Whether the transport should go on delivering, once a receive has been matched.
    #[inline(always)]
    fn flow(&self) -> Flow {
        if self.posted.is_empty() && !self.pace.draining { Flow::Enough } else { Flow::More }
    }

    /// Completes the oldest receive with a whole message, if it takes it and has room in one piece.
    #[inline(always)]
    pub(super) fn match_in_place(&mut self, tag: u64, payload: Span<'_>) -> Option<Flow> {
        let completion = self.events.vacancy()?;
        let (ticket, room) = self.posted.take_oldest(tag, |receive| {
            Some((
                receive.ticket,
                receive.target.whole().filter(|room| payload.len() <= room.len())?,
            ))
        })?;
        completion.fill(ticket, tag, payload.len());
        room.put(payload);
        Some(self.flow())
    }

    #[inline(never)]
    pub(super) fn on_tag(
        &mut self,
        conn: Key,
        tag: u64,
        payload: Span<'_>,
    ) -> Result<Flow, Breach> {
        self.conns[conn].count_received(payload.len());
        if let Some(flow) = self.match_in_place(tag, payload) {
            return Ok(flow);
        }
        let Some(receive) = self.posted.take(tag) else {
            return self.keep(conn, tag, payload).map(|()| Flow::More);
        };
        self.report(receive.fill(tag, payload));
        Ok(self.flow())
    }

    #[inline(never)]
    pub(super) fn on_sync(&mut self, conn: Key, frame: Span<'_>) -> Result<Flow, Breach> {
        let ([word, op], payload) = read::<[u64; 2]>(frame)?;
        let Some(flow) = self.match_in_place(word, payload) else {
            let len = payload.len() as u64;
            return self.on_first(conn, Envelope { word, len, op, ..Envelope::default() }, payload);
        };
        self.conns[conn].count_received(payload.len());
        self.note(conn, Note::TAKEN, op, 0);
        Ok(flow)
    }

    pub(super) fn on_first(
        &mut self,
        conn: Key,
        envelope: Envelope,
        rest: Span<'_>,
    ) -> Result<Flow, Breach> {
        let (exposure, body) =
            (rest.take(envelope.exposure_len.into()), rest.skip(envelope.exposure_len.into()));
        let (active, offered) = (envelope.is(Envelope::ACTIVE), envelope.is(Envelope::OFFER));
        let it = &mut self.conns[conn];
        if !matches!(it.incoming, Incoming::Nothing)
            || body.len() > envelope.body_len()
            || envelope.len > isize::MAX as u64
            || usize::from(envelope.header_len) > if active { MAX_AM_HEADER } else { 0 }
            || (offered && (envelope.op == 0 || it.offers.contains_key(&envelope.op)))
        {
            return Err("a message that contradicts itself or the one before");
        }
        it.count_received(envelope.len as usize);
        if active {
            return self.first_of_am(conn, envelope, exposure, body).map(|()| Flow::More);
        }
        if let Some(mut receive) = self.posted.take(envelope.word) {
            if offered {
                self.matched_offer(conn, &envelope, exposure, receive);
                return Ok(Flow::More);
            }
            receive.target.write(0, body);
            self.matched_eager(conn, &envelope, body.len(), receive);
            return Ok(self.flow());
        }
        let key = self.add_arrival(conn, envelope, if offered { exposure } else { body })?;
        if body.len() < envelope.body_len() {
            self.conns[conn].incoming = Incoming::Arrival(key);
        } else if offered
            && envelope.is(Envelope::BUFFERED)
            && (1..UCX_EAGER_COPIED as u64).contains(&envelope.len)
        {
            self.may_buffer(conn, key);
        }
        Ok(Flow::More)
    }

    pub(super) fn on_more(&mut self, conn: Key, piece: Span<'_>) -> Result<(), Breach> {
        let incoming = &mut self.conns[conn].incoming;
        match incoming {
            Incoming::Nothing => Err(TOO_MUCH),
            Incoming::Matched(key) => {
                let key = *key;
                let Some(Op { kind: Kind::Receive(matched), .. }) = self.ops.get_mut(key) else {
                    return Err(TOO_MUCH);
                };
                let left =
                    (matched.expected - matched.got).checked_sub(piece.len()).ok_or(TOO_MUCH)?;
                matched.target.write(matched.got, piece);
                matched.got += piece.len();
                if left == 0 {
                    *incoming = Incoming::Nothing;
                    self.release(key);
                }
                Ok(())
            }
            &mut Incoming::Arrival(key) => {
                if self.more_of_arrival(key, piece)? {
                    self.conns[conn].incoming = Incoming::Nothing;
                }
                Ok(())
            }
            Incoming::Active(_) => self.more_of_am(conn, piece),
        }
    }

    /// Ends every receive that is still posted.
    pub(super) fn cancel_receives(&mut self, error: &Error) {
        for receive in self.posted.drain() {
            self.report(Done::new(receive.ticket, Some(error.clone())));
        }
    }
}
