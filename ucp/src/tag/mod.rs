//! Tagged messages: joining them to receives, whichever of the two comes first.

mod matching;
#[cfg(test)]
mod tests;

use std::ptr::NonNull;

use ucs::{Error, Key, Result, Span, SpanMut};

pub use matching::Want;
use matching::{PostedQueue, UnexpectedQueue};

use crate::{
    conn::Net,
    event::MessageId,
    flow::AccountId,
    memory::{Block, Target},
    request::{Done, Listed, Posted, Request, Ticket},
    status::{self, Census, Hex, Kind, WaitsFor},
    transfer::{Arrivals, NO_MEMORY, Receives, held_kind},
    wire::{Envelope, Violation},
};

const INLINE: usize = 16;
/// The memory for an entry of the unexpected queue, with its indexes.
const ENTRY: usize = 64;

/// An entry of the unexpected queue.
enum Body {
    Inline(AccountId, u8, [u8; INLINE]),
    Pooled(AccountId, Block),
    /// It needs more than its bytes. If the arrival is gone, the message was cancelled or lost.
    Arrival(Key),
}

const _: () = assert!(size_of::<(u64, Option<Body>)>() == 32);

/// What a probe found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probed {
    /// The sender's tag.
    pub tag: u64,
    /// The whole length.
    pub len: usize,
    /// The message, if the probe claimed it.
    pub claimed: Option<MessageId>,
}

/// What became of a receive in its call.
pub enum Matched {
    Posted(Posted),
    /// Its message is an arrival, which the caller gives to it.
    Arrival(Key, Ticket, Target),
}

#[derive(Default)]
pub struct Tags {
    posted: PostedQueue,
    unexpected: UnexpectedQueue<Body>,
}

