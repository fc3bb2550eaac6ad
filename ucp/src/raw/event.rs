//! What comes out of the engine.

use std::{collections::VecDeque, mem::take};

use ucs::Error;

use super::{Caller, EndpointId, ListenerId, MessageId, Ticket};

/// The end of an operation.
#[derive(Debug)]
pub struct Done {
    /// The caller's name for it.
    pub ticket: Ticket,
    /// Why it failed. A truncated receive has filled its buffer, and has `value` and `len` too.
    pub error: Option<Error>,
    /// The sender's tag of a tag receive, the word that an atomic fetched, or the code with which
    /// a send was [refused](super::Worker::refuse).
    pub value: u64,
    /// The sender's length of a received message, or the bytes that a stream receive got.
    pub len: usize,
    /// What a [staged](super::Target::staged) target received.
    #[allow(clippy::box_collection)] // Keeps every completion small.
    pub staged: Option<Box<Vec<u8>>>,
}

impl Done {
    /// A completion that brings nothing but its outcome.
    #[inline]
    pub fn new(ticket: Ticket, error: Option<Error>) -> Self {
        Self { ticket, error, value: 0, len: 0, staged: None }
    }
}

/// The payload of an active message.
#[derive(Debug)]
pub enum AmData<'a> {
    /// It is here, aligned to 16 bytes.
    Eager(&'a [u8]),
    /// It is still at the sender, and must be received or discarded.
    Rendezvous {
        /// Names it.
        message: MessageId,
        /// Its length.
        len: usize,
    },
}

/// An active message. Those from one endpoint come in the order sent.
#[derive(Debug)]
pub struct AmMessage<'a> {
    /// Selects the handler.
    pub id: u16,
    /// Aligned to 16 bytes.
    pub header: &'a [u8],
    /// The payload.
    pub data: AmData<'a>,
    /// The endpoint to reply on, if the sender asked for that. It is the caller's own endpoint if
    /// that is paired with the sender's. Otherwise it is new, and must be closed like any other,
    /// at the latest on its [`Event::Failed`]; a later `connect` to that peer may return it too.
    pub reply: Option<EndpointId>,
}

/// A client has called a listener.
#[derive(Debug)]
pub struct ConnectRequest {
    /// The listener.
    pub listener: ListenerId,
    /// The client. Dropping it rejects it.
    pub caller: Caller,
}

/// Something for the worker's owner to act on.
#[derive(Debug)]
pub enum Event<'a> {
    /// An operation has ended.
    Done(Done),
    /// An active message has arrived.
    Am(AmMessage<'a>),
    /// An endpoint has failed, once and for good. It must still be closed.
    Failed(EndpointId, Error),
    /// A client waits for a verdict.
    Connect(ConnectRequest),
}

#[derive(Debug)]
pub(crate) enum Queued {
    Done(Done),
    Am(QueuedAm),
    /// A message that is not in the shared bytes, laid out in its own from offset 0.
    LongAm(Box<(QueuedAm, Vec<u8>)>),
    Failed(EndpointId, Error),
    Connect(Box<ConnectRequest>),
}

/// The header lies at `start`, and an eager payload at the next multiple of 16 after it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueuedAm {
    pub id: u16,
    pub header_len: u16,
    pub start: usize,
    pub len: usize,
    pub rendezvous: Option<MessageId>,
    pub reply: Option<EndpointId>,
}

/// The common events, as three words that need no destructor. Larger values with one are built
/// on the stack and then moved, and that load waits for every store before it.
#[derive(Clone, Copy, Debug)]
#[repr(C)] // In this order, `value` and `len` are not loaded as one.
struct Entry {
    /// For an active message, its id, header length and payload length in 16, 16 and 32 bits.
    value: u64,
    /// A plain completion's, or else `NONE`.
    ticket: Ticket,
    /// For an active message its start, and `OTHER` for the next of `Events::others`.
    len: usize,
}

const OTHER: usize = usize::MAX;

impl Entry {
    #[inline(always)]
    fn am(self) -> QueuedAm {
        let Self { value, len: start, .. } = self;
        let (id, header_len, len) = (value as u16, (value >> 16) as u16, (value >> 32) as usize);
        QueuedAm { id, header_len, start, len, rendezvous: None, reply: None }
    }
}

/// A batch of events, in order. Reusing one keeps progress free of allocation.
#[derive(Debug, Default)]
pub struct Events {
    entries: Vec<Entry>,
    taken: usize,
    others: VecDeque<Queued>,
    pub(crate) bytes: Vec<u8>,
    /// The long message that is lent out.
    lent: Vec<u8>,
    /// Something but `entries` needs clearing, or they may have grown large.
    soiled: bool,
}

