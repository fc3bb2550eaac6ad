//! Where transports deliver: each frame goes to the protocol that it belongs to.

use ucs::{Error, Key, Span, Status};
use uct::{EpId, Event, Flow, Sink};
use wireup::{DisconnectMessage, Link};

use super::Parts;
use crate::{
    am::{Purpose, Start},
    conn::{Bound, Kind, OpId, Queue, Task},
    event::MessageId,
    flow::{self, AccountId, Grant, Part},
    wire::{self, AmWord, Data, Envelope, Note, Violation, Word, read},
};

const NO_SESSION: Violation = "a frame of a session, on lanes that have none";

impl Sink for Parts {
    fn am(&mut self, ep: EpId, id: u8, frame: Span<'_>) -> Flow {
        let Some(conn) = self.net.conns.deliver(self.link(ep)) else {
            return self.unbound(ep, id, frame);
        };
        match id {
            wire::TAG => self.handle(ep, id, frame, conn, Self::on_tag),
            wire::AM => self.handle(ep, id, frame, conn, Self::on_am),
            wire::SYNC => self.handle(ep, id, frame, conn, Self::on_sync),
            _ => self.handle_rare(ep, id, frame, conn),
        }
    }

    fn event(&mut self, event: Event) {
        match event {
            Event::Completed(token, result) => self.on_token(OpId(token.0), result),
            Event::Connected(ep) => self.net.defer(Task::Connected(self.link(ep))),
            Event::Accepted(ep) => self.net.conns.bind(self.link(ep), Bound::Stranger),
            Event::Failed(ep, error) => self.net.link_lost(self.link(ep), error),
            _ => {}
        }
    }
}

impl Parts {
    #[inline]
    fn link(&self, ep: EpId) -> Link {
        Link { iface: self.pace.delivering(), ep }
    }

    #[cold]
    fn unbound(&mut self, ep: EpId, id: u8, frame: Span<'_>) -> Flow {
        let link = self.link(ep);
        if self.net.conns.bound(link) != Bound::Deaf {
            self.net.defer(Task::Frame(link, id, frame.to_vec()));
        }
        Flow::Enough
    }

    /// Takes a frame that has had to wait for wireup.
    pub(super) fn replay(&mut self, link: Link, id: u8, frame: Span<'_>) {
        self.pace.set_delivering(link.iface);
        self.am(link.ep, id, frame);
    }

