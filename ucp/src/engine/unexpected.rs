//! Messages that no receive has yet: where their bytes lie, and what they take from the budget.

use std::{cmp::Reverse, collections::BTreeSet};

use ucs::{Error, Span, SpanMut, Status};

use super::{
    Key, State,
    conn::Conn,
    receive::{Incoming, TOO_MUCH},
    wire::{Breach, Envelope, Note},
};
use crate::{
    flow::{AccountId, Held, SHORT},
    memory::Block,
    raw::{MessageId, Probed, Want},
};

pub const NO_MEMORY: Breach = "a message for which this process has no memory left";

const INLINE: usize = 18;
/// The memory for an entry of the unexpected queue with its indexes, and for an [`Arrival`].
const ENTRY: usize = 64;
const ARRIVAL: usize = 256;

/// An entry of the unexpected queue.
pub enum Body {
    Inline(AccountId, u8, [u8; INLINE]),
    Pooled(AccountId, Block),
    /// It needs more than its bytes. If the arrival is gone, the message was withdrawn or lost.
    Arrival(Key),
}

const _: () = assert!(size_of::<(u64, Option<Body>)>() == 32);

/// A message that is incomplete, offered, synchronous or claimed.
pub struct Arrival {
    pub conn: Key,
    pub envelope: Envelope,
    pub payload: Payload,
    /// Its sender's account, and what it holds there as `Other` and as `Long`.
    account: AccountId,
    held: [usize; 2],
    /// It is in the unexpected queue.
    listed: bool,
    /// How many messages its connection had brought, with this one.
    number: u64,
}

pub enum Payload {
    /// Room for all of it, of which this much is filled.
    Eager {
        block: Block,
        got: usize,
    },
    /// It is at the sender. This is its exposure.
    Offered(Block),
    /// That operation is [buffering](super::buffering) it.
    Fetching(Key),
    Lost(Error),
}

fn kind_of(len: usize) -> Held {
    if len > SHORT { Held::Long } else { Held::Other }
}

impl State {
    /// A block of `len` bytes that starts with `first`.
    #[inline]
    pub(super) fn keep_bytes(&mut self, first: Span<'_>, len: usize) -> Result<Block, Breach> {
        let block = self.pool.take(len).ok_or(NO_MEMORY)?;
        SpanMut::from(self.pool.bytes(&block)).put(first);
        Ok(block)
    }

    /// Keeps a whole tagged message.
    #[inline(never)]
    pub(super) fn keep(&mut self, conn: Key, tag: u64, payload: Span<'_>) -> Result<(), Breach> {
        let (account, len, mut inline) = (self.conns[conn].account, payload.len(), [0; INLINE]);
        let (body, size) = if len <= INLINE {
            SpanMut::from(&mut inline[..]).put(payload);
            (Body::Inline(account, len as u8, inline), 0)
        } else {
            (Body::Pooled(account, self.keep_bytes(payload, len)?), Block::size_for(len))
        };
        self.unexpected.push(tag, body);
        self.flow.hold(account, kind_of(len), ENTRY + size);
        Ok(())
    }

    /// Gives `read` the payload of what [`keep`](Self::keep) has made, and frees it.
    #[inline(always)]
    pub(super) fn consume<R>(&mut self, body: Body, read: impl FnOnce(&[u8]) -> R) -> R {
        let (account, len, size, result) = match body {
            Body::Inline(account, len, bytes) => (account, 0, 0, read(&bytes[..len.into()])),
            Body::Pooled(account, block) => {
                let (len, result) = (block.len(), read(self.pool.bytes(&block)));
                self.pool.give_back(block);
                (account, len, Block::size_for(len), result)
            }
            Body::Arrival(_) => unreachable!("an arrival is received by its key"),
        };
        self.release_held(account, kind_of(len), ENTRY + size);
        result
    }

    /// Keeps a message that came in a `FIRST` frame, with its exposure or the start of its payload.
    pub(super) fn add_arrival(
        &mut self,
        conn: Key,
        envelope: Envelope,
        first: Span<'_>,
    ) -> Result<Key, Breach> {
        let offered = envelope.is(Envelope::OFFER);
        let len = if offered { first.len() } else { envelope.len as usize };
        let block = self.keep_bytes(first, len)?;
        let payload = match offered {
            true => Payload::Offered(block),
            false => Payload::Eager { block, got: first.len() },
        };
        self.settle_tally();
        let it = &mut self.conns[conn];
        let (account, number) = (it.account, it.counters.messages_received);
        // An active message is its handler's to keep or drop.
        let listed = !envelope.is(Envelope::ACTIVE);
        let arrival = Arrival { conn, envelope, payload, account, held: [0; 2], listed, number };
        let key = self.arrivals.insert(arrival);
        it.offers.extend(offered.then_some((envelope.op, key)));
        if listed {
            self.unexpected.push(envelope.word, Body::Arrival(key));
            self.hold_for(key, Held::Other, ARRIVAL);
            self.hold_for(key, kind_of(len), first.len() + Block::size_for(len) - len);
        }
        Ok(key)
    }