impl Events {
    /// Whether every event has been taken.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.taken == self.entries.len()
    }

    /// Takes events for as long as they are successes with nothing staged, and `accept` takes their
    /// ticket, value and length. That is most of them, and costs far less than [`pop`](Self::pop).
    #[inline(always)]
    pub fn pop_successes(&mut self, mut accept: impl FnMut(Ticket, u64, usize) -> bool) {
        let mut takes =
            |it: &&Entry| it.ticket != Ticket::NONE && accept(it.ticket, it.value, it.len);
        self.taken += self.entries[self.taken..].iter().take_while(&mut takes).count();
    }

    /// Takes the next event if it is a completion with nothing but its ticket, value and length.
    #[inline(always)]
    pub fn pop_plain(&mut self) -> Option<(Ticket, u64, usize)> {
        let entry = self.entries.get(self.taken).filter(|entry| entry.ticket != Ticket::NONE)?;
        self.taken += 1;
        Some((entry.ticket, entry.value, entry.len))
    }

    /// Takes the next event if it is an eager active message with no endpoint to reply on.
    #[inline(always)]
    pub fn pop_am(&mut self) -> Option<AmMessage<'_>> {
        let is_am = |entry: &&Entry| entry.ticket == Ticket::NONE && entry.len != OTHER;
        let am = self.entries.get(self.taken).filter(is_am)?.am();
        self.taken += 1;
        Some(am.lend(&self.bytes))
    }

    /// Takes the next event, whatever it is.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Event<'_>> {
        if let Some((ticket, value, len)) = self.pop_plain() {
            return Some(Event::Done(Done { ticket, error: None, value, len, staged: None }));
        }
        if self.entries.get(self.taken)?.len != OTHER {
            return self.pop_am().map(Event::Am);
        }
        self.pop_other()
    }

    #[inline(never)]
    fn pop_other(&mut self) -> Option<Event<'_>> {
        self.taken += 1;
        Some(match self.others.pop_front()? {
            Queued::Done(done) => Event::Done(done),
            Queued::Am(am) => Event::Am(am.lend(&self.bytes)),
            Queued::LongAm(long) => {
                self.lent = long.1;
                Event::Am(long.0.lend(&self.lent))
            }
            Queued::Failed(endpoint, error) => Event::Failed(endpoint, error),
            Queued::Connect(request) => Event::Connect(*request),
        })
    }

    /// Moves the events that have not been taken into a new batch. What was lent stays here, so the
    /// messages among them are copied, each once however often this is done.
    pub fn split_off(&mut self) -> Self {
        let mut rest = Self { soiled: true, ..Self::default() };
        if self.bytes.is_empty() {
            (rest.entries, rest.taken) = (take(&mut self.entries), take(&mut self.taken));
            rest.others = take(&mut self.others);
        }
        while let Some(&entry) = self.entries.get(self.taken) {
            self.taken += 1;
            match entry {
                Entry { ticket: Ticket::NONE, len: OTHER, .. } => match self.others.pop_front() {
                    Some(Queued::Am(am)) => rest.push(am.copy_from(&self.bytes)),
                    other => other.into_iter().for_each(|other| rest.push(other)),
                },
                Entry { ticket: Ticket::NONE, .. } => rest.push(entry.am().copy_from(&self.bytes)),
                completion => rest.entries.push(completion),
            }
        }
        rest
    }

    /// Takes out the completions whose ticket is chosen, in order. What was lent stays in place.
    pub fn withdraw(&mut self, mut chosen: impl FnMut(Ticket) -> bool) -> Vec<Done> {
        let (mut withdrawn, mut others) = (Vec::new(), take(&mut self.others));
        for entry in self.entries.split_off(self.taken) {
            match entry {
                Entry { ticket: Ticket::NONE, len: OTHER, .. } => match others.pop_front() {
                    Some(Queued::Done(done))
                        if done.ticket != Ticket::NONE && chosen(done.ticket) =>
                    {
                        withdrawn.push(done)
                    }
                    other => other.into_iter().for_each(|other| self.push(other)),
                },
                Entry { ticket, value, len } if ticket != Ticket::NONE && chosen(ticket) => {
                    withdrawn.push(Done { value, len, ..Done::new(ticket, None) })
                }
                _ => self.entries.push(entry),
            }
        }
        withdrawn
    }

    /// Whether there are any, in a batch from which none was taken.
    #[inline(always)]
    pub(crate) fn has_any(&self) -> bool {
        !self.entries.is_empty()
    }

    /// The number of events, in a batch from which none was taken.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub(crate) fn push_plain(&mut self, ticket: Ticket, value: u64, len: usize) {
        if ticket != Ticket::NONE {
            self.entries.push(Entry { ticket, value, len });
        }
    }

    /// Adds a message that lies in `bytes`.
    #[inline(always)]
    pub(crate) fn push_am(&mut self, am: QueuedAm) {
        match u32::try_from(am.len) {
            Ok(len) if am.rendezvous.is_none() && am.reply.is_none() => {
                let value =
                    u64::from(am.id) | u64::from(am.header_len) << 16 | u64::from(len) << 32;
                self.entries.push(Entry { ticket: Ticket::NONE, value, len: am.start });
            }
            _ => self.push(Queued::Am(am)),
        }
    }

    #[inline(never)]
    pub(crate) fn push(&mut self, event: Queued) {
        self.others.push_back(event);
        self.entries.push(Entry { ticket: Ticket::NONE, value: 0, len: OTHER });
        self.soiled = true;
    }

    /// Takes back the last event, if it is the completion of `ticket`.
    pub(crate) fn take_last(&mut self, ticket: Ticket) -> Option<Done> {
        let last = *self.entries.last()?;
        let is_it =
            |event: &mut Queued| matches!(event, Queued::Done(done) if done.ticket == ticket);
        let done = match last {
            Entry { ticket: Ticket::NONE, len: OTHER, .. } => {
                match self.others.pop_back_if(is_it)? {
                    Queued::Done(done) => done,
                    _ => return None,
                }
            }
            Entry { ticket: Ticket::NONE, .. } => return None,
            Entry { value, len, .. } if last.ticket == ticket => {
                Done { value, len, ..Done::new(ticket, None) }
            }
            _ => return None,
        };
        self.entries.pop();
        Some(done)
    }

    /// Takes the only event, if it is a plain completion, in a batch from which none was taken.
    #[inline(always)]
    pub(crate) fn take_lone(&mut self) -> Option<(Ticket, u64, usize)> {
        let [Entry { ticket: ticket @ Ticket(1..), value, len }] = self.entries[..] else {
            return None;
        };
        self.entries.clear();
        Some((ticket, value, len))
    }

    /// Whether every event has been taken, and nothing waits to be freed by the next hand-over.
    #[inline(always)]
    pub(crate) fn is_clean(&self) -> bool {
        self.is_empty() && !self.soiled
    }

    /// Makes a lone completion the whole of an empty batch.
    pub(crate) fn hold_lone(&mut self, (ticket, value, len): (Ticket, u64, usize)) {
        self.entries.clear();
        self.taken = 0;
        self.push_plain(ticket, value, len);
    }

    /// Room for one more plain completion, if that takes no allocation.
    #[inline(always)]
    pub(crate) fn vacancy(&mut self) -> Option<Vacancy<'_>> {
        (self.entries.len() != self.entries.capacity()).then_some(Vacancy(&mut self.entries))
    }

    /// Hands the events over to `owners`, which has been emptied, and keeps that one's memory.
    #[inline(always)]
    pub(crate) fn hand_over(&mut self, owners: &mut Self) {
        owners.entries.clear();
        owners.taken = 0;
        if self.soiled || owners.soiled || self.entries.len() > 1 << 14 {
            return self.hand_over_all(owners);
        }
        owners.bytes.clear();
        std::mem::swap(&mut self.entries, &mut owners.entries);
        std::mem::swap(&mut self.bytes, &mut owners.bytes);
        owners.soiled = owners.bytes.len() > 1 << 20;
    }

    /// Also gives back what a burst made the batch allocate.
    #[inline(never)]
    fn hand_over_all(&mut self, owners: &mut Self) {
        if owners.bytes.capacity() > 4 << 20 || owners.entries.capacity() > 1 << 14 {
            *owners = Self::default();
        }
        owners.bytes.clear();
        (owners.lent, owners.soiled) = (Vec::new(), false);
        self.soiled |= self.entries.len() > 1 << 14 || self.bytes.len() > 1 << 20;
        std::mem::swap(self, owners);
    }
}

