//! Messages that have no target yet, and that need more than their bytes kept: those that are
//! incomplete, synchronous, claimed, or only announced by an RTS.

use std::cmp::Reverse;

use foldhash::HashMap;
use smallvec::SmallVec;
use ucs::{Error, Key, Result, Span, SpanMut, Status, Table};

use super::Receives;
use crate::{
    conn::{Conn, Net, OpId, Side},
    flow::{AccountId, Held, SHORT},
    memory::{Block, Pool, Target},
    request::{Done, Ticket},
    wire::{Envelope, Note, Violation},
};

pub const NO_MEMORY: Violation = "a message for which this process has no memory left";
/// The memory for an arrival beside its bytes.
const RECORD: usize = 256;

#[inline]
pub fn held_kind(len: usize) -> Held {
    if len > SHORT { Held::Long } else { Held::Other }
}

struct Arrival {
    conn: Key,
    envelope: Envelope,
    payload: Payload,
    /// Its sender's account, and what it holds there as `Other` and as `Long`.
    account: AccountId,
    held: [usize; 2],
    /// Any receive may still match it.
    is_listed: bool,
    /// How many messages its connection had brought, with this one.
    number: u64,
}

enum Payload {
    /// Room for all of it, of which this much is filled.
    Eager(Block, usize),
    /// It is at the sender. These are its keys.
    Remote(Block),
    /// That operation [prefetches](super::Prefetch) it.
    Fetching(OpId),
    /// It has been, and is too long to be copied into the pool as well.
    Fetched(Vec<u8>),
    Lost(Error),
}

impl Payload {
    fn free(self, pool: &mut Pool) {
        if let Self::Eager(block, _) | Self::Remote(block) = self {
            pool.give_back(block, |_| ());
        }
    }
}

impl Arrival {
    fn hold(&mut self, net: &mut Net, what: Held, bytes: usize) {
        self.held[usize::from(what == Held::Long)] += bytes;
        net.flow.hold(self.account, what, bytes);
    }

    fn set_payload(&mut self, net: &mut Net, payload: Payload) {
        std::mem::replace(&mut self.payload, payload).free(&mut net.pool);
    }
}

/// The arrivals whose bytes one connection has yet to bring.
#[derive(Default)]
struct Owed {
    eager: Option<Key>,
    /// By the sender's operation.
    remote: HashMap<u64, Key>,
}

#[derive(Default)]
pub struct Arrivals {
    table: Table<Arrival>,
    owed: Side<Owed>,
    /// Listed ones that have been dropped, and whose keys the matching queue still holds.
    forgotten: usize,
}

impl Arrivals {
    /// Keeps a message, with the keys of its RTS or the start of its payload. An active message is
    /// its handler's to keep or drop, and so draws on no budget.
    pub fn add(
        &mut self,
        net: &mut Net,
        conn: Key,
        envelope: Envelope,
        first: Span<'_>,
    ) -> Result<Key, Violation> {
        let (is_rts, is_listed) = (envelope.is(Envelope::RTS), !envelope.is(Envelope::ACTIVE));
        let (len, key) =
            (if is_rts { first.len() } else { envelope.len as usize }, self.table.next_key());
        if is_rts && self.owed.entry(conn).remote.contains_key(&envelope.op) {
            return Err("the same RTS twice");
        }
        let block = net.pool.keep(first, len).ok_or(NO_MEMORY)?;
        let payload =
            if is_rts { Payload::Remote(block) } else { Payload::Eager(block, first.len()) };
        if is_rts {
            self.owed.entry(conn).remote.insert(envelope.op, key);
        } else if first.len() < len {
            self.owed.entry(conn).eager = Some(key);
        }
        let (account, number) =
            (net.conns[conn].account(), net.conns[conn].counters().messages_received);
        let mut arrival =
            Arrival { conn, envelope, payload, account, held: [0; 2], is_listed, number };
        if is_listed {
            arrival.hold(net, Held::Other, RECORD);
            arrival.hold(net, held_kind(len), first.len() + Block::size_for(len) - len);
        }
        Ok(self.table.insert(arrival))
    }