    /// Adds to what an arrival holds until it is removed.
    pub(super) fn hold_for(&mut self, key: Key, what: Held, bytes: usize) {
        let arrival = &mut self.arrivals[key];
        arrival.held[usize::from(what == Held::Long)] += bytes;
        self.flow.hold(arrival.account, what, bytes);
    }

    /// Adds the next piece to an eager arrival. True if that was the last.
    pub(super) fn more_of_arrival(&mut self, key: Key, piece: Span<'_>) -> Result<bool, Breach> {
        let Payload::Eager { block, got } = &mut self.arrivals[key].payload else {
            return Err(TOO_MUCH);
        };
        let (len, room) = (block.len(), &mut self.pool.bytes(block)[*got..]);
        let left = room.len().checked_sub(piece.len()).ok_or(TOO_MUCH)?;
        *got += SpanMut::from(room).copy_from(piece);
        self.hold_for(key, kind_of(len), piece.len());
        Ok(left == 0)
    }

    pub(super) fn set_payload(&mut self, key: Key, payload: Payload) {
        let old = std::mem::replace(&mut self.arrivals[key].payload, payload);
        self.free_payload(old);
    }

    pub(super) fn free_payload(&mut self, payload: Payload) {
        if let Payload::Eager { block, .. } | Payload::Offered(block) = payload {
            self.pool.give_back(block);
        }
    }

    /// The caller must [free](Self::free_payload) its payload.
    pub(super) fn remove_arrival(&mut self, key: Key) -> Option<Arrival> {
        let arrival = self.arrivals.remove(key)?;
        // The account may go with the last of these.
        for (what, bytes) in [Held::Other, Held::Long].into_iter().zip(arrival.held) {
            if bytes > 0 {
                self.release_held(arrival.account, what, bytes);
            }
        }
        if let (Payload::Offered(_), Some(conn)) =
            (&arrival.payload, self.conns.get_mut(arrival.conn))
        {
            conn.offers.remove(&arrival.envelope.op);
            if conn.offers.is_empty() {
                conn.offers.shrink_to(64);
            }
        }
        Some(arrival)
    }

    /// The place of the earliest unexpected message that `want` takes and that still exists.
    #[inline]
    pub(super) fn find(&mut self, want: Want) -> Option<usize> {
        loop {
            let place = self.unexpected.find(want)?;
            match self.unexpected.get(place)? {
                (_, Body::Arrival(key)) if self.arrivals.get(*key).is_none() => {
                    self.unexpected.remove(place);
                    self.forgotten -= 1;
                }
                _ => return Some(place),
            }
        }
    }

    /// Whether a receive for `want` would end within its call.
    pub fn tag_is_ready(&mut self, want: Want) -> bool {
        let body = self.find(want).and_then(|place| self.unexpected.get(place));
        let is_ready = body.is_some_and(|(_, body)| match body {
            Body::Arrival(key) => self.is_all_here(*key),
            _ => true,
        });
        self.watch.has_probed |= !is_ready;
        is_ready
    }

    pub fn message_is_ready(&self, message: MessageId) -> bool {
        self.is_all_here(message.0)
    }

    /// Whether nothing more will come for a message.
    fn is_all_here(&self, arrival: Key) -> bool {
        self.arrivals.get(arrival).is_none_or(|arrival| match &arrival.payload {
            Payload::Eager { block, got } => block.len() == *got,
            payload => matches!(payload, Payload::Lost(_)),
        })
    }

    pub fn tag_probe(&mut self, want: Want, claim: bool) -> Option<Probed> {
        let Some(place) = self.find(want) else {
            self.watch.has_probed = true;
            return None;
        };
        let (tag, body) = self.unexpected.get(place)?;
        let len = match body {
            Body::Inline(_, len, _) => usize::from(*len),
            Body::Pooled(_, block) => block.len(),
            Body::Arrival(key) => self.arrivals[*key].envelope.len as usize,
        };
        if !claim {
            return Some(Probed { tag, len, claimed: None });
        }
        // Room is found first, so that a message stays where it is if there is none.
        let room = match *body {
            Body::Inline(_, _, bytes) => self.keep_bytes(bytes[..len].into(), len).ok()?,
            _ => Block::default(),
        };
        let (account, block, size) = match self.unexpected.remove(place)?.1 {
            Body::Inline(account, ..) => (account, room, 0),
            Body::Pooled(account, block) => (account, block, Block::size_for(len)),
            Body::Arrival(key) => {
                self.arrivals[key].listed = false;
                return Some(Probed { tag, len, claimed: Some(MessageId(key)) });
            }
        };
        let mut held = [0; 2];
        held[usize::from(kind_of(len) == Held::Long)] = ENTRY + size;
        let key = self.arrivals.insert(Arrival {
            conn: Key::NONE,
            envelope: Envelope { word: tag, len: len as u64, ..Envelope::default() },
            payload: Payload::Eager { block, got: len },
            account,
            held,
            listed: false,
            number: 0,
        });
        Some(Probed { tag, len, claimed: Some(MessageId(key)) })
    }