/// Entries with spare capacity.
pub(crate) struct Vacancy<'a>(&'a mut Vec<Entry>);

impl Vacancy<'_> {
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn fill(self, ticket: Ticket, value: u64, len: usize) {
        // SAFETY: `Events::vacancy` has seen that. It leaves `push` without a call.
        unsafe { std::hint::assert_unchecked(self.0.len() != self.0.capacity()) };
        if ticket != Ticket::NONE {
            self.0.push(Entry { ticket, value, len });
        }
    }
}

impl QueuedAm {
    /// The event with bytes of its own.
    fn copy_from(self, bytes: &[u8]) -> Queued {
        let payload = if self.rendezvous.is_some() { 0 } else { self.len };
        let end = self.start + usize::from(self.header_len).next_multiple_of(16) + payload;
        let own = bytes[self.start..end.min(bytes.len())].to_vec();
        Queued::LongAm(Box::new((Self { start: 0, ..self }, own)))
    }

    #[inline(always)]
    fn lend(self, bytes: &[u8]) -> AmMessage<'_> {
        let header_len = usize::from(self.header_len);
        let payload = self.start + header_len.next_multiple_of(16);
        let data = match self.rendezvous {
            Some(message) => AmData::Rendezvous { message, len: self.len },
            None => AmData::Eager(&bytes[payload..payload + self.len]),
        };
        AmMessage {
            id: self.id,
            header: &bytes[self.start..][..header_len],
            data,
            reply: self.reply,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lone_completions_do_not_pile_up() {
        let mut events = Events::default();
        for number in 1..100 {
            events.hold_lone((Ticket(number), 0, 0));
            assert_eq!((events.pop_plain(), events.len()), (Some((Ticket(number), 0, 0)), 1));
        }
    }
}
