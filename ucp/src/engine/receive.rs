//! Joining messages to receives, whether or not anybody has asked for them yet.

use std::cmp::Reverse;

use ucs::{Error, Result, Span, SpanMut, Status};
use uct::Flow;

use super::{
    Key, State,
    active::PartialAm,
    conn::Conn,
    op::{Kind, Op},
    rendezvous::Fetch,
    wire::{Breach, Envelope, Note, read},
};
use crate::raw::{Done, MAX_AM_HEADER, MessageId, Posted, Probed, Target, Ticket, Want};

/// Room that is reserved for a body on the sender's word alone.
pub const MAX_RESERVE: usize = 1 << 20;
const INLINE: usize = 22;
pub const TOO_MUCH: Breach = "more of a message than it had announced";

/// A receive that waits for a message.
pub struct Receive {
    pub ticket: Ticket,
    target: Target,
}

/// An unexpected message.
pub enum Body {
    Inline(u8, [u8; INLINE]),
    Whole(Box<[u8]>),
    /// It needs more than its bytes. If the arrival is gone, the message was withdrawn or lost.
    Arrival(Key),
}

const _: () = assert!(size_of::<(u64, Option<Body>)>() == 32);

/// A message that no receive has yet, and that is incomplete, offered, synchronous or claimed.
pub struct Arrival {
    conn: Key,
    envelope: Envelope,
    /// The body so far, or a tagged offer's exposure.
    bytes: Vec<u8>,
    /// It is in the unexpected queue.
    listed: bool,
    /// How many messages its connection had brought, with this one.
    number: u64,
    error: Option<Error>,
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
        Self { target, tag, len, expected, got: 0, fetch: None, exposed: false, is_get: false }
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
        let payload = match &body {
            Body::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Body::Whole(bytes) => bytes,
            Body::Arrival(key) => {
                return self.receive(MessageId(*key), receive.target, receive.ticket);
            }
        };
        self.refund(payload.len());
        Ok(Posted::Done(receive.fill(tag, payload.into())))
    }

    /// The place of the earliest unexpected message that `want` takes and that still exists.
    #[inline]
    fn find(&mut self, want: Want) -> Option<usize> {
        loop {
            let place = self.unexpected.find(want)?;
            match self.unexpected.get(place)? {
                (_, Body::Arrival(key)) if self.arrivals.get(*key).is_none() => {
                    self.unexpected.remove(place);
                    self.budget.gone -= 1;
                }
                _ => return Some(place),
            }
        }
    }

    pub fn tag_probe(&mut self, want: Want, claim: bool) -> Option<Probed> {
        let place = self.find(want)?;
        let (tag, body) = self.unexpected.get(place)?;
        let len = match body {
            Body::Inline(len, _) => usize::from(*len),
            Body::Whole(bytes) => bytes.len(),
            Body::Arrival(key) => self.arrivals[*key].envelope.len as usize,
        };
        if !claim {
            return Some(Probed { tag, len, claimed: None });
        }
        let bytes = match self.unexpected.remove(place)?.1 {
            Body::Inline(_, bytes) => bytes[..len].to_vec(),
            Body::Whole(bytes) => bytes.into_vec(),
            Body::Arrival(key) => {
                self.arrivals[key].listed = false;
                return Some(Probed { tag, len, claimed: Some(MessageId(key)) });
            }
        };
        let envelope = Envelope { word: tag, len: len as u64, ..Envelope::default() };
        let key = self.arrivals.insert(Arrival {
            conn: Key::NONE,
            envelope,
            bytes,
            listed: false,
            number: 0,
            error: None,
        });
        Some(Probed { tag, len, claimed: Some(MessageId(key)) })
    }

    pub fn receive(
        &mut self,
        message: MessageId,
        target: Target,
        ticket: Ticket,
    ) -> Result<Posted> {
        let gone =
            || Error::new(Status::InvalidParam, "the message was received or dropped already");
        let Arrival { conn, envelope, bytes, error, .. } =
            self.remove_arrival(message.0).ok_or_else(gone)?;
        if let Some(error) = error {
            return Ok(Posted::Done(Done {
                value: envelope.word,
                ..Done::new(ticket, Some(error))
            }));
        }
        let op = self.matched(conn, &envelope, bytes[..].into(), Receive { ticket, target });
        self.follow_up();
        self.posted(op, ticket)
    }

    fn remove_arrival(&mut self, key: Key) -> Option<Arrival> {
        let arrival = self.arrivals.remove(key)?;
        if !arrival.envelope.is(Envelope::OFFER) {
            self.refund(arrival.bytes.len());
        } else if let Some(conn) = self.conns.get_mut(arrival.conn) {
            conn.offers.remove(&arrival.envelope.op);
            if conn.offers.is_empty() {
                conn.offers.shrink_to(64);
            }
        }
        Some(arrival)
    }

    /// Joins a receive to a message. `bytes` is the payload so far, or an offer's exposure.
    /// Returns the operation, if the receive is not complete yet.
    fn matched(
        &mut self,
        conn: Key,
        envelope: &Envelope,
        bytes: Span<'_>,
        mut receive: Receive,
    ) -> Key {
        let (tag, len) = (envelope.word, envelope.len as usize);
        let (offered, ticket) = (envelope.is(Envelope::OFFER), receive.ticket);
        let expected = if offered { len.min(receive.target.capacity()) } else { len };
        let got = if offered { 0 } else { bytes.len() };
        if envelope.op != 0 && (!offered || expected == 0) {
            self.note(conn, Note::TAKEN, envelope.op, 0);
        }
        receive.target.write(0, bytes.take(got));
        if got == expected {
            self.report(received(ticket, receive.target, tag, len));
            return Key::NONE;
        }
        let matched = Matched { got, ..Matched::new(receive.target, tag, len, expected) };
        let key = self.add_op(Op::new(Kind::Receive(matched), ticket, conn, Key::NONE));
        if offered {
            self.take_offer(conn, key, envelope.op, bytes);
        } else {
            self.conns[conn].incoming = Incoming::Matched(key);
        }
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
        let Some(receive) = self.posted.take(tag) else { return self.keep(conn, tag, payload) };
        self.report(receive.fill(tag, payload));
        Ok(self.flow())
    }

    #[inline(never)]
    fn keep(&mut self, conn: Key, tag: u64, payload: Span<'_>) -> Result<Flow, Breach> {
        let mut inline = [0; INLINE];
        let body = if payload.len() <= INLINE {
            Body::Inline(SpanMut::from(&mut inline[..]).copy_from(payload) as u8, inline)
        } else {
            Body::Whole(payload.to_vec().into())
        };
        self.unexpected.push(tag, body);
        self.charge(conn, payload.len()).map(|()| Flow::More)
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
        let bytes = if offered { exposure } else { body };
        if active {
            return self.first_of_am(conn, envelope, exposure, body).map(|()| Flow::More);
        }
        if let Some(receive) = self.posted.take(envelope.word) {
            self.matched(conn, &envelope, bytes, receive);
            return Ok(if offered { Flow::More } else { self.flow() });
        }
        let key = self.add_arrival(conn, envelope, bytes, true);
        self.unexpected.push(envelope.word, Body::Arrival(key));
        if body.len() < envelope.body_len() {
            self.conns[conn].incoming = Incoming::Arrival(key);
        }
        self.charge(conn, body.len()).map(|()| Flow::More)
    }

    pub(super) fn add_arrival(
        &mut self,
        conn: Key,
        envelope: Envelope,
        first: Span<'_>,
        listed: bool,
    ) -> Key {
        let offered = envelope.is(Envelope::OFFER);
        let mut bytes = Vec::with_capacity(if offered {
            first.len()
        } else {
            envelope.body_len().min(MAX_RESERVE)
        });
        first.append_to(&mut bytes);
        self.settle_tally();
        let number = self.conns[conn].counters.messages_received;
        let key =
            self.arrivals.insert(Arrival { conn, envelope, bytes, listed, number, error: None });
        if offered {
            self.conns[conn].offers.insert(envelope.op, key);
        }
        key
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
            Incoming::Arrival(key) => {
                let Arrival { envelope, bytes, .. } = &mut self.arrivals[*key];
                let left =
                    (envelope.body_len() - bytes.len()).checked_sub(piece.len()).ok_or(TOO_MUCH)?;
                piece.append_to(bytes);
                if left == 0 {
                    *incoming = Incoming::Nothing;
                }
                self.charge(conn, piece.len())
            }
            Incoming::Active(_) => self.more_of_am(conn, piece),
        }
    }

    pub(super) fn on_withdraw(&mut self, conn: Key, id: u64, even_if_claimed: bool) {
        // If it is matched, or stays claimed, the sender hears of that in the usual way.
        let Some(&key) = self.conns[conn].offers.get(&id) else { return };
        if self.arrivals[key].listed {
            self.forget_arrival(key);
        } else if even_if_claimed {
            self.conns[conn].offers.remove(&id);
            let cause = "the sender closed its endpoint before the payload was asked for";
            self.arrivals[key].error = Some(Error::new(Status::ConnectionReset, cause));
        } else {
            return;
        }
        self.note(conn, Note::WITHDRAWN, id, 0);
    }

    /// Removes an arrival that is in the unexpected queue.
    fn forget_arrival(&mut self, key: Key) {
        self.remove_arrival(key);
        self.budget.gone += 1;
        if self.budget.gone > self.unexpected.len() / 2 {
            self.unexpected.retain(
                |body| !matches!(body, Body::Arrival(key) if self.arrivals.get(*key).is_none()),
            );
            self.budget.gone = 0;
        }
    }

    /// Deals with the messages whose bytes a connection that has ended can no longer bring.
    pub(super) fn drop_arrivals(&mut self, conn: &Conn, error: &Error) {
        let mut doomed: Vec<_> = conn.offers.values().copied().collect();
        match &conn.incoming {
            Incoming::Arrival(key) => doomed.push(*key),
            // Nobody has been told of its offer.
            Incoming::Active(partial) => {
                self.refund(partial.charged);
                drop(partial.am.rendezvous.map(|it| self.arrivals.remove(it.0)))
            }
            Incoming::Nothing | Incoming::Matched(_) => {}
        }
        // The last ones vanish, as if never sent. One that others followed stays to fail its
        // receive, which would otherwise get the next message in its place.
        doomed.sort_by_key(|key| Reverse(self.arrivals.get(*key).map(|it| it.number)));
        let mut last = conn.counters.messages_received;
        for key in doomed {
            let Some(arrival) = self.arrivals.get_mut(key) else { continue };
            let is_last = arrival.number == last;
            last -= u64::from(is_last);
            if arrival.listed && (is_last || conn.peer_left) {
                self.forget_arrival(key);
            } else {
                arrival.error = Some(error.clone());
            }
        }
    }

    /// Ends every receive that is still posted.
    pub(super) fn cancel_receives(&mut self, error: &Error) {
        for receive in self.posted.drain() {
            self.report(Done::new(receive.ticket, Some(error.clone())));
        }
    }
}