    /// Keeps a whole message that a probe has claimed, and the `held` bytes of its account.
    pub fn add_claimed(&mut self, word: u64, block: Block, account: AccountId, held: usize) -> Key {
        let len = block.len();
        let envelope = Envelope { word, len: len as u64, ..Envelope::default() };
        let held = if held_kind(len) == Held::Long { [0, held] } else { [held, 0] };
        let (conn, payload) = (Key::NONE, Payload::Eager(block, len));
        self.table.insert(Arrival {
            conn,
            envelope,
            payload,
            account,
            held,
            is_listed: false,
            number: 0,
        })
    }

    /// Takes an arrival out of matching.
    pub fn claim(&mut self, key: Key) {
        self.table[key].is_listed = false;
    }

    /// Its payload's length and its sender's account, unless it is gone.
    #[inline]
    pub fn get(&self, key: Key) -> Option<(usize, AccountId)> {
        self.table.get(key).map(|it| (it.envelope.len as usize, it.account))
    }

    /// Whether nothing more will come for it.
    pub fn is_all_here(&self, key: Key) -> bool {
        self.table.get(key).is_none_or(|arrival| match &arrival.payload {
            Payload::Eager(block, got) => block.len() == *got,
            payload => matches!(payload, Payload::Fetched(_) | Payload::Lost(_)),
        })
    }

    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// How many keys in the matching queue lead nowhere. It counts off those that it drops.
    #[inline]
    pub fn forgotten(&mut self) -> &mut usize {
        &mut self.forgotten
    }

    /// Takes the next frame of a body.
    pub fn on_more(&mut self, net: &mut Net, conn: Key, piece: Span<'_>) {
        let owed = self.owed.entry(conn);
        let Some(arrival) = owed.eager.and_then(|key| self.table.get_mut(key)) else { return };
        if let Payload::Eager(block, got) = &mut arrival.payload {
            *got += SpanMut::from(&mut net.pool.bytes(block)[*got..]).copy_from(piece);
            owed.eager.take_if(|_| *got == block.len());
            let kind = held_kind(block.len());
            arrival.hold(net, kind, piece.len());
        }
    }

    /// The caller must free its payload.
    fn remove(&mut self, net: &mut Net, key: Key) -> Option<Arrival> {
        let arrival = self.table.remove(key)?;
        // The account may go with the last of these.
        for (what, bytes) in [Held::Other, Held::Long].into_iter().zip(arrival.held) {
            if bytes > 0 {
                net.release(arrival.account, what, bytes);
            }
        }
        if let Some(owed) = self.owed.get_mut(arrival.conn) {
            owed.eager.take_if(|eager| *eager == key);
            if matches!(arrival.payload, Payload::Remote(_)) {
                owed.remote.remove(&arrival.envelope.op);
                owed.remote.shrink_to(if owed.remote.is_empty() { 4 } else { usize::MAX });
            }
        }
        Some(arrival)
    }

    /// Gives an arrival to a receive.
    pub fn receive(
        &mut self,
        net: &mut Net,
        receives: &mut Receives,
        key: Key,
        to: (Ticket, Target),
    ) -> Result<()> {
        let gone =
            || Error::new(Status::InvalidParam, "the message was received or dropped already");
        let Arrival { conn, envelope, payload, .. } = self.remove(net, key).ok_or_else(gone)?;
        let (ticket, mut target) = to;
        match &payload {
            Payload::Eager(block, got) => {
                target.write(0, net.pool.bytes(block)[..*got].into());
                receives.join(net, conn, (&envelope, Span::EMPTY), *got, (ticket, target));
            }
            Payload::Remote(keys) => {
                let keys = SmallVec::<[u8; 128]>::from_slice(net.pool.bytes(keys));
                receives.accept(net, conn, (&envelope, keys[..].into()), (ticket, target));
            }
            Payload::Fetched(bytes) => {
                target.write(0, bytes[..].into());
                receives.join(net, conn, (&envelope, Span::EMPTY), bytes.len(), (ticket, target));
            }
            Payload::Fetching(op) => receives.take_over(*op, ticket, target),
            Payload::Lost(error) => net
                .events
                .complete(ticket, Done { value: envelope.word, ..Done::new(Some(error.clone())) }),
        }
        payload.free(&mut net.pool);
        Ok(())
    }

