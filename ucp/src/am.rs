//! Active messages: each becomes an event for the owner, or is kept until its id has a handler.
//!
//! A handler does not read the transport's frame. It may call the worker, a peer could change bytes
//! in shared memory under it, and it is promised alignment. So a message is copied once, into a
//! record that the owner gives back.

use std::collections::BTreeMap;

use ucs::{Key, Span};

use crate::{
    conn::{Net, Side},
    event::{AmMessage, EndpointId, Event, MessageId},
    flow::{self, AccountId, Held},
    transfer::NO_MEMORY,
    wire::Violation,
};

/// Room that is reserved for a body on the sender's word alone.
const MAX_RESERVE: usize = 1 << 20;
/// The memory that a message takes beside its bytes.
const RECORD: usize = 256;
/// The memory of the records that wait to be used again.
const SPARE: usize = 1 << 20;

/// Whom a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Handler,
    Call,
    Answer,
}

/// What the first frame says of a message.
#[derive(Clone, Copy)]
pub struct Start {
    pub purpose: Purpose,
    pub id: u16,
    pub header_len: u16,
    pub len: usize,
    pub rendezvous: Option<MessageId>,
    pub reply: Option<EndpointId>,
}

#[derive(Default)]
#[allow(clippy::vec_box)] // The boxes travel as events.
pub struct Ams {
    /// By id, whether it has a handler. With `None`, the owner is given every message.
    handled: Option<Vec<bool>>,
    kept: BTreeMap<u16, Vec<(AccountId, Box<AmMessage>)>>,
    /// By connection, the message of which more frames will come.
    partial: Side<Option<(Box<AmMessage>, Purpose)>>,
    spare: Vec<Box<AmMessage>>,
    spare_bytes: usize,
}

impl Ams {
    /// From now on, keeps messages until their id has a handler.
    pub fn keep_unhandled(&mut self) {
        self.handled.get_or_insert_default();
    }

    /// An id has a handler now, which is given the messages that were kept for it.
    pub fn handle(&mut self, net: &mut Net, id: u16) {
        let handled = self.handled.get_or_insert_default();
        handled.resize(handled.len().max(usize::from(id) + 1), false);
        handled[usize::from(id)] = true;
        for (account, message) in self.kept.remove(&id).unwrap_or_default() {
            net.release(account, Held::Unhandled, RECORD + message.bytes.capacity());
            net.events.push(Event::Am(message));
            net.set_has_work(true);
        }
    }

    /// The id, the sender and the length of each message that is kept.
    pub fn unhandled(&self) -> impl Iterator<Item = (u16, AccountId, usize)> {
        self.kept.values().flatten().map(|(account, it)| (it.id, *account, it.len))
    }

    pub fn count_unhandled(&self) -> usize {
        self.kept.values().map(Vec::len).sum()
    }

    /// Whether the owner answers calls, as one that names its handlers does.
    pub fn takes_calls(&self) -> bool {
        self.handled.is_some()
    }

    #[inline]
    fn has_handler(&self, purpose: Purpose, id: u16) -> bool {
        purpose != Purpose::Handler
            || self.handled.as_ref().is_none_or(|it| it.get(usize::from(id)) == Some(&true))
    }

    /// Takes the first frame of a message, of whose body `left` bytes follow.
    #[inline(always)]
    pub fn on_first(
        &mut self,
        net: &mut Net,
        (conn, account): (Key, AccountId),
        start: Start,
        body: Span<'_>,
        left: usize,
    ) {
        let has_handler = self.has_handler(start.purpose, start.id);
        // One that is kept counts with all its room, so it gets no more than it needs.
        let mut message = self.spare.pop_if(|_| has_handler).map_or_else(Box::default, |message| {
            self.spare_bytes -= RECORD + message.bytes.capacity();
            message
        });
        let Start { purpose, id, header_len, len, rendezvous, reply } = start;
        (message.id, message.header_len, message.len) = (id, header_len, len);
        (message.rendezvous, message.reply) = (rendezvous, reply);
        message.bytes.resize(message.padding(), 0);
        if left > 0 || message.bytes.capacity() == 0 {
            // The least room keeps an empty payload aligned too.
            message.bytes.reserve((body.len() + left.min(MAX_RESERVE)).max(16));
        }
        body.append_to(&mut message.bytes);
        // Its credit comes back when the owner has taken its events.
        if has_handler || left > 0 {
            net.flow.queue(account, flow::cost(8 + body.len()));
        }
        if left > 0 {
            *self.partial.entry(conn) = Some((message, purpose));
        } else {
            self.finish(net, account, (message, purpose), has_handler);
        }
    }

