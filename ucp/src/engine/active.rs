//! Assembling active messages into events for the owner.

use ucs::Span;

use super::{
    Key, State,
    receive::{Incoming, MAX_RESERVE, TOO_MUCH},
    wire::{Breach, Envelope, read},
};
use crate::raw::{EndpointId, MessageId, Queued, QueuedAm};

/// A message of which more frames will come.
pub struct PartialAm {
    pub am: QueuedAm,
    /// Laid out as the event needs it.
    bytes: Vec<u8>,
    left: usize,
    /// What it has taken from the budget so far.
    pub charged: usize,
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
        )?;
        Ok(len)
    }

    #[inline(always)]
    fn queue_am(&mut self, conn: Key, mut am: QueuedAm, body: Span<'_>) -> Result<(), Breach> {
        let bytes = &mut self.events.bytes;
        am.start = (bytes.len() + 15) & !15;
        bytes.extend_from_slice(&[0; 16]);
        bytes.truncate(am.start);
        append_body(&am, bytes, body);
        self.events.push_am(am);
        self.budget.queued += body.len();
        self.charge(conn, body.len())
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
                .then(|| MessageId(self.add_arrival(conn, offer, exposure, false))),
            reply: envelope
                .is(Envelope::REPLY)
                .then(|| self.reply_endpoint(conn, envelope.word))
                .flatten()
                .map(EndpointId),
        };
        let left = envelope.body_len();
        if body.len() == left {
            return self.queue_am(conn, am, body);
        }
        let bytes = Vec::with_capacity(left.min(MAX_RESERVE) + 16);
        self.conns[conn].incoming =
            Incoming::Active(Box::new(PartialAm { am, bytes, left, charged: 0 }));
        self.on_more(conn, body)
    }

    pub(super) fn more_of_am(&mut self, conn: Key, piece: Span<'_>) -> Result<(), Breach> {
        let incoming = &mut self.conns[conn].incoming;
        let Incoming::Active(partial) = incoming else { return Err(TOO_MUCH) };
        partial.left = partial.left.checked_sub(piece.len()).ok_or(TOO_MUCH)?;
        append_body(&partial.am, &mut partial.bytes, piece);
        partial.charged += piece.len();
        if partial.left == 0 {
            let (am, bytes) = (partial.am, std::mem::take(&mut partial.bytes));
            self.budget.queued += partial.charged;
            *incoming = Incoming::Nothing;
            self.events.push(Queued::LongAm(Box::new((am, bytes))));
        }
        self.charge(conn, piece.len())
    }
}
