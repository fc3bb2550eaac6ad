//! What waits for the worker's owner, in order: the engine itself runs no callback and no handler.
#![allow(unsafe_code)]

use std::{collections::VecDeque, net::SocketAddr, ptr::NonNull, sync::Arc};

use ucs::{Error, Key, Span};
use uct::cm;
use wireup::Address;

use crate::{
    memory::{Target, Unpacking},
    request::{Done, Place, Posted, Request, Ticket},
};

/// An endpoint of one worker. Using it after its close gives an error, never another endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(pub(crate) Key);

/// A message that has left matching, and waits to be received or discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(pub(crate) Key);

/// An active message. Those from one endpoint come in the order sent.
#[derive(Debug, Default)]
pub struct AmMessage {
    /// Selects the handler.
    pub id: u16,
    /// Of the payload.
    pub len: usize,
    /// Names the payload if that is still at the sender. It must be received or discarded.
    pub rendezvous: Option<MessageId>,
    /// The endpoint to reply on, if the sender asked for that. It is the owner's own endpoint if
    /// that is paired with the sender's. Otherwise it is new, and must be closed like any other,
    /// at the latest on its [`Event::Failed`]; a later `connect` to that peer may return it too.
    pub reply: Option<EndpointId>,
    pub(crate) header_len: u16,
    /// Padding, the header, and from a multiple of 16 on the payload.
    pub(crate) bytes: Vec<u8>,
}

impl AmMessage {
    /// The header. It ends on a multiple of 16 bytes, which aligns any structure of its size.
    #[inline]
    pub fn header(&self) -> &[u8] {
        &self.bytes[self.padding()..][..self.header_len.into()]
    }

    /// The payload, or nothing if that is still at the sender.
    #[inline]
    pub fn data(&self) -> &[u8] {
        &self.bytes[self.padding() + usize::from(self.header_len)..]
    }

    #[inline]
    pub(crate) fn padding(&self) -> usize {
        usize::from(self.header_len.wrapping_neg() % 16)
    }
}

/// A client that waits for a verdict. Dropping it rejects it.
#[derive(Debug)]
pub struct Caller {
    pub(crate) socket: cm::Caller,
    pub(crate) address: Arc<Address>,
    pub(crate) channel: u64,
    pub(crate) client_id: u64,
}

impl Caller {
    /// Where it calls from.
    pub fn client_address(&self) -> SocketAddr {
        self.socket.sockets().1
    }

    /// The number that it gave when it dialled.
    pub fn client_id(&self) -> u64 {
        self.client_id
    }
}

/// Something for the worker's owner to act on.
pub enum Event {
    /// An operation has ended. Its request holds the result, and waits for a status.
    Done(NonNull<Request>),
    /// An active message has arrived.
    Am(Box<AmMessage>),
    /// An endpoint has failed, once and for good. It must still be closed.
    Failed(Box<(EndpointId, Error)>),
    /// A client has called this listener.
    Connect(Box<(cm::ListenerId, Caller)>),
    /// A call has arrived. Its id is the method, and it has a reply endpoint. Only an owner that
    /// [names its handlers](crate::raw::Worker::handle) gets this event and the next two.
    Call(Box<AmMessage>),
    /// The answer to a call has arrived. Its id is the outcome, and `reply` is the endpoint.
    Answer(Box<AmMessage>),
    /// The calls that wait on an endpoint will get no answer, though the endpoint may stay.
    Unanswered(Box<(EndpointId, Error)>),
    /// The owner has asked to be reminded by now.
    Reminder,
}

// SAFETY: an event holds its request as the ticket did.
unsafe impl Send for Event {}

enum Queued {
    Event(Event),
    /// Bytes for a generic datatype, from this offset on, that came while the owner was away.
    Unpack(Box<(Unpacking, usize, Vec<u8>)>),
}

/// The queue of events.
#[derive(Default)]
pub struct Events {
    queue: VecDeque<Queued>,
    /// How many of them are bytes to unpack.
    unpacks: usize,
    deferred: usize,
    /// Requests that have completed in place since the owner's last progress call.
    unseen: usize,
    owner_is_away: bool,
    /// A generic datatype waits to be packed.
    wants_owner: bool,
}