impl Tags {
    #[inline]
    pub fn has_receives(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Gives a receive the earliest message that `want` takes, or has it wait for one.
    #[inline(always)]
    pub fn receive(
        &mut self,
        (net, arrivals): (&mut Net, &mut Arrivals),
        want: Want,
        ticket: Ticket,
        mut target: Target,
    ) -> Matched {
        let Some(place) = self.find(arrivals, want) else {
            self.posted.push(want, ticket, target);
            return Matched::Posted(Posted::Pending);
        };
        let (account, tag, len, size) = match self.unexpected.get(place).expect("it was found") {
            (_, &mut Body::Arrival(key)) => {
                self.unexpected.remove(place);
                return Matched::Arrival(key, ticket, target);
            }
            (tag, Body::Inline(account, len, bytes)) => {
                target.write(0, Span::from(&bytes[..]).take((*len).into()));
                (*account, tag, (*len).into(), 0)
            }
            (tag, Body::Pooled(account, block)) => {
                let (len, block) = (block.len(), std::mem::take(block));
                (
                    *account,
                    tag,
                    len,
                    net.pool.give_back(
                        block,
                        #[inline(always)]
                        |bytes| target.write(0, bytes),
                    ),
                )
            }
        };
        self.unexpected.remove(place);
        net.release(account, held_kind(len), ENTRY + size);
        Matched::Posted(ticket.done_now(Done::received(target, tag, len)))
    }

    /// Has a receive wait, if no message does and `start` gives it a request.
    #[inline(always)]
    pub fn post(
        &mut self,
        want: Want,
        room: SpanMut<'static>,
        start: impl FnOnce() -> Option<Ticket>,
    ) -> bool {
        let ticket = (self.unexpected.len() == 0).then(start).flatten();
        ticket.map(|ticket| self.posted.push(want, ticket, Target::span(room))).is_some()
    }

    /// Takes a whole message. True if a receive has waited for it.
    #[inline(always)]
    pub fn on_whole(
        &mut self,
        net: &mut Net,
        account: AccountId,
        tag: u64,
        payload: Span<'_>,
    ) -> Result<bool, Violation> {
        if self.fill_oldest(net, tag, payload) {
            Ok(true)
        } else {
            self.search(net, account, tag, payload)
        }
    }

    /// Completes the oldest receive with a whole message, if that is all there is to do.
    #[inline(always)]
    pub fn fill_oldest(&mut self, net: &mut Net, tag: u64, payload: Span<'_>) -> bool {
        let Some((ticket, room)) = self.posted.take_oldest(tag, payload.len()) else {
            return false;
        };
        room.put(payload);
        net.events.complete(ticket, Done { value: tag, len: payload.len(), extras: None });
        true
    }

    #[inline(never)]
    fn search(
        &mut self,
        net: &mut Net,
        account: AccountId,
        tag: u64,
        payload: Span<'_>,
    ) -> Result<bool, Violation> {
        if let Some((ticket, mut target)) = self.posted.take(tag) {
            net.events.write(&mut target, 0, payload);
            net.events.complete(ticket, Done::received(target, tag, payload.len()));
            return Ok(true);
        }
        let (len, mut size) = (payload.len(), 0);
        if len > INLINE {
            let block = net.pool.keep(payload, len).ok_or(NO_MEMORY)?;
            self.unexpected.push(tag, Body::Pooled(account, block));
            size = Block::size_for(len);
        } else if let Body::Inline(.., bytes) =
            self.unexpected.push(tag, Body::Inline(account, len as u8, [0; INLINE]))
        {
            SpanMut::from(&mut bytes[..]).put(payload);
        }
        net.flow.hold(account, held_kind(len), ENTRY + size);
        Ok(false)
    }

    /// Takes any other message, with the start of its payload or the keys of its RTS. Gives its
    /// arrival if no receive has waited for it.
    #[inline]
    pub fn on_first(
        &mut self,
        (net, arrivals, receives): (&mut Net, &mut Arrivals, &mut Receives),
        conn: Key,
        envelope: &Envelope,
        first: Span<'_>,
    ) -> Result<Option<Key>, Violation> {
        if let Some(receive) = self.posted.take(envelope.word) {
            receives.accept(net, conn, (envelope, first), receive);
            return Ok(None);
        }
        let key = arrivals.add(net, conn, *envelope, first)?;
        self.unexpected.push(envelope.word, Body::Arrival(key));
        Ok(Some(key))
    }

    /// The place of the earliest unexpected message that `want` takes and that still exists.
    #[inline(always)]
    fn find(&mut self, arrivals: &mut Arrivals, want: Want) -> Option<usize> {
        loop {
            let place = self.unexpected.find(want)?;
            match self.unexpected.get(place)? {
                (_, Body::Arrival(key)) if arrivals.get(*key).is_none() => {
                    std::hint::cold_path();
                    self.unexpected.remove(place);
                    *arrivals.forgotten() -= 1;
                }
                _ => return Some(place),
            }
        }
    }

    /// Drops the entries of arrivals that are gone, once those are the majority.
    pub fn prune(&mut self, arrivals: &mut Arrivals) {
        if *arrivals.forgotten() > self.unexpected.len() / 2 {
            self.unexpected
                .retain(|it| !matches!(it, Body::Arrival(key) if arrivals.get(*key).is_none()));
            *arrivals.forgotten() = 0;
        }
    }

    /// Whether a receive for `want` would end within its call.
    pub fn is_ready(&mut self, arrivals: &mut Arrivals, want: Want) -> bool {
        let body = self.find(arrivals, want).and_then(|place| self.unexpected.get(place));
        body.is_some_and(
            |(_, body)| !matches!(body, Body::Arrival(key) if !arrivals.is_all_here(*key)),
        )
    }

    pub fn probe(
        &mut self,
        (net, arrivals): (&mut Net, &mut Arrivals),
        want: Want,
        claim: bool,
    ) -> Option<Probed> {
        let place = self.find(arrivals, want)?;
        let (tag, body) = self.unexpected.get(place)?;
        let len = match body {
            Body::Inline(_, len, _) => usize::from(*len),
            Body::Pooled(_, block) => block.len(),
            Body::Arrival(key) => arrivals.get(*key)?.0,
        };
        if !claim {
            return Some(Probed { tag, len, claimed: None });
        }
        let key = match body {
            // If there is no room, the message stays where it is.
            Body::Inline(account, _, bytes) => {
                arrivals.add_claimed(tag, net.pool.keep(bytes[..].into(), len)?, *account, ENTRY)
            }
            Body::Pooled(account, block) => {
                let held = ENTRY + Block::size_for(len);
                arrivals.add_claimed(tag, std::mem::take(block), *account, held)
            }
            Body::Arrival(key) => {
                arrivals.claim(*key);
                *key
            }
        };
        self.unexpected.remove(place);
        Some(Probed { tag, len, claimed: Some(MessageId(key)) })
    }

    /// The tag, the sender's account and the length of each message that waits.
    pub fn unexpected<'a>(
        &'a self,
        arrivals: &'a Arrivals,
    ) -> impl Iterator<Item = (u64, AccountId, usize)> {
        self.unexpected.iter().filter_map(|(tag, body)| match body {
            Body::Inline(account, len, _) => Some((tag, *account, (*len).into())),
            Body::Pooled(account, block) => Some((tag, *account, block.len())),
            Body::Arrival(key) => arrivals.get(*key).map(|(len, account)| (tag, account, len)),
        })
    }

    /// How many there are.
    pub fn count_unexpected(&self, arrivals: &mut Arrivals) -> usize {
        self.unexpected.len() - *arrivals.forgotten()
    }

    pub fn census(&self, census: &mut Census) {
        census.walk(self.posted.iter(), Listed::first_seen, |Listed { entry, .. }| {
            let (Want { tag, mask }, room) = (entry.what.0, Some(entry.target.capacity()));
            let receive = status::Request::new(Kind::TagReceive, WaitsFor::Message, room);
            (Key::NONE, status::Request { tag: Some(Hex(tag)), mask: Some(Hex(mask)), ..receive })
        });
    }

    /// # Safety
    /// The request is one of this worker's, and its place is `Posted`.
    #[allow(unsafe_code)]
    pub unsafe fn cancel(&mut self, request: NonNull<Request>) {
        // SAFETY: passed on from the caller.
        unsafe { self.posted.cancel(request) }
    }

    /// Ends every receive that is posted. Without an `error` they are only forgotten.
    pub fn end_receives(&mut self, net: &mut Net, error: Option<&Error>) {
        let mut posted = std::mem::take(&mut self.posted);
        for ticket in error.map(|_| posted.drain()).unwrap_or_default() {
            net.events.complete(ticket, Done::new(error.cloned()));
        }
    }
}
