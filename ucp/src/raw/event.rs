//! What comes out of the engine.

use std::collections::VecDeque;

use ucs::Error;

use super::{Caller, EndpointId, ListenerId, MessageId, Ticket};

/// The end of an operation.
#[derive(Debug)]
pub struct Done {
    /// The caller's name for it.
    pub ticket: Ticket,
    /// Why it failed. A truncated receive has filled its buffer, and has `value` and `len` too.
    pub error: Option<Error>,
    /// The sender's tag of a tag receive, or the word that an atomic fetched.
    pub value: u64,
    /// The sender's length of a received message, or the bytes that a stream receive got.
    pub len: usize,
    /// What a [staged](super::Target::staged) target received.
    #[allow(clippy::box_collection)] // Keeps every completion small.
    pub staged: Option<Box<Vec<u8>>>,
}

impl Done {
    #[inline]
    pub(crate) fn new(ticket: Ticket, error: Option<Error>) -> Self {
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
    /// A message too long for the shared bytes, laid out in its own from offset 0.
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

/// A batch of events, in order. Reusing one keeps progress free of allocation.
#[derive(Debug, Default)]
pub struct Events {
    pub(crate) queue: VecDeque<Queued>,
    pub(crate) bytes: Vec<u8>,
    /// The long message that is lent out.
    lent: Vec<u8>,
}

impl Events {
    /// Whether every event has been taken.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Takes events for as long as they are successes with nothing staged, and `accept` takes their
    /// ticket, value and length. That is most of them, and costs far less than [`pop`](Self::pop).
    #[inline(always)]
    pub fn pop_successes(&mut self, mut accept: impl FnMut(Ticket, u64, usize) -> bool) {
        while let Some(&Queued::Done(Done { ticket, value, len, error: None, staged: None })) =
            self.queue.front()
            && accept(ticket, value, len)
        {
            // It owns nothing.
            std::mem::forget(self.queue.pop_front());
        }
    }

    /// Takes the next event.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Event<'_>> {
        Some(match self.queue.pop_front()? {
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

    /// Moves the events that have not been taken into a new batch. What was lent stays here.
    pub fn split_off(&mut self) -> Self {
        Self { queue: std::mem::take(&mut self.queue), bytes: self.bytes.clone(), lent: Vec::new() }
    }

    /// Readies an empty batch for reuse, and gives back what a burst made it allocate.
    #[inline]
    pub(crate) fn recycle(&mut self) {
        self.bytes.clear();
        if self.bytes.capacity() > 4 << 20 || self.queue.capacity() > 1 << 14 {
            *self = Self::default();
        } else if self.lent.capacity() != 0 {
            self.lent = Vec::new();
        }
    }
}

impl QueuedAm {
    #[inline]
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
