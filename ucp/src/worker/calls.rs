//! Calls and their answers travel as active messages do. Here they find their endpoint, and a call
//! that the owner could not answer is refused. All else about them is the owner's business.

use ucs::{Error, Key, Span, Status};

use super::Parts;
use crate::{
    am::{Purpose, Start},
    conn::other_end,
    event::{EndpointId, Event, MessageId},
    wire::{AmWord, Envelope, Note, Violation, read},
};

impl Parts {
    #[inline(never)]
    pub(super) fn on_whole_call(
        &mut self,
        conn: Key,
        purpose: Purpose,
        frame: Span<'_>,
    ) -> Result<(), Violation> {
        let (AmWord { id, header_len, .. }, rest) = read(frame)?;
        let (channel, body) = read(rest)?;
        let len = body.len().checked_sub(header_len.into()).ok_or("a call without its header")?;
        let from = (conn, self.count_whole(conn, frame, len)?);
        if let reply @ Some(_) = self.call_endpoint(conn, purpose, channel) {
            let start = Start { purpose, id, header_len, len, rendezvous: None, reply };
            self.ams.on_first(&mut self.net, from, start, body, 0);
        }
        Ok(())
    }

    /// Takes an RTS, or the start of a body of which `left` bytes follow.
    #[inline(never)]
    pub(super) fn on_long_call(
        &mut self,
        conn: Key,
        envelope: Envelope,
        (keys, body): (Span<'_>, Span<'_>),
        left: usize,
    ) -> Result<(), Violation> {
        let purpose = if envelope.is(Envelope::CALL) { Purpose::Call } else { Purpose::Answer };
        let is_rts = envelope.is(Envelope::RTS);
        let reply @ Some(_) = self.call_endpoint(conn, purpose, envelope.word) else {
            if is_rts {
                self.net.note(conn, Note::ATS, envelope.op, 0);
            }
            return Ok(());
        };
        let rts = Envelope { word: 0, ..envelope };
        let arrival = is_rts.then(|| self.arrivals.add(&mut self.net, conn, rts, keys));
        let (id, header_len, len) = (envelope.am_id, envelope.header_len, envelope.len as usize);
        let rendezvous = arrival.transpose()?.map(MessageId);
        let start = Start { purpose, id, header_len, len, rendezvous, reply };
        let from = (conn, self.net.conns[conn].account());
        self.ams.on_first(&mut self.net, from, start, body, left);
        Ok(())
    }

    /// `None` if the message is to be dropped.
    fn call_endpoint(&mut self, conn: Key, purpose: Purpose, channel: u64) -> Option<EndpointId> {
        let takes_calls = self.ams.takes_calls();
        if purpose == Purpose::Answer {
            // A late answer must not reopen the endpoint that has stopped waiting for it.
            return takes_calls.then(|| self.channel(conn, channel, false))?.map(EndpointId);
        }
        let found = takes_calls.then(|| self.reply_endpoint(conn, channel)).flatten();
        if found.is_none() {
            self.net.note(conn, Note::UNANSWERED, other_end(channel), (!takes_calls).into());
        }
        found
    }

    #[cold]
    pub(super) fn on_unanswered(&mut self, conn: Key, channel: u64, is_unsupported: bool) {
        let Some(key) = self.channel(conn, channel, false) else { return };
        let error = if is_unsupported {
            Error::new(Status::Unsupported, "the peer takes no calls")
                .with_remedy("only a worker of the Rust API answers them")
        } else {
            Error::new(Status::ConnectionReset, "the peer has closed its endpoint")
        };
        self.end_calls(key, error);
    }

    pub(super) fn end_calls(&mut self, endpoint: Key, error: Error) {
        if self.ams.takes_calls() {
            self.net.events.push(Event::Unanswered(Box::new((EndpointId(endpoint), error))));
        }
    }
}
