//! Assembling active messages into events for the owner, and keeping those that have no handler.

use std::collections::BTreeMap;

use ucs::Span;

use super::{
    Key, State,
    receive::{Incoming, TOO_MUCH},
    unexpected::NO_MEMORY,
    wire::{Breach, Envelope, read},
};
use crate::{
    flow::{self, AccountId, Held},
    raw::{EndpointId, MessageId, Queued, QueuedAm},
};

/// Room that is reserved for a body on the sender's word alone.
const MAX_RESERVE: usize = 1 << 20;
/// The memory that a message with no handler takes beside its bytes.
const RECORD: usize = 256;

/// Which ids have a handler, and the messages for the others.
#[derive(Default)]
pub struct Handlers {
    /// By id. With `None`, the owner is given every message.
    known: Option<Vec<bool>>,
    kept: BTreeMap<u16, Vec<(AccountId, QueuedAm, Vec<u8>)>>,
}

impl Handlers {
    #[inline(always)]
    fn lacks(&self, id: u16) -> bool {
        self.known.as_ref().is_some_and(|known| known.get(usize::from(id)) != Some(&true))
    }

    /// The id and the sender of each message that is kept.
    pub fn unhandled(&self) -> impl Iterator<Item = (u16, AccountId)> {
        self.kept.values().flatten().map(|(account, am, _)| (am.id, *account))
    }
}

/// A message of which more frames will come.
pub struct PartialAm {
    pub am: QueuedAm,
    /// Laid out as the event needs it.
    bytes: Vec<u8>,
    left: usize,
}

/// Appends a piece of an active message's body to `bytes`, in which the message starts at
/// `am.start`, leaving the gap that aligns the payload.
#[inline(always)]
fn append_body(am: &QueuedAm, bytes: &mut Vec<u8>, mut piece: Span<'_>) {
    let header_end = am.start + usize::from(am.header_len);
    if let Some(missing @ 1..) = header_end.checked_sub(bytes.len()) {
        piece.take(missing).append_to(bytes);
        if piece.len() >= missing {
            bytes.resize(header_end.next_multiple_of(16), 0);
        }
        piece = piece.skip(missing);
    }
    piece.append_to(bytes);
}

impl State {
    /// From now on, keeps active messages until their id has a handler.
    pub fn keep_unhandled(&mut self) {
        self.handlers.known.get_or_insert_default();
    }

    /// An id has a handler now, which is given the messages that were kept for it.
    pub fn handle(&mut self, id: u16) {
        let known = self.handlers.known.get_or_insert_default();
        known.resize(known.len().max(usize::from(id) + 1), false);
        known[usize::from(id)] = true;
        for (account, am, bytes) in self.handlers.kept.remove(&id).unwrap_or_default() {
            self.release_held(account, Held::Unhandled, RECORD + bytes.capacity());
            self.events.push(Queued::LongAm(Box::new((am, bytes))));
            self.pace.rouse();
        }
        self.follow_up_for_owner();
    }

    /// Passes on a whole message that has bytes of its own.
    fn finish_am(&mut self, conn: Key, am: QueuedAm, bytes: Vec<u8>) {
        if !self.handlers.lacks(am.id) {
            return self.events.push(Queued::LongAm(Box::new((am, bytes))));
        }
        let account = self.conns[conn].account;
        self.flow.hold(account, Held::Unhandled, RECORD + bytes.capacity());
        self.handlers.kept.entry(am.id).or_default().push((account, am, bytes));
    }

    #[cold]
    fn keep_am(&mut self, conn: Key, am: QueuedAm, body: Span<'_>) {
        let mut bytes = Vec::with_capacity(body.len() + 16);
        append_body(&am, &mut bytes, body);
        self.finish_am(conn, am, bytes);
    }

    /// Keeps the credit for a frame until the owner has taken its events.
    #[inline(always)]
    fn owe_credit(&mut self, conn: Key, frame: usize) {
        if !self.tally.queue(conn, frame) {
            self.flow.queue(self.conns[conn].account, flow::cost(frame));
        }
    }

    /// Returns the length of the payload.
    #[inline(always)]
    pub(super) fn on_am(&mut self, conn: Key, frame: Span<'_>) -> Result<usize, Breach> {
        let ([id, header_len, ..], body) = read::<[u16; 4]>(frame)?;
        let len = body
            .len()
            .checked_sub(header_len.into())
            .ok_or("an active message without its header")?;
        self.queue_am(
            conn,
            QueuedAm { id, header_len, start: 0, len, rendezvous: None, reply: None },
            body,
        );
        Ok(len)
    }

    #[inline(always)]
    fn queue_am(&mut self, conn: Key, mut am: QueuedAm, body: Span<'_>) {
        if self.handlers.lacks(am.id) {
            return self.keep_am(conn, am, body);
        }
        let bytes = &mut self.events.bytes;
        am.start = (bytes.len() + 15) & !15;
        bytes.extend_from_slice(&[0; 16]);
        bytes.truncate(am.start);
        append_body(&am, bytes, body);
        self.events.push_am(am);
        self.owe_credit(conn, 8 + body.len());
    }

    pub(super) fn first_of_am(
        &mut self,
        conn: Key,
        envelope: Envelope,
        exposure: Span<'_>,
        body: Span<'_>,
    ) -> Result<(), Breach> {
        let offer = Envelope { word: 0, ..envelope };
        let am = QueuedAm {
            id: envelope.am_id,
            header_len: envelope.header_len,
            start: 0,
            len: envelope.len as usize,
            rendezvous: offer
                .is(Envelope::OFFER)
                .then(|| self.add_arrival(conn, offer, exposure).map(MessageId))
                .transpose()?,
            reply: envelope
                .is(Envelope::REPLY)
                .then(|| self.reply_endpoint(conn, envelope.word))
                .flatten()
                .map(EndpointId),
        };
        let left = envelope.body_len();
        if body.len() == left {
            self.queue_am(conn, am, body);
            return Ok(());
        }
        let bytes = Vec::with_capacity(left.min(MAX_RESERVE) + 32);
        self.conns[conn].incoming = Incoming::Active(Box::new(PartialAm { am, bytes, left }));
        self.on_more(conn, body)
    }

    pub(super) fn more_of_am(&mut self, conn: Key, piece: Span<'_>) -> Result<(), Breach> {
        let incoming = &mut self.conns[conn].incoming;
        let Incoming::Active(partial) = incoming else { return Err(TOO_MUCH) };
        partial.left = partial.left.checked_sub(piece.len()).ok_or(TOO_MUCH)?;
        partial.bytes.try_reserve(piece.len() + 16).map_err(|_| NO_MEMORY)?;
        append_body(&partial.am, &mut partial.bytes, piece);
        if partial.left == 0 {
            let (am, bytes) = (partial.am, std::mem::take(&mut partial.bytes));
            *incoming = Incoming::Nothing;
            self.finish_am(conn, am, bytes);
        }
        self.owe_credit(conn, piece.len());
        Ok(())
    }
}