    /// Takes the next frame of a body. False if that is not an active message's.
    pub fn on_more(
        &mut self,
        net: &mut Net,
        conn: Key,
        piece: Span<'_>,
        is_last: bool,
    ) -> Result<bool, Violation> {
        let Some(partial @ Some(_)) = self.partial.get_mut(conn) else { return Ok(false) };
        let account = net.conns[conn].account();
        if let Some((message, _)) = partial {
            message.bytes.try_reserve(piece.len()).map_err(|_| NO_MEMORY)?;
            piece.append_to(&mut message.bytes);
        }
        net.flow.queue(account, flow::cost(piece.len()));
        if let Some(message) = partial.take_if(|_| is_last) {
            let has_handler = self.has_handler(message.1, message.0.id);
            self.finish(net, account, message, has_handler);
        }
        Ok(true)
    }

    #[inline(always)]
    fn finish(
        &mut self,
        net: &mut Net,
        account: AccountId,
        (message, purpose): (Box<AmMessage>, Purpose),
        has_handler: bool,
    ) {
        if has_handler {
            return net.events.push(match purpose {
                Purpose::Handler => Event::Am(message),
                Purpose::Call => Event::Call(message),
                Purpose::Answer => Event::Answer(message),
            });
        }
        self.keep(net, account, message);
    }

    #[cold]
    fn keep(&mut self, net: &mut Net, account: AccountId, message: Box<AmMessage>) {
        net.flow.hold(account, Held::Unhandled, RECORD + message.bytes.capacity());
        self.kept.entry(message.id).or_default().push((account, message));
    }

    /// Takes back the record of a message that has been handled.
    #[inline]
    pub fn recycle(&mut self, message: Box<AmMessage>) {
        let bytes = self.spare_bytes + RECORD + message.bytes.capacity();
        if bytes <= SPARE {
            self.spare_bytes = bytes;
            self.spare.push(message);
        }
    }

    /// Drops what a connection that has ended left unfinished. Nobody has been told of its RTS.
    pub fn end_conn(&mut self, conn: Key) -> Option<MessageId> {
        self.partial.remove(conn)??.0.rendezvous
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conn::rig::Rig;

    fn start(id: u16) -> Start {
        Start {
            purpose: Purpose::Handler,
            id,
            header_len: 3,
            len: 5,
            rendezvous: None,
            reply: None,
        }
    }

    #[test]
    fn a_body_cut_anywhere_gives_the_header_and_an_aligned_payload_in_one_record() {
        let (Rig { mut net, conn, .. }, mut ams) = (Rig::new(1), Ams::default());
        let (from, body) = ((conn, net.conns[conn].account()), Span::from(&b"hdrhello"[..]));
        for cut in 0..=8 {
            ams.on_first(&mut net, from, start(1), body.take(cut), 8 - cut);
            assert_eq!(ams.on_more(&mut net, conn, body.skip(cut), true), Ok(cut < 8));
            let Some(Event::Am(message)) = net.events.pop() else { panic!("no message") };
            assert_eq!((message.header(), message.data()), (&b"hdr"[..], &b"hello"[..]));
            assert_eq!((message.data().as_ptr().addr() % 16, ams.spare.len()), (0, 0));
            ams.recycle(message);
        }
    }

    #[test]
    fn a_message_draws_on_the_budget_until_it_has_a_handler() {
        let (Rig { mut net, conn, .. }, mut ams) = (Rig::new(1), Ams::default());
        let from = (conn, net.conns[conn].account());
        ams.keep_unhandled();
        ams.on_first(&mut net, from, start(7), b"hdrhello"[..].into(), 0);
        assert!(net.events.len() == 0 && net.flow.held() > 0);
        ams.handle(&mut net, 7);
        assert_eq!((net.events.len(), net.flow.held()), (1, 0));
    }
}