    /// Each handler gets a function of its own, and so saves only the registers that it needs. It
    /// says whether the owner now has all that it has asked for. The rest then stays in the
    /// transport, since the owner may post buffers for it.
    #[inline(never)]
    fn handle(
        &mut self,
        ep: EpId,
        id: u8,
        frame: Span<'_>,
        conn: Key,
        handler: impl FnOnce(&mut Self, Key, u8, Span<'_>) -> Result<bool, Violation>,
    ) -> Flow {
        match handler(self, conn, id, frame) {
            Ok(true) if !self.pace.is_draining() => Flow::Enough,
            Ok(_) => Flow::More,
            Err(violation) => self.expel(conn, self.link(ep), violation),
        }
    }

    /// Apart from the common frames, so that those take comparisons and not a table of jumps.
    #[inline(never)]
    fn handle_rare(&mut self, ep: EpId, id: u8, frame: Span<'_>, conn: Key) -> Flow {
        match id {
            wire::WIREUP | wire::MOVE | wire::SESSION => self.on_control(ep, id, frame, conn),
            _ => self.handle(ep, id, frame, conn, Self::on_other),
        }
    }

    /// Takes a frame about the lanes themselves, which no session counts.
    #[inline(never)]
    fn on_control(&mut self, ep: EpId, id: u8, frame: Span<'_>, conn: Key) -> Flow {
        self.net.conns.discount(self.link(ep));
        self.handle(ep, id, frame, conn, |parts, conn, id, frame| {
            match id {
                wire::MOVE => parts.net.defer(Task::Move(conn, read(frame)?.0)),
                wire::SESSION => parts.on_word(conn, frame)?,
                // The caller's last word, overtaken by its data; or the news of a lane that failed late.
                _ => {}
            }
            Ok(false)
        })
    }

    fn on_word(&mut self, conn: Key, frame: Span<'_>) -> Result<(), Violation> {
        let (word, numbers) = Word::read(frame)?;
        let heard = self.net.conns[conn].with_session(|it| it.hear(word, &numbers));
        self.net.schedule(conn);
        heard.ok_or(NO_SESSION)?
    }

    #[cold]
    fn on_piece(&mut self, conn: Key, part: Span<'_>) -> Result<bool, Violation> {
        let whole =
            self.net.conns[conn].with_session(|it| it.on_piece(part)).ok_or(NO_SESSION)??;
        let Some((id, frame)) = whole else { return Ok(false) };
        let handler = match id {
            wire::TAG => Self::on_tag,
            wire::AM => Self::on_am,
            wire::SYNC => Self::on_sync,
            _ => Self::on_other,
        };
        handler(self, conn, id, frame[..].into())
    }

    /// Stops listening to a peer that has broken the protocol, and has its connection ended.
    #[cold]
    pub(super) fn expel(&mut self, conn: Key, link: Link, violation: Violation) -> Flow {
        let (net, error) =
            (&mut self.net, Error::new(Status::Protocol, format!("it sent {violation}")));
        let error = net.conns[conn].loss(&net.context, link, error);
        // There may be no endpoint here to fail, and the peer sees only a hang-up.
        if !net.context.clock().is_simulated() {
            ucs::log!(Warn, "{error}");
        }
        net.conns.bind(link, Bound::Deaf);
        self.lose_peer(conn, error);
        Flow::More
    }

    /// Counts a frame that holds a whole message with `len` bytes of payload, and gives its account.
    #[inline(always)]
    pub(super) fn count_whole(
        &mut self,
        key: Key,
        frame: Span<'_>,
        len: usize,
    ) -> Result<AccountId, Violation> {
        let conn = &mut self.net.conns[key];
        conn.count_received(1, len);
        let account = conn.account();
        if !conn.charge_slack(frame.len()) {
            std::hint::cold_path();
            self.net.charge(key, frame.len(), Part::First)?;
        }
        Ok(account)
    }

    #[inline(always)]
    fn on_tag(&mut self, key: Key, _: u8, frame: Span<'_>) -> Result<bool, Violation> {
        let (tag, payload) = read(frame)?;
        let account = self.count_whole(key, frame, payload.len())?;
        Ok(self.tags.on_whole(&mut self.net, account, tag, payload)? && !self.tags.has_receives())
    }

    #[inline(always)]
    fn on_sync(&mut self, conn: Key, _: u8, frame: Span<'_>) -> Result<bool, Violation> {
        let ([word, op], payload) = read::<[u64; 2]>(frame)?;
        self.count_whole(conn, frame, payload.len())?;
        if !self.tags.fill_oldest(&mut self.net, word, payload) {
            let envelope = Envelope { word, op, len: payload.len() as u64, ..Envelope::default() };
            return self.match_first(conn, &envelope, payload);
        }
        self.net.note(conn, Note::ATS, op, 0);
        Ok(!self.tags.has_receives())
    }

    #[inline(always)]
    fn on_am(&mut self, key: Key, _: u8, frame: Span<'_>) -> Result<bool, Violation> {
        let (AmWord { id, header_len, reply }, body) = read(frame)?;
        let (reply, body) = match reply {
            0 => (None, body),
            _ => read(body).map(|(channel, body)| (self.reply_endpoint(key, channel), body))?,
        };
        let len = body
            .len()
            .checked_sub(header_len.into())
            .ok_or("an active message without its header")?;
        let from = (key, self.count_whole(key, frame, len)?);
        let start =
            Start { purpose: Purpose::Handler, id, header_len, len, rendezvous: None, reply };
        self.ams.on_first(&mut self.net, from, start, body, 0);
        Ok(false)
    }

    #[inline(always)]
    fn on_other(&mut self, conn: Key, id: u8, frame: Span<'_>) -> Result<bool, Violation> {
        let (net, is_unattended) = (&mut self.net, self.pace.is_unattended());
        if let wire::FIRST | wire::STREAM | wire::MORE = id {
            let part = if id == wire::MORE { Part::Rest } else { Part::First };
            net.charge(conn, frame.len(), part)?;
        } else if id != wire::NOTE {
            net.count_traffic(conn, frame.len());
        }
        match id {
            wire::FIRST => return read(frame).and_then(|(it, rest)| self.on_first(conn, it, rest)),
            wire::STREAM => return self.on_stream(conn, frame),
            wire::MORE => self.on_more(conn, frame)?,
            wire::RTR => {
                read(frame).and_then(|(rtr, keys)| self.sends.on_rtr(net, conn, rtr, keys))?
            }
            wire::DATA | wire::BULK => {
                let (head, rest) = read::<Data>(frame)?;
                let bytes = if id == wire::BULK { frame.skip(wire::BULK_START) } else { rest };
                return match OpId(head.op).kind() {
                    Kind::Access => self.rma.on_data(net, conn, head, bytes).map(|()| false),
                    _ => self.receives.on_data(net, conn, head, bytes).map(|()| false),
                };
            }
            wire::RANGE_REQUEST => self.sends.on_range_request(net, conn, read(frame)?.0)?,
            wire::RANGE_KEY => read(frame)
                .and_then(|(range, key)| self.receives.on_range_key(net, conn, range, key))?,
            wire::PUT => read(frame)
                .map(|(at, data)| self.server.on_put(net, conn, at, data, is_unattended))?,
            wire::PUT_PART => {
                read(frame).map(|(at, data)| self.server.on_part(net, conn, at, data))?
            }
            wire::GET => self.server.on_get(net, conn, read(frame)?.0),
            wire::ATOMIC => self.server.on_atomic(net, conn, read(frame)?.0, is_unattended)?,
            wire::NOTE => self.on_note(conn, read(frame)?.0)?,
            wire::PIECE => return self.on_piece(conn, frame),
            wire::CALL => self.on_whole_call(conn, Purpose::Call, frame)?,
            wire::ANSWER => self.on_whole_call(conn, Purpose::Answer, frame)?,
            wire::STREAM_END => self.on_stream_end(conn, frame)?,
            _ => return Err("a frame of no known kind"),
        }
        self.net.conns[conn].check_answers().map(|()| false)
    }

    #[inline(never)]
    fn on_first(
        &mut self,
        key: Key,
        envelope: Envelope,
        rest: Span<'_>,
    ) -> Result<bool, Violation> {
        let (keys, body) =
            (rest.take(envelope.keys_len.into()), rest.skip(envelope.keys_len.into()));
        envelope.is_sound(body.len()).then_some(()).ok_or("a message that contradicts itself")?;
        let (conn, is_rts, left) = (
            &mut self.net.conns[key],
            envelope.is(Envelope::RTS),
            envelope.body_len() - body.len(),
        );
        conn.begin_body(&mut self.net.flow, left)?;
        conn.count_received(1, envelope.len as usize);
        let account = conn.account();
        self.net.heed_flow();
        if envelope.is(Envelope::ACTIVE) {
            if envelope.is(Envelope::CALL | Envelope::ANSWER) {
                return self.on_long_call(key, envelope, (keys, body), left).map(|()| false);
            }
            let (from, rts) = ((key, account), Envelope { word: 0, ..envelope });
            let arrival =
                is_rts.then(|| self.arrivals.add(&mut self.net, key, rts, keys)).transpose()?;
            let reply = envelope
                .is(Envelope::REPLY)
                .then(|| self.reply_endpoint(key, envelope.word))
                .flatten();
            let (id, header_len, len) =
                (envelope.am_id, envelope.header_len, envelope.len as usize);
            let (purpose, rendezvous) = (Purpose::Handler, arrival.map(MessageId));
            let start = Start { purpose, id, header_len, len, rendezvous, reply };
            self.ams.on_first(&mut self.net, from, start, body, left);
            return Ok(false);
        }
        self.match_first(key, &envelope, if is_rts { keys } else { body })
    }

    fn match_first(
        &mut self,
        conn: Key,
        envelope: &Envelope,
        first: Span<'_>,
    ) -> Result<bool, Violation> {
        let Self { net, arrivals, receives, .. } = self;
        let Some(arrival) = self.tags.on_first((net, arrivals, receives), conn, envelope, first)?
        else {
            return Ok(!envelope.is(Envelope::RTS) && !self.tags.has_receives());
        };
        self.prefetch.on_unmatched((net, arrivals, receives), arrival);
        Ok(false)
    }

    fn on_more(&mut self, conn: Key, piece: Span<'_>) -> Result<(), Violation> {
        let net = &mut self.net;
        let is_last = net.conns[conn].continue_body(&mut net.flow, piece.len())?;
        net.heed_flow();
        let deferred = net.events.deferred();
        if self.receives.on_more(net, conn, piece) {
            self.hold_credit_for_unpacking(conn, piece.len(), deferred);
        } else if !self.ams.on_more(net, conn, piece, is_last)? {
            self.arrivals.on_more(net, conn, piece);
        }
        Ok(())
    }

    fn on_stream(&mut self, conn: Key, frame: Span<'_>) -> Result<bool, Violation> {
        let (channel, bytes) = read(frame)?;
        self.net.conns[conn].count_received(0, bytes.len());
        let open =
            self.channel(conn, channel, false).filter(|it| !self.net.endpoints[*it].is_closing());
        let (account, deferred) = (self.net.conns[conn].account(), self.net.events.deferred());
        let is_enough =
            open.is_some_and(|key| self.streams.on_bytes(&mut self.net, key, account, bytes));
        self.hold_credit_for_unpacking(conn, frame.len(), deferred);
        Ok(is_enough)
    }

    #[cold]
    fn on_stream_end(&mut self, conn: Key, frame: Span<'_>) -> Result<(), Violation> {
        let channel = read(frame)?.0;
        self.count_whole(conn, frame, 0)?;
        if let Some(key) = self.channel(conn, channel, false) {
            let error = Error::new(Status::ConnectionReset, "the peer has ended its stream");
            self.streams.set_whole(key);
            self.streams.end(&mut self.net, key, &error);
        }
        Ok(())
    }

    /// Bytes that wait for the owner to unpack them keep their credit, as active messages do.
    #[inline]
    fn hold_credit_for_unpacking(&mut self, conn: Key, len: usize, deferred_before: usize) {
        if self.net.events.deferred() != deferred_before {
            self.net.flow.queue(self.net.conns[conn].account(), flow::cost(len));
        }
    }

    #[inline]
    fn on_note(&mut self, conn: Key, Note { kind, about, value }: Note) -> Result<(), Violation> {
        let (Self { net, sends, receives, arrivals, rma, server, tags, prefetch, pace, .. }, op) =
            (&mut *self, OpId(about));
        match kind {
            Note::ATS => sends.on_ats(net, conn, op, value as u8),
            Note::ATP => receives.on_atp(net, conn, op, value)?,
            Note::RANGE_ACK => sends.on_range_ack(conn, op, value),
            Note::EXPORT => sends.on_export_request(net, conn, op, value)?,
            Note::PING => net.note(conn, Note::PONG, about, 0),
            Note::PONG if op.kind() == Kind::Access => rma.on_pong(net, conn, op),
            Note::PONG => receives.on_pong(net, conn, op)?,
            Note::WINDOW => sends.on_window(net, conn, op, value),
            Note::CANCELED => sends.on_canceled(net, conn, op)?,
            Note::CANCEL => {
                arrivals.on_cancel(net, conn, about, value != 0);
                tags.prune(arrivals);
            }
            Note::BUFFER => prefetch.on_buffer((net, arrivals, receives), conn, about),
            Note::CREDIT => {
                net.conns[conn].add_credit(Grant { bytes: about as usize, rendezvous: value != 0 });
                if net.conns[conn].has(Queue::Starved) {
                    net.schedule(conn);
                }
            }
            Note::BLOCKED => {
                net.conns[conn].settle_credit(&mut net.flow);
                net.flow.blocked(net.conns[conn].account());
                pace.survey_soon();
            }
            Note::FLUSH => server.on_flush(net, conn, about),
            Note::FLUSHED => rma.on_flushed(net, conn, op, value != 0),
            Note::FETCHED => rma.on_fetched(net, conn, op, Some(value))?,
            Note::REFUSED => rma.on_fetched(net, conn, op, None)?,
            Note::AWAY => rma.on_away(conn, value),
            Note::OPEN => self.on_open(conn, about),
            Note::CLOSE => self.on_close(conn, about, value != 0),
            Note::UNANSWERED => self.on_unanswered(conn, about, value != 0),
            Note::GOODBYE => self.on_goodbye(conn),
            Note::NOTHING => {}
            Note::DISCONNECT => self.on_disconnect(conn, DisconnectMessage::Request(value as u32)),
            Note::DISCONNECT_ACK => self.on_disconnect(conn, DisconnectMessage::Ack(value as u32)),
            Note::DISCONNECT_NAK => self.on_disconnect(conn, DisconnectMessage::Nak),
            _ => return Err("a note of no known kind"),
        }
        Ok(())
    }
}