impl Events {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// Whether there is no event, and no completion that a progress call has yet to count.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        self.queue.is_empty() && self.unseen == 0
    }

    #[inline]
    pub(crate) fn take_unseen(&mut self) -> usize {
        std::mem::take(&mut self.unseen)
    }

    #[inline]
    pub(crate) fn push(&mut self, event: Event) {
        self.queue.push_back(Queued::Event(event));
    }

    /// The one way in which an operation that has outlived its call ends.
    #[inline(always)]
    pub(crate) fn complete(&mut self, ticket: Ticket, done: Done) {
        self.end(ticket, done, true);
    }

    /// The same for a flush or a close, which must not be seen to end before earlier operations.
    pub(crate) fn complete_in_turn(&mut self, ticket: Ticket, done: Done) {
        self.end(ticket, done, self.queue.is_empty());
    }

    #[inline(always)]
    fn end(&mut self, ticket: Ticket, done: Done, may_be_in_place: bool) {
        match ticket.end(done, may_be_in_place) {
            Ok(is_complete) => self.unseen += usize::from(is_complete),
            Err(ticket) => self.queue_done(ticket),
        }
    }

    #[inline(never)]
    fn queue_done(&mut self, ticket: Ticket) {
        if let Some(request) = ticket.as_ptr() {
            self.push(Event::Done(request));
        }
    }

    /// Queues a request that holds its result already.
    pub(crate) fn report(&mut self, ticket: Ticket) {
        ticket.set_place(Place::Events);
        self.queue_done(ticket);
    }

    /// What a posting call returns for its request. With `in_turn`, one that has ended stays
    /// behind earlier events.
    #[inline]
    pub(crate) fn take_back(&mut self, request: NonNull<Request>, in_turn: bool) -> Posted {
        // SAFETY: its owner is still in the call that has posted it.
        let posted = unsafe { request.as_ref() };
        match posted.place() {
            _ if posted.status() == Request::OK => self.unseen -= 1,
            Place::Events if !in_turn || self.queue.len() == 1 => self.remove(request),
            _ => return Posted::Pending,
        }
        Posted::Done
    }

    #[inline(never)]
    fn remove(&mut self, request: NonNull<Request>) {
        let is_it = |it: &Queued| matches!(it, Queued::Event(Event::Done(it)) if *it == request);
        if let Some(place) = self.queue.iter().rposition(is_it) {
            self.queue.remove(place);
        }
    }

    /// Takes the next entry, or `None` if that was no event. It runs the owner's code.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Event> {
        match self.queue.pop_front()? {
            Queued::Event(event) => return Some(event),
            Queued::Unpack(unpack) => self.unpack(*unpack),
        }
        None
    }

    fn unpack(&mut self, (mut unpacking, offset, bytes): (Unpacking, usize, Vec<u8>)) {
        self.unpacks -= 1;
        unpacking.write(offset, bytes[..].into());
    }

    /// Takes out the chosen requests, in order. It runs the owner's code.
    pub fn withdraw(&mut self, chosen: impl Fn(NonNull<Request>) -> bool) -> Vec<NonNull<Request>> {
        let mut withdrawn = Vec::new();
        for queued in std::mem::take(&mut self.queue) {
            match queued {
                Queued::Unpack(unpack) => self.unpack(*unpack),
                Queued::Event(Event::Done(request)) if chosen(request) => withdrawn.push(request),
                other => self.queue.push_back(other),
            }
        }
        withdrawn
    }

    /// Gives back the memory that a flood has made it take.
    #[inline]
    pub(crate) fn shrink(&mut self) {
        if self.queue.capacity() > 1 << 14 {
            self.queue.shrink_to(1 << 14);
        }
    }

    /// Writes to a target, or has that wait if it takes the owner's code and the owner is away.
    #[inline(always)]
    pub(crate) fn write(&mut self, target: &mut Target, offset: usize, data: Span<'_>) {
        match target.whole() {
            Some(room) => drop(room.skip(offset).put(data)),
            None => self.write_apart(target, offset, data),
        }
    }

    #[inline(never)]
    fn write_apart(&mut self, target: &mut Target, offset: usize, data: Span<'_>) {
        match target.as_generic() {
            Some(it) if self.owner_is_away || (it.has_waited && self.unpacks > 0) => {
                it.has_waited = true;
                self.defer_unpack(*it, offset, data);
            }
            _ => target.write(offset, data),
        }
    }

    /// Short pieces join the one before, or their records would take more memory than their bytes.
    fn defer_unpack(&mut self, unpacking: Unpacking, offset: usize, data: Span<'_>) {
        self.deferred = self.deferred.wrapping_add(1);
        let before = self.queue.iter_mut().rev().take(16).find_map(|queued| match queued {
            Queued::Unpack(it) if it.0.is(&unpacking) => Some(&mut **it),
            _ => None,
        });
        match before {
            Some((_, start, bytes)) if *start + bytes.len() == offset && bytes.len() < 4096 => {
                data.append_to(bytes)
            }
            _ => {
                self.unpacks += 1;
                self.queue.push_back(Queued::Unpack(Box::new((unpacking, offset, data.to_vec()))));
            }
        }
    }

    /// Counts the pieces that have had to wait for the owner.
    #[inline]
    pub(crate) fn deferred(&self) -> usize {
        self.deferred
    }

    /// Whether any bytes wait to be unpacked.
    #[inline]
    pub(crate) fn has_unpacks(&self) -> bool {
        self.unpacks > 0
    }

    /// Whether the owner's code may run now.
    #[inline]
    pub(crate) fn owner_is_here(&self) -> bool {
        !self.owner_is_away
    }

    /// Says who has the engine. True if something has wanted the owner since the last time.
    pub(crate) fn set_owner_away(&mut self, is_away: bool) -> bool {
        self.owner_is_away = is_away;
        std::mem::take(&mut self.wants_owner)
    }

    pub(crate) fn want_owner(&mut self) {
        self.wants_owner = true;
    }
}