    pub(super) fn on_withdraw(&mut self, conn: Key, id: u64, even_if_claimed: bool) {
        // If it is matched, or stays claimed, the sender hears of that in the usual way.
        let Some(&key) = self.conns[conn].offers.get(&id) else { return };
        if self.arrivals[key].listed {
            self.forget_arrival(key);
        } else if even_if_claimed {
            self.conns[conn].offers.remove(&id);
            let cause = "the sender closed its endpoint before the payload was asked for";
            self.set_payload(key, Payload::Lost(Error::new(Status::ConnectionReset, cause)));
        } else {
            return;
        }
        self.note(conn, Note::WITHDRAWN, id, 0);
    }

    /// Removes an arrival that nobody will receive.
    pub(super) fn forget_arrival(&mut self, key: Key) {
        let Some(Arrival { payload, listed, .. }) = self.remove_arrival(key) else { return };
        self.free_payload(payload);
        self.forgotten += usize::from(listed);
        if self.forgotten > self.unexpected.len() / 2 {
            self.unexpected.retain(
                |body| !matches!(body, Body::Arrival(key) if self.arrivals.get(*key).is_none()),
            );
            self.forgotten = 0;
        }
    }

    /// Deals with the messages whose bytes a connection that has ended can no longer bring.
    pub(super) fn drop_arrivals(&mut self, conn: &Conn, error: &Error) {
        let mut doomed: Vec<_> = conn.offers.values().copied().collect();
        match &conn.incoming {
            Incoming::Arrival(key) => doomed.push(*key),
            // Nobody has been told of its offer.
            Incoming::Active(partial) => {
                partial.am.rendezvous.into_iter().for_each(|it| self.forget_arrival(it.0))
            }
            Incoming::Nothing | Incoming::Matched(_) => {}
        }
        // The last ones vanish, as if never sent. One that others followed stays to fail its
        // receive, which would otherwise get the next message in its place.
        doomed.sort_by_key(|key| Reverse(self.arrivals.get(*key).map(|it| it.number)));
        let mut last = conn.counters.messages_received;
        for key in doomed {
            let Some(arrival) = self.arrivals.get(key) else { continue };
            let is_last = arrival.number == last;
            last -= u64::from(is_last);
            if arrival.listed && (is_last || conn.peer_left) {
                self.forget_arrival(key);
            } else {
                self.set_payload(key, Payload::Lost(error.clone()));
            }
        }
    }

    /// Says which messages a worker that ends has never given to anybody.
    pub(super) fn warn_of_unreceived(&self) {
        /// Of each, enough to find the mistake by.
        const SHOWN: usize = 4;
        let tagged = self.unexpected.iter().filter_map(|(tag, body)| {
            let account = match body {
                Body::Inline(account, ..) | Body::Pooled(account, _) => *account,
                Body::Arrival(key) => self.arrivals.get(*key)?.account,
            };
            Some(((true, tag), account))
        });
        let active = self.handlers.unhandled().map(|(id, account)| ((false, id.into()), account));
        let (mut count, mut names, mut senders) = (0, BTreeSet::new(), Vec::new());
        for (name, account) in tagged.chain(active) {
            count += 1;
            names.extend((names.len() <= SHOWN).then_some(name));
            let peer = &self.flow.peer(account).1;
            senders.extend((senders.len() <= SHOWN && !senders.contains(&peer)).then_some(peer));
        }
        let list = |mut items: Vec<String>| {
            items.get_mut(SHOWN).into_iter().for_each(|last| *last = "others".into());
            items.join(", ")
        };
        let name = |(is_tag, word): (bool, u64)| match is_tag {
            true => format!("tag {word:#x}"),
            false => format!("id {word} with no handler"),
        };
        if count > 0 {
            ucs::log!(
                Warn,
                "a worker is destroyed with {count} message{} that nobody has received: {}; from {}",
                if count == 1 { "" } else { "s" },
                list(names.into_iter().map(name).collect()),
                list(senders.iter().map(ToString::to_string).collect()),
            );
        }
    }
}