    /// Drops an arrival that nobody will receive. With a `refusal`, its sender is told.
    pub fn forget(&mut self, net: &mut Net, key: Key, refusal: Option<u8>) {
        let Some(arrival) = self.remove(net, key) else { return };
        if let (Payload::Remote(_), Some(code)) = (&arrival.payload, refusal) {
            net.note(arrival.conn, Note::ATS, arrival.envelope.op, code.into());
        }
        self.forgotten += usize::from(arrival.is_listed);
        arrival.payload.free(&mut net.pool);
    }

    /// The sender wants an RTS back. If that is matched, or stays claimed, it hears of that in the
    /// usual way.
    pub fn on_cancel(&mut self, net: &mut Net, conn: Key, send: u64, even_if_claimed: bool) {
        let Some(key) = self.of_send(conn, send) else { return };
        if self.table[key].is_listed {
            self.forget(net, key, None);
        } else if even_if_claimed {
            self.owed.entry(conn).remote.remove(&send);
            let cause = "the sender closed its endpoint before the payload was asked for";
            self.table[key]
                .set_payload(net, Payload::Lost(Error::new(Status::ConnectionReset, cause)));
        } else {
            return;
        }
        net.note(conn, Note::CANCELED, send, 0);
    }

    /// Deals with the messages whose bytes a connection that has ended can no longer bring.
    pub fn end_conn(&mut self, net: &mut Net, key: Key, conn: &Conn, error: &Error) {
        let Owed { eager, remote } = self.owed.remove(key).unwrap_or_default();
        let mut doomed: Vec<_> = remote.into_values().chain(eager).collect();
        // The last ones vanish, as if never sent. One that others followed stays to fail its
        // receive, which would otherwise get the next message in its place.
        doomed.sort_by_key(|key| Reverse(self.table.get(*key).map(|it| it.number)));
        let mut last = conn.counters().messages_received;
        for key in doomed {
            let Some(arrival) = self.table.get_mut(key) else { continue };
            let is_last = arrival.number == last;
            last -= u64::from(is_last);
            if arrival.is_listed && (is_last || conn.peer_left()) {
                self.forget(net, key, None);
            } else {
                arrival.set_payload(net, Payload::Lost(error.clone()));
            }
        }
    }

    pub(super) fn of_send(&self, conn: Key, send: u64) -> Option<Key> {
        self.owed.get(conn)?.remote.get(&send).copied()
    }

    /// Its connection and its RTS, while its payload is at the sender.
    pub(super) fn remote(&mut self, key: Key) -> Option<(Key, &mut Envelope)> {
        let arrival =
            self.table.get_mut(key).filter(|it| matches!(it.payload, Payload::Remote(_)))?;
        Some((arrival.conn, &mut arrival.envelope))
    }

    /// Asks for such a payload, which takes `size` of the budget.
    pub(super) fn fetch(&mut self, net: &mut Net, receives: &mut Receives, key: Key, size: usize) {
        let arrival = &mut self.table[key];
        self.owed.entry(arrival.conn).remote.remove(&arrival.envelope.op);
        let op = receives.prefetch(net, arrival.conn, &arrival.envelope, key);
        arrival.set_payload(net, Payload::Fetching(op));
        arrival.hold(net, Held::Long, size);
    }

    /// Takes the payloads that have been fetched.
    pub fn take_prefetched(&mut self, net: &mut Net, receives: &mut Receives) {
        while let Some((key, done)) = receives.take_prefetched() {
            let extras = done.extras.unwrap_or_default();
            let bytes = extras.staged.unwrap_or_default();
            let payload = match extras.error {
                Some(error) => Payload::Lost(error),
                None => (bytes.len() <= 1 << 20)
                    .then(|| net.pool.keep(bytes[..].into(), bytes.len()))
                    .flatten()
                    .map(|block| Payload::Eager(block, bytes.len()))
                    .unwrap_or(Payload::Fetched(bytes)),
            };
            let arrival = &mut self.table[key];
            // The sender needs no answer: it is done once the payload has left.
            (arrival.envelope.op, arrival.envelope.flags) = (0, 0);
            arrival.set_payload(net, payload);
        }
    }
}
